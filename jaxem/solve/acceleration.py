"""Leaps beyond the EM step, by L-BFGS.

The EM step is the gradient times a matrix that suits the model. L-BFGS starts from that matrix and
corrects it by the last few steps. So it needs no scaling and, unlike extrapolation to a fixed
point, it never seeks a saddle.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxem.solve.point import Point, Space
from jaxem.support.arrays import float_type
from jaxem.support.steering import dot, scan, select, xp
from jaxem.support.thresholds import LOCAL_GAIN, MEMORY, SHORTENING, SHORTEST_LEAP, STRETCH


class Move(NamedTuple):
    is_leap: Any
    """Whether to take the leap, and not EM's step."""
    leap: Any
    fraction: Any
    """How much of it to take."""


class Memory(NamedTuple):
    changes: Any
    """For recent steps, newest first: the move, and the fall in the gradient and in EM's move."""
    stretch: Any
    """How much EM's move is lengthened, where there is no curvature to go by."""

    @staticmethod
    def empty(space: Space, batch: tuple[int, ...]) -> "Memory":
        changes = np.zeros((*batch, MEMORY, 3, space.coordinates.size), float_type())
        return Memory(changes, np.ones(batch, float_type())[()])


def learn(space: Space, memory: Memory, old: Point, new: Point, fraction: Any) -> Memory:
    """After a step that was kept, of this `fraction` of its first length."""
    move, fall = space.coordinates.difference(new.x, old.x), old.gradient - new.gradient
    is_local = new.objective - old.objective < LOCAL_GAIN * space.sample_size
    is_concave = dot(move, fall) > 0
    latest = xp.concatenate([move, fall, old.em_move - new.em_move], axis=-1)
    latest = latest.reshape(*move.shape[:-1], 1, 3, move.shape[-1])
    changes = xp.concatenate([latest, memory.changes[..., :-1, :, :]], axis=-3)
    # Where the objective curves upwards, as when leaving a saddle, lengthen EM's own step.
    stretch = select(is_local & ~is_concave, STRETCH * memory.stretch * fraction, 1 + 0 * fraction)
    return Memory(select(is_local & is_concave, changes, xp.zeros_like(changes)), stretch)


def aim(space: Space, memory: Memory, point: Point) -> tuple[Move, Any]:
    """A leap if that promises more than EM's step, and the objective's slope along the move."""
    leap = _quasi_newton(memory, point)
    slope, em_slope = dot(point.gradient, leap), dot(point.gradient, point.em_move)
    # A step along the gradient is only a guess, which may promise too much.
    is_leap = (slope > (em_slope if space.by_gradient is None else 0)) & (slope < np.inf)
    if space.checked:
        leap = space.coordinates.restrained(leap * (point.gradient != 0))
        is_leap &= ~(point.kinked & (point.em_move != 0)).any(-1)
    return Move(is_leap, leap, xp.ones_like(slope)[()]), select(is_leap, slope, em_slope)


def retreat(space: Space, move: Move, memory: Memory) -> tuple[Move, Memory]:
    """After a rejection, a shorter move. A leap that is already short gives way to EM's step."""
    gives_up = move.is_leap & (move.fraction < SHORTEST_LEAP)
    empty = Memory.empty(space, np.shape(gives_up))
    fraction = select(gives_up, empty.stretch, move.fraction / SHORTENING)
    return Move(move.is_leap & ~gives_up, move.leap, fraction), select(gives_up, empty, memory)


def _quasi_newton(memory: Memory, point: Point) -> Any:
    """The move to the predicted optimum, by the two loops of L-BFGS."""
    moves, falls = memory.changes[..., 0, :], memory.changes[..., 1:, :]
    curvatures = dot(moves, falls[..., 0, :])
    scaled = xp.where(curvatures > 0, 1 / curvatures, 0)

    # EM's matrix is known only by what it does to gradients, so its product is carried along.
    def inwards(pair: Any, age: Any) -> tuple[Any, Any]:
        weight = scaled[..., age] * dot(moves[..., age, :], pair[..., 0, :])
        return pair - weight[..., None, None] * falls[..., age, :, :], weight

    def outwards(move: Any, age: Any) -> tuple[Any, None]:
        weight = weights[age] - scaled[..., age] * dot(falls[..., age, 0, :], move)
        return move + weight[..., None] * moves[..., age, :], None

    pair, weights = scan(inwards, xp.stack([point.gradient, point.em_move], -2), np.arange(MEMORY))
    return scan(outwards, pair[..., 1, :], np.arange(MEMORY)[::-1])[0] * memory.stretch[..., None]


def brackets(space: Space, widths: Any, old: Point, new: Point, is_kept: Any) -> Any:
    """How far to move each kinked coordinate: further while its slope holds, less once it turns."""
    has_turned = ~(old.gradient * new.gradient >= 0)
    first = xp.where(new.gradient != 0, space.sample_size / abs(new.gradient), 0)
    later = xp.where(has_turned, widths / SHORTENING, widths + widths * is_kept[..., None])
    return xp.where(widths > 0, later, first) * new.kinked


def bracketed(point: Point, widths: Any) -> Point:
    """With EM's move filled in for the kinked coordinates, which Newton's method left alone."""
    return point._replace(
        em_move=xp.where(point.kinked, xp.sign(point.gradient) * widths, point.em_move)
    )
