"""Choose among models by an information criterion."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxem.checking.replicates import outcome
from jaxem.em import EM
from jaxem.fit import Fit
from jaxem.solve.status import Status
from jaxem.support.errors import ConvergenceWarning, DataError, ModelError

CRITERIA = ("aic", "bic", "icl")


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
    fits, scores, failures, refusals = {}, {}, {}, []
    for name, model in models.items():
        try:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                fit = (model if isinstance(model, EM) else EM(model)).run(key, *args, **kwargs)
        except (ModelError, DataError) as error:
            refusals.append(error)
            failures[name] = f"refused. {error}"
            continue
        fits[name] = fit
        if outcome(fit) == Status.CONVERGED:
            scores[name] = float(getattr(fit, criterion))
        else:
            failures[name] = f"{fit.status}. {fit.message}"
    if not fits:
        raise refusals[0]
    for name, why in failures.items():
        warnings.warn(f"Candidate {name!r} failed: {why}", ConvergenceWarning, stacklevel=2)
    ranked = sorted(scores, key=lambda name: np.nan_to_num(scores[name], nan=np.inf))
    return Selection(criterion, fits, {name: scores[name] for name in ranked}, failures)
