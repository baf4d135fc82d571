"""A program under any of NumPyro's handlers has the density of NumPyro's own trace, or is refused.

The tests of a handler are the functions whose names start with `test_` and the handler's name.
"""

import functools
from contextlib import nullcontext

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, param, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import brute
import jaxem
from support import REFUSALS, assert_names

X = np.array([-1.2, 0.3, 2.5, 1.4])
LABELS = np.array([0, 1, 1, 0])
DECLARED = np.array([-0.5, 1.0])
PARAMS = {"mean": np.array([-1.0, 2.0])}
CHANCE = np.array([0.25, 0.625])
PRIOR = dist.Normal(1.0, 2.0).expand([2]).to_event(1)


def mixture(x, inner=nullcontext):
    """`inner` makes a handler for the sites of a row. Without `x` there are as many rows as `X`."""
    mean = jnp.asarray(param("mean", DECLARED))
    with plate("rows", len(X if x is None else x)), inner():
        z = sample("z", dist.Bernoulli(CHANCE[0]))
        sample("x", dist.Normal(mean[z]), obs=x)


def chain(x, inner=nullcontext):
    mean = jnp.asarray(param("mean", DECLARED))

    def step(previous, x):
        with inner():
            z = sample("z", dist.Bernoulli(jnp.asarray(CHANCE)[previous]))
            sample("x", dist.Normal(mean[z]), obs=x)
        return z, None

    scan(step, 0, x, length=len(X if x is None else x))


both = pytest.mark.parametrize("program", [mixture, chain])


def within(program, handler, **options):
    return lambda x: program(x, lambda: handler(**options))


@functools.cache
def plain(program):
    return brute.tabulate(program, PARAMS, X)


def assert_scores(model, log_likelihood, params=PARAMS, x=X, log_prior=0.0):
    fit = jaxem.EM(model).at(params, x)
    assert fit.params.keys() == params.keys()
    np.testing.assert_allclose(fit.log_likelihood, log_likelihood, rtol=1e-10)
    np.testing.assert_allclose(fit.objective, log_likelihood + log_prior, rtol=1e-10)


def assert_follows_its_trace(model, params=PARAMS, x=X, log_prior=0.0):
    assert_scores(model, brute.tabulate(model, params, x).log_likelihood, params, x, log_prior)


def assert_refused(model, *words):
    with pytest.raises(REFUSALS) as caught:
        jaxem.EM(model).at(PARAMS, X)
    assert_names(caught.value, *words)


@pytest.mark.parametrize("handler", handlers.__all__)
def test_every_handler_is_tested(handler):
    assert any(f"{name}_".startswith(f"test_{handler}_") for name in globals())


@both
def test_block_of_an_observed_site(program):
    def model(x):
        program(x)
        with handlers.block(hide=["hidden"]):
            sample("hidden", dist.Normal(), obs=3.0)

    assert_scores(model, plain(program).log_likelihood)


def test_block_of_a_parameter_fixes_it():
    def model(x):
        shift = param("shift", 0.0)
        handlers.block(mixture, hide=["mean"])(x)
        sample("other", dist.Normal(shift), obs=x[0])

    assert_follows_its_trace(model, {"shift": np.array(0.5)})


def test_block_of_a_draw_with_its_own_seed():
    def model(x):
        with handlers.block(), handlers.seed(rng_seed=3):
            noise = sample("noise", dist.Normal())
        mixture(x + noise)

    assert_follows_its_trace(model)


@both
def test_block_of_a_latent_with_no_seed_is_refused(program):
    assert_refused(within(program, handlers.block, hide=["z"]), "'z'|block")


def test_collapse_is_right_or_refused():
    def model(x):
        mixture(x)
        with handlers.collapse():
            share = sample("share", dist.Beta(2.0, 3.0))
            sample("hits", dist.Binomial(10, share), obs=jnp.array(4.0))

    try:
        fit = jaxem.EM(model).at(PARAMS, X)
    except jaxem.ModelError as error:
        assert_names(error, "'share'|'hits'|collapse")
    else:
        want = plain(mixture).log_likelihood + stats.betabinom.logpmf(4, 10, 2, 3)
        np.testing.assert_allclose(fit.objective, want, rtol=1e-7)


@both
def test_condition_supplies_the_data(program):
    assert_follows_its_trace(lambda x: handlers.condition(program, {"x": x})(None))


@both
def test_condition_on_a_latent(program):
    model = handlers.condition(program, {"z": LABELS})
    assert_scores(model, plain(program).given(z=LABELS).log_likelihood)


@both
def test_do(program):
    assert_follows_its_trace(within(program, handlers.do, data={"z": 1}))


@both
def test_infer_config(program):
    assert_follows_its_trace(handlers.infer_config(program, lambda _: {"enumerate": "parallel"}))


@both
def test_lift(program):
    log_prior = stats.norm.logpdf(PARAMS["mean"], 1, 2).sum()
    assert_follows_its_trace(handlers.lift(program, {"mean": PRIOR}), log_prior=log_prior)


@both
def test_mask_adds_no_constant_for_a_latent_that_nothing_reads(program):
    model = handlers.mask(program, mask=np.array([True, True, False, False]))
    assert_scores(model, brute.tabulate(program, PARAMS, X[:2]).log_likelihood)


def test_mask_of_a_prior():
    def model(x):
        with handlers.mask(mask=False):
            mean = sample("mean", PRIOR)
        with handlers.block(hide=["mean"]):
            handlers.substitute(mixture, {"mean": mean})(x)

    assert_scores(model, plain(mixture).log_likelihood)


@both
def test_reparam(program):
    model = handlers.reparam(handlers.lift(program, {"mean": PRIOR}), {"mean": LocScaleReparam(0)})
    standard = (PARAMS["mean"] - 1) / 2
    log_prior = stats.norm.logpdf(standard).sum()
    assert_scores(model, plain(program).log_likelihood, {"mean_decentered": standard}, X, log_prior)


def test_a_refusal_that_is_kept_leaves_the_models_arrays_in_the_callers_precision():
    with pytest.raises(jaxem.ModelError, match="seed") as kept:
        jaxem.EM(handlers.block(mixture, hide=["z"])).explain(X)
    assert kept.value.__traceback__
    assert jnp.asarray(DECLARED).dtype == np.float32


@both
def test_replay_fixes_a_latent(program):
    site = handlers.trace(handlers.seed(program, 1)).get_trace(X.view())["z"]
    model = handlers.replay(program, {"z": site | {"value": jnp.asarray(LABELS)}})
    assert_scores(model, plain(program).given(z=LABELS).log_likelihood)


def test_scale_repeats_rows():
    weights = np.array([1, 3, 1, 2])
    repeated = brute.tabulate(mixture, PARAMS, np.repeat(X, weights))
    assert_scores(handlers.scale(mixture, weights), repeated.log_likelihood)


def test_scale_repeats_a_chain():
    assert_scores(handlers.scale(chain, 3.0), 3 * plain(chain).log_likelihood)


@both
def test_scope(program):
    model = handlers.scope(program, "left", divider=".")
    assert_scores(model, plain(program).log_likelihood, {"left.mean": PARAMS["mean"]})


@both
def test_scope_of_the_sites_alone(program):
    assert_follows_its_trace(within(program, handlers.scope, prefix="left"))


@both
def test_seed_leaves_a_latent_latent(program):
    assert_scores(handlers.seed(program, 3), plain(program).log_likelihood)


@both
def test_substitute_fixes_a_latent(program):
    model = handlers.substitute(program, {"z": LABELS})
    assert_scores(model, plain(program).given(z=LABELS).log_likelihood)


def test_substitute_fixes_a_parameter():
    def model(x):
        handlers.substitute(mixture, PARAMS)(x)
        sample("other", dist.Normal(param("shift", 0.0)), obs=x[0])

    want = plain(mixture).log_likelihood + stats.norm.logpdf(X[0], 0.5)
    assert_scores(model, want, {"shift": np.array(0.5)})


@both
def test_trace(program):
    assert_scores(handlers.trace(program), plain(program).log_likelihood)


@both
def test_uncondition_is_refused(program):
    assert_refused(handlers.uncondition(program), "'x'|uncondition|observe[sd]")
