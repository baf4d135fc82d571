"""Safeguarded Newton ascent, with no learning rate and no regard for units."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.mstep.coordinates import Coordinates
from jaxem.support import linalg
from jaxem.terms.base import epsilon

MAX_ITERATIONS = 200


def derivatives(
    function: Callable[[Array], Array], x: Array, coordinates: Coordinates
) -> tuple[Array, Array]:
    """The gradient and the negative Hessian at `x`."""
    slope = jax.grad(lambda step: function(x + coordinates.tangent(x, step)))
    gradient, curve = jax.linearize(slope, jnp.zeros_like(x))
    batch = next(size for size in range(min(len(x), 64), 0, -1) if len(x) % size == 0)
    return gradient, -lax.map(curve, jnp.eye(len(x), dtype=x.dtype), batch_size=batch)


def spectrum(curvature: Array) -> tuple[Array, Array, Array]:
    """The eigenvalues and eigenvectors after scaling to a unit diagonal, and that scale."""
    size = abs(jnp.diagonal(curvature))
    scale = jnp.where(size > 0, lax.rsqrt(jnp.where(size > 0, size, 1)), 0)
    values, vectors = linalg.eigh(curvature * scale * scale[:, None])
    return values, vectors, scale


def ascent(gradient: Array, curvature: Array, reach: Any = jnp.inf) -> Array:
    """Newton's step, turned uphill. No coordinate goes so far as to promise more than `reach`."""
    values, vectors, scale = spectrum(curvature + jnp.diag(gradient**2 / reach))
    along = (vectors * (scale * gradient)[:, None]).sum(0)
    return scale * (vectors * along / jnp.maximum(abs(values), 64 * epsilon())).sum(1)


def maximise(
    function: Callable[[Array], Array], x: Array, coordinates: Coordinates, rows: Array
) -> tuple[Array, Array]:
    """Newton's method with backtracking. Also the gain that it saw but could not reach."""

    def iterate(state: Any) -> Any:
        x, value, step, fraction, _, count = state
        trial = x + fraction * step
        reached = function(trial)
        better = reached >= value - 8 * epsilon() * (abs(value) + rows)
        rise = reached > value + 8 * epsilon() * (abs(reached) + rows)
        x, value = jnp.where(better, trial, x), jnp.where(better, reached, value)
        gradient, curvature = derivatives(function, x, coordinates)
        step = coordinates.tangent(x, ascent(gradient, curvature, abs(value) + rows))
        # Only a real rise restores the full step, so that a kink ends the search.
        step, fraction = (
            coordinates.restrained(step),
            jnp.where(better & (rise | (fraction == 1)), 1, fraction / 4),
        )
        return x, value, step, fraction, (gradient * step).sum() * fraction, count + 1

    def worthwhile(state: Any) -> Array:
        *_, gain, count = state
        return (count < 2) | ((gain > epsilon() ** 1.5 * rows) & (count < MAX_ITERATIONS))

    zero = jnp.zeros((), x.dtype)
    start = x, zero - jnp.inf, jnp.zeros_like(x), zero + 1, zero, 0
    x, _, _, fraction, gain, _ = lax.while_loop(worthwhile, iterate, start)
    return x, gain / fraction
