"""Everything about a fit that does not depend on the data's values, derived once and cached."""

import functools
from dataclasses import dataclass

import jax

from jaxem.estep.schedule import Schedule, schedule
from jaxem.mstep.components import Components, components_of
from jaxem.mstep.selection import Prober, Selection
from jaxem.mstep.updates import Groups, Update, choose_updates
from jaxem.program import Description, describe_program, graph
from jaxem.program.graph import Node
from jaxem.program.layout import Group, top_member
from jaxem.program.read import Constants, Program
from jaxem.program.rows import one_row, owner_of_row
from jaxem.support.tables import Axis
from jaxem.terms import term_of
from jaxem.terms.base import Term

FEW_ROWS = 4096
"""Work on all of these costs little, even if each block repeats it."""


@dataclass(frozen=True, eq=False)
class Part:
    """A group of sites, with its terms and the order of its E-step."""

    group: Group
    schedule: Schedule
    terms: list[Term]
    weight: Node | None
    """The frequency weight of one row."""

    @functools.cached_property
    def owners(self) -> dict[Axis, Node]:
        """For each axis in long format, a variable for the owner of a row."""
        return {link.child: owner_of_row(link.index, link.child) for link in self.group.links}

    @functools.cached_property
    def nodes(self) -> list[Node]:
        own = [node for term in self.terms for node in term.factor.nodes]
        return jax.tree.leaves((own, self.owners, self.weight))

    @functools.cached_property
    def is_divisible(self) -> bool:
        """Whether a block of rows can be taken without work on all the others."""
        rows, sizes = self.group.rows, self.group.sizes
        if rows is None or any(link.parent != rows for link in self.group.links):
            return False
        counts = {sizes[axis] for axis in (rows, *self.owners) if sizes[axis] > FEW_ROWS}
        fitted = (
            node for node in graph.walk(self.nodes, _is_variable) if graph.variables(node, "param")
        )
        return not counts or all(counts.isdisjoint(node.shape) for node in fitted)

    @functools.cached_property
    def careful_width(self) -> int:
        return self.width(False)

    def width(self, fast: bool) -> int:
        """About how many numbers a pass holds for each row."""
        return 3 * self.schedule.width + sum(term.width(fast) for term in self.terms)


def _is_variable(node: Node) -> bool:
    return node.op in graph.VARIABLES


@dataclass(frozen=True, eq=False)
class Plan:
    description: Description
    parts: list[Part]
    updates: dict[str, Update]
    queried: tuple[Node, ...] = ()
    """What a query reads of each row, besides what any pass does."""

    @functools.cached_property
    def terms(self) -> list[Term]:
        return [term for part in self.parts for term in part.terms]

    @functools.cached_property
    def groups(self) -> Groups:
        return Groups.of(self.updates)

    @functools.cached_property
    def components(self) -> list[Components]:
        return components_of(self.description, self.terms)

    @functools.cached_property
    def plain_rows(self) -> dict[Axis, Part]:
        """The axes of rows that can be padded."""
        others = (p for p in self.parts if p.group.links or not p.is_divisible)
        whole = {axis for part in others for axis in part.group.sizes}
        return {p.group.rows: p for p in self.parts if p.group.rows and p.group.rows not in whole}

    @functools.cached_property
    def inputs(self) -> list[Node]:
        """What a pass reads of the data: `row` variables, and arrays that all rows share."""
        priors = [(prior.log_prob, prior.arguments) for prior in self.description.priors]
        roots = [part.nodes for part in self.parts], priors, self.queried
        outermost = graph.frontier(roots, lambda node: node.op == "row" or not node.reads)
        return [
            n for n in outermost if n.op == "row" or any(m.op == "constant" for m in graph.walk(n))
        ]


def plan_for(program: Program, constants: Constants) -> Plan:
    description = describe_program(program, constants)
    return _plan(description, _parts(description)[1](constants))


@functools.lru_cache(maxsize=64)
def _parts(description: Description) -> tuple[list[Part], Prober]:
    parts = []
    for group, factors in zip(description.groups, description.factors, strict=True):
        order, children = schedule(group, factors), {link.child for link in group.links}
        spans = zip(factors, order.spans, strict=True)
        terms = [term_of(factor, group.sizes, span.plates | children) for factor, span in spans]
        top = top_member(group)
        weight = top.site.scale
        if weight and group.rows in top.dims and group.rows:
            weight = one_row(weight, top.dims.index(group.rows), group.rows)
        parts.append(Part(group, order, terms, weight))
    return parts, Prober([term for part in parts for term in part.terms], description)


@functools.lru_cache(maxsize=64)
def _plan(description: Description, selections: tuple[Selection | None, ...]) -> Plan:
    parts, prober = _parts(description)
    terms = [term for part in parts for term in part.terms]
    updates = choose_updates(description, terms, prober.arguments, selections)
    return Plan(description, parts, updates)
