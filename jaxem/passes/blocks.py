"""Run a function over the rows in blocks that fit in cache, on one device or several."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxem.estep.eliminate import Plates
from jaxem.mstep.coordinates import Params
from jaxem.passes.partition import block_rows
from jaxem.passes.plan import Part
from jaxem.passes.problem import Problem
from jaxem.passes.stack import Stack
from jaxem.program.layout import top_member
from jaxem.support.tables import Axis, Kind, Table, is_table
from jaxem.terms.base import Cells
from jaxem.terms.scope import Scope


class Seed(NamedTuple):
    """Responsibilities for one latent, to take the place of its posterior."""

    labels: Table
    """The value of each of its elements."""
    leak: Table
    """The log responsibility that each value gets from the elements of the others."""


UNSEEDED, READ = -1, -2
"""Labels that leave the responsibilities to the parameters, so that one compiled pass serves the
whole search. With `READ` it also gives each element's membership."""


@dataclass(frozen=True)
class Block:
    """Some rows of one part."""

    part: Part
    index: int
    """The part's place in the plan."""
    scope: Scope
    plates: Plates
    weight: Table
    """How much each unit counts."""
    frequency: Table
    """How often it occurs: its weight in the model, times the number of rows that are the same."""
    seeds: dict[Axis, Seed]
    position: Any
    coefficients: list[Cells] = field(default_factory=list)
    """What each term needs of the parameters, computed once for all blocks."""
    fast: bool = False

    @property
    def first_label(self) -> Any:
        """Which tells a seeded pass from the other kinds."""
        return next((seed.labels.values.ravel()[0] for seed in self.seeds.values()), UNSEEDED)


Body = Callable[[Block], tuple[Any, Any]]
"""Gives a pytree that is summed over blocks, and one of tables that are joined along the rows."""


def block_of(
    problem: Problem, index: int, params: Params, seeds: Any = None, position: Any = 0
) -> Block:
    """All of a problem's rows as one block."""
    part, sizes = problem.plan.parts[index], problem.sizes(index)
    scope = replace(problem.scope(params), sizes=sizes)
    links = [
        (link.child, link.parent, Table(scope.known[part.owners[link.child]], (link.child,)))
        for link in part.group.links
    ]
    own = scope.table(part.weight, top_member(part.group).dims) if part.weight else Table.of(1.0)
    weight = (own * (problem.counts[index] or Table.of(1.0))).spread(part.group.units, sizes)
    for rows in problem.filled.keys() & sizes.keys():
        weight *= Table(jnp.arange(sizes[rows]) < problem.filled[rows], (rows,))
    frequency = own * problem.ties[index] if index in problem.ties else own
    return Block(part, index, scope, Plates(sizes, links), weight, frequency, seeds or {}, position)


def fold(
    problem: Problem, index: int, params: Params, body: Body, width: int, seeds: Any = None
) -> tuple[Any, Any]:
    """Apply `body` to each block of one part, or of the problem's `share` of it."""
    if not problem.is_divided(index):
        block = block_of(problem, index, params, seeds)
        if problem.share is not None:  # every share sees such a part, and the first counts it
            block = replace(block, weight=block.weight.map(lambda w: w * (problem.share == 0)))
        return body(block)
    if problem.mesh is not None:
        return _across_devices(problem, index, params, body, width), None
    if index not in problem.stacks:
        return _in_blocks(problem, index, params, body, width, seeds, 0)

    def of_stack(number: int, stack: Stack) -> tuple[Any, Any]:
        def apart(block: Block) -> tuple[Any, Any]:  # so that no two blocks share their draws
            return body(replace(block, position=block.position * len(stacks) + number))

        own, own_seeds = problem.of_stack(index, stack), _on_tables(stack.gathered, seeds)
        return _in_blocks(own, index, params, apart, width, own_seeds, stack.blocks)

    def joined(*tables: Table) -> Table:
        axes, sizes = tables[0].axes, tables[0].sizes | problem.sizes(index)
        whole = Table(jnp.zeros([sizes[axis] for axis in axes], tables[0].values.dtype), axes)
        for stack, table in zip(stacks, tables, strict=True):
            whole = stack.scattered(table, whole)
        return whole

    stacks = problem.stacks[index]
    sums, tables = zip(*(of_stack(*pair) for pair in enumerate(stacks)), strict=True)
    return jax.tree.map(lambda *each: sum(each), *sums), _on_tables(joined, *tables)


def _block_sizes(problem: Problem, index: int, width: int, blocks: int) -> dict[Axis, int]:
    """The length of a block along each axis of rows. `blocks` is their number, if that is set."""
    part, sizes = problem.plan.parts[index], problem.sizes(index)
    counts = {axis: size for axis, size in sizes.items() if axis.kind == Kind.ROWS}
    if blocks:
        return {axis: count // blocks for axis, count in counts.items()}
    ((rows, count),) = counts.items()
    blocks = -(-count // block_rows(part, math.ceil(width * problem.shortening(index))))
    size = max(2, -(-count // (blocks + -blocks % problem.shares)))
    # An odd number of cache lines, since rows a power of two apart evict each other.
    return {rows: min(size + (8 - size) % 16 * (size > 64), count)}


def _in_blocks(
    problem: Problem, index: int, params: Params, body: Body, width: int, seeds: Any, blocks: int
) -> tuple[Any, Any]:
    rows, counts = problem.plan.parts[index].group.rows, problem.sizes(index)
    sizes = _block_sizes(problem, index, width, blocks)
    assert rows is not None

    def along_rows(table: Table) -> Table:
        return table if sizes.keys() & table.axes else table.spread([rows], sizes)

    if sizes[rows] == counts[rows] and problem.shares == 1:
        sums, tables = body(block_of(problem, index, params, seeds))
        return sums, _on_tables(along_rows, tables)

    def start(i: Array, axis: Axis) -> Array:
        """The last block overlaps the one before, and the rows seen twice get no weight."""
        return jnp.minimum(i * sizes[axis], counts[axis] - sizes[axis])

    def cut(i: Array, axis: Axis, array: Array, dim: int) -> Array:
        return lax.dynamic_slice_in_dim(array, start(i, axis), sizes[axis], dim)

    @jax.jit
    @jax.checkpoint
    def visit(i: Array) -> tuple[Any, Any]:
        def of_block(table: Table) -> Table:
            for axis in sizes.keys() & table.axes:
                table = Table(cut(i, axis, table.values, table.axes.index(axis)), table.axes)
            return table

        own = replace(problem, filled={a: n - start(i, rows) for a, n in problem.filled.items()})
        for axis, size in sizes.items():
            own = own.along(axis, functools.partial(cut, i, axis), size)
        block = block_of(own, index, params, _on_tables(of_block, seeds), i)
        fresh = Table(start(i, rows) + jnp.arange(sizes[rows]) >= i * sizes[rows], (rows,))
        sums, tables = body(replace(block, weight=block.weight * fresh))
        return sums, _on_tables(along_rows, tables)

    def add(carry: tuple[Any, Any], i: Array) -> tuple[Any, None]:
        def join(whole: Table, own: Table) -> Table:
            place = start(i, own.axes[-1]), len(own.axes) - 1
            return whole.map(lambda a: lax.dynamic_update_slice_in_dim(a, own.values, *place))

        sums, tables = visit(i)
        return (jax.tree.map(jnp.add, carry[0], sums), _on_tables(join, carry[1], tables)), None

    def blank(like: Table) -> Table:
        return like.map(lambda a: jnp.zeros((*a.shape[:-1], counts[like.axes[-1]]), a.dtype))

    sums, tables = jax.eval_shape(visit, jnp.zeros((), int))
    empty = jax.tree.map(jnp.zeros_like, sums), _on_tables(blank, tables)
    each = -(-counts[rows] // sizes[rows] // problem.shares)
    order = (0 if problem.share is None else problem.share * each) + jnp.arange(each)
    # Backwards, so that a row which is seen twice is joined from the block in which it counts.
    return lax.scan(add, empty, order, reverse=True)[0]


def _on_tables(function: Callable[..., Table], *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=is_table)


def on_mesh(problem: Problem, mesh: jax.sharding.Mesh) -> Problem:
    """The problem on every device of a mesh, each of which will take its share of the blocks."""

    def place(array: Any) -> Array:
        if isinstance(array, jax.core.Tracer):
            return array
        array, everywhere = np.asarray(array), NamedSharding(mesh, PartitionSpec())
        return jax.make_array_from_callback(array.shape, everywhere, array.__getitem__)

    return replace(jax.tree.map(place, problem), mesh=mesh)


def _across_devices(problem: Problem, index: int, params: Params, body: Body, width: int) -> Any:
    mesh, whole = problem.mesh, PartitionSpec()

    def on_device(own: Problem) -> Any:
        own = replace(own, mesh=None, shares=mesh.size, share=lax.axis_index(mesh.axis_names))
        return lax.psum(fold(own, index, params, body, width)[0], mesh.axis_names)

    split = jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return split(problem)
