"""NumPyro's checks of a distribution's arguments.

One that data and latents settle is checked before the fit. One that a parameter enters is part of
the density, which is NaN where it fails.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.distributions import constraints

from jaxem.program import graph
from jaxem.program.checks import Check
from jaxem.program.construction import constraint_of
from jaxem.program.graph import Node
from jaxem.program.influence import at_any_value
from jaxem.program.jaxprs import derive
from jaxem.program.rows import one_row
from jaxem.program.sites import Given, Parameter, Site
from jaxem.program.supports import core, satisfies
from jaxem.support.errors import DataError, ModelError
from jaxem.support.tables import Axis, Kind
from jaxem.support.thresholds import SIMPLEX_SLACK

_MET_BY = {
    type(constraints.positive): ("positive",),
    type(constraints.nonnegative): ("positive", "unit", "simplex"),
    type(constraints.unit_interval): ("unit", "simplex"),
    type(constraints.circular): ("circular",),
}
"""The domains of which any entries meet a constraint."""


def _constraint(given: Given) -> Any:
    """A mixture's own `support` comes as the verdict on its value."""
    return (
        constraints.positive if given.name == "support" else constraint_of(given.owner, given.name)
    )


def _invalid(site: Site, given: Given) -> Node:
    """The elements of the site at which an argument fails its constraint."""
    constraint = _constraint(given)

    def fails(value: Any) -> Any:
        value = lax.stop_gradient(value)
        if site.family and constraint is constraints.simplex:
            valid = (value >= 0).all(-1) & (abs(value.sum(-1) - 1) <= SIMPLEX_SLACK)
        else:
            valid = satisfies(constraint, value)
        # NaN shows in the density by itself, and the checks of covariates name it better.
        batch = value.ndim - constraint.event_dim
        valid = valid.all(tuple(range(batch, valid.ndim)))
        valid |= jnp.isnan(value).any(tuple(range(batch, value.ndim)))
        valid = valid.all(tuple(range(len(site.shape) - given.repeated, valid.ndim)))
        valid = valid.reshape(valid.shape + (1,) * given.repeated)
        is_lined_up = all(n in (1, size) for n, size in zip(valid.shape, site.shape, strict=True))
        return ~(valid if is_lined_up else valid.all(keepdims=True))

    return derive(fails, given.value)


def _constrained(site: Site, is_fitted: bool) -> Iterator[Given]:
    used = set(graph.walk(site.log_prob)) if site.role == "factor" else None
    for given in site.given:
        applies = _constraint(given) and (used is None or graph.bare(given.value) in used)
        if applies and bool(graph.variables(given.value, "param")) == is_fitted:
            yield given


def argument_checks(site: Site, elements: Node) -> Iterator[Check]:
    for given in _constrained(site, is_fitted=False):
        invalid = _once(_invalid(site, given))
        bad = at_any_value(derive(jnp.logical_and, invalid, elements))
        kind = given.owner.__name__.removesuffix("Probs").removesuffix("Logits")
        message = (
            "the value is outside the mixture's support, which is that of its first component. "
            "Give the mixture a wider `support=`."
            if given.name == "support"
            else f"the `{given.name}` of its {kind} is invalid. It must meet {_constraint(given)}."
        )
        error = DataError if graph.constants(given.value) else ModelError
        yield Check(site, bad, graph.literal(np.nan), lambda _, text=message: text, error)  # type: ignore[misc]


def _once(verdict: Node) -> Node:
    """Cut to size 1 the axes along which nothing varies, so that `cov[z]` costs K and not N K."""
    for dim in range(len(verdict.shape)):
        cut = one_row(verdict, dim, Axis(Kind.ROWS, ""))
        verdict = verdict if graph.variables(cut, "row") else cut
    return verdict


def poison(site: Site, parameters: Mapping[str, Parameter]) -> Node | None:
    """NaN where the parameters make an argument invalid, and else 0. None if they cannot."""
    invalid = [
        _invalid(site, given)
        for given in _constrained(site, is_fitted=True)
        if not _is_sure(site, given, parameters)
    ]

    def as_nan(*each: Any) -> Any:
        return jnp.where(jnp.stack(jnp.broadcast_arrays(*each)).any(0), jnp.nan, 0.0)

    return derive(as_nan, *invalid) if invalid else None


def invalid_elements(site: Site) -> list[Node]:
    """For each argument but a matrix, whose factorisation shows it, the elements where it fails."""
    givens = (given for is_fitted in (False, True) for given in _constrained(site, is_fitted))
    return [_invalid(site, given) for given in givens if _constraint(given).event_dim < 2]


def _is_sure(site: Site, given: Given, parameters: Mapping[str, Parameter]) -> bool:
    """Whether the argument is valid at any parameters, or its density shows when it is not."""
    constraint, source = core(_constraint(given)), given.value
    while source.op in ("gather", "dynamic_slice", "slice") or source is not graph.bare(source):
        source = source.inputs[0]
    if site.family:  # it takes a logarithm, but of only one triangle of a matrix
        return constraint.event_dim < 2 or source.op == "param"
    ranges = {"exp": "positive", "logistic": "unit"}
    domain = parameters[source.name].domain if source.op == "param" else ranges.get(source.op)
    return domain in _MET_BY.get(type(constraint), ())
