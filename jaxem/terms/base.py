"""What every kind of term shares: cells, and the way between cells and rows."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.program import graph
from jaxem.program.factors import Factor
from jaxem.program.graph import Node
from jaxem.program.layout import latent_axis
from jaxem.support.arrays import float_type
from jaxem.support.tables import Axis, Dims, Kind, Sizes, Table, combine, contract, keep, total
from jaxem.terms.scope import Scope, Stacked

I, J, P, Q, F = (Axis(Kind.EVENT, name) for name in "ijpqf")  # noqa: E741
KEY = Axis(Kind.KEY, "key")

Cells = dict[str, Array]
"""Arrays with a term's cell axes first, then their own event axes."""

Statistics = dict[str, Array]
"""Sums over rows, weighted by responsibilities, for each cell."""

Collector = Callable[[Table], Statistics]


class Term:
    """One site's share of the log joint: a table for the E-step, statistics for the M-step."""

    has_fast_form = False

    def __init__(self, factor: Factor, sizes: Sizes, kept: Collection[Axis]) -> None:
        self.factor, self.site = factor, factor.site
        self.latents = tuple(sorted({latent_axis(z) for z in factor.placed.latents}))
        self.kept = {*kept, *self.latents}
        """The axes of its table; the site's other axes are summed."""
        axes = {latent_axis(z) for z in graph.variables(factor.cells, "latent")}
        for name, node in factor.cells.items():
            spans = zip(self._cell_dims(name), node.shape, strict=True)
            axes |= {axis for axis, size in spans if axis and axis.kind != Kind.EVENT and size > 1}
        self.axes = tuple(sorted(axes | ({KEY} if factor.keys else set())))
        self.shape = tuple({**sizes, KEY: math.prod(factor.keys.values())}[a] for a in self.axes)
        self.parameters = [node.name for node in graph.variables(factor.cells, "param")]
        inner = [sizes[axis] for axis in factor.dims if axis and axis.kind != Kind.ROWS]
        self.elements = math.prod(inner)
        """How many of the site's elements one row holds."""
        self.steps = math.prod(sizes[axis] for axis in factor.sliced if axis.kind == Kind.TIME)
        self.states = math.prod(sizes[axis] for axis in self.latents)

    def _cell_dims(self, name: str) -> Dims:
        return (P,) if name == "local" else self._dims(self.factor.cells[name])

    def _dims(self, node: Node) -> Dims:
        return (*self.factor.dims, I, J)[: len(node.shape)]

    def cell(self, name: str, scope: Scope) -> Array:
        node, dims = self.factor.cells[name], self._cell_dims(name)
        bounds = tuple(self.factor.keys.values())
        columns = np.indices(bounds).reshape(len(bounds), math.prod(bounds))
        keys = {
            key: (jnp.asarray(column, key.dtype), (KEY,))
            for key, column in zip(self.factor.keys, columns, strict=True)
        }
        events = {a: n for a, n in zip(dims, node.shape, strict=True) if a and a.kind == Kind.EVENT}
        sizes = dict(zip(self.axes, self.shape, strict=True)) | events
        return scope.table(node, dims, keys).full((*self.axes, *events), sizes)

    def cells(self, scope: Scope) -> Cells:
        return {name: self.cell(name, scope) for name in self.factor.cells}

    def width(self, fast: bool) -> int:
        """About how many numbers a pass holds for each row."""
        raise NotImplementedError

    @property
    def num_statistics(self) -> int:
        """About how many sums a pass keeps."""
        raise NotImplementedError

    @property
    def products(self) -> int:
        """What matrix products add to the work of a row, beyond its `width`."""
        return 0

    def coefficients(self, cells: Cells, fast: bool) -> Cells:
        """What a pass needs of the cells, computed once for all its blocks."""
        return cells

    def log_density(self, coefficients: Cells, rows: "Rows", fast: bool) -> tuple[Table, Collector]:
        """A block's log density, and the function from its responsibilities to statistics."""
        raise NotImplementedError

    def key_of_table(self, rows: "Rows") -> Table | None:
        """If its table runs along `KEY` and not along the rows, each row's place there."""
        return None

    def trusts_fast_form(self, cells: Cells) -> Any:
        return True

    def about_means(self, cells: Cells, statistics: Statistics) -> Statistics:
        """A fast pass's statistics in the usual form, which is about each cell's mean."""
        return statistics

    def expected(self, cells: Cells, anchor: Cells, statistics: Statistics) -> Array:
        """The expected log density at `cells`, up to a constant, from a pass made at `anchor`."""
        raise NotImplementedError

    def rounding(self, cells: Cells, statistics: Statistics) -> Array:
        """About how much rounding error the term adds to the log-likelihood."""
        return jnp.zeros(())

    def density_error(self, statistics: Statistics) -> Array:
        """Rounding error that the slope shares, as in a Student's t with a vast `df`."""
        return jnp.zeros(())

    def collapsed(self, cells: Cells, statistics: Statistics) -> Table | None:
        """Where a continuous density has narrowed to the rounding level of its own rows."""
        return None

    @property
    def spread(self) -> Any:
        """The nodes that can narrow its density, if it is continuous."""
        return None

    def counts(self, statistics: Statistics) -> Table:
        """The expected number of observations, if it has a `spread`."""
        raise NotImplementedError


class Rows:
    """A term's view of one block."""

    def __init__(self, term: Term, scope: Scope) -> None:
        self.term, self.scope, self.factor = term, scope, term.factor
        self.mask = self.table(term.factor.mask) if term.factor.mask else None
        indices = [scope.table(node, [None] * len(node.shape)) for node in term.factor.indices]
        self.key = combine(self._cell_of, *indices) if indices else None

    def _cell_of(self, *indices: Array) -> Array:
        whole = tuple(index.astype(int) for index in indices)
        return jnp.ravel_multi_index(whole, tuple(self.factor.keys.values()), mode="clip")

    def table(self, node: Node, local: Array | None = None) -> Table:
        given = (
            {self.factor.local: self._stacked(local)}
            if self.factor.local and local is not None
            else {}
        )
        return self.scope.table(node, self.term._dims(node), given)

    def _stacked(self, local: Array) -> Stacked:
        plates = [axis for axis in self.term.axes if axis.kind == Kind.PLATE]
        same = local[tuple(0 if axis in plates else slice(None) for axis in self.term.axes)]
        table = Table.of(same, (*(a for a in self.term.axes if a not in plates), P))
        table = table.take(KEY, self.key) if self.key else table
        axes = tuple(axis for axis in table.axes if axis != P)
        return table.on((*axes, P)), axes

    def observed(self) -> tuple[Table, Table | None]:
        """The value, and where it counts. A latent's mask is left to the E-step."""
        assert self.factor.x is not None
        x = self.table(self.factor.x)
        present = None if self.term.site.role == "latent" else self.mask
        if self.term.site.role != "latent":
            x = x.spread(self.factor.sliced, self.scope.sizes)
        if jnp.issubdtype(x.values.dtype, jnp.floating) and not self.factor.is_complete:
            seen = x.map(lambda values: ~jnp.isnan(values)).reduce(jnp.any, [I, J])
            present = seen if present is None else combine(jnp.logical_and, present, seen)
        return x.map(lambda values: values.astype(float_type())), present

    def base(self) -> Table | None:
        """The part of the log density that has no slope."""
        parts = [self.table(node) for node in (self.factor.base, self.factor.poison) if node]
        mask = None if self.term.site.role == "latent" else self.mask
        return self.summed(keep(mask, total(parts))) if parts else None

    def summed(self, table: Table) -> Table:
        """Sum a table over the site's elements, down to the term's own axes."""
        others = [axis for axis in self.factor.dims if axis and axis not in self.term.kept]
        return table.spread(others, self.scope.sizes).sum_to(self.term.kept)

    def lift(self, values: Array, *events: Axis) -> Table:
        """From cells to rows."""
        table = Table.of(values, (*self.term.axes, *events))
        return table.take(KEY, self.key) if self.key else table

    def collect(self, left: Table, right: Table, **events: int) -> Array:
        """From rows to cells: the sum of a product. `events` gives the sizes of axes to keep."""
        named = {Axis(Kind.EVENT, name): size for name, size in events.items()}
        sizes = dict(zip(self.term.axes, self.term.shape, strict=True)) | named
        sums = contract(left, right, [*sizes, *(self.key.axes if self.key else ())])
        if self.key:
            sums = sums.add_at(KEY, sizes[KEY], self.key)
        return sums.full(list(sizes), sizes)
