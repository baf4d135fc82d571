"""The log density of one site, with masked and missing entries summed out.

A formula here replaces `log_prob` only for its exact class, since a subclass may mean another.
"""

from copy import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln, logsumexp, xlogy
from numpyro.distributions import constraints

from jaxem.compare.supports import unrounded
from jaxem.compare.thresholds import IMPOSSIBLE


def floored(log_prob: jax.Array) -> jax.Array:
    return jnp.where(log_prob < IMPOSSIBLE, IMPOSSIBLE, log_prob)


def unwrap(fn: Any) -> tuple[Any, jax.Array]:
    """Strip what plates and masks wrap around a distribution: (it, where it is present)."""
    present = jnp.array(True)
    while type(fn) in (dist.MaskedDistribution, dist.ExpandedDistribution):
        if type(fn) is dist.MaskedDistribution:
            present &= fn._mask  # NumPyro has no public name for it
        fn = fn.base_dist
    return fn, present


def site_log_prob(fn: Any, value: Any, missing: Any = False, has_gaps: bool = False) -> jax.Array:
    """The log density of the entries of `value` that are neither `missing` nor masked.

    `has_gaps` says that the data hold a NaN; only then is a covariance factorised row by row.
    """
    shape = jnp.broadcast_shapes(fn.batch_shape, jnp.shape(value)[: jnp.ndim(value) - fn.event_dim])
    fn, present = unwrap(fn)
    event = tuple(range(-fn.event_dim, 0))
    if type(fn) is dist.Unit:
        return jnp.broadcast_to(jnp.where(present, fn.log_factor, 0.0), shape)
    value, missing = jnp.broadcast_arrays(value, missing | jnp.expand_dims(~present, event))
    if type(fn) is dist.Independent:
        entries = site_log_prob(fn.base_dist, value, missing, has_gaps)
        log_prob = entries.sum(tuple(range(-fn.reinterpreted_batch_ndims, 0)))
    elif type(fn) in (dist.MixtureSameFamily, dist.MixtureGeneral):
        log_prob = _mixture(fn, value, missing, has_gaps)
    elif type(fn) is dist.MultivariateNormal and has_gaps:
        log_prob = _marginal_normal(fn, value, missing)
    elif type(fn) is dist.IntervalCensoredDistribution:
        log_prob = _interval(fn, value.astype(float), missing)
    else:
        log_prob = _whole_event(fn, value, missing.all(event))
    return jnp.broadcast_to(log_prob, shape)


def _whole_event(fn: Any, value: jax.Array, absent: jax.Array) -> jax.Array:
    value = unrounded(fn.support, value)
    inside = fn.support(value).all(tuple(range(fn.support.event_dim - fn.event_dim, 0)))
    try:  # Padding must not reach the density, even where its result is dropped.
        usable = jnp.expand_dims(inside & ~absent, tuple(range(-fn.event_dim, 0)))
        value = jnp.where(usable, value, fn.support.feasible_like(value))
    except NotImplementedError:
        pass
    value = value.astype(int if fn.support.is_discrete else float)
    if type(fn) is dist.CategoricalProbs:
        log_prob = dist.CategoricalProbs(unrounded(constraints.simplex, fn.probs)).log_prob(value)
    elif type(fn) is dist.MultinomialProbs:
        probs = unrounded(constraints.simplex, fn.probs)
        log_prob = dist.MultinomialProbs(probs, fn.total_count).log_prob(value)
    elif type(fn) is dist.Dirichlet:  # NumPyro's is NaN on the boundary of a flat prior
        alpha = jnp.asarray(fn.concentration, float)
        log_prob = (xlogy(alpha - 1, value) - gammaln(alpha)).sum(-1) + gammaln(alpha.sum(-1))
    elif type(fn) is dist.Poisson:  # NumPyro's has no gradient where 0 is drawn at rate 0
        rate, count = jnp.asarray(fn.rate, float), value.astype(float)
        log_prob = xlogy(count, jnp.where(count == 0, 1.0, rate)) - gammaln(count + 1) - rate
    else:
        log_prob = fn.log_prob(value)
    return jnp.where(absent, 0.0, jnp.where(inside, log_prob, -jnp.inf))


def _interval(fn: Any, value: jax.Array, missing: jax.Array) -> jax.Array:
    """NumPyro's density, with each open end flagged as censored and kept out of the arithmetic."""
    low, high, left, right = value[..., 0], value[..., 1], fn.left_censored, fn.right_censored
    both = left & right  # NumPyro's flags for a value outside the interval
    open_low, open_high = (left | (low == -jnp.inf)) & ~both, (right | (high == jnp.inf)) & ~both
    absent = (open_low | missing[..., 0]) & (open_high | missing[..., 1])
    ends = jnp.stack([jnp.where(open_low, high, low), jnp.where(open_high, low, high)], -1)
    ends = jnp.where(absent[..., None], fn.support.feasible_like(low)[..., None], ends)
    fn = copy(fn)
    fn.left_censored, fn.right_censored = (open_low | both) & ~absent, (open_high | both) & ~absent
    return jnp.where(absent, 0.0, fn.log_prob(ends))


def _mixture(fn: Any, value: jax.Array, missing: jax.Array, has_gaps: bool) -> jax.Array:
    if type(fn) is dist.MixtureSameFamily:
        value, missing = (jnp.expand_dims(x, fn.mixture_dim) for x in (value, missing))
        parts = site_log_prob(fn.component_distribution, value, missing, has_gaps)
    else:
        each = [site_log_prob(d, value, missing, has_gaps) for d in fn.component_distributions]
        parts = jnp.stack(jnp.broadcast_arrays(*each), -1)
    log_weights = jax.nn.log_softmax(floored(jnp.asarray(fn.mixing_distribution.logits, float)))
    return logsumexp(log_weights + floored(parts), -1)


def _marginal_normal(fn: Any, value: jax.Array, missing: jax.Array) -> jax.Array:
    """Replace missing coordinates by independent standard normals at 0, then take those out."""
    either = missing[..., :, None] | missing[..., None, :]
    covariance = jnp.where(either, jnp.eye(value.shape[-1]), fn.covariance_matrix)
    padded = dist.MultivariateNormal(jnp.where(missing, 0.0, fn.loc), covariance)
    log_prob = padded.log_prob(jnp.where(missing, 0.0, value))
    return log_prob + missing.sum(-1) * jnp.log(2 * jnp.pi) / 2
