"""One case for each of NumPyro's distributions, and a way to test many cases in one program.

A case builds its distribution from `a`, a number between 0 and 1, and `z`, which is 0 or 1. They
have one shape: a value for each row, or a scalar. Its first value is possible where `z` is 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints, transforms


class Case(NamedTuple):
    build: Callable
    values: list


def bundles(names, size):
    """Parameters for a test that takes a list of names, since compiling is most of its cost."""
    names = list(names)
    count = -(-len(names) // size)
    groups = [names[i * len(names) // count : (i + 1) * len(names) // count] for i in range(count)]
    return [pytest.param(group, id=f"{group[0]}..{group[-1]}") for group in groups]


def check_together(check, names):
    """Runs `check(names)`. If that fails, runs each name alone to say which are at fault."""
    try:
        check(names)
    except Exception:
        faults = []
        for name in names:
            try:
                check([name])
            except Exception as error:
                faults.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())}")
        if not faults:
            raise
        raise AssertionError("\n".join(faults)) from None


def vector(*entries):
    return jnp.stack(jnp.broadcast_arrays(*entries), axis=-1)


def shares(a):
    return vector(a / 2, a / 2, 1 - a)


def scaled(a, array):
    return jnp.reshape(a, jnp.shape(a) + (1,) * np.ndim(array)) * np.asarray(array)


def correlation_root(a):
    return jnp.stack([vector(1.0, 0 * a), vector(a, jnp.sqrt(1 - a**2))], axis=-2)


def torus(a):
    return dist.SineBivariateVonMises(a, -a, 2.0, 3.0, correlation=0.5)


def drift(x, t):
    return -x, 0.5 + t


ROOT = np.array([[1.0, 0.0], [0.5, 2.0]])
SPREAD = ROOT @ ROOT.T
NEIGHBOURS = np.array([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])

REALS = [0.4, -1.3, 2.5]
POSITIVES = [0.4, 1.3, 2.5]
FRACTIONS = [0.4, 0.05, 0.9]
PAIRS = [[0.4, -1.0], [1.5, 0.2], [-2.0, 3.0]]
TRIPLES = [[0.4, -1.0, 0.6], [1.5, 0.25, -1.75], [-2.0, 3.0, -1.0]]
MATRICES = [SPREAD, np.eye(2), [[2.0, -1.0], [-1.0, 1.0]]]
ROOTS = [ROOT, np.eye(2), [[2.0, 0.0], [-1.0, 0.5]]]
COUNTS = [2, 0, 5]
TALLIES = [[1, 0, 2], [0, 2, 0], [1, 1, 0]]
# With a lower bound of 1 + z the second is possible only at z = 0, and with an upper bound of
# 3 + z the third only at z = 1.
BOUNDED = [2.5, 1.5, 3.5]

CONTINUOUS = {
    "AsymmetricLaplace": Case(lambda a, z: dist.AsymmetricLaplace(a, 2.0, 1 + a), REALS),
    "AsymmetricLaplaceQuantile": Case(lambda a, z: dist.AsymmetricLaplaceQuantile(z, 2, a), REALS),
    "Beta": Case(lambda a, z: dist.Beta(1 + a, 2.0 + z), FRACTIONS),
    "BetaProportion": Case(lambda a, z: dist.BetaProportion(a, 7.0), FRACTIONS),
    "CAR": Case(lambda a, z: dist.CAR(vector(a, a, -a), 0.5, 2.0, NEIGHBOURS), TRIPLES),
    "Cauchy": Case(lambda a, z: dist.Cauchy(a, 1 + a), REALS),
    "Chi2": Case(lambda a, z: dist.Chi2(3 + a), POSITIVES),
    "CirculantNormal": Case(
        lambda a, z: dist.CirculantNormal(vector(a, a, -a), scaled(a, [2, 0.5, 0.5])), TRIPLES
    ),
    "Dagum": Case(lambda a, z: dist.Dagum(1 + a, 2.0, a), POSITIVES),
    "Delta": Case(lambda a, z: dist.Delta(2.0 * z, log_density=-a), [2.0, 0.0, 2.0]),
    "Dirichlet": Case(
        lambda a, z: dist.Dirichlet(vector(1 + a, 2.0, 3.0)), [[0.2, 0.3, 0.5], [0.7, 0.2, 0.1]]
    ),
    "DoublyTruncatedPowerLaw": Case(
        lambda a, z: dist.DoublyTruncatedPowerLaw(-1 - a, 1.0 + z, 3.0 + z), BOUNDED
    ),
    "EulerMaruyama": Case(
        lambda a, z: dist.EulerMaruyama(np.array([0.0, 0.5, 2.0]), drift, dist.Normal(a)), TRIPLES
    ),
    "ExpandedDistribution": Case(
        lambda a, z: dist.ExpandedDistribution(dist.Uniform(1.0 + z, 4 + a), jnp.shape(a)), BOUNDED
    ),
    "Exponential": Case(lambda a, z: dist.Exponential(a), POSITIVES),
    "FoldedDistribution": Case(lambda a, z: dist.FoldedDistribution(dist.Normal(a)), POSITIVES),
    "Gamma": Case(lambda a, z: dist.Gamma(2 + a, a), POSITIVES),
    "GaussianCopula": Case(
        lambda a, z: dist.GaussianCopula(
            dist.Laplace(vector(a, -a)), correlation_cholesky=correlation_root(a)
        ),
        PAIRS,
    ),
    "GaussianCopulaBeta": Case(
        lambda a, z: dist.GaussianCopulaBeta(
            np.array([2.0, 3.0]), np.array([4.0, 2.0]), correlation_cholesky=correlation_root(a)
        ),
        [[0.4, 0.5], [0.1, 0.8], [0.7, 0.6]],
    ),
    "GaussianRandomWalk": Case(lambda a, z: dist.GaussianRandomWalk(1 + a, 3), TRIPLES),
    "GaussianStateSpace": Case(
        lambda a, z: dist.GaussianStateSpace(2, ROOT / 4, scale_tril=scaled(1 + a, ROOT)), MATRICES
    ),
    "Gompertz": Case(lambda a, z: dist.Gompertz(a, 0.5), POSITIVES),
    "Gumbel": Case(lambda a, z: dist.Gumbel(a, 1 + a), REALS),
    "HalfCauchy": Case(lambda a, z: dist.HalfCauchy(a), POSITIVES),
    "HalfNormal": Case(lambda a, z: dist.HalfNormal(1 + a), POSITIVES),
    "HurdleGamma": Case(lambda a, z: dist.HurdleGamma(a, 2.0, a), [0.4, 0.0, 2.5]),
    "HurdleLogNormal": Case(lambda a, z: dist.HurdleLogNormal(a, a), [0.4, 0.0, 2.5]),
    "ImproperUniform": Case(
        lambda a, z: dist.ImproperUniform(constraints.greater_than(1.0 + z), jnp.shape(a), ()),
        BOUNDED,
    ),
    "Independent": Case(
        lambda a, z: dist.Independent(dist.Pareto(vector(1.0 + z, 1.0), vector(a, 2.0)), 1),
        [[2.5, 1.5], [1.5, 3.0], [4.0, 2.0]],
    ),
    "IntervalCensoredDistribution": Case(
        lambda a, z: dist.IntervalCensoredDistribution(dist.Normal(a), False, False),
        [[0.0, 1.0], [-2.0, 0.5], [0.7, 0.7]],
    ),
    "InverseGamma": Case(lambda a, z: dist.InverseGamma(2 + a, a), POSITIVES),
    "InverseWishart": Case(lambda a, z: dist.InverseWishart(3 + a, scaled(a, SPREAD)), MATRICES),
    "InverseWishartCholesky": Case(
        lambda a, z: dist.InverseWishartCholesky(3 + a, scale_tril=scaled(1 + a, ROOT)), ROOTS
    ),
    "Kumaraswamy": Case(lambda a, z: dist.Kumaraswamy(1 + a, 2.0), FRACTIONS),
    "LKJ": Case(lambda a, z: dist.LKJ(2, 1 + a), [[[1, r], [r, 1]] for r in (0.6, -0.2, 0.0)]),
    "LKJCholesky": Case(
        lambda a, z: dist.LKJCholesky(2, 1 + a), [[[1, 0], [r, 0.8]] for r in (0.6, -0.6, 0.6)]
    ),
    "Laplace": Case(lambda a, z: dist.Laplace(a, 1 + a), REALS),
    "LeftCensoredDistribution": Case(
        lambda a, z: dist.LeftCensoredDistribution(dist.Normal(a), z == 0), REALS
    ),
    "LeftTruncatedDistribution": Case(
        lambda a, z: dist.LeftTruncatedDistribution(dist.Normal(a), 1.0 + z), BOUNDED
    ),
    "LeftTruncatedGamma": Case(
        lambda a, z: dist.LeftTruncatedGamma(dist.Gamma(2.0, a), 1.0 + z), BOUNDED
    ),
    "Levy": Case(lambda a, z: dist.Levy(1.0 + z, a), BOUNDED),
    "LogNormal": Case(lambda a, z: dist.LogNormal(a, 1 + a), POSITIVES),
    "LogUniform": Case(lambda a, z: dist.LogUniform(1.0 + z, 3 + a), BOUNDED),
    "Logistic": Case(lambda a, z: dist.Logistic(a, 1 + a), REALS),
    "LowRankMultivariateNormal": Case(
        lambda a, z: dist.LowRankMultivariateNormal(
            vector(a, -a), scaled(a, ROOT[:, :1]), vector(1 + a, 2.0)
        ),
        PAIRS,
    ),
    "LowerTruncatedPowerLaw": Case(
        lambda a, z: dist.LowerTruncatedPowerLaw(-2 - a, 1.0 + z), BOUNDED
    ),
    "MaskedDistribution": Case(lambda a, z: dist.Normal(a).mask(z == 1), REALS),
    "MatrixNormal": Case(lambda a, z: dist.MatrixNormal(scaled(a, SPREAD), ROOT, ROOT), ROOTS),
    "MixtureGeneral": Case(
        lambda a, z: dist.MixtureGeneral(
            dist.Categorical(vector(a, 1 - a)),
            [dist.Normal(a), dist.Exponential(a)],
            support=constraints.real,
        ),
        REALS,
    ),
    "MixtureSameFamily": Case(
        lambda a, z: dist.MixtureSameFamily(
            dist.Categorical(vector(a, 1 - a)), dist.Normal(vector(a, -1.0))
        ),
        REALS,
    ),
    "MultivariateNormal": Case(
        lambda a, z: dist.MultivariateNormal(vector(a, -a), scaled(1 + a, SPREAD)), PAIRS
    ),
    "MultivariateStudentT": Case(
        lambda a, z: dist.MultivariateStudentT(3 + a, vector(a, -a), ROOT), PAIRS
    ),
    "Normal": Case(lambda a, z: dist.Normal(a, 1 + a), REALS),
    "Pareto": Case(lambda a, z: dist.Pareto(1.0 + z, 1 + a), BOUNDED),
    "ProjectedNormal": Case(
        lambda a, z: dist.ProjectedNormal(vector(a, 1.0)), [[0.6, 0.8], [-1, 0], [0.8, -0.6]]
    ),
    "RelaxedBernoulliLogits": Case(lambda a, z: dist.RelaxedBernoulliLogits(2.0, a), FRACTIONS),
    "RightCensoredDistribution": Case(
        lambda a, z: dist.RightCensoredDistribution(dist.Exponential(a), z == 0), POSITIVES
    ),
    "RightTruncatedDistribution": Case(
        lambda a, z: dist.RightTruncatedDistribution(dist.Normal(a, 2.0), 3.0 + z), BOUNDED
    ),
    "RightTruncatedGamma": Case(
        lambda a, z: dist.RightTruncatedGamma(dist.Gamma(2.0, a), 3.0 + z), BOUNDED
    ),
    "SineBivariateVonMises": Case(lambda a, z: torus(a), PAIRS),
    "SineSkewed": Case(
        lambda a, z: dist.SineSkewed(
            dist.VonMises(vector(a, -a), 2.0).to_event(1), vector(a / 2, -0.25)
        ),
        PAIRS,
    ),
    "SoftLaplace": Case(lambda a, z: dist.SoftLaplace(a, 1 + a), REALS),
    "StudentT": Case(lambda a, z: dist.StudentT(3 + a, a, 2.0), REALS),
    "TransformedDistribution": Case(
        lambda a, z: dist.TransformedDistribution(
            dist.Exponential(a), transforms.AffineTransform(1.0 + z, 2.0)
        ),
        BOUNDED,
    ),
    "TruncatedPolyaGamma": Case(
        lambda a, z: dist.TruncatedPolyaGamma(jnp.shape(a)), [0.4, 1.3, 2.5]
    ),
    "TwoSidedTruncatedDistribution": Case(
        lambda a, z: dist.TwoSidedTruncatedDistribution(dist.Normal(a), 1.0 + z, 3.0 + z), BOUNDED
    ),
    "TwoSidedTruncatedGamma": Case(
        lambda a, z: dist.TwoSidedTruncatedGamma(dist.Gamma(2.0, a), 1.0 + z, 3.0 + z), BOUNDED
    ),
    "Uniform": Case(lambda a, z: dist.Uniform(1.0 + z, 3 + a), [*BOUNDED, 2.0]),
    "Unit": Case(lambda a, z: dist.Unit(-a), [[], [], []]),
    "VonMises": Case(lambda a, z: dist.VonMises(a, 1 + a), REALS),
    "Weibull": Case(lambda a, z: dist.Weibull(1 + a, 1 + a), POSITIVES),
    "Wishart": Case(lambda a, z: dist.Wishart(3 + a, scaled(a, SPREAD)), MATRICES),
    "WishartCholesky": Case(
        lambda a, z: dist.WishartCholesky(3 + a, scale_tril=scaled(1 + a, ROOT)), ROOTS
    ),
    # NumPyro cannot give this one a scale for each row.
    "ZeroSumNormal": Case(lambda a, z: dist.ZeroSumNormal(1.5, (3,)), TRIPLES),
}

# Each takes a few whole numbers, all below 8.
FINITE = {
    "BernoulliLogits": Case(lambda a, z: dist.BernoulliLogits(a), [1, 0, 1]),
    "BernoulliProbs": Case(lambda a, z: dist.BernoulliProbs(a * z), [1, 0, 1]),
    "BetaBinomial": Case(lambda a, z: dist.BetaBinomial(a, 2.0, 3 + 2 * z), COUNTS),
    "BinomialLogits": Case(lambda a, z: dist.BinomialLogits(a, 3 + 2 * z), COUNTS),
    "BinomialProbs": Case(lambda a, z: dist.BinomialProbs(a, 3 + 2 * z), COUNTS),
    "CategoricalLogits": Case(lambda a, z: dist.CategoricalLogits(vector(a, 0.0, -a)), [2, 0, 1]),
    "CategoricalProbs": Case(lambda a, z: dist.CategoricalProbs(shares(a * z)), [2, 0, 1]),
    "DiscreteUniform": Case(lambda a, z: dist.DiscreteUniform(2 * z, 3 + 2 * z), COUNTS),
    "OrderedLogistic": Case(lambda a, z: dist.OrderedLogistic(a, np.array([-1.0, 1])), [2, 0, 1]),
}

# Each shares 2 + z trials among three cells.
FINITE_VECTORS = {
    "DirichletMultinomial": Case(lambda a, z: dist.DirichletMultinomial(shares(a), 2 + z), TALLIES),
    "MultinomialLogits": Case(lambda a, z: dist.MultinomialLogits(shares(a), 2 + z), TALLIES),
    "MultinomialProbs": Case(lambda a, z: dist.MultinomialProbs(shares(a), 2 + z), TALLIES),
}

INFINITE = {
    "BetaNegativeBinomial": Case(lambda a, z: dist.BetaNegativeBinomial(1 + a, 3.0, 2.0), COUNTS),
    "GammaPoisson": Case(lambda a, z: dist.GammaPoisson(2.0, a), COUNTS),
    "GeometricLogits": Case(lambda a, z: dist.GeometricLogits(a), COUNTS),
    "GeometricProbs": Case(lambda a, z: dist.GeometricProbs(a), COUNTS),
    "HurdleLogits": Case(lambda a, z: dist.HurdleLogits(dist.Poisson(1 + a), a), COUNTS),
    "HurdlePoisson": Case(lambda a, z: dist.HurdlePoisson(a, 1 + a), COUNTS),
    "HurdleProbs": Case(lambda a, z: dist.HurdleProbs(dist.Poisson(1 + a), a), COUNTS),
    "NegativeBinomial2": Case(lambda a, z: dist.NegativeBinomial2(1 + a, 2.0), COUNTS),
    "NegativeBinomialLogits": Case(lambda a, z: dist.NegativeBinomialLogits(2.0, a), COUNTS),
    "NegativeBinomialProbs": Case(lambda a, z: dist.NegativeBinomialProbs(2.0, a), COUNTS),
    "Poisson": Case(lambda a, z: dist.Poisson(a), COUNTS),
    "ZeroInflatedLogits": Case(lambda a, z: dist.ZeroInflatedLogits(dist.Poisson(a), a), COUNTS),
    "ZeroInflatedPoisson": Case(lambda a, z: dist.ZeroInflatedPoisson(a, 1 + a), COUNTS),
    "ZeroInflatedProbs": Case(lambda a, z: dist.ZeroInflatedProbs(dist.Poisson(a), a), COUNTS),
}

CASES = CONTINUOUS | FINITE | FINITE_VECTORS | INFINITE
EXCUSED = {"Distribution": "the abstract base, which has no density"}

# The families that jaxem scores by its own formulas, with values on and beyond their edges.
EDGES = {
    "BernoulliLogits": Case(lambda a, z: dist.BernoulliLogits(a), [0, 1, -1, 2, 0.5]),
    "BernoulliProbs": Case(lambda a, z: dist.BernoulliProbs(a), [0, 1, -1, 2, 0.5]),
    "BernoulliProbs, certain": Case(lambda a, z: dist.BernoulliProbs(1.0 * z), [0, 1]),
    "Beta": Case(lambda a, z: dist.Beta(1 + a, 2.0), [0, 1, -0.1, 1.1]),
    "Beta, fixed": Case(lambda a, z: dist.Beta(1.0 + z, 2.0 - z), [0.0, 1.0]),
    "Beta, fixed and vanishing": Case(lambda a, z: dist.Beta(2.0 + z, 2.0), [0.0, 1.0]),
    "Beta, half fixed": Case(lambda a, z: dist.Beta(1.0, 1 + a), [0.0, 1.0]),
    "BinomialLogits": Case(lambda a, z: dist.BinomialLogits(a, 3), [0, 3, -1, 4, 1.5]),
    "BinomialProbs": Case(lambda a, z: dist.BinomialProbs(a, 3), [0, 3, -1, 4, 1.5]),
    "BinomialProbs, certain": Case(lambda a, z: dist.BinomialProbs(1.0 * z, 3), [0, 3]),
    "BinomialProbs, no trials": Case(lambda a, z: dist.BinomialProbs(a, 0), [0, 1]),
    "CategoricalLogits": Case(lambda a, z: dist.CategoricalLogits(shares(a)), [0, 2, -1, 3]),
    "CategoricalProbs": Case(lambda a, z: dist.CategoricalProbs(shares(a)), [0, 2, -1, 3]),
    "Dirichlet": Case(
        lambda a, z: dist.Dirichlet(vector(1 + a, 1.0, 2.0)),
        [[0.5, 1e-300, 0.5], [0, 0.5, 0.5], [0.5, 0.5, 0], [0.5, 0.5, 0.5], [-0.1, 0.6, 0.5]],
    ),
    "Exponential": Case(lambda a, z: dist.Exponential(a), [1e-300, 0, -1, np.inf]),
    "Gamma": Case(lambda a, z: dist.Gamma(1 + a, a), [1e-300, 0, -1]),
    "Gamma, fixed": Case(lambda a, z: dist.Gamma(1.0, a), [1e-300, 0]),
    "GeometricLogits": Case(lambda a, z: dist.GeometricLogits(a), [0, -1, 0.5]),
    "GeometricProbs": Case(lambda a, z: dist.GeometricProbs(a), [0, -1, 0.5]),
    "LogNormal": Case(lambda a, z: dist.LogNormal(a, 100.0), [1e-300, 0, -1]),
    "MultinomialLogits": Case(
        lambda a, z: dist.MultinomialLogits(shares(a), 2),
        [[2, 0, 0], [0.5, 0.5, 1], [1, 1, 1], [3, -1, 0]],
    ),
    "MultinomialProbs": Case(
        lambda a, z: dist.MultinomialProbs(shares(a * z), 2),
        [[2, 0, 0], [0, 0, 2], [0.5, 0.5, 1], [1, 1, 1], [3, -1, 0]],
    ),
    "MultivariateNormal": Case(
        lambda a, z: dist.MultivariateNormal(vector(a, a), SPREAD), [[0, 0], [0, np.inf]]
    ),
    "Normal": Case(lambda a, z: dist.Normal(a), [0, -np.inf, np.inf]),
    "Poisson": Case(lambda a, z: dist.Poisson(a), [0, -1, 2.5]),
    "Poisson, rate 0": Case(lambda a, z: dist.Poisson(a * z), [0, 1]),
    "VonMises": Case(lambda a, z: dist.VonMises(a, 1 + a), [-np.pi, np.pi, -3.2, 3.2]),
}


class Invalid(NamedTuple):
    """`build` takes the named argument. `table` holds a valid value of it, then an invalid one."""

    argument: str
    build: Callable
    table: list
    value: object


INVALID = {
    "Bernoulli": Invalid("probs", dist.BernoulliProbs, [0.5, 1.5], 1),
    "Beta": Invalid("concentration0", lambda v: dist.Beta(2.0, v), [2.0, -0.5], 0.4),
    "Binomial": Invalid("total_count", lambda v: dist.Binomial(v, 0.5), [3.0, 2.5], 1),
    "Categorical": Invalid("probs", dist.CategoricalProbs, [[0.5, 0.5], [0.5, 0.75]], 1),
    "Exponential": Invalid("rate", dist.Exponential, [1.0, 0.0], 0.4),
    "Gamma": Invalid("concentration", dist.Gamma, [2.0, -1.5], 0.4),
    "MultivariateNormal, covariance": Invalid(
        "covariance_matrix",
        lambda v: dist.MultivariateNormal(0.0, v),
        [SPREAD, [[1.0, 0.9], [0.1, 1.0]]],
        [0.4, 1.0],
    ),
    "MultivariateNormal, root": Invalid(
        "scale_tril", lambda v: dist.MultivariateNormal(scale_tril=v), [ROOT, ROOT.T], [0.4, 1.0]
    ),
    "Normal": Invalid("scale", lambda v: dist.Normal(0.0, v), [1.0, -1.0], 0.4),
    "Normal, folded": Invalid(
        "scale", lambda v: dist.FoldedDistribution(dist.Normal(0.0, v)), [1.0, -1.0], 0.4
    ),
    "OrderedLogistic": Invalid(
        "cutpoints", lambda v: dist.OrderedLogistic(0.0, v), [[0.0, 1.0], [1.0, 1.0]], 0
    ),
    "Poisson": Invalid("rate", dist.Poisson, [1.0, -1.0], 0),
    "StudentT": Invalid("df", dist.StudentT, [3.0, -3.0], 0.4),
    "VonMises": Invalid("concentration", lambda v: dist.VonMises(0.0, v), [1.0, -1.0], 0.4),
    "ZeroInflatedPoisson": Invalid("gate", dist.ZeroInflatedPoisson, [0.5, 1.25], 0),
}
