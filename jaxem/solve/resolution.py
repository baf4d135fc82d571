"""Covariates that are too nearly dependent for the precision, such as powers of a calendar year.

Newton's method cannot see the direction that tells them apart, so it stops as at a maximum.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxem.passes.problem import Problem
from jaxem.program import graph
from jaxem.program.covariates import covariates, is_own_value
from jaxem.support.arrays import float_type
from jaxem.support.linalg import singular_values
from jaxem.support.steering import on_host, possibly, without_slope, xp
from jaxem.support.tables import Axis, Kind
from jaxem.support.thresholds import (
    DEPENDENT_FOR_GRADIENT,
    EXACTLY_DEPENDENT,
    FAINT_RANK,
    NEARLY_DEPENDENT,
    NO_RANK,
    SUBSAMPLE,
)
from jaxem.terms.base import Term


def has_blurred_covariates(problem: Problem, is_flat: Any) -> Any:
    """`is_flat` if Newton's method met a flat direction. A gradient step would not notice one."""
    limit = NEARLY_DEPENDENT()
    if problem.plan.groups.by_gradient:
        is_flat, limit = np.True_, max(limit, DEPENDENT_FOR_GRADIENT)
    if not possibly(is_flat):
        return np.False_
    # Without the constant, whose rounding errors would add up along the rows.
    shares = (_shares(_centred(design), design) for design in _all_designs(problem))
    return is_flat & _any((each > EXACTLY_DEPENDENT()) & (each < limit) for each in shares)


def hides_rank(problem: Problem) -> Any:
    """Whether centring makes more covariates independent, or some barely are as it is."""

    def of_design(design: Any) -> Any:
        shares, centred = _shares(design, design), _shares(_centred(design), _centred(design))
        is_faint = (shares > NO_RANK()) & (shares < FAINT_RANK * NO_RANK())
        return is_faint.any() | ((centred > NO_RANK()).sum() >= (shares > NO_RANK()).sum())

    return _any(map(of_design, _all_designs(problem)))


def _any(marks: Iterable[Any]) -> Any:
    return functools.reduce(lambda found, each: found | each.any(), marks, np.False_)


def _centred(design: Any) -> Any:
    shifted = design - design[:1]  # so that a constant becomes exactly 0
    return shifted - shifted.mean(0)


def _shares(design: Any, units: Any) -> Any:
    """Its singular values, at most 1, with each column over the length of that in `units`."""
    lengths = xp.linalg.norm(units, axis=0)
    values = singular_values(design / xp.where(lengths > 0, lengths, 1))
    return values / xp.maximum(values.max(), 1)


def _all_designs(problem: Problem) -> Iterator[Any]:
    for term in problem.plan.terms:
        if not set(problem.plan.groups.numerical).isdisjoint(term.parameters):
            yield from _designs(problem, term)


def _designs(problem: Problem, term: Term) -> list[Any]:
    """Side by side, a constant and the covariates that run along the same axes, on some rows."""
    arrays = dict(zip(problem.plan.inputs, problem.data, strict=True))
    columns: dict[tuple[Axis, ...], list[Any]] = {}
    for node in covariates(term.factor):
        along = {a: dim for a, dim in sorted(node.settings["along"]) if a.kind >= Kind.TIME}
        if along and graph.is_real(node) and not is_own_value(term.site, node):
            values = xp.moveaxis(on_host(arrays[node]), [*along.values()], range(len(along)))
            shape = values.shape[: len(along)]
            rows = np.unique(np.linspace(0, np.prod(shape) - 1, SUBSAMPLE).astype(int))
            chosen = values[np.unravel_index(rows, shape)].reshape(len(rows), -1)
            constant = np.ones((len(rows), 1), float_type())
            columns.setdefault(tuple(along), [constant]).append(chosen)
    designs = (without_slope(xp.hstack(each)) for each in columns.values())
    return [xp.where(xp.isfinite(design), design, 0) for design in designs]
