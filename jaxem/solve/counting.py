"""How many free parameters a model has."""

from typing import Any

import numpy as np
from jax import Array

from jaxem.algorithm import e_step
from jaxem.mstep import newton
from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Q
from jaxem.mstep.rules import RULES
from jaxem.passes.problem import Problem
from jaxem.support.compiling import compiled
from jaxem.support.steering import on_host, xp
from jaxem.support.thresholds import NO_RANK


def count_parameters(problem: Problem, params: Params) -> Array:
    """Closed forms count the entries that they set; the rest count the rank of their curvature."""
    coordinates, updates = problem.coordinates, problem.plan.updates
    count: Any = 0.0
    for name, update in updates.items():
        if update.uses:
            use, freedom = update.uses[0], coordinates.charts[name].freedom()
            if (use.quantity, use.link) == ("simplex", "logits"):
                freedom = freedom * (1 - 1 / freedom.shape[-1])
            each = xp.ravel(freedom.sum(tuple(range(-RULES[use.quantity].event_ndim, 0))))
            read = np.concatenate([use.index.ravel() for use in update.uses])
            count += each[np.unique(read[read >= 0])].sum()
    if coordinates.only(problem.plan.groups.numerical).size:
        count += on_host(_numerical_rank(problem.padded, params))
    return xp.rint(count).astype(np.int32)


@compiled()
def _numerical_rank(problem: Problem, params: Params) -> Array:
    block = problem.coordinates.only(problem.plan.groups.numerical)
    q = Q(problem, params, e_step(problem, params))
    q.priors = []  # they would lend curvature to what the data leave free
    x = block.inside(block.locate(params))
    gradient, curvature = newton.derivatives(q.along(params, block), x, block)
    kinked = newton.is_kinked(gradient, curvature)
    values = newton.spectrum(curvature * ~kinked * ~kinked[:, None])[0]
    return (abs(values) > NO_RANK()).sum() + (kinked & (gradient != 0)).sum()
