"""Where a distribution has its values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jaxem.compare.thresholds import FLOAT32_ROUNDING

_SHAPING = (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution)


def elementary(constraint: Any) -> Any:
    """A constraint without the `independent`s around it."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def finite_support(fn: Any) -> jax.Array | None:
    if fn.event_dim or not fn.has_enumerate_support:
        return None
    try:
        return jnp.ravel(fn.enumerate_support(expand=False)).astype(int)
    except (NotImplementedError, jax.errors.ConcretizationTypeError):
        return None


def unrounded(support: Any, value: Any) -> jax.Array:
    """Undo float32 rounding, as of the constant `ones(3) / 3`, and nothing larger."""
    support, value = elementary(support), jnp.asarray(value, float)
    kind, size = type(support), 1.0
    if kind is type(constraints.simplex):
        total = value.sum(-1, keepdims=True)
        exact = value / jnp.where(total > 0, total, 1.0)
    elif kind in (type(constraints.sphere), type(constraints.corr_cholesky)):
        squares = (value**2).sum(-1, keepdims=True)
        exact = value / jnp.sqrt(jnp.where(squares > 0, squares, 1.0))
    elif kind is type(constraints.circular):
        exact = jnp.where(abs(value) > jnp.pi, jnp.sign(value) * jnp.pi, value)
    elif kind is constraints.zero_sum:
        exact = value
        for axis in range(-support.event_dim, 0):
            exact -= exact.mean(axis, keepdims=True)
        size = abs(value).max(tuple(range(-support.event_dim, 0)), keepdims=True, initial=1.0)
    else:
        return value
    is_near = abs(exact - value) <= FLOAT32_ROUNDING * size
    is_near = is_near.all(tuple(range(-support.event_dim, 0)), keepdims=True)
    return jnp.where(is_near, exact, value)


def transformed_bounds(fn: Any) -> tuple[jax.Array, jax.Array] | None:
    """The range of a distribution that is transformed entry by entry; None for any other.

    NumPyro declares `1 + HalfNormal` real, although it has no density below 1.
    """
    while type(fn) in _SHAPING:
        fn = fn.base_dist
    if type(fn) is not dist.TransformedDistribution:
        return None
    support = elementary(fn.base_dist.support)
    if support.event_dim or any(transform.domain.event_dim for transform in fn.transforms):
        return None
    ends = transformed_bounds(fn.base_dist) or (
        jnp.asarray(getattr(support, "lower_bound", -jnp.inf), float),
        jnp.asarray(getattr(support, "upper_bound", jnp.inf), float),
    )
    for transform in fn.transforms:
        ends = transform(ends[0]), transform(ends[1])
    return jnp.minimum(*ends), jnp.maximum(*ends)
