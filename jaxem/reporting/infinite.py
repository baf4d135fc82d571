"""Name the estimates that are at infinity."""

from jaxem.mstep.coordinates import Params
from jaxem.passes.problem import Problem
from jaxem.reporting.summary import by_entry
from jaxem.solve.infinity import at_infinity
from jaxem.solve.starts import as_declared

MOST_NAMED = 20


def infinite_estimates(problem: Problem, params: Params) -> str:
    """A sentence, or "" if there are none."""
    sides = by_entry(as_declared(problem, at_infinity(problem, params)))
    names = [f"{name} ({'+' if side > 0 else '-'}inf)" for name, side in sides.items() if side]
    if not names:
        return ""
    rest = f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
    return (
        f"The maximum is at infinity in {', '.join(names[:MOST_NAMED])}{rest}, as under "
        "separation: the value shown is arbitrary, though the log-likelihood and the other "
        "estimates are right. A prior would keep it finite."
    )
