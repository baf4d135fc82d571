"""One model runs at a time, since all threads share NumPyro's handlers and its validation."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpyro

_LOCK = threading.RLock()


@contextmanager
def running_model() -> Iterator[None]:
    """Hold this while a model runs. Validation is on, as it is part of NumPyro's densities."""
    with _LOCK, numpyro.validation_enabled(True):
        yield
