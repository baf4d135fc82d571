"""Hard cases for the input: gaps, weights, shared arrays, everyday containers and mistakes."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import SVI, Trace_ELBO

import jaxem
from jaxem import models
from jaxem.models.parts import real
from support import KEY, REFUSALS, arrays, assert_names, assert_params, plain_em, q, run

COUNTS = np.array([0, 1, 0, 2, 1, 9, 12, 8, 1, 10, 0, 11])


def test_partly_missing_rows():
    x = np.column_stack([np.arange(6), [0, 2, 2, 4, np.nan, np.nan]])
    fit = run(models.incomplete_normal, x)
    assert_params(fit.params, arrays(mean=[2.5, 3.2], cov=[[35 / 12, 3.5], [3.5, 4.4]]), atol=5e-3)
    # The complete rows lie about the line 0.2 + 1.2 x.
    np.testing.assert_allclose(fit.impute("x")[:, 1], [0, 2, 2, 4, 5, 6.2], atol=5e-3)


def test_weights_are_repeated_rows():
    x, counts = np.array([0.0, 1, 5, 6]), np.array([3, 1, 0, 2])
    em = jaxem.EM(models.gaussian_mixture, init_params=arrays(mean=[0, 6]), num_starts=1)
    weighted = em.run(KEY, x, 2, "tied", row_weights=counts)
    repeated = em.run(KEY, np.repeat(x, counts), 2, "tied")

    expected = arrays(weights=[2 / 3, 1 / 3], mean=[0.25, 6], sd=np.sqrt(0.75 / 6))
    assert_params(weighted.params, expected, atol=1e-6)
    assert_params(repeated.params, expected, atol=1e-6)
    assert_params(weighted.standard_errors(), repeated.standard_errors(), rtol=1e-5)
    assert float(weighted.bic) == pytest.approx(float(repeated.bic), abs=1e-6)
    assert float(weighted.bic) == pytest.approx(4 * np.log(6) - 2 * float(weighted.log_likelihood))


@pytest.mark.parametrize("counts", [[3, 1, 2], [3, -1, 0, 2]], ids=["wrong length", "negative"])
def test_unusable_weights(counts):
    with pytest.raises(REFUSALS) as refusal:
        run(models.gaussian_mixture, np.array([0.0, 1, 5, 6]), 2, row_weights=np.array(counts))
    assert_names(refusal.value, "component|x")


def mean_of(x):
    """A model that closes over its data."""

    def model():
        mean = real("mean")
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.Normal(mean, 1.0), obs=x)

    return model


def test_a_closed_over_array_that_changes_between_runs():
    x = q(20)
    em = jaxem.EM(mean_of(x))
    assert float(em.run(KEY).params["mean"]) == pytest.approx(0, abs=1e-12)
    x += 3
    assert float(em.run(KEY).params["mean"]) == pytest.approx(3, abs=1e-12)


@pytest.mark.parametrize("em_first", [False, True])
def test_an_array_shared_with_float32_inference(em_first):
    # float32 cannot hold this mean, so a rounded copy of the array would show.
    mean = 1 + 1e-9
    model = mean_of(mean + q(20))
    svi = SVI(model, lambda: None, numpyro.optim.SGD(0.02), Trace_ELBO())
    if em_first:
        run(model)
    result = svi.run(KEY, 50, progress_bar=False)
    assert result.params["mean"].dtype == np.float32
    assert float(result.params["mean"]) == pytest.approx(mean, abs=1e-4)
    assert float(run(model).params["mean"]) == pytest.approx(mean, abs=1e-12)


def fit_counts(counts):
    return plain_em(models.poisson_mixture, 3, arrays(rate=[1, 5])).run(KEY, counts, 2)


@cache
def clean_fit():
    return fit_counts(COUNTS)


CONTAINERS = {
    "list": COUNTS.tolist(),
    "uint8": COUNTS.astype(np.uint8),
    "float": COUNTS.astype(float),
    "float32": COUNTS.astype(np.float32),
    "jax": jnp.asarray(COUNTS),
    "series": pd.Series(COUNTS, index=np.arange(len(COUNTS))[::-1]),
    "nullable": pd.Series(COUNTS, dtype="Int64"),
    "nullable with a gap": pd.Series([*COUNTS, None], dtype="Int64"),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_ordinary_containers(name):
    fit, clean = fit_counts(CONTAINERS[name]), clean_fit()
    if len(CONTAINERS[name]) == len(COUNTS):
        assert_params(fit.params, clean.params, rtol=1e-12)
    # An empty row adds nothing to the likelihood, though it may slow the steps.
    assert float(fit.history[0]) == pytest.approx(float(clean.history[0]), rel=1e-12)


@pytest.mark.parametrize("container", [np.array, np.ndarray.tolist, pd.DataFrame])
def test_tables_of_bools(container):
    answers = np.column_stack([COUNTS > 0, COUNTS > 9])
    fit = plain_em(models.latent_class, 1).run(KEY, container(answers), 1)
    np.testing.assert_allclose(fit.params["item_probs"][:, 0, 1], answers.mean(0), rtol=1e-12)


def spoiled(values, bad):
    """A copy with `bad` in rows 7 and 9."""
    values = np.array(values, dtype=np.result_type(values, np.array(bad)))
    values[[7, 9]] = bad
    return values


DESIGN = np.column_stack([np.ones(12), q(12)])
BAD_DATA = {
    "inf": (models.gaussian_mixture, (spoiled(q(12), np.inf), 2), "x", r"inf\w*|finite"),
    "negative": (models.poisson_mixture, (spoiled(COUNTS, -3), 2), "counts", "-3|negative"),
    "fraction": (models.poisson_mixture, (spoiled(COUNTS, 2.5), 2), "counts", r"2\.5|integer"),
    "too many heads": (models.coin_mixture, (spoiled(COUNTS, 15), 12, 2), "heads", "15|12"),
    "counted from 1": (
        models.latent_class,
        (spoiled(1 + COUNTS[:, None] % 3, 4), 2, 4),
        "answers",
        "4|from 0",
    ),
    "NaN covariate": (
        models.regression_mixture,
        (spoiled(DESIGN, np.nan), q(12), 2),
        "y",
        "NaN|nan|finite",
    ),
    "negative in a chain": (models.poisson_hmm, (spoiled(COUNTS, -3), 2), "counts", "-3|negative"),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_data_names_the_site_the_first_index_and_the_cause(name):
    model, args, site, cause = BAD_DATA[name]
    with pytest.raises(jaxem.DataError) as refusal:
        run(model, *args)
    assert_names(refusal.value, site, "7", cause)


def test_no_rows():
    with pytest.raises(jaxem.DataError) as refusal:
        run(models.gaussian_mixture, np.zeros(0), 2)
    assert_names(refusal.value, "x|rows")
