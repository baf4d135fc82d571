"""How many free parameters a model has.

Closed forms count the entries that they set. The others count the rank of the Jacobian from them
to the distributions' arguments, at a generic point. No point has a higher rank than that, so a few
are tried and the highest is kept.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxem.families.base import smallest
from jaxem.mstep.coordinates import Params
from jaxem.mstep.rules import RULES
from jaxem.passes.problem import Problem
from jaxem.solve.sketch import AT_ONCE, sketch
from jaxem.solve.starts import interior
from jaxem.support.arrays import float_type, under_transform
from jaxem.support.steering import each, on_host, repeat, without_slope, xp
from jaxem.support.thresholds import Epsilons

NO_RANK = Epsilons(power=0.75)  # columns this near to dependent are so; a cubic in 5 years is 5e-11
NOISE_MARGIN = 4  # so are those within this many times their measured rounding error
NUDGE = Epsilons(4)  # that is measured by a relative move which changes little but the rounding
MOVES = (
    0.3,
    1e-5,
)  # of the arguments, to a generic point; the second, if that overflows or is invalid

Problems = Callable[[], Iterable[Problem]]


def count_parameters(
    problem: Problem, params: Params, declared: Params, batches: Problems | None = None
) -> Array:
    """With `batches`, the problem is one that stands for them all."""
    count = _closed_form_entries(problem)
    if problem.coordinates.only(problem.plan.groups.numerical).size:
        count += _numerical_rank(*without_slope((problem, params, declared)), batches)
    return xp.rint(count).astype(np.int32)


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
def _numerical_rank(
    problem: Problem, params: Params, declared: Params, batches: Problems | None
) -> Any:
    block = problem.coordinates.only(problem.plan.groups.numerical)
    most = xp.rint(sum(chart.freedom().sum() for chart in block.charts.values()))
    # The declared values are seldom extreme, and the fit's suit the data's supports and kinks.
    bases = xp.stack([block.inside(block.locate(interior(problem, p))) for p in (declared, params)])
    rng, dtype = np.random.default_rng(0), float_type()
    direction = (rng.choice([-1, 1], block.size) * rng.uniform(0.3, 1, block.size)).astype(dtype)
    moves = xp.asarray(np.outer(MOVES, direction), dtype)

    def highest(problems: Problems, attempts: int) -> Any:
        def attempt(state: tuple[Any, Any]) -> tuple[Any, Any]:
            number, best = state
            base, move = bases[number % len(bases)], moves[number // len(bases)]
            slopes = abs(_sketches(problems, declared, base[None], [0], [1])).max(0)
            x = base + move / xp.fmax(1, slopes / xp.sqrt(on_host(problem.sample_size)))
            return number + 1, xp.maximum(best, _rank_at(problems, declared, x))

        start = np.int32(0), np.int32(0)
        return repeat(lambda state: (state[0] < attempts) & (state[1] < most), attempt, start)[1]

    # One batch usually has every parameter's rank, and then no other need be read.
    if batches and highest(lambda: [problem], 1) == most:
        return most
    return highest(batches or (lambda: [problem]), len(bases) * len(MOVES))


def _rank_at(problems: Problems, params: Params, x: Array) -> Any:
    """Each column is measured against its own rounding error, whatever its units.

    So one that cancels, as does a constant added to all logits, is not scaled up into a rank.
    """
    calls = math.ceil(len(x) / AT_ONCE) + 1
    points = xp.stack([x * (1 + NUDGE())] + [x] * calls)
    rows = _sketches(problems, params, points, [0, *range(calls)], [3] + [1] * calls)
    again, jacobian = rows[:AT_ONCE], rows[AT_ONCE:]
    rounding = abs(again - jacobian[:AT_ONCE]).max(0) * NOISE_MARGIN * math.sqrt(len(x))
    noise = NO_RANK() * abs(jacobian).max(0) + rounding + smallest()
    scaled = xp.where(xp.isfinite(noise), jacobian / noise, 0) / math.sqrt(len(jacobian))
    return (_singular_values(scaled) > 1).sum(dtype=np.int32)


def _sketches(
    problems: Problems, params: Params, points: Array, streams: list[int], gains: list[int]
) -> Array:
    """One sketch for each point, stacked, from one reading of the data."""
    keys, factors = xp.asarray(streams, np.int32), xp.asarray(gains, points.dtype)

    def of_batch(batch: int, problem: Problem) -> Array:
        def at(i: Any) -> Array:
            return on_host(sketch(problem.padded, params, points[i], (batch, keys[i]), factors[i]))

        return each(at, len(points))

    return xp.concatenate(sum(itertools.starmap(of_batch, enumerate(problems()))))


def _singular_values(matrix: Array) -> Array:
    """Under `vmap`, of one matrix at a time, for the reason given in `linalg`."""
    if under_transform():
        return jax.custom_batching.sequential_vmap(jax.numpy.linalg.svdvals)(matrix)
    return np.linalg.svdvals(matrix)
