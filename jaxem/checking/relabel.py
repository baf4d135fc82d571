"""Label switching: find the relabellings that leave an objective unchanged, and undo them.

    symmetries = find_symmetries(objective, one_draw)
    aligned = align(draws, reference, symmetries)

Parameters are dicts of arrays by name; `draws` has one more axis in front. All work is in NumPy.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise, product
from typing import Any, NamedTuple

import numpy as np

Params = dict[str, np.ndarray]

_MAX_CANDIDATES = 512  # A search that cannot narrow them to this many finds no symmetry.
_MAX_ALL_PAIRS = 8  # A longer axis is seldom a latent's, so only neighbours on it are swapped.
_OBJECTIVE_RTOL = 1e-11  # A relabelling only reorders float64 sums, which changes them by less.
_OBJECTIVE_ATOL = 1e-9  # The same allowance for an objective whose terms cancel to near 0.
_MOVE_RTOL = 1e-13  # Two moves whose results differ only by rounding, as of 1 - p, are one.
_MIN_IMPROVEMENT = 1e-12  # A relabelling must gain more than rounding, so that swapping ends.
_ALIGNMENT_ROUNDS = 3  # Each measures distance by the spread left after the one before.


class Move(NamedTuple):
    """What a relabelling does to one parameter."""

    axes: tuple[int, ...] = ()  # permuted; negative, so that they suit a stack of draws too
    mirror: float | None = None  # swapping two labels turns x into mirror - x

    def apply(self, value: np.ndarray, order: np.ndarray) -> np.ndarray:
        for axis in self.axes:
            value = np.take(value, order, axis)
        return value if self.mirror is None or order[0] == 0 else self.mirror - value


@dataclass(frozen=True)
class Symmetry:
    """The `labels` of a latent with `size` values may be put in any order, by these `moves`."""

    size: int
    labels: tuple[int, ...]
    moves: dict[str, Move]

    def permute(self, params: Mapping[str, Any], labels: Sequence[int] | np.ndarray) -> Params:
        """The parameters with what belonged to `labels[i]` moved to `self.labels[i]`."""
        order = np.arange(self.size)
        order[list(self.labels)] = labels
        return {
            name: self.moves.get(name, Move()).apply(np.asarray(value), order)
            for name, value in params.items()
        }


@np.errstate(all="ignore")  # The search leaves the parameter space on purpose.
def find_symmetries(objective: Callable[[Params], Any], point: Mapping[str, Any]) -> list[Symmetry]:
    """The relabellings that leave `objective` unchanged at `point`.

    `objective` must work in float64 and return NaN outside the parameter space, so that an
    ordering or a structural zero ties labels down. `point` must be free of coincidences such as
    equal weights: give a posterior draw or a bootstrap replicate, not the fit itself.

    With two labels, a parameter may also be mirrored: a `Bernoulli` weight p becomes 1 - p, and a
    logit changes sign. Labels kept in separate parameters (`mean_a`, `mean_b`) must first be
    stacked: see `counterparts`.
    """
    params = {name: np.asarray(value, float) for name, value in point.items()}
    if not np.isfinite(float(objective(params))):
        return []
    symmetries = []
    for size in sorted({n for value in params.values() for n in value.shape if n > 1}):
        pairs = combinations(range(size), 2) if size <= _MAX_ALL_PAIRS else pairwise(range(size))
        classes: dict[tuple, np.ndarray] = {}
        for i, j in pairs:
            order = np.arange(size)
            order[[i, j]] = j, i
            for moves in _invariant_swaps(lambda p: float(objective(p)), params, order):
                group = classes.setdefault(tuple(moves.items()), np.arange(size))
                group[group == group[j]] = group[i]
        for items, group in classes.items():
            for label in np.unique(group):
                if len(labels := np.flatnonzero(group == label)) > 1:
                    symmetries.append(Symmetry(size, tuple(labels.tolist()), dict(items)))
    return symmetries


def counterparts(
    objective: Callable[[Params], float], neutral: Params, point: Params
) -> list[list[str]]:
    """The names, grouped where they play one role for different labels, as `mean_a` and `mean_b`.

    From a `neutral` point, where all components are alike, the same move of either has the same
    effect. A group keeps the order of `neutral`, and is a proposal for `find_symmetries` to check.
    """

    @cache
    def effect(name: str, donor: str) -> float:
        return objective(neutral | {name: point[donor]})

    def is_like(name: str, first: str) -> bool:
        return point[name].shape == point[first].shape and bool(
            np.isclose(effect(name, first), effect(first, first), _OBJECTIVE_RTOL, _OBJECTIVE_ATOL)
        )

    groups: dict[str, list[str]] = {}
    for name in neutral:
        leader = next((first for first in groups if is_like(name, first)), name)
        groups.setdefault(leader, []).append(name)
    return list(groups.values())


def _invariant_swaps(
    objective: Callable[[Params], float], point: Params, order: np.ndarray
) -> list[dict[str, Move]]:
    """The independent ways to swap two labels without changing the objective.

    Trying every set of axes takes exponential time. Instead, average each parameter over its
    moves, which makes it indifferent to all of them, and then restore one parameter at a time.
    """
    options = {name: _possible_moves(objective, point, name, order) for name in point}
    current = {
        name: np.mean([move.apply(point[name], order) for move in moves], axis=0)
        for name, moves in options.items()
    }
    candidates: list[dict[str, Move]] = [{}]
    for name in (name for name in point if len(options[name]) > 1):
        current[name] = point[name]
        before = objective(current)
        candidates = [{**moves, name: move} for moves in candidates for move in options[name]]
        if np.isfinite(before):
            after = [
                objective(current | {n: move.apply(point[n], order) for n, move in moves.items()})
                for moves in candidates
            ]
            same = np.isclose(after, before, rtol=_OBJECTIVE_RTOL, atol=_OBJECTIVE_ATOL)
            candidates = [moves for moves, keep in zip(candidates, same, strict=True) if keep]
        if len(candidates) > _MAX_CANDIDATES:
            return []

    def parts(moves: dict[str, Move]) -> set:
        mirrors = {(name, "mirror") for name, move in moves.items() if move.mirror is not None}
        return mirrors | {(name, axis) for name, move in moves.items() for axis in move.axes}

    # Relabelling two latents at once is a symmetry too; keep each by itself.
    found = []
    taken: set[tuple] = set()
    for moves in sorted(candidates, key=lambda moves: len(parts(moves))):
        if parts(moves) and not parts(moves) & taken:
            taken |= parts(moves)
            found.append({name: move for name, move in moves.items() if move != Move()})
    return found


def _possible_moves(
    objective: Callable[[Params], float], point: Params, name: str, order: np.ndarray
) -> list[Move]:
    """The moves with distinct results that keep one parameter valid, the idle move first."""
    value = point[name]

    def valid(moved: np.ndarray) -> bool:
        return not np.isnan(objective(point | {name: moved}))

    axes = [axis for axis in range(-value.ndim, 0) if value.shape[axis] == len(order)]
    subsets = [subset for n in range(len(axes) + 1) for subset in combinations(axes, n)]
    mirrors: list[float | None] = [None]
    if len(order) == 2:
        mirrors += [mirror for mirror in (0.0, 1.0) if valid(mirror - value)][:1]
    moves, results = [Move()], [value]
    for mirror, subset in product(mirrors, subsets):
        moved = (move := Move(subset, mirror)).apply(value, order)
        if not any(np.allclose(moved, seen, _MOVE_RTOL, 0) for seen in results) and valid(moved):
            moves.append(move)
            results.append(moved)
    return moves


def align(
    draws: Mapping[str, Any], reference: Mapping[str, Any], symmetries: Sequence[Symmetry]
) -> Params:
    """Relabel each draw to lie nearest to `reference`. A draw with a NaN is left as it is."""
    aligned = {name: np.array(value) for name, value in draws.items()}
    target = {name: np.asarray(value) for name, value in reference.items()}
    if not symmetries:
        return aligned
    sound = np.all([np.isfinite(x).all(tuple(range(1, x.ndim))) for x in aligned.values()], axis=0)
    if sound.any():
        stack = {name: value[sound] for name, value in aligned.items()}
        for symmetry in _ALIGNMENT_ROUNDS * list(symmetries):
            _align_once(stack, target, symmetry)
        for name, value in stack.items():
            aligned[name][sound] = value
    return aligned


def _align_once(draws: Params, target: Params, symmetry: Symmetry) -> None:
    """Solve the assignment of labels, then swap pairs for what an assignment cannot express."""
    from scipy.optimize import linear_sum_assignment

    mine = {name: draws[name] for name in symmetry.moves}  # changed in place
    labels = np.array(symmetry.labels)
    scales, cost = {}, np.zeros((len(next(iter(mine.values()))), symmetry.size, symmetry.size))
    for name, move in symmetry.moves.items():
        squares = ((mine[name] - target[name]) ** 2).mean(0)
        spread = np.sqrt(squares.mean(move.axes, keepdims=True))
        scales[name] = np.where(spread > 0, spread, 1.0)
        if move.axes and move.mirror is None:
            have = _by_label(mine[name] / scales[name], move.axes)
            want = _by_label((target[name] / scales[name])[None], move.axes)
            for label in labels:
                cost[:, label] += ((have - want[..., label, None]) ** 2).sum(1)

    def distance(stack: Params) -> np.ndarray:
        errors = [((stack[name] - target[name]) / scales[name]) ** 2 for name in stack]
        return np.sum([error.reshape(len(error), -1).sum(1) for error in errors], axis=0)

    def improve(rows: np.ndarray, order: np.ndarray) -> bool:
        before = {name: value[rows] for name, value in mine.items()}
        after = symmetry.permute(before, order)
        better = distance(after) < distance(before) * (1 - _MIN_IMPROVEMENT)
        for name, value in after.items():
            mine[name][rows[better]] = value[better]
        return bool(better.any())

    best = np.array([linear_sum_assignment(c[np.ix_(labels, labels)])[1] for c in cost])
    for order in np.unique(best, axis=0):
        improve(np.flatnonzero((best == order).all(1)), labels[order])
    swaps = [
        np.where(labels == i, j, np.where(labels == j, i, labels))
        for i, j in combinations(labels, 2)
    ]
    while sum(improve(np.arange(len(cost)), swap) for swap in swaps):
        pass


def _by_label(stack: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The entries that belong to one label each, shaped (draw, entry, label)."""
    stack = np.moveaxis(stack, axes, range(-len(axes), 0))
    for _ in axes[1:]:
        stack = np.diagonal(stack, axis1=-2, axis2=-1)
    return stack.reshape(len(stack), -1, stack.shape[-1])
