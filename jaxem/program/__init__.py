"""From a NumPyro program to a plain description. Only this package reads handlers and jaxprs."""

import functools
from dataclasses import dataclass

from jaxem.errors import ModelError
from jaxem.program import graph
from jaxem.program.checks import Check
from jaxem.program.covariates import with_safe_covariates
from jaxem.program.factors import Factor, factor_of
from jaxem.program.flags import Settled, settled_conditions, with_conditions
from jaxem.program.graph import Node
from jaxem.program.layout import Group, lay_out
from jaxem.program.priors import refuse_continuous_latents, split_priors
from jaxem.program.read import Constants, Program, may_hold_nan
from jaxem.program.sites import Parameter, Site
from jaxem.program.units import checks_of, sample_size


@dataclass(frozen=True, eq=False)
class Description:
    parameters: dict[str, Parameter]
    priors: list[Site]
    groups: list[Group]
    factors: list[list[Factor]]
    """Those of each group."""
    checks: list[Check]
    sample_sizes: list[Node]


def describe_program(program: Program, constants: Constants) -> Description:
    vectors = (s for s in program.unpack()[1] if s.family and s.family.name == "MultivariateNormal")
    gappy = frozenset(s.name for s in vectors if may_hold_nan(s.value, constants))
    return _describe(program, gappy, settled_conditions(program, constants))


@functools.lru_cache(maxsize=64)
def _describe(program: Program, gappy: frozenset[str], settled: Settled) -> Description:
    parameters, sites = with_conditions(program.unpack(), settled)
    priors, sites = split_priors(sites)
    if all(site.role == "latent" for site in sites):
        raise ModelError("The model observes nothing. Pass the data to a site as `obs=`.")
    for parameter in parameters:
        if graph.variables(
            (
                parameter.declared if parameter.name not in [p.name for p in priors] else (),
                parameter.constraint,
            )
        ):
            raise ModelError(
                f"The constraint or starting value of {parameter.name!r} depends on another site. "
                "Declare an offset with a fixed constraint, and add the other site to it."
            )
    groups = lay_out(sites)
    refuse_continuous_latents(priors, parameters, groups)
    factors = [
        [with_safe_covariates(factor_of(m, group, m.site.name in gappy)) for m in group.members]
        for group in groups
    ]
    return Description(
        parameters={parameter.name: parameter for parameter in parameters},
        priors=priors,
        groups=groups,
        factors=factors,
        checks=[check for pair in zip(groups, factors, strict=True) for check in checks_of(*pair)],
        sample_sizes=[sample_size(group) for group in groups],
    )
