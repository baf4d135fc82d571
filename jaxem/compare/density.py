"""The objective of a program, with its latents summed out.

Call the program with every cell of each latent at the same value, for each combination of
values. That tabulates every site's density, provided that a cell of a site reads at most one cell
of each slot. Which one it reads is found by changing half of the cells at a time, as chosen by
each bit of their positions. Plates, long format and chains then all look alike.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.ops.provenance import eval_provenance

from jaxem.compare.eliminate import Factor, Slot, sum_out
from jaxem.compare.program import Arrays, CannotCheck, Program
from jaxem.compare.sites import IMPOSSIBLE

MAX_TABLE_ENTRIES = 2**26


class Density:
    """Log-likelihood plus log prior, as a function of constrained parameters.

    The structure is read at `points`. One of them should be free of ties and zeros, which hide
    what a density reads.
    """

    def __init__(self, program: Program, points: list[Arrays]):
        self._program = program
        latents, self._sources = _sources(program, points[0])
        self._weights = {name: program.outline.weights[name] for name in self._sources}
        self._slots = [slot for name in latents for slot in _slots(program, name)]
        self._axes = {
            name: [slot for slot in self._slots if slot.site in sources]
            for name, sources in self._sources.items()
        }
        for name, axes in self._axes.items():
            entries = prod(slot.size for slot in axes) * self._weights[name].size
            if entries > MAX_TABLE_ENTRIES:
                raise CannotCheck(f"site '{name}' needs a table of {entries:,} log densities")
        self._still = {name: np.zeros(program.latents[name].shape, int) for name in latents}
        tables = jax.jit(self._tables)
        at_points = [jax.device_get(tables(point, self._still)) for point in points]
        self._reads = {slot: self._read(slot, tables, points, at_points) for slot in self._slots}
        self.faulty_sites = [
            name
            for name, table in at_points[0].items()
            if not (table.max(0) < np.inf)[self._weights[name] > 0].all()
        ]
        self._use_thin_latents(points, at_points)

    @property
    def num_observations(self) -> float:
        return max((float(weights.sum()) for weights in self._weights.values()), default=1.0)

    def __call__(self, params: Arrays) -> jax.Array:
        factors = []
        for name, table in self._tables(params, self._still).items():
            axes = self._axes[name]
            table = table.reshape(*(slot.size for slot in axes), -1)
            reads = {slot: self._reads[slot][name] for slot in axes}
            factors.append(Factor(table, reads, self._weights[name].ravel()))
        total = sum_out(factors, self._slots)
        return jnp.where(total < IMPOSSIBLE / 1e50, -jnp.inf, total)

    def _tables(self, params: Arrays, shifts: Arrays) -> Arrays:
        """Each site's log densities, shaped (combination of its slots' values, *cells).

        `shifts` moves single cells of a latent on to the next value of its support.
        """
        call = jax.jit(lambda choices: self._program(params, choices).log_probs)

        def at(values: jax.Array, axes: list[Slot]) -> Arrays:
            choices = dict(shifts)
            for value, slot in zip(values, axes, strict=True):
                shift = shifts[slot.site]
                mine: np.ndarray = np.array(True)
                if slot.scan is not None:
                    mine = np.arange(len(shift)) % 2 == slot.parity
                    mine = mine.reshape(-1, *[1] * (shift.ndim - 1))
                moved = (value + shift) % slot.size
                choices[slot.site] = jnp.where(mine, moved, choices[slot.site])
            return call(choices)

        tables: Arrays = {}
        runs: dict[frozenset, Arrays] = {}
        for name, axes in self._axes.items():
            if (sources := self._sources[name]) not in runs:
                values = np.array(list(np.ndindex(*(slot.size for slot in axes))), int)
                runs[sources] = jax.vmap(lambda row, axes=axes: at(row, axes))(values)
            table = runs[sources][name]
            tables[name] = jnp.broadcast_to(table, (len(table), *self._weights[name].shape))
        return tables

    def _read(
        self, slot: Slot, tables: Callable, points: list[Arrays], at_points: list[Arrays]
    ) -> Arrays:
        """For each site, the cell of `slot` that each of its cells reads, or -1."""
        names = [name for name, axes in self._axes.items() if slot in axes]

        def changed_by(cells: np.ndarray) -> Arrays:
            shift = np.zeros(slot.shape, int)
            shift.flat[cells] = 1
            changed = {name: np.zeros(self._weights[name].size, bool) for name in names}
            for point, before in zip(points, at_points, strict=True):
                after = jax.device_get(tables(point, {**self._still, slot.site: shift}))
                for name in names:
                    same = np.isclose(after[name], before[name], 0, 0, equal_nan=True)
                    changed[name] |= ~same.all(0).ravel()
            return changed

        found = {name: np.zeros(self._weights[name].size, int) for name in names}
        # Counting from 1 leaves 0 for "none".
        for bit in (1 << n for n in range(prod(slot.shape).bit_length())):
            is_set = (slot.cells + 1) & bit > 0
            by_set, by_clear = changed_by(slot.cells[is_set]), changed_by(slot.cells[~is_set])
            for name in names:
                if (by_set[name] & by_clear[name]).any():
                    raise CannotCheck(
                        f"one entry of site '{name}' reads several entries of the latent "
                        f"'{slot.site}', other than two neighbouring steps of a scan"
                    )
                found[name] += bit * by_set[name]
        return {name: cell - 1 for name, cell in found.items()}

    def _use_thin_latents(self, points: list[Arrays], at_points: list[Arrays]) -> None:
        """Give latents axes of length 1 if no table changes: `cov[z]` then costs K, not N K."""
        thin = {}
        for name, shift in self._still.items():
            kept = int(self._program.latents[name].scan is not None)
            thin[name] = np.zeros(shift.shape[:kept] + (1,) * (shift.ndim - kept), int)
        tables = jax.jit(lambda params: self._tables(params, thin))
        try:
            results = [jax.device_get(tables(point)) for point in points]
        except Exception:  # The model needs its latents at full size, in any way it likes.
            return
        pairs = zip(jax.tree.leaves(results), jax.tree.leaves(at_points), strict=True)
        if all(np.allclose(a, b, rtol=1e-9, atol=1e-9, equal_nan=True) for a, b in pairs):
            self._still = thin


def _sources(program: Program, params: Arrays) -> tuple[list[str], dict[str, frozenset]]:
    """The latents that matter, and those that each site may read."""
    choices = {
        name: np.zeros(latent.shape, int)
        for name, latent in program.latents.items()
        if not latent.observed or name in program.with_gaps
    }

    def call(**inputs: Any) -> tuple:
        record = program({name: inputs[name] for name in params}, {n: inputs[n] for n in choices})
        bounds = {name: jax.tree.leaves(c) for name, c in record.constraints.items()}
        return record.log_probs, record.weights, bounds

    log_probs, weights, bounds = eval_provenance(call, **params, **choices)
    for what, found in (("scale", weights), ("constraint", bounds)):
        for name, sources in found.items():
            if any(jax.tree.leaves(sources)):
                raise CannotCheck(f"the {what} of site '{name}' depends on a parameter or a latent")
    # What no other site reads sums to 1: a plain missing value, or an idle latent.
    latents = [n for n in choices if any(n in s for site, s in log_probs.items() if site != n)]
    idle = {name for name in choices if name not in latents and not program.latents[name].observed}
    return latents, {n: s & frozenset(latents) for n, s in log_probs.items() if n not in idle}


def _slots(program: Program, name: str) -> list[Slot]:
    latent, weights = program.latents[name], program.outline.weights[name]
    if weights.shape != latent.shape:
        raise CannotCheck(f"the mask or scale of the latent '{name}' has more entries than it has")
    cells = np.arange(weights.size).reshape(latent.shape)
    if latent.scan is None:
        return [Slot(name, latent.size, latent.shape, cells.ravel(), weights.ravel())]
    return [
        Slot(name, latent.size, cells.shape, cells[i::2].ravel(), weights.ravel(), latent.scan, i)
        for i in range(min(2, len(cells)))
    ]
