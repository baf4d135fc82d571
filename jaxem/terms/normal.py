"""A normal site whose spread does not vary by row, and whose mean is at most linear in a design.

Its statistics are moments of the residuals from the current mean, so no digits cancel however far
the data lie from 0. The fast pass takes moments about one centre instead, and is trusted only
while every component is near that centre.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.families import gaussian
from jaxem.families.base import smallest
from jaxem.families.gaussian import diagonal
from jaxem.program import graph
from jaxem.support.arrays import epsilon
from jaxem.support.tables import Kind, Table, contract, keep, union
from jaxem.support.thresholds import MOST_CANCELLATION, SINGULAR, VARIANCE_FLOOR
from jaxem.terms import gaps
from jaxem.terms.base import Cells, Collector, F, I, J, P, Q, Rows, Statistics
from jaxem.terms.linear import Linear

FEW_COLUMNS, COLUMNS_PER_COMPONENT = 16, 4

_einsum = functools.partial(jnp.einsum, precision="highest")


def _outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]


class Normal(Linear):
    @property
    def size(self) -> int:
        return math.prod(self.site.value.shape[len(self.factor.dims) :])

    @property
    def spread_name(self) -> str:
        assert isinstance(self.family, gaussian.Gaussian)
        return self.family.spread_name

    def width(self, fast: bool) -> int:
        if fast and self.has_fast_form and not self._is_wide:
            return super().width(fast)
        columns = self.factor.local.size + 1 if self.factor.local else 1
        held = self.size * columns
        if most := self.factor.gaps:
            held = held + most**2 if self._has_few_gaps(most) else held * self.size
        return self.elements * self.states * held

    @property
    def products(self) -> int:
        of_gaps = int(gaps.work(self.factor.gaps, self.size)) if self.factor.gaps else 0
        return self.elements * self.states * (self.size * (self.size // 8) + of_gaps)

    @property
    def has_fast_form(self) -> bool:  # type: ignore[override]
        return self.factor.kind == "statistics" and not 0 < self.factor.gaps < self.size

    @property
    def _is_wide(self) -> bool:
        """Then too few components share each row's products of columns to repay building them."""
        return self.size > max(FEW_COLUMNS, COLUMNS_PER_COMPONENT * self.states)

    def mean(self, cells: Cells) -> Array:
        return gaussian.vector(cells, cells["loc"])

    def _centre(self, cells: Cells) -> Array:
        across = tuple(i for i, axis in enumerate(self.axes) if axis.kind != Kind.PLATE)
        return cells["loc"].mean(across, keepdims=True)

    def coefficients(self, cells: Cells, fast: bool) -> Cells:
        if fast and self.has_fast_form:
            centre = self._centre(cells)
            if self._is_wide:
                spread = gaussian.spread(cells)
                shift = _einsum("...ij,...j->...i", spread.whitening, cells["loc"] - centre)
                return {"centre": centre, "shift": shift} | spread._asdict()
            return {
                "centre": centre,
                "natural": self.family.natural(cells | {"loc": cells["loc"] - centre}),
            }
        if self.factor.gaps:
            spread, covariance = gaussian.spread(cells), gaussian.gram(gaussian.root(cells).mT)
            return (
                cells | spread._asdict() | {"precision": spread.precision, "covariance": covariance}
            )
        return cells | gaussian.spread(cells)._asdict()

    def log_density(self, coefficients: Cells, rows: Rows, fast: bool) -> tuple[Table, Collector]:
        x, present = rows.observed()
        event = (I,) * self.family.event_ndim
        if fast and self.has_fast_form:
            # A partly missing row puts NaN in the sums, and so sends the pass to the careful form.
            centred = x - Table.of(coefficients["centre"], self.axes + event)
            about_centre = self._by_whitening if self._is_wide else self._by_products
            return about_centre(coefficients, rows, keep(present, centred), present)
        if self.factor.row is None:
            mean = rows.lift(coefficients["loc"], *event)
        else:
            mean = rows.table(self.factor.row, coefficients.get("local"))
        residual, found = keep(present, x - mean), None
        if self.factor.gaps:
            found = self.conditioned(coefficients, rows, residual)
            log_density, residual = found[:2]
        else:
            whitening = rows.lift(coefficients["whitening"], I, J)
            white = contract(
                whitening, residual.rename({I: J}), set(union(whitening, residual)) - {J}
            )
            distance = white.map(lambda w: w * w / 2).reduce(jnp.sum, [I])
            log_density = rows.lift(coefficients["log_peak"]) - distance

        def collect(responsibility: Table) -> Statistics:
            weight = keep(present, responsibility.spread(x.reduce(jnp.sum, [I]).axes, x.sizes))
            return self._moments(rows, weight, keep(present, x), residual, found)

        return rows.summed(keep(present, log_density)), collect

    def _by_products(
        self, coefficients: Cells, rows: Rows, x: Table, present: Table | None
    ) -> tuple[Table, Collector]:
        """The density is linear in the columns and their products."""
        axes, natural = tuple(axis for axis in x.axes if axis != I), coefficients["natural"]
        columns = [axis for axis in axes if axis not in self.kept]
        if present or not columns:
            statistics = self.family.statistics(
                x.on((I, *axes)), present.on(axes) if present else 1
            )
            return self.from_features(natural, rows, Table.of(statistics, (F, *axes)))
        # Complete columns share the statistic 1, which would be a third of the work.
        products = Table.of(gaussian.products(x.on((I, *axes))), (F, *axes))
        ones = Table.of(1.0).spread(columns, x.sizes)

        def collect(responsibility: Table) -> Statistics:
            sums = rows.collect(responsibility, products, f=self.features - 1)
            return {
                "sums": jnp.concatenate([rows.collect(responsibility, ones)[..., None], sums], -1)
            }

        constant = contract(rows.lift(natural[..., 0]), ones, self.kept)
        return constant + contract(rows.lift(natural[..., 1:], F), products, self.kept), collect

    def _by_whitening(
        self, coefficients: Cells, rows: Rows, x: Table, present: Table | None
    ) -> tuple[Table, Collector]:
        whitening, other = rows.lift(coefficients["whitening"], I, J), x.rename({I: J})
        white = contract(whitening, other, set(union(whitening, x)) - {J}) - rows.lift(
            coefficients["shift"], I
        )
        distance = white.map(lambda w: w * w / 2).reduce(jnp.sum, [I])

        def collect(responsibility: Table) -> Statistics:
            weight = keep(present, responsibility.spread(set(x.axes) - {I}, x.sizes))
            return {
                "rows": rows.collect(weight, Table.of(1.0)),
                "first": rows.collect(weight, x, i=self.size),
                "second": rows.collect(weight * x, other, i=self.size, j=self.size),
            }

        return rows.summed(keep(present, rows.lift(coefficients["log_peak"]) - distance)), collect

    def conditioned(self, coefficients: Cells, rows: Rows, residual: Table) -> gaps.Conditioned:
        most = min(self.factor.gaps, rows.scope.sizes.get(gaps.MOST, self.size))
        if not self._has_few_gaps(most):
            return gaps.on_present(rows.lift(coefficients["covariance"], I, J), residual)
        matrices = (rows.lift(coefficients[name], I, J) for name in ("precision", "whitening"))
        log_peak = rows.lift(coefficients["log_peak"])
        return gaps.on_gaps(next(matrices), next(matrices), log_peak, residual, most)

    def _has_few_gaps(self, most: int) -> bool:
        is_shared = all(axis.kind == Kind.LATENT for axis in self.axes)
        return is_shared and gaps.has_few_gaps(most, self.size)

    def _moments(
        self, rows: Rows, weight: Table, x: Table, residual: Table, found: gaps.Conditioned | None
    ) -> Statistics:
        size, other = self.size, residual.rename({I: J})
        moments = {
            "rows": rows.collect(weight, Table.of(1.0)),
            "scatter": rows.collect(weight * residual, other, i=size, j=size),
        }
        if found and found.places:
            moments["scatter"] += gaps.summed_unseen(
                found, weight, self.axes, rows.scope.sizes, size
            )
        elif found:
            moments["scatter"] += rows.collect(weight, found.unseen, i=size, j=size)
        if self.factor.row is None:
            return moments | {"residual": rows.collect(weight, residual, i=size)}
        moments["level"] = rows.collect(weight, x.map(lambda v: jnp.nan_to_num(v) ** 2), i=size)
        if self.factor.design:
            dims = (*self.factor.dims, *(I,) * self.family.event_ndim, P)
            design, count = rows.scope.table(self.factor.design, dims), self.factor.design.shape[-1]
            twin = design.rename({I: J, P: Q})
            moments["cross"] = rows.collect(weight * other, design, i=size, j=size, p=count)
            moments["gram"] = rows.collect(weight * design, twin, i=size, j=size, p=count, q=count)
        return moments

    def about_means(self, cells: Cells, statistics: Statistics) -> Statistics:
        if not self.has_fast_form:
            return statistics
        if self._is_wide:
            rows, first, second = (statistics[name] for name in ("rows", "first", "second"))
        else:
            place = np.zeros((self.size + 1, self.size + 1), int)
            place[np.triu_indices(self.size + 1)] = np.arange(self.features)
            moments = statistics["sums"][..., np.maximum(place, place.T)]
            rows, first, second = moments[..., 0, 0], moments[..., 0, 1:], moments[..., 1:, 1:]
        offset = gaussian.vector(cells, cells["loc"] - self._centre(cells))
        return {
            "rows": rows,
            "residual": first - rows[..., None] * offset,
            "scatter": _shifted(second, first, rows, offset),
        }

    def trusts_fast_form(self, cells: Cells) -> Any:
        return (
            not self.has_fast_form
            or (self._cancellation(cells) < self.size * MOST_CANCELLATION()).all()
        )

    def _cancellation(self, cells: Cells) -> Array:
        """By what factor the terms of the fast form exceed their sum."""
        reach = abs(gaussian.vector(cells, cells["loc"] - self._centre(cells)))
        reach += jnp.sqrt((gaussian.root(cells) ** 2).sum(-1))
        return (abs(gaussian.spread(cells).precision) * _outer(reach, reach)).sum((-2, -1))

    def scatter(self, cells: Cells, anchor: Cells, statistics: Statistics) -> Array:
        """The summed outer products of the residuals from the mean in `cells`."""
        if self.factor.row is None:
            moved = self.mean(cells) - self.mean(anchor)
            return _shifted(
                statistics["scatter"], statistics["residual"], statistics["rows"], moved
            )
        if not self.factor.design:
            return statistics["scatter"]
        moved = cells["local"] - anchor["local"]
        cross = _einsum("...ijp,...p->...ij", statistics["cross"], moved)
        square = _einsum("...ijpq,...p,...q->...ij", statistics["gram"], moved, moved)
        return statistics["scatter"] - cross - cross.mT + square

    def pull(self, cells: Cells, anchor: Cells, statistics: Statistics) -> tuple[Array, Array]:
        """The gradient and negative Hessian of the expected log density in each cell's mean."""
        rows, precision = statistics["rows"][..., None], gaussian.spread(cells).precision
        residual = statistics["residual"] - rows * (self.mean(cells) - self.mean(anchor))
        return (precision * residual[..., None, :]).sum(-1), rows[..., None] * precision

    def least_variance(self, cells: Cells, statistics: Statistics) -> Array:
        """The variance of rounding error in each cell's own rows."""
        if self.factor.row is None:
            level = self.mean(cells) ** 2
        else:
            level = (
                statistics["level"]
                / jnp.where(statistics["rows"] > 0, statistics["rows"], 1)[..., None]
            )
        return epsilon() ** 2 * level + smallest()

    def expected(self, cells: Cells, anchor: Cells, statistics: Statistics) -> Array:
        spread, scatter = gaussian.spread(cells), self.scatter(cells, anchor, statistics)
        return (statistics["rows"] * spread.log_peak).sum() - (spread.precision * scatter).sum() / 2

    def rounding(self, cells: Cells, statistics: Statistics) -> Array:
        spread = gaussian.spread(cells)
        rows = statistics["rows"]
        error = abs(spread.precision * statistics["scatter"]).sum((-2, -1))
        error += rows * abs(spread.log_peak)
        if self.factor.row is None:
            error += rows * jnp.minimum(self._cancellation(cells), self.size * MOST_CANCELLATION())
            return epsilon() * error.sum()
        # A computed mean is rounded at the level of its terms, which moves each residual.
        level = statistics["level"]
        if self.factor.design:
            level += _einsum("...iipp,...p->...i", statistics["gram"], cells["local"] ** 2)
        shift = jnp.sqrt(level * diagonal(statistics["scatter"])) * diagonal(spread.precision)
        return epsilon() * (error.sum() + shift.sum())

    @property
    def spread(self) -> Any:
        return self.factor.cells[self.spread_name]

    def collapsed(self, cells: Cells, statistics: Statistics) -> Table | None:
        if not graph.variables(self.spread, "param"):
            return None
        lower = gaussian.root(cells)
        floor = VARIANCE_FLOOR * jnp.nan_to_num(self.least_variance(cells, statistics))
        if self.size > 1:
            floor += SINGULAR() * (lower**2).sum(-1)
        # The shares of a whitened residual that such errors in each column would make up.
        blur = (gaussian.spread(cells).whitening ** 2 * floor[..., None, :]).sum((-2, -1))
        defined = jnp.isfinite(cells[self.spread_name]).all()
        flat = ~(blur < 1) & ~(statistics["rows"] <= 0)
        return Table.of(flat & defined, self.axes)

    def counts(self, statistics: Statistics) -> Table:
        return Table.of(statistics["rows"], self.axes)


def _shifted(second: Array, first: Array, rows: Array, shift: Array) -> Array:
    """Second moments about a point `shift` further on."""
    mixed = _outer(first - rows[..., None] * shift / 2, shift)
    return second - mixed - mixed.mT
