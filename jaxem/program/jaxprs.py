"""From what JAX traces to graph nodes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxem.program import graph
from jaxem.program.graph import Node, is_real
from jaxem.program.nested import Body, Custom, Scan, Solve, While
from jaxem.support import linalg
from jaxem.support.errors import ModelError

marker = core.Primitive("jaxem_marker")
"""Stands in a trace for a parameter or a latent. Its operand only ties it to the trace."""
marker.def_abstract_eval(lambda _, *, shape, dtype, **__: jax.core.ShapedArray(shape, dtype))

RULE_DEPTH = 2
"""Derivative rules are compared down to the second derivative, the highest that a fit takes."""

VALUES_ONLY = "jaxem_values_only"
"""The name of a scope whose results are not differentiated, so that its rules need no reading."""

_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
}
_COPIES = frozenset({"device_put", "copy", "optimization_barrier", "stage"})
_STAND_INS: dict[str, Callable[..., Any]] = {
    "cholesky": linalg.cholesky_of_lower,
    "triangular_solve": linalg.triangular_solve,
}


def derive(function: Callable[..., Any], *operands: Any) -> Any:
    """Extend the graph with array code. Operands and results are pytrees of nodes."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*_examples(operands))
    results = from_jaxpr(closed, jax.tree.leaves(operands))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def from_jaxpr(
    closed: Any, inputs: Sequence[Node], lift: Callable[[Any], Node] = graph.literal
) -> list[Node]:
    """The nodes of a jaxpr's results, with calls inlined. `lift` makes a node of an array."""
    return _Reader(lift).results(closed, inputs)


def is_guard(node: Node) -> bool:
    """Whether this is how `cond`, once it is a selection, keeps slopes from an untaken branch."""
    cases = node.inputs[1:] if node.op == "select_n" else ()
    stopped = [each for each in map(graph.bare, cases) if each.op == "stop_gradient"]
    return any(graph.bare(each.inputs[0]) in map(graph.bare, cases) for each in stopped)


def _examples(nodes: Any) -> Any:
    return jax.tree.map(lambda node: jax.ShapeDtypeStruct(node.shape, node.dtype), nodes)


def _bind(primitive: core.Primitive, *operands: Any, nth: int, **settings: Any) -> Any:
    results = primitive.bind(*operands, **primitive.get_bind_params(settings))
    return results[nth] if primitive.multiple_results else results


def _needed(jaxpr: Any) -> list[Any]:
    wanted, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


@dataclass(frozen=True)
class _Reader:
    lift: Callable[[Any], Node]
    depth: int = RULE_DEPTH
    within: tuple[Body, ...] = ()
    """The functions whose derivative rules are being read."""

    def results(self, closed: Any, inputs: Sequence[Node]) -> list[Node]:
        jaxpr = getattr(closed, "jaxpr", closed)
        consts = map(self.lift, getattr(closed, "consts", ()))
        nodes = dict(zip(jaxpr.constvars, consts, strict=True))
        nodes.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Node:
            if not isinstance(atom, core.Literal):
                return nodes[atom]
            kind: Any = atom.aval
            if kind.shape:
                return self.lift(atom.val)
            return graph.literal(np.asarray(atom.val, kind.dtype))

        for equation in _needed(jaxpr):
            operands = [read(atom) for atom in equation.invars]
            scopes = equation.source_info.name_stack
            reader = replace(self, depth=0) if scopes and VALUES_ONLY in str(scopes) else self
            nodes.update(zip(equation.outvars, reader._equation(equation, operands), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def body(self, closed: Any, arguments: Sequence[Node] | None = None) -> Body:
        if arguments is None:
            arguments = graph.placeholders(v.aval for v in getattr(closed, "jaxpr", closed).invars)
        results = replace(self, lift=graph.literal).results(closed, arguments)
        return Body(tuple(arguments), tuple(results))

    def _equation(self, equation: Any, operands: list[Node]) -> list[Node]:
        name, settings = equation.primitive.name, equation.params
        outputs = [each.aval for each in equation.outvars]
        if equation.primitive is marker:
            rest = dict(settings)
            return [graph.node(rest.pop("op"), rest.pop("shape"), rest.pop("dtype"), **rest)]
        if name in _COPIES:
            return operands
        if name in _CALLS:
            return self.results(settings[_CALLS[name]], operands)
        if name == "select_n" and len(set(operands[1:])) == 1:
            return operands[1:2]
        if name == "cond":
            return self._cond(settings["branches"], *operands)
        if name in ("custom_jvp_call", "custom_vjp_call"):
            return self._custom(equation, settings["call_jaxpr"], operands)
        if name == "call_hi_primitive":
            return self._custom(equation, _expansion(settings["_prim"], operands), operands)
        if name == "scan":
            return self._scan(settings, operands, outputs)
        if name == "while":
            return self._while(settings, operands, outputs)
        if name == "custom_linear_solve" and len(outputs) == 1 and all(settings["jaxprs"]):
            return [self._solve(settings, operands)]
        function: Any = functools.partial(_bind, equation.primitive)
        if name in _STAND_INS and jnp.issubdtype(outputs[0].dtype, jnp.floating):
            function = _STAND_INS[name]
        return [
            graph.node(name, out.shape, out.dtype, operands, function, **settings, nth=i)
            for i, out in enumerate(outputs)
        ]

    def _cond(self, branches: Any, index: Node, *operands: Node) -> list[Node]:
        """Every branch, and a selection. No NaN in the slope of an untaken one gets out of it."""
        if index.op == "platform_index":
            return self.results(branches[-1], operands)

        def branch(number: int) -> list[Node]:
            def guard(index: Any, value: Any) -> Any:
                return lax.select_n(index == number, lax.stop_gradient(value), value)

            # A guard would hide a closed form, and what only copies and adds needs none.
            inner = graph.walk(self.body(branches[number]).results)
            safe = graph.MOVES | graph.SUMS | {"argument"}
            plain = all(n.op in safe or not (is_real(n) and n.reads) for n in inner)
            guarded = [derive(guard, index, n) if is_real(n) and not plain else n for n in operands]
            return self.results(branches[number], guarded)

        cases = zip(*map(branch, range(len(branches))), strict=True)
        return [derive(lax.select_n, index, *each) for each in cases]

    def _custom(self, equation: Any, function: Any, operands: list[Node]) -> list[Node]:
        whole = self.body(function)
        if whole in self.within or len(self.within) >= self.depth:
            return self.results(function, operands)
        for parameter in graph.variables(operands[: _closed_over(equation)], "param"):
            raise ModelError(
                f"A function with its own derivative rule closes over {parameter.name!r}, so the "
                "rule cannot cover it. Pass it to the function as an argument."
            )

        def output(nth: int, result: Node) -> Node:
            if not is_real(result):
                return self.results(function, operands)[nth]
            slope = functools.partial(_slope, equation, nth)
            closed = jax.make_jaxpr(slope)(*_examples(operands * 2))
            outline = replace(self, within=(*self.within, whole)).body(closed)
            rule = functools.cache(lambda: _Reader(graph.literal).body(closed))
            return Custom((Body(whole.arguments, (result,)), outline), rule).node(result, operands)

        return [output(*pair) for pair in enumerate(whole.results)]

    def _scan(self, settings: Any, operands: list[Node], outputs: list[Any]) -> list[Node]:
        whole = self.body(settings["jaxpr"])
        given = dict(zip(whole.arguments, operands, strict=True))
        series = [a for a in whole.arguments if a.shape != given[a].shape]
        pairs = zip(whole.results, outputs, strict=True)
        updates = [result for result, out in pairs if result.shape == out.shape]
        end = len(operands) - len(series)
        carries = dict(zip(whole.arguments[end - len(updates) : end], updates, strict=True))

        def output(nth: int, like: Any) -> Node:
            is_carry = nth < len(carries)
            wanted = list(carries)[nth] if is_carry else whole.results[nth]
            kept, others = _feeding([wanted], carries)
            stepped = [a for a in others if a in series]
            arguments = [*kept, *stepped, *(a for a in others if a not in series)]
            results = [carries[a] for a in kept] + ([] if is_carry else [wanted])
            body = Body.of(arguments, results)
            scan = Scan((body,), len(kept), len(stepped), settings["length"], settings["reverse"])
            return scan.node(like, [given[a] for a in arguments])

        return [output(*pair) for pair in enumerate(outputs)]

    def _while(self, settings: Any, operands: list[Node], outputs: list[Any]) -> list[Node]:
        slots = graph.placeholders(operands)
        given, split = dict(zip(slots, operands, strict=True)), settings["cond_nconsts"]
        state = slots[-len(outputs) :]
        (condition,) = self.body(settings["cond_jaxpr"], slots[:split] + state).results
        whole = self.body(settings["body_jaxpr"], slots[split:])
        carries = dict(zip(state, whole.results, strict=True))

        def output(slot: Node) -> Node:
            kept, others = _feeding([slot, condition], carries)
            body = Body.of(kept + others, [carries[a] for a in kept] + [condition])
            return While((body,)).node(slot, [given[a] for a in kept + others])

        return list(map(output, state))

    def _solve(self, settings: Any, operands: list[Node]) -> Node:
        slots, ends = graph.placeholders(operands), np.cumsum([0, *settings["const_lengths"]])
        multiply, _, *solvers = (
            self.body(closed, slots[start:stop] + slots[-1:])
            for closed, start, stop in zip(settings["jaxprs"], ends, ends[1:], strict=False)
        )
        used = [slot for body in (multiply, *solvers) for slot in body.arguments[:-1]] + slots[-1:]
        bodies = tuple(Body.of(used, body.results) for body in (multiply, *solvers))
        return Solve(bodies).node(operands[-1], [operands[slots.index(slot)] for slot in used])


def _feeding(wanted: list[Node], carries: dict[Node, Node]) -> tuple[list[Node], list[Node]]:
    """The carries of a loop that some results come to depend on, and its other such arguments."""
    found = graph.variables(wanted)
    for each in found:
        found += [a for a in graph.variables(carries.get(each)) if a not in found]
    return [a for a in found if a in carries], [a for a in found if a not in carries]


def _expansion(operation: Any, operands: list[Node]) -> Any:
    """One of newer JAX's composite primitives, such as `searchsorted`, in terms of plain ones."""
    return jax.make_jaxpr(operation.expand)(*operation.in_tree.unflatten(_examples(operands)))


def _closed_over(equation: Any) -> int:
    """How many of a call's first operands are values that its function closes over."""
    return equation.params.get("num_consts", 0)


def _slope(equation: Any, nth: int, *arguments: Any) -> Any:
    """The tangent of one result of a call with its own rule, from operands and their tangents."""
    values, tangents = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
    real = [i for i, v in enumerate(values) if i >= _closed_over(equation) and is_real(v)]

    def call(*varied: Any) -> Any:
        operands = dict(enumerate(values)) | dict(zip(real, varied, strict=True))
        return _bind(equation.primitive, *operands.values(), nth=nth, **equation.params)

    at, along = (tuple(each[i] for i in real) for each in (values, tangents))
    if equation.primitive.name != "custom_vjp_call":
        return jax.jvp(call, at, along)[1]
    # Curvatures need forward mode, and the forward rule is the transpose of the backward one.
    result, backward = jax.vjp(call, *at)
    return jax.vjp(backward, jnp.zeros_like(result))[1](along)[0]
