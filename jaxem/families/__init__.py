"""The distributions that jaxem fits from statistics. Any other is fitted from its `log_prob`."""

import numpyro.distributions as dist

from jaxem.families import continuous, discrete, gaussian
from jaxem.families.base import Family

_FAMILIES = discrete.FAMILIES | continuous.FAMILIES | gaussian.FAMILIES


def family_of(distribution: dist.Distribution) -> Family | None:
    """Matched by exact type, since a subclass may change the density."""
    if type(distribution) is dist.MultivariateNormal:
        # The constructor stores the spelling that it was given before any that it derives.
        spelling = next(name for name in vars(distribution) if name in gaussian.MULTIVARIATE)
        return gaussian.MULTIVARIATE[spelling]
    return _FAMILIES.get(type(distribution))
