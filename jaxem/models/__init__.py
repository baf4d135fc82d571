"""Ready-made NumPyro programs, to call or to copy.

    fit = jaxem.EM(jaxem.models.gaussian_mixture).run(key, x, 3)

The engine knows none of them: a copy that you edit is fitted in just the same way.

They share these conventions:

- NaN in the observed data is a missing value. Covariates must be complete.
- `row_weights` counts how often each row occurred.
- A `design` is a matrix of covariates, one row per observation. Give it a column of ones for an
  intercept.
- To simulate, pass `None` for the observed data, and its `shape` where the model takes one:
  `Predictive(gaussian_mixture, params=fit.params, num_samples=1)(key, None, 3, shape=(500, 2))`.
"""

from jaxem.models.categorical import dawid_skene, latent_class
from jaxem.models.chains import categorical_hmm, gaussian_hmm, poisson_hmm
from jaxem.models.counts import coin_mixture, poisson_mixture, zero_inflated_poisson
from jaxem.models.gaussian import gaussian_mixture, incomplete_normal, regression_mixture

__all__ = [
    "categorical_hmm",
    "coin_mixture",
    "dawid_skene",
    "gaussian_hmm",
    "gaussian_mixture",
    "incomplete_normal",
    "latent_class",
    "poisson_hmm",
    "poisson_mixture",
    "regression_mixture",
    "zero_inflated_poisson",
]
