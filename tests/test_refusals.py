"""Programs outside what jaxem can solve exactly are refused, by the name of the site."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan

import jaxem
from jaxem.models.parts import positive, real, simplex
from support import REFUSALS, assert_names, q, run

X = q(12)
GROUP = np.arange(12) % 3
WEIGHTS = 1.0 + GROUP


def observe(mean):
    numpyro.sample("outcome", dist.Normal(mean, positive("sd")), obs=X)


def pick():
    return numpyro.sample("culprit", dist.Categorical(simplex("weights", 2)))


def continuous_per_row():
    with numpyro.plate("rows", 12):
        observe(numpyro.sample("culprit", dist.Normal(0.0, 1.0)))


def continuous_per_row_outside_the_plate():
    effect = numpyro.sample("culprit", dist.Normal(0.0, 1.0).expand([12]).to_event(1))
    with numpyro.plate("rows", 12):
        observe(effect)


def continuous_per_step():
    sd = positive("sd")

    def step(previous, x):
        level = numpyro.sample("culprit", dist.Normal(previous, 1.0))
        numpyro.sample("outcome", dist.Normal(level, sd), obs=x)
        return level, None

    scan(step, 0.0, X)


def centred_random_effect():
    spread = positive("spread")
    with numpyro.plate("groups", 3):
        effect = numpyro.sample("culprit", dist.Normal(0.0, spread))
    with numpyro.plate("rows", 12):
        observe(effect[GROUP])


def random_effect_with_a_prior_on_its_spread():
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("groups", 3):
        effect = numpyro.sample("culprit", dist.Normal(0.0, spread))
    with numpyro.plate("rows", 12):
        observe(effect[GROUP])


def non_centred_random_effect():
    spread = positive("spread")
    with numpyro.plate("groups", 3):
        effect = numpyro.sample("culprit", dist.Normal(0.0, 1.0))
    with numpyro.plate("rows", 12):
        observe(spread * effect[GROUP])


def latent_with_infinite_support():
    rate = positive("rate")
    with numpyro.plate("rows", 12):
        observe(1.0 * numpyro.sample("culprit", dist.Poisson(rate)))


def scale_on_the_observation_alone():
    weights, mean = simplex("weights", 2), real("mean", 2)
    with numpyro.plate("rows", 12):
        z = numpyro.sample("z", dist.Categorical(weights))
        with handlers.scale(scale=WEIGHTS):
            numpyro.sample("culprit", dist.Normal(mean[z], 1.0), obs=X)


def scale_on_the_latent_alone():
    with numpyro.plate("rows", 12):
        with handlers.scale(scale=WEIGHTS):
            z = pick()
        observe(real("mean", 2)[z])


def subsampled_plate():
    mean = real("mean")
    with numpyro.plate("culprit", 12, subsample_size=4) as rows:
        numpyro.sample("outcome", dist.Normal(mean, 1.0), obs=jnp.asarray(X)[rows])


def present_site_reads_a_masked_label():
    with numpyro.plate("rows", 12):
        with handlers.mask(mask=GROUP > 0):
            labels = np.where(GROUP > 1, np.nan, GROUP)
            z = numpyro.sample("culprit", dist.Bernoulli(0.5), obs=labels)
        observe(real("mean", 2)[z])


def partly_missing_dirichlet():
    shares = np.array([[0.2, 0.3, 0.5], [0.4, np.nan, np.nan], [0.1, 0.6, 0.3]])
    concentration = positive("concentration", 3)
    with numpyro.plate("rows", 3):
        numpyro.sample("culprit", dist.Dirichlet(concentration), obs=shares)


def partly_missing_multinomial():
    counts = np.array([[2, 3, 5], [4, np.nan, np.nan], [1, 6, 3]])
    probs = simplex("probs", 3)
    with numpyro.plate("rows", 3):
        numpyro.sample("culprit", dist.Multinomial(10, probs), obs=counts)


def missing_value_that_another_site_reads():
    mean, slope = real("mean"), real("slope")
    with numpyro.plate("rows", 12):
        x = numpyro.sample("culprit", dist.Normal(mean, 1.0), obs=np.where(GROUP > 0, X, np.nan))
        observe(slope * x)


def masked_value_that_another_site_reads():
    mean, slope = real("mean"), real("slope")
    with numpyro.plate("rows", 12):
        observe(slope * numpyro.sample("culprit", dist.Normal(mean, 1), obs=X, obs_mask=GROUP > 0))


@pytest.mark.parametrize(
    "model",
    [
        continuous_per_row,
        continuous_per_row_outside_the_plate,
        continuous_per_step,
        centred_random_effect,
        random_effect_with_a_prior_on_its_spread,
        non_centred_random_effect,
        latent_with_infinite_support,
        subsampled_plate,
    ],
)
def test_unsupported_programs(model):
    with pytest.raises(jaxem.ModelError) as refusal:
        run(model)
    assert_names(refusal.value, "culprit")


# The values of a weight, mask or gap decide these, so either error may be the one to say so.
@pytest.mark.parametrize(
    "model",
    [
        scale_on_the_observation_alone,
        scale_on_the_latent_alone,
        present_site_reads_a_masked_label,
        partly_missing_dirichlet,
        partly_missing_multinomial,
        missing_value_that_another_site_reads,
        masked_value_that_another_site_reads,
    ],
)
def test_unsupported_weights_masks_and_gaps(model):
    with pytest.raises(REFUSALS) as refusal:
        run(model)
    assert_names(refusal.value, r"culprit(_unobserved|_observed)?")


def test_a_prior_of_fixed_spread_on_group_means_is_no_random_effect():
    def model():
        with numpyro.plate("groups", 3):
            effect = numpyro.sample("effect", dist.Normal(0.0, 1.0))
        with numpyro.plate("rows", 12):
            numpyro.sample("outcome", dist.Normal(effect[GROUP], 1.0), obs=X)

    expected = np.bincount(GROUP, X) / (4 + 1)
    np.testing.assert_allclose(run(model).params["effect"], expected, atol=1e-8)


@pytest.mark.parametrize("error", REFUSALS)
def test_refusals_are_value_errors(error):
    assert issubclass(error, ValueError)
