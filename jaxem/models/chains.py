"""Hidden Markov models.

Each takes one sequence, with time on the first axis. With `lengths` (S,) it takes S sequences
instead: end to end, as hmmlearn does, or stacked on a new first axis and padded with anything.

The latent site is "state", and its posterior has time first. Beside those of its emission, each
model has the parameters `initial` (K,) and `transition` (K, K), indexed [from, to].
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow import scan

from jaxem.models.parts import Array, Emission, Shape, data_shape, gaussians, positive, simplex


def gaussian_hmm(
    x: Array | None,
    num_states: int,
    covariance: str = "full",
    *,
    lengths: Array | None = None,
    shape: Shape | None = None,
) -> None:
    """Each step emits a Gaussian number or vector, with the parameters of `gaussian_mixture`."""
    shape = data_shape(x, shape)
    emission = gaussians(
        num_states, shape[2:] if _is_stacked(lengths, shape) else shape[1:], covariance
    )
    _chain("x", emission, x, num_states, lengths, shape)


def poisson_hmm(
    counts: Array | None,
    num_states: int,
    *,
    lengths: Array | None = None,
    shape: Shape | None = None,
) -> None:
    """Each step emits a Poisson count, with the parameter `rate` (K,)."""
    shape = data_shape(counts, shape)
    rate = positive("rate", num_states)
    _chain("counts", lambda z: dist.Poisson(rate[z]), counts, num_states, lengths, shape)


def categorical_hmm(
    symbols: Array | None,
    num_states: int,
    num_symbols: int,
    *,
    lengths: Array | None = None,
    shape: Shape | None = None,
) -> None:
    """Each step emits a symbol numbered from 0, with the parameter `emission` (K, symbols)."""
    shape = data_shape(symbols, shape)
    emission = simplex("emission", num_states, num_symbols)
    _chain("symbols", lambda z: dist.Categorical(emission[z]), symbols, num_states, lengths, shape)


def _is_stacked(lengths: Array | None, shape: Shape) -> bool:
    return lengths is not None and len(shape) > 1 and shape[0] == len(lengths)


def _clock(lengths: Array, num_steps: int) -> Array:
    """For sequences that lie end to end, each step's place in its own."""
    counts = np.asarray(lengths)
    if counts.sum() != num_steps or (counts < 0).any() or (counts % 1).any():
        raise ValueError(
            f"`lengths` must be counts, 0 or more, that add up to the {num_steps} steps, or one "
            f"for each padded sequence. There are {len(counts)}, with sum {counts.sum()}."
        )
    counts = counts.astype(int)
    return np.arange(num_steps) - np.repeat(counts.cumsum() - counts, counts)


def _chain(
    name: str,
    emission: Emission,
    data: Array | None,
    num_states: int,
    lengths: Array | None,
    shape: Shape,
) -> None:
    initial = simplex("initial", num_states)
    transition = simplex("transition", num_states, num_states)

    def step(previous: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        t, observed = inputs
        probs = jnp.where(t == 0, initial, transition[previous])
        state = numpyro.sample("state", dist.Categorical(probs))
        numpyro.sample(name, emission(state), obs=observed)
        return state, None

    if not _is_stacked(lengths, shape):
        clock = jnp.arange(shape[0]) if lengths is None else _clock(lengths, shape[0])
        scan(step, 0, (clock, data))
        return

    num_sequences, num_steps = shape[:2]

    def step_all(previous: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        with numpyro.plate("sequences", num_sequences), handlers.mask(mask=inputs[0] < lengths):
            return step(previous, inputs)

    by_time = None if data is None else jnp.swapaxes(data, 0, 1)
    scan(step_all, jnp.zeros(num_sequences, int), (jnp.arange(num_steps), by_time))
