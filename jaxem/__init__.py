"""EM derived from a NumPyro program: a right answer or a named refusal."""

from importlib import import_module
from typing import TYPE_CHECKING

from jaxem import models
from jaxem.checking.likelihood_ratio import LikelihoodRatioTest, likelihood_ratio_test
from jaxem.checking.resampling import Bootstrap, bootstrap
from jaxem.checking.selection import Selection, select
from jaxem.compare import Comparison, compare
from jaxem.em import EM, EMState
from jaxem.fit import Fit
from jaxem.reporting.explain import Explanation
from jaxem.solve.status import Status
from jaxem.support.errors import ConvergenceWarning, DataError, ModelError

if TYPE_CHECKING:
    from jaxem import plot
else:

    def __getattr__(name):
        """Import `plot` on first use, since matplotlib is slow to load."""
        if name == "plot":
            return import_module("jaxem.plot")
        raise AttributeError(f"module 'jaxem' has no attribute {name!r}")


__all__ = [
    "EM",
    "Bootstrap",
    "Comparison",
    "ConvergenceWarning",
    "DataError",
    "EMState",
    "Explanation",
    "Fit",
    "LikelihoodRatioTest",
    "ModelError",
    "Selection",
    "Status",
    "bootstrap",
    "compare",
    "likelihood_ratio_test",
    "models",
    "plot",
    "select",
]
