"""A plan together with its data."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.mstep.charts import CHARTS
from jaxem.mstep.coordinates import Coordinates, Params
from jaxem.passes import padding
from jaxem.passes.partition import stacks_of
from jaxem.passes.plan import Part, Plan, plan_for
from jaxem.passes.stack import NOWHERE, Stack
from jaxem.program import graph
from jaxem.program.graph import Node
from jaxem.program.read import Constants, Model, Program, read
from jaxem.support.arrays import extended, held, is_traced, under_transform
from jaxem.support.compiling import compiled_if_large
from jaxem.support.steering import on_host, xp
from jaxem.support.tables import Axis, Kind, Table, is_table
from jaxem.terms import gaps
from jaxem.terms.scope import Scope

if TYPE_CHECKING:
    from jaxem.passes.batches import Batches

T = TypeVar("T")


@dataclass(frozen=True)
class Problem:
    plan: Plan
    resized: tuple[tuple[Axis, int], ...]
    """Axes whose length is no longer that of the traced program."""
    mesh: Any
    data: list[Array]
    """The value of each of `plan.inputs`."""
    counts: list[Table | None]
    """For each part, how many times each unit counts, on top of the model's own weights."""
    details: dict[str, Any]
    """By parameter, its constraint's values; for a simplex, the entries that may be above 0."""
    sample_size: Any
    valid: Array
    """Whether the data passed its checks, which cannot raise under a caller's transformation."""
    filled: dict[Axis, Any] = field(default_factory=dict)
    """For each padded axis, how many of its rows are real."""
    ties: dict[int, Table] = field(default_factory=dict)
    """By part, how many rows are the same as each, where that is known and matters."""
    stacks: dict[int, list[Stack]] = field(default_factory=dict)
    """By part, its uneven units as a pass takes them."""
    shares: int = 1
    share: Any = None
    """Which of that many equal runs of blocks a pass is to take."""
    has_prior: Any = None
    """If given, whether `evaluate` counts the prior, as it must for only one of the batches."""
    batches: "Batches | None" = None
    """Those that it stands for. Compiled code does not see them."""

    def summed(self, function: Callable[["Problem", int], T]) -> T:
        """Over all the data. The function is given each batch, and a number of its own."""
        return self.batches.summed(function) if self.batches else on_host(function(self.padded, 0))

    def sizes(self, part: int) -> dict[Axis, int]:
        own = self.plan.parts[part].group.sizes
        return own | {axis: size for axis, size in self.resized if axis in own or axis == gaps.MOST}

    def is_divided(self, index: int) -> bool:
        """Whether a pass can take a part in blocks."""
        part = self.plan.parts[index]
        return part.is_divisible and (not part.group.links or index in self.stacks)

    def of_stack(self, index: int, stack: Stack) -> "Problem":
        """One stack of a part, as a problem in which nothing else is to be read."""
        rows = self.plan.parts[index].group.rows
        assert rows is not None
        is_real = Table(stack.positions[rows] < self.filled.get(rows, NOWHERE), (rows,))
        bound = {} if stack.most_gaps is None else {gaps.MOST: stack.most_gaps}
        counts = stack.gathered(self.counts[index] or Table.of(1.0)) * is_real
        return replace(
            self,
            data=[a if own is None else own for a, own in zip(self.data, stack.data, strict=True)],
            resized=tuple(sorted((dict(self.resized) | stack.sizes | bound).items())),
            counts=[counts if i == index else None for i in range(len(self.counts))],
            ties={index: stack.gathered(self.ties[index])} if index in self.ties else {},
            filled={},
            stacks={},
        )

    def shortening(self, index: int) -> float:
        """The share that is left of a part's steps."""
        traced, sizes = self.plan.parts[index].group.sizes, self.sizes(index)
        return math.prod(sizes[a] / traced[a] for a in sizes if a.kind == Kind.TIME)

    def work_in(self, index: int) -> int:
        """About how many numbers one pass over a part computes."""
        part, sizes = self.plan.parts[index], self.sizes(index)
        stacks = [sizes | stack.sizes for stack in self.stacks.get(index, ())] or [sizes]

        def units(own: dict[Axis, int]) -> float:
            rows = max((size for axis, size in own.items() if axis.kind == Kind.ROWS), default=1)
            return rows * math.prod(
                own[a] / part.group.sizes[a] for a in own if a.kind == Kind.TIME
            )

        cells = sum(term.num_statistics for term in part.terms)
        each = part.careful_width + sum(term.products for term in part.terms)
        return max(math.ceil(each * sum(map(units, stacks))), cells)

    @functools.cached_property
    def work(self) -> int:
        return sum(map(self.work_in, range(len(self.plan.parts))))

    def scope(self, params: Params) -> Scope:
        parameters = self.plan.description.parameters
        known = {parameters[name].value: value for name, value in params.items()}
        return Scope(dict(zip(self.plan.inputs, self.data, strict=True)) | known, {})

    @functools.cached_property
    def coordinates(self) -> Coordinates:
        parameters, details = self.plan.description.parameters, on_host(self.details)
        used = ((n, update) for n, update in self.plan.updates.items() if update.method != "unused")
        return Coordinates(
            {n: CHARTS[u.domain](parameters[n].value.shape, details[n]) for n, u in used}
        )

    def along(self, axis: Axis, function: Callable[[Array, int], Array], size: int) -> "Problem":
        """The problem with `function(array, dimension)` applied to all that runs along an axis."""

        def apply(array: Array, dims: dict[Axis, int]) -> Array:
            return function(array, dims[axis]) if axis in dims else array

        def count(table: Table | None) -> Table | None:
            return table and table.map(lambda v: apply(v, {a: i for i, a in enumerate(table.axes)}))

        data = [
            apply(a, dict(n.settings["along"]) if n.op == "row" else {})
            for n, a in zip(self.plan.inputs, self.data, strict=True)
        ]
        resized = tuple(sorted((dict(self.resized) | {axis: size}).items()))
        counts = list(map(count, self.counts))
        ties = jax.tree.map(count, self.ties, is_leaf=is_table)
        return replace(self, data=data, counts=counts, ties=ties, resized=resized)

    def columns(self, axis: Axis) -> Iterator[Any]:
        """Each array of data that runs along an axis, as a matrix with that axis last."""
        for node, array in zip(self.plan.inputs, self.data, strict=True):
            along = dict(node.settings["along"]) if node.op == "row" else {}
            if axis in along:
                values = xp.moveaxis(on_host(array), along[axis], -1)
                yield values.reshape(-1, values.shape[-1])

    def reading(self, nodes: Sequence[Node], constants: Constants) -> "Problem":
        """A problem as it was bound, with the data for these further nodes on one row."""
        plan, known = replace(self.plan, queried=tuple(nodes)), self.scope({}).known
        data = [
            known[n] if n in known else graph.evaluate(_source(n), constants) for n in plan.inputs
        ]
        return replace(self, plan=plan, data=data)

    def extended(self, length: Callable[[int, Part], int]) -> "Problem":
        """With more rows, of no weight. `length` gives their new number from the present one."""
        problem = self
        for axis, part in self.plan.plain_rows.items():
            count = dict(self.resized).get(axis, part.group.sizes[axis])
            size = length(count, part)
            problem = problem.along(axis, functools.partial(extended, length=size), size)
            problem = replace(problem, filled={axis: np.int32(count)} | problem.filled)
        return problem

    @property
    def padded(self) -> "Problem":
        """The same problem as a pass takes it. See `padding` and `partition`."""
        return self if under_transform() else self._padded

    @functools.cached_property
    def _padded(self) -> "Problem":
        problem = self.extended(lambda rows, part: padding.capacity(rows, part.careful_width))
        return replace(problem, plan=padding.shared(self.plan), stacks=stacks_of(self))

    def trimmed(self, array: Array, dims: Sequence[Axis | None]) -> Array:
        """An array that was computed on `padded`, without the padding."""
        sizes = {a: n for i in range(len(self.plan.parts)) for a, n in self.sizes(i).items()}
        return on_host(array)[*(slice(axis and sizes.get(axis)) for axis in dims), ...]


_STATIC = "plan", "resized", "mesh", "shares"
_ARRAYS = [f.name for f in fields(Problem) if f.name not in (*_STATIC, "batches")]
jax.tree_util.register_dataclass(Problem, _ARRAYS, _STATIC, ["batches"])


class Bound(NamedTuple):
    problem: Problem
    declared: Params
    constants: Constants


def bind(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
    return bind_program(*read(model, args, kwargs))


def bind_program(program: Program, constants: Constants, real_rows: int | None = None) -> Bound:
    """Check a program's data, and compute whatever depends on the data alone.

    Any rows past `real_rows` are padding, and are left out of the sample size.
    """
    plan = plan_for(program, constants)
    constants = {node: held(value) for node, value in constants.items() if node in _needed(plan)}
    prepared = _prepare(plan, [constants[node] for node in _needed(plan)], real_rows)
    computed, declared, details, failures, sample_size, valid = prepared
    if not is_traced(valid) and not valid:
        check = plan.description.checks[np.asarray(failures).argmax()]
        raise check.fail(*jax.device_get(graph.evaluate((check.bad, check.values), constants)))
    data = [
        constants.get(_source(node), value)
        for node, value in zip(plan.inputs, computed, strict=True)
    ]
    counts: list[Table | None] = [None] * len(plan.parts)
    return Bound(
        Problem(plan, (), None, data, counts, details, sample_size, valid),
        on_host(declared),
        constants,
    )


def _source(node: Node) -> Node:
    return node.inputs[0] if node.op == "row" else node


@functools.lru_cache(maxsize=64)
def _needed(plan: Plan) -> dict[Node, None]:
    described = plan.description
    sites = (
        [term.site for term in plan.terms],
        described.priors,
        list(described.parameters.values()),
    )
    checks = [(check.bad, check.values) for check in described.checks]
    nodes = graph.walk((sites, plan.inputs, checks, described.sample_sizes))
    return dict.fromkeys(node for node in nodes if node.op == "constant")


@compiled_if_large(0)
def _prepare(plan: Plan, arrays: list[Array], real_rows: Any) -> Any:
    described = plan.description
    known = dict(zip(_needed(plan), arrays, strict=True))
    declared = {}
    for name, parameter in described.parameters.items():
        # A prior's mean can depend on parameters declared before it.
        declared[name] = known[parameter.value] = graph.evaluate(parameter.declared, known)
    # Arrays that are used as they came are not returned, which would copy them.
    sources = [None if _source(node) in known else _source(node) for node in plan.inputs]
    roots = sources, [check.bad for check in described.checks], described.sample_sizes
    computed, bad, sizes = graph.evaluate(roots, known)
    details = {
        name: declared[name] != 0 if p.domain == "simplex" else graph.evaluate(p.constraint, known)
        for name, p in described.parameters.items()
    }
    failures = jnp.array([marks.any() for marks in bad], bool)
    if real_rows is not None:
        sizes = [jnp.where(jnp.arange(len(size)) < real_rows, size, 0) for size in sizes]
    sample_size = sum(size.sum() for size in sizes)
    return computed, declared, details, failures, sample_size, ~failures.any()
