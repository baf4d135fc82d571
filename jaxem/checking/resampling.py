"""The nonparametric bootstrap: fit again with the independent units resampled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxem.checking import replicates
from jaxem.checking.relabel import Params, align, find_symmetries
from jaxem.fit import Fit
from jaxem.solve.status import Status
from jaxem.support.arrays import precision, result
from jaxem.support.errors import DataError, ModelError


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """The replicates of a fit. Print it for a table.

    Attributes:
        params: the fit's own estimates.
        samples: by site, the replicates that converged, along a first axis, with the fit's labels.
        num_replicates: how many were tried.
        failures: how many of them stopped for each bad reason.
    """

    params: dict[str, Any]
    samples: dict[str, Any]
    num_replicates: int
    failures: dict[Status, int]

    @property
    def num_failed(self) -> int:
        return sum(self.failures.values())

    def standard_errors(self) -> dict[str, Any]:
        """The spread of the replicates, shaped like `params`."""
        return self._reduce(lambda draws: draws.std(0, ddof=1))

    def intervals(self, level: float = 0.95) -> dict[str, Any]:
        """Percentile intervals by site, with a first axis of two: `low, high = intervals[site]`."""
        if not 0 < level < 1:
            raise ValueError(f"`level` must lie between 0 and 1; got {level!r}.")
        tails = [(1 - level) / 2, (1 + level) / 2]
        # The (B + 1) p-th order statistics. NumPy's default rule covers 1% too little at B = 200.
        return self._reduce(lambda draws: np.quantile(draws, tails, axis=0, method="weibull"))

    def _reduce(self, function: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        def reduce(draws: Any) -> np.ndarray:
            if len(draws) < 2:
                draws = np.full((2, *draws.shape[1:]), np.nan, draws.dtype)
            return np.asarray(function(np.asarray(draws)), draws.dtype)

        return {name: result(jax.tree.map(reduce, x)) for name, x in self.samples.items()}

    def __repr__(self) -> str:
        errors, intervals = _by_path(self.standard_errors()), _by_path(self.intervals())
        rows = [["parameter", "estimate", "std. error", "2.5%", "97.5%"]]
        for name, values in _by_path(self.params).items():
            for index, value in np.ndenumerate(values):
                numbers = value, errors[name][index], *intervals[name][:, *index]
                rows.append([f"{name}{list(index) or ''}", *(f"{x:.5g}" for x in numbers)])
        width = max(len(row[0]) for row in rows)
        lines = [name.ljust(width) + "".join(x.rjust(13) for x in rest) for name, *rest in rows]
        return "\n".join([*lines, "", replicates.describe(self.failures, self.num_replicates)])


def bootstrap(fit: Fit, key: jax.Array, *, num_replicates: int = 200) -> Bootstrap:
    """Resample the independent units (rows, groups or sequences), and fit each resample.

    A unit of frequency weight w counts as w units. Each replicate starts from the fit's parameters,
    so the spread is that of this optimum. Those that fail are left out, counted and warned of.
    """
    replicates.require_sound("bootstrap", num_replicates, fit)
    every, drawn = np.asarray(fit.unit_weights(), float), fit._resampled_units()
    weights = every[drawn]
    total = weights.sum()
    if np.count_nonzero(weights) < 2:
        raise DataError(
            f"The data are a single independent unit, tied together by {fit.latent_sites}, so "
            "there is nothing to resample. Use `fit.standard_errors()`."
        )
    if total < 2:
        raise DataError(f"The weights are frequencies, but add up to {total:.3g}. Give counts.")
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    width = replicates.batch_size((weights, fit.args, fit.kwargs))

    def refit(counts: Any) -> tuple[dict[str, Any], Any]:
        replicate = fit.refit(counts)
        return replicate.params, replicate._outcome

    def batch(counts: np.ndarray) -> Any:
        if width == 1:
            return jax.tree.map(lambda x: np.asarray(x)[None], refit(counts[0]))
        # No `jit` around it: that would be compiled for each fit, and the engine's own is shared.
        return jax.device_get(jax.vmap(refit)(counts))

    size, batches = round(total), []
    with precision(fit.em.dtype), replicates.bar(fit, num_replicates) as advance:
        for done in range(0, num_replicates, width):
            counts = np.tile(every, (width, 1))
            counts[:, drawn] = rng.multinomial(size, weights / total, width) * (total / size)
            batches.append(batch(counts))
            advance(min(width, num_replicates - done))
    draws, outcomes = jax.tree.map(lambda *x: np.concatenate(x)[:num_replicates], *batches)
    sound = outcomes == Status.CONVERGED
    draws = jax.tree.map(lambda stack: stack[sound], draws)
    samples = result(_relabelled(fit, draws) if sound.any() else draws)
    samples = {name: samples[name] for name in fit.params}
    return Bootstrap(fit.params, samples, num_replicates, replicates.count_failures(outcomes))


def _by_path(params: dict[str, Any]) -> Params:
    """One array for each leaf, since a parameter may be a pytree."""
    return {
        name + jax.tree_util.keystr(path): np.asarray(leaf)
        for name in sorted(params)
        for path, leaf in jax.tree.leaves_with_path(params[name])
    }


def _relabelled(fit: Fit, draws: dict[str, Any]) -> dict[str, Any]:
    stacks, tree = _by_path(draws), jax.tree.structure(draws)
    if np.dtype(fit.em.dtype) != np.float64:
        fit._require_unchanged()
        fit = replace(fit.em, dtype=np.float64).at(fit.params, *fit.args, **fit.kwargs)
    # What holds in every replicate may be a constraint: a structural zero, or an ordering.
    zeros = {name: (stack == 0).all(0) for name, stack in stacks.items()}
    rising = [name for name, stack in stacks.items() if stack.ndim > 1 and _rises(stack)]

    def unflatten(point: Params) -> dict[str, Any]:
        return jax.tree.unflatten(tree, [point[name] for name in stacks])

    def objective(point: Params) -> float:
        if any(point[n][zeros[n]].any() for n in zeros) or not all(
            _rises(point[n]) for n in rising
        ):
            return np.nan
        params = unflatten(point)
        try:  # The bound meets the objective at its own anchor, and needs no new trace.
            return float(replace(fit, params=params).lower_bound(params))
        except ModelError:
            return np.nan

    # A single replicate has ties and zeros, which would pass for symmetries.
    typical = {name: stack.mean(0, float) for name, stack in stacks.items()}
    return unflatten(align(stacks, _by_path(fit.params), find_symmetries(objective, typical)))


def _rises(values: np.ndarray) -> bool:
    return bool((np.diff(values) > 0).all())
