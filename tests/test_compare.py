"""The verdicts of `compare` on right and wrong fits."""

from functools import cache
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform
from scipy import stats

import jaxem
from cases import CASES
from datasets import load, matrix
from jaxem import models
from jaxem.compare import compare

KEY = jax.random.key(0)
SHORT = {"num_warmup": 300, "num_samples": 500, "num_chains": 2}
GALAXIES = CASES["galaxies_k3"]
THREE_COINS = CASES["three_coins"]


def q(n):
    return stats.norm.ppf((np.arange(n) + 0.5) / n)


@cache
def at_optimum(name):
    case = CASES[name]
    return jaxem.EM(case.model).at(case.params, *case.args, **case.kwargs)


def assert_agrees(fit):
    comparison = compare(fit, KEY, **SHORT)
    assert comparison.agrees, comparison
    assert comparison.objective == pytest.approx(float(fit.objective), abs=1e-8)
    for name, value in fit.params.items():
        np.testing.assert_allclose(comparison.map_params[name], value, rtol=2e-3, atol=1e-4)
        assert comparison.samples[name].shape == (1000, *value.shape)
    return comparison


def altered(fit, **changes):
    """A fit as a faulty engine might report it."""
    names = ("em", "model", "args", "kwargs", "params", "objective", "status")
    return SimpleNamespace(**{name: getattr(fit, name) for name in names} | changes)


def test_a_weighted_mixture_in_tiny_units_agrees_and_its_posterior_has_the_right_width():
    y = 1e-8 * np.concatenate([q(50), 8 + q(50)])
    weights = np.repeat([1, 9], 50)
    comparison = assert_agrees(
        jaxem.EM(models.gaussian_mixture).run(KEY, y, 2, row_weights=weights)
    )
    errors = np.sort(np.std(comparison.samples["mean"], axis=0))
    np.testing.assert_allclose(errors, 1e-8 / np.sqrt([450, 50]), rtol=0.15)


def test_latent_classes_with_missing_answers_and_structural_zeros_agree():
    answers = matrix("carcinoma").astype(float)
    answers[np.random.default_rng(0).random(answers.shape) < 0.1] = np.nan
    comparison = assert_agrees(jaxem.EM(models.latent_class).run(KEY, answers, 2, (3,) + (2,) * 6))
    third_level = np.asarray(comparison.samples["item_probs"])[..., 2]
    assert (third_level[:, 0] > 0).all()
    assert (third_level[:, 1:] == 0).all()


def test_a_regression_mixture_with_priors_agrees():
    def model(x, y):
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.full(2, 3.0)))
        coef = numpyro.sample("coef", dist.Normal(0, 3).expand([2, 2]).to_event(2))
        sd = numpyro.sample("sd", dist.LogNormal().expand([2]).to_event(1))
        with numpyro.plate("rows", len(y)):
            z = numpyro.sample("z", dist.Categorical(weights))
            numpyro.sample("y", dist.Normal(coef[z, 0] + coef[z, 1] * x, sd[z]), obs=y)

    x, noise = np.random.default_rng(0).normal(size=(2, 80))
    y = np.where(np.arange(80) < 30, 2 + x, -1 - 2 * x) + 0.5 * noise
    comparison = assert_agrees(jaxem.EM(model).run(KEY, x, y))
    assert set(comparison.priors.values()) == {"the program's own"}


def test_a_hidden_markov_model_agrees():
    assert_agrees(jaxem.EM(models.poisson_hmm).run(KEY, load("earthquakes")["count"], 2))


def test_two_coins_agree_once_switched_labels_are_restored():
    fit = at_optimum("two_coins")
    comparison = assert_agrees(fit)
    high = np.argmax(fit.params["prob"])
    raw = np.asarray(comparison.mcmc.get_samples()["prob"])
    assert 0.2 < np.mean(raw.argmax(1) == high) < 0.8
    assert (np.argmax(comparison.samples["prob"], axis=1) == high).all()

    # Under the flat prior, the posterior mean of the higher bias is a double integral.
    grid = (np.arange(400) + 0.5) / 400
    each = stats.binom.pmf(load("two_coins")["heads"], 10, grid[:, None])
    mean = np.average(np.maximum.outer(grid, grid), weights=(each[:, None] + each).prod(-1))
    assert np.mean(comparison.samples["prob"][:, high]) == pytest.approx(mean, abs=0.015)
    for words in ("prob[1]", "r-hat", "effective size", "divergences", "flat", "Verdict: agrees"):
        assert words in str(comparison)


def test_a_right_fit_on_the_boundary_agrees():
    assert_agrees(at_optimum("three_coins"))


def test_a_fit_stopped_early_disagrees():
    start = {"mean": np.array([0.0, 2.0])}
    em = jaxem.EM(
        models.gaussian_mixture, num_starts=1, init_params=start, accelerate=False, max_steps=30
    )
    with pytest.warns(Warning, match="converge"):
        fit = em.run(KEY, np.concatenate([q(400), 2 + q(100)]), 2)
    comparison = compare(fit, KEY, num_samples=0)
    assert comparison.verdict == "disagrees"
    assert "stopped early" in comparison.reason
    assert comparison.map_objective == pytest.approx(-824.87, abs=0.005)


def test_a_saddle_disagrees():
    saddle = {"weights": np.array([0.3, 0.7]), "prob": np.array([0.6, 0.6])}
    fit = jaxem.EM(THREE_COINS.model).at(saddle, *THREE_COINS.args)
    comparison = compare(fit, KEY, num_samples=0)
    assert comparison.verdict == "disagrees"
    assert "saddle" in comparison.reason
    assert comparison.map_objective == pytest.approx(THREE_COINS.reference["loglik"], abs=1e-4)


def test_a_poorer_local_optimum_disagrees():
    start = {"mean": np.array([20.0, 23.0, 20.0]), "sd": np.array([1.0, 1.0, 8.0])}
    fit = jaxem.EM(GALAXIES.model, num_starts=1, init_params=start).run(KEY, *GALAXIES.args)
    comparison = compare(fit, KEY, num_samples=0)
    assert comparison.objective == pytest.approx(-212.08, abs=0.01)
    assert comparison.verdict == "disagrees"
    assert "poorer local optimum" in comparison.reason
    assert comparison.map_objective == pytest.approx(GALAXIES.reference["loglik"], abs=1e-4)


def test_a_wrongly_reported_objective_disagrees():
    fit = at_optimum("three_coins")
    comparison = compare(altered(fit, objective=fit.objective + 1e-4), KEY)
    assert comparison.verdict == "disagrees"
    assert "NumPyro's densities give -3.365058" in str(comparison)


def test_a_collapsing_ascent_does_not_count_against_a_sound_fit():
    def model(y):
        # The declared values are one of the starts, and this one runs into the tied rows.
        mean = numpyro.param("mean", jnp.array([0.0, 4.0]))
        sd = numpyro.param("sd", jnp.array([3.0, 0.01]), constraint=constraints.positive)
        with numpyro.plate("rows", len(y)):
            z = numpyro.sample("z", dist.Bernoulli(0.5))
            numpyro.sample("y", dist.Normal(mean[z], sd[z]), obs=y)

    start = {"mean": np.array([0.0, 6.0]), "sd": np.ones(2)}
    y = np.concatenate([q(10), 6 + q(10), np.full(3, 4.0)])
    fit = jaxem.EM(model, num_starts=1, init_params=start).run(KEY, y)
    comparison = compare(fit, KEY, num_starts=0, num_samples=0)
    assert comparison.agrees, comparison
    assert "set aside" in comparison.reason


def test_a_parameter_may_be_a_pytree():
    def model(x, y):
        line = numpyro.param("line", {"intercept": 0.0, "slope": jnp.zeros(1)})
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(line["intercept"] + line["slope"] * x), obs=y)

    x, y = np.random.default_rng(0).normal(size=(2, 10))
    slope, intercept = np.polyfit(x, y, 1)
    fit = jaxem.EM(model).at({"line": {"intercept": intercept, "slope": slope[None]}}, x, y)
    comparison = compare(fit, KEY, num_samples=0)
    assert comparison.agrees, comparison
    line = comparison.map_params["line"]
    np.testing.assert_allclose([*line["slope"], line["intercept"]], [slope, intercept], atol=1e-5)


def test_a_short_run_of_the_sampler_cannot_tell():
    fit = at_optimum("two_coins")
    comparison = compare(fit, KEY, num_warmup=150, num_samples=40, num_chains=2)
    assert comparison.verdict == "cannot tell"
    assert not comparison.agrees
    assert "NUTS cannot confirm" in comparison.reason


def test_a_program_that_cannot_be_checked_is_named():
    def model(heads, tosses, num_coins):
        with numpyro.plate("rows", len(heads)):
            prob = numpyro.sample("wobble", dist.Beta(2, 2))
            numpyro.sample("heads", dist.Binomial(tosses, prob), obs=heads)

    comparison = compare(altered(at_optimum("three_coins"), model=model), KEY)
    assert comparison.verdict == "cannot tell"
    assert "site 'wobble'" in str(comparison)


def claimed(model, params, objective, *args, jacobian=False):
    """A fit worked out by hand."""
    em = SimpleNamespace(jacobian=jacobian)
    params = {name: np.asarray(value, float) for name, value in params.items()}
    return SimpleNamespace(
        em=em, model=model, args=args, kwargs={}, params=params, objective=objective, status=""
    )


def test_the_jacobian_enters_the_objective_but_not_the_posterior():
    def model(counts, total):
        shares = numpyro.sample("shares", dist.Dirichlet(jnp.full(3, 0.5)))
        with numpyro.handlers.scale(scale=2.0):
            rate = numpyro.sample("rate", dist.Exponential())
        free = numpyro.param("free", 1.0, constraint=constraints.positive)
        numpyro.sample("counts", dist.Multinomial(6, shares), obs=counts)
        numpyro.sample("total", dist.Poisson(jnp.stack([rate, free])), obs=total)

    counts, total = np.array([0, 1, 5]), np.array([3, 20])
    shares, rate = (counts + 0.5) / 7.5, 4 / 3
    objective = stats.dirichlet.logpdf(shares, [0.5] * 3) + np.log(shares).sum()
    objective += stats.multinomial.logpmf(counts, 6, shares) - 2 * rate + np.log(rate)
    objective += stats.poisson.logpmf(total, [rate, 20]).sum()
    params = {"shares": shares, "rate": rate, "free": 20}
    samples = assert_agrees(claimed(model, params, objective, counts, total, jacobian=True)).samples
    np.testing.assert_allclose(np.mean(samples["shares"], axis=0), shares, atol=0.02)
    assert np.mean(samples["rate"]) == pytest.approx(4 / 3, abs=0.1)


def test_a_prior_that_is_narrower_than_its_declared_support():
    def model(x):
        prior = dist.TransformedDistribution(dist.HalfNormal(3.0), AffineTransform(1, 1))
        mean = numpyro.sample("mean", prior)
        sd = numpyro.param("sd", 1.0, constraint=constraints.positive)
        numpyro.sample("x", dist.Normal(mean, sd), obs=x)

    def on_the_edge(sd):
        objective = stats.halfnorm.logpdf(0, 0, 3) + stats.norm.logpdf(x, 1, sd).sum()
        return claimed(model, {"mean": 1 + 1e-12, "sd": sd}, objective, x)

    x = q(30)
    best = np.sqrt(np.mean((x - 1) ** 2))
    assert np.min(assert_agrees(on_the_edge(best)).samples["mean"]) > 1
    assert compare(on_the_edge(1.1 * best), KEY, num_starts=0, num_samples=0).verdict == "disagrees"


def test_an_angle_has_no_edge():
    def model(x):
        loc = numpyro.param("loc", 0.0, constraint=constraints.circular)
        numpyro.sample("x", dist.VonMises(loc, 2.0), obs=x)

    def at(loc):
        return claimed(model, {"loc": loc}, stats.vonmises.logpdf(x, 2, loc).sum(), x)

    x = np.angle(np.exp(1j * (-3.13 + q(30) / 2)))
    comparison = assert_agrees(at(-3.13))
    assert comparison.rows[0].sd == pytest.approx(0.137, rel=0.15)
    assert np.abs(comparison.samples["loc"]).max() <= np.pi
    beyond = compare(at(np.pi), KEY, num_starts=0, num_samples=0)
    assert beyond.verdict == "disagrees"
    assert beyond.map_params["loc"] == pytest.approx(-3.13, abs=1e-4)


@jax.custom_vjp
def reverse_only(a):
    return jax.lax.stop_gradient(a)


reverse_only.defvjp(lambda a: (a, None), lambda _, slope: (slope,))


def forward_only(a):
    return jax.lax.while_loop(lambda x: x[0] < 1, lambda x: (x[0] + 1, x[1] + a), (0, 0.0))[1]


@pytest.mark.parametrize(
    ("identity", "verdict"),
    [
        (reverse_only, "disagrees"),
        (forward_only, "disagrees"),
        (lambda a: jax.lax.cond(a > 0, lambda: a, lambda: -(jnp.sqrt(-a) ** 2)), "disagrees"),
        (lambda a: reverse_only(forward_only(a)), "cannot tell"),
    ],
    ids=["custom_vjp", "while_loop", "cond", "neither mode"],
)
def test_a_slope_is_found_in_whichever_mode_has_one(identity, verdict):
    def model(x):
        numpyro.sample("x", dist.Normal(identity(numpyro.param("a", 1.0))), obs=x)

    fit = claimed(model, {"a": 1}, stats.norm.logpdf(2, 1), np.array([2.0]))
    comparison = compare(fit, KEY, num_starts=0, num_samples=0)
    assert comparison.verdict == verdict
    assert verdict == "cannot tell" or comparison.map_params["a"] == pytest.approx(2, abs=1e-4)
