"""Choose among models by an information criterion."""

import os
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxem.checking.replicates import is_small
from jaxem.em import EM
from jaxem.fit import Fit
from jaxem.reporting.progress import progress
from jaxem.solve.status import Status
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
    ems = {name: model if isinstance(model, EM) else EM(model) for name, model in models.items()}
    fits, scores, failures, refusals = {}, {}, {}, []

    def score(em: EM) -> tuple[Fit, float | None]:
        fit = replace(replace(em, progress_bar=False)._run(key, args, kwargs), em=em)
        return fit, float(getattr(fit, criterion)) if fit._outcome == Status.CONVERGED else None

    # On small data most of the time is compiling, which threads can share.
    is_shared = is_small((args, kwargs)) and not any(em.mesh for em in ems.values())
    pool = ThreadPoolExecutor(min(1 + (os.cpu_count() or 1), MOST_THREADS) if is_shared else 1)
    wishes = {em.progress_bar for em in ems.values()}
    wanted = wishes.pop() if len(wishes) == 1 else None
    try:
        with progress(wanted, total=len(ems), unit=" candidates") as advance:
            for name, job in {name: pool.submit(score, em) for name, em in ems.items()}.items():
                try:
                    fits[name], value = job.result()
                except (ModelError, DataError) as error:
                    refusals.append(error)
                    failures[name] = f"refused. {error}"
                    continue
                finally:
                    advance(1)
                if value is None:
                    failures[name] = f"{fits[name].status}. {fits[name].message}"
                else:
                    scores[name] = value
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if not fits:
        raise refusals[0]
    for name, why in failures.items():
        warnings.warn(f"Candidate {name!r} failed: {why}", ConvergenceWarning, stacklevel=2)
    ranked = sorted(scores, key=lambda name: np.nan_to_num(scores[name], nan=np.inf))
    return Selection(criterion, fits, {name: scores[name] for name in ranked}, failures)
