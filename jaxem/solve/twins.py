"""Components that coincide, as in a mixture with more of them than the data hold.

Their weights can be traded at no cost, down to 0, where their own parameters are free as well. The
curvature does not show that: it is regular, but depends on how the weight happens to be split.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.mstep.coordinates import Params
from jaxem.passes.blocks import block_of
from jaxem.passes.posterior import at, log_densities
from jaxem.passes.problem import Problem
from jaxem.program.layout import latent_axis
from jaxem.support.compiling import compiled
from jaxem.support.linalg import matmul
from jaxem.support.tables import Axis, Table
from jaxem.support.thresholds import COMMON_TO_TWINS, SAME_DENSITY


@compiled()
def parting_twins(problem: Problem, params: Params, errors: Params) -> Params:
    """The entries that would tell twins apart, if moved by their errors."""
    slopes = jax.grad(_contrast, 1)(problem, params)
    effects = {name: jnp.nan_to_num(abs(slopes[name] * errors[name])) for name in errors}
    largest = jnp.max(jnp.array([effect.max(initial=0) for effect in effects.values()]))
    return {name: effect > COMMON_TO_TWINS * largest for name, effect in effects.items()}


def _contrast(problem: Problem, params: Params) -> Array:
    """An arbitrary sum of the differences between twins, over the rows. With none it is 0."""
    total = jnp.zeros(())
    for index, part in enumerate(problem.plan.parts):
        densities = log_densities(at(block_of(problem, index, params), problem, params))
        pairs = zip(densities, part.terms, strict=True)
        observed = [density.potential.table for density, t in pairs if t.site.role != "latent"]
        for member in part.group.members:
            if member.site.role != "latent" or member.site.step == "first":
                continue
            axis = latent_axis(member.own)
            if shares := [_shares(table, axis) for table in observed if axis in table.axes]:
                apart = _from_twins(jnp.concatenate(shares, axis=1)).ravel()
                total += (apart * jnp.cos(jnp.arange(apart.size, dtype=apart.dtype) ** 1.5)).sum()
    return total


def _shares(log_density: Table, axis: Axis) -> Array:
    """For each value of a latent, its share of the density at each row."""
    values = log_density.on((axis, *(other for other in log_density.axes if other != axis)))
    return jax.nn.softmax(values.reshape(len(values), -1), axis=0)


def _from_twins(shares: Array) -> Array:
    """Each value's shares, less the mean of its own and its twins'."""
    products = lax.stop_gradient(matmul(shares, shares.T))
    squares = jnp.diagonal(products)
    are_twins = squares[:, None] + squares - 2 * products <= SAME_DENSITY**2 * squares
    return shares - matmul(are_twins / are_twins.sum(1, keepdims=True), shares)
