"""Where a distribution's values lie, and what kind of set a constraint is."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints, transforms

from jaxem.program.sites import Domain
from jaxem.support import linalg
from jaxem.support.arrays import float_type, is_traced, real
from jaxem.support.errors import ModelError
from jaxem.support.thresholds import SYMMETRY_SLACK


class Image(constraints.Constraint):
    """Where transforms take a constraint. NumPyro declares only the last one's codomain."""

    def __init__(self, source: Any, steps: list[Any]) -> None:
        self.source, self.steps = source, steps

    def __call__(self, value: Any) -> Any:
        return self.source(transforms.ComposeTransform(self.steps).inv(value))

    def feasible_like(self, prototype: Any) -> Any:
        transform = transforms.ComposeTransform(self.steps)
        inner = jnp.zeros(transform.inverse_shape(jnp.shape(prototype)))
        return transform(self.source.feasible_like(inner))

    def tree_flatten(self) -> Any:
        return (self.source, self.steps), (("source", "steps"), {})


def bijection(constraint: Any) -> Any:
    """The transform from unconstrained values onto a constraint."""
    if isinstance(constraint, Image):
        return transforms.ComposeTransform([biject_to(constraint.source), *constraint.steps])
    return biject_to(constraint)


def core(constraint: Any) -> Any:
    """A constraint without the axes that `to_event` gave it."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def inherits(distribution: Any, attribute: str) -> bool:
    """Whether an attribute comes from a parent whose density the distribution has replaced."""
    lineage = [vars(each) for each in type(distribution).__mro__]
    first = next(each for each in lineage if attribute in each or "log_prob" in each)
    return attribute not in first


def true_support(distribution: Any) -> Any:
    """The set outside which a distribution's density is 0."""
    kind, plain = type(distribution), dist.TransformedDistribution
    if kind.support is not plain.support or kind.log_prob is not plain.log_prob:
        return distribution.support
    source, steps = distribution.base_dist.support, distribution.transforms
    entering = map(core, [source, *(step.codomain for step in steps[:-1])])
    is_narrower = any(
        inner is not constraints.real and inner is not core(step.domain)
        for inner, step in zip(entering, steps, strict=True)
    )
    return Image(source, steps) if is_narrower else distribution.support


def satisfies(constraint: Any, value: Any) -> Any:
    """NumPyro's verdict, in the value's own precision or in float32, which is NumPyro's default."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return constraint(value)
    if constraint is constraints.positive_definite and is_traced(value):
        # NumPyro takes eigenvalues, which are slow in batches and can hang; see `linalg`.
        size = abs(value).max((-2, -1), keepdims=True)
        is_symmetric = (abs(value - value.mT) <= SYMMETRY_SLACK * size).all((-2, -1))
        return is_symmetric & (linalg.cholesky(value)[..., -1, -1] > 0)
    with np.errstate(over="ignore"):
        return constraint(value) | constraint(value.astype(np.float32))


def _unit_rows(value: Any, _: Any) -> Any:
    return value / jnp.linalg.norm(value, axis=-1, keepdims=True)


def _centred(value: Any, constraint: Any) -> Any:
    for axis in range(-constraint.event_dim, 0):
        value = value - value.mean(axis, keepdims=True)
    return value


_PROJECTIONS: dict[type, Callable[[Any, Any], Any]] = {
    type(constraints.sphere): _unit_rows,
    type(constraints.corr_cholesky): _unit_rows,
    type(constraints.simplex): lambda x, _: x / x.sum(-1, keepdims=True),
    type(constraints.l1_ball): lambda x, _: x / abs(x).sum(-1, keepdims=True),
    type(constraints.circular): lambda x, _: jnp.clip(x, -np.pi, np.pi),
    constraints.zero_sum: _centred,
}


def without_rounding(value: Any, support: Any) -> Any:
    """Values that float32's rounding has put just off a thin support, back on it."""
    support = core(support)
    if type(support) not in _PROJECTIONS:
        return value
    value = real(value)
    is_near = satisfies(support, value) & ~support(value)
    is_near = jnp.expand_dims(is_near, tuple(range(-support.event_dim, 0)))
    return jnp.where(is_near, _PROJECTIONS[type(support)](value, support), value)


def with_open_ends(censored: Any, ends: Any) -> tuple[Any, Any]:
    """An interval-censored distribution and its data, with each open end marked and made finite."""
    left, right = censored.left_censored, censored.right_censored

    def closed(ends: Any) -> Any:
        low = jnp.where(left & ~right, ends[..., 1], ends[..., 0])
        high = jnp.where(right & ~left, ends[..., 0], ends[..., 1])
        return jnp.stack([low, high], -1)

    ends, is_plain = closed(ends), ~left & ~right
    left |= is_plain & jnp.isneginf(ends[..., 0])
    right |= is_plain & jnp.isposinf(ends[..., 1])
    return dist.IntervalCensoredDistribution(censored.base_dist, left, right), closed(ends)


_NAMED: dict[type, Domain] = {
    type(constraints.real): "real",
    type(constraints.circular): "circular",
    type(constraints.sphere): "sphere",
    type(constraints.positive): "positive",
    type(constraints.nonnegative): "positive",
    type(constraints.softplus_positive): "positive",
    type(constraints.ordered_vector): "ordered",
    type(constraints.positive_ordered_vector): "positive_ordered",
    type(constraints.unit_interval): "unit",
    type(constraints.simplex): "simplex",
    type(constraints.positive_definite): "positive_definite",
    type(constraints.lower_cholesky): "cholesky",
    type(constraints.softplus_lower_cholesky): "cholesky",
    type(constraints.scaled_unit_lower_cholesky): "cholesky",
}


def domain_of(name: str, constraint: Any) -> tuple[Domain, Any]:
    """The kind of a parameter's constraint, and whatever the kind leaves out."""
    constraint = core(constraint)
    kind = type(constraint)
    if kind in _NAMED:
        return _NAMED[kind], None
    if kind in (constraints.greater_than, constraints.greater_than_eq):
        if _is_always(constraint.lower_bound, 0):
            return "positive", None
        return "half_line", (real(constraint.lower_bound), real(1))
    if kind in (constraints.less_than, constraints.less_than_eq):
        return "half_line", (real(constraint.upper_bound), real(-1))
    if kind in (constraints.interval, constraints.open_interval):
        low, high = constraint.lower_bound, constraint.upper_bound
        if kind is constraints.interval and _is_always(low, 0) and _is_always(high, 1):
            return "unit", None
        low, high = real(low), real(high)
        if kind is constraints.open_interval:
            margin = np.finfo(float_type()).eps * jnp.maximum(abs(low), abs(high))
            low, high = low + margin, high - margin
        return "interval", (low, high)
    try:
        if constraint is not constraints.complex:
            bijection(constraint)
            return "other", jax.tree.map(real, constraint)
    except NotImplementedError:
        pass
    raise ModelError(
        f"Site {name!r} has the constraint {constraint}, which is no smooth image of real numbers. "
        "Build the value from a parameter that is; for whole numbers, use a finite latent."
    )


def _is_always(bound: Any, value: float) -> bool:
    return not is_traced(bound) and bool(np.all(np.asarray(bound) == value))
