"""Arrays on their way in from the caller and out again, and the precision in between."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from scipy import sparse

from jaxem.support.errors import DataError

_ALIGNMENT = 64
_SPACES: "weakref.WeakValueDictionary[Any, np.ndarray]" = weakref.WeakValueDictionary()
"""The memory behind each held array, by its `_identity`."""

with jax.core.eval_context():
    _NO_TRANSFORM = get_opaque_trace_state()


class Precise(np.ndarray):
    """A NumPy array that also takes a traced index, so that it can stand in a NumPyro program."""

    def __getitem__(self, index: Any) -> Any:
        if is_traced(index):
            return jnp.asarray(self.view(np.ndarray))[index]
        return super().__getitem__(index)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(Precise)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


def indexable(value: Any) -> Any:
    """A value that a latent can index, if it is an array."""
    return value.view(Precise) if isinstance(value, np.ndarray) else value


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array)


def under_transform() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or a JAX loop."""
    return get_opaque_trace_state() != _NO_TRANSFORM


@contextmanager
def precision(dtype: Any) -> Iterator[None]:
    """Compute in `dtype`, unless a caller's transformation has already settled the precision."""
    if under_transform():
        yield
    else:
        with jax.enable_x64(np.dtype(dtype) == np.float64):
            yield


def float_type() -> np.dtype:
    """The floating type now in force."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def epsilon() -> float:
    return float(np.finfo(float_type()).eps)


def real(value: Any) -> Any:
    return jnp.asarray(value).astype(float_type())


def promote(value: Any, ndim: int) -> Any:
    """An array with leading axes of size 1, up to this many axes."""
    value = jnp.asarray(value)
    return value.reshape((1,) * (ndim - value.ndim) + value.shape)


def is_key(leaf: Any) -> bool:
    return is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def read_only(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        leaf.flags.writeable = False
    return leaf


def result(tree: Any) -> Any:
    """Hand arrays to the caller with all their digits. Call it outside `precision`."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer | np.int32):  # a count or a status needs no device
            return leaf
        held = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if held == leaf.dtype:
            return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)
        if jnp.issubdtype(held, jnp.integer):
            return jax.device_put(np.asarray(leaf).astype(held))
        return read_only(np.asarray(leaf).view(Precise))

    return jax.tree.map(convert, tree)


def held(array: Any) -> Any:
    """A copy on the device, so that a fit outlives changes to the caller's array."""
    if isinstance(array, jax.Array):
        return array
    # On a CPU, `device_put` shares an aligned NumPy array whatever `may_alias` says, and copies any
    # other only later. So copy it here, to where it need not be copied again.
    array = np.asarray(array)
    space = np.empty(array.nbytes + array.nbytes // 8 + _ALIGNMENT, np.uint8)
    copy = _view(space, array.shape, array.dtype)
    copy[...] = array
    _SPACES[_identity(copy)] = space
    with jax.core.eval_context():
        return jax.device_put(copy)


def _identity(array: np.ndarray) -> Any:
    """The address alone would also match a view of the array's first entries."""
    return array.ctypes.data, array.shape, array.strides, array.dtype


def _view(space: np.ndarray, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, space, -space.ctypes.data % _ALIGNMENT)


def extended(array: Any, dim: int, length: int) -> Any:
    """The array with its last entry along `dim` repeated, up to this length."""
    count = array.shape[dim]
    if count == length or is_traced(array):
        return array if count == length else array.take(np.arange(length), dim, mode="clip")
    array = np.asarray(array)
    space = _SPACES.get(_identity(array))
    if dim or space is None or array.nbytes // count * length + _ALIGNMENT > space.size:
        return held(array.take(np.arange(length), dim, mode="clip"))
    longer = _view(space, (length, *array.shape[1:]), array.dtype)  # `held` left room for this
    longer[count:] = array[-1]
    return jax.device_put(longer)


def clean(tree: Any) -> Any:
    """Turn lists and data frames into arrays, and widen narrow numbers, changing nothing given."""
    return jax.tree.map(_clean_leaf, tree, is_leaf=_is_table)


def _is_table(value: Any) -> bool:
    """Whether this is a list of numbers, or of such lists. A list of arrays is a container."""
    return isinstance(value, list) and all(
        item is None or isinstance(item, int | float | np.number | np.bool_) or _is_table(item)
        for item in value
    )


def _is_number(cell: Any) -> bool:
    is_numeric = cell is None or isinstance(cell, int | float | np.number | np.bool_)
    return is_numeric and not isinstance(cell, np.timedelta64)


def _clean_leaf(leaf: Any) -> Any:
    if sparse.issparse(leaf):
        raise DataError(
            "An argument is a sparse matrix. Give it in long format, as the `row`, `col` and "
            "`data` of `matrix.tocoo()`, with the counts as weights under `handlers.scale`."
        )
    if isinstance(leaf, np.ma.MaskedArray):
        leaf = np.ma.filled(leaf.astype(float), np.nan) if np.ma.is_masked(leaf) else leaf.data
    elif isinstance(leaf, list) or hasattr(leaf, "to_numpy"):
        leaf = _numbers(leaf)
    elif isinstance(leaf, np.ndarray) and leaf.dtype == object:
        leaf = _numbers(leaf.tolist())
    if not is_array(leaf) or is_key(leaf):
        return leaf
    if leaf.dtype.kind in "mM":
        raise DataError(
            f"An argument holds {leaf.dtype} values. Give times as numbers in a unit of your "
            "choice, as in `durations / np.timedelta64(1, 'D')`."
        )
    for kind, widest in ((jnp.floating, np.float64), (jnp.integer, np.int64)):
        if jnp.issubdtype(leaf.dtype, kind):
            wide = jax.dtypes.canonicalize_dtype(widest)
            if isinstance(leaf, jax.Array) and (leaf.dtype == wide or is_traced(leaf)):
                return leaf.astype(wide)
            # A fresh view, since JAX remembers the precision at which it last saw an array.
            return np.asarray(leaf, wide).view()
    if isinstance(leaf, np.ndarray) and leaf.dtype != bool:
        raise DataError(f"An argument holds {leaf.dtype} values. Code them as numbers, from 0.")
    return leaf


def _numbers(table: Any) -> Any:
    """A list, column or frame as an array, with NaN for each missing cell."""
    if isinstance(table, list):
        try:
            values = np.asarray(table)
        except ValueError:
            return [_clean_leaf(row) for row in table]  # ragged: left to the model to pad
    else:
        values = np.asarray(table.to_numpy())
        if values.dtype == object and hasattr(table, "isna"):
            values = np.where(np.asarray(table.isna()), np.array(None), values)
    if values.dtype != object:
        return values
    for index, cell in np.ndenumerate(values):
        if not _is_number(cell):
            raise DataError(
                f"An argument holds {cell!r} at index {index}, which is not a number. "
                "Code categories as integers from 0, and missing cells as NaN."
            )
    known = np.array(values.tolist())
    return values.astype(float) if known.dtype == object else known
