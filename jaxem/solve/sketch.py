"""Random combinations of the rows of the Jacobian from parameters to the sites' outputs.

A few more of them than there are parameters have the Jacobian's rank, and about its condition
number, which a Gram matrix would square. They add over blocks of rows and over batches.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.mstep.coordinates import Params
from jaxem.passes.blocks import Block, fold
from jaxem.passes.problem import Problem
from jaxem.program import graph
from jaxem.program.outputs import essential, row_outputs
from jaxem.support.arrays import real
from jaxem.support.compiling import compiled
from jaxem.support.linalg import DIRECTIONS_AT_ONCE
from jaxem.support.steering import uniform
from jaxem.support.tables import Table, keep
from jaxem.terms.base import Rows, Term

SPARE = 8
"""With this many more combinations than parameters, no direction is missed by chance."""


def at_once(size: int) -> int:
    """How many combinations one call gives, for this many parameters."""
    return min(max(SPARE, size // 8), DIRECTIONS_AT_ONCE)


@compiled()
def sketch(problem: Problem, params: Params, x: Array, key: tuple[Any, Any], gain: Any) -> Array:
    """At the numerical parameters' coordinates `x`. The `gain` changes only the rounding."""
    numerical = problem.coordinates.only(problem.plan.groups.numerical)

    def combination(x: Array, number: Array) -> Array:
        moved, parts = params | numerical.values(x), range(len(problem.plan.parts))
        return gain * sum(_of_part(problem, i, moved, (*key, number, i)) for i in parts)

    return jax.vmap(jax.grad(combination), (None, 0))(x, jnp.arange(at_once(len(x)))) / gain


def _of_part(problem: Problem, index: int, params: Params, key: tuple[Any, ...]) -> Array:
    """A random combination of the outputs on each row, and of those in each cell that is used."""
    part, numerical = problem.plan.parts[index], set(problem.plan.groups.numerical)
    terms = [term for term in part.terms if not numerical.isdisjoint(term.parameters)]

    def on_block(block: Block) -> tuple[Any, None]:
        outputs, uses = [], []
        for term in terms:
            rows = Rows(term, block.scope)
            weight = _weight(rows, block)
            uses.append(rows.collect(weight, Table.of(1.0)))
            for table in map(rows.table, row_outputs(term.factor)):
                outputs.append((table.values, weight.sum_to(table.axes).on(table.axes)))
        return (_combined(outputs, (*key, block.position)), uses), None

    (on_rows, uses), _ = fold(problem, index, params, on_block, part.careful_width)
    in_cells = [
        (cell, used.reshape(used.shape + (1,) * (cell.ndim - used.ndim)))
        for term, used in zip(terms, uses, strict=True)
        for cell in _cell_outputs(term, problem, params)
    ]
    return on_rows + _combined(in_cells, key)


def _cell_outputs(term: Term, problem: Problem, params: Params) -> list[Array]:
    return [
        essential(term.factor, name, term.cell(name, problem.scope(params)))
        for name, node in term.factor.cells.items()
        if name != "local" and graph.variables(node, "param")
    ]


def _weight(rows: Rows, block: Block) -> Table:
    """How much each element counts: nothing if it is masked, missing, or has no trials."""
    factor = rows.factor
    weight = keep(
        rows.mask, block.plates.down(block.weight, [axis for axis in factor.dims if axis])
    )
    if factor.x:
        weight = keep(rows.observed()[1], weight)
    if factor.trials:
        weight = keep(rows.table(factor.trials).map(lambda trials: trials > 0), weight)
    return weight.map(real)


def _combined(outputs: list[tuple[Array, Array]], key: tuple[Any, ...]) -> Array:
    """A sum with random coefficients, whose variances are in proportion to the outputs' weights."""
    total = jnp.zeros(())
    for stream, (values, weight) in enumerate(outputs):
        draws = 2 * uniform(key, stream, values.size).reshape(values.shape) - 1
        total += (draws * jnp.sqrt(weight) * jnp.where(jnp.isinf(values), 0, values)).sum()
    return total
