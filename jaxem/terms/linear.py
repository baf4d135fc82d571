"""An exponential family whose arguments do not vary by row: two matrix products a block."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxem.families.base import Family
from jaxem.support.arrays import epsilon, float_type
from jaxem.support.tables import Table, contract, keep, union
from jaxem.support.thresholds import CANCELLED, OVERFLOW_POWER
from jaxem.terms.base import Cells, Collector, F, I, Rows, Statistics, Term


class Linear(Term):
    """log p = natural . T(x), and the statistics are the sum of responsibility * T(x)."""

    @property
    def family(self) -> Family:
        assert self.site.family is not None
        return self.site.family

    @functools.cached_property
    def features(self) -> int:
        examples = {
            name: jax.ShapeDtypeStruct(node.shape[len(self.factor.dims) :], node.dtype)
            for name, node in self.site.arguments.items()
        }
        return jax.eval_shape(self.family.natural, examples).shape[-1]

    def width(self, fast: bool) -> int:
        if self.site.role == "latent" and not self.factor.keys:
            return 0
        return self.elements * self.features * (self.states if self.factor.keys else 1)

    @property
    def num_statistics(self) -> int:
        return math.prod(self.shape) * self.features

    def coefficients(self, cells: Cells, fast: bool) -> Cells:
        return {"natural": self.family.natural(cells)}

    def sufficient(self, rows: Rows, x: Table, present: Table | None) -> Table:
        """T(x), and zero wherever the site is absent."""
        trials = rows.table(self.factor.trials) if self.factor.trials else None
        axes = tuple(axis for axis in union(x, trials or x) if axis != I)
        values = x.on((I, *axes) if self.family.event_ndim else axes)
        fixed: Any = self.features
        if trials:
            values, fixed = values + 0 * trials.on(axes), trials.on(axes)
        return keep(present, Table.of(self.family.statistics(values, fixed), (F, *axes)))

    def log_density(self, coefficients: Cells, rows: Rows, fast: bool) -> tuple[Table, Collector]:
        x, present = rows.observed()
        # Any value in the support will do where the site is absent, to keep NaN from a slope.
        x = keep(present, x, 0.5) if self.site.continuous else x
        return self.from_features(coefficients["natural"], rows, self.sufficient(rows, x, present))

    def from_features(self, natural: Array, rows: Rows, features: Table) -> tuple[Table, Collector]:
        def collect(responsibility: Table) -> Statistics:
            return {"sums": rows.collect(responsibility, features, f=self.features)}

        return contract(rows.lift(natural, F), features, self.kept), collect

    def expected(self, cells: Cells, anchor: Cells, statistics: Statistics) -> Array:
        return (self.family.natural(cells) * statistics["sums"]).sum()

    def rounding(self, cells: Cells, statistics: Statistics) -> Array:
        return epsilon() * abs(self.family.natural(cells) * statistics["sums"]).sum()

    def collapsed(self, cells: Cells, statistics: Statistics) -> Table | None:
        if not self.site.continuous or not self.parameters:
            return None
        natural, sums = self.family.natural(cells), statistics["sums"]
        rows = sums[..., self.family.rows_statistic]
        # A narrowing density shows as terms that cancel to the last digits, or that overflow.
        cancels = epsilon() * abs(natural * sums).sum(-1) > CANCELLED() * rows
        overflows = abs(natural).max(-1) > float(np.finfo(float_type()).max) ** OVERFLOW_POWER
        return Table.of((rows > 0) & (cancels | overflows), self.axes)

    @property
    def spread(self) -> Any:
        return self.factor.cells if self.site.continuous else None

    def counts(self, statistics: Statistics) -> Table:
        return Table.of(statistics["sums"][..., self.family.rows_statistic], self.axes)
