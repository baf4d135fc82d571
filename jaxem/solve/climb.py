"""The loop: an EM step at the trial, then `advance`, until every start has stopped."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxem.algorithm import Step
from jaxem.mstep.coordinates import Params
from jaxem.passes.problem import Problem
from jaxem.solve.advance import State, advance
from jaxem.solve.point import Space
from jaxem.solve.status import RUNNING, Status
from jaxem.solve.stepping import STEERING_WORK, Stepper
from jaxem.solve.stopping import Settings
from jaxem.support.arrays import float_type, under_transform
from jaxem.support.compiling import SMALL_WORK, compiled
from jaxem.support.steering import (
    anywhere,
    each,
    on_host,
    only,
    possibly,
    put,
    repeat,
    select,
    take,
    xp,
)

BURST_WORK, BURST_PASSES = 2e8, 64
"""The most that a compiled loop does at a time, so that progress shows and Ctrl-C is heard."""

Watch = Callable[[Any, Any], None]
"""Is shown the objectives, and the number of new passes."""


class Run(NamedTuple):
    state: State
    history: Any
    """The objective at the start and after each step, as far as there is room."""

    def history_of(self, length: int) -> Any:
        """With the last value repeated."""
        history = self.history[..., np.minimum(np.arange(length), self.history.shape[-1] - 1)]
        is_past = np.arange(length) >= self.state.steps[..., None]
        return xp.where(is_past, self.state.point.objective[..., None], history)


def begin(
    space: Space, params: Params, room: int, batch: tuple[int, ...] = (), wanted: Any = np.True_
) -> Run:
    """A run that has taken no pass, with `room` for so many objectives."""
    state = State.at(space, params, batch)
    status = select(wanted, state.status, 0 * state.status + np.int32(Status.OUT_OF_STEPS))
    return Run(state._replace(status=status), np.zeros((*batch, room), float_type()))


def resumed(run: Run, settings: Settings, wanted: Any = np.True_) -> Run:
    """The run, set going again if it stopped short of these settings."""
    state = run.state
    has_rested = (state.status == Status.CONVERGED) | (state.status == Status.STALLED)
    is_near = state.distances.are_within(settings.tol)
    is_short = (state.status == Status.OUT_OF_STEPS) | (has_rested & ~is_near)
    going = select(state.steps < settings.max_steps, RUNNING, Status.OUT_OF_STEPS.value)
    status = select(is_short & wanted, xp.asarray(going, np.int32)[()], state.status)
    return run._replace(state=state._replace(status=status))


def climb(stepper: Stepper, space: Space, run: Run, settings: Settings, watch: Watch) -> Run:
    """Iterate until every start has stopped."""
    if under_transform() and np.ndim(run.state.steps):  # compiled, they are quicker one by one
        return each(
            lambda i: climb(stepper.of_start(i), space, take(run, i), settings, watch),
            len(run.history),
        )
    starts, last = np.indices(np.shape(run.state.steps)), run.history.shape[-1] - 1
    # Steering a pass in NumPy takes as long as a small pass, and compiling it a thousand. That pays
    # for one start on larger data, and for a set number of steps, which need little steering.
    problem, has_slopes = stepper.problem, space.coordinates.size > 0
    is_long = problem.work > SMALL_WORK or not settings.tol
    is_compiled = is_long and not (stepper.lanes or stepper.batches or under_transform())

    def is_running(run: Run) -> Any:
        running = run.state.status == RUNNING
        return anywhere(running) if under_transform() else possibly(running)

    def go_on(run: Run) -> Run:
        state, running = run.state, run.state.status == RUNNING
        if is_compiled and stepper.is_one_call:
            state, steps, objectives = on_host(_burst(problem, state, settings, has_slopes))
        else:
            step = stepper(state.trial, running)
            if is_compiled and has_slopes:
                state = on_host(_advance(problem, settings, state, step))
            else:
                state = only(running, functools.partial(advance, space, settings), state, step)
            steps, objectives = state.steps, state.point.objective
        watch(state.point.objective, (state.passes - run.state.passes).sum())
        return Run(state, put(run.history, (*starts, xp.minimum(steps, last)), objectives))

    return repeat(is_running, go_on, run)


@compiled(work=lambda problem, *_: STEERING_WORK * problem.coordinates.size)
def _advance(problem: Problem, settings: Settings, state: State, step: Step) -> State:
    return advance(Space.of(problem), settings, state, step)


@compiled(3)
def _burst(problem: Problem, state: State, settings: Settings, has_slopes: bool) -> Any:
    """Some passes of one start, with the step count and the objective after each."""
    space = Space.of(problem, has_slopes)
    first, count = state.passes, int(np.clip(BURST_WORK // problem.work, 1, BURST_PASSES))

    def one_pass(carry: Any) -> Any:
        state, steps, objectives = carry
        is_later = np.arange(count) >= state.passes - first
        state = advance(space, settings, state, Stepper(problem)(state.trial, np.True_))
        steps = xp.where(is_later, state.steps, steps)
        return state, steps, xp.where(is_later, state.point.objective, objectives)

    def goes_on(carry: Any) -> Any:
        return (carry[0].status == RUNNING) & (carry[0].passes < first + count)

    blank = np.zeros(count, np.int32), np.zeros(count, float_type())
    return repeat(goes_on, one_pass, (state, *blank))
