"""What a search knows after each round."""

from typing import Any, NamedTuple

import numpy as np

from jaxem.mstep.coordinates import Params
from jaxem.solve.climb import Run
from jaxem.solve.standing import ABSENT, NOT_FINITE, SOUND, Standing
from jaxem.support.arrays import float_type
from jaxem.support.steering import put, select, take, xp
from jaxem.support.thresholds import LEAST_GAIN

TRACK = 64
"""How many steps of each start are kept for plotting."""


class Starts(NamedTuple):
    """What became of the starts. On large data these are values on the subsample."""

    history: Any
    """The objective over each one's first steps, its last value repeated."""
    objective: Any
    sound: Any
    num_agreeing: Any = np.int32(1)
    """How many reached the fit's optimum. If none did, a move found it."""
    set_aside: Any = np.False_
    """Whether a higher objective was passed over, for a component with too few rows."""


class Findings(NamedTuple):
    best: Run
    standing: Standing
    base: Params
    """Where moves start: the best, or a run that is far ahead but unfinished or unsound."""
    is_base_sound: Any
    peak: Any
    """The highest score of any base."""
    rival: Any
    """The score of the best other sound optimum."""
    highest: Any
    """The highest objective at which any run has ended, sound or not."""
    starts: Starts
    num_starts: Any
    num_moves: Any
    num_idle: Any
    """The starts and moves since the last large gain."""
    turn: Any
    """The moves among those."""

    @staticmethod
    def before(run: Run, most_starts: int) -> "Findings":
        none, lowest = np.int_(0), run.state.point.objective
        unknown = np.full((most_starts, TRACK), np.nan, float_type())
        return Findings(
            best=run,
            standing=Standing(none + ABSENT, lowest),
            base=run.state.point.params,
            is_base_sound=np.True_,
            peak=lowest,
            rival=lowest,
            highest=lowest,
            starts=Starts(unknown, unknown[:, 0].copy(), unknown[:, 0] > 0, np.int32(0)),
            num_starts=none,
            num_moves=none,
            num_idle=none,
            turn=none,
        )

    def has_rival(self, within: float) -> Any:
        return self.rival > self.standing.score - within

    def with_starts(self, runs: Run, standings: Standing) -> "Findings":
        places, old = self.num_starts + np.arange(len(runs.history)), self.starts
        starts = old._replace(
            history=put(old.history, places, runs.history_of(TRACK)),
            objective=put(old.objective, places, runs.state.point.objective),
            sound=put(old.sound, places, standings.grade == SOUND),
        )
        return self._replace(starts=starts, num_starts=self.num_starts + len(places))

    def with_ends(
        self, runs: Run, standings: Standing, has_ended: Any, is_start: Any
    ) -> "Findings":
        """After a round, from those of its runs that have ended."""
        ends = standings._replace(grade=xp.where(has_ended, standings.grade, ABSENT))
        leader = ends.leader()
        is_new = take(ends, leader).beats(self.standing)
        best, standing = select(is_new, take((runs, ends), leader), (self.best, self.standing))
        scores = xp.append(ends.sound_score, self.standing.sound_score)
        rival = xp.where(scores < standing.score - LEAST_GAIN, scores, self.rival).max()
        objectives = xp.where(ends.grade < NOT_FINITE, runs.state.point.objective, -np.inf)
        highest = xp.maximum(self.highest, objectives.max())
        agreeing = self.starts.num_agreeing * ~is_new + (is_start & ends.equals(standing)).sum()
        starts = self.starts._replace(
            num_agreeing=agreeing.astype(np.int32),
            set_aside=highest > best.state.point.objective + standing.margin + LEAST_GAIN,
        )
        return self._replace(
            best=best,
            standing=standing,
            rival=xp.maximum(rival, self.rival),
            highest=highest,
            starts=starts,
        )
