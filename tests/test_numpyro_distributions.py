"""Every distribution means what NumPyro's own `log_prob`, with validation on, says it means."""

import functools
import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import param, plate, sample
from numpyro.distributions import constraints
from scipy import special, stats

import jaxem
from numpyro_cases import (
    CASES,
    CONTINUOUS,
    EDGES,
    EXCUSED,
    FINITE,
    FINITE_VECTORS,
    INFINITE,
    INVALID,
    bundles,
    check_together,
)
from support import KEY, REFUSALS, assert_names

A = np.array([0.3, 0.8])
Y = np.array([0.5, 2.0, 4.5, 1.0, 3.0])

# These give no density that a mode could be sought on, so as priors they may be refused.
NO_PRIORS = {
    "Delta": "a point mass",
    "IntervalCensoredDistribution": "its value is a pair of bounds that no constraint orders",
    "Unit": "its value is empty",
}


@pytest.fixture(autouse=True)
def without_tensorflow_probability(monkeypatch):
    """NumPyro borrows a Beta's `cdf` from it where it is installed, and its import warns."""
    monkeypatch.setitem(sys.modules, "tensorflow_probability", None)


def in_float64(function):
    """Compiled, since NumPyro warns of a value outside the support only when it can see it."""
    compiled = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})

    def call(*args):
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, compiled(*args))

    return call


def assert_close(got, want):
    assert np.isfinite(want), "the case has no finite answer"
    if not abs(got - want) < 1e-8:
        raise AssertionError(f"jaxem gives {got}, and NumPyro {want}")


def test_every_class_has_a_case():
    classes = inspect.getmembers(dist, inspect.isclass)
    names = {name for name, each in classes if issubclass(each, dist.Distribution)}
    assert names == CASES.keys() | EXCUSED.keys()


# Observed under a latent


def values_of(cases, names):
    return {name: np.array(cases[name].values) for name in names}


def mixtures(cases, data):
    """jaxem's log-likelihood for independent mixtures, one for each entry of `data`."""

    def model(*columns):
        for name, x in zip(data, columns, strict=True):
            a = param(f"a of {name}", A, constraint=constraints.unit_interval)
            with plate(f"rows of {name}", len(x)):
                z = sample(f"z of {name}", dist.Bernoulli(a[1]))
                sample(name, cases[name].build(a[z], z), obs=x)

    params = {f"a of {name}": A for name in data}
    return jaxem.EM(model).at(params, *data.values()).log_likelihood


def by_numpyro(cases, data):
    """The log-likelihood of each row of those mixtures."""

    def log_probs(data, a, z):
        found = {}
        for name, x in data.items():
            distribution = cases[name].build(jnp.full(len(x), a), jnp.full(len(x), z))
            assert type(distribution).__name__ == name.split(",")[0]
            found[name] = distribution.log_prob(x)
        return found

    log_probs = in_float64(log_probs)
    first, second = (log_probs(data, A[z], np.int64(z)) for z in (0, 1))
    logs = np.log([1 - A[1], A[1]])
    return {name: np.logaddexp(logs[0] + first[name], logs[1] + second[name]) for name in data}


@pytest.mark.parametrize("names", bundles(CASES, 13))
def test_observed_under_a_latent(names):
    def check(names):
        data = values_of(CASES, names)
        want = sum(rows.sum() for rows in by_numpyro(CASES, data).values())
        assert_close(mixtures(CASES, data), want)

    check_together(check, names)


# As a prior


def check_priors(names):
    def build(name):
        return CASES[name].build(jnp.asarray(A[1]), jnp.asarray(1))

    def model(y):
        mean = sum(sample(name, build(name)).sum() for name in names)
        with plate("rows", len(y)):
            sample("y", dist.Normal(mean, 10.0), obs=y)

    @in_float64
    def judge(values):
        return {
            name: (build(name).log_prob(value), build(name).support(value).all())
            for name, value in values.items()
        }

    given = {name: np.array(CASES[name].values[0], float) for name in names}
    em = jaxem.EM(model)
    fit = em.at(given, Y)
    mean = sum(value.sum() for value in given.values())
    assert_close(fit.log_likelihood, stats.norm.logpdf(Y, mean, 10).sum())
    log_prior = sum(log_prob for log_prob, _ in judge(given).values())
    assert_close(fit.objective - fit.log_likelihood, log_prior)

    start = {name: np.array(value) for name, value in em.get_params(em.init(KEY, Y)).items()}
    assert jax.tree.map(np.shape, start) == jax.tree.map(np.shape, given)
    for name, (log_prob, inside) in judge(start).items():
        assert inside, f"the start {start[name]} is outside the support"
        assert np.isfinite(log_prob), f"the start {start[name]} has the density {log_prob}"


@pytest.mark.parametrize("names", bundles([n for n in CONTINUOUS if n not in NO_PRIORS], 15))
def test_prior(names):
    check_together(check_priors, names)


@pytest.mark.parametrize("name", NO_PRIORS)
def test_prior_without_a_mode_is_right_or_refused(name):
    try:
        check_priors([name])
    except jaxem.ModelError as error:
        assert_names(error, f"'{name}'")


# As a latent


def latents(names):
    """jaxem's log-likelihood with each of these as a latent, which shifts a normal."""

    def model(y):
        a = param("a", A[1], constraint=constraints.unit_interval)
        for name in names:
            with plate(f"rows of {name}", len(y)):
                value = sample(f"latent {name}", CASES[name].build(a, 1))
                shift = value[..., 0] if name in FINITE_VECTORS else value
                sample(f"y of {name}", dist.Normal(a * shift), obs=y)

    return jaxem.EM(model).at({"a": A[1]}, Y).log_likelihood


def check_latents(names):
    """The sum runs over a grid that covers the support; validation rules out the rest of it."""
    got = latents(names)
    grids = {n: np.array(list(np.ndindex(4, 4, 4))) for n in names if n in FINITE_VECTORS}
    grids |= {n: np.arange(-1, 8) for n in names if n in FINITE}

    @in_float64
    def log_probs(grids, a):
        return {name: CASES[name].build(a, 1).log_prob(grid) for name, grid in grids.items()}

    want = 0.0
    for name, log_prob in log_probs(grids, A[1]).items():
        assert_close(special.logsumexp(log_prob), 0.0)
        shifts = grids[name].reshape(len(log_prob), -1)[:, 0]
        want += special.logsumexp(log_prob + stats.norm.logpdf(Y[:, None], A[1] * shifts), 1).sum()
    assert_close(got, want)


def test_finite_latents():
    check_together(check_latents, list(FINITE))


@pytest.mark.parametrize("name", FINITE_VECTORS)
def test_latent_that_numpyro_cannot_enumerate_is_right_or_refused(name):
    try:
        check_latents([name])
    except jaxem.ModelError as error:
        assert_names(error, f"latent {name}")


@pytest.mark.parametrize("name", INFINITE)
def test_infinite_latent_is_refused(name):
    with pytest.raises(jaxem.ModelError, match=f"'latent {name}'"):
        latents([name])


# The edges of the fast families


@functools.cache
def at_the_edges():
    rows = by_numpyro(EDGES, values_of(EDGES, EDGES))
    assert all((each < np.inf).all() for each in rows.values())
    return rows


def edge_values(name, possible):
    return np.array(EDGES[name].values)[np.isfinite(at_the_edges()[name]) == possible]


@pytest.mark.parametrize("names", bundles(EDGES, 14))
def test_possible_values_on_an_edge(names):
    def check(names):
        data = {name: edge_values(name, True) for name in names}
        want = sum(rows[np.isfinite(rows)].sum() for rows in map(at_the_edges().get, names))
        assert_close(mixtures(EDGES, data), want)

    check_together(check, [name for name in names if len(edge_values(name, True))])


def test_impossible_values_are_refused_or_have_density_zero():
    faults = []
    for name in EDGES:
        for value in edge_values(name, False):
            try:
                found = mixtures(EDGES, {name: value[None]})
            except jaxem.DataError as error:
                assert_names(error, f"'{name}'")
            else:
                if found != -np.inf:  # NumPyro's number too, at which `run` refuses to start
                    faults.append(f"{name} at {value} gives {found}")
    assert not faults, "\n".join(faults)


# Invalid arguments


@pytest.mark.parametrize("name", INVALID)
@pytest.mark.parametrize("spelling", ["data", "indexed by the latent"])
def test_invalid_fixed_argument_is_refused(name, spelling):
    argument, build, table, value = INVALID[name]
    table = np.array(table)
    with pytest.raises(ValueError, match=f"invalid {argument}"):
        build(table)

    def model(x, by_row):
        weight = param("weight", 0.5, constraint=constraints.unit_interval)
        with plate("rows", len(x)):
            z = sample("z", dist.Bernoulli(weight))
            sample("y", dist.Normal(z), obs=Y[:2])
            sample("x", build(by_row if spelling == "data" else jnp.asarray(table)[z]), obs=x)

    with pytest.raises(REFUSALS) as caught:
        jaxem.EM(model).at({"weight": 0.5}, np.array([value, value]), table)
    assert_names(caught.value, argument)
