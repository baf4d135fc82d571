"""Call a NumPyro program at given parameters and latents, and record each site's log density."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from jaxem.compare.sites import floored, site_log_prob, unwrap

Arrays = dict[str, Any]


class CannotCheck(Exception):
    """The comparison cannot be made; the message says why."""


@dataclass(frozen=True)
class Latent:
    """A finite site that is unobserved, or observed with entries that may be missing."""

    size: int
    shape: tuple[int, ...]  # time comes first in a scan
    observed: bool
    scan: int | None  # which scan holds it


class Record(NamedTuple):
    """What one call of the program gives, by site name."""

    log_probs: Arrays
    weights: Arrays
    gaps: Arrays  # whether the site's data hold a NaN
    constraints: dict[str, Any]
    declared: Arrays


class Program:
    """A model bound to its data and its fitted parameters.

    `params` has one array for each site: a pytree, such as a network's weights, is one vector.
    `outline` is the record there, with every latent at its first value.
    """

    def __init__(self, model: Callable, args: tuple, kwargs: dict, fitted: Arrays):
        self._model = model
        self._fitted = jax.tree.map(lambda leaf: np.array(leaf, float), dict(fitted))
        self.params = params = {name: _packed(self._fitted[name], np) for name in fitted}
        self._leaves, self._tree = jax.tree.flatten((args, kwargs))
        # Copies: a NumPy array that a float32 jit has captured stays float32 otherwise.
        self._data = {
            i: jax.device_put(np.array(leaf))
            for i, leaf in enumerate(self._leaves)
            if isinstance(leaf, (np.ndarray, jax.Array)) and leaf.dtype.kind in "biuf"
        }
        self.latents: dict[str, Latent] = {}
        self.with_gaps: set[str] = set()
        # Traced data come first, since NumPyro rejects a concrete weight of 0 and NaN padding.
        self._concrete = False
        try:
            self.outline = self._outline(params)
        except Exception:
            self._concrete = True
            try:
                self.outline = self._outline(params)
            except CannotCheck:
                raise
            except Exception as error:
                first_line = str(error).partition("\n")[0]
                raise CannotCheck(
                    f"the model raised {type(error).__name__}: {first_line}"
                ) from error
        self.with_gaps = {name for name, gap in self.outline.gaps.items() if gap}

    def __call__(self, params: Arrays, choices: Arrays) -> Record:
        """`choices` holds, for each latent, positions in its support."""
        if self._concrete:
            return self._run(self._data, params, choices)
        # A new function each time: a cached trace would predate `with_gaps`.
        return jax.jit(partial(self._run))(self._data, params, choices)

    def unpacked(self, name: str, value: Any) -> Any:
        """A parameter, or a stack of them, in the form that the model declared."""
        leaves, tree = jax.tree.flatten(self._fitted[name])
        if jax.tree_util.treedef_is_leaf(tree):
            return value
        ends = np.cumsum([leaf.size for leaf in leaves])
        parts = [
            value[..., end - leaf.size : end].reshape(value.shape[:-1] + leaf.shape)
            for leaf, end in zip(leaves, ends, strict=True)
        ]
        return jax.tree.unflatten(tree, parts)

    def _outline(self, params: Arrays) -> Record:
        self.latents.clear()
        return jax.device_get(jax.jit(lambda params: self(params, {}))(params))

    def _run(self, data: dict[int, jax.Array], params: Arrays, choices: Arrays) -> Record:
        leaves = [data.get(i, leaf) for i, leaf in enumerate(self._leaves)]
        args, kwargs = jax.tree.unflatten(self._tree, leaves)
        recorder = _Recorder(self, params, choices)
        with jax.ensure_compile_time_eval() if self._concrete else nullcontext(), recorder:
            self._model(*args, **kwargs)
        return recorder.record


class _Step(NamedTuple):
    scan: int
    length: int
    time: jax.Array


class _Recorder(Messenger):
    """Supplies every value. It is the outermost handler, so it sees the final masks and scales."""

    def __init__(
        self, program: Program, params: Arrays, choices: Arrays, step: _Step | None = None
    ):
        super().__init__()
        self.program, self.params, self.choices, self.step = program, params, choices, step
        self.record = Record({}, {}, {}, {}, {})
        self.num_scans = 0

    def process_message(self, msg: dict) -> None:
        msg["stop"] = True
        if msg["type"] == "control_flow":
            self._scan(msg)
        elif msg["type"] == "param" and msg["value"] is None:
            self._parameter(msg, msg["kwargs"].get("constraint", dist.constraints.real))
            if (declared := msg["fn"](*msg["args"], **msg["kwargs"])) is not None:
                self.record.declared[msg["name"]] = _packed(declared, jnp)
        elif msg["type"] == "prng_key":  # for a parameter that is declared by a function
            msg["value"] = jax.random.key(0)
        elif msg["type"] == "sample":
            self._sample(msg)

    def _parameter(self, msg: dict, constraint: Any) -> None:
        if msg["name"] not in self.params:
            raise CannotCheck(f"the fit has no value for site '{msg['name']}'")
        msg["value"] = self.program.unpacked(msg["name"], self.params[msg["name"]])
        self.record.constraints[msg["name"]] = constraint

    def _sample(self, msg: dict) -> None:
        name, fn = msg["name"], msg["fn"]
        base, present = unwrap(fn)
        shape = fn.shape(msg["kwargs"]["sample_shape"])
        if "scanned" in msg["infer"]:
            name = msg["infer"]["scanned"]
            log_prob = jnp.where(present, base.log_factor, self._unused(name))
        elif msg["value"] is not None:
            log_prob = self._observed(msg)
        elif name in self.params:
            self._parameter(msg, base.support)
            log_prob = site_log_prob(fn, msg["value"], False, has_gaps=False)
        elif (support := _finite_support(base)) is not None:
            msg["value"] = self._choose(name, support, shape, observed=False)
            log_prob = site_log_prob(fn, msg["value"], False, has_gaps=False)
            log_prob = jnp.where(present, log_prob, self._unused(name))
        elif name.endswith("_unobserved"):
            # The missing half of an `obs_mask`. A site that uses it turns NaN, and is reported.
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
        support = _finite_support(base) if value.dtype.kind == "f" else None
        if support is None:
            return site_log_prob(fn, value, missing, has_gaps=name in self.program.with_gaps)
        shape = jnp.broadcast_shapes(fn.batch_shape, value.shape)
        guess = self._choose(name, support, shape, observed=True)
        msg["value"] = jnp.where(missing, guess, value).astype(int)
        if name not in self.choices:
            return site_log_prob(fn, value, missing, has_gaps=False)
        log_prob = site_log_prob(fn, msg["value"], False, has_gaps=False)  # a partial label
        return log_prob + jnp.where(missing & present, 0.0, self._unused(name))

    def _choose(self, name: str, support: jax.Array, shape: tuple, *, observed: bool) -> jax.Array:
        step = self.step
        whole, scan = (shape, None) if step is None else ((step.length, *shape), step.scan)
        self.program.latents.setdefault(name, Latent(len(support), whole, observed, scan))
        if name not in self.choices:
            return jnp.broadcast_to(support[0], shape)
        return support[self.choices[name] if step is None else self.choices[name][step.time]]

    def _unused(self, name: str) -> float:
        """An absent latent is still summed over, so make its values' probabilities add to 1."""
        return -np.log(self.program.latents[name].size) if name in self.choices else 0.0

    def _scan(self, msg: dict) -> None:
        """Find the carries in order, then take the densities of all steps side by side."""
        if self.step is not None or "history" not in msg["kwargs"]:
            raise CannotCheck("the model uses `cond` or a nested `scan`")
        body, first, xs, length, reverse = msg["args"]
        length = len(jax.tree.leaves(xs)[0]) if length is None else length
        inputs = (jnp.arange(length), jax.tree.map(jnp.asarray, xs))
        self.num_scans += 1

        def step(carry: Any, now: tuple) -> tuple[Any, Any, Record]:
            time, x = now
            fn = body
            for kind, source in msg["kwargs"]["substitute_stack"]:
                fn = getattr(handlers, kind)(fn, None, partial(_value_at, source, time))
            where = _Step(self.num_scans, length, time)
            inner = _Recorder(self.program, self.params, self.choices, where)
            with inner:
                carry, y = fn(carry, x)
            return carry, y, inner.record

        # A first carry may be a scalar where the later ones fill a plate.
        later = jax.eval_shape(lambda: step(first, jax.tree.map(lambda x: x[0], inputs))[0])
        first = jax.tree.map(_widened, first, later)
        last, carries = jax.lax.scan(
            lambda carry, now: (jax.tree.map(_widened, step(carry, now)[0], carry), carry),
            first,
            inputs,
            reverse=reverse,
        )
        _, ys, steps = jax.vmap(step)(carries, inputs)
        self.record.gaps.update(jax.tree.map(jnp.any, steps.gaps))
        self.record.constraints.update(jax.tree.map(lambda x: x[0], steps.constraints))
        self.record.declared.update(jax.tree.map(lambda x: x[0], steps.declared))
        # NumPyro sends these through the handlers around the scan, which may mask or scale them.
        trace = {
            name: _scanned(name, x, steps.weights[name]) for name, x in steps.log_probs.items()
        }
        msg["value"] = (length, None, last), (SimpleNamespace(trace=trace), ys)


def _packed(value: Any, numpy: Any) -> Any:
    leaves, tree = jax.tree.flatten(value)
    if jax.tree_util.treedef_is_leaf(tree):
        return numpy.asarray(value, float)
    return numpy.concatenate([numpy.ravel(leaf) for leaf in leaves], dtype=float)


def _finite_support(fn: Any) -> jax.Array | None:
    if fn.event_dim or not fn.has_enumerate_support:
        return None
    try:
        return jnp.ravel(fn.enumerate_support(expand=False)).astype(int)
    except (NotImplementedError, jax.errors.ConcretizationTypeError):
        return None


def _widened(value: Any, other: Any) -> jax.Array:
    shape = jnp.broadcast_shapes(jnp.shape(value), other.shape)
    return jnp.broadcast_to(value, shape).astype(jnp.result_type(value, other.dtype))


def _value_at(source: Any, time: jax.Array, msg: dict) -> Any:
    """The value that a `condition` or `substitute` around a scan gives a site at this step."""
    value = source(msg) if callable(source) else source.get(msg.get("name"))
    if msg["type"] == "sample" and value is not None and jnp.ndim(value) > len(msg["fn"].shape()):
        return jnp.asarray(value)[time]
    return value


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
        "infer": {"scanned": name},
        "_control_flow_done": True,
    }
