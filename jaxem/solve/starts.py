"""Starting values: checked, and moved off boundaries that EM could never leave."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.arrays import float_type, is_traced
from jaxem.compiling import compiled
from jaxem.errors import ModelError
from jaxem.families.discrete import SIMPLEX_SLACK
from jaxem.mstep.coordinates import Chart, Params
from jaxem.program.layout import latent_axis
from jaxem.program.record import unflatten
from jaxem.sweep.blocks import block_of
from jaxem.sweep.passes import coefficients_of, weigh
from jaxem.sweep.problem import Problem
from jaxem.terms.base import epsilon

NUDGE = 1e-6
"""The probability given to an outcome that a start rules out."""


def given_values(
    problem: Problem, declared: Params, given: Mapping[str, Any], check: bool = True
) -> Params:
    """The declared values, with any that the caller gave in their place."""
    parameters = problem.plan.description.parameters
    params = dict(declared)
    for name, value in given.items():
        if name not in parameters:
            raise ModelError(
                f"{name!r} is not a parameter of the model, which has {sorted(parameters)}."
            )
        xp = jnp if is_traced(value) else np
        if parameters[name].structure:
            value = xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(value)])
        params[name] = xp.asarray(value, float_type())
        if params[name].shape != declared[name].shape:
            raise ModelError(
                f"The value given for {name!r} has shape {params[name].shape}, but the model "
                f"declares shape {declared[name].shape}."
            )
    for name, value in params.items():
        domain = problem.plan.updates[name].domain
        if check and not is_traced(value) and not _is_within(domain, np.asarray(value)):
            raise ModelError(
                f"The value of {name!r} is not finite, or is outside its domain "
                f"({domain.replace('_', ' ')}). Give it a value that meets its constraint."
            )
    return params


def as_declared(problem: Problem, params: Params) -> dict[str, Any]:
    """Parameters in the model's own order, with any pytree put together again."""
    parameters = problem.plan.description.parameters
    return {name: unflatten(p.structure, params[name]) for name, p in parameters.items()}


def _is_within(domain: str, value: np.ndarray) -> bool:
    """Boundaries count as within."""
    if not np.isfinite(value).all():
        return False
    if domain == "positive_definite":
        symmetric = np.allclose(
            value, value.swapaxes(-1, -2), rtol=1e-4, atol=1e-6 * abs(value).max()
        )
        return symmetric and bool((np.diagonal(value, 0, -2, -1) > 0).all())
    if domain == "cholesky":
        return bool((np.diagonal(value, 0, -2, -1) > 0).all())
    if domain == "simplex":
        return bool((value >= 0).all() and (abs(value.sum(-1) - 1) <= SIMPLEX_SLACK).all())
    return bool(
        domain not in ("positive", "unit")
        or ((value >= 0) & ((value <= 1) | (domain == "positive"))).all()
    )


def _off_boundary(chart: Chart, value: Array, floor: Array) -> Array:
    if chart.domain == "simplex":
        value = jnp.where(value <= floor, jnp.where(floor > 0, floor, NUDGE), value) * chart.detail
        return value / value.sum(-1, keepdims=True)
    if chart.domain in ("unit", "interval"):
        low, high = chart.detail or (0, 1)
        margin = (high - low) * jnp.where(floor > 0, floor, NUDGE)
        value = jnp.where(value <= low + (high - low) * floor, low + margin, value)
        return jnp.where(value >= high - (high - low) * floor, high - margin, value)
    if chart.domain == "positive":
        return jnp.where(value == 0, jnp.where(value.max() > 0, NUDGE * value.max(), 1), value)
    return value


@compiled(work=lambda *_: 0)
def interior(problem: Problem, params: Params, from_subsample: Any) -> Params:
    """A subsample can miss a rare outcome, so its small probabilities are raised as well."""
    floor = from_subsample / problem.sample_size
    charts = problem.coordinates.charts
    return params | {
        name: _off_boundary(chart, params[name], floor) for name, chart in charts.items()
    }


@compiled(work=lambda *_: 0)
def jittered(problem: Problem, params: Params, start: Array, key: Array) -> Params:
    """Noise on numerically updated parameters, whose symmetries no seed may reach."""
    names = [
        name
        for name, update in problem.plan.updates.items()
        if update.method in ("statistics", "rows")
    ]
    block = problem.coordinates.only(names)
    noise = jax.random.normal(jax.random.fold_in(key, ~start), (block.size,), np.float32)
    return params | block.values(block.locate(params) + 0.01 * noise)


@compiled()
def has_twins(problem: Problem, params: Params) -> Array:
    """Whether two values of some latent give the data the same densities."""
    twins = jnp.asarray(False)
    for index, part in enumerate(problem.plan.parts):
        coefficients = coefficients_of(problem, part, params, False)
        potentials, _ = weigh(part, coefficients, block_of(problem, index, params), False)
        observed = [
            p.table for p, t in zip(potentials, part.terms, strict=True) if t.site.role != "latent"
        ]
        for axis in (latent_axis(m.own) for m in part.group.members if m.site.role == "latent"):
            marks = [table.sum_to([axis]).values for table in observed if axis in table.axes]
            if marks:
                ordered = jnp.sort(sum(marks))
                twins |= (jnp.diff(ordered) <= 64 * epsilon() * abs(ordered[1:])).any()
    return twins
