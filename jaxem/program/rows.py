"""From a computation on all rows to the same computation on one row."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxem.program import graph
from jaxem.program.alignment import operand_dims
from jaxem.program.graph import Node
from jaxem.tables import Axis, Kind

_SHAPE_SETTINGS = ("shape", "new_sizes", "limit_indices")


def _one(shape: Any, dim: int) -> tuple[int, ...]:
    return (*shape[:dim], 1, *shape[dim + 1 :])


def _row_of(data: Node, dim: int, axis: Axis) -> Node:
    """A variable that stands for one row of data computed beforehand on all rows."""
    if data.op == "row":
        along = (*data.settings["along"], (axis, dim))
        return graph.alter(data, data.inputs, _one(data.shape, dim), along=along)
    return graph.node("row", _one(data.shape, dim), data.dtype, [data], along=((axis, dim),))


@functools.lru_cache(maxsize=4096)
def one_row(node: Node, dim: int | None, axis: Axis) -> Node:
    """The node cut to size 1 along `dim`, reading `row` variables in place of data.

    Every latent that has this axis must first be proved to line up with `dim`.
    """
    if dim is None or node.shape[dim] == 1:
        return node
    if node.op in ("latent", "argument"):
        return graph.alter(node, (), _one(node.shape, dim))
    if node.op == "row":
        return _row_of(node, dim, axis)
    dims = operand_dims(node, dim)
    if dims is not None:
        row = _shrink(node, dim, dims, axis)
        # Data is computed once, unless it only repeats values that are cheaper to repeat late.
        if node.reads or not row.reads or node.op == "broadcast_in_dim":
            return row
    if not node.reads:
        return _row_of(node, dim, axis)
    position = _row_of(graph.derive(lambda: jnp.arange(node.shape[dim])), 0, axis)
    inputs = node, graph.derive(lambda index: index[0], position)
    return graph.node("take_row", _one(node.shape, dim), node.dtype, inputs, _take_row, dim=dim)


def _take_row(whole: Any, position: Any, *, dim: int) -> Any:
    return lax.dynamic_slice_in_dim(whole, position, 1, dim)


def _shrink(node: Node, dim: int, dims: tuple[int | None, ...], axis: Axis) -> Node:
    inputs = [one_row(operand, d, axis) for operand, d in zip(node.inputs, dims, strict=True)]
    if node.op == "custom_jvp_call":
        examples = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in inputs]
        closed = jax.make_jaxpr(_shrink_call(node, dim))(*examples)
        return graph.from_jaxpr(closed, inputs)[0]
    settings = {k: _one(node.settings[k], dim) for k in _SHAPE_SETTINGS if k in node.settings}
    if "slice_sizes" in node.settings and dims[0] is not None:
        settings["slice_sizes"] = _one(node.settings["slice_sizes"], dims[0])
    return graph.alter(node, inputs, _one(node.shape, dim), **settings)


def _shrink_call(node: Node, dim: int) -> Callable[..., Any]:
    """A function with its own derivative rule, such as softplus, on one row, with that rule."""
    arguments, results = graph.body_of(node.settings["call_jaxpr"])
    real = [i for i, each in enumerate(arguments) if jnp.issubdtype(each.dtype, jnp.inexact)]

    def on_row(result: Node, values: Any) -> Any:
        row = one_row(result, dim, Axis(Kind.ROWS, ""))
        return graph.evaluate(row, {v: values[v.settings["position"]] for v in row.reads})

    def slope(*values: Any) -> Any:
        def call(*varied: Any) -> Any:
            operands = dict(enumerate(values[: len(arguments)])) | dict(
                zip(real, varied, strict=True)
            )
            assert node.function is not None
            return node.function(*operands.values(), **node.settings)

        return jax.jvp(call, tuple(values[i] for i in real), values[len(arguments) :])[1]

    @jax.custom_jvp
    def function(*values: Any) -> Any:
        return on_row(results[node.settings["nth"]], values)

    @function.defjvp
    def _(values: Any, tangents: Any) -> Any:
        whole = graph.derive(slope, *graph.placeholders(arguments + [arguments[i] for i in real]))
        return function(*values), on_row(whole, [*values, *(tangents[i] for i in real)])

    return function
