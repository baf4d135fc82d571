"""How far the numbers of one E-step can be trusted, and whether its components are sound."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxem.families.base import is_log_zero
from jaxem.mstep.expectation import Q
from jaxem.mstep.newton import Maximum, Stepped
from jaxem.program.covariates import has_covariates
from jaxem.support.arrays import epsilon
from jaxem.support.steering import joined
from jaxem.support.tables import Table
from jaxem.support.thresholds import (
    LOST_DIGITS,
    LOST_SHARE,
    ROUNDING_MARGIN,
    UNREACHED_GAIN,
    UNREACHED_MARGIN,
)
from jaxem.terms.base import Term


class Health(NamedTuple):
    rounding: Any
    """A bound on the rounding error of the objective."""
    density_error: Any
    """Further error that the slope shares, as in a Student's t with a vast `df`."""
    at_kink: Any
    """Whether a kink or an edge may hide a gain, so that a small step shows no optimum."""
    lost_digits: Any
    """Whether the densities are too inexact to show one."""
    is_flat: Any
    """Whether Newton's method met a direction with no curvature."""
    collapsed: Any
    rows: Any
    """The expected number in each component that has a spread of its own: see `Components`."""


def health_of(q: Q, least_squares: Stepped, on_statistics: Maximum, on_rows: Stepped) -> Health:
    total, size = q.expectations.objective, q.problem.sample_size
    of_total = epsilon() * abs(total) * ~is_log_zero(total)
    of_terms = sum(term.rounding(q.anchors[term], q.statistics[term]) for term in q.anchors)
    of_rest = epsilon() * (abs(q.log_prior) * ~q.is_unbounded + size)
    at_kink = on_statistics.unreached > UNREACHED_GAIN + UNREACHED_MARGIN * of_total
    # Kinks are bracketed one coordinate at a time, which is enough unless covariates tilt them.
    if any(term.factor.kind == "rows" and has_covariates(term.factor) for term in q.anchors):
        at_kink |= sum(marks.sum() for marks in on_rows.kinked.values()) > 1
    error = of_terms + q.density_error
    collapsed = q.is_unbounded
    for table in collapses(q).values():
        collapsed |= table.values.any()
    return Health(
        rounding=ROUNDING_MARGIN * (of_total + of_terms + of_rest),
        density_error=q.density_error,
        at_kink=at_kink,
        lost_digits=(q.density_error > LOST_DIGITS() * size) | (error > LOST_SHARE * q.size),
        is_flat=np.False_ | least_squares.is_flat | on_rows.is_flat,
        collapsed=collapsed,
        rows=component_rows(q),
    )


def component_rows(q: Q) -> Array:
    pairs = zip(q.problem.plan.components, q.expectations.weighings, strict=True)
    return joined((each.rows(q.statistics, weighing) for each, weighing in pairs), (3,))


def collapses(q: Q) -> dict[Term, Table]:
    found = {term: term.collapsed(q.anchors[term], q.statistics[term]) for term in q.anchors}
    return {term: table for term, table in found.items() if table is not None}
