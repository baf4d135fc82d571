"""Data of nearby sizes share their compiled code.

A program is read and checked at its true size. Only then are its rows padded, with no weight, to
one of a few sizes, and its plan is exchanged for an earlier one that computes the same.
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax

from jaxem.mstep.updates import Update
from jaxem.passes.plan import Part, Plan
from jaxem.program import graph
from jaxem.program.covariates import has_covariates
from jaxem.support.compiling import SMALL_WORK
from jaxem.terms.base import Term

LEAST_ROWS = 64


def capacity(rows: int, width: int) -> int:
    """The padded size: up to a quarter more rows where a pass is short, and else a sixteenth."""
    if rows <= LEAST_ROWS and LEAST_ROWS * width <= SMALL_WORK:
        return LEAST_ROWS
    binary_digits = 3 if rows * width <= SMALL_WORK else 5
    step = 2 ** max(rows.bit_length() - binary_digits, 0)
    return rows + -rows % step


@dataclass(frozen=True)
class _Alike:
    outline: Hashable
    plan: Plan = field(compare=False)


@functools.lru_cache(maxsize=64)
def _first(alike: _Alike) -> Plan:
    return alike.plan


@functools.lru_cache(maxsize=64)
def shared(plan: Plan) -> Plan:
    """The first plan seen whose passes differ from this one's only in the number of rows."""
    return _first(_Alike(_outline(plan), plan))


def _outline(plan: Plan) -> Hashable:
    """All that a pass and an M-step read of a plan, with each input known only by its position."""
    described = plan.description
    updates = [_of_update(name, update, plan) for name, update in plan.updates.items()]
    parameters = [(p.value, p.structure) for p in described.parameters.values()]
    whole = [_of_part(part, plan) for part in plan.parts], described.priors, updates, parameters
    leaves, structure = jax.tree.flatten(whole)
    inputs = {
        n: graph.node("input", n.shape, n.dtype, place=i, along=n.settings.get("along"))
        for i, n in enumerate(plan.inputs)
    }
    nodes = [leaf for leaf in leaves if isinstance(leaf, graph.Node)]
    others = [None if isinstance(leaf, graph.Node) else leaf for leaf in leaves]
    return structure, tuple(graph.substitute(nodes, inputs)), tuple(others), (*inputs.values(),)


def _of_part(part: Part, plan: Plan) -> Any:
    group = part.group
    sizes = {axis: n for axis, n in group.sizes.items() if axis not in plan.plain_rows}
    links = [(link.child, link.parent, part.owners[link.child]) for link in group.links]
    layout = group.rows, group.units, sizes, links, part.is_divisible
    return layout, part.schedule, part.weight, list(map(_of_term, part.terms))


def _of_term(term: Term) -> Any:
    factor, site = term.factor, term.site
    apart = "placed", "keys", "key_values"
    own = [getattr(factor, f.name) for f in fields(factor) if f.name not in apart]
    # Of a site's full-size arrays, a pass reads only the shapes of their events.
    arrays, static = jax.tree.flatten(replace(site, shape=()))
    events = [node.shape[len(factor.dims) :] for node in arrays]
    latents = [(z.settings["low"], z.settings["size"]) for z in factor.placed.latents]
    layout = factor.dims, factor.placed.plates, term.latents, term.axes, term.shape
    return (
        own,
        list(factor.keys.items()),
        list(factor.key_values.items()),
        static,
        events,
        latents,
        layout,
        has_covariates(factor),
    )


def _of_update(name: str, update: Update, plan: Plan) -> Any:
    uses = [
        (plan.terms.index(use.term), use.quantity, use.link, use.index.shape, use.index.tobytes())
        for use in update.uses
    ]
    return name, update.method, update.domain, uses, update.prior
