"""One round of the search: runs go on side by side, each for as long as it could still win."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxem.solve.climb import Run, Watch, climb, resumed
from jaxem.solve.point import Space
from jaxem.solve.standing import Standing
from jaxem.solve.status import Status
from jaxem.solve.stepping import Stepper, turn_work
from jaxem.solve.stopping import Settings
from jaxem.support.steering import repeat, xp
from jaxem.support.thresholds import (
    CATCH_UP,
    CATCH_UP_ON_AGREEMENT,
    FEWEST_FINISH_STEPS,
    FINISH_STEPS,
    FINISH_WORK,
    FINISHERS,
    FIRST_STAGE,
    SEARCH_TOL,
)

_LAST_STAGE = 16

Review = Callable[[Standing], tuple[Any, Any]]
"""After a stage: whether enough starts agree on the best, and whether the round is over."""


@dataclass(frozen=True)
class Race:
    stepper: Stepper
    settings: Settings
    judge: Callable[[Run], Standing]
    slack: float
    """How far below the best a run is still of interest."""
    watch: Watch

    @property
    def last_step(self) -> int:
        affordable = max(int(FINISH_WORK // turn_work(self.stepper.problem)), FEWEST_FINISH_STEPS)
        return min(FINISH_STEPS, affordable, self.settings.max_steps)

    def has_ended(self, runs: Run) -> Any:
        return (runs.state.status != Status.OUT_OF_STEPS) | (runs.state.steps >= self.last_step)

    def run(self, runs: Run, bar: Any, is_kept: Any, review: Review) -> Run:
        """Each stage is twice as long as the last. `bar` is the best score of earlier rounds."""
        space, tol = Space.of(self.stepper.problem), max(self.settings.tol, SEARCH_TOL)

        def run_stage(carry: tuple[Run, Any, Any]) -> tuple[Run, Any, Any]:
            runs, stage, is_wanted = carry
            steps = xp.minimum(FIRST_STAGE << stage, self.last_step)
            within = Settings(self.settings.accelerate, steps, tol)
            runs = climb(self.stepper, space, resumed(runs, within, is_wanted), within, self.watch)
            standings = self.judge(runs)
            is_confirmed, is_over = review(standings)
            pace = xp.where(is_confirmed, CATCH_UP_ON_AGREEMENT * (stage == 0), CATCH_UP)
            is_wanted = self._hopeful(runs, standings, bar, stage, pace) | is_kept
            is_wanted &= ~self.has_ended(runs) & ~is_over
            return runs, xp.minimum(stage + 1, _LAST_STAGE), is_wanted

        return repeat(lambda carry: carry[2].any(), run_stage, (runs, 0, is_kept | True))[0]

    def _hopeful(self, runs: Run, standings: Standing, bar: Any, stage: Any, times: Any) -> Any:
        """The runs that so many `times` their late gains bring level; at most half as many."""
        state, lanes = runs.state, np.arange(len(runs.history))
        bar = xp.maximum(bar, standings.sound_score.max()) - self.slack - standings.margin
        gain = state.point.objective - runs.history[lanes, xp.maximum(state.steps * 2 // 3, 0)]
        is_hopeful = (standings.score + times * gain >= bar) & ~self.has_ended(runs)
        ranks = xp.argsort(xp.lexsort((-standings.score, standings.grade, ~is_hopeful)))
        room = xp.maximum(len(lanes) >> stage, min(FINISHERS, len(lanes) // 2))
        return is_hopeful & (ranks < room)
