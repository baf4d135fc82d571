"""A model's arguments, held so that a fit can be a pytree and can read its model again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxem.arrays import Precise, clean, float_type, held, is_array, is_traced
from jaxem.errors import ModelError
from jaxem.sweep.problem import Bound, bind


@dataclass(frozen=True)
class Call:
    """As a pytree, its leaves are the arrays among the arguments."""

    model: Callable[..., Any]
    arrays: list[Any]
    skeleton: Any
    """The arguments' structure and their other leaves; None if the data was not kept."""
    read: Bound | None = None

    @staticmethod
    def of(model: Callable[..., Any], args: Any, kwargs: Any) -> "Call":
        leaves, tree = jax.tree.flatten(clean((args, kwargs)))
        leaves = [held(leaf) if is_array(leaf) else leaf for leaf in leaves]
        arrays = [
            leaf if is_traced(leaf) else np.asarray(leaf).view(Precise)
            for leaf in filter(is_array, leaves)
        ]
        others = tuple(None if is_array(leaf) else leaf for leaf in leaves)
        return Call(model, arrays, (tree, others), bind(model, *jax.tree.unflatten(tree, leaves)))

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.skeleton is None:
            raise ModelError("This fit holds no data. Use `fit.with_data(*args)` to give it some.")
        (tree, others), supply = self.skeleton, iter(self.arrays)
        return jax.tree.unflatten(tree, [next(supply) if leaf is None else leaf for leaf in others])

    def bound(self, needs_rows: bool = True) -> Bound:
        """The model with its data, read again if the precision has changed since."""
        usable = self.skeleton is not None or not needs_rows
        if usable and self.read and self.read.problem.sample_size.dtype == float_type():
            return self.read
        return bind(self.model, *clean(self.arguments))


jax.tree_util.register_dataclass(Call, ["arrays"], ["model", "skeleton"], ["read"])
