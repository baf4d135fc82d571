"""The parametric bootstrap test of one fit against a smaller one."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxem.checking import replicates
from jaxem.checking.simulation import Simulator, with_rows_repeated
from jaxem.checking.simulation.sites import Arrays, arguments_with, arrays_of
from jaxem.fit import Fit
from jaxem.solve.status import Status
from jaxem.support.arrays import result
from jaxem.support.errors import ConvergenceWarning, DataError

TIE = 1e-4
"""Statistics this close are equal: on discrete data ties are common, and they favour the null."""


@dataclass(frozen=True, repr=False)
class LikelihoodRatioTest:
    """A statistic beside its distribution under the null.

    Attributes:
        statistic: twice the gain in log-likelihood over the null.
        null_statistics: the same on each simulated data set where both fits converged.
        num_replicates: how many were tried.
        failures: how many of them stopped for each bad reason.
    """

    statistic: float
    null_statistics: Any
    num_replicates: int
    failures: dict[Status, int]

    @property
    def num_failed(self) -> int:
        return sum(self.failures.values())

    @property
    def p_value(self) -> float:
        """The share of statistics at least as large, the data's own included."""
        null = np.asarray(self.null_statistics)
        larger = int((null >= self.statistic - TIE).sum())
        return (1 + larger) / (1 + len(null)) if len(null) else np.nan

    def __repr__(self) -> str:
        return (
            f"Likelihood ratio statistic {self.statistic:.3f}, p = {self.p_value:.4g}; "
            f"{replicates.describe(self.failures, self.num_replicates)}"
        )


def likelihood_ratio_test(
    null_fit: Fit, fit: Fit, key: jax.Array, *, num_replicates: int = 199
) -> LikelihoodRatioTest:
    """Test `null_fit` against `fit`, by fitting both again to data simulated from the null.

    A chi-squared table is wrong for the number of components; this is not. Covariates, masks and
    missing entries stay as they are, and each replicate gets the search that its `EM` gave the
    data. An argument that is not observed is a covariate, even if it was computed from the data.
    Replicates that fail are left out, counted and warned of.
    """
    replicates.require_sound("likelihood_ratio_test", num_replicates, null_fit, fit)
    null_fit._require_unchanged()
    fit._require_unchanged()
    for each in (null_fit, fit):
        replicates.require_optimum("likelihood_ratio_test", each)
    if null_fit.num_params > fit.num_params:
        raise ValueError(
            f"The null has {null_fit.num_params} free parameters and the alternative only "
            f"{fit.num_params}. Pass the smaller model first."
        )
    statistic = 2 * (float(fit.log_likelihood) - float(null_fit.log_likelihood))
    null_fit, fit = with_rows_repeated(null_fit), with_rows_repeated(fit)
    width = replicates.batch_size(arrays_of(null_fit))
    gains, outcomes = np.zeros(num_replicates), np.zeros(num_replicates, int)
    with jax.enable_x64(True), replicates.bar(fit, num_replicates) as advance:
        # Data are drawn in batches but fitted in turn, by the code that the two fits compiled.
        keys = jax.random.split(key, (-(-num_replicates // width), 2, width))
        simulate = Simulator(null_fit, keys[0, 0])
        for done, (draw_keys, fit_keys) in zip(range(0, num_replicates, width), keys, strict=True):
            batch = simulate(draw_keys)
            for row in range(min(width, num_replicates - done)):
                data = {i: stack[row] for i, stack in batch.items()}
                shared = _shared(null_fit, fit, data)
                null, null_outcome = _refit(null_fit, fit_keys[row], data)
                full, outcome = _refit(fit, fit_keys[row], shared)
                gains[done + row], outcomes[done + row] = full - null, null_outcome or outcome
                advance(1)
    statistics = result(2 * gains[outcomes == Status.CONVERGED])
    failures = replicates.count_failures(outcomes)
    return LikelihoodRatioTest(statistic, statistics, num_replicates, failures)


def _shared(null_fit: Fit, fit: Fit, data: Arrays) -> Arrays:
    """The null's simulated arguments, in the places where the alternative takes them."""
    own, other = arrays_of(null_fit), arrays_of(fit)
    shared: Arrays = {}
    for i, array in data.items():
        places = [j for j, x in other.items() if np.array_equal(x, own[i], equal_nan=True)]
        if not places:
            raise DataError(
                f"The null observes an argument of shape {own[i].shape} that the alternative was "
                "not given. Fit both to the same data."
            )
        shared |= dict.fromkeys(places, array)
    return shared


def _refit(fit: Fit, key: jax.Array, data: Arrays) -> tuple[float, int]:
    """The log-likelihood and the outcome of a whole new search."""
    args, kwargs = arguments_with(fit, data)
    try:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            new = replace(fit.em, progress_bar=False).run(key, *args, **kwargs)
    except DataError:  # A draw can lie outside the alternative's support.
        return np.nan, Status.NOT_FINITE
    return float(new.log_likelihood), new._outcome
