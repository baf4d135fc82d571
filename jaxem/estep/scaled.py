"""The fast forward-backward kernel, on scaled probabilities. Its arrays are those of `markov`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.estep.markov import Down, Moves
from jaxem.support.linalg import matmul
from jaxem.support.thresholds import PIECES_AGREE, UNDERFLOW_POWER

LANES = 248
"""How many chains, or pieces of chains, side by side repay the cost of a loop's step."""
WARM_UP = 128
"""The steps in which a chain usually forgets where it began, and the shortest piece."""


def _apply(matrix: Array, vectors: Array) -> Array:
    return matmul(matrix[..., 0], vectors) if matrix.shape[-1] == 1 else (matrix * vectors).sum(1)


def scaled(chain: Moves, emission: Array, present: Array) -> tuple[Array, Down, Array]:
    """Skips the steps that are not present. Also says whether underflow left the result exact."""
    (length, states, chains), (transition, keys) = emission.shape, chain
    pieces = min(LANES // chains, length // WARM_UP)
    cut = _Pieces(length, pieces if pieces >= 4 else 1, chains)
    emission = emission.swapaxes(0, 1)
    emitted_peak, move_peak = functools.reduce(jnp.maximum, emission), transition.max((1, 2))
    # The barrier keeps `exp` vectorised, which it is not when fused with a transpose.
    emitted = cut.apart(lax.optimization_barrier(jnp.exp(emission - emitted_peak)))
    there = cut.apart(present)
    moves = jnp.exp(transition - move_peak[:, None, None])
    # An extra row makes each product carry its own total, by which the next step scales it.
    totalled = jnp.concatenate([moves, moves.sum(1, keepdims=True)], axis=1)
    steady = totalled[0] if moves.shape[-1] == 1 else jnp.tile(totalled[0], cut.count)
    varying = None
    if keys is not None:
        varying, move_peak = cut.apart(keys), move_peak[keys, 0]
    elif len(moves) > 1:
        totalled = jnp.broadcast_to(totalled, (*totalled.shape[:-1], chains))
        varying = cut.apart(jnp.moveaxis(totalled, 0, -2))

    def by_key(own: Any, vectors: Array) -> Array:
        """With a place for each key, which is 0 for the others. One product then serves all."""
        return vectors if keys is None else jnp.concatenate(chain.marks(own)[:, None] * vectors)

    def matrices(own: Array | None) -> tuple[Array, Array]:
        """Those that take a vector a step back, and a step on."""
        if keys is not None:
            return jnp.hstack(totalled), jnp.hstack(moves.swapaxes(1, 2))
        matrix = steady if own is None else own
        return matrix, matrix[:-1].swapaxes(0, 1)

    def back(behind: Array, step: Any) -> tuple[Array, Array]:
        own, evidence, exists = step
        before = _apply(matrices(own)[0], by_key(own, evidence * behind[:-1] / behind[-1]))
        return jnp.where(exists, before, behind), behind

    last = jnp.ones((states + 1, chains), emission.dtype)
    openings, behinds = cut.scan(back, last, (varying, emitted, there), reverse=True)
    margin = float(np.finfo(emission.dtype).tiny) ** UNDERFLOW_POWER
    trusted = jnp.minimum(behinds.min(), openings.min()) > margin
    log_scale = jnp.where(there, jnp.log(behinds[:, -1]), 0).sum(0).reshape(-1, chains).sum(0)
    log_scale += jnp.where(present, emitted_peak + move_peak, 0).sum(0)

    def forth(source: Array, step: Any) -> tuple[Array, Any]:
        own, evidence, behind, exists = step
        matrix, keyed = matrices(own)[1], by_key(own, source)
        evidence = jnp.where(exists, evidence / behind[-1], 0)
        ahead = evidence * behind[:-1]
        after = jnp.where(exists, _apply(matrix, keyed) * evidence, source)
        pairs = (
            matmul(keyed, ahead.T)[..., None] if matrix.shape[-1] == 1 else keyed[:, None] * ahead
        )
        return after, (after * behind[:-1], pairs)

    def down(first: Array) -> tuple[Array, Array]:
        def weighed(sources: Array) -> Array:
            mass = (sources * openings[:-1]).sum(0)
            return sources * jnp.tile(first.sum(0), cut.count) / jnp.where(mass > 0, mass, 1)

        inputs = varying, emitted, behinds, there
        _, (posterior, pairs) = cut.scan(
            forth, first / openings[:-1, :chains], inputs, False, weighed, cut.has_more(there)
        )
        if varying is not None and keys is None:
            pairs = jnp.moveaxis(cut.together(pairs), -2, 0)
        else:
            pairs = pairs.sum(0).reshape(len(moves), states, states, -1, moves.shape[-1]).sum(-2)
        pairs = pairs if moves.shape[-1] > 1 else pairs.sum(-1, keepdims=True)
        return cut.together(posterior).swapaxes(0, 1), pairs * moves

    return jnp.log(openings[:-1, :chains]) + log_scale, down, trusted


class _Pieces:
    """Runs a recursion over time on consecutive pieces of each chain, side by side.

    A piece does not know the value that enters it, so it starts from a guess and is run again
    until it agrees with its neighbour. Chains forget, so once is the rule; `count` runs suffice.
    """

    def __init__(self, length: int, count: int, chains: int) -> None:
        self.length, self.count, self.chains = length, count, chains
        self.steps = -(-length // count)

    def apart(self, series: Array) -> Array:
        """(..., T, B) as (T / count, ..., count * B), padded with zeros."""
        lead, extra = series.shape[:-2], self.count * self.steps - self.length
        series = jnp.pad(
            series.reshape(*lead, -1), [(0, 0)] * len(lead) + [(0, extra * self.chains)]
        )
        series = lax.optimization_barrier(series) if extra else series
        series = jnp.moveaxis(series.reshape(*lead, self.count, self.steps, self.chains), -2, 0)
        return series.reshape(self.steps, *lead, -1)

    def together(self, series: Array) -> Array:
        lead = series.shape[1:-1]
        series = jnp.moveaxis(series.reshape(self.steps, *lead, self.count, self.chains), 0, -2)
        return series.reshape(*lead, -1, self.chains)[..., : self.length, :]

    def has_more(self, there: Array) -> Array:
        """Whether any step is present in each piece or a later one."""
        marks = there.any(0).reshape(self.count, self.chains)
        return (lax.cumsum(marks.astype(np.int32), reverse=True) > 0).ravel()

    def scan(
        self,
        step: Callable[..., Any],
        start: Array,
        inputs: Any,
        reverse: bool,
        rescale: Callable[[Array], Array] = lambda entering: entering,
        matters: Any = True,
    ) -> tuple[Array, Any]:
        """The value that leaves each piece, and the outputs."""
        if self.count == 1:
            return lax.scan(step, start, inputs, reverse=reverse)
        chains, tolerance = self.chains, PIECES_AGREE()

        def handed_on(leaving: Array) -> Array:
            parts = [leaving[:, chains:], start] if reverse else [start, leaving[:, :-chains]]
            return rescale(jnp.concatenate(parts, axis=1))

        def run(state: Any) -> Any:
            entering = handed_on(state[1])
            return entering, *lax.scan(step, entering, inputs, reverse=reverse), state[3] + 1

        def disagrees(state: Any) -> Array:
            entering, leaving, _, runs = state
            apart = ((abs(handed_on(leaving) - entering) > tolerance * entering) & matters).any()
            return apart & (runs < self.count)

        ending = jax.tree.map(lambda x: x[:WARM_UP] if reverse else x[-WARM_UP:], inputs)
        guess = jnp.ones((len(start), self.count * chains), start.dtype)
        warmed, _ = lax.scan(step, guess, ending, reverse=reverse)
        return lax.while_loop(disagrees, run, run((None, warmed, None, 0)))[1:3]
