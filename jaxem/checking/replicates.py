"""What the functions that fit many times share: batches, and an account of the failures."""

import warnings
from collections import Counter
from typing import Any

import jax
import numpy as np

from jaxem.fit import Fit
from jaxem.reporting.progress import progress
from jaxem.solve.information import assess
from jaxem.solve.status import Status
from jaxem.support.arrays import precision, under_transform
from jaxem.support.errors import ConvergenceWarning
from jaxem.support.thresholds import OFF_OPTIMUM

BATCH = 20
SMALL = 50_000
"""Data with more entries keep the processor busy alone, and a batch would only cost memory."""
MOST_ASSESSED = 1000
"""The curvature takes a dozen passes for each parameter: up to here, about what replicates cost."""


def is_small(arrays: Any) -> bool:
    return sum(map(np.size, jax.tree.leaves(arrays))) <= SMALL


def batch_size(arrays: Any) -> int:
    """How many replicates go side by side. Their number plays no part, as that would recompile."""
    return BATCH if is_small(arrays) else 1


def bar(fit: Fit, count: int) -> Any:
    """Over the replicates, shown when the fit's own would be."""
    return progress(fit.em.progress_bar, total=count, unit=" replicates")


def require_sound(caller: str, num_replicates: int, *fits: Fit) -> None:
    if under_transform():
        raise ValueError(f"`{caller}` counts failures on the host, so it cannot be transformed.")
    if not (isinstance(num_replicates, int | np.integer) and num_replicates >= 2):
        raise ValueError(
            f"`num_replicates` must be a whole number, at least 2; got {num_replicates!r}."
        )
    for fit in fits:
        if np.ndim(fit.status):
            raise ValueError(f"`{caller}` takes one fit. Index a batch with `jax.tree.map`.")
        if fit._outcome not in (Status.CONVERGED, Status.OUT_OF_STEPS):  # `em.at` takes no steps
            raise ValueError(f"`{caller}` needs a converged fit. {fit.message}")


def require_optimum(caller: str, fit: Fit) -> dict[str, Any] | None:
    """A status is no evidence of one. Gives the unidentified entries, if it can afford to."""
    with precision(fit.em.dtype):
        problem, params = fit._point()
        if problem.coordinates.size <= MOST_ASSESSED:
            is_maximum, _, unidentified = assess(problem, params, fit.em.tol)
        else:
            again, unidentified = fit.refit(fit.unit_weights()), None
            gain = float(again.objective) - float(fit.objective)
            is_maximum = again._outcome == Status.CONVERGED and gain <= OFF_OPTIMUM + 2 * fit.em.tol
    if not is_maximum:
        raise ValueError(
            f"`{caller}` needs a converged fit, but these parameters are not at an optimum of "
            "these data, or a component has collapsed. Run EM from them, and read its message."
        )
    return unidentified


def count_failures(outcomes: np.ndarray) -> dict[Status, int]:
    """How many replicates stopped for each bad reason. Warns if any did."""
    failures = dict(Counter(Status(int(code)) for code in outcomes if code != Status.CONVERGED))
    if failures:
        warnings.warn(
            f"{describe(failures, len(outcomes))}. The result rests on the others alone.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return failures


def describe(failures: dict[Status, int], count: int) -> str:
    reasons = ", ".join(f"{number} {status}" for status, number in failures.items())
    return f"{sum(failures.values())} of {count} replicates failed" + f" ({reasons})" * bool(
        reasons
    )
