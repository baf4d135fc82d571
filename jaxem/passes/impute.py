"""Fill a site's missing entries from their posterior."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.families import gaussian
from jaxem.mstep.coordinates import Params
from jaxem.passes.plan import Plan
from jaxem.passes.problem import Problem
from jaxem.passes.queries import by_row, join_steps, latent_sites, posterior
from jaxem.program import graph
from jaxem.program.arguments import invalid_elements
from jaxem.program.factors import all_of, missing_in
from jaxem.program.graph import Node
from jaxem.program.indices import index_checks
from jaxem.program.jaxprs import derive
from jaxem.program.sites import Site
from jaxem.support.arrays import float_type, is_traced
from jaxem.support.compiling import compiled
from jaxem.support.errors import ModelError
from jaxem.support.tables import Kind, Table, keep, union
from jaxem.terms.base import I, J, Term
from jaxem.terms.scope import Scope


def _gaps(site: Site, known: Mapping[Node, Any]) -> Array:
    """The entries that are missing, and not just padding."""
    missing = jnp.isnan(graph.evaluate(site.value, known))
    for mask in graph.evaluate([mask for mask in site.masks if not mask.reads], known):
        missing &= mask.reshape(mask.shape + (1,) * (missing.ndim - mask.ndim))
    return missing


def missing_counts(plan: Plan, constants: Mapping[Node, Any]) -> dict[str, int]:
    observed = [
        t.site
        for t in plan.terms
        if t.site.role in ("observed", "label") and not t.site.value.reads
    ]
    counts: dict[str, int] = {}
    for (name, _), site in {(site.name, site.step): site for site in observed}.items():
        counts[name] = counts.get(name, 0) + int(_gaps(site, constants).sum())
    return counts


def require_indices_in_range(plan: Plan, name: str, constants: Mapping[Node, Any]) -> None:
    """A fit checks the indices only of what was observed, but a fill uses those of the gaps."""
    for site in (term.site for term in plan.terms if term.site.name == name):
        missing = missing_in(site) if site.role == "observed" else None
        gaps = missing and all_of([missing, *site.masks])
        for check in index_checks(site, gaps) if gaps else ():
            bad, values = graph.evaluate((check.bad, check.values), constants)
            if not is_traced(bad) and np.any(bad):
                raise check.fail(np.asarray(bad), np.asarray(values))


def _has_levels(site: Site) -> bool:
    return site.family.has_levels if site.family else bool(site.levels)


def _level_probabilities(site: Site) -> Node:
    """From the density itself, at each level in place of the value."""
    value = site.value
    levels = (derive(lambda k=k: jnp.full(value.shape, k, value.dtype)) for k in range(site.levels))
    logs = [graph.substitute(site.log_prob, {value: level}) for level in levels]
    return derive(lambda *each: jnp.exp(jnp.stack(each, -1)), *logs)


def _conditional_mean(term: Term, scope: Scope) -> Table:
    """Given the latents and the rest of the event. For levels, the probability of each."""
    site, family = term.site, term.site.family

    def table(node: Node) -> Table:
        return scope.table(node, (*term.factor.dims, I, J)[: len(node.shape)])

    if term.factor.gaps:
        loc = table(site.arguments["loc"])
        covariance = table(derive(lambda a: gaussian.gram(gaussian.root(a).mT), site.arguments))
        residual = table(site.value) - loc
        axes = [axis for axis in union(covariance, residual) if axis.kind != Kind.EVENT]
        filled = gaussian.condition(covariance.on((I, J, *axes)), residual.on((I, *axes)))[1]
        return loc + Table.of(filled, (I, *axes))
    mean = (
        derive(family.mean, site.arguments, site.trials)
        if family and family.mean
        else _level_probabilities(site)
        if site.levels
        else site.mean
    )
    if mean is None:
        raise ModelError(
            f"Site {site.name!r} cannot be imputed, since a {site.distribution} has no mean."
        )
    gates = [table(mask) for mask in site.masks if mask.reads]
    valid = table(mean)
    for invalid in invalid_elements(site):
        valid = keep(table(invalid).map(jnp.logical_not), valid, jnp.nan)
    return functools.reduce(lambda result, gate: keep(gate, result), gates, valid)


@compiled(2, 3)
def impute(
    problem: Problem, params: Params, name: str, nodes: tuple[Node, ...], arrays: list[Any]
) -> tuple[Array, Array]:
    """The filled data, and whether every fill is finite. `nodes` and `arrays` are the constants."""
    found = [
        (index, place, term)
        for index, part in enumerate(problem.plan.parts)
        for place, term in enumerate(part.terms)
        if term.site.name == name and term.site.role in ("observed", "label")
    ]
    if not found:
        raise ModelError(f"{name!r} is not an observed site of the model.")
    index = found[0][0]
    scope = Scope(
        {**problem.scope(params).known, **dict(zip(nodes, arrays, strict=True))},
        problem.sizes(index),
    )
    steps = {term.site.step: term for _, _, term in found}
    members = [term.factor.placed for term in steps.values()]

    def joined(part: Any) -> Array:
        return join_steps(members, [part(term) for term in steps.values()])

    def filling(term: Term) -> Array:
        places = [(place, other) for _, place, other in found if other.site.step == term.site.step]
        shares = by_row(
            problem, index, params, lambda z: [z.responsibilities[p] for p, _ in places]
        )
        has_levels = all(_has_levels(other.site) for _, other in places)
        values: Any = 0
        for (_, other), share in zip(places, shares, strict=True):
            mean = _conditional_mean(other, scope) * share
            mean = mean.reduce(jnp.sum, [axis for axis in mean.axes if axis.kind == Kind.LATENT])
            ndim = len(other.site.value.shape)
            if _has_levels(other.site) and not has_levels:
                mean = (mean * Table.of(jnp.arange(mean.sizes[I]), [I])).reduce(jnp.sum, [I])
            values = values + mean.on((*other.factor.dims, I)[: ndim + has_levels])
        if has_levels:
            values = jnp.where(jnp.isnan(values).any(-1), jnp.nan, values.argmax(-1))
        return jnp.broadcast_to(values, term.site.value.shape)

    if found[0][2].site.role == "label":
        low = latent_sites(problem.plan)[name][1][0].own.settings["low"]
        filled = low + posterior(problem, params, name, False).argmax(-1)
    else:
        filled = joined(filling)
    data = joined(lambda term: graph.evaluate(term.site.value, scope.known))
    gaps = joined(lambda term: _gaps(term.site, scope.known))
    return jnp.where(gaps, filled, data).astype(float_type()), (jnp.isfinite(filled) | ~gaps).all()
