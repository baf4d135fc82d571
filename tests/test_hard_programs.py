"""Hard cases for reading a program: each looks like a simpler one, whose answer would be wrong."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.distributions import constraints
from scipy import linalg, stats

import brute
import jaxem
from jaxem.models import gaussian_mixture, latent_class
from jaxem.models.parts import positive, real, simplex
from support import (
    KEY,
    Y,
    arrays,
    assert_names,
    assert_never_falls,
    assert_refused,
    assert_right,
    maximum,
    mixture_log_likelihood,
    q,
    run,
    two_normals,
)

OVERLAPPING = np.concatenate([0.3 + 0.8 * q(120), 3 + 1.2 * q(80)])
TWO_MEANS = arrays(weights=[0.3, 0.7], mean=[-1, 2])


def mixture_with(location, constraint=constraints.real):
    """Two normals with sd 1, centred at `location(mean, z, x)`."""

    def model(x):
        weights = simplex("weights", 2)
        mean = numpyro.param("mean", jnp.array([0.0, 1.0]), constraint=constraint)
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Categorical(weights))
            numpyro.sample("x", dist.Normal(location(mean, z, x), 1.0), obs=x)

    return model


def assert_reaches(fit, optimum):
    assert float(fit.log_likelihood) == pytest.approx(optimum, abs=1e-4)
    assert_never_falls(fit)


def test_a_fixed_parameter():
    fit = run(handlers.substitute(gaussian_mixture, {"sd": jnp.ones(2)}), OVERLAPPING, 2)
    assert_reaches(fit, maximum(lambda v: two_normals(OVERLAPPING, v[0], v[1:]), [0, 0, 3]))
    assert fit.num_params == 3


def test_a_fixed_entry():
    fit = run(mixture_with(lambda mean, z, x: mean.at[0].set(0.0)[z]), OVERLAPPING)
    assert_reaches(fit, maximum(lambda v: two_normals(OVERLAPPING, v[0], [0, v[1]]), [0, 3]))
    assert fit.num_params == 2


def test_a_mean_shared_by_two_sites_is_weighted_by_precision():
    def model(a, b):
        mean, sd = real("mean"), positive("sd", 2)
        with numpyro.plate("rows", len(a)):
            numpyro.sample("a", dist.Normal(mean, sd[0]), obs=a)
            numpyro.sample("b", dist.Normal(mean, sd[1]), obs=b)

    def profile(mean):
        return sum(stats.norm.logpdf(x, mean, np.mean((x - mean) ** 2) ** 0.5).sum() for x in data)

    data = q(50), 1 + 3 * q(50)
    fit = run(model, *data)
    assert_reaches(fit, maximum(profile, [0.1]))
    assert fit.num_params == 3


@pytest.mark.parametrize(("covariance", "count"), [("tied", 17), ("full", 29)])
def test_sizes_that_coincide_and_their_parameter_count(covariance, count):
    rng = np.random.default_rng(0)
    cov = stats.wishart(5, np.eye(3) / 5).rvs(3 if covariance == "full" else 1, rng)
    params = arrays(weights=[0.2, 0.3, 0.5], mean=rng.normal(size=(3, 3)), cov=cov)
    args = rng.normal(size=(3, 3)), 3, covariance
    fit = jaxem.EM(gaussian_mixture).at(params, *args)
    brute.assert_matches(fit, brute.tabulate(gaussian_mixture, params, *args))
    assert fit.num_params == count


@pytest.mark.parametrize(("rows", "size", "columns"), [(1, 2, 3), (4, 1, 2), (3, 3, 3)])
def test_one_row_one_component_and_square_shapes(rows, size, columns):
    rng = np.random.default_rng(0)
    params = arrays(
        weights=rng.dirichlet(np.ones(size)),
        mean=rng.normal(size=(size, columns)),
        sd=rng.uniform(1, 2, (size, columns)),
    )
    args = rng.normal(size=(rows, columns)), size, "diagonal"
    fit = jaxem.EM(gaussian_mixture).at(params, *args)
    table = brute.tabulate(gaussian_mixture, params, *args)
    brute.assert_matches(fit, table)
    assert float(fit.icl - fit.bic) == pytest.approx(2 * table.entropy, abs=1e-9)


def test_items_of_unequal_levels_count_the_same_when_padded():
    def separate(answers):
        weights = simplex("weights", 2)
        first, second = simplex("first", 2, 4), simplex("second", 2, 3)
        with numpyro.plate("rows", len(answers)):
            z = numpyro.sample("z", dist.Categorical(weights))
            numpyro.sample("a", dist.Categorical(first[z]), obs=answers[:, 0])
            numpyro.sample("b", dist.Categorical(second[z]), obs=answers[:, 1])

    rng = np.random.default_rng(0)
    answers = rng.integers([4, 3], size=(20, 2))
    first, second = rng.dirichlet(np.ones(4), 2), rng.dirichlet(np.ones(3), 2)
    item_probs = [first, np.pad(second, [(0, 0), (0, 1)])]
    apart = jaxem.EM(separate).at(arrays(weights=[0.4, 0.6], first=first, second=second), answers)
    padded = jaxem.EM(latent_class).at(
        arrays(weights=[0.4, 0.6], item_probs=item_probs), answers, 2, (4, 3)
    )
    assert apart.num_params == padded.num_params == 11
    assert float(padded.log_likelihood) == pytest.approx(float(apart.log_likelihood), rel=1e-12)


def vector_in_a_plate(x):
    weights, mean = simplex("weights", 2), real("mean", 2)
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights))
        numpyro.sample("x", dist.Normal(mean[z][:, None], 1.0), obs=x)


def rows_without_a_plate(x):
    z = numpyro.sample("z", dist.Categorical(simplex("weights", 2)).expand([len(x), 1]))
    numpyro.sample("x", dist.Normal(real("mean", 2)[z], 1.0), obs=x)


def one_latent_for_all(x):
    z = numpyro.sample("z", dist.Categorical(simplex("weights", 2)))
    numpyro.sample("x", dist.Normal(real("mean", 2)[z], 1.0), obs=x)


@pytest.mark.parametrize("model", [rows_without_a_plate, one_latent_for_all])
def test_undeclared_axes(model):
    assert_right(model, TWO_MEANS, q(9).reshape(3, 3))


def test_an_undeclared_axis_as_long_as_the_plate_is_refused():
    assert_refused("x", vector_in_a_plate, TWO_MEANS, q(9).reshape(3, 3))


INTERACTIONS = {
    "roll": lambda mean, z, x: mean[z] + 0.5 * jnp.roll(z, 1),
    "reverse": lambda mean, z, x: mean[z] + 0.5 * z[::-1],
    "cumsum": lambda mean, z, x: mean[z] + 0.5 * jnp.cumsum(z),
    "first": lambda mean, z, x: mean[z] + 0.5 * z[0],
    "centred": lambda mean, z, x: mean[z] - mean[z].mean(),
    "sort": lambda mean, z, x: mean[jnp.sort(z)],
    "matmul": lambda mean, z, x: jnp.tri(len(x)) @ mean[z],
}


@pytest.mark.parametrize("name", INTERACTIONS)
@pytest.mark.parametrize("rows", [2, 5])
def test_a_latent_read_from_another_row(name, rows):
    assert_refused("z", mixture_with(INTERACTIONS[name]), TWO_MEANS, q(rows))


@pytest.mark.parametrize("rows", [5, 20_011])
def test_a_statistic_of_all_rows_is_not_taken_per_block(rows):
    x = 1 + q(rows)
    model = mixture_with(lambda mean, z, x: mean[z] + x.mean() + 0.1 * jnp.roll(x, 1))
    shift = x.mean() + 0.1 * np.roll(x, 1)
    log_densities = stats.norm.logpdf((x - shift)[:, None], TWO_MEANS["mean"])
    expected = mixture_log_likelihood(TWO_MEANS["weights"], log_densities)
    found = jaxem.EM(model).at(TWO_MEANS, x).log_likelihood
    assert float(found) == pytest.approx(expected, rel=1e-10)


def test_a_statistic_of_all_rows_and_a_parameter():
    x = q(20_011)
    model = mixture_with(lambda mean, z, x: mean[z] + jnp.tanh(x - mean[0]).mean())
    means = TWO_MEANS["mean"] + np.tanh(x - TWO_MEANS["mean"][0]).mean()
    expected = mixture_log_likelihood(TWO_MEANS["weights"], stats.norm.logpdf(x[:, None], means))
    try:
        found = jaxem.EM(model).at(TWO_MEANS, x).log_likelihood
    except jaxem.ModelError as error:
        assert_names(error, "x")
    else:
        assert float(found) == pytest.approx(expected, rel=1e-10)


def test_a_model_that_needs_concrete_data():
    x = 1 + q(7) ** 3
    model = mixture_with(lambda mean, z, x: mean[z] + np.median(x) + int(x.max()))
    log_densities = stats.norm.logpdf(x[:, None], TWO_MEANS["mean"] + np.median(x) + int(x.max()))
    expected = mixture_log_likelihood(TWO_MEANS["weights"], log_densities)
    assert float(jaxem.EM(model).at(TWO_MEANS, x).log_likelihood) == pytest.approx(expected)


@pytest.mark.parametrize(
    "model",
    [
        mixture_with(lambda mean, z, x: jnp.minimum(mean[z], 6.0)),
        mixture_with(lambda mean, z, x: mean[z], constraints.interval(-3.0, 6.0)),
    ],
    ids=["clipped", "interval"],
)
def test_a_mean_that_cannot_reach_its_cluster(model):
    assert_reaches(run(model, Y), maximum(lambda v: two_normals(Y, v[0], [v[1], 6]), [0.1, 0.1]))


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        (lambda mean, z, x: mean[z] + (mean[0] > 50), [59, 67]),
        (lambda mean, z, x: 1.25 * mean[z], [48, 54.4]),
    ],
    ids=["stepped", "scaled"],
)
def test_a_mean_that_is_almost_a_selection(location, expected):
    em = jaxem.EM(mixture_with(location), init_params=arrays(mean=[55, 70]))
    fit = em.run(KEY, Y + 60)
    np.testing.assert_allclose(np.sort(fit.params["mean"]), expected, atol=1e-3)


def test_an_ordering_that_the_data_break():
    def model(group, x):
        mean = numpyro.param("mean", jnp.arange(3.0), constraint=constraints.ordered_vector)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.Normal(mean[group], 1.0), obs=x)

    group = np.repeat([0, 1, 2], [10, 30, 10])
    x = np.concatenate([2 + q(10), q(30), 4 + q(10)])
    # The two groups that are out of order share their pooled mean.
    optimum = stats.norm.logpdf(x, np.array([0.5, 0.5, 4])[group]).sum()
    assert_reaches(run(model, group, x), optimum)


def test_a_toeplitz_covariance():
    def model(x):
        by_lag = numpyro.param("by_lag", jnp.array([1.0, 0.0, 0.0]))
        lag = np.abs(np.subtract.outer(np.arange(3), np.arange(3)))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.MultivariateNormal(jnp.zeros(3), by_lag[lag]), obs=x)

    def log_likelihood(by_lag):
        return stats.multivariate_normal.logpdf(x, cov=linalg.toeplitz(by_lag)).sum()

    cov = [[1, 0.7, 0.2], [0.7, 3, 0.3], [0.2, 0.3, 0.6]]
    x = np.random.default_rng(0).multivariate_normal(np.zeros(3), cov, 100)
    assert_reaches(run(model, x), maximum(log_likelihood, [1.5, 0.3, 0.1]))


def test_a_joint_table_too_large_for_memory():
    def model(x):
        effect = real("effect", 40)
        with numpyro.plate("rows", len(x)):
            causes = [numpyro.sample(f"cause_{i}", dist.Bernoulli(0.5)) for i in range(40)]
            numpyro.sample("x", dist.Normal(jnp.stack(causes, -1) @ effect, 1.0), obs=x)

    with pytest.raises(jaxem.ModelError) as refusal:
        run(model, Y)
    assert_names(refusal.value, r"cause_\d+", r"1,?099,?511,?627,?776|1\.10*e\+?12|2(\^|\*\*)40")
