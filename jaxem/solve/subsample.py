"""A part of large data, on which the starts race."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from jaxem.passes.problem import Problem
from jaxem.support.steering import uniform, xp
from jaxem.support.tables import Axis, Kind
from jaxem.support.thresholds import ROWS_PER_PARAMETER, SUBSAMPLE, WINDOW


def _cuts(problem: Problem) -> dict[Axis, tuple[int, int]]:
    """The axes that are worth cutting, with their old and new lengths."""
    wanted, cuts = max(SUBSAMPLE, ROWS_PER_PARAMETER * problem.coordinates.size), {}
    for part in (part for part in problem.plan.parts if not part.group.links):
        sizes, rows = part.group.sizes, part.group.rows
        times = [axis for axis in sizes if axis.kind == Kind.TIME]
        steps = max((sizes[axis] for axis in times), default=1)
        count, enough = sizes[rows] if rows else 1, max(wanted // steps, WINDOW)
        if rows and count > 2 * enough:
            cuts[rows], count = (count, enough), enough
        length = -(-max(wanted // count, 4 * WINDOW) // WINDOW) * WINDOW
        # Windows of a masked chain would put steps after the end of their sequence.
        if not any(term.factor.mask for term in part.terms if term.site.role == "latent"):
            cuts |= {axis: (sizes[axis], length) for axis in times if sizes[axis] > 2 * length}
    return cuts


def subsample(problem: Problem, key: Any) -> Problem:
    """One random row from each of many equal stretches; of a long chain, one window from each."""

    def take(index: Any, array: Any, dim: int) -> Any:
        return xp.take(xp.asarray(array), index, dim, mode="clip")

    for axis, (size, length) in _cuts(problem).items():
        run = WINDOW if axis.kind == Kind.TIME else 1
        edges = np.arange(length // run + 1) * size // (length // run)
        offsets = (uniform(key, -1, length // run) * (np.diff(edges) - run + 1)).astype(int)
        index = ((edges[:-1] + offsets)[:, None] + np.arange(run)).ravel()
        problem = problem.along(axis, functools.partial(take, index), length)
        problem = replace(problem, sample_size=xp.asarray(problem.sample_size) * (length / size))
    return problem
