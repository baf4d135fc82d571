"""Why a fit stopped."""

from enum import IntEnum

RUNNING = -1


class Status(IntEnum):
    """Why a fit stopped. Under a caller's transformation it is an integer array of these values."""

    CONVERGED = 0
    OUT_OF_STEPS = 1
    COLLAPSED = 2
    NOT_FINITE = 3
    STALLED = 4
    """No step improves the objective, although its slope is not zero."""

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)
