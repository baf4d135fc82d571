"""What jaxem needs to know about a distribution to fit it from statistics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.support.arrays import float_type
from jaxem.support.thresholds import LOG_ZERO_SHARE

Arguments = Mapping[str, Array]


def log_zero() -> float:
    """A finite stand-in for log 0, so that 0 * log 0 is 0 and sums of it cannot overflow."""
    return -(float(np.finfo(float_type()).max) ** 0.5)


def smallest() -> float:
    """The least that an estimate which must stay above 0 can be. Its square does not underflow."""
    return float(np.finfo(float_type()).tiny) ** 0.5


def is_log_zero(log_value: Any) -> Any:
    return log_value <= LOG_ZERO_SHARE * log_zero()


def reported(log_value: Array) -> Array:
    """A log density with the stand-in for log 0, and its negative, turned back into infinity."""
    return jnp.where(is_log_zero(-abs(log_value)), jnp.copysign(jnp.inf, log_value), log_value)


def safe_log(value: Array) -> Array:
    """The logarithm, with `log_zero` at 0 and NaN below it.

    It has no slope at 0, nor at the least number, to which NumPyro's `clamp_probs` raises 0.
    """
    least = float(np.finfo(float_type()).tiny)
    is_least = abs(value) <= least
    floor = jnp.where(value == 0, log_zero(), float(np.log(least)))
    return jnp.where(is_least, floor, jnp.log(jnp.where(is_least, 1, value)))


def pack(*parts: Array) -> Array:
    """Stack natural parameters on a last axis."""
    return jnp.stack(jnp.broadcast_arrays(*parts), axis=-1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    """An exponential family: log p(x) = natural(arguments) . statistics(x) + log_base(x).

    `natural` has its axis last. `statistics` has it first, and takes `x` with its event axis
    first, so that rows stay last. `fixed` is the count of trials or of categories, if any.
    """

    name: str
    arguments: Mapping[str, int]
    """Each argument's name in NumPyro, with its number of event axes."""
    natural: Callable[[Arguments], Array]
    statistics: Callable[[Array, Any], Array]
    in_support: Callable[[Array, Any], Array]
    support: str
    """What `in_support` asks, in words."""
    expectations: str
    """What the E-step sums, in words."""
    mean: Callable[[Arguments, Any], Array] | None = None
    log_base: Callable[[Array, Any], Array] | None = None
    transform: Callable[[Array], Array] | None = None
    """Applied to the data once, before `statistics`."""
    poles: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    """By argument, the values whose density is 0 or unbounded unless that argument is exactly 1.
    They count as outside the support where it is fitted."""
    event_ndim: int = 0
    rows_statistic: int = -1
    """For a continuous family, which statistic is the constant 1."""
    has_trials: bool = False
    has_levels: bool = False
    """Whether a value names one of a few levels, so that its mean is no value to impute."""
    quantity: str | None = None
    """The closed form, if any, that its statistics feed: a key of `closed.RULES`."""

    def log_kernel(self, arguments: Arguments, x: Array, trials: Array | None) -> Array:
        """The log density less `log_base`, with any event axis last as in NumPyro."""
        natural = self.natural(arguments)
        x = jnp.moveaxis(x, -1, 0) if self.event_ndim else x
        statistics = self.statistics(x, natural.shape[-1] if trials is None else trials)
        return (natural * jnp.moveaxis(statistics, 0, -1)).sum(-1)

    def log_density(self, arguments: Arguments, value: Array, trials: Array | None = None) -> Array:
        x = self.transform(value) if self.transform else value
        base = self.log_base(value, trials) if self.log_base else 0
        return self.log_kernel(arguments, x, trials) + base
