"""Errors, intervals and gradients where the data or the fit cannot support a number."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import param, plate, sample
from numpyro.distributions import constraints
from scipy import special

import jaxem
from jaxem import models
from jaxem.checking import replicates, resampling
from support import KEY, compilations, q

N = 120
RNG = np.random.default_rng(0)
ONE, LEVEL, X, YEAR = np.ones(N), np.arange(N) % 3, RNG.normal(size=N), RNG.integers(2018, 2023, N)
COIN = 1 * (RNG.random(N) < special.expit(X))
DUMMIES = np.c_[ONE, LEVEL == 1, LEVEL == 2]


def fitted(model, *args, **options):
    return jaxem.EM(model, num_starts=1, progress_bar=False, **options).run(KEY, *args)


def resampled(fit):
    return jaxem.bootstrap(fit, KEY, num_replicates=40)


def named(fit):
    return dict(re.findall(r"(\w+(?:\[[\d, ]+\])?) \(([+-])inf\)", fit.message))


def positive(name, value=1.0):
    return param(name, value, constraint=constraints.positive)


def observe(distribution, y):
    with plate("rows", len(y)):
        sample("y", distribution, obs=y)


def logistic(design, y):
    observe(dist.Bernoulli(logits=design @ param("coef", jnp.zeros(design.shape[1]))), y)


def wald_errors(design, logits):
    """By QR, which does not square the condition number."""
    weights = special.expit(logits) * special.expit(-logits)
    return np.linalg.norm(np.linalg.inv(np.linalg.qr(design * weights[:, None] ** 0.5)[1]), axis=1)


# Estimates at infinity


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
@pytest.mark.parametrize(
    ("level", "expected"),
    [(1, {"coef[1]": "+"}), (0, {"coef[0]": "+", "coef[1]": "-", "coef[2]": "-"})],
)
def test_a_separated_level_is_named_and_leaves_the_other_errors_right(level, expected, unit):
    design, rest = np.c_[DUMMIES * [1, unit, 1], YEAR], level != LEVEL
    fit = fitted(logistic, design, np.where(rest, COIN, 1))
    errors = fit.standard_errors()["coef"]
    assert fit.converged
    assert named(fit) == expected
    assert [f"coef[{i}]" for i in np.flatnonzero(np.isnan(errors))] == list(expected)
    others = np.c_[ONE, LEVEL == 2, YEAR][rest]
    without_level = wald_errors(others, design[rest] @ fit.params["coef"])
    assert errors[3] == pytest.approx(without_level[2], rel=1e-4)


def test_a_plateau_is_told_from_an_uncentred_covariate_that_is_as_flat():
    data = np.c_[DUMMIES, YEAR], np.where(LEVEL > 0, COIN, 0)
    fit, hasty = (fitted(logistic, *data, tol=tol) for tol in (1e-6, 1e-4))
    assert named(fit) == {"coef[0]": "-", "coef[1]": "+", "coef[2]": "+"}
    assert np.isfinite(fit.standard_errors()["coef"][3])
    assert named(hasty).items() <= named(fit).items()
    assert np.isnan(hasty.standard_errors()["coef"][:3]).all()


def test_complete_separation_leaves_no_error():
    fit = fitted(logistic, np.c_[DUMMIES, YEAR], 1 * (YEAR > 2020))
    assert named(fit).items() >= {"coef[0]": "-", "coef[3]": "+"}.items()
    assert np.isnan(fit.standard_errors()["coef"]).all()


@pytest.mark.parametrize(
    ("design", "y"),
    [
        (np.c_[ONE, YEAR, YEAR**2, X + (YEAR - 2020) ** 2], COIN),
        (np.c_[DUMMIES, X], 1 * (RNG.random(N) < special.expit(15 * X))),
    ],
    ids=["quadratic in years", "steep"],
)
def test_a_vast_but_finite_estimate_has_its_error(design, y):
    fit = fitted(logistic, design, y)
    assert abs(fit.params["coef"]).max() > 10
    assert named(fit) == {}
    expected = wald_errors(design, design @ fit.params["coef"])
    np.testing.assert_allclose(fit.standard_errors()["coef"], expected, rtol=1e-6)


def test_the_bootstrap_sets_no_limit_where_the_fit_or_its_replicates_separate():
    y = np.where(LEVEL == 1, 1, COIN)
    found = resampled(fitted(logistic, np.c_[DUMMIES, X], y))
    np.testing.assert_equal(np.asarray(found.intervals()["coef"][:, 1]), [np.nan, np.inf])
    y[1] = 0  # a third of the resamples miss this row
    found = resampled(fitted(logistic, np.c_[DUMMIES, X], y))
    low, high = found.intervals()["coef"]
    assert np.isfinite(low).all()
    assert list(high == np.inf) == list(np.isnan(found.standard_errors()["coef"])) == [0, 1, 0, 0]


def test_separation_is_named_after_batches_and_only_on_request(capsys):
    design, y = np.c_[DUMMIES, X], np.where(LEVEL == 2, 0, COIN)
    with compilations() as names:
        fit = jaxem.EM(logistic, num_starts=1).run_batches(KEY, [(design[:50], y[:50])] * 2)
    assert not any("derivatives" in name for name in names)
    fit.print_summary()
    assert "coef[2] (-inf)" in capsys.readouterr().out


def test_closed_form_logits_are_infinite_only_with_no_events():
    def model(level, y):
        observe(dist.Binomial(10**8, logits=param("logit", jnp.zeros(3))[level]), y)

    fit = fitted(model, LEVEL, 1 * (np.arange(N) < 2))
    assert named(fit) == {"logit[2]": "-"}
    np.testing.assert_allclose(fit.standard_errors()["logit"], [1, 1, np.nan], rtol=1e-5)


def test_a_students_t_that_becomes_normal():
    def model(y):
        observe(dist.StudentT(positive("df", 5.0), param("mean", 0.0), 0.3), y)

    fit = fitted(model, np.linspace(0, 1, N))
    assert named(fit) == {"df": "+"}
    assert np.isnan(fit.standard_errors()["df"])
    assert fit.standard_errors()["mean"] == pytest.approx(0.3 / np.sqrt(N), rel=1e-4)


# What is not identified, and edges


def product(x, y):
    observe(dist.Normal(param("a", 1.0) * param("b", 1.0) * x + param("c", 0.0), positive("sd")), y)


@pytest.mark.parametrize("tol", [1e-4, 1e-12])
def test_a_redundant_product_has_no_errors_and_the_rest_are_right(tol):
    fit = fitted(product, X - X.mean(), 2 * X + q(N), tol=tol)
    errors = fit.standard_errors()
    assert np.isnan([errors["a"], errors["b"]]).all()
    assert errors["c"] == pytest.approx(fit.params["sd"] / np.sqrt(N), rel=1e-3)
    assert named(fit) == {}


def test_twin_components_have_no_errors_or_intervals():
    counts = np.random.default_rng(0).binomial(10, 0.5, N) + 40 * (LEVEL > 0)
    fit = fitted(models.poisson_mixture, counts, 3, init_params={"rate": [5.0, 40, 50]})
    expected = np.sqrt(counts[LEVEL == 0].mean() / 40), np.nan, np.nan
    np.testing.assert_allclose(fit.standard_errors()["rate"], expected, rtol=1e-4)
    for limits in resampled(fit).intervals().values():
        assert np.isnan(limits).tolist() == [[False, True, True]] * 2


@pytest.mark.parametrize(
    ("constraint", "means", "on_edge"),
    [
        (constraints.ordered_vector, [2, 1.9, 3], [1, 1, 0]),
        (constraints.greater_than(0.5), [0.499, 0.55, 3], [1, 0, 0]),
        (constraints.interval(0.0, 3.0), [-1e-4, 0.05, 4], [1, 0, 1]),
    ],
)
def test_an_estimate_on_an_edge_has_no_error(constraint, means, on_edge):
    def model(level, y):
        observe(dist.Normal(param("mean", jnp.arange(1, 4) / 1.5, constraint=constraint)[level]), y)

    fit = fitted(model, LEVEL, np.array(means)[LEVEL] + np.repeat(q(40), 3))
    expected = np.where(on_edge, np.nan, 40**-0.5)
    np.testing.assert_allclose(fit.standard_errors()["mean"], expected, rtol=1e-3)
    assert named(fit) == {}


def test_a_variance_at_zero_is_an_optimum_only_if_the_data_press_it_there():
    def model(y):
        observe(dist.Normal(param("mean", 0.0), jnp.sqrt(1 + positive("extra"))), y)

    fit = fitted(model, 0.8 * q(N))
    assert np.isnan(fit.standard_errors()["extra"])
    assert fit.standard_errors()["mean"] == pytest.approx(N**-0.5)
    assert np.isnan(fit.with_data(2 * q(N)).standard_errors()["mean"])


# Away from a maximum

TWO = np.r_[q(80) - 2, 2 + q(40)]
MIXTURE = jaxem.EM(models.gaussian_mixture, init_params={"mean": [-2.0, 2.0]}, num_starts=1)


def test_saved_parameters_serve_as_the_fit_does(capsys):
    fit = MIXTURE.run(KEY, TWO, 2)
    restored = MIXTURE.at(fit.params, TWO, 2)
    np.testing.assert_allclose(restored.standard_errors()["sd"], fit.standard_errors()["sd"])
    np.testing.assert_allclose(resampled(restored).samples["sd"], resampled(fit).samples["sd"])
    restored.print_summary()
    assert f"{fit.standard_errors()['sd'][0]:.4g}" in capsys.readouterr().out


@pytest.mark.parametrize("most_assessed", [1000, 0])
@pytest.mark.parametrize("where", ["other rows", "collapsed"])
def test_there_is_no_number_elsewhere(where, most_assessed, monkeypatch):
    monkeypatch.setattr(replicates, "MOST_ASSESSED", most_assessed)
    fit = MIXTURE.run(KEY, TWO, 2).with_data(TWO + 0.2, 2)
    if where == "collapsed":
        spike = {"weights": [117 / N, 3 / N], "mean": [0, 9], "sd": [q(117).std(), 1e-14]}
        fit = MIXTURE.at(spike, np.r_[q(117), 9, 9, 9], 2)
    assert np.isnan(fit.standard_errors()["mean"]).all()
    with pytest.raises(ValueError, match="optimum"):
        resampled(fit)
    with pytest.raises(ValueError, match="optimum"):
        jaxem.likelihood_ratio_test(fit, fit, KEY)


def test_there_is_no_error_at_a_saddle():
    alike = {"weights": [0.5, 0.5], "mean": [TWO.mean()] * 2, "sd": [TWO.std()] * 2}
    y = 2 * X + q(N)
    crossing = {"a": 0.0, "b": 0.0, "c": y.mean(), "sd": y.std()}
    for fit in MIXTURE.at(alike, TWO, 2), jaxem.EM(product).at(crossing, X, y):
        assert all(np.isnan(errors).all() for errors in fit.standard_errors().values())


def test_a_bootstrap_too_large_for_a_hessian_says_what_it_did_not_check(monkeypatch):
    monkeypatch.setattr(replicates, "MOST_ASSESSED", 0)
    with pytest.warns(jaxem.ConvergenceWarning, match="identified"):
        assert np.isfinite(resampled(MIXTURE.run(KEY, TWO, 2)).standard_errors()["sd"]).all()


def test_a_gradient_needs_a_fit_that_has_settled():
    def model(y):
        observe(dist.Normal(param("mean", 0.0)), y)

    def slope(start):
        em = jaxem.EM(model, init_params={"mean": start}, num_starts=1, tol=0, max_steps=0)
        return jax.grad(lambda y: em.run(KEY, y).params["mean"])(q(N))

    with jax.enable_x64(True):
        np.testing.assert_allclose(slope(0.0), 1 / N)
        assert np.isnan(slope(0.005)).all()


# Labels


def test_labels_in_separate_parameters_are_put_back():
    def model(x):
        share = param("share", 0.5, constraint=constraints.unit_interval)
        mean_a, sd_a = param("mean_a", -1.0), positive("sd_a")
        mean_b, sd_b = param("mean_b", 1.0), positive("sd_b")
        with plate("rows", len(x)):
            z = sample("z", dist.Bernoulli(share))
            sample("x", dist.Normal(jnp.where(z, mean_b, mean_a), jnp.where(z, sd_b, sd_a)), obs=x)

    params = {"share": 0.3, "mean_a": -2, "sd_a": 1, "mean_b": 2, "sd_b": 0.5}
    fit = jaxem.EM(model).at(params, TWO)
    rng, odd = np.random.default_rng(0), np.arange(20) % 2 == 1
    draws = {name: value + rng.normal(0, 0.03, 20) for name, value in fit.params.items()}
    mirror = {"share": 1 - draws["share"]}
    for role in "mean", "sd":
        mirror |= {f"{role}_a": draws[f"{role}_b"], f"{role}_b": draws[f"{role}_a"]}
    switched = {name: np.where(odd, mirror[name], draws[name]) for name in draws}
    for name, values in resampling._relabelled(fit, switched).items():
        np.testing.assert_allclose(values, draws[name])


def test_three_labels_in_separate_parameters_are_put_back():
    names = "low", "middle", "high"

    def model(x):
        weights = param("weights", jnp.ones(3) / 3, constraint=constraints.simplex)
        means = jnp.stack([param(name, 0.0) for name in names])
        with plate("rows", len(x)):
            sample("x", dist.Normal(means[sample("z", dist.Categorical(weights))]), obs=x)

    def draws(order):
        rng = np.random.default_rng(0)
        weights, means = rng.dirichlet([100, 200, 300], 20), rng.normal([-2, 0.5, 2], 0.1, (20, 3))
        return {"weights": weights[:, order]} | dict(zip(names, means.T[order], strict=True))

    fit = jaxem.EM(model).at(jax.tree.map(lambda x: x.mean(0), draws([0, 1, 2])), TWO)
    fit = replace(fit, params=dict(sorted(fit.params.items())))  # as from a pytree
    np.testing.assert_equal(resampling._relabelled(fit, draws([2, 0, 1])), draws([0, 1, 2]))


@pytest.mark.parametrize("jump", [0.0, 1.0])
def test_a_change_point_has_errors_only_if_the_mean_is_continuous(jump):
    def model(t, y):
        start, slope = param("start", 0.5), param("slope", 3.0)
        with plate("rows", len(y)):
            mean = jnp.where(t > start, jump + slope * (t - start), 0)
            sample("y", dist.Normal(mean, 0.5), obs=y)

    t = np.linspace(0, 1, 200)
    after = t > 0.5
    line = np.c_[np.ones(100), t[after]]
    noise = np.random.default_rng(0).normal(0, 0.5, 200)
    noise[after] -= line @ np.linalg.lstsq(line, noise[after])[0]  # so that the truth is a maximum
    y = after * (jump + 3 * (t - 0.5)) + noise
    fit = jaxem.EM(model, num_starts=1).run(KEY, t, y)
    errors = fit.standard_errors()
    if jump:
        assert np.isnan(errors["start"])
    else:
        expected = 0.5 * np.linalg.inv(line.T @ line)[1, 1] ** 0.5
        assert errors["slope"] == pytest.approx(expected, rel=0.05)


def test_only_what_is_identified_has_a_derivative():
    def model(y):
        a, b = param("a", 1.0), param("b", 2.0)
        with plate("rows", len(y)):
            sample("y", dist.Normal(a * b), obs=y)

    def estimates(shift):
        params = jaxem.EM(model, num_starts=1).run(KEY, shift + np.linspace(2, 4, 30)).params
        return jnp.stack([params["a"], params["a"] * params["b"]])

    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jacrev(estimates)(0.0), [np.nan, 1], rtol=1e-6)
        assert np.isnan(jax.jacfwd(estimates)(0.0)[0])
