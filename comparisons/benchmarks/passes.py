"""Time per EM pass on mixtures and latent classes."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks import peers, workloads
from benchmarks.rows import JAXEM, Cases, Row, against_peers
from benchmarks.timing import per_pass
from benchmarks.workloads import Workload, scaled

NARROW = f"{JAXEM} in float32"

# Rows, dimensions, components, and covariance.
MIXTURES = [
    (1_000_000, 1, 3, "diagonal"),
    (200_000, 2, 8, "full"),
    (200_000, 3, 5, "full"),
    (100_000, 8, 8, "full"),
    (50_000, 16, 16, "full"),
    (200_000, 16, 16, "full"),
    (30_000, 32, 8, "full"),
    (50_000, 32, 32, "diagonal"),
    (20_000, 64, 8, "full"),
]


def measure(make: Callable[[], Workload], rivals: dict) -> Iterator[Row]:
    """Beside the peer that is nearest at its own precision; and in float64, beside the fastest."""
    work = make()
    steppers = {JAXEM: work.steps, **peers.available(rivals, work)}
    narrow = [name for name in steppers if name in peers.IN_FLOAT32]
    if narrow:
        steppers[NARROW] = partial(work.steps, dtype=np.float32)
    results = per_pass(steppers)
    ours = results.pop(NARROW, None)
    # Class covariates take a Newton step, which each library damps in its own way.
    rtol = 2e-4 if "design" in work.kwargs else 1e-8
    wide = {name: result for name, result in results.items() if name not in narrow}
    alike = [against_peers("pass", wide, rtol)]
    if narrow:
        own = {JAXEM: ours} | {name: results[name] for name in narrow}
        alike.append(against_peers("pass", own, rtol))
    yield min(alike, key=lambda row: row.ratio or np.inf)
    if narrow:
        yield against_peers("in float64", results, rtol)


def cases(scale: float) -> Cases:
    found = {}
    for size, dims, components, covariance in MIXTURES:
        rows = scaled(size, scale, least=10 * dims * components)
        make = partial(workloads.gaussian_mixture, rows, dims, components, covariance)
        name = f"mixture N={rows:,} D={dims} K={components} {covariance}"
        found[name] = partial(measure, make, peers.MIXTURES)
    rows = scaled(200_000, scale)
    make = partial(workloads.latent_class, rows, 40, 8)
    found[f"latent classes N={rows:,} items=40 K=8"] = partial(measure, make, peers.CLASSES)
    return found
