"""Programs whose meaning is easy to mistake: what is data, what is a prior, what is latent."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.example_libraries import stax
from numpyro import handlers, plate, sample
from scipy import special, stats

import jaxem
from jaxem.models.parts import positive, real
from support import KEY

X = np.random.default_rng(0).normal(size=(6, 2))
Y = np.array([0.1, 1.2, -0.3, 2.0, 0.7, 1.5])


def once(model):
    return jaxem.EM(model, num_starts=1)


def test_the_weights_of_a_module_are_fitted():
    def model(x, y):
        network = numpyro.module("network", stax.Dense(1), x.shape)
        with plate("rows", len(y)):
            sample("y", dist.Normal(network(x)[:, 0], 1), obs=y)

    weights, bias = once(model).run(KEY, X, Y).params["network$params"]
    expected = np.linalg.lstsq(np.column_stack([X, np.ones(6)]), Y)[0]
    np.testing.assert_allclose(np.append(weights, bias), expected, atol=1e-8)


def test_a_factor_on_the_data_of_each_batch_counts_for_each():
    def model(deaths, censored):
        rate = positive("rate")
        with plate("rows", len(deaths)):
            sample("deaths", dist.Exponential(rate), obs=deaths)
        numpyro.factor("survivors", -rate * censored.sum())

    fit = once(model).run_batches(KEY, [(abs(Y), np.array([3.0])), (abs(Y), np.array([9.0]))])
    rate = 12 / (2 * abs(Y).sum() + 12)
    assert fit.params["rate"] == pytest.approx(rate, rel=1e-5)
    assert fit.objective == fit.log_likelihood


@pytest.mark.parametrize("precision", [4.0, np.array([4.0, 1.0])])
def test_the_prior_of_a_conditioned_site_is_not_likelihood(precision):
    def model(x):
        with plate("columns", 2):
            sd = sample("precision", dist.Gamma(2.0, 1.0)) ** -0.5
            with plate("rows", len(x)):
                sample("x", dist.Normal(real("mean"), sd), obs=x)

    fit = once(handlers.condition(model, {"precision": precision})).at({"mean": 0.0}, X)
    assert fit.log_likelihood == pytest.approx(stats.norm(0, precision**-0.5).logpdf(X).sum())
    assert fit.sample_size == len(X)


def test_a_comparison_does_not_hide_a_missing_covariate():
    def model(x, y):
        with plate("rows", len(y)):
            sample("y", dist.Normal(jnp.where(x > 0, real("high"), real("low")), 1), obs=y)

    with pytest.raises(jaxem.DataError, match=r"'y', at index 1.*NaN"):
        once(model).explain(np.array([1, np.nan, -1, 2, 3, 4]), Y)


def test_ordinal_answers_with_gaps():
    def model(y):
        with plate("rows", len(y)):
            sample("y", dist.OrderedLogistic(real("level"), jnp.array([-1.0, 1.0])), obs=y)

    probs = np.diff([0, *special.expit([-1, 1]), 1])
    fit = once(model).at({"level": 0.0}, [0, 1, None, 2])
    assert fit.log_likelihood == pytest.approx(np.log(probs).sum())


def test_a_gap_with_no_mean_is_not_imputed():
    def model(y):
        with plate("rows", len(y)):
            sample("y", dist.Cauchy(real("loc"), 1), obs=y)

    with pytest.raises(jaxem.DataError, match="no finite posterior mean"):
        once(model).at({"loc": 0.0}, [0.0, None]).impute("y")


@pytest.mark.parametrize("kink", ["likelihood", "prior", "support"])
def test_a_stop_at_a_kink_that_may_hide_a_gain_is_not_convergence(kink):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 4)) + rng.normal(size=(40, 1))

    def model(x, y):
        lasso = dist.Laplace(jnp.zeros(4), 0.1).to_event(1)
        coef = sample("coef", lasso) if kink == "prior" else real("coef", 4)
        noise = {
            "likelihood": dist.Laplace(x @ coef, 1),
            "prior": dist.Normal(x @ coef, 1),
            "support": dist.Uniform(-50, 50 * positive("bound")),
        }
        with plate("rows", len(y)):
            sample("y", noise[kink], obs=y)

    with pytest.warns(jaxem.ConvergenceWarning):
        fit = once(model).run(KEY, x, 2 * x[:, 0] + rng.normal(size=40))
    assert fit.status == jaxem.Status.STALLED
