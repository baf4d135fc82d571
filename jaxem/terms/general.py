"""Any other density: its statistics are the gradient and curvature of its log over the rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.families.base import log_zero
from jaxem.support.arrays import epsilon
from jaxem.support.linalg import DIRECTIONS_AT_ONCE, gradient_and_hessian
from jaxem.support.tables import Table, combine, contract, keep
from jaxem.support.thresholds import SPIKE_SHARE, SPIKE_WIDTH
from jaxem.terms.base import Cells, Collector, I, J, Rows, Statistics, Term


class General(Term):
    @property
    def _count(self) -> int:
        return self.factor.local.size if self.factor.local else 0

    @property
    def _can_collapse(self) -> bool:
        return self.site.continuous and self.site.role == "observed" and bool(self._count)

    def width(self, fast: bool) -> int:
        event = math.prod(self.site.value.shape[len(self.factor.dims) :]) if self.site.value else 1
        # A layer of a network is about as wide as the root of its number of weights.
        each = (
            math.isqrt(self._count) if self.factor.is_wide else min(self._count, DIRECTIONS_AT_ONCE)
        )
        return self.elements * self.states * event * (1 + each)

    @property
    def num_statistics(self) -> int:
        return math.prod(self.shape) * self._count ** (1 if self.factor.is_wide else 2)

    def log_density(self, coefficients: Cells, rows: Rows, fast: bool) -> tuple[Table, Collector]:
        x, present = rows.observed() if self.factor.x else (None, rows.mask)
        local = coefficients.get("local")

        def log_density(local: Array | None) -> Table:
            assert self.factor.row is not None
            table = rows.table(self.factor.row, local)
            return keep(present, table.map(lambda v: jnp.where(v < log_zero(), log_zero(), v)))

        elements = log_density(local)

        def collect(responsibility: Table) -> Statistics:
            if local is None:
                return {}

            def expected(local: Array) -> Array:
                return (responsibility * rows.summed(log_density(local))).values.sum()

            if self.factor.is_wide:
                statistics = {"gradient": jax.grad(expected)(local)}
            else:
                gradient, hessian = gradient_and_hessian(expected, local)
                statistics = {"gradient": gradient, "hessian": hessian}
            assert self.factor.magnitude is not None
            size = rows.summed(keep(present, rows.table(self.factor.magnitude)))
            statistics["magnitude"] = contract(responsibility, size, ()).values
            if x and self._can_collapse:
                marks = {
                    "rows": keep(present, Table.of(1.0)),
                    "spikes": keep(present, _spikes(x, elements)),
                }
                statistics |= {
                    name: rows.collect(responsibility, rows.summed(mark))
                    for name, mark in marks.items()
                }
                # Its cells need not tell the values of its latents apart.
                counts = contract(responsibility, rows.summed(marks["rows"]), self.latents)
                statistics["counts"] = counts.full(self.latents, rows.scope.sizes)
            return statistics

        return rows.summed(elements), collect

    def expected(self, cells: Cells, anchor: Cells, statistics: Statistics) -> Array:
        """Exact to second order at the anchor; if the term is wide, to first."""
        if not statistics:
            return jnp.zeros(())
        moved = cells["local"] - anchor["local"]
        bend = 0 if self.factor.is_wide else (statistics["hessian"] * moved[..., None, :]).sum(-1)
        return (moved * (statistics["gradient"] + bend / 2)).sum()

    def density_error(self, statistics: Statistics) -> Array:
        return epsilon() * statistics.get("magnitude", jnp.zeros(()))

    def collapsed(self, cells: Cells, statistics: Statistics) -> Table | None:
        if not self._can_collapse:
            return None
        return Table.of(
            statistics["spikes"] > SPIKE_SHARE * jnp.minimum(statistics["rows"], 1), self.axes
        )

    @property
    def spread(self) -> Any:
        is_observed = self._can_collapse and self.factor.x
        return (self.factor.cells, self.factor.row) if is_observed else None

    def counts(self, statistics: Statistics) -> Table:
        return Table.of(statistics["counts"], self.latents)


def _spikes(x: Table, log_density: Table) -> Table:
    """1 where the density is so high that it must vary within the value's rounding error."""
    step = x.map(lambda v: jnp.where(v == 0, epsilon() ** 2, SPIKE_WIDTH() * abs(v)))
    log_volume = step.map(jnp.log).reduce(jnp.sum, [I, J])
    return combine(lambda density, volume: (density + volume > 0) * 1.0, log_density, log_volume)
