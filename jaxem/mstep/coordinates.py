"""All parameters as one unconstrained vector."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jax import Array

from jaxem.mstep.charts import Chart, Circle, wrapped
from jaxem.program.sites import Domain
from jaxem.support.arrays import float_type
from jaxem.support.steering import joined, xp
from jaxem.support.thresholds import EDGE_MARGIN, LONGEST_LOG_MOVE

Params = dict[str, Any]


@dataclass(frozen=True)
class Coordinates:
    """Several parameters as one vector, along the last axis."""

    charts: Mapping[str, Chart]

    def only(self, names: Iterable[str]) -> "Coordinates":
        return Coordinates({name: self.charts[name] for name in names})

    @cached_property
    def size(self) -> int:
        return sum(math.prod(chart.coordinate_shape) for chart in self.charts.values())

    def _spread(self, values: Iterable[Any], dtype: Any) -> np.ndarray:
        """A vector that repeats a value over each parameter."""
        pairs = zip(self.charts.values(), values, strict=True)
        parts = [np.full(chart.coordinate_shape, value).ravel() for chart, value in pairs]
        return np.concatenate([[], *parts]).astype(dtype)

    def marks(self, names: Collection[str]) -> np.ndarray:
        return self._spread((name in names for name in self.charts), bool)

    @cached_property
    def edges(self) -> list[np.ndarray]:
        """The lowest and the highest value of each coordinate."""
        charts = self.charts.values()
        return [self._spread((chart.edges[i] for chart in charts), float_type()) for i in (0, 1)]

    @cached_property
    def logarithms(self) -> np.ndarray:
        return self._spread((chart.logarithms for chart in self.charts.values()), bool)

    @cached_property
    def _angles(self) -> np.ndarray:
        return self._spread((type(chart) is Circle for chart in self.charts.values()), bool)

    def split(self, x: Array) -> dict[str, Array]:
        parts, start = {}, 0
        for name, chart in self.charts.items():
            shape = chart.coordinate_shape
            stop = start + math.prod(shape)
            parts[name], start = x[..., start:stop].reshape(x.shape[:-1] + shape), stop
        return parts

    def locate(self, params: Params, batch: tuple[int, ...] = ()) -> Array:
        return joined((chart.locate(params[name]) for name, chart in self.charts.items()), batch)

    def values(self, x: Array) -> Params:
        return {name: self.charts[name].value(part) for name, part in self.split(x).items()}

    def tangent(self, x: Array, move: Array) -> Array:
        at, moves = self.split(x), self.split(move)
        return joined((chart.tangent(at[n], moves[n]) for n, chart in self.charts.items()), ())

    def difference(self, to: Array, start: Array) -> Array:
        """The move from one point to another; on a circle, the short way round."""
        move, angles = to - start, self._angles
        return xp.where(angles, wrapped(move), move) if True in angles else move

    def restrained(self, move: Array) -> Array:
        """The move, shortened so that no gap changes vastly, and no angle by over a radian."""
        limits = (self.logarithms / LONGEST_LOG_MOVE + self._angles).astype(move.dtype)
        return move / (abs(move) * limits).max(-1, initial=1, keepdims=True)

    def inside(self, x: Array) -> Array:
        """The nearest point off every boundary, where the slope is 0 whichever way data pull."""
        low, high = self.edges
        folded = xp.where(np.isfinite(low), abs(x), x)
        folded = xp.where(np.isfinite(high), xp.arctan2(abs(xp.sin(x)), abs(xp.cos(x))), folded)
        return xp.clip(folded, low + EDGE_MARGIN(), high - EDGE_MARGIN())


GENERIC_DOMAINS = "real", "positive", "unit", "simplex", "positive_definite", "cholesky"


def generic_value(domain: Domain, shape: tuple[int, ...]) -> np.ndarray:
    """An arbitrary value that meets the constraint, if that is one of `GENERIC_DOMAINS`."""
    values = np.random.default_rng(0).uniform(0.1, 0.4, shape)
    if domain in ("positive_definite", "cholesky"):
        return values * np.eye(shape[-1])
    return values / values.sum(-1, keepdims=True) if domain == "simplex" else values
