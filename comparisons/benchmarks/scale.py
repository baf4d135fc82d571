"""Large data: memory, growth with the rows, use of the cores, and batches from disk."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import workloads
from benchmarks.rows import JAXEM, Cases, Row, agreement
from benchmarks.timing import fresh, once, peak_megabytes, per_pass
from benchmarks.workloads import KEY, Workload, scaled

Maker = Callable[[], Workload]


def _peaks(make: Maker) -> tuple[float, float]:
    work = make()
    before = peak_megabytes()
    work.fit(tol=0, max_steps=2)
    return before, peak_megabytes()


def _memory(make: Maker) -> Iterator[Row]:
    before, peak = fresh(_peaks, make)
    yield Row("peak memory", peak, "imports and data", before, unit="MB", baseline=True)


def _mixture(rows: int) -> Workload:
    return workloads.gaussian_mixture(rows, 2, 8)


def _growth(rows: int) -> Iterator[Row]:
    more, fewer = (per_pass({JAXEM: _mixture(n).steps})[JAXEM].figure for n in (10 * rows, rows))
    yield Row("pass", more, f"N={rows:,}", fewer, baseline=True)


def _cores(make: Maker) -> Iterator[Row]:
    run = partial(make().steps, 30)
    run()
    began = time.process_time()
    wall = once(run).figure
    yield Row(
        "processor time over elapsed time", (time.process_time() - began) / wall, unit="cores"
    )


def _batches(rows: int) -> Iterator[Row]:
    work = _mixture(rows)
    x, *rest = work.args
    with TemporaryDirectory() as folder:
        batches = []
        for i, piece in enumerate(np.split(x, np.cumsum([0.2, 0.26, 0.25]).dot(rows).astype(int))):
            path = Path(folder, f"{i}.npy")
            np.save(path, piece)
            batches.append((np.load(path, mmap_mode="r"), *rest))

        def steps(count: int) -> float:
            em = work.em(accelerate=False, tol=0, max_steps=count)
            return em.run_batches(KEY, batches).history[count - 1]

        results = per_pass({JAXEM: steps, "in memory": work.steps})
    ours, theirs = (result.figure for result in results.values())
    yield Row("pass", ours, "in memory", theirs, agreement(results, 1e-8), baseline=True)


def cases(scale: float) -> Cases:
    size = partial(scaled, scale=scale, least=3_000)
    huge, long, rows, count = (
        size(10_000_000),
        size(1_000_000),
        size(200_000),
        size(2_048, least=60),
    )
    return {
        f"memory, mixture N={huge:,} D=2 K=32": partial(
            _memory, partial(workloads.gaussian_mixture, huge, 2, 32)
        ),
        f"memory, one chain T={long:,} K=8": partial(
            _memory, partial(workloads.gaussian_hmm, 1, long, 8)
        ),
        f"ten times the rows N={10 * rows:,}": partial(_growth, rows),
        f"batches, memory-mapped N={10 * rows:,}": partial(_batches, 10 * rows),
        f"cores, mixture N={10 * rows:,}": partial(_cores, partial(_mixture, 10 * rows)),
        f"cores, {count:,} chains T=100 K=4": partial(
            _cores, partial(workloads.gaussian_hmm, count, 100, 4)
        ),
        f"cores, one chain T={rows:,} K=4": partial(
            _cores, partial(workloads.gaussian_hmm, 1, rows, 4)
        ),
    }
