"""One small problem for each feature of a plate model, at any number of rows.

Most have two classes, and declare values near enough to the truth to serve as the shared start.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.nn import logsumexp
from numpyro import handlers, param, plate, sample
from numpyro.distributions import constraints

from benchmarks import workloads
from benchmarks.workloads import Workload
from jaxem import models


def _real(name, values):
    return param(name, jnp.array(values))


def _positive(name, values):
    return param(name, jnp.array(values), constraint=constraints.positive)


def _chance(name, values):
    return param(name, jnp.array(values), constraint=constraints.unit_interval)


def _simplex(name, values):
    return param(name, jnp.array(values), constraint=constraints.simplex)


def _classes(name="weights"):
    return dist.Categorical(_simplex(name, [0.5, 0.5]))


def _gaussians():
    return _real("mean", [-1.0, 1.0]), _positive("sd", [1.5, 1.5])


def _draw(rows):
    """A generator, and each row's true class."""
    rng = np.random.default_rng(0)
    return rng, (rng.random(rows) < 0.4).astype(int)


def _design(rng, rows):
    return np.column_stack([np.ones(rows), rng.normal(size=(rows, 2))])


def _with_data(work, data):
    return replace(work, args=(data, *work.args[1:]))


def diagonal(rows):
    return workloads.gaussian_mixture(rows, 4, 3, "diagonal")


def shared_covariance(rows):
    return workloads.gaussian_mixture(rows, 4, 3, "tied")


def categorical_items(rows):
    return workloads.latent_class(rows, 5, 3, levels=3)


def row_weights(rows):
    rng, _ = _draw(rows)
    return replace(diagonal(rows), kwargs={"row_weights": rng.integers(1, 4, rows).astype(float)})


def missing_scalars(rows):
    work = diagonal(rows)
    x = work.args[0]
    return _with_data(work, np.where(np.random.default_rng(1).random(x.shape) < 0.1, np.nan, x))


def priors(rows):
    def model(x, components, _):
        weights = sample("weights", dist.Dirichlet(jnp.full(components, 2.0)))
        shape = (components, x.shape[1])
        mean = sample("mean", dist.Normal(0, 10).expand(shape).to_event(2))
        sd = sample("sd", dist.LogNormal(0, 1).expand(shape).to_event(2))
        with plate("rows", len(x)):
            z = sample("z", dist.Categorical(weights))
            sample("x", dist.Normal(mean[z], sd[z]).to_event(1), obs=x)

    return replace(diagonal(rows), model=model)


def class_covariates(rows):
    work = workloads.latent_class(rows, 6, 3)
    rng = np.random.default_rng(1)
    design = _design(rng, rows)
    design[:, 1] += work.args[0][:, 0]
    start = {"item_probs": work.start["item_probs"], "class_coef": np.zeros((2, 3))}
    return replace(work, start=start, kwargs={"design": design})


def mixed_model(table, _):
    """Two spherical Gaussian columns, then three binary ones."""
    classes = _classes()
    mean, sd = _real("mean", np.zeros((2, 2))), _positive("sd", np.ones(2))
    chance = _chance("chance", np.full((2, 3), 0.5))
    with plate("rows", len(table)):
        z = sample("z", classes)
        sample("x", dist.Normal(mean[z], sd[z][..., None]).to_event(1), obs=table[:, :2])
        sample("items", dist.Bernoulli(chance[z]).to_event(1), obs=table[:, 2:])


def mixed_types(rows):
    rng, z = _draw(rows)
    z = z[:, None]
    table = np.hstack([rng.normal(2 * z, 1, (rows, 2)), rng.random((rows, 3)) < 0.3 + 0.4 * z])
    start = {"mean": np.array([[0.5, 0.5], [1.5, 1.5]]), "sd": np.full(2, 1.5)}
    return Workload(mixed_model, (table, 2), {**start, "chance": np.full((2, 3), 0.5)})


def closed_forms(rows):
    def model(counts, failures, waits, sizes, votes):
        classes = _classes()
        rate, chance = _positive("rate", [3.0, 4.0]), _chance("chance", [0.4, 0.5])
        hazard, shares = _positive("hazard", [1.0, 2.0]), _simplex("shares", np.full((2, 4), 0.25))
        mean, sd = _gaussians()
        with plate("rows", len(counts)):
            z = sample("z", classes)
            sample("counts", dist.Poisson(rate[z]), obs=counts)
            sample("failures", dist.Geometric(chance[z]), obs=failures)
            sample("waits", dist.Exponential(hazard[z]), obs=waits)
            sample("sizes", dist.LogNormal(mean[z], sd[z]), obs=sizes)
            sample("votes", dist.Multinomial(5, shares[z]), obs=votes)

    rng, z = _draw(rows)
    shares = np.array([[0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4]])
    data = (
        rng.poisson(2 + 3 * z),
        rng.geometric(0.3 + 0.3 * z) - 1,
        rng.exponential(1 / (1 + 2 * z)),
        rng.lognormal(z),
        rng.multinomial(5, shares[z]),
    )
    return Workload(model, data)


def numerical_on_statistics(rows):
    def model(sizes, fractions, shares, angles):
        classes = _classes()
        shape, rate = _positive("shape", [2.0, 4.0]), _positive("rate", [1.0, 1.0])
        a, b = _positive("a", [2.0, 3.0]), _positive("b", [3.0, 2.0])
        alpha = _positive("alpha", np.full((2, 3), 2.0))
        heading, focus = _real("heading", [0.2, 0.8]), _positive("focus", [1.0, 1.0])
        with plate("rows", len(sizes)):
            z = sample("z", classes)
            sample("sizes", dist.Gamma(shape[z], rate[z]), obs=sizes)
            sample("fractions", dist.Beta(a[z], b[z]), obs=fractions)
            sample("shares", dist.Dirichlet(alpha[z]), obs=shares)
            sample("angles", dist.VonMises(heading[z], focus[z]), obs=angles)

    rng, z = _draw(rows)
    parts = rng.gamma(np.array([[2, 3, 4], [4, 3, 2]])[z])
    shares = parts / parts.sum(1, keepdims=True)
    data = rng.gamma(2 + 4 * z), rng.beta(2 + 3 * z, 5 - 3 * z), shares, rng.vonmises(z, 2)
    return Workload(model, data)


class _Secant(dist.Distribution):
    """A user's own distribution: the hyperbolic secant."""

    support = constraints.real
    pytree_data_fields = ("loc",)

    def __init__(self, loc):
        self.loc = loc
        super().__init__(jnp.shape(loc))

    def log_prob(self, value):
        return jnp.log(2 / jnp.pi) - jnp.logaddexp(value - self.loc, self.loc - value)


def numerical_on_rows(rows):
    def model(x, counts, y):
        classes = _classes()
        mean, sd = _gaussians()
        rate, size = _positive("rate", [3.0, 5.0]), _positive("size", [2.0, 2.0])
        loc = _real("loc", [0.0, 1.0])
        numpyro.factor("penalty", -0.1 * jnp.sum(loc**2))
        with plate("rows", len(x)):
            z = sample("z", classes)
            sample("x", dist.StudentT(4.0, mean[z], sd[z]), obs=x)
            sample("counts", dist.NegativeBinomial2(rate[z], size[z]), obs=counts)
            sample("y", _Secant(loc[z]), obs=y)

    rng, z = _draw(rows)
    counts = rng.negative_binomial(3, 0.6 - 0.3 * z)
    return Workload(model, (3 * z - 1.5 + rng.standard_t(4, rows), counts, rng.logistic(2 * z)))


def regressions(rows):
    rng, z = _draw(rows)
    design, coef = _design(rng, rows), np.array([[-1.0, 2.0, 0.5], [2.0, -1.0, 1.0]])
    y = rng.normal(np.sum(coef[z] * design, axis=1))
    return Workload(models.regression_mixture, (design, y, 2), {"coef": coef / 2})


def zero_inflation(rows):
    rng = np.random.default_rng(0)
    design = _design(rng, rows)
    can_count = rng.logistic(design @ [-1.0, 0.5, 0.0]) < 0
    counts = rng.poisson(np.exp(design @ [1.0, 0.3, -0.3])) * can_count

    def summed(design, counts):
        zero_coef, count_coef = _real("zero_coef", np.zeros(3)), _real("count_coef", np.zeros(3))
        poisson = dist.Poisson(jnp.exp(design @ count_coef))
        with plate("rows", len(counts)):
            inflated = dist.ZeroInflatedDistribution(poisson, gate_logits=design @ zero_coef)
            sample("counts", inflated, obs=counts)

    return Workload(models.zero_inflated_poisson, (design, counts), svi_model=summed)


def missing_in_a_row(rows):
    def summed(x):
        mean = _real("mean", np.zeros(3))
        cov = param("cov", jnp.eye(3), constraint=constraints.positive_definite)
        whole = dist.MultivariateNormal(mean, cov).log_prob(jnp.nan_to_num(x))
        part = dist.MultivariateNormal(mean[:2], cov[:2, :2]).log_prob(x[:, :2])
        numpyro.factor("x", jnp.where(jnp.isnan(x[:, 2]), part, whole).sum())

    rng, hidden = _draw(rows)
    x = rng.multivariate_normal([1.0, 0.0, -1.0], np.eye(3) + 0.7, rows)
    x[hidden == 1, 2] = np.nan
    return Workload(models.incomplete_normal, (x,), svi_model=summed)


def partial_labels(rows):
    def model(x, labels):
        classes, (mean, sd) = _classes(), _gaussians()
        with plate("rows", len(x)):
            z = sample("z", classes, obs=labels)
            sample("x", dist.Normal(mean[z], sd[z]), obs=x)

    def summed(x, labels):
        joint = _classes().logits + dist.Normal(*_gaussians()).log_prob(x[:, None])
        possible = jnp.isnan(labels)[:, None] | (labels[:, None] == jnp.arange(2))
        numpyro.factor("x", logsumexp(jnp.where(possible, joint, -jnp.inf), axis=1).sum())

    rng, z = _draw(rows)
    labels = np.where(rng.random(rows) < 0.1, z, np.nan)
    return Workload(model, (rng.normal(3 * z - 1.5), labels), svi_model=summed)


def two_latents(rows):
    def model(x):
        first, second = _classes(), dist.Bernoulli(0.5)
        mean, shift, sd = _real("mean", [-2.0, 2.0]), _real("shift", 2.0), _positive("sd", 1.5)
        with plate("rows", len(x)):
            centre = mean[sample("z", first)] + shift * sample("shifted", second)
            sample("x", dist.Normal(centre, sd), obs=x)

    rng, z = _draw(rows)
    return Workload(model, (rng.normal(7 * z - 4 + 3 * rng.integers(2, size=rows)),))


def groups(rows):
    def model(x, present):
        classes, (mean, sd) = _classes(), _gaussians()
        with plate("groups", len(x), dim=-2):
            z = sample("z", classes)
            with plate("rows", x.shape[1], dim=-1), handlers.mask(mask=present):
                sample("x", dist.Normal(mean[z], sd[z]), obs=x)

    rng, z = _draw(rows // 5)
    x = rng.normal(z[:, None] - 0.5, 1, (len(z), 5))
    return Workload(model, (x, np.arange(5) < rng.integers(3, 6, (len(z), 1))))


def long_format(rows):
    start = {"confusion": np.tile(0.5 * np.eye(2) + 0.25, (8, 1, 1))}

    def summed(item, rater, rating, items, *_):
        evidence = jnp.log(_simplex("confusion", start["confusion"]))[rater, :, rating]
        joint = _classes().logits + jnp.zeros((items, 2)).at[item].add(evidence)
        numpyro.factor("rating", logsumexp(joint, axis=1).sum())

    rng, truth = _draw(rows // 5)
    item, rater = rng.integers(len(truth), size=rows), rng.integers(8, size=rows)
    rating = truth[item] ^ (rng.random(rows) < 0.1 + 0.02 * rater)
    return Workload(
        models.dawid_skene, (item, rater, rating, len(truth), 8, 2), start, svi_model=summed
    )


def two_gaussians_model(x):
    classes, (mean, sd) = _classes(), _gaussians()
    with plate("rows", len(x)):
        z = sample("z", classes)
        sample("x", dist.Normal(mean[z], sd[z]), obs=x)


def two_gaussians(rows):
    rng, z = _draw(rows)
    return Workload(two_gaussians_model, (rng.normal(3 * z - 1, 0.8 + 0.2 * z),))


def mixture_same_family(rows):
    def model(x):
        mixture = dist.MixtureSameFamily(_classes(), dist.Normal(*_gaussians()))
        with plate("rows", len(x)):
            sample("x", mixture, obs=x)

    return replace(two_gaussians(rows), model=model)
