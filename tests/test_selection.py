"""Choosing a model: by a criterion, and by the likelihood ratio test and its simulated data."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import stats

import jaxem
from datasets import matrix, reference
from jaxem import models
from jaxem.checking.simulation import Simulator, with_rows_repeated
from support import KEY, q

EM = partial(jaxem.EM, progress_bar=False)


def test_old_faithful_has_three_components_with_a_shared_covariance():
    candidates = {
        (covariance, size): EM(
            partial(models.gaussian_mixture, num_components=size, covariance=covariance)
        )
        for covariance, size in [("full", 2), ("tied", 3), ("tied", 4)]
    }
    found = jaxem.select(candidates, KEY, matrix("faithful"))
    right = {
        (row["covariance"], row["K"]): row["bic"] for row in reference("faithful_bic")["table"]
    }
    assert found.best == ("tied", 3) == min(right, key=right.get)
    assert list(found.scores) == sorted(candidates, key=right.get)
    assert found.scores == pytest.approx({name: right[name] for name in candidates}, abs=1e-3)


def regression(design, y, size):
    coef = numpyro.param("coef", jnp.zeros(size))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(design[:, :size] @ coef, 1.0), obs=y)


DESIGN = np.column_stack([np.ones(40), np.tile([-1.0, 1.0], 20)])
Y = np.repeat(q(20), 2) + 0.25 * DESIGN[:, 1]
Y[:2] = np.nan
FLAT, SLOPED = (EM(partial(regression, size=size), num_starts=1) for size in (1, 2))
GAIN = 38 * 0.25**2


def test_the_criterion_decides():
    # The slope gains between AIC's penalty of 2 and BIC's of log 38.
    candidates = {"flat": FLAT, "sloped": SLOPED}
    assert jaxem.select(candidates, KEY, DESIGN, y=Y).best == "flat"
    by_aic = jaxem.select(candidates, KEY, DESIGN, Y, criterion="aic")
    assert by_aic.best == "sloped"
    assert by_aic.scores["flat"] - by_aic.scores["sloped"] == pytest.approx(GAIN - 2)
    with pytest.raises(ValueError, match="criterion"):
        jaxem.select(candidates, KEY, DESIGN, Y, criterion="dic")


def test_failed_candidates_come_last_and_never_win():
    def refused(design, y):
        with numpyro.plate("rows", len(y), subsample_size=5):
            numpyro.sample("y", dist.Normal(), obs=y)

    hurried = EM(SLOPED.model, num_starts=1, max_steps=1)
    candidates = {"refused": refused, "hurried": hurried, "flat": FLAT}
    with pytest.warns(jaxem.ConvergenceWarning, match="'refused'|'hurried'"):
        found = jaxem.select(candidates, KEY, DESIGN, Y, criterion="aic")
    assert found.fits["hurried"].aic < found.fits["flat"].aic
    assert found.best == "flat"
    assert [line.split()[0] for line in str(found).splitlines()[1:]] == [
        "flat",
        "refused",
        "hurried",
    ]
    with pytest.raises(jaxem.ModelError, match="subsample_size"):
        jaxem.select({"refused": refused}, KEY, DESIGN, Y)


@cache
def regressions():
    return FLAT.run(KEY, DESIGN, Y), SLOPED.run(KEY, DESIGN, Y)


def test_the_ratio_for_one_coefficient_is_chi_squared():
    test = jaxem.likelihood_ratio_test(*regressions(), KEY, num_replicates=199)
    assert test.statistic == pytest.approx(GAIN)
    assert (test.num_failed, len(test.null_statistics)) == (0, 199)
    assert stats.kstest(np.asarray(test.null_statistics), stats.chi2(1).cdf).pvalue > 0.01
    assert test.p_value == pytest.approx(stats.chi2(1).sf(GAIN), abs=0.06)


def test_fits_in_the_wrong_order_or_to_other_data_are_refused():
    null, full = regressions()
    with pytest.raises(ValueError, match="smaller model first"):
        jaxem.likelihood_ratio_test(full, null, KEY)
    with pytest.raises(jaxem.DataError, match="same data"):
        jaxem.likelihood_ratio_test(null, SLOPED.run(KEY, DESIGN, Y + 1), KEY)


def simulated(fit):
    with jax.enable_x64(True):
        keys = jax.random.split(KEY, 20)
        return Simulator(fit, keys)(keys)


def test_simulation_keeps_covariates_and_gaps():
    fit = SLOPED.at({"coef": np.array([1.0, 5.0])}, DESIGN, Y)
    ((position, y),) = simulated(fit).items()
    assert position == 1
    assert (np.isnan(y) == np.isnan(Y)).all()
    assert stats.kstest((y - DESIGN @ [1, 5])[:, 2:].ravel(), "norm").pvalue > 0.01


def test_simulated_chains_follow_their_transitions_and_keep_their_padding():
    transition = np.array([[0.9, 0.1], [0.3, 0.7]])
    params = {"initial": np.array([1.0, 0]), "transition": transition, "rate": np.array([1.0, 99])}
    counts, lengths = np.ones((2, 100), int), np.array([100, 30])
    counts[1, 30:] = -7
    (drawn,) = simulated(EM(models.poisson_hmm).at(params, counts, 2, lengths=lengths)).values()
    assert (drawn[:, 1, 30:] == -7).all()
    high = drawn[:, 0] > 30
    assert not high[:, 0].any()
    rates = [high[:, 1:][high[:, :-1] == state].mean() for state in (0, 1)]
    np.testing.assert_allclose(rates, transition[:, 1], atol=0.05)


def test_counted_rows_are_repeated():
    params = {"weights": np.array([0.5, 0.5]), "rate": np.array([1.0, 3.0])}
    at = partial(EM(models.poisson_mixture).at, params, np.arange(3), 2)
    repeated = with_rows_repeated(at(row_weights=np.array([2.0, 0.0, 3.0])))
    np.testing.assert_array_equal(repeated.args[0], [0, 0, 2, 2, 2])
    with pytest.raises(jaxem.ModelError, match="frequency weights"):
        with_rows_repeated(at(row_weights=np.array([2.0, 0.5, 3.0])))


@pytest.mark.parametrize(
    ("observe", "cause"),
    [
        (lambda y: (jnp.roll(y, 1), y, True), "reads the observed data"),
        (lambda y: (0.0, y, y > 0), "reads the observed data"),
        (lambda y: (0.0, jnp.exp(y), True), "not entries of one argument"),
    ],
    ids=["lagged", "censored", "transformed"],
)
def test_what_cannot_be_simulated_is_refused(observe, cause):
    def model(y):
        offset, value, mask = observe(y)
        mean = numpyro.param("mean", 0.0)
        with numpyro.plate("rows", len(y)), handlers.mask(mask=mask):
            numpyro.sample("y", dist.Normal(mean + offset), obs=value)

    with pytest.raises(jaxem.ModelError, match=f"'y'.*{cause}"):
        simulated(EM(model).at({"mean": 0.0}, q(40)))
