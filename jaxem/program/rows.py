"""From a computation on all rows to the same computation on one row."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxem.program import graph
from jaxem.program.alignment import Place, Places, operand_places, result_places, whole
from jaxem.program.graph import Node
from jaxem.program.jaxprs import derive
from jaxem.program.nested import Body, Nested
from jaxem.support.tables import Axis, Dims

_SHAPE_SETTINGS = ("shape", "new_sizes", "limit_indices")


def one_row(node: Node, dim: int, axis: Axis) -> Node:
    """The node cut to size 1 along `dim`, reading `row` variables in place of data.

    Every latent that has this axis must first be proved to line up with `dim`.
    """
    return _cut(node, whole(node, dim), axis)


def one_row_along(tree: Any, dims: Dims, axes: Sequence[Axis]) -> Any:
    """A pytree of nodes with these `dims`, cut along each of some axes."""
    for axis in axes:
        tree = jax.tree.map(lambda node, a=axis: one_row(node, dims.index(a), a), tree)
    return tree


def owner_of_row(index: Node, axis: Axis) -> Node:
    """Apart from any other use of that index, since each block numbers its owners afresh."""
    flat = derive(lambda values: values.ravel().astype(jnp.int32), index)
    return graph.node("row", (1,), flat.dtype, [flat], along=((axis, 0),), is_owner=True)


def _one(shape: Sequence[int], place: Place) -> tuple[int, ...]:
    return (*shape[: place.dim], shape[place.dim] // place.length, *shape[place.dim + 1 :])


@functools.lru_cache(maxsize=4096)
def _cut(node: Node, place: Place | None, axis: Axis) -> Node:
    if place is None:
        return node
    if node.op in ("latent", "argument"):
        return graph.alter(node, (), _one(node.shape, place))
    places = None if node.op == "row" else operand_places(node, place)
    if places is not None:
        row = _shrink(node, place, places, axis)
        # Data is computed once, unless it only repeats values that are cheaper to repeat late.
        if node.reads or not row.reads or node.op == "broadcast_in_dim":
            return row
    if place == whole(node, place.dim):
        return _look_up(node, place.dim, axis)
    before, after = node.shape[: place.dim], node.shape[place.dim + 1 :]
    apart = derive(lambda x: x.reshape(*before, place.outer, place.length, -1, *after), node)
    row = _look_up(apart, place.dim + 1, axis)
    return derive(lambda x: x.reshape(_one(node.shape, place)), row)


def _look_up(node: Node, dim: int, axis: Axis) -> Node:
    """One row of an array that is computed on all rows: beforehand, if it is data."""
    shape = _one(node.shape, Place(dim, node.shape[dim]))
    if node.op == "row":
        return graph.alter(node, node.inputs, shape, along=(*node.settings["along"], (axis, dim)))
    if not node.reads:
        return graph.node("row", shape, node.dtype, [node], along=((axis, dim),))
    position = _look_up(derive(lambda: jnp.arange(node.shape[dim])), 0, axis)
    inputs = node, derive(lambda index: index[0], position)
    return graph.node("take_row", shape, node.dtype, inputs, _take_row, dim=dim)


def _take_row(array: Any, position: Any, *, dim: int) -> Any:
    return lax.dynamic_slice_in_dim(array, position, 1, dim)


def _shrink(node: Node, place: Place, places: Places, axis: Axis) -> Node:
    inputs = [_cut(operand, p, axis) for operand, p in zip(node.inputs, places, strict=True)]
    settings: dict[str, Any] = {
        name: _one(node.settings[name], place) for name in _SHAPE_SETTINGS if name in node.settings
    }
    # A gather's window covers the axis, unless the index runs along it too.
    if node.op == "dynamic_slice" or (node.op == "gather" and places[1] is None):
        assert places[0] is not None
        settings["slice_sizes"] = _one(node.settings["slice_sizes"], places[0])
    if node.op == "nested":
        settings["call"] = _shrink_bodies(node, place, axis)
    return graph.alter(node, inputs, _one(node.shape, place), **settings)


def _shrink_bodies(node: Node, place: Place, axis: Axis) -> Nested:
    call = node.settings["call"]
    if call.is_stacked(call.output) and place.dim == 0:
        return replace(call, length=call.length // place.length)
    places = result_places(node, place) or {}

    def shrink(body: Body) -> Body:
        count = len(node.inputs)
        arguments = (_cut(a, places.get(i % count), axis) for i, a in enumerate(body.arguments))
        results = (
            _cut(result, places[target], axis)
            for result, target in zip(body.results, call.targets, strict=True)
        )
        return Body(tuple(arguments), tuple(results))

    return call.rebuilt(shrink)
