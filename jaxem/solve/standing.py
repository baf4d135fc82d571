"""How runs are ranked: by soundness first, and then by score."""

from typing import Any, NamedTuple

import numpy as np

from jaxem.solve.climb import Run
from jaxem.solve.status import Status
from jaxem.solve.support import Shortfall
from jaxem.support.arrays import epsilon
from jaxem.support.steering import take, xp
from jaxem.support.thresholds import ROUNDING_MARGIN, SAME_VALUE

SOUND, STALLED, DEGENERATE, NOT_FINITE, ABSENT = range(5)
"""The grades of a run, best first."""


class Standing(NamedTuple):
    grade: Any
    score: Any
    """The objective, less what components with few rows overstate it by."""

    @staticmethod
    def of(run: Run, shortfall: Shortfall) -> "Standing":
        status, objective = run.state.status, run.state.point.objective
        is_degenerate = (status == Status.COLLAPSED) | shortfall.is_unsupported.any(-1)
        is_broken = (status == Status.NOT_FINITE) | ~(objective > -np.inf)
        grade = xp.where(is_degenerate, DEGENERATE, STALLED * (status == Status.STALLED))
        score = xp.where(is_broken, -np.inf, objective - shortfall.optimism.sum(-1))
        return Standing(xp.where(is_broken, NOT_FINITE, grade)[()], score[()])

    @property
    def sound_score(self) -> Any:
        return xp.where(self.grade == SOUND, self.score, -np.inf)

    @property
    def margin(self) -> Any:
        """Scores this close are of one optimum."""
        rounding = 2 * ROUNDING_MARGIN * epsilon() * abs(self.score)
        return SAME_VALUE + xp.where(rounding < np.inf, rounding, 0)

    def beats(self, other: "Standing", by: Any = 0.0) -> Any:
        is_higher = self.score > other.score + other.margin + by
        return (self.grade < other.grade) | ((self.grade == other.grade) & is_higher)

    def equals(self, other: "Standing") -> Any:
        return ~self.beats(other) & ~other.beats(self)

    def leader(self) -> Any:
        """Among the lanes that reach the best, the earliest."""
        return self.equals(take(self, xp.lexsort((-self.score, self.grade))[0])).argmax()
