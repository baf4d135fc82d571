"""Every spelling of a conjugate model gets its closed form, and that form is the textbook's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.funsor import config_enumerate
from numpyro.distributions import constraints
from numpyro.ops.indexing import Vindex
from scipy.special import expit, logit, softmax

import jaxem
from cases import CASES, to_params
from jaxem.models.parts import positive, positive_definite, real, simplex
from support import KEY, assert_params, plain_em


def unit(name, *shape):
    return numpyro.param(name, jnp.full(shape, 0.5), constraint=constraints.unit_interval)


def coins(select, **marks):
    def model(heads, tosses):
        prob = unit("prob", 2)
        with numpyro.plate("rows", len(heads)):
            z = numpyro.sample("z", dist.Categorical(jnp.array([0.5, 0.5])), **marks)
            numpyro.sample("heads", dist.Binomial(tosses, select(prob, z)), obs=heads)

    return model


def unnamed_coins(heads, tosses):
    mixture = dist.MixtureGeneral(
        dist.Categorical(jnp.array([0.5, 0.5])),
        [dist.Binomial(tosses, prob) for prob in unit("prob", 2)],
        support=constraints.integer_interval(0, tosses),
    )
    with numpyro.plate("rows", len(heads)):
        numpyro.sample("heads", mixture, obs=heads)


COINS = {
    "index": coins(lambda prob, z: prob[z]),
    "where": coins(lambda prob, z: jnp.where(z, prob[1], prob[0])),
    "Vindex": coins(lambda prob, z: Vindex(prob)[z]),
    "take": coins(jnp.take),
    "one-hot matmul": coins(lambda prob, z: jax.nn.one_hot(z, 2) @ prob),
    "one-hot product": coins(lambda prob, z: (jnp.eye(2)[z] * prob).sum(-1)),
    "blend": coins(lambda prob, z: (1 - z) * prob[0] + z * prob[1]),
    "infer mark": coins(lambda prob, z: prob[z], infer={"enumerate": "parallel"}),
    "config_enumerate": config_enumerate(coins(lambda prob, z: prob[z])),
    "MixtureGeneral": unnamed_coins,
}


@pytest.mark.parametrize("name", COINS)
def test_every_way_to_select_a_component(name):
    case = CASES["two_coins"]
    iterates = case.reference["em_iterates"]
    em = plain_em(COINS[name], 10, to_params(iterates["0"]["params"]))
    assert em.explain(*case.args).updates["prob"].closed_form
    assert_params(em.run(KEY, *case.args).params, to_params(iterates["10"]["params"]), atol=1e-8)


# The spellings below all start with equal components, so an anchor site alone sets the first
# responsibilities. Many can then share one program, and one step of each is a weighted moment.
N = 30
RNG = np.random.default_rng(0)
ANCHOR = RNG.normal(size=N)
RESPONSIBILITY = expit(np.outer([-2, 2], ANCHOR))
SIZE = RESPONSIBILITY.sum(1)

REAL = RNG.normal(1, 2, N)
POSITIVE = RNG.gamma(2, size=N)
COUNT = RNG.binomial(6, 0.4, N)
FLIP = RNG.integers(2, size=N)
LEVEL = RNG.integers(3, size=N)
TALLY = RNG.multinomial(5, [0.2, 0.3, 0.5], N)
VECTOR = RNG.normal(size=(N, 3)) @ RNG.normal(size=(3, 3))
DESIGN = np.column_stack([np.ones(N), RNG.normal(size=N)])


def total(x):
    return RESPONSIBILITY @ x


def mean(x):
    return (total(x).T / SIZE).T


def sd(x):
    return np.sqrt(mean(x**2) - mean(x) ** 2)


COV = np.array([np.cov(VECTOR.T, aweights=r, ddof=0) for r in RESPONSIBILITY])
COEF = np.array([np.polyfit(DESIGN[:, 1], REAL, 1, w=np.sqrt(r))[::-1] for r in RESPONSIBILITY])
RESIDUAL_SD = np.sqrt((RESPONSIBILITY * (REAL - COEF @ DESIGN.T) ** 2).sum(1) / SIZE)


@dataclass
class Spelling:
    """A site's distribution given z, its data, and its parameters after one step."""

    distribution: Callable
    data: np.ndarray
    expected: dict


def prior(name, distribution):
    return numpyro.sample(name, distribution.expand([2]).to_event(1))


def lower_cholesky(name):
    identities = jnp.tile(jnp.eye(3), (2, 1, 1))
    return numpyro.param(name, identities, constraint=constraints.lower_cholesky)


DISCRETE = {
    "Bernoulli": Spelling(lambda z: dist.Bernoulli(unit("p", 2)[z]), FLIP, {"p": mean(FLIP)}),
    "Bernoulli logits": Spelling(
        lambda z: dist.Bernoulli(logits=real("p", 2)[z]), FLIP, {"p": logit(mean(FLIP))}
    ),
    "Binomial": Spelling(
        lambda z: dist.Binomial(6, unit("p", 2)[z]), COUNT, {"p": mean(COUNT) / 6}
    ),
    "Binomial logits": Spelling(
        lambda z: dist.Binomial(6, logits=real("p", 2)[z]), COUNT, {"p": logit(mean(COUNT) / 6)}
    ),
    "Geometric": Spelling(
        lambda z: dist.Geometric(unit("p", 2)[z]), COUNT, {"p": 1 / (1 + mean(COUNT))}
    ),
    "Geometric logits": Spelling(
        lambda z: dist.Geometric(logits=real("p", 2)[z]), COUNT, {"p": -np.log(mean(COUNT))}
    ),
    "Poisson": Spelling(lambda z: dist.Poisson(positive("p", 2)[z]), COUNT, {"p": mean(COUNT)}),
    "Categorical": Spelling(
        lambda z: dist.Categorical(simplex("p", 2, 3)[z]), LEVEL, {"p": mean(np.eye(3)[LEVEL])}
    ),
    "Categorical logits": Spelling(
        lambda z: dist.Categorical(logits=real("logits", 2, 3)[z]),
        LEVEL,
        {"logits": mean(np.eye(3)[LEVEL])},
    ),
    "Multinomial": Spelling(
        lambda z: dist.Multinomial(5, simplex("p", 2, 3)[z]), TALLY, {"p": mean(TALLY) / 5}
    ),
    "Multinomial logits": Spelling(
        lambda z: dist.Multinomial(5, logits=real("logits", 2, 3)[z]),
        TALLY,
        {"logits": mean(TALLY) / 5},
    ),
}
SCALAR = {
    "Normal": Spelling(
        lambda z: dist.Normal(real("loc", 2)[z], positive("sd", 2)[z]),
        REAL,
        {"loc": mean(REAL), "sd": sd(REAL)},
    ),
    "shared sd": Spelling(
        lambda z: dist.Normal(real("loc", 2)[z], positive("sd")),
        REAL,
        {"loc": mean(REAL), "sd": np.sqrt(SIZE @ sd(REAL) ** 2 / N)},
    ),
    "LogNormal": Spelling(
        lambda z: dist.LogNormal(real("loc", 2)[z], positive("sd", 2)[z]),
        POSITIVE,
        {"loc": mean(np.log(POSITIVE)), "sd": sd(np.log(POSITIVE))},
    ),
    "Exponential": Spelling(
        lambda z: dist.Exponential(positive("rate", 2)[z]), POSITIVE, {"rate": 1 / mean(POSITIVE)}
    ),
    "regression": Spelling(
        lambda z: dist.Normal((real("coef", 2, 2)[z] * DESIGN).sum(-1), positive("sd", 2)[z]),
        REAL,
        {"coef": COEF, "sd": RESIDUAL_SD},
    ),
}
MULTIVARIATE = {
    "covariance": Spelling(
        lambda z: dist.MultivariateNormal(real("loc", 2, 3)[z], positive_definite("m", 2, 3, 3)[z]),
        VECTOR,
        {"loc": mean(VECTOR), "m": COV},
    ),
    "precision": Spelling(
        lambda z: dist.MultivariateNormal(
            real("loc", 2, 3)[z], precision_matrix=positive_definite("m", 2, 3, 3)[z]
        ),
        VECTOR,
        {"loc": mean(VECTOR), "m": np.linalg.inv(COV)},
    ),
    "scale_tril": Spelling(
        lambda z: dist.MultivariateNormal(real("loc", 2, 3)[z], scale_tril=lower_cholesky("m")[z]),
        VECTOR,
        {"loc": mean(VECTOR), "m": np.linalg.cholesky(COV)},
    ),
    "shared covariance": Spelling(
        lambda z: dist.MultivariateNormal(real("loc", 2, 3)[z], positive_definite("m", 3, 3)),
        VECTOR,
        {"loc": mean(VECTOR), "m": np.average(COV, axis=0, weights=SIZE)},
    ),
    "diagonal": Spelling(
        lambda z: dist.Normal(real("loc", 2, 3)[z], positive("sd", 2, 3)[z]).to_event(1),
        VECTOR,
        {"loc": mean(VECTOR), "sd": sd(VECTOR)},
    ),
    "spherical": Spelling(
        lambda z: dist.Normal(real("loc", 2, 3)[z], positive("sd", 2)[z, None]).to_event(1),
        VECTOR,
        {"loc": mean(VECTOR), "sd": np.sqrt(np.mean(sd(VECTOR) ** 2, axis=1))},
    ),
}
CONJUGATE = {
    "Beta prior": Spelling(
        lambda z: dist.Binomial(6, prior("p", dist.Beta(2.0, 4.0))[z]),
        COUNT,
        {"p": (total(COUNT) + 1) / (6 * SIZE + 4)},
    ),
    "Dirichlet prior": Spelling(
        lambda z: dist.Categorical(prior("p", dist.Dirichlet(jnp.array([2.0, 3, 4])))[z]),
        LEVEL,
        {"p": (total(np.eye(3)[LEVEL]) + np.array([1, 2, 3])) / (SIZE[:, None] + 6)},
    ),
    "Gamma prior on Poisson": Spelling(
        lambda z: dist.Poisson(prior("rate", dist.Gamma(3.0, 2.0))[z]),
        COUNT,
        {"rate": (total(COUNT) + 2) / (SIZE + 2)},
    ),
    "Gamma prior on Exponential": Spelling(
        lambda z: dist.Exponential(prior("rate", dist.Gamma(3.0, 2.0))[z]),
        POSITIVE,
        {"rate": (SIZE + 2) / (total(POSITIVE) + 2)},
    ),
    "Normal prior": Spelling(
        lambda z: dist.Normal(prior("loc", dist.Normal(3.0, 0.5))[z], 2.0),
        REAL,
        {"loc": (total(REAL) / 4 + 3 * 4) / (SIZE / 4 + 4)},
    ),
}
GROUPS = [DISCRETE, SCALAR, MULTIVARIATE, CONJUGATE]


def program(spellings):
    def model():
        rows = numpyro.plate("rows", N)
        with rows:
            z = numpyro.sample("z", dist.Categorical(jnp.array([0.5, 0.5])))
            numpyro.sample("anchor", dist.Normal(2.0 * z - 1, 1.0), obs=ANCHOR)
        for name, spelling in spellings.items():
            with handlers.scope(prefix=name):
                distribution = spelling.distribution(z)
            with rows:
                numpyro.sample(name, distribution, obs=spelling.data)

    return model


@cache
def after_one_step(group):
    spellings = GROUPS[group]
    # A prior has no declared value, so these are given equal components by hand.
    start = {
        f"{name}/{param}": np.broadcast_to(value[0], value.shape).copy()
        for name in spellings.keys() & CONJUGATE.keys()
        for param, value in spellings[name].expected.items()
    }
    return plain_em(program(spellings), 1, start or None).run(KEY).params


EACH = [pytest.param(i, name, id=name) for i, group in enumerate(GROUPS) for name in group]


@pytest.mark.parametrize(("group", "name"), EACH)
def test_the_update_is_in_closed_form(group, name):
    spelling = GROUPS[group][name]
    updates = jaxem.EM(program({name: spelling})).explain().updates
    assert all(updates[f"{name}/{param}"].closed_form for param in spelling.expected)


@pytest.mark.parametrize(("group", "name"), EACH)
def test_one_step_gives_the_weighted_moments(group, name):
    for param, expected in GROUPS[group][name].expected.items():
        found = np.asarray(after_one_step(group)[f"{name}/{param}"])
        # Adding a constant to a row of logits changes nothing, so they compare as probabilities.
        found = softmax(found, axis=-1) if param == "logits" else found
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10, err_msg=param)


def test_items_in_a_plate_are_items_in_an_event():
    def model(x):
        loc, spread = real("loc", 2, 3), positive("sd", 2, 3)
        with numpyro.plate("rows", N, dim=-2):
            z = numpyro.sample("z", dist.Categorical(jnp.array([0.5, 0.5])))
            numpyro.sample("anchor", dist.Normal(2.0 * z - 1, 1.0), obs=ANCHOR[:, None])
            with numpyro.plate("columns", 3, dim=-1) as column:
                numpyro.sample("x", dist.Normal(loc[z, column], spread[z, column]), obs=x)

    em = plain_em(model, 1)
    assert all(update.closed_form for update in em.explain(VECTOR).updates.values())
    assert_params(em.run(KEY, VECTOR).params, MULTIVARIATE["diagonal"].expected, rtol=1e-8)


def test_a_mixture_of_one_family():
    def model(x):
        loc = numpyro.param("loc", jnp.array([-1.0, 1.0]))
        mixture = dist.MixtureSameFamily(
            dist.Categorical(simplex("weights", 2)), dist.Normal(loc, positive("sd", 2))
        )
        with numpyro.plate("rows", N):
            numpyro.sample("x", mixture, obs=x)

    em = plain_em(model, 1)
    assert all(update.closed_form for update in em.explain(ANCHOR).updates.values())
    expected = {"weights": SIZE / N, "loc": mean(ANCHOR), "sd": sd(ANCHOR)}
    assert_params(em.run(KEY, ANCHOR).params, expected, rtol=1e-8)


NUMERICAL = {
    "Gamma": Spelling(lambda z: dist.Gamma(positive("p", 2)[z], 1.0), POSITIVE, {}),
    "StudentT": Spelling(lambda z: dist.StudentT(4.0, real("p", 2)[z]), REAL, {}),
    "clipped": Spelling(lambda z: dist.Normal(jnp.minimum(real("p", 2)[z], 50.0)), REAL, {}),
    "stepped": Spelling(lambda z: dist.Normal((p := real("p", 2))[z] + (p[0] > 50)), REAL, {}),
    "LogNormal prior": Spelling(lambda z: dist.Poisson(prior("p", dist.LogNormal())[z]), COUNT, {}),
}


@pytest.mark.parametrize("name", NUMERICAL)
def test_a_numerical_block_leaves_the_others_in_closed_form(name):
    model = program({name: NUMERICAL[name], "Poisson": DISCRETE["Poisson"]})
    updates = jaxem.EM(model).explain().updates
    assert not updates[f"{name}/p"].closed_form
    assert updates["Poisson/p"].closed_form
