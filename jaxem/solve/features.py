"""What the data say of each element of a latent, in a form that seeds and moves can cluster."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.passes.blocks import Block, block_of
from jaxem.passes.memberships import View, views_of
from jaxem.passes.problem import Problem
from jaxem.support import linalg
from jaxem.support.arrays import real
from jaxem.support.compiling import compiled_if_large
from jaxem.support.steering import xp
from jaxem.support.tables import Kind, Table, combine, keep
from jaxem.support.thresholds import FLAT_FEATURE, MAX_WHITENED, MOST_LEVELS
from jaxem.terms.base import KEY, F, Rows, Term
from jaxem.terms.linear import Linear


class Features(NamedTuple):
    """Of one view of one part: a column for each element, in standard units."""

    part: int
    view: View
    plain: Array
    white: Array
    """The same with correlations removed, where clusters that lie side by side stand out."""
    weights: Array
    """Of each element's unit, and more where it averages more values; 0 where there are no data."""


def _columns(term: Term, view: View, block: Block) -> tuple[Array, Table]:
    """A site's values for each element of a latent, averaged over what the model repeats; and the
    number of those repeats."""
    rows = Rows(term, block.scope)
    x, present = rows.observed()
    x = keep(present, x)
    if isinstance(term, Linear) and term.site.distribution == "Categorical":
        if term.features <= MOST_LEVELS:
            x = term.sufficient(rows, x, present)
        else:  # random signs keep the distances between mixtures of levels, in fewer columns
            signs = np.random.default_rng(0).choice([-1.0, 1.0], (term.features, MOST_LEVELS))
            x = keep(
                present, Table.of(real(signs), (KEY, F)).take(KEY, x.map(lambda v: v.astype(int)))
            )
    seen = keep(present, x.map(lambda v: 1.0 * ~jnp.isnan(v)))
    distinct = term.axes if term.factor.kind == "statistics" else term.factor.dims
    kept = [
        *view.members[0].plates,
        *(a for a in x.axes if a.kind == Kind.EVENT or (a.kind == Kind.PLATE and a in distinct)),
    ]
    sums = [block.plates.up(t.map(jnp.nan_to_num), kept).sum_to(kept) for t in (x, seen)]
    mean = combine(jnp.divide, *sums)
    others = [axis for axis in mean.axes if axis not in view.axes]
    values = mean.full(others + view.axes, {**block.scope.sizes, **mean.sizes})
    return values.reshape(-1, *values.shape[len(others) :]), sums[1].reduce(jnp.max, others)


@compiled_if_large()
def _observations(problem: Problem) -> list[tuple[Array, Array, Array]]:
    """For each view: its data, its weights, and how many values those average."""
    found = []
    for index, part in enumerate(problem.plan.parts):
        block = block_of(problem, index, {})
        for view in views_of(part):
            table = block.plates.down(block.weight, view.axes).sum_to(view.axes)
            weights = table.full(view.axes, block.scope.sizes)
            observed = (term for term in view.terms(part) if term.site.role == "observed")
            pairs = [_columns(term, view, block) for term in observed]
            repeats = functools.reduce(
                functools.partial(combine, jnp.maximum), (n for _, n in pairs), Table.of(1.0)
            )
            columns = [each for each, _ in pairs] or [0 * weights[None]]
            found.append(
                (jnp.concatenate(columns), weights, repeats.full(view.axes, block.scope.sizes))
            )
    return found


def flattened(problem: Problem, view: View, array: Array) -> Any:
    """An array over a view's padded elements, with the real ones along one last axis."""
    leading = array.shape[: array.ndim - len(view.axes)]
    return problem.trimmed(array, [*[F] * len(leading), *view.axes]).reshape(*leading, -1)


def standardised(values: Any, weights: Any) -> Any:
    """Along the last axis, with gaps at the centre."""
    counted = weights * xp.isfinite(values)
    values = xp.where(counted > 0, values, 0)
    total = xp.maximum(counted.sum(1, keepdims=True), np.finfo(values.dtype).tiny)
    centred = (values - (values * counted).sum(1, keepdims=True) / total) * (counted > 0)
    spread = xp.sqrt((centred**2 * counted).sum(1, keepdims=True) / total)
    return centred / xp.where(spread > 0, spread, 1)


def _whitened(plain: Any, weights: Any) -> Any:
    if not 1 < len(plain) <= MAX_WHITENED:
        return plain
    variances, directions = linalg.eigh(xp.nan_to_num(plain * weights @ plain.T / weights.sum()))
    return (directions * xp.where(variances > FLAT_FEATURE(), variances**-0.5, 0)).T @ plain


def features_of(problem: Problem) -> list[Features]:
    views = [(i, view) for i, part in enumerate(problem.plan.parts) for view in views_of(part)]
    found = []
    for (index, view), arrays in zip(views, _observations(problem.padded), strict=True):
        values, weights, repeats = (flattened(problem, view, array) for array in arrays)
        weights = weights * ~xp.isnan(values).all(0)
        weights = weights * repeats * xp.nan_to_num(weights.sum() / (weights * repeats).sum())
        plain = standardised(values, weights)
        found.append(Features(index, view, plain, _whitened(plain, weights), weights))
    return found
