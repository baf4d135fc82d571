"""The handler that runs a program forwards, drawing its observed sites afresh."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from jaxem.checking.simulation.distributions import obstacle_to_drawing, unwrap
from jaxem.support.arrays import is_traced
from jaxem.support.errors import ModelError


def refusal(site: str, cause: str) -> ModelError:
    return ModelError(f"Site {site!r} cannot be simulated: {cause}.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Draw:
    """One site's draw, and what else is known of each of its entries.

    Attributes:
        given: the observations, or None for a latent.
        masked: whether the entry does not exist.
        present: whether it is neither masked nor missing.
        log_prob: its event's log density where it is present, and 0 elsewhere.
        weight: likewise its frequency weight.
        values: what a finite site can be.
        own_name: the site's name inside its `scan`, before any scope around that.
    """

    given: Any
    drawn: Any
    masked: Any
    present: Any
    log_prob: Any
    weight: Any
    values: Any
    own_name: str = field(metadata={"static": True})


class Plan(NamedTuple):
    """How to run the program. Sites go by their `own_name`."""

    params: Container[str]
    indices: Container[str]
    """Discrete observed sites that the model reads as integers, whatever dtype they were given."""
    held: dict[str, Any]
    """By latent, the position in its support at which to hold its masked entries."""


class Redraw(Messenger):
    """Makes each site draw its value, and keeps what it was given. `mask` is from outside."""

    def __init__(self, plan: Plan, mask: Callable[[Any], Any] = lambda fn: True):
        super().__init__()
        self.draws: dict[str, Draw] = {}
        self._plan, self._mask = plan, mask
        self._given: dict[str, Any] = {}
        self._drawing: str | None = None

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            self._enter_scan(msg)
        elif msg["type"] == "sample" and "draw" not in msg and self._is_random(msg):
            name, fn = msg["name"], msg["fn"]
            if (obstacle := obstacle_to_drawing(fn)) is not None:
                raise refusal(name, obstacle)
            self._drawing, self._given[name] = name, None
            if msg["value"] is not None:
                given = jnp.asarray(msg["value"])
                shape = jnp.broadcast_shapes(fn.shape(), given.shape)
                self._given[name] = jnp.broadcast_to(given, shape)
                if shape != fn.shape():
                    fn = fn.expand(shape[: len(shape) - fn.event_dim])
                msg.update(fn=fn, value=None, is_observed=False)
                msg["kwargs"]["sample_shape"] = ()
            msg["kwargs"]["rng_key"] = None  # The model's own seed would repeat one draw.

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            carry, (trace, (outputs, draws)) = msg["value"]
            msg["value"] = carry, (trace, outputs)
            # NumPyro sends these sites on through the handlers around the scan.
            for name, draw in draws.items():
                trace.trace[name]["draw"] = draw
        elif msg["type"] == "sample" and "draw" in msg:
            if np.prod(msg["fn"].shape()) > jnp.size(msg["value"]):
                raise refusal(
                    msg["name"],
                    "several rows share one value of it. Open their plate inside the `scan`",
                )
            draw = msg["draw"]
            self.draws[msg["name"]] = replace(draw, weight=draw.weight * _weight(msg))
        elif msg["type"] == "sample" and msg["name"] in self._given:
            self.draws[msg["name"]] = self._record(msg, self._given.pop(msg["name"]))
            self._drawing = None

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if self._drawing and isinstance(error, Exception) and not isinstance(error, ModelError):
            cause = f"NumPyro cannot draw from its distribution{explanation(error)}"
            raise refusal(self._drawing, cause) from error

    def _is_random(self, msg: dict[str, Any]) -> bool:
        """Whether this is a latent or data, and not a parameter, fitted or fixed."""
        if msg["value"] is None:
            return msg["name"] not in self._plan.params
        # Whatever reads a parameter or a draw is traced, and its density is likelihood.
        return msg["is_observed"] or is_traced(msg["fn"].log_prob(msg["value"]))

    def _record(self, msg: dict[str, Any], given: Any) -> Draw:
        """Note a draw, and settle the value that the model goes on with."""
        name, fn, drawn = msg["name"], msg["fn"], jnp.asarray(msg["value"])
        if np.prod(fn.shape()) != drawn.size and not msg["kwargs"]["sample_shape"]:
            raise refusal(name, f"its draws have shape {drawn.shape}, not {fn.shape()}")
        base, unmasked = unwrap(fn)
        event = tuple(range(-fn.event_dim, 0))
        unmasked &= jnp.expand_dims(self._mask(fn), event)
        masked = jnp.broadcast_to(~unmasked, drawn.shape)
        known = jnp.zeros_like(masked) if given is None else ~jnp.isnan(given)
        present = ~masked if given is None else known & ~masked
        value, values = drawn, _values(base)
        if name in self._plan.held and values is not None:
            value = jnp.where(masked, values[self._plan.held[name]], value)
        if given is not None:
            # A masked observation stays in the data, so it is what later sites read.
            value = jnp.where(masked & known, given.astype(drawn.dtype), value)
            is_flag = given.dtype == bool and base.support is constraints.boolean
            if name not in self._plan.indices and (is_flag or given.dtype.kind == "f"):
                value = value.astype(given.dtype)
        log_prob = jnp.where(present.any(event), fn.log_prob(drawn), 0.0)
        weight = jnp.where(present.any(event), _weight(msg), 0.0)
        msg.update(value=value, scale=None)
        return Draw(given, drawn, masked, present, log_prob, weight, values, name)

    def _enter_scan(self, msg: dict[str, Any]) -> None:
        """Handlers around a `scan` do not reach its body, so give each step a `Redraw`."""
        body, first, xs, length, reverse = msg["args"]
        length = len(jax.tree.leaves(xs)[0]) if length is None else length
        around, series = numpyro.get_mask(), list(msg["kwargs"]["substitute_stack"])
        around = jnp.asarray(True if around is None else around)

        def step(carry: Any, now: Any) -> Any:
            time, x = now

            def mask(fn: Any) -> Any:
                has_time = around.ndim > len(fn.batch_shape)
                return jnp.take(around, time, 0, mode="clip") if has_time else around

            redraw = Redraw(self._plan, mask)
            with redraw, _NoSeries(series):
                later, y = body(carry, x)
            if _form(later) != _form(carry):
                raise refusal(
                    next(iter(redraw.draws), "in the scan"),
                    "the carry of its `scan` changes form, as from None or a scalar to one value "
                    "for each row. Give the first carry the form of the later ones",
                )
            return later, (y, redraw.draws)

        msg["args"] = (step, first, (jnp.arange(length), xs), length, reverse)
        msg["kwargs"]["rng_key"] = None


class _NoSeries(Messenger):
    """Refuses the sites of a step that a handler around the scan gives values to."""

    def __init__(self, stack: list[tuple[str, Any]]):
        super().__init__()
        self._stack = stack

    def process_message(self, msg: dict[str, Any]) -> None:
        for kind, source in self._stack if msg["type"] == "sample" else []:
            if (source(msg) if callable(source) else source.get(msg["name"])) is not None:
                raise refusal(
                    msg["name"],
                    f"its series comes from a `{kind}` around its `scan`. Scan over the series "
                    "and pass it as `obs`, with NaN for the steps past its end",
                )


def explanation(error: Exception) -> str:
    """The first line of an error's message, in brackets, unless it would tell a user nothing."""
    line = str(error).partition("\n")[0].rstrip(".")
    return f" ({line})" if line and "zip()" not in line else ""


def _weight(msg: dict[str, Any]) -> Any:
    return 1.0 if msg["scale"] is None else msg["scale"]


def _values(fn: Any) -> Any:
    if fn.event_dim or not fn.has_enumerate_support:
        return None
    try:
        return jnp.ravel(fn.enumerate_support(expand=False))
    except (NotImplementedError, jax.errors.ConcretizationTypeError):
        return None


def _form(carry: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, tree = jax.tree.flatten(carry)
    return tree, [jnp.shape(leaf) for leaf in leaves]
