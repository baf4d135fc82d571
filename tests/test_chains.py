"""Each way to write a chain, against a sum and a maximum over every path."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from scipy.special import softmax

import brute
import chain_programs
import jaxem
from cases import CASES
from chain_programs import (
    PARAMS,
    PROGRAMS,
    X,
    factorial,
    mixture_of_chains,
    params_of,
    partly_labelled,
    running_total,
    stationary,
)
from jaxem.models import gaussian_hmm, poisson_hmm
from jaxem.models.parts import positive, real, simplex
from support import KEY, arrays, assert_params, assert_refused, plain_em, q, run

POISSON = {name: PARAMS[name] for name in ("initial", "transition", "rate")}
SEQUENCES = [np.array([4.0]), np.array([0.0, 5, 3, 1]), np.array([2.0, 0, 1, 7, 4, 6, 2, 0, 3])]


def assert_matches_every_path(fit, table):
    brute.assert_matches(fit, table)
    outside = {"first", "first_x", "kind"}
    for site in table.values.keys() - outside:
        filtered = fit.posterior(site, filtered=True)
        np.testing.assert_allclose(filtered, table.filtered(site, outside), atol=1e-10)


def move_counts(table, site):
    """The expected number of moves [from, to]."""
    path = np.eye(table.sizes[site])[table.values[site]]
    weight = softmax(table.log_joint)
    return np.einsum("m,mti,mtj->ij", weight, path[:, :-1], path[:, 1:])


def normalised(counts):
    return counts / np.sum(counts, axis=-1, keepdims=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_against_every_path(name):
    model, *args = PROGRAMS[name]
    params = params_of(model, *args)
    table = brute.tabulate(model, params, *args)
    assert_matches_every_path(jaxem.EM(model).at(params, *args), table)


def test_a_running_total_is_refused():
    assert_refused("state", running_total, params_of(running_total, X), X)


def test_partly_labelled_states():
    labels = np.array([np.nan, 1, np.nan, np.nan, 0])
    params = params_of(partly_labelled, X, None)
    table = brute.tabulate(partly_labelled, params, X, None).given(state=labels)
    assert_matches_every_path(jaxem.EM(partly_labelled).at(params, X, labels), table)


def test_one_step_on_a_factorial_chain():
    params = params_of(factorial, X)
    table = brute.tabulate(factorial, params, X)
    fit = plain_em(factorial, 1, params).run(KEY, X)
    for name, site in [("transition", "state"), ("other_transition", "other")]:
        np.testing.assert_allclose(
            fit.params[name], normalised(move_counts(table, site)), rtol=1e-8
        )


def test_one_step_on_a_mixture_of_chains():
    _, x = PROGRAMS["mixture of chains"]
    params = params_of(mixture_of_chains, x)
    fit = plain_em(mixture_of_chains, 1, params).run(KEY, x)

    table = brute.tabulate(mixture_of_chains, params, x)
    kind, path = (np.eye(2)[table.values[site]] for site in ("kind", "state"))
    weight = softmax(table.log_joint)
    counts = np.einsum("m,msk,mtsi,mtsj->kij", weight, kind, path[:, :-1], path[:, 1:])
    np.testing.assert_allclose(fit.params["transitions"], normalised(counts), rtol=1e-8)
    np.testing.assert_allclose(fit.params["weights"], table.posterior("kind").mean(0), rtol=1e-8)


def test_a_stationary_start_reaches_the_published_optimum():
    def model(counts):
        transition, rate = simplex("transition", 2, 2), positive("rate", 2)

        def step(probs, count):
            state = numpyro.sample("state", dist.Categorical(probs))
            numpyro.sample("counts", dist.Poisson(rate[state]), obs=count)
            return transition[state], None

        scan(step, stationary(transition), counts)

    case = CASES["earthquakes_k2"]
    fit = run(model, case.args[0])
    published = case.reference["published"]["stationary_loglik"]
    assert float(fit.log_likelihood) == pytest.approx(published, abs=1e-4)
    assert fit.num_params == 4


@cache
def sequence_table(index):
    return brute.tabulate(poisson_hmm, POISSON, SEQUENCES[index], 2)


def padded(order, padding):
    """The sequences as one array, and their lengths."""
    chosen = [SEQUENCES[index] for index in order]
    counts = [np.pad(row, (0, 9 - len(row)), constant_values=padding) for row in chosen]
    return np.array(counts), np.array([len(row) for row in chosen])


PADDINGS = [((0, 1, 2), 0), ((2, 1, 0), 1e6), ((1, 2, 0), -1), ((2, 0, 1), np.nan)]


@pytest.mark.parametrize(("order", "padding"), PADDINGS)
def test_padded_sequences_are_the_separate_ones(order, padding):
    counts, lengths = padded(order, padding)
    fit = jaxem.EM(poisson_hmm).at(POISSON, counts, 2, lengths=lengths)
    tables = [sequence_table(index) for index in order]

    separate = [table.log_likelihood for table in tables]
    np.testing.assert_allclose(fit.pointwise_log_likelihood(), separate, rtol=1e-10)
    assert float(fit.log_likelihood) == pytest.approx(sum(separate), rel=1e-10)
    assert float(fit.bic) == pytest.approx(5 * np.log(1 + 4 + 9) - 2 * sum(separate))
    smoothed, filtered = fit.posterior("state"), fit.posterior("state", filtered=True)
    paths = fit.decode()["state"]
    for column, (length, table) in enumerate(zip(lengths, tables, strict=True)):
        present = np.s_[:length, column]
        np.testing.assert_allclose(smoothed[present], table.posterior("state"), atol=1e-10)
        np.testing.assert_allclose(filtered[present], table.filtered("state"), atol=1e-10)
        best = table.values["state"][table.log_joint.argmax()]
        np.testing.assert_array_equal(paths[present], best)


def state_totals():
    """Over all sequences, each state's expected number of steps and its expected total count."""
    posterior = np.concatenate([sequence_table(index).posterior("state") for index in range(3)])
    return posterior.sum(0), np.concatenate(SEQUENCES) @ posterior


@pytest.mark.parametrize(("order", "padding"), PADDINGS)
def test_padding_adds_nothing_to_a_step(order, padding):
    counts, lengths = padded(order, padding)
    fit = plain_em(poisson_hmm, 1, POISSON).run(KEY, counts, 2, lengths=lengths)
    tables = [sequence_table(index) for index in order]
    steps, totals = state_totals()
    expected = arrays(
        initial=np.mean([table.posterior("state")[0] for table in tables], axis=0),
        transition=normalised(sum(move_counts(table, "state") for table in tables)),
        rate=totals / steps,
    )
    assert_params(fit.params, expected, rtol=1e-8)


def test_padding_adds_nothing_to_the_gradient():
    @jax.jit
    @jax.grad
    def gradient(rate, counts, lengths):
        params = {**POISSON, "rate": rate}
        return jaxem.EM(poisson_hmm).at(params, counts, 2, lengths=lengths).log_likelihood

    steps, totals = state_totals()
    for order, padding in PADDINGS:
        found = gradient(jnp.array(POISSON["rate"]), *padded(order, padding))
        np.testing.assert_allclose(found, totals / POISSON["rate"] - steps, atol=1e-3)


def test_drawn_paths_follow_the_joint_posterior():
    draws, table = 4000, sequence_table(1)
    counts, lengths = np.tile(SEQUENCES[1], (draws, 1)), np.full(draws, 4)
    fit = jaxem.EM(poisson_hmm).at(POISSON, counts, 2, lengths=lengths)
    paths = np.asarray(fit.sample_latents(KEY)["state"]).T
    share = (paths == table.values["state"][:, None]).all(-1).mean(1)
    expected = softmax(table.log_joint)
    assert (np.abs(share - expected) <= 4 * np.sqrt(expected / draws) + 1 / draws).all()


def left_to_right(x):
    transition = numpyro.param(
        "transition", jnp.array([[0.5, 0.5], [0.0, 1.0]]), constraint=constraints.simplex
    )
    mean = real("mean", 2)

    def step(probs, x):
        state = numpyro.sample("state", dist.Categorical(probs))
        numpyro.sample("x", dist.Normal(mean[state], 1.0), obs=x)
        return transition[state], None

    scan(step, jnp.array([1.0, 0.0]), x)


def test_structural_zeros_that_force_a_very_unlikely_path():
    params = arrays(transition=[[0.5, 0.5], [0, 1]], mean=[0, 60])
    fit = jaxem.EM(left_to_right).at(params, np.array([60.0, 60.0]))
    assert float(fit.log_likelihood) == pytest.approx(-1800 - np.log(2 * np.pi) + np.log(0.5))
    np.testing.assert_array_equal(fit.decode()["state"], [0, 1])
    np.testing.assert_allclose(fit.posterior("state"), np.eye(2), atol=1e-12)


def test_structural_zeros_hold_in_every_start():
    # A start that could move back would fit these data far better, and win.
    fit = run(left_to_right, np.concatenate([q(20), 8 + q(20), q(5)]))
    np.testing.assert_array_equal(fit.params["transition"][1], [0, 1])
    assert fit.num_params == 3


def test_a_zero_in_a_start_is_not_structural():
    x = np.concatenate([q(20), 8 + q(20), q(20)])
    model = handlers.substitute(gaussian_hmm, {"sd": jnp.ones(2)})
    start = arrays(transition=[[0.5, 0.5], [0, 1]], mean=[0, 8])
    fit = jaxem.EM(model, init_params=start).run(KEY, x, 2)
    assert np.min(fit.params["transition"]) > 0.01
    assert fit.num_params == 5


def test_holding_the_state_through_padding_is_the_same_as_masking_alone():
    def model(x, lengths):
        transition, mean = chain_programs.declare("transition", "mean")

        def step(previous, inputs):
            x, t = inputs
            with numpyro.plate("sequences", len(lengths)), handlers.mask(mask=t < lengths):
                state = chain_programs.move(transition[previous])
                chain_programs.emit(mean[state], x)
            return jnp.where(t < lengths, state, previous), None

        scan(step, jnp.ones(len(lengths), int), (x, np.arange(len(x))))

    x = np.column_stack([chain_programs.X, chain_programs.COVARIATE])
    params = {name: chain_programs.PARAMS[name] for name in ("transition", "mean")}
    apart = [
        brute.tabulate(chain_programs.fixed_first_state, params | {"sd": np.ones(2)}, series)
        for series in (x[:2, 0], x[:, 1])
    ]
    fit = jaxem.EM(model).at(params, x, np.array([2, 5]))
    np.testing.assert_allclose(fit.pointwise_log_likelihood(), [t.log_likelihood for t in apart])
