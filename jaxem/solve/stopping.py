"""When to stop.

A run has converged when its distance to the optimum is within `tol` at two steps in a row. That
distance is the gain that the acceleration predicts. The last step's gain would not do, since it can
be tiny long before EM arrives. A run has also arrived if EM's own step fails to gain, where it
promised no more than rounding error.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxem.mstep.coordinates import Coordinates
from jaxem.solve.point import Point, Space
from jaxem.solve.status import RUNNING, Status
from jaxem.support import thresholds
from jaxem.support.steering import select, xp


class Settings(NamedTuple):
    accelerate: Any
    max_steps: Any
    tol: Any


class Distances(NamedTuple):
    """To the optimum, in the objective's units, as estimated at the last two steps."""

    now: Any
    before: Any
    num_lifts: Any

    def then(self, distance: Any) -> "Distances":
        return self._replace(now=distance, before=self.now)

    def are_within(self, tol: Any) -> Any:
        return (tol > 0) & (self.now <= tol) & (self.before <= tol)


class Verdict(NamedTuple):
    """On the last trial."""

    is_kept: Any
    has_collapsed: Any
    is_broken: Any
    """Whether it is NaN, or the start is impossible."""


def judge(old: Point, new: Point, is_first: Any, is_leap: Any) -> Verdict:
    """A trial is kept if it is no worse, to within rounding. Only a plain step can collapse."""
    slack = old.health.rounding + new.health.rounding
    # A gain that the new density's own error could explain is no gain.
    slack += (thresholds.DENSITY_MARGIN - 1) * old.health.density_error - new.health.density_error
    is_finite, is_collapsed = new.is_finite, new.health.collapsed
    is_sound = is_finite & ~is_collapsed & (new.objective >= old.objective - slack)
    has_fallen = new.objective < old.objective - thresholds.COLLAPSE_FALL
    has_collapsed = is_collapsed & ~is_first & ~is_leap & ~has_fallen
    is_kept = is_first | is_sound | (has_collapsed & (new.objective >= old.objective))
    return Verdict(is_kept, has_collapsed, ~is_finite & (is_first | (new.objective != -np.inf)))


def distance(point: Point, slope: Any) -> Any:
    """What a move to the top gains: on a parabola, half its slope. 0 if rounding would hide it."""
    health, gain = point.health, abs(slope) / 2
    hidden = thresholds.UNRESOLVED_GAIN() * health.rounding
    return gain * ~(gain <= hidden + thresholds.DENSITY_MARGIN * health.density_error)


def has_gained(old: Point, new: Point, settings: Settings) -> Any:
    gain = new.objective - old.objective
    return (gain > settings.tol) & ~is_rounding(gain, new)


def is_rounding(gain: Any, point: Point) -> Any:
    return gain <= point.health.rounding + thresholds.DENSITY_MARGIN**2 * point.health.density_error


def _nearest_edge(point: Point, coordinates: Coordinates) -> tuple[Any, Any]:
    """For each coordinate, the way inwards from it, and the distance."""
    low, high = coordinates.edges
    return xp.sign((high - point.x) - (point.x - low)), xp.minimum(point.x - low, high - point.x)


def unbounded(space: Space, point: Point) -> Any:
    """The coordinates that are held just off an edge, at which the objective has a pole."""
    side, gap = _nearest_edge(point, space.coordinates)
    least = thresholds.UNBOUNDED_SLOPE + thresholds.BOUNDED_SLOPE * space.sample_size * gap**2
    return (gap < 2 * thresholds.EDGE_MARGIN()) & (-side * point.gradient * gap > least)


def lift(point: Point, coordinates: Coordinates, num_lifts: Any) -> Any:
    """A move for probabilities that EM raises, but that are too small to show in the objective."""
    side, gap = _nearest_edge(point, coordinates)
    is_growing = side * point.em_move > max(thresholds.GROWTH, thresholds.GROWTH_ROUNDING()) * gap
    move = side * xp.maximum(thresholds.LIFT_FACTOR * gap, thresholds.LEAST_LIFT)
    is_growing &= (num_lifts < thresholds.MAX_LIFTS)[..., None]
    return xp.where(is_growing & (gap > 0) & (gap < thresholds.NEAR_EDGE), move, 0)


def is_leaving_an_edge(old: Point, new: Point, coordinates: Coordinates) -> Any:
    """Whether a tiny distance from an edge is growing. Its slope is as tiny, and grows with it."""
    move = new.x - old.x
    is_steeper = (old.gradient > 0) & (new.gradient > old.gradient * xp.exp(move / 2))
    return (coordinates.logarithms & (move > thresholds.LEAVING_MOVE) & is_steeper).any(-1)


def status(
    space: Space,
    point: Point,
    verdict: Verdict,
    distances: Distances,
    is_stuck: Any,
    steps: Any,
    settings: Settings,
) -> Any:
    """The first ending that holds. A run `is_stuck` if even EM's own step fails, or only creeps."""
    has_arrived = distances.are_within(settings.tol)
    has_collapsed = verdict.has_collapsed
    if not all(update.closed_form for update in space.updates.values()):
        has_collapsed = has_collapsed | unbounded(space, point).any(-1)
    endings = {
        Status.COLLAPSED: has_collapsed,
        Status.NOT_FINITE: verdict.is_broken & (is_stuck | verdict.is_kept),
        Status.CONVERGED: has_arrived & ~point.health.at_kink & ~point.health.lost_digits,
        Status.STALLED: has_arrived | is_stuck,
        Status.OUT_OF_STEPS: steps >= settings.max_steps,
    }
    first = np.int32(RUNNING)
    for ending, holds in reversed(endings.items()):
        first = select(holds, np.int32(ending), first)
    return first
