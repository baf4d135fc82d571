"""Starting values: checked, and moved off boundaries that EM could never leave."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.mstep.coordinates import Params
from jaxem.passes.blocks import block_of
from jaxem.passes.posterior import coefficients_of, weigh
from jaxem.passes.problem import Problem
from jaxem.program.layout import latent_axis
from jaxem.program.record import unflatten
from jaxem.support.arrays import float_type, is_traced, under_transform
from jaxem.support.compiling import compiled
from jaxem.support.errors import ModelError
from jaxem.terms.base import epsilon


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
        # A copy, since JAX remembers the precision at which it last saw an array.
        params[name] = xp.array(value, float_type())
        if params[name].shape != declared[name].shape:
            raise ModelError(
                f"The value given for {name!r} has shape {params[name].shape}, but the model "
                f"declares shape {declared[name].shape}."
            )
    for name, chart in problem.coordinates.charts.items() if check else ():
        value = params[name]
        if is_traced(value) or (under_transform() and parameters[name].constraint is not None):
            continue
        if not (np.isfinite(value := np.asarray(value)).all() and np.all(chart.contains(value))):
            raise ModelError(
                f"The value of {name!r} is not finite, or is outside its domain "
                f"({problem.plan.updates[name].domain.replace('_', ' ')}). Give it a value that "
                "meets its constraint."
            )
    return params


def as_declared(problem: Problem, params: Params) -> dict[str, Any]:
    """Parameters in the model's own order, with any pytree put together again."""
    parameters = problem.plan.description.parameters
    return {name: unflatten(p.structure, params[name]) for name, p in parameters.items()}


@compiled(work=lambda *_: 0)
def interior(problem: Problem, params: Params, from_subsample: Any) -> Params:
    """A subsample can miss a rare outcome, so its small probabilities are raised as well."""
    floor = from_subsample / problem.sample_size
    charts = problem.coordinates.charts
    return params | {name: chart.start(params[name], floor) for name, chart in charts.items()}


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
