"""The ways people write a Markov chain in NumPyro, on data short enough to list every path."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints

from support import arrays

SIMPLICES = arrays(
    initial=[0.35, 0.65],
    weights=[0.4, 0.6],
    transition=[[0.8, 0.2], [0.3, 0.7]],
    other_transition=[[0.5, 0.3, 0.2], [0.1, 0.6, 0.3], [0.25, 0.15, 0.6]],
    left_to_right=[[0.6, 0.4, 0], [0, 0.7, 0.3], [0, 0, 1]],
    transitions=[[[0.9, 0.1], [0.2, 0.8]], [[0.25, 0.75], [0.6, 0.4]]],
)
POSITIVES = arrays(sd=[0.8, 1.3], rate=[1.2, 4.5])
REALS = arrays(mean=[-0.5, 1.2], levels=[-1, 0.3, 1.4], slope=[0.7, -0.4], logit=[-1, 0.6])
PARAMS = SIMPLICES | POSITIVES | REALS

X = np.array([-0.9, 1.1, 0.4, 2.0, -0.2])
COVARIATE = np.array([0.5, -1.0, 2.0, 0.3, -0.6])
COUNTS = np.array([0, 5, 2, 3, 1])
PAIR = X[:4].reshape(2, 2)


def declare(*names):
    kinds = dict.fromkeys(SIMPLICES, constraints.simplex)
    kinds |= dict.fromkeys(POSITIVES, constraints.positive)
    return [
        numpyro.param(name, jnp.array(PARAMS[name]), constraint=kinds.get(name, constraints.real))
        for name in names
    ]


def params_of(model, *args):
    """The entries of `PARAMS` that a program declares."""
    sites = set()
    jax.eval_shape(lambda: sites.update(handlers.trace(handlers.seed(model, 0)).get_trace(*args)))
    return {name: value for name, value in PARAMS.items() if name in sites}


def stationary(transition):
    size = len(transition)
    return jnp.linalg.solve((jnp.eye(size) - transition + 1).T, jnp.ones(size))


def move(probs, labels=None):
    return numpyro.sample("state", dist.Categorical(probs), obs=labels)


def emit(mean, x, sd=1.0):
    numpyro.sample("x", dist.Normal(mean, sd), obs=x)


def fixed_first_state(x):
    transition, mean, sd = declare("transition", "mean", "sd")

    def step(previous, x):
        state = move(transition[previous])
        emit(mean[state], x, sd[state])
        return state, None

    scan(step, 1, x)


def first_state_before_the_scan(x):
    initial, transition, mean = declare("initial", "transition", "mean")
    first = numpyro.sample("first", dist.Categorical(initial))
    numpyro.sample("first_x", dist.Normal(mean[first], 1.0), obs=x[0])

    def step(previous, x):
        state = move(transition[previous])
        emit(mean[state], x)
        return state, None

    scan(step, first, x[1:])


def carry_probs(initial, transition, mean, x, labels=None):
    def step(probs, inputs):
        x, label = inputs
        state = move(probs, label)
        emit(mean[state], x)
        return transition[state], None

    scan(step, initial, (x, labels))


def partly_labelled(x, labels):
    carry_probs(*declare("initial", "transition", "mean"), x, labels)


def stationary_start(x):
    transition, mean = declare("transition", "mean")
    carry_probs(stationary(transition), transition, mean, x)


def structural_zeros(x):
    carry_probs(jnp.array([1.0, 0, 0]), *declare("left_to_right", "levels"), x)


def where_first_with_two_emissions(x, counts):
    initial, transition, mean, rate = declare("initial", "transition", "mean", "rate")

    def step(previous, inputs):
        t, x, count = inputs
        state = move(jnp.where(t == 0, initial, transition[previous]))
        emit(mean[state], x)
        numpyro.sample("count", dist.Poisson(rate[state]), obs=count)
        return state, None

    scan(step, 0, (jnp.arange(len(x)), x, counts))


def switching_autoregression(x, covariate):
    transition, mean, slope = declare("transition", "mean", "slope")

    def step(carry, inputs):
        (previous, lagged), (x, covariate) = carry, inputs
        state = move(transition[previous])
        emit(mean[state] * covariate + slope[state] * lagged, x)
        return (state, x), None

    scan(step, (0, x[0]), (x[1:], covariate[1:]))


def transitions_from_covariates(x, covariate):
    logit, slope, mean = declare("logit", "slope", "mean")

    def step(previous, inputs):
        x, covariate = inputs
        logits = logit[previous] + slope[previous] * covariate
        state = numpyro.sample("state", dist.Bernoulli(logits=logits))
        emit(mean[state], x)
        return state, None

    scan(step, 0, (x, covariate))


def a_matrix_for_each_move(x):
    initial, transitions, mean = declare("initial", "transitions", "mean")

    def step(previous, inputs):
        t, x = inputs
        state = move(jnp.where(t == 0, initial, transitions[t - 1, previous]))
        emit(mean[state], x)
        return state, None

    scan(step, 0, (jnp.arange(3), x))


def factorial(x):
    initial, transition, other_transition = declare("initial", "transition", "other_transition")
    mean, levels = declare("mean", "levels")

    def step(probs, x):
        state = move(probs[0])
        other = numpyro.sample("other", dist.Categorical(probs[1]))
        emit(mean[state] + levels[other], x)
        return (transition[state], other_transition[other]), None

    scan(step, (initial, jnp.array([0.5, 0.25, 0.25])), x)


def sequences_in_a_plate(x):
    transition, mean = declare("transition", "mean")

    def step(previous, x):
        with numpyro.plate("sequences", len(x)):
            state = move(transition[previous])
            emit(mean[state], x)
        return state, None

    scan(step, jnp.zeros(x.shape[1], int), x)


def mixture_of_chains(x):
    weights, initial, transitions, mean = declare("weights", "initial", "transitions", "mean")
    sequences = numpyro.plate("sequences", x.shape[1])
    with sequences:
        kind = numpyro.sample("kind", dist.Categorical(weights))

    def step(previous, inputs):
        t, x = inputs
        with sequences:
            state = move(jnp.where(t == 0, initial, transitions[kind, previous]))
            emit(mean[state], x)
        return state, None

    scan(step, jnp.zeros(x.shape[1], int), (jnp.arange(len(x)), x))


def second_order(x):
    transitions, mean = declare("transitions", "mean")

    def step(past, x):
        state = move(transitions[past])
        emit(mean[state], x)
        return (past[1], state), None

    scan(step, (0, 0), x, history=2)


def running_total(x):
    transition, mean = declare("transition", "mean")

    def step(carry, x):
        previous, total = carry
        state = move(transition[previous])
        emit(mean[state] + 0.3 * total, x)
        return (state, total + state), None

    scan(step, (0, 0), x)


def sequences_without_a_plate(x):
    transition, mean = declare("transition", "mean")

    def step(previous, x):
        state = move(transition[previous])
        emit(mean[state], x)
        return state, None

    scan(step, jnp.zeros(x.shape[1], int), x)


# Each entry is a program followed by its arguments.
PROGRAMS = {
    "carrying the state": (fixed_first_state, X),
    "one step": (fixed_first_state, X[:1]),
    "carrying probabilities": (partly_labelled, X, None),
    "first state before the scan": (first_state_before_the_scan, X),
    "stationary start": (stationary_start, X),
    "left to right": (structural_zeros, X),
    "two emissions with gaps": (
        where_first_with_two_emissions,
        np.where([1, 0, 1, 0, 1], X, np.nan),
        np.where([0, 0, 1, 1, 1], COUNTS, np.nan),
    ),
    "switching autoregression": (switching_autoregression, X, COVARIATE),
    "transitions from covariates": (transitions_from_covariates, X, COVARIATE),
    "a matrix for each move": (a_matrix_for_each_move, X[:3]),
    "factorial": (factorial, X),
    "as many sequences as steps and states": (sequences_in_a_plate, PAIR),
    "mixture of chains": (mixture_of_chains, np.column_stack([X[:3], COVARIATE[:3]])),
    "second order": (second_order, X),
    "sequences without a plate": (sequences_without_a_plate, PAIR),
}
