"""Checks that no index leaves its axis, where JAX would quietly take the nearest entry."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxem.program import graph
from jaxem.program.checks import Check
from jaxem.program.graph import Node
from jaxem.program.influence import at_any_value, reach
from jaxem.program.jaxprs import derive
from jaxem.program.lookups import Lookup, clips, extent, fills, lookups
from jaxem.program.sites import Site
from jaxem.support.errors import DataError, ModelError

NEGATIVE = int(np.iinfo(np.int32).max)
"""The mark of an index before the start. One past the end is marked by its own value."""


def index_checks(site: Site, elements: Node) -> Iterator[Check]:
    """For each index that is not proved to be in range, whether it is on these elements."""
    for node in graph.walk((site.density, site.value)):
        for lookup in lookups(node):
            ends = extent(lookup.indices)
            is_safe = ends is not None and ends[0] >= 0 and ends[1] < lookup.length
            # JAX's own counting and sorting of data drop updates on purpose.
            drops = node.op.startswith("scatter") and not node.reads
            is_fitted = graph.variables(lookup.indices, "param")
            if not (is_safe or drops or is_fitted or clips(node) or fills(node)):
                yield _check(site, lookup, elements)


def _check(site: Site, lookup: Lookup, elements: Node) -> Check:
    def outside(index: Any) -> Any:
        index = index[..., lookup.column, None] if index.shape[-1:] > (1,) else index
        marks = jnp.where(index < 0, NEGATIVE, jnp.where(index >= lookup.length, index, 0))
        return marks.astype(np.int32)

    def is_known(node: Node) -> bool:
        return all(variable.op == "latent" for variable in node.reads)

    reached = reach(site, lookup.node, derive(outside, lookup.indices), is_known, lookup.operand)
    found = at_any_value(derive(lambda marks, used: jnp.where(used, marks, 0), reached, elements))
    latents = " and ".join(dict.fromkeys(repr(z.name) for z in graph.variables(lookup.indices)))

    def complaint(value: float) -> str:
        shown = "below 0" if value == NEGATIVE else f"{value:.0f}"
        source = f"an index from the latent {latents} can be" if latents else "a data index is"
        return (
            f"{source} {shown}, which is out of range for an axis of length {lookup.length}. "
            "Indices count from 0; to clip them on purpose, use `jnp.clip`."
        )

    bad = derive(lambda marks: marks > 0, found)
    return Check(site, bad, found, complaint, ModelError if latents else DataError)
