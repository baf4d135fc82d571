"""A multivariate normal row in which some entries are missing."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families import gaussian
from jaxem.support.tables import Axis, Kind, Table, contract, union
from jaxem.terms.base import F, I, J, P, Q

MOST = Axis(Kind.EVENT, "gaps")
"""Where a block has a size for this, none of its rows has more gaps."""
NARROW = 12
"""Up to this many columns, conditioning on each one that is present is as quick."""


class Conditioned(NamedTuple):
    log_density: Table
    """Of the entries that are present."""
    residual: Table
    """With each gap at its conditional mean."""
    unseen: Table
    """The conditional covariance: along `I` and `J`, or only among the gaps, along `P` and `Q`."""
    places: Table | None = None
    """For the latter, where each entry lies in the flattened matrix."""


def has_few_gaps(most: Any, columns: int) -> Any:
    return (columns > NARROW) & (4 * most <= 3 * columns)


def work(most: Any, columns: int) -> Any:
    """For one row."""
    return np.where(has_few_gaps(most, columns), most**3 + columns**2, columns**3)


def on_present(covariance: Table, residual: Table) -> Conditioned:
    """It costs the cube of the columns for each row."""
    axes = tuple(axis for axis in union(covariance, residual) if axis.kind != Kind.EVENT)
    log_density, filled, unseen = gaussian.condition(
        covariance.on((I, J, *axes)), residual.on((I, *axes))
    )
    return Conditioned(
        Table.of(log_density, axes), Table.of(filled, (I, *axes)), Table.of(unseen, (I, J, *axes))
    )


def on_gaps(
    precision: Table, whitening: Table, log_peak: Table, residual: Table, most: int
) -> Conditioned:
    """It costs the square of the columns, and the cube of the `most` gaps that a row has.

    Given the rest, the gaps are normal, with their own part of the precision matrix.
    """
    axes = tuple(axis for axis in union(precision, residual) if axis.kind != Kind.EVENT)
    size = residual.sizes[I]

    def times(matrix: Table, vector: Table) -> Table:
        return contract(matrix, vector.rename({I: J}), (I, *axes))

    is_gap = residual.map(jnp.isnan).reduce(jnp.any, [a for a in axes if a.kind == Kind.LATENT])
    gaps = is_gap.on((I, *axes))
    ranks, slots = gaps.cumsum(0, dtype=jnp.int32), jnp.arange(most).reshape(-1, *[1] * len(axes))
    index = jnp.minimum((ranks <= slots[:, None]).sum(1), size - 1)
    is_used = slots < ranks[-1]
    places, are_used = index[:, None] * size + index, is_used[:, None] & is_used

    flat = precision.on((I, J, *axes))
    own = jnp.take_along_axis(flat.reshape(1, -1, *flat.shape[2:]), places, 1, mode="clip")
    inverse, log_determinant = _inverted(jnp.where(are_used, own, slots[:, None] == slots))
    seen = residual.map(lambda values: jnp.where(jnp.isnan(values), 0, values))
    pull = jnp.take_along_axis(times(precision, seen).on((I, *axes)), index, 0, mode="clip")
    means = -(inverse * (pull * is_used)).sum(1)
    fill = jnp.take_along_axis(means, jnp.maximum(ranks - 1, 0), 0, mode="clip")
    filled = seen + Table.of(jnp.where(gaps, fill, 0), (I, *axes))

    # The whole row's density, divided by that of the gaps at their mean.
    distance = times(whitening, filled).map(lambda white: white**2 / 2).reduce(jnp.sum, [I])
    of_gaps = Table.of((log_determinant - ranks[-1] * gaussian.LOG_2PI) / 2, axes)
    unseen = Table.of(inverse * are_used, (P, Q, *axes))
    return Conditioned(
        log_peak - distance - of_gaps, filled, unseen, Table.of(places, (P, Q, *axes))
    )


def _inverted(matrix: Array) -> tuple[Array, Array]:
    """With its log determinant, by sweeping. The matrix axes come first."""
    position = jnp.arange(len(matrix)).reshape(-1, *[1] * (matrix.ndim - 2))

    def sweep(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, log_determinant = state
        pivot, is_own = matrix[j, j], position == j
        line = jnp.where(is_own, -1, matrix[j])
        rest = jnp.where(is_own[:, None] | is_own, 0, matrix)
        return rest - line[:, None] * (line / pivot), log_determinant + jnp.log(pivot)

    swept, log_determinant = lax.fori_loop(0, len(matrix), sweep, (matrix, 0 * matrix[0, 0]))
    return -swept, log_determinant


def summed_unseen(found: Conditioned, weight: Table, axes: Any, sizes: Any, size: int) -> Array:
    """From `on_gaps`: the weighted sum over rows, for each value of these latents."""
    assert found.places is not None
    each = (weight * found.unseen).sum_to([*axes, *found.places.axes])
    sums = each.add_at(F, size**2, found.places).full((*axes, F), {**sizes, F: size**2})
    return sums.reshape(*sums.shape[:-1], size, size)
