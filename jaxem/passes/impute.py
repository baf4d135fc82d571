"""Fill a site's missing entries from their posterior."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.families import gaussian
from jaxem.mstep.coordinates import Params
from jaxem.passes.blocks import Block
from jaxem.passes.plan import Plan
from jaxem.passes.posterior import Posterior
from jaxem.passes.problem import Problem
from jaxem.passes.queries import by_row, join_steps, latent_sites, posterior
from jaxem.program import graph
from jaxem.program.arguments import invalid_elements
from jaxem.program.factors import all_of, missing_in
from jaxem.program.graph import Node
from jaxem.program.indices import index_checks
from jaxem.program.jaxprs import derive
from jaxem.program.rows import one_row_along
from jaxem.program.sites import Site
from jaxem.support.arrays import float_type, is_traced
from jaxem.support.compiling import compiled
from jaxem.support.errors import ModelError
from jaxem.support.tables import Kind, Table, contract, keep, total, union
from jaxem.terms.base import I, J, Rows, Term
from jaxem.terms.gaps import on_present
from jaxem.terms.normal import Normal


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


class _Fill(NamedTuple):
    """What a fill reads of one term, on one row."""

    mean: Node
    """Given the latents. For levels, the probability of each."""
    invalid: list[Node]
    gates: list[Node]
    covariance: Node | None = None


def _fill_of(term: Term) -> _Fill:
    site, family, factor = term.site, term.site.family, term.factor
    if factor.gaps:
        covariance = derive(lambda a: gaussian.gram(gaussian.root(a).mT), site.arguments)
        whole = _Fill(
            site.arguments["loc"], [], [], None if isinstance(term, Normal) else covariance
        )
    else:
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
        whole = _Fill(mean, invalid_elements(site), [mask for mask in site.masks if mask.reads])
    return one_row_along(whole, factor.dims, factor.sliced)


def _conditional_mean(term: Term, fill: _Fill, block: Block) -> Table:
    """Given the latents and the rest of the event."""
    rows = Rows(term, block.scope)
    mean = rows.table(fill.mean)
    if term.factor.gaps:
        residual = rows.observed()[0] - mean
        if isinstance(term, Normal):
            # A row that is wholly missing has more gaps than the bound, and its mean is known.
            is_seen = residual.map(jnp.isfinite).reduce(jnp.any, [I])
            cells = term.coefficients(term.cells(block.scope), False)
            return mean + term.conditioned(cells, rows, keep(is_seen, residual)).residual
        assert fill.covariance is not None
        return mean + on_present(rows.table(fill.covariance), residual).residual
    for invalid in fill.invalid:
        mean = keep(rows.table(invalid).map(jnp.logical_not), mean, jnp.nan)
    return functools.reduce(lambda result, gate: keep(rows.table(gate), result), fill.gates, mean)


def _filled(problem: Problem, index: int, params: Params, fills: dict[Term, _Fill]) -> Array:
    """The posterior mean, or the most probable level. A mixture distribution has several terms."""
    terms, has_levels = problem.plan.parts[index].terms, all(_has_levels(t.site) for t in fills)

    def read(found: Posterior) -> Table:
        means = []
        for term, fill in fills.items():
            mean = _conditional_mean(term, fill, found.block)
            share = found.responsibilities[terms.index(term)]
            mean = contract(mean, share, [a for a in union(mean, share) if a.kind != Kind.LATENT])
            if _has_levels(term.site) and not has_levels:
                mean = (mean * Table.of(jnp.arange(mean.sizes[I]), [I])).reduce(jnp.sum, [I])
            means.append(mean)
        return total(means).spread([I] * has_levels, {I: 2}).reduce(_likeliest, [I] * has_levels)

    term = next(iter(fills))
    values = by_row(problem, index, params, read).on(
        (*term.factor.dims, I, J)[: len(term.site.value.shape)]
    )
    return jnp.broadcast_to(values, term.site.value.shape)


def _likeliest(probs: Array, axis: tuple[int]) -> Array:
    return jnp.where(jnp.isnan(probs).any(axis), jnp.nan, probs.argmax(*axis))


@compiled(2, 3)
def impute(
    problem: Problem, params: Params, name: str, nodes: tuple[Node, ...], arrays: list[Any]
) -> tuple[Array, Array]:
    """The filled data, and whether every fill is finite. `nodes` and `arrays` are the constants."""
    found = [
        (index, term)
        for index, part in enumerate(problem.plan.parts)
        for term in part.terms
        if term.site.name == name and term.site.role in ("observed", "label")
    ]
    if not found:
        raise ModelError(f"{name!r} is not an observed site of the model.")
    index = found[0][0]
    constants = dict(zip(nodes, arrays, strict=True))
    known = {**problem.scope(params).known, **constants}
    steps = {term.site.step: term for _, term in found}
    members = [term.factor.placed for term in steps.values()]

    def joined(part: Any) -> Array:
        return join_steps(members, [part(term) for term in steps.values()])

    def filling(term: Term) -> Array:
        fills = {other: _fill_of(other) for _, other in found if other.site.step == term.site.step}
        return _filled(
            problem.reading(graph.leaves(list(fills.values())), constants), index, params, fills
        )

    if found[0][1].site.role == "label":
        low = latent_sites(problem.plan)[name][1][0].own.settings["low"]
        filled = low + posterior(problem, params, name, False).argmax(-1)
    else:
        filled = joined(filling)
    data = joined(lambda term: graph.evaluate(term.site.value, known))
    gaps = joined(lambda term: _gaps(term.site, known))
    return jnp.where(gaps, filled, data).astype(float_type()), (jnp.isfinite(filled) | ~gaps).all()
