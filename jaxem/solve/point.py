"""Everything that one pass tells about one value of the parameters."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.families.base import is_log_zero, reported
from jaxem.mstep.coordinates import Params
from jaxem.mstep.step import Expectation, log_prior, maximise
from jaxem.passes.posterior import Sums
from jaxem.passes.problem import Problem
from jaxem.program.covariates import has_covariates
from jaxem.support.tables import Kind, Table
from jaxem.terms.base import Term, epsilon


class Point(NamedTuple):
    params: Params
    proposal: Params
    """Where one EM step leads."""
    x: Array
    step: Array
    """The EM step, in coordinates."""
    gradient: Array
    straight: Array
    """The coordinates in which the density is piecewise linear, so that Newton has no step."""
    objective: Array
    log_likelihood: Array
    rounding: Array
    blur: Array
    doubtful: Array
    """Whether a kink or lost digits may hide a gain, so that a small step shows no optimum."""
    collapsed: Array
    spurious: Array


def expectation(problem: Problem, params: Params, sums: Sums) -> Expectation:
    terms, scope = problem.plan.terms, problem.scope(params)
    anchors = {term: term.cells(scope) for term in terms}
    statistics = dict(zip(terms, sums.statistics, strict=True))
    return Expectation(problem.scope, problem.plan.description.priors, anchors, statistics)


def collapses(q: Expectation) -> dict[Term, Table]:
    found = {term: term.collapsed(q.anchors[term], q.statistics[term]) for term in q.anchors}
    return {term: table for term, table in found.items() if table is not None}


def _is_spurious(problem: Problem, q: Expectation) -> Array:
    """Whether a component with its own spread has fewer effective rows than free parameters."""
    charts, spurious = problem.coordinates.charts, jnp.asarray(False)
    for term, statistics in q.statistics.items():
        counts = term.counts(statistics)
        if counts is None or not term.latents or term.site.step == "first":
            continue
        free = sum(math.prod(charts[name].coordinate_shape) for name in term.parameters)
        latents = [axis for axis in counts.axes if axis.kind == Kind.LATENT]
        rows = counts.sum_to([axis for axis in counts.axes if axis.kind != Kind.KEY])
        rows = rows.reduce(jnp.max, set(rows.axes) - set(latents))
        components = (
            jnp.maximum((rows.values > 0).sum(), 1) if term.factor.mask else rows.values.size
        )
        spurious |= ((rows.values < free / components) & (rows.values > 0)).any()
    return spurious


def assess(problem: Problem, params: Params, sums: Sums) -> Point:
    q, coordinates = expectation(problem, params, sums), problem.coordinates
    prior = log_prior(q.priors, problem.scope(params))
    unbounded = is_log_zero(-prior)
    objective = jnp.where(unbounded, jnp.inf, reported(sums.objective + prior))
    objective = jnp.where(problem.valid, objective, jnp.nan)
    reach = abs(sums.objective) + problem.sample_size
    proposal, straight, idle, out_of_reach = maximise(
        q, params, problem.plan.updates, coordinates, reach
    )
    x = coordinates.locate(params)
    rounding = sum(term.rounding(q.anchors[term], q.statistics[term]) for term in q.anchors)
    # Kinks are bracketed one coordinate at a time, which is enough unless covariates tilt them.
    on_ridge = any(term.factor.kind == "rows" and has_covariates(term.factor) for term in q.anchors)
    return Point(
        params=params,
        proposal=proposal,
        x=x,
        step=coordinates.difference(coordinates.locate(proposal), x),
        # By Fisher's identity, Q and the objective have the same slope at the pass's parameters.
        gradient=jax.grad(q.along(params, coordinates))(x) * ~idle,
        straight=straight,
        objective=objective,
        log_likelihood=jnp.where(problem.valid, reported(sums.log_likelihood), jnp.nan),
        rounding=8
        * (rounding + sums.rounding + epsilon() * (abs(prior) * ~unbounded + problem.sample_size)),
        blur=q.blur,
        doubtful=(out_of_reach > 1e-6 + 1e3 * sums.rounding)
        | (on_ridge & (straight.sum() > 1))
        | (q.blur > epsilon() ** 0.4 * problem.sample_size),
        collapsed=jnp.array(
            [unbounded, *(table.values.any() for table in collapses(q).values())]
        ).any(),
        spurious=_is_spurious(problem, q),
    )
