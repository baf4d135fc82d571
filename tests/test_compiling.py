"""What is compiled and what is not, which fits share it, and that sharing changes no answer."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from scipy import special, stats

import jaxem
from jaxem import models
from jaxem.support import compiling, interpreter, steering
from support import KEY, assert_params, compilations, plain_em, run

RNG = np.random.default_rng(0)
X = RNG.normal(size=(9_000, 2)) + 4 * RNG.integers(2, size=(9_000, 1))
COUNTS = RNG.poisson(np.tile(np.repeat([1, 8], 5), (70, 2)))


@pytest.mark.parametrize(
    ("model", "data"),
    [(models.gaussian_mixture, X[:77]), (models.poisson_hmm, COUNTS.ravel()[:93])],
)
def test_a_first_default_fit_compiles_only_its_step(model, data):
    with compilations() as names:
        assert run(model, data, 2).bic > 0
    assert names == ["jit(_em_steps)"]


def everything(fit):
    site = fit.latent_sites[0]
    by_row = fit.posterior(site), fit.decode(), fit.sample_latents(KEY), fit.unit_weights()
    return by_row, fit.pointwise_log_likelihood(), fit.icl, fit.standard_errors()


def test_nearby_sizes_share_all_their_compiled_code():
    everything(run(models.gaussian_mixture, X[:193], 2).with_data(X[:200], 2))
    with compilations() as names:
        for rows in (201, 224):
            everything(run(models.gaussian_mixture, X[:rows], 2).with_data(X[: rows - 3], 2))
    assert names == []


@pytest.mark.parametrize("rows", [2, 63, 64, 65, 8_193, 8_200])
def test_padding_counts_for_nothing(rows):
    x, mean = X[:rows], np.array([[0.0, 0], [3, 3]])
    start = {"weights": [0.5, 0.5], "mean": mean, "sd": np.ones(2)}
    joint = stats.norm.logpdf(x[:, None], mean).sum(-1) + np.log(0.5)
    shares, args = special.softmax(joint, 1), (x, 2, "spherical")
    em = plain_em(models.gaussian_mixture, 1, start)
    fit = em.at(start, *args)
    np.testing.assert_allclose(fit.pointwise_log_likelihood(), special.logsumexp(joint, 1))
    np.testing.assert_allclose(fit.log_likelihood, special.logsumexp(joint, 1).sum(), rtol=1e-13)
    np.testing.assert_allclose(fit.posterior("component"), shares, atol=1e-13)
    np.testing.assert_array_equal(fit.decode()["component"], shares.argmax(1))
    np.testing.assert_array_equal(fit.args[0], x)
    assert fit.sample_size == rows
    stepped = em.update(jaxem.EMState(start), *args)[0].params
    np.testing.assert_allclose(stepped["mean"], shares.T @ x / shares.sum(0)[:, None])


def test_padded_sequences_give_what_a_traced_fit_gives_without_padding():
    em, lengths = jaxem.EM(models.poisson_hmm), RNG.integers(5, 21, 70)
    for count in (67, 69):
        fit = em.run(KEY, COUNTS[:count], 2, lengths=lengths[:count])
    with jax.enable_x64(True):
        again = jax.jit(lambda p: em.at(p, COUNTS[:69], 2, lengths=lengths[:69]))(fit.params)
        traced = jax.jit(lambda fit: fit.posterior("state"))(again)
    assert fit.log_likelihood == pytest.approx(float(again.log_likelihood), rel=1e-13)
    np.testing.assert_allclose(fit.posterior("state"), traced, atol=1e-12)


@pytest.mark.parametrize(
    "offset",
    [len, lambda x: x.mean(), lambda x: jnp.arange(len(x))[::-1], lambda x: jnp.roll(x, 1)],
    ids=["count", "mean", "position", "lag"],
)
def test_a_model_that_reads_its_rows_together_sees_only_the_real_ones(offset):
    def model(x):
        level = numpyro.param("level", 0.0)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.Normal(level + offset(x), 1), obs=x)

    for x in (X[:101, 0], X[:103, 0]):
        with jax.enable_x64(True):
            expected = np.mean(x - np.asarray(offset(x)))
        assert run(model, x).params["level"] == pytest.approx(expected, abs=1e-9)


def test_padding_a_view_of_the_data_leaves_the_data_alone():
    def model(x):
        level = numpyro.param("level", 0.0)
        with numpyro.plate("rows", 61):
            numpyro.sample("x", dist.Normal(level, 1), obs=x[:61])

    x = X[:100, 0]
    fit = run(model, x)
    assert fit.params["level"] == pytest.approx(x[:61].mean())
    np.testing.assert_array_equal(fit.args[0], x)


def test_models_that_differ_only_in_how_they_prepare_their_data_keep_their_own():
    def model(prepare, x):
        level = numpyro.param("level", 0.0)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.Normal(level, 1), obs=prepare(x))

    x = np.array([0.5, np.nan, 2.0, 4.0])
    for ours, numpys in ((jnp.log, np.log), (jnp.sqrt, np.sqrt)):
        level = np.nanmean(numpys(x))
        filled = run(functools.partial(model, ours), x).impute("x")
        np.testing.assert_allclose(filled, np.nan_to_num(numpys(x), nan=level))


def test_old_compiled_code_is_let_go():
    square = compiling.compiled(work=lambda _: 0)(lambda x: x * x)
    job = compiling._Job.of(square.__wrapped__, (), [np.ones(1)])[0]
    square(np.ones(1))
    first = weakref.ref(compiling._compiled(job, "quick"))
    for size in range(compiling.MOST_COMPILED):
        square(np.ones(size + 2))
    gc.collect()
    assert first() is None


def test_a_direct_call_and_a_traced_one_take_the_same_path():
    em, x = jaxem.EM(models.gaussian_mixture, num_starts=6), X[:64, 0]
    direct = em.run(KEY, x, 2)
    with jax.enable_x64(True):
        traced = jax.device_get(jax.jit(lambda x: em.run(KEY, x, 2))(x))
    np.testing.assert_allclose(traced.starts.history, direct.starts.history, rtol=1e-7)
    assert_params(traced.params, direct.params, atol=1e-7)


def test_draws_are_uniform_and_differ_by_key_and_stream():
    with np.errstate(over="ignore"):
        draws = np.array([steering.uniform((0, k), s, 20_000) for k in (0, 1) for s in (-1, 0, 1)])
    assert min(stats.kstest(each, "uniform").pvalue for each in draws) > 1e-3
    assert abs(np.corrcoef([*draws[:, 1:], draws[0, :-1]]) - np.eye(7)).max() < 0.03


REALS = np.array([[-np.inf, -2.5, -0.0, 0.0], [0.75, 3e9, np.inf, np.nan]], np.float32)
WHOLE = np.array([[-7, -1, 0, 1], [2, 3, 5, 9]], np.int32)
UNARY = "abs ceil cos exp floor is_finite log log1p logistic neg sign sin sqrt square tanh"
BINARY = "add sub mul div rem eq ne lt le gt ge min max"
PLAIN = [
    lambda x, _: [getattr(lax, name)(x) for name in UNARY.split()],
    lambda x, _: [
        getattr(lax, name)(x, x[:1] * np.float32(0.5) + x[1:]) for name in BINARY.split()
    ],
    lambda _, i: [getattr(lax, name)(i, 2 * i.T.reshape(2, 4) - 3) for name in BINARY.split()],
    lambda _, i: [lax.div(i, 0 * i), lax.rem(i, 0 * i), i & 6, i | 1, ~i, i**3],
    lambda x, i: [x.astype(np.int32), x.astype(np.uint8), x.astype(bool), i.astype(np.uint8)],
    lambda x, _: [x.sum(0), x.max(1), x.min(), (x > 0).any(0), (x > 0).all(1), lax.lgamma(abs(x))],
    lambda x, i: [lax.pow(abs(x), x / 8), jnp.where(i, x, 1)],
    lambda x, i: [x.ravel()[i], x[:, i], x[i, i[::-1]], x.T[i, 1:], jnp.take(x, i, 1)],
    lambda x, i: [jax.vmap(lambda a, j: a[j])(x, i), jnp.take_along_axis(x, i, 1)],
    lambda x, _: [jnp.stack([x, x], 1), jnp.concatenate([x, x]), x[0, ::2], jnp.eye(3), x[None].T],
    lambda x, _: [lax.stop_gradient(x), jnp.copy(x), jnp.broadcast_to(x[:, None], (3, 2, 5, 4))],
]


@pytest.mark.parametrize("function", PLAIN)
def test_numpy_runs_a_trace_as_xla_does(function):
    with np.errstate(all="ignore"):
        found = interpreter.interpret(jax.make_jaxpr(function)(REALS, WHOLE), [REALS, WHOLE])
    for place, pair in enumerate(zip(found, jax.jit(function)(REALS, WHOLE), strict=True)):
        assert pair[0].dtype == pair[1].dtype
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-30, err_msg=f"result {place}")
