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
from jaxem.program.rows import one_row
from jaxem.support.errors import ModelError
from jaxem.support.tables import Axis
from jaxem.terms import term_of
from jaxem.terms.base import Term

MAX_NUMERICAL = 4096
"""The most parameter entries that share one Newton step."""


@dataclass(frozen=True, eq=False)
class Part:
    """A group of sites, with its terms and the order of its E-step."""

    group: Group
    schedule: Schedule
    terms: list[Term]
    weight: Node | None
    """The frequency weight of one row."""

    @functools.cached_property
    def nodes(self) -> list[Node]:
        own = [node for term in self.terms for node in term.factor.nodes]
        return jax.tree.leaves((own, [link.index for link in self.group.links], self.weight))

    @functools.cached_property
    def is_divisible(self) -> bool:
        """Whether a block of rows can be taken without work on all the others."""
        if self.group.rows is None or self.group.links:
            return False
        count = self.group.sizes[self.group.rows]
        fitted = (
            node for node in graph.walk(self.nodes, _is_variable) if graph.variables(node, "param")
        )
        return count <= 4096 or not any(count in node.shape for node in fitted)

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
    def divisible_rows(self) -> dict[Axis, Part]:
        """The axes of rows that can be padded and shared out."""
        whole = {axis for part in self.parts if not part.is_divisible for axis in part.group.sizes}
        return {p.group.rows: p for p in self.parts if p.group.rows and p.group.rows not in whole}

    @functools.cached_property
    def inputs(self) -> list[Node]:
        """What a pass reads of the data: `row` variables, and arrays that all rows share."""
        priors = [(prior.log_prob, prior.arguments) for prior in self.description.priors]
        roots = [part.nodes for part in self.parts], priors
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
    for method in ("least squares", "statistics", "rows"):
        names = [name for name, update in updates.items() if update.method == method]
        count = sum(description.parameters[name].value.size for name in names)
        if count > MAX_NUMERICAL:
            raise ModelError(
                f"{count} values in {', '.join(map(repr, names))} need one Newton step, too large "
                f"for the limit of {MAX_NUMERICAL}, because {updates[names[0]].reason}. Use SVI."
            )
    return Plan(description, parts, updates)
