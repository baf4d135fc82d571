"""The number of free parameters, against counts by hand; and entries that have no slope."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, param, plate, sample
from numpyro.distributions import constraints

import jaxem
from support import KEY, compilations

RNG = np.random.default_rng(0)
ROWS = 60
X, Y = RNG.normal(size=(2, ROWS))
YEAR = RNG.integers(2018, 2023, ROWS) * 1.0
STAMP = 1.7e9 + RNG.uniform(0, 3600, ROWS)
LEVEL = np.arange(ROWS) % 3
DUMMIES, ONE = np.eye(3)[LEVEL], np.ones(ROWS)


def real(name, *shape):
    return param(name, jnp.zeros(shape))


def positive(name, *shape):
    return param(name, jnp.ones(shape), constraint=constraints.positive)


def regression(response):
    """A model of `y` from a linear predictor."""

    def model(design, y, mask=True, weights=1.0):
        predictor = design @ real("coef", design.shape[1])
        with plate("rows", len(y)), handlers.mask(mask=mask), handlers.scale(scale=weights):
            sample("y", response(predictor), obs=y)

    return model


def plain(response):
    """A model of `y` from a covariate."""

    def model(x, y):
        distribution = response(x)
        with plate("rows", len(y)):
            sample("y", distribution, obs=y)

    return model


def normal(design, y):
    regression(lambda mean: dist.Normal(mean, positive("sd")))(design, y)


poisson = regression(lambda log_rate: dist.Poisson(jnp.exp(log_rate)))
logistic = regression(lambda logit: dist.Bernoulli(jax.nn.sigmoid(logit)))
laplace = regression(lambda median: dist.Laplace(median, positive("scale")))
product = plain(lambda x: dist.Normal(real("a") * (real("b") * x)))


def declared(model, *args, **kwargs):
    trace = handlers.trace(handlers.seed(model, 0)).get_trace(*args, **kwargs)
    return {name: site["value"] for name, site in trace.items() if site["type"] == "param"}


def count(model, *args, at=None, dtype=np.float64, **kwargs):
    params = declared(model, *args, **kwargs) | (at or {})
    return jaxem.EM(model, dtype=dtype).at(params, *args, **kwargs).num_params


DESIGNS = {
    "a cubic in calendar years": (np.vander(YEAR, 4), 4),
    "timestamps": (np.c_[ONE, STAMP, X, DUMMIES[:, 0]], 4),
    "units far apart": (np.c_[1e-12 * X, 1e12 * Y, ONE, YEAR], 4),
    "collinear dummies": (np.c_[ONE, DUMMIES], 3),
    "age, period and cohort": (np.c_[ONE, YEAR, 40 + 9 * X, YEAR - (40 + 9 * X)], 3),
    "a standardised copy": (np.c_[ONE, YEAR, (YEAR - YEAR.mean()) / YEAR.std(), 0 * X], 2),
}


@pytest.mark.parametrize(
    ("model", "more"), [(normal, 1), (poisson, 0), (logistic, 0), (laplace, 1)]
)
def test_designs_at_any_coefficients(model, more):
    for name, (design, rank) in DESIGNS.items():
        for coef in (0.0, -1e3):
            found = count(model, design, 1 * (Y > 0), at={"coef": np.full(4, coef)})
            assert found == rank + more, name


def test_absent_rows_lend_no_rank():
    seen, design = LEVEL > 0, np.c_[DUMMIES, X]
    assert count(poisson, design, np.where(seen, LEVEL, np.nan)) == 3
    em, params = jaxem.EM(laplace), {"coef": np.ones(4), "scale": 1}
    assert em.at(params, np.where(seen[:, None], design, np.nan), Y, mask=seen).num_params == 4
    assert em.at(params, design, Y, weights=1.0 * seen).num_params == 4
    binomial = plain(lambda x: dist.Binomial(x[:, 0], logits=x[:, 1:] @ real("coef", 3)))
    assert count(binomial, np.c_[LEVEL, DUMMIES], 0 * LEVEL) == 2


def test_a_level_with_no_rows_lends_no_rank():
    by_level = plain(lambda level: dist.Poisson(jnp.exp(real("effect", 4)[level] + real("base"))))
    assert count(by_level, LEVEL, LEVEL) == 3
    assert count(by_level, LEVEL, np.where(LEVEL > 0, LEVEL, np.nan)) == 2


def factor_analysis(_):
    loadings = real("loadings", 6, 2)
    return dist.MultivariateNormal(0.0, loadings @ loadings.T + jnp.diag(positive("unique", 6)))


def ordinal(x):
    cuts = param("cuts", jnp.arange(2.0), constraint=constraints.ordered_vector)
    return dist.OrderedLogistic(real("intercept") + real("slope") * x, cuts)


def normalised(_):
    sizes = positive("sizes", 3) * positive("all")
    return dist.Categorical(sizes / sizes.sum())


REDUNDANT = {
    "product": (product, X, Y, 1),
    "product of timestamps": (
        plain(lambda t: dist.Poisson(jnp.exp(real("a") * real("b") * t + real("c")))),
        *(STAMP, LEVEL, 2),
    ),
    "softmax": (
        plain(lambda x: dist.Categorical(logits=x @ real("coef", 2, 3) + real("shift"))),
        *(np.c_[ONE, YEAR], LEVEL, 4),
    ),
    "normalised": (plain(normalised), X, LEVEL, 2),
    "rotation": (plain(factor_analysis), X, RNG.normal(size=(ROWS, 6)), 6 * 2 - 1 + 6),
    "intercept beside cutpoints": (plain(ordinal), X, LEVEL, 3),
}


@pytest.mark.parametrize("name", REDUNDANT)
def test_redundant_parameters(name):
    model, x, y, expected = REDUNDANT[name]
    assert count(model, x, y) == expected


def test_an_empty_component_and_a_boundary():
    def model(x, y):
        weights = param("weights", jnp.ones(2) / 2, constraint=constraints.simplex)
        slope, sd = real("slope", 2), positive("sd", 2)
        with plate("rows", len(y)):
            z = sample("z", dist.Categorical(0.5 * (weights + weights**2 / (weights**2).sum())))
            sample("y", dist.StudentT(4.0, slope[z] * x, sd[z]), obs=y)

    assert count(model, X, Y, at={"weights": np.array([1.0, 0]), "sd": np.array([1, 1e-200])}) == 5


def test_a_prior_lends_no_rank():
    def model(design, y):
        coef = sample("coef", dist.Normal().expand([4]).to_event())
        with plate("rows", len(y)):
            sample("y", dist.Normal(design @ coef), obs=y)

    assert jaxem.EM(model).at({"coef": np.ones(4)}, np.c_[ONE, DUMMIES], Y).num_params == 3


def test_a_support_and_a_kink_that_the_declared_values_miss():
    pareto = plain(lambda _: dist.Pareto(positive("least"), positive("tail")))
    assert count(pareto, X, 1e-3 * (1 + Y**2), at={"least": 9e-4}) == 2
    hinge = plain(lambda t: dist.Normal(real("a") + real("b") * jnp.maximum(t - real("knot"), 0)))
    assert count(hinge, YEAR, Y, at={"knot": 2019.5}) == 3


def summed_laplace(x, y):
    median = real("a") * real("b") * x + real("c")
    factor("y", dist.Laplace(median, positive("scale")).log_prob(y).sum())


def summed_apart(x, y):
    logits = x[:, None] * real("coef", 3)
    factor("y", logits[np.arange(ROWS), LEVEL].sum() - jax.nn.logsumexp(logits, 1).sum())


def squares(x, y):
    residual = y - np.vander(YEAR, 3) @ real("coef", 3) - real("a") * real("b") * x
    factor("y", -residual @ residual)


def from_statistics(x, y):
    coef, design = real("coef", 4), np.c_[ONE, DUMMIES]
    factor("y", coef @ (design.T @ y) - coef @ (design.T @ design @ coef) / 2)


@pytest.mark.parametrize(
    ("model", "expected"),
    [(summed_laplace, 3), (summed_apart, 2), (squares, 4), (from_statistics, 3)],
)
def test_a_factor_that_is_one_number(model, expected):
    assert count(model, X, Y) == expected


def test_hidden_units_that_are_declared_alike():
    def network(x):
        return dist.Normal(jnp.tanh(x[:, None] * real("in", 5) + real("bias", 5)) @ real("out", 5))

    assert count(plain(network), X, Y) == 15


def test_long_rows_take_the_weight_of_their_owner():
    def model(owner, design, y, weights):
        coef = real("coef", 2, 3)
        with plate("owners", len(weights)), handlers.scale(scale=weights):
            z = sample("z", dist.Bernoulli(0.5))
        with plate("rows", len(y)), handlers.scale(scale=weights[owner]):
            sample("y", dist.Poisson(jnp.exp((coef[z[owner]] * design).sum(-1))), obs=y)

    args = np.arange(ROWS) % 6, DUMMIES, LEVEL, np.array([0.0, 1, 1, 0, 1, 1])
    assert jaxem.EM(model).at({"coef": np.zeros((2, 3))}, *args).num_params == 4


def test_no_finite_slope_gives_no_count():
    model = plain(lambda x: dist.Normal(jnp.where(x > 0, jnp.sqrt(positive("a") * x), 0)))
    with pytest.raises(jaxem.ModelError, match=r"cannot be counted.*'a'"):
        count(model, X, Y)


def test_a_rare_level_in_each_of_many_blocks():
    design = np.zeros((20_000, 6))
    design[np.arange(5) * 4_000, np.arange(5)] = 1
    design[:, 5] = design.sum(1)
    assert count(poisson, design, np.ones(20_000)) == 5


def test_levels_that_the_largest_batch_lacks():
    """Each is in the same row of its batch, so batches must not share their random weights."""
    designs = np.zeros((3, ROWS, 4))
    designs[:, :, 0], designs[1, 0, 1], designs[2, 0, 2] = 1, 1, 1
    batches = [(designs[0], Y), (designs[1, :40], X[:40]), (designs[2, :40], Y[:40])]
    fit = jaxem.EM(normal, num_starts=1).run_batches(KEY, batches)
    assert fit.num_params == pickle.loads(pickle.dumps(fit)).num_params == 4
    assert jax.jit(lambda fit: fit.num_params)(fit) == 4
    assert fit.with_data(*batches[0]).num_params == 2


def test_in_float32_and_under_transformations():
    names = "units far apart", "collinear dummies", "age, period and cohort"
    designs, ranks = map(np.array, zip(*(DESIGNS[name] for name in names), strict=True))
    assert [count(poisson, design, LEVEL, dtype=np.float32) for design in designs] == list(ranks)

    def counted(design):
        return jaxem.EM(poisson).at({"coef": jnp.zeros(4)}, design, LEVEL).num_params

    np.testing.assert_array_equal(jax.jit(jax.vmap(counted))(designs), ranks)


def test_closed_forms_are_counted_without_compiling():
    fit = jaxem.EM(jaxem.models.poisson_mixture).at({"weights": [1, 0], "rate": [1, 1]}, LEVEL, 2)
    with compilations() as names:
        assert fit.num_params == 3
    assert names == []


def with_vector(mean, shape=(4,)):
    return jaxem.EM(plain(lambda t: dist.Normal(mean(real("theta", *shape), t))))


def unpacked(theta, t):
    before, cut, after, _ = theta
    return jnp.where(t < cut, before, after)


@pytest.mark.parametrize(
    ("mean", "shape", "index"),
    [
        (lambda theta, t: jnp.where(t < theta[0], theta[1], theta[2]), (4,), "0"),
        (lambda theta, t: theta[1 + (t > theta[0])], (4,), "0"),
        (lambda theta, t: theta[2:][(t[:, None] > theta[:2]).sum(1)], (5,), "0:2"),
        (lambda theta, t: jnp.exp(theta)[0] * jnp.floor(jnp.exp(theta))[-1], (4,), "3"),
        (lambda theta, t: theta[LEVEL, 0] * (t > theta[LEVEL, 1]), (3, 2), "0:3, 1"),
        (lambda theta, t: theta[::2].sum() * (t > theta[1::2].sum()), (4,), "1:4:2"),
        (lambda theta, t: jnp.split(theta, 2)[0].sum() * jnp.sign(t - theta[2]), (4,), "2"),
        (unpacked, (4,), "1"),
    ],
)
def test_an_entry_with_no_slope_is_refused(mean, shape, index):
    with pytest.raises(jaxem.ModelError, match=rf"'theta'\[{index}\] .* no slope"):
        with_vector(mean, shape).explain(X, Y)


@pytest.mark.parametrize(
    "mean",
    [
        lambda theta, t: jnp.where(t < theta[0], 0, theta[1] * (t - theta[0])),
        lambda theta, t: jnp.where(theta > 0, theta, 0)[1] * t,
        lambda theta, t: jnp.where(theta.reshape(2, 2)[0, 0] > 0, theta[0], 0) * t,
        lambda theta, t: theta[LEVEL] * (theta[0] > 0),
        lambda theta, t: theta[:3][::-1][2] * (theta[0] > 0) * t,
    ],
)
def test_entries_with_a_slope_or_with_no_reader_are_not(mean):
    assert with_vector(mean).explain(X, Y).roles["theta"] == "parameter"


@pytest.mark.parametrize(
    ("ends", "count"), [(lambda a, b: (a, b), 2), (lambda a, b: (-9, b - a), 1)]
)
def test_the_ends_of_a_support_count(ends, count):
    def model(x):
        low, high = ends(param("a", -9.0), param("b", 9.0))
        with plate("rows", len(x)):
            sample("x", dist.Uniform(low, high), obs=x)

    assert jaxem.EM(model).at({"a": -9.0, "b": 9.0}, np.linspace(-1, 1, 20)).num_params == count
