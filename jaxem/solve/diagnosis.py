"""Say in words why a run did not converge."""

from typing import Any

import jax
import numpy as np

from jaxem.compiling import compiled
from jaxem.errors import DataError
from jaxem.mstep.coordinates import Params
from jaxem.program import graph
from jaxem.program.layout import latent_axis
from jaxem.solve.point import collapses, expectation
from jaxem.solve.search import subsample
from jaxem.solve.starts import has_twins
from jaxem.solve.status import Status
from jaxem.sweep import queries
from jaxem.sweep.passes import sweep
from jaxem.sweep.problem import Problem
from jaxem.tables import Table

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
    q = expectation(problem, params, sweep(problem, params))
    collapsed = collapses(q)
    broken = [
        jax.numpy.isnan(term.expected(q.anchors[term], q.anchors[term], q.statistics[term]))
        for term in problem.plan.terms
    ]
    priors = graph.evaluate([prior.log_prob for prior in q.priors], problem.scope(params).known)
    return [collapsed.get(term) for term in problem.plan.terms], broken, priors


SADDLE = (
    "Two components started identical and stayed so, which is a saddle and no maximum. Give them "
    "different starting values, or leave `num_starts` at its default."
)


def is_on_saddle(problem: Problem, params: Params, key: jax.Array) -> bool:
    """Whether two components are identical, as they stay from a symmetric start."""

    def repeats(value: Any) -> bool:
        """A quick sign of twins, which spares most fits the real test."""
        slices = (np.moveaxis(value, dim, 0).reshape(n, -1) for dim, n in enumerate(value.shape))
        marks = (np.sort(each @ np.cos(np.arange(each.shape[1]))) for each in slices)
        return any(np.isclose(each[1:], each[:-1], 1e-9, 0).any() for each in marks)

    params = jax.device_get(params)
    return any(map(repeats, params.values())) and bool(has_twins(subsample(problem, key), params))


def require_possible(problem: Problem, params: Params, when: str) -> None:
    """Raise if some row has probability zero, naming it."""
    impossible = np.asarray(queries.pointwise(problem, params)) == -np.inf
    rows = np.flatnonzero(impossible & (np.asarray(queries.unit_weights(problem)) > 0))
    if len(rows):
        sites = sorted({repr(t.site.name) for t in problem.plan.terms if t.site.role != "latent"})
        raise DataError(
            f"At site {', '.join(sites)}, row {rows[0]} has probability zero {when}, so it has no "
            "posterior. Check that its values lie in the support, or add a prior that allows them."
        )


def reason(problem: Problem, params: Params, status: Status) -> str:
    """`params` are those of the last trial."""
    if status not in (Status.COLLAPSED, Status.NOT_FINITE):
        return REASONS[status]
    collapsed, broken, priors = jax.device_get(_inspect(problem, params))
    for prior, density in zip(problem.plan.description.priors, priors, strict=True):
        if (density > 1e15).any():
            return (
                f"The prior of {prior.name!r} is unbounded at the boundary, and the fit collapsed "
                "onto it. Use concentrations of at least 1."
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
