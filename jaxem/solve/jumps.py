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
from jaxem.support.steering import without_slope, xp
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
    marks = np.stack([block.marks([name]) for name in names])
    marks = marks * np.cos(np.arange(block.size), dtype=float_type())
    shares = matmul(marks, firm)
    moves = matmul(shares / xp.linalg.norm(shares, axis=1, keepdims=True), firm.T)
    lengths = np.linspace(-JUMP_REACH, JUMP_REACH, JUMP_STEPS + 1, dtype=float_type())
    values, slopes = problem.summed(
        lambda own, _: _along(own, params, without_slope(moves), lengths)
    )
    # Kinks change the slope, but leave each gain between those of the slopes at its two ends.
    gains, ends = xp.diff(values), slopes * (lengths[1] - lengths[0])
    beyond = abs(gains - (ends[:, 1:] + ends[:, :-1]) / 2) - abs(xp.diff(ends)) / 2
    return (xp.where(xp.isfinite(beyond) & (beyond > 0), beyond, 0).sum(1) > JUMP).any()


@compiled()
def _along(problem: Problem, params: Params, moves: Array, lengths: Any) -> Any:
    """The objective and its slope at these multiples of each move."""

    def along(move: Array) -> Any:
        def objective(length: Array) -> Array:
            return objective_after(problem, params, problem.coordinates, length * move)

        return lax.map(lambda at: jax.jvp(objective, (at,), (jnp.ones_like(at),)), lengths)

    return lax.map(along, moves)
