"""Default fits against the optimum from the parameters that made the data."""

import functools

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import generated
import jaxem
from cases import CASES
from jaxem import models
from support import KEY, Y, mixture_log_likelihood, q, run


def by_cluster(clusters):
    """The log-likelihood of normals that are each fitted to one cluster."""
    x, sizes = np.concatenate(clusters), np.array(list(map(len, clusters)))
    normals = [stats.multivariate_normal(c.mean(0), np.cov(c.T, bias=True)) for c in clusters]
    return mixture_log_likelihood(sizes / len(x), np.stack([n.logpdf(x) for n in normals], 1))


def from_truth(model, truth, *args, **kwargs):
    return jaxem.EM(model, num_starts=1, init_params=truth).run(KEY, *args, **kwargs).objective


def assert_reaches(objective, model, *args, keys=2, **kwargs):
    for key in jax.random.split(KEY, keys):
        assert jaxem.EM(model).run(key, *args, **kwargs).objective > objective - 0.01


def normal_clusters(sizes, centres, columns):
    rng = np.random.default_rng(1)
    clusters = [rng.normal(c, 1, (n, columns)) for n, c in zip(sizes, centres, strict=True)]
    return clusters, rng.permutation(np.concatenate(clusters))


@pytest.mark.parametrize(
    ("sizes", "centres", "columns"),
    [
        ((300, 200, 30), (0, 5, -5), 8),  # fewer rows than parameters
        ((20_000, 12_000, 500), (0, 5, -5), 8),  # and so on a subsample
        ((40_000, 20_000, 30), (0, 8, 25), 1),  # far from the rest
        ((40_000, 20_000, 30), (0, 24, 12), 1),  # between the rest
    ],
)
def test_a_small_cluster_is_found(sizes, centres, columns):
    clusters, x = normal_clusters(sizes, centres, columns)
    assert_reaches(by_cluster(clusters), models.gaussian_mixture, x, 3)


def test_a_small_cluster_is_found_in_batches():
    clusters, x = normal_clusters((100_000, 60_000, 40), (0, 8, 25), 1)
    batches = [(part, 3) for part in np.split(x, 4)]
    fit = jaxem.EM(models.gaussian_mixture).run_batches(KEY, batches)
    assert fit.log_likelihood > by_cluster(clusters) - 0.01


def test_rows_of_no_weight_do_not_crowd_out_the_others():
    clusters, x = normal_clusters((90, 60, 40, 15), (0, 9, 18, 27), 1)
    x, weights = np.r_[np.full((30_000, 1), 5.0), x], np.r_[np.zeros(30_000), np.ones(len(x))]
    assert_reaches(by_cluster(clusters), models.gaussian_mixture, x, 4, row_weights=weights)


def test_moves_mend_what_no_start_gets_right(monkeypatch):
    monkeypatch.setattr("jaxem.solve.seeds.FEW_CENTRES", 1000)  # merged centres would be right
    rng = np.random.default_rng(0)
    centres = 6.0 * np.indices((10, 10)).reshape(2, -1).T
    x = rng.normal(centres[rng.integers(100, size=4_000)])
    fit = jaxem.EM(models.gaussian_mixture, num_starts=4).run(KEY, x, 100, "spherical")
    best = from_truth(models.gaussian_mixture, {"mean": centres}, x, 100, "spherical")
    assert fit.objective > best - 0.01
    assert fit.starts.objective[fit.starts.sound].max(initial=-np.inf) < best - 10
    assert "none of 4 starts" in fit.message


@pytest.mark.parametrize("kind", [generated.chains_of_mixtures, generated.rare_levels])
def test_generated_problems(kind):
    problem = kind(np.random.default_rng(23))
    best = from_truth(problem.model, problem.truth, *problem.args, **problem.kwargs)
    assert_reaches(best, problem.model, *problem.args, keys=1, **problem.kwargs)


def test_effort_follows_the_agreement_of_the_starts():
    plain, rugged = run(models.gaussian_mixture, Y, 2), CASES["anaesthesia"]
    assert (len(plain.starts.objective), plain.starts.num_agreeing > 8) == (16, True)
    assert "starts" not in plain.message
    fit = run(rugged.model, *rugged.args)
    assert len(fit.starts.objective) > 16
    assert fit.log_likelihood > rugged.reference["loglik"] - 0.01


# Components with too few rows


def with_stray_rows(count, columns=4):
    """One cluster and some rows far from it, with a start that gives those a component."""
    rng = np.random.default_rng(2)
    x = np.r_[rng.normal(0, 1, (60, columns)), rng.normal(30, 1, (count, columns))]
    return x, {"mean": np.array([[0.0] * columns, [30.0] * columns])}


def fitted_from(start, model, *args, **kwargs):
    return jaxem.EM(model, num_starts=1, init_params=start).run(KEY, *args, **kwargs)


@pytest.mark.parametrize(
    ("covariance", "fewest"), [("full", 7), ("diagonal", 4), ("spherical", 3), ("tied", 1)]
)
def test_a_component_needs_rows_according_to_its_own_spread(covariance, fewest):
    x, start = with_stray_rows(fewest)
    assert fitted_from(start, models.gaussian_mixture, x, 2, covariance).converged
    for count in range(max(1, fewest - 3), fewest):
        with pytest.warns(jaxem.ConvergenceWarning, match="component 1 of 'component'"):
            fit = fitted_from(start, models.gaussian_mixture, x[: 60 + count], 2, covariance)
        assert fit.status == jaxem.Status.COLLAPSED


def proportional(x, prior=None):
    """Only its volume is a component's own, although the product is taken for all at once."""
    weights = numpyro.param("weights", np.ones(2) / 2, constraint=constraints.simplex)
    mean = numpyro.param("mean", np.zeros((2, x.shape[1])))
    if prior:
        cov = numpyro.sample("cov", prior.expand([2]).to_event(1))
    else:
        volume = numpyro.param("volume", np.ones((2, 1, 1)), constraint=constraints.positive)
        cov = volume * numpyro.param(
            "shape", np.eye(x.shape[1]), constraint=constraints.positive_definite
        )
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights))
        numpyro.sample("x", dist.MultivariateNormal(mean[z], cov[z]), obs=x)


@pytest.mark.parametrize("prior", [None, dist.InverseWishart(8.0, np.eye(4))])
def test_a_shared_shape_or_a_prior_supports_a_small_component(prior):
    x, start = with_stray_rows(3)
    fit = fitted_from(start, functools.partial(proportional, prior=prior), x)
    assert fit.converged
    assert fit.params["weights"][1] == pytest.approx(3 / 63)


def test_light_rows_still_count_as_rows():
    weights = np.repeat([1, 0.005], 200) / 201
    fit = run(models.gaussian_mixture, Y, 2, row_weights=weights)
    assert fit.converged
    np.testing.assert_allclose(np.sort(fit.params["mean"]), [0, 8], atol=1e-3)


def test_heavy_rows_are_no_more_support_than_light_ones():
    x, start = with_stray_rows(5)
    weights = np.r_[np.ones(60), np.full(5, 30)]
    with pytest.warns(jaxem.ConvergenceWarning, match="onto 5 rows"):
        fitted_from(start, models.gaussian_mixture, x, 2, row_weights=weights)


def test_a_small_component_of_binned_data_is_supported_by_all_its_bins():
    centres = np.arange(-4, 6.1, 0.75)
    counts = np.rint(9000 * stats.norm.pdf(centres) + 500 * stats.norm.pdf(centres, 1, 1.6))
    assert run(models.gaussian_mixture, centres, 2, row_weights=counts).converged


def test_a_degenerate_maximum_is_set_aside_and_said_to_be():
    x = np.r_[q(100) - 3, q(100) + 3]
    start = {"mean": [0.0, 7.0], "sd": [3.0, 1e-3]}
    fit = jaxem.EM(models.gaussian_mixture, init_params=start).run(
        KEY, np.r_[x, np.full(9, 7.0)], 2
    )
    assert fit.converged
    assert fit.params["sd"].min() > 0.5
    assert "degenerate" in fit.message


def test_many_components_on_iris_are_all_supported():
    (x, _) = CASES["iris_k3"].args
    fit = run(models.gaussian_mixture, x, 8)
    assert fit.params["weights"].min() * len(x) > 6.5
    assert np.linalg.eigvals(np.linalg.solve(np.cov(x.T), fit.params["cov"])).real.min() > 1e-6


def test_a_singular_direction_is_seen_whichever_columns_it_joins():
    """The last column is a small difference of the others, so its own variance sets no scale."""
    u = np.random.default_rng(0).normal(size=(50, 2))
    x = np.c_[u[:, 0], u[:, 0] + 0.01 * u[:, 1], u[:, 1]]
    with pytest.warns(jaxem.ConvergenceWarning, match="collapsed"):
        assert run(models.incomplete_normal, x).status == jaxem.Status.COLLAPSED


def two_sites(weights, mean, spread, x):
    z = numpyro.sample("z", dist.Categorical(weights))
    for column in range(2):
        numpyro.sample(
            f"x{column}", dist.Normal(mean[z, column], spread[z, column]), obs=x[:, column]
        )


def mixture_distribution(weights, mean, spread, x):
    parts = [dist.Normal(mean[k, 0], spread[k, 0]) for k in range(2)]
    numpyro.sample("x", dist.MixtureGeneral(dist.Categorical(weights), parts), obs=x[:, 0])


def weibull(weights, mean, spread, x):
    z = numpyro.sample("z", dist.Categorical(weights))
    numpyro.sample("x", dist.Weibull(5 + mean[z, 0], 9 * spread[z, 0]), obs=5 + x[:, 0])


@pytest.mark.parametrize("sites", [two_sites, mixture_distribution, weibull])
def test_two_rows_support_no_spread_however_it_is_written(sites):
    def model(x):
        weights = numpyro.param("weights", np.ones(2) / 2, constraint=constraints.simplex)
        mean = numpyro.param("mean", np.zeros((2, 2)))
        spread = numpyro.param("spread", np.ones((2, 2)), constraint=constraints.positive)
        with numpyro.plate("rows", len(x)):
            sites(weights, mean, spread, x)

    x, start = with_stray_rows(3, columns=2)
    assert fitted_from(start, model, x).converged
    with pytest.warns(jaxem.ConvergenceWarning, match="onto 2 rows"):
        assert fitted_from(start, model, x[:-1]).status == jaxem.Status.COLLAPSED


def test_a_column_that_a_component_sees_twice_supports_no_variance():
    x, start = with_stray_rows(20, columns=2)
    x[63:, 1] = np.nan
    assert fitted_from(start, models.gaussian_mixture, x, 2, "diagonal").converged
    x[62, 1] = np.nan
    with pytest.warns(jaxem.ConvergenceWarning, match="onto 2 rows"):
        fitted_from(start, models.gaussian_mixture, x, 2, "diagonal")
