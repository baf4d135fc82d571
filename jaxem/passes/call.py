"""A model's arguments, held so that a fit is a pytree and keeps the data it was made from."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxem.passes.batches import Batches
from jaxem.passes.problem import Bound, bind_program
from jaxem.program import graph
from jaxem.program.graph import Node
from jaxem.program.read import Constants, Model, Program, read
from jaxem.support.arrays import Precise, clean, float_type, held, is_array, is_key, is_traced
from jaxem.support.errors import DataError, ModelError
from jaxem.support.frames import (
    Columns,
    columns_of,
    frame_hint,
    in_fitted_order,
    require_one_row_order,
)

_CHANGED = (
    "The model, or something that it closes over, has changed since this fit was made. Restore it, "
    "or pass such data as arguments; `fit.with_data(...)` reads the model as it is now."
)
_NO_DATA = "This fit holds no data. Use `fit.with_data(*args)` to give it some."


@dataclass(frozen=True)
class Skeleton:
    """What a call is apart from its arrays."""

    tree: Any
    others: tuple[Any, ...]
    """The arguments' leaves, with None for each array."""
    program: Program
    constants: tuple[Node, ...]
    dtype: np.dtype
    """The precision in which the program was read."""

    @property
    def fingerprint(self) -> list[Any]:
        """The program's operations and numbers, in a form that another process can compare."""
        return [
            (node.op, node.shape, node.op == "literal" and node.settings["value"].tobytes())
            for node in graph.walk(self.program.nodes)
        ]


@dataclass(frozen=True)
class Call:
    """As a pytree, its leaves are the arrays among the arguments, and those that it closed over."""

    model: Model
    arrays: list[Any]
    closed_over: list[Any]
    skeleton: Skeleton | None
    """None if the data was not kept."""
    columns: Columns = ()
    read: Bound | None = None
    total_size: float | None = None
    """If this is one batch that stands for many, their sample size. Its rows answer no query."""
    num_params: int | None = None
    """For such a batch, the count from them all."""
    batches: Batches | None = None
    """Those batches. A pickle or a transformation leaves them behind."""

    @staticmethod
    def of(model: Model, args: Any, kwargs: Any, fitted: Columns = ()) -> "Call":
        """Data frames are put in the order of the `fitted` columns."""
        given = in_fitted_order(model.function, args, kwargs, fitted)
        require_one_row_order(given)
        leaves, tree = jax.tree.flatten(clean(given))
        leaves = [held(leaf) if is_array(leaf) else leaf for leaf in leaves]
        columns = columns_of(model.function, *given)
        with frame_hint(columns):
            program, constants = read(model, *jax.tree.unflatten(tree, leaves))
        constants = {node: held(value) for node, value in constants.items()}
        others = tuple(None if is_array(leaf) else leaf for leaf in leaves)
        return Call(
            model,
            [_precise(leaf) for leaf in leaves if is_array(leaf)],
            [_precise(constants[node]) for node in _closed_over(constants)],
            Skeleton(tree, others, program, tuple(constants), float_type()),
            columns or fitted,
            bind_program(program, constants),
        )

    @staticmethod
    def standing_for(batches: Batches, num_params: int) -> "Call":
        call, size = Call.of(batches.model, *batches.largest), batches.bound.problem.sample_size
        return replace(
            call,
            columns=batches.columns,
            total_size=float(size),
            num_params=num_params,
            batches=batches,
        )

    def __reduce__(self) -> Any:
        """Graphs and compiled code stay behind, and the model is read again on loading."""
        if self.skeleton is None:
            return Call, (self.model, [], [], None, self.columns)
        kept = self.skeleton
        shapes = [node.shape for node in kept.constants[1:]]
        rest = kept.tree, kept.others, kept.dtype, kept.fingerprint, shapes
        return _loaded, (replace(self, skeleton=None, read=None, batches=None).__dict__, *rest)

    @property
    def has_rows(self) -> bool:
        return self.skeleton is not None and self.total_size is None

    @property
    def _kept(self) -> Skeleton:
        if self.skeleton is None:
            raise ModelError(_NO_DATA)
        return self.skeleton

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not self.has_rows:
            raise ModelError(_NO_DATA)
        return self._arguments

    @property
    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        supply = iter(self.arrays)
        leaves = [next(supply) if leaf is None else leaf for leaf in self._kept.others]
        return jax.tree.unflatten(self._kept.tree, leaves)

    def bound(self, needs_rows: bool = True) -> Bound:
        """The model with the data of the fit, in the precision now in force."""
        if needs_rows and not self.has_rows:
            raise ModelError(_NO_DATA)
        bound = self._bound()
        if self.total_size is None:
            return bound
        size = np.asarray(self.total_size, float_type())
        return bound._replace(problem=replace(bound.problem, sample_size=size))

    def _bound(self) -> Bound:
        if self.read and self.read.problem.sample_size.dtype == float_type():
            return self.read
        kept = self._kept
        if kept.dtype == float_type() and not kept.program.saw_values:
            values = [np.False_, *self.arrays, *self.closed_over]
            pairs = zip(kept.constants, values, strict=True)
            return bind_program(kept.program, {node: _as(node, value) for node, value in pairs})
        # A graph has one precision, so the model is read again, and given back what it closed over.
        current = self._closed_over_now()
        program, constants = read(self.model, *clean(self._arguments))
        for place, node in enumerate(_closed_over(constants)):
            twins = [i for i, value in enumerate(current) if _is_alike(value, constants[node])]
            if twins:
                constants[node] = _as(node, self.closed_over[place if place in twins else twins[0]])
        return bind_program(program, constants)

    def _closed_over_now(self) -> list[Any]:
        kept = self._kept
        with jax.enable_x64(kept.dtype == np.float64):
            program, constants = read(self.model, *clean(self._arguments))
        # Values decide what is a label, so traced arguments can give another graph.
        if program != kept.program and not is_traced(self.arrays):
            raise ModelError(_CHANGED)
        # Copies, since JAX remembers the precision of an array for as long as it is held.
        current = [_precise(held(constants[node])) for node in _closed_over(constants)]
        if list(map(np.shape, current)) != list(map(np.shape, self.closed_over)):
            raise ModelError(_CHANGED)
        return current

    def require_unchanged(self) -> None:
        """For whatever runs the model itself, and so sees what it closes over as it is now."""
        if not all(map(_is_alike, self._closed_over_now(), self.closed_over)):
            raise DataError(_CHANGED)


def _loaded(
    fields: dict[str, Any], tree: Any, others: Any, dtype: Any, fingerprint: Any, shapes: Any
) -> Call:
    call = Call(**fields)
    # A batch of fits has leading axes, and any one of them shows the program.
    pairs = zip(call.arrays, shapes, strict=False)
    supply = (array[(0,) * (array.ndim - len(shape)) + (...,)] for array, shape in pairs)
    args, kwargs = tree.unflatten([next(supply) if leaf is None else leaf for leaf in others])
    with jax.enable_x64(dtype == np.float64):
        program, constants = read(call.model, *clean((args, kwargs)))
    skeleton = Skeleton(tree, others, program, tuple(constants), dtype)
    if skeleton.fingerprint != fingerprint:
        raise ModelError(f"{_CHANGED} A pickle needs the same releases of jaxem, JAX and NumPyro.")
    return replace(call, skeleton=skeleton)


def _closed_over(constants: Constants) -> list[Node]:
    return [node for node in constants if not node.settings["is_argument"]]


def _precise(array: Any) -> Any:
    return array if is_traced(array) or is_key(array) else np.asarray(array).view(Precise)


def _as(node: Node, value: Any) -> Any:
    if is_key(value):
        return value
    dtype = jax.dtypes.canonicalize_dtype(node.dtype)
    return value.astype(dtype) if is_traced(value) else np.asarray(value, dtype).view()


def _is_alike(left: Any, right: Any) -> bool:
    """Whether two arrays are equal in the precision of the narrower."""
    if is_traced((left, right)) or is_key(left) or is_key(right):
        return left is right or (is_key(left) and is_key(right))
    narrow = min(left.dtype, right.dtype, key=lambda dtype: dtype.itemsize)
    return np.array_equal(np.asarray(left, narrow), np.asarray(right, narrow), equal_nan=True)


jax.tree_util.register_dataclass(
    Call,
    ["arrays", "closed_over"],
    ["model", "skeleton", "columns", "total_size", "num_params"],
    ["read", "batches"],
)
