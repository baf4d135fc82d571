"""The partition of the data into whole units, which blocks, cores, devices and subsamples share.

Plain rows are cut where they lie. Uneven units are first laid out in *stacks*, whose blocks have
one shape: long format is sorted by owner, ragged sequences are grouped by length, and wide
normal rows by their number of gaps.
"""

import itertools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.passes.plan import Part
from jaxem.passes.stack import NOWHERE, Stack
from jaxem.program import graph
from jaxem.support.arrays import held
from jaxem.support.compiling import compiled_if_large
from jaxem.support.steering import on_host, xp
from jaxem.support.tables import Axis, Kind, Table, combine
from jaxem.terms import gaps
from jaxem.terms.base import I, Rows
from jaxem.terms.normal import Normal

if TYPE_CHECKING:
    from jaxem.passes.problem import Problem

LEAST_SAVING, LEAST_SAVED_SHARE = 1_000_000, 0.2
"""Each stack is compiled, so one more must spare a pass this many numbers, and this share."""
MOST_STACKS = 5
OWNERS_PER_BLOCK = 4
"""At least, since a block can be longer than the others by one owner's rows."""


def block_rows(part: Part, width: int) -> int:
    """How many rows of this many numbers each to take at once. The CPU's figures are measured."""
    if jax.default_backend() != "cpu":
        rows = 2**27 // width
    elif any(step.chain for step in part.schedule.steps):
        # Each step of a chain is a loop's step too, which only many sequences at once repay.
        rows = min(2**22 // width, max(120, 2**19 // width), 504)
    else:
        rows = min(2**19 // width, 4088)
    # Each block adds to all the statistics, which should be the lesser part of its work.
    return max(2, rows, 4 * sum(term.num_statistics for term in part.terms) // width)


def stacks_of(problem: "Problem") -> dict[int, list[Stack]]:
    """For the parts whose units are uneven, and large enough to gain. The data must be at hand."""
    found = {}
    for index, part in enumerate(problem.plan.parts):
        if part.is_divisible:
            lay_out = _by_owner if part.owners else _by_length if masked_time(part) else _by_gaps
            found[index] = lay_out(problem, index)
    return {index: stacks for index, stacks in found.items() if stacks}


def _stack(
    problem: "Problem", positions: dict[Axis, Any], owners: dict[Axis, Any], blocks: int
) -> Stack:
    laid_out = taken(problem, positions, owners)
    pairs = zip(laid_out.data, problem.data, strict=True)
    data = [None if own is whole else held(own) for own, whole in pairs]
    return Stack(data, jax.tree.map(held, positions), blocks)


def taken(problem: "Problem", positions: dict[Axis, Any], owners: dict[Axis, Any]) -> "Problem":
    """The entries at these positions along each axis, with new owners for rows in long format."""
    # The shortest cut comes first, since it spares the others the most.
    for axis, index in sorted(positions.items(), key=lambda pair: len(pair[1])):

        def take(array: Any, dim: int, index: Any = index) -> Any:
            return xp.take(on_host(array), index, dim, mode="clip")

        problem = problem.along(axis, take, len(index))
    new = {
        node: owners[a] for p in problem.plan.parts for a, node in p.owners.items() if a in owners
    }
    pairs = zip(problem.plan.inputs, problem.data, strict=True)
    return replace(problem, data=[new.get(node, array) for node, array in pairs])


# Long format


def owners_of(problem: "Problem", index: int) -> dict[Axis, np.ndarray]:
    """A row that is absent may name any owner."""
    part, known = problem.plan.parts[index], problem.scope({}).known
    assert part.group.rows is not None
    last = problem.sizes(index)[part.group.rows] - 1
    return {axis: np.clip(on_host(known[node]), 0, last) for axis, node in part.owners.items()}


def rows_of(owner: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of these units' rows, unit by unit; and the place of each one's owner."""
    counts = np.bincount(owner, minlength=units.max() + 1)
    places = np.repeat(np.arange(len(units)), counts[units])
    shifts = counts.cumsum()[units] - counts[units].cumsum()
    return np.argsort(owner, stable=True)[np.arange(len(places)) + shifts[places]], places


def _by_owner(problem: "Problem", index: int) -> list[Stack]:
    """Blocks of about equal numbers of rows. A spare owner in each takes the rows that pad it."""
    part, owners = problem.plan.parts[index], owners_of(problem, index)
    rows = part.group.rows
    assert rows is not None
    count = problem.sizes(index)[rows]
    loads = 1 + sum(np.bincount(owner, minlength=count) for owner in owners.values())
    total = np.cumsum(loads)
    wanted = max(block_rows(part, part.careful_width), OWNERS_PER_BLOCK * np.max(loads))
    if total[-1] <= 2 * wanted:
        return []
    block_of_unit = np.unique((total - 1) // wanted, return_inverse=True)[1]
    blocks = int(block_of_unit[-1]) + 1

    def in_blocks(values: np.ndarray, block: np.ndarray, filling: int) -> np.ndarray:
        places = np.arange(len(block)) - np.searchsorted(block, block)
        table = np.full((blocks, places.max() + 2), filling, np.int32)
        table[block, places] = values
        return table.ravel()

    units = np.arange(count)
    positions, new_owners = {rows: in_blocks(units, block_of_unit, NOWHERE)}, {}
    slots = units - np.searchsorted(block_of_unit, block_of_unit)
    spare = len(positions[rows]) // blocks - 1
    for axis, owner in owners.items():
        own, unit = rows_of(owner, units)
        positions[axis] = in_blocks(own, block_of_unit[unit], NOWHERE)
        new_owners[axis] = in_blocks(slots[unit], block_of_unit[unit], spare)
    return [_stack(problem, positions, new_owners, blocks)]


# Ragged sequences


def masked_time(part: Part) -> Axis | None:
    """The axis of a part's steps, if data mask every site along it."""
    times = [axis for axis in part.group.sizes if axis.kind == Kind.TIME]
    if len(times) != 1 or not part.group.rows:
        return None
    masks = [term.factor.mask for term in part.terms if times[0] in term.factor.dims]
    return times[0] if all(m and not graph.variables(m, "latent") for m in masks) else None


@compiled_if_large(1)
def lengths_of(problem: "Problem", index: int) -> Array:
    """For each sequence, the number of later steps up to the last that is present, or is read."""
    part, sizes = problem.plan.parts[index], problem.sizes(index)
    time, scope, lengths = masked_time(part), replace(problem.scope({}), sizes=sizes), Table.of(0)
    assert time is not None
    for term in (term for term in part.terms if time in term.factor.dims):
        for marks in filter(None, (term.factor.mask, term.factor.exposed)):
            ends = Rows(term, scope).table(marks) * Table(jnp.arange(1, sizes[time] + 1), (time,))
            ends = ends.reduce(jnp.max, set(ends.axes) - {part.group.rows})
            lengths = combine(jnp.maximum, lengths, ends)
    return lengths.full([part.group.rows], sizes)


def _by_length(problem: "Problem", index: int) -> list[Stack]:
    """Steps after the end of a sequence add nothing, so each stack stops with its longest."""
    part, sizes = problem.plan.parts[index], problem.sizes(index)
    rows, time = part.group.rows, masked_time(part)
    if rows is None or time is None or problem.work_in(index) < LEAST_SAVING:
        return []
    lengths = np.maximum(on_host(lengths_of(problem, index)), 2)
    order = np.argsort(-lengths, stable=True)
    per_step = problem.work_in(index) / (sizes[rows] * sizes[time])
    edges = _edges(lengths[order], LEAST_SAVING / per_step)
    if len(edges) == 2 and lengths.max() > (1 - LEAST_SAVED_SHARE) * sizes[time]:
        return []
    stacks = []
    for start, stop in itertools.pairwise(edges):
        steps = np.arange(lengths[order[start]], dtype=np.int32)
        stacks.append(_stack(problem, {time: steps, rows: _at_least_two(order[start:stop])}, {}, 0))
    return stacks


def _at_least_two(positions: np.ndarray) -> np.ndarray:
    """An axis of one entry would change the program."""
    return np.append(positions, [NOWHERE] * (len(positions) == 1)).astype(np.int32)


def _edges(lengths: np.ndarray, least_saving: float) -> list[int]:
    """Where to cut rows whose lengths, or costs, fall: each time, where that saves most."""
    edges, places = np.array([0, len(lengths)]), np.arange(len(lengths))
    for _ in range(MOST_STACKS - 1):
        group = np.searchsorted(edges, places, side="right")
        heights = lengths[edges[group - 1]]
        savings = (heights - lengths) * (edges[group] - places)
        if savings.max() < max(least_saving, LEAST_SAVED_SHARE * heights.sum()):
            break
        edges = np.sort(np.append(edges, savings.argmax()))
    return edges.tolist()


# Gaps in wide rows


def _with_gaps(part: Part) -> list[Normal]:
    normals = (term for term in part.terms if isinstance(term, Normal))
    return [term for term in normals if term.factor.gaps and term.size > gaps.NARROW]


@compiled_if_large(1)
def _gap_counts(problem: "Problem", index: int) -> Array:
    """For each row, the most in any vector that is partly present."""
    part, sizes, most = problem.plan.parts[index], problem.sizes(index), Table.of(1)
    for term in _with_gaps(part):
        x = Rows(term, replace(problem.scope({}), sizes=sizes)).observed()[0]
        counts = x.map(jnp.isnan).reduce(jnp.sum, [I])
        counts = combine(jnp.remainder, counts, Table.of(term.size))
        most = combine(jnp.maximum, most, counts.reduce(jnp.max, set(x.axes) - {part.group.rows}))
    return most.full([part.group.rows], sizes)


def _by_gaps(problem: "Problem", index: int) -> list[Stack]:
    """So that a few rows which are nearly empty do not set the cost of all."""
    part = problem.plan.parts[index]
    rows, terms = part.group.rows, _with_gaps(part)
    if rows is None or not terms or any(graph.variables(t.factor.x, "param") for t in terms):
        return []
    counts = np.maximum(on_host(_gap_counts(problem, index)), 2).astype(int)
    order = np.argsort(-counts, stable=True)
    costs = sum(t.elements * t.states * gaps.work(counts[order], t.size) for t in terms)
    edges = _edges(np.asarray(costs), 10 * LEAST_SAVING)
    return [
        replace(
            _stack(problem, {rows: _at_least_two(order[start:stop])}, {}, 0),
            most_gaps=int(counts[order[start]]),
        )
        for start, stop in itertools.pairwise(edges if len(edges) > 2 else [])
    ]
