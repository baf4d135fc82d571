"""Expectation-maximisation. Every fit runs these functions.

The log-likelihood log sum_z p(x, z | params) is hard to maximise, because of the sum inside the
logarithm. EM maximises a lower bound that has the sum outside, and touches it at `params`:

    Q(new) = sum_z p(z | x, params) log p(x, z | new)

The E-step builds Q and the M-step maximises it, so the log-likelihood cannot fall.
"""

from typing import Any, NamedTuple

from jax import Array

from jaxem.mstep import newton
from jaxem.mstep.closed import closed_form
from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Expectations, Q
from jaxem.mstep.health import Health, health_of
from jaxem.passes.blocks import Block
from jaxem.passes.posterior import Seeds, infer, log_densities, sum_over_blocks
from jaxem.passes.problem import Problem


class Step(NamedTuple):
    """Where one EM step leads, and what it learned about the parameters that it left."""

    params: Params
    log_likelihood: Array
    objective: Array
    """The log-likelihood plus the log prior."""
    slopes: dict[str, Any]
    """By parameter, its gradient; for a closed form, the two sums that give it."""
    kinked: dict[str, Array]
    """The coordinates that Newton left alone, because the density is piecewise linear in them."""
    health: Health


def em_step(problem: Problem, params: Params, seeds: Seeds | None = None) -> Step:
    return m_step(problem, params, e_step(problem, params, seeds))


def e_step(problem: Problem, params: Params, seeds: Seeds | None = None) -> Expectations:
    """The log-likelihood, and the expected sufficient statistics, which are all that Q needs.

    At the start of a search, `seeds` give the responsibilities in place of the parameters.
    """

    def expectations(block: Block) -> tuple[Expectations, Any]:
        # Each site's log density, for each row and each value of the latents.
        densities = log_densities(block)
        # Bayes' rule turns these into responsibilities: each row's posterior over its latents.
        posterior = infer(block, densities)
        # Each row then counts towards each value, in proportion to its responsibility.
        pairs = zip(densities, posterior.responsibilities, strict=True)
        statistics = [density.statistics(responsibility) for density, responsibility in pairs]
        return Expectations(posterior.log_likelihood, posterior.objective, statistics), posterior

    return sum_over_blocks(problem, params, expectations, seeds)


def m_step(problem: Problem, params: Params, expectations: Expectations) -> Step:
    """Raise Q in each group of parameters in turn. No row is read again."""
    q, groups = Q(problem, params, expectations), problem.plan.groups
    new, sums = dict(params), {}

    # Means come first, so that each spread is measured from its new mean.
    for name in groups.means:
        new[name], sums[name] = closed_form(q, new, name)
    least_squares = newton.step(q, new, groups.least_squares, is_quadratic=True)
    new |= least_squares.params
    # Probabilities, rates and spreads: each is a ratio of two expected sums.
    for name in groups.ratios:
        new[name], sums[name] = closed_form(q, new, name)

    # With no closed form, Newton's method: to the top where the statistics give Q exactly, and
    # for one step where they give only its slope and curvature.
    on_statistics = newton.maximise(q, new, groups.on_statistics)
    new |= on_statistics.params
    on_rows = newton.step(q, new, groups.on_rows, is_quadratic=False)

    return Step(
        params=new | on_rows.params,
        log_likelihood=q.log_likelihood,
        objective=q.objective,
        slopes=sums | q.gradient(groups.numerical, on_rows.running_off),
        kinked=on_rows.kinked,
        health=health_of(q, least_squares, on_statistics, on_rows),
    )
