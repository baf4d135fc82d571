"""Hard cases for the search: early stops, poor starts, extreme numbers and degenerate fits.

`test_hard_programs.py` and `test_hard_data.py` hold those about the program and about the input.
"""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.distributions import constraints
from scipy import special, stats

import brute
import jaxem
from cases import CASES
from jaxem.models import gaussian_hmm, gaussian_mixture, latent_class
from jaxem.models.parts import positive, real, simplex
from support import (
    KEY,
    Y_LABELS,
    Y_SD,
    Y,
    arrays,
    assert_names,
    maximum,
    plain_em,
    q,
    run,
    two_normals,
)

NOISE = np.random.default_rng(0).permutation(q(400))


def assert_splits_like_y(fit):
    labels = np.asarray(fit.decode()["component"])
    np.testing.assert_array_equal(labels != labels[0], Y_LABELS)


def assert_fits_y(fit, unit=1.0, means=(0, 8)):
    assert fit.converged
    found = np.sort(np.asarray(fit.params["mean"])) / unit
    np.testing.assert_allclose(found, means, rtol=0, atol=1e-3)
    np.testing.assert_allclose(np.asarray(fit.params["sd"]) / unit, Y_SD, atol=1e-3)
    np.testing.assert_allclose(fit.params["weights"], 0.5, atol=1e-4)
    assert_splits_like_y(fit)


def assert_finite(fit):
    assert np.isfinite(fit.log_likelihood)
    for name, value in fit.params.items():
        assert np.isfinite(value).all(), name


def test_overlapping_components_do_not_stop_early():
    x = np.concatenate([q(400), 2 + q(100)])
    fit = run(gaussian_mixture, x, 2)
    optimum = maximum(lambda v: two_normals(x, v[0], v[1:3], v[3:]), [-1, 0.1, 2, 1, 1])
    assert float(fit.log_likelihood) == pytest.approx(optimum, abs=1e-4)
    np.testing.assert_allclose(np.sort(fit.params["weights"]), [0.2, 0.8], atol=0.02)


def test_equal_declared_means_are_pulled_apart():
    assert_fits_y(run(gaussian_mixture, Y, 2))


def test_equal_declared_coins_leave_the_saddle():
    def three_coins(heads):
        weights = numpyro.param("weights", jnp.array([0.3, 0.7]), constraint=constraints.simplex)
        prob = numpyro.param("prob", jnp.full(2, 0.7), constraint=constraints.unit_interval)
        with numpyro.plate("rows", len(heads)):
            coin = numpyro.sample("coin", dist.Categorical(weights))
            numpyro.sample("heads", dist.Binomial(3, prob[coin]), obs=heads)

    fit = run(three_coins, np.array([3, 0, 3, 0, 3]))
    assert float(fit.log_likelihood) == pytest.approx(3 * np.log(0.6) + 2 * np.log(0.4), abs=1e-5)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_local_optima_are_passed_over(seed):
    case = CASES["galaxies_k3"]
    fit = jaxem.EM(case.model).run(jax.random.key(seed), *case.args)
    assert float(fit.log_likelihood) == pytest.approx(case.reference["loglik"], abs=1e-4)


@pytest.mark.parametrize("unit", [1e-8, 1e-3, 1e8])
def test_units_only_rescale_the_fit(unit):
    assert_fits_y(run(gaussian_mixture, Y * unit, 2), unit)


def test_columns_in_very_different_units():
    x, units = np.column_stack([Y, NOISE]), np.array([1e-8, 1e8])
    fit = run(gaussian_mixture, x * units, 2)
    assert_splits_like_y(fit)
    first = int(fit.decode()["component"][0])
    mean, cov = (np.asarray(fit.params[name])[first] for name in ("mean", "cov"))
    np.testing.assert_allclose(mean / units, x[:200].mean(0), atol=1e-4)
    np.testing.assert_allclose(cov / np.outer(units, units), np.cov(x[:200].T, ddof=0), atol=1e-4)


def test_tilted_clusters():
    u = 100 * NOISE
    assert_splits_like_y(run(gaussian_mixture, np.column_stack([u + Y, u - Y]), 2))


@pytest.mark.parametrize(
    ("means", "dtype"),
    [((20_000, 20_008), np.float32), ((1e9, 1e9 + 8), float), ((0, 1e8), float)],
    ids=["float32 far from 0", "far from 0", "far apart"],
)
def test_digits_do_not_cancel(means, dtype):
    x = np.add.outer(means, q(200)).ravel().astype(dtype)
    assert_fits_y(run(gaussian_mixture, x, 2), means=means)


@pytest.mark.parametrize(
    ("x", "num_components"),
    [
        (np.concatenate([q(100), np.full(20, 5.0)]), 2),
        (np.column_stack([Y, np.full(400, 3.0)]), 2),
        (np.repeat([0.0, 1.0], 200), 3),
    ],
    ids=["repeated value", "constant column", "more components than values"],
)
def test_collapse_is_reported(x, num_components):
    with pytest.warns(jaxem.ConvergenceWarning):
        fit = run(gaussian_mixture, x, num_components)
    assert fit.status == jaxem.Status.COLLAPSED
    assert not fit.converged
    assert re.search(r"(sd|cov)\W{0,2}\[\d|component\W{1,4}\d", fit.message)
    assert_finite(fit)


@pytest.mark.parametrize(
    "start",
    [arrays(mean=[Y[0], 4], sd=[1e-4, 4]), arrays(mean=[-1e200, 1e200])],
    ids=["collapses", "overflows"],
)
def test_a_failed_start_neither_wins_nor_stops_the_others(start):
    assert_fits_y(jaxem.EM(gaussian_mixture, init_params=start).run(KEY, Y, 2))


@pytest.mark.parametrize("model", [gaussian_mixture, gaussian_hmm])
def test_a_component_that_gets_no_data(model):
    fit = plain_em(model, 3, arrays(mean=[0, 8, 1e6])).run(KEY, Y, 3)
    assert_finite(fit)
    np.testing.assert_allclose(fit.params["mean"][:2], [0, 8], atol=1e-3)
    for name in fit.params.keys() & {"weights", "initial", "transition"}:
        np.testing.assert_allclose(np.asarray(fit.params[name]).sum(-1), 1, rtol=1e-12)


def test_a_class_that_gets_no_answers():
    start = arrays(item_probs=[[[0.5, 0.5, 0], [1e-200, 1e-200, 1]]])
    fit = plain_em(latent_class, 2, start).run(KEY, np.array([[0], [1], [1], [1]]), 2, 3)
    assert_finite(fit)
    np.testing.assert_allclose(fit.params["weights"], [1, 0], atol=1e-9)
    np.testing.assert_allclose(np.asarray(fit.params["item_probs"]).sum(-1), 1, rtol=1e-12)


def test_running_out_of_steps_is_not_convergence():
    with pytest.warns(jaxem.ConvergenceWarning):
        fit = jaxem.EM(gaussian_mixture, max_steps=1).run(KEY, np.append(q(300), 2 + q(100)), 2)
    assert fit.status == jaxem.Status.OUT_OF_STEPS
    assert not fit.converged
    assert "step" in fit.message


def test_a_nan_density_is_not_convergence():
    def model(x):
        mean, sd = real("mean"), positive("sd")
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.Normal(mean, sd), obs=x)
            numpyro.factor("broken", jnp.log(-sd - x**2))

    with pytest.warns(jaxem.ConvergenceWarning):
        fit = run(model, Y)
    assert fit.status == jaxem.Status.NOT_FINITE
    assert not fit.converged


def test_an_unbounded_prior_gives_no_negative_probability():
    def model(y, counts):
        probs = numpyro.sample("probs", dist.Dirichlet(jnp.full(2, 0.5)))
        with numpyro.plate("rows", 2), handlers.scale(scale=counts):
            numpyro.sample("y", dist.Categorical(probs), obs=y)

    try:
        with warnings.catch_warnings(action="ignore", category=jaxem.ConvergenceWarning):
            fit = run(model, np.array([0, 1]), np.array([0.2, 5]))
    except jaxem.ModelError as error:
        assert_names(error, "probs")
    else:
        assert np.min(fit.params["probs"]) >= 0
        np.testing.assert_allclose(fit.params["probs"], [0, 1], atol=1e-6)
        assert re.search("boundary|unbounded", fit.message)


def test_densities_that_underflow():
    x = np.array([-300.0, 50.01, 400.0])
    params = arrays(weights=[0.3, 0.7], mean=[0, 100], sd=[1, 1])
    log_joint = np.log(params["weights"]) + stats.norm.logpdf(x[:, None], params["mean"])
    assert not np.exp(log_joint).any()

    fit = jaxem.EM(gaussian_mixture).at(params, x, 2)
    expected = special.logsumexp(log_joint, axis=1)
    np.testing.assert_allclose(fit.pointwise_log_likelihood(), expected, rtol=1e-12)
    np.testing.assert_allclose(fit.posterior("component"), special.softmax(log_joint, 1), atol=1e-9)


def test_densities_that_underflow_along_a_chain():
    x = np.array([-300.0, 50.01, 400.0, 49.99])
    transition = [[0.9, 0.1], [0.4, 0.6]]
    params = arrays(initial=[0.3, 0.7], transition=transition, mean=[0, 100], sd=[1, 1])
    fit = jaxem.EM(gaussian_hmm).at(params, x, 2)
    brute.assert_matches(fit, brute.tabulate(gaussian_hmm, params, x, 2))


def test_components_with_different_supports():
    def model(x):
        mixing = dist.Categorical(simplex("weights", 2))
        components = [dist.Normal(0.0, 1.0), dist.Exponential(1.0)]
        with numpyro.plate("rows", len(x)):
            mixture = dist.MixtureGeneral(mixing, components, support=constraints.real)
            numpyro.sample("x", mixture, obs=x)

    fit = jaxem.EM(model).at(arrays(weights=[0.5, 0.5]), np.array([-1.0, 1.0]))
    assert float(fit.log_likelihood) == pytest.approx(-3.299775, abs=1e-6)
    assert fit.posterior("x")[0, 1] == 0


def test_a_category_that_was_never_seen():
    fit = run(latent_class, np.array([[0], [0], [2]]), 1, 3)
    np.testing.assert_allclose(fit.params["item_probs"], [[[2 / 3, 0, 1 / 3]]], atol=1e-12)

    new = fit.with_data(np.array([[0], [0], [2], [0], [0], [1]]), 1, 3)
    assert new.log_likelihood == -np.inf
    with pytest.raises(jaxem.DataError, match=r"\b5\b"):
        new.posterior("class")
