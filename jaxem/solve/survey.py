"""The objective around a point: whether that is a maximum, and in which directions a parabola.

No threshold on the curvature can tell, since an uncentred covariate has less of it than a fit
leaves on a ridge. So the objective is probed along each direction, a little way to each side, to
see that it falls as the curvature predicts.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.mstep.coordinates import Coordinates, Params
from jaxem.passes.problem import Problem
from jaxem.passes.queries import evaluate
from jaxem.support.arrays import epsilon, under_transform
from jaxem.support.compiling import compiled
from jaxem.support.errors import ModelError
from jaxem.support.linalg import eigh, gradient_and_hessian, matmul
from jaxem.support.steering import joined, on_host, possibly, without_slope, xp
from jaxem.support.thresholds import (
    LEAST_FALL,
    MOST_COORDINATES,
    MOST_FALL,
    NO_INFORMATION,
    OFF_OPTIMUM,
    OUTWARD_MOVE,
    PROBE,
    PROBE_PER_GAIN,
    PROBE_ROUNDING,
)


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
    alone: Any
    """The coordinates in which it is one, with all others held."""
    loose: Any
    """Where it is none: a column for each single coordinate, then one for each combination."""
    on_edge: Any
    """Which of the loose columns are the logarithm of a gap that is closing."""
    on_kink: Any
    """Which are single coordinates that fall to both sides."""
    inverse: Any
    """Of the curvature, without the single coordinates."""

    def is_maximum(self, tol: Any, slack: Any = OFF_OPTIMUM) -> Any:
        return self.gain <= slack + 2 * tol + self.rounding


def place(block: Coordinates, params: Params) -> Array:
    """Just off any boundary, since the curvature overflows at a probability such as 1e-200."""
    return block.inside(block.locate(params))


def objective_after(problem: Problem, params: Params, block: Coordinates, move: Array) -> Array:
    x = place(block, params)
    return evaluate(problem, params | block.values(x + block.tangent(x, move)), True)[1]


@compiled(2)
def _derivatives(problem: Problem, params: Params, names: tuple[str, ...], basis: Array) -> Any:
    """The gradient and the negative Hessian, along the columns of `basis`."""
    block = problem.coordinates.only(names)
    gradient, hessian = gradient_and_hessian(
        lambda step: objective_after(problem, params, block, matmul(basis, step)),
        jnp.zeros(block.size),
    )
    return gradient, -(hessian + hessian.T) / 2


@compiled(2)
def _changes(problem: Problem, params: Params, names: tuple[str, ...], moves: Array) -> Any:
    """The objective's change after each column of `moves`, and after its opposite."""
    block = problem.coordinates.only(names)
    every = jnp.concatenate([jnp.zeros((1, block.size)), moves.T, -moves.T])
    found = lax.map(lambda move: objective_after(problem, params, block, move), every)
    return (found[1:] - found[0]).reshape(2, -1)


class _Ground(NamedTuple):
    """A point, from which some of the parameters are moved."""

    problem: Problem
    params: Params
    names: tuple[str, ...]
    rounding: Any
    """A change of the objective that is well clear of its rounding error."""

    def derivatives(self, basis: Any) -> tuple[Any, Any]:
        return self.problem.summed(lambda own, _: _derivatives(own, self.params, self.names, basis))

    def probe(self, directions: Any, curvature: Any, gain: Any, reach: Any) -> tuple[Any, Any]:
        """The objective's changes, and whether they are those of a parabola within `reach`."""
        squared = xp.clip(PROBE_PER_GAIN * gain, PROBE**2, 1) + self.rounding
        moves, fall = directions * xp.sqrt(squared), curvature * squared
        excess = (abs(moves) / reach[:, None]).max(0, initial=1)
        moves = without_slope(moves / excess)
        changes = self.problem.summed(lambda own, _: _changes(own, self.params, self.names, moves))
        share = -changes.sum(0) / fall
        return changes, (share > LEAST_FALL) & (share < MOST_FALL) & (excess == 1)


def _reach(block: Coordinates, x: Any, gradient: Any, own: Any) -> Any:
    """How far a probe may go. A gap changes e-fold, as a density may lose its digits further out.

    But a tiny gap that the data would open has a slope as tiny, so it is opened until that shows.
    """
    is_opening = (x < 0) & (gradient > 0) & (own < 0)
    opening = xp.where(is_opening, xp.log(PROBE / gradient) * gradient / -own, 1)
    return xp.where(block.logarithms, xp.maximum(opening, 1), np.inf)


def _principal_axes(ground: _Ground, curvature: Any, scale: Any) -> tuple[Any, Any, Any]:
    """Directions a standard error long, the sign of the curvature along each, and the slope.

    A Hessian squares the condition number. Computed again in a basis that undoes that, it keeps
    its weak directions, and they stay apart from the strong ones.
    """
    values, vectors = eigh(without_slope(xp.nan_to_num(curvature * scale * scale[:, None])))
    basis = without_slope(scale[:, None] * vectors / xp.maximum(abs(values), epsilon()) ** 0.25)
    gradient, curvature = ground.derivatives(basis)
    values, vectors = eigh(xp.nan_to_num(curvature))
    vectors = vectors / xp.sqrt(xp.maximum(abs(values), NO_INFORMATION()))
    signs = xp.sign(values) * (abs(values) > NO_INFORMATION())
    return matmul(basis, vectors), signs, matmul(gradient, vectors)


def _unmixing(ground: _Ground, directions: Any, is_mixed: Any, slopes: Any) -> Any:
    """A rotation of the mixed directions that parts a plateau from what is merely as weak.

    A Newton step leaves a parabola's curvature as it is, and cuts a plateau's to about a third.
    """
    block, mixed = ground.problem.coordinates.only(ground.names), directions * is_mixed
    x = place(block, ground.params)
    ahead = ground.params | block.values(x + block.tangent(x, matmul(mixed, slopes)))
    curvature = xp.nan_to_num(ground._replace(params=ahead).derivatives(mixed)[1])
    kept_apart = xp.where(is_mixed, 0, 2 + xp.arange(len(x), dtype=x.dtype))
    return eigh(curvature + xp.diag(kept_apart))[1]


@np.errstate(all="ignore")  # a probe may leave the parameter space
def survey(problem: Problem, params: Params, names: tuple[str, ...]) -> Survey:
    """In the coordinates of these parameters, with the others held."""
    block = problem.coordinates.only(names)
    if block.size > MOST_COORDINATES:
        raise ModelError(
            f"Standard errors and derivatives need a matrix over all {block.size:,} fitted values, "
            f"which is past the limit of {MOST_COORDINATES:,}. `bootstrap` needs none."
        )
    x, size = place(block, params), on_host(problem.sample_size)
    objective = problem.summed(lambda own, _: evaluate(own, params, under_transform())[1])
    ground = _Ground(problem, params, names, PROBE_ROUNDING() * (abs(objective) + size))
    is_idle = joined((block.charts[n].is_idle(own) for n, own in block.split(x).items()), ())
    identity = xp.diag(1 - is_idle)

    # Coordinates go one at a time first, since scaling would hide how flat any of them is.
    gradient, curvature = ground.derivatives(identity)
    own = xp.diagonal(curvature)
    reach = _reach(block, x, gradient, own)
    steepness = xp.sqrt(abs(own) + gradient**2)  # so that no probe overshoots a steep slope
    unit = xp.where(steepness > 0, 1 / steepness, 1 + abs(x))
    own_gain = xp.where(gradient != 0, gradient**2 / abs(own) / 2, 0)
    own_changes, is_parabola = ground.probe(identity * unit, own * unit * unit, own_gain, reach)
    is_peak = (own_changes < -(PROBE**2)).all(0)
    is_crossing = (steepness == 0) & curvature.any(0) & ~is_peak  # as a * b at 0, a saddle in both
    is_single = ~is_parabola & ~is_crossing
    on_edge = is_single & block.logarithms & (gradient < -OUTWARD_MOVE * abs(own))
    on_kink = is_single & is_peak

    scale = xp.where(is_single, 0, unit)
    directions, signs, slopes = _principal_axes(ground, curvature, scale)
    gain = ((slopes * signs) ** 2).sum() / 2
    changes, is_firm = ground.probe(directions * signs, signs, gain, reach)
    is_sound = xp.isfinite(objective + gain) & xp.isfinite(curvature).all()
    is_sound &= ~(is_firm & (signs < 0)).any()
    rise = xp.nan_to_num(xp.stack([own_changes, changes])).max(initial=0) - ground.rounding
    inverse = matmul(directions * signs, directions.T)

    is_mixed = ~is_firm & (signs > 0)
    if possibly(is_mixed.sum() > 1):
        turn = _unmixing(ground, directions, is_mixed, slopes)
        directions, signs = matmul(directions, turn), xp.rint(matmul(signs, turn**2))
        is_firm = ground.probe(directions * signs, signs, gain, reach)[1]
    firm = directions * is_firm
    # The other coordinates follow one that is free to move.
    following = matmul(firm, matmul(firm.T, curvature)) * ~(on_edge | on_kink)
    return Survey(
        gain=xp.where(is_sound, xp.maximum(gain, rise), np.inf),
        rounding=epsilon() * size,
        firm=firm,
        alone=identity * scale,
        loose=xp.hstack([(identity - following) * unit * is_single, directions * ~is_firm]),
        on_edge=xp.pad(on_edge, (0, block.size)),
        on_kink=xp.pad(on_kink, (0, block.size)),
        inverse=inverse,
    )
