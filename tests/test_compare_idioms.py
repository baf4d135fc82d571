"""NumPyro's idioms in the objective that `compare` recomputes, against sums in NumPy."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, param, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import AffineTransform
from scipy import special, stats

from jaxem.compare.density import Density
from jaxem.compare.program import Program
from jaxem.compare.record import CannotCheck
from jaxem.compare.surface import Surface

NAN, INF = np.nan, np.inf
PARAMS = {"a": np.array(2.0)}
Y = np.array([0.3, -1.2, 2.5, 0.9, 1.7, 0.1])
UP = np.array([0.2, 0.7])
RNG = np.random.default_rng(0)
UP2, UP3 = RNG.uniform(0.1, 0.9, (2, 2)), RNG.uniform(0.1, 0.9, (2, 2, 2))


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def density(model, *args):
    return Density(Program(model, args, {}, PARAMS), [PARAMS])


def score(model, *args):
    return float(jax.jit(density(model, *args))(PARAMS))


def check(expected, model, *args, tolerance=1e-10):
    assert score(model, *args) == pytest.approx(expected, abs=tolerance)


def paths(length):
    return np.array(list(np.ndindex(*[2] * length)))


def lagged(z, lag):
    """The paths so many steps earlier, which were at 0 before they began."""
    return np.pad(z, ((0, 0), (lag, 0)))[:, :-lag]


def emitted(y, mean):
    return np.nan_to_num(stats.norm.logpdf(y, mean)).sum(-1)


def summed(y, up=lambda z: UP[lagged(z, 1)], labels=()):
    """The log probability of a series, over the paths that begin with these labels."""
    z = paths(len(y))
    z = z[(z[:, : len(labels)] == labels).all(1)]
    return special.logsumexp(stats.bernoulli.logpmf(z, up(z)).sum(1) + emitted(y, 2 * z))


def chain(y, first=0, length=None, labels=None, reverse=False):
    a = param("a", 1.0)

    def step(previous, row):
        up = UP[0] if previous is None else jnp.asarray(UP)[previous]
        z = sample("z", dist.Bernoulli(up), obs=row[1])
        sample("y", dist.Normal(a * z), obs=row[0])
        return z, None

    scan(step, first, (y, labels), length=length, reverse=reverse)


# Handlers around a scan


def replayed(model, data):
    trace = {name: {"type": "sample", "is_observed": False, "infer": {}} for name in data}
    return handlers.replay(model, {name: trace[name] | {"value": data[name]} for name in data})


@pytest.mark.parametrize("handler", [handlers.condition, handlers.substitute, replayed])
def test_short_series_end_in_gaps_and_partial_labels(handler):
    model = handler(chain, {"y": Y[:4], "z": np.array([1, 0])})
    check(summed(Y[:4], labels=[1, 0]), model, None, 0, 7)


def test_a_series_is_read_in_the_order_of_the_steps():
    check(summed(Y[:4]), handlers.condition(chain, {"y": Y[:4]}), None, 0, 6, None, True)


def test_a_series_longer_than_its_scan_is_named():
    with pytest.raises(CannotCheck, match="'y' is given 6 values for a scan of 4"):
        density(handlers.condition(chain, {"y": Y}), None, 0, 4)


def test_scopes_keep_two_scans_apart():
    def model(y, labels):
        fixed = handlers.substitute(chain, {"a": param("a", 1.0)})
        handlers.scope(fixed, "one", ".")(y, labels=labels)
        handlers.scope(fixed, "two", "")(y[:3])

    check(summed(Y, labels=[1]) + summed(Y[:3]), model, Y, np.array([1, *[NAN] * 5]))


@pytest.mark.parametrize("length", [1, 6])
def test_a_first_carry_of_none(length):
    check(summed(Y[:length]), chain, Y[:length], None)


# Chains of higher order


@pytest.mark.parametrize(
    ("order", "up"),
    [
        (3, lambda past: jnp.asarray(UP3)[tuple(past)]),
        (3, lambda past: jnp.asarray(UP)[past[0]]),
    ],
    ids=["all three", "only the oldest"],
)
def test_the_order_follows_from_what_is_read(order, up):
    def model(y):
        def step(past, y):
            z = sample("z", dist.Bernoulli(up([0 if x is None else x for x in past])))
            sample("y", dist.Normal(a * z), obs=y)
            return (*past[1:], z), None

        a = param("a", 1.0)
        scan(step, (None,) * order, y)

    check(summed(Y, lambda z: up([lagged(z, order - i) for i in range(order)])), model, Y)


def test_second_order_with_two_states_a_step_in_padded_sequences():
    def model(y, lengths):
        def step(carry, now):
            older, old, other = carry
            with plate("sequences", 2), handlers.mask(mask=now[0] < lengths):
                z = sample("z", dist.Bernoulli(jnp.asarray(UP2)[older, old]))
                w = sample("w", dist.Bernoulli(jnp.asarray(UP)[other]))
                sample("y", dist.Normal(a * z - w + older / 2), obs=now[1])
            return (old, z, w), None

        a = param("a", 1.0)
        scan(step, (0, 0, 0), (jnp.arange(len(y)), y), history=2)

    def expected(y):
        z, w = np.split(paths(2 * len(y)), 2, axis=1)
        moves = stats.bernoulli.logpmf(z, UP2[lagged(z, 2), lagged(z, 1)])
        moves += stats.bernoulli.logpmf(w, UP[lagged(w, 1)])
        return special.logsumexp(moves.sum(1) + emitted(y, 2 * z - w + lagged(z, 2) / 2))

    check(expected(Y[:5]) + expected(Y[1:3]), model, np.c_[Y[:5], Y[1:]], np.array([5, 2]))


def test_a_running_total_is_refused():
    def model(y):
        def step(total, y):
            total += sample("z", dist.Bernoulli(0.5))
            sample("y", dist.Normal(total), obs=y)
            return total, None

        scan(step, 0, y)

    with pytest.raises(CannotCheck, match="'y' reads several entries of the latent 'z'"):
        density(model, Y)


# Masked latents


@pytest.mark.parametrize("p", [0.3, 0.5])
def test_a_masked_latent_with_a_factor_for_its_prior(p):
    def model(y):
        with plate("rows", len(y)):
            z = sample("z", dist.Bernoulli(0.9).mask(False))
            factor("prior", dist.Bernoulli(p).log_prob(z))
            sample("y", dist.Normal(param("a", 1.0) * z), obs=y)

    expected = np.log((1 - p) * stats.norm.pdf(Y) + p * stats.norm.pdf(Y, 2)).sum()
    check(expected, model, np.append(Y, NAN))


def test_a_masked_entry_counts_only_where_it_is_read():
    def model(y, use, dose):
        with plate("rows", len(y)):
            z = sample("z", dist.Categorical(jnp.array([0.2, 0.3, 0.5])).mask(False))
            sample("y", dist.Normal(jnp.where(use, dose * z, 0.0)), obs=y)

    y, use, dose = np.append(Y[:3], NAN), np.array([1, 0, 1, 1]) > 0, np.array([1.0, 1, 0, 1])
    expected = np.log(stats.norm.pdf(y[0], [0, 1, 2]).sum()) + emitted(y[1:], 0)
    check(expected, model, y, use, dose)


def test_capture_recapture_with_late_entry():
    def model(caught):
        def step(carry, y):
            marked, z = carry
            with plate("animals", caught.shape[1]), handlers.mask(mask=marked):
                z = sample("z", dist.Bernoulli(marked * 0.8 * z + ~marked))
                sample("y", dist.Bernoulli(z / a), obs=y)
            return (marked | (y == 1), z), None

        a = param("a", 1.0)
        scan(step, (caught[0] == 1, 1), caught[1:])

    def expected(y):
        entry = y.argmax()
        z = paths(len(y) - entry)
        z = z if entry else z[z[:, 0] == 1]  # A masked state at entry has both its values.
        each = stats.bernoulli.pmf(z[:, 1:], 0.8 * z[:, :-1])
        return np.log((each * stats.bernoulli.pmf(y[entry + 1 :], z[:, 1:] / 2)).prod(1).sum())

    caught = np.array([[1, 0, 1, 0], [0, 0, 1, 0], [0, 1, 0, 1]])
    check(sum(map(expected, caught)), model, np.r_[caught, [[0, 0, 0, 1]]].T)


def test_a_missing_answer_does_not_read_a_masked_state():
    def model(y):
        def step(previous, y):
            z = sample("z", dist.Bernoulli(jnp.asarray(UP)[previous]).mask(~jnp.isnan(y)))
            sample("y", dist.Bernoulli(0.1 + z / 2), obs=y)
            return z, None

        scan(step, 0, y)

    check(np.log(0.8 * 0.1 + 0.2 * 0.6), model, np.array([1, NAN, NAN]))


def test_a_mask_around_a_scan_is_padding():
    check(summed(Y[:4]), handlers.mask(chain, np.arange(6) < 4), Y)


def test_a_latent_masked_by_another_may_be_read_only_where_it_is_present():
    def model(y, always):
        with plate("rows", len(y)):
            z = sample("z", dist.Bernoulli(0.5))
            w = sample("w", dist.Bernoulli(0.3).mask(z == 1))
            sample("y", dist.Normal(z + w * (z + always)), obs=y)

    check(np.log(stats.norm.pdf(Y[:, None], [0, 1, 2]) @ [0.5, 0.35, 0.15]).sum(), model, Y, 0)
    with pytest.raises(CannotCheck, match="'w' is read where another latent masks it"):
        density(model, Y, 1)


# Densities


def observing(make):
    def model(x):
        a = param("a", 1.0)
        with plate("rows", len(x)):
            sample("x", make(a), obs=x)

    return model


@pytest.mark.parametrize("to_python", [lambda x: 0.0, lambda x: 0 * float(x[0])])
def test_a_wrapped_support_holds_even_if_the_caller_does_not_validate(to_python):
    def model(x):
        with plate("rows", len(x)):
            shift = AffineTransform(5.0 * sample("z", dist.Bernoulli(0.5)) - 1 + to_python(x), 1)
            sample("x", dist.TransformedDistribution(dist.Exponential(), shift), obs=x)

    x = np.array([-2.0, 1.0, 5.5])
    with numpyro.validation_enabled(False):
        check(np.log(stats.expon.pdf(x[1:, None], [-1, 4]).mean(1)).sum(), model, x[1:])
        assert score(model, x) == -INF


@pytest.mark.parametrize(
    ("parent", "arguments", "value"),
    [
        (dist.Poisson, (2.0,), [1, 3]),
        (dist.CategoricalProbs, (np.array([0.3, 0.7]),), [0, 1]),
        (dist.Dirichlet, (np.array([2.0, 3.0]),), [[0.3, 0.7]]),
        (dist.Independent, (dist.Normal(np.zeros(2)), 1), [[0.3, 0.7]]),
        (dist.MaskedDistribution, (dist.Normal(), True), [0.3]),
        (dist.MixtureSameFamily, (dist.Categorical(UP / UP.sum()), dist.Normal(UP)), [0.3]),
    ],
    ids=lambda x: x.__name__ if isinstance(x, type) else "",
)
def test_a_subclass_is_not_its_parent(parent, arguments, value):
    class Lowered(parent):
        def log_prob(self, value):
            return super().log_prob(value) - 1

    value = np.array(value)
    expected = (parent(*arguments).log_prob(value) - 1).sum()
    check(float(expected), lambda x: sample("x", Lowered(*arguments), obs=x), value)


def test_open_ended_intervals_have_a_density_and_a_gradient():
    ends = np.array([[-INF, 0], [NAN, 1], [1, INF], [2, NAN], [-INF, 3], [0, INF], [0, 1]])
    ends = np.r_[ends, [[-INF, INF], [NAN, NAN]]]
    left, right = np.arange(9) < 2, np.isin(np.arange(9), [2, 3])
    model = observing(lambda a: dist.IntervalCensoredDistribution(dist.Normal(a), left, right))

    def expected(a):
        return np.log(np.diff(stats.norm.cdf(np.where(np.isnan(ends), [-INF, INF], ends), a))).sum()

    objective, start = density(model, ends), np.array([2.0])
    value, (slope,) = Surface(lambda a: objective({"a": a[0]}), start)(start)
    assert value == pytest.approx(expected(2))
    assert slope == pytest.approx((expected(2 + 1e-5) - expected(2 - 1e-5)) / 2e-5)


ROOT = np.sqrt(1 / 3)


@pytest.mark.parametrize(
    ("make", "exact"),
    [
        (lambda a: dist.ProjectedNormal(a * jnp.ones(3)), [ROOT] * 3),
        (lambda a: dist.Dirichlet(a * jnp.ones(3)), [1 / 3] * 3),
        (lambda a: dist.LKJCholesky(2, a), [[1, 0], [ROOT, np.sqrt(2 / 3)]]),
        (lambda a: dist.ZeroSumNormal(a, (3,)), [0.1, 0.7, -0.8]),
        (lambda a: dist.VonMises(0.0, a), np.pi),
    ],
    ids=["sphere", "simplex", "corr_cholesky", "zero_sum", "circular"],
)
def test_float32_rounding_does_not_leave_a_support(make, exact):
    exact = np.array([exact])
    rounded = exact.astype(np.float32).astype(float)
    check(float(make(2.0).log_prob(exact)[0]), observing(make), rounded, tolerance=1e-6)
    assert score(observing(make), 1.01 * exact + 1e-3) == -INF


# What the model is handed


def test_an_observation_keeps_its_dtype_unless_it_is_an_index():
    def model(treated, flag, label, count, y):
        with plate("rows", len(y)):
            treated = sample("treated", dist.Bernoulli(0.5), obs=treated)
            flag = sample("flag", dist.Bernoulli(0.5), obs=flag)
            label = sample("label", dist.Bernoulli(0.5), obs=label)
            count = sample("count", dist.Poisson(1.0), obs=count)
            mean = jnp.full_like(treated, 0.7) + ~flag + jnp.asarray(UP2)[label, count]
            sample("y", dist.Normal(mean), obs=y)

    one = np.ones(1)
    expected = 3 * np.log(0.5) - 1 + emitted(Y[:1], 0.7 + UP2[1, 1])
    check(expected, model, one, one > 0, one, one, Y[:1])


def test_keys_differ_and_may_be_arguments_but_may_not_be_left_to_chance():
    def model(y, key, noisy):
        starts = [param(name, jax.random.normal) for name in "ab"]
        mean = jax.random.normal(numpyro.prng_key() if noisy else key)
        sample("y", dist.Normal(mean + 0 * sum(starts)), obs=y)

    key, params = jax.random.key(3), {"a": 0.0, "b": 0.0}
    outline = Program(model, (Y, key, False), {}, params).outline
    assert outline.declared["a"] != outline.declared["b"]
    assert outline.log_probs["y"].sum() == pytest.approx(emitted(Y, jax.random.normal(key)))
    with pytest.raises(CannotCheck, match="'y' depends on `prng_key`"):
        Program(model, (Y, key, True), {}, params)


def test_threads_do_not_share_handlers():
    def model(y):
        for i in range(3):
            threading.Event().wait(0.01)  # Let the other thread in.
            sample(f"y{i}", dist.Normal(param("a", 1.0)), obs=y[i])

    def in_thread(shift):
        with jax.enable_x64(True):
            return score(model, Y + shift)

    with ThreadPoolExecutor(2) as pool:
        scores = list(pool.map(in_thread, range(2)))
    np.testing.assert_allclose(scores, [emitted(Y[:3] + shift, 2) for shift in range(2)])
