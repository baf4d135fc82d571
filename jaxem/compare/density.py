"""The objective of a program, with its latents summed out."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.compare.eliminate import Factor, sum_out
from jaxem.compare.program import Program
from jaxem.compare.reads import Reads, SeveralCells
from jaxem.compare.record import Arrays, CannotCheck
from jaxem.compare.tables import UNPINNED, Tables, find_sources
from jaxem.compare.thresholds import IMPOSSIBLE_TOTAL, MAX_ORDER, SAME


class Density:
    """Log-likelihood plus log prior, as a function of constrained parameters.

    The structure is read at `points`. One of them should be free of ties and zeros, which hide
    what a density reads.
    """

    def __init__(self, program: Program, points: list[Arrays]):
        self._tables, self._reads = tables, reads = _structure(program, points)
        self.faulty_sites = [
            name
            for name, table in reads.at_points[0].items()
            if not (table.max(0) < np.inf)[tables.weights[name] > 0].all()
        ]
        # A masked cell adds nothing, unless it is read: then each of its values has weight 1.
        self._pins = {
            name: np.where(reads.absent[name] & is_read, UNPINNED, 0)
            for name, is_read in reads.by_present_sites().items()
        }
        self._shifts = self._thinnest_shifts(points)
        for name, switched in reads.switched.items():
            if switched.any():
                self._require_unread(name, switched, points)

    @property
    def num_observations(self) -> float:
        return max((float(each.sum()) for each in self._tables.weights.values()), default=1.0)

    def __call__(self, params: Arrays) -> jax.Array:
        return self._total(params, self._pins)

    def _total(self, params: Arrays, pins: Arrays) -> jax.Array:
        tables, factors = self._tables, []
        for name, table in tables(params, self._shifts, pins).log_probs.items():
            axes = tables.axes[name]
            table = table.reshape(*(slot.size for slot in axes), -1)
            reads = {slot: self._reads.cells[slot][name] for slot in axes}
            factors.append(Factor(table, reads, tables.weights[name].ravel()))
        total = sum_out(factors, tables.slots)
        return jnp.where(total < IMPOSSIBLE_TOTAL, -jnp.inf, total)

    def _require_unread(self, name: str, switched: np.ndarray, points: list[Arrays]) -> None:
        """Where another latent masks this one, the value that it is held at must not matter."""
        total = jax.jit(self._total)
        for point in points:
            totals = [
                total(point, self._pins | {name: np.where(switched, value, self._pins[name])})
                for value in range(self._tables.latents[name].size)
            ]
            if not np.allclose(totals, totals[0], SAME, SAME, equal_nan=True):
                raise CannotCheck(f"the latent '{name}' is read where another latent masks it")

    def _thinnest_shifts(self, points: list[Arrays]) -> Arrays:
        """Give latents axes of length 1 if no table changes: `cov[z]` then costs K, not N K."""
        full, thin = self._tables.zeros, {}
        for name, latent in self._tables.latents.items():
            kept = int(latent.scan is not None)
            thin[name] = np.zeros(latent.shape[:kept] + (1,) * (len(latent.shape) - kept), int)
        tables = jax.jit(lambda params: self._tables(params, thin, full).log_probs)
        try:
            results = [jax.device_get(tables(point)) for point in points]
        except Exception:  # The model needs its latents at full size, in any way it likes.
            return full
        pairs = zip(jax.tree.leaves(results), jax.tree.leaves(self._reads.at_points), strict=True)
        same = all(np.allclose(a, b, SAME, SAME, equal_nan=True) for a, b in pairs)
        return thin if same else full


def _structure(program: Program, points: list[Arrays]) -> tuple[Tables, Reads]:
    """Give each scan more slots until they hold all the steps that one density reads."""
    sources = find_sources(program, points[0])
    scans = {latent.scan for latent in program.findings.latents.values()}
    periods = {scan: 2 for scan in scans if scan is not None}
    while True:
        tables = Tables(program, sources, periods)
        try:
            reads = Reads(tables, points)
        except SeveralCells as error:
            if error.scan is None or periods[error.scan] > MAX_ORDER:
                raise
            periods[error.scan] += 1
            continue
        spans = {scan: reads.span(scan) for scan in periods}
        longer = {scan: n for scan, n in spans.items() if periods[scan] < n <= MAX_ORDER + 1}
        if not longer:
            return tables, reads
        periods |= longer
