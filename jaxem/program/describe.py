"""From a NumPyro distribution to a site's plain description."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints

from jaxem.families import family_of
from jaxem.families.base import safe_log
from jaxem.families.conjugate import CONJUGATES, WITH_JACOBIAN
from jaxem.program import supports
from jaxem.program.construction import constraint_of, is_plainly_valid
from jaxem.program.jaxprs import VALUES_ONLY
from jaxem.program.sites import Given, Site
from jaxem.support.arrays import promote, real
from jaxem.support.errors import DataError, ModelError

_HAS_LEVELS = dist.CategoricalProbs, dist.CategoricalLogits
_HAS_TWO_LEVELS = dist.BernoulliProbs, dist.BernoulliLogits


@dataclass(frozen=True)
class Peeled:
    """A distribution without its `expand`, `to_event` and `mask` wrappers."""

    base: Any
    shape: tuple[int, ...]
    joined: int
    masks: tuple[Any, ...]
    """Outermost first, each lined up with the last axes of `shape`."""
    is_absent: bool
    """Whether one of the masks is a plain False."""


def peel(distribution: Any) -> Peeled:
    shape, joined, masks = distribution.shape(), 0, []
    while type(distribution) in (
        dist.ExpandedDistribution,
        dist.Independent,
        dist.MaskedDistribution,
    ):
        if isinstance(distribution, dist.Independent):
            joined += distribution.reinterpreted_batch_ndims
        elif isinstance(distribution, dist.MaskedDistribution):
            masks.append((distribution._mask, joined))
        distribution = distribution.base_dist
    aligned = tuple(
        jnp.reshape(mask, jnp.shape(mask) + (1,) * (joined - seen)) for mask, seen in masks
    )
    batch, is_absent = len(shape) - distribution.event_dim, any(m is False for m, _ in masks)
    return Peeled(distribution, shape[:batch], joined, aligned, is_absent)


def require_support(name: str, base: Any) -> None:
    if base.support is None or constraints.is_dependent(base.support):
        raise ModelError(
            f"Site {name!r} has a {type(base).__name__} distribution, which declares no `support`. "
            "Give the class one, such as `support = constraints.real`."
        )


def outline(message: dict[str, Any], peeled: Peeled, role: Any) -> Site:
    """A site's shape, plates, masks and weights."""
    name, value, event = message["name"], message["value"], peeled.base.event_shape
    shape = tuple(message["kwargs"]["sample_shape"]) + peeled.shape
    given = shape if value is None else jnp.shape(value)[: jnp.ndim(value) - len(event)]
    if value is not None and (jnp.shape(value)[len(given) :] != event or not _fits(given, shape)):
        raise DataError(
            f"Site {name!r} observes shape {jnp.shape(value)}, but its distribution and plates "
            f"have shape {shape + event}. Match the plates to the data's axes."
        )
    shape = np.broadcast_shapes(shape, given)
    by_dim = {frame.dim - peeled.joined: frame.name for frame in message["cond_indep_stack"]}
    plates = tuple(by_dim.get(dim) for dim in range(-len(shape), 0))
    batch = range(len(shape) - peeled.joined)
    repeated = (1,) * (len(shape) - len(given)) + given != shape
    if repeated and any(plates[dim] is None and shape[dim] > 1 for dim in batch):
        raise ModelError(
            f"Site {name!r} observes shape {jnp.shape(value)}, which its distribution broadcasts "
            f"to {shape + event}, so values would count many times. Give each axis a plate or "
            "`to_event`, and drop stray axes of size 1."
        )
    scale = message["scale"]
    if scale is not None:
        scale = real(scale).reshape(jnp.shape(scale) + (1,) * peeled.joined)
        if not _fits(scale.shape, shape) or np.broadcast_shapes(scale.shape, shape) != shape:
            raise DataError(
                f"Site {name!r} has shape {shape}, but its weights have shape "
                f"{jnp.shape(message['scale'])}. Give one weight a row."
            )
    return Site(
        name=name,
        role=role,
        shape=shape,
        plates=plates,
        joined=peeled.joined,
        distribution=type(peeled.base).__name__.removesuffix("Probs").removesuffix("Logits"),
        value=None,
        masks=tuple(promote(mask, len(shape)) for mask in peeled.masks),
        scale=None if scale is None else promote(scale, len(shape)),
    )


def _fits(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    return all(
        1 in pair or pair[0] == pair[1] for pair in zip(left[::-1], right[::-1], strict=False)
    )


def with_density(
    site: Site, base: Any, value: Any, pick: Callable[[Any, int], Any] | None = None
) -> Site:
    """Add a site's density. `pick` takes a mixture's component from an array with event axes."""
    ndim, family = len(site.shape), family_of(base)
    value = jnp.broadcast_to(value, site.shape + base.event_shape)
    site = replace(site, value=value, family=family, continuous=not base.is_discrete)

    def place(array: Any, event_ndim: int) -> Any:
        return promote(pick(array, event_ndim) if pick else array, ndim + event_ndim)

    if family is not None:
        arguments = {k: place(real(getattr(base, k)), n) for k, n in family.arguments.items()}
        if family.event_ndim and "loc" in arguments:
            loc = arguments["loc"]
            arguments["loc"] = jnp.broadcast_to(loc, loc.shape[:-1] + base.event_shape)
        trials = place(real(base.total_count), 0) if family.has_trials else None
        spelled = arguments | ({"total_count": trials} if family.has_trials else {})
        given = tuple(
            Given(owner=type(base), name=name, value=array)
            for name, array in spelled.items()
            if not (c := constraint_of(type(base), name))
            or not is_plainly_valid(c, getattr(base, name))
        )
        return replace(site, arguments=arguments, trials=trials, given=given)
    if type(base) is dist.Unit:
        return replace(site, role="factor", value=None, log_prob=place(real(base.log_factor), 0))

    at = jnp.expand_dims(value, ndim - site.joined) if pick else value
    if type(base) is dist.IntervalCensoredDistribution:
        base, at = supports.with_open_ends(base, at)
        site = replace(site, value=_finite_ends(value))
    supported, usable = _usable(base, at)
    log_prob = jnp.where(supported, base.log_prob(usable), -jnp.inf)
    site = replace(site, log_prob=place(real(log_prob), 0), supported=place(supported, 0))
    if isinstance(base, _HAS_LEVELS + _HAS_TWO_LEVELS):
        return replace(site, levels=levels_of(site.name, base)[1])
    try:
        mean = _mean(base)
    except NotImplementedError:
        return site
    return (
        site if supports.inherits(base, "mean") else replace(site, mean=place(mean, base.event_dim))
    )


def _mean(base: Any) -> Any:
    with jax.named_scope(VALUES_ONLY):
        return real(base.mean)


def _finite_ends(ends: Any) -> Any:
    """An interval with its other end in place of an open one, for what sees only its place."""
    ends = jnp.where(jnp.isfinite(ends), ends, ends[..., ::-1])
    return jnp.where(jnp.isfinite(ends), ends, jnp.nan)


def _usable(base: Any, value: Any) -> tuple[Any, Any]:
    """Where a value is in the support, and the value with the rest made safe to differentiate."""
    event, support = tuple(range(-base.event_dim, 0)), supports.true_support(base)
    value = supports.without_rounding(value, support)
    if isinstance(base, dist.IntervalCensoredDistribution):
        supported = base._validate_sample(value)  # its `support` is that of one end
    else:
        inside = base.support(value)
        inside = inside.all(tuple(range(base.support.event_dim - base.event_dim, 0)))
        supported = inside & jnp.isfinite(value).all(event)
    if isinstance(support, supports.Image):
        supported &= support(value)
    try:
        stand_in = support.feasible_like(value)
    except NotImplementedError:
        stand_in = jnp.nan_to_num(value)
    usable = jnp.where(jnp.expand_dims(supported, event), value, stand_in)
    return supported, usable.astype(int) if base.is_discrete else usable


def with_prior(site: Site, peeled: Peeled, value: Any, jacobian: bool) -> Site:
    """With `jacobian`, the density is that of the unconstrained value."""
    base, family = peeled.base, family_of(peeled.base)
    if peeled.is_absent:
        log_prob = jnp.zeros(site.shape)
    elif family is None:
        log_prob = base.log_prob(value)
    else:  # NumPyro's own densities give NaN on the boundary of a simplex
        spelled = {
            k: promote(real(getattr(base, k)), value.ndim - family.event_ndim + n)
            for k, n in family.arguments.items()
        }
        log_prob = family.log_density(spelled, value)
    for mask in site.masks:
        log_prob = jnp.where(mask, log_prob, 0)
    log_prob = log_prob if site.scale is None else log_prob * site.scale
    conjugate = CONJUGATES.get(type(base)) if not site.masks and site.scale is None else None
    if jacobian:
        log_prob = log_prob + _log_jacobian(site, base.support, value)
        base = WITH_JACOBIAN[type(base)](base) if type(base) in WITH_JACOBIAN else None
        conjugate = conjugate and CONJUGATES.get(type(base))
    names = conjugate.arguments if conjugate else ()
    return replace(
        site,
        value=value,
        arguments={name: real(getattr(base, name)) for name in names},
        log_prob=log_prob,
        conjugate=conjugate,
        scale=None,
    )


def _log_jacobian(site: Site, support: Any, value: Any) -> Any:
    if supports.core(support) is constraints.simplex:
        terms = safe_log(value)  # NumPyro's inverse clips small probabilities
    else:
        try:
            transform = biject_to(support)
        except NotImplementedError:
            raise ModelError(
                f"Site {site.name!r} has no unconstrained space in NumPyro. Leave `jacobian` out."
            ) from None
        terms = transform.log_abs_det_jacobian(transform.inv(value), value)
    return terms.sum(tuple(range(len(site.shape), terms.ndim)))


def typical_value(base: Any, support: Any, shape: tuple[int, ...]) -> Any:
    """Where a parameter with a prior starts: the prior's mean, if that is in its support."""
    fallback = real(support.feasible_like(jnp.zeros(shape)))
    try:
        mean = jnp.broadcast_to(_mean(base), shape)
    except NotImplementedError:
        return fallback
    return jnp.where(jnp.isfinite(mean).all() & jnp.all(support(mean)), mean, fallback)


def levels_of(name: str, base: Any) -> tuple[int, int]:
    """The lowest value of a finite latent, and how many values it takes."""
    support = base.support
    if support is constraints.boolean:
        return 0, 2
    if not isinstance(support, constraints.integer_interval) or base.event_dim:
        raise ModelError(
            f"Site {name!r} is a {type(base).__name__} latent, whose values cannot be listed. "
            "Use a finite scalar distribution, such as a Categorical over a truncated range."
        )
    low, high = (np.asarray(bound) for bound in (support.lower_bound, support.upper_bound))
    return int(low.min()), int(high.max() - low.min()) + 1
