"""Parameters that have a slope, but also move a jump, as a change point can.

The curvature holds only between two jumps, so it gives no standard error.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.mstep.coordinates import Params
from jaxem.passes.problem import Problem
from jaxem.program.slopes import compared
from jaxem.solve.survey import objective_after
from jaxem.support.arrays import float_type
from jaxem.support.compiling import compiled
from jaxem.support.linalg import matmul
from jaxem.support.steering import joined, on_host, without_slope, xp
from jaxem.support.thresholds import JUMP, JUMP_REACH, JUMP_STEPS


def moves_a_jump(problem: Problem, params: Params, firm: Any) -> Any:
    """Whether the objective changes nearby by more than its slopes explain.

    The columns of `firm` are independent directions, each a standard error long.
    """
    block, sites = problem.coordinates, [term.site for term in problem.plan.terms]
    densities = [
        site.arguments or site.log_prob for site in sites + problem.plan.description.priors
    ]
    names = [name for name in compared(densities) if name in block.charts]
    if not names:
        return np.False_
    arbitrary = block.split(np.cos(np.arange(block.size), dtype=float_type()))
    marks = xp.stack(
        [joined((a * (n == name) for n, a in arbitrary.items()), ()) for name in names]
    )
    shares = matmul(marks, firm)
    moves = matmul(shares / xp.linalg.norm(shares, axis=1, keepdims=True), firm.T)
    return (on_host(_unexplained(problem.padded, params, without_slope(moves))) > JUMP).any()


@compiled()
def _unexplained(problem: Problem, params: Params, moves: Array) -> Array:
    def along(move: Array) -> Array:
        def objective(length: Array) -> Array:
            return objective_after(problem, params, problem.coordinates, length * move)

        lengths = jnp.linspace(-JUMP_REACH, JUMP_REACH, JUMP_STEPS + 1)
        values, slopes = lax.map(lambda at: jax.jvp(objective, (at,), (1 + 0 * at,)), lengths)
        # Kinks change the slope, but leave each gain between those of the slopes at its two ends.
        gains, ends = jnp.diff(values), slopes * jnp.diff(lengths[:2])
        beyond = abs(gains - (ends[1:] + ends[:-1]) / 2) - abs(jnp.diff(ends)) / 2
        return jnp.where(jnp.isfinite(beyond), jnp.maximum(beyond, 0), 0).sum()

    return lax.map(along, moves)
