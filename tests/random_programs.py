"""A seeded generator of NumPyro programs, each with its own likelihood written in SciPy."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints
from scipy import stats
from scipy.special import expit, log_softmax, logit, logsumexp, softmax


@dataclass(frozen=True)
class Kind:
    """A constraint, a move that stays inside it, and two priors in both libraries' terms."""

    constraint: constraints.Constraint
    move: Callable
    count: Callable = np.size
    priors: tuple = ()


def _congruent(value, step):
    factor = np.eye(value.shape[-1]) + step
    return factor @ value @ factor.swapaxes(-1, -2)


def _dirichlet(concentration):
    return (
        lambda shape: dist.Dirichlet(jnp.full(shape, concentration)),
        lambda v: [stats.dirichlet.logpdf(row, [concentration] * len(row)) for row in _rows(v)],
    )


def _rows(value):
    return value.reshape(-1, value.shape[-1])


def _triangle(value):
    return value[..., 0].size * (value.shape[-1] + 1) // 2


def _prior(family, args, frozen):
    return lambda shape: family(*args).expand(shape), frozen.logpdf


REAL = Kind(
    constraints.real,
    np.add,
    priors=(
        _prior(dist.Normal, (0.5, 2.0), stats.norm(0.5, 2)),
        _prior(dist.Cauchy, (0.0, 2.0), stats.cauchy(0, 2)),
    ),
)
POSITIVE = Kind(
    constraints.positive,
    lambda value, step: value * np.exp(step),
    priors=(
        _prior(dist.Gamma, (2.0, 0.5), stats.gamma(2, scale=2)),
        _prior(dist.LogNormal, (0.0, 1.5), stats.lognorm(1.5)),
    ),
)
UNIT = Kind(
    constraints.unit_interval,
    lambda value, step: expit(logit(value) + step),
    priors=(
        _prior(dist.Beta, (2.0, 3.0), stats.beta(2, 3)),
        _prior(dist.Uniform, (0.0, 1.0), stats.uniform()),
    ),
)
SIMPLEX = Kind(
    constraints.simplex,
    lambda value, step: value * np.exp(step) / (value * np.exp(step)).sum(-1, keepdims=True),
    lambda value: value[..., 1:].size,
    (_dirichlet(2.0), _dirichlet(1.5)),
)
MATRIX = Kind(constraints.positive_definite, _congruent, _triangle)
CHOLESKY = Kind(constraints.lower_cholesky, lambda v, step: v + np.tril(step), _triangle)


@dataclass(frozen=True)
class Family:
    """One distribution in NumPyro and in SciPy, and true values for two components."""

    ours: Callable
    scipy: Callable
    truth: dict


def _family(ours, scipy, **truth):
    return Family(ours, scipy, {k: (kind, np.array(v, float)) for k, (kind, v) in truth.items()})


def _categorical(probs):
    return stats.rv_discrete(values=(range(len(probs)), probs))


_LOC, _SD = (REAL, [-1.5, 1.5]), (POSITIVE, [0.6, 1.0])
_PROB, _LOGIT = (UNIT, [0.2, 0.75]), (REAL, [-1.5, 1.0])
_PROBS = SIMPLEX, [[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]
_LOCS = REAL, [[-2, 0, 1], [2, 1, -1]]
_COV = np.array([[[1, 0.5, 0.2], [0.5, 2, 0], [0.2, 0, 1]], np.eye(3) * 1.5 - 0.3])
_mvn = stats.multivariate_normal

FAMILIES = {
    "Normal": _family(dist.Normal, stats.norm, loc=_LOC, scale=_SD),
    "LogNormal": _family(
        dist.LogNormal, lambda m, s: stats.lognorm(s, scale=np.exp(m)), loc=_LOC, scale=_SD
    ),
    "Exponential": _family(
        dist.Exponential, lambda rate: stats.expon(scale=1 / rate), rate=(POSITIVE, [0.2, 4])
    ),
    "Poisson": _family(dist.Poisson, stats.poisson, rate=(POSITIVE, [1.5, 8])),
    "Geometric": _family(dist.Geometric, lambda p: stats.geom(p, -1), p=(UNIT, [0.08, 0.6])),
    "Bernoulli": _family(dist.Bernoulli, stats.bernoulli, p=_PROB),
    "BernoulliLogits": _family(dist.BernoulliLogits, lambda x: stats.bernoulli(expit(x)), x=_LOGIT),
    "Binomial": _family(lambda p: dist.Binomial(8, p), lambda p: stats.binom(8, p), p=_PROB),
    "BinomialLogits": _family(
        lambda x: dist.Binomial(8, logits=x), lambda x: stats.binom(8, expit(x)), x=_LOGIT
    ),
    "Categorical": _family(dist.Categorical, _categorical, p=_PROBS),
    "Multinomial": _family(
        lambda p: dist.Multinomial(6, p), lambda p: stats.multinomial(6, p), p=_PROBS
    ),
    "covariance": _family(dist.MultivariateNormal, _mvn, loc=_LOCS, cov=(MATRIX, _COV)),
    "precision": _family(
        lambda loc, precision: dist.MultivariateNormal(loc, precision_matrix=precision),
        lambda loc, precision: _mvn(loc, np.linalg.inv(precision)),
        loc=_LOCS,
        precision=(MATRIX, _COV),
    ),
    "scale_tril": _family(
        lambda loc, tril: dist.MultivariateNormal(loc, scale_tril=tril),
        lambda loc, tril: _mvn(loc, tril @ tril.T),
        loc=_LOCS,
        tril=(CHOLESKY, np.linalg.cholesky(_COV)),
    ),
    "diagonal": _family(
        lambda loc, sd: dist.Normal(loc, sd).to_event(1),
        lambda loc, sd: _mvn(loc, sd**2),
        loc=_LOCS,
        sd=(POSITIVE, [[1, 0.5, 2], [0.7, 1, 1]]),
    ),
    "Gamma": _family(
        dist.Gamma,
        lambda a, rate: stats.gamma(a, scale=1 / rate),
        a=(POSITIVE, [3, 12]),
        rate=(POSITIVE, [3, 2]),
    ),
    "Beta": _family(dist.Beta, stats.beta, a=(POSITIVE, [2, 9]), b=(POSITIVE, [8, 3])),
    "VonMises": _family(
        dist.VonMises, lambda loc, k: stats.vonmises(k, loc), loc=_LOC, k=(POSITIVE, [4, 6])
    ),
    "StudentT": _family(
        lambda m, s: dist.StudentT(5.0, m, s), lambda m, s: stats.t(5, m, s), loc=_LOC, scale=_SD
    ),
    "NegativeBinomial": _family(
        dist.NegativeBinomial2,
        lambda mean, r: stats.nbinom(r, r / (r + mean)),
        mean=(POSITIVE, [3, 40]),
        r=(POSITIVE, [2, 6]),
    ),
}
# NumPyro's MixtureSameFamily rejects these, because their support has parameters.
UNMIXABLE = {"Binomial", "BinomialLogits", "Categorical", "Multinomial"}

_WEIGHTS = {"weights": (SIMPLEX, np.array([0.4, 0.6]))}
# For each latent structure: how many observations a unit has, and its own parameters.
STRUCTURES = {
    "none": (1, {}),
    "row": (1, _WEIGHTS),
    "unnamed": (1, _WEIGHTS),
    "labels": (1, _WEIGHTS),
    "gated": (1, {"gate": (REAL, np.array([0.3, 1.0]))}),
    "pair": (2, {**_WEIGHTS, "link": (SIMPLEX, np.array([[0.8, 0.2], [0.3, 0.7]]))}),
    "nested": (4, _WEIGHTS),
    "long": (4, _WEIGHTS),
}
NUM_UNITS = 120


@dataclass(frozen=True)
class Program:
    """One combination of features. Its data `y` is (units, observations, *event), NaN if absent."""

    seed: int
    family: str
    structure: str
    missing: str
    weighted: bool
    prior: int | None

    def __str__(self):
        weighted = "weighted" if self.weighted else "unweighted"
        return f"{self.family}-{self.structure}-{self.missing}-{weighted}-prior_{self.prior}"

    @cached_property
    def _sites(self):
        sites = FAMILIES[self.family].truth
        if self.structure == "none":
            sites = {name: (kind, value[:1]) for name, (kind, value) in sites.items()}
        return sites | STRUCTURES[self.structure][1]

    @property
    def kinds(self):
        return {name: kind for name, (kind, _) in self._sites.items()}

    @property
    def truth(self):
        return {name: value for name, (_, value) in self._sites.items()}

    @cached_property
    def data(self):
        rng, per_unit = np.random.default_rng(self.seed), STRUCTURES[self.structure][0]
        covariate = rng.normal(size=NUM_UNITS)
        z = rng.random(NUM_UNITS) < (expit(0.3 + covariate) if self.structure == "gated" else 0.6)
        z = np.repeat(z[:, None], per_unit, axis=1) & (self.structure != "none")
        if self.structure == "pair":
            z[:, 1] ^= rng.random(NUM_UNITS) < 0.25
        components = self._components(self.truth)
        draws = np.array([one.rvs(size=z.size, random_state=rng) for one in components], float)
        y = draws[z.ravel().astype(int), np.arange(z.size)].reshape(z.shape + draws.shape[2:])

        if self.missing != "complete":
            y[rng.random(z.shape) < 0.15] = np.nan
        if self.missing == "nan" and hasattr(components[0], "cov_object"):
            y[rng.random(y.shape) < 0.15] = np.nan
        # The long format lists a shuffled part of the observations, so units differ in size.
        order = rng.permutation(z.size)
        if self.structure == "long":
            y[np.unravel_index(order[:100], z.shape)] = np.nan
        return {
            "y": y,
            "covariate": covariate,
            "labels": np.where(rng.random(NUM_UNITS) < 0.3, z[:, 0], np.nan),
            "counts": rng.choice([0, 0.5, 1, 3], NUM_UNITS) if self.weighted else None,
            "listed": np.unravel_index(order[100:], z.shape),
        }

    def model(self, y, covariate, labels, counts, listed):
        p = {name: self._declare(name) for name in self._sites}

        def scaled(index=...):
            return handlers.scale(scale=1.0 if counts is None else counts[index])

        def emission(z):
            return FAMILIES[self.family].ours(*(p[k][z] for k in FAMILIES[self.family].truth))

        def pick(**kwargs):
            if self.structure == "gated":
                return numpyro.sample(
                    "z", dist.BernoulliLogits(p["gate"][0] + p["gate"][1] * covariate)
                )
            return numpyro.sample("z", dist.Categorical(p["weights"]), **kwargs)

        with numpyro.plate("units", NUM_UNITS), scaled():
            if self.structure == "none":
                self._observe("y", emission(0), y[:, 0])
            elif self.structure == "unnamed":
                mixture = dist.MixtureSameFamily(dist.Categorical(p["weights"]), emission(...))
                self._observe("y", mixture, y[:, 0])
            else:
                z = pick(obs=labels if self.structure == "labels" else None)
            if self.structure in ("row", "labels", "gated", "pair"):
                self._observe("y", emission(z), y[:, 0])
            if self.structure == "pair":
                second = numpyro.sample("second", dist.Categorical(p["link"][z]))
                self._observe("second_y", emission(second), y[:, 1])
            if self.structure == "nested":
                with numpyro.plate("observations", y.shape[1], dim=-2):
                    self._observe("y", emission(z), jnp.swapaxes(y, 0, 1))
        if self.structure == "long":
            item = listed[0]
            with numpyro.plate("observations", len(item)), scaled(item):
                self._observe("y", emission(z[item]), y[listed])

    def _declare(self, name):
        kind, value = self._sites[name]
        if self.prior is None or not kind.priors:
            return numpyro.param(name, jnp.asarray(value), constraint=kind.constraint)
        return numpyro.sample(name, kind.priors[self.prior][0](value.shape).to_event())

    def _observe(self, name, distribution, y):
        seen = ~jnp.isnan(y).any(tuple(range(-distribution.event_dim, 0)))
        if self.missing == "mask":
            with handlers.mask(mask=seen):
                numpyro.sample(name, distribution, obs=jnp.nan_to_num(y, nan=-7.5))
        elif self.missing == "obs_mask":
            numpyro.sample(name, distribution, obs=jnp.nan_to_num(y), obs_mask=seen)
        else:
            numpyro.sample(name, distribution, obs=y)

    def _components(self, params):
        family = FAMILIES[self.family]
        return [family.scipy(*one) for one in zip(*(params[k] for k in family.truth), strict=True)]

    def log_joint(self, params):
        """log p(a unit's data, z = k), shaped (units, K), with any second latent summed out."""
        y, labels = self.data["y"], self.data["labels"]
        log_density = np.stack([_log_density(one, y) for one in self._components(params)], axis=-1)
        if self.structure == "none":
            return log_density.sum(1)
        if self.structure == "gated":
            logits = np.outer(np.polyval(params["gate"][::-1], self.data["covariate"]), [0, 1])
            return log_softmax(logits, axis=1) + log_density.sum(1)
        if self.structure == "pair":
            log_density[:, 1] = logsumexp(log_density[:, 1, None], b=params["link"], axis=-1)
        log_joint = np.log(params["weights"]) + log_density.sum(1)
        if self.structure == "labels":
            log_joint[labels[:, None] == [1, 0]] = -np.inf
        return log_joint

    def posterior(self, params):
        return softmax(self.log_joint(params), axis=1)

    def log_likelihood(self, params):
        by_unit = logsumexp(self.log_joint(params), axis=1)
        return by_unit @ self.data["counts"] if self.weighted else by_unit.sum()

    def objective(self, params):
        return self.log_likelihood(params) + sum(
            np.sum(kind.priors[self.prior][1](params[name]))
            for name, kind in self.kinds.items()
            if self.prior is not None and kind.priors
        )


def _log_density(frozen, y):
    """Log-densities shaped (units, observations), of whichever entries are there."""
    seen = ~np.isnan(y).reshape(*y.shape[:2], -1)
    result = np.zeros(y.shape[:2])
    for pattern in itertools.product([False, True], repeat=seen.shape[-1]):
        rows, kept = (seen == pattern).all(-1), np.flatnonzero(pattern)
        if all(pattern):
            result[rows] = (frozen.logpmf if hasattr(frozen, "pmf") else frozen.logpdf)(y[rows])
        elif any(pattern) and rows.any():
            cov = frozen.cov[np.ix_(kept, kept)]
            result[rows] = _mvn.logpdf(y[rows][:, kept], frozen.mean[kept], cov)
    return result


def generate(count, seed):
    """Programs that use each family, structure and feature about equally often."""
    rng = np.random.default_rng(seed)

    def deal(options):
        return [options[i % len(options)] for i in rng.permutation(count)]

    features = [
        list(FAMILIES),
        list(STRUCTURES),
        ["complete", "nan", "nan", "obs_mask", "mask"],
        [False, True],
        [None, 0, None, 1],
    ]
    programs = [Program(i, *one) for i, one in enumerate(zip(*map(deal, features), strict=True))]
    return [
        replace(one, structure="row")
        if one.structure == "unnamed" and one.family in UNMIXABLE
        else one
        for one in programs
    ]
