"""Uneven units, laid out so that they can be cut into blocks of one shape. See `partition`."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.support.tables import Axis, Table

NOWHERE = int(np.iinfo(np.int32).max)
"""The position of an entry that only pads a block."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack:
    data: list[Any]
    """Each of the plan's inputs; None for one that is as in the whole problem."""
    positions: dict[Axis, Any]
    """Along each axis that it rearranges, where its entries lie in the whole problem."""
    blocks: int = field(metadata={"static": True})
    """How many it is made of; 0 if it can be cut between any two rows."""
    most_gaps: int | None = field(default=None, metadata={"static": True})
    """In any of its normal vectors, if its rows were chosen for that."""

    @property
    def sizes(self) -> dict[Axis, int]:
        return {axis: len(index) for axis, index in self.positions.items()}

    def gathered(self, table: Table) -> Table:
        """Its own part of a table over the whole problem."""
        for axis, index in self.positions.items():
            table = table.take(axis, Table(index, (axis,)))
        return table

    def scattered(self, own: Table, whole: Table) -> Table:
        """The whole table with its own part filled in."""
        places = [self.positions.get(axis, np.arange(n)) for axis, n in own.sizes.items()]
        return whole.map(lambda values: values.at[jnp.ix_(*places)].set(own.values, mode="drop"))
