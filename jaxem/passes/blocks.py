"""Run a function over the rows in blocks that fit in cache, on one device or several."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxem.estep.eliminate import Plates
from jaxem.mstep.coordinates import Params
from jaxem.passes.problem import Problem
from jaxem.program import graph
from jaxem.program.layout import top_member
from jaxem.support.tables import Table
from jaxem.terms.scope import Scope


def _block_rows(width: int, has_chain: bool) -> int:
    """How many rows of this many numbers each to take at once. The CPU's figures are measured."""
    if jax.default_backend() != "cpu":
        return max(2, 2**27 // width)
    if has_chain:
        # Each step of a chain is a loop's step too, which only many sequences at once repay.
        return max(2, min(2**22 // width, max(120, 2**19 // width), 504))
    return max(2, min(2**20 // width, 4088))


@dataclass(frozen=True)
class Block:
    scope: Scope
    plates: Plates
    weight: Table
    """How much each unit counts."""
    extras: Any
    position: Any


Body = Callable[[Block], tuple[Any, Any]]
"""Gives a pytree that is summed over blocks, and one of tables that are joined along the rows."""


def block_of(
    problem: Problem, index: int, params: Params, extras: Any = None, position: Any = 0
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
    weight = scope.table(part.weight, top_member(part.group).dims) if part.weight else Table.of(1.0)
    weight = (weight * (problem.counts[index] or Table.of(1.0))).spread(part.group.units, sizes)
    return Block(scope, Plates(sizes, links), weight, extras, position)


def fold(
    problem: Problem, index: int, params: Params, body: Body, width: int, extras: Any = None
) -> tuple[Any, Any]:
    """Apply `body` to each block of one part. `extras` holds tables that are cut along with it."""
    part = problem.plan.parts[index]
    rows = part.group.rows
    if rows is None or not part.is_divisible:
        block = block_of(problem, index, params, extras)
        if problem.share is not None:  # every share sees such a part, and the first counts it
            block = replace(block, weight=block.weight.map(lambda w: w * (problem.share == 0)))
        return body(block)
    if problem.mesh is not None:
        return _across_devices(problem, index, params, body, width), None
    count = problem.sizes(index)[rows]
    blocks = -(-count // _block_rows(width, any(step.chain for step in part.schedule.steps)))
    blocks += -blocks % problem.shares
    if blocks == 1:
        return body(block_of(problem, index, params, extras))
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
            lambda t: t.map(lambda v: cut(v, v.ndim - 1)) if rows in t.axes else t, extras
        )
        block = block_of(problem.along(rows, cut, size), index, params, own, i)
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
    return lax.scan(lambda carry, i: (add(i, carry), None), empty, first + jnp.arange(blocks))[0]


def _on_tables(function: Callable[[Table], Table], tree: Any) -> Any:
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, Table))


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
    problem = jax.tree.map(
        lambda a: a if isinstance(a, jax.core.Tracer) else np.asarray(a), problem
    )
    for index, part in enumerate(problem.plan.parts):
        if part.group.rows and part.is_divisible:
            problem = padded(problem, index, -problem.sizes(index)[part.group.rows] % mesh.size)
    problem = replace(problem, mesh=mesh)

    def place(array: Any, spec: PartitionSpec) -> Array:
        if isinstance(array, jax.core.Tracer):
            return array
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    return jax.tree.map(place, problem, _specs(problem))


def padded(problem: Problem, index: int, extra: int) -> Problem:
    """The same problem with `extra` more rows in one part, which count for nothing."""
    rows = problem.plan.parts[index].group.rows
    assert rows is not None
    count = problem.sizes(index)[rows]

    def extend(array: Any, dim: int, mode: str = "edge") -> Any:
        widths = [(0, extra * (d == dim)) for d in range(array.ndim)]
        return array.__array_namespace__().pad(array, widths, mode) if extra else array

    given = problem.counts[index] or Table(np.ones(count, problem.sample_size.dtype), (rows,))  # type: ignore[arg-type]
    counts = list(problem.counts)
    counts[index] = given.map(lambda values: extend(values, values.ndim - 1, "constant"))
    return replace(problem.along(rows, extend, count + extra), counts=counts)


def _across_devices(problem: Problem, index: int, params: Params, body: Body, width: int) -> Any:
    mesh = problem.mesh

    def on_device(local: Problem) -> Any:
        sizes = tuple((axis, size // mesh.size) for axis, size in problem.resized)
        sums, _ = fold(replace(local, mesh=None, resized=sizes), index, params, body, width)
        return lax.psum(sums, mesh.axis_names)

    split = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(_specs(problem),),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return split(problem)
