"""All parameters as one unconstrained vector."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.mstep.charts import Chart, Circle, wrapped
from jaxem.program.sites import Domain
from jaxem.support.arrays import float_type

Params = dict[str, Array]


@dataclass(frozen=True)
class Coordinates:
    """Several parameters as one vector."""

    charts: Mapping[str, Chart]

    def only(self, names: Iterable[str]) -> "Coordinates":
        return Coordinates({name: self.charts[name] for name in names})

    @property
    def size(self) -> int:
        return sum(math.prod(chart.coordinate_shape) for chart in self.charts.values())

    def constant(self, values: Mapping[str, Any]) -> np.ndarray:
        """A vector that repeats a value over each parameter."""
        parts = [np.full(c.coordinate_shape, values[n]).ravel() for n, c in self.charts.items()]
        return np.concatenate([np.zeros(0, bool), *parts])

    @property
    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = ({name: chart.edges[i] for name, chart in self.charts.items()} for i in (0, 1))
        return self.constant(low).astype(float_type()), self.constant(high).astype(float_type())

    def _split(self, x: Array) -> dict[str, Array]:
        parts, start = {}, 0
        for name, chart in self.charts.items():
            stop = start + math.prod(chart.coordinate_shape)
            parts[name], start = x[start:stop].reshape(chart.coordinate_shape), stop
        return parts

    def locate(self, params: Params) -> Array:
        return _join(chart.locate(params[name]) for name, chart in self.charts.items())

    def values(self, x: Array) -> Params:
        return {name: self.charts[name].value(part) for name, part in self._split(x).items()}

    def tangent(self, x: Array, step: Array) -> Array:
        at, steps = self._split(x), self._split(step)
        return _join(chart.tangent(at[name], steps[name]) for name, chart in self.charts.items())

    def difference(self, to: Array, start: Array) -> Array:
        """The step from one point to another; on a circle, the short way round."""
        step = to - start
        return jnp.where(self._angles, wrapped(step), step) if self._angles.any() else step

    @property
    def _angles(self) -> np.ndarray:
        return self.constant({name: type(chart) is Circle for name, chart in self.charts.items()})

    @property
    def logarithms(self) -> np.ndarray:
        return self.constant({name: chart.logarithms for name, chart in self.charts.items()})

    def restrained(self, step: Array) -> Array:
        """The step, shortened to a 20-fold change of any gap, and to a radian of any angle."""
        return step / jnp.max(
            abs(step) * (self.logarithms / 3 + self._angles).astype(step.dtype), initial=1
        )

    def inside(self, x: Array) -> Array:
        """The nearest point off every boundary, where the slope is 0 whichever way data pull."""
        margin = 8 * float(np.finfo(float_type()).eps) ** 0.5
        low, high = self.edges
        folded = jnp.where(np.isfinite(low), abs(x), x)
        folded = jnp.where(np.isfinite(high), jnp.arctan2(abs(jnp.sin(x)), abs(jnp.cos(x))), folded)
        return jnp.clip(folded, low + margin, high - margin)


def _join(parts: Iterable[Array]) -> Array:
    return jnp.concatenate([jnp.zeros(0), *(part.ravel() for part in parts)])


GENERIC_DOMAINS = "real", "positive", "unit", "simplex", "positive_definite", "cholesky"


def generic_value(domain: Domain, shape: tuple[int, ...]) -> np.ndarray:
    """An arbitrary value that meets the constraint, if that is one of `GENERIC_DOMAINS`."""
    values = np.random.default_rng(0).uniform(0.1, 0.4, shape)
    if domain in ("positive_definite", "cholesky"):
        return values * np.eye(shape[-1])
    return values / values.sum(-1, keepdims=True) if domain == "simplex" else values
