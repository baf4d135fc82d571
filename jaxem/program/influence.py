"""Which elements of a site some marked entries reach, and what holds for every latent value."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.program import graph
from jaxem.program.alignment import operand_places, whole
from jaxem.program.graph import Node
from jaxem.program.jaxprs import derive
from jaxem.program.layout import latent_axis
from jaxem.program.sites import Site

_REARRANGES = frozenset({"concatenate", "reshape", "rev", "slice", "split"})


def reach(
    site: Site, source: Node, marks: Node, is_known: Callable[[Node], bool], via: int | None = None
) -> Node:
    """For each element of a site, the largest of the `marks` on entries that it reads; else 0.

    The marks are on `source`, or with `via` on that operand of it. An entry is not read if a value
    that `is_known` selects another in its place, or multiplies it by 0.
    """
    roots = graph.leaves((site.density, site.value))
    below = {source: None}
    for node in graph.walk(roots):
        if any(operand in below for operand in node.inputs):
            below[node] = None
    switches = {
        node: operand
        for node in below
        for operand in {"select_n": node.inputs[:1], "mul": node.inputs}.get(node.op, ())
        if operand not in below and is_known(operand)
    }

    def follow(start: Array, values: list[Array]) -> Array:
        if via is None:
            marked = {source: jnp.reshape(start, start.shape or (1,) * len(source.shape))}
        else:
            marked = {source: _from_operand(source, via, start)}
        known = dict(zip(switches, values, strict=True))
        for node in list(below)[1:]:
            marked[node] = _mark(node, [marked.get(each) for each in node.inputs], known.get(node))
        reached = jnp.zeros((1,) * len(site.shape), start.dtype)
        for root in (root for root in roots if root in marked):
            event = tuple(range(len(site.shape), len(root.shape)))
            reached = jnp.maximum(reached, marked[root].max(event))
        return reached

    return derive(follow, marks, list(switches.values()))


def _mark(node: Node, marks: list[Array | None], switch: Array | None) -> Array:
    """The marks of a result from those of its operands. Axes where all agree have size 1."""
    given = {i: each for i, each in enumerate(marks) if each is not None}
    zero = jnp.zeros((), next(iter(given.values())).dtype)
    full = (jnp.broadcast_to(given.get(i, zero), n.shape) for i, n in enumerate(node.inputs))
    if node.op == "select_n" and switch is not None:
        return lax.select_n(switch, *list(full)[1:])
    if node.op in _REARRANGES and (len(marks) > 1 or given[0].size > 1):
        assert node.function is not None
        return node.function(*full, **node.settings)
    for i, each in given.items():
        zero = jnp.maximum(zero, _from_operand(node, i, each))
    return zero if switch is None else jnp.where(switch == 0, 0, zero)


def _from_operand(node: Node, operand: int, marks: Array) -> Array:
    """Marks keep their place along each axis that the operation is mapped over, and else spread."""
    moved = {}
    for dim in range(len(node.shape)):
        places = (place := whole(node, dim)) and operand_places(node, place)
        there = places[operand] if places else None
        if there and there == whole(node.inputs[operand], there.dim):
            moved[there.dim] = dim
    return relocated(marks, moved, len(node.shape))


def relocated(marks: Array, moved: dict[int, int], ndim: int) -> Array:
    """Send some dimensions to new places, and take the largest mark over the others."""
    marks = marks.max(tuple(dim for dim in range(marks.ndim) if dim not in moved))
    marks = marks.reshape(marks.shape + (1,) * (ndim - marks.ndim))
    return jnp.moveaxis(marks, range(len(moved)), [moved[dim] for dim in sorted(moved)])


def at_any_value(marks: Node) -> Node:
    """The largest mark over every joint value of the latents that it reads.

    Each element must read one element of each latent, so that all can take one value at a time.
    """
    latents = graph.variables(marks, "latent")
    if not latents:
        return marks
    sizes = {latent_axis(z): z.settings["size"] for z in latents}
    data = graph.frontier(marks, lambda node: not node.reads)

    def largest(*arrays: Any) -> Array:
        def visit(number: Array, found: Array) -> Array:
            values = dict(zip(sizes, jnp.unravel_index(number, tuple(sizes.values())), strict=True))
            known = dict(zip(data, arrays, strict=True)) | {
                z: jnp.full(z.shape, z.settings["low"] + values[latent_axis(z)], z.dtype)
                for z in latents
            }
            return jnp.maximum(found, graph.evaluate(marks, known))

        start = jnp.broadcast_to(np.zeros((), marks.dtype), marks.shape)
        return lax.fori_loop(0, math.prod(sizes.values()), visit, start)

    return derive(largest, *data)
