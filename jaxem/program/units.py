"""What must hold across the sites of a unit, and how many units were observed."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jaxem.errors import ModelError
from jaxem.program import graph
from jaxem.program.checks import (
    Check,
    active,
    check,
    covariate_checks,
    in_range,
    present_in,
    value_checks,
)
from jaxem.program.factors import Factor
from jaxem.program.graph import Node
from jaxem.program.layout import Group, Link, Placed, latent_axis, top_member
from jaxem.tables import Dims, Kind, Table, combine, total

_WHOLE_UNITS = "Frequency weights must cover a latent and all below it, with one weight a unit."


def _table(values: Any, dims: Dims) -> Table:
    return Table.of(values, dims if jnp.ndim(values) else ())


def _indices(group: Group) -> list[Node]:
    return [link.index for link in group.links]


def _owners(group: Group, member: Placed, indices: list[Any]) -> Iterator[tuple[Link, Table]]:
    for link, index in zip(group.links, indices, strict=True):
        if link.child in member.dims:
            yield link, Table(index.ravel(), (link.child,))


def _owned(table: Table, group: Group, member: Placed, indices: list[Any]) -> Table:
    """A table over latents' rows, looked up for the long-format rows of a site."""
    for link, owner in _owners(group, member, indices):
        table = table.take(link.parent, owner)
    return table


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
            expected = _owned(_table(unit, top.dims), group, member, indices)
            return (abs((_table(own, member.dims) - expected).on(member.dims))) > 0

        message = f"its `scale` differs from that of {top.site.name!r}. {_WHOLE_UNITS}"
        operands = site.scale, top.site.scale, _indices(group)
        yield check(site, differs, operands, lambda _: message, ModelError)


def _absence_checks(group: Group, member: Placed, latent: Node) -> Iterator[Check]:
    """A masked latent has no value, so no site that is present may read it."""
    owners = {latent_axis(m.own): m for m in group.members if m.site.role == "latent"}
    steps = ("first", "rest") if latent.settings["step"] == "previous" else (None,)
    sources = [owners[latent_axis(latent, step)] for step in steps]
    masks = [active(source.site) for source in sources]
    if sources == [member] or all(mask is graph.literal(True) for mask in masks):
        return

    def reads_absent(present: Any, masks: list[Any], indices: list[Any]) -> Any:
        there, *later = map(jnp.broadcast_to, masks, [source.site.shape for source in sources])
        there = jnp.concatenate([there[None], later[0][:-1]]) if later else there
        owned = _owned(Table.of(there, sources[-1].dims), group, member, indices)
        return combine(jnp.greater, _table(present, member.dims), owned).on(member.dims)

    message = (
        f"it is present, but the latent {latent.name!r} that it reads is masked there. "
        "Mask only the observation, or give it as NaN; pad sequences at their ends."
    )
    operands = present_in(member.site), masks, _indices(group)
    yield check(member.site, reads_absent, operands, lambda _: message, ModelError)


def _owner_check(group: Group, member: Placed, link: Link) -> Check:
    def used(present: Any) -> Any:
        table = _table(present, member.dims)
        return table.reduce(jnp.any, set(table.axes) - {link.child}).values

    index, in_use = graph.derive(jnp.ravel, link.index), graph.derive(used, present_in(member.site))
    return in_range(member.site, index, in_use, group.sizes[link.parent])


def checks_of(group: Group, factors: list[Factor]) -> list[Check]:
    """In the order in which a failure best names its cause."""
    members, sites = group.members, [member.site for member in group.members]
    top = top_member(group)
    return [
        *(
            _owner_check(group, m, link)
            for link in group.links
            for m in members
            if link.child in m.dims
        ),
        *(
            each
            for m in sorted(members, key=lambda m: m is not top)
            for each in _weight_checks(group, m)
        ),
        *(each for factor in factors for each in value_checks(factor)),
        *(each for factor in factors for each in covariate_checks(factor, sites)),
        *(each for m in members for z in m.latents for each in _absence_checks(group, m, z)),
    ]


def sample_size(group: Group) -> Node:
    """For each row, the weight of its observed units; for chains, of their observed steps."""
    observed = [member for member in group.members if member.site.role != "latent"]
    top = top_member(group)

    def count(presence: list[Any], weight: Any, indices: list[Any]) -> Any:
        slots: dict[Any, list[Table]] = {}
        for member, present in zip(observed, presence, strict=True):
            kept = [a for a in member.dims if a and (a in group.units or a.kind >= Kind.TIME)]
            table = _table(present, member.dims)
            table = table.reduce(jnp.any, set(table.axes) - set(kept)).spread(kept, group.sizes)
            table = table.map(lambda seen: seen.astype(float))
            for link, owner in _owners(group, member, indices):
                table = table.add_at(link.parent, group.sizes[link.parent], owner)
            table = table.sum_to([a for a in table.axes if a in group.units or a.kind == Kind.TIME])
            slots.setdefault((member.site.scan, member.site.step), []).append(table)
        scale = Table.of(1.0) if weight is None else _table(weight, top.dims)
        counts = [total(each).map(jnp.sign) * scale for each in slots.values()]
        rows = [group.rows] if group.rows else []
        return jnp.atleast_1d(total(each.sum_to(rows) for each in counts).values)

    presence = [present_in(member.site) for member in observed]
    return graph.derive(count, presence, top.site.scale, _indices(group))
