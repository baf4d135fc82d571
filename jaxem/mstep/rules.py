"""The closed forms. Each pools two sums over the cells that share a parameter, and divides.

The same two sums give the slope of Q in the parameter's coordinates, for the acceleration.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.families import gaussian
from jaxem.families.base import smallest
from jaxem.mstep.charts import triangle
from jaxem.program.sites import Domain
from jaxem.support import linalg
from jaxem.support.steering import xp
from jaxem.support.thresholds import BELOW_CERTAIN, SCATTER_ERROR
from jaxem.terms.base import Cells, Statistics

Link = str | float
"""How a parameter gives its quantity: NumPyro's spelling, or parameter = quantity ** link."""


@dataclass(frozen=True, eq=False)
class Rule:
    event_ndim: int
    """How many of the parameter's last axes are updated as one."""
    sums: Callable[[Any, Cells, Cells, Statistics], tuple[Array, Array]]
    """From a term, its cells now and at the pass, and its statistics."""
    solve: Callable[[Array, Array, Link, Array], Array]
    """From the pooled sums, the link and the old value, which stays where there is no data."""
    slope: Callable[[Array, Array, Any, Array], Array]
    """From the same, the gradient at the old value. It is steering code."""
    domains: Callable[[Link], tuple[Domain, ...]]
    """The constraints that the answer is sure to meet, the tightest first."""
    formula: str
    reason: str


def _ratio(top: Array, bottom: Array) -> Array:
    return top / jnp.where(bottom > 0, bottom, 1)


def _share(count: Array, total: Array) -> Array:
    """EM cannot leave 0, so rounding must not put a possible outcome there."""
    return jnp.where(count > 0, jnp.maximum(_ratio(count, total), smallest()), 0)


def _probability(hits: Array, misses: Array, link: Link, old: Array) -> Array:
    hits, misses = jnp.maximum(hits, 0), jnp.maximum(misses, 0)
    p, q = _share(hits, hits + misses), _share(misses, hits + misses)
    if link == "logits":
        new = jnp.log(jnp.maximum(p, smallest())) - jnp.log(jnp.maximum(q, smallest()))
    else:
        new = jnp.where(q > 0, jnp.minimum(p, 1 - BELOW_CERTAIN()), p)
    return jnp.where(hits + misses > 0, new, old)


def _per_root(pull: Array, square: Array) -> Array:
    """From a slope in the logit to one in the chart, whose coordinates are square roots."""
    return 2 * pull / xp.sqrt(xp.where(square > 0, square, np.inf))


def _probability_slope(hits: Array, misses: Array, link: Link, old: Array) -> Array:
    hits, misses = xp.maximum(hits, 0), xp.maximum(misses, 0)
    if link == "logits":
        return hits / (1 + xp.exp(old)) - misses / (1 + xp.exp(-old))
    return _per_root(hits * (1 - old) - misses * old, old * (1 - old))


def _simplex(counts: Array, _: Array, link: Link, old: Array) -> Array:
    counts = jnp.maximum(counts, 0)
    total = counts.sum(-1, keepdims=True)
    new = _share(counts, total)
    if link == "logits":
        new = jnp.log(jnp.maximum(new, smallest())) + jax.nn.logsumexp(old, -1, keepdims=True)
    return jnp.where(total > 0, new, old)


def _simplex_slope(counts: Array, _: Array, link: Link, old: Array) -> Array:
    counts = xp.maximum(counts, 0)
    odds = xp.exp(old - old.max(-1, keepdims=True)) if link == "logits" else old
    pull = counts - odds * (counts.sum(-1, keepdims=True) / odds.sum(-1, keepdims=True))
    return pull if link == "logits" else _per_root(pull, old)


def _rate(events: Array, exposure: Array, link: Any, old: Array) -> Array:
    rate = jnp.maximum(events, 0) / jnp.maximum(exposure, smallest() * abs(events))
    return jnp.where((exposure > 0) | (events > 0), jnp.maximum(rate, smallest()) ** link, old)


def _mean_sums(
    term: Any, cells: Cells, anchor: Cells, statistics: Statistics
) -> tuple[Array, Array]:
    pull, precision = term.pull(cells, anchor, statistics)
    return pull[..., 0], precision[..., 0, 0]


def _mean_vector(pull: Array, precision: Array, _: Link, old: Array) -> Array:
    empty = precision[..., :1, :1] <= 0
    precision = jnp.where(empty, jnp.eye(old.shape[-1]), precision)
    root = linalg.invert_lower(linalg.cholesky(precision))
    return old + linalg.matmul(root.mT, linalg.matmul(root, pull[..., None]))[..., 0]


def _scatter(term: Any, cells: Cells, anchor: Cells, statistics: Statistics) -> tuple[Array, Array]:
    """The scatter, raised by its own rounding error so that it is never singular."""
    rows, scatter = statistics["rows"][..., None], term.scatter(cells, anchor, statistics)
    error = SCATTER_ERROR() * gaussian.diagonal(statistics["scatter"])
    error += rows * term.least_variance(cells, statistics) - jnp.minimum(
        gaussian.diagonal(scatter), 0
    )
    return scatter + error[..., None] * jnp.eye(term.size), rows[..., None]


def _squares(term: Any, cells: Cells, anchor: Cells, statistics: Statistics) -> tuple[Array, Array]:
    scatter, rows = _scatter(term, cells, anchor, statistics)
    if term.family.event_ndim:
        return gaussian.diagonal(scatter), rows[..., 0]
    return scatter[..., 0, 0], rows[..., 0, 0]


def _variance(squares: Array, rows: Array, link: Any, old: Array) -> Array:
    return jnp.where((rows > 0) & (squares > 0), _ratio(squares, rows) ** link, old)


def _covariance(scatter: Array, rows: Array, link: Link, old: Array) -> Array:
    filled = (rows > 0) & (gaussian.diagonal(scatter) > 0).all(-1)[..., None, None]
    new = _ratio(scatter + scatter.mT, 2 * rows)
    if link == "scale_tril":
        new = linalg.cholesky(new)
    elif link == "precision_matrix":
        new = gaussian.spread({"covariance_matrix": new}).precision
    return jnp.where(filled, new, old)


def _covariance_slope(scatter: Array, rows: Array, link: Link, old: Array) -> Array:
    """In the entries of the value's Cholesky factor, and the logarithms of its diagonal."""
    lower = old if link == "scale_tril" else linalg.cholesky(old)
    inverse = linalg.invert_lower(lower)
    if link == "precision_matrix":
        slope = rows * inverse.mT - linalg.matmul(scatter, lower)
    else:
        white = linalg.matmul(linalg.matmul(inverse, scatter), inverse.mT)
        slope = linalg.matmul(inverse.mT, white) - rows * inverse.mT
    i, j, _ = triangle(old.shape[-1])
    return slope[..., i, j] * xp.where(i == j, lower[..., i, j], 1)


def _pair(_: Any, cells: Cells, anchor: Cells, statistics: Statistics) -> tuple[Array, Array]:
    return statistics["sums"][..., 0], statistics["sums"][..., 1]


RULES = {
    "probability": Rule(
        0,
        _pair,
        _probability,
        _probability_slope,
        lambda link: ("real",) if link == "logits" else ("unit", "positive", "real"),
        "expected successes / (expected successes + expected failures)",
        "s log p + f log(1 - p) has slope s / p - f / (1 - p), which is 0 at p = s / (s + f)",
    ),
    "simplex": Rule(
        1,
        lambda term, cells, anchor, statistics: (statistics["sums"],) * 2,
        _simplex,
        _simplex_slope,
        lambda link: ("real",) if link == "logits" else ("simplex",),
        "expected count of each category / their total",
        "the sum of n_k log p_k, with the p_k summing to 1, is greatest where p_k is in "
        "proportion to n_k",
    ),
    "rate": Rule(
        0,
        _pair,
        _rate,
        lambda events, exposure, link, old: (events - exposure * old ** (1 / link)) / link,
        lambda _: ("positive", "real"),
        "expected events / expected exposure",
        "a log r - b r has slope a / r - b, which is 0 at r = a / b",
    ),
    "mean": Rule(
        0,
        _mean_sums,
        lambda pull, precision, _, old: old + _ratio(pull, precision),
        lambda pull, *_: pull,
        lambda _: ("real",),
        "average of the rows, weighted by responsibility and precision",
        "a weighted sum of squared residuals is least at the weighted average",
    ),
    "mean vector": Rule(
        1,
        lambda term, *sums: term.pull(*sums),
        _mean_vector,
        lambda pull, *_: pull,
        lambda _: ("real",),
        "average of the rows, weighted by responsibility and precision",
        "a weighted sum of squared residuals is least at the weighted average",
    ),
    "variance": Rule(
        0,
        _squares,
        _variance,
        lambda squares, rows, link, old: (squares / old ** (1 / link) - rows) / (2 * link),
        lambda _: ("positive", "real"),
        "expected squared residuals from the new mean / expected rows, as a variance",
        "-(n log v + S / v) / 2 has slope (S / v - n) / 2v, which is 0 at v = S / n",
    ),
    "covariance": Rule(
        2,
        _scatter,
        _covariance,
        _covariance_slope,
        lambda link: ("cholesky" if link == "scale_tril" else "positive_definite", "real"),
        "expected outer products of residuals from the new mean / expected rows, as a covariance",
        "-(n log det C + trace(S / C)) / 2 is greatest at C = S / n",
    ),
}
