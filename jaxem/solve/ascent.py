"""One pass's decision: keep or reject the trial, choose the next one, or stop.

EM's step is a gradient step in a well-chosen metric. Acceleration is L-BFGS with that step as its
preconditioner, which needs no scaling and, unlike fixed-point extrapolation, never seeks a saddle.
The gain that it predicts is also the distance to the optimum, which decides when to stop.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.mstep.coordinates import Coordinates, Params
from jaxem.passes.posterior import Sums
from jaxem.passes.problem import Problem
from jaxem.solve.point import Point, assess
from jaxem.solve.status import RUNNING, Status
from jaxem.support.arrays import float_type
from jaxem.terms.base import epsilon

MEMORY = 10
RECENT = 32
"""How many objectives a state holds, and so the most steps between two visits to the host."""
LOCAL_GAIN = 0.05
"""Curvature is learned only from steps that gain less than this for each observation."""
MAX_REVIVALS = 12


class Settings(NamedTuple):
    accelerate: Any
    max_steps: Any
    tol: Any


class State(NamedTuple):
    point: Point
    """The last trial that was kept."""
    trial: Params
    memory: Array
    """For recent steps, newest first: the move, and the fall in the gradient and in EM's step."""
    strides: Array
    direction: Array
    leaping: Array
    """Whether the trial follows `direction` and not EM."""
    fraction: Array
    stretch: Array
    calm: Array
    revivals: Array
    steps: Array
    passes: Array
    status: Array
    recent: Array
    """The objective after step t, at t modulo its length."""


def begin(size: int, params: Params) -> State:
    """NumPy constants, since each eager JAX call would compile."""

    def filled(value: Any, *shape: int, dtype: Any = None) -> Any:
        return np.full(shape, value, dtype or float_type())

    vector, zero, worst, one = filled(0, size), filled(0), filled(-np.inf), filled(1)
    no, none = filled(False, dtype=bool), filled(0, dtype=np.int32)
    return State(
        point=Point(
            params, params, vector, vector, vector, vector > 0, worst, worst, zero, zero, no, no, no
        ),
        trial=params,
        memory=filled(0, MEMORY, 3, size),
        strides=vector,
        direction=vector,
        leaping=no,
        fraction=one,
        stretch=one,
        calm=none,
        revivals=none,
        steps=filled(-1, dtype=np.int32),
        passes=none,
        status=filled(RUNNING, dtype=np.int32),
        recent=filled(0, RECENT),
    )


def _select(condition: Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def _quasi_newton(memory: Array, point: Point) -> Array:
    """The two-loop recursion. Its starting matrix is known only through EM's steps."""
    curvature = (memory[:, 0] * memory[:, 1]).sum(-1)
    inverse = jnp.where(curvature > 0, 1 / curvature, 0)

    def inwards(pair: Array, past: Any) -> tuple[Array, Array]:
        changes, scale = past
        weight = scale * (changes[0] * pair[0]).sum()
        return pair - weight * changes[1:], weight

    def outwards(direction: Array, past: Any) -> tuple[Array, None]:
        changes, scale, weight = past
        return direction + changes[0] * (weight - scale * (changes[1] * direction).sum()), None

    pair, weights = lax.scan(inwards, jnp.stack([point.gradient, point.step]), (memory, inverse))
    return lax.scan(outwards, pair[1], (memory, inverse, weights), reverse=True)[0]


def _revival(point: Point, coordinates: Coordinates) -> Array:
    """A move for probabilities that EM raises, but that are too small to show in the objective."""
    low, high = coordinates.edges
    side = jnp.where(point.x - low < high - point.x, 1, -1)
    distance = jnp.minimum(point.x - low, high - point.x)
    growing = (distance < 1e-2) & (side * point.step > max(1e-3, epsilon() ** 0.3) * distance)
    return jnp.where(growing & (distance > 0), side * jnp.maximum(3 * distance, 1e-4), 0)


def _leaves_an_edge(old: Point, new: Point, moved: Array, coordinates: Coordinates) -> Any:
    """Whether a tiny distance from an edge is growing. Its slope is as tiny, and grows with it."""
    logarithms = coordinates.logarithms
    steeper = (old.gradient > 0) & (new.gradient > old.gradient * jnp.exp(moved / 2))
    return (logarithms & (moved > 0.1) & steeper).any() if logarithms.any() else np.False_


def _strides(strides: Array, old: Point, new: Point, kept: Array, rows: Array) -> Array:
    """Where there is no curvature, as for a Laplace's centre, bracket the turn of the slope."""
    turned = ~(old.gradient * new.gradient >= 0)
    first = jnp.where(new.gradient != 0, rows / abs(new.gradient), 0)
    return jnp.where(strides > 0, strides * jnp.where(turned, 0.25, 1 + kept), first) * new.straight


def advance(problem: Problem, state: State, sums: Sums, settings: Settings) -> State:
    """The next state, given the pass at `state.trial`."""
    coordinates, old, new = problem.coordinates, state.point, assess(problem, state.trial, sums)
    by_rows = {name: update.method == "rows" for name, update in problem.plan.updates.items()}
    is_first = state.steps < 0
    sound = jnp.isfinite(new.objective) & jnp.isfinite(new.step + new.gradient).all()
    # A gain that a density's own rounding error could explain is no gain.
    slack = old.rounding + new.rounding + 3 * old.blur - new.blur
    no_worse = new.objective >= old.objective - slack
    collapsed = new.collapsed & ~is_first & ~state.leaping & ~(new.objective < old.objective - 1)
    kept = is_first | jnp.where(
        collapsed, new.objective >= old.objective, sound & no_worse & ~new.collapsed
    )
    point = _select(kept, new, old)

    strides = state.strides
    if any(by_rows.values()):
        strides = _strides(strides, old, new, kept, problem.sample_size)
        point = point._replace(
            step=jnp.where(point.straight, jnp.sign(point.gradient) * strides, point.step)
        )

    moved = coordinates.difference(new.x, old.x)
    changes = jnp.stack([moved, old.gradient - new.gradient, old.step - new.step])
    local = kept & ~is_first & (new.objective - old.objective < LOCAL_GAIN * problem.sample_size)
    concave = (changes[0] * changes[1]).sum() > 0
    memory = jnp.where(
        local & concave, jnp.concatenate([changes[None], state.memory[:-1]]), state.memory
    )
    gives_up = ~kept & state.leaping & (state.fraction < 0.1)
    memory = jnp.where(gives_up | (kept & ~(local & concave)), 0, memory)
    # Where the objective curves upwards, as when leaving a saddle, lengthen EM's own step.
    stretch = jnp.where(
        local & ~concave,
        3 * state.stretch * state.fraction,
        jnp.where(kept | gives_up, 1, state.stretch),
    )

    plain_gain = (point.gradient * point.step).sum()
    direction = _quasi_newton(memory, point) * stretch
    gain = (point.gradient * direction).sum()
    if any(by_rows.values()):
        direction = coordinates.restrained(direction * (point.gradient != 0))
    useful = (gain > plain_gain) & jnp.isfinite(gain) & ~strides.any()
    tolerance = jnp.maximum(settings.tol, point.rounding * epsilon() ** (1 / 3) + 4 * point.blur)
    near = jnp.where(useful, gain, abs(plain_gain)) / 2 <= tolerance
    revival = _revival(point, coordinates) * (near & (state.revivals < MAX_REVIVALS))
    reviving = revival.any()
    at_peak = near & ~reviving & ~_leaves_an_edge(old, new, moved, coordinates)
    calm = jnp.where(kept, jnp.where(at_peak, state.calm + 1, 0), state.calm)

    leaping = settings.accelerate & jnp.where(kept, useful | reviving, state.leaping & ~gives_up)
    direction = jnp.where(
        kept, jnp.where(reviving, point.step + revival, direction), state.direction
    )
    fraction = jnp.where(kept | gives_up, 1, state.fraction / 4)
    trial = _trial(point, coordinates, by_rows, leaping, direction, fraction)

    steps = state.steps + kept
    stuck = ~kept & ~state.leaping & (fraction < (epsilon() if any(by_rows.values()) else 1))
    at_rest = (settings.tol > 0) & (
        (calm >= 2) | (stuck & (plain_gain <= point.rounding + 16 * point.blur))
    )
    endings = {
        Status.COLLAPSED: collapsed,
        Status.NOT_FINITE: ~sound & (is_first | (stuck & (new.objective != -jnp.inf))),
        Status.CONVERGED: at_rest & ~point.doubtful,
        Status.STALLED: at_rest | stuck,
        Status.OUT_OF_STEPS: steps >= settings.max_steps,
    }
    status = jnp.select(list(endings.values()), list(endings), RUNNING)
    return State(
        point=point,
        trial=_select(status == RUNNING, trial, state.trial),
        memory=memory,
        strides=strides,
        direction=direction,
        leaping=leaping,
        fraction=fraction,
        stretch=stretch,
        calm=calm,
        revivals=state.revivals + (kept & reviving & settings.accelerate),
        steps=steps,
        passes=state.passes + 1,
        status=status.astype(np.int32),
        recent=jnp.where(np.arange(RECENT) == steps % RECENT, point.objective, state.recent),
    )


def _trial(
    point: Point,
    coordinates: Coordinates,
    by_rows: dict[str, bool],
    leaping: Array,
    direction: Array,
    fraction: Array,
) -> Params:
    """A leap, or EM's step. Only a step on the rows can overshoot, so only it is shortened."""
    moved = coordinates.values(point.x + fraction * jnp.where(leaping, direction, point.step))
    return point.proposal | {
        name: jnp.where(leaping | by_rows[name], value, point.proposal[name])
        for name, value in moved.items()
    }
