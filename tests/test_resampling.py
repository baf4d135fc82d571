"""The bootstrap, against errors that are known in closed form."""

import warnings
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest

import jaxem
from jaxem import models
from jaxem.checking import replicates, resampling
from support import KEY, compilations, q

EM = jaxem.EM(
    models.gaussian_mixture,
    init_params={"mean": np.array([0.0, 6.0])},
    num_starts=1,
    progress_bar=False,
)
# The clusters lie far apart, so each one's estimates are those of a plain sample.
APART = np.concatenate([q(20), 12 + 2 * q(13)])


def fitted(x, weights=1.0):
    """Every fit here has the same shapes, and so the same compiled code."""
    return EM.run(KEY, x, 2, row_weights=weights * np.ones(33))


@cache
def of_counted_rows():
    fit = fitted(APART, np.repeat([10, 20], [20, 13]))
    return fit, jaxem.bootstrap(fit, KEY, num_replicates=2001)


def test_errors_are_those_of_the_repeated_rows():
    _, found = of_counted_rows()
    errors, sizes = found.standard_errors(), np.array([200, 260])
    spreads = np.array([q(20).std(), 2 * q(13).std()])
    assert found.num_failed == 0
    assert found.samples["mean"].shape == (2001, 2)
    assert errors["mean"].dtype == np.float64
    np.testing.assert_allclose(errors["mean"], spreads / np.sqrt(sizes), rtol=0.05)
    np.testing.assert_allclose(errors["weights"], np.sqrt(sizes.prod() / 460**3), rtol=0.05)


def test_intervals_of_a_mean_are_nearly_normal():
    _, found = of_counted_rows()
    error = q(20).std() / np.sqrt(200)
    for level, reach in ((0.95, 1.96), (0.5, 0.674)):
        limits = found.intervals(level)["mean"][:, 0]
        np.testing.assert_allclose(limits / error, [-reach, reach], atol=0.15)
    with pytest.raises(ValueError, match="level"):
        found.intervals(95)


def test_another_fit_compiles_nothing_and_the_key_decides():
    of_counted_rows()
    fit = fitted(APART + 0.5, 3)
    with compilations() as names:
        first = jaxem.bootstrap(fit, KEY, num_replicates=30).samples["mean"]
    assert names == []
    np.testing.assert_array_equal(
        first, jaxem.bootstrap(fit, KEY, num_replicates=30).samples["mean"]
    )
    other = jaxem.bootstrap(fit, jax.random.key(1), num_replicates=30).samples["mean"]
    assert (first != other).any()


def test_large_data_are_fitted_in_turn_to_the_same_answer(monkeypatch):
    fit, together = of_counted_rows()
    monkeypatch.setattr(replicates, "SMALL", 0)
    in_turn = jaxem.bootstrap(fit, KEY, num_replicates=5)
    np.testing.assert_allclose(in_turn.samples["sd"], together.samples["sd"][:5], rtol=1e-6)


def test_failed_replicates_are_counted_and_left_out():
    fit = fitted(np.concatenate([q(30), [5, 6, 7]]))
    with pytest.warns(jaxem.ConvergenceWarning, match="of 200 replicates failed.*collapsed"):
        found = jaxem.bootstrap(fit, KEY)
    # A quarter of the resamples hold just one of the three outliers, and some hold none.
    assert 30 < found.failures[jaxem.Status.COLLAPSED] < 100
    assert len(found.samples["sd"]) == 200 - found.num_failed
    assert found.samples["sd"].min() > 0.01
    assert f"{found.num_failed} of 200" in str(found)


def test_no_converged_replicate_gives_nan():
    fit, _ = of_counted_rows()
    hurried = replace(fit, em=replace(EM, max_steps=1))
    with pytest.warns(jaxem.ConvergenceWarning, match="20 of 20"):
        found = jaxem.bootstrap(hurried, KEY, num_replicates=20)
    assert np.isnan(found.standard_errors()["mean"]).all()
    assert np.isnan(found.intervals()["mean"]).all()


def test_switched_labels_are_put_back():
    fit, found = of_counted_rows()
    odd = (np.arange(2001) % 2 == 1)[:, None]
    switched = {name: np.where(odd, x[:, ::-1], x) for name, x in found.samples.items()}
    for name, values in resampling._relabelled(fit, switched).items():
        np.testing.assert_array_equal(values, found.samples[name])


def test_a_single_unit_is_refused():
    fit = fitted(APART)
    lone = EM.at(fit.params, APART, 2, row_weights=np.eye(33)[0])
    with pytest.raises(jaxem.DataError, match=r"single independent unit.*component"):
        jaxem.bootstrap(replace(lone, em=replace(EM, tol=0)), KEY)


def test_a_collapsed_fit_is_refused():
    with warnings.catch_warnings(action="ignore", category=jaxem.ConvergenceWarning):
        fit = fitted(np.concatenate([q(30), [9, 9, 9]]))
    with pytest.raises(ValueError, match=r"converged fit.*collapsed"):
        jaxem.bootstrap(fit, KEY)
