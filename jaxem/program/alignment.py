"""Proofs that an array's axis runs along an axis of what it was computed from.

An operation is *mapped* over an axis of its result if slice i of the result needs only slice i
of some operands, and is computed the same way for every i. An operation missing from these
tables is never assumed to be mapped.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxem.program.graph import VARIABLES, Node
from jaxem.program.nested import CONDITION, Nested, Scan


class Place(NamedTuple):
    """Where an axis of `length` elements lies in an array.

    A reshape can merge it with others into one dimension, behind `outer` elements of theirs.
    """

    dim: int
    length: int
    outer: int = 1

    def at(self, dim: int | None) -> "Place | None":
        return None if dim is None else self._replace(dim=dim)


def whole(node: Node, dim: int | None) -> Place | None:
    """A dimension as an axis; None if the array is the same all along it."""
    return None if dim is None or node.shape[dim] == 1 else Place(dim, node.shape[dim])


Places = tuple[Place | None, ...]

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
    tan tanh tanpi xor zeta clz eq_to le_to lt_to mulhi population_count""".split()  # noqa: SIM905
)


def _alike(node: Node, dim: int, holds: bool = True) -> OperandDims:
    """The same dimension of every operand that has it."""
    if not holds:
        return None
    return tuple(dim if len(o.shape) > dim and o.shape[dim] != 1 else None for o in node.inputs)


def _uncut(node: Node, dim: int) -> OperandDims:
    return _alike(node, dim, all(o.shape[dim] == node.shape[dim] for o in node.inputs if o.shape))


def _across(setting: str) -> Callable[[Node, int], OperandDims]:
    return lambda node, dim: _alike(node, dim, dim != node.settings[setting])


def _dropping(setting: str) -> Callable[[Node, int], OperandDims]:
    return lambda node, dim: (_others(node.inputs[0], node.settings[setting])[dim],)


def _others(node: Node, dims: Any) -> list[int]:
    return [dim for dim in range(len(node.shape)) if dim not in dims]


def _batch(event_ndim: int) -> Callable[[Node, int], OperandDims]:
    return lambda node, dim: _alike(node, dim, dim < len(node.inputs[0].shape) - event_ndim)


def _broadcast(node: Node, dim: int) -> OperandDims:
    dims = list(node.settings["broadcast_dimensions"])
    spans = dim in dims and node.inputs[0].shape[dims.index(dim)] != 1
    return (dims.index(dim) if spans else None,)


def _triangular_solve(node: Node, dim: int) -> OperandDims:
    is_each_system = dim == len(node.shape) - (1 if node.settings["left_side"] else 2)
    return (None, dim) if is_each_system else _batch(2)(node, dim)


def _window(node: Node, dim: int) -> OperandDims:
    single = node.settings["window_dimensions"][dim] == node.settings["window_strides"][dim] == 1
    return _uncut(node, dim) if single and not any(node.settings["padding"][dim]) else None


def _convolution(node: Node, dim: int) -> OperandDims:
    numbers = node.settings["dimension_numbers"]
    is_batch = dim == numbers.out_spec[0] and node.settings["batch_group_count"] == 1
    return (numbers.lhs_spec[0], None) if is_batch else None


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
    uncut = operand.shape[source] == node.shape[dim] and source not in numbers.start_index_map
    return (source, None) if uncut else None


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


_OF_MATRICES = """cholesky eig eigh geqrf hessenberg householder_product lu qr schur svd
    tridiagonal""".split()  # noqa: SIM905
_SCATTERS = ("scatter", *(f"scatter-{op}" for op in ("add", "sub", "mul", "max", "min")))

_RULES: dict[str, Callable[[Node, int], OperandDims]] = {
    **dict.fromkeys(_ELEMENTWISE, _alike),
    **dict.fromkeys(("slice", "dynamic_slice", "dynamic_update_slice", "split", "tile"), _uncut),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), _across("axis")),
    **dict.fromkeys(("concatenate", "sort", "iota"), _across("dimension")),
    **dict.fromkeys(_OF_MATRICES, _batch(2)),
    **dict.fromkeys(("lu_pivots_to_permutation", "tridiagonal_solve"), _batch(1)),
    **dict.fromkeys(_SCATTERS, _scatter),
    **{f"reduce_window_{op}": _window for op in ("sum", "max", "min")},
    **{f"reduce_{op}": _dropping("axes") for op in ("sum", "prod", "max", "min", "and", "or")},
    "argmax": _dropping("axes"),
    "argmin": _dropping("axes"),
    "squeeze": _dropping("dimensions"),
    "unstack": lambda node, dim: (dim + (dim >= node.settings["axis"]),),
    "transpose": lambda node, dim: (node.settings["permutation"][dim],),
    "rev": lambda node, dim: _alike(node, dim, dim not in node.settings["dimensions"]),
    "pad": lambda node, dim: _alike(node, dim, not any(node.settings["padding_config"][dim])),
    "broadcast_in_dim": _broadcast,
    "triangular_solve": _triangular_solve,
    "top_k": _across("axis"),
    "fft": lambda node, dim: _batch(len(node.settings["fft_lengths"]))(node, dim),
    "conv_general_dilated": _convolution,
    "stack": _stack,
    "dot_general": _dot,
    "gather": _gather,
    "take_row": _alike,
}


def _reshape(node: Node, place: Place) -> Places | None:
    """The axis must have as many elements before it in the operand, and fit in one dimension."""
    shape = node.inputs[0].shape
    before, passed = math.prod(node.shape[: place.dim]) * place.outer, 1
    for dim in node.settings["dimensions"] or range(len(shape)):
        if before % passed == 0 and (passed * shape[dim]) % (before * place.length) == 0:
            return (Place(dim, place.length, before // passed),)
        passed *= shape[dim]
    return None


def result_places(node: Node, place: Place) -> dict[int, Place | None] | None:
    """Where the axis lies for the bodies of a nested operation, by operand and target.

    What a loop carries must stay in its place from step to step. None if it is not mapped.
    """
    call: Nested = node.settings["call"]
    places = {call.output: place.at(place.dim - call.is_stacked(call.output))}
    if CONDITION in call.targets:
        is_batched = place.dim < len(call.bodies[0].results[-1].shape)
        places[CONDITION] = place if is_batched else None
    pending = list(places)
    for target in pending:
        bodies = call.bodies if target in call.targets else ()
        for body in bodies:
            found = sources(body.results[call.targets.index(target)], places[target])
            for source, there in found:
                if source.op != "argument":
                    return None
                operand = source.settings["position"] % len(node.inputs)
                pending += [operand] * (operand not in places)
                if places.setdefault(operand, there) != there:
                    return None
    return places


def _nested(node: Node, place: Place) -> Places | None:
    call, operands = node.settings["call"], range(len(node.inputs))
    if call.is_stacked(call.output) and place.dim == 0:
        is_map = isinstance(call, Scan) and not call.carries
        return tuple(place if call.is_stacked(i) else None for i in operands) if is_map else None
    inner = result_places(node, place)
    if inner is None:
        return None
    return tuple(
        there.at(there.dim + call.is_stacked(i)) if (there := inner.get(i)) else None
        for i in operands
    )


@functools.lru_cache(maxsize=4096)
def operand_places(node: Node, place: Place) -> Places | None:
    """Where an axis of the result lies in each operand; None if it is not mapped."""
    if node.op == "reshape":
        return _reshape(node, place)
    if node.op == "nested":
        return _nested(node, place)
    dims = _RULES[node.op](node, place.dim) if node.op in _RULES else None
    return None if dims is None else tuple(map(place.at, dims))


@functools.lru_cache(maxsize=4096)
def sources(node: Node, place: Place | None) -> frozenset[tuple[Node, Place | None]]:
    """Follow an axis down to each variable, and to each operation that is not mapped over it."""
    if node.op in VARIABLES:
        return frozenset([(node, place)])
    places = place and operand_places(node, place)
    if places is None:
        read_whole = frozenset((variable, None) for variable in node.reads)
        return read_whole | {(node, place)} if place else read_whole
    return frozenset().union(*map(sources, node.inputs, places))


def arrivals(node: Node, dim: int | None) -> set[tuple[Node, int | None]]:
    """Follow a dimension down to each variable: the dimension reached there, or None."""
    return {
        (source, place.dim if place and place == whole(source, place.dim) else None)
        for source, place in sources(node, whole(node, dim))
        if source.op in VARIABLES
    }
