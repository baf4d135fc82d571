"""Simulated data follow the density that was fitted, or the site is refused by name."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, param, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform
from scipy import stats

import jaxem
from jaxem.checking.simulation import Simulator

KEY = jax.random.key(0)
X = np.linspace(0.5, 3, 30)
COUNTS = np.arange(30) % 7
HALVES = np.array([0.5, 0.5])


def simulated(model, *args):
    """Twenty data sets, from a model whose one parameter `a` is 1."""
    fit = SimpleNamespace(model=model, args=args, kwargs={}, params={"a": np.array(1.0)})
    with jax.enable_x64(True):
        keys = jax.random.split(KEY, 20)
        return list(Simulator(fit, keys)(keys).values())


def observing(make):
    def model(x):
        a = param("a", 1.0)
        with plate("rows", len(x)):
            sample("x", make(a), obs=x)

    return model


class Tilted(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + value


class Shifted(dist.Normal):
    def sample(self, key, sample_shape=()):
        return super().sample(key, sample_shape) + 1


class Moved(Shifted):
    def log_prob(self, value):
        return super().log_prob(value - 1)

    def sample(self, key, sample_shape=()):
        return super().sample(key, sample_shape)


class MovedLogNormal(dist.LogNormal):
    """Its sites still draw through the parent's `sample_with_intermediates`."""

    def log_prob(self, value):
        return super().log_prob(value / 2) - jnp.log(2)

    def sample(self, key, sample_shape=()):
        return 2 * super().sample(key, sample_shape)


class Tempered(dist.MaskedDistribution):
    def log_prob(self, value):
        return 2 * super().log_prob(value)


class Unsure(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value)

    def sample(self, key, sample_shape=()):
        raise AssertionError


def mixed(*parts):
    return dist.MixtureGeneral(dist.Categorical(HALVES), list(parts), support=constraints.real)


def censored(a):
    return dist.RightCensoredDistribution(dist.Exponential(a), X > 2)


UNFAITHFUL = {
    "censored": (censored, "censoring"),
    "left": (lambda a: dist.LeftCensoredDistribution(dist.Normal(a), X < 1), "censoring"),
    "wrapped": (
        lambda a: dist.TransformedDistribution(censored(a), AffineTransform(0, 2)),
        "censoring",
    ),
    "mixed": (lambda a: mixed(dist.Normal(a * X), censored(a)), "censoring"),
    "own density": (Tilted, "density of Tilted but the `sample` of Normal"),
    "own sampler": (Shifted, "density of Normal but the `sample` of Shifted"),
    "bypassed sampler": (MovedLogNormal, "sample_with_intermediates"),
    "own wrapper": (lambda a: Tempered(dist.Normal(a), True), "density of Tempered"),
    "truncated subclass": (lambda a: dist.TruncatedDistribution(Tilted(a), 0.0), "Tilted"),
    "inner mask": (lambda a: mixed(dist.Normal(a), dist.Normal().mask(False)), "mask"),
    "improper": (lambda a: dist.ImproperUniform(constraints.real, (), ()), "no `sample`"),
    "weighted point": (lambda a: dist.Delta(X, a), "log_density"),
    "no mass": (
        lambda a: dist.ZeroInflatedDistribution(dist.DiscreteUniform(1, 3), gate=a / 2),
        "no mass",
    ),
    "bare assertion": (Unsure, r"cannot draw from its distribution\."),
}


@pytest.mark.parametrize("case", UNFAITHFUL)
def test_a_sampler_that_does_not_follow_its_density_is_refused(case):
    make, cause = UNFAITHFUL[case]
    with pytest.raises(jaxem.ModelError, match=f"'x'.*{cause}"):
        simulated(observing(make), X)


@pytest.mark.parametrize(
    ("make", "truth"),
    [
        (Moved, stats.norm(2)),
        (lambda a: dist.FoldedDistribution(dist.Normal(a)), stats.foldnorm(1)),
    ],
)
def test_a_sampler_written_for_its_density_is_used_whatever_seeds_the_model(make, truth):
    (x,) = simulated(handlers.seed(observing(make), 0), X)
    assert len(np.unique(x)) == x.size
    assert stats.kstest(x.ravel(), truth.cdf).pvalue > 0.01


def with_factor(x):
    factor("penalty", -(param("a", 1.0) ** 2))
    sample("x", dist.Normal(), obs=x)


def with_inner_weights(x):
    with plate("rows", len(x)), handlers.scale(scale=2.0):
        sample("x", dist.Normal(param("a", 1.0)), obs=x)


def labelled(x, masked=False):
    a = param("a", 1.0)
    with plate("rows", len(x)):
        z = sample("z", dist.Bernoulli(a / 100).mask(not masked))
        sample("x", dist.Normal(3.0 * z), obs=x)


def chain(counts, first=0, length=None, entered=True):
    a = param("a", 1.0)

    def step(previous, count):
        z = sample("z", dist.Bernoulli(0.1 if previous is None else 0.1 + 0.6 * previous))
        sample("count", dist.Normal(100 * a * z), obs=count)
        return z, None

    with handlers.mask(mask=entered):
        scan(step, first, counts, length=length)


def forecast(counts):
    handlers.condition(chain, {"count": counts})(None, length=40)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (with_factor, X, "'penalty'.*`factor`"),
        (with_inner_weights, X, "'x'.*weights"),
        (lambda x: labelled(x, masked=True), X, "'z'.*'x' reads it where it is masked"),
        (handlers.substitute(labelled, {"z": COUNTS % 2}), X, "'z'.*not entries of one argument"),
        (lambda y: chain(y, entered=np.arange(30) > 3), COUNTS, "'z'.*where it is masked"),
        (lambda y: chain(y, None), COUNTS, "'z'.*carry"),
        (forecast, COUNTS, "'count'.*`condition` around its `scan`"),
    ],
    ids=["factor", "weights", "masked", "fixed labels", "late entry", "no carry", "short series"],
)
def test_a_program_that_does_not_run_as_it_was_fitted_is_refused(model, data, message):
    with pytest.raises(jaxem.ModelError, match=message):
        simulated(model, data)


def test_scoped_chains_with_a_mask_around_them_keep_their_padding():
    def model(one, other):
        handlers.scope(chain, "one", ".")(one, entered=np.arange(30) < 20)
        handlers.scope(chain, "other", ".")(other)

    one, other = simulated(model, COUNTS, COUNTS + 1)
    assert (one[:, 20:] == COUNTS[20:]).all()
    for counts in (one[:, :20], other):
        assert (counts > 30).mean() == pytest.approx(0.23, abs=0.08)


def test_a_chain_of_second_order():
    def model(y):
        def step(past, y):
            z = sample("z", dist.Bernoulli(0.9 - 0.8 * past[0]))
            sample("y", dist.Normal(100 * a * z), obs=y)
            return (past[1], z), None

        a = param("a", 1.0)
        scan(step, (0, 0), y, history=2)

    high = simulated(model, X)[0] > 50
    assert (high[:, 2:] != high[:, :-2]).mean() == pytest.approx(0.9, abs=0.04)


def test_later_sites_read_observations_in_their_own_dtype_and_masked_ones_as_given():
    def model(label, treated, flag, x, key):
        a = param("a", 1.0) * jax.random.randint(key, (), 1, 2)
        with plate("rows", len(x)):
            label = sample("label", dist.Bernoulli(0.5), obs=label)
            treated = sample("treated", dist.Bernoulli(0.5), obs=treated)
            flag = sample("flag", dist.Bernoulli(0.5).mask(X > 2), obs=flag)
            mean = jnp.array([0, 10])[label] + jnp.full_like(treated, a / 2) + 100 * ~flag
            sample("x", dist.Normal(mean, 1e-6), obs=x)

    ones = np.ones(30)
    label, _, flag, x = simulated(model, ones, ones, ones > 0, X, KEY)
    np.testing.assert_allclose(x, 10 * label + 0.5 + 100 * ~flag, atol=1e-4)
