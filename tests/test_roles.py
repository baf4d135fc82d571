"""What is likelihood, prior, parameter or latent follows from structure, however it is spelled."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import jaxem
from jaxem.models.parts import positive, real
from support import KEY, q, score

GROUP, Y = np.arange(12) // 4, q(12)
DESIGN = np.eye(3)[GROUP]


def with_effect(mean, prior=lambda: dist.Normal(0, 1)):
    def model(group, design, y):
        with plate("groups", 3):
            effect = sample("effect", prior())
        with plate("rows", len(y)):
            sample("y", dist.Normal(mean(effect, group, design), positive("sd")), obs=y)

    return model


def tau():
    return positive("tau")


LATENTS = {
    "scaled after": with_effect(lambda u, g, _: tau() * u[g]),
    "scaled before": with_effect(lambda u, g, _: (real("mu") + tau() * u)[g]),
    "shifted first": with_effect(lambda u, g, _: jnp.exp(real("log_tau")) * (u[g] - real("b"))),
    "divided": with_effect(lambda u, g, _: u[g] / tau()),
    "a spread for each": with_effect(lambda u, g, _: positive("tau", 3)[g] * u[g]),
    "a matrix": with_effect(lambda u, g, _: (real("root", 3, 3) @ u)[g]),
    "bent": with_effect(lambda u, g, _: tau() * jnp.tanh(u[g])),
    "a power": with_effect(lambda u, g, _: jnp.exp(u[g]) ** tau()),
    "repeated": with_effect(lambda u, *_: tau() * jnp.repeat(u, 4)),
    "mapped": with_effect(lambda u, g, _: jax.lax.map(lambda i: u[i], g) * tau()),
    "closed over": with_effect(lambda u, *_: tau() * u[GROUP]),
    "a design": with_effect(lambda u, _, design: real("mu") + tau() * (design @ u)),
    "one-hot": with_effect(lambda u, g, _: (jax.nn.one_hot(g, 3) * u * tau()).sum(-1)),
    "the rows' own spread": with_effect(
        lambda u, g, _: u[g], lambda: dist.Normal(0, positive("sd"))
    ),
    "truncated": with_effect(lambda u, g, _: u[g], lambda: dist.TruncatedNormal(0, tau(), low=0)),
    "a fitted shape": with_effect(lambda u, g, _: u[g], lambda: dist.Gamma(tau(), tau())),
    "never read": with_effect(lambda *_: real("mu"), lambda: dist.Normal(0, positive("sd"))),
}
PARAMETERS = {
    "added": with_effect(lambda u, g, _: real("mu") + u[g]),
    "a fixed multiple": with_effect(lambda u, g, _: 3 * u[g]),
    "a log link": with_effect(lambda u, g, _: jnp.exp(real("mu") + u[g])),
    "the same, as a product": with_effect(lambda u, g, _: tau() * jnp.exp(u)[g]),
    "a ceiling": with_effect(lambda u, g, _: tau() * jax.nn.sigmoid(u[g])),
    "a last layer": with_effect(lambda u, _, design: jnp.tanh(design @ real("first", 3, 3)) @ u),
    "a softmax": with_effect(lambda u, g, _: jax.nn.softmax(real("b", 3) + u)[g]),
    "a fitted centre": with_effect(lambda u, g, _: u[g], lambda: dist.Normal(real("mu"), 1)),
    "the same, truncated": with_effect(
        lambda u, g, _: u[g], lambda: dist.TruncatedNormal(real("mu"), 1, low=0)
    ),
    "a network": with_effect(lambda u, _, design: tau() * jnp.tanh(design @ u)),
    "a conjugate spread": with_effect(
        lambda u, _, x: x @ u, lambda: dist.Normal(0, positive("sd"))
    ),
    "loadings of a latent": with_effect(lambda u, g, _: u[g] * sample("z", dist.Bernoulli(0.5))),
}


@pytest.mark.parametrize("name", LATENTS)
def test_a_random_effect_is_refused_in_any_spelling(name):
    with pytest.raises(jaxem.ModelError, match="'effect' has a fitted spread"):
        jaxem.EM(LATENTS[name]).explain(GROUP, DESIGN, Y)


@pytest.mark.parametrize("name", PARAMETERS)
def test_its_neighbours_are_parameters(name):
    explanation = jaxem.EM(PARAMETERS[name]).explain(GROUP, DESIGN, Y)
    assert explanation.roles["effect"] == "parameter with a prior"
    assert "'effect': parameter with a prior" in str(explanation)


def test_effects_that_sum_to_zero_are_effects_too():
    def model(y):
        effect = sample("effect", dist.ZeroSumNormal(1.0, (3,)))
        with plate("rows", len(y)):
            sample("y", dist.Normal(tau() * effect[GROUP]), obs=y)

    with pytest.raises(jaxem.ModelError, match="'effect' has a fitted spread"):
        jaxem.EM(model).explain(Y)


@pytest.mark.parametrize("step", [lambda x: x > 0, jnp.sign, jnp.floor])
def test_a_parameter_with_no_slope_is_refused(step):
    model = with_effect(lambda u, g, _: u[g] + step(g - real("cut")))
    with pytest.raises(jaxem.ModelError, match=r"'cut'.*no slope"):
        jaxem.EM(model).explain(GROUP, DESIGN, Y)


def test_an_effect_along_a_plate_is_refused_under_reparam_unless_asked_for():
    def model(x):
        spread = sample("spread", dist.HalfNormal(1.0))
        with plate("raters", 3):
            effect = sample("effect", dist.Normal(0.0, spread))
            with plate("items", 4):
                sample("x", dist.Normal(effect), obs=x)

    decentred, x = handlers.reparam(model, {"effect": LocScaleReparam(0)}), Y.reshape(4, 3)
    with pytest.raises(jaxem.ModelError, match="'effect_decentered'"):
        jaxem.EM(decentred).explain(x)
    assert "effect_decentered" in jaxem.EM(decentred, latents=()).explain(x).updates
    with pytest.raises(jaxem.ModelError, match="`latents` names 'effect'"):
        jaxem.EM(model, latents=["effect"]).explain(x)


@pytest.mark.parametrize("way", ["scanned", "indexed by the step", "summed up"])
def test_a_value_for_each_step_is_refused(way):
    def model(y):
        level = sample("level", dist.Normal(jnp.zeros(len(y))).to_event(1))

        def step(_, inputs):
            t, own, y = inputs
            sample("y", dist.Normal(level[t] if way == "indexed by the step" else own), obs=y)
            return None, None

        scan(step, None, (jnp.arange(len(y)), level.cumsum() if way == "summed up" else level, y))

    with pytest.raises(jaxem.ModelError, match="'level' has one value for each row or time step"):
        jaxem.EM(model).explain(Y)


def test_a_factor_in_the_plate_of_the_components_does_not_make_rows_of_them():
    def model(y):
        with plate("components", 2):
            mean = sample("mean", dist.Normal())
            factor("penalty", -(mean**2))
        with plate("rows", len(y)):
            sample("y", dist.Normal(mean[sample("z", dist.Bernoulli(0.5))]), obs=y)

    assert jaxem.EM(model).at({"mean": np.zeros(2)}, Y).sample_size == len(Y)


def survival(times, censored_at=6.0):
    rate = positive("rate")
    factor("censored", -rate * censored_at)
    with plate("rows", len(times)):
        sample("times", dist.Exponential(rate), obs=times)


@pytest.mark.parametrize("censored_at", [(), (6,), (np.array(6.0),)])
def test_a_factor_is_likelihood_however_its_data_arrive(censored_at):
    fit = jaxem.EM(survival).at({"rate": 1.0}, np.array([0.5, 1.0, 2.5]), *censored_at)
    assert fit.log_likelihood == fit.objective == pytest.approx(-10)
    assert fit.sample_size == 3


def test_a_term_outside_the_plate_counts_once_when_cores_share_the_rows():
    fit = jaxem.EM(survival, num_starts=1).run(KEY, np.ones(1_000_000), 3e6)
    assert fit.params["rate"] == pytest.approx(0.25)


def test_the_bootstrap_holds_a_term_outside_the_plate_fixed():
    fit = jaxem.EM(survival, num_starts=1).run(KEY, np.ones(4))
    np.testing.assert_allclose(
        jaxem.bootstrap(fit, KEY, num_replicates=5).samples["rate"], 0.4, 1e-5
    )


def test_the_bootstrap_refuses_a_lone_chain_beside_a_plate():
    def model(counts, y):
        jaxem.models.poisson_hmm(counts, 2)
        with plate("rows", len(y)):
            sample("y", dist.Normal(real("mu")), obs=y)

    em = jaxem.EM(model, init_params={"rate": [1, 9]}, num_starts=1)
    with pytest.raises(jaxem.DataError, match="'state'"):
        jaxem.bootstrap(em.run(KEY, np.array([0, 1, 2, 9, 8, 12, 1, 0]), Y), KEY)


FIXED = {
    "continuous": (dist.Gamma(2.0, 1.0), 2.0, stats.gamma.logpdf(2, 2)),
    "discrete": (dist.Binomial(3, 0.5), 2, np.log(3 / 8)),
    "a mixture": (
        dist.Mixture(dist.Categorical(np.array([0.25, 0.75])), dist.Normal(np.arange(2.0))),
        2.0,
        np.log(stats.norm.pdf(2, [0, 1]) @ [0.25, 0.75]),
    ),
}


@pytest.mark.parametrize("name", FIXED)
@pytest.mark.parametrize("as_array", [False, True])
def test_a_site_that_reads_nothing_is_likelihood_only_in_the_units_plate(name, as_array):
    prior, value, density = FIXED[name]

    def model(fixed, covariate, y):
        spread = sample("spread", prior, obs=fixed)
        with plate("rows", len(y)):
            sample("covariate", dist.Normal(), obs=covariate)
            sample("y", dist.Normal(real("mu"), spread), obs=y)

    fit = jaxem.EM(model).at({"mu": 0.0}, np.array(value) if as_array else value, Y, Y)
    assert fit.log_likelihood == pytest.approx(stats.norm.logpdf(Y, 0, [[1], [2]]).sum())
    assert fit.objective - fit.log_likelihood == pytest.approx(density)


def test_a_fixed_parameter_outside_its_support_is_refused():
    def model(y):
        sample("spread", dist.Exponential(), obs=-1.0)
        with plate("rows", len(y)):
            sample("y", dist.Normal(real("mu")), obs=y)

    with pytest.raises(jaxem.DataError, match="'spread'"):
        score(model, Y)
