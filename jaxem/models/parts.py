"""Pieces that several of the ready-made programs share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

# A NumPy or JAX array, concrete or traced.
Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Emission: TypeAlias = Callable[[Array], dist.Distribution]


def data_shape(data: Array | None, shape: Shape | None) -> Shape:
    """The shape of the observed data, or of the data to simulate."""
    if data is not None:
        return np.shape(data)
    if shape is None:
        raise ValueError("With no data to observe, pass shape=, the shape of the data to simulate.")
    return shape


def real(name: str, *shape: int) -> Array:
    """An unconstrained parameter, declared as zeros."""
    return numpyro.param(name, jnp.zeros(shape))


def positive(name: str, *shape: int) -> Array:
    """A positive parameter, declared as ones."""
    return numpyro.param(name, jnp.ones(shape), constraint=constraints.positive)


def simplex(name: str, *shape: int) -> Array:
    """Probabilities that sum to 1 along the last axis, declared as uniform."""
    return numpyro.param(name, jnp.full(shape, 1 / shape[-1]), constraint=constraints.simplex)


def positive_definite(name: str, *shape: int) -> Array:
    """Covariance matrices in the last two axes, declared as identities."""
    identity = jnp.broadcast_to(jnp.eye(shape[-1]), shape)
    return numpyro.param(name, identity, constraint=constraints.positive_definite)


def gaussians(num_components: int, row_shape: Shape, covariance: str) -> Emission:
    """Declare Gaussian components, and return the distribution of a row given its component."""
    if covariance not in ("full", "tied", "diagonal", "spherical"):
        raise ValueError(
            f"covariance must be 'full', 'tied', 'diagonal' or 'spherical', not {covariance!r}."
        )
    if len(row_shape) > 1:
        raise ValueError(f"A row must be a number or a vector, but has shape {row_shape}.")

    mean = real("mean", num_components, *row_shape)
    if not row_shape and covariance == "tied":
        sd = positive("sd")
        return lambda z: dist.Normal(mean[z], sd)
    if not row_shape:
        sd = positive("sd", num_components)
        return lambda z: dist.Normal(mean[z], sd[z])
    if covariance == "spherical":
        sd = positive("sd", num_components)
        return lambda z: dist.Normal(mean[z], sd[z][..., None]).to_event(1)
    if covariance == "diagonal":
        sd = positive("sd", num_components, *row_shape)
        return lambda z: dist.Normal(mean[z], sd[z]).to_event(1)
    if covariance == "tied":
        cov = positive_definite("cov", *row_shape, *row_shape)
        return lambda z: dist.MultivariateNormal(mean[z], cov)
    cov = positive_definite("cov", num_components, *row_shape, *row_shape)
    return lambda z: dist.MultivariateNormal(mean[z], cov[z])
