"""Data that arrive in batches, one in memory at a time.

Where the program provably treats each row alone, a batch is padded to the size of the largest, so
that one compiled pass serves them all. Otherwise each shape is compiled for, and is still exact.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Expectations, log_prior
from jaxem.passes.cores import EStep, on_cores
from jaxem.passes.plan import Plan, plan_for
from jaxem.passes.problem import Bound, Problem, bind, bind_program
from jaxem.program import batching
from jaxem.program.read import Constants, Model, read
from jaxem.support.arrays import clean, float_type, is_array
from jaxem.support.compiling import compiled_if_large
from jaxem.support.errors import DataError, ModelError
from jaxem.support.frames import (
    Columns,
    columns_of,
    frame_hint,
    in_fitted_order,
    require_one_row_order,
)
from jaxem.support.thresholds import SAME_IN_BATCHES


@compiled_if_large()
def _cells(problem: Problem, params: Params) -> list[Any]:
    """What must be the same in every batch."""
    scope, described = problem.scope(params), problem.plan.description
    cells = [term.cells(scope) for term in problem.plan.terms]
    return [cells, log_prior(described.priors, scope), problem.details]


def _arrays(batch: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(batch) if is_array(leaf)]


def _others(batch: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(batch) if not is_array(leaf)]


def _with_arrays(batch: Any, arrays: Iterable[Any]) -> Any:
    supply = iter(arrays)
    return jax.tree.map(lambda leaf: next(supply) if is_array(leaf) else leaf, batch)


def _cut(batch: Any, count: int, rows: np.ndarray) -> list[Any]:
    """These rows of each array that has an axis of this length."""
    return [
        np.take(a, rows, a.shape.index(count)) if count in a.shape else a for a in _arrays(batch)
    ]


class Batches:
    def __init__(self, model: Model, batches: Iterable[tuple[Any, ...]]) -> None:
        if isinstance(batches, Iterator):
            raise DataError(
                "`batches` is a one-shot iterator, but EM reads the data many times. Pass a list, "
                "or an object whose `__iter__` starts again."
            )
        self.model, self.batches = model, batches
        self.columns: Columns = ()
        largest = max(
            self._cleaned(), key=lambda batch: sum(a.size for a in _arrays(batch)), default=None
        )
        if largest is None:
            raise DataError("`batches` holds no rows.")
        with frame_hint(self.columns):
            self.program, constants = read(model, largest, {})
        plan = plan_for(self.program, constants)
        batching.require_separable(
            plan.description, self.program.saw_values, self._varying(largest)
        )
        self._require_halves_alike(largest, plan, constants)
        self.largest = largest
        self.shapes = [array.shape for array in _arrays(largest)]
        self.dims = batching.row_arguments(plan.description)
        self.others = _others(largest)
        sizes = [float(problem.sample_size) for problem in self.problems()]
        self.count = len(sizes)
        bound = bind_program(self.program, constants)
        whole = replace(bound.problem, sample_size=np.asarray(sum(sizes), float_type()))
        self.bound = Bound(whole, bound.declared, bound.constants)
        """The largest batch, standing for them all in the M-step."""

    def _cleaned(self) -> Iterator[tuple[Any, ...]]:
        for batch in self.batches:
            if not isinstance(batch, tuple):
                raise DataError(
                    "Each batch must be a tuple of the model's arguments, such as `(x,)`."
                )
            self.columns = self.columns or columns_of(self.model.function, batch, {})
            batch = in_fitted_order(self.model.function, batch, {}, self.columns)[0]
            require_one_row_order(batch)
            cleaned = clean(batch)
            if all(array.size for array in _arrays(cleaned)):
                yield cleaned

    def _require_halves_alike(self, batch: Any, plan: Plan, constants: Constants) -> None:
        """A graph does not show what Python made of the row count, or NumPy of the data.

        So read the model on two parts of a batch. If it only treats each row alone, nothing else
        will have changed.
        """
        for group in plan.description.groups:
            rows = group.links[0].child if group.links else group.rows
            count = group.sizes[rows] if rows else 0
            if count < 4:  # an axis of one row would change the graph
                continue
            halves = (_cut(batch, count, half) for half in np.array_split(np.arange(count), 2))
            try:
                parts = [read(self.model, _with_arrays(batch, half), {}) for half in halves]
            except (ModelError, DataError):
                if not self.program.saw_values:
                    continue  # its sizes are arguments of their own, and the graph shows the rest
                raise batching.not_separable(group.members[-1].site) from None
            site = batching.differing_site(self.program, parts[0][0])
            if site := site or batching.site_unlike_its_parts(self.program, constants, parts):
                raise batching.not_separable(site)

    def _varying(self, largest: Any) -> set[int]:
        """The array arguments that differ between batches; all of them, if there is only one."""
        arrays, varying, count = dict(enumerate(_arrays(largest))), set(), 0
        for batch in self._cleaned():
            own, count = dict(enumerate(_arrays(batch))), count + 1
            alike = (i for i in arrays if i not in varying)
            varying |= {i for i in alike if not np.array_equal(own.get(i, ()), arrays[i], True)}
        return varying if count > 1 else set(arrays)

    def _rows(self, batch: Any) -> int | None:
        """How many rows the batch has, if padding it makes it like the largest."""
        shapes = [list(array.shape) for array in _arrays(batch)]
        if not self.dims or _others(batch) != self.others:
            return None
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return None
        counts = {shapes[place][dim] for place, dim in self.dims.items()}
        for place, dim in self.dims.items():
            shapes[place][dim] = self.shapes[place][dim]
        if len(counts) > 1 or list(map(tuple, shapes)) != self.shapes:
            return None
        return counts.pop()

    def _take(self, batch: Any, rows: np.ndarray) -> list[Any]:
        return [
            np.take(a, rows, self.dims[i]) if i in self.dims else a
            for i, a in enumerate(_arrays(batch))
        ]

    def _problem(self, batch: Any) -> Problem:
        count = self._rows(batch)
        if count is None:
            return bind(self.model, batch, {}).problem
        place, dim = next(iter(self.dims.items()))
        rows = np.arange(self.shapes[place][dim])
        if count < len(rows):
            batch = _with_arrays(batch, self._take(batch, np.minimum(rows, count - 1)))
        program, constants = read(self.model, batch, {})
        problem = bind_program(program, constants, count).problem
        return replace(problem, filled={problem.plan.parts[0].group.rows: np.int32(count)})  # type: ignore[dict-item]

    def problems(self) -> Iterator[Problem]:
        for number, batch in enumerate(self._cleaned()):
            try:
                yield self._problem(batch)
            except DataError as error:
                raise DataError(f"In batch {number}: {error}") from None

    def sample(self, choose: Callable[[Problem, int], np.ndarray]) -> Problem | None:
        """The rows of each batch that are chosen from its problem and its number of rows.

        None if the batches cannot be joined.
        """
        parts = []
        for batch in self._cleaned():
            if count := self._rows(batch):
                like = batch
                parts.append(self._take(batch, choose(self._problem(batch), count)))
        if not parts:
            return None
        joined = (
            np.concatenate(each, self.dims[i]) if i in self.dims else each[0]
            for i, each in enumerate(zip(*parts, strict=True))
        )
        return bind(self.model, _with_arrays(like, joined), {}).problem

    def total(self, e_step: EStep, params: Params) -> Expectations:
        total, shared, count = None, None, 0
        for problem in self.problems():
            sums, cells = on_cores(e_step, problem, params), jax.device_get(_cells(problem, params))
            shared = cells if shared is None else shared
            _require_alike(problem, (sums.statistics, cells), ((total or sums).statistics, shared))
            total, count = jax.tree.map(np.add, total, sums) if total else sums, count + 1
        if total is None or count != self.count:
            raise DataError(
                f"`batches` gave {self.count} batches at first and then {count}. "
                "It must give the same ones each time."
            )
        return total


def _require_alike(problem: Problem, own: Any, first: Any) -> None:
    """Statistics add only if each batch has the same cells."""
    same = jax.tree.map(np.shape, own) == jax.tree.map(np.shape, first)
    if not same or not all(
        jax.tree.leaves(
            jax.tree.map(lambda a, b: np.allclose(a, b, SAME_IN_BATCHES, 0, True), own[1], first[1])
        )
    ):
        names = ", ".join(map(repr, problem.plan.description.roles))
        raise ModelError(
            f"The distributions of sites {names} differ between batches by more than their rows, "
            "so their statistics do not add. Compute any summary of the data once, outside the "
            "model, and give each batch at least two rows and steps."
        )
