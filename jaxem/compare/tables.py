"""Tabulate each site's log density over the values of the latents that it may read.

Call the program with every cell of each slot at the same value, for each combination of values.
That gives every density, provided that a cell of a site reads at most one cell of each slot.
"""

from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.ops.provenance import eval_provenance

from jaxem.compare.eliminate import Slot
from jaxem.compare.program import Program
from jaxem.compare.record import Arrays, CannotCheck, is_gap_of_mask
from jaxem.compare.thresholds import IMPOSSIBLE, MAX_TABLE_ENTRIES

OUTSIDE = -1
"""The shift that moves a cell out of its support."""
UNPINNED = -1
"""The pin that lets an absent cell take each of its values with weight 1."""


class Tabulated(NamedTuple):
    """By site, arrays shaped (combination of its slots' values, *cells)."""

    log_probs: Arrays
    absent: Arrays


class Tables:
    """The slots of a program's latents, where each scan's steps take turns in `periods` slots."""

    def __init__(self, program: Program, sources: dict[str, frozenset], periods: dict[int, int]):
        self._program, self._sources = program, sources
        self.latents = {
            name: latent
            for name, latent in program.findings.latents.items()
            if name in sources.get(name, ())
        }
        self.weights = {name: program.outline.weights[name] for name in sources}
        self.slots = [slot for name in self.latents for slot in self._slots(name, periods)]
        self.axes = {
            name: [slot for slot in self.slots if slot.site in sources[name]] for name in sources
        }
        for name, axes in self.axes.items():
            entries = prod(slot.size for slot in axes) * self.weights[name].size
            if entries > MAX_TABLE_ENTRIES:
                raise CannotCheck(f"site '{name}' needs a table of {entries:,} log densities")
        self.zeros = {name: np.zeros(latent.shape, int) for name, latent in self.latents.items()}

    def __call__(self, params: Arrays, shifts: Arrays, pins: Arrays) -> Tabulated:
        """`shifts` moves single cells of a latent on through its support.

        `pins` gives the one value that an absent cell may take, so that the sum over it is 1.
        """

        @jax.jit
        def call(choices: Arrays) -> Tabulated:
            record = self._program(params, choices)
            log_probs = dict(record.log_probs)
            for name, choice in choices.items():
                barred = record.absent[name] & (pins[name] != UNPINNED) & (choice != pins[name])
                log_probs[name] = jnp.where(barred, IMPOSSIBLE, log_probs[name])
            return Tabulated(log_probs, record.absent)

        def at(values: jax.Array, axes: list[Slot]) -> Tabulated:
            choices = dict(shifts)
            for value, slot in zip(values, axes, strict=True):
                shift = shifts[slot.site]
                mine: np.ndarray = np.array(True)
                if slot.scan is not None:
                    mine = np.arange(len(shift)) % slot.period == slot.phase
                    mine = mine.reshape(-1, *[1] * (shift.ndim - 1))
                moved = jnp.where(shift == OUTSIDE, slot.size, (value + shift) % slot.size)
                choices[slot.site] = jnp.where(mine, moved, choices[slot.site])
            return call(choices)

        tables = Tabulated({}, {})
        runs: dict[frozenset, Tabulated] = {}
        for name, axes in self.axes.items():
            values = np.array(list(np.ndindex(*(slot.size for slot in axes))), int)
            if (sources := self._sources[name]) not in runs:
                runs[sources] = jax.vmap(lambda row, axes=axes: at(row, axes))(values)
            shape = (len(values), *self.weights[name].shape)
            tables.log_probs[name] = jnp.broadcast_to(runs[sources].log_probs[name], shape)
            if name in self.latents:
                tables.absent[name] = jnp.broadcast_to(runs[sources].absent[name], shape)
        return tables

    def _slots(self, name: str, periods: dict[int, int]) -> list[Slot]:
        latent, weights = self.latents[name], self.weights[name]
        if weights.shape != latent.shape:
            raise CannotCheck(
                f"the mask or scale of the latent '{name}' has more entries than it has"
            )
        cells, weights = np.arange(weights.size).reshape(latent.shape or 1), weights.ravel()
        period = 1 if latent.scan is None else min(periods[latent.scan], len(cells))
        turns = [cells[phase::period].ravel() for phase in range(period)]
        return [
            Slot(name, latent.size, latent.shape, own, weights, latent.scan, period, phase)
            for phase, own in enumerate(turns)
        ]


def find_sources(program: Program, params: Arrays) -> dict[str, frozenset]:
    """For each site that counts, the latents that it may read. A latent reads itself."""
    findings = program.findings
    choices = {
        name: np.zeros(latent.shape, int)
        for name, latent in findings.latents.items()
        if not latent.observed or name in findings.with_gaps
    }
    labels = {name: f"latent {name}" for name in choices}

    def call(params: Arrays, **inputs: Any) -> tuple:
        record = program(params, {name: inputs[label] for name, label in labels.items()})
        limits = {name: jax.tree.leaves(c) for name, c in record.constraints.items()}
        return record.log_probs, record.weights, limits

    inputs = {labels[name]: choice for name, choice in choices.items()}
    log_probs, weights, limits = eval_provenance(call, params=params, **inputs)
    for what, found in (("scale", weights), ("constraint", limits)):
        for name, sources in found.items():
            if any(jax.tree.leaves(sources)):
                raise CannotCheck(f"the {what} of site '{name}' depends on a parameter or a latent")
    sources = {
        site: {name for name in choices if labels[name] in found or name == site}
        for site, found in log_probs.items()
    }
    # A missing value that no other site reads is left out of the density, not summed over.
    read = {name for site, names in sources.items() for name in names - {site}}
    in_data = {name for name in choices if findings.latents[name].observed} - read
    in_masks = {name for name in choices if is_gap_of_mask(name)} - read
    return {
        site: frozenset(names - in_data) for site, names in sources.items() if site not in in_masks
    }
