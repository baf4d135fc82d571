"""Runs a traced function in NumPy, for small jobs such as checking data.

Such a job takes microseconds, and compiling it a tenth of a second.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core
from scipy import special

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def _converted(x: Any, new_dtype: Any, **_: Any) -> Any:
    """As in XLA, NaN becomes the integer 0, and a float out of range the nearest integer."""
    if x.dtype.kind != "f" or np.dtype(new_dtype).kind not in "iu":
        return x.astype(new_dtype)
    ends = np.iinfo(new_dtype)
    inside = np.maximum(np.nan_to_num(x), ends.min).astype(new_dtype)
    return np.where(x >= ends.max, ends.max, inside)


def _placed(x: Any, shape: Sequence[int], dims: Sequence[int]) -> Any:
    sizes = dict(zip(dims, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]), shape)


def _gather(table: Any, indices: Any, **settings: Any) -> Any:
    numbers, window = settings["dimension_numbers"], settings["slice_sizes"]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [dim for dim in range(table.ndim) if dim not in gone]
    grid = np.indices(indices.shape[:-1], sparse=True)
    starts = {dim: indices[..., i] for i, dim in enumerate(numbers.start_index_map)}
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts |= {dim: grid[along] for dim, along in batching}
    # The result is built with the batch's axes first and the window's last, and then reordered.
    offsets = dict(zip(kept, np.indices([window[dim] for dim in kept], sparse=True), strict=True))
    inside, places = np.ones(indices.shape[:-1] + tuple(window[dim] for dim in kept), bool), []
    for dim, size in enumerate(table.shape):
        start = np.asarray(starts.get(dim, 0), int)[(..., *[None] * len(kept))]
        inside &= (start >= 0) & (start <= size - window[dim])
        places.append(np.clip(start, 0, size - window[dim]) + offsets.get(dim, 0))
    values = np.broadcast_to(table[tuple(places)], inside.shape)
    if settings["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        values = np.where(inside, values, settings["fill_value"])
    return np.moveaxis(values, range(indices.ndim - 1, values.ndim), numbers.offset_dims)


def _slice(x: Any, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _divide(x: Any, y: Any, **_: Any) -> Any:
    return (
        x / y if x.dtype.kind == "f" else np.where(y == 0, np.invert(y), (x - np.fmod(x, y)) // y)
    )


_SAME_NAME = "abs add ceil cos exp floor log log1p sign sin sqrt square tanh"
_ELEMENTWISE: dict[str, Any] = {name: getattr(np, name) for name in _SAME_NAME.split()}
_ELEMENTWISE |= {"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "pow": np.power}
_ELEMENTWISE |= {"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert}
_ELEMENTWISE |= {"eq": np.equal, "lt": np.less, "le": np.less_equal, "min": np.minimum}
_ELEMENTWISE |= {"ne": np.not_equal, "gt": np.greater, "ge": np.greater_equal, "max": np.maximum}
_ELEMENTWISE |= {"is_finite": np.isfinite, "lgamma": special.gammaln, "logistic": special.expit}
_REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min, "and": np.all, "or": np.any}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: lambda *x, f=f, **_: f(*x) for name, f in _ELEMENTWISE.items()},
    **{f"reduce_{n}": lambda x, axes, f=f, **_: f(x, axes) for n, f in _REDUCTIONS.items()},
    **dict.fromkeys(("copy", "name", "stage", "stop_gradient"), lambda x, **_: x),
    "broadcast_in_dim": lambda x, shape, **s: _placed(x, shape, s["broadcast_dimensions"]),
    "concatenate": lambda *x, dimension: np.concatenate(x, dimension),
    "convert_element_type": _converted,
    "div": _divide,
    "gather": _gather,
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: _placed(np.arange(shape[dimension]), shape, [dimension]),
    "rem": lambda x, y: np.where((y == 0) & (x.dtype.kind != "f"), x, np.fmod(x, y)),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "reshape": lambda x, new_sizes, **s: x.transpose(s["dimensions"] or range(x.ndim)).reshape(
        new_sizes
    ),
    "select_n": lambda which, *cases: np.choose(which, cases, mode="clip"),
    "slice": _slice,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *x, axis: np.stack(x, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


def equations(closed: Any) -> Iterator[Any]:
    """Those of a jaxpr, with calls opened."""
    for equation in closed.jaxpr.eqns:
        body = _CALLS.get(equation.primitive.name)
        yield from equations(equation.params[body]) if body else [equation]


def interpret(closed: Any, arguments: Sequence[Any]) -> list[np.ndarray]:
    """The results of a jaxpr whose `equations` are all in `OPERATIONS`."""
    jaxpr = closed.jaxpr
    given = zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True)
    values = {variable: np.asarray(value, variable.aval.dtype) for variable, value in given}

    def read(atom: Any) -> np.ndarray:
        is_literal = isinstance(atom, core.Literal)
        return np.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [*map(read, equation.invars)]
        if name in _CALLS:
            results = interpret(equation.params[_CALLS[name]], operands)
        else:
            results = [OPERATIONS[name](*operands, **equation.params)]
        for variable, result in zip(equation.outvars, results, strict=True):
            values[variable] = np.asarray(result, variable.aval.dtype)
    return [*map(read, jaxpr.outvars)]
