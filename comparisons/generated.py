"""Problems drawn from a seed, each with the parameters that made it as the best known start."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

from jaxem import models
from jaxem.models.parts import positive, real, simplex

LEAST_SHARE = 0.0005
MOST_WORK = 1e8
"""Rows times parameters, which keeps a problem within a minute or so."""
MOST_ANSWERS = 400_000
"""The same for StepMix."""


@dataclass(frozen=True)
class Generated:
    name: str
    model: Callable[..., None]
    args: tuple[Any, ...]
    truth: dict[str, np.ndarray]
    kwargs: dict[str, Any] = field(default_factory=dict)


def _between(rng, low: float, high: float) -> int:
    """A whole number, even on a log scale. The ends themselves come up often."""
    return round(np.clip(np.exp(rng.uniform(np.log(low / 1.3), np.log(high * 1.3))), low, high))


def _shares(rng, count: int, rows: int, least_rows: int) -> np.ndarray:
    """Uneven; in half the problems, with up to three that are as small as the rows allow."""
    least = max(LEAST_SHARE, least_rows / rows)
    shares = rng.dirichlet(np.full(count, 3.0))
    if rng.random() < 0.5:
        shares[: min(3, count // 2)] = 0
    return least + (1 - count * least) * shares / shares.sum()


def _labels(rng, shares: np.ndarray, rows: int) -> np.ndarray:
    return rng.permutation(np.searchsorted(shares.cumsum(), (np.arange(rows) + 0.5) / rows))


def _centres(rng, count: int, columns: int, gap: float) -> np.ndarray:
    """At random, but no two nearer than `gap`."""
    centres, spread = np.zeros((1, columns)), gap / np.sqrt(2 * columns)
    while len(centres) < count:
        new = rng.normal(0, spread, columns)
        if np.linalg.norm(centres - new, axis=1).min() >= gap:
            centres = np.vstack([centres, new])
        else:
            spread *= 1.02
    return rng.permutation(centres)


def _path(rng, transition: np.ndarray, steps: int) -> np.ndarray:
    states, edges = np.zeros(steps, int), transition.cumsum(1)
    for t, draw in enumerate(rng.random(steps)):
        states[t] = np.searchsorted(edges[states[t - 1]], draw)
    return states


def _sticky(rng, count: int) -> np.ndarray:
    stay = rng.uniform(0.7, 0.95)
    return stay * np.eye(count) + (1 - stay) * rng.dirichlet(np.full(count, 3.0), count)


def gaussians(rng, most_rows: int = 1_000_000) -> Generated:
    while True:
        count, columns, rows = (
            _between(rng, *ends) for ends in [(2, 200), (1, 100), (300, most_rows)]
        )
        covariance = rng.choice(["full", "diagonal", "spherical", "tied"], p=[0.4, 0.3, 0.15, 0.15])
        is_matrix = covariance in ("full", "tied")
        least_rows = 10 + 4 * columns * (covariance == "full")
        size = count * (columns + 1) * (columns / 2 + 1 if is_matrix else 2)
        if rows >= 2 * count * least_rows and rows * size <= MOST_WORK:
            break
    shares, gap = _shares(rng, count, rows, least_rows), rng.uniform(4, 10)
    labels, mean = _labels(rng, shares, rows), _centres(rng, count, columns, gap)
    shape = {"tied": (1, columns), "spherical": (count, 1)}.get(covariance, (count, columns))
    sd = np.exp(rng.uniform(-0.4, 0.3, shape)) * np.ones((count, columns))
    roots = sd[:, None] * np.eye(columns)
    if is_matrix:
        turns = np.linalg.qr(rng.normal(size=(shape[0], columns, columns)))[0]
        roots = turns @ roots
    x = rng.normal(size=(rows, columns))
    for k in range(count):
        x[labels == k] = mean[k] + x[labels == k] @ roots[k].T
    cov = roots @ roots.mT
    spread = {"full": {"cov": cov}, "tied": {"cov": cov[0]}, "diagonal": {"sd": sd}}
    truth = {"weights": shares, "mean": mean} | spread.get(covariance, {"sd": sd[:, 0]})
    name = f"K={count} D={columns} N={rows} {covariance}, gap {gap:.0f}, least {shares.min():.2%}"
    return Generated(name, models.gaussian_mixture, (x, count, str(covariance)), truth)


def weighted(rng) -> Generated:
    """Uneven frequencies, among up to 30 times as many rows that have none."""
    plain = gaussians(rng, most_rows=30_000)
    x, *rest = plain.args
    idle = rng.normal(x.mean(0), x.std(0), (len(x) * _between(rng, 1, 30), x.shape[1]))[:100_000]
    weights = np.r_[rng.geometric(0.4, len(x)), np.zeros(len(idle))]
    order = rng.permutation(len(weights))
    args, kwargs = (np.vstack([x, idle])[order], *rest), {"row_weights": weights[order]}
    return Generated(f"{plain.name}, {len(idle)} idle", plain.model, args, plain.truth, kwargs)


def _answers(rng, labels: np.ndarray, count: int, items: int, levels: int):
    probs = 0.1 / levels + 0.9 * rng.dirichlet(np.full(levels, 0.5), (items, count))
    edges = probs.cumsum(-1)[:, labels, :-1]
    return (rng.random((items, len(labels), 1)) > edges).sum(-1).T, probs


def classes(rng) -> Generated:
    count, levels = _between(rng, 2, 12), rng.integers(2, 5)
    items = _between(rng, 6 + count, 40)
    rows = _between(rng, max(300, 150 * count), MOST_ANSWERS // items)
    shares = _shares(rng, count, rows, max(40, rows // 200))
    answers, probs = _answers(rng, _labels(rng, shares, rows), count, items, levels)
    name = f"K={count}, {items} items of {levels}, N={rows}, least {shares.min():.2%}"
    truth = {"weights": shares, "item_probs": probs}
    return Generated(name, models.latent_class, (answers, count, int(levels)), truth)


def rare_levels(rng) -> Generated:
    """Latent classes whose shares depend on a factor, most of whose levels have about 50 rows."""
    count, levels, items = rng.integers(2, 5), rng.integers(4, 16), rng.integers(8, 15)
    rows = _between(rng, 5_000, 60_000)
    level = _labels(rng, np.r_[1 - 50 * levels / rows, np.full(levels, 50 / rows)], rows)
    design = np.c_[np.ones(rows), np.eye(levels + 1)[level, 1:]]
    coef = rng.normal(0, 0.4, (count - 1, levels + 1))
    labels = (np.c_[np.zeros(rows), design @ coef.T] + rng.gumbel(size=(rows, count))).argmax(1)
    answers, probs = _answers(rng, labels, count, items, 2)
    name, truth = f"K={count}, {levels} levels, N={rows}", {"class_coef": coef, "item_probs": probs}
    return Generated(name, models.latent_class, (answers, int(count)), truth, {"design": design})


def regressions(rng) -> Generated:
    count, columns = _between(rng, 2, 6), _between(rng, 2, 10)
    rows = _between(rng, max(300, 40 * count * columns), 100_000)
    shares = _shares(rng, count, rows, max(15 * columns, rows // 100))
    design = np.c_[np.ones(rows), rng.normal(size=(rows, columns - 1))]
    coef, sd = _centres(rng, count, columns, rng.uniform(4, 8)), rng.uniform(0.6, 1.3, count)
    labels = _labels(rng, shares, rows)
    y = rng.normal((design * coef[labels]).sum(1), sd[labels])
    name = f"K={count} P={columns} N={rows}, least {shares.min():.2%}"
    truth = {"weights": shares, "coef": coef, "sd": sd}
    return Generated(name, models.regression_mixture, (design, y, count), truth)


def chains(rng) -> Generated:
    count, columns = _between(rng, 2, 12), _between(rng, 1, 6)
    steps = _between(rng, max(300, 200 * count), 50_000)
    transition, mean = _sticky(rng, count), _centres(rng, count, columns, rng.uniform(2, 6))
    sd = rng.uniform(0.7, 1.3, (count, columns))
    states = _path(rng, transition, steps)
    args = rng.normal(mean[states], sd[states]), count, "diagonal"
    truth = {"transition": transition, "mean": mean, "sd": sd}
    return Generated(f"K={count} D={columns} T={steps}", models.gaussian_hmm, args, truth)


def mixtures_in_states(x, num_states, num_parts):
    initial = simplex("initial", num_states)
    transition = simplex("transition", num_states, num_states)
    weights = simplex("weights", num_states, num_parts)
    mean, sd = (
        kind(n, num_states, num_parts, x.shape[1]) for n, kind in [("mean", real), ("sd", positive)]
    )

    def step(probs, row):
        state = numpyro.sample("state", dist.Categorical(probs))
        part = numpyro.sample("part", dist.Categorical(weights[state]))
        numpyro.sample("x", dist.Normal(mean[state, part], sd[state, part]).to_event(1), obs=row)
        return transition[state], None

    scan(step, initial, jnp.asarray(x))


def chains_of_mixtures(rng) -> Generated:
    count, parts, columns = (int(rng.integers(*ends)) for ends in [(2, 5), (2, 4), (1, 4)])
    steps = _between(rng, 100 * count * parts, 20_000)
    transition, weights = _sticky(rng, count), rng.dirichlet(np.full(parts, 8.0), count)
    mean = _centres(rng, count * parts, columns, rng.uniform(4, 8)).reshape(count, parts, columns)
    states = _path(rng, transition, steps)
    part = (rng.random((steps, 1)) > weights.cumsum(1)[states, :-1]).sum(1)
    name = f"K={count} of {parts} parts, D={columns} T={steps}"
    truth = {"transition": transition, "weights": weights, "mean": mean}
    return Generated(
        name, mixtures_in_states, (rng.normal(mean[states, part]), count, parts), truth
    )


KINDS = [gaussians, classes, gaussians, chains, gaussians, weighted]
KINDS += [gaussians, regressions, gaussians, rare_levels, gaussians, chains_of_mixtures]


def generate(seed: int) -> tuple[str, Generated]:
    kind = KINDS[seed % len(KINDS)]
    return kind.__name__, kind(np.random.default_rng(seed))
