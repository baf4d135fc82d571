"""The curvature at an optimum, and what follows from it: errors and derivatives.

Both assume that the objective is a parabola near its top. No threshold on the curvature can show
that, since an uncentred covariate has less of it than rounding leaves on a ridge. So the objective
is probed along each direction, a little way to each side, to see that it falls as predicted.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.mstep.charts import Chart
from jaxem.mstep.coordinates import Coordinates, Params
from jaxem.passes.problem import Problem
from jaxem.passes.queries import evaluate
from jaxem.solve.twins import parting_twins
from jaxem.support.arrays import epsilon, under_transform
from jaxem.support.compiling import compiled
from jaxem.support.linalg import eigh, gradient_and_hessian, matmul
from jaxem.support.steering import on_host, possibly, without_slope, xp
from jaxem.support.thresholds import OFF_OPTIMUM, OUTWARD_MOVE, Epsilons

PROBE = 0.05  # in standard errors: near enough for a parabola, and its fall is far above rounding
PROBE_ROUNDING = Epsilons(64)  # in float32 it goes further, to fall by this share of the objective
PROBE_PER_GAIN = 50  # times the gain left, its squared length; a ridge shows from 8, a tail from 18
MISFIT = 0.5  # the share by which a parabola may miss the fall that it predicts
NO_CURVATURE = Epsilons(power=0.75)  # rounding, once the curvature's range is cut to its root
NEGLIGIBLE_SHARE = 0.1  # a part of an error this small changes the whole by 0.5%
SETTLED, SETTLED_TOLS = 1e-8, 1e3  # a derivative needs the gain left to be within this and `tol`s


class Survey(NamedTuple):
    """The objective around a point. A matrix holds directions as columns, padded with zeros.

    Each is a standard error long, by its curvature.
    """

    gain: Any
    """What is left to gain nearby. It is infinite at a saddle."""
    rounding: Any
    """What gain would be hidden."""
    firm: Any
    """Where the objective is a parabola."""
    loose: Any
    """The combinations of coordinates in which it is not."""
    single: Any
    """The coordinates in which it is not, even with all others held."""
    on_edge: Any
    """Which of those are the logarithm of a gap that is closing."""
    on_kink: Any
    """Which of those fall to both sides."""
    inverse: Any
    """Of the curvature, without the single coordinates."""

    def is_maximum(self, tol: Any, slack: Any = OFF_OPTIMUM) -> Any:
        return self.gain <= slack + 2 * tol + self.rounding


def _place(block: Coordinates, params: Params) -> Array:
    """Just off any boundary, since the curvature overflows at a probability such as 1e-200."""
    return block.inside(block.locate(params))


def _objective(problem: Problem, params: Params, block: Coordinates, move: Array) -> Array:
    x = _place(block, params)
    return evaluate(problem, params | block.values(x + block.tangent(x, move)), True)[1]


@compiled(2)
def _derivatives(problem: Problem, params: Params, names: tuple[str, ...], basis: Array) -> Any:
    """The gradient and the negative Hessian, along the columns of `basis`."""
    block = problem.coordinates.only(names)
    gradient, hessian = gradient_and_hessian(
        lambda step: _objective(problem, params, block, matmul(basis, step)), jnp.zeros(block.size)
    )
    return gradient, -(hessian + hessian.T) / 2


@compiled(2)
def _probe(problem: Problem, params: Params, names: tuple[str, ...], moves: Array) -> Any:
    """The objective's change after each column of `moves`, and after its opposite."""
    block = problem.coordinates.only(names)
    every = jnp.concatenate([jnp.zeros((1, block.size)), moves.T, -moves.T])
    found = lax.map(lambda move: _objective(problem, params, block, move), every)
    return (found[1:] - found[0]).reshape(2, -1)


@np.errstate(all="ignore")  # a probe may leave the parameter space
def survey(problem: Problem, params: Params, names: tuple[str, ...]) -> Survey:
    """In the coordinates of these parameters, with the others held."""
    block, problem = problem.coordinates.only(names), problem.padded
    x, size = _place(block, params), on_host(problem.sample_size)
    identity = xp.eye(block.size, dtype=x.dtype)
    objective = on_host(evaluate(problem, params, under_transform()))[1]
    rounding = PROBE_ROUNDING() * (abs(objective) + size)

    def derivatives(basis: Any) -> tuple[Any, Any, Any]:
        found = on_host(_derivatives(problem, params, names, basis))
        return *map(xp.nan_to_num, found), xp.isfinite(found[1]).all()

    def probe(directions: Any, curvature: Any, gain: Any) -> tuple[Any, Any]:
        """The objective's changes, and whether they are those of a parabola."""
        squared = xp.clip(PROBE_PER_GAIN * gain, PROBE**2, 1) + rounding
        moves = directions * xp.sqrt(squared)
        # A gap changes at most e-fold, as a density may lose its digits further out.
        excess = (abs(moves) * block.logarithms[:, None]).max(0, initial=1)
        changes = on_host(_probe(problem, params, names, without_slope(moves / excess)))
        fall = curvature * squared
        return changes, (abs(changes.sum(0) + fall) < MISFIT * abs(fall)) & (excess == 1)

    # Coordinates go one at a time first, since scaling would hide how flat any of them is.
    gradient, curvature, is_finite = derivatives(identity)
    own = xp.diagonal(curvature)
    steepness = xp.sqrt(abs(own) + gradient**2)  # so that no probe overshoots a steep slope
    unit = xp.where(steepness > 0, 1 / steepness, 1 + abs(x))
    own_gain = xp.where(gradient != 0, gradient**2 / abs(own) / 2, 0)
    own_changes, is_parabola = probe(identity * unit, own * unit * unit, own_gain)
    is_peak = (own_changes < -(PROBE**2)).all(0)
    is_crossing = (steepness == 0) & curvature.any(0) & ~is_peak  # as a * b at 0, a saddle in both
    is_single = ~is_parabola & ~is_crossing

    # A Hessian squares the condition number. Computed again in a basis that undoes that, it
    # keeps its weak directions, and they stay apart from the strong ones.
    scale = xp.where(is_single, 0, unit)
    values, vectors = eigh(without_slope(curvature * scale * scale[:, None]))
    basis = without_slope(scale[:, None] * vectors / xp.maximum(abs(values), epsilon()) ** 0.25)
    slopes, bends, _ = derivatives(basis)
    values, vectors = eigh(bends)
    is_curved = abs(values) > NO_CURVATURE()
    vectors = vectors / xp.sqrt(xp.maximum(abs(values), NO_CURVATURE()))
    directions, signs = matmul(basis, vectors), xp.sign(values) * is_curved
    gain = (matmul(slopes, vectors * is_curved) ** 2).sum() / 2
    changes, is_firm = probe(directions * is_curved, signs, gain)

    is_sound = is_finite & xp.isfinite(objective) & ~(is_firm & (values < 0)).any()
    rise = xp.nan_to_num(xp.stack([own_changes, changes])).max() - rounding
    firm = directions * is_firm
    on_edge = is_single & block.logarithms & (gradient < -OUTWARD_MOVE * abs(own))
    on_kink = is_single & is_peak
    # The other coordinates follow one that is free to move.
    following = matmul(firm, matmul(firm.T, curvature)) * ~(on_edge | on_kink)
    return Survey(
        gain=xp.where(is_sound, xp.maximum(gain, rise), np.inf),
        rounding=epsilon() * size,
        firm=firm,
        loose=directions * ~is_firm,
        single=(identity - following) * unit * is_single,
        on_edge=on_edge,
        on_kink=on_kink,
        inverse=matmul(directions * signs, directions.T),
    )


def entries(problem: Problem, names: tuple[str, ...]) -> Coordinates:
    """The values of these parameters as one vector, with no regard for constraints."""
    charts = problem.coordinates.charts
    return Coordinates({name: Chart(charts[name].shape, None) for name in names})


@compiled(2)
def _jacobian(problem: Problem, params: Params, names: tuple[str, ...]) -> Array:
    block, flat = problem.coordinates.only(names), entries(problem, names)
    return jax.jacfwd(lambda x: flat.locate(block.values(x)))(_place(block, params))


@np.errstate(all="ignore")
def errors_and_drifts(
    problem: Problem, params: Params, names: tuple[str, ...], found: Survey
) -> tuple[Any, Any]:
    """The errors of the `entries` from the firm directions, and how each other one moves them.

    The drifts have a column for each single coordinate, and then for each loose combination.
    """
    jacobian = on_host(_jacobian(problem.padded, params, names))
    errors = xp.linalg.norm(matmul(jacobian, found.firm), axis=1)
    drifts = matmul(jacobian, xp.concatenate([found.single, found.loose], axis=1))
    return errors, drifts


class Assessment(NamedTuple):
    is_maximum: Any
    errors: Params
    """NaN away from a maximum, on a boundary, and for whatever the data do not determine."""
    unidentified: Params
    """The entries that can move at no cost. One at infinity may be among them."""


def assess(problem: Problem, params: Params, tol: Any) -> Assessment:
    charts, names = problem.coordinates.charts, tuple(problem.coordinates.charts)
    errors = {name: xp.full_like(value, np.nan) for name, value in params.items()}
    unidentified = {name: xp.ones(value.shape, bool) for name, value in params.items()}
    if not problem.coordinates.size:
        return Assessment(True, errors, unidentified)
    found, flat = survey(problem, params, names), entries(problem, names)
    spreads, drifts = errors_and_drifts(problem, params, names, found)
    is_pinned = xp.concatenate([found.on_edge | found.on_kink, xp.zeros_like(found.on_edge)])
    is_moved = ~(abs(drifts) <= NEGLIGIBLE_SHARE * spreads[:, None])
    is_loose, is_free = flat.split(is_moved.any(1)), flat.split((is_moved & ~is_pinned).any(1))
    if possibly((is_moved & ~is_pinned).any()):
        of_twins = on_host(parting_twins(problem.padded, params, flat.split(spreads)))
        is_free = {name: is_free[name] | of_twins[name] for name in names}
    for name, error in flat.split(spreads).items():
        chart, value = charts[name], params[name]
        on_edge = chart.on_boundary(value) | (chart.room(value) < PROBE * error)
        is_hidden = is_loose[name] | is_free[name] | on_edge | ~found.is_maximum(tol)
        errors[name] = xp.where(is_hidden, np.nan, error)
        unidentified[name] = is_free[name] & ~xp.asarray(chart.on_boundary(value))
    return Assessment(found.is_maximum(tol), errors, unidentified)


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
    x = _place(block, params)

    def slope(problem: Problem) -> Array:
        return jax.grad(lambda move: _objective(problem, params, block, move))(jnp.zeros_like(x))

    def outputs(problem: Problem, x: Array) -> Any:
        moved = params | problem.coordinates.values(x)
        return moved, *evaluate(problem, moved, True)

    around = survey(problem, params, tuple(block.charts))
    has_settled = around.is_maximum(tol, jnp.minimum(SETTLED + SETTLED_TOLS * tol, OFF_OPTIMUM))
    push = jax.jvp(slope, (problem,), (change,))[1]
    move = matmul(jnp.where(has_settled, around.inverse, jnp.nan), push)
    return found, jax.jvp(outputs, (problem, x), (change, block.tangent(x, move)))[1]
