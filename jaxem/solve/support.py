"""Whether each component has the rows to support its spread.

A normal in D dimensions fits D + 1 rows exactly. On n rows, with p parameters, it overstates its
log-likelihood by about p n / (n - D - 2), which is p on many rows and has no bound on few. The same
is taken to hold of other densities and regressions, by the number of rows that they fit exactly.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem.algorithm import e_step
from jaxem.mstep.components import Components
from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Q
from jaxem.mstep.health import component_rows
from jaxem.passes import queries
from jaxem.passes.problem import Problem
from jaxem.program import graph
from jaxem.support.arrays import float_type, under_transform
from jaxem.support.compiling import compiled, compiled_if_large
from jaxem.support.steering import joined, on_host, possibly, sum_by, xp
from jaxem.support.tables import Table
from jaxem.support.thresholds import SAME_LABEL, TOLERATED_OPTIMISM


class Shortfall(NamedTuple):
    """For each component."""

    is_unsupported: Any
    optimism: Any
    """What its log-likelihood is overstated by, beyond what is tolerated."""


@dataclass(frozen=True)
class Support:
    problem: Problem
    params: Params
    """Any values, at which to see what each component reads."""

    def __post_init__(self) -> None:
        if under_transform() and self.problem.plan.components:
            _ = self.row_weight, self._needs  # not first inside a loop, from which they would leak

    @functools.cached_property
    def row_weight(self) -> Any:
        """What counts as one row. Weights that average less than 1 cannot be frequencies."""
        if all(part.weight is None for part in self.problem.plan.parts):
            return 1.0
        weights = queries.unit_weights(self.problem)
        return xp.minimum(1, weights.sum() / (weights > 0).sum(dtype=float_type()))

    def shortfall(self, rows: Any) -> Shortfall:
        """From the expected rows of `Health`."""
        # No component has more parameters than the model, so most fits need not count its own.
        if not rows.shape[-1] or not possibly(rows < self.problem.coordinates.size + 1):
            return Shortfall(rows < 0, 0 * rows)
        rows, (own, fitted_exactly) = rows / self.row_weight, self._needs
        # Responsibilities make counts fractional, so each bound is half a row from a whole one.
        is_few, spare = (rows > 0) & (rows < own + 0.5), rows - fitted_exactly - 1
        optimism = own * xp.maximum(rows / xp.maximum(spare, 0.5) - TOLERATED_OPTIMISM, 0)
        return Shortfall(is_few & (spare < 0.5), xp.where(is_few, optimism, 0))

    @functools.cached_property
    def _needs(self) -> tuple[Any, Any]:
        """Each component's own parameters, and the number of rows that they fit exactly."""
        own, exact = [], []
        for place, components in enumerate(self.problem.plan.components):
            term = components.terms[-1]
            size = math.prod(term.site.value.shape[len(term.factor.dims) :])
            count = self._own_parameters(place, components)
            by_column = count / (size * components.elements)
            # A centre alone cannot collapse. Covariances need rows beyond their share of values.
            own.append(count * (by_column > 1) - 0.5 * (by_column <= 1))
            rows = by_column + xp.clip(by_column - 2, 0, (size - 1) / 2)
            exact.append(xp.floor(rows + SAME_LABEL()))
        return joined(own, ()), joined(exact, ())

    def _own_parameters(self, place: int, components: Components) -> Any:
        term, count = components.terms[-1], components.count
        charts, updates = self.problem.coordinates.charts, self.problem.plan.updates
        own = np.zeros(count)
        # A closed form's entries are picked by the latents, so they need no probing.
        picked = [
            node
            for node in term.factor.cells.values()
            if count == 1 or graph.variables(node, "latent")
        ]
        for name in (node.name for node in graph.variables(picked, "param")):
            if updates[name].uses:
                own += math.prod(charts[name].coordinate_shape) / count
        names = tuple(name for name in term.parameters if not updates[name].uses)
        if names:
            plain, tagged = on_host(_pulls(self.problem.padded, self.params, place, names))
            for name in names:
                ratios = xp.nan_to_num(xp.ravel(tagged[name] / plain[name]))
                owners = xp.clip(xp.rint(ratios), 1, count)
                free = xp.ravel(charts[name].freedom()) * (abs(ratios - owners) < SAME_LABEL())
                own = own + sum_by(owners.astype(int) - 1, free, count)
        return own


def is_supported(problem: Problem, params: Params) -> Any:
    if not problem.plan.components:
        return np.True_
    rows = on_host(_rows(problem.padded, params))
    return ~Support(problem, params).shortfall(rows).is_unsupported.any()


@compiled()
def _rows(problem: Problem, params: Params) -> Any:
    return component_rows(Q(problem, params, e_step(problem, params)))


@compiled_if_large(2, 3)
def _pulls(problem: Problem, params: Params, place: int, names: tuple[str, ...]) -> Any:
    """The gradient of a random sum of a site's cells, and of that sum with each component's part
    multiplied by its number. Their ratio is that number for an entry that only it reads."""
    components, random = problem.plan.components[place], np.random.default_rng(0)
    term, sizes = components.terms[-1], components.sizes
    grid = np.arange(1, components.count + 1).reshape(list(sizes.values()))
    numbers = Table.of(grid, list(sizes)).on(term.axes)
    cells, pull = jax.vjp(
        lambda own: term.cells(problem.scope(params | own)), {name: params[name] for name in names}
    )
    plain = {name: random.uniform(1, 2, c.shape).astype(c.dtype) for name, c in cells.items()}
    tagged = {name: (c.T * numbers.T).T.astype(c.dtype) for name, c in plain.items()}
    return pull(plain)[0], pull(tagged)[0]
