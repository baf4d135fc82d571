"""A traced program as a graph in which equal computations are one and the same node.

Because nodes are interned, two traces with the same structure give identical nodes, and a
tuple of them is a cache key for compiled code. Arrays are not part of that structure: they
enter as `constant` nodes, by position.
"""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxem import linalg

VARIABLES = frozenset({"param", "latent", "row", "argument"})
"""The nodes that stand for something that varies. Whatever reads none of them is data."""

marker = core.Primitive("jaxem_marker")
"""Stands in a trace for a parameter or a latent. Its operand only ties it to the trace."""
marker.def_abstract_eval(lambda _, *, shape, dtype, **__: jax.core.ShapedArray(shape, dtype))


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One array in the program. `function` computes it from the values of `inputs`."""

    op: str
    settings: Mapping[str, Any]
    inputs: tuple["Node", ...]
    shape: tuple[int, ...]
    dtype: Any
    function: Callable[..., Any] | None
    upstream: frozenset["Node"]

    @property
    def reads(self) -> frozenset["Node"]:
        """The variables that this node depends on."""
        return frozenset([self]) if self.op in VARIABLES else self.upstream

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        return self.settings["name"]

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"


_INTERNED: "weakref.WeakValueDictionary[Hashable, Node]" = weakref.WeakValueDictionary()


def node(
    op: str,
    shape: Sequence[int],
    dtype: Any,
    inputs: Sequence[Node] = (),
    function: Callable[..., Any] | None = None,
    /,
    **settings: Any,
) -> Node:
    """The one node with this description. `function` takes the inputs and the settings."""
    shape, inputs = tuple(shape), tuple(inputs)
    key = op, shape, dtype, inputs, _identity(settings)
    found = _INTERNED.get(key)
    if found is None:
        upstream = frozenset[Node]().union(*(operand.reads for operand in inputs))
        found = _INTERNED[key] = Node(op, settings, inputs, shape, dtype, function, upstream)
    return found


def alter(like: Node, inputs: Sequence[Node], shape: Sequence[int], /, **settings: Any) -> Node:
    """The same operation on other inputs."""
    return node(like.op, shape, like.dtype, inputs, like.function, **{**like.settings, **settings})


def literal(value: Any) -> Node:
    value = np.array(value)
    return node("literal", value.shape, value.dtype, (), lambda value: value, value=value)


def placeholders(examples: Iterable[Any], op: str = "argument") -> list[Node]:
    return [node(op, like.shape, like.dtype, position=i) for i, like in enumerate(examples)]


def _identity(setting: Any) -> Hashable:
    """What must be equal for two settings to mean the same."""
    if isinstance(setting, dict):
        # A derivative rule is a new closure in each trace, and follows from the function's body.
        return tuple((k, _identity(v)) for k, v in setting.items() if k != "jvp_jaxpr_fun")
    if isinstance(setting, tuple | list):
        return tuple(map(_identity, setting))
    if isinstance(setting, np.ndarray):
        return setting.tobytes()
    if isinstance(setting, core.Jaxpr | core.ClosedJaxpr):
        return tuple(body_of(setting)[1])
    return setting if isinstance(setting, Hashable) else id(setting)


def body_of(jaxpr: Any) -> tuple[list[Node], list[Node]]:
    """The arguments and results of a jaxpr that an operation holds."""
    arguments = placeholders(variable.aval for variable in getattr(jaxpr, "jaxpr", jaxpr).invars)
    return arguments, from_jaxpr(jaxpr, arguments)


_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_STAND_INS: dict[str, Callable[..., Any]] = {
    "cholesky": lambda matrix, **_: linalg.cholesky(matrix),
    "triangular_solve": linalg.triangular_solve,
}
_COPIES = frozenset({"device_put", "copy", "optimization_barrier"})


def from_jaxpr(
    closed: Any, inputs: Sequence[Node], lift: Callable[[Any], Node] = literal
) -> list[Node]:
    """The nodes of a jaxpr's results, with calls inlined. `lift` makes a node of an array."""
    jaxpr = getattr(closed, "jaxpr", closed)
    nodes = dict(zip(jaxpr.constvars, map(lift, getattr(closed, "consts", ())), strict=True))
    nodes.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Node:
        if not isinstance(atom, core.Literal):
            return nodes[atom]
        kind: Any = atom.aval
        return lift(atom.val) if kind.shape else literal(np.asarray(atom.val, kind.dtype))

    for equation in _needed(jaxpr):
        operands = [read(atom) for atom in equation.invars]
        nodes.update(zip(equation.outvars, _results(equation, operands, lift), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _needed(jaxpr: Any) -> list[Any]:
    wanted, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _results(equation: Any, operands: list[Node], lift: Callable[[Any], Node]) -> list[Node]:
    primitive, settings = equation.primitive, equation.params
    if primitive is marker:
        described = dict(settings)
        return [
            node(described.pop("op"), described.pop("shape"), described.pop("dtype"), **described)
        ]
    if primitive.name in _COPIES:
        return operands
    if primitive.name in _CALLS:
        return from_jaxpr(settings[_CALLS[primitive.name]], operands, lift)
    if primitive.name == "cond":
        branches = [from_jaxpr(branch, operands[1:], lift) for branch in settings["branches"]]
        if operands[0].op == "platform_index":
            return branches[-1]
        return [
            derive(jax.lax.select_n, operands[0], *each) for each in zip(*branches, strict=True)
        ]
    function = _STAND_INS.get(primitive.name) or functools.partial(_bind, primitive)
    return [
        node(primitive.name, out.aval.shape, out.aval.dtype, operands, function, **settings, nth=i)
        for i, out in enumerate(equation.outvars)
    ]


def _bind(primitive: core.Primitive, *operands: Any, nth: int, **settings: Any) -> Any:
    results = primitive.bind(*operands, **primitive.get_bind_params(settings))
    return results[nth] if primitive.multiple_results else results


def derive(function: Callable[..., Any], *operands: Any) -> Any:
    """Extend the graph with array code. Operands and results are pytrees of nodes."""
    examples = jax.tree.map(lambda n: jax.ShapeDtypeStruct(n.shape, n.dtype), operands)
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    results = from_jaxpr(closed, jax.tree.leaves(operands))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def walk(tree: Any, stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Every node under a pytree of nodes, inputs first, without going below `stop`."""
    ordered: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(jax.tree.leaves(tree))]
    while pending:
        current, opened = pending.pop()
        if opened or stop(current):
            ordered[current] = None
        elif current not in ordered:
            pending += [(current, True), *((operand, False) for operand in current.inputs[::-1])]
    return list(ordered)


def variables(tree: Any, op: str | None = None) -> list[Node]:
    """The variables, or those of one kind, that a pytree of nodes reads, in a fixed order."""
    found = walk(tree, lambda each: each.op in VARIABLES or not each.reads)
    return [each for each in found if each.op in VARIABLES and op in (None, each.op)]


def evaluate(tree: Any, known: Mapping[Node, Any]) -> Any:
    """The values of a pytree of nodes, given the values of some nodes below them."""
    values = {}
    for current in walk(tree, known.__contains__):
        if current in known:
            values[current] = known[current]
        else:
            assert current.function is not None, f"no value for {current}"
            operands = (values[operand] for operand in current.inputs)
            values[current] = current.function(*operands, **current.settings)
    return jax.tree.map(lambda root: jnp.asarray(values[root]), tree)


def substitute(tree: Any, replacements: Mapping[Node, Node]) -> Any:
    """The same computation with some nodes replaced by others of their shape."""
    rebuilt = dict(replacements)
    for current in walk(tree, lambda each: each in replacements or each.op in VARIABLES):
        if current not in rebuilt:
            inputs = tuple(rebuilt.get(operand, operand) for operand in current.inputs)
            same = current.op in VARIABLES or inputs == current.inputs
            rebuilt[current] = current if same else alter(current, inputs, current.shape)
    return jax.tree.map(rebuilt.__getitem__, tree)


def frontier(tree: Any, inside: Callable[[Node], bool]) -> list[Node]:
    """The outermost nodes for which `inside` holds."""
    return [each for each in walk(tree, lambda n: inside(n) or n.op in VARIABLES) if inside(each)]
