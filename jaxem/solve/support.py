"""Whether each component has the rows to support its spread.

A normal in D dimensions fits D + 1 rows exactly. On n rows, with p parameters, it overstates its
log-likelihood by about p n / (n - D - 2), which is p on many rows and has no bound on few. The same
is taken to hold of other densities and regressions, by the number of rows that they fit exactly.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.algorithm import e_step
from jaxem.mstep.components import Components
from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Expectations, Q
from jaxem.mstep.health import component_rows
from jaxem.mstep.rules import RULES
from jaxem.passes import queries
from jaxem.passes.blocks import block_of
from jaxem.passes.plan import Plan
from jaxem.passes.problem import Problem
from jaxem.program import graph
from jaxem.program.layout import latent_axis
from jaxem.support.arrays import float_type, under_transform
from jaxem.support.compiling import compiled, compiled_if_large
from jaxem.support.errors import DataError
from jaxem.support.steering import joined, on_host, possibly, sum_by, without_slope, xp
from jaxem.support.tables import Axis, Table
from jaxem.support.thresholds import SAME_LABEL, TOLERATED_OPTIMISM
from jaxem.terms.base import I, J, Rows, Term
from jaxem.terms.scope import Scope


class Shortfall(NamedTuple):
    """For each component."""

    is_unsupported: Any
    optimism: Any
    """What its log-likelihood is overstated by, beyond what is tolerated."""


class _Needs(NamedTuple):
    """For each component."""

    parameters: Any
    by_column: Any
    fitted_exactly: Any
    """The number of rows that its parameters can fit exactly."""


@dataclass(frozen=True)
class Support:
    problem: Problem
    params: Params
    """Any values, at which to see what each component reads."""

    def __post_init__(self) -> None:
        if under_transform() and self.problem.plan.components:
            _ = self.row_weight, self._needs, self._is_open  # they would leak from inside a loop

    @functools.cached_property
    def row_weight(self) -> Any:
        """No row counts for less than this, so a count over it is at least the number of rows."""
        if all(part.weight is None for part in self.problem.plan.parts):
            return 1.0
        weights = queries.unit_weights(self.problem)
        return xp.where(weights > 0, weights, 1).min(initial=1)

    def shortfall(self, rows: Any) -> Shortfall:
        """From the expected rows of `Health`."""
        # No component has more parameters than the model, so most fits need not count its own.
        if not rows.shape[-1] or not possibly(rows < self.problem.coordinates.size + 1):
            return Shortfall(rows[..., 0, :] < 0, 0 * rows[..., 0, :])
        (rows, fewest, distinct), needs = xp.moveaxis(rows, -2, 0), self._needs
        rows, fewest = xp.minimum(rows / self.row_weight, distinct), fewest / self.row_weight
        # Responsibilities make counts fractional, so each bound is half a row from a whole one.
        # A centre alone cannot collapse.
        is_few = (rows > 0) & (rows < needs.parameters + 0.5) & (needs.by_column > 1)
        spare = rows - needs.fitted_exactly - 1
        excess = xp.maximum(rows / xp.maximum(spare, 0.5) - TOLERATED_OPTIMISM, 0)
        has_thin_column = (needs.by_column >= 2) & (fewest > 0) & (fewest < 2.5)
        is_few, has_thin_column = is_few & self._is_open, has_thin_column & self._is_open
        is_unsupported = (is_few & (spare < 0.5)) | has_thin_column
        return Shortfall(is_unsupported, xp.where(is_few, needs.parameters * excess, 0))

    def among_ties(self, rows: Any, params: Params) -> Any:
        """The `rows` of a pass that knew no ties, counted again if those could matter."""
        problem = with_ties(self.problem)
        most = max((table.values.max() for table in problem.ties.values()), default=0)
        is_close = most and self.shortfall(rows / most).is_unsupported.any()
        return _rows_at(problem, params) if is_close else rows

    @functools.cached_property
    def _is_open(self) -> Any:
        """For each component, whether its spread can reach 0, with no bound in the way."""
        charts, found = self.problem.coordinates.charts, []
        for each in self.problem.plan.components:
            is_open = xp.asarray([charts[name].reaches_zero for name in each.free]).any()
            found.append(xp.full(each.count, is_open | (not each.is_held)))
        return xp.concatenate(found)

    @functools.cached_property
    def _needs(self) -> _Needs:
        found = []
        for place, components in enumerate(self.problem.plan.components):
            term = components.terms[-1]
            size = math.prod(term.site.value.shape[len(term.factor.dims) :])
            count = self._own_parameters(place, components)
            by_column = count / (size * math.prod(components.columns.values()))
            # Covariances need rows beyond their share of the values.
            exact = by_column + xp.clip(by_column - 2, 0, (size - 1) / 2)
            found.append((count, by_column, xp.floor(exact + SAME_LABEL())))
        return _Needs(*(joined(each, ()) for each in zip(*found, strict=True)))

    def _own_parameters(self, place: int, components: Components) -> Any:
        """For each component, the free values that nothing else reads."""
        term, count = components.terms[-1], components.count
        charts, updates = self.problem.coordinates.charts, self.problem.plan.updates
        own = np.zeros(count)
        # A closed form's entries are picked by the latents, so they need no probing.
        picked = [
            n for n in term.factor.cells.values() if count == 1 or graph.variables(n, "latent")
        ]
        for name in (node.name for node in graph.variables(picked, "param")):
            if uses := updates[name].uses:
                mine, others = (
                    {
                        i
                        for use in uses
                        if (use.term in components.terms) == is_mine
                        for i in use.index.flat
                    }
                    for is_mine in (True, False)
                )
                events = charts[name].shape[: -RULES[uses[0].quantity].event_ndim or None]
                each = math.prod(charts[name].coordinate_shape) / math.prod(events)
                own += len(mine - others - {-1}) * each / count
        names = tuple(name for name in term.parameters if not updates[name].uses)
        if names:
            plain, tagged = on_host(_pulls(self.problem.padded, self.params, place, names))
            for name in names:
                ratios = xp.nan_to_num(xp.ravel(tagged[name] / plain[name]))
                owners = xp.clip(xp.rint(ratios), 1, count)
                is_own = abs(ratios - owners) < SAME_LABEL()
                own = own + sum_by(
                    owners.astype(int) - 1, xp.ravel(charts[name].freedom()) * is_own, count
                )
        return xp.round(own, 3)


def require_enough_rows(plan: Plan) -> None:
    """Refuse a wide covariance that is singular from any start, and so spare the search."""
    for name, update in plan.updates.items():
        if update.uses and update.uses[0].quantity == "covariance" and not update.prior:
            sites = [use.term.site for use in update.uses]
            rows, columns = sum(math.prod(site.shape) for site in sites), sites[0].value.shape[-1]
            if rows < columns:
                raise DataError(
                    f"Site {sites[0].name!r} has {rows} rows, too few for the covariance {name!r} "
                    f"of {columns} columns. Use a diagonal one, or give it a prior. Are rows and "
                    "columns swapped?"
                )


def with_ties(problem: Problem) -> Problem:
    """Rows that are repeated support a component no better than one row with their weight."""
    ties = {}
    for index, part in enumerate(problem.plan.parts):
        rows = part.group.rows
        is_needed = any(each.terms[-1] in part.terms for each in problem.plan.components)
        if is_needed and rows and not part.group.links:
            marks = _fingerprints(problem, rows, problem.sizes(index)[rows])
            ordered = xp.sort(marks)
            if possibly(ordered[1:] == ordered[:-1]):
                _, kinds, counts = xp.unique(
                    marks, False, True, True, **({"size": len(marks)} if under_transform() else {})
                )
                ties[index] = Table(counts[kinds].astype(float_type()), (rows,))
    return replace(problem, ties=ties)


def _fingerprints(problem: Problem, axis: Axis, count: int) -> Any:
    """A whole number for each row, from the bits of its data."""
    total = np.zeros(count, f"u{float_type().itemsize}")
    for place, values in enumerate(problem.columns(axis)):
        bits = without_slope(values).astype(float_type(), copy=False).view(total.dtype)
        odd = np.random.default_rng(place).integers(2**31, size=len(bits), dtype=total.dtype) | 1
        # A round number has all its bits in the upper half, which a product would shift out.
        total = total + xp.einsum("i,ij", odd, bits ^ (bits >> 4 * total.itemsize))
    return total


def is_supported(problem: Problem, params: Params) -> Any:
    if not problem.plan.components:
        return np.True_
    problem = problem if problem.batches else with_ties(problem)
    return ~Support(problem, params).shortfall(_rows_at(problem, params)).is_unsupported.any()


def _rows_at(problem: Problem, params: Params) -> Any:
    expectations = problem.summed(lambda own, _: _e_step(own, params))
    return on_host(_rows(problem.padded, params, expectations))


_e_step = compiled()(e_step)


@compiled_if_large()
def _rows(problem: Problem, params: Params, expectations: Expectations) -> Any:
    return component_rows(Q(problem, params, expectations))


@compiled_if_large(2, 3)
def _pulls(problem: Problem, params: Params, place: int, names: tuple[str, ...]) -> Any:
    """The gradient of a random sum of what the sites read, and of that sum with each component's
    part multiplied by its number. Their ratio is that number for an entry that only it reads."""
    components, random = problem.plan.components[place], np.random.default_rng(0)
    grid = np.arange(1, components.count + 1).reshape(list(components.sizes.values()))
    readers = [
        (index, term)
        for index, part in enumerate(problem.plan.parts)
        for term in part.terms
        if not set(names).isdisjoint(term.parameters) and term not in components.terms[:-1]
    ]

    def sums(own: Params) -> tuple[Any, Any]:
        plain = tagged = jnp.zeros(())
        for index, term in readers:
            is_site = term is components.terms[-1]
            tags = Table.of(grid, list(components.sizes)) if is_site else Table.of(np.pi)
            for table in _read_by(term, block_of(problem, index, params | own).scope):
                terms = table.map(lambda v: v * random.uniform(1, 2, v.shape).astype(v.dtype))
                plain, tagged = plain + terms.values.sum(), tagged + (terms * tags).values.sum()
        return plain, tagged

    return jax.jacrev(sums)({name: params[name] for name in names})


def _read_by(term: Term, scope: Scope) -> list[Table]:
    """A term's cells; and where the latents pick from those only in each row, what they pick."""
    cells, row = term.cells(scope), term.factor.row
    tables = {name: Table.of(c, (*term.axes, I, J)[: c.ndim]) for name, c in cells.items()}
    if (
        row
        and "local" in cells
        and set(map(latent_axis, graph.variables(row, "latent"))) - set(term.axes)
    ):
        tables["local"] = Rows(term, scope).table(row, cells["local"]).map(jnp.nan_to_num)
    return list(tables.values())
