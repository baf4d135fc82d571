"""The plain description of a program's sites.

While the model is being traced the array fields hold tracers; afterwards, graph nodes.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import jax

from jaxem.families.base import Family
from jaxem.families.conjugate import Conjugate


def static(**options: Any) -> Any:
    return field(metadata={"static": True}, **options)


Step = Literal["", "first", "rest", "previous"]
"""Where a site stands in a `scan`: its first step, or all later ones, stacked on a first axis.
A later step reads the `previous` value of the chain's state."""


def origin_of(name: str, scan: int) -> str:
    return f"jaxem: {scan} {name}"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Given:
    """An argument of a site's distribution, or of a distribution or transform inside it."""

    owner: type = static()
    name: str = static()
    repeated: int = static(default=0)
    """How many of the site's last axes it lacks."""
    value: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Site:
    """One factor of the joint density. Arrays have one dimension per entry of `shape`."""

    name: str = static()
    origin: str = static(default="")
    """Identifies it while the model runs, before handlers around a `scan` have renamed it."""
    role: Literal["observed", "latent", "prior", "factor", "label"] = static()
    shape: tuple[int, ...] = static()
    """The independent elements: the batch, then any axes that `to_event` took from it."""
    plates: tuple[str | None, ...] = static()
    joined: int = static(default=0)
    """How many of the last axes of `shape` came from `to_event`."""
    distribution: str = static()
    continuous: bool = static(default=False)
    step: Step = static(default="")
    scan: int = static(default=0)
    """Which `scan` of the program it is in, from 1."""
    family: Family | None = static(default=None)
    conjugate: Conjugate | None = static(default=None)
    levels: int = static(default=0)
    """The number of categories, where there is no family and a value names one."""
    is_choice: bool = static(default=False)
    """Whether this is the latent of a mixture distribution."""
    hidden: bool = static(default=False)
    """Whether jaxem added this latent, to remember an earlier state of a chain."""
    read_when_masked: bool = static(default=True)
    """False for a latent that stands for a label, or for a held or earlier state."""
    read_as: Any = static(default=None)
    """The dtype in which the model reads an observation: integers, if it is used as an index."""
    base: Any = None
    """NumPyro's distribution, of one step and without wrappers, if the reading keeps it."""
    value: Any
    given: tuple[Given, ...] = ()
    arguments: dict[str, Any] = field(default_factory=dict)
    trials: Any = None
    log_prob: Any = None
    """Stands in for `arguments` where there is no family, with `supported` and `mean`."""
    supported: Any = None
    mean: Any = None
    masks: tuple[Any, ...] = ()
    scale: Any = None

    @property
    def density(self) -> Any:
        """Everything that the site's density is computed from, apart from its own value."""
        return self.arguments, self.trials, self.log_prob, self.masks


Domain = Literal[
    "real",
    "circular",
    "sphere",
    "positive",
    "half_line",
    "ordered",
    "positive_ordered",
    "unit",
    "interval",
    "simplex",
    "positive_definite",
    "cholesky",
    "other",
]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Parameter:
    """A `param`, or a continuous `sample` with its prior."""

    name: str = static()
    domain: Domain = static()
    structure: Any = static(default=None)
    """For a pytree of arrays, which is fitted as one vector: its structure and shapes."""
    value: Any
    declared: Any
    constraint: Any
    """What `domain` leaves out: an interval's ends, a bound and its side, or a constraint."""
