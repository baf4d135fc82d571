"""Labels to start from, drawn from the data alone and so free of its units."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxem.passes.blocks import Seed
from jaxem.passes.posterior import Seeds
from jaxem.passes.problem import Problem
from jaxem.solve.clustering import Cloud, k_means, merged_centres, spread_centres
from jaxem.solve.features import Features
from jaxem.support.arrays import float_type, held, under_transform
from jaxem.support.steering import branch, select, sum_by, xp
from jaxem.support.tables import Kind, Sizes, Table
from jaxem.support.thresholds import (
    CANDIDATES,
    CENTRE_ROUNDS,
    FEW_CENTRES,
    K_MEANS_STEPS,
    MOST_MOVED_VALUES,
)

RANDOM, K_MEANS, WHITENED, ONE_FEATURE = STYLES = range(4)
"""Starts take turns: a random partition, careful k-means, k-means++ on whitened data, and cuts
along one feature."""

Draw = Callable[[int, int], Any]
"""Gives, from the stream of this number, so many uniform values."""


def _labels(features: Features, sizes: Sizes, turn: Any, draw: Callable[[int], Any]) -> Any:
    view, (width, count) = features.view, features.plain.shape
    (states,), (cycle, style) = view.shape, divmod(turn, len(STYLES))

    def clustered() -> Any:
        single = features.plain[cycle % width]
        # Time is a feature too, for chains that pass through their states in order.
        for time in (axis for axis in view.axes if axis.kind == Kind.TIME):
            clock = Table(xp.arange(sizes[time], dtype=float_type()), (time,))
            single = select(cycle % 2 == 1, clock.full(view.axes, sizes).ravel(), single)
        points = select(style == WHITENED, features.white, features.plain)
        points = select(style == ONE_FEATURE, single * (np.arange(width) == 0)[:, None], points)
        # Every other cycle takes no notice of weights, which favours a subsample's rare rows.
        weights = select(cycle % 2 == 0, features.weights, xp.sign(features.weights))
        draws = draw(states * (CANDIDATES + int(math.log(states)) // 2)).reshape(states, -1)
        is_careful, is_many = style == K_MEANS, FEW_CENTRES < states <= MOST_MOVED_VALUES
        cloud = Cloud.of(points.T.copy(), weights)
        centres = branch(
            is_many and count > CENTRE_ROUNDS * states and is_careful,
            lambda: merged_centres(cloud, states, draw(count)),
            lambda: spread_centres(cloud, draws, is_careful),
        )
        labels, centres, *_ = k_means(cloud, centres, K_MEANS_STEPS * is_careful)
        # In order, for constraints and structural zeros that give the labels an order.
        return xp.argsort(xp.argsort(centres.sum(1)))[labels]

    is_random = count <= states or style == RANDOM
    return branch(is_random, lambda: (draw(count) * states).astype(int), clustered)


def fresh_labels(problem: Problem, latents: list[Features], start: Any, draw: Draw) -> list[Any]:
    """One start's value for each element of each latent."""
    # After the first cycle, the latents of one row are seeded in different styles.
    return [
        _labels(
            each,
            problem.sizes(each.part),
            start + place * (start // len(STYLES)),
            functools.partial(draw, place),
        )
        for place, each in enumerate(latents)
    ]


def as_seeds(problem: Problem, latents: list[Features], labels: list[Any], leak: Any) -> Seeds:
    """For `problem.padded`. Each value gets this share of its responsibility from other rows."""
    seeds: Seeds = [{} for _ in problem.plan.parts]
    for each, own in zip(latents, labels, strict=True):
        (axis,), (states,), axes = each.view.latents, each.view.shape, each.view.axes
        sizes, padded = problem.sizes(each.part), problem.padded.sizes(each.part)
        shares = sum_by(own, each.weights, states) / each.weights.sum()
        own = own.astype(np.int32).reshape([sizes[a] for a in axes])
        own = xp.pad(own, [(0, padded[a] - sizes[a]) for a in axes]) if axes else own
        log_leak = xp.log(leak * xp.where(shares > 0, shares, 1 / states)).astype(float_type())
        seeds[each.part][axis] = Seed(Table(own, tuple(axes)), Table.of(log_leak, [axis]))
    return seeds


def filled(problem: Problem, latents: list[Features], lanes: int, label: int) -> Seeds:
    """Seeds for so many lanes that hold only this label."""
    like = as_seeds(problem, latents, [(0 * each.weights).astype(int) for each in latents], 1.0)
    place = (lambda array: array) if under_transform() else held
    return jax.tree.map(lambda a: place(xp.full((lanes, *a.shape), label, a.dtype)), like)
