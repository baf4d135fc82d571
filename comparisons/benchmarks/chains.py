"""Time per Baum-Welch pass, and the time to compile one."""

from collections.abc import Iterator
from functools import partial

from benchmarks import passes, peers, workloads
from benchmarks.rows import Cases, Row
from benchmarks.timing import fresh, once
from benchmarks.workloads import scaled

# Sequences, length, and states.
CHAINS = [
    (1, 200_000, 2),
    (1, 200_000, 4),
    (1, 100_000, 8),
    (1, 50_000, 32),
    (2_048, 100, 4),
    (256, 200, 32),
    (1_000, 50, 4),
    (1_000, 50, 32),
]


def _compile_seconds(length: int) -> float:
    step = partial(workloads.gaussian_hmm(1, length, 4).steps, 1)
    return once(step).figure - once(step).figure


def _compile_time(short: int, long: int) -> Iterator[Row]:
    ours, theirs = fresh(_compile_seconds, long), fresh(_compile_seconds, short)
    yield Row("tracing and compiling", ours, f"T={short:,}", theirs, baseline=True)


def cases(scale: float) -> Cases:
    found = {}
    for count, length, states in CHAINS:
        if count == 1:
            length = scaled(length, scale, least=3_000)
            name = f"one chain T={length:,} K={states}"
        else:
            count = scaled(count, scale, least=60)
            name = f"{count:,} chains T={length} K={states}"
        make = partial(workloads.gaussian_hmm, count, length, states)
        found[name] = partial(passes.measure, make, peers.CHAINS)
    short, long = scaled(10_000, scale), scaled(1_000_000, scale)
    found[f"compile one chain T={long:,} K=4"] = partial(_compile_time, short, long)
    return found
