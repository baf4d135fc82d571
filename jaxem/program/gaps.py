"""How many entries of one vector can be missing, which sets what conditioning on the rest costs."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxem.program import graph
from jaxem.program.graph import Node
from jaxem.program.read import Constants, may_hold_nan
from jaxem.program.sites import Site
from jaxem.support.arrays import is_traced
from jaxem.support.compiling import compiled_if_large

STEP = 4
"""The bound is a multiple of this, so that similar data share their compiled code."""


def most_gaps(site: Site, constants: Constants) -> int:
    """Among the vectors that are partly present. It is their size where that is not known."""
    if not may_hold_nan(site.value, constants):
        return 0
    sources, size = tuple(graph.constants(site.value)), site.value.shape[-1]
    arrays = [constants[source] for source in sources]
    if site.value.reads or is_traced(arrays):
        return size
    with jax.core.eval_context():
        most = int(_most(site.value, sources, arrays))
    return min(most + -most % STEP, size - 1)


@compiled_if_large(0, 1)
def _most(value: Node, sources: tuple[Node, ...], arrays: list[Any]) -> Any:
    gaps = jnp.isnan(graph.evaluate(value, dict(zip(sources, arrays, strict=True))))
    return jnp.where(gaps.all(-1), 0, gaps.sum(-1)).max()
