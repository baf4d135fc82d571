"""What must hold across the sites of a unit, and how many units were observed."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jaxem.program.checks import Check, check, present_in
from jaxem.program.graph import Node
from jaxem.program.jaxprs import derive
from jaxem.program.layout import Group, Link, Placed, top_member
from jaxem.support.errors import ModelError
from jaxem.support.tables import Dims, Kind, Table, total

_WHOLE_UNITS = "Frequency weights must cover a latent and all below it, with one weight a unit."


def table_of(values: Any, dims: Dims) -> Table:
    return Table.of(values, dims if jnp.ndim(values) else ())


def link_indices(group: Group) -> list[Node]:
    return [link.index for link in group.links]


def owners(group: Group, member: Placed, indices: list[Any]) -> Iterator[tuple[Link, Table]]:
    """Each link of a long-format site, with the owner of each row, given the links' `indices`."""
    for link, index in zip(group.links, indices, strict=True):
        if link.child in member.dims:
            yield link, Table(index.ravel(), (link.child,))


def _weight_checks(group: Group, member: Placed) -> Iterator[Check]:
    top, site = top_member(group), member.site
    if (site.scale is None) != (top.site.scale is None):
        scaled, bare = (top.site, site) if site.scale is None else (site, top.site)
        raise ModelError(
            f"`scale` covers site {scaled.name!r} but not {bare.name!r}. {_WHOLE_UNITS}"
        )
    if site.scale is None:
        return
    if member is top:
        if not {a for a, n in zip(top.dims, site.scale.shape, strict=True) if n > 1} <= group.units:
            raise ModelError(
                f"The `scale` of site {site.name!r} varies within a unit. {_WHOLE_UNITS}"
            )
        yield check(
            site,
            lambda weight: ~(weight >= 0) | jnp.isinf(weight),
            (site.scale,),
            lambda value: f"the weight {value:g} is negative or not finite.",
        )
    elif (site.scale, member.dims) != (top.site.scale, top.dims):

        def differs(own: Any, unit: Any, indices: list[Any]) -> Any:
            expected = table_of(unit, top.dims)
            for link, owner in owners(group, member, indices):
                expected = expected.take(link.parent, owner)
            return abs((table_of(own, member.dims) - expected).on(member.dims)) > 0

        message = f"its `scale` differs from that of {top.site.name!r}. {_WHOLE_UNITS}"
        operands = site.scale, top.site.scale, link_indices(group)
        yield check(site, differs, operands, lambda _: message, ModelError)


def _owner_check(group: Group, member: Placed, link: Link) -> Check:
    def used(present: Any) -> Any:
        table = table_of(present, member.dims)
        return table.reduce(jnp.any, set(table.axes) - {link.child}).values

    index, in_use = derive(jnp.ravel, link.index), derive(used, present_in(member.site))
    count = group.sizes[link.parent]
    return check(
        member.site,
        lambda i, used: used & ((i < 0) | (i >= count)),
        (index, in_use),
        lambda value: (
            f"a data index is {value:g}, which is out of range for an axis of length {count}. "
            "Indices count from 0."
        ),
    )


def unit_checks(group: Group) -> Iterator[Check]:
    for link in group.links:
        yield from (_owner_check(group, m, link) for m in group.members if link.child in m.dims)
    top = top_member(group)
    for member in sorted(group.members, key=lambda member: member is not top):
        yield from _weight_checks(group, member)


def sample_size(group: Group, is_resampled: bool) -> Node:
    """For each row, the weight of its observed units; for chains, of their observed steps."""
    if not is_resampled and all(member.site.role == "factor" for member in group.members):
        return derive(lambda: jnp.zeros(1))
    observed = [member for member in group.members if member.site.role != "latent"]
    top = top_member(group)

    def count(presence: list[Any], weight: Any, indices: list[Any]) -> Any:
        slots: dict[Any, list[Table]] = {}
        for member, present in zip(observed, presence, strict=True):
            kept = [a for a in member.dims if a and (a in group.units or a.kind >= Kind.TIME)]
            table = table_of(present, member.dims)
            table = table.reduce(jnp.any, set(table.axes) - set(kept)).spread(kept, group.sizes)
            table = table.map(lambda seen: seen.astype(float))
            for link, owner in owners(group, member, indices):
                table = table.add_at(link.parent, group.sizes[link.parent], owner)
            table = table.sum_to([a for a in table.axes if a in group.units or a.kind == Kind.TIME])
            slots.setdefault((member.site.scan, member.site.step), []).append(table)
        scale = Table.of(1.0) if weight is None else table_of(weight, top.dims)
        counts = [total(each).map(jnp.sign) * scale for each in slots.values()]
        rows = [group.rows] if group.rows else []
        return jnp.atleast_1d(total(each.sum_to(rows) for each in counts).values)

    presence = [present_in(member.site) for member in observed]
    return derive(count, presence, top.site.scale, link_indices(group))
