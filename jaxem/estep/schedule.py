"""The order in which a group's latents are summed out, settled before any number is computed."""

import math
from dataclasses import dataclass

from jaxem.program.factors import Factor
from jaxem.program.layout import Group, latent_axis
from jaxem.support.errors import ModelError
from jaxem.support.tables import Axis, Kind

MAX_TABLE = 2**27
"""The most entries, a gigabyte in float64, of any table that cannot be split by rows."""


@dataclass(frozen=True)
class Span:
    """The latents that a table covers, and the plates that those latents need."""

    latents: frozenset[Axis]
    plates: frozenset[Axis]


@dataclass(frozen=True)
class Chain:
    time: Axis
    previous: tuple[Axis, ...]
    first: tuple[Axis, ...]
    mask_of: int | None
    """A table whose mask covers the whole state, and every site that reads the previous one."""


@dataclass(frozen=True)
class Step:
    """Add some tables, and sum out one latent or a chain's joint state. That makes a new table."""

    latents: tuple[Axis, ...]
    inputs: tuple[int, ...]
    joint: Span
    result: Span
    chain: Chain | None


@dataclass(frozen=True)
class Schedule:
    spans: tuple[Span, ...]
    """Of each factor's table."""
    steps: tuple[Step, ...]
    width: int
    """The largest table, for one row."""


def schedule(group: Group, factors: list[Factor]) -> Schedule:
    nodes = {latent_axis(z): z for member in group.members for z in member.latents}
    owners = {latent_axis(m.own): i for i, m in enumerate(group.members) if m.site.role == "latent"}
    carried = {
        latent_axis(z, "rest"): a for a, z in nodes.items() if z.settings["step"] == "previous"
    }
    plates = {axis: group.members[i].plates for axis, i in owners.items()}
    plates |= {previous: plates[current] for current, previous in carried.items()}

    def span(latents: frozenset[Axis]) -> Span:
        return Span(latents, group.units.union(*(plates[axis] for axis in latents)))

    def in_time(axis: Axis) -> bool:
        return nodes[axis].settings["step"] in ("rest", "previous")

    def touching(latents: tuple[Axis, ...]) -> tuple[tuple[int, ...], frozenset[Axis]]:
        inputs = tuple(i for i, each in live.items() if each.latents.intersection(latents))
        return inputs, frozenset().union(*(live[i].latents for i in inputs))

    def urgency(axis: Axis) -> tuple[int, bool, int]:
        depth = sum(plate.kind != Kind.TIME for plate in plates[axis]) + in_time(axis)
        return -depth, axis in carried, math.prod(group.sizes[a] for a in touching((axis,))[1])

    def entries(axes: frozenset[Axis]) -> int:
        size = math.prod(group.sizes[axis] for axis in axes if axis.kind != Kind.ROWS)
        if size > MAX_TABLE:
            names = sorted({nodes[a].name for a in axes if a in nodes})
            raise ModelError(
                f"Summing out {', '.join(map(repr, names))} needs a table of {size:.2g} entries, "
                f"too large for the limit of {MAX_TABLE:.2g}. Let each site read fewer latents, or "
                "give them fewer values."
            )
        return size

    spans = tuple(span(frozenset(map(latent_axis, member.latents))) for member in group.members)
    live, left, steps, width = dict(enumerate(spans)), list(owners), [], 1
    for each, factor in zip(spans, factors, strict=True):
        constant = factor.site.role == "latent" and factor.kind == "statistics" and not factor.keys
        width = max(width, entries(each.latents | (frozenset() if constant else each.plates)))
    while left:
        chosen = min(left, key=urgency)
        latents: tuple[Axis, ...] = (chosen,)
        chain = None
        if chosen in carried:
            scan = nodes[chosen].settings["scan"]
            latents = tuple(
                a
                for a in left
                if a in carried
                and nodes[a].settings["scan"] == scan
                and plates[a] == plates[chosen]
            )
            time = next((a for a in plates[chosen] if a.kind == Kind.TIME), Axis(Kind.TIME, ""))
            masks = {factors[owners[axis]].mask for axis in latents}
            shared = len(masks) == 1 and not any(
                m and any(v.op == "latent" for v in m.reads) for m in masks
            )
            states, before = {owners[a] for a in latents}, {carried[a] for a in latents}
            shared &= all(i in states or not each.latents & before for i, each in enumerate(spans))
            first = tuple(latent_axis(nodes[axis], "first") for axis in latents)
            chain = Chain(
                time, tuple(carried[a] for a in latents), first, owners[chosen] if shared else None
            )
        gone = latents + (chain.previous if chain else ())
        inputs, joint = touching(gone)
        others = joint - set(gone)
        for other in others:
            if not plates[other] <= plates[chosen] or (chain and in_time(other)):
                raise ModelError(
                    f"Latents {nodes[chosen].name!r} and {nodes[other].name!r} are in plates that "
                    "cross, so they cannot be summed out exactly. Nest one plate in the other."
                )
        width = max(width, entries(others | set(latents) | plates[chosen]))
        if chain:
            entries(joint)
        result = span(others | set(chain.first if chain else ()))
        steps.append(Step(latents, inputs, Span(joint, plates[chosen]), result, chain))
        live = {i: each for i, each in live.items() if i not in inputs}
        live[len(spans) + len(steps) - 1] = result
        left = [axis for axis in left if axis not in latents]
    return Schedule(spans, tuple(steps), width)
