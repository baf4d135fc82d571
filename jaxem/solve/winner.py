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
from jaxem.solve.subsample import Sample, subsample
from jaxem.solve.support import Support
from jaxem.support.arrays import under_transform
from jaxem.support.steering import branch, take
from jaxem.support.thresholds import (
    FEWEST_LANES,
    FINISH_STEPS,
    MOST_LANES,
    MOST_PATIENCE,
    MOST_START_ROUNDS,
    RAGGED_SAMPLE,
    SAMPLE_LANES,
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

    def winner(self, held: Sample, given: Params, num_starts: int | None, is_free: bool) -> Winner:
        """`held` is the data in memory: the problem itself, unless that stands for batches.

        The search `is_free` if the caller has asked for no starts, by value or by number.
        """
        sample = subsample(held, self.key)
        most = MOST_LANES if sample.problem is self.problem else SAMPLE_LANES
        lanes = num_starts or min(default_lanes(sample.problem), most)
        rounds = np.clip(
            (default_patience(sample.problem) + lanes) // (2 * lanes), 1, MOST_START_ROUNDS
        )
        search = self._search(sample, lanes, MOST_PATIENCE)
        found = search.shortcut() if is_free else None
        found = found or search.run(given, num_starts or lanes * int(rounds))
        first = self._on_all_data(search, found)
        if sample is held or not search.proposer.views:
            return first

        def repaired() -> Winner:
            # Seeds and moves see every step of a sequence, even those that only pad it.
            is_ragged = 2 * held.problem.padded.work < held.problem.work
            more = subsample(held, self.key, RAGGED_SAMPLE) if is_ragged else held
            second = self._search(more, FEWEST_LANES, SECOND_PATIENCE)
            run, own, _ = self._on_all_data(second, second.run(first.run.state.point.params, 0))
            agreeing = first.starts.num_agreeing * own.num_agreeing
            return Winner(
                run, first.starts._replace(num_agreeing=agreeing, set_aside=own.set_aside)
            )

        return branch(_is_open(found, search.race.slack), repaired, lambda: first)

    def _search(self, sample: Sample, lanes: int, most_patience: int) -> Search:
        def judge(run: Run) -> Standing:
            rows = run.state.point.health.rows * sample.thinning
            return Standing.of(run, self.support.shortfall(rows))

        proposer = Proposer(sample.problem, self.key, self.origin, lanes)
        noise = SAMPLE_NOISE * chance_gain(self.problem) * (sample.problem is not self.problem)
        race = Race(proposer.stepper, self.settings, judge, noise, self.watch)
        return Search(proposer, race, min(default_patience(sample.problem), most_patience))

    def _on_all_data(self, search: Search, found: Findings) -> Winner:
        """A subsample only proposes.

        Its responsibilities are what it has to give. Coefficients can have run off to infinity on
        it, a component can have collapsed, and a rare outcome can be missing.
        """
        proposer, starts, params = search.proposer, found.starts, found.best.state.point.params
        if not under_transform():
            starts = Starts(*take(starts[:3], slice(found.num_starts)), *starts[3:])
        if proposer.problem is self.problem:
            return Winner(found.best, starts, proposer.stepper)
        is_unsafe = bool(proposer.space.checked) or found.standing.grade != SOUND
        loose = branch(is_unsafe, lambda: proposer.refitted(params, self.watch), lambda: params)
        loose = interior(self.problem, loose, 1 / proposer.space.sample_size)
        run = begin(Space.of(self.problem), loose, FINISH_STEPS + 1)
        return Winner(run, starts._replace(set_aside=np.False_))


def _is_open(found: Findings, noise: float) -> Any:
    """Whether a subsample leaves the choice of optimum open: by a close rival, or too few rows."""
    has_few_rows = (found.best.state.point.health.rows < noise).any()
    return found.has_rival(noise) | (found.standing.grade != SOUND) | has_few_rows
