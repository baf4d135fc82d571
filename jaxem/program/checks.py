"""What must hold of a site's data, as graph nodes that are evaluated before any iteration."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxem.program import factors, graph
from jaxem.program.covariates import covariates, in_use
from jaxem.program.factors import Factor
from jaxem.program.graph import Node
from jaxem.program.jaxprs import derive
from jaxem.program.sites import Site
from jaxem.support.errors import DataError

_HIDE_NAN = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "convert_element_type"})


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


def check(
    site: Site,
    is_bad: Callable[..., Any],
    operands: tuple[Any, ...],
    complaint: Callable[[float], str],
    error: type[ValueError] = DataError,
) -> Check:
    """`is_bad` marks entries; the first operand is the value to show."""
    return Check(site, derive(is_bad, *operands), operands[0], complaint, error)


def active(site: Site) -> Node:
    return factors.all_of(mask for mask in site.masks if not mask.reads) or graph.literal(True)


def present_in(site: Site) -> Node:
    missing = factors.missing_in(site)
    if missing is None or missing.reads:
        return active(site)
    return derive(lambda active, gone: active & ~gone, active(site), missing)


def unmasked(site: Site) -> Node:
    """Where the site is present, given the latents that its masks read."""
    return factors.all_of([present_in(site), *(m for m in site.masks if m.reads)]) or active(site)


def value_checks(site: Site) -> Iterator[Check]:
    if site.value is None or site.value.reads:
        return
    event = tuple(range(len(site.shape), len(site.value.shape)))
    takes_gaps = site.role != "prior" and site.family and site.family.name == "MultivariateNormal"
    if event and not takes_gaps:
        yield check(
            site,
            lambda x, present: present & jnp.isnan(x).any(event),
            (site.value, present_in(site)),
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
    yield check(site, is_bad, (site.value, present_in(site), inside), complaint)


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
        count = site.levels or 2
        if site.family and site.family.quantity == "simplex":
            count = next(iter(site.arguments.values())).shape[-1]
        return (
            f"is beyond the last of its {count} categories. Either there are more (in "
            "`latent_class`, set `num_levels`), or they are counted from 1 and not from 0"
        )
    return "is outside the support"


def covariate_checks(factor: Factor, sites: list[Site]) -> Iterator[Check]:
    site = factor.site
    for covariate in covariates(factor):
        data = covariate.inputs[0]
        used = in_use(factor, covariate) or graph.literal(True)
        for compared in _compared(data):
            yield _finite(site, derive(_gaps_alone, compared, used), sites)
        if jnp.issubdtype(data.dtype, jnp.floating):
            yield _finite(site, data, sites)  # unused entries are already filled
    for data in graph.frontier(factor.cells, lambda node: not node.reads):
        if jnp.issubdtype(data.dtype, jnp.floating) and graph.constants(data) and not site.masks:
            yield _finite(site, data, sites)


def _compared(data: Node) -> list[Node]:
    """Floats whose NaN a comparison or a cast would hide, unless the model tests them for it."""
    nodes = [node for node in graph.walk(data) if node.op in _HIDE_NAN and node.dtype.kind != "f"]
    tested = {node.inputs[0] for node in nodes if node.inputs[1:] == node.inputs[:1]}
    operands = dict.fromkeys(operand for node in nodes for operand in node.inputs)
    return [
        node
        for node in operands
        if node.dtype.kind == "f"
        and node.shape == data.shape
        and node not in tested
        and graph.constants(node)
    ]


def _gaps_alone(values: Any, used: Any) -> Any:
    return jnp.where(used & jnp.isnan(values), values, 0)


def _finite(site: Site, data: Node, sites: list[Site]) -> Check:
    # An infinite logit or bound can be deliberate.
    must_be_finite = site.family is not None and "logits" not in site.arguments
    sources = {
        repr(other.name)
        for other in sites
        if other.name != site.name
        and set(graph.constants(other.value)) & set(graph.constants(data))
    }
    origin = f", from the values of site {' or '.join(sorted(sources))}," if sources else ""

    def complaint(value: float) -> str:
        return (
            f"a covariate that it reads{origin} is {'NaN' if np.isnan(value) else value}. A value "
            "that another site reads cannot be missing: fill it, or mask or drop the row."
        )

    return check(
        site, lambda x: jnp.isnan(x) | (must_be_finite & jnp.isposinf(x)), (data,), complaint
    )
