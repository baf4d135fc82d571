"""Starting values: checked, and moved off boundaries that EM could never leave."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.mstep.coordinates import Params
from jaxem.passes.problem import Problem
from jaxem.program.record import unflatten
from jaxem.support.arrays import float_type, is_traced, under_transform
from jaxem.support.errors import ModelError
from jaxem.support.steering import uniform, xp
from jaxem.support.thresholds import JITTER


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
        module = jnp if is_traced(value) else np
        if parameters[name].structure:
            value = module.concatenate([module.ravel(leaf) for leaf in jax.tree.leaves(value)])
        # A copy, since JAX remembers the precision at which it last saw an array.
        params[name] = module.array(value, float_type())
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


@np.errstate(all="ignore")
def interior(problem: Problem, params: Params, floor: Any = 0.0) -> Params:
    """A subsample can miss a rare outcome, so its probabilities are raised to a `floor` as well."""
    floor, charts = xp.asarray(floor, float_type()), problem.coordinates.charts
    return params | {name: chart.start(params[name], floor) for name, chart in charts.items()}


def jittered(problem: Problem, params: Params, key: Any, start: Any) -> Params:
    """Noise on numerically updated parameters, whose symmetries no seed may reach."""
    groups = problem.plan.groups
    block = problem.coordinates.only(groups.on_statistics + groups.checked)
    if not block.size:
        return params
    noise = math.sqrt(12) * (uniform(key, -2 - start, block.size) - 0.5)
    return params | block.values(block.locate(params) + JITTER * noise)
