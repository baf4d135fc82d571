"""`jax.jit` with a bounded cache, and with as little compiling as a small job allows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np

from jaxem.support.arrays import float_type, is_key, under_transform
from jaxem.support.interpreter import OPERATIONS, equations, interpret

Function = TypeVar("Function", bound=Callable[..., Any])

SMALL_WORK = 50_000
"""Up to this many numbers a pass, a whole fit runs in less time than optimising its code takes."""
LARGEST_INTERPRETED = 2**16
"""NumPy goes through arrays of this size about as fast as compiled code."""
MEAN_INTERPRETED = 2**12
"""Among very many small results, as from hundreds of sites, a few large ones cost little."""
MOST_COMPILED = 64
"""How many compiled functions are kept. Each holds megabytes, and a hundred memory maps or more."""

# Compile time follows the number of kernels, and moving constants out of a loop makes more of them.
_QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion",
}
# Folding a constant as large as the data is far slower than computing it.
_ONCE = {"xla_disable_hlo_passes": "constant_folding"}
_OPTIONS: dict[str, dict[str, Any]] = {"quick": _QUICK, "once": _ONCE, "full": {}}


class _Job(NamedTuple):
    """A function with all that decides its compiled code."""

    function: Callable[..., Any]
    static: tuple[tuple[int, Any], ...]
    structure: Any
    kinds: tuple[Any, ...]
    precision: np.dtype

    @staticmethod
    def of(function: Any, static: tuple[int, ...], args: Any) -> tuple["_Job", list[Any]]:
        leaves, structure = jax.tree.flatten([a for i, a in enumerate(args) if i not in static])
        kinds = tuple((a.shape, a.dtype) if hasattr(a, "dtype") else type(a) for a in leaves)
        fixed = tuple((i, args[i]) for i in static)
        return _Job(function, fixed, structure, kinds, float_type()), leaves

    def jit(self, **options: Any) -> Any:
        """JAX frees what it compiled for a function once that is gone, so each job has its own."""

        def on_leaves(*leaves: Any) -> Any:
            args = self.structure.unflatten(leaves)
            for position, value in self.static:
                args.insert(position, value)
            return self.function(*args)

        on_leaves.__name__ = self.function.__name__
        return jax.jit(on_leaves, compiler_options=options)


@functools.lru_cache(maxsize=MOST_COMPILED)
def _compiled(job: _Job, manner: str) -> Any:
    return job.jit(**_OPTIONS[manner])


@functools.lru_cache(maxsize=4 * MOST_COMPILED)
def _trace(job: _Job) -> tuple[Any, Any, bool]:
    """The jaxpr, or None if NumPy cannot run it; the results' structure; whether it is small."""
    examples = (jax.ShapeDtypeStruct(*k) if isinstance(k, tuple) else k() for k in job.kinds)
    closed, results = jax.make_jaxpr(job.jit(), return_shape=True)(*examples)
    steps = list(equations(closed))
    sizes = [each.aval.size for step in steps for each in (*step.invars, *step.outvars)]
    # An empty array has no maximum in NumPy.
    is_known = all(sizes) and all(step.primitive.name in OPERATIONS for step in steps)
    made = sum(each.aval.size for step in steps for each in step.outvars)
    is_small = max(sizes, default=0) <= LARGEST_INTERPRETED or made <= MEAN_INTERPRETED * len(steps)
    return closed if is_known else None, jax.tree.structure(results), is_small


def compiled(
    *static: int, work: Callable[..., int] = lambda problem, *_: problem.work
) -> Callable[[Function], Function]:
    """Compile a function with these static arguments. `work` sizes up a call from its arguments."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            job, leaves = _Job.of(function, static, args)
            is_small = not under_transform() and work(*args) <= SMALL_WORK
            return _compiled(job, "quick" if is_small else "full")(*leaves)

        return cast(Function, call)

    return decorate


def compiled_if_large(*static: int) -> Callable[[Function], Function]:
    """For a function that is called once a fit: NumPy runs it, if it is small and plain."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            job, leaves = _Job.of(function, static, args)
            if under_transform() or any(map(is_key, leaves)):
                return _compiled(job, "full")(*leaves)
            closed, structure, is_small = _trace(job)
            if closed is None or not is_small:
                return _compiled(job, "quick" if is_small else "once")(*leaves)
            with np.errstate(all="ignore"):
                return structure.unflatten(interpret(closed, leaves))

        return cast(Function, call)

    return decorate
