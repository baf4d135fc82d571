"""Race many short starts, finish the best few, and keep the best sound one.

On large data the race runs on a subsample, and only its winner sees every row.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.mstep.coordinates import Params
from jaxem.passes.posterior import Seeds
from jaxem.passes.problem import Problem
from jaxem.solve.ascent import Settings
from jaxem.solve.loop import Run, Watch, array_module, climb, coordinate_count, repeat
from jaxem.solve.seeds import draw_seeds, features_of
from jaxem.solve.starts import has_twins, interior, jittered
from jaxem.solve.status import Status
from jaxem.support.arrays import under_transform
from jaxem.support.compiling import compiled
from jaxem.support.tables import Kind

RACE_STEPS = 10
FINISHERS = 4
FINISH_STEPS = 200
SAME_VALUE = 1e-4
"""Starts that end this close, in log-likelihood, reached the same optimum."""
TRACK = 64
"""How many steps of each start are kept for plotting."""
SUBSAMPLE = 2048
WINDOW = 64
SEARCH_WORK = 2e7


class Outcomes(NamedTuple):
    """One entry for each start."""

    first: Params
    last: Params
    objective: Array
    grade: Array
    """0 for sound, 1 for spurious, 2 for collapsed, stalled or on a saddle, 3 for not finite."""
    history: Array


def default_starts(sample: Problem) -> int:
    """Many, unless there is nothing to seed or the data cannot be subsampled and is large."""
    if not any(part.schedule.steps for part in sample.plan.parts):
        return 1 if all(update.closed_form for update in sample.plan.updates.values()) else 4
    return int(np.clip(8 * SEARCH_WORK // sample.work, 4, 32))


def _cuts(problem: Problem) -> dict[Any, int]:
    """The axes that are worth cutting for the race, and their new lengths."""
    wanted, cuts = max(SUBSAMPLE, 10 * coordinate_count(problem)), {}
    for part in (part for part in problem.plan.parts if not part.group.links):
        sizes, rows = part.group.sizes, part.group.rows
        times = [axis for axis in sizes if axis.kind == Kind.TIME]
        steps = max((sizes[axis] for axis in times), default=1)
        count = sizes[rows] if rows else 1
        enough = max(wanted // steps, 64)
        if rows and count > 2 * enough:
            cuts[rows] = count = enough
        length = -(-max(wanted // count, 4 * WINDOW) // WINDOW) * WINDOW
        # Windows of a masked chain would put steps after the end of their sequence.
        if not any(term.factor.mask for term in part.terms if term.site.role == "latent"):
            cuts |= {axis: length for axis in times if sizes[axis] > 2 * length}
    return cuts


def subsample(problem: Problem, key: Array) -> Problem:
    return _subsample(problem, key) if _cuts(problem) else problem


def _take(index: Any, array: Array, dim: int) -> Array:
    return jnp.take(array, index, dim, mode="clip")


@compiled()
def _subsample(problem: Problem, key: Array) -> Problem:
    """One random row from each of many equal stretches; of a long chain, one window from each."""
    share = 1.0
    for axis, length in _cuts(problem).items():
        size = next(
            part.group.sizes[axis] for part in problem.plan.parts if axis in part.group.sizes
        )
        run = WINDOW if axis.kind == Kind.TIME else 1
        count = length // run
        edges = np.arange(count + 1) * size // count
        offsets = jax.random.uniform(key, (count,), np.float32) * (np.diff(edges) - run + 1)
        index = ((edges[:-1] + offsets.astype(int))[:, None] + np.arange(run)).ravel()
        problem = problem.along(axis, functools.partial(_take, index), length)
        share *= length / size
    return replace(problem, sample_size=problem.sample_size * share)


def _outcome(first: Params, run: Run) -> Outcomes:
    xp, point = array_module(), run.state.point
    status = xp.asarray(run.state.status)
    failed = (status == Status.COLLAPSED) | (status == Status.STALLED)
    grade = xp.where(
        status == Status.NOT_FINITE, 3, xp.where(failed, 2, xp.asarray(point.spurious))
    )
    return Outcomes(first, point.params, point.objective, grade.astype(np.int32), run.history)


def _each(function: Callable[[Any], Any], count: int) -> Any:
    starts = np.arange(count, dtype=np.int32)
    if under_transform():
        return lax.map(function, starts)
    return jax.tree.map(lambda *parts: np.stack(parts), *map(function, starts))


def _pick(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda stacked: stacked[index], tree)


def _put(tree: Any, index: Any, entry: Any) -> Any:
    def put(stacked: Any, one: Any) -> Any:
        here = (np.arange(len(stacked)) == index).reshape(-1, *[1] * (stacked.ndim - 1))
        return array_module().where(here, one, stacked)

    return jax.tree.map(put, tree, entry)


def _ranking(outcomes: Outcomes, eligible: Any = True) -> Any:
    """Best first. Among those that reach the best value, the earliest."""
    xp = array_module()
    value = xp.where(xp.isfinite(outcomes.objective), outcomes.objective, -np.inf)
    grade = xp.where(eligible, outcomes.grade, 4)
    best = xp.max(xp.where(grade == grade.min(), value, -np.inf))
    margin = SAME_VALUE + 16 * np.finfo(value.dtype).eps * abs(best)
    return xp.lexsort((-xp.where(value >= best - margin, np.inf, value), grade))


def search(
    sample: Problem,
    is_whole: bool,
    key: Array,
    start: Params,
    declared: Params,
    count: int,
    settings: Settings,
    finish: Callable[..., Run],
    watch: Watch,
) -> tuple[Run, Outcomes]:
    """The winning run and what became of each start. `finish` runs one start on all the data."""
    xp = array_module()
    features = features_of(sample)
    idle = Seeds(draw_seeds(sample, features, np.int32(0), key), np.False_)  # type: ignore[arg-type]
    closed = all(update.method != "rows" for update in sample.plan.updates.values())
    is_plain = all(update.closed_form for update in sample.plan.updates.values())

    # A closed form forgets where it began, so a bad value given for one should not reach the seeds.
    base = {
        name: (declared if u.closed_form else start)[name]
        for name, u in sample.plan.updates.items()
    }

    def run(params: Params, steps: int, seeds: Seeds = idle) -> Run:
        limits = Settings(
            settings.accelerate, min(steps, settings.max_steps), max(settings.tol, SAME_VALUE / 100)
        )
        return climb(sample, params, limits, TRACK, seeds, watch)

    def race(index: Any) -> Outcomes:
        seeds = Seeds(draw_seeds(sample, features, index, key), np.True_)
        origin = base if is_plain else jittered(sample, base, index, key)
        seeded = climb(
            sample, origin, Settings(not closed, 1 if closed else 100, 0.1), 1, seeds, watch
        ).state.point
        first = jax.tree.map(
            lambda a, b: xp.where(index == 0, a, b),
            start,
            seeded.proposal if closed else seeded.params,
        )
        return _outcome(first, run(first, RACE_STEPS))

    outcomes = _each(race, count)
    order = _ranking(outcomes)
    order = order[xp.argsort(order != 0, stable=True)]

    def finish_next(carry: Any) -> Any:
        outcomes, finished, turn = carry
        first = _pick(outcomes.first, order[turn])
        outcomes = _put(outcomes, order[turn], _outcome(first, run(first, FINISH_STEPS)))
        return outcomes, finished | (np.arange(count) == order[turn]), turn + 1

    def wanting(carry: Any) -> Any:
        outcomes, finished, turn = carry
        return (turn < count) & ((finished & (outcomes.grade == 0)).sum() <= FINISHERS)

    outcomes, finished, _ = repeat(
        wanting, finish_next, (outcomes, np.zeros(count, bool), np.int32(0))
    )
    # Identical components stay identical, at a saddle that no other start would confirm.
    alone = (abs(outcomes.objective - outcomes.objective[0]) < SAME_VALUE).sum() == 1
    if under_transform() or (alone and _ranking(outcomes, finished)[0] == 0):
        on_saddle = (np.arange(count) == 0) & alone & xp.asarray(has_twins(sample, start))
        outcomes = outcomes._replace(grade=xp.maximum(outcomes.grade, 2 * on_saddle))
    order = _ranking(outcomes, finished)
    if is_whole:
        # Replayed from its first values, so that the history is whole.
        return finish(_pick(outcomes.first, order[0]), idle), outcomes

    def try_next(carry: Any) -> Any:
        candidate = _pick(outcomes, order[carry[1]])
        params = jax.tree.map(
            lambda a, b: xp.where(candidate.grade < 2, a, b), candidate.last, candidate.first
        )
        return finish(interior(sample, params, np.True_)), carry[1] + 1

    def failed(carry: Any) -> Any:
        return (carry[1] < min(count, FINISHERS)) & (_outcome(start, carry[0]).grade >= 2)

    return repeat(failed, try_next, try_next((None, np.int32(0))))[0], outcomes
