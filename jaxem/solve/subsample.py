"""A part of large data, on which the search proposes a start."""

import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxem.families.base import log_zero
from jaxem.passes import queries
from jaxem.passes.batches import Batches
from jaxem.passes.memberships import most_values
from jaxem.passes.partition import lengths_of, masked_time, owners_of, rows_of, taken
from jaxem.passes.problem import Problem, bind
from jaxem.support.arrays import float_type, under_transform
from jaxem.support.steering import dot, on_host, possibly, uniform, xp
from jaxem.support.tables import Axis, Kind, Table
from jaxem.support.thresholds import (
    BATCH_ENTRIES,
    BATCH_ROWS,
    LONG_ROWS_AS_ONE,
    ROWS_PER_PARAMETER,
    ROWS_PER_VALUE,
    SUBSAMPLE,
    WINDOW,
)


class Sample(NamedTuple):
    problem: Problem
    thinning: Any = 1.0
    """The weight in the whole data that a weight of 1 stands for."""


def _remoteness(problem: Problem, axis: Axis, weights: Any) -> Any:
    """How far each row's data and covariates lie from the centre, in squared standard units."""
    size, order = len(weights), "K" if under_transform() else "C"
    total, shares = np.zeros(size, float_type()), weights / weights.sum()
    for values in problem.columns(axis):
        for first in range(0, len(values), at_once := max(1, 2**24 // size)):
            some = xp.array(values[first : first + at_once], float_type(), order=order)
            total += _squared_distances(some, shares)
    parts = (i for i, part in enumerate(problem.plan.parts) if part.group.rows == axis)
    for child, owner in (pair for i in parts for pair in owners_of(problem, i).items()):
        # By the root, since a unit with more rows tells more but also costs more.
        total += np.bincount(owner, 1 + _remoteness(problem, child, weights[owner]), size) ** 0.5
    return total


def _squared_distances(values: Any, shares: Any) -> Any:
    """Of the columns of `values`, which is a copy. A gap counts as the centre."""
    centre = dot(values, shares)
    if possibly(~xp.isfinite(centre)):
        is_seen = xp.isfinite(values)
        centre = xp.nan_to_num(dot(xp.where(is_seen, values, 0), shares) / dot(is_seen, shares))
        values = xp.where(is_seen, values, centre[:, None])
    values -= centre[:, None]
    values *= values
    variances = dot(values, shares)[:, None]
    values *= xp.where(variances > 0, 1 / variances, 0)
    return values.sum(0)


def _by_importance(problem: Problem, axis: Axis, weights: Any, draws: Any) -> tuple[Any, Any]:
    """Rows, half by weight and half by remoteness too; and how many rows each stands for."""
    remoteness = xp.fmin(_remoteness(problem, axis, weights), -log_zero())
    mean = dot(weights, remoteness) / weights.sum()
    chances = weights * (remoteness + xp.where(mean > 0, mean, 1))
    mass, count = chances.cumsum(), len(draws)
    index = xp.searchsorted(mass, (xp.arange(count) + draws) * (mass[-1] / count))
    chosen = xp.take(chances, index, mode="clip")
    return index, xp.where(chosen > 0, mass[-1] / count / chosen, 0)


def _counted(problem: Problem, part: int, axis: Axis, counts: Any) -> Problem:
    table = Table(counts.astype(float_type()), (axis,)) * (problem.counts[part] or Table.of(1.0))
    return replace(problem, counts=[*problem.counts[:part], table, *problem.counts[part + 1 :]])


def subsample(whole: Sample, key: Any, times: int = 1) -> Sample:
    """Whole units from many stretches of the data, with weights; of long chains, windows."""
    problem = sample = whole.problem
    by_size = (
        ROWS_PER_PARAMETER * problem.coordinates.size,
        ROWS_PER_VALUE * most_values(problem.plan),
    )
    wanted, thinnings = times * max(SUBSAMPLE, *by_size), []
    for index in range(len(problem.plan.parts)):
        fewer, of_units = _fewer_units(sample, index, wanted, key)
        shorter, of_steps = _fewer_steps(fewer, index, wanted, key)
        thinnings += [of_units * of_steps] * (shorter is not sample)
        sample = shorter
    if not thinnings:
        return whole
    most = xp.asarray(thinnings, float_type()).max()
    size = xp.asarray(on_host(problem.sample_size) / most)
    return Sample(replace(sample, sample_size=size), whole.thinning * most)


def _lengths(problem: Problem, index: int) -> Any:
    """Of a part's sequences, if they are masked and at hand."""
    is_known = masked_time(problem.plan.parts[index]) and not under_transform()
    return on_host(lengths_of(problem, index)) if is_known else None


def _fewer_units(problem: Problem, index: int, wanted: int, key: Any) -> tuple[Problem, Any]:
    """With how many units each stands for."""
    part, sizes = problem.plan.parts[index], problem.sizes(index)
    rows, others = part.group.rows, [p for p in problem.plan.parts if p is not part]
    is_shared = any(axis in p.group.sizes for p in others for axis in part.owners)
    if rows is None or (part.owners and (is_shared or under_transform() or not part.is_divisible)):
        return problem, 1.0
    steps = [size for axis, size in sizes.items() if axis.kind == Kind.TIME]
    if (lengths := _lengths(problem, index)) is not None:
        steps = [math.ceil(lengths.mean())]
    steps += [sizes[axis] // (LONG_ROWS_AS_ONE * sizes[rows]) for axis in part.owners]
    count = max(wanted // max([1, *steps]), WINDOW)
    if sizes[rows] <= 4 * count:
        return problem, 1.0
    weights = queries.row_weights(problem, index)
    units, counts = _by_importance(problem, rows, weights, uniform(key, -1, count))
    if part.owners:  # a unit with many rows may be drawn often
        units, repeats = np.unique(np.minimum(units, sizes[rows] - 1), return_inverse=True)
        counts = np.bincount(repeats, counts)
    positions, owners = {rows: units}, {}
    for axis, owner in owners_of(problem, index).items():
        positions[axis], owners[axis] = rows_of(owner, units)
    if any(len(each) < 2 for each in positions.values()):
        return problem, 1.0
    thinning = weights.sum() / count
    return _counted(taken(problem, positions, owners), index, rows, counts / thinning), thinning


def _fewer_steps(problem: Problem, index: int, wanted: int, key: Any) -> tuple[Problem, Any]:
    """One window from each of some stretches that hold equally many steps."""
    part, sizes, thinning = problem.plan.parts[index], problem.sizes(index), 1.0
    count, lengths = sizes[part.group.rows] if part.group.rows else 1, _lengths(problem, index)
    if lengths is None and any(t.factor.mask for t in part.terms if t.site.role == "latent"):
        return problem, thinning
    windows = -(-max(wanted // count, 4 * WINDOW) // WINDOW)
    for axis in (a for a in sizes if a.kind == Kind.TIME and sizes[a] > 4 * windows * WINDOW):
        ends = np.full(1, sizes[axis]) if lengths is None else np.sort(lengths)
        running = len(ends) - np.searchsorted(ends, np.arange(sizes[axis]), side="right")
        edges = np.searchsorted(running.cumsum(), np.linspace(0, ends.sum(), windows + 1))
        edges[-1] += 1
        room = np.maximum(np.diff(edges) - WINDOW + 1, 0)
        gaps = WINDOW * np.arange(windows)
        starts = edges[:-1] + (uniform(key, -1, windows) * room).astype(int)
        if lengths is not None:  # short stretches would overlap, and go back in time
            last = sizes[axis] - windows * WINDOW
            starts = gaps + np.minimum(np.maximum.accumulate(starts - gaps), last)
        steps = (starts[:, None] + np.arange(WINDOW)).ravel()
        problem = taken(problem, {axis: steps}, {})
        thinning *= ends.sum() / xp.maximum(xp.asarray(running)[steps].sum(), 1)
    return problem, thinning


def sample_of_batches(batches: Batches, key: Any) -> Sample:
    """Rows from every batch, since files are often sorted; if they cannot be joined, one batch."""
    total = float(batches.bound.problem.sample_size)
    streams = itertools.count(batches.cluster.rank, batches.cluster.size)

    def choose(problem: Problem, count: int) -> tuple[np.ndarray, np.ndarray]:
        (axis,) = problem.filled
        weights = queries.row_weights(problem, 0) * (np.arange(problem.sizes(0)[axis]) < count)
        rows = np.clip(
            BATCH_ENTRIES * len(weights) // sum(a.size for a in problem.data), *BATCH_ROWS
        )
        wanted = max(math.ceil(rows * float(problem.sample_size) / total), WINDOW)
        index = np.flatnonzero(weights)
        own = np.ones(len(index))
        if len(index) > wanted:
            index, own = _by_importance(problem, axis, weights, uniform(key, next(streams), wanted))
        return index, own

    if (chosen := batches.sample(choose)) is None:
        sample = bind(batches.model, *batches.largest).problem
        return Sample(sample, total / float(sample.sample_size))
    sample, counts = chosen
    rows = sample.plan.parts[0].group.rows
    if rows is None:
        return Sample(sample, 1.0)
    thinning = counts.mean().astype(float_type())
    sample = _counted(sample, 0, rows, counts / thinning)
    return Sample(replace(sample, sample_size=np.asarray(total / thinning, float_type())), thinning)
