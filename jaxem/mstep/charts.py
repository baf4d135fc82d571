"""Unconstrained coordinates for one parameter, in which any step keeps its constraint.

Probabilities are squares of coordinates, not exponentials. A boundary optimum is then an ordinary
point at a finite distance, and a structural zero stays at 0.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import constraints

from jaxem.families.base import smallest
from jaxem.families.discrete import SIMPLEX_SLACK
from jaxem.program.sites import Domain
from jaxem.program.supports import bijection, satisfies
from jaxem.support import linalg
from jaxem.support.arrays import float_type

NUDGE = 1e-6
"""The probability given to an outcome that a start rules out."""
GAP = 1e-2
"""How far any other start on an edge is moved from it."""
BOUNDARY = 1e-6
"""A probability this close to 0 or 1 has no standard error."""
ROUNDING = 1e-6
"""By what share a given value may miss its constraint, as after rounding to float32."""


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

    def locate(self, value: Array) -> Array:
        return value

    def value(self, x: Array) -> Array:
        return x

    def tangent(self, x: Array, step: Array) -> Array:
        """A step without the part that would change nothing."""
        return step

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


def wrapped(angle: Array) -> Array:
    return angle - 2 * np.pi * jnp.round(angle / (2 * np.pi))


class Circle(Chart):
    def value(self, x: Array) -> Array:
        angle = wrapped(x)
        return angle + lax.stop_gradient(jnp.clip(angle, -np.pi, np.pi) - angle)

    def start(self, value: Array, floor: Array) -> Array:
        return self.value(value)


class Sphere(Chart):
    def value(self, x: Array) -> Array:
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)

    def tangent(self, x: Array, step: Array) -> Array:
        return step - x * (x * step).sum(-1, keepdims=True) / (x * x).sum(-1, keepdims=True)

    def contains(self, value: np.ndarray) -> Any:
        return abs(np.linalg.norm(value, axis=-1) - 1) <= SIMPLEX_SLACK

    def start(self, value: Array, floor: Array) -> Array:
        return self.value(value)


class Simplex(Sphere):
    edges = 0, np.inf

    def locate(self, value: Array) -> Array:
        return jnp.sqrt(value)

    def value(self, x: Array) -> Array:
        squares = jnp.where(self.detail, x * x, 0)
        return squares / squares.sum(-1, keepdims=True)

    def tangent(self, x: Array, step: Array) -> Array:
        return super().tangent(x, jnp.where(self.detail, step, 0))

    def freedom(self) -> Any:
        return self.detail * (1 - 1 / self.detail.sum(-1, keepdims=True))

    def contains(self, value: np.ndarray) -> Any:
        return (value >= 0).all(-1) & (abs(value.sum(-1) - 1) <= SIMPLEX_SLACK)

    def start(self, value: Array, floor: Array) -> Array:
        value = jnp.where(value <= floor, jnp.where(floor > 0, floor, NUDGE), value) * self.detail
        return value / value.sum(-1, keepdims=True)

    def on_boundary(self, value: Array) -> Any:
        return jnp.minimum(value, 1 - value) < BOUNDARY


class Interval(Chart):
    edges = 0, np.pi / 2

    @property
    def _ends(self) -> Any:
        return self.detail or (0, 1)

    def locate(self, value: Array) -> Array:
        low, high = self._ends
        below, above = jnp.maximum(value - low, 0), jnp.maximum(high - value, 0)
        return jnp.arctan2(jnp.sqrt(below), jnp.sqrt(above))

    def value(self, x: Array) -> Array:
        low, high = self._ends
        return jnp.minimum(low + (high - low) * jnp.sin(x) ** 2, high)

    def contains(self, value: np.ndarray) -> Any:
        low, high = map(np.asarray, self._ends)
        slack = ROUNDING * abs(value) + 1e-12 * (high - low) if self.detail else 0
        return (value >= low - slack) & (value <= high + slack)

    def start(self, value: Array, floor: Array) -> Array:
        low, high = self._ends
        margin = (high - low) * jnp.where(floor > 0, floor, NUDGE)
        value = jnp.where(value <= low + (high - low) * floor, low + margin, value)
        return jnp.where(value >= high - (high - low) * floor, high - margin, value)

    def on_boundary(self, value: Array) -> Any:
        low, high = self._ends
        return jnp.minimum(value - low, high - value) < BOUNDARY * (high - low)


class Positive(Chart):
    @property
    def logarithms(self) -> Any:
        return True

    def locate(self, value: Array) -> Array:
        return jnp.nan_to_num(jnp.log(value), nan=jnp.nan, neginf=np.log(smallest()))

    def value(self, x: Array) -> Array:
        return jnp.exp(x)

    def contains(self, value: np.ndarray) -> Any:
        return value >= 0

    def start(self, value: Array, floor: Array) -> Array:
        raised = jnp.where(self.on_boundary(value.max()), 1, NUDGE * value.max())
        return jnp.where(self.on_boundary(value), raised, value)

    def on_boundary(self, value: Array) -> Any:
        return value <= smallest()


def _margin(size: Array) -> Array:
    """The least gap that rounding leaves open beside a number of this size."""
    return lax.stop_gradient(64 * np.finfo(float_type()).eps * abs(size) + smallest())


class HalfLine(Positive):
    """The logarithm of the gap to a bound."""

    def _gap(self, value: Any) -> Any:
        bound, side = self.detail
        return side * (value - bound)

    @property
    def _least(self) -> Array:
        return _margin(self.detail[0])

    def locate(self, value: Array) -> Array:
        return jnp.log(jnp.maximum(self._gap(value) - self._least, self._least))

    def value(self, x: Array) -> Array:
        bound, side = self.detail
        return bound + side * (jnp.exp(x) + self._least)

    def contains(self, value: np.ndarray) -> Any:
        bound, side = map(np.asarray, self.detail)
        return side * (value - bound) >= -ROUNDING * abs(bound)

    def start(self, value: Array, floor: Array) -> Array:
        return jnp.where(self.on_boundary(value), self.value(jnp.log(GAP)), value)

    def on_boundary(self, value: Array) -> Any:
        return self._gap(value) <= 4 * self._least


class Ordered(Chart):
    """The first value, and the logarithm of the gap before each later one."""

    @property
    def logarithms(self) -> Any:
        return np.arange(self.shape[-1]) > 0

    def _gaps(self, value: Array) -> tuple[Array, Array]:
        """From 0 to the first value, and from each to the next; and the least that a gap can be."""
        return jnp.diff(value, prepend=0), _margin(abs(value).max(-1, keepdims=True))

    def locate(self, value: Array) -> Array:
        gaps, margin = self._gaps(value)
        return jnp.where(self.logarithms, jnp.log(jnp.maximum(gaps - margin, margin)), gaps)

    def value(self, x: Array) -> Array:
        gaps = jnp.where(self.logarithms, jnp.exp(x * self.logarithms), x)
        return (gaps + self.logarithms * self._gaps(gaps.cumsum(-1))[1]).cumsum(-1)

    def contains(self, value: np.ndarray) -> Any:
        return (np.diff(value, prepend=0) >= 0) | ~self.logarithms

    def start(self, value: Array, floor: Array) -> Array:
        gaps, margin = self._gaps(value)
        is_tied = self.logarithms & (gaps <= 2 * margin)
        return value + jnp.where(is_tied, GAP + 2 * margin, 0).cumsum(-1)


class PositiveOrdered(Ordered):
    @property
    def logarithms(self) -> Any:
        return np.ones(self.shape[-1], bool)


class Transformed(Chart):
    """NumPyro's own coordinates."""

    @property
    def _transform(self) -> Any:
        return bijection(self.detail)

    @property
    def coordinate_shape(self) -> tuple[int, ...]:
        return tuple(self._transform.inverse_shape(self.shape))

    def locate(self, value: Array) -> Array:
        floor = np.log(smallest())
        return jnp.nan_to_num(self._transform.inv(value), nan=jnp.nan, neginf=floor, posinf=-floor)

    def value(self, x: Array) -> Array:
        return self._transform(x)

    def _inwards(self, value: Any, share: float) -> Array:
        return value + share * (self.value(jnp.zeros(self.coordinate_shape)) - value)

    def contains(self, value: np.ndarray) -> Any:
        candidates = value, np.asarray(self._inwards(value, ROUNDING))
        return any(np.all(satisfies(self.detail, each)) for each in candidates)

    def start(self, value: Array, floor: Array) -> Array:
        # A bijection may clip where it would reach infinity.
        own, inner = map(self._transform.inv, (value, self._inwards(value, GAP)))
        is_edge = ~(abs(own - inner) < -np.log(NUDGE)) & jnp.isfinite(inner)
        return jnp.where(is_edge.any(), self.value(jnp.where(is_edge, inner, own)), value)


class Cholesky(Transformed):
    @property
    def _transform(self) -> Any:
        return bijection(constraints.lower_cholesky)

    def contains(self, value: np.ndarray) -> Any:
        return (np.diagonal(value, 0, -2, -1) > 0).all() and not np.triu(value, 1).any()

    def start(self, value: Array, floor: Array) -> Array:
        return value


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
        return is_symmetric and np.linalg.eigvalsh(correlation).min() > -ROUNDING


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
