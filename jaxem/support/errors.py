"""What jaxem raises and warns."""


class ModelError(ValueError):
    """The program is outside what jaxem can fit exactly. Names the site, cause and remedy."""


class DataError(ValueError):
    """The data cannot be used. Names the site, the first bad index and the cause."""


class ConvergenceWarning(UserWarning):
    """A fit stopped somewhere other than a sound optimum."""
