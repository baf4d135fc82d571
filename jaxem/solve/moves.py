"""Repairs of a fit. Each is a change of labels, so it serves any model.

A poor optimum has two values that share one cluster, and one that covers two. So a move merges the
value that is missed least into its neighbours, and gives it part of another, or the rows that are
fitted worst. Other moves swap two values, or shake the labels that are in doubt.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxem.passes.memberships import Membership
from jaxem.solve.cuts import best_splits, worst_rows
from jaxem.solve.features import Features
from jaxem.solve.seeds import Draw
from jaxem.support.steering import branch, select, sum_by, xp
from jaxem.support.thresholds import (
    CHANCE_GAIN,
    CLEAR_COST,
    CLEAR_MARGIN,
    MERGED_SHARE,
    MOST_MOVED_VALUES,
    MOST_SHAKEN,
    SURE_MARGIN,
)

SPLIT, RESEED, CUT, SHAKE = KINDS = range(4)
"""Moves take turns: split where there seem to be two clusters; seed on the worst rows; cut at
random; and shake or swap."""


def _ranks(values: Any) -> Any:
    return xp.argsort(xp.argsort(values, stable=True), stable=True)


class _Spare(NamedTuple):
    """For each value."""

    cost: Any
    """What its elements would lose by going to their second value."""
    rank: Any
    """Its place among those that are missed least."""
    neighbour: Any


@dataclass(frozen=True)
class _Move:
    """On one view. Each method gives the new labels."""

    features: Features
    membership: Membership
    is_sound: Any
    labels: Any
    draw: Draw

    @property
    def count(self) -> int:
        return math.prod(self.features.view.shape)

    def of_turn(self, turn: Any) -> Any:
        """A swap changes nothing where values are exchangeable, as one latent's mostly are."""
        period = 2 if len(self.features.view.members) > 1 else len(KINDS) ** 2
        swaps, place = divmod(turn, period)
        cycle, kind = divmod(turn - swaps if period == 2 else turn, len(KINDS))

        def other() -> Any:
            return branch(kind == SHAKE, self.shake, lambda: self.merge_and_reuse(cycle, kind))

        return branch(place == period - 1, lambda: self.swap(swaps), other)

    def swap(self, number: Any) -> Any:
        """Successive numbers go through all pairs of values."""
        first, gap = number % self.count, 1 + number // self.count % (self.count // 2)
        second, labels = (first + gap) % self.count, self.labels
        return xp.where(labels == first, second, xp.where(labels == second, first, labels))

    def shake(self) -> Any:
        """A random share of the elements go to their second value, or to any."""
        (share, kind), size = self.draw(1, 2), len(self.labels)
        anywhere = (self.draw(2, size) * self.count).astype(int)
        others = select(kind < 0.5, self.membership.second, anywhere)
        return xp.where(self.draw(3, size) < MOST_SHAKEN * share, others, self.labels)

    def merge_and_reuse(self, cycle: Any, kind: Any) -> Any:
        spare, draws = self.spare(cycle + kind), self.draw(1, 8)
        # The first moves take the likeliest values, and later ones reach further down the lists.
        depths = (draws[:2] ** 2 * xp.minimum(self.count, 1 + cycle + (kind == CUT))).astype(int)

        def with_one_value() -> Any:
            freed = xp.argsort(spare.rank)[depths[0]]
            labels = self._merged(spare, np.arange(self.count) == freed)
            is_taken = branch(
                kind == RESEED,
                lambda: worst_rows(self.features, self.membership, self.count, draws[2:]),
                lambda: self._random_cut(labels, depths[1], draws[2:]),
            )
            return xp.where(is_taken, freed, labels)

        share = select(cycle == 0, 1, draws[2])
        return branch(kind == SPLIT, lambda: self._split(spare, depths, share), with_one_value)

    def spare(self, way: Any) -> _Spare:
        """A value is missed by its cost for each row, its whole cost or its size, in turn."""
        (best, second, odds, _), weights, count = self.membership, self.features.weights, self.count
        margins = xp.minimum(-xp.log(odds), SURE_MARGIN)
        costs, sizes = sum_by(best, xp.stack([weights * margins, weights]), count)
        # Where a component has collapsed, it is likely the smallest.
        ways = xp.stack([xp.nan_to_num(costs / sizes), costs, sizes])
        missed = select(self.is_sound, ways[way % len(ways)], sizes)
        overlaps = sum_by(best * count + second, weights / (1 + margins), count**2)
        return _Spare(
            costs, _ranks(missed), (overlaps.reshape(count, count) - np.eye(count)).argmax(1)
        )

    def _merged(self, spare: _Spare, is_freed: Any) -> Any:
        labels, (best, second, *_) = self.labels, self.membership
        other = xp.where(labels == best, second, best)
        other = xp.where(is_freed[other], spare.neighbour[labels], other)
        return xp.where(is_freed[labels], other, labels)

    def _split(self, spare: _Spare, depths: Any, share: Any) -> Any:
        """This share of the splits that would repay a merge, and at least one."""
        count, labels = self.count, self.labels
        sides, gains = best_splits(
            self.features, labels, count, self.draw(2, len(self.features.plain))
        )
        # Of two neighbours only one is freed, and the other is not split.
        giving = (
            _ranks(spare.rank + count * (spare.rank >= spare.rank[spare.neighbour])) - depths[0]
        )
        prices = xp.maximum(spare.cost[xp.argsort(giving)] * MERGED_SHARE, CHANCE_GAIN)
        worthwhile = (-xp.sort(-gains) > prices).cumprod().sum()
        number = xp.clip(xp.ceil(share * worthwhile), 1, max(1, count // 4))
        is_freed = (giving >= 0) & (giving < number)
        is_merging = is_freed | (sum_by(spare.neighbour, 1.0 * is_freed, count) > 0)
        taking = _ranks(xp.where(is_merging, np.inf, -xp.nan_to_num(gains))) - depths[1] * (
            number == 1
        )
        freed = xp.argsort(giving + count * (giving < 0))[xp.clip(taking, 0, count - 1)]
        is_taken = sides & ((taking >= 0) & (taking < number))[labels]
        return xp.where(is_taken, freed[labels], self._merged(spare, is_freed))

    def _random_cut(self, labels: Any, depth: Any, draws: Any) -> Any:
        """Part of a value that fits badly, or of any: around one element, or across one feature."""
        points, weights, fit = self.features.plain, self.features.weights, self.membership.fit
        fits, sizes = sum_by(labels, xp.stack([fit * (weights > 0), weights]), self.count)
        worst = xp.argsort(xp.where(sizes > 0, fits / sizes, np.inf))[depth]
        chances = (weights * ((labels == worst) | (draws[0] < 1 / 3))).cumsum()
        pivot = (chances < chances[-1] * draws[1]).sum()
        is_alike = (labels == labels[pivot]) & (weights > 0)
        feature = points[(draws[2] * len(points)).astype(int)]
        distances = ((points - points[:, pivot, None]) ** 2).sum(0)
        # The fit itself parts a core from its tails.
        ways = xp.stack([distances, distances, feature, -feature, fit / weights])
        places = xp.where(is_alike, ways[(draws[3] * len(ways)).astype(int)], np.inf)
        return places <= xp.sort(places)[(is_alike.sum() * (0.1 + 0.4 * draws[4])).astype(int)]


def is_plain(features: Features, membership: Membership, chance_gain: float, draw: Draw) -> Any:
    """Whether each value is a cluster far from all others, and no split would repay a merge."""
    move = _Move(features, membership, True, membership.best, draw)
    costs, sizes = move.spare(0).cost, sum_by(membership.best, features.weights, move.count)
    _, gains = best_splits(features, membership.best, move.count, draw(2, len(features.plain)))
    is_apart = (costs > CLEAR_MARGIN * sizes) & (costs > CLEAR_COST * chance_gain)
    return is_apart.all() & (gains.max() < chance_gain)


def moved_labels(
    views: list[Features], memberships: list[Membership], is_sound: Any, move: Any, draw: Draw
) -> list[Any]:
    """Each latent's labels after the move of this number, which changes one view; -1 makes none."""
    # A joint view has more to mend than a latent of its own, and gets more of the moves.
    schedule = np.repeat(np.arange(len(views)), [len(each.view.members) ** 3 for each in views])
    labels: dict[Any, Any] = {}
    changes = []
    for place, (features, membership) in enumerate(zip(views, memberships, strict=True)):
        # By chance, since the best labels would set overlapping components too far apart.
        (best, second, odds, _), view = membership, features.view
        drawn = xp.where(draw(4 + place, len(best)) * (1 + odds) < odds, second, best)
        labels |= zip(view.latents, xp.unravel_index(drawn, view.shape), strict=True)
        if 1 < math.prod(view.shape) <= MOST_MOVED_VALUES:
            cycle, slot = divmod(move, len(schedule))
            turn = cycle * (schedule == place).sum() + slot - (schedule < place).sum()
            is_moved = (move >= 0) & (xp.asarray(schedule)[slot] == place)
            own = _Move(features, membership, is_sound, drawn, draw)
            moved = branch(is_moved, functools.partial(own.of_turn, turn), drawn.copy)
            parts = zip(view.latents, xp.unravel_index(moved, view.shape), strict=True)
            changes += [(is_moved, *part) for part in parts]
    for is_moved, latent, moved in changes:
        labels[latent] = select(is_moved, moved, labels[latent])
    return list(labels.values())
