"""Unconstrained coordinates for one parameter, in which any step keeps its constraint.

Probabilities are squares of coordinates, not exponentials. A boundary optimum is then an ordinary
point at a finite distance, and a structural zero stays at 0. Values may have leading axes.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np
from jax import Array

from jaxem.families.base import smallest
from jaxem.program.sites import Domain
from jaxem.program.supports import bijection, satisfies
from jaxem.support import linalg
from jaxem.support.compiling import compiled_if_large
from jaxem.support.steering import on_host, without_slope, xp
from jaxem.support.thresholds import (
    BOUNDARY,
    GAP,
    GIVEN_ROUNDING,
    IDLE_SHARE,
    INTERVAL_SLACK,
    LEAST_GAP,
    NUDGE,
    SIMPLEX_SLACK,
)


@dataclass(frozen=True)
class Chart:
    """Real numbers, which are their own coordinates."""

    shape: tuple[int, ...]
    detail: Any
    """A parameter's `constraint`; for a simplex, the entries that may be above 0."""
    edges: ClassVar[tuple[float, float]] = -np.inf, np.inf
    """The coordinates at which the parameter meets a boundary."""

    @property
    def coordinate_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def logarithms(self) -> Any:
        """Which coordinates are the logarithm of a distance from an edge."""
        return False

    @property
    def reaches_zero(self) -> Any:
        """Whether 0 is an edge, as it is of a spread."""
        return False

    def locate(self, value: Array) -> Array:
        return value

    def value(self, x: Array) -> Array:
        return x

    def tangent(self, x: Array, step: Array) -> Array:
        """A step without the part that would change nothing."""
        return step

    def is_idle(self, x: Array) -> Any:
        """The coordinates in which a step changes next to nothing, and the others suffice."""
        return xp.zeros(x.shape, bool)

    def freedom(self) -> Any:
        """The number of free values in each entry."""
        return np.full(self.shape, math.prod(self.coordinate_shape) / max(math.prod(self.shape), 1))

    def contains(self, value: np.ndarray) -> Any:
        """Of a finite value that is at hand. Edges count as inside."""
        return True

    def start(self, value: Array, floor: Array) -> Array:
        """The value, off any edge that EM could not leave. No probability is below `floor`."""
        return value

    def on_boundary(self, value: Array) -> Any:
        return False

    def room(self, value: Array) -> Any:
        """How far each entry is from an edge that its coordinates can reach or straddle."""
        return np.inf


def wrapped(angle: Array) -> Array:
    return angle - 2 * np.pi * xp.round(angle / (2 * np.pi))


class Circle(Chart):
    def value(self, x: Array) -> Array:
        angle = wrapped(x)
        return angle + without_slope(xp.clip(angle, -np.pi, np.pi) - angle)

    def start(self, value: Array, floor: Array) -> Array:
        return self.value(value)


class Sphere(Chart):
    def value(self, x: Array) -> Array:
        return x / xp.linalg.norm(x, axis=-1, keepdims=True)

    def tangent(self, x: Array, step: Array) -> Array:
        return step - x * (x * step).sum(-1, keepdims=True) / (x * x).sum(-1, keepdims=True)

    def is_idle(self, x: Array) -> Any:
        return x * x > (1 - IDLE_SHARE) * (x * x).sum(-1, keepdims=True)

    def contains(self, value: np.ndarray) -> Any:
        return abs(np.linalg.norm(value, axis=-1) - 1) <= SIMPLEX_SLACK

    def start(self, value: Array, floor: Array) -> Array:
        return self.value(value)


class Simplex(Sphere):
    edges = 0, np.inf

    def locate(self, value: Array) -> Array:
        return xp.sqrt(value)

    def value(self, x: Array) -> Array:
        squares = xp.where(self.detail, x * x, 0)
        return squares / squares.sum(-1, keepdims=True)

    def tangent(self, x: Array, step: Array) -> Array:
        return super().tangent(x, xp.where(self.detail, step, 0))

    def freedom(self) -> Any:
        return self.detail * (1 - 1 / self.detail.sum(-1, keepdims=True))

    def contains(self, value: np.ndarray) -> Any:
        return (value >= 0).all(-1) & (abs(value.sum(-1) - 1) <= SIMPLEX_SLACK)

    def start(self, value: Array, floor: Array) -> Array:
        value = xp.where(value <= floor, xp.where(floor > 0, floor, NUDGE), value) * self.detail
        return value / value.sum(-1, keepdims=True)

    def on_boundary(self, value: Array) -> Any:
        return self.room(value) < BOUNDARY

    def room(self, value: Array) -> Any:
        return xp.minimum(value, 1 - value)


class Interval(Chart):
    edges = 0, np.pi / 2

    @property
    def _ends(self) -> Any:
        return self.detail or (0, 1)

    @property
    def reaches_zero(self) -> Any:
        low, high = self._ends
        return xp.any(abs(low) <= _margin(high))

    def locate(self, value: Array) -> Array:
        low, high = self._ends
        below, above = xp.maximum(value - low, 0), xp.maximum(high - value, 0)
        return xp.arctan2(xp.sqrt(below), xp.sqrt(above))

    def value(self, x: Array) -> Array:
        low, high = self._ends
        return xp.minimum(low + (high - low) * xp.sin(x) ** 2, high)

    def contains(self, value: np.ndarray) -> Any:
        low, high = map(np.asarray, self._ends)
        slack = GIVEN_ROUNDING * abs(value) + INTERVAL_SLACK * (high - low) if self.detail else 0
        return (value >= low - slack) & (value <= high + slack)

    def start(self, value: Array, floor: Array) -> Array:
        low, high = self._ends
        margin = (high - low) * xp.where(floor > 0, floor, NUDGE)
        value = xp.where(value <= low + (high - low) * floor, low + margin, value)
        return xp.where(value >= high - (high - low) * floor, high - margin, value)

    def on_boundary(self, value: Array) -> Any:
        low, high = self._ends
        return self.room(value) < BOUNDARY * (high - low)

    def room(self, value: Array) -> Any:
        low, high = self._ends
        return xp.minimum(value - low, high - value)


class Positive(Chart):
    reaches_zero: Any = True

    @property
    def logarithms(self) -> Any:
        return True

    def locate(self, value: Array) -> Array:
        return xp.log(xp.where(value == 0, smallest(), value))

    def value(self, x: Array) -> Array:
        return xp.exp(x)

    def contains(self, value: np.ndarray) -> Any:
        return value >= 0

    def start(self, value: Array, floor: Array) -> Array:
        raised = xp.where(self.on_boundary(value.max()), 1, NUDGE * value.max())
        return xp.where(self.on_boundary(value), raised, value)

    def on_boundary(self, value: Array) -> Any:
        return value <= smallest()


def _margin(size: Array) -> Array:
    """The least gap that rounding leaves open beside a number of this size."""
    return without_slope(LEAST_GAP() * abs(size) + smallest())


class HalfLine(Positive):
    """The logarithm of the gap to a bound."""

    def _gap(self, value: Any) -> Any:
        bound, side = self.detail
        return side * (value - bound)

    @property
    def _least(self) -> Array:
        return _margin(self.detail[0])

    @property
    def reaches_zero(self) -> Any:
        return xp.any(self.detail[0] == 0)

    def locate(self, value: Array) -> Array:
        return xp.log(xp.maximum(self._gap(value) - self._least, self._least))

    def value(self, x: Array) -> Array:
        bound, side = self.detail
        return bound + side * (xp.exp(x) + self._least)

    def contains(self, value: np.ndarray) -> Any:
        bound, side = map(np.asarray, self.detail)
        return side * (value - bound) >= -GIVEN_ROUNDING * abs(bound)

    def start(self, value: Array, floor: Array) -> Array:
        return xp.where(
            self.on_boundary(value), self.value(xp.asarray(math.log(GAP), value.dtype)), value
        )

    def on_boundary(self, value: Array) -> Any:
        return self._gap(value) <= 4 * self._least


class Ordered(Chart):
    """The first value, and the logarithm of the gap before each later one."""

    @property
    def logarithms(self) -> Any:
        return np.arange(self.shape[-1]) > 0

    def _gaps(self, value: Array) -> tuple[Array, Array]:
        """From 0 to the first value, and from each to the next; and the least that a gap can be."""
        return xp.diff(value, prepend=0), _margin(abs(value).max(-1, keepdims=True))

    def locate(self, value: Array) -> Array:
        gaps, margin = self._gaps(value)
        return xp.where(self.logarithms, xp.log(xp.maximum(gaps - margin, margin)), gaps)

    def value(self, x: Array) -> Array:
        gaps = xp.where(self.logarithms, xp.exp(x * self.logarithms), x)
        return (gaps + self.logarithms * self._gaps(gaps.cumsum(-1))[1]).cumsum(-1)

    def contains(self, value: np.ndarray) -> Any:
        return (np.diff(value, prepend=0) >= 0) | ~self.logarithms

    def start(self, value: Array, floor: Array) -> Array:
        gaps, margin = self._gaps(value)
        is_tied = self.logarithms & (gaps <= 2 * margin)
        return value + xp.where(is_tied, GAP + 2 * margin, 0).cumsum(-1)

    def room(self, value: Array) -> Any:
        below = xp.where(self.logarithms, self._gaps(value)[0], np.inf)
        return xp.minimum(below, xp.diff(value, append=np.inf))


class PositiveOrdered(Ordered):
    reaches_zero = True

    @property
    def logarithms(self) -> Any:
        return np.ones(self.shape[-1], bool)


@compiled_if_large(2)
def _transformed(constraint: Any, value: Array, is_inverse: bool) -> Array:
    return bijection(constraint).inv(value) if is_inverse else bijection(constraint)(value)


class Transformed(Chart):
    """NumPyro's own coordinates."""

    @cached_property
    def coordinate_shape(self) -> tuple[int, ...]:
        return tuple(bijection(self.detail).inverse_shape(self.shape))

    def _inverse(self, value: Array) -> Array:
        return on_host(_transformed(self.detail, value, True))

    def locate(self, value: Array) -> Array:
        floor = math.log(smallest())
        return xp.nan_to_num(self._inverse(value), nan=np.nan, neginf=floor, posinf=-floor)

    def value(self, x: Array) -> Array:
        return on_host(_transformed(self.detail, x, False))

    def _inwards(self, value: Any, share: float) -> Array:
        return value + share * (self.value(xp.zeros(self.coordinate_shape, value.dtype)) - value)

    def contains(self, value: np.ndarray) -> Any:
        candidates = value, np.asarray(self._inwards(value, GIVEN_ROUNDING))
        return any(np.all(satisfies(self.detail, each)) for each in candidates)

    def start(self, value: Array, floor: Array) -> Array:
        # A bijection may clip where it would reach infinity.
        own, inner = map(self._inverse, (value, self._inwards(value, GAP)))
        is_edge = ~(abs(own - inner) < -np.log(NUDGE)) & xp.isfinite(inner)
        return xp.where(is_edge.any(), self.value(xp.where(is_edge, inner, own)), value)


@cache
def triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows and columns of a lower triangle's entries, and each entry's place among them."""
    rows, columns = np.tril_indices(size)
    places = np.zeros((size, size), int)
    places[rows, columns] = np.arange(len(rows))
    # JAX remembers the width at which it first saw an array, so these have one for all precisions.
    return rows.astype(np.int32), columns.astype(np.int32), places.astype(np.int32)


class Cholesky(Chart):
    """The lower triangle, with the logarithm of its diagonal."""

    reaches_zero = True

    @property
    def coordinate_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], len(triangle(self.shape[-1])[0]))

    def locate(self, value: Array) -> Array:
        rows, columns, _ = triangle(self.shape[-1])
        entries = value[..., rows, columns]
        logs = xp.log(xp.where(rows == columns, xp.maximum(entries, smallest()), 1))
        return xp.where(rows == columns, logs, entries)

    def value(self, x: Array) -> Array:
        rows, columns, places = triangle(self.shape[-1])
        entries = xp.where(rows == columns, xp.exp(x * (rows == columns)), x)
        return xp.where(np.tri(len(places), dtype=bool), entries[..., places], 0)

    def contains(self, value: np.ndarray) -> Any:
        return (np.diagonal(value, 0, -2, -1) > 0).all() and not np.triu(value, 1).any()


class PositiveDefinite(Cholesky):
    def locate(self, value: Array) -> Array:
        return super().locate(linalg.cholesky(value))

    def value(self, x: Array) -> Array:
        lower = super().value(x)
        return linalg.matmul(lower, lower.mT)

    def contains(self, value: np.ndarray) -> Any:
        diagonal = np.diagonal(value, 0, -2, -1)
        if not (diagonal > 0).all():
            return False
        correlation = value / np.sqrt(diagonal[..., None]) / np.sqrt(diagonal[..., None, :])
        is_symmetric = np.allclose(correlation, correlation.mT, rtol=0, atol=SIMPLEX_SLACK)
        return is_symmetric and np.linalg.eigvalsh(correlation).min() > -GIVEN_ROUNDING


CHARTS: dict[Domain, type[Chart]] = {
    "real": Chart,
    "circular": Circle,
    "sphere": Sphere,
    "positive": Positive,
    "half_line": HalfLine,
    "ordered": Ordered,
    "positive_ordered": PositiveOrdered,
    "unit": Interval,
    "interval": Interval,
    "simplex": Simplex,
    "positive_definite": PositiveDefinite,
    "cholesky": Cholesky,
    "other": Transformed,
}
