"""Safeguarded Newton ascent of Q, with no learning rate and no regard for units."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxem.mstep.coordinates import Coordinates, Params
from jaxem.mstep.expectation import Q
from jaxem.support import linalg, thresholds
from jaxem.support.arrays import epsilon


class Stepped(NamedTuple):
    params: Params
    kinked: dict[str, Array]
    running_off: dict[str, Array]
    is_flat: Any
    """Whether some direction had too little curvature to show."""


class Maximum(NamedTuple):
    params: Params
    unreached: Any
    """The gain that Newton's method saw at the end, but was kept from by a kink or an edge."""


def derivatives(
    function: Callable[[Array], Array], x: Array, coordinates: Coordinates
) -> tuple[Array, Array]:
    """The gradient and the negative Hessian at `x`, in the directions that change anything."""
    gradient, hessian = linalg.gradient_and_hessian(
        lambda move: function(x + coordinates.tangent(x, move)), jnp.zeros_like(x)
    )
    return gradient, -hessian


def spectrum(curvature: Array) -> tuple[Array, Array, Array]:
    """The eigenvalues and eigenvectors after scaling to a unit diagonal, and that scale."""
    size = abs(jnp.diagonal(curvature))
    scale = jnp.where(size > 0, lax.rsqrt(jnp.where(size > 0, size, 1)), 0)
    values, vectors = linalg.eigh(curvature * scale * scale[:, None])
    return values, vectors, scale


def is_kinked(gradient: Array, curvature: Array) -> Array:
    """The coordinates with a slope and no curvature, such as the centre of a Laplace."""
    return abs(jnp.diagonal(curvature)) <= thresholds.NO_CURVATURE() * abs(gradient)


def _is_running_off(x: Array, gradient: Array, curvature: Array, error: Any) -> Array:
    """The coordinates that head for infinity, for a gain that the density's error would hide.

    An objective that flattens as -exp(-|x|) has an outward slope as large as its curvature, and
    has slope ** 2 / curvature left to gain.
    """
    own = abs(jnp.diagonal(curvature))
    is_hidden = gradient**2 < thresholds.DENSITY_MARGIN**2 * error * own
    return (gradient * jnp.sign(x) > thresholds.OUTWARD_MOVE * own) & is_hidden


def _move(
    x: Array, gradient: Array, curvature: Array, block: Coordinates, reach: Any
) -> tuple[Array, Array]:
    """Newton's move, turned uphill, and whether some direction is flat.

    No coordinate goes so far as to promise more than `reach`.
    """
    values, vectors, scale = spectrum(curvature + jnp.diag(gradient**2 / reach))
    along = (vectors * (scale * gradient)[:, None]).sum(0)
    move = scale * (vectors * along / jnp.maximum(abs(values), thresholds.NO_CURVATURE())).sum(1)
    damping = ((scale * gradient) ** 2 / reach).max()
    is_flat = abs(values).min() < thresholds.NO_CURVATURE() + damping
    return block.restrained(block.tangent(x, move)), is_flat


def step(q: Q, params: Params, names: Collection[str], is_quadratic: bool) -> Stepped:
    """One step, which reaches the top of a quadratic."""
    block = q.problem.coordinates.only(names)
    if not block.size:
        return Stepped({}, {}, {}, False)
    reach, error = (jnp.inf, 0) if is_quadratic else (q.size, q.density_error)
    x = block.inside(block.locate(params))
    # One rounding for all uses: XLA would compute each afresh, and they could disagree.
    gradient, curvature = lax.optimization_barrier(derivatives(q.along(params, block), x, block))
    kinked = is_kinked(gradient, curvature)
    running_off = _is_running_off(x, gradient, curvature, error) & ~kinked
    free = ~kinked & ~running_off
    move, is_flat = _move(x, gradient * free, curvature * free * free[:, None], block, reach)
    moved = block.values(block.inside(x + move))
    return Stepped(moved, block.split(kinked), block.split(running_off), is_flat)


class _Iterate(NamedTuple):
    x: Array
    value: Array
    move: Array
    fraction: Array
    """How much of the move to try next."""
    gain: Array
    """What the whole move promises."""
    number: Any


def maximise(q: Q, params: Params, names: Collection[str]) -> Maximum:
    """Steps with backtracking, until none promises a gain."""
    block = q.problem.coordinates.only(names)
    if not block.size:
        return Maximum({}, 0.0)
    function = q.along(params, block)

    def iterate(last: _Iterate) -> _Iterate:
        trial = last.x + last.fraction * last.move
        reached, rounding = function(trial), thresholds.ROUNDING_MARGIN * epsilon()
        no_worse = reached >= last.value - rounding * (abs(last.value) + q.size)
        better = reached > last.value + rounding * (abs(reached) + q.size)
        x, value = jnp.where(no_worse, trial, last.x), jnp.where(no_worse, reached, last.value)
        gradient, curvature = derivatives(function, x, block)
        move, _ = _move(x, gradient, curvature, block, abs(value) + q.size)
        # Only a real rise restores the full step, so that a kink ends the search.
        is_whole = no_worse & (better | (last.fraction == 1))
        fraction = jnp.where(is_whole, 1, last.fraction / thresholds.SHORTENING)
        return _Iterate(x, value, move, fraction, (gradient * move).sum(), last.number + 1)

    def is_worthwhile(last: _Iterate) -> Array:
        promises = last.gain * last.fraction > thresholds.NEGLIGIBLE_GAIN() * q.size
        return (last.number < 2) | (promises & (last.number < thresholds.MAX_ITERATIONS))

    x = block.inside(block.locate(params))
    zero = jnp.zeros((), x.dtype)
    first = _Iterate(x, value=zero - jnp.inf, move=0 * x, fraction=zero + 1, gain=zero, number=0)
    last = lax.while_loop(is_worthwhile, iterate, first)
    return Maximum(block.values(block.inside(last.x)), last.gain)
