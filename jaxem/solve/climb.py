"""The loop: take an EM step at a trial, keep or reject the trial, and choose the next one or stop.

A state holds one start, or several along a leading axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxem.algorithm import Step
from jaxem.mstep.coordinates import Params
from jaxem.passes.problem import Problem
from jaxem.solve import acceleration, stopping
from jaxem.solve.acceleration import Memory
from jaxem.solve.point import Point, Space, before_start, point_of
from jaxem.solve.status import RUNNING, Status
from jaxem.solve.stepping import Stepper
from jaxem.solve.stopping import Settings
from jaxem.support import thresholds
from jaxem.support.arrays import epsilon, float_type, under_transform
from jaxem.support.compiling import SMALL_WORK, compiled
from jaxem.support.steering import (
    anywhere,
    dot,
    each,
    on_host,
    possibly,
    put,
    repeat,
    select,
    take,
    xp,
)

STRETCH_WORK, STRETCH_PASSES = 2e8, 64
"""The most that a compiled loop does at a time, so that progress shows and Ctrl-C is heard."""

Watch = Callable[[Any, Any], None]
"""Is shown the best objective, and the number of new passes."""


class Trial(NamedTuple):
    params: Params
    is_leap: Any
    """Whether it follows `move`, and not EM."""
    move: Any
    fraction: Any
    """How much of the move it takes."""


class State(NamedTuple):
    point: Point
    """The last trial that was kept."""
    trial: Trial
    memory: Memory
    brackets: Any
    lifts: Any
    distances: tuple[Any, Any]
    """To the optimum, as estimated at this point and the one before."""
    steps: Any
    passes: Any
    status: Any


class Run(NamedTuple):
    state: State
    history: Any
    """The objective at the start and after each step, as far as there is room."""

    def history_of(self, length: int) -> Any:
        """With the last value repeated."""
        history = self.history[..., np.minimum(np.arange(length), self.history.shape[-1] - 1)]
        is_past = np.arange(length) >= self.state.steps[..., None]
        return xp.where(is_past, self.state.point.objective[..., None], history)


def advance(space: Space, settings: Settings, state: State, step: Step) -> State:
    """The next state, given the EM step at its trial."""
    old, trial, new = state.point, state.trial, point_of(space, state.trial.params, step)
    verdict = stopping.judge(old, new, state.steps < 0, trial.is_leap)
    steps, is_kept = state.steps + verdict.is_kept, verdict.is_kept
    state = state._replace(passes=state.passes + 1, steps=steps)
    if space.on_rows:
        state = state._replace(
            brackets=acceleration.brackets(space, state.brackets, old, new, is_kept)
        )

    after = state
    if possibly(is_kept):
        after = _accepted(space, settings, state, new)
    if possibly(~is_kept):
        after = select(is_kept, after, _rejected(space, settings, state))

    is_stuck = ~is_kept & ~trial.is_leap & (after.trial.fraction < _shortest_step(space))
    distance = xp.maximum(*after.distances)
    status = stopping.status(after.point, verdict, distance, is_stuck, steps, settings)
    has_failed = (status == Status.COLLAPSED) | (status == Status.NOT_FINITE)
    params = select(has_failed, trial.params, _params_of(space, after.point, after.trial))
    return after._replace(trial=after.trial._replace(params=params), status=status)


def _shortest_step(space: Space) -> float:
    """Only a step on the rows can overshoot, so only it is worth shortening."""
    return epsilon() if space.on_rows else 1.0


def _bracketed(space: Space, point: Point, brackets: Any) -> Point:
    if not space.on_rows:
        return point
    move = xp.where(point.kinked, xp.sign(point.gradient) * brackets, point.em_move)
    return point._replace(em_move=move)


def _accepted(space: Space, settings: Settings, state: State, new: Point) -> State:
    """Learn from the step, estimate the distance left, and aim a leap if that beats EM's step."""
    old, coordinates, point = state.point, space.coordinates, _bracketed(space, new, state.brackets)
    whole = xp.ones_like(state.trial.fraction)[()]
    if not coordinates.size:
        distances = 0 * whole, state.distances[0]
        return state._replace(point=point, distances=distances)
    memory = acceleration.learn(space, state.memory, old, new, state.trial.fraction)
    move = acceleration.leap(memory, point)
    slope, em_slope = dot(point.gradient, move), dot(point.gradient, point.em_move)
    is_leap = (slope > em_slope) & (slope < np.inf)
    if space.on_rows:
        move = coordinates.restrained(move * (point.gradient != 0))
        is_leap &= ~state.brackets.any(-1)
    distance, lifts = stopping.distance(point, select(is_leap, slope, em_slope)), state.lifts

    # Beside an edge, a gain can be real and yet too small to show.
    if possibly(is_near := distance <= settings.tol):
        lift = stopping.lift(point, coordinates)
        is_lifted = is_near & (lifts < thresholds.MAX_LIFTS) & lift.any(-1)
        is_leaving = is_lifted | stopping.is_leaving_an_edge(old, new, coordinates)
        distance = select(is_leaving, np.inf * whole, distance)
        move, is_leap = select(is_lifted, point.em_move + lift, move), is_leap | is_lifted
        lifts = lifts + (is_lifted & settings.accelerate)

    trial = state.trial._replace(is_leap=is_leap & settings.accelerate, move=move, fraction=whole)
    distances = distance, state.distances[0]
    return state._replace(point=point, trial=trial, memory=memory, lifts=lifts, distances=distances)


def _rejected(space: Space, settings: Settings, state: State) -> State:
    """Try a shorter move. A leap that is already short gives way to EM's own step."""
    point, trial = _bracketed(space, state.point, state.brackets), state.trial
    gives_up = trial.is_leap & (trial.fraction < thresholds.SHORTEST_LEAP)
    empty = Memory.empty(space.coordinates.size, np.shape(gives_up))
    fraction = select(gives_up, empty.stretch, trial.fraction / thresholds.SHORTENING)
    # If a plain step fails where it promised no more than rounding error, the run has arrived.
    noise = point.health.rounding + thresholds.DENSITY_MARGIN**2 * point.health.density_error
    is_stuck = ~trial.is_leap & (fraction < _shortest_step(space))
    has_arrived = is_stuck & (dot(point.gradient, point.em_move) <= noise)
    return state._replace(
        point=point,
        trial=trial._replace(is_leap=trial.is_leap & ~gives_up, fraction=fraction),
        memory=select(gives_up, empty, state.memory),
        distances=select(has_arrived, (0 * fraction,) * 2, state.distances),
    )


def _params_of(space: Space, point: Point, trial: Trial) -> Params:
    if not (space.on_rows or possibly(trial.is_leap)):
        return point.proposal
    move = select(trial.is_leap, trial.move, point.em_move) * trial.fraction[..., None]
    moved = space.coordinates.values((point.x + move).astype(float_type()))
    params = select(trial.is_leap, point.proposal | moved, point.proposal)
    return params | {name: moved[name] for name in space.on_rows}


def begin(space: Space, params: Params, room: int, batch: tuple[int, ...] = ()) -> Run:
    """A run that has taken no pass, with `room` for so many objectives."""
    point = before_start(space, params, batch)
    memory, none = Memory.empty(space.coordinates.size, batch), np.zeros(batch, np.int32)[()]
    state = State(
        point=point,
        trial=Trial(point.params, is_leap=none > 0, move=point.x, fraction=memory.stretch),
        memory=memory,
        brackets=point.x,
        lifts=none,
        distances=(-point.objective, -point.objective),
        steps=none - 1,
        passes=none,
        status=none + RUNNING,
    )
    return Run(state, np.zeros((*batch, room), float_type()))


def resumed(run: Run, settings: Settings, wanted: Any = np.True_) -> Run:
    """The run, set going again if it stopped short of these settings."""
    state = run.state
    has_rested = (state.status == Status.CONVERGED) | (state.status == Status.STALLED)
    is_near = (xp.maximum(*state.distances) <= settings.tol) & (settings.tol > 0)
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
    # on large data, and for a set number of steps, which need little steering.
    problem = stepper.problem
    is_compiled = stepper.is_one_call and (problem.work > SMALL_WORK or not settings.tol)

    def is_running(run: Run) -> Any:
        running = run.state.status == RUNNING
        return anywhere(running) if under_transform() else possibly(running)

    def go_on(run: Run) -> Run:
        if is_compiled and not under_transform():
            found = _stretch(problem, run.state, settings, space.coordinates.size > 0)
            state, steps, objectives = on_host(found)
        else:
            state = _next_state(stepper, space, settings, run.state)
            steps, objectives = state.steps, state.point.objective
        watch(state.point.objective, (state.passes - run.state.passes).sum())
        return Run(state, put(run.history, (*starts, xp.minimum(steps, last)), objectives))

    return repeat(is_running, go_on, run)


def _next_state(stepper: Stepper, space: Space, settings: Settings, state: State) -> State:
    running = state.status == RUNNING
    step = stepper(state.trial.params, running)
    return select(running, advance(space, settings, state, step), state)


@compiled(3)
def _stretch(problem: Problem, state: State, settings: Settings, has_slopes: bool) -> Any:
    """Some passes of one start, with the step count and the objective after each."""
    space = Space.of(problem, has_slopes)
    first, count = state.passes, int(np.clip(STRETCH_WORK // problem.work, 1, STRETCH_PASSES))

    def one_pass(carry: Any) -> Any:
        state, steps, objectives = carry
        is_later = np.arange(count) >= state.passes - first
        state = advance(space, settings, state, Stepper(problem)(state.trial.params, np.True_))
        return (
            state,
            xp.where(is_later, state.steps, steps),
            xp.where(is_later, state.point.objective, objectives),
        )

    def goes_on(carry: Any) -> Any:
        return (carry[0].status == RUNNING) & (carry[0].passes < first + count)

    return repeat(
        goes_on, one_pass, (state, np.zeros(count, np.int32), np.zeros(count, float_type()))
    )
