"""A status holds, and its message gives the remedy that fits the cause."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import jaxem
from jaxem import Status, models
from support import KEY, q


def ended(match, model, *args, **options):
    with pytest.warns(jaxem.ConvergenceWarning, match=match):
        return jaxem.EM(model, **options).run(KEY, *args).status


def counted_by_a_factor(concentration, x):
    p = numpyro.sample("p", dist.Dirichlet(concentration))
    numpyro.factor("x", jnp.log(p)[x].sum())


def test_a_pole_at_an_edge_is_no_optimum():
    x = np.array([0, 2, 2, 0, 0])
    assert ended("unbounded.*'p'", counted_by_a_factor, np.full(3, 0.5), x) == Status.COLLAPSED
    fit = jaxem.EM(counted_by_a_factor).run(KEY, np.ones(3), x)
    np.testing.assert_allclose(fit.params["p"], [0.6, 0, 0.4], atol=1e-6)


def test_digits_that_float32_loses_are_not_vouched_for():
    counts = np.random.default_rng(0).poisson(np.repeat([1.0, 1.01], 100) * 3e5)
    model = models.poisson_mixture
    assert ended("float32", model, counts, 2, dtype=np.float32) == Status.STALLED
    assert jaxem.EM(model).run(KEY, counts, 2).converged
    assert jaxem.EM(model, dtype=np.float32).run(KEY, counts % 2 * 40 + counts % 7, 2).converged


def test_a_stall_at_the_end_of_a_support_names_the_site():
    def model(x):
        high = numpyro.param("high", 9.0, constraint=constraints.positive)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.Uniform(0, high), obs=x)

    assert ended("support of 'x'", model, np.linspace(0.1, 3, 20)) == Status.STALLED


def test_a_stall_at_a_kink_names_the_parameter():
    def model(design, y):
        coef = numpyro.param("coef", jnp.zeros(2))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Laplace(design @ coef), obs=y)

    rng = np.random.default_rng(0)
    design = np.c_[np.ones(40), rng.normal(3, 1, 40)]
    assert ended("kink in 'coef'", model, design, rng.laplace(design @ [1, 2])) == Status.STALLED


def test_slow_plain_em_is_told_to_accelerate():
    x, start = np.r_[q(200), 1.5 + q(100)], {"mean": [-1.0, 1.0]}
    options = {"init_params": start, "num_starts": 1, "accelerate": False, "max_steps": 50}
    assert ended("accelerate", models.gaussian_mixture, x, 2, **options) == Status.OUT_OF_STEPS


def test_a_coefficient_on_a_plateau_is_brought_back():
    """Its slope is 1e-13, but grows with every step."""
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(400), np.arange(400) < 60]
    probs = np.array([[0.15] * 6, [0.85] * 6])
    answers = 1 * (rng.random((400, 6)) < probs[rng.integers(2, size=400)])
    near = {"item_probs": np.stack([1 - probs.T, probs.T], -1)}
    far = near | {"class_coef": [[0.0, -30.0]]}
    best, fit = (
        jaxem.EM(models.latent_class, init_params=start, num_starts=1).run(
            KEY, answers, 2, design=design
        )
        for start in (near, far)
    )
    assert fit.objective == pytest.approx(best.objective, abs=1e-6)


def polynomial(design, y):
    coef = numpyro.param("coef", jnp.zeros(design.shape[1]))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(design @ coef, 1.0), obs=y)


@pytest.mark.parametrize(("degree", "dtype"), [(2, np.float32), (4, np.float64)])
def test_powers_of_a_year_beyond_the_precision_are_refused(degree, dtype, capsys):
    year = np.repeat(np.arange(2018.0, 2023), 20)
    y = np.repeat([0, 2, -1, 1.5, 0], 20) + np.tile(q(20), 5)
    em = jaxem.EM(polynomial, dtype=dtype)
    with pytest.warns(jaxem.ConvergenceWarning, match="Centre them"):
        fit = em.run(KEY, np.vander(year, degree + 1), y)
    with pytest.raises(jaxem.ModelError, match="Centre them"):
        _ = fit.bic
    fit.print_summary()
    assert "cannot be counted" in capsys.readouterr().out
    # Columns that are exactly dependent hide nothing.
    centred = np.vander(year - 2020, degree + 1)
    fit = em.run(KEY, np.c_[centred, centred.sum(1) / 3], y)
    assert fit.converged
    assert fit.num_params == degree + 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("levels", [2, 3, 7])
def test_a_dummy_for_every_level_beside_a_constant_hides_nothing(levels, dtype):
    rng = np.random.default_rng(levels)
    design = np.c_[np.ones(3000), np.eye(levels)[rng.integers(levels, size=3000)]]
    fit = jaxem.EM(polynomial, dtype=dtype).run(KEY, design, rng.normal(size=3000))
    assert fit.converged
    assert fit.num_params == levels


def spiked(x, constraint, row_weights=1.0):
    weights = numpyro.param("weights", jnp.array([0.9, 0.1]), constraint=constraints.simplex)
    mean = numpyro.param("mean", jnp.array([0.0, 9.0]))
    sd = numpyro.param("sd", jnp.ones(2), constraint=constraint)
    with numpyro.plate("rows", len(x)), numpyro.handlers.scale(scale=row_weights):
        z = numpyro.sample("z", dist.Categorical(weights))
        numpyro.sample("x", dist.Normal(mean[z], sd[z]), obs=x)


def test_repeated_rows_support_a_component_as_their_weights_do():
    for far, status in ([9, 9.2], Status.COLLAPSED), ([9, 9.1, 9.2], Status.CONVERGED):
        x, counts = np.r_[q(50), far], np.r_[[1] * 50, [4] * len(far)]
        for data, weights in (x, counts), (np.repeat(x, counts), 1.0):

            def fit(data, weights):
                return jaxem.EM(spiked, num_starts=1).run(KEY, data, constraints.positive, weights)

            with warnings.catch_warnings(action="ignore"):
                assert fit(data, weights).status == status
        assert jax.jit(fit)(data, weights).status == status


def test_only_a_bound_above_zero_holds_a_spread_open():
    x = np.r_[q(50), 9, 9.2]
    assert ended("2 rows", spiked, x, constraints.interval(0, 5), num_starts=1) == Status.COLLAPSED
    assert jaxem.EM(spiked, num_starts=1).run(KEY, x, constraints.interval(0.01, 5)).converged
