"""Fits under a caller's jit, vmap and grad, and what is compiled when."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.distributions import constraints
from numpyro.infer import NUTS, Predictive, init_to_value

import jaxem
from cases import CASES
from jaxem import models
from support import KEY, Y_SD, Y, assert_params, compilations, q, run


def shrunk_means(x, prior_sd=3.0):
    weights = numpyro.param("weights", jnp.ones(2) / 2, constraint=constraints.simplex)
    sd = numpyro.param("sd", 1.0, constraint=constraints.positive)
    mean = numpyro.sample("mean", dist.Normal(jnp.array([-1.0, 1.0]), prior_sd).to_event(1))
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
        numpyro.sample("x", dist.Normal(mean[z], sd), obs=x)


X = np.concatenate([q(30) - 1.5, q(20) + 2])


def test_a_second_run_compiles_nothing():
    with compilations() as first:
        run(models.gaussian_mixture, Y[:397], 2).with_data(Y[:1], 2).posterior("component")
    with compilations() as second:
        fit = jaxem.EM(models.gaussian_mixture, max_steps=77).run(KEY, 3 * Y[3:], 2)
        fit.with_data(Y[1:2], 2).posterior("component")
    assert first
    assert second == []
    np.testing.assert_allclose(fit.params["sd"], 3 * Y_SD, rtol=0.05)


@pytest.mark.parametrize("name", ["faithful_k2_full", "earthquakes_k2", "cheating_gpa_k2"])
def test_default_settings_under_jit_in_the_callers_precision(name):
    case = CASES[name]
    data, *others = case.args
    fit = jax.jit(lambda x: jaxem.EM(case.model).run(KEY, x, *others, **case.kwargs))(data)
    assert fit.converged
    assert fit.log_likelihood.dtype == np.float32
    assert fit.log_likelihood == pytest.approx(case.reference["loglik"], abs=2e-3)
    assert fit.history[-1] == fit.objective
    np.testing.assert_allclose(fit.posterior(fit.latent_sites[0]).sum(-1), 1)


def test_vmap_equals_a_loop_and_reports_failure_as_a_status():
    sets = np.stack([X, 2 * X[::-1], np.where(X > 3, np.inf, X)])
    keys, prior_sds = jax.random.split(KEY, 3), np.array([3.0, 0.5, 1.0])
    em = jaxem.EM(shrunk_means)
    with jax.enable_x64(True):
        fits = jax.vmap(em.run)(keys, sets, prior_sds)
        for i in range(2):
            alone = em.run(keys[i], sets[i], prior_sds[i, ...])
            assert_params(jax.tree.map(lambda a, i=i: a[i], fits).params, alone.params, atol=1e-8)
    assert list(fits.status) == [jaxem.Status.CONVERGED] * 2 + [jaxem.Status.NOT_FINITE]
    assert np.isnan(fits.log_likelihood[2])


def test_gradients_through_a_fit_match_finite_differences_and_tune_a_prior():
    em = jaxem.EM(shrunk_means, num_starts=1, tol=1e-14)

    def held_out(log_sd, x):
        return em.run(KEY, x, jnp.exp(log_sd)).with_data(0.8 * X).log_likelihood

    with jax.enable_x64(True):
        both = jax.jit(jax.value_and_grad(held_out, (0, 1)))
        direction, h = np.cos(np.arange(len(X))), 1e-4
        start, (by_prior, by_data) = both(0.0, X)
        for slope, up, down in [
            (by_prior, (h, X), (-h, X)),
            (by_data @ direction, (0.0, X + h * direction), (0.0, X - h * direction)),
        ]:
            np.testing.assert_allclose(slope, (both(*up)[0] - both(*down)[0]) / (2 * h), rtol=1e-4)

        optimiser, log_sd = optax.adam(0.1), 0.0
        state = optimiser.init(log_sd)
        for _ in range(20):
            change, state = optimiser.update(-both(float(log_sd), X)[1][0], state)
            log_sd += change
        assert both(float(log_sd), X)[0] > start + 0.1


def test_update_is_one_textbook_step_eagerly_and_in_a_scan():
    case = CASES["two_coins"]
    iterates = case.reference["em_iterates"]
    em = jaxem.EM(case.model, init_params=iterates["0"]["params"])
    state = em.init(KEY, *case.args)
    after, loss = em.update(state, *case.args)
    assert_params(em.get_params(after), iterates["1"]["params"], atol=1e-12)
    assert loss == pytest.approx(-iterates["0"]["loglik"], abs=1e-12)
    last, _ = jax.lax.scan(lambda s, _: em.update(s, *case.args), state, length=10)
    assert_params(em.get_params(last), iterates["10"]["params"], atol=1e-5)


def test_a_fit_passes_into_jit_and_scores_a_row():
    fit = run(shrunk_means, X)
    inside = jax.jit(lambda fit, row: fit.with_data(row).posterior("z"))(fit, X[25:26])
    np.testing.assert_allclose(inside[0], fit.posterior("z")[25], atol=1e-5)


def test_round_trips_with_numpyro_and_numpy(tmp_path):
    fit = run(models.gaussian_mixture, Y, 2)
    simulate = Predictive(models.gaussian_mixture, params=fit.params, num_samples=20)
    assert simulate(KEY, None, 2, shape=(400,))["x"].mean() == pytest.approx(4, abs=0.2)

    np.savez(tmp_path / "params.npz", **fit.params)
    with np.load(tmp_path / "params.npz") as saved:
        again = fit.em.at(saved, Y, 2)
    assert again.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-9)

    fit = run(shrunk_means, X)
    kernel = NUTS(shrunk_means, init_strategy=init_to_value(values=fit.params))
    start = kernel.init(KEY, 0, None, (X,), {}).z
    np.testing.assert_allclose(start["mean"], fit.params["mean"], rtol=1e-6)
