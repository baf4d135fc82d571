"""What follows from the curvature at a maximum: standard errors, and derivatives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.mstep.charts import Chart
from jaxem.mstep.coordinates import Coordinates, Params
from jaxem.passes.problem import Problem
from jaxem.passes.queries import evaluate
from jaxem.solve.jumps import moves_a_jump
from jaxem.solve.support import is_supported
from jaxem.solve.survey import PROBE, Survey, objective_after, place, survey
from jaxem.solve.twins import parting_twins
from jaxem.support.compiling import compiled
from jaxem.support.linalg import matmul
from jaxem.support.steering import on_host, possibly, xp
from jaxem.support.thresholds import NEGLIGIBLE_SHARE, OFF_OPTIMUM, SETTLED, SETTLED_TOLS


def entries(problem: Problem, names: tuple[str, ...]) -> Coordinates:
    """The values of these parameters as one vector, with no regard for constraints."""
    charts = problem.coordinates.charts
    return Coordinates({name: Chart(charts[name].shape, None) for name in names})


@compiled(2)
def entry_slopes(problem: Problem, params: Params, names: tuple[str, ...]) -> Array:
    """The Jacobian of the `entries` in the coordinates."""
    block, flat = problem.coordinates.only(names), entries(problem, names)
    return jax.jacfwd(lambda x: flat.locate(block.values(x)))(place(block, params))


class Assessment(NamedTuple):
    is_maximum: Any
    errors: Params
    """NaN away from a maximum, on a boundary, and for whatever the data do not determine."""
    unidentified: Params
    """The entries that can move at no cost. One at infinity may be among them."""


@np.errstate(all="ignore")  # a drift may overflow
def assess(problem: Problem, params: Params, tol: Any) -> Assessment:
    charts, names = problem.coordinates.charts, tuple(problem.coordinates.charts)
    errors = {name: xp.full_like(value, np.nan) for name, value in params.items()}
    unidentified = {name: xp.ones(value.shape, bool) for name, value in params.items()}
    if not problem.coordinates.size:
        return Assessment(True, errors, unidentified)
    found, flat = survey(problem, params, names), entries(problem, names)
    is_maximum = found.is_maximum(tol) & is_supported(problem, params)
    is_smooth = ~moves_a_jump(problem, params, found.firm)
    slopes = on_host(entry_slopes(problem.padded, params, names))
    spreads = xp.linalg.norm(matmul(slopes, found.firm), axis=1)
    drifts = matmul(slopes, found.loose)
    is_loose, is_free = (
        flat.split(~(xp.linalg.norm(each, axis=1) <= NEGLIGIBLE_SHARE * spreads))
        for each in (drifts, xp.where(found.on_edge | found.on_kink, 0, drifts))
    )
    # Twins always leave their weights free, so most fits need not compile the test for them.
    if any(possibly(marks) for marks in is_free.values()):
        of_twins = on_host(parting_twins(problem.padded, params, flat.split(spreads)))
        is_free = {name: is_free[name] | of_twins[name] for name in names}
    for name, error in flat.split(spreads).items():
        chart, value = charts[name], params[name]
        on_edge = chart.on_boundary(value) | (chart.room(value) < PROBE * error)
        is_hidden = is_loose[name] | is_free[name] | on_edge | ~(is_maximum & is_smooth)
        errors[name] = xp.where(is_hidden, np.nan, error)
        unidentified[name] = is_free[name] & ~xp.asarray(chart.on_boundary(value))
    own = Assessment(is_maximum, errors, unidentified)
    return problem.batches.cluster.agreed(own) if problem.batches else own


@jax.custom_jvp
def at_optimum(
    problem: Problem, found: tuple[Params, Array, Array], tol: Any
) -> tuple[Params, Array, Array]:
    """The parameters, log-likelihood and objective that a solver found, made differentiable."""
    return found


@at_optimum.defjvp
def _implicit(primals: Any, tangents: Any) -> Any:
    """The slope is 0 at the optimum whatever the data, which fixes how the optimum moves."""
    (problem, _, tol), found = primals, at_optimum(*primals)
    params, change, block = found[0], tangents[0], problem.coordinates
    x = place(block, params)

    def slope(problem: Problem) -> Array:
        return jax.grad(objective_after, 3)(problem, params, block, jnp.zeros_like(x))

    def outputs(problem: Problem, x: Array) -> Any:
        moved = params | problem.coordinates.values(x)
        return moved, *evaluate(problem, moved, True)

    around = survey(problem, params, tuple(block.charts))
    has_settled = around.is_maximum(tol, jnp.minimum(SETTLED + SETTLED_TOLS * tol, OFF_OPTIMUM))
    push = jax.jvp(slope, (problem,), (change,))[1]
    move = matmul(jnp.where(has_settled, around.inverse, jnp.nan), push)

    def changes(move: Array) -> Any:
        return jax.jvp(outputs, (problem, x), (change, block.tangent(x, move)))[1]

    return found, (changes(_if_identified(move, around))[0], *changes(move)[1:])


def _if_identified(move: Array, around: Survey) -> Array:
    """The move, with NaN wherever what is differentiated could also change at no cost.

    Forwards that is known only of each coordinate. Backwards it is known of the caller's function.
    """
    drifts = jnp.where(around.on_edge | around.on_kink, 0, around.loose)
    firm, drifts = lax.stop_gradient((around.firm, jnp.nan_to_num(drifts)))

    def checked(values: Array, slopes: Array) -> Array:
        loose, error = (jnp.linalg.norm(matmul(slopes, d), axis=-1) for d in (drifts, firm))
        return jnp.where(loose > NEGLIGIBLE_SHARE * error, jnp.nan, values)

    return lax.custom_linear_solve(
        lambda same: same,
        move,
        solve=lambda _, move: checked(move, jnp.eye(len(move))),
        transpose_solve=lambda _, slope: checked(slope, slope),
    )
