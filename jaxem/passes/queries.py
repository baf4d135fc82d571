"""What a pass can tell at fixed parameters: likelihoods, posteriors and assignments."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.estep.choice import Choice
from jaxem.families.base import is_log_zero, reported
from jaxem.mstep.coordinates import Params
from jaxem.mstep.step import log_prior
from jaxem.passes.blocks import block_of
from jaxem.passes.plan import Part, Plan
from jaxem.passes.posterior import Visit, coefficients_of, traverse, weigh
from jaxem.passes.problem import Problem
from jaxem.program.layout import Placed, latent_axis
from jaxem.support.compiling import compiled
from jaxem.support.errors import DataError, ModelError
from jaxem.support.tables import Axis, Kind, Table


def _total(
    problem: Problem, params: Params, value: Callable[[int, Visit], Array], careful: bool = False
) -> Array:
    parts = (
        traverse(problem, i, params, lambda visit, i=i: (value(i, visit), None), careful=careful)[0]  # type: ignore[misc]
        for i in range(len(problem.plan.parts))
    )
    return jnp.where(problem.valid, sum(parts), jnp.nan)


@compiled(2)
def evaluate(problem: Problem, params: Params, careful: bool) -> tuple[Array, Array]:
    """The log-likelihood and the objective. Only the careful form can be differentiated."""
    log_likelihood = reported(
        _total(problem, params, lambda _, visit: visit.log_likelihood(), careful)
    )
    return log_likelihood, log_likelihood + reported(
        log_prior(problem.plan.description.priors, problem.scope(params))
    )


@compiled()
def entropy(problem: Problem, params: Params) -> Array:
    """Of the joint posterior of all latents."""
    return _total(problem, params, lambda _, v: v.log_likelihood() - v.expected(v.potentials))


@compiled()
def lower_bound(problem: Problem, anchor: Params, params: Params) -> Array:
    """The bound on the objective at `params` that the E-step at `anchor` builds."""
    coefficients = [coefficients_of(problem, part, params, False) for part in problem.plan.parts]

    def bound(index: int, visit: Visit) -> Array:
        moved, _ = weigh(problem.plan.parts[index], coefficients[index], visit.block, False)
        return visit.log_likelihood() + visit.expected(moved) - visit.expected(visit.potentials)

    prior = log_prior(problem.plan.description.priors, problem.scope(params))
    return reported(_total(problem, anchor, bound, careful=True) + prior)


def unit_axes(part: Part) -> list[Axis]:
    """In the order of the program's own dimensions."""
    member = next(
        (m for m in part.group.members if part.group.units <= set(m.dims)), part.group.members[0]
    )
    return [axis for axis in member.dims if axis in part.group.units and axis]


def _by_unit(problem: Problem, tables: list[Table]) -> Array:
    pairs = enumerate(zip(problem.plan.parts, tables, strict=True))
    return jnp.concatenate(
        [table.full(unit_axes(part), problem.sizes(i)).ravel() for i, (part, table) in pairs]
    )


@compiled()
def pointwise(problem: Problem, params: Params) -> Array:
    tables = [
        traverse(problem, i, params, lambda visit: (None, visit.inference.log_likelihood))[1]
        for i in range(len(problem.plan.parts))
    ]
    return jnp.where(problem.valid, reported(_by_unit(problem, tables)), jnp.nan)


@compiled()
def unit_weights(problem: Problem) -> Array:
    return _by_unit(
        problem, [block_of(problem, i, {}).weight for i in range(len(problem.plan.parts))]
    )


def resampled_units(problem: Problem) -> np.ndarray:
    marks = []
    for index, part in enumerate(problem.plan.parts):
        is_resampled = problem.plan.description.resampled[index]
        latents = [m.site.name for m in part.group.members if m.site.role == "latent"]
        if latents and not is_resampled:
            raise DataError(
                f"The data under {latents[0]!r} are a single independent unit, so there is nothing "
                "to resample of them. Use `fit.standard_errors()`."
            )
        count = math.prod(problem.sizes(index)[axis] for axis in unit_axes(part))
        marks.append(np.full(count, is_resampled))
    return np.concatenate(marks)


def reweighted(problem: Problem, weights: Array) -> Problem:
    """The problem with these `unit_weights`. A unit of weight 0 stays out."""
    own = unit_weights(problem)
    if weights.shape != own.shape:
        raise DataError(f"There are {len(own)} units, but the weights have shape {weights.shape}.")
    ratios, counts = jnp.where(own > 0, weights / own, 0), []
    for index, part in enumerate(problem.plan.parts):
        shape = [problem.sizes(index)[axis] for axis in unit_axes(part)]
        mine, ratios = jnp.split(ratios, [math.prod(shape)])
        counts.append(Table.of(mine.reshape(shape), unit_axes(part)))
    return replace(problem, counts=list(counts), valid=problem.valid & (weights >= 0).all())


def latent_sites(plan: Plan) -> dict[str, tuple[int, list[Placed]]]:
    """By name: the part that a latent is in, and its site, or its first and later steps."""
    found: dict[str, tuple[int, list[Placed]]] = {}
    for index, part in enumerate(plan.parts):
        for member in (
            m for m in part.group.members if m.site.role == "latent" and not m.site.hidden
        ):
            found.setdefault(member.site.name, (index, []))[1].append(member)
    return found


def join_steps(members: list[Placed], arrays: list[Array]) -> Array:
    """One site's array; in a `scan`, its first step and its later steps along one axis."""
    if not members[0].site.step:
        return arrays[0]
    return jnp.concatenate([arrays[0][None], *arrays[1:]])


def _latents(
    problem: Problem,
    params: Params,
    name: str,
    choice: Choice,
    reduce: Callable[[Table, Placed], Table],
) -> Array:
    """Something of a latent's marginal, in the site's shape. NaN or -1 in an impossible unit."""
    index, members = latent_sites(problem.plan)[name]

    def harvest(visit: Visit) -> tuple[None, list[Table]]:
        return None, [reduce(_marginal(visit, member, problem.valid), member) for member in members]

    tables = traverse(problem, index, params, harvest, choice=choice, weighted=False)[1]
    arrays = []
    for member, table in zip(members, tables, strict=True):
        values = [latent_axis(member.own)] * (choice.mode in ("sum", "filter"))
        arrays.append(table.full([*member.dims, *values], problem.sizes(index)))
    return join_steps(members, arrays)


def _marginal(visit: Visit, member: Placed, valid: Array) -> Table:
    possible = visit.inference.log_likelihood.map(
        lambda v: jnp.where(valid & ~is_log_zero(v), 1.0, jnp.nan)
    )
    along = [axis for axis in member.dims if axis]
    return visit.inference.marginals[latent_axis(member.own)] * visit.block.plates.down(
        possible, along
    )


@compiled(2, 3)
def posterior(problem: Problem, params: Params, name: str, filtered: bool) -> Array:
    if filtered:
        index, members = latent_sites(problem.plan)[name]
        part = problem.plan.parts[index]
        chains = [step for step in part.schedule.steps if step.chain]
        nested = any(
            a.kind == Kind.PLATE for step in chains for a in step.joint.plates - part.group.units
        )
        if not members[0].site.step or len(chains) > 1 or nested:
            raise ModelError(
                f"Site {name!r} has no filtered posterior: that needs a site in a `scan`, and one "
                "chain for each independent unit. Leave `filtered` out."
            )
    return _latents(
        problem, params, name, Choice("filter" if filtered else "sum"), lambda table, _: table
    )


@compiled()
def assignment(problem: Problem, params: Params, key: Any) -> dict[str, Array]:
    """A joint draw of the latents; with no key, their jointly most probable values."""

    def value(table: Table, member: Placed) -> Table:
        axis, settings = latent_axis(member.own), member.own.settings
        values = Table.of(settings["low"] + jnp.arange(settings["size"]), [axis])
        return (
            (table * values)
            .reduce(jnp.sum, [axis])
            .map(lambda v: jnp.nan_to_num(v, nan=-1).astype(int))
        )

    return {
        name: _latents(
            problem,
            params,
            name,
            Choice("max" if key is None else "draw", key).fold_in(index),
            value,
        )
        for name, (index, _) in latent_sites(problem.plan).items()
    }
