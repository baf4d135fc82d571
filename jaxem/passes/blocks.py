"""Run a function over the rows in blocks that fit in cache, on one device or several."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxem.estep.eliminate import Plates
from jaxem.mstep.coordinates import Params
from jaxem.passes.plan import Part
from jaxem.passes.problem import Problem
from jaxem.program import graph
from jaxem.program.layout import top_member
from jaxem.support.steering import on_host
from jaxem.support.tables import Axis, Table, is_table
from jaxem.terms.base import Cells
from jaxem.terms.scope import Scope


def _block_rows(width: int, has_chain: bool) -> int:
    """How many rows of this many numbers each to take at once. The CPU's figures are measured."""
    if jax.default_backend() != "cpu":
        return max(2, 2**27 // width)
    if has_chain:
        # Each step of a chain is a loop's step too, which only many sequences at once repay.
        return max(2, min(2**22 // width, max(120, 2**19 // width), 504))
    return max(2, min(2**20 // width, 4088))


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
        (
            link.child,
            link.parent,
            Table(graph.evaluate(link.index, scope.known).ravel(), (link.child,)),
        )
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
    """Apply `body` to each block of one part."""
    part = problem.plan.parts[index]
    rows = part.group.rows
    if rows is None or not part.is_divisible:
        block = block_of(problem, index, params, seeds)
        if problem.share is not None:  # every share sees such a part, and the first counts it
            block = replace(block, weight=block.weight.map(lambda w: w * (problem.share == 0)))
        return body(block)
    if problem.mesh is not None and rows in problem.filled:
        return _across_devices(problem, index, params, body, width), None
    count = problem.sizes(index)[rows]
    blocks = -(-count // _block_rows(width, any(step.chain for step in part.schedule.steps)))
    blocks += -blocks % problem.shares
    if blocks == 1:
        return body(block_of(problem, index, params, seeds))
    size = -(-count // blocks)
    # An odd number of cache lines, since rows a power of two apart evict each other.
    size = min(size + (8 - size) % 16, count) if size > 64 else size
    blocks = -(-count // size // problem.shares)
    first = 0 if problem.share is None else problem.share * blocks

    @jax.jit
    @jax.checkpoint
    def visit(i: Array) -> tuple[Any, Any]:
        # The last block overlaps the one before, and the rows seen twice get no weight.
        start = jnp.minimum(i * size, count - size)

        def cut(array: Array, dim: int) -> Array:
            return lax.dynamic_slice_in_dim(array, start, size, dim)

        own = _on_tables(
            lambda t: t.map(lambda v: cut(v, v.ndim - 1)) if rows in t.axes else t, seeds
        )
        block = block_of(_from_row(problem.along(rows, cut, size), start), index, params, own, i)
        fresh = Table(start + jnp.arange(size) >= i * size, (rows,))
        sums, tables = body(replace(block, weight=block.weight * fresh))
        return sums, _on_tables(lambda table: table.spread([rows], {rows: size}), tables)

    def add(i: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        sums, tables = visit(i)
        start = jnp.minimum(i * size, count - size)
        joined = jax.tree.map(
            lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, a.ndim - 1), carry[1], tables
        )
        return jax.tree.map(jnp.add, carry[0], sums), joined

    sums, tables = jax.eval_shape(visit, jnp.zeros((), int))
    empty = (
        jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), sums),
        jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], count), a.dtype), tables),
    )
    # Backwards, so that a row which is seen twice is joined from the block in which it counts.
    order = first + jnp.arange(blocks)
    return lax.scan(lambda carry, i: (add(i, carry), None), empty, order, reverse=True)[0]


def _on_tables(function: Callable[[Table], Table], tree: Any) -> Any:
    return jax.tree.map(function, tree, is_leaf=is_table)


def _from_row(problem: Problem, start: Array) -> Problem:
    """For a problem that was cut to the rows from `start` on, how many of them are real."""
    return replace(problem, filled={axis: count - start for axis, count in problem.filled.items()})


def _specs(problem: Problem) -> Problem:
    """The problem with each array replaced by how it is split over the mesh."""
    specs = jax.tree.map(lambda _: PartitionSpec(), problem)
    for axis, size in problem.resized:
        specs = specs.along(
            axis, lambda _, dim: PartitionSpec(*[None] * dim, problem.mesh.axis_names), size
        )
    return specs


def shard(problem: Problem, mesh: jax.sharding.Mesh) -> Problem:
    """Share the rows out over a mesh, repeating the last one with no weight to make them divide."""
    problem = on_host(problem.extended(lambda rows, _: rows + -rows % mesh.size))
    problem = replace(problem, mesh=mesh)

    def place(array: Any, spec: PartitionSpec) -> Array:
        if isinstance(array, jax.core.Tracer):
            return array
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    return jax.tree.map(place, problem, _specs(problem))


def _across_devices(problem: Problem, index: int, params: Params, body: Body, width: int) -> Any:
    mesh, rows = problem.mesh, problem.plan.parts[index].group.rows
    assert rows is not None

    def on_device(local: Problem) -> Any:
        sizes = tuple((axis, size // mesh.size) for axis, size in problem.resized)
        start = lax.axis_index(mesh.axis_names) * dict(sizes)[rows]
        local = _from_row(replace(local, mesh=None, resized=sizes), start)
        sums, _ = fold(local, index, params, body, width)
        return lax.psum(sums, mesh.axis_names)

    split = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(_specs(problem),),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return split(problem)
