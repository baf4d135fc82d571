"""Gauges: the time of a call or of an EM pass, peak memory, and a fresh process to read them in."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax

from benchmarks.rows import JAXEM, Result

Stepper = Callable[[int], Any]
"""Runs this many EM steps from a fixed start, and gives the objective before the last one."""

SETTLE = 0.3
"""Seconds for the last library's BLAS threads to stop spinning before the next is timed."""
LEAST_DIFFERENCE = 0.15
"""Seconds that the extra steps of the longer run must take, to stand clear of the noise."""


def once(call: Callable[[], Any]) -> Result:
    began = time.perf_counter()
    answer = jax.block_until_ready(call())
    return Result(time.perf_counter() - began, answer)


def best(call: Callable[[], Any], budget: float = 0.3) -> Result:
    """The fastest of as many calls as begin within the budget, and at least one."""
    end = time.perf_counter() + budget
    fastest = once(call)
    while time.perf_counter() < end:
        fastest = min(fastest, once(call), key=lambda result: result.figure)
    return fastest


def warm(call: Callable[[], Any]) -> Result:
    """The best time once everything is compiled."""
    once(call)
    return best(call)


def fresh(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a new interpreter, which has compiled and allocated nothing."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), initializer=_without_disk_cache
    ) as pool:
        return pool.submit(function, *args).result()


def _without_disk_cache() -> None:
    jax.config.update("jax_enable_compilation_cache", False)


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    status = Path("/proc/self/status")
    if status.exists():
        # On Linux, `getrusage` would count the parent's peak too.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


class _PassClock:
    """Times a pass as the difference of two runs, which cancels each library's set-up."""

    def __init__(self, stepper: Stepper, check_steps: int):
        self.time = lambda steps: once(partial(stepper, steps)).figure
        time.sleep(SETTLE)
        self.answer = once(partial(stepper, check_steps)).answer
        self.short = self.time(1)
        self.extra = 2
        self._lengthen()

    def _lengthen(self) -> None:
        self.long = self.time(1 + self.extra)
        while (difference := self.long - self.short) < max(LEAST_DIFFERENCE, self.short / 4):
            self.extra *= 2 if difference > LEAST_DIFFERENCE / 2 else 4
            self.long = self.time(1 + self.extra)

    def repeat(self) -> None:
        time.sleep(SETTLE)
        self.short = min(self.short, self.time(1))
        previous, extra = self.long, self.extra
        self._lengthen()
        if self.extra == extra:
            self.long = min(self.long, previous)

    @property
    def seconds(self) -> float:
        return (self.long - self.short) / self.extra


def per_pass(steppers: dict[str, Stepper], check_steps: int = 3) -> dict[str, Result]:
    """Seconds per pass, best of three, with each library's objective after the same steps."""
    clocks = {name: _PassClock(stepper, check_steps) for name, stepper in steppers.items()}
    # Taking turns spreads a busy spell over all. A peer far behind the best is not timed again.
    for _ in range(2):
        fastest = min((c.seconds for name, c in clocks.items() if JAXEM not in name), default=0)
        for name, clock in clocks.items():
            if JAXEM in name or clock.seconds <= 2.5 * fastest:
                clock.repeat()
    return {name: Result(clock.seconds, clock.answer) for name, clock in clocks.items()}
