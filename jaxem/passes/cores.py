"""One pass shared among the CPU's cores, which XLA leaves idle on cache-sized blocks."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np

from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Expectations
from jaxem.passes.problem import Problem
from jaxem.support.arrays import float_type, precision, under_transform
from jaxem.support.steering import on_host

WORK_PER_CORE = 1_000_000
"""About a millisecond, which repays a visit to the host."""
MAX_CORES = 16
HANDING_OVER = 8
"""The work of that for each statistic."""


def num_cores() -> int:
    """Those that this process may run on. Only Linux can narrow them."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def useful_cores(problem: Problem) -> int:
    is_direct = not under_transform() and problem.mesh is None and jax.default_backend() == "cpu"
    undivided = (i for i in range(len(problem.plan.parts)) if not problem.is_divided(i))
    if not is_direct or sum(map(problem.work_in, undivided)) > WORK_PER_CORE / 100:
        return 1
    # Each share makes all the statistics, and hands them over.
    least = max(WORK_PER_CORE, HANDING_OVER * sum(t.num_statistics for t in problem.plan.terms))
    return max(1, min(num_cores(), MAX_CORES, problem.work // least))


EStep = Callable[[Problem, Params], Expectations]


def on_cores(e_step: EStep, problem: Problem, params: Params) -> Expectations:
    cores, dtype = useful_cores(problem), float_type()

    def share(index: int) -> Expectations:
        with precision(dtype):  # each thread has its own setting
            own = replace(problem, shares=cores, share=np.int32(index))
            return on_host(e_step(own, params))

    with ThreadPoolExecutor(cores) as pool:
        return jax.tree.map(lambda *parts: sum(parts), *pool.map(share, range(cores)))
