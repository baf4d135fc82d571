"""A categorical site whose log probabilities are looked up, and whose counts are added in place.

That costs the same for any number of levels, where a product with indicators costs one for each.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxem.program.layout import latent_axis
from jaxem.support.tables import Kind, Table, keep
from jaxem.terms.base import KEY, Cells, Collector, F, Rows, Statistics
from jaxem.terms.linear import Linear

FEW_LEVELS = 32
"""Up to here a matrix product is the quicker, if all rows share their probabilities."""
FEW_MOVES = 8
"""So many transition matrices are left for a chain to choose from, and not laid out by step."""


class Levels(Linear):
    @property
    def is_quicker(self) -> bool:
        if self.family.name != "Categorical":
            return False
        return self.site.role == "latent" or bool(self.factor.keys) or self.features > FEW_LEVELS

    def width(self, fast: bool) -> int:
        is_constant = self.site.role == "latent" and not self.factor.keys
        return 0 if is_constant else self.elements * self.states

    def rounding(self, cells: Cells, statistics: Statistics) -> Any:
        """Its log probabilities have one sign, so they lose no more than their total does."""
        return 0.0

    def key_of_table(self, rows: Rows) -> Table | None:
        is_move = any(z.settings["step"] == "previous" for z in self.factor.placed.latents)
        is_few = 1 < math.prod(self.factor.keys.values()) <= FEW_MOVES
        is_plain = rows.key and all(axis.kind != Kind.LATENT for axis in rows.key.axes)
        is_alone = self.site.role == "latent" and not self.factor.poison
        return rows.key if is_move and is_few and is_plain and is_alone else None

    def log_density(self, coefficients: Cells, rows: Rows, fast: bool) -> tuple[Table, Collector]:
        if self.site.role == "latent":
            return self._of_every_level(coefficients["natural"], rows)
        x, present = rows.observed()
        level = keep(present, x).map(lambda values: values.astype(jnp.int32))
        sizes = dict(zip((*self.axes, F), (*self.shape, self.features), strict=True))
        # The latents that pick no entry of the data stay side by side, and are looked up together.
        free = [a for a in self.axes if a.kind == Kind.LATENT and a not in level.axes]
        picked = [axis for axis in sizes if axis not in free]
        place = Table.of(np.int32(0))
        for axis in picked:
            own = {F: level, KEY: rows.key}.get(axis) or Table.of(jnp.arange(sizes[axis]), [axis])
            place = place * Table.of(np.int32(sizes[axis])) + own
        place = place.map(lambda values: lax.optimization_barrier(values.astype(jnp.int32)))
        shape, count = [sizes[a] for a in free], math.prod(sizes[a] for a in picked)
        natural = Table.of(coefficients["natural"], list(sizes)).full(picked + free, sizes)
        table = Table.of(natural.reshape(count, *shape), (F, *free)).take(F, place)

        def collect(responsibility: Table) -> Statistics:
            axes = [*free, *place.axes]
            weight = keep(present, responsibility.spread(place.axes, place.sizes)).sum_to(axes)
            sums = weight.add_at(F, count, place).full((F, *free), sizes | {F: count})
            apart = Table.of(sums.reshape([sizes[a] for a in picked + free]), picked + free)
            return {"sums": apart.full(list(sizes), sizes)}

        return rows.summed(keep(present, table)), collect

    def _of_every_level(self, natural: Any, rows: Rows) -> tuple[Table, Collector]:
        own, axes = latent_axis(self.factor.placed.own), (*self.axes, F)
        is_keyed = self.key_of_table(rows) is not None

        def collect(responsibility: Table) -> Statistics:
            counts = responsibility.rename({own: F})
            if is_keyed:
                return {"sums": counts.full(axes, dict(zip(axes, natural.shape, strict=True)))}
            return {"sums": rows.collect(counts, Table.of(1.0), f=self.features)}

        table = Table.of(natural, axes) if is_keyed else rows.lift(natural, F)
        return table.rename({F: own}), collect
