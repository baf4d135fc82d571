"""Unconstrained coordinates for parameters, in which any step keeps every constraint.

Probabilities are squares of coordinates, not exponentials. A boundary optimum is then an ordinary
point at a finite distance, and a structural zero stays at 0.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import biject_to, constraints

from jaxem import linalg
from jaxem.arrays import float_type
from jaxem.program.sites import Domain

Params = dict[str, Array]

_CONSTRAINTS = {
    "real": constraints.real,
    "positive": constraints.positive,
    "positive_definite": constraints.positive_definite,
    "cholesky": constraints.lower_cholesky,
}


@dataclass(frozen=True)
class Chart:
    """Coordinates for one parameter."""

    domain: Domain
    shape: tuple[int, ...]
    detail: Any
    """An interval's ends, a simplex's entries that may be above 0, or a NumPyro constraint."""

    @property
    def _transform(self) -> Any:
        return biject_to(_CONSTRAINTS.get(self.domain, self.detail))

    @property
    def _ends(self) -> Any:
        return self.detail if self.domain == "interval" else (0, 1)

    @property
    def coordinate_shape(self) -> tuple[int, ...]:
        if self.domain in ("unit", "interval", "simplex"):
            return self.shape
        return tuple(self._transform.inverse_shape(self.shape))

    @property
    def edges(self) -> tuple[float, float]:
        """The coordinates at which the parameter meets a boundary."""
        if self.domain in ("unit", "interval"):
            return 0, np.pi / 2
        return (0 if self.domain == "simplex" else -np.inf), np.inf

    def locate(self, value: Array) -> Array:
        if self.domain == "simplex":
            return jnp.sqrt(value)
        if self.domain in ("unit", "interval"):
            low, high = self._ends
            return jnp.arctan2(
                jnp.sqrt(jnp.maximum(value - low, 0)), jnp.sqrt(jnp.maximum(high - value, 0))
            )
        if self.domain == "real":
            return value
        if self.domain == "positive_definite":
            return replace(self, domain="cholesky").locate(linalg.cholesky(value))
        floor = 0.9 * math.log(np.finfo(float_type()).tiny)
        return jnp.nan_to_num(self._transform.inv(value), nan=jnp.nan, neginf=floor)

    def value(self, x: Array) -> Array:
        if self.domain == "simplex":
            squares = jnp.where(self.detail, x * x, 0)
            return squares / squares.sum(-1, keepdims=True)
        if self.domain in ("unit", "interval"):
            low, high = self._ends
            return jnp.minimum(low + (high - low) * jnp.sin(x) ** 2, high)
        return self._transform(x)

    def tangent(self, x: Array, step: Array) -> Array:
        """A step without the part that would change nothing."""
        if self.domain != "simplex":
            return step
        step = jnp.where(self.detail, step, 0)
        return step - x * (x * step).sum(-1, keepdims=True) / (x * x).sum(-1, keepdims=True)

    def freedom(self) -> Any:
        """The number of free values in each entry; a simplex's are spread over its row."""
        if self.domain == "simplex":
            return self.detail * (1 - 1 / self.detail.sum(-1, keepdims=True))
        return np.full(self.shape, math.prod(self.coordinate_shape) / max(math.prod(self.shape), 1))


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
        """A vector that repeats one value for each parameter."""
        parts = [np.full(math.prod(c.coordinate_shape), values[n]) for n, c in self.charts.items()]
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

    def restrained(self, step: Array) -> Array:
        """The step, shortened so that no positive parameter changes more than 20-fold."""
        logs = self.constant(
            {name: chart.domain == "positive" for name, chart in self.charts.items()}
        )
        return step / jnp.max(abs(step) * logs / 3, initial=1)

    def inside(self, x: Array) -> Array:
        """The nearest point off every boundary, where the slope is 0 whichever way data pull."""
        margin = 8 * float(np.finfo(float_type()).eps) ** 0.5
        low, high = self.edges
        folded = jnp.where(np.isfinite(low), abs(x), x)
        folded = jnp.where(np.isfinite(high), jnp.arctan2(abs(jnp.sin(x)), abs(jnp.cos(x))), folded)
        return jnp.clip(folded, low + margin, high - margin)


def _join(parts: Iterable[Array]) -> Array:
    return jnp.concatenate([jnp.zeros(0), *(part.ravel() for part in parts)])


def generic_value(domain: Domain, shape: tuple[int, ...]) -> np.ndarray:
    """An arbitrary value that meets a simple constraint."""
    values = np.random.default_rng(0).uniform(0.1, 0.4, shape)
    if domain in ("positive_definite", "cholesky"):
        return values * np.eye(shape[-1])
    return values / values.sum(-1, keepdims=True) if domain == "simplex" else values
