"""From a NumPyro distribution to a site's plain description."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jaxem.arrays import float_type, is_traced
from jaxem.errors import DataError, ModelError
from jaxem.families import family_of
from jaxem.families.conjugate import CONJUGATES
from jaxem.program.sites import Domain, Site


@dataclass(frozen=True)
class Peeled:
    """A distribution without its `expand`, `to_event` and `mask` wrappers."""

    base: Any
    shape: tuple[int, ...]
    joined: int
    masks: tuple[Any, ...]
    """Outermost first, each lined up with the last axes of `shape`."""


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
            masks.append((jnp.asarray(distribution._mask), joined))
        distribution = distribution.base_dist
    aligned = tuple(mask.reshape(mask.shape + (1,) * (joined - seen)) for mask, seen in masks)
    return Peeled(distribution, shape[: len(shape) - distribution.event_dim], joined, aligned)


def promote(value: Any, ndim: int) -> Any:
    value = jnp.asarray(value)
    return value.reshape((1,) * (ndim - value.ndim) + value.shape)


def real(value: Any) -> Any:
    return jnp.asarray(value).astype(float_type())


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
        return replace(site, arguments=arguments, trials=trials)
    if isinstance(base, dist.Unit):
        return replace(site, role="factor", value=None, log_prob=place(real(base.log_factor), 0))

    given = jnp.expand_dims(value, ndim - site.joined) if pick else value
    supported, usable = _usable(base, given)
    usable = usable.astype(int) if base.is_discrete else usable
    log_prob = jnp.where(supported, base.log_prob(usable), -jnp.inf)
    try:
        mean = place(real(base.mean), base.event_dim)
    except NotImplementedError:
        mean = None
    return replace(
        site, log_prob=place(real(log_prob), 0), supported=place(supported, 0), mean=mean
    )


def _usable(base: Any, value: Any) -> tuple[Any, Any]:
    """Where a value is in the support, and the value with the rest made safe to differentiate."""
    event = tuple(range(-base.event_dim, 0))
    supported = jnp.isfinite(value).all(event)
    if constraints.is_dependent(base.support):
        return supported, jnp.nan_to_num(value)
    inside = base.support(value)
    supported &= inside.all(tuple(range(base.support.event_dim - base.event_dim, 0)))
    try:
        stand_in = base.support.feasible_like(value)
    except NotImplementedError:
        stand_in = jnp.nan_to_num(value)
    return supported, jnp.where(jnp.expand_dims(supported, event), value, stand_in)


def with_prior(site: Site, base: Any, value: Any) -> Site:
    family, conjugate = family_of(base), CONJUGATES.get(type(base))
    names = conjugate.arguments if conjugate else base.get_args()
    if family is None:
        log_prob = base.log_prob(value)
    else:  # NumPyro's own densities give NaN on the boundary of a simplex
        spelled = {
            k: promote(real(getattr(base, k)), value.ndim - family.event_ndim + n)
            for k, n in family.arguments.items()
        }
        log_prob = family.log_density(spelled, value)
    for mask in site.masks:
        log_prob = jnp.where(mask, log_prob, 0)
    plain = not site.masks and site.scale is None
    return replace(
        site,
        value=value,
        arguments={name: real(getattr(base, name)) for name in names},
        log_prob=log_prob if site.scale is None else log_prob * site.scale,
        conjugate=conjugate if plain else None,
        masks=(),
        scale=None,
    )


def typical_value(base: Any, shape: tuple[int, ...]) -> Any:
    """Where a parameter with a prior starts: the prior's mean, if that is in its support."""
    fallback = real(base.support.feasible_like(jnp.zeros(shape)))
    try:
        mean = jnp.broadcast_to(real(base.mean), shape)
    except NotImplementedError:
        return fallback
    return jnp.where(jnp.isfinite(mean).all() & jnp.all(base.support(mean)), mean, fallback)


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


def domain_of(constraint: Any) -> tuple[Domain, Any]:
    """The kind of a constraint, and the constraint itself where the kind leaves something out."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if constraint is constraints.real or constraint is constraints.circular:
        return "real", None
    if constraint is constraints.softplus_positive:
        return "positive", None
    if isinstance(constraint, constraints.greater_than):
        lower = constraint.lower_bound
        if not is_traced(lower) and not np.any(lower):
            return "positive", None
    if isinstance(constraint, constraints.interval):
        ends = constraint.lower_bound, constraint.upper_bound
        if not is_traced(ends) and np.all(ends[0] == 0) and np.all(ends[1] == 1):
            return "unit", None
        return "interval", tuple(map(real, ends))
    if constraint is constraints.simplex:
        return "simplex", None
    if constraint is constraints.positive_definite:
        return "positive_definite", None
    if isinstance(constraint, type(constraints.lower_cholesky)):
        return "cholesky", None
    return "other", jax.tree.map(real, constraint)
