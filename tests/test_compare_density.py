"""The objective that `compare` recomputes, against sums written out in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from scipy import stats

from jaxem.compare.density import Density
from jaxem.compare.program import Program
from jaxem.compare.record import CannotCheck
from jaxem.compare.surface import Surface

NAN = np.nan
MEAN = np.array([-1.0, 0.5, 2.0])
W = np.array([0.2, 0.3, 0.5])
MOVE = np.array([[0.7, 0.3, 0.0], [0.1, 0.6, 0.3], [0.2, 0.3, 0.5]])
Y = np.array([0.3, -1.2, 2.5, 0.9])
PANEL = np.array([[0.3, -1.2, 2.5, 0.9], [1.1, 0.2, NAN, NAN], [-0.4, NAN, NAN, NAN]])
PARAMS = {"mean": MEAN, "w": W, "move": MOVE}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def density(model, *args):
    return Density(Program(model, args, {}, PARAMS), [PARAMS])


def check(expected, model, *args):
    assert float(jax.jit(density(model, *args))(PARAMS)) == pytest.approx(expected, abs=1e-10)


def declare():
    w = numpyro.param("w", jnp.ones(3) / 3, constraint=constraints.simplex)
    move = numpyro.param("move", jnp.ones((3, 3)) / 3, constraint=constraints.simplex)
    return numpyro.param("mean", jnp.zeros(3)), w, move


def emit(y, mean=MEAN):
    """The density of each y under each mean; 1 where y is missing."""
    return np.nan_to_num(stats.norm.pdf(np.asarray(y)[..., None], mean), nan=1.0)


def chain(emissions, first=W, move=MOVE):
    """The probability of a sequence, summed over every path."""
    steps = np.arange(len(emissions))
    paths = map(np.array, itertools.product(range(len(first)), repeat=len(emissions)))
    return sum(first[p[0]] * move[p[:-1], p[1:]].prod() * emissions[steps, p].prod() for p in paths)


def test_weights_repeat_rows_and_a_masked_latent_adds_nothing():
    def model(y, weight, keep):
        mean, w, _ = declare()
        with numpyro.plate("rows", 4), handlers.scale(scale=weight), handlers.mask(mask=keep):
            z = numpyro.sample("z", dist.Categorical(w))
            numpyro.sample("y", dist.Normal(mean[z]), obs=y)

    weight, keep = np.array([3, 1, 0, 2]), np.array([True, False, True, True])
    check(np.log(emit(Y) @ W) @ (weight * keep), model, Y, weight, keep)


def test_nested_latents_with_nested_weights():
    def model(y, outer, inner):
        mean, w, move = declare()
        with numpyro.plate("groups", 3, dim=-2), handlers.scale(scale=outer[:, None]):
            g = numpyro.sample("g", dist.Categorical(w))
            with numpyro.plate("rows", 4), handlers.scale(scale=inner):
                z = numpyro.sample("z", dist.Categorical(move[g]))
                numpyro.sample("y", dist.Normal(mean[z]), obs=y)

    outer, inner = np.array([2, 1, 3]), np.array([1, 2, 1, 3])
    groups = ((emit(PANEL) @ MOVE.T) ** inner[:, None]).prod(1) @ W
    check(np.log(groups) @ outer, model, PANEL, outer, inner)


def test_long_format_with_an_item_that_has_no_rows():
    def model(y, item):
        mean, w, _ = declare()
        with numpyro.plate("items", 4):
            z = numpyro.sample("z", dist.Categorical(w))
        with numpyro.plate("rows", 4):
            numpyro.sample("y", dist.Normal(mean[z[item]]), obs=y)

    item = np.array([3, 0, 3, 1])
    check(sum(np.log(emit(Y[item == i]).prod(0) @ W) for i in range(4)), model, Y, item)


def test_masks_that_depend_on_a_latent_counted_from_3_and_concrete_data():
    def model(y):
        mean, _, _ = declare()
        with numpyro.plate("rows", 4):
            z = numpyro.sample("z", dist.DiscreteUniform(3, 5))
            with handlers.mask(mask=z == 3):
                numpyro.sample("low", dist.Exponential(1.0), obs=y)
            with handlers.mask(mask=z > 3):
                numpyro.sample("high", dist.Normal(mean[z - 3] + float(np.median(y))), obs=y)

    each = stats.expon.pdf(Y) + emit(Y, MEAN[1:] + np.median(Y)).sum(1)
    check(np.log(each / 3).sum(), model, Y)


@pytest.mark.parametrize("spelling", ["nan", "obs_mask"])
def test_partial_labels_and_missing_values(spelling):
    def observe(name, fn, value):
        if spelling == "nan":
            return numpyro.sample(name, fn, obs=value)
        filled = jnp.nan_to_num(value).astype(int if fn.is_discrete else float)
        return numpyro.sample(name, fn, obs=filled, obs_mask=~jnp.isnan(value))

    def model(label, y, answer):
        mean, w, move = declare()
        with numpyro.plate("rows", 4):
            z = observe("z", dist.Categorical(w), label)
            observe("y", dist.Normal(mean[z]), y)
            observe("answer", dist.Categorical(move[z]), answer)

    label, y, answer = np.array([[2, NAN, NAN, 0], [0.3, NAN, 2.5, 0.9], [NAN, 1, 2, NAN]])
    allowed = np.isnan(label)[:, None] | (label[:, None] == np.arange(3))
    answered = np.array([np.ones(3), MOVE[:, 1], MOVE[:, 2], np.ones(3)])
    check(np.log((allowed * emit(y) * answered) @ W).sum(), model, label, y, answer)


def test_mixture_distributions_with_partly_missing_rows_and_differing_supports():
    cov = np.eye(4) + 0.5

    def model(rows, y):
        mean, w, _ = declare()
        normals = dist.MultivariateNormal(mean[:, None] * jnp.ones(4), cov)
        with numpyro.plate("rows", 3):
            numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(w), normals), obs=rows)
            numpyro.sample("row", dist.Normal(mean[0]).expand([4]).to_event(1), obs=rows)
        halves = dist.Categorical(jnp.ones(2) / 2)
        parts = [dist.Normal(), dist.Exponential()]
        numpyro.sample("y", dist.MixtureGeneral(halves, parts, support=constraints.real), obs=y)

    expected = np.log(emit(PANEL)[..., 0]).sum()
    expected += np.log((stats.norm.pdf(Y) + stats.expon.pdf(Y)) / 2).sum()
    for row, n in zip(PANEL, [4, 2, 1], strict=True):
        pdf = [stats.multivariate_normal.pdf(row[:n], [m] * n, cov[:n, :n]) for m in MEAN]
        expected += np.log(W @ pdf)
    check(expected, model, PANEL, Y)


def test_priors_count_once_and_fixed_simplices_are_renormalised():
    thirds = np.ones(3, np.float32) / 3

    def model(y):
        spread = numpyro.sample("spread", dist.HalfNormal())
        mean = numpyro.sample("mean", dist.Normal(0, spread).expand([3]).to_event(1))
        numpyro.sample("move", dist.Dirichlet(jnp.ones((3, 3))).to_event(1))  # holds a 0
        with numpyro.plate("rows", 4):
            z = numpyro.sample("z", dist.Categorical(thirds))
            numpyro.sample("y", dist.Normal(mean[z]), obs=y)

    prior = stats.halfnorm.logpdf(2) + stats.norm.logpdf(MEAN, 0, 2).sum() + 3 * np.log(2)
    check(prior + np.log(emit(Y).mean(1)).sum(), handlers.condition(model, {"spread": 2.0}), Y)


@pytest.mark.parametrize("length", [1, 4])
def test_chain_that_carries_probabilities_and_is_conditioned_from_outside(length):
    def model():
        mean, w, move = declare()

        def step(probs, _):
            z = numpyro.sample("z", dist.Categorical(probs))
            numpyro.sample("y", dist.Normal(mean[z]))
            return move[z], None

        scan(step, w, None, length=length)

    check(np.log(chain(emit(Y[:length]))), handlers.condition(model, {"y": Y[:length]}))


def test_weighted_ragged_mixture_of_chains_with_a_first_state_before_the_scan():
    def model(y, weight):
        mean, w, move = declare()
        sequences = numpyro.plate("sequences", 3)

        def step(previous, y):
            with sequences, handlers.mask(mask=~jnp.isnan(y)):
                z = numpyro.sample("z", dist.Categorical(move[previous]))
                numpyro.sample("y", dist.Normal(mean[z] + kind), obs=y)
            return z, None

        with handlers.scale(scale=weight):
            with sequences:
                kind = numpyro.sample("kind", dist.Bernoulli(0.3))
                first = numpyro.sample("first", dist.Categorical(w))
            scan(step, first, y.T)

    weight = np.array([2, 1, 3])
    each = [[chain(emit(y, MEAN + kind), W @ MOVE) for kind in (0, 1)] for y in PANEL]
    check(np.log(each @ np.array([0.7, 0.3])) @ weight, model, PANEL, weight)


def test_factorial_chains_with_a_latent_of_their_own_in_each_step():
    flip = np.array([[0.9, 0.1], [0.4, 0.6]])

    def model(y):
        mean, _, move = declare()

        def step(previous, y):
            a = numpyro.sample("a", dist.Categorical(move[previous[0]]))
            b = numpyro.sample("b", dist.Categorical(jnp.asarray(flip)[previous[1]]))
            outlier = numpyro.sample("outlier", dist.Bernoulli(0.2))
            numpyro.sample("y", dist.Normal(mean[a] + b + 3 * outlier), obs=y)
            return (a, b), None

        scan(step, (0, 1), y)

    means, joint = np.add.outer(MEAN, [0, 1]).ravel(), np.kron(MOVE, flip)
    emissions = 0.8 * emit(Y, means) + 0.2 * emit(Y, means + 3)
    check(np.log(chain(emissions, joint[1], joint)), model, Y)


def test_lagged_data_padded_with_nan_leave_the_gradient_right():
    def model(y):
        slope, w, move = declare()

        def step(carry, y):
            probs, lagged = carry
            with numpyro.plate("sequences", 3), handlers.mask(mask=~jnp.isnan(y)):
                z = numpyro.sample("z", dist.Categorical(probs))
                numpyro.sample("y", dist.Normal(slope[z] * lagged), obs=y)
            return (move[z], y), None

        scan(step, (w, 1.0), y.T)

    def expected(slope):
        return sum(np.log(chain(emit(y, np.outer([1, *y[:-1]], slope)))) for y in PANEL)

    objective = density(model, PANEL)
    value, gradient = Surface(lambda slope: objective(PARAMS | {"mean": slope}), MEAN)(MEAN)
    differences = [(expected(MEAN + h) - expected(MEAN - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose([value, *gradient], [expected(MEAN), *differences], rtol=1e-7)


def test_a_rate_of_zero_leaves_the_gradient_right():
    def model(counts):
        rate = declare()[0][2]
        with numpyro.plate("rows", 2):
            active = numpyro.sample("active", dist.Bernoulli(0.5))
            numpyro.sample("counts", dist.Poisson(active * rate), obs=counts)

    objective = density(model, np.array([0, 3]))
    _, gradient = Surface(lambda mean: objective(PARAMS | {"mean": mean}), MEAN)(MEAN)
    np.testing.assert_allclose(gradient, [0, 0, 3 / 2 - 1 - 1 / (1 + np.exp(2))])


def rows_interact(y):
    mean, w, _ = declare()
    with numpyro.plate("rows", 4):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("y", dist.Normal(mean[z] + jnp.roll(z, 1)), obs=y)


def crossed(y):
    mean, w, _ = declare()
    rows, columns = numpyro.plate("rows", 2, dim=-2), numpyro.plate("columns", 2, dim=-1)
    with rows:
        a = numpyro.sample("a", dist.Categorical(w))
    with columns:
        b = numpyro.sample("b", dist.Categorical(w))
    with rows, columns:
        numpyro.sample("y", dist.Normal(mean[a] * mean[b]), obs=y.reshape(2, 2))


def too_large(y):
    with numpyro.plate("rows", 4):
        total = sum(numpyro.sample(f"z{i}", dist.Bernoulli(0.5)) for i in range(30))
        numpyro.sample("y", dist.Normal(total), obs=y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (rows_interact, "site 'y' reads several entries of the latent 'z'"),
        (crossed, "latents 'a', 'b' form neither"),
        (too_large, "site 'y' needs a table of 4,294,967,296"),
    ],
)
def test_what_cannot_be_summed_is_refused_by_name(model, message):
    with pytest.raises(CannotCheck, match=message):
        jax.eval_shape(density(model, Y), PARAMS)
