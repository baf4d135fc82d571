"""Evaluate a row's graph for a block of rows and for every value of its latents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.program import graph
from jaxem.program.graph import Node
from jaxem.program.layout import latent_axis
from jaxem.support.tables import Axis, Sizes, Table

Stacked = tuple[Array, tuple[Axis, ...]]
"""A variable's values, stacked along these leading axes, which are in order."""


@dataclass(frozen=True)
class Scope:
    known: Mapping[Node, Any]
    """Parameters, data shared by all rows, and the block's part of each `row` variable."""
    sizes: Sizes

    def table(
        self, node: Node, dims: Sequence[Axis | None], given: Mapping[Node, Stacked] | None = None
    ) -> Table:
        """A node's value along the axes of the variables that it reads, and its own `dims`."""
        given = given or {}
        varying = [v for v in graph.variables(node) if v.op != "param"]
        stacks = [given[v] if v in given else self._stacked(v) for v in varying]
        axes = sorted({axis for _, along in stacks for axis in along})

        def at_one(*values: Array) -> Array:
            shaped = (
                jnp.full(v.shape, x) if not x.ndim else x.reshape(v.shape)
                for v, x in zip(varying, values, strict=True)
            )
            return graph.evaluate(node, {**self.known, **dict(zip(varying, shaped, strict=True))})

        mapped: Any = at_one
        for axis in reversed(axes):
            mapped = jax.vmap(mapped, [0 if axis in along else None for _, along in stacks])
        return Table.of(mapped(*(values for values, _ in stacks)), (*axes, *dims))

    def _stacked(self, variable: Node) -> Stacked:
        if variable.op == "latent":
            values = variable.settings["low"] + np.arange(variable.settings["size"])
            return values.astype(variable.dtype), (latent_axis(variable),)
        axes, dims = zip(*sorted(variable.settings["along"]), strict=True)
        return jnp.moveaxis(self.known[variable], dims, range(len(dims))), axes
