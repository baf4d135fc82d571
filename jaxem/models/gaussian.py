"""Programs for real-valued data."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from jaxem.models.parts import (
    Array,
    Shape,
    data_shape,
    gaussians,
    positive,
    positive_definite,
    real,
    simplex,
)


def gaussian_mixture(
    x: Array | None,
    num_components: int,
    covariance: str = "full",
    *,
    row_weights: Array = 1.0,
    shape: Shape | None = None,
) -> None:
    """A mixture of K Gaussians, for `x` of shape (N,) or (N, D).

    The latent site is "component". The parameters are `weights` (K,), `mean` (K,) or (K, D), and
    a spread that depends on `covariance`:

    | covariance  | x of shape (N, D) | x of shape (N,) |
    |-------------|-------------------|-----------------|
    | "full"      | `cov` (K, D, D)   | `sd` (K,)       |
    | "tied"      | `cov` (D, D)      | `sd` ()         |
    | "diagonal"  | `sd` (K, D)       | `sd` (K,)       |
    | "spherical" | `sd` (K,)         | `sd` (K,)       |
    """
    shape = data_shape(x, shape)
    weights = simplex("weights", num_components)
    emission = gaussians(num_components, shape[1:], covariance)
    with numpyro.plate("rows", shape[0]), handlers.scale(scale=row_weights):
        component = numpyro.sample("component", dist.Categorical(weights))
        numpyro.sample("x", emission(component), obs=x)


def regression_mixture(
    design: Array, y: Array | None, num_components: int, *, row_weights: Array = 1.0
) -> None:
    """A mixture of K linear regressions of `y` (N,) on `design` (N, P).

    The latent site is "component". The parameters are `weights` (K,), `coef` (K, P) and `sd` (K,).
    """
    num_rows, num_covariates = design.shape
    weights = simplex("weights", num_components)
    coef = real("coef", num_components, num_covariates)
    sd = positive("sd", num_components)
    with numpyro.plate("rows", num_rows), handlers.scale(scale=row_weights):
        component = numpyro.sample("component", dist.Categorical(weights))
        mean = jnp.sum(coef[component] * design, axis=-1)
        numpyro.sample("y", dist.Normal(mean, sd[component]), obs=y)


def incomplete_normal(
    x: Array | None, *, row_weights: Array = 1.0, shape: Shape | None = None
) -> None:
    """One multivariate normal for `x` (N, D), whose NaN entries `fit.impute("x")` fills.

    The parameters are `mean` (D,) and `cov` (D, D).
    """
    num_rows, num_columns = data_shape(x, shape)
    mean = real("mean", num_columns)
    cov = positive_definite("cov", num_columns, num_columns)
    with numpyro.plate("rows", num_rows), handlers.scale(scale=row_weights):
        numpyro.sample("x", dist.MultivariateNormal(mean, cov), obs=x)
