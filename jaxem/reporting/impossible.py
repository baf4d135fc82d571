"""Name the first observation that has probability zero."""

import bisect
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxem.families.base import is_log_zero
from jaxem.mstep.coordinates import Params
from jaxem.passes import queries
from jaxem.passes.blocks import Block, fold
from jaxem.passes.posterior import at, infer, log_densities
from jaxem.passes.problem import Problem
from jaxem.support.compiling import compiled
from jaxem.support.errors import DataError
from jaxem.support.tables import Kind, Table, keep


@compiled(2)
def _partial_likelihood(problem: Problem, params: Params, index: int, steps: Any) -> Table:
    """Of each unit of a part, with each observed term counted for only so many `steps`."""
    part = problem.plan.parts[index]

    def body(block: Block) -> tuple[None, Table]:
        densities = log_densities(at(block, problem, params))
        for i, term in enumerate(part.terms):
            clock = Table.of(int(term.site.step == "rest"))
            for time in (a for a in densities[i].potential.table.axes if a.kind == Kind.TIME):
                clock += Table(jnp.arange(block.scope.sizes[time]), (time,))
            if term.site.role != "latent":
                potential = densities[i].potential
                counted = keep(clock.map(lambda t, i=i: t < steps[i]), potential.table)  # type: ignore[misc]
                densities[i] = densities[i]._replace(potential=potential._replace(table=counted))
        return None, keep(block.weight.map(lambda w: w > 0), infer(block, densities).by_unit)

    return fold(problem, index, params, body, part.width(False))[1]


def require_possible(problem: Problem, params: Params, when: str) -> None:
    """Raise if some unit has probability zero, naming the site and step that first make it so."""
    for index, part in enumerate(problem.plan.parts):
        times = [size for axis, size in part.group.sizes.items() if axis.kind == Kind.TIME]
        count, length = len(part.terms), 2 + max(times, default=0)

        def impossible(included: int, index: int = index, count: int = count) -> np.ndarray:
            """The units that so many terms rule out, taken in order, step by step."""
            steps = included // count + (np.arange(count) < included % count)
            table = _partial_likelihood(problem, params, index, steps)
            values = table.on(queries.unit_axes(problem.plan.parts[index]))
            return np.flatnonzero(is_log_zero(np.asarray(values)))

        units = impossible(count * length)
        if not len(units):
            continue
        needed = bisect.bisect(
            range(count * length), False, key=lambda n: units[0] in impossible(n)
        )
        step, place = divmod(max(needed - 1, 0), count)
        site = part.terms[place].site
        where = [f"step {step}"] * bool(site.step)
        where += [f"{'sequence' if site.step else 'row'} {units[0]}"] * bool(part.group.units)
        raise DataError(
            f"At site {site.name!r}, {' of '.join(where) or 'the value'} has probability zero "
            f"{when}, so there is no posterior. Check that it lies in the support, or add a prior "
            "that allows it."
        )
