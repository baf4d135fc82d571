"""The arguments that a model gives its distributions, noted as it builds them.

NumPyro would judge them at once, but cannot judge tracers, rejects padding, and builds a real
matrix for every row to do it. So jaxem makes NumPyro's checks itself, later, in `arguments`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.distribution import COERCIONS
from numpyro.distributions.transforms import Transform

from jaxem.program.sites import Given
from jaxem.program.supports import core, satisfies
from jaxem.support.arrays import is_array, is_traced, promote

_JOINS_AXES = dist.Independent, dist.TransformedDistribution, dist.GaussianCopula


def constraint_of(owner: type, name: str) -> Any:
    """What NumPyro asks of an argument, if more than to be finite: infinity can be deliberate."""
    table = getattr(owner, "arg_constraints", None)
    constraint = table.get(name) if isinstance(table, dict) else None
    is_free = constraints.is_dependent(constraint) or core(constraint) is constraints.real
    return None if is_free else constraint


class Constructions:
    def __init__(self) -> None:
        self._built: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._thread = threading.get_ident()
        self.unclaimed: dict[int, Any] = {}
        """Distributions that no site has used, whose densities a `factor` may add."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        COERCIONS.append(self)
        try:
            yield
        finally:
            COERCIONS.remove(self)

    def __call__(self, kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """NumPyro's hook for building a distribution. Only the checks of its arguments are off."""
        if COERCIONS[-1] is not self or threading.get_ident() != self._thread:
            return None
        before, built = dict(self.unclaimed), kind.__new__(kind)
        built._validate_args = None
        built.__init__(*args, **kwargs)
        if built._validate_args is None:
            del built._validate_args
        bound = kind.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        self._built[id(built)] = built, bound.arguments
        self.unclaimed = before | {id(built): built}
        return built

    def _arguments(self, owner: Any) -> dict[str, Any]:
        if isinstance(owner, Transform):
            return {name: value for name, value in vars(owner).items() if name != "_inv"}
        if id(owner) not in self._built:
            return owner.get_args()
        passed = self._built[id(owner)][1]
        # A subclass may take other arguments than its parent's, on which the constraints are.
        derived = (n for n in owner.arg_constraints if n not in passed and n in vars(owner))
        return passed | {name: vars(owner)[name] for name in derived}

    def claim(self, owner: Any, ndim: int, summed: int = 0) -> Iterator[Given]:
        """A distribution's arguments, lined up with a site of `ndim` axes.

        A value that is at hand and valid is left out.
        """
        self.unclaimed.pop(id(owner), None)
        for name, value in self._arguments(owner).items():
            is_many = isinstance(value, list | tuple)
            for each in value if is_many else [value]:
                if isinstance(each, dist.Distribution | Transform):
                    yield from self.claim(each, ndim, summed + _within(owner, each))
                elif is_array(each) or (isinstance(each, int | float | np.number) and not is_many):
                    yield from _given(type(owner), name, each, ndim, summed)


def _within(outer: Any, inner: Any) -> int:
    """How many batch axes of a distribution lie in one event of the one that wraps it."""
    if isinstance(inner, Transform):
        return 0
    if isinstance(outer, dist.MixtureSameFamily):
        return int(inner is outer.component_distribution)
    return max(outer.event_dim - inner.event_dim, 0) if isinstance(outer, _JOINS_AXES) else 0


def _given(owner: type, name: str, value: Any, ndim: int, summed: int) -> Iterator[Given]:
    constraint = constraint_of(owner, name)
    if constraint is None or jnp.ndim(value) < constraint.event_dim:
        if is_traced(value) and constraint is None:
            yield Given(owner=owner, name=name, value=value)
    elif is_traced(value) or not is_plainly_valid(constraint, value):
        value = promote(value, ndim + summed + constraint.event_dim)
        yield Given(owner=owner, name=name, value=value)


def is_plainly_valid(constraint: Any, value: Any) -> bool:
    """For a value that is at hand. Matrices are left to compiled code."""
    if is_traced(value) or constraint.event_dim > 1:
        return False
    verdict = satisfies(constraint, np.asarray(value))
    return not is_traced(verdict) and bool(np.all(verdict))
