"""What is missing from a site's data, which decides what a pass must do about it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxem.program import graph
from jaxem.program.graph import Node
from jaxem.program.read import Constants, may_hold_nan
from jaxem.program.sites import Site
from jaxem.support.arrays import is_traced
from jaxem.support.compiling import compiled_if_large

_MAKE_NO_NAN = graph.MOVES - {"gather"} | {"constant", "literal", "convert_element_type"}
STEP = 4
"""The bound is a multiple of this, so that similar data share their compiled code."""


class Gaps(NamedTuple):
    is_complete: bool = False
    """True only if no value can be NaN."""
    most: int = 0
    """Within one multivariate normal vector."""


def gaps_in(site: Site, constants: Constants) -> Gaps:
    if site.value is None or site.role == "prior":
        return Gaps()
    if not may_hold_nan(site.value, constants):
        return Gaps(all(node.op in _MAKE_NO_NAN for node in graph.walk(site.value)))
    is_vector = site.family and site.family.name == "MultivariateNormal"
    return Gaps(most=_most_gaps(site, constants) if is_vector else 0)


def _most_gaps(site: Site, constants: Constants) -> int:
    """Among the vectors that are partly present. It is their size where that is not known."""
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
