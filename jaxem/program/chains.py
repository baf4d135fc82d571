"""A `scan` as ordinary sites: its first step, and all later steps side by side."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.ops.pytree import PytreeTrace

from jaxem.program import describe, graph
from jaxem.program.carries import Carries, StepGraph
from jaxem.program.graph import Node
from jaxem.program.record import Message, Recorder
from jaxem.program.sites import Site, Step
from jaxem.support.arrays import clean, real
from jaxem.support.errors import DataError, ModelError


class ChainRecorder(Recorder):
    """A recorder that also reads `scan`."""

    scans = 0

    def process_message(self, msg: Message) -> None:
        if "steps" in msg:
            msg["stop"] = True
            if msg["value"] is None:
                raise ModelError(f"`uncondition` cannot reach site {msg['name']!r} in its `scan`.")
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
        lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(inputs)}
        lengths |= set() if length is None else {(int(length),)}
        if len(lengths) != 1 or min(lengths) < (1,):
            raise DataError("The inputs of a `scan` need one length, of at least one step.")
        ((length,),) = lengths
        inputs = inputs, jnp.arange(length)
        self.scans += 1

        def step(part: Step, carry: Any, current: Any) -> tuple[Any, Any, list[Site]]:
            x, t = current
            anchor = t if isinstance(t, jax.core.Tracer) else self.anchor
            recorder = Recorder(anchor, self.reading, part, self.scans)
            self.reading.constructions.unclaimed = {}
            with recorder, _given_at(t, length, msg["kwargs"]["substitute_stack"]):
                carry, output = body(carry, x)
            self.reading.constructions.unclaimed = {}
            sites = [replace(site, step=part, scan=self.scans) for site in recorder.sites]
            return carry, output, sites

        carry, output, sites = step("first", start, jax.tree.map(lambda x: x[0], inputs))
        outputs = jax.tree.map(lambda x: jnp.asarray(x)[None], output)
        steps = [[site] for site in sites]
        if length > 1:
            carry, later = self._later_steps(step, start, carry, inputs, steps)
            outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, later)
        replayed = {str(i): _placeholder(each, length) for i, each in enumerate(steps)}
        msg["value"] = (length, None, carry), (PytreeTrace(replayed), outputs)

    def _later_steps(
        self,
        step: Callable[..., Any],
        start: Any,
        second: Any,
        inputs: Any,
        steps: list[list[Site]],
    ) -> tuple[Any, Any]:
        """The last carry and the outputs. Each site's later steps join its list in `steps`."""
        count, current = len(inputs[1]) - 1, jax.tree.map(lambda x: x[0], inputs)
        body, second = _steady(functools.partial(step, "rest"), second, current)
        _require_same_sites([each[0] for each in steps], body.sites)
        opening = None
        if len({jax.tree.structure(start), jax.tree.structure(second)}) > 1:
            opening = StepGraph(lambda _, now: step("first", start, now), None, current)
        states = {
            graph.variables(site.value, "latent")[0].name: i
            for i, site in enumerate(body.sites)
            if site.role == "latent"
        }
        depths = dict.fromkeys(states, 0)

        def earlier(latents: list[Node], lag: int) -> dict[Node, Any]:
            depths.update({z.name: max(depths[z.name], lag - 1) for z in latents})
            return {z: self._remembered(z, lag - 1, "previous", (count,)) for z in latents}

        latents = graph.variables(body.sites, "latent")
        known = Carries(body, opening, start, second, inputs).entering(body.slots, earlier)
        known |= {z: self._remembered(z, 0, "rest", (count,)) for z in latents}
        later = jax.tree.map(lambda x: x[1:], inputs)
        results = body.carry, body.output, body.sites
        carries, outputs, sites = body.at_each_step(results, known, later)
        for each, site in zip(steps, sites, strict=True):
            each[0] = replace(each[0], read_when_masked=site.read_when_masked)
            each.append(replace(site, shape=(count, *site.shape), plates=(None, *site.plates)))
        for z in latents:
            own = steps[states[z.name]]
            own += [m for lag in range(depths[z.name]) for m in self._memory(z, lag + 1, *own[:2])]
        return jax.tree.map(lambda x: x[-1], carries), outputs

    def _remembered(self, state: Node, lag: int, step: Step, time: tuple[int, ...]) -> Any:
        """A state, or the hidden latent that holds its value of `lag` steps before."""
        name = f"{state.name}, {lag} back" if lag else state.name
        settings = {**state.settings, "name": name, "step": step}
        return self.mark("latent", shape=(*time, *state.shape), **settings)

    def _memory(self, state: Node, lag: int, first: Site, rest: Site) -> list[Site]:
        """The sites of a hidden latent, which widens a chain of higher order to one of first."""
        low, size, time = state.settings["low"], state.settings["size"], rest.shape[:1]
        copied = self._remembered(state, lag - 1, "previous", time) - low
        return [
            describe.with_density(
                replace(site, hidden=True, read_when_masked=False, log_prob=None, mean=None),
                dist.Categorical(jax.nn.one_hot(value, size)),
                self._remembered(state, lag, site.step, time * (site is rest)) - low,
            )
            for site, value in ((first, 0), (rest, copied))
        ]


def _steady(step: Callable[..., Any], carry: Any, current: Any) -> tuple[StepGraph, Any]:
    """A later step's graph, and the carry widened to the shapes and types that it comes to have."""

    def widened(value: Any, after: Node) -> Any:
        shape = jnp.broadcast_shapes(jnp.shape(value), after.shape)
        return jnp.broadcast_to(value, shape).astype(jnp.result_type(value, after.dtype))

    for _ in range(1 + len(jax.tree.leaves(carry))):
        body = StepGraph(step, carry, current)
        if len({jax.tree.structure(carry), jax.tree.structure(body.carry)}) > 1:
            break
        pairs = zip(body.slots, body.updates, strict=True)
        if all((slot.shape, slot.dtype) == (new.shape, new.dtype) for slot, new in pairs):
            return body, carry
        carry = jax.tree.map(widened, carry, body.carry)
    raise ModelError(
        f"The `scan` of {[site.name for site in body.sites]} still changes the form of its carry "
        "after the first step. Start it with arrays like those that it hands on."
    )


def _require_same_sites(first: list[Site], later: list[Site]) -> None:
    kinds = [[(s.name, s.role, s.shape) for s in each] for each in (first, later)]
    if kinds[0] != kinds[1]:
        name = min(set(kinds[0]) ^ set(kinds[1]) or kinds[0])[0]
        raise ModelError(
            f"Site {name!r} is not the same in the first step of its `scan` as in the later ones. "
            "Sample the same sites in every step, each in a plate over the sequences."
        )


def _given_at(t: Any, length: int, stack: list[tuple[str, Any]]) -> handlers.substitute:
    """Values that `condition`, `substitute` or `replay` give for a whole series, at step `t`."""

    def value_for(msg: Message, handler: str, given: Any) -> Any:
        if handler == "replay":
            return None if msg["is_observed"] else given.get(msg["name"], {}).get("value")
        return given(msg) if callable(given) else given.get(msg["name"])

    def lookup(msg: Message) -> Any:
        values = (value_for(msg, *entry) for entry in reversed(stack) if msg["type"] == "sample")
        value = next((clean(each) for each in values if each is not None), None)
        if value is None or jnp.ndim(value) <= len(msg["fn"].shape(msg["kwargs"]["sample_shape"])):
            return value
        series = jnp.asarray(value)
        if len(series) > length:
            raise DataError(
                f"Site {msg['name']!r} is given {len(series)} steps, but its `scan` has {length}."
            )
        if len(series) < length:
            msg["dtype"] = jnp.result_type(series, int)
            gaps = jnp.full((length - len(series), *series.shape[1:]), jnp.nan)
            series = jnp.concatenate([real(series), gaps])
        return series[t]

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
