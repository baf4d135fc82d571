"""A `scan` as ordinary sites: its first step, and all later steps side by side.

The later steps can stand side by side because the carry entering a step is proved to be a
function of the previous step's latents, and of values that no latent of the chain touches.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.ops.pytree import PytreeTrace

from jaxem.errors import DataError, ModelError
from jaxem.program import describe, graph
from jaxem.program.graph import Node
from jaxem.program.record import Message, Recorder
from jaxem.program.sites import Site, Step


class ChainRecorder(Recorder):
    """A recorder that also reads `scan`."""

    scans = 0

    def process_message(self, msg: Message) -> None:
        if "steps" in msg:
            msg["stop"] = True
            self.sites += [_with_outer_handlers(site, msg) for site in msg["steps"]]
        else:
            super().process_message(msg)

    def control_flow(self, msg: Message) -> None:
        if msg["fn"] is not scan_wrapper:
            raise ModelError("`cond` around sites is not supported. Use `handlers.mask` instead.")
        body, start, inputs, length, reverse = msg["args"]
        if reverse:
            raise ModelError("A `scan` with `reverse=True` is not supported. Flip its inputs.")
        inputs = jax.tree.map(jnp.asarray, inputs)
        length = len(jax.tree.leaves(inputs)[0]) if length is None else length
        if not length or any(len(leaf) != length for leaf in jax.tree.leaves(inputs)):
            raise DataError("The inputs of a `scan` need one length, of at least one step.")
        inputs = inputs, jnp.arange(length)
        self.scans += 1

        def step(part: Step, carry: Any, current: Any) -> tuple[Any, Any, list[Site]]:
            x, t = current
            recorder = Recorder(
                self.anchor if part == "first" else t, self.labels, part, self.scans
            )
            with recorder, _given_at(t, msg["kwargs"]["substitute_stack"]):
                carry, output = body(carry, x)
            sites = [replace(site, step=part, scan=self.scans) for site in recorder.sites]
            return carry, output, sites

        carry, output, sites = step("first", start, jax.tree.map(lambda x: x[0], inputs))
        outputs = jax.tree.map(lambda x: jnp.asarray(x)[None], output)
        steps = [[site] for site in sites]
        if length > 1:
            carry, later, rest = self._later_steps(step, start, carry, inputs, length)
            outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, later)
            steps = [[*first, site] for first, site in zip(steps, rest, strict=True)]
        replayed = {str(i): _placeholder(pair, length) for i, pair in enumerate(steps)}
        msg["value"] = (length, None, carry), (PytreeTrace(replayed), outputs)

    def _later_steps(
        self, step: Callable[..., Any], start: Any, second: Any, inputs: Any, length: int
    ) -> tuple[Any, Any, list[Site]]:
        body = _Body(step, second, jax.tree.map(lambda x: x[0], inputs))
        earlier, later = (
            jax.tree.map(lambda x, s=s: x[s], inputs) for s in (slice(-1), slice(1, None))
        )
        free = body.free_carries(start, second, later)

        def latents(part: Step) -> dict[Node, Any]:
            return {
                z: self.mark("latent", shape=(length - 1, *z.shape), **{**z.settings, "step": part})
                for z in graph.variables(body.results, "latent")
            }

        stateful = [slot for slot in body.slots if slot not in free]
        before = {slot: values[:-1] for slot, values in free.items()} | latents("previous")
        carried = body.at_each_step([body.updates[slot] for slot in stateful], before, earlier)
        entering = {slot: values[1:] for slot, values in free.items()}
        entering |= dict(zip(stateful, carried, strict=True)) | latents("rest")
        carries, outputs, sites = body.at_each_step(body.results, entering, later)
        sites = [replace(s, shape=(length - 1, *s.shape), plates=(None, *s.plates)) for s in sites]
        return jax.tree.map(lambda x: x[-1], carries), outputs, sites


class _Body:
    """The graph of one later step."""

    def __init__(self, step: Callable[..., Any], carry: Any, current: Any) -> None:
        closed, shapes = jax.make_jaxpr(lambda *a: step("rest", *a), return_shape=True)(
            carry, current
        )
        arguments = graph.placeholders(closed.in_avals)
        self.captured: dict[Node, Any] = {}

        def lift(value: Any) -> Node:
            position = len(arguments) + len(self.captured)
            captured = graph.node("argument", value.shape, value.dtype, position=position)
            self.captured[captured] = value
            return captured

        results = graph.from_jaxpr(closed, arguments, lift)
        self.results = jax.tree.unflatten(jax.tree.structure(shapes), results)
        count = len(jax.tree.leaves(carry))
        self.slots, self.inputs = arguments[:count], arguments[count:]
        updates = _without_holding(jax.tree.leaves(self.results[0]), self.results[2])
        self.updates = dict(zip(self.slots, updates, strict=True))

    def run(self, results: Any, known: dict[Node, Any], current: Any) -> Any:
        inputs = dict(zip(self.inputs, jax.tree.leaves(current), strict=True))
        return graph.evaluate(results, self.captured | known | inputs)

    def at_each_step(self, results: Any, known: dict[Node, Any], inputs: Any) -> Any:
        def at_step(values: list[Any], current: Any) -> Any:
            return self.run(results, dict(zip(known, values, strict=True)), current)

        return jax.vmap(at_step)(list(known.values()), inputs)

    def _feeding(self, slot: Node) -> list[Node]:
        """The slot, and every slot that its value has ever depended on."""
        found = [slot]
        for each in found:
            found += [s for s in self.slots if s in self.updates[each].reads and s not in found]
        return found

    def free_carries(self, start: Any, second: Any, later: Any) -> dict[Node, Any]:
        """The value entering each step, for each part of the carry that no state touches."""
        touched = {
            slot: graph.variables([self.updates[s] for s in self._feeding(slot)], "latent")
            for slot in self.slots
        }
        for slot, states in touched.items():
            if any(touched.get(source) for source in self.updates[slot].reads):
                raise ModelError(
                    f"The `scan` carries site {states[0].name!r} for more than one step, so it is "
                    "not a first-order chain. Carry only this step's state; for a longer history, "
                    "let the state stand for a tuple of past states."
                )
        length = len(later[1]) + 1
        firsts, seconds = (
            dict(zip(self.slots, jax.tree.leaves(c), strict=True)) for c in (start, second)
        )
        free = {}
        for slot in (slot for slot in self.slots if not touched[slot]):
            first = jnp.broadcast_to(firsts[slot], slot.shape).astype(slot.dtype)
            if self.updates[slot] is slot:
                free[slot] = jnp.broadcast_to(first, (length, *slot.shape))
            else:
                free[slot] = jnp.concatenate([first[None], self._unroll(slot, seconds, later)])
        return free

    def _unroll(self, slot: Node, seconds: dict[Node, Any], later: Any) -> Any:
        slots = self._feeding(slot)

        def advance(values: list[Any], current: Any) -> tuple[list[Any], Any]:
            known = dict(zip(slots, values, strict=True))
            return self.run([self.updates[s] for s in slots], known, current), values[0]

        return lax.scan(advance, [jnp.asarray(seconds[s], s.dtype) for s in slots], later)[1]


def _without_holding(updates: list[Node], sites: list[Site]) -> list[Node]:
    """Read `where(mask, state, previous)` as `state`, since nothing may read a masked state."""

    def bare(node: Node) -> Node:
        return bare(node.inputs[0]) if node.op in ("broadcast_in_dim", "reshape") else node

    def holds(node: Node) -> bool:
        if node.op != "select_n" or len(node.inputs) != 3:
            return False
        states = [
            site for site in sites if site.role == "latent" and site.value in node.inputs[2].reads
        ]
        return any(
            bare(mask) is bare(node.inputs[0])
            and node.inputs[0].shape[: len(site.shape)] in (site.shape, ())
            for site in states
            for mask in site.masks
        )

    return graph.substitute(
        updates, {node: node.inputs[2] for node in graph.walk(updates) if holds(node)}
    )


def _given_at(t: Any, stack: list[tuple[str, Any]]) -> handlers.substitute:
    """Values that `condition` or `substitute` give for a whole series, at step `t`."""

    def lookup(msg: Message) -> Any:
        for _, given in reversed(stack if msg["type"] == "sample" else ()):
            value = given(msg) if callable(given) else given.get(msg["name"])
            if value is not None:
                is_series = jnp.ndim(value) > len(msg["fn"].shape())
                return jnp.asarray(value)[t] if is_series else value
        return None

    return handlers.substitute(substitute_fn=lookup)


def _placeholder(steps: list[Site], length: int) -> Message:
    """NumPyro shows a `scan`'s sites to outer handlers afterwards; this notes what they do."""
    site = steps[0]
    shape = (length, *site.shape[: len(site.shape) - site.joined])
    return {
        "type": "sample",
        "name": site.name,
        "fn": dist.Unit(jnp.zeros(shape)),
        "value": jnp.zeros((*shape, 0)),
        "args": (),
        "kwargs": {"rng_key": None, "sample_shape": ()},
        "scale": None,
        "is_observed": True,
        "intermediates": [],
        "cond_indep_stack": [],
        "infer": {},
        "_control_flow_done": True,
        "steps": steps,
    }


def _with_outer_handlers(site: Site, msg: Message) -> Site:
    outer = describe.outline(msg, describe.peel(msg["fn"]), site.role)
    if len(outer.shape) != len(site.shape) - site.joined + (site.step == "first"):
        raise DataError(f"The mask around site {site.name!r} needs time first, then its plates.")

    def part(array: Any) -> Any:
        array = array.reshape(array.shape + (1,) * site.joined)
        return array[0] if site.step == "first" else array[1:] if len(array) > 1 else array

    scale = site.scale
    if outer.scale is not None:
        scale = part(outer.scale) if scale is None else scale * part(outer.scale)
    return replace(
        site, name=msg["name"], masks=(*site.masks, *map(part, outer.masks)), scale=scale
    )
