"""From a NumPyro program to a plain description. Only this package reads handlers and jaxprs."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp

from jaxem.program import graph
from jaxem.program.arguments import argument_checks, poison
from jaxem.program.checks import Check, covariate_checks, unmasked, value_checks
from jaxem.program.covariates import with_safe_covariates
from jaxem.program.factors import Factor, factor_of, is_gated
from jaxem.program.flags import Settled, settled_conditions, with_conditions
from jaxem.program.gaps import Gaps, gaps_in
from jaxem.program.graph import Node
from jaxem.program.indices import index_checks
from jaxem.program.jaxprs import derive
from jaxem.program.layout import Group, Placed, hold_units
from jaxem.program.masks import exposed, mask_checks
from jaxem.program.read import Constants, Program
from jaxem.program.roles import Role, classify
from jaxem.program.sites import Parameter, Site
from jaxem.program.units import sample_size, unit_checks
from jaxem.support.errors import ModelError


@dataclass(frozen=True, eq=False)
class Description:
    parameters: dict[str, Parameter]
    priors: list[Site]
    roles: dict[str, Role]
    groups: list[Group]
    resampled: list[bool]
    """For each group, whether it is in the units' plate and not a term that stands beside it."""
    factors: list[list[Factor]]
    """Those of each group."""
    checks: list[Check]
    sample_sizes: list[Node]


def describe_program(program: Program, constants: Constants) -> Description:
    gaps = tuple(gaps_in(site, constants) for site in program.unpack()[1])
    return _describe(program, gaps, settled_conditions(program, constants))


@functools.lru_cache(maxsize=64)
def _describe(program: Program, gaps: tuple[Gaps, ...], settled: Settled) -> Description:
    declared, sites = with_conditions(program.unpack(), settled)
    parameters = {parameter.name: parameter for parameter in declared}
    priors, groups, roles = classify(parameters, sites, program.latents)
    for name, parameter in parameters.items():
        start = parameter.declared if roles[name] == "parameter" else None
        if graph.variables((start, parameter.constraint)):
            raise ModelError(
                f"The constraint or starting value of {name!r} depends on another site. "
                "Declare an offset with a fixed constraint, and add the other site to it."
            )
    read = {member: exposed(group, member) for group in groups for member in group.members}

    def factor(member: Placed, group: Group) -> Factor:
        own = [each for s, each in zip(sites, gaps, strict=True) if s.name == member.site.name]
        most, nan = max(each.most for each in own), poison(member.site, parameters)
        found = with_safe_covariates(factor_of(member, group, most, nan, read[member]))
        is_whole = all(each.is_complete for each in own) and not is_gated(member.site)
        return replace(found, is_complete=is_whole)

    def with_poison(prior: Site) -> Site:
        nan = poison(prior, parameters)
        return replace(prior, log_prob=derive(jnp.add, prior.log_prob, nan)) if nan else prior

    factors = [[factor(member, group) for member in group.members] for group in groups]
    in_units = hold_units(groups)
    return Description(
        parameters=parameters,
        priors=list(map(with_poison, priors)),
        roles=roles,
        groups=groups,
        resampled=in_units,
        factors=factors,
        checks=list(_checks(priors, groups, factors, read)),
        sample_sizes=list(map(sample_size, groups, in_units)),
    )


def _checks(
    priors: list[Site],
    groups: list[Group],
    factors: list[list[Factor]],
    read: dict[Placed, Node | None],
) -> Iterator[Check]:
    """In the order in which a failure best names its cause."""
    for group, own in zip(groups, factors, strict=True):
        sites = [member.site for member in group.members]
        yield from unit_checks(group)
        for site in sites:
            yield from _site_checks(site)
        yield from (each for factor in own for each in covariate_checks(factor, sites))
        yield from (each for m in group.members for each in mask_checks(group, m, read[m]))
    for prior in priors:
        yield from _site_checks(prior)


def _site_checks(site: Site) -> Iterator[Check]:
    yield from argument_checks(site, unmasked(site))
    yield from value_checks(site)
    yield from index_checks(site, unmasked(site))
