"""Data that arrive in batches, one in memory at a time.

Where the program provably treats each row alone, a batch is padded to the size of the largest, so
that one compiled pass serves them all. Otherwise each shape is compiled for, and is still exact.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Expectations, log_prior
from jaxem.passes.blocks import on_mesh
from jaxem.passes.cluster import Cluster, checksum
from jaxem.passes.cores import EStep, on_cores
from jaxem.passes.plan import Plan, plan_for
from jaxem.passes.problem import Bound, Problem, bind, bind_program
from jaxem.program import batching
from jaxem.program.read import Constants, Model, read
from jaxem.support.arrays import clean, float_type, is_array, is_key
from jaxem.support.compiling import compiled_if_large
from jaxem.support.errors import DataError, ModelError
from jaxem.support.frames import (
    Columns,
    columns_of,
    frame_hint,
    in_fitted_order,
    require_one_row_order,
)
from jaxem.support.steering import on_host
from jaxem.support.thresholds import SAME_IN_BATCHES

Chooser = Callable[[Problem, int], tuple[np.ndarray, np.ndarray]]
"""From a batch and its number of rows: some of those, and how many each stands for."""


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


class Arguments(NamedTuple):
    """One call of the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Batches:
    """In a `cluster`, each process has its own, and the sums are over them all."""

    def __init__(self, model: Model, batches: Iterable[tuple[Any, ...]], cluster: Cluster) -> None:
        if isinstance(batches, Iterator):
            raise DataError(
                "`batches` is a one-shot iterator, but EM reads the data many times. Pass a list, "
                "or an object whose `__iter__` starts again."
            )
        self.model, self.batches, self.cluster = model, batches, cluster
        self.columns: Columns = ()
        own, *others = cluster.of_each(self._read_largest)
        if others and all(each == own for each in others):  # they are one data set
            self.cluster, others = Cluster(cluster.local_mesh), []
        marks = [*own, *itertools.chain(*others)]
        size = np.asarray(sum(self.cluster.of_each(lambda: self._size(marks))), float_type())
        bound = bind_program(self.program, self.constants)
        self.bound: Bound = bound._replace(problem=replace(bound.problem, sample_size=size))
        """The largest batch, standing for them all in the M-step."""

    def _read_largest(self) -> list[list[Any]]:
        """Gives the checksums of each batch's arrays."""
        largest, marks = None, []
        for batch in self._cleaned():
            marks.append([None if is_key(a) else checksum(a) for a in _arrays(batch)])
            largest = max(largest or batch, batch, key=lambda b: sum(a.size for a in _arrays(b)))
        if largest is None:
            raise DataError("The data, or all of `batches`, hold no rows.")
        with frame_hint(self.columns):
            self.program, self.constants = read(self.model, *largest)
        self.largest, self.count = largest, len(marks)
        return marks

    def _size(self, marks: list[list[Any]]) -> float:
        """Checks that the batches add up, and gives the sample size of this process's."""
        plan = plan_for(self.program, self.constants)
        arrays = _arrays(self.largest)
        varying = {i for i in range(len(arrays)) if len({tuple(m[i : i + 1]) for m in marks}) > 1}
        varying = varying if len(marks) > 1 else set(range(len(arrays)))
        batching.require_separable(plan.description, self.program.saw_values, varying)
        self._require_halves_alike(self.largest, plan, self.constants)
        self.shapes, self.others = [array.shape for array in arrays], _others(self.largest)
        self.dims = batching.row_arguments(plan.description)
        self._only: list[Problem] = []
        return sum(float(problem.sample_size) for problem in self.problems())

    def _cleaned(self) -> Iterator[Arguments]:
        for batch in self.batches:
            if not isinstance(batch, tuple):
                raise DataError(
                    "Each batch must be a tuple of the model's arguments, such as `(x,)`."
                )
            given = batch if isinstance(batch, Arguments) else (batch, {})
            self.columns = self.columns or columns_of(self.model.function, *given)
            given = in_fitted_order(self.model.function, *given, self.columns)
            require_one_row_order(given)
            cleaned = Arguments(*clean(given))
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
                parts = [read(self.model, *_with_arrays(batch, half)) for half in halves]
            except (ModelError, DataError):
                if not self.program.saw_values:
                    continue  # its sizes are arguments of their own, and the graph shows the rest
                raise batching.not_separable(group.members[-1].site) from None
            site = batching.differing_site(self.program, parts[0][0])
            if site := site or batching.site_unlike_its_parts(self.program, constants, parts):
                raise batching.not_separable(site)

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
            return bind(self.model, *batch).problem.padded
        place, dim = next(iter(self.dims.items()))
        rows = np.arange(self.shapes[place][dim])
        if count < len(rows):
            batch = _with_arrays(batch, self._take(batch, np.minimum(rows, count - 1)))
        program, constants = read(self.model, *batch)
        problem = bind_program(program, constants, count).problem
        return replace(problem, filled={problem.plan.parts[0].group.rows: np.int32(count)})  # type: ignore[dict-item]

    def problems(self) -> Iterator[Problem]:
        """A single batch is in memory anyway, and so is read once."""
        if self._only:
            yield from self._only
            return
        count = 0
        for count, batch in enumerate(self._cleaned(), 1):
            try:
                problem = self._problem(batch)
            except DataError as error:
                raise DataError(
                    f"In batch {count - 1}: {error}" if self.count > 1 else error
                ) from None
            self._only = [problem] * (self.count == 1)
            yield problem
        if count != self.count:
            raise DataError(
                f"`batches` gave {self.count} batches at first and then {count}. "
                "It must give the same ones each time."
            )

    def sample(self, choose: Chooser) -> tuple[Problem, np.ndarray] | None:
        """The chosen rows of each batch, and their counts. None if the batches cannot be joined."""
        own = []
        for batch in self._cleaned():
            if count := self._rows(batch):
                like, (rows, counts) = batch, choose(self._problem(batch), count)
                own.append((self._take(batch, rows), counts))
        gathered = self.cluster.gathered(own)
        if not all(gathered):
            return None
        arrays, counts = zip(*(pair for each in gathered for pair in each), strict=True)
        joined = (
            np.concatenate(each, self.dims[i]) if i in self.dims else each[0]
            for i, each in enumerate(zip(*arrays, strict=True))
        )
        return bind(self.model, *_with_arrays(like, joined)).problem, np.concatenate(counts)

    def summed(self, function: Callable[[Problem, int], Any]) -> Any:
        """Each batch is given with a number of its own, and only the first has the prior."""

        def each() -> Iterator[Any]:
            for place, problem in enumerate(self.problems()):
                number = place * self.cluster.size + self.cluster.rank
                yield on_host(function(replace(problem, has_prior=np.bool_(not number)), number))

        return self._added(each, lambda *pair: jax.tree.map(np.add, *pair))

    def _added(self, each: Callable[[], Iterator[Any]], add: Callable[[Any, Any], Any]) -> Any:
        return functools.reduce(add, self.cluster.of_each(lambda: functools.reduce(add, each())))

    def total(self, e_step: EStep, params: Params) -> Expectations:
        devices = self.cluster.local_mesh

        def each() -> Iterator[Any]:
            for problem in self.problems():
                if devices and devices.size > 1:
                    sums = e_step(on_mesh(problem, devices), params)
                else:
                    sums = on_cores(e_step, problem, params)
                yield on_host((sums, _cells(problem, params)))

        def add(left: Any, right: Any) -> Any:
            pairs = [(sums.statistics, cells) for sums, cells in (left, right)]
            _require_alike(self.bound.problem, *pairs)
            return jax.tree.map(np.add, left[0], right[0]), left[1]

        return self._added(each, add)[0]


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
