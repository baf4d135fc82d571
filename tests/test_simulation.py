"""Simulated data follow the density that was fitted, or the site is refused by name."""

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
from jaxem.checking.simulation import Simulator, with_rows_repeated

KEY = jax.random.key(0)
X = np.linspace(0.5, 3, 30)
COUNTS = np.arange(30) % 7
HALVES = np.array([0.5, 0.5])


def simulated(model, *args, params=("a",), **options):
    """Twenty data sets, from a model whose parameters are 1."""
    fit = jaxem.EM(model, **options).at(dict.fromkeys(params, 1.0), *args)
    fit = with_rows_repeated(fit)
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
        simulated(observing(make), COUNTS % 3 + 1 if case == "no mass" else X)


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


def masked_by_latent(x):
    a = param("a", 1.0)
    with plate("rows", len(x)):
        z = sample("z", dist.Bernoulli(0.5))
        sample("x", dist.Normal(a).mask(z == 1), obs=x)


def masked_by_draw(data):
    a = param("a", 1.0)
    with plate("rows", data.shape[1]):
        first = sample("first", dist.Normal(a), obs=data[0])
        sample("x", dist.Normal(a).mask(first < 3.4), obs=data[1])


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (with_factor, X, "'penalty'.*`factor`"),
        (with_inner_weights, X, "'x'.*weights"),
        (lambda x: labelled(x, masked=True), X, "'z'.*'x' reads it where it is masked"),
        (handlers.substitute(labelled, {"z": COUNTS % 2}), X, "'z'.*not entries of one argument"),
        (lambda y: chain(y, entered=np.arange(30) > 3), COUNTS, "'z'.*where it is masked"),
        (masked_by_latent, X, "'x'.*a latent masks it"),
        (masked_by_draw, np.stack([X, X]), "'x'.*mask reads the observed data"),
        (lambda x: labelled(jnp.tile(x, 2)), X, "'x'.*each used once"),
    ],
    ids=[
        "factor",
        "weights",
        "masked",
        "fixed labels",
        "late entry",
        "latent mask",
        "rare mask",
        "used twice",
    ],
)
def test_a_program_that_does_not_run_as_it_was_fitted_is_refused(model, data, message):
    with pytest.raises(jaxem.ModelError, match=message):
        simulated(model, data)


def test_scoped_chains_with_a_mask_around_them_keep_their_padding():
    def model(one, other):
        handlers.scope(chain, "one", ".")(one, entered=np.arange(30) < 20)
        handlers.scope(chain, "other", ".")(other)

    one, other = simulated(model, COUNTS, COUNTS + 1, params=("one.a", "other.a"))
    assert (one[:, 20:] == COUNTS[20:]).all()
    for counts in (one[:, :20], other):
        assert (counts > 30).mean() == pytest.approx(0.23, abs=0.08)


@pytest.mark.parametrize("model", [lambda y: chain(y, None), forecast], ids=["no carry", "short"])
def test_a_chain_may_start_with_none_or_be_conditioned_on_a_short_series(model):
    (counts,) = simulated(model, COUNTS)
    high = counts > 50
    assert high[:, 1:][high[:, :-1]].mean() == pytest.approx(0.7, abs=0.1)
    assert high[:, 1:][~high[:, :-1]].mean() == pytest.approx(0.1, abs=0.04)


def test_an_autoregression_reads_its_own_draws():
    def model(y):
        def step(previous, y):
            return sample("y", dist.Normal(a * previous, 1.0), obs=y), None

        a = param("a", 1.0)
        scan(step, 0.0, y)

    (y,) = simulated(model, X)
    assert stats.kstest(np.diff(y, prepend=0).ravel(), "norm").pvalue > 0.01


def by_obs_mask(x):
    a = param("a", 1.0)
    with plate("rows", len(x)):
        sample("x", dist.Normal(a), obs=x, obs_mask=X > 1)


def by_value(x):
    """It looks at its data, so the graph does not show which argument that is."""
    observing(dist.Normal)(np.asarray(x)[X > 1][::-1])


def with_fixed_parameter(x):
    spread = sample("spread", dist.Exponential(), obs=1.0)
    observing(lambda a: dist.Normal(a, spread).mask(X > 1))(x)


def with_mixture(x):
    observing(lambda a: mixed(dist.Normal(a), dist.Normal(a)).mask(X > 1))(x)


@pytest.mark.parametrize("model", [by_obs_mask, by_value, with_fixed_parameter, with_mixture])
def test_only_what_is_observed_is_drawn(model):
    data = np.arange(1, 31)
    (x,) = simulated(model, data, dtype=np.float32)
    assert (x[:, X <= 1] == data[X <= 1]).all()
    assert stats.kstest(x[:, X > 1].ravel(), stats.norm(1).cdf).pvalue > 0.01


def test_missing_labels_are_drawn_but_stay_missing():
    def model(label, x):
        a = param("a", 1.0)
        with plate("rows", len(x)):
            z = sample("z", dist.Bernoulli(a / 2), obs=label)
            sample("x", dist.Normal(jnp.array([0, 100])[z]), obs=x)

    label, x = simulated(model, np.where(X > 2, np.nan, 1), X)
    assert np.isnan(label[:, X > 2]).all()
    np.testing.assert_array_equal(label[:, X <= 2], x[:, X <= 2] > 50)
    assert (x[:, X > 2] > 50).mean() == pytest.approx(0.5, abs=0.1)


def test_weights_are_told_from_data_that_equal_them():
    def model(x, counts):
        with handlers.scale(scale=counts):
            observing(dist.Normal)(x)

    fit = with_rows_repeated(jaxem.EM(model).at({"a": 1.0}, np.arange(1, 4), np.arange(1, 4)))
    np.testing.assert_array_equal(fit.args, [[1, 2, 2, 3, 3, 3], [1] * 6])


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


def test_fits_in_single_precision_may_close_over_arrays():
    def model(x, slope=False):
        b = param("b", 0.0) if slope else 0.0
        observing(lambda a: dist.Normal(a * X + b))(x)

    em = jaxem.EM(model, dtype=np.float32, num_starts=1, progress_bar=False)
    null, full = (em.run(KEY, COUNTS / 3, slope) for slope in (False, True))
    assert jaxem.likelihood_ratio_test(null, full, KEY, num_replicates=3).num_failed == 0
