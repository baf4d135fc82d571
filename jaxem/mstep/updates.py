"""Choose each parameter's update: the first that applies, from cheapest to most general."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from jaxem.families.gaussian import Gaussian
from jaxem.mstep.rules import RULES, Link
from jaxem.mstep.selection import ZERO, Argument, Selection
from jaxem.program import Description
from jaxem.program.sites import Domain, Parameter, Site
from jaxem.support.thresholds import MOST_NEWTON
from jaxem.terms.base import Term

Method = Literal["closed form", "least squares", "statistics", "rows", "gradient", "unused"]


@dataclass(frozen=True, eq=False)
class Use:
    """A term's argument that selects a parameter: for each cell, which of its events, or -1."""

    term: Term
    quantity: str
    link: Link
    index: np.ndarray


@dataclass(frozen=True, eq=False)
class Update:
    """How one parameter is updated, and why."""

    method: Method
    reason: str
    domain: Domain
    uses: list[Use] = field(default_factory=list)
    prior: Site | None = None

    @property
    def closed_form(self) -> bool:
        return self.method in ("closed form", "least squares")


class Groups(NamedTuple):
    """The names of the parameters, by how the M-step treats them."""

    means: list[str]
    least_squares: list[str]
    ratios: list[str]
    on_statistics: list[str]
    on_rows: list[str]
    by_gradient: list[str]
    """Too many for Newton's method: the M-step gives their gradient, and the steering a move."""

    @staticmethod
    def of(updates: dict[str, Update]) -> "Groups":
        closed, least_squares, on_statistics, on_rows, by_gradient = (
            [name for name, update in updates.items() if update.method == method]
            for method in ("closed form", "least squares", "statistics", "rows", "gradient")
        )
        means = [name for name in closed if updates[name].uses[0].quantity.startswith("mean")]
        ratios = [name for name in closed if name not in means]
        return Groups(means, least_squares, ratios, on_statistics, on_rows, by_gradient)

    @property
    def numerical(self) -> list[str]:
        return self.least_squares + self.on_statistics + self.checked

    @property
    def checked(self) -> list[str]:
        """Those whose step can overshoot, as only the next pass shows."""
        return self.on_rows + self.by_gradient


class _NoClosedFormError(Exception):
    """Its argument says why."""


def choose_updates(
    description: Description,
    terms: Sequence[Term],
    arguments: Sequence[Argument],
    selections: Sequence[Selection | None],
) -> dict[str, Update]:
    updates = {}
    for name, parameter in description.parameters.items():
        reading = [
            pair
            for pair in zip(arguments, selections, strict=True)
            if parameter.value in pair[0].reads
        ]
        priors = [prior for prior in description.priors if parameter.value in prior.log_prob.reads]
        by_row = [
            term.site for term in terms if term.factor.kind == "rows" and name in term.parameters
        ]
        if by_row:
            cause = (
                "has arguments that vary by row"
                if by_row[0].family
                else "has no fixed set of statistics"
            )
            updates[name] = Update(
                "rows", f"the density of {by_row[0].name!r} {cause}", parameter.domain
            )
        elif not reading and not priors:
            updates[name] = Update("unused", "no site reads it", parameter.domain)
        else:
            try:
                updates[name] = _closed_form(parameter, reading, priors)
            except _NoClosedFormError as failure:
                quadratic = _is_quadratic(parameter, [argument for argument, _ in reading], priors)
                method: Method = "least squares" if quadratic else "statistics"
                updates[name] = Update(method, str(failure), parameter.domain)
    wide = {name for term in terms if term.factor.is_wide for name in term.parameters}
    return _within_newtons_reach(description, updates, wide)


def _within_newtons_reach(
    description: Description, updates: dict[str, Update], wide: set[str]
) -> dict[str, Update]:
    for method in ("least squares", "statistics", "rows"):
        names = {name for name, update in updates.items() if update.method == method} - wide
        if sum(description.parameters[name].value.size for name in names) > MOST_NEWTON:
            wide = wide | names
    return {n: replace(u, method="gradient") if n in wide else u for n, u in updates.items()}


def _closed_form(
    parameter: Parameter, reading: list[tuple[Argument, Selection | None]], priors: list[Site]
) -> Update:
    uses = [_use(parameter, *pair) for pair in reading]
    kinds = {(use.quantity, use.link) for use in uses}
    if len(kinds) != 1:
        raise _NoClosedFormError(
            "its sites use it in different roles" if uses else "only priors read it"
        )
    ((quantity, link),) = kinds
    domains = RULES[quantity].domains(link)
    if parameter.domain not in domains:
        raise _NoClosedFormError(f"its constraint is narrower than that of a {quantity}")
    for prior in priors:
        own = prior.value is parameter.value
        if not (own and prior.conjugate and (quantity, link) in prior.conjugate.pseudo_data):
            raise _NoClosedFormError(
                f"the {prior.distribution} density at {prior.name!r} is not conjugate"
            )
    return Update(
        "closed form", RULES[quantity].reason, domains[0], uses, priors[0] if priors else None
    )


def _use(parameter: Parameter, argument: Argument, selection: Selection | None) -> Use:
    term, name, family = argument.term, argument.name, argument.term.site.family
    assert family is not None
    where = f"the `{'loc' if name == 'local' else name}` of {term.site.name!r}"
    if selection is None or argument.form is None:
        raise _NoClosedFormError(f"{where} is a function of it, not just some of its entries")
    power = argument.form.powers[parameter.value]
    own = selection.index - argument.offsets[parameter.value]
    own = np.where((own >= 0) & (own < parameter.value.size) & (selection.index >= 0), own, -1)

    quantity = family.quantity
    if isinstance(family, Gaussian) and name == "loc":
        quantity = "mean vector" if family.event_ndim else "mean"
    elif isinstance(family, Gaussian):
        exponent = {"covariance_matrix": 1, "precision_matrix": -1}.get(name, 0.5) / power
        if not family.event_ndim:
            return Use(term, "variance", exponent, own)
        touched = (own >= 0).any((-2, -1))
        off_diagonal = selection.index[touched][:, ~np.eye(own.shape[-1], dtype=bool)]
        if (off_diagonal == ZERO).all() and parameter.domain not in (
            "positive_definite",
            "cholesky",
        ):
            return Use(term, "variance", exponent, np.diagonal(own, axis1=-2, axis2=-1))
        quantity = "covariance"
    if quantity is None:
        raise _NoClosedFormError(f"a {family.name} has no closed-form maximum")
    if quantity == "rate":
        return Use(term, quantity, 1 / power, own)
    if power != 1:
        raise _NoClosedFormError(f"{where} is a power of it")
    index = _whole_events(
        own, parameter.value.shape, RULES[quantity].event_ndim, name == "scale_tril"
    )
    if index is None:
        raise _NoClosedFormError(f"{where} does not take its vectors or matrices whole")
    return Use(term, quantity, 1 if name == "loc" else name, index)


def _whole_events(
    own: np.ndarray, shape: tuple[int, ...], ndim: int, lower: bool
) -> np.ndarray | None:
    """For each cell, which whole vector or matrix of the parameter it reads; None if it mixes."""
    event = own.shape[own.ndim - ndim :]
    if len(shape) < ndim or shape[len(shape) - ndim :] != event:
        return None
    size = math.prod(event)
    flat = own.reshape(*own.shape[: own.ndim - ndim], size)
    index = np.where(flat[..., 0] < 0, -1, flat[..., 0] // size)
    expected = np.where(index[..., None] < 0, -1, index[..., None] * size + np.arange(size))
    matters = np.tri(event[-1], dtype=bool).ravel() if lower else slice(None)
    return index if (flat == expected)[..., matters].all() else None


def _is_quadratic(parameter: Parameter, arguments: list[Argument], priors: list[Site]) -> bool:
    """Whether the parameter enters only affinely, and only in the means of normals."""
    in_means = all(
        isinstance(a.term.site.family, Gaussian)
        and a.name in ("loc", "local")
        and a.form is not None
        for a in arguments
    )
    normal_priors = all(
        prior.value is parameter.value and prior.distribution in ("Normal", "MultivariateNormal")
        for prior in priors
    )
    return parameter.domain == "real" and bool(arguments) and in_means and normal_priors
