"""Run one start to its end: compiled stretches of passes, with the host in between if it can be."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.mstep.coordinates import Params
from jaxem.passes.plan import Plan
from jaxem.passes.posterior import Seeds, Sums, sweep
from jaxem.passes.problem import Problem
from jaxem.solve.ascent import RECENT, Settings, State, advance, begin
from jaxem.solve.status import RUNNING
from jaxem.support.arrays import float_type, under_transform
from jaxem.support.compiling import compiled

T = TypeVar("T")

WORK_BETWEEN_VISITS = 2e8
"""About a fifth of a second, so that progress shows and Ctrl-C is heard."""


def array_module() -> Any:
    """Steering is done in NumPy, which compiles nothing, unless the caller is tracing."""
    return jnp if under_transform() else np


def repeat(condition: Callable[[T], Any], body: Callable[[T], T], value: T) -> T:
    if under_transform():
        return lax.while_loop(condition, body, value)
    while condition(value):
        value = body(value)
    return value


Watch = Callable[[State, int], None]
"""Is shown the state, and the number of new passes, after each stretch."""


def unwatched(state: State, passes: int) -> None:
    pass


class Run(NamedTuple):
    state: State
    history: Array
    """The objective at the start and after each step, then its last value repeated."""


@compiled()
def on_device(
    problem: Problem, seeds: Seeds | None, state: State, settings: Settings, passes: Any
) -> State:
    until = state.passes + passes
    return lax.while_loop(
        lambda state: (state.status == RUNNING) & (state.passes < until),
        lambda state: advance(problem, state, sweep(problem, state.trial, seeds), settings),
        state,
    )


_advance = compiled(work=lambda problem, state, *_: 100 * state.direction.size)(advance)


def from_host(sweep_rows: Callable[[Problem, Params], Sums]) -> Callable[..., State]:
    """In place of `on_device`, for a pass that the host puts together from parts."""

    def one_pass(problem: Problem, _: Any, state: State, settings: Settings, passes: Any) -> State:
        return _advance(problem, state, sweep_rows(problem, jax.device_get(state.trial)), settings)

    return one_pass


def coordinate_count(problem: Problem) -> int:
    if problem.plan not in _SIZES:
        _SIZES[problem.plan] = jax.eval_shape(lambda p: jnp.zeros(p.coordinates.size), problem).size
    return _SIZES[problem.plan]


_SIZES: "weakref.WeakKeyDictionary[Plan, int]" = weakref.WeakKeyDictionary()


def climb(
    problem: Problem,
    params: Params,
    settings: Settings,
    length: int,
    seeds: Seeds | None = None,
    watch: Watch = unwatched,
    stretch: Callable[..., State] = on_device,
) -> Run:
    """Iterate from `params` until the state stops. The history keeps `length` values."""
    xp = array_module()
    passes = np.int32(np.clip(WORK_BETWEEN_VISITS // problem.work, 1, RECENT))
    kinds = np.bool_, np.int32, float_type()
    settings = Settings(
        *(xp.asarray(value, kind) for value, kind in zip(settings, kinds, strict=True))
    )
    times = np.arange(length)

    def visit(run: Run) -> Run:
        state = stretch(problem, seeds, run.state, settings, passes)
        if xp is np:
            watch(state, int(state.passes) - int(run.state.passes))
        before, after = xp.asarray(run.state.steps), xp.asarray(state.steps)
        latest = xp.asarray(state.recent)[xp.minimum(times, after) % RECENT]
        return Run(state, xp.where(times > before, latest, run.history))

    start = Run(begin(coordinate_count(problem), params), np.zeros(length, float_type()))  # type: ignore[arg-type]
    return repeat(lambda run: xp.asarray(run.state.status) == RUNNING, visit, start)
