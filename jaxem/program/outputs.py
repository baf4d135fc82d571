"""What a site makes of the parameters: arrays that stay as they are just when its density does.

With a family they are the distribution's arguments. Without one they are the log densities of the
site's elements, since nothing is known of how its arguments may trade off.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxem.program import graph
from jaxem.program.factors import Factor
from jaxem.program.graph import Node
from jaxem.program.jaxprs import derive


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
    ] or [row, *(_pieces(row) if factor.is_lumped else ())]
    # As in a pass, the key of an absent row may be anything.
    clipped = {key: derive(lambda k, n=n: k.clip(0, n - 1), key) for key, n in factor.keys.items()}
    return graph.substitute(outputs, clipped)


def _pieces(total: Node) -> list[Node]:
    """More outputs for a log density that has fewer elements than it has parameters.

    Each sum over data is opened. Parameters in no such sum are told apart by their slopes.
    """

    def sums_data(node: Node) -> bool:
        reads_data = graph.constants(node) or graph.variables(node, "row")
        return node.op == "reduce_sum" and bool(reads_data and graph.variables(node, "param"))

    sums = graph.frontier(total, sums_data)
    alike = {_summed(each): [s for s in sums if _summed(s) == _summed(each)] for each in sums}
    opened = [_term_by_term(total, each) for each in alike.values()]
    others = [p for p in graph.variables(total, "param") if p not in graph.variables(sums)]
    return opened + ([_slopes(total, others)] if others else [])


def _summed(node: Node) -> int:
    return node.inputs[0].size // node.size


def _as_function(total: Node, varied: list[Node]) -> tuple[Any, list[Node]]:
    """`total` as a function of these nodes' values, and of those of the others that it needs."""
    above = set(varied)
    for node in graph.walk(total):
        if not above.isdisjoint(node.inputs):
            above.add(node)
    others = [
        n for n in graph.walk(total, lambda n: n in varied or n not in above) if n not in above
    ]

    def function(values: list[Any], held: list[Any]) -> Any:
        return graph.evaluate(total, dict(zip(varied + others, values + held, strict=True)))

    return function, others


def _term_by_term(total: Node, sums: list[Node]) -> Node:
    """The total if all terms of these sums were like their first, their second, and so on."""
    (function, others), count = _as_function(total, sums), _summed(sums[0])

    def terms_of(node: Node, operand: Any) -> Any:
        axes = node.settings["axes"]
        return count * jnp.moveaxis(operand, axes, range(len(axes))).reshape(count, *node.shape)

    def each(operands: list[Any], held: list[Any]) -> Any:
        return jax.vmap(function, (0, None), -1)(list(map(terms_of, sums, operands)), held)

    return derive(each, [node.inputs[0] for node in sums], others)


def _slopes(total: Node, parameters: list[Node]) -> Node:
    function, others = _as_function(total, parameters)

    def slopes(values: list[Any], held: list[Any]) -> Any:
        each = jax.jacrev(function)(values, held)
        return jnp.concatenate([slope.reshape(*total.shape, -1) for slope in each], -1)

    return derive(slopes, parameters, others)
