"""Find which cell of each latent every density reads, by changing cells and watching.

Half of a slot's cells are changed at a time, as chosen by each bit of their positions. Plates,
long format and chains then all look alike.
"""

from math import prod

import jax
import numpy as np

from jaxem.compare.eliminate import Slot
from jaxem.compare.record import Arrays, CannotCheck, is_gap_of_mask
from jaxem.compare.tables import OUTSIDE, Tables


class SeveralCells(CannotCheck):
    """One density reads several cells of a slot."""

    def __init__(self, site: str, slot: Slot):
        steps = "" if slot.scan is None else ", other than a few successive steps of a scan"
        super().__init__(
            f"one entry of site '{site}' reads several entries of the latent '{slot.site}'{steps}"
        )
        self.scan = slot.scan


class Reads:
    """What the densities read at any of `points`.

    Attributes:
        at_points: the tables of log densities there.
        absent: by latent, the cells that are absent whatever values the latents have.
        switched: those that are absent for only some values.
        cells: by slot and site, the cell that each of the site's cells reads, or -1.
    """

    def __init__(self, tables: Tables, points: list[Arrays]):
        self._tables, self._points = tables, points
        self._tabulate = jax.jit(lambda params, shifts: tables(params, shifts, tables.zeros))
        found = [jax.device_get(self._tabulate(point, tables.zeros)) for point in points]
        self.at_points = [each.log_probs for each in found]
        absent = found[0].absent
        self.absent = {name: x.all(0) for name, x in absent.items()}
        self.switched = {name: x.any(0) & ~x.all(0) for name, x in absent.items()}
        self.cells = {slot: self._cells(slot) for slot in tables.slots}

    def by_present_sites(self) -> Arrays:
        """By latent, the cells that a present entry other than themselves reads.

        A missing label is present, as a latent, only if it is read in turn.
        """
        latents = self._tables.latents
        is_read = {name: np.zeros(prod(latent.shape), bool) for name, latent in latents.items()}
        count = -1
        while count < (count := sum(int(cells.sum()) for cells in is_read.values())):
            for slot, by_site in self.cells.items():
                for site, cells in by_site.items():
                    counts = (cells >= 0) & (self._tables.weights[site].ravel() > 0)
                    if site == slot.site:
                        counts &= cells != np.arange(len(cells))
                    if site in latents and (latents[site].observed or is_gap_of_mask(site)):
                        counts &= self.absent[site].ravel() | is_read[site]
                    is_read[slot.site][cells[counts]] = True
        return {name: cells.reshape(latents[name].shape) for name, cells in is_read.items()}

    def span(self, scan: int) -> int:
        """The most steps that one density reaches over, among the latents of a scan."""
        longest = 1
        for site, axes in self._tables.axes.items():
            if own := [slot for slot in axes if slot.scan == scan]:
                steps = np.array([self.cells[slot][site] // prod(slot.shape[1:]) for slot in own])
                last = steps.max(0)
                longest = max(longest, 1 + np.where(steps < 0, 0, last - steps).max())
        return int(longest)

    def _cells(self, slot: Slot) -> Arrays:
        names = [name for name, axes in self._tables.axes.items() if slot in axes]
        found = {name: np.zeros(self._tables.weights[name].size, int) for name in names}
        # Counting from 1 leaves 0 for "none".
        for bit in (1 << n for n in range(prod(slot.shape).bit_length())):
            is_set = (slot.cells + 1) & bit > 0
            by_set, by_clear = (
                self._changed(names, slot, slot.cells[half]) for half in (is_set, ~is_set)
            )
            for name in names:
                if (by_set[name] & by_clear[name]).any():
                    raise SeveralCells(name, slot)
                found[name] += bit * by_set[name]
        return {name: cell - 1 for name, cell in found.items()}

    def _changed(self, names: list[str], slot: Slot, cells: np.ndarray) -> Arrays:
        """For each of these sites, the cells whose densities change with the given ones."""
        chosen = np.zeros(slot.shape, bool)
        chosen.flat[cells] = True
        changed = {name: np.zeros(self._tables.weights[name].size, bool) for name in names}
        # Reading an absent cell counts even where all its values score alike, as under a uniform
        # prior. A value outside its support shows that; NaN does not, since it survives a 0.
        for shift, moved in ((1, chosen), (OUTSIDE, chosen & self.absent[slot.site])):
            if not moved.any():
                continue
            shifts = self._tables.zeros | {slot.site: shift * moved.astype(int)}
            for point, before in zip(self._points, self.at_points, strict=True):
                after = jax.device_get(self._tabulate(point, shifts).log_probs)
                for name in names:
                    same = np.isclose(after[name], before[name], 0, 0, equal_nan=True)
                    if shift == OUTSIDE:
                        same |= np.isnan(after[name])
                    changed[name] |= ~same.all(0).ravel()
        return changed
