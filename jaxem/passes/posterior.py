"""The steps of an E-step on one block of rows, and the pass that takes every block in turn."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.estep.choice import Choice
from jaxem.estep.eliminate import Potential, eliminate
from jaxem.families.base import is_log_zero, log_zero
from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Expectations
from jaxem.passes.blocks import READ, Block, Seed, fold
from jaxem.passes.memberships import memberships
from jaxem.passes.problem import Problem
from jaxem.support.arrays import real
from jaxem.support.steering import anywhere
from jaxem.support.tables import Axis, Table, combine, contract, keep
from jaxem.terms.base import Collector, Rows

FAST_FROM = 200_000
"""The amount of work in a pass above which a second, fast form repays its compile time."""

Seeds = list[dict[Axis, Seed]]
"""For each part and latent."""


class Density(NamedTuple):
    """One term on one block."""

    potential: Potential
    """Its log density, for each row and each value of its latents."""
    statistics: Collector
    """From its responsibilities to its expected sufficient statistics."""


@dataclass(frozen=True)
class Posterior:
    """Of the latents of one block."""

    block: Block
    densities: list[Density]
    by_unit: Table
    """The log-likelihood of each independent unit."""
    responsibilities: list[Table]
    """For each term, the posterior of its latents, times the units' weights."""
    marginals: dict[Axis, Table]
    trusted: Any
    """False if a fast form cannot vouch for its digits."""

    @property
    def log_likelihood(self) -> Array:
        return (self.by_unit * self.block.weight).values.sum()

    def expected(self, densities: list[Density]) -> Array:
        """The expectation of the sum of these log densities."""
        pairs = zip(densities, self.responsibilities, strict=True)
        return sum((contract(d.potential.table, r, ()).values for d, r in pairs), jnp.zeros(()))

    @property
    def objective(self) -> Array:
        """Seeds give no likelihood, so a step that needs checking is checked on Q itself."""
        terms, is_seeded = self.block.part.terms, self.block.first_label >= 0
        if not self.block.seeds or all(term.factor.kind != "rows" for term in terms):
            return self.log_likelihood
        return jnp.where(is_seeded, self.expected(self.densities), self.log_likelihood)


def at(block: Block, problem: Problem, params: Params) -> Block:
    """The block with each term's coefficients at these parameters."""
    return replace(block, coefficients=_coefficients(problem, block.index, params, block.fast))


def _coefficients(problem: Problem, index: int, params: Params, fast: bool) -> list[Any]:
    terms = problem.plan.parts[index].terms
    return [term.coefficients(term.cells(problem.scope(params)), fast) for term in terms]


def log_densities(block: Block) -> list[Density]:
    densities = []
    for term, coefficients in zip(block.part.terms, block.coefficients, strict=True):
        rows = Rows(term, block.scope)
        table, statistics = term.log_density(coefficients, rows, block.fast)
        base = rows.base()
        potential = Potential(table + base if base else table, key=term.key_of_table(rows))
        if term.site.role == "latent" and rows.mask:
            uniform = -math.log(term.factor.placed.own.settings["size"])
            exposed = rows.table(term.factor.exposed) if term.factor.exposed else None
            potential = potential._replace(present=rows.mask, uniform=uniform, exposed=exposed)
        densities.append(Density(potential, statistics))
    return densities


def infer(block: Block, densities: list[Density], choice: Choice = Choice()) -> Posterior:
    """Sum the latents out for the likelihood, and divide by that for their posterior."""
    potentials, is_seeded = [density.potential for density in densities], block.first_label >= 0

    def only_what_is_ruled_out(values: Array) -> Array:
        return jnp.where(is_seeded, is_log_zero(values) * log_zero(), values)

    def log_weights(axis: Axis, seed: Seed) -> Table:
        values = Table.of(jnp.arange(block.scope.sizes[axis]), [axis])
        return keep(combine(lambda a, b: (a != b) & is_seeded, seed.labels, values), seed.leak)

    if block.seeds:
        potentials = [p._replace(table=p.table.map(only_what_is_ruled_out)) for p in potentials]
    seeds = {axis: log_weights(axis, seed) for axis, seed in block.seeds.items()}
    schedule, choice = block.part.schedule, choice.fold_in(block.position)
    found = eliminate(schedule, potentials, block.weight, block.plates, choice, block.fast, seeds)
    return Posterior(block, densities, *found)


def _is_worth_fast_form(problem: Problem, index: int) -> bool:
    part = problem.plan.parts[index]
    if any(step.chain for step in part.schedule.steps):
        return 8 * problem.work_in(index) > FAST_FROM
    return any(term.has_fast_form for term in part.terms) and problem.work_in(index) > FAST_FROM


def over_blocks(
    problem: Problem,
    index: int,
    params: Params,
    function: Callable[[Block], tuple[Any, Any, Posterior]],
    seeds: Seeds | None = None,
    careful: bool = False,
) -> tuple[Any, Any]:
    """On each block of a part, `function` gives what to add up, what to join, and its posterior.

    A pass in the fast form that cannot be trusted is redone in the careful one.
    """
    part, scope = problem.plan.parts[index], problem.scope(params)

    def run(fast: bool) -> tuple[Any, Array]:
        coefficients = _coefficients(problem, index, params, fast)

        def on_block(block: Block) -> tuple[Any, Any]:
            sums, tables, posterior = function(replace(block, coefficients=coefficients, fast=fast))
            failures = real(~(posterior.trusted & jnp.isfinite(posterior.log_likelihood)))
            return (sums, failures), tables

        own = seeds[index] if seeds else {}
        (sums, failures), tables = fold(problem, index, params, on_block, part.width(fast), own)
        if fast and isinstance(sums, Expectations):
            pairs = zip(part.terms, sums.statistics, strict=True)
            sums = sums._replace(statistics=[t.about_means(t.cells(scope), s) for t, s in pairs])
        return (sums, tables), failures == 0

    if careful or not _is_worth_fast_form(problem, index):
        return run(False)[0]
    found, trusted = run(True)
    for term in part.terms:
        trusted &= term.trusts_fast_form(term.cells(scope))
    return lax.cond(anywhere(~trusted), lambda: run(False)[0], lambda: found)


def _weighings(problem: Problem, posterior: Posterior) -> list[Array | None]:
    """For the components of the block's part; None where all its rows weigh the same."""
    block, found = posterior.block, []
    for each in problem.plan.components:
        if each.terms[-1] in block.part.terms:
            shares = posterior.responsibilities[block.part.terms.index(each.terms[-1])]
            weights = (block.plates.down(t, shares.axes) for t in (block.weight, block.frequency))
            found.append(each.weighing(shares, *weights) if block.frequency.axes else None)
    return found


def sum_over_blocks(
    problem: Problem,
    params: Params,
    function: Callable[[Block], tuple[Expectations, Posterior]],
    seeds: Seeds | None,
) -> Expectations:
    """One pass over every part."""

    def on_block(block: Block) -> tuple[Expectations, Any, Posterior]:
        expectations, posterior = function(block)
        read = memberships(posterior, block.first_label == READ) if block.seeds else []
        return expectations._replace(weighings=_weighings(problem, posterior)), read, posterior

    indices = range(len(problem.plan.parts))
    passes = [over_blocks(problem, i, params, on_block, seeds) for i in indices]
    parts, read = zip(*passes, strict=True)
    log_likelihood, objective = jax.tree.map(lambda *each: sum(each), *(part[:2] for part in parts))
    statistics = [each for part in parts for each in part.statistics]
    tables = [table for own in read for table in own] if seeds else None
    weighings = [each for part in parts for each in part.weighings]
    return Expectations(log_likelihood, objective, statistics, weighings, tables)
