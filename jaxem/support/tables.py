"""Arrays with named axes, which broadcast by name and keep rows last, where they vectorise."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.support.linalg import long_matmul
from jaxem.support.steering import xp


class Kind(IntEnum):
    """What an axis runs over. Tables order their axes by kind."""

    EVENT = 0
    LATENT = 1
    KEY = 2
    PLATE = 3
    TIME = 4
    ROWS = 5


class Axis(NamedTuple):
    kind: Kind
    name: str


Dims = tuple[Axis | None, ...]
"""The axis that each dimension of an array runs along; None for a dimension of size 1."""

Sizes = Mapping[Axis, int]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Table:
    """An array that is constant along every axis that it does not name."""

    values: Array
    axes: tuple[Axis, ...] = field(metadata={"static": True})

    @staticmethod
    def of(values: Any, dims: Sequence[Axis | None] = ()) -> "Table":
        """Name the dimensions of an array. Those of size 1 are dropped."""
        named = [(a, n) for a, n in zip(dims, jnp.shape(values), strict=True) if a and n != 1]
        order = sorted(range(len(named)), key=named.__getitem__)
        values = xp.reshape(values, [size for _, size in named]).transpose(order)
        return Table(values, tuple(named[i][0] for i in order))

    @property
    def sizes(self) -> dict[Axis, int]:
        return dict(zip(self.axes, self.values.shape, strict=True))

    def on(self, dims: Sequence[Axis | None]) -> Array:
        """The array with these dimensions, of size 1 where the table is constant."""
        order = [self.axes.index(axis) for axis in dims if axis in self.axes]
        sizes = self.sizes
        return self.values.transpose(order).reshape([sizes.get(a, 1) if a else 1 for a in dims])

    def full(self, dims: Sequence[Axis | None], sizes: Sizes) -> Array:
        """The array with these dimensions, each at its whole size."""
        return xp.broadcast_to(self.on(dims), [sizes[a] if a else 1 for a in dims])

    def spread(self, axes: Iterable[Axis], sizes: Sizes) -> "Table":
        """Repeat the table along any of these axes that it lacks."""
        dims = sorted({*self.axes, *axes})
        return Table.of(self.full(dims, {**sizes, **self.sizes}), dims)

    def map(self, function: Callable[[Array], Array]) -> "Table":
        return Table(function(self.values), self.axes)

    def reduce(self, function: Callable[..., Array], axes: Collection[Axis]) -> "Table":
        positions = tuple(i for i, axis in enumerate(self.axes) if axis in axes)
        if not positions:
            return self
        kept = tuple(axis for axis in self.axes if axis not in axes)
        return Table(function(self.values, axis=positions), kept)

    def sum_to(self, axes: Collection[Axis]) -> "Table":
        return self.reduce(jnp.sum, set(self.axes) - set(axes))

    def rename(self, names: Mapping[Axis, Axis]) -> "Table":
        return Table.of(self.values, [names.get(axis, axis) for axis in self.axes])

    def take(self, axis: Axis, index: "Table") -> "Table":
        """Look `axis` up at each entry of `index`, whose axes take its place."""
        if axis not in self.axes:
            return self
        at = self.axes.index(axis)
        values = jnp.take(self.values, index.values, axis=at, mode="clip")
        return Table.of(values, self.axes[:at] + index.axes + self.axes[at + 1 :])

    def add_at(self, axis: Axis, size: int, index: "Table") -> "Table":
        """The transpose of `take`: sum each entry into the place that `index` names."""
        table = self.spread(index.axes, index.sizes)
        others = tuple(other for other in table.axes if other not in index.axes)
        values = table.on(index.axes + others)
        sums = jnp.zeros((size, *values.shape[len(index.axes) :]), values.dtype)
        return Table.of(sums.at[index.values].add(values, mode="clip"), (axis, *others))

    def __add__(self, other: "Table") -> "Table":
        return combine(operator.add, self, other)

    def __sub__(self, other: "Table") -> "Table":
        return combine(operator.sub, self, other)

    def __mul__(self, other: "Table") -> "Table":
        return combine(operator.mul, self, other)


def is_table(node: Any) -> bool:
    return isinstance(node, Table)


def union(*tables: Table) -> tuple[Axis, ...]:
    return tuple(sorted({axis for table in tables for axis in table.axes}))


def combine(function: Callable[..., Array], *tables: Table) -> Table:
    """Apply an elementwise function to tables, matched by axis name."""
    axes = union(*tables)
    return Table(function(*(table.on(axes) for table in tables)), axes)


def total(tables: Iterable[Table]) -> Table:
    tables = list(tables)
    return functools.reduce(operator.add, tables) if tables else Table.of(0.0)


def keep(where: Table | None, table: Table, otherwise: float = 0.0) -> Table:
    """The table where a condition holds; with no condition, everywhere."""
    if where is None:
        return table
    return combine(lambda holds, values: jnp.where(holds, values, otherwise), where, table)


def contract(left: Table, right: Table, kept: Collection[Axis]) -> Table:
    """Multiply two tables and sum over every axis that is not kept."""
    left, right = left.sum_to({*kept, *right.axes}), right.sum_to({*kept, *left.axes})
    axes = union(left, right)
    is_matmul = len(axes) > max(len(left.axes), len(right.axes)) and set(axes) - set(kept)
    if not is_matmul:
        return (left * right).sum_to(kept)
    summed = [axis for axis in axes if axis not in kept]
    shared = [axis for axis in left.axes if axis in right.axes and axis in kept]
    # XLA sums over rows up to twice as fast with the taller table first, if it is kept there.
    swap = axes[-1] in summed and 8 * left.values.size < right.values.size
    tables = (right, left) if swap else (left, right)
    free = [[axis for axis in table.axes if axis not in summed + shared] for table in tables]
    sizes = left.sizes | right.sizes

    def matrices(table: Table, *groups: list[Axis]) -> Array:
        values = table.on([axis for group in (shared, *groups) for axis in group])
        values = values.reshape([math.prod(sizes[a] for a in group) for group in (shared, *groups)])
        return values if shared else values[0]

    second = (
        matrices(tables[1], free[1], summed).mT
        if axes[-1] in summed
        else matrices(tables[1], summed, free[1])
    )
    first = matrices(tables[0], free[0], summed)
    product = long_matmul(first, second)
    product = lax.optimization_barrier(product) if swap else product
    out = shared + free[0] + free[1]
    return Table.of(product.reshape([sizes[axis] for axis in out]), out)
