"""The ready-made programs simulate what their parameters say, and trace without concrete data."""

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer import Predictive

from jaxem import models
from support import KEY, Y, arrays, run

N = 4000
ONES = np.ones((N, 1))
WEIGHTS = [0.25, 0.75]
# This chain starts in its stationary distribution, which is WEIGHTS.
CHAIN = {"initial": WEIGHTS, "transition": [[0.4, 0.6], [0.2, 0.8]]}
MEANS, COV = [[0, 2], [2, 0]], [[1, 0.5], [0.5, 1]]
YES_OR_NO = [[0.9, 0.1], [0.1, 0.9]]

# A call with its data left open, the parameters, the observed site, its shape and its mean.
SIMULATIONS = {
    "coin_mixture": (
        lambda data, shape: models.coin_mixture(data, 4, 2, shape=shape),
        arrays(weights=WEIGHTS, prob=[0.1, 0.9]),
        ("heads", (N,), 2.8),
    ),
    "poisson_mixture": (
        lambda data, shape: models.poisson_mixture(data, 2, shape=shape),
        arrays(weights=WEIGHTS, rate=[1, 3]),
        ("counts", (N,), 2.5),
    ),
    "zero_inflated_poisson": (
        lambda data, shape: models.zero_inflated_poisson(ONES, data),
        arrays(zero_coef=[np.log(1 / 3)], count_coef=[np.log(2)]),
        ("counts", (N,), 1.5),
    ),
    "gaussian_mixture": (
        lambda data, shape: models.gaussian_mixture(data, 2, shape=shape),
        arrays(weights=WEIGHTS, mean=MEANS, cov=[COV, COV]),
        ("x", (N, 2), [1.5, 0.5]),
    ),
    "regression_mixture": (
        lambda data, shape: models.regression_mixture(ONES, data, 2),
        arrays(weights=WEIGHTS, coef=[[0], [2]], sd=[1, 1]),
        ("y", (N,), 1.5),
    ),
    "incomplete_normal": (
        lambda data, shape: models.incomplete_normal(data, shape=shape),
        arrays(mean=[1, 2], cov=COV),
        ("x", (N, 2), [1, 2]),
    ),
    "latent_class": (
        lambda data, shape: models.latent_class(data, 2, shape=shape),
        arrays(weights=WEIGHTS, item_probs=[YES_OR_NO, YES_OR_NO[::-1]]),
        ("answers", (N, 2), [0.7, 0.3]),
    ),
    "dawid_skene": (
        lambda data, shape: models.dawid_skene(np.arange(N), np.zeros(N, int), data, N, 1, 2),
        arrays(weights=WEIGHTS, confusion=[YES_OR_NO]),
        ("rating", (N,), 0.7),
    ),
    "gaussian_hmm": (
        lambda data, shape: models.gaussian_hmm(data, 2, "diagonal", shape=shape),
        arrays(**CHAIN, mean=MEANS, sd=np.ones((2, 2))),
        ("x", (N, 2), [1.5, 0.5]),
    ),
    "poisson_hmm": (
        lambda data, shape: models.poisson_hmm(data, 2, shape=shape),
        arrays(**CHAIN, rate=[1, 3]),
        ("counts", (N,), 2.5),
    ),
    "categorical_hmm": (
        lambda data, shape: models.categorical_hmm(data, 2, 2, shape=shape),
        arrays(**CHAIN, emission=YES_OR_NO),
        ("symbols", (N,), 0.7),
    ),
}


@pytest.mark.parametrize("name", models.__all__)
def test_simulated_data_has_the_right_mean_and_can_be_observed_under_jit(name):
    model, params, (site, shape, mean) = SIMULATIONS[name]

    @jax.jit
    def simulate(params):
        data = Predictive(model, params=params, num_samples=1)(KEY, None, shape)[site][0]
        sites = handlers.trace(handlers.seed(model, 0)).get_trace(data, None)
        assert sites[site]["is_observed"]
        assert {key for key in sites if sites[key]["type"] == "param"} == params.keys()
        return data

    data = np.asarray(simulate(params))
    assert data.shape == shape
    np.testing.assert_allclose(data.mean(0), mean, atol=0.1)


def test_fitted_parameters_simulate():
    fit = run(models.gaussian_mixture, Y, 2)
    predictive = Predictive(models.gaussian_mixture, params=fit.params, num_samples=2)
    x = np.asarray(predictive(KEY, None, 2, shape=(N,))["x"])
    np.testing.assert_allclose([x.mean(), x.std()], [Y.mean(), Y.std()], atol=0.2)


@pytest.mark.parametrize(
    ("args", "remedy"),
    [((None, 2), "shape="), ((Y, 2, "diag"), "'diagonal'"), ((np.ones((4, 2, 2)), 2), "vector")],
)
def test_mistaken_calls_say_what_is_wanted(args, remedy):
    with pytest.raises(ValueError, match=remedy):
        models.gaussian_mixture(*args)
