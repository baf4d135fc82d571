"""Where a fit puts each element of each latent, and how well it fits it. Moves start from this."""

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxem.passes.plan import Part, Plan
from jaxem.program.layout import Placed, latent_axis
from jaxem.support.arrays import float_type
from jaxem.support.tables import Axis, Table, contract, total
from jaxem.support.thresholds import MOST_MOVED_VALUES
from jaxem.terms.base import F, Term

if TYPE_CHECKING:
    from jaxem.passes.posterior import Posterior


class View(NamedTuple):
    """One latent; or several that a site reads together, taken as one."""

    members: tuple[Placed, ...]

    @property
    def latents(self) -> list[Axis]:
        return [latent_axis(member.own) for member in self.members]

    @property
    def shape(self) -> list[int]:
        return [member.own.settings["size"] for member in self.members]

    @property
    def axes(self) -> list[Axis]:
        """Those that its elements run along."""
        return sorted(axis for axis in self.members[0].dims if axis)

    def terms(self, part: Part) -> list[Term]:
        """The observed sites that read it; failing those, all that lie below it."""
        plates, observed = (
            self.members[0].plates,
            (t for t in part.terms if t.site.role != "latent"),
        )
        below = [term for term in observed if plates <= term.factor.placed.plates]
        return [term for term in below if set(self.latents) <= set(term.latents)] or below


class Membership(NamedTuple):
    """For each element of a view."""

    best: Any
    second: Any
    odds: Any
    """Of the second value against the best."""
    fit: Any
    """The expected log density of its data, times its weight."""


def views_of(part: Part) -> list[View]:
    """Each latent, and then the joint ones. A chain's first state is left to the steps after it."""
    members = [m for m in part.group.members if m.site.role == "latent" and not m.site.hidden]
    later = {m.site.scan for m in members if m.site.step == "rest"}
    members = [m for m in members if not (m.site.step == "first" and m.site.scan in later)]
    joint = (
        tuple(m for m in members if latent_axis(m.own) in term.latents and m.plates == plates)
        for term, plates in itertools.product(part.terms, dict.fromkeys(m.plates for m in members))
        if term.site.role != "latent"
    )
    several = (View(each) for each in dict.fromkeys(joint) if len(each) > 1)
    return [View((m,)) for m in members] + [
        v for v in several if math.prod(v.shape) <= MOST_MOVED_VALUES
    ]


def most_values(plan: Plan) -> int:
    return max((math.prod(view.shape) for part in plan.parts for view in views_of(part)), default=1)


def memberships(posterior: "Posterior", is_wanted: Any) -> list[Table]:
    """For each view, the fields of a `Membership` along `F`; or zeros, which cost nothing."""
    views, sizes = views_of(posterior.block.part), posterior.block.scope.sizes
    shapes = [(len(Membership._fields), *(sizes[axis] for axis in view.axes)) for view in views]
    arrays = lax.cond(
        is_wanted,
        lambda: [_membership(posterior, view) for view in views],
        lambda: [jnp.zeros(shape) for shape in shapes],
    )
    return [Table(array, (F, *view.axes)) for array, view in zip(arrays, views, strict=True)]


def _membership(posterior: "Posterior", view: View) -> Array:
    block, plates = posterior.block, view.members[0].plates
    places = [block.part.terms.index(term) for term in view.terms(block.part)]
    joint = posterior.marginals[view.latents[0]]
    if len(view.members) > 1:
        joint = block.plates.up(posterior.responsibilities[places[0]], plates)
    axes = [*view.latents, *view.axes]
    probs = joint.sum_to(axes).full(axes, block.scope.sizes)
    probs = probs.reshape(math.prod(view.shape), *probs.shape[len(view.shape) :])
    best = probs.argmax(0)
    rest = jnp.where(lax.broadcasted_iota(best.dtype, probs.shape, 0) == best, -1, probs)

    def fit(place: int) -> Table:
        table, along = (
            posterior.densities[place].potential.table,
            block.part.terms[place].factor.dims,
        )
        expected = contract(table, posterior.responsibilities[place], [a for a in along if a])
        return block.plates.up(expected, plates)

    fits = total(map(fit, places)).full(view.axes, block.scope.sizes)
    parts = best, rest.argmax(0), rest.max(0) / probs.max(0), fits
    return jnp.stack([part.astype(float_type()) for part in parts])
