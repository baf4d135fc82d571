"""The components that have a spread of their own, and so need enough rows to support it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jax import Array

from jaxem.program import Description, graph
from jaxem.program.layout import latent_axis
from jaxem.support.tables import Axis, Kind, Table, total
from jaxem.terms.base import Statistics, Term


@dataclass(frozen=True)
class Components:
    """Those of one site: one for each value of the latents that its spread reads."""

    terms: list[Term]
    """The site; in a `scan`, its first step and its later ones."""
    sizes: dict[Axis, int]
    elements: int
    """How many of the site's elements share one value of the latents."""

    @property
    def count(self) -> int:
        return math.prod(self.sizes.values())

    def rows(self, statistics: Mapping[Term, Statistics]) -> Array:
        """The expected number in each."""
        names = {_name(axis): axis for axis in self.sizes}

        def of(term: Term) -> Table:
            own = {axis: names[_name(axis)] for axis in term.axes if _name(axis) in names}
            counts = Table.of(term.counts(statistics[term]), term.axes)
            return counts.sum_to(own).rename(own)

        # A first step has no previous state to tell the components apart by.
        alike = (table for table in map(of, self.terms) if table.values.size == self.count)
        return total(alike).full(list(self.sizes), self.sizes) / self.elements


def _name(axis: Axis) -> str:
    """The same for a chain's first state as for its later ones."""
    return axis.name.replace("|first", "|rest") if axis.kind == Kind.LATENT else ""


def components_of(description: Description, terms: Sequence[Term]) -> list[Components]:
    """Left out is a spread that something else holds open: a prior, a bound or another site."""
    owners = {
        latent_axis(term.factor.placed.own): term.factor.placed
        for term in terms
        if term.site.role == "latent"
    }
    held = {node.name for p in description.priors for node in p.log_prob.reads}
    held |= {n for n, p in description.parameters.items() if p.domain in ("half_line", "interval")}
    found = []
    for name in dict.fromkeys(term.site.name for term in terms if term.site.role == "observed"):
        own = [term for term in terms if term.site.name == name]
        term, others = own[-1], {n for t in terms if t not in own for n in t.parameters}
        fitted = {node.name for node in graph.variables(term.spread, "param")}
        read = {latent_axis(z) for z in graph.variables(term.spread, "latent")}
        is_chosen = read or graph.variables(term.factor.mask, "latent")
        if fitted and is_chosen and fitted.isdisjoint(held | others):
            group = next(g for g in description.groups if term.factor.placed in g.members)
            along = {axis for z in term.latents if z in owners for axis in owners[z].plates}
            inner = (a for a in term.factor.dims if a and a.kind == Kind.PLATE and a not in along)
            sizes = {axis: group.sizes[axis] for axis in sorted(read)}
            found.append(Components(own, sizes, math.prod(group.sizes[axis] for axis in inner)))
    return found
