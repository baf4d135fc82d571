"""What a `scan` carries into each step, as a function of a few earlier states.

Later steps can stand side by side because their carry is proved to be such a function, and of
values that no latent of the chain touches.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxem.program import graph
from jaxem.program.graph import Node
from jaxem.program.jaxprs import from_jaxpr
from jaxem.program.sites import Site
from jaxem.support.compiling import compiled
from jaxem.support.errors import ModelError

Earlier = Callable[[list[Node], int], dict[Node, Any]]
"""For each later step, the values that some latents of the body had so many steps before."""


class StepGraph:
    """The graph of one step. A *slot* is one array of the carry."""

    def __init__(self, step: Callable[..., Any], carry: Any, current: Any) -> None:
        closed, shapes = jax.make_jaxpr(step, return_shape=True)(carry, current)
        arguments = graph.placeholders(closed.in_avals)
        self.captured: dict[Node, Any] = {}

        def lift(value: Any) -> Node:
            position = len(arguments) + len(self.captured)
            captured = graph.node("argument", value.shape, value.dtype, position=position)
            self.captured[captured] = value
            return captured

        results = from_jaxpr(closed, arguments, lift)
        self.carry, self.output, sites = jax.tree.unflatten(jax.tree.structure(shapes), results)
        count = len(jax.tree.leaves(carry))
        self.slots, self.inputs = arguments[:count], arguments[count:]
        self.updates, self.sites = _without_holding(jax.tree.leaves(self.carry), sites, self.slots)

    def run(self, results: Any, known: dict[Node, Any], current: Any) -> Any:
        inputs = dict(zip(self.inputs, jax.tree.leaves(current), strict=True))
        return graph.evaluate(results, self.captured | known | inputs)

    def at_each_step(self, results: Any, known: dict[Node, Any], inputs: Any) -> Any:
        nodes, structure = jax.tree.flatten(results)
        keys = tuple(self.captured), (*known, *self.inputs)
        series = [*known.values(), *jax.tree.leaves(inputs)]
        values = _by_step(tuple(nodes), keys, [*self.captured.values()], series)
        return jax.tree.unflatten(structure, values)


@compiled(0, 1, work=lambda *_: 0)  # so that each later reading of the model reuses this trace
def _by_step(nodes: tuple[Node, ...], keys: Any, shared: list[Any], series: list[Any]) -> Any:
    def at_step(own: list[Any]) -> Any:
        return graph.evaluate(nodes, dict(zip(keys[0] + keys[1], shared + own, strict=True)))

    return jax.vmap(at_step)(series)


class Carries:
    """`opening` is the first step's graph if its carry, such as None, is unlike the later ones."""

    def __init__(
        self, body: StepGraph, opening: StepGraph | None, start: Any, second: Any, inputs: Any
    ) -> None:
        self.body, self.opening, self.inputs = body, opening, inputs
        self.length = len(inputs[1])
        self.updates = dict(zip(body.slots, body.updates, strict=True))
        self.seconds = dict(zip(body.slots, jax.tree.leaves(second), strict=True))
        firsts = jax.tree.leaves(second if opening else start)
        self.firsts = {
            slot: jnp.broadcast_to(first, slot.shape).astype(slot.dtype)
            for slot, first in zip(body.slots, firsts, strict=True)
        }
        self.free = {slot: self._series(slot) for slot in body.slots if not self._states(slot)}
        for slot in body.slots:
            if slot not in self.free and slot in self._feeding(self._read_by([slot])):
                raise ModelError(
                    f"The `scan` carries site {self._states(slot)[0].name!r} without end, as a "
                    "running total does, so it is not a Markov chain. Carry only the last few "
                    "states, or let a state of its own stand for the total."
                )

    def _read_by(self, slots: list[Node]) -> list[Node]:
        reads = graph.variables([self.updates[slot] for slot in slots])
        return [slot for slot in self.body.slots if slot in reads]

    def _feeding(self, slots: list[Node]) -> list[Node]:
        """These slots, and every slot that their values have ever depended on."""
        found = list(slots)
        for each in found:
            found += [slot for slot in self._read_by([each]) if slot not in found]
        return found

    def _states(self, slot: Node) -> list[Node]:
        fed = self._feeding([slot])
        updates = [self.updates[each] for each in fed]
        if self.opening:
            updates += [self.opening.updates[self.body.slots.index(each)] for each in fed]
        return graph.variables(updates, "latent")

    def _series(self, slot: Node) -> Any:
        """The value entering every step, of a slot that no state touches."""
        slots, later = self._feeding([slot]), jax.tree.map(lambda x: x[1:], self.inputs)
        if self.updates[slot] is slot:
            return jnp.broadcast_to(self.firsts[slot], (self.length, *slot.shape))

        def advance(values: list[Any], current: Any) -> tuple[list[Any], Any]:
            known = dict(zip(slots, values, strict=True))
            return self.body.run([self.updates[s] for s in slots], known, current), values[0]

        second = [jnp.asarray(self.seconds[s], s.dtype) for s in slots]
        return jnp.concatenate([self.firsts[slot][None], lax.scan(advance, second, later)[1]])

    def _delayed(self, series: Any, lag: int) -> Any:
        """For each later step, the entry so many steps before; the first, where there is none."""
        if lag < 2:
            return series[1 - lag : self.length - lag]
        return jnp.concatenate([series[:1]] * (lag - 1) + [series])[: self.length - 1]

    def entering(self, slots: list[Node], earlier: Earlier, lag: int = 0) -> dict[Node, Any]:
        """For each later step, the values that entered the step `lag` before it."""
        values = {slot: self._delayed(self.free[slot], lag) for slot in slots if slot in self.free}
        stateful = [slot for slot in slots if slot not in self.free]
        if not stateful:
            return values
        inputs = jax.tree.map(lambda series: self._delayed(series, lag + 1), self.inputs)

        def made_by(step: StepGraph, known: dict[Node, Any]) -> list[Any]:
            updates = [step.updates[self.body.slots.index(slot)] for slot in stateful]
            states = earlier(graph.variables(updates, "latent"), lag + 1)
            return step.at_each_step(updates, known | states, inputs)

        def until(last: int, early: Any, late: Any) -> Any:
            is_early = jnp.arange(1, self.length) <= last
            return jnp.where(is_early.reshape(-1, *[1] * (late.ndim - 1)), early, late)

        made = made_by(self.body, self.entering(self._read_by(stateful), earlier, lag + 1))
        if self.opening:
            pairs = zip(made_by(self.opening, {}), made, strict=True)
            made = [until(lag + 1, *pair) for pair in pairs]
        for slot, value in zip(stateful, made, strict=True):
            values[slot] = until(lag, self.firsts[slot], value) if lag else value
        return values


def _without_holding(
    updates: list[Node], sites: list[Site], slots: list[Node]
) -> tuple[list[Node], list[Site]]:
    """Read `where(mask, state, previous)` as `state`, which nothing may read where masked."""

    def holds(node: Node, site: Site) -> bool:
        condition, held, moved = node.inputs
        return (
            site.role == "latent"
            and site.value in moved.reads
            and not held.reads.isdisjoint(slots)
            and condition.shape[: len(site.shape)] in (site.shape, ())
            and graph.bare(condition) in map(graph.bare, site.masks)
        )

    choices = [n for n in graph.walk(updates) if n.op == "select_n" and len(n.inputs) == 3]
    moved = {node: node.inputs[2] for node in choices if any(holds(node, s) for s in sites)}
    sites = [
        replace(site, read_when_masked=False) if any(holds(n, site) for n in moved) else site
        for site in sites
    ]
    return graph.substitute(updates, moved), sites
