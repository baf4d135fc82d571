"""An independent check of a fit: NumPyro's densities, gradient ascent and NUTS.

Nothing here imports the engine, and the method differs on purpose. The engine proves a program's
structure from its jaxpr; this package calls the program and watches what changes.
"""

from jaxem.compare.check import compare
from jaxem.compare.report import Comparison

__all__ = ["Comparison", "compare"]
