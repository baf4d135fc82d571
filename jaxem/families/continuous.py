"""Families for positive values, proportions and angles."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln, i0e

from jaxem.families.base import Arguments, Family, pack, safe_log
from jaxem.support.thresholds import SIMPLEX_SLACK


def _positive(value: Array) -> Array:
    return jnp.where(value > 0, value, jnp.nan)


def _gamma(arguments: Arguments) -> Array:
    shape, rate = _positive(arguments["concentration"]), arguments["rate"]
    return pack(shape - 1, -rate, shape * jnp.log(rate) - gammaln(shape))


def _dirichlet(concentration: Array) -> Array:
    concentration = _positive(concentration)
    normaliser = gammaln(concentration.sum(-1)) - gammaln(concentration).sum(-1)
    return jnp.concatenate([concentration - 1, normaliser[..., None]], axis=-1)


def _log_shares(x: Array) -> Array:
    return jnp.concatenate([safe_log(x), jnp.ones_like(x[:1])])


def _von_mises(arguments: Arguments) -> Array:
    loc, concentration = arguments["loc"], _positive(arguments["concentration"])
    normaliser = -jnp.log(2 * jnp.pi * i0e(concentration)) - concentration
    return pack(concentration * jnp.cos(loc), concentration * jnp.sin(loc), normaliser)


FAMILIES: dict[type, Family] = {
    dist.Exponential: Family(
        name="Exponential",
        arguments={"rate": 0},
        natural=lambda arguments: pack(jnp.log(arguments["rate"]), -arguments["rate"]),
        statistics=lambda x, _: jnp.stack([jnp.ones_like(x), x]),
        in_support=lambda x, _: x > 0,
        support="above 0",
        expectations="rows and their total",
        mean=lambda arguments, _: 1 / arguments["rate"],
        rows_statistic=0,
        quantity="rate",
    ),
    dist.Gamma: Family(
        name="Gamma",
        arguments={"concentration": 0, "rate": 0},
        natural=_gamma,
        statistics=lambda x, _: jnp.stack([safe_log(x), x, jnp.ones_like(x)]),
        in_support=lambda x, _: x > 0,
        support="above 0",
        expectations="log x, x and rows",
        mean=lambda arguments, _: arguments["concentration"] / arguments["rate"],
    ),
    dist.Beta: Family(
        name="Beta",
        arguments={"concentration1": 0, "concentration0": 0},
        natural=lambda a: _dirichlet(pack(a["concentration1"], a["concentration0"])),
        statistics=lambda x, _: _log_shares(jnp.stack([x, 1 - x])),
        in_support=lambda x, _: (x >= 0) & (x <= 1),
        poles={"concentration1": lambda x: x == 0, "concentration0": lambda x: x == 1},
        support="from 0 to 1, and not at an end whose concentration is fitted",
        expectations="log x, log (1 - x) and rows",
        mean=lambda a, _: a["concentration1"] / (a["concentration1"] + a["concentration0"]),
    ),
    dist.Dirichlet: Family(
        name="Dirichlet",
        arguments={"concentration": 1},
        natural=lambda arguments: _dirichlet(arguments["concentration"]),
        statistics=lambda x, _: _log_shares(x),
        in_support=lambda x, _: (x >= 0).all(-1) & (abs(x.sum(-1) - 1) <= SIMPLEX_SLACK),
        poles={"concentration": lambda x: (x == 0).any(-1)},
        support="shares that sum to 1, and above 0 if the concentration is fitted",
        expectations="log x and rows",
        mean=lambda a, _: a["concentration"] / a["concentration"].sum(-1, keepdims=True),
        event_ndim=1,
    ),
    dist.VonMises: Family(
        name="VonMises",
        arguments={"loc": 0, "concentration": 0},
        natural=_von_mises,
        statistics=lambda x, _: jnp.stack([jnp.cos(x), jnp.sin(x), jnp.ones_like(x)]),
        in_support=lambda x, _: abs(x) <= float(np.float32(np.pi)),
        support="an angle from -pi to pi, such as `(x + pi) % (2 * pi) - pi`",
        expectations="cos x, sin x and rows",
    ),
}
