"""Run the EM step for the steering: compiled, for each start, on cores or batches if need be."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxem.algorithm import Step, e_step, em_step, m_step
from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Expectations
from jaxem.passes.batches import Batches
from jaxem.passes.cores import on_cores, useful_cores
from jaxem.passes.posterior import Seeds
from jaxem.passes.problem import Problem
from jaxem.support.arrays import under_transform
from jaxem.support.compiling import compiled
from jaxem.support.steering import Packed, each, on_host, take


@compiled()
def _em_step(problem: Problem, seeds: Seeds | None, params: Packed) -> Packed:
    return Packed.of(em_step(problem, params.unpack(), seeds))


_e_step = compiled()(e_step)


@compiled(work=lambda problem, params, _: 100 * problem.coordinates.size)
def _m_step(problem: Problem, params: Packed, expectations: Expectations) -> Packed:
    return Packed.of(m_step(problem, params.unpack(), expectations))


@dataclass(frozen=True)
class Stepper:
    problem: Problem
    """With `batches`, the one that stands for them all in the M-step."""
    seeds: Callable[[Any], Seeds | None] = lambda start: None
    batches: Batches | None = None

    def __call__(self, params: Params, running: Any) -> Step:
        """The step of each start. That of one which is not `running` means nothing."""
        if not np.ndim(running):
            return on_host(self._one(Packed.of(params), 0)).unpack()
        packed = Packed.of(params, running.shape)
        if under_transform():
            return each(lambda i: self._one(take(packed, i), i), len(running)).unpack()
        # All are sent before any is waited for.
        starts = np.flatnonzero(running)
        steps = [self._one(Packed(packed.vector[i], packed.layout), i) for i in starts]
        vectors = np.stack([np.asarray(step.vector) for step in steps])
        return Packed(vectors[running.cumsum() - 1], steps[0].layout).unpack()

    def _one(self, params: Packed, start: Any) -> Packed:
        problem, seeds = self.problem, self.seeds(start)
        if self.batches:
            return _m_step(problem, params, self.batches.total(_e_step, params.unpack()))
        if seeds is None and useful_cores(problem) > 1:
            return _m_step(problem, params, on_cores(_e_step, problem, params.unpack()))
        return _em_step(problem, seeds, params)
