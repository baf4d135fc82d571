"""Proofs that repeating rows of a model's arguments only repeats rows of its sites."""

import functools

import jax

from jaxem.program import Description, graph
from jaxem.program.alignment import operand_dims
from jaxem.program.graph import Node
from jaxem.program.read import Program


def row_arguments(description: Description) -> dict[int, int]:
    """The row dimension of each array argument that has one; empty if rows interact."""
    group, *others = description.groups
    if others or group.links or group.rows is None:
        return {}
    pending: list[tuple[Node, int | None]] = [
        (node, member.dims.index(group.rows) if node.shape else None)
        for member in group.members
        for node in jax.tree.leaves(member.site)
    ]
    pending += [
        (node, None) for node in jax.tree.leaves((description.priors, description.parameters))
    ]
    seen = set()
    dims: dict[int, int | None] = {}
    while pending:
        node, dim = pending.pop()
        dim = None if dim is None or node.shape[dim] == 1 else dim
        if (node, dim) in seen or node.op == "latent":
            continue
        seen.add((node, dim))
        # The first constant is the trace's anchor, and the array arguments follow.
        if node.op == "constant" and node.settings["is_argument"]:
            if dims.setdefault(node.settings["position"] - 1, dim) != dim:
                return {}
            continue
        below = (None,) * len(node.inputs) if dim is None else operand_dims(node, dim)
        if below is None:
            return {}
        pending += zip(node.inputs, below, strict=True)
    return {place: dim for place, dim in dims.items() if dim is not None}


@functools.lru_cache(maxsize=64)
def differs_only_in_size(left: Program, right: Program) -> bool:
    """False, for one, if the model computed a number from the count of its rows."""
    return _numbers(left) == _numbers(right)


def _numbers(program: Program) -> tuple[set[Node], set[int]]:
    nodes = graph.walk(program.nodes)
    # Zeros come and go with the shapes, as padding values and start indices.
    literals = {node for node in nodes if node.op == "literal" and node.settings["value"].any()}
    return literals, {node.settings["position"] for node in nodes if node.op == "constant"}
