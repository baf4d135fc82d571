"""The components that have a spread of their own, and so need enough rows to support it."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.program import Description, graph
from jaxem.program.layout import latent_axis
from jaxem.support.arrays import real
from jaxem.support.tables import Axis, Kind, Table, total
from jaxem.terms.base import Statistics, Term

_BOUNDED = "half_line", "interval"
_OPEN_AT_ZERO = "Exponential", "HalfCauchy", "HalfNormal", "Uniform"
"""The usual priors on a spread whose density does not vanish with it."""


@dataclass(frozen=True)
class Components:
    """Those of one site: one for each value of the latents that its spread reads."""

    terms: list[Term]
    """The site; in a `scan`, its first step and its later ones."""
    sizes: dict[Axis, int]
    columns: dict[Axis, int]
    """The axes along which the site's elements share one value of the latents."""
    free: list[str]
    """The parameters of the spread that have no prior."""
    is_held: bool
    """Whether some have a prior or bounds, which hold it open unless another can reach 0."""

    @property
    def count(self) -> int:
        return math.prod(self.sizes.values())

    def weighing(self, responsibility: Table, weight: Table, frequency: Table) -> Array:
        """Two sums that tell how many rows a component rests on, however heavy they are.

        They give Kish's effective size, on the frequencies' roots so that uneven ones cost little.
        """
        first = responsibility * frequency.map(lambda w: lax.rsqrt(real(jnp.where(w > 0, w, 1))))
        second = responsibility.map(jnp.square) * weight.map(lambda w: 1 / jnp.where(w > 0, w, 1))
        return jnp.stack([self._flat(table.sum_to(self.sizes)) for table in (first, second)])

    def _flat(self, table: Table) -> Array:
        return table.full(list(self.sizes), self.sizes).ravel()

    def rows(self, statistics: Mapping[Term, Statistics], weighing: Array | None) -> Array:
        """The expected number in each: over all its columns, in the column that has fewest, and
        without regard to their weight."""
        names = {_name(axis): axis for axis in self.sizes}

        def of(term: Term) -> Table:
            counts = term.counts(statistics[term])
            own = {axis: names[_name(axis)] for axis in counts.axes if _name(axis) in names}
            return counts.sum_to([*own, *self.columns]).rename(own)

        # A first step has no previous state to tell the components apart by.
        tables = [of(term) for term in self.terms]
        counts = total(table for table in tables if table.axes == tables[-1].axes)
        mean = counts.sum_to(self.sizes).map(lambda rows: rows / math.prod(self.columns.values()))
        # A column that a component never sees leaves its spread free, but cannot collapse.
        seen = counts.map(lambda rows: jnp.where(rows > 0.5, rows, jnp.inf))
        fewest = seen.reduce(jnp.min, self.columns) if set(counts.axes) - set(self.sizes) else mean
        distinct = jnp.full(self.count, jnp.inf)
        if weighing is not None:
            distinct = jnp.where(weighing[1] > 0, weighing[0] ** 2 / weighing[1], distinct)
        return jnp.stack([self._flat(mean), self._flat(fewest), distinct])


def _name(axis: Axis) -> str:
    """The same for a chain's first state as for its later ones."""
    return axis.name.replace("|first", "|rest") if axis.kind == Kind.LATENT else ""


def components_of(description: Description, terms: Sequence[Term]) -> list[Components]:
    """Left out is a spread whose parameters all have priors."""
    latents = (term.factor.placed for term in terms if term.site.role == "latent")
    owners = {latent_axis(placed.own): placed for placed in latents}
    holding = (p for p in description.priors if p.distribution not in _OPEN_AT_ZERO)
    with_prior = {node.name for p in holding for node in p.log_prob.reads}
    bounded = {n for n, p in description.parameters.items() if p.domain in _BOUNDED}
    found = []
    for own in _by_site(terms):
        term = own[-1]
        fitted = {node.name for node in graph.variables(term.spread, "param")}
        read = {latent_axis(z) for z in graph.variables(term.spread, "latent")}
        is_chosen = read or graph.variables(term.factor.mask, "latent")
        if is_chosen and (free := sorted(fitted - with_prior)):
            sizes = next(g for g in description.groups if term.factor.placed in g.members).sizes
            along = {axis for z in term.latents if z in owners for axis in owners[z].plates}
            inner = (a for a in term.factor.dims if a and a.kind == Kind.PLATE and a not in along)
            values, columns = ({a: sizes[a] for a in axes} for axes in (sorted(read), inner))
            found.append(
                Components(own, values, columns, free, bool(fitted & (with_prior | bounded)))
            )
    return found


def _by_site(terms: Sequence[Term]) -> list[list[Term]]:
    """The observed terms, with the first step of a `scan` beside its later ones.

    The parts of a mixture distribution share its name, and come in the same order at each step.
    """
    places, sites = Counter[Any](), defaultdict(list)
    for term in (term for term in terms if term.site.role == "observed"):
        places[term.site.name, term.site.step] += 1
        sites[term.site.name, places[term.site.name, term.site.step]].append(term)
    return list(sites.values())
