"""Run the steps of a `scan`, with what the handlers around it give them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.primitives import Messenger, apply_stack

from jaxem.compare.record import CannotCheck, Record
from jaxem.compare.thresholds import MAX_OPENING_STEPS

StepFunction = Callable[[Any, Any], tuple[Any, Any, Record]]


class Step(NamedTuple):
    """Where a site inside a scan stands."""

    scan: int
    prefix: str  # of the scopes around the scan
    length: int
    time: jax.Array  # the position in the scan's inputs
    reverse: bool


def prefix_of_scopes() -> str:
    """What the handlers now in force put before a name, found by sending them one."""
    question: dict = {"type": "inspect", "name": "?", "mask": None, "kwargs": {}, "value": True}
    return apply_stack(question)["name"].removesuffix("?")


class Series(Messenger):
    """Gives a step's sites their values from `condition`, `substitute` and `replay`."""

    def __init__(self, stack: list[tuple[str, Any]], step: Step):
        super().__init__()
        self.stack, self.step = stack, step

    def process_message(self, msg: dict) -> None:
        if msg["type"] != "sample":
            return
        for kind, source in self.stack:
            value = source(msg) if callable(source) else source.get(msg["name"])
            if kind == "replay" and value is not None:
                value = None if msg["is_observed"] else value["value"]
            if value is not None:
                value = jnp.asarray(value)
                is_series = value.ndim > len(msg["fn"].shape(msg["kwargs"]["sample_shape"]))
                msg["value"] = self._entry(value, msg["name"]) if is_series else value
                msg["dtype_before_padding"] = value.dtype
                msg["is_observed"] |= kind == "condition"

    def _entry(self, series: jax.Array, name: str) -> jax.Array:
        """This step's value, which is a gap past the end of the series."""
        step = self.step
        if len(series) > step.length:
            raise CannotCheck(
                f"site '{step.prefix}{name}' is given {len(series)} values for a scan of "
                f"{step.length} steps"
            )
        if len(series) < step.length:
            gaps = jnp.full((step.length - len(series), *series.shape[1:]), jnp.nan)
            series = jnp.concatenate([series.astype(float), gaps])
        # NumPyro reads a series in the order of the steps, whichever way they run.
        return series[step.length - 1 - step.time if step.reverse else step.time]


def run(step: StepFunction, carry: Any, inputs: Any, reverse: bool) -> tuple[Any, Any, Record]:
    """The last carry, and the stacked outputs and records of all steps."""
    order = slice(None, None, -1 if reverse else 1)
    inputs = jax.tree.map(lambda x: x[order], inputs)
    pieces: list[tuple[Any, Record]] = []
    for _ in range(MAX_OPENING_STEPS):
        now = jax.tree.map(lambda x: x[0], inputs)
        later = jax.eval_shape(lambda carry=carry, now=now: step(carry, now)[0])
        if _structure(later) != _structure(carry):
            # A carry that starts as None cannot enter a loop, so this step is taken by itself.
            carry, y, record = step(carry, now)
            pieces.append(jax.tree.map(lambda x: jnp.asarray(x)[None], (y, record)))
            inputs = jax.tree.map(lambda x: x[1:], inputs)
            if not len(inputs[0]):
                break
            continue
        # A first carry may be a scalar where the later ones fill a plate.
        before, carry = _forms(carry), jax.tree.map(_widened, carry, later)
        if _forms(carry) == before:
            carry, y, record = _loop(step, carry, inputs)
            pieces.append((y, record))
            break
    else:
        raise CannotCheck("the carry of a `scan` keeps changing its form")
    sites = [set(record.log_probs) for _, record in pieces]
    for name in sorted(set.union(*sites) - set.intersection(*sites)):
        raise CannotCheck(f"site '{name}' is in only some of the steps of its scan")
    ys, records = jax.tree.map(lambda *parts: _joined(parts)[order], *pieces)
    return carry, ys, records


def _loop(step: StepFunction, first: Any, inputs: Any) -> tuple[Any, Any, Record]:
    """Find the carries in order, then take the densities of all steps side by side."""

    def advance(carry: Any, now: Any) -> tuple[Any, Any]:
        return jax.tree.map(_widened, step(carry, now)[0], carry), carry

    last, carries = jax.lax.scan(advance, first, inputs)
    _, ys, records = jax.vmap(step)(carries, inputs)
    return last, ys, records


def _structure(carry: Any) -> Any:
    return jax.tree.structure(carry)


def _forms(carry: Any) -> list[tuple]:
    return [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in jax.tree.leaves(carry)]


def _widened(value: Any, other: Any) -> jax.Array:
    shape = jnp.broadcast_shapes(jnp.shape(value), other.shape)
    return jnp.broadcast_to(value, shape).astype(jnp.result_type(value, other.dtype))


def _joined(parts: tuple[jax.Array, ...]) -> jax.Array:
    """Stretches of steps end to end, with their other axes broadcast."""
    shape = jnp.broadcast_shapes(*(part.shape[1:] for part in parts))
    widen = jax.vmap(lambda step: jnp.broadcast_to(step, shape))
    return jnp.concatenate([widen(part) for part in parts])
