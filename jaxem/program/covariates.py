"""The row data that a site's distribution reads, and which of it is only padding."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jaxem.program import graph
from jaxem.program.alignment import arrivals
from jaxem.program.factors import Factor, all_of, missing_in
from jaxem.program.graph import Node
from jaxem.program.influence import reach, relocated
from jaxem.program.jaxprs import derive
from jaxem.program.sites import Site


def covariates(factor: Factor) -> list[Node]:
    """The row data that a site's distribution reads."""
    own = graph.variables((factor.x, factor.mask), "row") if factor.site.family else []
    found = graph.variables((factor.row, factor.trials, factor.indices), "row")
    return [node for node in found if node not in own or node in graph.variables(factor.trials)]


def has_covariates(factor: Factor) -> bool:
    """Whether the density reads row data other than the site's own value."""
    return not all(is_own_value(factor.site, node) for node in covariates(factor))


def is_own_value(site: Site, covariate: Node) -> bool:
    return set(graph.constants(covariate.inputs[0])) <= set(graph.constants(site.value))


def in_use(factor: Factor, covariate: Node) -> Node | None:
    """Which entries of a covariate, on all rows, some present element of the site reads."""
    site = factor.site
    missing = missing_in(site)
    seen = [derive(jnp.logical_not, missing)] if missing and not missing.reads else []
    present = all_of([mask for mask in site.masks if not mask.reads] + seen)
    if present is None:
        return None
    place = {factor.dims.index(axis): dim for axis, dim in covariate.settings["along"]}
    readers = [node for node in (factor.row, factor.trials) if node and covariate in node.reads]
    for dim in range(len(factor.dims)):
        reached = {d for node in readers for v, d in arrivals(node, dim) if v is covariate}
        if len(reached) == 1 and None not in reached:
            place[dim] = reached.pop()
    return derive(lambda mask: relocated(mask, place, len(covariate.shape)), present)


def _without_idle_nan(site: Site, data: Node) -> Node:
    """The data with its NaN made harmless, if that is only in branches that are not taken."""
    nodes = graph.walk(site.density)
    choices = (n for n in nodes if n.op == "select_n" and n.reads and not n.inputs[0].reads)
    is_own = set(graph.constants(data)) <= set(graph.constants(site.value))
    if is_own or data not in graph.walk([choice.inputs[1:] for choice in choices]):
        return data
    marks = derive(lambda x: jnp.isnan(x).astype(int), data)
    reached = reach(site, data, marks, lambda node: not node.reads)
    return derive(lambda x, read: jnp.where(jnp.isnan(x) & ~read.any(), 1, x), data, reached)


def with_safe_covariates(factor: Factor) -> Factor:
    """Fill unused entries with used ones, so that padding cannot put a NaN in a derivative."""

    def fill(values: Any, used: Any) -> Any:
        along = tuple(dim for dim, size in enumerate(used.shape) if size > 1)
        largest = jnp.where(used, values, -jnp.inf).max(along, keepdims=True)
        return jnp.where(used, values, jnp.where(jnp.isfinite(largest), largest, 1))

    filled = {}
    for covariate in covariates(factor):
        if jnp.issubdtype(covariate.dtype, jnp.floating):
            data = _without_idle_nan(factor.site, covariate.inputs[0])
            used = in_use(factor, covariate)
            data = data if used is None else derive(fill, data, used)
            filled[covariate] = graph.alter(covariate, [data], covariate.shape)
    readers = "row", "arguments", "design", "trials", "magnitude"
    parts = {name: getattr(factor, name) for name in readers}
    return replace(factor, **graph.substitute(parts, filled))
