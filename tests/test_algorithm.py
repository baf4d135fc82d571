"""The E-step, the M-step and their kernels, called directly and set beside plain NumPy."""

import itertools

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import special, stats

import jaxem
from cases import CASES
from jaxem import algorithm, models
from jaxem.estep import markov
from jaxem.estep.choice import Choice
from jaxem.estep.scaled import scaled
from jaxem.passes import queries
from jaxem.passes.call import Call
from jaxem.program.read import Model
from jaxem.solve.point import Space, point_of
from support import KEY, assert_params

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2)) + 2 * RNG.integers(2, size=(40, 1))
COUNTS = RNG.poisson(np.repeat([1, 4], 20))
START = {
    "weights": np.array([0.3, 0.7]),
    "mean": np.array([[0.0, 0.5], [1.5, 2.0]]),
    "cov": np.array([[[1.0, 0.3], [0.3, 2.0]], [[1.5, -0.2], [-0.2, 0.8]]]),
}


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


def bound(model, *args):
    return Call.of(Model(model), args, {}).bound()


def shares_and_likelihood():
    pairs = zip(START["mean"], START["cov"], strict=True)
    joint = np.stack([stats.multivariate_normal(*pair).pdf(X) for pair in pairs], 1) * [0.3, 0.7]
    return joint / joint.sum(1, keepdims=True), np.log(joint.sum(1)).sum()


@pytest.mark.usefixtures("float64")
def test_the_e_step_gives_the_likelihood_and_the_expected_statistics():
    problem = bound(models.gaussian_mixture, X, 2).problem
    found = jax.jit(algorithm.e_step)(problem, START)
    shares, log_likelihood = shares_and_likelihood()
    residuals = X[:, None] - START["mean"]
    counts, moments = found.statistics
    assert found.log_likelihood == pytest.approx(log_likelihood, rel=1e-13)
    np.testing.assert_allclose(counts["sums"], shares.sum(0))
    np.testing.assert_allclose(moments["residual"], np.einsum("nk,nki->ki", shares, residuals))
    scatter = np.einsum("nk,nki,nkj->kij", shares, residuals, residuals)
    np.testing.assert_allclose(moments["scatter"], scatter)


@pytest.mark.usefixtures("float64")
def test_the_m_step_needs_only_the_statistics():
    problem = bound(models.gaussian_mixture, X, 2).problem
    expectations = jax.jit(algorithm.e_step)(problem, START)
    other_rows = bound(models.gaussian_mixture, 0 * X, 2).problem
    step = jax.jit(algorithm.m_step)(other_rows, START, expectations)
    shares = shares_and_likelihood()[0]
    expected = {
        "weights": shares.mean(0),
        "mean": shares.T @ X / shares.sum(0)[:, None],
        "cov": np.array([np.cov(X.T, aweights=w, ddof=0) for w in shares.T]),
    }
    assert_params(step.params, expected, rtol=1e-11)


def two_classes(emission, weights):
    def model(x):
        choice, given = weights(), emission()
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", given(numpyro.sample("z", choice)), obs=x)

    return model


def by_probs():
    return dist.Categorical(numpyro.sample("w", dist.Dirichlet(np.array([2.0, 5.0]))))


def by_logits():
    return dist.Categorical(logits=numpyro.param("w", np.array([0.2, -0.3])))


def one_parameter(make, value, constraint):
    def emission():
        theta = numpyro.param("theta", np.array(value), constraint=constraint)
        return lambda z: make(theta[z])

    return emission


def spread(spelling, value, constraint):
    return one_parameter(
        lambda m: dist.MultivariateNormal(np.ones(2), **{spelling: m}), value, constraint
    )


POSITIVE, REAL, DEFINITE = constraints.positive, constraints.real, constraints.positive_definite
SLOPES = {
    "probs": (
        one_parameter(lambda p: dist.Binomial(12, p), [0.1, 0.4], constraints.unit_interval),
        COUNTS,
    ),
    "logits": (one_parameter(lambda a: dist.Binomial(12, logits=a), [-2.0, 0.1], REAL), COUNTS),
    "rate": (one_parameter(dist.Poisson, [0.7, 3.0], POSITIVE), COUNTS),
    "scale of a rate": (one_parameter(lambda s: dist.Poisson(1 / s), [0.7, 3], POSITIVE), COUNTS),
    "mean": (one_parameter(lambda m: dist.Normal(m, 1.3), [0.0, 1.0], REAL), X[:, 0]),
    "sd": (one_parameter(lambda s: dist.Normal(1.0, s), [0.6, 2.0], POSITIVE), X[:, 0]),
    "precision": (one_parameter(lambda t: dist.Normal(1.0, t**-0.5), [0.6, 2], POSITIVE), X[:, 0]),
    "vector": (
        one_parameter(lambda m: dist.MultivariateNormal(m, START["cov"][0]), START["mean"], REAL),
        X,
    ),
    "covariance": (spread("covariance_matrix", START["cov"], DEFINITE), X),
    "precision matrix": (spread("precision_matrix", START["cov"], DEFINITE), X),
    "factor": (
        spread("scale_tril", np.linalg.cholesky(START["cov"]), constraints.lower_cholesky),
        X,
    ),
}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("name", "weights"), [*zip(SLOPES, itertools.cycle([by_probs, by_logits]))]
)
def test_a_closed_forms_sums_give_the_gradient_of_the_objective(name, weights):
    emission, data = SLOPES[name]
    problem, params, _ = bound(two_classes(emission, weights), data)
    assert not problem.plan.groups.numerical
    step = jax.device_get(jax.jit(algorithm.em_step)(problem, params))
    point = point_of(Space.of(problem), params, step)

    def objective(x):
        return float(queries.evaluate(problem, problem.coordinates.values(x), True)[1])

    moves = 1e-5 * np.eye(len(point.x))
    differences = [(objective(point.x + h) - objective(point.x - h)) / 2e-5 for h in moves]
    np.testing.assert_allclose(point.gradient, differences, rtol=1e-6, atol=1e-6)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("kernel", [lambda *a: markov.in_logs(*a, Choice()), scaled])
def test_forward_backward_equals_the_sum_over_every_path(kernel):
    moves, emitted = RNG.normal(size=(1, 3, 3, 1)), RNG.normal(size=(4, 3, 1))
    paths = np.array(list(itertools.product(range(3), repeat=5)))
    before, after = paths[:, :-1], paths[:, 1:]
    scores = (moves[0, before, after, 0] + emitted[np.arange(4), after, 0]).sum(1)
    shares, is_in = special.softmax(scores), np.eye(3)[paths]

    @jax.jit
    def run(moves, emitted):
        message, down, *_ = kernel(markov.Moves(moves, None), emitted, np.ones((4, 1), bool))
        return message, *down(jax.nn.softmax(message, 0))

    message, states, pairs = run(moves, emitted)
    np.testing.assert_allclose(message[:, 0], special.logsumexp(scores.reshape(3, -1), 1))
    np.testing.assert_allclose(states[..., 0], np.einsum("p,ptk->tk", shares, is_in[:, 1:]))
    expected = np.einsum("p,ptj,ptk->jk", shares, is_in[:, :-1], is_in[:, 1:])
    np.testing.assert_allclose(pairs[0, ..., 0], expected)


@pytest.mark.parametrize("name", ["faithful_k2_full", "earthquakes_k2", "cheating_gpa_k2"])
def test_float32_on_request_reaches_the_optimum_and_stays_float32(name):
    case = CASES[name]
    fit = jaxem.EM(case.model, dtype=np.float32).run(KEY, *case.args, **case.kwargs)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(case.reference["loglik"], abs=2e-3)
    results = fit.params, fit.history, fit.posterior(fit.latent_sites[0]), fit.standard_errors()
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {np.dtype(np.float32)}
