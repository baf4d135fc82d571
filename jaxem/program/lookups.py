"""Where a program indexes an array, and the range that an index is proved to stay in."""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from jaxem.program import graph
from jaxem.program.graph import Node


class Lookup(NamedTuple):
    """One index of one operation."""

    node: Node
    operand: int
    """The operand that holds it, in this column if that holds several."""
    column: int | None
    indices: Node
    """The least part of the graph that is known to hold it."""
    dim: int
    length: int
    """How many values are in range."""


def lookups(node: Node) -> Iterator[Lookup]:
    table = node.inputs[0] if node.inputs else node
    if node.op in ("dynamic_slice", "dynamic_update_slice"):
        first = len(node.inputs) - len(table.shape)
        window = node.shape if node.op == "dynamic_slice" else node.inputs[1].shape
        for dim, index in enumerate(node.inputs[first:]):
            yield Lookup(node, first + dim, None, index, dim, table.shape[dim] - window[dim] + 1)
    elif node.op == "gather" or node.op.startswith("scatter"):
        numbers, index = node.settings["dimension_numbers"], node.inputs[1]
        dims = numbers.start_index_map if node.op == "gather" else numbers[2]
        window = node.settings.get("slice_sizes", (1,) * len(table.shape))
        is_stacked = index.op == "concatenate" and len(index.inputs) == len(dims) > 1
        is_stacked = is_stacked and index.settings["dimension"] == len(index.shape) - 1
        for column, dim in enumerate(dims):
            own = index.inputs[column] if is_stacked else index
            yield Lookup(node, 1, column, own, dim, table.shape[dim] - window[dim] + 1)


def clips(node: Node) -> bool:
    """Whether the program asked for an index out of range to stand for the nearest entry."""
    # Under `vmap` a plain `table[i]` is clipped too, but keeps the axis that it indexes.
    is_plain = node.op == "gather" and not node.settings["dimension_numbers"].collapsed_slice_dims
    return node.settings.get("mode") == GatherScatterMode.CLIP and not is_plain


def fills(node: Node) -> bool:
    """Whether it asked for a value to stand in. JAX's own is NaN, True or an extreme integer."""
    value = node.settings.get("fill_value")
    if node.settings.get("mode") != GatherScatterMode.FILL_OR_DROP or value is None:
        return False
    if jnp.issubdtype(node.dtype, jnp.integer):
        return value != (np.iinfo(node.dtype).min or np.iinfo(node.dtype).max)
    return not (value is True or np.isnan(value))


_ARITHMETIC: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "max": max,
    "min": min,
    "lt": operator.lt,
    "neg": operator.neg,
    "clamp": lambda *a: sorted(a)[1],
}
_KEEP_VALUES = frozenset({"broadcast_in_dim", "name", "reshape", "rev", "slice", "squeeze"})
_KEEP_VALUES |= {"concatenate", "convert_element_type", "stack", "transpose"}


@functools.lru_cache(maxsize=4096)
def extent(node: Node) -> tuple[int, int] | None:
    """The least and greatest value of whole numbers, where that shows without any data."""
    if node.op == "latent":
        return node.settings["low"], node.settings["low"] + node.settings["size"] - 1
    if node.op == "iota":
        return 0, node.shape[node.settings["dimension"]] - 1
    if node.op == "literal" and node.size and node.dtype.kind in "biu":
        return int(node.settings["value"].min()), int(node.settings["value"].max())
    if node.op not in {*_ARITHMETIC, *_KEEP_VALUES, "select_n"}:
        return (0, 1) if node.dtype == bool else None
    ends: list[Any] = [extent(operand) for operand in node.inputs]
    if node.op == "select_n":
        ends = ends[1:][ends[0][0] : ends[0][1] + 1] if ends[0] else ends[1:]
    if None in ends or node.dtype == bool and node.op == "convert_element_type":  # noqa: RUF021
        return (0, 1) if node.dtype == bool else None
    if node.op in _ARITHMETIC:  # each is monotone in each operand, so the corners are the extremes
        ends = [[_ARITHMETIC[node.op](*corner)] for corner in itertools.product(*ends)]
    return int(min(map(min, ends))), int(max(map(max, ends)))


def bare_index(lookup: Lookup) -> list[Node]:
    """The way down from an index, through repeats and casts, to the array that holds its values."""
    way = [lookup.indices]
    while way[-1].op in ("broadcast_in_dim", "convert_element_type"):
        way.append(way[-1].inputs[0])
    return way


def keys_of(tree: Any) -> dict[Node, int]:
    """Row data that is used only as an index, with how many values make a difference."""
    nodes = graph.walk(tree, lambda each: each.op in graph.VARIABLES)
    counts: dict[Node, int] = {}
    ways: set[Node] = set()
    for lookup in (each for node in nodes if node.op == "gather" for each in lookups(node)):
        *casts, index = bare_index(lookup)
        ways.update(casts)
        if index.op in ("row", "argument") and not fills(lookup.node):
            counts[index] = max(lookup.length, counts.get(index, 0))
            ways |= {lookup.node, lookup.node.inputs[1]}
    # Past its range a key is clipped, which only a lookup does too.
    others = {each for node in nodes if node not in ways for each in node.inputs}
    others = {each.inputs[0] if each.op == "convert_element_type" else each for each in others}
    others = set(map(graph.bare, others))
    return {index: count for index, count in counts.items() if index not in others}
