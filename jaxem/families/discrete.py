"""Families for outcomes and counts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln

from jaxem.families.base import Arguments, Family, pack, safe_log
from jaxem.support.thresholds import SIMPLEX_SLACK


def _log_odds_pair(arguments: Arguments) -> Array:
    if "logits" in arguments:
        logits = arguments["logits"]
        return _floored(pack(jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)))
    return safe_log(pack(arguments["probs"], 1 - arguments["probs"]))


def _log_simplex(arguments: Arguments) -> Array:
    if "logits" in arguments:
        return _floored(jax.nn.log_softmax(arguments["logits"]))
    total = arguments["probs"].sum(-1, keepdims=True)
    total = jnp.where(abs(total - 1) <= SIMPLEX_SLACK, total, jnp.nan)
    return safe_log(arguments["probs"] / total)


def _floored(log_probs: Array) -> Array:
    return jnp.maximum(log_probs, safe_log(jnp.zeros(())))


def _is_count(x: Array, _: Any = None) -> Array:
    return (x >= 0) & (x == jnp.floor(x))


def _one_hot(x: Array, levels: int) -> Array:
    return (jnp.arange(levels).reshape(-1, *[1] * x.ndim) == x).astype(x.dtype)


def _odds(arguments: Arguments) -> Array:
    return jnp.exp(_log_odds_pair(arguments))


def _bernoulli(spelling: str) -> Family:
    return Family(
        name="Bernoulli",
        arguments={spelling: 0},
        natural=_log_odds_pair,
        statistics=lambda x, _: jnp.stack([x, 1 - x]),
        in_support=lambda x, _: (x == 0) | (x == 1),
        support="0 or 1",
        expectations="ones and zeros",
        mean=lambda arguments, _: _odds(arguments)[..., ::-1],
        has_levels=True,
        quantity="probability",
    )


def _binomial(spelling: str) -> Family:
    return Family(
        name="Binomial",
        arguments={spelling: 0},
        natural=_log_odds_pair,
        statistics=lambda x, n: jnp.stack([x, n - x]),
        log_base=lambda x, n: gammaln(n + 1) - gammaln(x + 1) - gammaln(n - x + 1),
        in_support=lambda x, n: _is_count(x) & _is_count(n) & (x <= n),
        support="a whole number from 0 to the number of trials",
        expectations="successes and failures",
        mean=lambda arguments, n: n * _odds(arguments)[..., 0],
        has_trials=True,
        quantity="probability",
    )


def _geometric(spelling: str) -> Family:
    return Family(
        name="Geometric",
        arguments={spelling: 0},
        natural=_log_odds_pair,
        statistics=lambda x, _: jnp.stack([jnp.ones_like(x), x]),
        in_support=_is_count,
        support="a whole number, 0 or more",
        expectations="successes (one a row) and failures",
        mean=lambda arguments, _: 1 / _odds(arguments)[..., 0] - 1,
        quantity="probability",
    )


def _categorical(spelling: str) -> Family:
    return Family(
        name="Categorical",
        arguments={spelling: 1},
        natural=_log_simplex,
        statistics=_one_hot,
        in_support=lambda x, levels: _is_count(x) & (x < levels),
        support="a whole number below the number of categories, which count from 0",
        expectations="the count of each category",
        mean=lambda arguments, _: jnp.exp(_log_simplex(arguments)),
        has_levels=True,
        quantity="simplex",
    )


def _multinomial(spelling: str) -> Family:
    return Family(
        name="Multinomial",
        arguments={spelling: 1},
        natural=_log_simplex,
        statistics=lambda x, _: x,
        log_base=lambda x, n: gammaln(n + 1) - gammaln(x + 1).sum(-1),
        in_support=lambda x, n: (x >= 0).all(-1) & (x.sum(-1) == n),
        support="counts that sum to the number of trials",
        expectations="the count of each category",
        mean=lambda arguments, n: n[..., None] * jnp.exp(_log_simplex(arguments)),
        event_ndim=1,
        has_trials=True,
        quantity="simplex",
    )


FAMILIES: dict[type, Family] = {
    dist.BernoulliProbs: _bernoulli("probs"),
    dist.BernoulliLogits: _bernoulli("logits"),
    dist.BinomialProbs: _binomial("probs"),
    dist.BinomialLogits: _binomial("logits"),
    dist.GeometricProbs: _geometric("probs"),
    dist.GeometricLogits: _geometric("logits"),
    dist.CategoricalProbs: _categorical("probs"),
    dist.CategoricalLogits: _categorical("logits"),
    dist.MultinomialProbs: _multinomial("probs"),
    dist.MultinomialLogits: _multinomial("logits"),
    dist.Poisson: Family(
        name="Poisson",
        arguments={"rate": 0},
        natural=lambda arguments: pack(safe_log(arguments["rate"]), -arguments["rate"]),
        statistics=lambda x, _: jnp.stack([x, jnp.ones_like(x)]),
        log_base=lambda x, _: -gammaln(x + 1),
        in_support=_is_count,
        support="a whole number, 0 or more",
        expectations="events and rows",
        mean=lambda arguments, _: arguments["rate"],
        quantity="rate",
    ),
}
