"""The E-step on all rows: the log-likelihood and every term's expected statistics."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.estep.choice import Choice
from jaxem.estep.eliminate import Inference, Potential, infer
from jaxem.families.base import is_log_zero, log_zero
from jaxem.mstep.coordinates import Params
from jaxem.passes.blocks import Block, fold
from jaxem.passes.plan import Part
from jaxem.passes.problem import Problem
from jaxem.support.tables import Axis, Table, contract
from jaxem.terms.base import Cells, Collector, Rows, Statistics, epsilon

FAST_FROM = 200_000
"""The amount of work in a pass above which a second, fast form repays its compile time."""


class Sums(NamedTuple):
    """What a pass adds up. Sums of blocks, batches and devices add."""

    log_likelihood: Array
    objective: Array
    """The log-likelihood, or under seeds the expected log joint."""
    rounding: Array
    statistics: list[Statistics]


class Seeds(NamedTuple):
    """Log responsibilities that stand in for the model's own while `active`."""

    tables: list[dict[Axis, Table]]
    active: Any


class Visit(NamedTuple):
    """One block after its E-step."""

    block: Block
    potentials: list[Potential]
    collectors: list[Collector]
    inference: Inference

    def log_likelihood(self) -> Array:
        return (self.inference.log_likelihood * self.block.weight).values.sum()

    def expected(self, potentials: list[Potential]) -> Array:
        """The expectation of these log factors under the block's posterior."""
        pairs = zip(potentials, self.inference.responsibilities, strict=True)
        return sum((contract(p.table, share, ()).values for p, share in pairs), jnp.zeros(()))


def coefficients_of(problem: Problem, part: Part, params: Params, fast: bool) -> list[Cells]:
    return [term.coefficients(term.cells(problem.scope(params)), fast) for term in part.terms]


def weigh(
    part: Part, coefficients: list[Cells], block: Block, fast: bool
) -> tuple[list[Potential], list[Collector]]:
    potentials, collectors = [], []
    for term, own in zip(part.terms, coefficients, strict=True):
        rows = Rows(term, block.scope)
        table, collect = term.weigh(own, rows, fast)
        base = rows.base()
        potential = Potential(table + base if base else table)
        if term.site.role == "latent" and rows.mask:
            uniform = -math.log(term.factor.placed.own.settings["size"])
            exposed = rows.table(term.factor.exposed) if term.factor.exposed else None
            potential = Potential(potential.table, rows.mask, uniform, exposed)
        potentials.append(potential)
        collectors.append(collect)
    return potentials, collectors


def _flattened(potential: Potential, active: Array) -> Potential:
    """While seeds are active, keep of a potential only what it rules out."""
    table = potential.table.map(lambda v: jnp.where(active, is_log_zero(v) * log_zero(), v))
    return potential._replace(table=table)


def _is_worth_fast_form(problem: Problem, index: int) -> bool:
    part = problem.plan.parts[index]
    if any(step.chain for step in part.schedule.steps):
        return 8 * problem.work_in(index) > FAST_FROM
    return any(term.has_fast_form for term in part.terms) and problem.work_in(index) > FAST_FROM


@jax.custom_batching.custom_vmap
def _for_whole_batch(holds: Array) -> Array:
    """Under `vmap`, whether it holds for every member, so that a `cond` stays a branch."""
    return holds


_for_whole_batch.def_vmap(lambda _, batched, holds: (_for_whole_batch(holds.all()), False))


def traverse(
    problem: Problem,
    index: int,
    params: Params,
    harvest: Callable[[Visit], tuple[Any, Any]],
    *,
    settle: Callable[[Any], Any] = lambda sums: sums,
    choice: Choice = Choice(),
    seeds: Seeds | None = None,
    weighted: bool = True,
    careful: bool = False,
) -> tuple[Any, Any]:
    """Run the E-step on each block of a part. `harvest` gives what to add up and what to join.

    A fast form that cannot vouch for its digits is redone in the careful one.
    """
    part = problem.plan.parts[index]
    tilts = seeds and {a: t.map(lambda v: seeds.active * v) for a, t in seeds.tables[index].items()}

    def run(fast: bool) -> tuple[Any, Array]:
        coefficients = coefficients_of(problem, part, params, fast)

        def body(block: Block) -> tuple[Any, Any]:
            potentials, collectors = weigh(part, coefficients, block, fast)
            used = [_flattened(p, seeds.active) for p in potentials] if seeds else potentials
            weight = block.weight if weighted else block.weight.map(jnp.ones_like)
            inference = infer(
                part.schedule,
                used,
                weight,
                block.plates,
                choice.fold_in(block.position),
                fast,
                block.extras,
            )
            visit = Visit(block, potentials, collectors, inference)
            sums, tables = harvest(visit)
            return (sums, visit.log_likelihood() + jnp.where(inference.trusted, 0, jnp.nan)), tables

        (sums, check), tables = fold(problem, index, params, body, part.width(fast), tilts)
        return (settle(sums), tables), jnp.isfinite(check)

    if careful or not _is_worth_fast_form(problem, index):
        return run(False)[0]
    found, trusted = run(True)
    for term in part.terms:
        trusted &= term.trusts_fast_form(term.cells(problem.scope(params)))
    return lax.cond(_for_whole_batch(trusted), lambda: found, lambda: run(False)[0])


def _sweep_part(problem: Problem, index: int, params: Params, seeds: Seeds | None) -> Sums:
    def harvest(visit: Visit) -> tuple[Sums, None]:
        pairs = zip(visit.collectors, visit.inference.responsibilities, strict=True)
        objective = log_likelihood = visit.log_likelihood()
        if seeds:
            objective = jnp.where(seeds.active, visit.expected(visit.potentials), objective)
        rounding = epsilon() * abs(objective) * ~is_log_zero(objective)
        return Sums(
            log_likelihood, objective, rounding, [collect(share) for collect, share in pairs]
        ), None

    def settle(sums: Sums) -> Sums:
        pairs = zip(problem.plan.parts[index].terms, sums.statistics, strict=True)
        scope = problem.scope(params)
        return sums._replace(
            statistics=[term.settle(term.cells(scope), own) for term, own in pairs]
        )

    return traverse(problem, index, params, harvest, settle=settle, seeds=seeds)[0]


def sweep(problem: Problem, params: Params, seeds: Seeds | None = None) -> Sums:
    """One pass over every part."""
    parts = [_sweep_part(problem, i, params, seeds) for i in range(len(problem.plan.parts))]
    totals = jax.tree.map(
        lambda *each: sum(each), *(part._replace(statistics=[]) for part in parts)
    )
    return totals._replace(
        statistics=[statistics for part in parts for statistics in part.statistics]
    )
