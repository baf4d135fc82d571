"""Time per EM pass on mixtures and latent classes."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import peers, workloads
from benchmarks.rows import JAXEM, Cases, Row, against_peers
from benchmarks.timing import per_pass
from benchmarks.workloads import Workload, scaled

# Rows, dimensions, components, covariance, and whether it is a headline shape.
MIXTURES = [
    (1_000_000, 1, 3, "diagonal", True),
    (200_000, 2, 8, "full", True),
    (200_000, 3, 5, "full", False),
    (100_000, 8, 8, "full", False),
    (50_000, 16, 16, "full", True),
    (200_000, 16, 16, "full", True),
    (30_000, 32, 8, "full", False),
    (50_000, 32, 32, "diagonal", True),
    (20_000, 64, 8, "full", True),
]


def measure(make: Callable[[], Workload], rivals: dict, headline: bool = False) -> Iterator[Row]:
    work = make()
    results = per_pass({JAXEM: work.steps, **peers.available(rivals, work)})
    # Class covariates take a Newton step, which each library damps in its own way.
    rtol = 2e-4 if "design" in work.kwargs else 1e-8
    yield against_peers("pass", results, rtol, headline=headline)


def cases(scale: float) -> Cases:
    found = {}
    for size, dims, components, covariance, headline in MIXTURES:
        rows = scaled(size, scale, least=10 * dims * components)
        make = partial(workloads.gaussian_mixture, rows, dims, components, covariance)
        name = f"mixture N={rows:,} D={dims} K={components} {covariance}"
        found[name] = partial(measure, make, peers.MIXTURES, headline)
    rows = scaled(200_000, scale)
    make = partial(workloads.latent_class, rows, 40, 8)
    found[f"latent classes N={rows:,} items=40 K=8"] = partial(measure, make, peers.CLASSES, True)
    return found
