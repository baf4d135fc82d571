"""K-means, and centres for many clusters: too many are taken, and merged by Ward's criterion.

In many columns all rows are about equally far apart, so k-means++ would leave some clusters without
a centre. Once centres are means, the rows of such a cluster are the farthest, and get new ones.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxem.support.steering import dot, put, repeat, scan, sum_by, xp
from jaxem.support.thresholds import CENTRE_ROUNDS


class Clusters(NamedTuple):
    labels: Any
    centres: Any
    sizes: Any
    costs: Any
    """What each point adds to the sum of squares, for each unit of its weight."""


@dataclass(frozen=True)
class Cloud:
    points: Any
    """One in each row."""
    weights: Any
    lengths: Any
    weighted: Any

    @staticmethod
    def of(points: Any, weights: Any) -> "Cloud":
        return Cloud(points, weights, dot(points, points), points * weights[:, None])

    def squares(self, centres: Any) -> Any:
        """From each point to each centre."""
        squares = self.points @ (-2 * centres.T)
        squares += dot(centres, centres)
        squares += self.lengths[:, None]
        return squares

    def around(self, centres: Any) -> Clusters:
        return self._averaged(self.squares(centres), centres)

    def refined(self, last: Clusters) -> Clusters:
        """Hartigan's step, for all points at once. Unlike Lloyd's, it lets a point leave a small
        cluster whose mean it has drawn towards itself."""
        own = np.arange(len(self.weights)), last.labels
        sizes = xp.maximum(last.sizes / self.weights.mean(where=self.weights > 0), 1)
        squares = self.squares(last.centres)
        left = last.sizes[last.labels] - self.weights
        leaving = xp.where(left > 0, squares[own] * (left + self.weights) / left, 0)
        squares *= sizes / (sizes + 1)
        return self._averaged(put(squares, own, leaving), last.centres)

    def _averaged(self, costs: Any, centres: Any) -> Clusters:
        labels = costs.argmin(1)
        sizes = sum_by(labels, self.weights, len(centres))
        means = sum_by(labels, self.weighted.T, len(centres)) / sizes
        costs = costs[np.arange(len(labels)), labels]
        return Clusters(labels, xp.where(sizes > 0, means, centres.T).T, sizes, costs)


def k_means(cloud: Cloud, centres: Any, most_steps: Any) -> Clusters:
    def refine(carry: Any) -> Any:
        new = cloud.refined(carry[1])
        return xp.where((new.labels == carry[1].labels).all(), most_steps, carry[0] + 1), new

    return repeat(lambda carry: carry[0] < most_steps, refine, (0, cloud.around(centres)))[1]


def spread_centres(cloud: Cloud, draws: Any, is_careful: Any) -> Any:
    """By k-means++; if careful, each is the best of a few."""

    def add(nearest: Any, number: Any) -> tuple[Any, Any]:
        mass = (cloud.weights * xp.where(number == 0, 1, xp.maximum(nearest, 0))).cumsum()
        chosen = cloud.points[(mass < mass[-1] * draws[number][:, None]).sum(1)]
        options = xp.minimum(nearest, cloud.squares(chosen).T)
        best = (options * cloud.weights).sum(1).argmin() * is_careful
        return options[best], chosen[best]

    return scan(add, cloud.weights + np.inf, np.arange(len(draws)))[1]


def merged_centres(cloud: Cloud, count: int, draws: Any) -> Any:
    """There is a draw for each point."""
    centres, costs = cloud.points[:0], xp.ones_like(draws)
    for number in range(CENTRE_ROUNDS):
        # The first are drawn by weight, and later ones more and more for their distance.
        priority = xp.log(cloud.weights) / 2**number + 4**number * xp.log(abs(costs))
        chosen = xp.argsort(xp.log(-xp.log(xp.roll(draws, number))) - priority)[:count]
        around = cloud.around(xp.concatenate([centres, cloud.points[chosen]]))
        _, centres, sizes, costs = cloud.refined(around)
    return _ward(centres, sizes, count)


def _ward(centres: Any, sizes: Any, count: int) -> Any:
    """Merge the pair that adds least to the sum of squares, until `count` are left."""
    places = np.arange(len(centres))

    def costs_of(index: Any, sizes: Any, squares: Any) -> Any:
        own = sizes[index][..., None]
        costs = xp.nan_to_num(own * sizes / (own + sizes)) * squares
        return xp.where((places == index[..., None]) | (sizes < 0), np.inf, costs)

    def merge(state: Any, _: Any) -> tuple[Any, None]:
        centres, sizes, costs = state
        kept, gone = divmod(costs.argmin(), len(places))
        size = sizes[kept] + sizes[gone]
        centre = centres[kept] + xp.nan_to_num(sizes[gone] / size) * (centres[gone] - centres[kept])
        centres, sizes = put(centres, kept, centre), put(put(sizes, kept, size), gone, -1)
        new = costs_of(kept, sizes, dot(apart := centres - centre, apart))
        for index, line in (kept, new), (gone, np.inf):
            costs = put(put(costs, index, line), (slice(None), index), line)
        return (centres, sizes, costs), None

    squares = Cloud.of(centres, sizes).squares(centres)
    first = centres, sizes, costs_of(places, sizes, squares)
    centres, sizes, _ = scan(merge, first, places[count:])[0]
    return centres[xp.argsort(-sizes)[:count]]
