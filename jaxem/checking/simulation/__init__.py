"""Draw new data from a fit, into the very arguments that it was given."""

from jaxem.checking.simulation.simulator import Simulator, with_rows_repeated

__all__ = ["Simulator", "with_rows_repeated"]
