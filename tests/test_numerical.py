"""Densities with no closed form, where a careless optimiser returns a plausible wrong number."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import stats

import jaxem
from jaxem import models
from jaxem.models.parts import positive, real, simplex
from jaxem.program import alignment, graph, jaxprs
from jaxem.support import linalg
from support import KEY, Y_SD, Y, maximum, mixture_log_likelihood, plain_em, q, run


def student_mixture(x):
    weights, loc = simplex("weights", 2), real("loc", 2)
    scale, df = positive("scale", 2), positive("df", 2)
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights))
        numpyro.sample("x", dist.StudentT(df[z], loc[z], scale[z]), obs=x)


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (1e9, 1), (0, 1e8)])
def test_degrees_of_freedom_that_run_off_to_infinity_give_the_normal_fit(shift, unit):
    fit = run(student_mixture, shift + unit * Y)
    normal = mixture_log_likelihood([0.5, 0.5], stats.norm.logpdf(Y[:, None], [0, 8], Y_SD))
    assert fit.log_likelihood + len(Y) * np.log(unit) == pytest.approx(normal, abs=1e-3)


def test_a_collapse_is_seen_in_any_continuous_density():
    em = jaxem.EM(student_mixture, num_starts=1, init_params={"loc": [0.0, 5.0]})
    with pytest.warns(jaxem.ConvergenceWarning, match="component"):
        fit = em.run(KEY, np.concatenate([q(380), np.full(20, 5.0)]))
    assert fit.status == jaxem.Status.COLLAPSED


def test_a_density_with_a_kink_and_no_curvature():
    def model(x):
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.Laplace(real("loc"), positive("scale")), obs=x)

    x = 50 + np.random.default_rng(0).exponential(size=101)
    fit = jaxem.EM(model, num_starts=1).run(KEY, x)
    assert fit.params["loc"] == pytest.approx(np.median(x), abs=1e-6)
    assert fit.params["scale"] == pytest.approx(abs(x - np.median(x)).mean(), rel=1e-4)


def test_a_link_keeps_its_own_derivative_rule():
    """The plain derivative of softplus is wrong at exactly 0, where this fit starts."""

    def model(x, y):
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Poisson(jax.nn.softplus(real("slope") * x)), obs=y)

    x = np.linspace(-1, 2, 60)
    y = np.random.default_rng(0).poisson(np.logaddexp(0, 3 * x))
    best = maximum(lambda b: stats.poisson.logpmf(y, np.logaddexp(0, b * x)).sum(), [1.0])
    assert jaxem.EM(model, num_starts=1).run(KEY, x, y).log_likelihood == pytest.approx(best)


@pytest.mark.parametrize(
    "name",
    [
        "BetaBinomial",
        "BetaProportion",
        "Cauchy",
        "Gumbel",
        "Kumaraswamy",
        "Logistic",
        "NegativeBinomial2",
        "Pareto",
        "StudentT",
        "TruncatedNormal",
        "Weibull",
        "ZeroInflatedPoisson",
    ],
)
def test_this_version_of_jax_computes_densities_from_known_operations(name):
    (rows,) = graph.placeholders([jax.ShapeDtypeStruct((7,), np.float32)])
    log_prob = jaxprs.derive(lambda a: getattr(dist, name)(a, a).log_prob(a), rows)
    assert alignment.arrivals(log_prob, 0) == {(rows, 0)}


def test_a_single_symmetric_start_warns_of_its_saddle():
    with pytest.warns(jaxem.ConvergenceWarning, match="saddle"):
        jaxem.EM(models.gaussian_mixture, num_starts=1).run(KEY, Y, 2)


def test_a_substituted_numpy_array_is_fixed():
    model = handlers.substitute(models.gaussian_mixture, {"sd": np.array([1.0, 2.0])})
    fit = jaxem.EM(model).at({"weights": [0.5, 0.5], "mean": [0, 8]}, Y, 2)
    expected = mixture_log_likelihood([0.5, 0.5], stats.norm.logpdf(Y[:, None], [0, 8], [1, 2]))
    assert (fit.log_likelihood, fit.num_params) == (pytest.approx(expected), 3)


def test_many_large_covariances():
    """Large enough that jaxlib would split the factorisations over threads, and hang."""
    rng = np.random.default_rng(0)
    means = 10 * rng.normal(size=(8, 32))
    x = means.repeat(100, axis=0) + rng.normal(size=(800, 32))
    fit = plain_em(models.gaussian_mixture, 20, {"mean": means}).run(KEY, x, 8)
    np.testing.assert_allclose(fit.params["cov"][3], np.cov(x[300:400].T, ddof=0), atol=1e-10)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("transpose_a", [True, False])
def test_factorisations_and_their_slopes_match_jax(lower, transpose_a):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 4, 4))
    options = {"left_side": lower, "lower": lower, "transpose_a": transpose_a}

    def slope(cholesky, solve):
        def function(a):
            root = cholesky(a @ a.mT + jnp.eye(4))
            return solve(root if lower else root.mT, b, unit_diagonal=False, **options)

        return jax.jit(lambda: jax.jvp(function, (a,), (b,)))()

    with jax.enable_x64(True):
        ours = slope(linalg.cholesky, linalg.triangular_solve)
        theirs = slope(jnp.linalg.cholesky, jax.lax.linalg.triangular_solve)
        np.testing.assert_allclose(ours, theirs, atol=1e-12)
