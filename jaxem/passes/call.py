"""A model's arguments, held so that a fit is a pytree and keeps the data it was made from."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxem.passes.problem import Bound, bind_program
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
    def without_data(model: Model, columns: Columns, read: Bound | None = None) -> "Call":
        return Call(model, [], [], None, columns, read)

    @property
    def _kept(self) -> Skeleton:
        if self.skeleton is None:
            raise ModelError("This fit holds no data. Use `fit.with_data(*args)` to give it some.")
        return self.skeleton

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        supply = iter(self.arrays)
        leaves = [next(supply) if leaf is None else leaf for leaf in self._kept.others]
        return jax.tree.unflatten(self._kept.tree, leaves)

    def bound(self, needs_rows: bool = True) -> Bound:
        """The model with the data of the fit, in the precision now in force."""
        usable = self.skeleton is not None or not needs_rows
        if usable and self.read and self.read.problem.sample_size.dtype == float_type():
            return self.read
        kept = self._kept
        if kept.dtype == float_type() and not kept.program.saw_values:
            values = [np.False_, *self.arrays, *self.closed_over]
            pairs = zip(kept.constants, values, strict=True)
            return bind_program(kept.program, {node: _as(node, value) for node, value in pairs})
        # A graph has one precision, so the model is read again, and given back what it closed over.
        current = self._closed_over_now()
        program, constants = read(self.model, *clean(self.arguments))
        for place, node in enumerate(_closed_over(constants)):
            twins = [i for i, value in enumerate(current) if _is_alike(value, constants[node])]
            if twins:
                constants[node] = _as(node, self.closed_over[place if place in twins else twins[0]])
        return bind_program(program, constants)

    def _closed_over_now(self) -> list[Any]:
        kept = self._kept
        with jax.enable_x64(kept.dtype == np.float64):
            program, constants = read(self.model, *clean(self.arguments))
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
    Call, ["arrays", "closed_over"], ["model", "skeleton", "columns"], ["read"]
)
