"""Many levels, parameters, components and columns."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.module import eqx_module
from numpyro.distributions import constraints
from scipy import sparse, special, stats

import jaxem
from benchmarks import shapes, workloads
from jaxem import models
from jaxem.passes import partition
from support import KEY, assert_never_falls, assert_params, plain_em, run


@pytest.mark.parametrize(
    ("work", "by_hand"),
    [
        (shapes.topics(9001, 700, 4), shapes.numpy_topics),
        (shapes.alignment(5001, 40, 6), shapes.numpy_alignment),
        (shapes.raters(3001, 200, 3), shapes.numpy_raters),
    ],
    ids=["topics", "alignment", "raters"],
)
def test_many_levels_take_the_steps_written_by_hand(work, by_hand):
    assert all(update.closed_form for update in work.em().explain(*work.args).updates.values())
    assert work.steps(4) == pytest.approx(by_hand(work)(4), rel=1e-12)


def test_items_with_many_levels_and_gaps_take_the_textbook_step():
    work = workloads.latent_class(500, 3, 2, 80)
    answers, probs = work.args[0].astype(float), work.start["item_probs"]
    answers[::7, 1] = np.nan
    marks = answers[..., None] == np.arange(80)
    shares = special.softmax(np.einsum("njv,jkv->nk", marks, np.log(probs)), 1)
    counts = np.einsum("njv,nk->jkv", marks, shares)
    expected = {"weights": shares.mean(0), "item_probs": counts / counts.sum(-1, keepdims=True)}
    fit = plain_em(work.model, 1, work.start).run(KEY, answers, 2, 80)
    assert_params(fit.params, expected, atol=1e-12)


def test_a_default_fit_finds_the_topics():
    work = shapes.topics(6001, 150, 3)
    assert run(work.model, *work.args).log_likelihood > work.fit().log_likelihood - 1


def test_a_sparse_matrix_is_refused_with_its_remedy():
    with pytest.raises(jaxem.DataError, match="long format"):
        run(models.poisson_mixture, sparse.eye_array(9).tocsr(), 2)


def test_an_equinox_network_is_a_gate_beside_closed_forms():
    def model(x, y, network):
        gate, mean = eqx_module("gate", network), numpyro.param("mean", jnp.array([0.0, 1]))
        with numpyro.plate("rows", len(y)):
            expert = numpyro.sample("expert", dist.Categorical(logits=jax.vmap(gate)(x)))
            numpyro.sample("y", dist.Normal(mean[expert]), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 2))
    labels = x[:, 0] * x[:, 1] > 0
    y, network = rng.normal(4.0 * labels), eqx.nn.MLP(2, 2, 70, 2, jnp.tanh, key=KEY)
    em = jaxem.EM(lambda x, y: model(x, y, network), num_starts=1, max_steps=60, tol=0)
    methods = {name: update.method for name, update in em.explain(x, y).updates.items()}
    assert methods == {"gate$params": "gradient", "mean": "closed form"}
    fit = em.run(KEY, x, y)
    assert_never_falls(fit)
    # Without the gate, each row would pay log 2 for its label.
    assert fit.log_likelihood > stats.norm.logpdf(y, 4.0 * labels).sum() - 0.05 * len(y)
    with pytest.raises(jaxem.ModelError, match="limit of 5,000"):
        fit.standard_errors()
    with pytest.raises(jaxem.ModelError, match="limit of 5,000"):
        _ = fit.bic


def test_thousands_of_effects_reach_least_squares_whatever_the_units():
    def model(group, x, y):
        effect, slope = (
            numpyro.param("effect", jnp.zeros(4200)),
            numpyro.param("slope", jnp.zeros(2)),
        )
        sd = numpyro.param("sd", 1.0, constraint=constraints.positive)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(effect[group] + x @ slope, sd), obs=y)

    rng = np.random.default_rng(0)
    group, x = np.repeat(np.arange(4200), 3), rng.normal(size=(12_600, 2)) * [1e3, 1e-3]
    y = rng.normal(rng.normal(size=4200)[group] + x @ [1e-3, 1e3])

    def within(values):
        by_group = values.reshape(4200, 3, -1)
        return (by_group - by_group.mean(1, keepdims=True)).reshape(values.shape)

    slope, squares, *_ = np.linalg.lstsq(within(x), within(y))
    fit = jaxem.EM(model, num_starts=1).run(KEY, group, x, y)
    assert fit.converged
    np.testing.assert_allclose(fit.params["slope"], slope, rtol=1e-4)
    assert fit.params["sd"] == pytest.approx(np.sqrt(squares[0] / len(y)), rel=1e-5)
    # The gradient barely sees what tells a year from its square.
    year = rng.integers(2018, 2023, len(y))
    with pytest.warns(jaxem.ConvergenceWarning, match="Centre them"):
        jaxem.EM(model, num_starts=1, tol=1e-4).run(KEY, group, np.c_[year, year**2] * 1.0, y)


@pytest.mark.parametrize(
    "share", [0.1, 0.7, np.linspace(0, 0.95, 120)[:, None] ** 4], ids=["few", "many", "uneven"]
)
def test_wide_rows_with_gaps_take_the_textbook_step(share, monkeypatch):
    monkeypatch.setattr(partition, "LEAST_SAVING", 10**9 if np.isscalar(share) else 100)
    work, rng = workloads.gaussian_mixture(120, 20, 2), np.random.default_rng(0)
    x = np.where(rng.random((120, 20)) < share, np.nan, work.args[0])
    x[5], x[6] = np.nan, work.args[0][6]
    means, covs = work.start["mean"], stats.wishart(40, np.eye(20) / 30).rvs(2, rng)
    joint, filled, unseen = np.zeros((2, 120)), np.zeros((2, 120, 20)), np.zeros((2, 120, 20, 20))
    for k, n in np.ndindex(2, 120):
        seen = ~np.isnan(x[n])
        own, filled[k, n] = covs[k][np.ix_(seen, seen)], means[k]
        if seen.any():
            gain = covs[k][:, seen] @ np.linalg.inv(own)
            joint[k, n] = stats.multivariate_normal.logpdf(x[n, seen], means[k, seen], own)
            filled[k, n] += gain @ (x[n] - means[k])[seen]
            unseen[k, n] = covs[k] - gain @ covs[k][seen]
    shares = special.softmax(joint, 0)
    em = plain_em(work.model, 1, work.start | {"cov": covs})
    fit = em.at(em.init_params, x, 2)
    assert fit.log_likelihood == pytest.approx(special.logsumexp(joint, 0, 0.5).sum(), rel=1e-11)
    np.testing.assert_allclose(fit.impute("x"), np.einsum("kn,knd->nd", shares, filled), atol=1e-9)
    shares[:, 5] = 0
    expected = [
        np.cov(rows.T, aweights=w, ddof=0) + np.average(more, 0, w)
        for rows, w, more in zip(filled, shares, unseen, strict=True)
    ]
    np.testing.assert_allclose(em.run(KEY, x, 2).params["cov"], expected, atol=1e-9)


def test_float32_follows_float64_in_one_process():
    work = workloads.gaussian_mixture(200, 20, 2)
    wide, narrow = (work.fit(dtype=dtype).log_likelihood for dtype in (np.float64, np.float32))
    assert narrow == pytest.approx(wide, rel=1e-5)


def test_a_wide_covariance_is_fitted_and_summarised_without_errors(capsys):
    x = np.random.default_rng(0).normal(size=(400, 110))
    fit = run(models.incomplete_normal, x)
    np.testing.assert_allclose(fit.params["cov"], np.cov(x.T, ddof=0), atol=1e-10)
    fit.print_summary()
    assert "errors, as there are over 1,000 values" in capsys.readouterr().out
    with pytest.raises(jaxem.ModelError, match="6,215 fitted values"):
        fit.standard_errors()
    with pytest.raises(jaxem.DataError, match="4 rows, too few for the covariance 'cov'"):
        run(models.gaussian_mixture, x[:4], 2)


def test_compare_keeps_to_its_limit():
    fit = run(models.incomplete_normal, np.random.default_rng(0).normal(size=(60, 45)))
    assert "limit of 1,000" in jaxem.compare(fit, KEY).reason


@pytest.mark.parametrize(("gap", "is_plain"), [(14.0, True), (2.0, False)])
def test_only_plain_clusters_end_the_search_after_one_start(gap, is_plain):
    work = workloads.gaussian_mixture(6001, 80, 36, "diagonal", gap)
    fit = jaxem.EM(work.model, max_steps=2000 if is_plain else 3, tol=1e-9 * is_plain).run(
        KEY, *work.args
    )
    assert (len(fit.starts.sound) == 1) == is_plain
    if is_plain:
        assert fit.log_likelihood == pytest.approx(work.fit().log_likelihood, abs=1e-5)
