"""Figures of a fit. Each function draws on `ax=`, or on new axes, and returns the `Axes`."""

from jaxem.plot.ascent import bound, history
from jaxem.plot.checks import criteria, marginals
from jaxem.plot.data import density, ellipses, profiles, states

__all__ = [
    "bound",
    "criteria",
    "density",
    "ellipses",
    "history",
    "marginals",
    "profiles",
    "states",
]
