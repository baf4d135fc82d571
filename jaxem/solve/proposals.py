"""The parameters that each lane of a round starts from: those of a fresh seed, or of a move."""

from typing import Any

import numpy as np

from jaxem.mstep.coordinates import Params
from jaxem.passes.blocks import READ, UNSEEDED
from jaxem.passes.memberships import Membership
from jaxem.passes.posterior import Seeds
from jaxem.passes.problem import Problem
from jaxem.solve.climb import Watch, begin, climb
from jaxem.solve.features import features_of, flattened
from jaxem.solve.moves import is_plain, moved_labels
from jaxem.solve.point import Space
from jaxem.solve.seeds import K_MEANS, STYLES, Draw, as_seeds, filled, fresh_labels
from jaxem.solve.starts import interior, jittered
from jaxem.solve.stepping import Stepper
from jaxem.solve.stopping import Settings
from jaxem.support.arrays import under_transform
from jaxem.support.steering import each, select, take, uniform, xp
from jaxem.support.thresholds import LEVELS_LEAK, SEED_LEAK, SEEDING_STEPS, SEEDING_TOL, SHARP_LEAK

NO_MOVE = -1


class Proposer:
    """The M-step on a seed begins at `origin`."""

    def __init__(self, problem: Problem, key: Any, origin: Params, lanes: int) -> None:
        self.problem, self.key, self.origin, self.lanes = problem, key, origin, lanes
        self.space, self.views = Space.of(problem), features_of(problem)
        self.latents = [features for features in self.views if len(features.view.members) == 1]
        # A leak blurs measurements and counts, but keeps probabilities from sticking at 0.
        sites = (t.site for t in problem.plan.terms if t.site.role != "latent" and t.latents)
        has_levels = all(site.family and site.family.has_levels for site in sites)
        self.leak, self.rough_leak = (LEVELS_LEAK,) * 2 if has_levels else (SHARP_LEAK, SEED_LEAK)
        self.stepper = self._stepper(None if under_transform() else self._filled(UNSEEDED))
        """For plain steps, by the code that seeded ones compile. Traced code shares nothing."""

    def _stepper(self, seeds: Seeds | None) -> Stepper:
        return Stepper(self.problem.padded, self.lanes, seeds)

    def _filled(self, label: int) -> Seeds:
        return filled(self.problem, self.latents, self.lanes, label)

    def _draw(self, *stream: Any) -> Draw:
        return lambda part, count: uniform((*self.key, *stream), part, count)

    def _of_start(self, start: Any) -> Seeds:
        labels = fresh_labels(self.problem, self.latents, start, self._draw(0, start))
        leak = select(start % len(STYLES) == K_MEANS, self.leak, self.rough_leak)
        return as_seeds(self.problem, self.latents, labels, leak)

    def fresh(self, first: Any) -> Seeds:
        """For the starts from this number on."""
        return each(lambda lane: self._of_start(first + lane), self.lanes)

    def careful(self) -> Seeds:
        """The first careful start, in every lane."""
        seeds = self._of_start(K_MEANS)
        return each(lambda _: seeds, self.lanes)

    def _memberships(self, params: Params) -> list[Membership]:
        tables = self._stepper(self._filled(READ)).memberships(params) if self.views else []
        found = []
        for features, table in zip(self.views, tables, strict=True):
            fields = xp.nan_to_num(flattened(self.problem, features.view, table.values))
            found.append(Membership(fields[0].astype(int), fields[1].astype(int), *fields[2:]))
        return found

    def has_plain_clusters(self, params: Params, chance_gain: float) -> bool:
        pairs = zip(self.views, self._memberships(params), strict=True)
        return all(is_plain(*pair, chance_gain, self._draw(2)) for pair in pairs)

    def moved(self, params: Params, is_sound: Any, moves: Any, stream: Any, leak: float) -> Seeds:
        """For the moves of these numbers, from the fit at `params`."""
        memberships = self._memberships(params)

        def of_move(move: Any) -> Seeds:
            labels = moved_labels(
                self.views, memberships, is_sound, move, self._draw(1, stream, move)
            )
            return as_seeds(self.problem, self.latents, labels, leak)

        return each(lambda lane: of_move(xp.asarray(moves)[lane]), self.lanes)

    def fitted(self, seeds: Seeds, first: Any, is_wanted: Any, watch: Watch) -> Params:
        """The parameters that suit each seed. Two M-steps settle all but those on the rows.

        `is_wanted` may cover only the first lanes.
        """
        problem, space, lanes = self.problem, self.space, len(is_wanted)
        origins = each(lambda lane: jittered(problem, self.origin, self.key, first + lane), lanes)
        settings = Settings(bool(space.checked), SEEDING_STEPS if space.checked else 1, SEEDING_TOL)
        runs = begin(space, origins, 1, (lanes,), is_wanted)
        point = climb(self._stepper(seeds), space, runs, settings, watch).state.point
        params = point.params if space.checked else point.proposal
        # What a sharp seed never saw is as likely as an ordinary leak would make it.
        floor = SEED_LEAK / xp.maximum(space.sample_size, 1)
        return each(lambda lane: interior(problem, take(params, lane), floor), lanes)

    def refitted(self, params: Params, watch: Watch) -> Params:
        """Parameters that are fitted afresh, and loosely, to the responsibilities of these."""
        seeds = self.moved(params, np.True_, np.full(self.lanes, NO_MOVE), 0, SEED_LEAK)
        return take(self.fitted(seeds, 0, np.arange(self.lanes) == 0, watch), 0)
