"""Conditions in a `scan` that come out the same at every later step, such as `t == 0`.

Putting their value in their place leaves one transition matrix in place of one for each step.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxem.program import graph
from jaxem.program.graph import Node
from jaxem.program.jaxprs import derive
from jaxem.program.read import Constants, Program
from jaxem.support.arrays import is_traced
from jaxem.support.compiling import compiled_if_large

Settled = tuple[tuple[Node, bool], ...]


@functools.lru_cache(maxsize=64)
def _conditions(program: Program) -> dict[Node, tuple[Node, ...]]:
    """Each condition on data alone, with the constants behind it."""
    later = [s.arguments for s in program.unpack()[1] if s.step == "rest" and s.role == "latent"]
    data = graph.frontier(later, lambda node: not node.reads)
    return {
        node: tuple(each for each in graph.walk(node) if each.op == "constant")
        for node in data
        if node.dtype == bool
    }


@compiled_if_large(0, 1)
def _extremes(node: Node, sources: tuple[Node, ...], arrays: list[Any]) -> Any:
    values = graph.evaluate(node, dict(zip(sources, arrays, strict=True)))
    return values.all(), values.any()


def settled_conditions(program: Program, constants: Constants) -> Settled:
    settled = []
    for node, sources in _conditions(program).items():
        arrays = [constants[source] for source in sources]
        if not is_traced(arrays):
            with jax.core.eval_context():
                always, ever = map(bool, _extremes(node, sources, arrays))
            settled += [(node, always)] * (always == ever)
    return tuple(settled)


def with_conditions(tree: Any, settled: Settled) -> Any:
    values = {n: derive(functools.partial(jnp.full, n.shape, v)) for n, v in settled}
    return graph.substitute(tree, values)
