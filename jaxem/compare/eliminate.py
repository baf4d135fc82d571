"""Sum latents out of tables of log densities, cell by cell or along a chain."""

from dataclasses import dataclass
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from jaxem.compare.record import CannotCheck


@dataclass(frozen=True, eq=False)
class Slot:
    """A set of a latent's cells, of which any one density reads at most one.

    Outside a scan that is the whole site. Inside, the steps take turns in `period` slots: a
    transition of order 1 reads one even step and one odd step.
    """

    site: str
    size: int
    shape: tuple[int, ...]  # the site's
    cells: np.ndarray  # flat positions in the site
    weights: np.ndarray  # of every cell of the site
    scan: int | None
    period: int
    phase: int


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
        sites: dict[str, list[Slot]] = {}
        chains: dict[tuple, list[Slot]] = {}
        for slot in slots:
            sites.setdefault(slot.site, []).append(slot)
            if slot.scan is not None:
                chains.setdefault((slot.scan, slot.shape), []).append(slot)
        # Children go before their parents, so that nested weights nest.
        ways = [(_cell_by_cell, own) for own in reversed(sites.values())]
        for way, chosen in [*ways, *((_eliminate, chain) for chain in chains.values())]:
            if (remaining := way(factors, chosen)) is not None:
                factors, slots = remaining, [slot for slot in slots if slot not in chosen]
                break
        else:
            names = ", ".join(sorted({repr(slot.site) for slot in slots}))
            raise CannotCheck(f"the latents {names} form neither nested plates nor a simple chain")
    return sum((factor.table @ factor.weights for factor in factors), jnp.zeros(()))


def _cell_by_cell(factors: list[Factor], own: list[Slot]) -> list[Factor] | None:
    """Sum out all the slots of one site. None if a density links two of them, as in a chain."""
    if any((np.sum([f.reading([slot]) >= 0 for slot in own], 0) > 1).any() for f in factors):
        return None
    for slot in own:
        if (remaining := _eliminate(factors, [slot])) is None:
            return None
        factors = remaining
    return factors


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
                if not np.isin(last[both] - cell[both], num_units * np.arange(first.period)).all():
                    return None
            elif both.any():
                unit = position[last[both]] % num_units
                known = reads.setdefault(slot, np.full(num_units, -1))
                known[unit] = np.where(known[unit] < 0, cell[both], known[unit])
                if (known[unit] != cell[both]).any():
                    return None

    order = [*sorted(chosen, key=lambda slot: slot.phase), *reads]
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
    """The forward algorithm, on a table with axes (each phase's slots, other slots, cells)."""
    period, length = chain[0].period, chain[0].shape[0]
    phases = [[slot for slot in chain if slot.phase == phase] for phase in range(period)]
    if len({tuple(slot.site for slot in slots) for slots in phases}) > 1:
        raise CannotCheck(f"the states of '{chain[0].site}' do not form a simple chain")
    states = prod(slot.size for slot in phases[0])
    table = table.reshape(*[states] * period, *table.shape[len(chain) : -1], length, -1)
    table = jnp.moveaxis(table, -2, 0)
    # At each time, put the states in order from the oldest to the present one.
    axes = np.arange(1, period + 1)
    phase_of = (np.arange(length) % period).reshape(-1, *[1] * (table.ndim - 1))
    moves = table
    for phase in range(period - 1):
        turned = jnp.moveaxis(table, np.roll(axes, -phase - 1).tolist(), axes.tolist())
        moves = jnp.where(phase_of == phase, turned, moves)

    def advance(alpha: jax.Array, move: jax.Array) -> tuple[jax.Array, None]:
        return logsumexp(jnp.expand_dims(alpha, period - 1) + move, 0), None

    # Nothing reads the states before the first, so any distribution will do for them.
    before = jnp.full(moves.shape[2:], -(period - 1) * np.log(states))
    return logsumexp(jax.lax.scan(advance, before, moves)[0], tuple(range(period - 1)))
