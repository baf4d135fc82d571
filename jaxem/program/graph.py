"""A traced program as a graph in which equal computations are one and the same node.

Because nodes are interned, two traces with the same structure give identical nodes, and a
tuple of them is a cache key for compiled code. Arrays are not part of that structure: they
enter as `constant` nodes, by position.
"""

import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

VARIABLES = frozenset({"param", "latent", "row", "argument"})
"""The nodes that stand for something that varies. Whatever reads none of them is data."""

MOVES = frozenset(
    """broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather name pad reshape rev
    scatter select_n slice split squeeze stack take_row tile transpose unstack""".split()  # noqa: SIM905
)
"""The operations that only copy entries from place to place."""

SUMS = frozenset({"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "scatter-add"})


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
_INTERNING = threading.Lock()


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
    with _INTERNING:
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
        return tuple((k, _identity(v)) for k, v in setting.items())
    if isinstance(setting, tuple | list):
        return tuple(map(_identity, setting))
    if isinstance(setting, np.ndarray):
        return setting.tobytes()
    return setting if isinstance(setting, Hashable) else id(setting)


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


def leaves(tree: Any) -> list[Node]:
    return jax.tree.leaves(tree)


def constants(tree: Any) -> list[Node]:
    """The arrays behind a pytree of nodes."""
    return [each for each in walk(tree) if each.op == "constant"]


def is_real(array: Any) -> bool:
    """Whether a node or an array has a type that can be differentiated."""
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def bare(array: Node) -> Node:
    """The array that this one only repeats or reshapes."""
    while array.op in ("broadcast_in_dim", "reshape", "squeeze"):
        array = array.inputs[0]
    return array
