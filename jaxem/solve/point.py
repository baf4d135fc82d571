"""One value of the parameters, with what the EM step from it tells the steering."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem.algorithm import Step
from jaxem.mstep.coordinates import Coordinates, Params
from jaxem.mstep.health import Health
from jaxem.mstep.rules import RULES
from jaxem.mstep.updates import Update
from jaxem.passes.problem import Problem
from jaxem.support.arrays import float_type
from jaxem.support.steering import joined, on_host, xp


class Space(NamedTuple):
    """All that the steering knows of a model."""

    coordinates: Coordinates
    updates: dict[str, Update]
    checked: list[str]
    """The parameters whose EM step can overshoot."""
    by_gradient: Any
    """Marks the coordinates of those among them that only the steering moves. None if none."""
    sample_size: Any
    num_components: int

    @staticmethod
    def of(problem: Problem, has_slopes: bool = True) -> "Space":
        coordinates, plan = problem.coordinates if has_slopes else Coordinates({}), problem.plan
        size, count = on_host(problem.sample_size), sum(each.count for each in plan.components)
        marks = coordinates.marks(plan.groups.by_gradient) if plan.groups.by_gradient else None
        return Space(coordinates, plan.updates, plan.groups.checked, marks, size, count)


class Point(NamedTuple):
    params: Params
    proposal: Params
    """Where one EM step leads."""
    x: Any
    """The parameters in unconstrained coordinates, as are the next three."""
    em_move: Any
    gradient: Any
    kinked: Any
    objective: Any
    log_likelihood: Any
    health: Health

    @property
    def is_finite(self) -> Any:
        return (abs(self.objective) < np.inf) & xp.isfinite(self.em_move + self.gradient).all(-1)


def point_of(space: Space, params: Params, step: Step) -> Point:
    coordinates, batch = space.coordinates, np.shape(step.objective)
    x = coordinates.locate(params, batch)

    def gradient(name: str) -> Any:
        for use in space.updates[name].uses[:1]:
            top, bottom = step.slopes[name]
            return RULES[use.quantity].slope(top, bottom, use.link, params[name])
        return step.slopes[name]

    kinked = x > np.inf
    if step.kinked:
        kinked = joined((coordinates.split(kinked) | step.kinked).values(), batch) != 0
    return Point(
        params=params,
        proposal=step.params,
        x=x,
        em_move=coordinates.difference(coordinates.locate(step.params, batch), x),
        gradient=joined(map(gradient, coordinates.charts), batch),
        kinked=kinked,
        objective=step.objective,
        log_likelihood=step.log_likelihood,
        health=step.health,
    )


def before_start(space: Space, params: Params, batch: tuple[int, ...]) -> Point:
    """A point that any other improves on."""
    vector = np.zeros((*batch, space.coordinates.size), float_type())
    zero, no = vector.sum(-1), vector.any(-1)
    rows = np.zeros((*batch, 3, space.num_components), float_type())
    params = jax.tree.map(lambda value: value[()], params)
    return Point(
        params=params,
        proposal=params,
        x=vector,
        em_move=vector,
        gradient=vector,
        kinked=vector > 0,
        objective=zero - np.inf,
        log_likelihood=zero - np.inf,
        health=Health(
            rounding=zero,
            density_error=zero,
            at_kink=no,
            lost_digits=no,
            is_flat=no,
            collapsed=no,
            rows=rows,
        ),
    )
