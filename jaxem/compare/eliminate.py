"""Sum latents out of tables of log densities, cell by cell or along a chain."""

from dataclasses import dataclass
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from jaxem.compare.program import CannotCheck


@dataclass(frozen=True, eq=False)
class Slot:
    """A set of a latent's cells, of which any one density reads at most one.

    Outside a scan that is the whole site. Inside, the even and the odd steps are a slot each,
    since a transition reads one of either.
    """

    site: str
    size: int
    shape: tuple[int, ...]  # the site's
    cells: np.ndarray  # flat positions in the site
    weights: np.ndarray  # of every cell of the site
    scan: int | None = None
    parity: int = 0


@dataclass(frozen=True)
class Factor:
    """Log densities for each value of some slots: `table` has an axis for each, then the cells."""

    table: jax.Array
    reads: dict[Slot, np.ndarray]  # the cell of the latent that each cell reads; -1 for none
    weights: np.ndarray

    def only(self, keep: np.ndarray) -> "Factor":
        """These cells, without the axes of slots that none of them reads."""
        reads = {slot: cell[keep] for slot, cell in self.reads.items() if (cell[keep] >= 0).any()}
        table = self.table[tuple(slice(None) if slot in reads else 0 for slot in self.reads)]
        if not keep.all():
            table = table[..., np.flatnonzero(keep)]
        return Factor(table, reads, self.weights[keep])

    def reading(self, slots: list[Slot]) -> np.ndarray:
        """The last cell of these slots that each cell reads; -1 for none."""
        cells = [cell for slot, cell in self.reads.items() if slot in slots]
        return np.max([np.full(len(self.weights), -1), *cells], axis=0)


def sum_out(factors: list[Factor], slots: list[Slot]) -> jax.Array:
    """The weighted log of the sum over all `slots`, which come in program order."""
    factors = [factor.only(factor.weights > 0) for factor in factors]
    while slots:
        chains: dict[tuple, list[Slot]] = {}
        for slot in slots:
            if slot.scan is not None:
                chains.setdefault((slot.scan, slot.shape), []).append(slot)
        # Children go before their parents, so that nested weights nest.
        for chosen in [[slot] for slot in reversed(slots)] + list(chains.values()):
            if (remaining := _eliminate(factors, chosen)) is not None:
                factors, slots = remaining, [slot for slot in slots if slot not in chosen]
                break
        else:
            names = ", ".join(sorted({repr(slot.site) for slot in slots}))
            raise CannotCheck(f"the latents {names} form neither nested plates nor a simple chain")
    return sum((factor.table @ factor.weights for factor in factors), jnp.zeros(()))


def _eliminate(factors: list[Factor], chosen: list[Slot]) -> list[Factor] | None:
    """Sum out one slot, or the slots of a chain. None if that would couple cells of another."""
    first, is_chain = chosen[0], len(chosen) > 1
    # A unit is what the sum runs over independently: a cell, or a whole sequence.
    cells = np.arange(prod(first.shape)) if is_chain else first.cells
    num_units = prod(first.shape[1:]) if is_chain else len(cells)
    weights = first.weights[cells[:num_units]]
    position = np.full(prod(first.shape), -1)
    position[cells] = np.arange(len(cells))

    touched = [(factor, factor.reading(chosen)) for factor in factors]
    reads: dict[Slot, np.ndarray] = {}
    for factor, last in touched:
        for slot, cell in factor.reads.items():
            both = (last >= 0) & (cell >= 0)
            if slot in chosen:
                if not np.isin(last[both] - cell[both], (0, num_units)).all():
                    return None
            elif both.any():
                unit = position[last[both]] % num_units
                known = reads.setdefault(slot, np.full(num_units, -1))
                known[unit] = np.where(known[unit] < 0, cell[both], known[unit])
                if (known[unit] != cell[both]).any():
                    return None

    order = [*sorted(chosen, key=lambda slot: slot.parity), *reads]
    total = jnp.zeros([slot.size for slot in order] + [len(cells)])
    remaining = []
    for factor, last in touched:
        if (last < 0).any():
            remaining.append(factor.only(last < 0))
        if (last >= 0).any():
            part, into = factor.only(last >= 0), position[last[last >= 0]]
            # Inside the sum a density counts by its weight relative to its latent's.
            outer = weights[into % num_units]
            share = np.divide(part.weights, outer, out=np.zeros(len(into)), where=outer > 0)
            table = part.table if (share == 1).all() else part.table * share
            total += _arranged(_gathered(table, into, len(cells)), list(part.reads), order)
    table = _forward(total, chosen) if is_chain else logsumexp(total, 0)
    return [*remaining, Factor(table, reads, weights).only(weights > 0)]


def _gathered(table: jax.Array, into: np.ndarray, length: int) -> jax.Array:
    """Add up the cells that share a value of `into`."""
    if np.array_equal(into, np.repeat(np.arange(length), len(into) // length)):
        return table.reshape(*table.shape[:-1], length, -1).sum(-1)
    return jnp.zeros((*table.shape[:-1], length)).at[..., into].add(table)


def _arranged(table: jax.Array, has: list[Slot], order: list[Slot]) -> jax.Array:
    table = table.transpose([*(has.index(slot) for slot in order if slot in has), len(has)])
    return jnp.expand_dims(table, [axis for axis, slot in enumerate(order) if slot not in has])


def _forward(table: jax.Array, chain: list[Slot]) -> jax.Array:
    """The forward algorithm, on a table with axes (even slots, odd slots, other slots, cells)."""
    even, odd = ([slot for slot in chain if slot.parity == parity] for parity in (0, 1))
    if [slot.site for slot in even] != [slot.site for slot in odd]:
        raise CannotCheck(f"the states of '{chain[0].site}' do not form a simple chain")
    states, length = prod(slot.size for slot in even), chain[0].shape[0]
    table = table.reshape(states, states, *table.shape[len(chain) : -1], length, -1)
    table = jnp.moveaxis(table, -2, 0)
    is_odd = (np.arange(length) % 2 == 1).reshape(-1, *[1] * (table.ndim - 1))
    moves = jnp.where(is_odd, table, table.swapaxes(1, 2))  # time, from, to

    def advance(alpha: jax.Array, move: jax.Array) -> tuple[jax.Array, None]:
        return logsumexp(alpha[:, None] + move, 0), None

    return logsumexp(jax.lax.scan(advance, moves[0, 0], moves[1:])[0], 0)
