"""`jax.jit`, sparing the optimiser where a job is so small that compiling is all of its time."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxem.support.arrays import under_transform

Function = TypeVar("Function", bound=Callable[..., Any])

SMALL_WORK = 50_000
"""Up to this many numbers a pass, a whole fit runs in less time than optimising its code takes."""


def compiled(
    *static: int, work: Callable[..., int] = lambda problem, *_: problem.work
) -> Callable[[Function], Function]:
    """Compile a function with these static arguments. `work` sizes up a call from its arguments."""

    def decorate(function: Function) -> Function:
        thorough = jax.jit(function, static_argnums=static)
        options = {"xla_backend_optimization_level": 0}
        quick = jax.jit(function, static_argnums=static, compiler_options=options)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            is_small = not under_transform() and work(*args) <= SMALL_WORK
            return (quick if is_small else thorough)(*args)

        return cast(Function, call)

    return decorate
