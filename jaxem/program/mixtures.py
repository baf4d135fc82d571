"""The sites that stand for a mixture distribution, given the latent that chooses in it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jaxem.families import family_of
from jaxem.program import describe, supports
from jaxem.program.describe import Peeled, peel
from jaxem.program.sites import Given, Site
from jaxem.support.arrays import promote

KINDS = dist.MixtureSameFamily, dist.MixtureGeneral
"""Matched by exact type, since a subclass may change the density."""

Claim = Callable[..., tuple[Given, ...]]


def mixing_of(mixture: Any) -> Any:
    """A mixture reads only the logits of this distribution, whatever its class."""
    mixing = mixture.mixing_distribution
    return mixing if family_of(mixing) else dist.CategoricalLogits(mixing.logits)


def own_support(mixture: Any, value: Any, ndim: int) -> tuple[Given, ...]:
    """Whether the value is in a general mixture's support, which can be less than its parts'."""
    if (
        type(mixture) is dist.MixtureSameFamily
        or supports.core(mixture.support) is constraints.real
    ):
        return ()
    is_gap = jnp.isnan(value).any(tuple(range(-mixture.event_dim, 0)))
    inside = supports.satisfies(mixture.support, value) | is_gap
    return (Given(owner=type(mixture), name="support", value=promote(inside, ndim)),)


def components(site: Site, mixture: Any, value: Any, choice: Any, claim: Claim) -> Iterator[Site]:
    if type(mixture) is dist.MixtureSameFamily:
        part = peel(mixture.component_distribution)
        pick = _picker(choice, part.joined)
        masks = tuple(pick(mask, 0) for mask in part.masks)
        yield _component(site, replace(part, masks=masks), value, pick, claim)
        return
    for k, component in enumerate(mixture.component_distributions):
        gated = replace(site, masks=(*site.masks, choice == k))
        yield _component(gated, peel(component), value, None, claim)


def _component(site: Site, part: Peeled, value: Any, pick: Any, claim: Claim) -> Site:
    describe.require_support(site.name, part.base)
    inner = part.shape[len(part.shape) - part.joined :]
    ndim = len(site.shape) + len(inner)

    def extend(array: Any) -> Any:
        return array.reshape(array.shape + (1,) * len(inner))

    given: tuple[Given, ...] = ()
    if not family_of(part.base) and pick:
        claimed = claim(part.base, len(site.shape), 1 + len(inner))
        given = tuple(replace(each, repeated=len(inner)) for each in claimed)
    elif not family_of(part.base):
        given = claim(part.base, ndim)
    site = replace(
        site,
        shape=site.shape + inner,
        plates=site.plates + (None,) * len(inner),
        joined=len(inner),
        distribution=type(part.base).__name__,
        given=given,
        masks=(*map(extend, site.masks), *(promote(mask, ndim) for mask in part.masks)),
        scale=jax.tree.map(extend, site.scale),
    )
    return describe.with_density(site, part.base, value, pick)


def _picker(choice: Any, joined: int) -> Callable[[Any, int], Any]:
    def pick(array: Any, event_ndim: int) -> Any:
        after = joined + event_ndim
        array = promote(array, choice.ndim + 1 + after)
        if array.shape[choice.ndim] > 1:
            index = choice.reshape(choice.shape + (1,) * (1 + after))
            array = jnp.take_along_axis(array, index, choice.ndim, mode="promise_in_bounds")
        return array.squeeze(choice.ndim)

    return pick
