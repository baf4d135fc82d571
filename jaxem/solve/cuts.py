"""Where a value of a latent seems to hold two clusters, and which rows no value fits."""

import math
from typing import Any

import numpy as np

from jaxem.passes.memberships import Membership
from jaxem.solve.features import Features
from jaxem.support.arrays import epsilon
from jaxem.support.steering import put, sum_by, xp
from jaxem.support.thresholds import CUT_BINS, LEAST_SIDE, POWER_STEPS

ENTROPY_SHARE = -math.log(1 - 2 / math.pi) / 2 / math.log(2)
"""Cutting a normal at its mean narrows it by this share of what naming each row's side costs."""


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


def best_splits(features: Features, labels: Any, count: int, draws: Any) -> tuple[Any, Any]:
    """The best cuts across each value's principal axis. There is a draw for each feature."""
    places = _principal(
        _residuals(features, labels, count), features.weights, labels, count, draws - 0.5
    )
    return _best_cuts(places, features.weights, labels, count)


def worst_rows(features: Features, membership: Membership, count: int, draws: Any) -> Any:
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
