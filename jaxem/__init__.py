"""EM derived from a NumPyro program: a right answer or a named refusal."""

from jaxem import models
from jaxem.em import EM, EMState
from jaxem.errors import ConvergenceWarning, DataError, ModelError
from jaxem.explain import Explanation
from jaxem.fit import Fit
from jaxem.solve.status import Status

__all__ = [
    "EM",
    "ConvergenceWarning",
    "DataError",
    "EMState",
    "Explanation",
    "Fit",
    "ModelError",
    "Status",
    "models",
]
