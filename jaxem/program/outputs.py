"""What a site makes of the parameters: arrays that stay as they are just when its density does.

With a family they are the distribution's arguments. Without one they are the log densities of the
site's elements, since nothing is known of how its arguments may trade off.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.program import graph
from jaxem.program.factors import Factor
from jaxem.program.graph import Node
from jaxem.program.jaxprs import derive
from jaxem.program.slopes import entries_read


def essential(factor: Factor, name: str, argument: Any) -> Any:
    """An argument without what its family ignores: a shift of all logits, or half of a matrix."""
    family = factor.site.family
    assert family is not None
    if name == "logits" and family.arguments[name]:
        return family.natural({name: argument})
    if name == "scale_tril":
        return jnp.tril(argument)
    return argument + argument.mT if family.arguments[name] == 2 else argument


def row_outputs(factor: Factor) -> list[Node]:
    """The outputs on one row, apart from the arguments among the factor's cells."""
    if factor.row is None or factor.local is None:
        return []
    row = graph.substitute(factor.row, {factor.local: factor.cells["local"]})
    outputs = [
        derive(functools.partial(essential, factor, name), argument)
        for name, argument in factor.arguments.items()
    ] or [row, *_support_ends(factor, row), *(_pieces(row) if factor.is_lumped else ())]
    # As in a pass, the key of an absent row may be anything.
    clipped = {key: derive(lambda k, n=n: k.clip(0, n - 1), key) for key, n in factor.keys.items()}
    return graph.substitute(outputs, clipped)


def _support_ends(factor: Factor, row: Node) -> list[Node]:
    """A value's distance from each fitted end of its support, which the density may not show."""
    if not graph.variables(factor.site.supported, "param"):
        return []
    tests = (node for node in graph.walk(row) if node.op in ("ge", "gt", "le", "lt"))
    ends = (t for t in tests if graph.variables(t, "param") and t.shape == row.shape)
    return [derive(jnp.subtract, *t.inputs) for t in ends if graph.is_real(t.inputs[0])]


def _pieces(total: Node) -> list[Node]:
    """More outputs for a log density that has fewer elements than it has parameters.

    Each sum over rows is opened. Entries in no such sum are told apart by their slopes.
    """
    sums = graph.frontier(total, _sums_rows)
    counts = dict.fromkeys(map(_num_terms, sums))
    opened = [_term_by_term(total, [s for s in sums if _num_terms(s) == n]) for n in counts]
    inside = entries_read(sums)
    outside = {p: ~inside.get(p, np.zeros(p.shape, bool)) for p in graph.variables(total, "param")}
    outside = {parameter: marks for parameter, marks in outside.items() if marks.any()}
    return [*opened, _slopes(total, outside)] if outside else opened


def _num_terms(node: Node) -> int:
    is_dot = node.op == "dot_general" and not node.shape
    is_dot = is_dot and all(len(operand.shape) == 1 for operand in node.inputs)
    return node.inputs[0].size // max(node.size, 1) if node.op == "reduce_sum" or is_dot else 0


def _sums_rows(node: Node) -> bool:
    """A sum over the parameters themselves, as in a linear predictor, has no more terms."""
    return 0 < sum(v.size for v in node.reads if v.op == "param") < _num_terms(node)


def _as_function(total: Node, varied: list[Node]) -> tuple[Callable[..., Any], list[Node]]:
    """`total` as a function of these nodes' values, and of those of the others that it needs."""
    above = set(varied)
    for node in graph.walk(total):
        if not above.isdisjoint(node.inputs):
            above.add(node)
    ends = graph.walk(total, lambda node: node in varied or node not in above)
    others = [node for node in ends if node not in above]

    def function(values: list[Any], held: list[Any]) -> Any:
        return graph.evaluate(total, dict(zip(varied + others, values + held, strict=True)))

    return function, others


def _term_by_term(total: Node, sums: list[Node]) -> Node:
    """The total if all the terms of these sums were like their first, their second, and so on."""
    (function, others), count = _as_function(total, sums), _num_terms(sums[0])

    def repeated(node: Node, operands: tuple[Any, ...]) -> Any:
        axes = node.settings.get("axes", (0,))
        terms = jnp.moveaxis(math.prod(operands), axes, range(len(axes)))
        return count * terms.reshape(count, *node.shape)

    def each(operands: list[Any], held: list[Any]) -> Any:
        return jax.vmap(function, (0, None), -1)(list(map(repeated, sums, operands)), held)

    return derive(each, [node.inputs for node in sums], others)


def _slopes(total: Node, entries: dict[Node, np.ndarray]) -> Node:
    function, others = _as_function(total, list(entries))

    def slopes(values: list[Any], held: list[Any]) -> Any:
        pairs = zip(jax.jacrev(function)(values, held), entries.values(), strict=True)
        flat = [slope.reshape(*total.shape, -1)[..., marks.ravel()] for slope, marks in pairs]
        return jnp.concatenate(flat, -1)

    return derive(slopes, list(entries), others)
