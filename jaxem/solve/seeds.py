"""Responsibilities to start from, drawn from the data alone and so free of its units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.passes.blocks import Block, block_of
from jaxem.passes.plan import Part
from jaxem.passes.problem import Problem
from jaxem.program.layout import Placed, latent_axis
from jaxem.support import linalg
from jaxem.support.compiling import compiled
from jaxem.support.tables import Axis, Kind, Table, combine, keep
from jaxem.terms.base import Rows, Term
from jaxem.terms.linear import Linear

CANDIDATES = 4
MAX_WHITENED = 64
STYLES = 4


class Features(NamedTuple):
    """What the data say of each element of a latent: a row each, in standard units."""

    plain: Array
    white: Array
    """The same with correlations removed, where clusters that lie side by side stand out."""


def _seeded(part: Part) -> list[Placed]:
    """A chain's first state is left to the steps after it."""
    members = [m for m in part.group.members if m.site.role == "latent" and not m.site.hidden]
    later = {m.site.scan for m in members if m.site.step == "rest"}
    return [m for m in members if not (m.site.step == "first" and m.site.scan in later)]


def _axes(member: Placed) -> list[Axis]:
    return sorted(axis for axis in member.dims if axis)


def _columns(term: Term, member: Placed, block: Block) -> Array:
    """A site's values for each element of a latent, averaged over what the model repeats."""
    rows = Rows(term, block.scope)
    x, present = rows.observed()
    x = keep(present, x)
    if isinstance(term, Linear) and term.site.distribution == "Categorical":
        x = term.sufficient(rows, x, present)
    seen = keep(present, x.map(lambda v: 1.0 * ~jnp.isnan(v)))
    distinct = term.axes if term.factor.kind == "statistics" else term.factor.dims
    kept = [
        *member.plates,
        *(a for a in x.axes if a.kind == Kind.EVENT or (a.kind == Kind.PLATE and a in distinct)),
    ]
    sums = [block.plates.up(t.map(jnp.nan_to_num), kept).sum_to(kept) for t in (x, seen)]
    mean = combine(jnp.divide, *sums)
    dims = _axes(member) + [axis for axis in mean.axes if axis not in member.dims]
    values = mean.full(dims, {**block.scope.sizes, **mean.sizes})
    return values.reshape(int(np.prod(values.shape[: len(_axes(member))])), -1)


def _features(part: Part, member: Placed, block: Block) -> Features:
    below = [
        t
        for t in part.terms
        if t.site.role == "observed" and member.plates <= t.factor.placed.plates
    ]
    direct = [term for term in below if latent_axis(member.own) in term.latents]
    count = int(np.prod([block.scope.sizes[axis] for axis in _axes(member)]))
    columns = [_columns(term, member, block) for term in direct or below]
    values = jnp.concatenate(columns or [jnp.zeros((count, 1))], axis=1)
    centred = jnp.nan_to_num(values - jnp.nanmean(values, 0))
    spread = jnp.sqrt((centred**2).mean(0))
    plain = centred / jnp.where(spread > 0, spread, 1)
    if not 1 < plain.shape[1] <= MAX_WHITENED:
        return Features(plain, plain)
    variances, directions = linalg.eigh(plain.T @ plain / count)
    scale = jnp.where(variances > 1e4 * np.finfo(plain.dtype).eps, lax.rsqrt(variances), 0)
    return Features(plain, plain @ directions * scale)


@compiled()
def features_of(problem: Problem) -> list[list[Features]]:
    return [
        [_features(part, member, block_of(problem, index, {})) for member in _seeded(part)]
        for index, part in enumerate(problem.plan.parts)
    ]


def _distances(points: Array, centres: Array) -> Array:
    return (points**2).sum(1) + (centres**2).sum(1)[:, None] - 2 * centres @ points.T


def _cluster(points: Array, draws: Array, careful: Array) -> Array:
    """k-means++ centres; if `careful`, each the best of a few, and then refined."""
    count = len(draws)

    def add(nearest: Array, draw: Array) -> tuple[Array, Array]:
        mass = jnp.where(jnp.isinf(nearest), 1, jnp.maximum(nearest, 0))
        # The largest of mass / exponential noise is a draw in proportion to mass.
        chosen = points[(mass / -jnp.log(draw)).argmax(1)]
        options = jnp.minimum(nearest, _distances(points, chosen))
        best = options.sum(1).argmin() * careful
        return options[best], chosen[best]

    def refine(_: Any, centres: Array) -> Array:
        members = jax.nn.one_hot(
            _distances(points, centres).argmin(0), count, axis=0, dtype=points.dtype
        )
        sizes = members.sum(1, keepdims=True)
        return jnp.where(sizes > 0, members @ points / sizes, centres)

    centres = lax.scan(add, jnp.full(len(points), jnp.inf, points.dtype), draws)[1]
    return lax.fori_loop(0, 5 * careful, refine, centres)


def _logits(features: Features, member: Placed, sizes: Any, start: Array, key: Array) -> Table:
    """Starts take turns: careful k-means, k-means++ on whitened data, cuts along one feature, and
    a random partition."""
    states, (count, width) = member.own.settings["size"], features.plain.shape
    style, axes = start % STYLES, _axes(member)
    draws = jax.random.uniform(key, (states, CANDIDATES, count), np.float32, 1e-12).astype(
        features.plain.dtype
    )
    points = jnp.where(style == 2, features.white, features.plain)
    column = jax.nn.one_hot((start // STYLES) % width, width, dtype=points.dtype)
    single = points * column
    if axes and member.site.step == "rest":
        # Time is a feature too, for chains that pass through their states in order.
        time = next((a for a in axes if a.kind == Kind.TIME), None)
        if time:
            clock = Table(jnp.arange(sizes[time], dtype=points.dtype), (time,)).full(axes, sizes)
            single = jnp.where(start % (2 * STYLES) == 7, clock.reshape(-1, 1) * column, single)
    points = jnp.where(style == 3, single, points)
    centres = _cluster(points, draws, style == 1)
    # In order, for constraints and structural zeros that give the labels an order.
    centres = centres[jnp.argsort(centres.sum(1))]
    scores = jnp.where((style == 0) | (count <= states), draws[:, 0], -_distances(points, centres))
    # A little weight everywhere keeps a small cluster from starting out collapsed.
    logits = jnp.where(scores.argmax(0) == jnp.arange(states)[:, None], 0, np.log(0.002 / states))
    return Table.of(
        logits.astype(points.dtype).reshape(states, *(sizes[a] for a in axes)),
        [latent_axis(member.own), *axes],
    )


@compiled()
def draw_seeds(
    problem: Problem, features: list[list[Features]], start: Array, key: Array
) -> list[dict[Axis, Table]]:
    tables: list[dict[Axis, Table]] = []
    for index, part in enumerate(problem.plan.parts):
        tables.append({})
        for own, member in zip(features[index], _seeded(part), strict=True):
            key = jax.random.fold_in(key, start)
            # After the first round, the latents of one row are seeded in different styles.
            turn = start + len(tables[-1]) * (start // STYLES)
            tables[-1][latent_axis(member.own)] = _logits(
                own, member, problem.sizes(index), turn, key
            )
    return tables
