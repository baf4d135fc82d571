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
from jaxem.mstep.expectation import log_prior
from jaxem.passes.blocks import Block, block_of
from jaxem.passes.partition import masked_time
from jaxem.passes.plan import Part, Plan
from jaxem.passes.posterior import Posterior, at, infer, log_densities, over_blocks
from jaxem.passes.problem import Problem
from jaxem.program.layout import Placed, latent_axis
from jaxem.support.arrays import float_type
from jaxem.support.compiling import compiled, compiled_if_large
from jaxem.support.errors import DataError, ModelError
from jaxem.support.steering import xp
from jaxem.support.tables import Axis, Kind, Table


def _pass(
    problem: Problem,
    index: int,
    params: Params,
    read: Callable[[Posterior], tuple[Any, Any]],
    choice: Choice | None = None,
    careful: bool = False,
) -> tuple[Any, Any]:
    """`read` gives what to add up and what to join. With a `choice`, units are not weighted."""

    def on_block(block: Block) -> tuple[Any, Any, Posterior]:
        block = replace(block, weight=block.weight.map(jnp.ones_like)) if choice else block
        posterior = infer(block, log_densities(block), choice or Choice())
        return *read(posterior), posterior

    return over_blocks(problem, index, params, on_block, careful=careful)


def by_row(
    problem: Problem,
    index: int,
    params: Params,
    read: Callable[[Posterior], Any],
    choice: Choice = Choice(),
) -> Any:
    """Tables that are read from each block's posterior, joined along the rows."""
    if masked_time(problem.plan.parts[index]):  # a stack would leave out the masked steps
        problem = replace(problem, stacks={})
    return _pass(problem, index, params, lambda posterior: (None, read(posterior)), choice)[1]


def _total(
    problem: Problem, params: Params, read: Callable[[Posterior], Array], careful: bool = False
) -> Array:
    parts = (
        _pass(problem, i, params, lambda posterior: (read(posterior), None), careful=careful)[0]
        for i in range(len(problem.plan.parts))
    )
    return jnp.where(problem.valid, sum(parts), jnp.nan)


@compiled(2)
def evaluate(problem: Problem, params: Params, careful: bool) -> tuple[Array, Array]:
    """The log-likelihood and the objective. Only the careful form can be differentiated."""
    log_likelihood = reported(_total(problem, params, lambda p: p.log_likelihood, careful))
    prior = log_prior(problem.plan.description.priors, problem.scope(params))
    prior = prior if problem.has_prior is None else jnp.where(problem.has_prior, prior, 0)
    return log_likelihood, log_likelihood + reported(prior)


@compiled()
def entropy(problem: Problem, params: Params) -> Array:
    """Of the joint posterior of all latents."""
    return _total(problem, params, lambda p: p.log_likelihood - p.expected(p.densities))


@compiled()
def lower_bound(problem: Problem, anchor: Params, params: Params) -> Array:
    """The bound on the objective at `params` that the E-step at `anchor` builds."""

    def bound(p: Posterior) -> Array:
        moved = log_densities(at(p.block, problem, params))
        return p.log_likelihood + p.expected(moved) - p.expected(p.densities)

    prior = log_prior(problem.plan.description.priors, problem.scope(params))
    return reported(_total(problem, anchor, bound, careful=True) + prior)


def unit_axes(part: Part) -> list[Axis]:
    """In the order of the program's own dimensions."""
    member = next(
        (m for m in part.group.members if part.group.units <= set(m.dims)), part.group.members[0]
    )
    return [axis for axis in member.dims if axis in part.group.units and axis]


def _by_unit(problem: Problem, index: int, table: Table) -> Array:
    return table.full(unit_axes(problem.plan.parts[index]), problem.sizes(index))


def _units_in_line(problem: Problem, arrays: list[Array]) -> Array:
    pairs = zip(arrays, map(unit_axes, problem.plan.parts), strict=True)
    return xp.concatenate([problem.trimmed(*pair).ravel() for pair in pairs])


@compiled()
def _pointwise(problem: Problem, params: Params) -> list[Array]:
    tables = (by_row(problem, i, params, lambda p: p.by_unit) for i in range(len(problem.counts)))
    arrays = (_by_unit(problem, *pair) for pair in enumerate(tables))
    return [jnp.where(problem.valid, reported(array), jnp.nan) for array in arrays]


def pointwise(problem: Problem, params: Params) -> Array:
    return _units_in_line(problem, _pointwise(problem.padded, params))


@compiled_if_large()
def _weights(problem: Problem) -> list[Array]:
    indices = range(len(problem.plan.parts))
    return [_by_unit(problem, i, block_of(problem, i, {}).weight) for i in indices]


def unit_weights(problem: Problem) -> Array:
    return _units_in_line(problem, _weights(problem.padded))


def row_weights(problem: Problem, index: int) -> Array:
    """Of a part that has rows: the mean weight of the units in each."""
    part = problem.plan.parts[index]
    axes, rows = unit_axes(part), part.group.rows
    if rows and part.weight is None and problem.counts[index] is None:
        return xp.ones(problem.sizes(index)[rows], float_type())
    weights = problem.trimmed(_weights(problem.padded)[index], axes)
    return weights.mean(tuple(dim for dim, axis in enumerate(axes) if axis != rows))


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
    valid = problem.valid & (weights >= 0).all() & weights.any()
    return replace(problem, counts=list(counts), valid=valid)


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


def _marginals(
    problem: Problem, params: Params, index: int, names: list[str], choice: Choice
) -> dict[str, Array]:
    """Posteriors or chosen values of one part's latents. NaN or -1 where impossible."""
    is_chosen, sites = choice.mode in ("max", "draw"), latent_sites(problem.plan)

    def marginal(posterior: Posterior, member: Placed) -> Table:
        axis, along = latent_axis(member.own), [each for each in member.dims if each]
        possible = posterior.by_unit.map(
            lambda v: jnp.where(problem.valid & ~is_log_zero(v), 1.0, jnp.nan)
        )
        table = posterior.marginals[axis] * posterior.block.plates.down(possible, along)
        if not is_chosen:
            return table
        settings = member.own.settings
        table *= Table.of(settings["low"] + jnp.arange(settings["size"]), [axis])
        return table.reduce(jnp.sum, [axis]).map(lambda v: jnp.nan_to_num(v, nan=-1).astype(int))

    def read(posterior: Posterior) -> dict[str, list[Table]]:
        return {name: [marginal(posterior, member) for member in sites[name][1]] for name in names}

    def in_shape(member: Placed, table: Table) -> Array:
        values = [] if is_chosen else [latent_axis(member.own)]
        return table.full([*member.dims, *values], problem.sizes(index))

    return {
        name: join_steps(sites[name][1], list(map(in_shape, sites[name][1], tables)))
        for name, tables in by_row(problem, index, params, read, choice).items()
    }


def _trimmed(problem: Problem, name: str, array: Array) -> Array:
    first = latent_sites(problem.plan)[name][1][0]
    return problem.trimmed(array, [None] * bool(first.site.step) + [*first.dims])


@compiled(2, 3)
def _posterior(problem: Problem, params: Params, name: str, filtered: bool) -> Array:
    index, choice = latent_sites(problem.plan)[name][0], Choice("filter" if filtered else "sum")
    return _marginals(problem, params, index, [name], choice)[name]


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
    return _trimmed(problem, name, _posterior(problem.padded, params, name, filtered))


@compiled()
def _assignment(problem: Problem, params: Params, key: Any) -> dict[str, Array]:
    choice = Choice("max" if key is None else "draw", key)
    sites = latent_sites(problem.plan)
    found: dict[str, Array] = {}
    for index in dict.fromkeys(index for index, _ in sites.values()):
        names = [name for name in sites if sites[name][0] == index]
        found |= _marginals(problem, params, index, names, choice.fold_in(index))
    return found


def assignment(problem: Problem, params: Params, key: Any) -> dict[str, Array]:
    """A joint draw of the latents; with no key, their jointly most probable values."""
    found = _assignment(problem.padded, params, key)
    return {name: _trimmed(problem, name, array) for name, array in found.items()}
