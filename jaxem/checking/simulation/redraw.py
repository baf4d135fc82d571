"""The handler that runs a program forwards, drawing its latents and observed sites afresh."""

import re
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.ops.pytree import PytreeTrace
from numpyro.primitives import Messenger

from jaxem.checking.simulation.distributions import obstacle_to_drawing
from jaxem.checking.simulation.sites import WholeSite
from jaxem.program.describe import peel
from jaxem.program.sites import origin_of
from jaxem.support.errors import ModelError


def refusal(site: str, cause: str) -> ModelError:
    return ModelError(f"Site {site!r} cannot be simulated: {cause}.")


def explanation(error: Exception) -> str:
    """The first line of an error's message, in brackets, unless it would tell a user nothing."""
    line = str(error).partition("\n")[0].rstrip(".")
    return f" ({line})" if line and "zip()" not in line else ""


class Draw(NamedTuple):
    """A site's values, and the log density of each event where it is present, or else 0."""

    value: Any
    log_prob: Any


class Redraw(Messenger):
    """Draws the `sites`, which go by their origin: in a whole model, or at one time in a `scan`."""

    def __init__(
        self, sites: dict[str, WholeSite], params: Any, key: Any, scan: int = 0, time: Any = ...
    ):
        super().__init__()
        self.draws: dict[str, Draw] = OrderedDict()  # JAX would sort a plain dict.
        self._sites, self._params, self._key = sites, params, key
        self._scan, self._time, self._scans = scan, time, 0

    def process_message(self, msg: dict[str, Any]) -> None:
        msg["stop"] = True
        if msg["type"] == "control_flow":
            msg["value"] = self._run_scan(*msg["args"])
        elif msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = self._next_key()
        elif msg["type"] in ("param", "sample") and msg["name"] in self._params:
            msg["value"] = self._params[msg["name"]] if msg["value"] is None else msg["value"]
        elif msg["type"] == "sample":
            origin = origin_of(msg["name"], self._scan)
            # `obs_mask` sends a site as two halves, which share one draw.
            site = self._sites.get(origin) or self._sites[re.sub("_(un)?observed$", "", origin)]
            if site.first.name not in self.draws:
                self.draws[site.first.name] = self._draw(site, msg["fn"])
            msg["value"] = self.draws[site.first.name].value

    def _next_key(self) -> jax.Array:
        self._key, key = jax.random.split(self._key)
        return key

    def _draw(self, site: WholeSite, fn: Any) -> Draw:
        name, dtype = site.first.name, site.first.read_as
        if (obstacle := obstacle_to_drawing(fn)) is not None:
            raise refusal(name, obstacle)
        arrays = site.values, site.present, ~site.unmasked & ~np.isnan(site.values)
        given, present, stays = (jnp.asarray(array)[self._time] for array in arrays)
        try:
            value = fn.expand(given.shape[: given.ndim - fn.event_dim]).sample(self._next_key())
        except Exception as error:
            cause = f"NumPyro cannot draw from its distribution{explanation(error)}"
            raise refusal(name, cause) from error
        if jnp.size(value) != given.size:
            raise refusal(name, f"its draws have shape {jnp.shape(value)}, not {given.shape}")
        value = jnp.reshape(value, given.shape)
        log_prob = jnp.where(present.any(tuple(range(-fn.event_dim, 0))), fn.log_prob(value), 0)
        if site.is_observed:
            # A masked observation stays in the data, so it is what later sites read.
            value = jnp.where(stays, given.astype(value.dtype), value)
            is_flag = dtype.kind == "b" and peel(fn).base.support is constraints.boolean
            value = value.astype(dtype) if is_flag or dtype.kind == "f" else value
        return Draw(value, log_prob)

    def _run_scan(self, body: Any, start: Any, xs: Any, length: int | None, reverse: bool) -> Any:
        """As in reading, the first step runs apart, since its carry may have another form."""
        self._scans += 1
        length = len(jax.tree.leaves(xs)[0]) if length is None else int(length)
        inputs = jax.tree.map(jnp.asarray, xs), jnp.arange(length)
        key = self._next_key()

        def step(carry: Any, now: Any) -> Any:
            x, time = now
            redraw = Redraw(self._sites, {}, jax.random.fold_in(key, time), self._scans, time)
            with redraw:
                carry, output = body(carry, x)
            return carry, (output, redraw.draws)

        carry, first = step(start, jax.tree.map(lambda x: x[0], inputs))
        self.draws |= first[1]  # so that a failure in the later steps can name a site
        carry, later = jax.lax.scan(step, carry, jax.tree.map(lambda x: x[1:], inputs))
        outputs, draws = jax.tree.map(lambda x, rest: jnp.insert(rest, 0, x, 0), first, later)
        self.draws |= draws
        return (length, None, carry), (PytreeTrace({}), outputs)
