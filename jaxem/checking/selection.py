"""Choose among models by an information criterion."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxem.checking.replicates import is_small
from jaxem.em import EM
from jaxem.fit import Fit
from jaxem.passes.cores import num_cores
from jaxem.reporting.progress import progress
from jaxem.solve.status import Status
from jaxem.support.arrays import under_transform
from jaxem.support.errors import ConvergenceWarning, DataError, ModelError

CRITERIA = ("aic", "bic", "icl")
MOST_THREADS = 4
"""More would only wait, since tracing and steering hold the interpreter's lock."""


@dataclass(frozen=True, repr=False)
class Selection:
    """Candidates ranked by a criterion. Print it for the table.

    Attributes:
        criterion: "aic", "bic" or "icl".
        fits: by candidate, in the order given. One that was refused has none.
        scores: the criterion of each fit that converged, best first.
        failures: for each other candidate, why it failed.
    """

    criterion: str
    fits: dict[Any, Fit]
    scores: dict[Any, float]
    failures: dict[Any, str]

    @property
    def best(self) -> Any:
        """The key of the converged fit with the lowest criterion."""
        if not self.scores:
            raise ValueError(f"No candidate converged, so none is best.\n{self}")
        return next(iter(self.scores))

    def __repr__(self) -> str:
        width = max(len(str(name)) for name in ["model", *self.scores, *self.failures])

        def line(name: Any, *cells: Any) -> str:
            return str(name).ljust(width) + "".join(str(cell).rjust(16) for cell in cells)

        lines = [
            line("model", "parameters", "log-likelihood", self.criterion.upper(), "above best")
        ]
        for name, score in self.scores.items():
            fit = self.fits[name]
            numbers = float(fit.log_likelihood), score, score - self.scores[self.best]
            lines.append(line(name, fit.num_params, *(f"{x:.3f}" for x in numbers)))
        lines += [f"{line(name)}  failed: {why}" for name, why in self.failures.items()]
        sizes = sorted({f"{float(self.fits[name].sample_size):.6g}" for name in self.scores})
        if len(sizes) > 1 and self.criterion != "aic":
            lines += ["", f"The penalties rest on different sample sizes: {', '.join(sizes)}."]
        return "\n".join(lines)


def select(
    models: Mapping[Any, Callable[..., Any] | EM],
    key: jax.Array,
    /,
    *args: Any,
    criterion: str = "bic",
    **kwargs: Any,
) -> Selection:
    """Fit each model, or `EM`, to the same arguments with the same key, and rank the fits.

    A candidate that is refused or does not converge is warned of and listed last, with no score:
    a collapsed fit has the highest likelihood of all. If all are refused, `select` raises.
    """
    if criterion not in CRITERIA:
        raise ValueError(f"`criterion` must be one of {CRITERIA}; got {criterion!r}.")
    if not isinstance(models, Mapping) or not models:
        raise ValueError("`models` must be a dict with at least one model or `EM`, by name.")
    if under_transform():
        raise ValueError("`select` ranks its fits on the host, so it cannot be transformed.")
    ems = {name: model if isinstance(model, EM) else EM(model) for name, model in models.items()}
    fits, scores, failures, refusals = {}, {}, {}, []

    def score(em: EM, watch: Any) -> tuple[Fit, float]:
        fit = em._run(key, args, kwargs, watch)
        return fit, float(getattr(fit, criterion)) if fit._outcome == Status.CONVERGED else np.nan

    jobs = [partial(score, em) for em in ems.values()]
    in_threads = is_small((args, kwargs)) and not any(em.mesh for em in ems.values())
    wishes = {em.progress_bar for em in ems.values()}
    bar = progress(wishes.pop() if len(wishes) == 1 else None, total=len(ems), unit=" candidates")
    with _started(jobs, in_threads) as results, bar as advance:
        for name, result in zip(ems, results, strict=True):
            try:
                fit, value = result()
            except (ModelError, DataError) as error:
                refusals.append(error)
                failures[name] = f"refused. {error}"
            else:
                fits[name] = fit
                if fit._outcome == Status.CONVERGED:
                    scores[name] = value
                else:
                    failures[name] = f"{Status(fit._outcome)}. {fit.message}"
            advance(1)
    if not fits:
        raise refusals[0]
    for name, why in failures.items():
        warnings.warn(f"Candidate {name!r} failed: {why}", ConvergenceWarning, stacklevel=2)
    ranked = sorted(scores, key=lambda name: np.nan_to_num(scores[name], nan=np.inf))
    return Selection(criterion, fits, {name: scores[name] for name in ranked}, failures)


@contextmanager
def _started(jobs: list[Any], in_threads: bool) -> Iterator[list[Callable[[], Any]]]:
    """For each job, a function that gives its result. A job calls its argument as it goes.

    On small data most of a fit's time is compiling, which threads can share.
    """
    is_over = threading.Event()

    def watch(*_: Any) -> None:
        if is_over.is_set():
            raise CancelledError

    pool = ThreadPoolExecutor(min(1 + num_cores(), MOST_THREADS))
    try:
        # What the caller has set in a `with` block holds for the caller's thread alone.
        if in_threads and pool.submit(lambda: jax.config.values).result() == jax.config.values:
            yield [pool.submit(job, watch).result for job in jobs]
        else:
            yield [partial(job, watch) for job in jobs]
    finally:
        is_over.set()
        pool.shutdown(cancel_futures=True)
