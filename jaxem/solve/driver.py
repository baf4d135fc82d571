"""A whole fit, from declared values to the winning run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxem.mstep.coordinates import Params
from jaxem.passes import queries
from jaxem.passes.batches import Batches
from jaxem.passes.blocks import shard
from jaxem.passes.cores import sweep_on_cores, useful_cores
from jaxem.passes.posterior import Seeds, sweep
from jaxem.passes.problem import Problem
from jaxem.solve.ascent import Settings
from jaxem.solve.information import at_optimum
from jaxem.solve.loop import Run, Watch, array_module, climb, from_host, on_device, unwatched
from jaxem.solve.point import assess
from jaxem.solve.search import TRACK, default_starts, search, subsample
from jaxem.solve.starts import interior
from jaxem.solve.status import Status
from jaxem.support.arrays import under_transform
from jaxem.support.compiling import compiled


class Options(NamedTuple):
    num_starts: int | None
    settings: Settings
    mesh: Any


class Start(NamedTuple):
    first: Params
    declared: Params


class Starts(NamedTuple):
    """What became of each start. On large data these are values on the subsample."""

    history: Array
    """The objective over each start's first steps, its last value repeated."""
    objective: Array
    sound: Any


class Solution(NamedTuple):
    params: Params
    log_likelihood: Array
    objective: Array
    history: Array
    num_steps: Any
    num_passes: Any
    starts: Starts
    status: Any
    last_trial: Params


def _solve(
    problem: Problem,
    sample_of: Callable[[], Problem],
    key: Array,
    start: Start,
    options: Options,
    watch: Watch,
    batches: Batches | None = None,
) -> Solution:
    def finish(params: Params, seeds: Seeds | None = None) -> Run:
        length = options.settings.max_steps + 1
        if batches:
            stretch = from_host(lambda _, trial: batches.sweep(trial))
        elif useful_cores(shared) > 1 and seeds is None:
            stretch = from_host(sweep_on_cores)
        else:
            stretch = on_device
        own = seeds if shared is problem else None
        return climb(shared, params, options.settings, length, own, watch, stretch)

    shared = problem if options.mesh is None else shard(problem, options.mesh)
    first, declared = (interior(problem, params, np.False_) for params in start)
    sample = problem if options.num_starts == 1 else sample_of()
    count = options.num_starts or default_starts(sample)
    if count == 1:
        return _solution(finish(jax.tree.map(array_module().asarray, first)))
    run, outcomes = search(
        sample, sample is problem, key, first, declared, count, options.settings, finish, watch
    )
    return _solution(run, Starts(outcomes.history, outcomes.objective, outcomes.grade == 0))


def _solution(run: Run, starts: Starts | None = None) -> Solution:
    (state, history), point = run, run.state.point
    sound = array_module().asarray(state.status)[None] <= Status.OUT_OF_STEPS
    starts = starts or Starts(history[None, :TRACK], history[-1:], sound)
    values = point.params, point.log_likelihood, point.objective
    return Solution(*values, history, state.steps, state.passes, starts, state.status, state.trial)


def standing(problem: Problem, params: Params) -> Solution:
    """The solution that takes no step."""
    log_likelihood, objective = queries.evaluate(problem, params, under_transform())
    history = array_module().asarray(objective)[None]
    return Solution(
        params=params,
        log_likelihood=log_likelihood,
        objective=objective,
        history=history,
        num_steps=np.int32(0),
        num_passes=np.int32(1),
        starts=Starts(history[None], history, np.ones(1, bool)),
        status=np.int32(Status.OUT_OF_STEPS),
        last_trial=params,
    )


@compiled(3)
def solve_reweighted(
    problem: Problem, start: Params, weights: Array, settings: Settings
) -> Solution:
    problem = queries.reweighted(problem, weights)
    state, _ = climb(problem, interior(problem, start, np.True_), settings, 1)
    return _solution(Run(state, state.point.objective[None]))


def solve(problem: Problem, key: Array, start: Start, options: Options, watch: Watch) -> Solution:
    if under_transform():
        return _solve_traced(problem, key, start, options)
    return _solve(problem, lambda: subsample(problem, key), key, start, options, watch)


@compiled(3)
def _solve_traced(problem: Problem, key: Array, start: Start, options: Options) -> Solution:
    fixed, start = lax.stop_gradient((problem, start))
    found = _solve(fixed, lambda: subsample(fixed, key), key, start, options, unwatched)
    params, log_likelihood, objective = at_optimum(problem, found[:3], options.settings.tol)
    return found._replace(params=params, log_likelihood=log_likelihood, objective=objective)


def solve_batches(
    batches: Batches, key: Array, start: Start, options: Options, watch: Watch
) -> Solution:
    def sample_of() -> Problem:
        return subsample(replace(batches.sample()), key)  # a copy, never taken for the whole data

    options = options._replace(mesh=None)
    return _solve(batches.bound.problem, sample_of, key, start, options, watch, batches)


@compiled()
def single_step(problem: Problem, params: Params) -> tuple[Params, Array]:
    """One plain EM step, and minus the objective before it."""
    if all(update.method != "rows" for update in problem.plan.updates.values()):
        point = assess(problem, params, sweep(problem, params))
        return point.proposal, -point.objective
    # A numerical step on the rows can overshoot, so it is checked and shortened.
    run = climb(problem, params, Settings(False, 1, 0.0), 2)
    return run.state.point.params, -run.history[0]
