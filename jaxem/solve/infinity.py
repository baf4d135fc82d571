"""Estimates at infinity, as under separation: the objective is level outwards, and falls inwards.

A fit stops on such a plateau once it has less than `tol` left to gain. All work is on the host.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from jaxem.algorithm import e_step
from jaxem.mstep.closed import closed_form
from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Q
from jaxem.passes.problem import Problem
from jaxem.passes.queries import evaluate
from jaxem.solve.information import entries, entry_slopes
from jaxem.solve.survey import survey
from jaxem.support.compiling import compiled
from jaxem.support.steering import on_host
from jaxem.support.thresholds import (
    LOOSE_DRIFT,
    MOST_COORDINATES,
    NO_COUNT,
    PLATEAU_FALL,
    PLATEAU_LENGTHS,
    PLATEAU_LEVEL,
    RUNAWAY,
)

UNBOUNDED = "real", "positive", "half_line", "ordered", "positive_ordered"


def at_infinity(problem: Problem, params: Params) -> Params:
    """For each entry, 1 or -1 if its estimate is at that infinity, and else 0."""
    logits, numerical = candidates(problem)
    sides = {name: np.zeros(np.shape(value)) for name, value in params.items()}
    if logits:
        sides |= _certain_logits(problem, params, logits)
    if 0 < problem.coordinates.only(numerical).size <= MOST_COORDINATES:
        sides |= _on_plateaus(problem, params, numerical)
    return sides


def candidates(problem: Problem) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The closed-form logits and the numerical parameters. Other updates have finite maxima."""
    updates, groups = problem.plan.updates, problem.plan.groups
    return (
        tuple(n for n in groups.ratios if updates[n].uses[0].link == "logits"),
        tuple(n for n in groups.on_statistics + groups.on_rows if updates[n].domain in UNBOUNDED),
    )


@compiled(2)
def _counts(problem: Problem, params: Params, names: tuple[str, ...]) -> dict[str, Any]:
    q = Q(problem, params, e_step(problem, params))
    return {name: closed_form(q, params, name)[1] for name in names}


def _certain_logits(problem: Problem, params: Params, names: tuple[str, ...]) -> Params:
    """These may be too many for a Hessian, and their expected counts tell as much."""
    sides = {}
    for name, (top, bottom) in on_host(_counts(problem.padded, params, names)).items():
        logits = params[name]
        if problem.plan.updates[name].uses[0].quantity == "simplex":
            total, rarer, side = top.sum(-1, keepdims=True), special.softmax(logits, -1), -1
        else:
            total, rarer, side = top + bottom, special.expit(-abs(logits)), np.sign(logits)
        sides[name] = side * ((rarer * total < NO_COUNT) & (total > PLATEAU_FALL))
    return sides


@np.errstate(all="ignore")  # a move may leave the parameter space
def _on_plateaus(problem: Problem, params: Params, names: tuple[str, ...]) -> Params:
    found, flat = survey(problem, params, names), entries(problem, names)
    slopes = on_host(entry_slopes(problem.padded, params, names))
    errors, own_errors = (np.linalg.norm(slopes @ d, axis=1) for d in (found.firm, found.alone))
    least = np.maximum(LOOSE_DRIFT * errors, RUNAWAY * own_errors)
    drifts = slopes @ found.loose[:, ~found.on_edge]
    drifts = np.where(abs(drifts) > least[:, None], drifts, 0)
    drifts = drifts[:, drifts.any(0)]
    if not drifts.size:
        return {}
    values = flat.locate(params)
    is_positive = {n: problem.plan.updates[n].domain in ("positive", "half_line") for n in names}
    is_scale = flat.locate({n: (params[n] > 0) & is_positive[n] for n in names}) != 0

    def objective(move: Any) -> float:
        """Scales move by factors, and grow at most e-fold, as a density may lose its digits."""
        rates = np.where(is_scale, move / values, 0)
        excess = rates.max(initial=1)
        moved = np.where(is_scale, values * np.exp(rates / excess), values + move / excess)
        return float(evaluate(problem.padded, params | flat.split(moved), False)[1])

    moves = np.array([_nearest_growth(drift[:, None], values) for drift in drifts.T])
    sides = np.array([_open_side(objective, move) for move in moves])
    way_out = np.nan_to_num(sides) @ moves
    if np.isnan(sides).any():  # under complete separation they can go far only together
        together = _nearest_growth(drifts[:, sides != 0], values)
        if abs(side := _open_side(objective, together)) == 1:
            way_out = side * together
    return flat.split(np.where(is_scale, way_out > 0, np.sign(way_out)))


def _nearest_growth(span: Any, values: Any) -> Any:
    """The move in the span of these columns that comes nearest to doubling the values.

    A fit that ran off came from near 0, so that is the way out, or else the way back.
    """
    shares = np.nan_to_num(span / values[:, None], posinf=0, neginf=0)
    shares = np.nan_to_num(shares / abs(shares).max(0))
    return values * (shares @ np.linalg.lstsq(shares, np.ones_like(values))[0])


def _open_side(objective: Callable[[Any], float], move: Any) -> float:
    """1 or -1 if the objective is level on just that side; 0 if on both, and NaN if on neither."""
    here = objective(0 * move)
    for length in PLATEAU_LENGTHS:
        ahead, behind = (abs(objective(side * length * move) - here) for side in (1, -1))
        if not (ahead < PLATEAU_FALL and behind < PLATEAU_FALL):
            return 1 if ahead < PLATEAU_LEVEL else -1 if behind < PLATEAU_LEVEL else np.nan
    return 0
