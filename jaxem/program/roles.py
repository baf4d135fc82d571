"""Each site's role, settled from its kind, its plates and what reads it.

- A `factor`, or an observed site that reads a parameter or a latent, is likelihood.
- Any other observed site is likelihood in the units' plate, and a fixed parameter outside it.
- A continuous `sample` is a latent for any of the reasons in `_why_latent`, and else a parameter.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, Literal

import jax.numpy as jnp
from numpyro.distributions import constraints

from jaxem.program import graph
from jaxem.program.dependence import multipliers, paths_to
from jaxem.program.factors import all_of
from jaxem.program.graph import Node
from jaxem.program.jaxprs import derive
from jaxem.program.layout import Group, hold_units, lay_out, unit_plates
from jaxem.program.sites import Parameter, Site
from jaxem.program.slopes import without_slope
from jaxem.support.errors import ModelError

Role = Literal["likelihood", "latent", "parameter", "parameter with a prior", "fixed parameter"]


def classify(
    parameters: dict[str, Parameter], sites: list[Site], latents: Collection[str] | None
) -> tuple[list[Site], list[Group], dict[str, Role]]:
    """The priors, the groups of sites that make up the likelihood, and every role by name."""
    priors = [site for site in sites if site.role == "prior"]
    others = [site for site in sites if site.role != "prior"]
    if all(site.role == "latent" for site in others):
        raise ModelError("The model observes nothing. Pass the data to a site as `obs=`.")
    fitted = {site.name for site in others if _is_fitted(site)}
    groups = lay_out([site for site in others if site.name in fitted] or others)
    if fitted and any(site.name not in fitted for site in others):
        plates = {plate for group in _of_units(groups) for plate in unit_plates(group)}
        fixed = {s.name for s in others if s.name not in fitted and plates.isdisjoint(s.plates)}
        groups = lay_out([site for site in others if site.name not in fixed])
        priors += [_as_prior([s for s in others if s.name == name]) for name in sorted(fixed)]
    _refuse_continuous_latents(priors, parameters, groups, latents)
    likelihood = [member.site for group in groups for member in group.members]
    for name in without_slope([(s.arguments, s.log_prob, s.value) for s in likelihood], parameters):
        raise ModelError(
            f"Parameter {name} reaches the likelihood only through comparisons or "
            "rounding, so it has no slope. Make it a finite latent over its possible values."
        )

    roles: dict[str, Role] = dict.fromkeys(parameters, "parameter")
    for prior in priors:
        roles[prior.name] = "parameter with a prior" if prior.name in roles else "fixed parameter"
    for site in likelihood:
        roles[site.name] = "latent" if site.role in ("latent", "label") else "likelihood"
    return priors, groups, roles


def _of_units(groups: list[Group]) -> list[Group]:
    return list(itertools.compress(groups, hold_units(groups)))


def _is_fitted(site: Site) -> bool:
    """Whether it is likelihood wherever it stands. A mixture's own latent does not make it so."""
    reads = graph.variables((site.density, site.value))
    return (
        site.role in ("factor", "label")
        or bool(site.step)
        or (site.role == "latent" and not site.is_choice)
        or any(v.op == "param" or v.name != site.name for v in reads)
    )


def _log_density(site: Site) -> Node:
    """Of a site that reads no parameter, for each of its outer elements. A gap adds nothing."""

    def total(arguments: Any, trials: Any, log_prob: Any, value: Any, mask: Any) -> Any:
        x = jnp.asarray(value, float)
        is_gap = jnp.isnan(x).all(tuple(range(len(site.shape), x.ndim)))
        if site.family:
            log_prob = site.family.log_density(arguments, x, trials)
        log_prob = jnp.where(~is_gap & (True if mask is None else mask), log_prob, 0)
        return log_prob.sum(tuple(range(len(site.shape) - site.joined, len(site.shape))))

    return derive(total, site.arguments, site.trials, site.log_prob, site.value, all_of(site.masks))


def _as_prior(parts: list[Site]) -> Site:
    """A fixed parameter. A mixture comes in parts, whose latent is summed out here."""
    site, log_prob = parts[-1], derive(lambda *each: sum(each), *map(_log_density, parts))
    for choice in graph.variables(log_prob, "latent"):
        values = (
            derive(lambda k=k, z=choice: jnp.full(z.shape, k, z.dtype))
            for k in range(choice.settings["size"])
        )
        cases = [graph.substitute(log_prob, {choice: value}) for value in values]
        log_prob = derive(lambda *each: jnp.logaddexp.reduce(jnp.stack(each)), *cases)
        site = replace(site, family=None, arguments={}, given=(), masks=(), supported=None)
    log_prob = derive(lambda x: x.reshape(x.shape + (1,) * site.joined), log_prob)
    if site.scale:
        log_prob = derive(jnp.multiply, log_prob, site.scale)
    return replace(site, role="prior", log_prob=log_prob)


def _refuse_continuous_latents(
    priors: list[Site],
    parameters: dict[str, Parameter],
    groups: list[Group],
    latents: Collection[str] | None,
) -> None:
    sampled = {prior.name: prior for prior in priors if prior.name in parameters}
    for name in latents or ():
        raise ModelError(
            f"`latents` names {name!r}, but EM here cannot integrate out a continuous latent."
            if name in sampled
            else f"`latents` names {name!r}, but the continuous sites are {list(sampled)}."
        )
    for prior in sampled.values():
        for latent in graph.variables(prior.log_prob, "latent"):
            raise ModelError(
                f"Site {prior.name!r} is continuous, unobserved and depends on the latent "
                f"{latent.name!r}, so it cannot be summed out. Observe it, or integrate it out "
                "by hand."
            )
    for prior in sampled.values() if latents is None else ():
        for reason in _why_latent(prior, parameters[prior.name], groups):
            raise ModelError(
                f"Site {prior.name!r} {reason}. That makes it a continuous latent, which EM here "
                "cannot integrate out, and maximising it would mislead. Use NUTS or SVI; if you "
                "do mean its mode, pass `latents=()` to `EM`."
            )


def _why_latent(prior: Site, parameter: Parameter, groups: list[Group]) -> Iterator[str]:
    own = parameter.value
    paths = {path for group in _of_units(groups) for path in paths_to(prior, group)}
    if "row" in paths:
        yield "has one value for each row or time step"

    arguments = [node for group in groups for m in group.members for node in _arguments(m.site)]
    # The data settle such a spread by themselves, as in a normal-inverse-gamma prior.
    settled = set(graph.variables([node for node in arguments if own not in node.reads]))
    is_effect = "group" in paths or not any(own in node.reads for node in arguments)
    for spread in _spreads(prior):
        if is_effect or spread not in settled:
            yield f"has a fitted spread, {spread.name!r}, as a random effect does"
    is_zero_sum = type(parameter.constraint) is constraints.zero_sum
    if parameter.domain in ("real", "ordered") or is_zero_sum:
        for spread, is_direct in multipliers(arguments, own):
            is_in_design = "design" in paths and is_direct and spread not in settled
            if "group" in paths or is_in_design:
                yield f"has a fitted spread: it is multiplied by {spread.name!r}, as an effect is"


def _arguments(site: Site) -> list[Node]:
    """A `factor` with no distribution in it is its own argument."""
    given = [each.value for each in site.given]
    if site.role == "factor":
        used = set(graph.walk(site.log_prob))
        given = [node for node in given if graph.bare(node) in used]
        return [*given, site.log_prob] if not _covers(given, site.log_prob) else given
    return graph.leaves((given, site.value))


def _covers(given: list[Node], log_prob: Node) -> bool:
    """Whether every parameter reaches a density through these arguments."""
    ends = set(map(graph.bare, given))
    return all(n in ends or n.op != "param" for n in graph.walk(log_prob, ends.__contains__))


def _spreads(prior: Site) -> list[Node]:
    """The parameters that a prior reads as anything but its centre."""
    centres = graph.variables([each.value for each in prior.given if each.name == "loc"])
    others = graph.variables([each.value for each in prior.given if each.name != "loc"])
    reads = (v for v in graph.variables(prior.log_prob, "param") if v is not prior.value)
    return [v for v in reads if v in others or v not in centres]
