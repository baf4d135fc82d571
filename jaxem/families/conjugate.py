"""Conjugate priors, as the pseudo-data that they add to a closed form's two sums."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist

from jaxem.families import gaussian
from jaxem.families.base import Arguments

PseudoData = Callable[[Arguments, Any], tuple[Any, Any]]
"""From a prior's arguments and the parameter's value to a numerator and a denominator."""


@dataclass(frozen=True, eq=False)
class Conjugate:
    name: str
    arguments: tuple[str, ...]
    pseudo_data: dict[tuple[str, str | float], PseudoData]
    """By the quantity that a parameter sets and its link: a spelling or an exponent."""


def _normal_pull(a: Arguments, value: Any) -> tuple[Any, Any]:
    return (a["loc"] - value) / a["scale"] ** 2, a["scale"] ** -2


def _normal_vector_pull(a: Arguments, value: Any) -> tuple[Any, Any]:
    pull, precision = _normal_pull(a, value)
    return pull, (precision * jnp.ones_like(value))[..., None] * jnp.eye(value.shape[-1])


def _multivariate_pull(a: Arguments, value: Any) -> tuple[Any, Any]:
    precision = gaussian.spread({"scale_tril": a["scale_tril"]}).precision
    return (precision * (a["loc"] - value)[..., None, :]).sum(-1), precision


def _wishart(a: Arguments, scatter: Any, extra: int) -> tuple[Any, Any]:
    return scatter, jnp.asarray(a["concentration"] + extra)[..., None, None]


CONJUGATES: dict[type, Conjugate] = {
    dist.Beta: Conjugate(
        "Beta",
        ("concentration1", "concentration0"),
        {("probability", "probs"): lambda a, _: (a["concentration1"] - 1, a["concentration0"] - 1)},
    ),
    dist.Dirichlet: Conjugate(
        "Dirichlet",
        ("concentration",),
        {("simplex", "probs"): lambda a, _: (a["concentration"] - 1, 0.0)},
    ),
    dist.Exponential: Conjugate(
        "Exponential",
        ("rate",),
        {
            ("rate", 1): lambda a, _: (0.0, a["rate"]),
            ("variance", -1): lambda a, _: (2 * a["rate"], 0.0),
        },
    ),
    dist.Gamma: Conjugate(
        "Gamma",
        ("concentration", "rate"),
        {
            ("rate", 1): lambda a, _: (a["concentration"] - 1, a["rate"]),
            ("variance", -1): lambda a, _: (2 * a["rate"], 2 * a["concentration"] - 2),
        },
    ),
    dist.InverseGamma: Conjugate(
        "InverseGamma",
        ("concentration", "rate"),
        {
            ("rate", -1): lambda a, _: (a["concentration"] + 1, a["rate"]),
            ("variance", 1): lambda a, _: (2 * a["rate"], 2 * a["concentration"] + 2),
        },
    ),
    dist.Normal: Conjugate(
        "Normal",
        ("loc", "scale"),
        {("mean", 1): _normal_pull, ("mean vector", 1): _normal_vector_pull},
    ),
    dist.MultivariateNormal: Conjugate(
        "MultivariateNormal", ("loc", "scale_tril"), {("mean vector", 1): _multivariate_pull}
    ),
    dist.Wishart: Conjugate(
        "Wishart",
        ("concentration", "rate_matrix"),
        {
            ("covariance", "precision_matrix"): lambda a, value: _wishart(
                a, a["rate_matrix"], -value.shape[-1] - 1
            )
        },
    ),
    dist.InverseWishart: Conjugate(
        "InverseWishart",
        ("concentration", "scale_matrix"),
        {
            ("covariance", "covariance_matrix"): lambda a, value: _wishart(
                a, a["scale_matrix"], value.shape[-1] + 1
            )
        },
    ),
}


WITH_JACOBIAN: dict[type, Callable[[Any], Any]] = {
    dist.Beta: lambda prior: dist.Beta(prior.concentration1 + 1, prior.concentration0 + 1),
    dist.Dirichlet: lambda prior: dist.Dirichlet(prior.concentration + 1),
    dist.Exponential: lambda prior: dist.Gamma(2.0, prior.rate),
    dist.Gamma: lambda prior: dist.Gamma(prior.concentration + 1, prior.rate),
    dist.InverseGamma: lambda prior: dist.InverseGamma(prior.concentration - 1, prior.rate),
    dist.Normal: lambda prior: prior,
    dist.MultivariateNormal: lambda prior: prior,
}
"""Up to a constant, each prior times the Jacobian of NumPyro's transform onto its support."""
