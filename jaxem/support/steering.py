"""Array code that is written once, and runs in NumPy in a direct call and in JAX when traced.

NumPy needs no compiling, which is most of the time of a small fit. Arrays may have a leading
axis over several starts; a condition then has one entry for each.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from jaxem.support.arrays import float_type, under_transform

T = TypeVar("T")


class _ArrayModule:
    def __getattribute__(self, name: str) -> Any:
        return getattr(jnp if under_transform() else np, name)


xp: Any = _ArrayModule()
"""`jax.numpy` under a transformation, and else NumPy."""


def on_host(tree: T) -> T:
    """With NumPy arrays for all that is not traced."""
    return jax.tree.map(lambda a: a if isinstance(a, jax.core.Tracer) else np.asarray(a)[()], tree)


def without_slope(value: Any) -> Any:
    return lax.stop_gradient(value) if under_transform() else value


def possibly(condition: Any) -> bool:
    """False only if the condition is known to fail throughout, so that work can be left out."""
    return isinstance(condition, jax.core.Tracer) or bool(np.count_nonzero(condition))


@jax.custom_batching.custom_vmap
def anywhere(condition: Any) -> Any:
    """Whether it holds for any member of a caller's `vmap`, so that a branch stays a branch."""
    return condition.any()


anywhere.def_vmap(lambda size, batched, condition: (anywhere(condition), False))


def select(condition: Any, yes: T, no: T) -> T:
    """`where` for pytrees, with the condition along their leading axes."""
    if isinstance(condition, bool | np.bool_):
        return yes if condition else no
    if isinstance(yes, tuple) and not possibly(~condition):  # a record, already of whole shape
        return yes
    where = xp.where

    def along_leading_axes(a: Any, b: Any) -> Any:
        ndim = max(getattr(a, "ndim", 0), getattr(b, "ndim", 0))
        return a if a is b else where(condition[(..., *[None] * (ndim - condition.ndim))], a, b)

    return jax.tree.map(along_leading_axes, yes, no)


def dot(left: Any, right: Any) -> Any:
    """Along the last axis. Not a matrix product, whose threads would spin against XLA's."""
    return (left * right).sum(-1) if under_transform() else np.vecdot(left, right)


def take(tree: T, index: Any) -> T:
    return jax.tree.map(lambda stack: xp.asarray(stack)[index], tree)


def put(array: Any, index: Any, values: Any) -> Any:
    """The array with these entries set. In NumPy that is the same array."""
    if under_transform():
        return jnp.asarray(array).at[index].set(values)
    array[index] = values
    return array


def only(wanted: Any, function: Callable[..., T], tree: T, *others: Any) -> T:
    """The tree with the function applied to the wanted starts. NumPy spends nothing on the rest."""
    if under_transform() or wanted.all():
        return select(wanted, function(tree, *others), tree)
    index = np.flatnonzero(wanted)
    new = function(*jax.tree.map(lambda stack: stack[index], (tree, *others)))
    return jax.tree.map(lambda old, part: put(old.copy(), index, part), tree, new)


def sum_by(labels: Any, values: Any, count: int) -> Any:
    """The sums along the last axis for each label, on a new last axis."""
    if under_transform():
        return jax.ops.segment_sum(values.T, labels, count).T
    if values.ndim > 1 and len(values) > 8:  # then one product repays building its matrix
        marks = np.ones(len(labels), values.dtype), labels, np.arange(len(labels) + 1)
        return (sparse.csc_array(marks, (count, len(labels))) @ values.T).T
    if values.ndim > 1:
        return np.stack([sum_by(labels, each, count) for each in values])
    return np.bincount(labels, values, count).astype(values.dtype)


def branch(condition: Any, yes: Callable[[], T], no: Callable[[], T]) -> T:
    if isinstance(condition, jax.core.Tracer):
        return lax.cond(condition, yes, no)
    return yes() if condition else no()


def repeat(condition: Callable[[T], Any], body: Callable[[T], T], value: T) -> T:
    if under_transform():
        return lax.while_loop(condition, body, value)
    while condition(value):
        value = body(value)
    return value


def scan(step: Callable[[T, Any], tuple[T, Any]], carry: T, numbers: np.ndarray) -> tuple[T, Any]:
    """As `lax.scan`."""
    if under_transform():
        return lax.scan(step, carry, numbers)
    outputs = []
    for number in numbers.tolist():
        carry, output = step(carry, number)
        outputs.append(output)
    return carry, jax.tree.map(lambda *parts: np.array(parts), *outputs)


def each(function: Callable[[Any], T], count: int) -> T:
    """The results for 0, 1, ... `count` - 1, stacked."""
    return scan(lambda _, number: (None, function(number)), None, np.arange(count))[1]


def _mixed(bits: Any) -> Any:
    """The mixing function of MurmurHash3, after a step of the golden ratio."""
    bits = bits + np.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def uniform(key: Any, stream: Any, count: int) -> Any:
    """Draws inside (0, 1), by hashing their positions. JAX's own generator would need compiling."""
    salt = np.uint32(0)
    for word in (*key, stream):
        salt = _mixed(salt ^ xp.asarray(word).astype(np.uint32))
    bits = _mixed(_mixed(xp.arange(count, dtype=np.uint32) + salt) ^ salt)
    return ((bits >> 9).astype(float_type()) + 0.5) / 2**23


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A pytree of reals and flags as one vector, which goes to and from a device much faster."""

    vector: Any
    layout: Any = field(metadata={"static": True})

    @staticmethod
    def of(tree: Any, batch: tuple[int, ...] = ()) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        kinds = tuple((leaf.shape[len(batch) :], leaf.dtype == bool) for leaf in leaves)
        return Packed(joined(leaves, batch), (structure, kinds))

    def unpack(self) -> Any:
        vector, batch = self.vector, self.vector.shape[:-1]
        parts = [
            (vector[..., place].reshape(batch + shape)[()], is_flag)
            for place, shape, is_flag in _places(self.layout[1])
        ]
        return self.layout[0].unflatten([part != 0 if flag else part for part, flag in parts])


@functools.lru_cache(maxsize=64)
def _places(kinds: Any) -> list[tuple[slice, tuple[int, ...], bool]]:
    ends = np.cumsum([0, *(math.prod(shape) for shape, _ in kinds)]).tolist()
    return [(slice(ends[i], ends[i + 1]), shape, flag) for i, (shape, flag) in enumerate(kinds)]


def joined(arrays: Any, batch: tuple[int, ...]) -> Any:
    """The entries of some arrays as one vector of reals, after their shared leading axes."""
    parts = [np.zeros((*batch, 0), float_type()), *(a.reshape(*batch, -1) for a in arrays)]
    return xp.concatenate(parts, axis=-1, dtype=float_type())
