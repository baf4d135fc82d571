"""Say in words why a run stopped, what to do about it, and what the search holds against it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.algorithm import e_step
from jaxem.families.base import is_log_zero
from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Q
from jaxem.mstep.health import collapses
from jaxem.passes.problem import Problem
from jaxem.program import graph
from jaxem.program.factors import support_of
from jaxem.program.layout import latent_axis
from jaxem.solve.advance import State
from jaxem.solve.findings import Starts
from jaxem.solve.point import Point, Space
from jaxem.solve.resolution import has_blurred_covariates
from jaxem.solve.solution import Solution
from jaxem.solve.status import Status
from jaxem.solve.stopping import Settings, unbounded
from jaxem.solve.support import Support
from jaxem.support.arrays import float_type
from jaxem.support.compiling import compiled
from jaxem.support.tables import Axis, Table
from jaxem.support.thresholds import AGREEMENT, FINISH_STEPS, LEAST_GAIN
from jaxem.terms.base import Term

_HOLD_OPEN = (
    "Use fewer components, a shared spread or a prior that vanishes at 0, as InverseGamma does."
)
REASONS = {
    Status.CONVERGED: "Converged: the estimated distance to the optimum is below `tol`.",
    Status.OUT_OF_STEPS: "Out of steps before convergence.",
    Status.COLLAPSED: "A component collapsed onto too few distinct values, where the likelihood "
    f"has no maximum. {_HOLD_OPEN}",
    Status.NOT_FINITE: "The objective or its slope is not finite. Check that the parameters' "
    "constraints keep every distribution's arguments valid, and that no density overflows.",
    Status.STALLED: "Stalled: no step improves the objective, but this may fall short of the "
    "maximum.",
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
    "Stalled: two components are identical, which is a saddle and no maximum. Give them different "
    "starting values, or use more starts or fewer components."
)


@np.errstate(all="ignore")
def reason(problem: Problem, solution: Solution, settings: Settings) -> str:
    status, last = Status(int(solution.status)), solution.last
    assert last is not None
    if status == Status.COLLAPSED:
        return _collapse(problem, last)
    if status == Status.NOT_FINITE:
        return _failure(problem, last.trial, status)
    details = _doubts(solution.starts)
    if status == Status.STALLED:
        details.insert(0, _stall(problem, last.point))
    if status == Status.OUT_OF_STEPS:
        details.insert(0, _slowness(problem, solution, last.point, settings))
    return " ".join([REASONS[status], *details])


def _doubts(starts: Starts) -> list[str]:
    count, agreeing, doubts = len(starts.objective), int(starts.num_agreeing), []
    if starts.set_aside:
        doubts.append(
            "A higher but degenerate maximum was set aside, such as a spread on too few distinct "
            "rows, or a weight that a sparse prior draws to 0."
        )
    if agreeing < min(AGREEMENT, count / 2):
        which = f"Only {agreeing}" if agreeing else "It was found by repairing another: none"
        doubts.append(
            f"{which} of {count} starts reached this optimum, so there may be a higher one. Try "
            "other keys, or raise `num_starts`."
        )
    return doubts


def _named(space: Space, marks: Any) -> str:
    """The parameters that have a marked coordinate."""
    marked = space.coordinates.split(marks) if len(marks) else {}
    return " and ".join(repr(name) for name, own in marked.items() if own.any())


def _stall(problem: Problem, point: Point) -> str:
    if point.health.lost_digits:
        if float_type() == np.float32:
            return (
                "The densities have lost their digits in float32. Fit in float64, which under a "
                "transformation needs `jax.enable_x64(True)` around it."
            )
        return (
            "The densities have lost their digits, as when a count or a parameter is vast. Rescale "
            "the data, or bound the parameter."
        )
    if has_blurred_covariates(problem, point.health.is_flat):
        remedy = ", or fit in float64" * (float_type() == np.float32)
        return (
            "Some covariates are too nearly dependent for the precision, as powers of a calendar "
            f"year can be. Centre them{remedy}."
        )
    for site in (term.site for term in problem.plan.terms):
        if graph.variables(support_of(site), "param"):
            return (
                f"The support of {site.name!r} ends at a parameter. Constrain that parameter so "
                "that the support holds the data."
            )
    if point.health.at_kink or point.kinked.any():
        names = _named(Space.of(problem), point.kinked) or "a parameter"
        return f"The objective has a kink in {names}, as from a Laplace density. Smooth it."
    return (
        "Its slope is not zero, so here it has a jump or a kink, overflows, or is badly scaled. "
        "Smooth any `where` or `abs` of a parameter, and centre any covariate that lies far from 0."
    )


def _slowness(problem: Problem, solution: Solution, point: Point, settings: Settings) -> str:
    steps = int(solution.num_steps)
    if not settings.accelerate or steps < FINISH_STEPS:
        return "Raise `max_steps`" + ("." if settings.accelerate else ", or let it `accelerate`.")
    if unsupported := _unsupported(problem, point):
        return unsupported
    gain = float(solution.objective - solution.history[steps // 2])
    rise = f"The objective rose by {gain:.2g} in the last {steps - steps // 2} steps"
    if gain < LEAST_GAIN:
        return (
            f"{rise}, so the data barely determine some parameters. Use fewer components or a "
            "prior, or accept the value with a larger `tol`."
        )
    return f"{rise}. Go on from `init_params=fit.params`, or raise `max_steps`."


def _which(term: Term, place: dict[Axis, Any]) -> str:
    latents = (z for z in term.factor.placed.latents if latent_axis(z) in place)
    which = " and ".join(f"component {place[latent_axis(z)]} of {z.name!r}" for z in latents)
    return f"At site {term.site.name!r}" + f", in {which}" * bool(which)


def _unsupported(problem: Problem, point: Point) -> str:
    rows = point.health.rows
    marks = Support(problem, point.params).shortfall(rows).is_unsupported
    places = (
        (each.terms[-1], dict(zip(each.sizes, index, strict=True)))
        for each in problem.plan.components
        for index in np.ndindex(*each.sizes.values())
    )
    for (term, place), count, is_unsupported in zip(places, rows.min(0), marks, strict=True):
        if is_unsupported:
            return (
                f"{_which(term, place)}: The component has collapsed onto {count:.2g} rows, too "
                f"few to support its spread. {_HOLD_OPEN}"
            )
    return ""


def _collapse(problem: Problem, last: State) -> str:
    space = Space.of(problem)
    if last.point.x.size and (names := _named(space, unbounded(space, last.point))):
        priors = problem.plan.description.priors
        if any(repr(prior.name) in names for prior in priors):
            return _unbounded(names)
        return f"At the boundary of {names}: {REASONS[Status.COLLAPSED]}"
    if last.status != Status.COLLAPSED:
        return _unsupported(problem, last.point)
    return _failure(problem, last.trial, Status.COLLAPSED)


def _unbounded(names: str) -> str:
    return (
        f"The objective is unbounded at the boundary of {names}, and the fit collapsed onto it. "
        "Give its prior concentrations of at least 1, or use `EM(model, jacobian=True)`."
    )


def _failure(problem: Problem, trial: Params, status: Status) -> str:
    collapsed, broken, priors = jax.device_get(_inspect(problem.padded, trial))
    for prior, density in zip(problem.plan.description.priors, priors, strict=True):
        if is_log_zero(-density).any():
            return _unbounded(repr(prior.name))
    for term, table in zip(problem.plan.terms, collapsed, strict=True):
        if status == Status.COLLAPSED and table is not None and table.values.any():
            place = dict(zip(table.axes, np.argwhere(table.values)[0], strict=True))
            return f"{_which(term, place)}: {REASONS[status]}"
    sites = sorted(
        {repr(t.site.name) for t, bad in zip(problem.plan.terms, broken, strict=True) if bad}
    )
    return REASONS[status] + (f" It is NaN at site {', '.join(sites)}." if sites else "")
