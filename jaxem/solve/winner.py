"""The run that a search puts forward: on large data, from a subsample to all the rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxem.mstep.coordinates import Params
from jaxem.passes.problem import Problem
from jaxem.solve.climb import Run, Watch, begin
from jaxem.solve.findings import Findings, Starts
from jaxem.solve.point import Space
from jaxem.solve.proposals import Proposer
from jaxem.solve.race import Race
from jaxem.solve.search import Search, chance_gain, default_lanes, default_patience
from jaxem.solve.standing import SOUND, Standing
from jaxem.solve.starts import interior
from jaxem.solve.stepping import Stepper
from jaxem.solve.stopping import Settings
from jaxem.solve.subsample import Sample
from jaxem.solve.support import Support
from jaxem.support.arrays import under_transform
from jaxem.support.steering import branch, take
from jaxem.support.thresholds import (
    FEWEST_LANES,
    FINISH_STEPS,
    MOST_PATIENCE,
    MOST_START_ROUNDS,
    SAMPLE_NOISE,
    SECOND_PATIENCE,
)


class Winner(NamedTuple):
    run: Run
    starts: Starts
    stepper: Stepper | None = None
    """One that is compiled for all the data, if there is one."""


@dataclass(frozen=True)
class Contest:
    problem: Problem
    key: Any
    origin: Params
    settings: Settings
    support: Support
    watch: Watch

    def winner(
        self, sample: Sample, given: Params, num_starts: int | None, has_rows: bool
    ) -> Winner:
        """`has_rows` is false if the problem is one batch that stands for many."""
        lanes = num_starts or default_lanes(sample.problem)
        rounds = np.clip(default_patience(sample.problem) // (2 * lanes), 1, MOST_START_ROUNDS)
        search = self._search(sample, lanes, MOST_PATIENCE)
        found = search.run(given, num_starts or lanes * int(rounds))
        starts = found.starts
        if not under_transform():
            starts = Starts(*take(starts[:3], slice(found.num_starts)), *starts[3:])
        if sample.problem is self.problem:
            return Winner(found.best, starts, search.proposer.stepper)

        # What a subsample sets aside need not be higher on all the data.
        params, starts = self._carried(search.proposer, found), starts._replace(set_aside=np.False_)

        def repaired() -> Winner:
            again = self._search(Sample(self.problem, 1.0), FEWEST_LANES, SECOND_PATIENCE).run(
                params, 0
            )
            agreeing = starts.num_agreeing * again.starts.num_agreeing
            return Winner(
                again.best, starts._replace(num_agreeing=agreeing, set_aside=again.starts.set_aside)
            )

        is_open = has_rows and bool(search.proposer.views) and _is_open(found, search.race.slack)
        return branch(
            is_open,
            repaired,
            lambda: Winner(begin(Space.of(self.problem), params, FINISH_STEPS + 1), starts),
        )

    def _search(self, sample: Sample, lanes: int, most_patience: int) -> Search:
        def judge(run: Run) -> Standing:
            rows = run.state.point.health.rows * sample.thinning
            return Standing.of(run, self.support.shortfall(rows))

        proposer = Proposer(sample.problem, self.key, self.origin, lanes)
        noise = SAMPLE_NOISE * chance_gain(self.problem) * (sample.problem is not self.problem)
        race = Race(proposer.stepper, self.settings, judge, noise, self.watch)
        return Search(proposer, race, min(default_patience(sample.problem), most_patience))

    def _carried(self, proposer: Proposer, found: Findings) -> Params:
        """A subsample's best, as a start on all the data.

        Its responsibilities are what it has to give. Coefficients can have run off to infinity on
        it, a component can have collapsed, and a rare outcome can be missing.
        """
        params = found.best.state.point.params
        is_unsafe = bool(proposer.space.on_rows) or found.standing.grade != SOUND
        params = branch(is_unsafe, lambda: proposer.refitted(params, self.watch), lambda: params)
        return interior(self.problem, params, 1 / proposer.space.sample_size)


def _is_open(found: Findings, noise: float) -> Any:
    """Whether a subsample leaves the choice of optimum open: by a close rival, or too few rows."""
    has_few_rows = (found.best.state.point.health.rows < noise).any()
    return found.has_rival(noise) | (found.standing.grade != SOUND) | has_few_rows
