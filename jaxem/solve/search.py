"""Rounds of starts, and of moves from the best so far, until more effort is unlikely to gain."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxem.mstep.coordinates import Params
from jaxem.passes.memberships import most_values, views_of
from jaxem.passes.problem import Problem
from jaxem.solve.climb import Run, begin
from jaxem.solve.findings import Findings
from jaxem.solve.proposals import Proposer
from jaxem.solve.race import Race
from jaxem.solve.standing import DEGENERATE, SOUND, Standing
from jaxem.solve.stepping import turn_work
from jaxem.solve.twins import is_on_saddle
from jaxem.support import thresholds
from jaxem.support.arrays import under_transform
from jaxem.support.steering import branch, possibly, repeat, select, take, xp


def default_lanes(problem: Problem) -> int:
    """How many starts to a round: many, unless there is nothing to seed or a pass is costly."""
    fewest, plan = thresholds.FEWEST_LANES, problem.plan
    if not any(part.schedule.steps for part in plan.parts):
        return 1 if all(update.closed_form for update in plan.updates.values()) else fewest
    return int(np.clip(thresholds.ROUND_WORK // turn_work(problem), fewest, thresholds.MOST_LANES))


def default_patience(problem: Problem) -> int:
    affordable = thresholds.SEARCH_WORK // turn_work(problem)
    most = min(thresholds.USUAL_PATIENCE + _num_swaps(problem), thresholds.MOST_PATIENCE)
    return int(np.clip(affordable, thresholds.LEAST_PATIENCE, most))


def _num_swaps(problem: Problem) -> int:
    """The moves that it takes to try each swap between latents that a site reads together."""
    views = (view for part in problem.plan.parts for view in views_of(part))
    return sum(math.prod(view.shape) ** 2 for view in views if len(view.members) > 1)


def chance_gain(problem: Problem) -> float:
    """What one more component can gain by fitting noise. A real cluster gains more."""
    return thresholds.CHANCE_GAIN + problem.coordinates.size / most_values(problem.plan)


@dataclass(frozen=True)
class Search:
    proposer: Proposer
    race: Race
    patience: int
    """How many starts and moves to try after the last large gain, unless the starts agree."""

    def run(self, given: Params, most_starts: int) -> Findings:
        """`given` is the first start. With no others, the moves begin there."""
        proposer, lanes = self.proposer, self.proposer.lanes

        def goes_on(found: Findings) -> Any:
            # What is too close to call on a subsample is left to all the data.
            is_close = found.has_rival(self.race.slack)
            brief = thresholds.SECOND_PATIENCE + 2 * _num_swaps(proposer.problem)
            # Where moves have beaten every start, more are likely to be worth their cost.
            longer = min(thresholds.REPAIRED_PATIENCE * self.patience, thresholds.USUAL_PATIENCE)
            limit = select(
                found.starts.num_agreeing == 0, max(longer, self.patience), self.patience
            )
            limit = select(is_close, min(self.patience, brief), limit)
            limit = select(self._is_confirmed(found), lanes * len(proposer.latents), limit)
            has_time = found.num_moves < thresholds.MOST_MOVES * self.patience
            is_worthwhile = bool(proposer.views) & (found.num_idle < limit) & has_time
            return (found.num_starts + found.num_moves == 0) | is_worthwhile

        def one_round(found: Findings) -> Findings:
            # Moves go on while they gain. When they do not, they take turns with new starts.
            is_due = (found.num_starts == 0) | (found.num_idle // lanes % 2 == 1)
            return self._round(found, most_starts > 0 and is_due & (found.num_starts < most_starts))

        first = begin(proposer.space, given, thresholds.FINISH_STEPS + 1)
        return repeat(goes_on, one_round, Findings.before(first, most_starts))

    def shortcut(self) -> Findings | None:
        """Where passes are dear, one careful start settles clusters that are plainly apart."""
        proposer, is_wanted = self.proposer, np.ones(1, bool)
        is_dear = self.patience <= thresholds.LEAST_PATIENCE
        if under_transform() or not is_dear or len(proposer.views) != 1:
            return None
        seeded = proposer.fitted(proposer.careful(), 0, is_wanted, self.race.watch)
        if not proposer.has_plain_clusters(take(seeded, 0), chance_gain(proposer.problem)):
            return None
        runs = begin(proposer.space, seeded, thresholds.FINISH_STEPS + 1, (1,))
        runs = self.race.run(runs, -np.inf, is_wanted, lambda _: (np.False_, np.False_))
        standings = self.race.judge(runs)
        found = Findings.before(take(runs, 0), 1).with_ends(runs, standings, is_wanted, is_wanted)
        return found.with_starts(runs, standings) if found.standing.grade == SOUND else None

    @property
    def _agreement(self) -> int:
        return min(thresholds.AGREEMENT, max(2, self.proposer.lanes - 1))

    def _is_confirmed(self, found: Findings) -> Any:
        enough = xp.maximum(self._agreement, thresholds.AGREEING_SHARE * found.num_starts)
        return (found.starts.num_agreeing >= enough) & (found.standing.grade == SOUND)

    def _round(self, found: Findings, is_fresh: Any) -> Findings:
        proposer, lanes = self.proposer, np.arange(self.proposer.lanes)
        done = found.num_starts + found.num_moves
        # The first lane runs the base as it stands, for the moves to be measured against.
        is_base = (lanes == 0) & ((done == 0) | xp.logical_not(is_fresh))
        moves = found.turn + lanes - 1
        seeds = branch(
            is_fresh,
            lambda: proposer.fresh(found.num_starts),
            lambda: proposer.moved(found.base, found.is_base_sound, moves, done, proposer.leak),
        )
        seeded = proposer.fitted(seeds, done, ~is_base, self.race.watch)
        first = select(is_base, jax.tree.map(lambda value: value[None], found.base), seeded)

        runs = begin(proposer.space, first, thresholds.FINISH_STEPS + 1, lanes.shape)
        review = functools.partial(self._review, found, is_fresh)
        runs = self.race.run(runs, found.standing.sound_score, is_base, review)
        standings = self._standings(runs, is_base, found.base)

        is_start = is_fresh | (is_base & (done == 0))
        new = found.with_ends(runs, standings, self.race.has_ended(runs), is_start)
        new = branch(
            is_fresh,
            lambda: new.with_starts(runs, standings),
            lambda: new._replace(num_moves=new.num_moves + len(lanes) - 1),
        )
        _, has_repaired = review(standings)
        has_gained = has_repaired | new.standing.beats(
            found.standing, chance_gain(proposer.problem)
        )
        return self._rebased(new, runs, standings, has_repaired)._replace(
            turn=(found.turn + new.num_moves - found.num_moves) * ~has_gained,
            num_idle=(found.num_idle + len(lanes)) * ~has_gained,
        )

    def _review(self, found: Findings, is_fresh: Any, standings: Standing) -> tuple[Any, Any]:
        """Whether starts agree on the best; and whether a move has gained too much to finish it."""
        scores = standings.sound_score
        top = xp.maximum(scores.max(), found.standing.sound_score)
        is_held = self._is_confirmed(found) & (top < found.standing.score + thresholds.LEAST_GAIN)
        is_agreed = is_fresh & ((scores > top - standings.margin).sum() >= self._agreement)
        target = xp.maximum(found.peak, scores[0]) + chance_gain(self.proposer.problem)
        return is_held | is_agreed, xp.logical_not(is_fresh) & (scores[1:].max() > target)

    def _rebased(
        self, found: Findings, runs: Run, standings: Standing, has_repaired: Any
    ) -> Findings:
        """A degenerate run that is far ahead gets a round too: it may have one bad component."""
        is_choosy = has_repaired | self._is_confirmed(found) | ~found.is_base_sound
        scores = xp.where(is_choosy, standings.sound_score, standings.score)
        target = xp.maximum(found.peak, found.standing.score) + chance_gain(self.proposer.problem)
        base, standing = select(
            has_repaired | (scores.max() > target),
            take((runs.state.point.params, standings), scores.argmax()),
            (found.best.state.point.params, found.standing),
        )
        peak = xp.maximum(found.peak, standing.score)
        return found._replace(base=base, is_base_sound=standing.grade == SOUND, peak=peak)

    def _standings(self, runs: Run, is_base: Any, base: Params) -> Standing:
        """Identical components stay identical, at a saddle that no other start would confirm."""
        standings, objective = self.race.judge(runs), runs.state.point.objective
        is_alone = (abs(objective - objective[0]) < thresholds.SAME_VALUE).sum() == 1
        is_suspect = is_base & is_alone & (standings.leader() == 0)
        if not possibly(is_suspect):
            return standings
        is_saddle = is_suspect & is_on_saddle(self.proposer.problem, base)
        return standings._replace(grade=xp.maximum(standings.grade, DEGENERATE * is_saddle))
