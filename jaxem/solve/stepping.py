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
from jaxem.support.tables import Table

STEERING_WORK = 100
"""About how many numbers an M-step, or a turn of the loop, computes for each coordinate."""


def turn_work(problem: Problem) -> int:
    """Of a pass and its steering in NumPy, which goes over its arrays about four times as often."""
    return problem.work + 4 * STEERING_WORK * problem.coordinates.size


@compiled()
def _em_step(problem: Problem, params: Packed) -> Packed:
    return Packed.of(em_step(problem, params.unpack()))


@compiled()
def _em_steps(
    problem: Problem, seeds: Seeds | None, params: Packed, starts: Any, count: Any
) -> tuple[Packed, Any]:
    """For the first `count` of these `starts`, in turn; and the memberships of the last."""

    @jax.jit  # so that it is traced once
    def step_of(start: Any) -> tuple[Packed, Any]:
        own, own_seeds = jax.tree.map(
            lambda a: lax.dynamic_index_in_dim(a, start, 0, False), (params, seeds)
        )
        expectations = e_step(problem, own := own.unpack(), own_seeds)
        return Packed.of(m_step(problem, own, expectations)), expectations.memberships

    def add(number: Any, carry: Any) -> Any:
        step, read = step_of(starts[number])
        return lax.dynamic_update_index_in_dim(carry[0], step.vector, starts[number], 0), read

    like, read = jax.tree.map(jnp.zeros_like, jax.eval_shape(step_of, starts[0]))
    empty = jnp.zeros((len(params.vector), *like.vector.shape), like.vector.dtype)
    vectors, read = lax.fori_loop(0, count, add, (empty, read))
    return Packed(vectors, like.layout), read


_nested_em_step, _e_step = compiled()(em_step), compiled()(e_step)


@compiled(work=lambda problem, params, _: STEERING_WORK * problem.coordinates.size)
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
            step = self._in_lanes(packed, running)[0]
        elif self.is_one_call:
            step = _em_step(problem, packed)
        elif self.batches:
            step = _m_step(problem, packed, self.batches.total(_e_step, params))
        else:
            step = _m_step(problem, packed, on_cores(_e_step, problem, params))
        return Packed(on_host(step.vector), step.layout).unpack()

    def memberships(self, params: Params) -> list[Table]:
        """At one start's parameters, if the seeds are `READ`."""
        if under_transform():
            return _e_step(self.problem, params, take(self.seeds, 0)).memberships
        return on_host(self._in_lanes(Packed.of(params), np.True_)[1])

    def _in_lanes(self, params: Packed, running: Any) -> tuple[Packed, Any]:
        """Fewer starts, or a single one, use the same code and leave the other lanes idle."""
        flat = running.reshape(-1)
        lanes = np.arange(self.lanes) % flat.size
        params = Packed(params.vector.reshape(flat.size, -1)[lanes], params.layout)
        starts = np.argsort(~flat, stable=True)[lanes].astype(np.uint32)
        steps, read = _em_steps(self.problem, self.seeds, params, starts, flat.sum())
        vectors = on_host(steps.vector)[: flat.size].reshape(*running.shape, -1)
        return Packed(vectors, steps.layout), read
