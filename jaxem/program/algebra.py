"""Proofs that an array is affine in some variables, or in powers of them, and its error."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxem.families.base import log_zero
from jaxem.program.graph import MOVES, SUMS, Node, alter, evaluate, frontier, walk
from jaxem.program.jaxprs import derive
from jaxem.support.thresholds import LOG_ZERO_SHARE

_PRODUCTS = frozenset({"mul", "dot_general"})
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}


class Affine(NamedTuple):
    """The array is affine in each `variable ** power`, all together."""

    powers: dict[Node, float]
    only_moves: bool
    """Whether entries were only moved about, so that a power of the array is a power of them."""


def affine(
    root: Node, variables: Collection[Node], positive: Collection[Node] = ()
) -> Affine | None:
    """How `root` is affine in `variables`; None if that cannot be proved."""
    forms: dict[Node, Affine | None] = {}
    for node in walk(root, lambda each: each in variables or not each.upstream):
        if node in variables:
            forms[node] = Affine({node: 1.0}, True)
        else:
            operands = [forms.get(operand, Affine({}, True)) for operand in node.inputs]
            proved = [form for form in operands if form is not None]
            forms[node] = _apply(node, proved, positive) if len(proved) == len(operands) else None
    return forms[root]


def _apply(node: Node, operands: list[Affine], positive: Collection[Node]) -> Affine | None:
    varying = [form for form in operands if form.powers]
    if not varying:
        return Affine({}, True)
    powers = {variable: power for form in varying for variable, power in form.powers.items()}
    if any(not form.powers.items() <= powers.items() for form in varying):
        return None
    only_moves = all(form.only_moves for form in varying)
    keeps_type = node.op == "convert_element_type" and node.dtype == node.inputs[0].dtype
    if node.op in MOVES or keeps_type:
        return Affine(powers, only_moves)
    scales = node.op in _PRODUCTS or (node.op == "div" and operands[0].powers)
    if node.op in SUMS or (scales and len(varying) == 1):
        return Affine(powers, False)
    exponent = _exponent(node)
    if exponent and len(varying) == 1 and only_moves and set(powers) <= set(positive):
        raised = {variable: power * exponent for variable, power in powers.items()}
        return Affine(raised, node.op != "div" or _number(node.inputs[0]) == 1)
    return None


@functools.lru_cache(maxsize=4096)
def magnitude(root: Node) -> Node:
    """The summed size of the terms that `root` adds up, which sets its rounding error."""
    if root.op in ("add", "sub"):
        return derive(jnp.add, *map(magnitude, root.inputs))
    if root.op == "neg":
        return magnitude(root.inputs[0])
    if root.op in ("select_n", "reduce_sum", "broadcast_in_dim", "reshape", "squeeze", "gather"):
        inputs = [magnitude(n) if n.dtype == root.dtype else n for n in root.inputs]
        return alter(root, inputs, root.shape)
    # The stand-in for log 0 is exact.
    size = derive(lambda value: jnp.where(value > LOG_ZERO_SHARE * log_zero(), abs(value), 0), root)
    return derive(jnp.add, size, lost) if (lost := _lost_beside_one(root)) else size


def _lost_beside_one(root: Node) -> Node | None:
    """The slope in each `1 + x` under a logarithm or a power, which rounds a small x away."""
    operands = (
        n for node in walk(root) if node.op in ("log", "pow", "nested") for n in node.inputs
    )
    sums = [n for n in operands if n.op == "add" and 1 in map(_number, n.inputs) and n.upstream]
    if not sums:
        return None
    above = set(sums)
    above.update(node for node in walk(root) if not above.isdisjoint(node.inputs))
    others = [n for n in frontier(root, lambda n: n in sums or n not in above) if n not in sums]

    def slope(at: list[Any], rest: list[Any]) -> Any:
        def value(at: list[Any]) -> Any:
            return evaluate(root, dict(zip(sums + others, at + rest, strict=True)))

        return jnp.nan_to_num(abs(jax.jvp(value, (at,), (at,))[1]), posinf=0)

    return derive(slope, sums, others)


def _exponent(node: Node) -> float | None:
    if node.op == "integer_pow":
        return node.settings["y"]
    if node.op == "pow":
        return _number(node.inputs[1])
    return -1.0 if node.op == "div" else _POWERS.get(node.op)


def _number(node: Node) -> float | None:
    return float(node.settings["value"]) if node.op == "literal" and not node.shape else None
