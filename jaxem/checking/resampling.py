"""The nonparametric bootstrap: fit again with the independent units resampled."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import Any

import jax
import numpy as np

from jaxem.checking import replicates
from jaxem.checking.relabel import Params, align, counterparts, find_symmetries
from jaxem.fit import Fit
from jaxem.passes.queries import reweighted
from jaxem.solve.infinity import at_infinity, candidates
from jaxem.solve.starts import as_declared, given_values
from jaxem.solve.status import Status
from jaxem.support.arrays import float_type, precision, result
from jaxem.support.errors import ConvergenceWarning, DataError, ModelError
from jaxem.support.steering import take, xp


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """The replicates of a fit. Print it for a table.

    Attributes:
        params: the fit's own estimates.
        samples: by site, the replicates that converged, along a first axis, with the fit's labels.
            An entry is infinite where its estimate is, and NaN if it is not identified.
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

        def percentile(draws: np.ndarray) -> np.ndarray:
            # The (B + 1) p-th order statistics. NumPy's default covers 1% too little at B = 200.
            return np.quantile(draws, tails, axis=0, method="weibull")

        def limits(draws: np.ndarray) -> np.ndarray:
            # NumPy cannot interpolate to infinity. A lower limit of +inf would be no limit.
            sides = percentile(np.sign(draws) * np.isinf(draws))
            low, high = np.where(sides, sides * np.inf, percentile(np.nan_to_num(draws)))
            return np.where([low < np.inf, high > -np.inf], [low, high], np.nan)

        return self._reduce(limits)

    @np.errstate(all="ignore")  # infinite replicates have no spread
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
    An entry that is not identified gets NaN, and a limit is infinite where the replicates' is.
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
    unidentified = replicates.require_optimum("bootstrap", fit)
    if unidentified is None:
        warnings.warn(
            f"With over {replicates.MOST_ASSESSED} parameters, `bootstrap` does not check that "
            "they are identified. `fit.standard_errors()` is NaN for those that are not.",
            ConvergenceWarning,
            stacklevel=2,
        )
    width, size = replicates.batch_size((weights, fit.args, fit.kwargs)), round(total)

    def resamples() -> Iterator[np.ndarray]:
        """The units' counts, the same each time. They are too large to keep."""
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        while True:
            counts = every.copy()
            counts[drawn] = rng.multinomial(size, weights / total) * (total / size)
            yield counts

    def refit(counts: Any) -> tuple[dict[str, Any], Any]:
        replicate = fit.refit(counts)
        return replicate.params, replicate._outcome

    def batch(counts: np.ndarray) -> Any:
        if width == 1:
            return jax.tree.map(lambda x: np.asarray(x)[None], refit(counts[0]))
        # No `jit` around it: that would be compiled for each fit, and the engine's own is shared.
        return jax.device_get(jax.vmap(refit)(counts))

    supply, batches = resamples(), []
    with precision(fit.em.dtype), replicates.bar(fit, num_replicates) as advance:
        for done in range(0, num_replicates, width):
            batches.append(batch(np.array(list(islice(supply, width)))))
            advance(min(width, num_replicates - done))
    draws, outcomes = jax.tree.map(lambda *x: np.concatenate(x)[:num_replicates], *batches)
    sound = outcomes == Status.CONVERGED
    draws = jax.tree.map(lambda stack: stack[sound], draws)
    if sound.any():
        draws = _marked(fit, _relabelled(fit, draws), compress(resamples(), sound), unidentified)
    samples = {name: result(draws[name]) for name in fit.params}
    return Bootstrap(fit.params, samples, num_replicates, replicates.count_failures(outcomes))


def _marked(
    fit: Fit, draws: dict[str, Any], resamples: Iterator[np.ndarray], unidentified: Params | None
) -> dict[str, Any]:
    """The draws, with infinity or NaN in place of each value at which EM happened to stop."""

    def mark(values: Any, sides: Any) -> Any:
        return np.where(sides, np.copysign(np.inf, sides), values).astype(float_type())

    with precision(fit.em.dtype):
        (problem, params), rows = fit._point(), []
        own = at_infinity(problem, params)
        for i, counts in enumerate(resamples):
            row = given_values(problem, params, take(draws, i), check=False)
            if any(candidates(problem)):
                sides = at_infinity(reweighted(problem, xp.asarray(counts, float_type())), row)
                row = jax.tree.map(mark, row, sides)
            rows.append(row)
        stacks = jax.tree.map(lambda *x: np.stack(x), *rows)
        for name, is_free in (unidentified or {}).items():
            stacks[name] = np.where(is_free, np.nan, stacks[name])
        # A replicate that starts at infinity may not find its way back, so it sets no limit.
        return as_declared(problem, jax.tree.map(mark, stacks, own))


def _by_path(params: dict[str, Any], order: Callable[[Any], list[str]] = sorted) -> Params:
    """One array for each leaf, since a parameter may be a pytree."""
    return {
        name + jax.tree_util.keystr(path): np.asarray(leaf)
        for name in order(params)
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

    def evaluate(point: Params) -> float:
        params = unflatten(point)
        try:  # The bound meets the objective at its own anchor, and needs no new trace.
            return float(replace(fit, params=params).lower_bound(params))
        except ModelError:
            return np.nan

    # A single replicate has ties and zeros, which would pass for symmetries.
    typical = {name: stack.mean(0, float) for name, stack in stacks.items()}
    groups = counterparts(evaluate, _by_path(_neutral(fit), list), typical)

    def join(point: Params) -> Params:
        """Labels that are kept in separate parameters get a last axis."""
        return {names[0]: np.stack([point[name] for name in names], -1) for names in groups}

    def part(joined: Params) -> Params:
        return {name: joined[names[0]][..., i] for names in groups for i, name in enumerate(names)}

    def objective(joined: Params) -> float:
        point = part(joined)
        if any(point[n][zeros[n]].any() for n in zeros):
            return np.nan
        return evaluate(point) if all(_rises(point[n]) for n in rising) else np.nan

    symmetries = find_symmetries(objective, join(typical))
    return unflatten(part(align(join(stacks), join(_by_path(fit.params)), symmetries)))


def _neutral(fit: Fit) -> dict[str, Any]:
    """Parameters that favour no label: even odds, and the same value in every component."""
    with precision(fit.em.dtype):
        problem, params = fit._point()
        low, high = problem.coordinates.edges
        centre = xp.where(np.isfinite(high), high / 2, np.isfinite(low))
        with np.errstate(all="ignore"):
            return as_declared(problem, params | problem.coordinates.values(centre))


def _rises(values: np.ndarray) -> bool:
    return bool((np.diff(values) > 0).all())
