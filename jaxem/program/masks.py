"""A masked latent adds nothing, unless a present site reads it: then each value has weight 1."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxem.program import graph
from jaxem.program.checks import Check, active, present_in, unmasked
from jaxem.program.factors import all_of
from jaxem.program.graph import Node
from jaxem.program.influence import at_any_value, reach
from jaxem.program.jaxprs import derive
from jaxem.program.layout import Group, Placed, latent_axis
from jaxem.program.units import link_indices, owners, table_of
from jaxem.support.errors import ModelError


def _readers(group: Group, owner: Placed) -> Iterator[tuple[Placed, Node]]:
    """Each site that reads a latent without sharing its masks, and the variable that it reads."""
    own = owner.own
    for member in group.members:
        for latent in member.latents:
            is_next = latent.settings["step"] == "previous"
            if latent_axis(latent, own.settings["step"] if is_next else None) != latent_axis(own):
                continue
            shares = set(owner.site.masks) <= set(member.site.masks) and member.dims == owner.dims
            if is_next or not shares:
                yield member, latent


def _onto(group: Group, owner: Placed, reader: Placed, latent: Node, marks: Node) -> Node:
    """From marks on a reader's elements to marks on the elements of the latent that they read."""
    is_next = latent.settings["step"] == "previous"
    later = (m for m in group.members if m.site.role == "latent" and m.site.step == "rest")
    rest = (m for m in later if latent_axis(m.own) == latent_axis(latent, "rest"))
    target = next(rest) if is_next else owner

    def move(marks: Any, indices: list[Any]) -> Any:
        table = table_of(marks.astype(np.int32), reader.dims)
        for link, rows in owners(group, reader, indices):
            if link.child not in target.dims:
                table = table.add_at(link.parent, group.sizes[link.parent], rows)
        table = table.reduce(jnp.max, set(table.axes) - set(target.dims))
        read = table.full(target.dims, group.sizes) > 0
        if not is_next:
            return read
        unread = jnp.zeros_like(read[:1])
        return read[0] if owner.site.step == "first" else jnp.concatenate([read[1:], unread])

    return derive(move, marks, link_indices(group))


def exposed(group: Group, owner: Placed) -> Node | None:
    """Where data mask a latent that a present site reads. None if that cannot happen."""
    if owner.site.role != "latent" or all(mask.reads for mask in owner.site.masks):
        return None
    reads = []
    for reader, latent in _readers(group, owner):
        reached = reach(reader.site, latent, graph.literal(np.int32(1)), lambda n: not n.reads)
        marks = derive(jnp.logical_and, reached, present_in(reader.site))
        reads.append(_onto(group, owner, reader, latent, marks))
    if not reads:
        return None
    return derive(lambda there, *each: ~there & jnp.stack(each).any(0), active(owner.site), *reads)


def mask_checks(group: Group, owner: Placed, read: Node | None) -> Iterator[Check]:
    """`read` is where the latent is `exposed`."""
    site = owner.site
    if read is not None and not site.read_when_masked:
        message = (
            "it is masked, but a present site reads it. A label, a state that the carry holds, or "
            "one of a chain of higher order has no value there. Give gaps as NaN and pad sequences "
            "at their ends; for late entry, carry `jnp.where(mask, state, fixed_value)`."
        )
        yield Check(site, read, read, lambda _: message, ModelError)
    gate = all_of(mask for mask in site.masks if mask.reads)
    if site.role != "latent" or gate is None:
        return
    for reader, latent in _readers(group, owner):
        marks = _onto(group, owner, reader, latent, unmasked(reader.site))
        bad = at_any_value(derive(lambda read, there: read & ~there, marks, gate))
        text = (
            f"another latent masks it, but site {reader.site.name!r} reads it there. Leave the "
            "mask out, or put it around both."
        )
        yield Check(site, bad, bad, lambda _, text=text: text, ModelError)  # type: ignore[misc]
