"""A part of large data, on which the search proposes a start."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxem.families.base import log_zero
from jaxem.passes import queries
from jaxem.passes.batches import Batches
from jaxem.passes.memberships import most_values
from jaxem.passes.problem import Problem, bind
from jaxem.support.arrays import float_type, under_transform
from jaxem.support.steering import dot, on_host, possibly, uniform, xp
from jaxem.support.tables import Axis, Kind, Table
from jaxem.support.thresholds import (
    BATCH_ENTRIES,
    BATCH_ROWS,
    ROWS_PER_PARAMETER,
    ROWS_PER_VALUE,
    SUBSAMPLE,
    WINDOW,
)


class Sample(NamedTuple):
    problem: Problem
    thinning: Any = 1.0
    """The weight in the whole data that a weight of 1 stands for."""


def _cuts(problem: Problem) -> dict[Axis, tuple[int, int, int]]:
    """The axes that are worth cutting, with their part and their old and new lengths."""
    by_size = (
        ROWS_PER_PARAMETER * problem.coordinates.size,
        ROWS_PER_VALUE * most_values(problem.plan),
    )
    wanted, cuts = max(SUBSAMPLE, *by_size), {}
    for index, part in enumerate(problem.plan.parts):
        if part.group.links:
            continue
        sizes, rows = part.group.sizes, part.group.rows
        times = [axis for axis in sizes if axis.kind == Kind.TIME]
        steps = max((sizes[axis] for axis in times), default=1)
        count, enough = sizes[rows] if rows else 1, max(wanted // steps, WINDOW)
        if rows and count > 4 * enough:
            cuts[rows], count = (index, count, enough), enough
        length = -(-max(wanted // count, 4 * WINDOW) // WINDOW) * WINDOW
        # Windows of a masked chain would put steps after the end of their sequence.
        if not any(term.factor.mask for term in part.terms if term.site.role == "latent"):
            cuts |= {
                axis: (index, sizes[axis], length) for axis in times if sizes[axis] > 4 * length
            }
    return cuts


def _remoteness(problem: Problem, axis: Axis, weights: Any) -> Any:
    """How far each row's data and covariates lie from the centre, in squared standard units."""
    size, order = len(weights), "K" if under_transform() else "C"
    total, shares = np.zeros(size, float_type()), weights / weights.sum()
    for values in problem.columns(axis):
        for first in range(0, len(values), at_once := max(1, 2**24 // size)):
            some = xp.array(values[first : first + at_once], float_type(), order=order)
            total += _squared_distances(some, shares)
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


def subsample(whole: Sample, key: Any) -> Sample:
    """Weighted rows from many stretches of the data; of a long chain, one window from each."""

    def take(index: Any, array: Any, dim: int) -> Any:
        return xp.take(xp.asarray(array), index, dim, mode="clip")

    problem = sample = whole.problem
    thinning: Any
    thinnings: dict[int, Any] = {}
    for axis, (part, size, length) in _cuts(problem).items():
        if axis.kind == Kind.TIME:
            edges = np.arange(length // WINDOW + 1) * size // (length // WINDOW)
            offsets = uniform(key, -1, length // WINDOW) * (np.diff(edges) - WINDOW + 1)
            index = ((edges[:-1] + offsets.astype(int))[:, None] + np.arange(WINDOW)).ravel()
            sample, thinning = (
                sample.along(axis, functools.partial(take, index), length),
                size / length,
            )
        else:
            weights = queries.row_weights(problem, part)
            index, counts = _by_importance(problem, axis, weights, uniform(key, -1, length))
            sample, thinning = (
                sample.along(axis, functools.partial(take, index), length),
                weights.sum() / length,
            )
            sample = _counted(sample, part, axis, counts / thinning)
        thinnings[part] = thinnings.get(part, 1) * thinning
    if not thinnings:
        return whole
    most = xp.asarray(list(thinnings.values()), float_type()).max()
    size = xp.asarray(on_host(problem.sample_size) / most)
    return Sample(replace(sample, sample_size=size), whole.thinning * most)


def sample_of_batches(batches: Batches, key: Any) -> Sample:
    """Rows from every batch, since files are often sorted; if they cannot be joined, one batch."""
    total = float(batches.bound.problem.sample_size)
    counts: list[np.ndarray] = []

    def choose(problem: Problem, count: int) -> np.ndarray:
        (axis,) = problem.filled
        weights = queries.row_weights(problem, 0) * (np.arange(problem.sizes(0)[axis]) < count)
        rows = np.clip(
            BATCH_ENTRIES * len(weights) // sum(a.size for a in problem.data), *BATCH_ROWS
        )
        wanted = max(math.ceil(rows * float(problem.sample_size) / total), WINDOW)
        index = np.flatnonzero(weights)
        own = np.ones(len(index))
        if len(index) > wanted:
            index, own = _by_importance(problem, axis, weights, uniform(key, len(counts), wanted))
        counts.append(own)
        return index

    sample = batches.sample(choose)
    if sample is None:
        sample = bind(batches.model, batches.largest, {}).problem
        return Sample(sample, total / float(sample.sample_size))
    rows = sample.plan.parts[0].group.rows
    if rows is None:
        return Sample(sample, 1.0)
    thinning = np.concatenate(counts).mean().astype(float_type())
    sample = _counted(sample, 0, rows, np.concatenate(counts) / thinning)
    return Sample(replace(sample, sample_size=np.asarray(total / thinning, float_type())), thinning)
