"""Normal families. A scalar normal is handled as a vector of length 1."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from jaxem.families.base import Arguments, Family
from jaxem.support import linalg

LOG_2PI = float(np.log(2 * np.pi))


class Spread(NamedTuple):
    """A covariance as the matrix that whitens a residual, and the log density at the mean."""

    whitening: Array
    log_peak: Array

    @property
    def precision(self) -> Array:
        return gram(self.whitening)


def gram(matrix: Array) -> Array:
    if matrix.shape[-1] == 1:
        return matrix**2
    return linalg.matmul(matrix.mT, matrix)


def diagonal(matrix: Array) -> Array:
    return jnp.where(np.eye(matrix.shape[-1], dtype=bool), matrix, 0).sum(-1)


def root(arguments: Arguments) -> Array:
    """The covariance's lower Cholesky factor, from any spelling."""
    if "scale" in arguments:
        return arguments["scale"][..., None, None]
    if "scale_tril" in arguments:
        return jnp.tril(arguments["scale_tril"])
    if "covariance_matrix" in arguments:
        return linalg.cholesky(arguments["covariance_matrix"])
    flipped = linalg.cholesky(arguments["precision_matrix"][..., ::-1, ::-1])
    return linalg.invert_lower(flipped[..., ::-1, ::-1].mT)


def spread(arguments: Arguments) -> Spread:
    lower = root(arguments)
    log_peak = -jnp.log(diagonal(lower)).sum(-1) - lower.shape[-1] * LOG_2PI / 2
    return Spread(1 / lower if lower.shape[-1] == 1 else linalg.invert_lower(lower), log_peak)


def vector(arguments: Arguments, value: Array) -> Array:
    """A mean or a value with an event axis, which a scalar normal lacks."""
    return value[..., None] if "scale" in arguments else value


def condition(covariance: Array, residual: Array) -> tuple[Array, Array, Array]:
    """Condition a zero-mean normal on the entries of `residual` that are not NaN, one by one.

    Event axes come first. Returns the log density of those entries, and the mean and
    covariance of the whole residual given them.
    """
    batch = jnp.broadcast_shapes(covariance.shape[2:], residual.shape[1:])
    size = len(residual)

    def observe(j: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        log_density, mean, left = state
        seen = ~jnp.isnan(residual[j])
        variance = jnp.where(seen, left[j, j], 1)
        surprise = jnp.where(seen, residual[j] - mean[j], 0)
        gain = jnp.where(seen, left[j] / variance, 0)
        log_density -= (surprise**2 / variance + jnp.log(variance) + seen * LOG_2PI) / 2
        return log_density, mean + gain * surprise, left - gain[:, None] * left[j]

    zeros = functools.partial(jnp.zeros, dtype=residual.dtype)
    start = zeros(batch), zeros((size, *batch)), covariance + zeros((size, size, *batch))
    log_density, mean, left = lax.fori_loop(0, size, observe, start)
    gaps = jnp.isnan(residual)
    return log_density, jnp.where(gaps, mean, residual), jnp.where(gaps[:, None] & gaps, left, 0)


def _natural(arguments: Arguments) -> Array:
    """The coefficients of 1, x and the products x_i x_j with i <= j."""
    loc, scale = vector(arguments, arguments["loc"]), spread(arguments)
    precision = scale.precision
    pull = (precision * loc[..., None, :]).sum(-1)
    i, j = np.triu_indices(loc.shape[-1])
    constant = scale.log_peak - (pull * loc).sum(-1) / 2
    products = precision[..., i, j] * np.where(i == j, -0.5, -1).astype(loc.dtype)
    return jnp.concatenate([constant[..., None], pull, products], axis=-1)


def products(x: Array) -> Array:
    """The entries along the first axis, and then their products."""
    if len(x) == 1:
        return jnp.concatenate([x, x * x])
    return _pairs(jnp.concatenate([jnp.ones_like(x[:1]), x]), 1)


def _statistics(x: Array, present: Any) -> Array:
    """Of a vector that is 0 where it is absent. With `present` for the 1, so is every statistic."""
    ones = jnp.broadcast_to(present, x.shape[1:]).astype(x.dtype)[None]
    if len(x) == 1:
        return jnp.concatenate([ones, products(x)])
    return _pairs(jnp.concatenate([ones, x]), 0)


def _pairs(x: Array, skipped: int) -> Array:
    i, j = np.triu_indices(len(x))
    flat = lax.optimization_barrier(x.reshape(len(x), -1))
    return (flat[i[skipped:]] * flat[j[skipped:]]).reshape(-1, *x.shape[1:])


@dataclass(frozen=True, eq=False, kw_only=True)
class Gaussian(Family):
    """Its density is taken from residuals where the natural form would cancel digits."""

    @property
    def spread_name(self) -> str:
        return next(name for name in self.arguments if name != "loc")

    def log_kernel(self, arguments: Arguments, x: Array, trials: Array | None) -> Array:
        scale = spread(arguments)
        white = (scale.whitening * vector(arguments, x - arguments["loc"])[..., None, :]).sum(-1)
        return scale.log_peak - (white**2).sum(-1) / 2


def log_kernel_with_gaps(arguments: Arguments, x: Array) -> Array:
    """The marginal log density of the entries of `x` that are not NaN."""
    covariance = jnp.moveaxis(gram(root(arguments).mT), (-2, -1), (0, 1))
    return condition(covariance, jnp.moveaxis(x - arguments["loc"], -1, 0))[0]


def _multivariate(spelling: str) -> Gaussian:
    return Gaussian(
        name="MultivariateNormal",
        arguments={"loc": 1, spelling: 2},
        natural=_natural,
        statistics=_statistics,
        in_support=lambda x, _: jnp.ones(x.shape[:-1], bool),
        support="finite",
        expectations="rows, residuals and their outer products",
        mean=lambda arguments, _: arguments["loc"],
        event_ndim=1,
    )


MULTIVARIATE = {
    spelling: _multivariate(spelling)
    for spelling in ("covariance_matrix", "precision_matrix", "scale_tril")
}

FAMILIES: dict[type, Family] = {
    dist.Normal: Gaussian(
        name="Normal",
        arguments={"loc": 0, "scale": 0},
        natural=_natural,
        statistics=_statistics,
        in_support=lambda x, _: jnp.ones(x.shape, bool),
        support="finite",
        expectations="rows, residuals and their squares",
        mean=lambda arguments, _: arguments["loc"],
    ),
    dist.LogNormal: Gaussian(
        name="LogNormal",
        arguments={"loc": 0, "scale": 0},
        natural=_natural,
        statistics=_statistics,
        transform=jnp.log,
        log_base=lambda x, _: -jnp.log(x),
        in_support=lambda x, _: x > 0,
        support="above 0",
        expectations="rows, residuals of log x and their squares",
        mean=lambda arguments, _: jnp.exp(arguments["loc"] + arguments["scale"] ** 2 / 2),
    ),
}
