"""One turn of the loop: keep or reject the trial, and choose the next one or stop.

A state holds one start, or several along a leading axis. `select` stands for `if` on each of them.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxem.algorithm import Step
from jaxem.mstep.coordinates import Params
from jaxem.solve import acceleration, scaling, stopping
from jaxem.solve.acceleration import Memory, Move
from jaxem.solve.point import Point, Space, before_start, point_of
from jaxem.solve.status import RUNNING, Status
from jaxem.solve.stopping import Distances, Settings
from jaxem.support.arrays import epsilon, float_type
from jaxem.support.steering import dot, possibly, select
from jaxem.support.thresholds import MOST_IDLE


class State(NamedTuple):
    point: Point
    """The last trial that was kept."""
    trial: Params
    move: Move
    """What leads from the point to the trial."""
    memory: Memory
    brackets: Any
    scales: Any
    """See `scaling`."""
    distances: Distances
    num_idle: Any
    """The passes since one that gained more than `tol` and rounding error."""
    steps: Any
    passes: Any
    status: Any

    @staticmethod
    def at(space: Space, params: Params, batch: tuple[int, ...]) -> "State":
        """Before the first pass."""
        point, memory = before_start(space, params, batch), Memory.empty(space, batch)
        none, far = np.zeros(batch, np.int32)[()], -point.objective
        return State(
            point=point,
            trial=point.params,
            move=Move(is_leap=none > 0, leap=point.x, fraction=memory.stretch),
            memory=memory,
            brackets=point.x,
            scales=scaling.first_scales(space, batch),
            distances=Distances(now=far, before=far, num_lifts=none),
            num_idle=none,
            steps=none - 1,
            passes=none,
            status=none + RUNNING,
        )


def advance(space: Space, settings: Settings, state: State, step: Step) -> State:
    """The next state, given the EM step at its trial."""
    new = point_of(space, state.trial, step)
    verdict = stopping.judge(state.point, new, state.steps < 0, state.move.is_leap)
    is_kept = verdict.is_kept
    after = state._replace(passes=state.passes + 1, steps=state.steps + is_kept)
    if space.by_gradient is not None:
        scales = select(
            is_kept & (state.steps >= 0),
            scaling.learn(space, state.scales, state.point, new),
            state.scales,
        )
        old, new = (scaling.with_move(space, point, scales) for point in (state.point, new))
        memory = scaling.rescaled(space, state.memory, scales)
        after = after._replace(point=old, memory=memory, scales=scales)
    if space.checked:
        brackets = acceleration.brackets(space, state.brackets, state.point, new, is_kept)
        old, new = (acceleration.bracketed(point, brackets) for point in (after.point, new))
        has_gained = is_kept & stopping.has_gained(old, new, settings)
        num_idle = (state.num_idle + 1) * ~has_gained
        after = after._replace(point=old, brackets=brackets, num_idle=num_idle)

    kept = _after_keeping(space, settings, after, new) if possibly(is_kept) else after
    after = select(is_kept, kept, _after_rejecting(space, after)) if possibly(~is_kept) else kept

    is_creeping = (after.num_idle > MOST_IDLE) & settings.accelerate & (settings.tol > 0)
    is_stuck = (~is_kept & _is_stuck(space, after.move)) | is_creeping
    status = stopping.status(
        space, after.point, verdict, after.distances, is_stuck, after.steps, settings
    )
    # A trial that failed stays, to be shown in the message.
    has_failed = (status == Status.COLLAPSED) | (status == Status.NOT_FINITE)
    trial = select(has_failed, state.trial, _trial(space, after.point, after.move))
    return after._replace(trial=trial, status=status)


def _after_keeping(space: Space, settings: Settings, state: State, new: Point) -> State:
    """Learn from the step, aim the next move, and estimate the distance left."""
    old, distances = state.point, state.distances
    if not space.coordinates.size:
        return state._replace(point=new, distances=distances.then(0 * state.move.fraction))
    memory = acceleration.learn(space, state.memory, old, new, state.move.fraction)
    move, slope = acceleration.aim(space, memory, new)
    distance = stopping.distance(new, slope)

    # Beside an edge, a gain can be real and yet too small to show.
    if possibly(is_near := distance <= settings.tol):
        lift = stopping.lift(new, space.coordinates, distances.num_lifts)
        is_lifted = is_near & lift.any(-1)
        move = select(is_lifted, move._replace(is_leap=is_lifted, leap=new.em_move + lift), move)
        distances = distances._replace(
            num_lifts=distances.num_lifts + (is_lifted & settings.accelerate)
        )
        is_leaving = is_lifted | stopping.is_leaving_an_edge(old, new, space.coordinates)
        distance = select(is_leaving, distance + np.inf, distance)

    move = move._replace(is_leap=move.is_leap & settings.accelerate)
    return state._replace(point=new, move=move, memory=memory, distances=distances.then(distance))


def _after_rejecting(space: Space, state: State) -> State:
    move, memory = acceleration.retreat(space, state.move, state.memory)
    # If EM's own step fails where it promised no more than rounding error, the run has arrived.
    promise, zero = dot(state.point.gradient, state.point.em_move), 0 * move.fraction
    has_arrived = _is_stuck(space, move) & stopping.is_rounding(promise, state.point)
    distances = select(has_arrived, state.distances.then(zero).then(zero), state.distances)
    return state._replace(move=move, memory=memory, distances=distances)


def _is_stuck(space: Space, move: Move) -> Any:
    """Whether EM's own step has failed. Only one on the rows is worth shortening."""
    return ~move.is_leap & (move.fraction < (epsilon() if space.checked else 1))


def _trial(space: Space, point: Point, move: Move) -> Params:
    if not (space.checked or possibly(move.is_leap)):
        return point.proposal
    shift = select(move.is_leap, move.leap, point.em_move) * move.fraction[..., None]
    moved = space.coordinates.values((point.x + shift).astype(float_type()))
    params = select(move.is_leap, point.proposal | moved, point.proposal)
    return params | {name: moved[name] for name in space.checked}
