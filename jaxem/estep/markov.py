"""Forward-backward on plain arrays, for a chain whose first state is handled by the caller.

With T later steps, K states and B chains:

    transition  (T or 1, K, K, B or 1)   log potential of moving from one state to the next
    emission    (T, K, B)                log potential of the state at each step
    present     (T, B)                   where it applies; elsewhere every move has weight 1
    keys        (T, B)                   if given, picks from a transition of shape (C, K, K, 1)

Each kernel returns log p(later steps | first state), of shape (K, B), and a function from the first
state's posterior to the posteriors of the states, and of the moves in the shape of `transition`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.estep.choice import Choice
from jaxem.families.base import safe_log

Down = Callable[[Array], tuple[Array, Array]]


class Moves(NamedTuple):
    transition: Array
    keys: Array | None

    @property
    def by_step(self) -> Array | None:
        """What each step needs of its own."""
        return self.transition if self.keys is None and len(self.transition) > 1 else self.keys

    def at(self, own: Array | None, there: Array | None) -> Array:
        """One step's log potentials."""
        moves = self.transition[0] if own is None else own
        if self.keys is not None:
            moves = jnp.moveaxis(self.transition[own, :, :, 0], 0, -1)
        return moves if there is None else jnp.where(there, moves, 0)

    def marks(self, keys: Array) -> Array:
        """(C, B) indicators of one step's keys."""
        return jax.nn.one_hot(keys, len(self.transition), dtype=self.transition.dtype, axis=0)


def in_logs(
    chain: Moves, emission: Array, present: Array | None, choice: Choice
) -> tuple[Array, Down]:
    """Exact for any potentials, and the kernel for decoding and drawing."""

    def back(behind: Array, step: Any) -> tuple[Array, Any]:
        move, emitted, there = step
        ahead = emitted + behind
        joint = chain.at(move, there) + ahead
        message = Choice("max" if choice.mode == "max" else "sum")(joint, 1)[0]
        peak = lax.stop_gradient(message.max(0))
        return message - peak, (ahead, peak)

    last = jnp.zeros_like(emission[0])
    message, (aheads, peaks) = lax.scan(
        back, last, (chain.by_step, emission, present), reverse=True
    )

    def advance(state: Array, t: Array, moves: Array, ahead: Array) -> tuple[Array, Array]:
        pairs = state[:, None] * choice.fold_in(t)(moves + ahead, 1)[1]
        return pairs.sum(0), pairs

    return message + peaks.sum(0), lambda first: _forward(advance, first, chain, aheads, present)


def filtered(
    chain: Moves, emission: Array, present: Array | None, outer: int
) -> tuple[Array, Down]:
    """Posteriors given the steps so far. Each `outer` chains are alternatives for one sequence."""

    def advance(log_state: Array, _: Array, moves: Array, emitted: Array) -> tuple[Array, Array]:
        joint = log_state[:, None] + moves + emitted
        joint = jax.nn.log_softmax(joint.reshape(len(joint) ** 2 * outer, -1), 0).reshape(
            joint.shape
        )
        return jax.nn.logsumexp(joint, 0), jnp.exp(joint)

    def down(first: Array) -> tuple[Array, Array]:
        states, moves = _forward(advance, safe_log(first), chain, emission, present)
        return jnp.exp(states), moves

    return jnp.zeros_like(emission[0]), down


def _forward(
    advance: Callable[..., tuple[Array, Array]],
    first: Array,
    chain: Moves,
    inputs: Array,
    present: Array | None,
) -> tuple[Array, Array]:
    transition = chain.transition

    def step(carry: tuple[Array, Array], current: Any) -> tuple[tuple[Array, Array], Any]:
        (state, moves), (t, move, given, there) = carry, current
        after, pairs = advance(state, t, chain.at(move, there), given)
        pairs = pairs if there is None else jnp.where(there, pairs, 0)
        if chain.keys is not None:
            pairs = (chain.marks(move)[:, None, None] * pairs).sum(-1, keepdims=True)
            return (after, moves + pairs), (after, None)
        pairs = pairs if transition.shape[-1] > 1 else pairs.sum(-1, keepdims=True)
        return (after, moves + pairs if move is None else moves), (
            after,
            None if move is None else pairs,
        )

    steps = jnp.arange(len(inputs)), chain.by_step, inputs, present
    none = jnp.zeros_like(transition[:1] if chain.keys is None else transition)
    (_, moves), (states, each) = lax.scan(step, (first, none), steps)
    return states, moves if each is None else each
