"""The step of parameters that are too many for Newton's method: their gradient, scaled.

Each coordinate's scale estimates the inverse of its curvature. It is learned from the steps taken,
by the diagonal of the BFGS update (Gilbert and Lemarechal, 1989), so there is no learning rate.
"""

from typing import Any

import numpy as np

from jaxem.solve.acceleration import Memory
from jaxem.solve.point import Point, Space
from jaxem.support.arrays import float_type
from jaxem.support.steering import dot, select, xp


def first_scales(space: Space, batch: tuple[int, ...]) -> Any:
    """As if each observation had a curvature of 1."""
    size = 0 if space.by_gradient is None else space.coordinates.size
    return np.ones((*batch, size), float_type()) / xp.maximum(space.sample_size, 1)


def learn(space: Space, scales: Any, old: Point, new: Point) -> Any:
    move = space.coordinates.difference(new.x, old.x) * space.by_gradient
    fall = (old.gradient - new.gradient) * space.by_gradient
    curvature = dot(move, fall)[..., None]
    # First all are scaled alike, to suit this step. Then each gives up its share of the old
    # curvature along the step, and takes its share of the new.
    own = dot(scales * fall, fall)[..., None] / (curvature * scales)
    own += fall**2 / curvature - (own * move) ** 2 / dot(own * move, move)[..., None]
    return select(((own > 0) & (own < np.inf) & (curvature > 0)).all(-1), 1 / own, scales)


def with_move(space: Space, point: Point, scales: Any) -> Point:
    return point._replace(
        em_move=xp.where(space.by_gradient, scales * point.gradient, point.em_move)
    )


def rescaled(space: Space, memory: Memory, scales: Any) -> Memory:
    """As if the remembered steps had been taken with these scales."""
    is_moved = (np.arange(3) == 2)[:, None] & space.by_gradient
    falls = scales[..., None, None, :] * memory.changes[..., 1:2, :]
    return memory._replace(changes=xp.where(is_moved, falls, memory.changes))
