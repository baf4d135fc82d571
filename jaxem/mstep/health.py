"""How far the numbers of one E-step can be trusted, and whether its components are sound."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem.families.base import is_log_zero
from jaxem.mstep.expectation import Q
from jaxem.program.covariates import has_covariates
from jaxem.support.arrays import epsilon
from jaxem.support.tables import Kind, Table
from jaxem.support.thresholds import LOST_DIGITS, ROUNDING_MARGIN, UNREACHED_GAIN, UNREACHED_MARGIN
from jaxem.terms.base import Term


class Health(NamedTuple):
    rounding: Any
    """A bound on the rounding error of the objective."""
    density_error: Any
    """Further error that the slope shares, as in a Student's t with a vast `df`."""
    doubtful: Any
    """Whether a kink or lost digits may hide a gain, so that a small step shows no optimum."""
    collapsed: Any
    spurious: Any


def health_of(q: Q, unreached: Any, kinked: dict[str, Array]) -> Health:
    """`unreached` is a gain that Newton's method saw and was kept from."""
    total, size = q.expectations.objective, q.problem.sample_size
    of_total = epsilon() * abs(total) * ~is_log_zero(total)
    of_terms = sum(term.rounding(q.anchors[term], q.statistics[term]) for term in q.anchors)
    of_rest = epsilon() * (abs(q.log_prior) * ~q.is_unbounded + size)
    doubtful = unreached > UNREACHED_GAIN + UNREACHED_MARGIN * of_total
    # Kinks are bracketed one coordinate at a time, which is enough unless covariates tilt them.
    if any(term.factor.kind == "rows" and has_covariates(term.factor) for term in q.anchors):
        doubtful |= sum(marks.sum() for marks in kinked.values()) > 1
    collapsed = q.is_unbounded
    for table in collapses(q).values():
        collapsed |= table.values.any()
    return Health(
        rounding=ROUNDING_MARGIN * (of_total + of_terms + of_rest),
        density_error=q.density_error,
        doubtful=doubtful | (q.density_error > LOST_DIGITS() * size),
        collapsed=collapsed,
        spurious=_is_spurious(q),
    )


def collapses(q: Q) -> dict[Term, Table]:
    found = {term: term.collapsed(q.anchors[term], q.statistics[term]) for term in q.anchors}
    return {term: table for term, table in found.items() if table is not None}


def _is_spurious(q: Q) -> Array:
    """Whether a component with its own spread has fewer effective rows than free parameters."""
    charts, spurious = q.problem.coordinates.charts, jnp.asarray(False)
    for term, statistics in q.statistics.items():
        counts = term.counts(statistics)
        if counts is None or not term.latents or term.site.step == "first":
            continue
        free = sum(math.prod(charts[name].coordinate_shape) for name in term.parameters)
        counts = counts.sum_to([axis for axis in counts.axes if axis.kind != Kind.KEY])
        rows = counts.reduce(jnp.max, [a for a in counts.axes if a.kind != Kind.LATENT]).values
        components = jnp.maximum((rows > 0).sum(), 1) if term.factor.mask else rows.size
        spurious |= ((rows < free / components) & (rows > 0)).any()
    return spurious
