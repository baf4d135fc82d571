"""The handler that runs a model with markers in place of its parameters and latents."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.flatten_util import ravel_pytree
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from jaxem.families import family_of
from jaxem.program import describe, mixtures, supports
from jaxem.program.construction import Constructions
from jaxem.program.describe import Peeled, peel
from jaxem.program.jaxprs import marker
from jaxem.program.sites import Given, Parameter, Site, Step, origin_of
from jaxem.support.arrays import clean, float_type, indexable, is_traced, real
from jaxem.support.errors import ModelError

Message = dict[str, Any]

UNSEEDED = "jaxem: a key that the model was not given"
"""Tags the keys that are handed out for starting values."""


@dataclass
class Reading:
    """What the recorders of one run of a model share. Sites go by their `origin`."""

    jacobian: bool
    keeps_distributions: bool
    labels: frozenset[str]
    """Observed discrete sites that have gaps and are read. They become latents with evidence."""
    indices: frozenset[str]
    """Observed discrete sites that are given as floats, but used as indices."""
    floats: set[str] = field(default_factory=set)
    """The sites that could be such."""
    keys: int = 0
    constructions: Constructions = field(default_factory=Constructions)


class Recorder(Messenger):
    """Collects a model's parameters and sites. `anchor` is any tracer of the current trace."""

    def __init__(self, anchor: Any, reading: Reading, step: Step = "", scan: int = 0) -> None:
        super().__init__()
        self.anchor, self.reading, self.step, self.scan = anchor, reading, step, scan
        self.parameters: dict[str, Parameter] = {}
        self.sites: list[Site] = []
        self.has_modules = False
        self._last: Message | None = None
        self._joined: tuple[str, Any] | None = None

    def process_message(self, msg: Message) -> None:
        msg["stop"] = True
        kind = msg["type"]
        if kind == "deterministic" and self._joined:
            msg["value"], self._joined = self._joined[1], None
        elif self._joined:
            name = self._joined[0]
            raise ModelError(
                f"Sites '{name}_observed' and '{name}_unobserved' have the names that `obs_mask` "
                "gives. Use `obs_mask`, or rename one of them."
            )
        elif kind == "param" and msg["value"] is None:
            msg["value"] = self._param(msg)
        elif kind == "param":
            msg["value"] = jax.tree.map(indexable, msg["value"])
        elif kind == "sample":
            msg["value"], self._last = self._sample(msg), msg
        elif kind == "prng_key" and msg["kwargs"]["rng_key"] is None:
            self.reading.keys += 1
            count = checkpoint_name(self._traced(np.uint32(self.reading.keys)), UNSEEDED)
            msg["value"] = jax.random.fold_in(jax.random.key(0), count)
        elif kind == "plate" and (msg["value"] is None or len(msg["value"]) != msg["args"][0]):
            raise ModelError(
                f"Plate {msg['name']!r} has a `subsample_size`, but EM needs every row. Remove "
                "it; `run_batches` fits data that is too large for memory."
            )
        elif kind == "control_flow":
            self.control_flow(msg)

    def control_flow(self, msg: Message) -> None:
        raise ModelError("A `scan` or `cond` inside a `scan` is not supported. Use one `scan`.")

    def mark(self, op: str, name: str, shape: tuple[int, ...], **settings: Any) -> Any:
        dtype = float_type() if op == "param" else jax.dtypes.canonicalize_dtype(int)
        return marker.bind(self.anchor, op=op, name=name, shape=shape, dtype=dtype, **settings)

    def _traced(self, value: Any) -> Any:
        """The value as part of the trace, even while the model runs on data that is at hand."""
        return value if is_traced(value) else lax.optimization_barrier((value, self.anchor))[0]

    def _param(self, msg: Message) -> Any:
        declared = msg["fn"](*msg["args"], **msg["kwargs"])
        name, constraint = msg["name"], msg["kwargs"].get("constraint", constraints.real)
        if declared is None and name not in self.parameters:
            self.has_modules = True  # this is how a module asks whether its weights exist yet
            return None
        if name not in self.parameters:
            self._declare(name, declared, constraint)
        return unflatten(self.parameters[name].structure, self.parameters[name].value)

    def _declare(self, name: str, declared: Any, constraint: Any) -> Any:
        if self.step:
            raise ModelError(
                f"Site {name!r} is a parameter or a continuous latent inside a `scan`. Declare a "
                "parameter before the `scan`; a continuous latent cannot be summed out."
            )
        leaves, tree = jax.tree.flatten(declared)
        structure = None
        if not jax.tree_util.treedef_is_leaf(tree):
            structure = tree, tuple(map(jnp.shape, leaves))
            declared = ravel_pytree(declared)[0]
        domain, bounds = supports.domain_of(name, constraint)
        value = self.mark("param", name, jnp.shape(declared))
        self.parameters[name] = Parameter(
            name=name,
            domain=domain,
            structure=structure,
            value=value,
            declared=real(declared),
            constraint=bounds,
        )
        return value

    def _outline(self, msg: Message, peeled: Peeled, role: str) -> Site:
        site = describe.outline(msg, peeled, role)
        if role == "prior" or not (family_of(peeled.base) or type(peeled.base) in mixtures.KINDS):
            site = replace(site, given=self._claim(peeled.base, len(site.shape)))
        return replace(site, origin=origin_of(site.name, self.scan))

    def _claim(self, distribution: Any, ndim: int, summed: int = 0) -> tuple[Given, ...]:
        return tuple(self.reading.constructions.claim(distribution, ndim, summed))

    def _sample(self, msg: Message) -> Any:
        name, peeled = msg["name"], peel(msg["fn"])
        if any(site.name == name for site in self.sites):
            raise ModelError(f"Site {name!r} is sampled twice. Give each site its own name.")
        describe.require_support(name, peeled.base)
        unclaimed = self.reading.constructions.unclaimed
        loose = [each for each in unclaimed.values() if peel(each).base is not peeled.base]
        try:
            if type(peeled.base) is dist.Unit:
                return self._factor(msg, peeled, loose)
            if msg["value"] is not None:
                msg["value"] = jnp.asarray(clean(msg["value"]))
                return self._observe(msg, peeled, msg.get("dtype", msg["value"].dtype))
            if self._last and self._is_second_half(self._last, msg):
                return self._join_halves(self._last, peeled)
            if peeled.base.is_discrete:
                return self._latent(self._outline(msg, peeled, "latent"), peeled.base)
            return self._prior(self._outline(msg, peeled, "prior"), peeled)
        finally:
            if type(peeled.base) is not dist.Unit:
                self.reading.constructions.unclaimed = {}

    def _factor(self, msg: Message, peeled: Peeled, distributions: list[Any]) -> Any:
        """It takes the arguments of the distributions built since the last other site."""
        site = describe.outline(msg, peeled, "factor")
        given = (g for each in distributions for g in self._claim(each, len(site.shape)))
        self.sites.append(describe.with_density(replace(site, given=tuple(given)), peeled.base, 0))
        return msg["value"]

    def _prior(self, site: Site, peeled: Peeled) -> Any:
        base, support = peeled.base, supports.true_support(peeled.base)
        if isinstance(base, dist.Delta):
            raise ModelError(
                f"Site {site.name!r} is an unobserved Delta, which has no slope to follow. "
                "Use `numpyro.deterministic`."
            )
        start = describe.typical_value(base, support, site.shape + base.event_shape)
        value = self._declare(site.name, start, support)
        self.sites.append(describe.with_prior(site, peeled, value, self.reading.jacobian))
        return value

    @staticmethod
    def _is_second_half(first: Message, second: Message) -> bool:
        """`obs_mask` sends a site as two halves with opposite masks, then asks for its value."""
        whole, _, half = second["name"].rpartition("_")
        is_named = half == "unobserved" and first["name"] == f"{whole}_observed"
        return is_named and peel(first["fn"]).base is peel(second["fn"]).base

    def _join_halves(self, first: Message, other: Peeled) -> Any:
        self.sites = [site for site in self.sites if site.name != first["name"]]
        name, peeled, value = first["name"].rpartition("_")[0], peel(first["fn"]), first["given"]
        seen, unseen = (
            jnp.stack(jnp.broadcast_arrays(True, *half.masks)).all(0) for half in (peeled, other)
        )
        known = jnp.expand_dims(seen, tuple(range(-peeled.base.event_dim, 0)))
        joined = first | {"name": name, "value": jnp.where(known, real(value), jnp.nan)}
        peeled = replace(peeled, masks=(seen | unseen,))
        self._joined = name, self._observe(joined, peeled, jnp.result_type(value, int))
        return value

    def _latent(self, site: Site, base: Any) -> Any:
        low, size = describe.levels_of(site.name, base)
        site = replace(site, base=base if self.reading.keeps_distributions else None)
        place = {"step": self.step, "scan": self.scan}
        value = self.mark("latent", site.name, site.shape, low=low, size=size, **place)
        self.sites.append(describe.with_density(replace(site, role="latent"), base, value))
        return value

    def _observe(self, msg: Message, peeled: Peeled, dtype: Any) -> Any:
        """`dtype` is the data's, before any gaps made floats of them."""
        site, base = self._outline(msg, peeled, "observed"), peeled.base
        value = msg["given"] = msg["value"]
        is_coded = jnp.issubdtype(value.dtype, jnp.floating) and _is_finite_scalar(base)
        if is_coded:
            self.reading.floats.add(site.origin)
            dtype = int if site.origin in self.reading.indices else dtype
        kept = base if self.reading.keeps_distributions else None
        site = replace(site, read_as=np.dtype(dtype), base=kept)
        if site.origin in self.reading.labels:
            return self._label(site, base, self._traced(value)).astype(dtype)
        if type(base) in mixtures.KINDS:
            self._mixture(site, base, self._traced(value))
        else:
            self.sites.append(describe.with_density(site, base, self._traced(value)))
        if is_coded and (is_traced(value) or np.isnan(np.asarray(value)).any()):
            # Tagged, to show whether another site reads it.
            return checkpoint_name(jnp.nan_to_num(self._traced(value)).astype(dtype), site.origin)
        return value.astype(dtype) if is_coded else value

    def _label(self, site: Site, base: Any, value: Any) -> Any:
        latent = self._latent(replace(site, read_when_masked=False), base)
        value = jnp.broadcast_to(value, site.shape)
        evidence = replace(
            site,
            role="label",
            value=value,
            given=(),
            log_prob=jnp.where(value == latent, 0, -jnp.inf).astype(float_type()),
            supported=base.support(value),
        )
        self.sites.append(evidence)
        return latent

    def _mixture(self, site: Site, mixture: Any, value: Any) -> None:
        """A mixture distribution is a latent, named after the site, and its components."""
        choice = self._latent(replace(site, is_choice=True), mixtures.mixing_of(mixture))
        latent = self.sites.pop()
        limit = mixtures.own_support(mixture, value, choice.ndim)
        self.sites.append(replace(latent, given=latent.given + limit))
        self.sites += mixtures.components(site, mixture, value, choice, self._claim)


def _is_finite_scalar(base: Any) -> bool:
    support = base.support
    return support is constraints.boolean or isinstance(support, constraints.integer_interval)


def unflatten(structure: Any, vector: Any) -> Any:
    """A parameter as the model declared it: an array, or a pytree of them."""
    if structure is None:
        return vector
    tree, shapes = structure
    leaves, start = [], 0
    for shape in shapes:
        stop = start + math.prod(shape)
        leaves.append(vector[..., start:stop].reshape(vector.shape[:-1] + shape))
        start = stop
    return jax.tree.unflatten(tree, leaves)
