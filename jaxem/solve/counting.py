"""How many free parameters a model has.

Closed forms count the entries that they set. The others count the rank of the Jacobian from them
to the distributions' arguments, at a generic point. No point has a higher rank than that, so a few
are tried and the highest is kept.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxem.families.base import smallest
from jaxem.mstep.coordinates import Params
from jaxem.mstep.rules import RULES
from jaxem.passes.problem import Problem
from jaxem.solve.resolution import hides_rank
from jaxem.solve.sketch import SPARE, at_once, sketch
from jaxem.solve.starts import interior
from jaxem.support.arrays import float_type, under_transform
from jaxem.support.errors import ModelError
from jaxem.support.linalg import singular_values
from jaxem.support.steering import each, on_host, possibly, repeat, without_slope, xp
from jaxem.support.thresholds import MOST_COORDINATES, NO_RANK, NOISE_MARGIN, ROUNDING_MOVE

GENERIC_MOVES = 2.0, 0.1, 1e-5, 1e-5
"""How far the arguments move to each generic point, from the declared values and the fit's in turn.

Declared values are often symmetric, which only a long move undoes. The fit's suit the data's
supports and kinks. A short move serves where a long one overflows, or leaves a support.
"""
UNKNOWN, BLURRED, TOO_MANY = -1, -2, -3
"""In place of a count: no slope is finite, rounding hides a direction, or there are too many."""
_REFUSALS = {
    UNKNOWN: "the slopes are not finite near these values, or the declared ones. A `where` may "
    "be hiding a NaN.",
    BLURRED: "some covariates are too nearly dependent for the precision to tell. Centre them.",
    TOO_MANY: f"there are more than the limit of {MOST_COORDINATES:,} values with no closed form.",
}


class _Search(NamedTuple):
    tried: Any
    best: Any
    """The last of the attempts that gave the highest `rank`."""
    rank: Any


def count_parameters(problem: Problem, params: Params, declared: Params) -> Any:
    names, rank = problem.plan.groups.numerical, 0
    if (size := problem.coordinates.only(names).size) > MOST_COORDINATES:
        return np.int32(TOO_MANY)
    if size:
        if under_transform():
            problem, params, declared = without_slope((problem, params, declared))
        rank = _numerical_rank(problem, params, declared)
    count = xp.rint(_closed_form_entries(problem) + rank)
    return xp.where(rank < 0, rank, count).astype(np.int32)[()]


def require_known(count: int, names: list[str]) -> int:
    if count < 0:
        which = ", ".join(map(repr, names))
        raise ModelError(f"The parameters cannot be counted. In {which}, {_REFUSALS[count]}")
    return count


def _closed_form_entries(problem: Problem) -> Any:
    count: Any = 0.0
    for name, update in problem.plan.updates.items():
        if update.uses:
            use, freedom = update.uses[0], problem.coordinates.charts[name].freedom()
            if (use.quantity, use.link) == ("simplex", "logits"):
                freedom = freedom * (1 - 1 / freedom.shape[-1])
            events = xp.ravel(freedom.sum(tuple(range(-RULES[use.quantity].event_ndim, 0))))
            read = np.concatenate([use.index.ravel() for use in update.uses])
            count += events[np.unique(read[read >= 0])].sum()
    return count


@np.errstate(all="ignore")
def _numerical_rank(problem: Problem, params: Params, declared: Params) -> Any:
    block = problem.coordinates.only(problem.plan.groups.numerical)
    most = xp.rint(sum(chart.freedom().sum() for chart in block.charts.values()))
    bases = xp.stack([block.inside(block.locate(interior(problem, p))) for p in (declared, params)])
    rng, dtype = np.random.default_rng(0), float_type()
    direction = (rng.choice([-1, 1], block.size) * rng.uniform(0.3, 1, block.size)).astype(dtype)
    moves = xp.asarray(np.outer(GENERIC_MOVES, direction), dtype)

    def rank(problem: Problem, attempt: Any) -> Any:
        base = bases[attempt % len(bases)]
        slopes = abs(_sketches(problem, declared, base[None], [0], [1])).max(0)
        per_unit = slopes / xp.sqrt(on_host(problem.sample_size))
        return _rank_at(problem, declared, base + moves[attempt] / xp.fmax(1, per_unit))

    def highest(problem: Problem) -> _Search:
        def go_on(last: _Search) -> _Search:
            found = rank(problem, last.tried)
            best = xp.where(found >= last.rank, last.tried, last.best)
            return _Search(last.tried + 1, best, xp.maximum(found, last.rank))

        start = _Search(tried=np.int32(0), best=np.int32(0), rank=np.int32(UNKNOWN))
        return repeat(
            lambda last: (last.tried < len(GENERIC_MOVES)) & (last.rank < most), go_on, start
        )

    # One batch is often enough. But processes must all take the same steps.
    is_alone = problem.batches is None or problem.batches.cluster.size == 1
    search = highest(replace(problem, batches=None) if is_alone else problem)
    found = search.rank
    if problem.batches and is_alone and found < most:
        # The attempt that served one batch serves them all, unless it loses rank on them.
        overall = rank(problem, search.best)
        found = overall if overall >= found else highest(problem).rank
    is_short = (found >= 0) & (found < most)
    if not possibly(is_short):
        return found
    return xp.where(is_short & hides_rank(problem), BLURRED, found)


def _rank_at(problem: Problem, params: Params, x: Array) -> Any:
    """Each column is measured against its own rounding error, whatever its units.

    So one that cancels, as does a constant added to all logits, is not scaled up into a rank.
    """
    calls = math.ceil((len(x) + SPARE) / at_once(len(x)))
    points = xp.stack([x * (1 + ROUNDING_MOVE())] + [x] * calls)
    rows = _sketches(problem, params, points, [0, *range(calls)], [3] + [1] * calls)
    again, jacobian = xp.split(rows, [at_once(len(x))])
    rounding = abs(again - jacobian[: len(again)]).max(0) * NOISE_MARGIN * math.sqrt(len(x))
    noise = NO_RANK() * abs(jacobian).max(0) + rounding + smallest()
    scaled = xp.where(xp.isfinite(noise), jacobian / noise, 0) / math.sqrt(len(jacobian))
    rank = (singular_values(scaled) > 1).sum()
    return xp.where(xp.isfinite(noise).all(), rank, UNKNOWN).astype(np.int32)


def _sketches(
    problem: Problem, params: Params, points: Array, streams: list[int], gains: list[int]
) -> Array:
    """One sketch for each point, stacked, from one reading of the data."""
    keys, factors = xp.asarray(streams, np.int32), xp.asarray(gains, points.dtype)

    def of_batch(own: Problem, batch: int) -> Array:
        def at(i: Any) -> Array:
            return on_host(sketch(own, params, points[i], (batch, keys[i]), factors[i]))

        return each(at, len(points))

    return xp.concatenate(problem.summed(of_batch))
