"""Repairs of a fit. Each is a change of labels, so it serves any model.

A poor optimum has two values that share one cluster, and one that covers two. So a move merges the
value that is missed least into its neighbours, and gives it part of another, or the rows that are
fitted worst. Other moves swap two values, or shake the labels that are in doubt.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxem.passes.memberships import Membership
from jaxem.solve.features import Features
from jaxem.solve.seeds import Draw
from jaxem.support.arrays import epsilon
from jaxem.support.steering import branch, put, select, sum_by, xp
from jaxem.support.thresholds import (
    CHANCE_GAIN,
    CUT_BINS,
    LEAST_SIDE,
    MERGED_SHARE,
    MOST_SHAKEN,
    POWER_STEPS,
    SURE_MARGIN,
)

SPLIT, RESEED, CUT, SHAKE = KINDS = range(4)
"""Moves take turns: split where there seem to be two clusters; seed on the worst rows; cut at
random; and shake or swap."""

ENTROPY_SHARE = -math.log(1 - 2 / math.pi) / 2 / math.log(2)
"""Cutting a normal at its mean narrows it by this share of what naming each row's side costs."""


def drawn(membership: Membership, draws: Any) -> Any:
    """Labels by chance. The best ones would set overlapping components too far apart."""
    return xp.where(
        draws * (1 + membership.odds) < membership.odds, membership.second, membership.best
    )


def _margins(membership: Membership) -> Any:
    return xp.minimum(-xp.log(membership.odds), SURE_MARGIN)


def _ranks(values: Any) -> Any:
    return xp.argsort(xp.argsort(values, stable=True), stable=True)


class _Spare(NamedTuple):
    """For each value."""

    cost: Any
    """What its elements would lose by going to their second value."""
    rank: Any
    """Its place among those that are missed least."""
    neighbour: Any


def _spare(features: Features, membership: Membership, is_sound: Any, by_row: Any) -> _Spare:
    count, weights, best = math.prod(features.view.shape), features.weights, membership.best
    costs, sizes = sum_by(best, xp.stack([weights * _margins(membership), weights]), count)
    # Where a component has collapsed, it is likely the smallest.
    missed = select(is_sound, costs / xp.where(by_row & (sizes > 0), sizes, 1), sizes)
    closeness = weights / (1 + _margins(membership))
    overlaps = sum_by(best * count + membership.second, closeness, count**2).reshape(count, count)
    return _Spare(costs, _ranks(missed), (overlaps - np.eye(count)).argmax(1))


def _residuals(features: Features, labels: Any, count: int) -> Any:
    """From each value's centre, in units of the spread that all values have about theirs."""
    points, weights = features.plain, features.weights
    centres = xp.nan_to_num(
        sum_by(labels, points * weights, count) / sum_by(labels, weights, count)
    )
    residuals = points - centres[:, labels]
    spread = xp.sqrt((residuals**2 * weights).sum(1, keepdims=True))
    return residuals / xp.where(spread > 0, spread, 1)


def _principal(residuals: Any, weights: Any, labels: Any, count: int, start: Any) -> Any:
    """Each element's place along the principal axis of its value, by power iteration."""
    places = start @ residuals
    for _ in range(POWER_STEPS):
        axes = sum_by(labels, residuals * (weights * places), count)
        places = (residuals * xp.nan_to_num(axes / abs(axes).max(0))[:, labels]).sum(0)
    return places


def _best_cuts(places: Any, weights: Any, labels: Any, count: int) -> tuple[Any, Any]:
    """Each element's side of its value's best cut, and about what two normals gain by it."""
    size, squares = sum_by(labels, xp.stack([weights, weights * places**2]), count)
    standard = xp.nan_to_num(places / xp.sqrt(squares / size)[labels])
    bins = xp.clip(CUT_BINS / 2 + standard * CUT_BINS / 8, 0, CUT_BINS - 1).astype(int)
    sums = sum_by(
        CUT_BINS * labels + bins, xp.stack([weights, weights * standard]), CUT_BINS * count
    )
    share, moment = sums.reshape(2, count, CUT_BINS).cumsum(-1) / size[:, None]
    explained = xp.minimum(moment**2 / (share * (1 - share)), 1 - epsilon())
    entropy = -share * xp.log(share) - (1 - share) * xp.log(1 - share)
    gains = size[:, None] * (-xp.log(1 - explained) / 2 - ENTROPY_SHARE * entropy)
    # A few outliers make no component.
    is_even = (
        xp.minimum(share, 1 - share) * sum_by(labels, xp.sign(weights), count)[:, None] > LEAST_SIDE
    )
    gains = xp.where(is_even & xp.isfinite(gains), gains, -np.inf)
    return bins > gains.argmax(1)[labels], gains.max(1)


def _worst_rows(features: Features, membership: Membership, count: int, draws: Any) -> Any:
    """The elements that are fitted worst; the half of them nearest to one; or its neighbours."""
    weights, points = features.weights, features.plain
    order = xp.argsort(xp.where(weights > 0, membership.fit / weights, np.inf), stable=True)
    most = (weights > 0).sum() / count
    least = xp.minimum(4 * (len(points) + 2), most / 2)
    number = xp.ceil(least * (most / least) ** draws[0])
    is_among = put(weights < 0, order, np.arange(len(order)) < number)
    pivot = points[:, order[(number * draws[1] ** 2).astype(int)], None]
    kind, distances = (3 * draws[2]).astype(int), ((points - pivot) ** 2).sum(0)
    distances = xp.where(is_among | ((kind == 2) & (weights > 0)), distances, np.inf)
    nearest = xp.stack([number - 1, number / 2, xp.sqrt(least * number)])[kind].astype(int)
    return distances <= xp.sort(distances)[nearest]


def _merged_and_split(
    features: Features, membership: Membership, is_sound: Any, labels: Any, turn: Any, draw: Draw
) -> Any:
    count, weights, (cycle, kind) = (
        math.prod(features.view.shape),
        features.weights,
        divmod(turn, len(KINDS)),
    )
    values, draws = np.arange(count), draw(1, 8)
    # The first moves take the likeliest values, and later ones reach further down the lists.
    depths = (draws[:2] ** 2 * xp.minimum(count, 1 + cycle + (kind == CUT))).astype(int)
    costs, ranks, neighbours = _spare(features, membership, is_sound, (cycle + kind) % 2 == 0)

    def merged(is_freed: Any) -> Any:
        other = xp.where(labels == membership.best, membership.second, membership.best)
        other = xp.where(is_freed[other], neighbours[labels], other)
        return xp.where(is_freed[labels], other, labels)

    def split() -> Any:
        residuals = _residuals(features, labels, count)
        places = _principal(residuals, weights, labels, count, draw(2, len(residuals)) - 0.5)
        sides, gains = _best_cuts(places, weights, labels, count)
        # Several at once where there are many values, but never both of two neighbours.
        yields = ranks < ranks[neighbours]
        spare = _ranks(ranks + count * ~yields) - depths[0]
        prices = xp.maximum(costs[xp.argsort(spare)] * MERGED_SHARE, CHANCE_GAIN)
        number = (-xp.sort(-gains) > prices).cumprod().sum() * select(cycle == 0, 1, draws[2])
        number = xp.clip(xp.ceil(number), 1, max(1, count // 4))
        is_freed = (spare >= 0) & (spare < number)
        is_merging = is_freed | (sum_by(neighbours, 1.0 * is_freed, count) > 0)
        wanting = _ranks(xp.where(is_merging, np.inf, -xp.nan_to_num(gains) / 2))
        wanting -= depths[1] * (number == 1)
        freed, after = xp.argsort(spare + count * (spare < 0)), merged(is_freed)
        is_taken = sides & ((wanting >= 0) & (wanting < number))[labels]
        return xp.where(is_taken, freed[xp.clip(wanting, 0, count - 1)][labels], after)

    def reseed() -> Any:
        freed = xp.argsort(ranks)[depths[0]]
        is_taken = _worst_rows(features, membership, count, draws[2:])
        return xp.where(is_taken, freed, merged(values == freed))

    def cut() -> Any:
        """A value drawn by its size, across one feature, or between its core and its tails."""
        freed = xp.argsort(ranks)[depths[0]]
        after, mass = merged(values == freed), weights.cumsum()
        pivot = (mass < mass[-1] * draws[2]).sum()
        feature = features.plain[(draws[3] * len(features.plain)).astype(int)]
        places = select(draws[4] < 1 / 4, membership.fit / weights, feature)
        return xp.where(
            (after == after[pivot]) & ((places <= places[pivot]) == (draws[5] < 0.5)), freed, after
        )

    return branch(kind == SPLIT, split, lambda: branch(kind == RESEED, reseed, cut))


def _swapped(labels: Any, count: int, number: Any) -> Any:
    """Successive numbers go through all pairs of values."""
    first, gap = number % count, 1 + number // count % max(1, count // 2)
    second = (first + gap) % count
    return xp.where(labels == first, second, xp.where(labels == second, first, labels))


def _shaken(membership: Membership, labels: Any, count: int, draw: Draw) -> Any:
    """A random share of the elements go to their second value, or to any."""
    share, kind = draw(1, 2)
    others = select(kind < 0.5, membership.second, (draw(2, len(labels)) * count).astype(int))
    return xp.where(draw(3, len(labels)) < MOST_SHAKEN * share, others, labels)


def _moved(
    features: Features, membership: Membership, is_sound: Any, labels: Any, turn: Any, draw: Draw
) -> Any:
    count, (cycle, kind) = math.prod(features.view.shape), divmod(turn, len(KINDS))
    # A swap changes nothing where the values are exchangeable, as those of one latent mostly are.
    is_joint = len(features.view.members) > 1
    is_swap = turn % 2 == 1 if is_joint else (kind == SHAKE) & (cycle % 4 == 3)
    number = turn // 2 if is_joint else cycle // 4
    turn = turn // 2 if is_joint else turn
    return branch(
        is_swap,
        lambda: _swapped(labels, count, number),
        lambda: branch(
            turn % len(KINDS) == SHAKE,
            lambda: _shaken(membership, labels, count, draw),
            lambda: _merged_and_split(features, membership, is_sound, labels, turn, draw),
        ),
    )


def moved_labels(
    views: list[Features], memberships: list[Membership], is_sound: Any, move: Any, draw: Draw
) -> list[Any]:
    """Each latent's labels after the move of this number, which changes one view; -1 makes none."""
    # A joint view has more to mend than a latent of its own, and gets more of the moves.
    turns = np.repeat(np.arange(len(views)), [len(each.view.members) ** 3 for each in views])
    labels: dict[Any, Any] = {}
    ends = []
    for place, (each, membership) in enumerate(zip(views, memberships, strict=True)):
        own = drawn(membership, draw(4 + place, len(each.weights)))
        labels |= _by_latent(each, own)
        cycle, slot = divmod(move, len(turns))
        turn = cycle * (turns == place).sum() + slot - (turns < place).sum()
        is_moved = (
            (move >= 0) & (xp.asarray(turns)[slot] == place) & (math.prod(each.view.shape) > 1)
        )
        move_it = functools.partial(_moved, each, membership, is_sound, own, turn, draw)
        own = branch(is_moved, move_it, own.copy)
        ends.append((is_moved, _by_latent(each, own)))
    for is_moved, own in ends:
        labels |= {axis: select(is_moved, own[axis], labels[axis]) for axis in own}
    return list(labels.values())


def _by_latent(features: Features, labels: Any) -> dict[Any, Any]:
    view = features.view
    return dict(zip(view.latents, xp.unravel_index(labels, view.shape), strict=True))
