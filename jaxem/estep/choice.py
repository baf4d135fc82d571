"""What to do with a latent: sum over its values, take the best one, or draw one."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax


@dataclass(frozen=True)
class Choice:
    mode: Literal["sum", "max", "draw", "filter"] = "sum"
    key: Any = None

    def fold_in(self, index: Any) -> "Choice":
        return self if self.key is None else Choice(self.mode, jax.random.fold_in(self.key, index))

    def __call__(self, log_joint: Array, axis: int) -> tuple[Array, Array]:
        """The log joint without this axis, and the distribution over the axis given the rest."""
        peak = lax.stop_gradient(log_joint.max(axis, keepdims=True))
        if self.mode == "max":
            return peak.squeeze(axis), _best(log_joint, axis)
        weights = jnp.exp(log_joint - peak)
        total = weights.sum(axis, keepdims=True)
        message = (peak + jnp.log(total)).squeeze(axis)
        if self.mode == "draw":
            noise = jax.random.gumbel(self.key, log_joint.shape, log_joint.dtype)
            return message, _best(log_joint - peak + noise, axis)
        return message, weights / total


def _best(scores: Array, axis: int) -> Array:
    return jax.nn.one_hot(scores.argmax(axis), scores.shape[axis], dtype=scores.dtype, axis=axis)
