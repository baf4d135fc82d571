"""One pass shared among the CPU's cores, which XLA leaves idle on cache-sized blocks."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np

from jaxem.mstep.coordinates import Params
from jaxem.passes.posterior import Sums, sweep
from jaxem.passes.problem import Problem
from jaxem.support.arrays import float_type, precision, under_transform

WORK_PER_CORE = 1_000_000
"""About a millisecond, which repays a visit to the host."""
MAX_CORES = 16
WIDE = 64
"""With this many statistics a row, a pass is mostly matrix products, which XLA shares itself."""

_sweep = jax.jit(sweep)


def useful_cores(problem: Problem) -> int:
    on_host = not under_transform() and problem.mesh is None and jax.default_backend() == "cpu"
    wide = any(t.has_fast_form and t.width(True) >= WIDE * t.steps for t in problem.plan.terms)
    undivided = (i for i, part in enumerate(problem.plan.parts) if not part.is_divisible)
    if not on_host or wide or sum(map(problem.work_in, undivided)) > WORK_PER_CORE / 100:
        return 1
    return max(1, min(os.cpu_count() or 1, MAX_CORES, problem.work // WORK_PER_CORE))


def sweep_on_cores(problem: Problem, params: Params) -> Sums:
    cores, dtype = useful_cores(problem), float_type()

    def share(index: int) -> Sums:
        with precision(dtype):  # each thread has its own setting
            own = replace(problem, shares=cores, share=np.int32(index))
            return jax.device_get(_sweep(own, params))

    with ThreadPoolExecutor(cores) as pool:
        return jax.tree.map(lambda *parts: sum(parts), *pool.map(share, range(cores)))
