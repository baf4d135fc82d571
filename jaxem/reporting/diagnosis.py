"""Say in words why a run did not converge."""

import bisect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.algorithm import e_step
from jaxem.families.base import is_log_zero
from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Q
from jaxem.mstep.health import collapses
from jaxem.passes import queries
from jaxem.passes.blocks import Block, fold
from jaxem.passes.posterior import at, infer, log_densities
from jaxem.passes.problem import Problem
from jaxem.program import graph
from jaxem.program.layout import latent_axis
from jaxem.solve.status import Status
from jaxem.support.compiling import compiled
from jaxem.support.errors import DataError
from jaxem.support.tables import Kind, Table, keep

REASONS = {
    Status.CONVERGED: "Converged: the estimated distance to the optimum is below `tol`.",
    Status.OUT_OF_STEPS: "Out of steps before convergence. Raise `max_steps`.",
    Status.COLLAPSED: "A component collapsed onto too few distinct values, where the likelihood "
    "has no maximum. Use fewer components, a shared spread or a prior on it.",
    Status.NOT_FINITE: "The objective or its slope is not finite. Check that the parameters' "
    "constraints keep every distribution's arguments valid.",
    Status.STALLED: "Stalled: no step improves the objective, though its slope is not zero, so "
    "this may fall short of the maximum. The causes are a kink, as in a Laplace regression or "
    "prior; a support that ends at a parameter; a covariate that needs centring; or a parameter "
    "so large that the density has lost its digits.",
}


@compiled()
def _inspect(
    problem: Problem, params: Params
) -> tuple[list[Table | None], list[jax.Array], list[jax.Array]]:
    q = Q(problem, params, e_step(problem, params))
    collapsed = collapses(q)
    broken = [
        jnp.isnan(term.expected(q.anchors[term], q.anchors[term], q.statistics[term]))
        for term in problem.plan.terms
    ]
    priors = graph.evaluate([prior.log_prob for prior in q.priors], problem.scope(params).known)
    return [collapsed.get(term) for term in problem.plan.terms], broken, priors


SADDLE = (
    "Two components started identical and stayed so, which is a saddle and no maximum. Give them "
    "different starting values, or leave `num_starts` at its default."
)


@compiled(2)
def _partial_likelihood(problem: Problem, params: Params, index: int, steps: Any) -> Table:
    """Of each unit of a part, with each observed term counted for only so many `steps`."""
    part = problem.plan.parts[index]

    def body(block: Block) -> tuple[None, Table]:
        densities = log_densities(at(block, problem, params))
        for i, term in enumerate(part.terms):
            clock = Table.of(int(term.site.step == "rest"))
            for time in (a for a in densities[i].potential.table.axes if a.kind == Kind.TIME):
                clock += Table(jnp.arange(block.scope.sizes[time]), (time,))
            if term.site.role != "latent":
                potential = densities[i].potential
                counted = keep(clock.map(lambda t, i=i: t < steps[i]), potential.table)  # type: ignore[misc]
                densities[i] = densities[i]._replace(potential=potential._replace(table=counted))
        return None, keep(block.weight.map(lambda w: w > 0), infer(block, densities).by_unit)

    return fold(problem, index, params, body, part.width(False))[1]


def require_possible(problem: Problem, params: Params, when: str) -> None:
    """Raise if some unit has probability zero, naming the site and step that first make it so."""
    for index, part in enumerate(problem.plan.parts):
        times = [size for axis, size in part.group.sizes.items() if axis.kind == Kind.TIME]
        count, length = len(part.terms), 2 + max(times, default=0)

        def impossible(included: int, index: int = index, count: int = count) -> np.ndarray:
            """The units that so many terms rule out, taken in order, step by step."""
            steps = included // count + (np.arange(count) < included % count)
            table = _partial_likelihood(problem, params, index, steps)
            values = table.on(queries.unit_axes(problem.plan.parts[index]))
            return np.flatnonzero(is_log_zero(np.asarray(values)))

        units = impossible(count * length)
        if not len(units):
            continue
        needed = bisect.bisect(
            range(count * length), False, key=lambda n: units[0] in impossible(n)
        )
        step, place = divmod(max(needed - 1, 0), count)
        site = part.terms[place].site
        where = [f"step {step}"] * bool(site.step)
        where += [f"{'sequence' if site.step else 'row'} {units[0]}"] * bool(part.group.units)
        raise DataError(
            f"At site {site.name!r}, {' of '.join(where) or 'the value'} has probability zero "
            f"{when}, so there is no posterior. Check that it lies in the support, or add a prior "
            "that allows it."
        )


def reason(problem: Problem, params: Params, status: Status) -> str:
    """`params` are those of the last trial."""
    if status not in (Status.COLLAPSED, Status.NOT_FINITE):
        return REASONS[status]
    collapsed, broken, priors = jax.device_get(_inspect(problem.padded, params))
    for prior, density in zip(problem.plan.description.priors, priors, strict=True):
        if is_log_zero(-density).any():
            return (
                f"The prior of {prior.name!r} is unbounded at the boundary, and the fit collapsed "
                "onto it. Use concentrations of at least 1, or `EM(model, jacobian=True)`."
            )
    for term, table in zip(problem.plan.terms, collapsed, strict=True):
        if status == Status.COLLAPSED and table is not None and table.values.any():
            place = dict(zip(table.axes, np.argwhere(table.values)[0], strict=True))
            latents = (z for z in term.factor.placed.latents if latent_axis(z) in place)
            which = " and ".join(
                f"component {place[latent_axis(z)]} of {z.name!r}" for z in latents
            )
            return f"At site {term.site.name!r}, in {which or 'every component'}: {REASONS[status]}"
    sites = sorted(
        {repr(t.site.name) for t, bad in zip(problem.plan.terms, broken, strict=True) if bad}
    )
    return REASONS[status] + (f" It is NaN at site {', '.join(sites)}." if sites else "")
