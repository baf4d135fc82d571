"""The curvature at an optimum, and what follows from it: errors and derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.mstep import newton
from jaxem.mstep.coordinates import Params
from jaxem.passes.problem import Problem
from jaxem.passes.queries import evaluate
from jaxem.support.arrays import epsilon
from jaxem.support.compiling import compiled
from jaxem.support.thresholds import NO_INFORMATION, OFF_OPTIMUM, UNDETERMINED


def _place(problem: Problem, params: Params) -> Array:
    """Just off any boundary, since the curvature overflows at a probability such as 1e-200."""
    return problem.coordinates.inside(problem.coordinates.locate(params))


def _objective(problem: Problem, params: Params, x: Array) -> Array:
    return evaluate(problem, params | problem.coordinates.values(x), True)[1]


def _inverse_information(problem: Problem, params: Params, tol: Any) -> tuple[Array, Array]:
    """The pseudo-inverse of the observed information, and the directions that it leaves out.

    It is NaN further from an optimum than `tol` and rounding allow, where it would mean nothing.
    """
    coordinates = problem.coordinates
    gradient, curvature = newton.derivatives(
        lambda x: _objective(problem, params, x), _place(problem, params), coordinates
    )
    values, vectors, scale = newton.spectrum(curvature)
    firm = values > NO_INFORMATION()
    inverse = jnp.matmul(jnp.where(firm, vectors / values, 0), vectors.T, precision="highest")
    along = (vectors * (scale * gradient)[:, None]).sum(0)
    gain = jnp.where(abs(values) > NO_INFORMATION(), along**2 / abs(values), 0).sum() / 2
    loose = jnp.where(firm, 0, vectors) * jnp.where(scale > 0, scale, 1)[:, None]
    is_near = gain <= OFF_OPTIMUM + 2 * tol + epsilon() * problem.sample_size
    return jnp.where(is_near, inverse * scale * scale[:, None], jnp.nan), loose


@compiled()
def standard_errors(problem: Problem, params: Params, tol: Any) -> Params:
    """NaN on a boundary, and for whatever the data do not determine."""
    coordinates = problem.coordinates
    x = _place(problem, params)
    errors = {name: jnp.full_like(value, jnp.nan) for name, value in params.items()}
    if not coordinates.size:
        return errors
    covariance, loose = _inverse_information(problem, params, tol)
    for name, slopes in jax.jacfwd(coordinates.values)(x).items():
        error = jnp.sqrt((jnp.matmul(slopes, covariance, precision="highest") * slopes).sum(-1))
        undetermined = abs(slopes @ loose).max(-1) > UNDETERMINED() * error
        hidden = undetermined | coordinates.charts[name].on_boundary(params[name]) | ~problem.valid
        errors[name] = jnp.where(hidden, jnp.nan, error)
    return errors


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
    params, change = found[0], tangents[0]
    x = _place(problem, params)

    def slope(problem: Problem) -> Array:
        return jax.grad(
            lambda step: _objective(problem, params, x + problem.coordinates.tangent(x, step))
        )(jnp.zeros_like(x))

    def outputs(problem: Problem, x: Array) -> Any:
        moved = params | problem.coordinates.values(x)
        return moved, *evaluate(problem, moved, True)

    push = jax.jvp(slope, (problem,), (change,))[1]
    move = jnp.matmul(_inverse_information(problem, params, tol)[0], push, precision="highest")
    return found, jax.jvp(outputs, (problem, x), (change, problem.coordinates.tangent(x, move)))[1]
