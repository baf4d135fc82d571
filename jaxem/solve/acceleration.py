"""Leaps beyond the EM step, by L-BFGS.

The EM step is the gradient times a matrix that suits the model. L-BFGS starts from that matrix and
corrects it by the last few steps. So it needs no scaling and, unlike extrapolation to a fixed
point, it never seeks a saddle.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxem.solve.point import Point, Space
from jaxem.support import linalg
from jaxem.support.arrays import float_type
from jaxem.support.steering import dot, select, xp
from jaxem.support.thresholds import LOCAL_GAIN, MEMORY, SHORTENING, STRETCH

_LOWER, _IDENTITY = np.tri(MEMORY, dtype=bool), np.eye(MEMORY, dtype=bool)


class Memory(NamedTuple):
    changes: Any
    """For recent steps, newest first: the move, and the fall in the gradient and in EM's move."""
    stretch: Any
    """How much EM's move is lengthened, where there is no curvature to go by."""

    @staticmethod
    def empty(size: int, batch: tuple[int, ...]) -> "Memory":
        changes = np.zeros((*batch, MEMORY, 3, size), float_type())
        return Memory(changes, np.ones(batch, float_type())[()])


def learn(space: Space, memory: Memory, old: Point, new: Point, fraction: Any) -> Memory:
    """After a step that was kept, of this `fraction` of its first length."""
    move, fall = space.coordinates.difference(new.x, old.x), old.gradient - new.gradient
    is_local = new.objective - old.objective < LOCAL_GAIN * space.sample_size
    is_concave = dot(move, fall) > 0
    latest = xp.concatenate([move, fall, old.em_move - new.em_move], axis=-1)
    latest = latest.reshape(*move.shape[:-1], 1, 3, move.shape[-1])
    changes = xp.concatenate([latest, memory.changes[..., :-1, :, :]], axis=-3)
    empty = Memory.empty(move.shape[-1], ())
    # Where the objective curves upwards, as when leaving a saddle, lengthen EM's own step.
    stretch = select(is_local & ~is_concave, STRETCH * memory.stretch * fraction, empty.stretch)
    return Memory(select(is_local & is_concave, changes, xp.zeros_like(changes)), stretch)


def leap(memory: Memory, point: Point) -> Any:
    """The move to the predicted optimum. Each loop of L-BFGS is a triangular system."""
    moves, falls, em_falls = (memory.changes[..., i, :] for i in range(3))
    products = dot(moves[..., :, None, :], falls[..., None, :, :])
    curvature = products.diagonal(0, -2, -1)
    is_unused = _IDENTITY & (products == 0)
    inverse = linalg.invert_lower(products * _LOWER + is_unused)

    def times(matrix: Any, vector: Any) -> Any:
        return dot(matrix, vector[..., None, :])

    inwards = times(inverse, times(moves, point.gradient))
    move = point.em_move - times(em_falls.mT, inwards)
    outwards = times(inverse.mT, curvature * inwards - times(falls, move))
    return (move + times(moves.mT, outwards)) * memory.stretch[..., None]


def brackets(space: Space, widths: Any, old: Point, new: Point, is_kept: Any) -> Any:
    """How far to move each kinked coordinate: further while its slope holds, less once it turns."""
    has_turned = ~(old.gradient * new.gradient >= 0)
    first = xp.where(new.gradient != 0, space.sample_size / abs(new.gradient), 0)
    later = xp.where(has_turned, widths / SHORTENING, widths + widths * is_kept[..., None])
    return xp.where(widths > 0, later, first) * new.kinked
