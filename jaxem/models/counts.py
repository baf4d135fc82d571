"""Programs for counts."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints

from jaxem.models.parts import Array, Shape, data_shape, positive, real, simplex


def coin_mixture(
    heads: Array | None,
    tosses: Array,
    num_components: int,
    *,
    row_weights: Array = 1.0,
    shape: Shape | None = None,
) -> None:
    """Each round picks one of K coins and tosses it; `heads` (N,) counts the heads.

    `tosses` is one number, or one per round. The latent site is "component". The parameters are
    `weights` (K,) and `prob` (K,), each coin's chance of heads.
    """
    (num_rows,) = data_shape(heads, shape)
    weights = simplex("weights", num_components)
    prob = numpyro.param(
        "prob", jnp.full(num_components, 0.5), constraint=constraints.unit_interval
    )
    with numpyro.plate("rows", num_rows), handlers.scale(scale=row_weights):
        component = numpyro.sample("component", dist.Categorical(weights))
        numpyro.sample("heads", dist.Binomial(tosses, prob[component]), obs=heads)


def poisson_mixture(
    counts: Array | None,
    num_components: int,
    *,
    row_weights: Array = 1.0,
    shape: Shape | None = None,
) -> None:
    """A mixture of K Poisson distributions for `counts` (N,).

    The latent site is "component". The parameters are `weights` (K,) and `rate` (K,).
    """
    (num_rows,) = data_shape(counts, shape)
    weights = simplex("weights", num_components)
    rate = positive("rate", num_components)
    with numpyro.plate("rows", num_rows), handlers.scale(scale=row_weights):
        component = numpyro.sample("component", dist.Categorical(weights))
        numpyro.sample("counts", dist.Poisson(rate[component]), obs=counts)


def zero_inflated_poisson(design: Array, counts: Array | None, *, row_weights: Array = 1.0) -> None:
    """A Poisson regression of `counts` (N,) on `design` (N, P), where some rows can only be 0.

    The latent site "always_zero" is 1 for such a row. The parameters are `zero_coef` (P,), for
    its log odds, and `count_coef` (P,), for the log rate of the other rows.
    """
    num_rows, num_covariates = design.shape
    zero_coef = real("zero_coef", num_covariates)
    count_coef = real("count_coef", num_covariates)
    with numpyro.plate("rows", num_rows), handlers.scale(scale=row_weights):
        always_zero = numpyro.sample("always_zero", dist.Bernoulli(logits=design @ zero_coef))
        rate = jnp.where(always_zero, 0.0, jnp.exp(design @ count_coef))
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)
