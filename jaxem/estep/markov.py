"""Forward-backward on plain arrays, for a chain whose first state is handled by the caller.

With T later steps, K states and B chains:

    transition  (T or 1, K, K, B or 1)   log potential of moving from one state to the next
    emission    (T, K, B)                log potential of the state at each step
    present     (T, B)                   steps that exist; the others are skipped

Each kernel returns log p(later steps | first state), of shape (K, B), and a function from the first
state's posterior to the posteriors of the states, and of the moves in the shape of `transition`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.estep.choice import Choice
from jaxem.families.base import safe_log

Down = Callable[[Array], tuple[Array, Array]]

LANES = 128
"""How many chains, or pieces of chains, keep the vector units busy."""
PIECE = 128
"""The shortest piece that is worth cutting."""


def in_logs(
    transition: Array, emission: Array, present: Array, choice: Choice
) -> tuple[Array, Down]:
    """Exact for any potentials, and the kernel for decoding and drawing."""
    varying = transition if len(transition) > 1 else None

    def joint(move: Array | None, ahead: Array) -> Array:
        return (transition[0] if move is None else move) + ahead

    def back(behind: Array, step: Any) -> tuple[Array, Any]:
        move, emitted, there = step
        ahead = emitted + behind
        message = Choice("max" if choice.mode == "max" else "sum")(joint(move, ahead), 1)[0]
        peak = lax.stop_gradient(message.max(0))
        return jnp.where(there, message - peak, behind), (ahead, jnp.where(there, peak, 0))

    last = jnp.zeros_like(emission[0])
    message, (aheads, peaks) = lax.scan(back, last, (varying, emission, present), reverse=True)

    def advance(state: Array, t: Array, move: Array | None, ahead: Array) -> tuple[Array, Array]:
        pairs = state[:, None] * choice.fold_in(t)(joint(move, ahead), 1)[1]
        return pairs.sum(0), pairs

    return message + peaks.sum(0), lambda first: _forward(
        advance, first, transition, aheads, present
    )


def filtered(transition: Array, emission: Array, present: Array, outer: int) -> tuple[Array, Down]:
    """Posteriors given the steps so far. Each `outer` chains are alternatives for one sequence."""

    def advance(
        log_state: Array, _: Array, move: Array | None, emitted: Array
    ) -> tuple[Array, Array]:
        joint = log_state[:, None] + (transition[0] if move is None else move) + emitted
        joint = jax.nn.log_softmax(joint.reshape(len(joint) ** 2 * outer, -1), 0).reshape(
            joint.shape
        )
        return jax.nn.logsumexp(joint, 0), jnp.exp(joint)

    def down(first: Array) -> tuple[Array, Array]:
        states, moves = _forward(advance, safe_log(first), transition, emission, present)
        return jnp.exp(states), moves

    return jnp.zeros_like(emission[0]), down


def _forward(
    advance: Callable[..., tuple[Array, Array]],
    first: Array,
    transition: Array,
    inputs: Array,
    present: Array,
) -> tuple[Array, Array]:
    varying = transition if len(transition) > 1 else None

    def step(carry: tuple[Array, Array], current: Any) -> tuple[tuple[Array, Array], Any]:
        (state, moves), (t, move, given, there) = carry, current
        after, pairs = advance(state, t, move, given)
        pairs = jnp.where(there, pairs, 0)
        pairs = pairs if transition.shape[-1] > 1 else pairs.sum(-1, keepdims=True)
        state = jnp.where(there, after, state)
        return (state, moves + pairs), (state, None if move is None else pairs)

    steps = jnp.arange(len(inputs)), varying, inputs, present
    (_, moves), (states, each) = lax.scan(step, (first, jnp.zeros_like(transition[0])), steps)
    return states, moves[None] if each is None else each


def scaled(transition: Array, emission: Array, present: Array) -> tuple[Array, Down, Array]:
    """The fast kernel, on probabilities. Also says whether underflow left it exact."""
    length, _, chains = emission.shape
    pieces = min(LANES // chains, length // PIECE)
    cut = _Pieces(length, pieces if pieces >= 4 else 1, chains)
    emitted_peak, move_peak = emission.max(1), transition.max((1, 2))
    emitted = cut.apart(jnp.exp(emission - emitted_peak[:, None]))
    moves = jnp.exp(transition - move_peak[:, None, None])
    there = cut.apart(present)
    varying = (
        cut.apart(jnp.broadcast_to(moves, (*moves.shape[:-1], chains))) if len(moves) > 1 else None
    )
    steady = moves[0] if moves.shape[-1] == 1 else jnp.tile(moves[0], cut.count)

    def apply(move: Array | None, vector: Array, transposed: bool) -> Array:
        matrix = steady if move is None else move
        matrix = matrix.swapaxes(0, 1) if transposed else matrix
        if matrix.shape[-1] == 1:
            return jnp.matmul(matrix[..., 0], vector, precision="highest")
        return (matrix * vector).sum(1)

    def back(behind: Array, step: Any) -> tuple[Array, Any]:
        move, evidence, exists = step
        message = apply(move, evidence * behind, False)
        peak = jnp.where(exists, message.max(0), 1)
        before = jnp.where(exists, message / peak, behind)
        return before, (before, evidence * behind / peak, peak)

    last = jnp.ones_like(emission[0])
    message, (befores, aheads, peaks) = cut.scan(back, last, (varying, emitted, there), True)
    margin = float(np.finfo(emission.dtype).tiny) ** 0.3
    trusted = (befores.min() > margin) & (peaks.min() > margin)
    log_scale = jnp.log(peaks).sum(0).reshape(-1, chains).sum(0)
    log_scale += jnp.where(present, emitted_peak + move_peak, 0).sum(0)

    def forth(state: Array, step: Any) -> tuple[Array, Any]:
        move, before, ahead, exists = step
        source = jnp.where(exists, state / before, 0)
        state = jnp.where(exists, apply(move, source, True) * ahead, state)
        return state, (state, source)

    def down(first: Array) -> tuple[Array, Array]:
        _, (states, sources) = cut.scan(forth, first, (varying, befores, aheads, there), False)
        if varying is not None:
            pairs = cut.together(sources[:, :, None] * aheads[:, None])
        elif moves.shape[-1] == 1:
            pairs = jnp.einsum("tib,tjb->tij", sources, aheads, precision="highest").sum(0)[
                ..., None
            ]
        else:
            pairs = (sources[:, :, None] * aheads[:, None]).sum(0)
            pairs = pairs.reshape(*pairs.shape[:2], -1, chains).sum(2)
        pairs = pairs if moves.shape[-1] > 1 else pairs.sum(-1, keepdims=True)
        return cut.together(states), pairs * moves

    return jnp.log(message) + log_scale, down, trusted


class _Pieces:
    """Runs a recursion over time on consecutive pieces of each chain, side by side.

    A piece does not know the value that enters it, so it starts from a guess and is run again
    until it agrees with its neighbour. Chains forget, so once is the rule; `count` runs suffice.
    """

    def __init__(self, length: int, count: int, chains: int) -> None:
        self.length, self.count, self.chains = length, count, chains
        self.steps = -(-length // count)

    def apart(self, series: Array) -> Array:
        """(T, ..., B) as (T / count, ..., count * B), padded with zeros."""
        padding = [(0, self.count * self.steps - self.length)] + [(0, 0)] * (series.ndim - 1)
        series = jnp.pad(series, padding).reshape(self.count, self.steps, *series.shape[1:])
        return jnp.moveaxis(series, 0, -2).reshape(*series.shape[1:-1], -1)

    def together(self, series: Array) -> Array:
        series = jnp.moveaxis(series.reshape(*series.shape[:-1], self.count, self.chains), -2, 0)
        return series.reshape(-1, *series.shape[2:])[: self.length]

    def scan(
        self, step: Callable[..., Any], start: Array, inputs: Any, reverse: bool
    ) -> tuple[Array, Any]:
        if self.count == 1:
            return lax.scan(step, start, inputs, reverse=reverse)
        chains, tolerance = self.chains, 256 * float(np.finfo(start.dtype).eps)

        def handed_on(leaving: Array) -> Array:
            parts = [leaving[:, chains:], start] if reverse else [start, leaving[:, :-chains]]
            return jnp.concatenate(parts, axis=1)

        def run(state: Any) -> Any:
            entering = handed_on(state[1])
            return entering, *lax.scan(step, entering, inputs, reverse=reverse), state[3] + 1

        def disagrees(state: Any) -> Array:
            entering, leaving, _, runs = state
            apart = (abs(handed_on(leaving) - entering) > tolerance * entering).any()
            return (runs == 0) | (apart & (runs < self.count))

        guess = jnp.tile(start, self.count)
        ending = jax.tree.map(lambda x: x[: 2 * PIECE] if reverse else x[-2 * PIECE :], inputs)
        leaving, outputs = lax.scan(step, guess, ending, reverse=reverse)
        empty = jax.tree.map(lambda x: jnp.zeros((self.steps, *x.shape[1:]), x.dtype), outputs)
        _, leaving, outputs, _ = lax.while_loop(disagrees, run, (guess, leaving, empty, 0))
        return leaving[:, :chains] if reverse else leaving[:, -chains:], outputs
