"""A whole fit, from declared values to the winning run."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxem.mstep.coordinates import Params
from jaxem.passes import queries
from jaxem.passes.batches import Batches
from jaxem.passes.blocks import on_mesh
from jaxem.passes.problem import Problem
from jaxem.solve.advance import State
from jaxem.solve.climb import Run, Watch, begin, climb, resumed
from jaxem.solve.findings import TRACK, Starts
from jaxem.solve.information import at_optimum
from jaxem.solve.point import Space
from jaxem.solve.resolution import has_blurred_covariates
from jaxem.solve.search import default_lanes
from jaxem.solve.starts import interior
from jaxem.solve.status import Status
from jaxem.solve.stepping import Stepper
from jaxem.solve.stopping import Settings
from jaxem.solve.subsample import Sample, sample_of_batches, subsample
from jaxem.solve.support import Support, with_ties
from jaxem.solve.twins import is_on_saddle
from jaxem.solve.winner import Contest
from jaxem.support.arrays import under_transform
from jaxem.support.compiling import compiled
from jaxem.support.steering import on_host, possibly, select, xp


class Options(NamedTuple):
    num_starts: int | None
    settings: Settings
    mesh: Any
    has_free_search: bool


class Start(NamedTuple):
    given: Params
    declared: Params


class Solution(NamedTuple):
    params: Params
    log_likelihood: Array
    objective: Array
    history: Array
    num_steps: Any
    num_passes: Any
    starts: Starts
    status: Any
    last: State | None = None


def unwatched(objective: Any, passes: int) -> None:
    pass


@np.errstate(all="ignore")  # a trial may be NaN or infinite, and is then rejected
def _solve(
    problem: Problem,
    key: Array,
    start: Start,
    options: Options,
    watch: Watch,
    batches: Batches | None = None,
) -> Solution:
    settings, room, key = options.settings, options.settings.max_steps + 1, _words(key)
    problem = with_ties(problem) if under_transform() else problem
    given, declared = (interior(problem, params) for params in start)
    support, has_ties = Support(problem, given), bool(batches) or under_transform()

    stepper = Stepper(problem, batches=batches) if batches else Stepper(problem.padded)
    if options.mesh and not batches:
        stepper = Stepper(on_mesh(problem.padded, options.mesh))
    if (options.num_starts or default_lanes(problem)) == 1:
        return _solution(_run(stepper, given, settings, room, watch), room, support, has_ties)

    # A closed form forgets where it began, so a bad value given for one should not reach the seeds.
    updates = problem.plan.updates
    origin = {name: (declared if updates[name].closed_form else given)[name] for name in updates}
    problem = problem if has_ties else with_ties(problem)
    held = sample_of_batches(batches, key) if batches else Sample(problem)
    contest = Contest(problem, key, origin, settings, support, watch)
    run, starts, own = contest.winner(held, given, options.num_starts, options.has_free_search)
    stepper = stepper if own is None or options.mesh or under_transform() else own
    if batches and batches.cluster.size > 1:
        run, starts = batches.cluster.agreed(on_host((run, starts)))
    run = resumed(run._replace(history=run.history_of(room)), settings)
    run = climb(stepper, Space.of(problem), run, settings, watch)
    return _solution(run, room, support, has_ties or stepper is own)._replace(starts=starts)


def _words(key: Array) -> Any:
    return on_host(jax.random.key_data(key))


def _run(
    stepper: Stepper, params: Params, settings: Settings, room: int, watch: Watch = unwatched
) -> Run:
    # A set number of textbook steps needs no coordinates and no slopes.
    has_slopes = settings.accelerate or settings.tol or stepper.problem.plan.groups.numerical
    space = Space.of(stepper.problem, bool(has_slopes))
    return climb(stepper, space, begin(space, params, room), settings, watch)


def _solution(run: Run, room: int, support: Support, has_ties: bool) -> Solution:
    """Unless it `has_ties`, the run's passes took no notice of rows that are the same."""
    state, point, history = run.state, run.state.point, run.history_of(room)
    has_rested = (state.status == Status.CONVERGED) | (state.status == Status.STALLED)
    if not has_ties and has_rested:
        rows = support.among_ties(point.health.rows, point.params)
        point = point._replace(health=point.health._replace(rows=rows))
    is_unsupported = support.shortfall(point.health.rows).is_unsupported.any()
    status = select(has_rested & is_unsupported, np.int32(Status.COLLAPSED), state.status)
    if possibly(has_converged := xp.asarray(status == Status.CONVERGED)):
        is_blurred = has_converged & has_blurred_covariates(support.problem, point.health.is_flat)
        status = select(is_blurred, np.int32(Status.STALLED), status)
    is_sound = xp.asarray(status <= Status.OUT_OF_STEPS)
    return Solution(
        params=point.params,
        log_likelihood=point.log_likelihood,
        objective=point.objective,
        history=history,
        num_steps=state.steps,
        num_passes=state.passes,
        starts=Starts(history[None, :TRACK], point.objective[None], is_sound[None]),
        status=status,
        last=state._replace(point=point),
    )


def solve(problem: Problem, key: Array, start: Start, options: Options, watch: Watch) -> Solution:
    if under_transform():
        return _solve_traced(problem, key, start, options)
    return _solve(problem, key, start, options, watch)


@compiled(3)
def _solve_traced(problem: Problem, key: Array, start: Start, options: Options) -> Solution:
    fixed, start = lax.stop_gradient((problem, start))
    found = _solve(fixed, key, start, options, unwatched)
    params, log_likelihood, objective = at_optimum(problem, found[:3], options.settings.tol)
    return found._replace(params=params, log_likelihood=log_likelihood, objective=objective)


def solve_batches(
    batches: Batches, key: Array, start: Start, options: Options, watch: Watch
) -> Solution:
    return _solve(batches.bound.problem, key, start, options, watch, batches)


def solve_reweighted(
    problem: Problem, start: Params, weights: Array, settings: Settings
) -> Solution:
    laid_out = replace(with_ties(problem), stacks=problem.padded.stacks)
    return _solve_reweighted(laid_out, start, weights, settings)


@compiled(3)
def _solve_reweighted(
    problem: Problem, start: Params, weights: Array, settings: Settings
) -> Solution:
    problem = queries.reweighted(problem, weights)
    start = interior(problem, start, 1 / problem.sample_size)
    return _solution(_run(Stepper(problem), start, settings, 1), 1, Support(problem, start), True)


def standing(problem: Problem, params: Params) -> Solution:
    """The solution that takes no step."""
    log_likelihood, objective = queries.evaluate(problem.padded, params, under_transform())
    history = xp.asarray(objective)[None]
    return Solution(
        params=params,
        log_likelihood=log_likelihood,
        objective=objective,
        history=history,
        num_steps=np.int32(0),
        num_passes=np.int32(1),
        starts=Starts(history[None], history, np.ones(1, bool)),
        status=np.int32(Status.OUT_OF_STEPS),
    )


@np.errstate(all="ignore")
def single_step(problem: Problem, params: Params) -> tuple[Params, Array]:
    """One plain EM step, and minus the objective before it."""
    stepper = Stepper(problem.padded)
    if not problem.plan.groups.checked:
        step = stepper(params, np.True_)
        return step.params, -step.objective
    # A numerical step on the rows can overshoot, so it is checked and shortened.
    run = _run(stepper, params, Settings(accelerate=False, max_steps=1, tol=0.0), 2)
    return run.state.point.params, -run.history[0]


@np.errstate(all="ignore")
def ended_on_saddle(problem: Problem, params: Params, key: Array) -> bool:
    return bool(is_on_saddle(subsample(Sample(problem), _words(key)).problem, params))
