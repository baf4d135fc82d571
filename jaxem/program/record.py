"""The handler that runs a model with markers in place of its parameters and latents."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.ad_checkpoint import checkpoint_name
from jax.flatten_util import ravel_pytree
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from jaxem.arrays import clean, float_type, indexable
from jaxem.errors import ModelError
from jaxem.program import describe
from jaxem.program.describe import Peeled, peel, promote, real
from jaxem.program.graph import marker
from jaxem.program.sites import Parameter, Site, Step

Message = dict[str, Any]


class Recorder(Messenger):
    """Collects a model's parameters and sites.

    `anchor` is any tracer of the current trace. `labels` names the observed discrete sites that
    have gaps and are read by others; they become latents with evidence.
    """

    def __init__(self, anchor: Any, labels: frozenset[str], step: Step = "", scan: int = 0) -> None:
        super().__init__()
        self.anchor, self.labels, self.step, self.scan = anchor, labels, step, scan
        self.parameters: dict[str, Parameter] = {}
        self.sites: list[Site] = []
        self.has_modules = False
        self._half_seen: dict[str, Message] = {}
        self._returned: dict[str, Any] = {}

    def process_message(self, msg: Message) -> None:
        msg["stop"] = True
        kind = msg["type"]
        if kind == "param" and msg["value"] is None:
            msg["value"] = self._param(msg)
        elif kind == "param":
            msg["value"] = jax.tree.map(indexable, msg["value"])
        elif kind == "sample":
            msg["value"] = self._sample(msg)
        elif kind == "deterministic":
            msg["value"] = self._returned.get(msg["name"], msg["value"])
        elif kind == "prng_key" and msg["kwargs"]["rng_key"] is None:
            msg["value"] = jax.random.key(0)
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
        domain, bounds = describe.domain_of(constraint)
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

    def _sample(self, msg: Message) -> Any:
        name, peeled = msg["name"], peel(msg["fn"])
        if any(site.name == name for site in self.sites):
            raise ModelError(f"Site {name!r} is sampled twice. Give each site its own name.")
        # `obs_mask` sends a site as two halves with opposite masks, then asks for its value.
        whole, _, half = name.rpartition("_")
        if half == "unobserved" and whole in self._half_seen:
            return self._join_halves(whole, self._half_seen.pop(whole), peeled)
        if msg["value"] is not None:
            msg["value"] = jnp.asarray(clean(msg["value"]))
            if half == "observed" and peeled.masks:
                self._half_seen[whole] = msg
            return self._observe(msg, peeled)
        if peeled.base.is_discrete:
            return self._latent(describe.outline(msg, peeled, "latent"), peeled.base)
        site = describe.outline(msg, peeled, "prior")
        start = describe.typical_value(peeled.base, site.shape + peeled.base.event_shape)
        value = self._declare(name, start, peeled.base.support)
        self.sites.append(describe.with_prior(site, peeled.base, value))
        return value

    def _join_halves(self, name: str, msg: Message, other: Peeled) -> Any:
        self.sites = [site for site in self.sites if site.name != msg["name"]]
        peeled = peel(msg["fn"])
        seen, unseen = (jnp.stack(jnp.broadcast_arrays(*p.masks)).all(0) for p in (peeled, other))
        known = jnp.expand_dims(seen, tuple(range(-peeled.base.event_dim, 0)))
        joined = msg | {"name": name, "value": jnp.where(known, real(msg["value"]), jnp.nan)}
        self._returned[name] = self._observe(joined, replace(peeled, masks=(seen | unseen,)))
        return msg["value"]

    def _latent(self, site: Site, base: Any) -> Any:
        low, size = describe.levels_of(site.name, base)
        place = {"step": self.step, "scan": self.scan}
        value = self.mark("latent", site.name, site.shape, low=low, size=size, **place)
        self.sites.append(describe.with_density(replace(site, role="latent"), base, value))
        return value

    def _observe(self, msg: Message, peeled: Peeled) -> Any:
        site, base, value = describe.outline(msg, peeled, "observed"), peeled.base, msg["value"]
        if isinstance(base, dist.MixtureSameFamily | dist.MixtureGeneral):
            self._mixture(site, base, value)
        elif site.name in self.labels:
            return self._label(site, base, value)
        else:
            self.sites.append(describe.with_density(site, base, value))
        if base.has_enumerate_support and jnp.issubdtype(jnp.result_type(value), jnp.floating):
            # Usable as an index, and tagged to show whether another site reads it.
            return checkpoint_name(jnp.nan_to_num(value).astype(int), site.name)
        return value

    def _label(self, site: Site, base: Any, value: Any) -> Any:
        latent = self._latent(site, base)
        value = jnp.broadcast_to(value, site.shape)
        evidence = replace(
            site,
            role="label",
            value=value,
            log_prob=jnp.where(value == latent, 0, -jnp.inf).astype(float_type()),
            supported=base.support(value),
        )
        self.sites.append(evidence)
        return latent

    def _mixture(self, site: Site, mixture: Any, value: Any) -> None:
        """A mixture distribution is a latent, named after the site, and its components."""
        choice = self._latent(site, mixture.mixing_distribution)
        if isinstance(mixture, dist.MixtureSameFamily):
            part = peel(mixture.component_distribution)
            pick = _picker(choice, part.joined)
            masks = tuple(pick(mask, 0) for mask in part.masks)
            self._component(site, replace(part, masks=masks), value, pick)
            return
        for k, component in enumerate(mixture.component_distributions):
            gated = replace(site, masks=(*site.masks, choice == k))
            self._component(gated, peel(component), value, None)

    def _component(self, site: Site, part: Peeled, value: Any, pick: Any) -> None:
        inner = part.shape[len(part.shape) - part.joined :]
        ndim = len(site.shape) + len(inner)

        def extend(array: Any) -> Any:
            return array.reshape(array.shape + (1,) * len(inner))

        site = replace(
            site,
            shape=site.shape + inner,
            plates=site.plates + (None,) * len(inner),
            joined=len(inner),
            distribution=type(part.base).__name__,
            masks=(*map(extend, site.masks), *(promote(mask, ndim) for mask in part.masks)),
            scale=jax.tree.map(extend, site.scale),
        )
        self.sites.append(describe.with_density(site, part.base, value, pick))


def _picker(choice: Any, joined: int) -> Callable[[Any, int], Any]:
    def pick(array: Any, event_ndim: int) -> Any:
        after = joined + event_ndim
        array = promote(array, choice.ndim + 1 + after)
        if array.shape[choice.ndim] > 1:
            index = choice.reshape(choice.shape + (1,) * (1 + after))
            array = jnp.take_along_axis(array, index, choice.ndim, mode="promise_in_bounds")
        return array.squeeze(choice.ndim)

    return pick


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
