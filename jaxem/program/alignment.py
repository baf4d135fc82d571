"""Proofs that an array's axis runs along an axis of what it was computed from.

An operation is *mapped* over an axis of its result if slice i of the result needs only slice i
of some operands, and is computed the same way for every i. An operation missing from these
tables is never assumed to be mapped.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from jaxem.program.graph import VARIABLES, Node, body_of

OperandDims = tuple[int | None, ...] | None
"""Per operand, the dimension that runs along the axis, or None if it is read whole."""

_ELEMENTWISE = frozenset(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil clamp complex conj convert_element_type
    cos cosh cospi digamma div eq erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt
    igamma igamma_grad_a igammac imag integer_pow is_finite le lgamma log log1p log2 log2p1
    logistic lt max min mul name ne neg nextafter not one_minus_square or polygamma polynomial pow
    real reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub
    tan tanh tanpi xor zeta""".split()  # noqa: SIM905
)


def _alike(node: Node, dim: int, holds: bool = True) -> OperandDims:
    """The same dimension of every operand that has it."""
    if not holds:
        return None
    return tuple(dim if len(o.shape) > dim and o.shape[dim] != 1 else None for o in node.inputs)


def _whole(node: Node, dim: int) -> OperandDims:
    return _alike(node, dim, all(o.shape[dim] == node.shape[dim] for o in node.inputs if o.shape))


def _across(setting: str) -> Callable[[Node, int], OperandDims]:
    return lambda node, dim: _alike(node, dim, dim != node.settings[setting])


def _dropping(setting: str) -> Callable[[Node, int], OperandDims]:
    return lambda node, dim: (_others(node.inputs[0], node.settings[setting])[dim],)


def _others(node: Node, dims: Any) -> list[int]:
    return [dim for dim in range(len(node.shape)) if dim not in dims]


def _matrices(node: Node, dim: int) -> OperandDims:
    return _alike(node, dim, dim < len(node.inputs[0].shape) - 2)


def _broadcast(node: Node, dim: int) -> OperandDims:
    dims = list(node.settings["broadcast_dimensions"])
    spans = dim in dims and node.inputs[0].shape[dims.index(dim)] != 1
    return (dims.index(dim) if spans else None,)


def _reshape(node: Node, dim: int) -> OperandDims:
    before = node.inputs[0].shape
    place = math.prod(node.shape[:dim]), node.shape[dim]
    same = [i for i in range(len(before)) if (math.prod(before[:i]), before[i]) == place]
    return (same[0],) if same and node.settings["dimensions"] is None else None


def _stack(node: Node, dim: int) -> OperandDims:
    new = node.settings["axis"]
    return None if dim == new else (dim - (dim > new),) * len(node.inputs)


def _dot(node: Node, dim: int) -> OperandDims:
    summed, batch = node.settings["dimension_numbers"]
    left, right = (_others(node.inputs[i], (*summed[i], *batch[i])) for i in (0, 1))
    pairs = [*zip(*batch, strict=True), *((d, None) for d in left), *((None, d) for d in right)]
    return pairs[dim]


def _gather(node: Node, dim: int) -> OperandDims:
    numbers, operand = node.settings["dimension_numbers"], node.inputs[0]
    if dim not in numbers.offset_dims:
        index_dim = _others(node, numbers.offset_dims).index(dim)
        paired = zip(
            numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True
        )
        return dict(paired).get(index_dim), index_dim
    windows = _others(operand, numbers.collapsed_slice_dims + numbers.operand_batching_dims)
    source = windows[numbers.offset_dims.index(dim)]
    whole = operand.shape[source] == node.shape[dim] and source not in numbers.start_index_map
    return (source, None) if whole else None


def _scatter(node: Node, dim: int) -> OperandDims:
    numbers, updates = node.settings["dimension_numbers"], node.inputs[2]
    if dim in numbers.operand_batching_dims:
        index_dim = numbers.scatter_indices_batching_dims[numbers.operand_batching_dims.index(dim)]
        return dim, index_dim, _others(updates, numbers.update_window_dims)[index_dim]
    windows = _others(node, numbers.inserted_window_dims + numbers.operand_batching_dims)
    if dim not in windows or dim in numbers.scatter_dims_to_operand_dims:
        return None
    source = numbers.update_window_dims[windows.index(dim)]
    return (dim, None, source) if updates.shape[source] == node.shape[dim] else None


def _call(node: Node, dim: int) -> OperandDims:
    arguments, results = body_of(node.settings["call_jaxpr"])
    found = arrivals(results[node.settings["nth"]], dim)
    dims = [{d for source, d in found if source is argument} or {None} for argument in arguments]
    return tuple(each.pop() for each in dims) if all(len(each) == 1 for each in dims) else None


_RULES: dict[str, Callable[[Node, int], OperandDims]] = {
    **dict.fromkeys(_ELEMENTWISE, _alike),
    **dict.fromkeys(("slice", "dynamic_slice", "dynamic_update_slice", "split", "tile"), _whole),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), _across("axis")),
    **dict.fromkeys(("concatenate", "sort", "iota"), _across("dimension")),
    **dict.fromkeys(("cholesky", "triangular_solve", "eigh", "lu"), _matrices),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-mul"), _scatter),
    **{f"reduce_{op}": _dropping("axes") for op in ("sum", "prod", "max", "min", "and", "or")},
    "argmax": _dropping("axes"),
    "argmin": _dropping("axes"),
    "squeeze": _dropping("dimensions"),
    "unstack": lambda node, dim: (dim + (dim >= node.settings["axis"]),),
    "transpose": lambda node, dim: (node.settings["permutation"][dim],),
    "rev": lambda node, dim: _alike(node, dim, dim not in node.settings["dimensions"]),
    "pad": lambda node, dim: _alike(node, dim, not any(node.settings["padding_config"][dim])),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "stack": _stack,
    "dot_general": _dot,
    "gather": _gather,
    "custom_jvp_call": _call,
    "take_row": _alike,
}


def operand_dims(node: Node, dim: int) -> OperandDims:
    """How the operands line up with a dimension of the result; None if it is not mapped."""
    rule = _RULES.get(node.op)
    return rule(node, dim) if rule else None


@functools.lru_cache(maxsize=4096)
def arrivals(node: Node, dim: int | None) -> frozenset[tuple[Node, int | None]]:
    """Follow a dimension down to each variable: the dimension reached there, or None."""
    if dim is not None and node.shape[dim] == 1:
        dim = None
    if node.op in VARIABLES:
        return frozenset([(node, dim)])
    dims = None if dim is None or not node.reads else operand_dims(node, dim)
    if dims is None:
        return frozenset((variable, None) for variable in node.reads)
    return frozenset().union(*map(arrivals, node.inputs, dims))
