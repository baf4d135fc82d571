"""Q: the expected log joint density as a function of the parameters, from one E-step's sums."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.families.base import is_log_zero, reported
from jaxem.mstep.coordinates import Coordinates, Params
from jaxem.program import graph
from jaxem.program.graph import Node
from jaxem.program.sites import Site
from jaxem.terms.base import Cells, Statistics, Term
from jaxem.terms.scope import Scope

if TYPE_CHECKING:
    from jaxem.passes.problem import Problem


class Expectations(NamedTuple):
    """What an E-step adds up. Those of blocks, batches and devices add."""

    log_likelihood: Array
    objective: Array
    """The log-likelihood; under seeds, the expected log joint."""
    statistics: list[Statistics]
    """For each term."""
    weighings: Any = ()
    """For each of the plan's components: see `Components.weighing`."""
    memberships: Any = None
    """For the search alone: see `passes/memberships.py`."""


def log_prior(priors: list[Site], scope: Scope) -> Array:
    densities = graph.evaluate([prior.log_prob for prior in priors], scope.known)
    return sum((density.sum() for density in densities), jnp.zeros(()))


class Q:
    """`params` are those of the E-step, and `anchors` each term's arguments there."""

    def __init__(self, problem: "Problem", params: Params, expectations: Expectations) -> None:
        self.problem, self.params, self.expectations = problem, params, expectations
        self.priors, terms = problem.plan.description.priors, problem.plan.terms
        self.anchors = {term: term.cells(problem.scope(params)) for term in terms}
        self.statistics = dict(zip(terms, expectations.statistics, strict=True))
        self.log_prior = log_prior(self.priors, problem.scope(params))
        self.is_unbounded = is_log_zero(-self.log_prior)

    def cells(self, term: Term, params: Params) -> Cells:
        """A term's arguments at these parameters. Those that have not moved are not redone."""
        scope = self.problem.scope(params)

        def cell(name: str, node: Node) -> Array:
            has_moved = any(
                v.op == "param" and params[v.name] is not self.params[v.name] for v in node.reads
            )
            return term.cell(name, scope) if has_moved else self.anchors[term][name]

        return {name: cell(name, node) for name, node in term.factor.cells.items()}

    def along(self, params: Params, coordinates: Coordinates) -> Callable[[Array], Array]:
        """Q in these coordinates, with the other `params` held, and less what they do not touch."""
        names = coordinates.charts.keys()
        terms = [term for term in self.anchors if not names.isdisjoint(term.parameters)]
        priors = [p for p in self.priors if any(v.name in names for v in p.log_prob.reads)]

        def value(x: Array) -> Array:
            moved = params | coordinates.values(x)
            parts = (
                t.expected(self.cells(t, moved), self.anchors[t], self.statistics[t]) for t in terms
            )
            return sum(parts, log_prior(priors, self.problem.scope(moved)))

        return value

    def gradient(self, names: Collection[str], held: dict[str, Array]) -> dict[str, Array]:
        """By Fisher's identity, that of the objective too. It is 0 for what is `held`."""
        if not names:
            return {}
        block = self.problem.coordinates.only(names)
        slopes = block.split(jax.grad(self.along(self.params, block))(block.locate(self.params)))
        return slopes | {name: slopes[name] * ~marks for name, marks in held.items()}

    @property
    def log_likelihood(self) -> Array:
        return jnp.where(self.problem.valid, reported(self.expectations.log_likelihood), jnp.nan)

    @property
    def objective(self) -> Array:
        total = reported(self.expectations.objective + self.log_prior)
        return jnp.where(self.problem.valid, jnp.where(self.is_unbounded, jnp.inf, total), jnp.nan)

    @property
    def size(self) -> Array:
        """The scale of the objective: no numerical step aims to gain more."""
        return abs(self.expectations.objective) + self.problem.sample_size

    @cached_property
    def density_error(self) -> Array:
        return sum((t.density_error(own) for t, own in self.statistics.items()), jnp.zeros(()))
