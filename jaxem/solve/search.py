"""Race many short starts, run the best few on, and rank them all."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem.mstep.coordinates import Params
from jaxem.passes.problem import Problem
from jaxem.solve.climb import Run, Watch, begin, climb, resumed
from jaxem.solve.point import Space
from jaxem.solve.seeds import draw_seeds, like_but_unseeded
from jaxem.solve.starts import is_on_saddle, jittered
from jaxem.solve.status import Status
from jaxem.solve.stepping import Stepper
from jaxem.solve.stopping import Settings
from jaxem.support import thresholds
from jaxem.support.arrays import epsilon
from jaxem.support.steering import each, possibly, put, repeat, select, take, xp

SOUND, SPURIOUS, FAILED, NOT_FINITE, UNFINISHED = range(5)
"""The grades of a start, best first. It has failed if it collapsed, stalled or is on a saddle."""


class Race(NamedTuple):
    stepper: Stepper
    """The one that ran it, which needs no new compiling."""
    first: Params
    runs: Run
    grades: Any
    order: Any
    """The starts, best first."""


def default_starts(sample: Problem) -> int:
    """Many, unless there is nothing to seed or the data cannot be subsampled and is large."""
    fewest, plan = thresholds.FEWEST_STARTS, sample.plan
    if not any(part.schedule.steps for part in plan.parts):
        return 1 if all(update.closed_form for update in plan.updates.values()) else fewest
    return int(np.clip(thresholds.SEARCH_WORK // sample.work, fewest, thresholds.MOST_STARTS))


def grade(run: Run) -> Any:
    status = run.state.status
    has_failed = (status == Status.COLLAPSED) | (status == Status.STALLED)
    unless_failed = xp.where(run.state.point.health.spurious, SPURIOUS, SOUND)
    return xp.where(
        status == Status.NOT_FINITE, NOT_FINITE, xp.where(has_failed, FAILED, unless_failed)
    )


def _ranking(objective: Any, grades: Any) -> Any:
    """Best first. Among those that reach the best value, the earliest."""
    value = xp.where(xp.isfinite(objective), objective, -np.inf)
    best = xp.max(xp.where(grades == grades.min(), value, -np.inf))
    margin = thresholds.SAME_VALUE + 2 * thresholds.ROUNDING_MARGIN * epsilon() * abs(best)
    return xp.lexsort((-xp.where(value >= best - margin, np.inf, value), grades))


def search(
    sample: Problem,
    key: Any,
    given: Params,
    declared: Params,
    count: int,
    settings: Settings,
    watch: Watch,
) -> Race:
    """The first start is the `given` one, and the others are seeded from the data."""
    space, seeds = Space.of(sample), draw_seeds(sample, key, count)
    stepper, is_given = (
        Stepper(sample.padded, count, like_but_unseeded(seeds)),
        np.arange(count) == 0,
    )

    def within(steps: int) -> Settings:
        tol = max(settings.tol, thresholds.SEARCH_TOL)
        return Settings(settings.accelerate, min(steps, settings.max_steps), tol)

    # A closed form forgets where it began, so a bad value given for one should not reach the seeds.
    updates = sample.plan.updates
    base = {name: (declared if updates[name].closed_form else given)[name] for name in updates}
    origins = each(lambda start: jittered(sample, base, key, start), count)
    seeded = _fit_to_seeds(Stepper(sample.padded, count, seeds), origins, watch)
    first = select(is_given, jax.tree.map(lambda value: value[None], given), seeded)

    runs = begin(space, first, thresholds.FINISH_STEPS + 1, (count,))
    runs = climb(stepper, space, runs, within(thresholds.RACE_STEPS), watch)
    runs, is_finished = _finish_best(stepper, space, runs, within(thresholds.FINISH_STEPS), watch)

    objective, grades = runs.state.point.objective, grade(runs)
    # Identical components stay identical, at a saddle that no other start would confirm.
    is_alone = (abs(objective - objective[0]) < thresholds.SAME_VALUE).sum() == 1
    if possibly(
        is_alone & (_ranking(objective, xp.where(is_finished, grades, UNFINISHED))[0] == 0)
    ):
        is_saddle = is_given & is_alone & is_on_saddle(sample, given)
        grades = xp.maximum(grades, FAILED * is_saddle)
    order = _ranking(objective, xp.where(is_finished, grades, UNFINISHED))
    return Race(stepper, first, runs, grades, order)


def _fit_to_seeds(stepper: Stepper, origins: Params, watch: Watch) -> Params:
    """The parameters that suit each start's seeds. Two M-steps settle all but those on the rows."""
    space = Space.of(stepper.problem)
    steps = thresholds.SEEDING_STEPS if space.on_rows else 1
    settings = Settings(bool(space.on_rows), steps, thresholds.SEEDING_TOL)
    point = climb(
        stepper, space, begin(space, origins, 1, (stepper.lanes,)), settings, watch
    ).state.point
    return point.params if space.on_rows else point.proposal


def _finish_best(
    stepper: Stepper, space: Space, runs: Run, settings: Settings, watch: Watch
) -> tuple[Run, Any]:
    """Run on the given start and then the leaders, until enough have ended sound. Also which."""
    order = _ranking(runs.state.point.objective, grade(runs))
    order, count = order[xp.argsort(order != 0, stable=True)], len(order)
    lanes = np.arange(min(thresholds.FINISHERS, count))

    def num_lacking(runs: Run, num_done: Any) -> Any:
        is_sound = (grade(runs)[order] == SOUND) & (np.arange(count) < num_done)
        return xp.minimum(thresholds.FINISHERS - is_sound.sum(), count - num_done)

    def run_next(carry: tuple[Run, Any]) -> tuple[Run, Any]:
        runs, num_done = carry
        chosen, is_wanted = order[(num_done + lanes) % count], lanes < num_lacking(*carry)
        some = take(runs, chosen)
        some = resumed(some, settings, is_wanted & (some.state.status == Status.OUT_OF_STEPS))
        some = climb(stepper, space, some, settings, watch)
        runs = jax.tree.map(lambda stack, part: put(xp.array(stack), chosen, part), runs, some)
        return runs, num_done + is_wanted.sum()

    runs, num_done = repeat(lambda carry: num_lacking(*carry) > 0, run_next, (runs, 0))
    return runs, xp.argsort(order) < num_done
