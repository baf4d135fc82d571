"""The handler that gives each site its value, and records its log density."""

from itertools import count
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from jaxem.compare import scans
from jaxem.compare.record import Arrays, CannotCheck, Findings, Latent, Record, is_gap_of_mask
from jaxem.compare.sites import floored, site_log_prob, unwrap
from jaxem.compare.supports import finite_support, transformed_bounds


class Recorder(Messenger):
    """Supplies every value. It is the outermost handler, so it sees the final masks and scales."""

    def __init__(
        self,
        findings: Findings,
        params: Arrays,
        choices: Arrays,
        seed: int,
        step: scans.Step | None = None,
    ):
        super().__init__()
        self.findings, self.params, self.choices = findings, params, choices
        self.seed, self.step = seed, step
        self.record = Record(*({} for _ in Record._fields))
        self._scans, self._keys = count(), count()

    def process_message(self, msg: dict) -> None:
        msg["stop"] = True
        if self.step is not None and "name" in msg:
            msg["name"] = self.step.prefix + msg["name"]
        if msg["type"] == "control_flow":
            self._scan(msg)
        elif msg["type"] == "param" and msg["value"] is None:
            self._parameter(msg, msg["kwargs"].get("constraint", dist.constraints.real))
            if (declared := msg["fn"](*msg["args"], **msg["kwargs"])) is not None:
                self.record.declared[msg["name"]] = packed(declared, jnp)
        elif msg["type"] == "prng_key" and msg["kwargs"]["rng_key"] is None:
            self.findings.asks_for_keys = True
            msg["value"] = jax.random.fold_in(jax.random.key(self.seed), next(self._keys))
        elif msg["type"] == "sample":
            self._sample(msg)

    def _parameter(self, msg: dict, constraint: Any) -> None:
        if msg["name"] not in self.params:
            raise CannotCheck(f"the fit has no value for site '{msg['name']}'")
        msg["value"] = self.params[msg["name"]]
        self.record.constraints[msg["name"]] = constraint

    def _sample(self, msg: dict) -> None:
        name, fn = msg["name"], msg["fn"]
        base, present = unwrap(fn)
        shape = fn.shape(msg["kwargs"]["sample_shape"])
        if base.support is None:
            raise CannotCheck(f"the distribution of site '{name}' declares no `support`")
        if "scanned" in msg:
            name = msg["scanned"]
            log_prob = jnp.where(present, base.log_factor, 0.0)
            if name in self.record.absent:
                self.record.absent[name] |= ~present
        elif msg["value"] is not None:
            log_prob = self._observed(msg)
        elif name in self.params:
            self._parameter(msg, base.support)
            if (bounds := transformed_bounds(base)) is not None:
                self.record.bounds[name] = bounds
            log_prob = site_log_prob(fn, msg["value"])
        elif (support := finite_support(base)) is not None:
            msg["value"] = self._choose(name, support, shape, observed=False)
            log_prob = site_log_prob(fn, msg["value"])
            self.record.absent[name] = jnp.broadcast_to(~present, log_prob.shape)
        elif is_gap_of_mask(name):
            # A site that uses it turns NaN, and is reported.
            msg["value"] = jnp.full(shape, jnp.nan)
            return
        else:
            raise CannotCheck(f"site '{name}' is neither a parameter nor a finite latent")
        weight = 1.0 if msg["scale"] is None else msg["scale"]
        log_prob, weight = jnp.broadcast_arrays(floored(log_prob), jnp.asarray(weight, float))
        self.record.log_probs[name], self.record.weights[name] = log_prob, weight

    def _observed(self, msg: dict) -> jax.Array:
        name, fn, value = msg["name"], msg["fn"], jnp.asarray(msg["value"])
        base, present = unwrap(fn)
        missing = jnp.isnan(value)
        self.record.gaps[name] = missing.any()
        dtype = msg.get("dtype_before_padding", value.dtype)
        if base.is_discrete and value.dtype.kind in "fb":
            self.findings.convertible.add(name)
            if name in self.findings.indices:
                dtype, msg["value"] = int, value.astype(int)
        if value.dtype.kind == "f" and (support := finite_support(base)) is not None:
            shape = jnp.broadcast_shapes(fn.batch_shape, value.shape)
            label = jnp.where(missing, self._choose(name, support, shape, observed=True), value)
            msg["value"] = label.astype(dtype)
            if name in self.choices:
                log_prob = site_log_prob(fn, label)
                self.record.absent[name] = jnp.broadcast_to(~(missing & present), log_prob.shape)
                return log_prob
        return site_log_prob(fn, value, missing, has_gaps=name in self.findings.with_gaps)

    def _choose(self, name: str, support: jax.Array, shape: tuple, *, observed: bool) -> jax.Array:
        """The values that the choices stand for. One past the last is outside the support."""
        step = self.step
        whole, scan = (shape, None) if step is None else ((step.length, *shape), step.scan)
        known = self.findings.latents.setdefault(name, Latent(len(support), whole, observed, scan))
        if known.size != len(support):
            raise CannotCheck(f"the number of values of site '{name}' changes between steps")
        if name not in self.choices:
            return jnp.broadcast_to(support[0], shape)
        choice = self.choices[name] if step is None else self.choices[name][step.time]
        return jnp.append(support, support.max() + 1)[choice]

    def _scan(self, msg: dict) -> None:
        if self.step is not None or "history" not in msg["kwargs"]:
            raise CannotCheck("the model uses `cond` or a nested `scan`")
        body, first, xs, length, reverse = msg["args"]
        length = len(jax.tree.leaves(xs)[0]) if length is None else length
        number, prefix = next(self._scans), scans.prefix_of_scopes()

        def step(carry: Any, now: tuple) -> tuple[Any, Any, Record]:
            time, x = now
            where = scans.Step(number, prefix, length, time, reverse)
            inner = Recorder(self.findings, self.params, self.choices, self.seed, where)
            with inner, scans.Series(msg["kwargs"]["substitute_stack"], where):
                carry, y = body(carry, x)
            return carry, y, inner.record

        inputs = (jnp.arange(length), jax.tree.map(jnp.asarray, xs))
        last, ys, steps = scans.run(step, first, inputs, reverse)
        self.record.absent.update(steps.absent)
        self.record.gaps.update(jax.tree.map(jnp.any, steps.gaps))
        self.record.constraints.update(jax.tree.map(lambda x: x[0], steps.constraints))
        self.record.declared.update(jax.tree.map(lambda x: x[0], steps.declared))
        # NumPyro sends these through the handlers around the scan, which may mask or scale them.
        trace = {
            name: _scanned(name, x, steps.weights[name]) for name, x in steps.log_probs.items()
        }
        msg["value"] = (length, None, last), (SimpleNamespace(trace=trace), ys)


def packed(value: Any, numpy: Any) -> Any:
    """A parameter as one array."""
    leaves, tree = jax.tree.flatten(value)
    if jax.tree_util.treedef_is_leaf(tree):
        return numpy.asarray(value, float)
    return numpy.concatenate([numpy.ravel(leaf) for leaf in leaves], dtype=float)


def _scanned(name: str, log_prob: jax.Array, weight: jax.Array) -> dict:
    return {
        "type": "sample",
        "name": name,
        "fn": dist.Unit(log_prob, validate_args=False),
        "args": (),
        "kwargs": {"rng_key": None, "sample_shape": ()},
        "value": jnp.empty((*log_prob.shape, 0)),
        "scale": weight,
        "is_observed": True,
        "infer": {},
        "scanned": name,
        "_control_flow_done": True,
    }
