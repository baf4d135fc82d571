"""Data frames, closed-over arrays and batches, and messages that name the real cause."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import factor, handlers, plate, sample
from scipy import sparse

import jaxem
from jaxem import models
from jaxem.models.parts import real
from support import KEY, q, score

X = 2 + q(12)
FRAME = pd.DataFrame({"a": X, "b": 10 + np.roll(X, 5)})


def line(t, x, covariate=lambda t: t):
    with plate("rows", len(x)):
        sample("x", dist.Normal(real("slope") * covariate(t)), obs=x)


def test_later_frames_are_matched_by_column_name():
    em = jaxem.EM(models.incomplete_normal)
    fit, shuffled = em.run(KEY, FRAME), FRAME.assign(note="text")[["b", "note", "a"]]
    for moved in (
        fit.with_data(x=shuffled),
        fit.with_data(X[:, None] + [0, 0]).with_data(shuffled),
    ):
        assert moved.log_likelihood == pytest.approx(fit.log_likelihood)
    with pytest.raises(jaxem.DataError, match=r"lacks \['b'\]"):
        fit.with_data(FRAME.rename(columns={"b": "c"}))
    batched = em.run_batches(KEY, [(FRAME[:6],), (shuffled[6:],)])
    assert batched.with_data(shuffled).log_likelihood == pytest.approx(fit.log_likelihood)


def test_rows_in_different_orders_are_refused_but_a_lag_is_not():
    with pytest.raises(jaxem.DataError, match="index"):
        score(line, FRAME["a"], FRAME["b"].sort_values())
    assert score(line, FRAME["a"][1:], FRAME["a"][:-1]) == score(line, X[1:], X[:-1])


@pytest.mark.parametrize(
    "times",
    [
        pd.Series(pd.to_timedelta([1, 2, None], unit="D")),
        pd.Series(pd.date_range("2020", periods=3)),
        np.arange(3).astype("timedelta64[s]"),
        list(np.arange(3).astype("timedelta64[s]")),
    ],
)
def test_times_are_not_taken_for_their_ticks(times):
    with pytest.raises(jaxem.DataError, match="unit of your choice"):
        score(line, np.ones(3), times)


def test_a_fit_keeps_the_arrays_that_its_model_closed_over():
    covariate, x = np.arange(12.0), X.copy()
    fit = jaxem.EM(lambda x: line(covariate, x)).run(KEY, x)
    before = np.array(fit.pointwise_log_likelihood())
    covariate[:], x[:] = -7, 0
    ask = jaxem.Fit.pointwise_log_likelihood
    np.testing.assert_array_equal(ask(fit), before)
    np.testing.assert_array_equal(ask(jax.tree.map(lambda leaf: leaf, fit)), before)
    np.testing.assert_allclose(jax.jit(ask)(fit), before, rtol=1e-5)
    for check in (jaxem.compare, lambda fit, key: jaxem.likelihood_ratio_test(fit, fit, key)):
        with pytest.raises(jaxem.DataError, match="has changed"):
            check(fit, KEY)


def test_a_fit_keeps_its_arguments_wherever_they_lie_in_memory():
    space = np.zeros(len(X) + 8)
    for offset in range(8):
        x = space[offset : offset + len(X)]
        x[:] = X
        fit = jaxem.EM(line).at({"slope": 1.0}, X, x)
        x[:] = 0
        np.testing.assert_array_equal(fit.args[1], X)


def test_a_fit_that_closed_over_a_tracer_outlives_the_trace():
    def fit_to(t):
        return jaxem.EM(lambda x: line(t, x)).at({"slope": 1.0}, X)

    with jax.enable_x64(True):
        fit = jax.jit(fit_to)(X)
    np.testing.assert_allclose(fit.pointwise_log_likelihood(), -np.log(2 * np.pi) / 2)


def in_batches(covariate):
    batches = [(X[:6], X[:6]), (X[6:], X[6:])]
    return jaxem.EM(lambda t, x: line(t, x, covariate)).run_batches(KEY, batches)


STATISTICS = {
    "mean": lambda t: t - t.mean(),
    "first": lambda t: t - t[0],
    "running total": jnp.cumsum,
    "count": lambda t: t / len(t),
    "position": lambda t: t * jnp.arange(len(t)),
    "NumPy's position": lambda t: t + np.arange(len(t)),
    "lag": lambda t: jnp.diff(t, prepend=0.0),
    "group total": lambda t: jax.ops.segment_sum(t, t.astype(int) % 2, 2)[t.astype(int) % 2],
    "NumPy's median": lambda t: t - np.median(t),
    "NumPy's ranks": lambda t: np.argsort(np.asarray(t)),
    "Python's max": lambda t: t / float(max(t)),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_batches_refuse_a_statistic_of_the_rows(name):
    with pytest.raises(jaxem.ModelError, match="'x' reads a statistic of the rows"):
        in_batches(STATISTICS[name])


@pytest.mark.parametrize("covariate", [np.log, lambda t: jnp.log(t)[jnp.arange(len(t))]])
def test_batches_take_what_treats_each_row_alone(covariate):
    slope = np.log(X) @ X / (np.log(X) @ np.log(X))
    assert in_batches(covariate).params["slope"] == pytest.approx(slope)


def test_batches_refuse_a_term_that_each_would_count_and_a_prior_that_differs():
    def with_study(x):
        sample("study", dist.Normal(real("slope")), obs=0.0)
        line(x, x)

    def with_prior(x):
        slope = sample("slope", dist.Normal(x.mean()))
        handlers.block(handlers.substitute(line, {"slope": slope}), hide=["slope"])(x, x)

    def with_penalty(x, strength):
        factor("penalty", -strength * real("slope") ** 2)
        line(x, x)

    with pytest.raises(jaxem.ModelError, match="'penalty'"):
        jaxem.EM(with_penalty).run_batches(KEY, [(X[:6], np.ones(())), (X[6:], np.ones(()))])
    for model, name in ((with_study, "'study'"), (with_prior, "'slope'")):
        with pytest.raises(jaxem.ModelError, match=name):
            jaxem.EM(model).run_batches(KEY, [(X[:6],), (X[6:],)])


def test_there_is_no_error_or_gradient_away_from_an_optimum():
    fit = jaxem.EM(line).run(KEY, X, X)
    assert fit.standard_errors()["slope"] == pytest.approx((X @ X) ** -0.5)
    assert np.isnan(fit.with_data(X, 2 * X).standard_errors()["slope"])
    hurried = jaxem.EM(line, max_steps=0)
    assert np.isnan(jax.grad(lambda x: hurried.run(KEY, X, x).params["slope"])(X)).all()


def test_a_gap_with_an_invalid_argument_is_not_imputed():
    def model(exposure, count):
        with plate("rows", len(count)):
            sample("count", dist.Poisson(exposure * jnp.exp(real("level"))), obs=count)

    fit = jaxem.EM(model).at({"level": 0.0}, [1.0, -999.0], [2, None])
    with pytest.raises(jaxem.DataError, match="invalid"):
        fit.impute("count")


def test_batches_in_long_format_may_look_up_their_own_tables():
    def model(age, owner, x):
        with plate("owners", len(age)):
            z = sample("z", dist.Bernoulli(logits=age))
        with plate("rows", len(x)):
            sample("x", dist.Normal(real("slope") * age[owner] + z[owner]), obs=x)

    owner, em = np.arange(12) // 3, jaxem.EM(model, num_starts=1)
    batched = em.run_batches(KEY, [(q(4)[:2], owner[:6], X[:6]), (q(4)[2:], owner[:6], X[6:])])
    assert batched.log_likelihood == pytest.approx(em.run(KEY, q(4), owner, X).log_likelihood)


class Unsupported(dist.Distribution):
    def log_prob(self, value):
        return -value


def twice_in_one_dim(x):
    with plate("rows", 3, dim=-1), plate("columns", 4, dim=-1):
        line(x, x)


CAUSES = {
    "no support": (lambda x: sample("x", Unsupported(), obs=x), (X,), "'x'.*no `support`"),
    "sparse": (line, (X, sparse.csr_array(X[:, None])), "sparse matrix"),
    "a column by name": (lambda df: line(df["a"], df["b"]), (FRAME,), "'df' as a data frame"),
    "an attribute": (lambda df: line(df.a, df.b), (FRAME,), "'df' as a data frame"),
    "levels": (models.latent_class, (np.array([[0, 1], [2, 0]]), 2), "2 categories.*num_levels"),
    "plates": (twice_in_one_dim, (X,), "an outer plate has taken"),
}


@pytest.mark.parametrize("name", CAUSES)
def test_a_message_names_the_cause(name):
    model, args, cause = CAUSES[name]
    with pytest.raises(ValueError, match=cause):
        score(model, *args)


@pytest.mark.parametrize("lengths", [None, np.array([2, 5])])
def test_an_impossible_chain_is_named_by_its_step(lengths):
    params = {"initial": [1, 0], "transition": [[0.5, 0.5], [0, 1]], "emission": np.eye(2)}
    symbols = np.array([0, 0, 1, 0, 0]) * (1 if lengths is None else np.ones((2, 1), int))
    fit = jaxem.EM(models.categorical_hmm).at(params, symbols, 2, 2, lengths=lengths)
    where = "step 3" if lengths is None else "step 3 of sequence 1"
    with pytest.raises(jaxem.DataError, match=f"'symbols', {where} has probability zero"):
        fit.decode()
