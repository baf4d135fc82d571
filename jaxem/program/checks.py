"""What must hold of the data, as graph nodes that are evaluated once before any iteration."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxem.errors import DataError, ModelError
from jaxem.program import factors, graph
from jaxem.program.factors import Factor
from jaxem.program.graph import Node
from jaxem.program.layout import Group, Placed, latent_axis, top_member
from jaxem.program.sites import Site
from jaxem.tables import Dims, Kind, Table, combine, total


@dataclass(frozen=True, eq=False)
class Check:
    site: Site
    bad: Node
    """Marks the entries that fail."""
    values: Node
    """What to show of one, if it has the same shape."""
    complaint: Callable[[float], str]
    error: type[ValueError] = DataError

    def fail(self, bad: np.ndarray, values: np.ndarray) -> ValueError:
        first = np.unravel_index(bad.argmax(), bad.shape)
        value = float(values[first]) if values.shape == bad.shape else np.nan
        place = f", at index {site_index(self.site, first)}" if bad.ndim or self.site.step else ""
        return self.error(f"Site {self.site.name!r}{place}: {self.complaint(value)}")


def site_index(site: Site, index: Any) -> Any:
    """An index as the user counts it, with time first in a `scan`."""
    index = [int(i) for i in index]
    if site.step == "first":
        index = [0, *index]
    elif site.step and index:
        index[0] += 1
    return index[0] if len(index) == 1 else tuple(index)


def _check(
    site: Site,
    is_bad: Callable[..., Any],
    operands: tuple[Any, ...],
    complaint: Callable[[float], str],
    error: type[ValueError] = DataError,
) -> Check:
    """`is_bad` marks entries; the first operand is the value to show."""
    return Check(site, graph.derive(is_bad, *operands), operands[0], complaint, error)


def _active(site: Site) -> Node:
    return factors.all_of(mask for mask in site.masks if not mask.reads) or graph.literal(True)


def _present(site: Site) -> Node:
    missing = factors.missing_in(site)
    if missing is None or missing.reads:
        return _active(site)
    return graph.derive(lambda active, gone: active & ~gone, _active(site), missing)


def _value_checks(factor: Factor) -> Iterator[Check]:
    site = factor.site
    if site.value is None or site.value.reads:
        return
    event = tuple(range(len(site.shape), len(site.value.shape)))
    if event and not factor.gaps and not (site.family and site.family.name == "MultivariateNormal"):
        yield _check(
            site,
            lambda x, present: present & jnp.isnan(x).any(event),
            (site.value, _present(site)),
            lambda _: f"part of a {site.distribution} event is NaN. Make all of it NaN, or none.",
        )
    support = None if factors.is_gated(site) and site.role != "label" else factors.support_of(site)
    allowed = site.family.support if site.family else "in its support"

    def is_bad(x: Any, present: Any, inside: Any) -> Any:
        return present & (jnp.isinf(x).any(event) if inside is None else ~inside)

    def complaint(value: float) -> str:
        shown = "the value" if np.isnan(value) else f"{value:g}"
        cause = _cause(site, value)
        return f"{shown} {cause}. A {site.distribution} value must be {allowed}; NaN marks a gap."

    inside = support if support and not support.reads else None
    yield _check(site, is_bad, (site.value, _present(site), inside), complaint)


def _cause(site: Site, value: float) -> str:
    if np.isinf(value):
        return "is infinite"
    if value < 0:
        return "is negative"
    if not site.continuous and value % 1 > 0:
        return "is fractional, not a whole number"
    if site.trials and not np.isnan(value):
        return "is more than the number of trials"
    if not site.continuous and site.distribution in ("Categorical", "Bernoulli"):
        return "is beyond the last category, as when categories are counted from 1 and not from 0"
    return "is outside the support"


def _covariate_checks(factor: Factor, sites: list[Site]) -> Iterator[Check]:
    site = factor.site
    bounds = factors.index_bounds((factor.cells, factor.row))
    for covariate in factors.covariates(factor):
        data = covariate.inputs[0]
        if jnp.issubdtype(data.dtype, jnp.floating):
            yield _finite(site, data, sites)  # unused entries are already filled
        elif covariate in bounds:
            used = factors.in_use(factor, covariate) or graph.literal(True)
            yield _in_range(site, data, used, bounds[covariate])
    for index, bound in bounds.items():
        if not index.reads and _arrays_behind(index):
            yield _in_range(site, index, graph.literal(True), bound)
    for data in graph.frontier(factor.cells, lambda node: not node.reads):
        if jnp.issubdtype(data.dtype, jnp.floating) and _arrays_behind(data) and not site.masks:
            yield _finite(site, data, sites)


def _arrays_behind(node: Node | None) -> set[Node]:
    return {each for each in graph.walk(node) if each.op == "constant"}


def _finite(site: Site, data: Node, sites: list[Site]) -> Check:
    # An infinite logit or bound can be deliberate.
    must_be_finite = site.family is not None and "logits" not in site.arguments
    sources = {
        repr(other.name)
        for other in sites
        if other.name != site.name and _arrays_behind(other.value) & _arrays_behind(data)
    }
    origin = f", from the values of site {' or '.join(sorted(sources))}," if sources else ""

    def complaint(value: float) -> str:
        return (
            f"a covariate that it reads{origin} is {'NaN' if np.isnan(value) else value}. A value "
            "that another site reads cannot be missing: fill it, or mask or drop the row."
        )

    return _check(
        site, lambda x: jnp.isnan(x) | (must_be_finite & jnp.isposinf(x)), (data,), complaint
    )


def _in_range(site: Site, index: Node, used: Node, bound: int) -> Check:
    return _check(
        site,
        lambda i, used: used & ((i < 0) | (i >= bound)),
        (index, used),
        lambda value: (
            f"the data index {value:g} is out of range for an axis of length {bound}. "
            "Indices count from 0."
        ),
    )


def _table(values: Any, dims: Dims) -> Table:
    return Table.of(values, dims if jnp.ndim(values) else ())


def _owned(table: Table, group: Group, member: Placed, indices: list[Any]) -> Table:
    """A table over latents' rows, looked up for the long-format rows of a site."""
    for link, index in zip(group.links, indices, strict=True):
        if link.child in member.dims:
            table = table.take(link.parent, Table(index.ravel(), (link.child,)))
    return table


def _weight_checks(group: Group) -> Iterator[Check]:
    top, indices = top_member(group), [link.index for link in group.links]
    remedy = "Frequency weights must cover a latent and all below it, with one weight a unit."
    for member in group.members:
        site = member.site
        if (site.scale is None) != (top.site.scale is None):
            with_scale, without = (top.site, site) if site.scale is None else (site, top.site)
            raise ModelError(
                f"`scale` covers site {with_scale.name!r} but not {without.name!r}. {remedy}"
            )
        if site.scale is None:
            continue
        if member is top:
            if any(
                n > 1 and a not in group.units
                for n, a in zip(site.scale.shape, top.dims, strict=True)
            ):
                raise ModelError(
                    f"The `scale` of site {site.name!r} varies within a unit. {remedy}"
                )
            yield _check(
                site,
                lambda weight: ~(weight >= 0) | jnp.isinf(weight),
                (site.scale,),
                lambda value: f"the weight {value:g} is negative or not finite.",
            )
        elif (site.scale, member.dims) != (top.site.scale, top.dims):

            def differs(own: Any, unit: Any, indices: list[Any], member: Placed = member) -> Any:
                expected = _owned(_table(unit, top.dims), group, member, indices)
                apart = combine(lambda a, b: abs(a - b) > 0, _table(own, member.dims), expected)
                return apart.on(member.dims)

            message = f"its `scale` differs from that of {top.site.name!r}. {remedy}"
            yield _check(
                site,
                differs,
                (site.scale, top.site.scale, indices),
                lambda _, m=message: m,
                ModelError,
            )


def _absence_checks(group: Group) -> Iterator[Check]:
    """A masked latent has no value, so no site that is present may read it."""
    owners = {latent_axis(m.own): m for m in group.members if m.site.role == "latent"}
    indices = [link.index for link in group.links]
    for member in group.members:
        for latent in member.latents:
            steps = ("first", "rest") if latent.settings["step"] == "previous" else (None,)
            sources = [owners[latent_axis(latent, step)] for step in steps]
            if sources == [member] or all(_active(s.site).op == "literal" for s in sources):
                continue

            def reads_absent(
                present: Any,
                masks: list[Any],
                indices: list[Any],
                member: Placed = member,
                sources: list[Placed] = sources,
            ) -> Any:
                parts = [
                    jnp.broadcast_to(m, s.site.shape) for m, s in zip(masks, sources, strict=True)
                ]
                there = (
                    parts[0]
                    if len(parts) == 1
                    else jnp.concatenate([parts[0][None], parts[1][:-1]])
                )
                owned = _owned(Table.of(there, sources[-1].dims), group, member, indices)
                return combine(lambda a, b: a & ~b, _table(present, member.dims), owned).on(
                    member.dims
                )

            message = (
                f"it is present, but the latent {latent.name!r} that it reads is masked there. "
                "Mask only the observation, or give it as NaN; pad sequences at their ends."
            )
            operands = _present(member.site), [_active(source.site) for source in sources], indices
            yield _check(member.site, reads_absent, operands, lambda _, m=message: m, ModelError)


def checks_of(group: Group, its_factors: list[Factor]) -> list[Check]:
    checks = list(_weight_checks(group))
    for link in group.links:
        for member in (member for member in group.members if link.child in member.dims):
            index = graph.derive(jnp.ravel, link.index)
            used = graph.derive(
                lambda present, m=member, l=link: (
                    _table(present, m.dims).reduce(jnp.any, set(m.dims) - {l.child}).values
                ),
                _present(member.site),
            )
            checks.append(_in_range(member.site, index, used, group.sizes[link.parent]))
    sites = [member.site for member in group.members]
    for factor in its_factors:
        checks += [*_value_checks(factor), *_covariate_checks(factor, sites)]
    return checks + list(_absence_checks(group))


def sample_size(group: Group) -> Node:
    """For each row, the summed weight of the units that hold an observation; for chains, of such steps."""
    observed = [member for member in group.members if member.site.role != "latent"]
    top = top_member(group)

    def count(presence: list[Any], weight: Any, indices: list[Any]) -> Any:
        slots: dict[Any, list[Table]] = {}
        for member, present in zip(observed, presence, strict=True):
            table = _table(present, member.dims).map(lambda seen: seen.astype(float))
            table = table.spread([axis for axis in member.dims if axis], group.sizes)
            for link, index in zip(group.links, indices, strict=True):
                if link.child in member.dims:
                    size, owner = group.sizes[link.parent], Table(index.ravel(), (link.child,))
                    table = table.add_at(link.parent, size, owner)
            kept = [a for a in table.axes if a in group.units or a.kind == Kind.TIME]
            slots.setdefault((member.site.scan, member.site.step), []).append(table.sum_to(kept))
        scale = Table.of(1.0) if weight is None else _table(weight, top.dims)
        counts = (
            (total(each).map(jnp.sign) * scale).sum_to([group.rows]) for each in slots.values()
        )
        return total(counts).on([group.rows])

    presence = [_present(member.site) for member in observed]
    return graph.derive(count, presence, top.site.scale, [link.index for link in group.links])
