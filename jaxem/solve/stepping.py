"""Run the EM step for the steering: compiled, for each start, on cores or batches if need be."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxem.algorithm import Step, e_step, em_step, m_step
from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Expectations
from jaxem.passes.batches import Batches
from jaxem.passes.cores import on_cores, useful_cores
from jaxem.passes.posterior import Seeds
from jaxem.passes.problem import Problem
from jaxem.support.arrays import under_transform
from jaxem.support.compiling import compiled
from jaxem.support.steering import Packed, on_host, take


@compiled()
def _em_step(problem: Problem, params: Packed) -> Packed:
    return Packed.of(em_step(problem, params.unpack()))


@compiled()
def _em_steps(
    problem: Problem, seeds: Seeds | None, params: Packed, starts: Any, count: Any
) -> Packed:
    """For the first `count` of these `starts`, in turn."""

    @jax.jit  # so that it is traced once
    def step_of(start: Any) -> Packed:
        own, own_seeds = jax.tree.map(
            lambda a: lax.dynamic_index_in_dim(a, start, 0, False), (params, seeds)
        )
        return Packed.of(em_step(problem, own.unpack(), own_seeds))

    def add(number: Any, vectors: Any) -> Any:
        start = starts[number]
        return lax.dynamic_update_index_in_dim(vectors, step_of(start).vector, start, 0)

    like = jax.eval_shape(step_of, starts[0])
    empty = jnp.zeros((len(params.vector), *like.vector.shape), like.vector.dtype)
    return Packed(lax.fori_loop(0, count, add, empty), like.layout)


_nested_em_step, _e_step = compiled()(em_step), compiled()(e_step)


@compiled(work=lambda problem, params, _: 100 * problem.coordinates.size)
def _m_step(problem: Problem, params: Packed, expectations: Expectations) -> Packed:
    return Packed.of(m_step(problem, params.unpack(), expectations))


@dataclass(frozen=True)
class Stepper:
    problem: Problem
    """With `batches`, the one that stands for them all in the M-step."""
    lanes: int = 0
    """If not 0, the number of starts that its compiled code has room for."""
    seeds: Seeds | None = None
    """With a first axis over the lanes, if there are any."""
    batches: Batches | None = None

    @property
    def is_one_call(self) -> bool:
        """Whether it takes a single start, by code that can stand in a compiled loop."""
        return not (self.lanes or self.batches) and useful_cores(self.problem) == 1

    def of_start(self, start: Any) -> "Stepper":
        return Stepper(self.problem, seeds=take(self.seeds, start))

    def __call__(self, params: Params, running: Any) -> Step:
        """The step of each start. That of one which is not `running` means nothing."""
        if self.is_one_call and under_transform():
            return _nested_em_step(self.problem, params, self.seeds)
        problem, packed = self.problem, Packed.of(params, running.shape)
        if self.lanes:
            step = self._in_lanes(packed, running)
        elif self.is_one_call:
            step = _em_step(problem, packed)
        elif self.batches:
            step = _m_step(problem, packed, self.batches.total(_e_step, params))
        else:
            step = _m_step(problem, packed, on_cores(_e_step, problem, params))
        return Packed(on_host(step.vector), step.layout).unpack()

    def _in_lanes(self, params: Packed, running: Any) -> Packed:
        """Fewer starts, or a single one, use the same code and leave the other lanes idle."""
        flat = running.reshape(-1)
        lanes = np.arange(self.lanes) % flat.size
        params = Packed(params.vector.reshape(flat.size, -1)[lanes], params.layout)
        starts = np.argsort(~flat, stable=True)[lanes].astype(np.uint32)
        steps = _em_steps(self.problem, self.seeds, params, starts, flat.sum())
        return Packed(on_host(steps.vector)[: flat.size].reshape(*running.shape, -1), steps.layout)
