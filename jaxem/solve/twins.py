"""Components that coincide: from a symmetric start, or in a mixture with more than the data hold.

Their weights can be traded at no cost, down to 0, where their own parameters are free as well. The
curvature does not show that: it is regular, but depends on how the weight happens to be split.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.mstep.coordinates import Params
from jaxem.passes.blocks import Block, fold
from jaxem.passes.posterior import at, log_densities
from jaxem.passes.problem import Problem
from jaxem.program.layout import latent_axis
from jaxem.support.arrays import under_transform
from jaxem.support.compiling import compiled
from jaxem.support.linalg import matmul
from jaxem.support.steering import on_host
from jaxem.support.tables import Axis
from jaxem.support.thresholds import ALIKE, COMMON_TO_TWINS, SAME_DENSITY, TWINS

Reader = Callable[[Axis, Array, Array], Array]
"""From a latent, its values' log densities at some elements, and their weights, what to add up."""


def _sums(problem: Problem, params: Params, read: Reader) -> dict[Axis, Array]:
    """For each latent, over the elements of the observed sites that read it."""

    def on_block(block: Block) -> tuple[dict[Axis, Array], None]:
        pairs = zip(log_densities(at(block, problem, params)), block.part.terms, strict=True)
        tables = [density.potential.table for density, term in pairs if term.site.role != "latent"]
        latents = [m for m in block.part.group.members if m.site.role == "latent"]
        later = {m.site.scan for m in latents if m.site.step == "rest"}
        sums: dict[Axis, Any] = {}
        for member in (m for m in latents if not (m.site.step == "first" and m.site.scan in later)):
            axis = latent_axis(member.own)
            for table in (table for table in tables if axis in table.axes):
                others = [other for other in table.axes if other != axis]
                weights = block.plates.down(block.weight, others).sum_to(others).on(others).ravel()
                values = table.on((axis, *others)).reshape(-1, len(weights))
                sums[axis] = sums.get(axis, 0) + read(axis, values, weights)
        return sums, None

    parts = enumerate(problem.plan.parts)
    each = (fold(problem, i, params, on_block, part.careful_width)[0] for i, part in parts)
    return {axis: total for sums in each for axis, total in sums.items()}


def is_on_saddle(problem: Problem, params: Params) -> Any:
    """Whether two components are identical, as they stay from a symmetric start."""

    def repeats(value: Any) -> bool:
        """A quick sign of twins, which spares most fits compiling the real test."""
        slices = (np.moveaxis(value, dim, 0).reshape(n, -1) for dim, n in enumerate(value.shape))
        marks = (np.sort(np.vecdot(each, np.cos(np.arange(each.shape[1])))) for each in slices)
        return any(np.isclose(each[1:], each[:-1], ALIKE, 0).any() for each in marks)

    observed = (term for term in problem.plan.terms if term.site.role != "latent")
    values = [params[name] for name in {name for term in observed for name in term.parameters}]
    if not under_transform():
        # Components may keep their values in separate parameters.
        shapes = {value.shape for value in values}
        values += [np.stack([v for v in values if v.shape == shape]) for shape in shapes]
        if not any(map(repeats, values)):
            return np.False_
    return on_host(_has_twins(problem.padded, params))


@compiled()
def _has_twins(problem: Problem, params: Params) -> Array:
    def marks(_: Axis, values: Array, weights: Array) -> Array:
        """Plain totals would also be equal for clusters that mirror each other."""
        return (values * weights * (2 + _arbitrary(weights))).sum(1)

    totals = _sums(problem, params, marks)
    ordered = map(jnp.sort, totals.values())
    return jnp.array([(jnp.diff(each) <= TWINS() * abs(each[1:])).any() for each in ordered]).any()


@compiled()
def parting_twins(problem: Problem, params: Params, errors: Params) -> Params:
    """The entries that would tell twins apart, if moved by their errors."""

    def overlaps(_: Axis, values: Array, weights: Array) -> Array:
        shares = jax.nn.softmax(values, axis=0)
        return matmul(shares * weights, shares.T)

    differences = jax.tree.map(_from_twins, lax.stop_gradient(_sums(problem, params, overlaps)))

    def contrast(axis: Axis, values: Array, weights: Array) -> Array:
        """An arbitrary sum of the differences between twins. With none it is 0."""
        shares = jax.nn.softmax(values, axis=0)
        apart = (matmul(differences[axis], shares) * weights).ravel()
        return (apart * _arbitrary(apart)).sum()

    slopes = jax.grad(lambda p: sum(_sums(problem, p, contrast).values(), 0.0))(params)
    effects = {name: jnp.nan_to_num(abs(slopes[name] * errors[name])) for name in errors}
    largest = jnp.max(jnp.array([effect.max(initial=0) for effect in effects.values()]))
    return {name: effect > COMMON_TO_TWINS * largest for name, effect in effects.items()}


def _arbitrary(like: Array) -> Array:
    return jnp.cos(jnp.arange(like.size, dtype=like.dtype) ** 1.5)


def _from_twins(overlaps: Array) -> Array:
    """The matrix that takes from each value the mean of it and its twins: exactly 0 without any."""
    squares = jnp.diagonal(overlaps)
    are_twins = squares[:, None] + squares - 2 * overlaps <= SAME_DENSITY**2 * squares
    return jnp.eye(len(squares)) - are_twins / are_twins.sum(1, keepdims=True)
