"""Which entry of which parameter each cell's argument is, if it is one.

Only an argument already proved affine is evaluated, and for those two points settle it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxem.mstep.coordinates import GENERIC_DOMAINS, generic_value
from jaxem.program import Description, graph
from jaxem.program.algebra import Affine, affine
from jaxem.program.graph import Node
from jaxem.program.read import Constants
from jaxem.support.arrays import float_type, is_traced
from jaxem.support.compiling import compiled_if_large
from jaxem.support.errors import ModelError
from jaxem.support.thresholds import PROBE_SIZE, SAME_ENTRY, SIMPLEX_SLACK
from jaxem.terms.base import Term
from jaxem.terms.scope import Scope

FIXED, ZERO = -1, -2


@dataclass(frozen=True)
class Selection:
    """For each entry of an argument: its place among the parameters it reads, FIXED or ZERO."""

    shape: tuple[int, ...]
    packed: bytes

    @property
    def index(self) -> np.ndarray:
        return np.frombuffer(self.packed, np.int64).reshape(self.shape)


class Argument:
    """One argument of one term, with what can be proved of it."""

    def __init__(self, term: Term, name: str, description: Description) -> None:
        self.term, self.name, self.node = term, name, term.factor.cells[name]
        self.reads = graph.variables(self.node, "param")
        self.parameters = [description.parameters[node.name] for node in self.reads]
        positive = [p.value for p in self.parameters if p.domain == "positive"]
        self.form: Affine | None = affine(self.node, self.reads, positive)
        self.constants = [
            node for node in graph.walk(self.node, lambda n: n.op == "row") if node.op == "constant"
        ]
        ends = np.cumsum([0, *(node.size for node in self.reads)])
        self.offsets = dict(zip(self.reads, ends, strict=False))
        self.count = int(ends[-1])
        family = term.site.family
        self.is_simplex = bool(family and family.quantity == "simplex" and name == "probs")

    @functools.cached_property
    def points(self) -> np.ndarray:
        """Tags that name each entry, and small random values beside which any offset shows."""
        random = np.random.default_rng(0).uniform(1, 2, self.count) * PROBE_SIZE
        return np.stack([np.arange(1, self.count + 1), random])

    def inputs(self) -> list[np.ndarray]:
        """Each parameter at the two points, and at a point that meets its constraint."""
        values = []
        for node, parameter in zip(self.reads, self.parameters, strict=True):
            power = self.form.powers[node] if self.form else 1
            part = self.points[:, self.offsets[node] :][:, : node.size] ** (1 / power)
            stack = [*part.reshape(2, *node.shape), generic_value(parameter.domain, node.shape)]
            values.append(np.array(stack, float_type()))
        return values

    def interpret(self, values: np.ndarray) -> Selection | None:
        tags, random, generic = values
        if self.is_simplex and all(p.domain in GENERIC_DOMAINS for p in self.parameters):
            self._require_simplex(generic)
        if self.form is None or not self.reads or not np.isfinite(values[:2]).all():
            return None
        index = np.clip(np.rint(tags), 1, self.count).astype(np.int64) - 1
        close = np.isclose(values[:2], self.points[:, index], rtol=SAME_ENTRY(), atol=0).all(0)
        fixed = tags == random
        if not (close | fixed).all():
            return None
        index = np.where(fixed, np.where(tags == 0, ZERO, FIXED), index)
        return Selection(index.shape, index.tobytes())

    def _require_simplex(self, probs: np.ndarray) -> None:
        if (abs(probs.sum(-1) - 1) > SIMPLEX_SLACK).any() and not any(
            p.domain == "simplex" for p in self.parameters
        ):
            names = " and ".join(repr(node.name) for node in self.reads) or "its `probs`"
            raise ModelError(
                f"The probabilities of site {self.term.site.name!r} need not sum to 1. Declare "
                f"{names} with `constraint=constraints.simplex`, or divide by their sum."
            )


class Prober:
    """Evaluates a description's arguments in one call."""

    def __init__(self, terms: Sequence[Term], description: Description) -> None:
        self.arguments = [
            Argument(term, name, description)
            for term in terms
            if term.factor.kind != "rows"
            for name in term.factor.cells
        ]
        self._probed = [
            a
            for a in self.arguments
            if a.name != "local" and (a.is_simplex or (a.form and a.reads))
        ]
        self._settled: dict[Argument, Selection | None] = {}

    @staticmethod
    @compiled_if_large(0)
    def _values(arguments: tuple[Argument, ...], inputs: Any, constants: Any) -> list[Any]:
        def at(argument: Argument, values: Any, arrays: Any) -> Any:
            known: dict[Node, Any] = dict(
                zip(argument.reads + argument.constants, values + arrays, strict=True)
            )
            return argument.term.cell(argument.name, Scope(known, {}))

        return [
            jax.vmap(functools.partial(at, argument), (0, None), axis_size=3)(values, arrays)
            for argument, values, arrays in zip(arguments, inputs, constants, strict=True)
        ]

    def __call__(self, constants: Constants) -> tuple[Selection | None, ...]:
        """An argument that reads a caller's tracer cannot be evaluated, and gets None."""
        arrays = {
            a: [constants[node] for node in a.constants]
            for a in self._probed
            if a not in self._settled
        }
        fresh = tuple(a for a in arrays if not is_traced(arrays[a]))
        found = dict(self._settled)
        if fresh:
            with jax.core.eval_context():
                values = self._values(
                    fresh, [a.inputs() for a in fresh], [arrays[a] for a in fresh]
                )
            found |= {a: a.interpret(np.asarray(v)) for a, v in zip(fresh, values, strict=True)}
            self._settled = {a: selection for a, selection in found.items() if not a.constants}
        return tuple(found.get(argument) for argument in self.arguments)
