"""Which sites are priors, and which continuous sites are latents that cannot be summed out."""

from dataclasses import replace

import jax.numpy as jnp

from jaxem.errors import ModelError
from jaxem.program import graph
from jaxem.program.algebra import affine
from jaxem.program.alignment import arrivals
from jaxem.program.graph import Node
from jaxem.program.layout import Group
from jaxem.program.sites import Parameter, Site
from jaxem.tables import Kind


def split_priors(sites: list[Site]) -> tuple[list[Site], list[Site]]:
    """The priors, which count once, and the sites that make up the likelihood."""
    fitted = [s for s in sites if s.role != "prior" and graph.variables((s.density, s.value))]
    plates = [set(site.plates) - {None} for site in fitted]
    read = set(graph.walk([site.density for site in fitted]))

    def is_penalty(site: Site) -> bool:
        alone = site.role == "factor" and not site.shape and not site.step
        others = any(other.role != "factor" or other.shape for other in fitted)
        reads_data = graph.variables(site.density, "latent") or _arguments_behind(site.density)
        return alone and others and not reads_data

    def is_fixed_parameter(site: Site) -> bool:
        """A continuous site that nothing fits is data only if it comes in rows, or goes unread."""
        own, given = set(site.plates) - {None}, _arguments_behind(site.value)
        if given:
            apart = given <= read and all(own.isdisjoint(each) for each in plates)
        else:
            apart = not own or own not in plates
        constant = not graph.variables((site.density, site.value)) and not site.step
        return site.role == "observed" and site.continuous and constant and apart and bool(fitted)

    priors, others = [], []
    for site in sites:
        if site.role == "prior":
            priors.append(site)
        elif not site.masks and (is_penalty(site) or is_fixed_parameter(site)):
            priors.append(_as_prior(site))
        else:
            others.append(site)
    return priors, others


def _arguments_behind(tree: object) -> set[Node]:
    return {n for n in graph.walk(tree) if n.op == "constant" and n.settings["is_argument"]}


def _as_prior(site: Site) -> Site:
    log_prob = site.log_prob
    if site.family:
        value = graph.derive(lambda x: x.astype(float), site.value)
        log_prob = graph.derive(site.family.log_density, site.arguments, value)
    if site.scale:
        log_prob = graph.derive(jnp.multiply, log_prob, site.scale)
    return replace(site, role="prior", log_prob=log_prob, arguments={}, family=None)


def refuse_continuous_latents(
    priors: list[Site], parameters: list[Parameter], groups: list[Group]
) -> None:
    likelihood = [member.site.density for group in groups for member in group.members]
    informed = set(graph.variables(likelihood, "param"))
    for prior in priors:
        latents = graph.variables(prior.log_prob, "latent")
        if latents:
            raise ModelError(
                f"Site {prior.name!r} is continuous, unobserved and depends on the latent "
                f"{latents[0].name!r}, so it cannot be summed out. Observe it, or integrate "
                "it out by hand."
            )
        own = next((p for p in parameters if p.value is prior.value), None)
        if own is None:
            continue
        others = [node for name, node in prior.arguments.items() if name != "loc"]
        centres = set(graph.variables(prior.arguments.get("loc"))) - set(graph.variables(others))
        spreads = prior.log_prob.reads - centres - {prior.value}
        cause = None
        if _is_by_row(prior, groups):
            cause = "has one value for each row or time step"
        elif spreads - informed or _is_rescaled(own, likelihood):
            cause = "has a fitted spread, as a random effect does"
        if cause:
            raise ModelError(
                f"Site {prior.name!r} {cause}. That makes it a continuous latent, which EM here "
                "cannot integrate out, and maximising it would mislead. Use NUTS or SVI, or "
                "declare it with `numpyro.param` if you mean fixed effects."
            )


def _is_by_row(prior: Site, groups: list[Group]) -> bool:
    for member in (member for group in groups for member in group.members):
        site = member.site
        readers = [
            n for n in graph.frontier(site.density, lambda _: True) if prior.value in n.reads
        ]
        for dim, axis in enumerate(member.dims):
            if not readers or axis is None or axis.kind < Kind.TIME:
                continue
            if site.plates[dim] and site.plates[dim] in prior.plates:
                return True
            if any(
                v is prior.value and d is not None for n in readers for v, d in arrivals(n, dim)
            ):
                return True
            if axis.kind == Kind.TIME and _is_scanned(prior.value, site.shape[dim] + 1, readers):
                return True
    return False


def _is_scanned(series: Node, length: int, readers: list[Node]) -> bool:
    cuts = (node for node in graph.walk(readers) if node.op == "slice" and series in node.reads)
    return series.shape[:1] == (length,) and any(cut.shape[0] == length - 1 for cut in cuts)


def _is_rescaled(effect: Parameter, likelihood: object) -> bool:
    """Whether standard effects are multiplied by a fitted spread: the non-centred form."""
    if effect.domain != "real" or effect.value.size == 1:
        return False
    for node in graph.walk(likelihood):
        if node.op in ("mul", "dot_general", "div") and effect.value in node.reads:
            for own, other in (node.inputs, node.inputs[::-1]):
                form, spreads = affine(own, [effect.value]), graph.variables(other, "param")
                # A residual such as x - mean is also divided by a spread, and is no effect.
                shifts = any(
                    n.op in ("add", "sub") and effect.value in n.reads for n in graph.walk(own)
                )
                alone = form and not shifts and graph.variables(own, "param") == [effect.value]
                if alone and spreads and all(s.size < effect.value.size for s in spreads):
                    return True
    return False
