"""Responsibilities to start from, drawn from the data alone and so free of its units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.passes.blocks import Block, block_of
from jaxem.passes.plan import Part
from jaxem.passes.posterior import UNSEEDED, Seeds
from jaxem.passes.problem import Problem
from jaxem.program.layout import Placed, latent_axis
from jaxem.support import linalg
from jaxem.support.arrays import float_type, held, under_transform
from jaxem.support.compiling import compiled_if_large
from jaxem.support.steering import each, repeat, scan, select, uniform, xp
from jaxem.support.tables import Axis, Kind, Sizes, Table, combine, keep
from jaxem.support.thresholds import CANDIDATES, FLAT_FEATURE, LLOYD_STEPS, MAX_WHITENED
from jaxem.terms.base import F, Rows, Term
from jaxem.terms.linear import Linear

RANDOM, K_MEANS, WHITENED, ONE_FEATURE = STYLES = range(4)
"""Starts take turns: a random partition, careful k-means, k-means++ on whitened data, and cuts
along one feature."""


class Features(NamedTuple):
    """What the data say of each element of a latent: a column each, in standard units."""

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
    others = [axis for axis in mean.axes if axis not in member.dims]
    values = mean.full(others + _axes(member), {**block.scope.sizes, **mean.sizes})
    return values.reshape(-1, *values.shape[len(others) :])


@compiled_if_large()
def _observations(problem: Problem) -> dict[Axis, Table]:
    """For each latent, the data of the sites that read it; failing those, of all below it."""
    found = {}
    for index, part in enumerate(problem.plan.parts):
        block, observed = (
            block_of(problem, index, {}),
            [t for t in part.terms if t.site.role == "observed"],
        )
        for member in _seeded(part):
            below = [term for term in observed if member.plates <= term.factor.placed.plates]
            direct = [term for term in below if latent_axis(member.own) in term.latents]
            columns = [_columns(term, member, block) for term in direct or below]
            values = (
                jnp.concatenate(columns) if columns else jnp.zeros((1,) * (1 + len(_axes(member))))
            )
            found[latent_axis(member.own)] = Table.of(values, (F, *_axes(member)))
    return found


def _standardised(values: Any) -> Features:
    is_seen = ~xp.isnan(values)
    mean = xp.where(is_seen, values, 0).sum(1) / is_seen.sum(1, dtype=values.dtype)
    centred = xp.nan_to_num(values - mean[:, None])
    spread = xp.sqrt((centred**2).mean(1, keepdims=True))
    plain = centred / xp.where(spread > 0, spread, 1)
    if not 1 < len(plain) <= MAX_WHITENED:
        return Features(plain, plain)
    variances, directions = linalg.eigh(plain @ plain.T / plain.shape[1])
    scale = xp.where(variances > FLAT_FEATURE(), variances**-0.5, 0)
    return Features(plain, (directions * scale).T @ plain)


def _cluster(points: Any, draws: Any, is_careful: Any) -> Any:
    """Labels from k-means++ centres; if careful, each the best of a few, and then refined."""
    lengths, count = (points**2).sum(0), len(draws)

    def distances(centres: Any) -> Any:
        return lengths + (centres**2).sum(1, keepdims=True) - 2 * centres @ points

    def add(nearest: Any, number: Any) -> tuple[Any, Any]:
        mass = xp.where(number == 0, 1, xp.maximum(nearest, 0)).cumsum()
        chosen = points.T[(mass < mass[-1] * draws[number][:, None]).sum(1)]
        options = xp.minimum(nearest, distances(chosen))
        best = options.sum(1).argmin() * is_careful
        return options[best], chosen[best]

    def refine(carry: Any) -> Any:
        number, centres = carry
        members = (distances(centres).argmin(0) == np.arange(count)[:, None]).astype(points.dtype)
        sizes = members.sum(1, keepdims=True)
        return number + 1, xp.where(sizes > 0, members @ points.T / sizes, centres)

    centres = scan(add, lengths + np.inf, np.arange(count))[1]
    centres = repeat(lambda carry: carry[0] < LLOYD_STEPS * is_careful, refine, (0, centres))[1]
    # In order, for constraints and structural zeros that give the labels an order.
    return distances(centres[xp.argsort(centres.sum(1))]).argmin(0)


def _labels(features: Features, member: Placed, sizes: Sizes, turn: Any, draw: Any) -> Any:
    """One start's value for each element of a latent. `draw` gives so many uniform numbers."""
    states, (width, count) = member.own.settings["size"], features.plain.shape
    cycle, style = divmod(turn, len(STYLES))
    random = (draw(count) * states).astype(int)
    if count <= states or (not under_transform() and style == RANDOM):
        return random
    single = features.plain[cycle % width]
    # Time is a feature too, for chains that pass through their states in order.
    for time in (a for a in _axes(member) if a.kind == Kind.TIME and member.site.step == "rest"):
        clock = Table(xp.arange(sizes[time], dtype=float_type()), (time,))
        single = select(cycle % 2 == 1, clock.full(_axes(member), sizes).ravel(), single)
    points = select(style == WHITENED, features.white, features.plain)
    points = select(style == ONE_FEATURE, single * (np.arange(width) == 0)[:, None], points)
    draws = draw(states * CANDIDATES).reshape(states, CANDIDATES)
    return select(style == RANDOM, random, _cluster(points, draws, style == K_MEANS))


def draw_seeds(problem: Problem, key: Any, count: int) -> Seeds:
    """For `problem.padded`, with a first axis over so many starts."""
    observations = _observations(problem.padded)

    def draw(index: int, place: int, member: Placed) -> Table:
        sizes, axes = problem.sizes(index), _axes(member)
        table = observations[latent_axis(member.own)]
        table = Table(problem.trimmed(table.values, table.axes), table.axes)
        values = table.full([F, *axes], {F: 1} | table.sizes | sizes)
        features, own_key = _standardised(values.reshape(len(values), -1)), (*key, index, place)

        def for_start(start: Any) -> Any:
            # After the first cycle, the latents of one row are seeded in different styles.
            turn = start + place * (start // len(STYLES))
            return _labels(features, member, sizes, turn, lambda n: uniform(own_key, start, n))

        labels = each(for_start, count).astype(np.int32).reshape(count, *values.shape[1:])
        extra = [(0, problem.padded.sizes(index)[axis] - sizes[axis]) for axis in axes]
        return Table(xp.pad(labels, [(0, 0), *extra]), tuple(axes))

    return [
        {latent_axis(m.own): draw(index, place, m) for place, m in enumerate(_seeded(part))}
        for index, part in enumerate(problem.plan.parts)
    ]


def like_but_unseeded(seeds: Seeds) -> Seeds | None:
    """What lets the compiled code of seeded steps take plain ones. Traced code needs nothing."""
    if under_transform():
        return None
    return jax.tree.map(lambda labels: held(np.full_like(labels, UNSEEDED)), seeds)
