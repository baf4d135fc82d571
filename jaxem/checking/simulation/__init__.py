"""Draw new data from a fit, into the very arguments that it was given."""

from jaxem.checking.simulation.arguments import (
    Arrays,
    arguments_with,
    arrays_of,
    with_rows_repeated,
)
from jaxem.checking.simulation.simulator import Simulator

__all__ = ["Arrays", "Simulator", "arguments_with", "arrays_of", "with_rows_repeated"]
