"""Trace a model once, at full size, into a graph and the arrays that it reads."""

import functools
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.program import graph
from jaxem.program.chains import ChainRecorder
from jaxem.program.failures import NEEDS_VALUES, explained
from jaxem.program.graph import Node
from jaxem.program.jaxprs import from_jaxpr
from jaxem.program.record import UNSEEDED, Reading
from jaxem.program.sites import Parameter, Site
from jaxem.support.arrays import indexable, is_array, is_key, is_traced
from jaxem.support.errors import DataError, ModelError
from jaxem.support.locking import running_model

_MODEL_FAILURES = (
    AssertionError,
    AttributeError,
    LookupError,
    NotImplementedError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class Model:
    """A NumPyro program, and the options that settle what it means."""

    function: Callable[..., Any]
    jacobian: bool = False
    latents: tuple[str, ...] | None = None
    keeps_distributions: bool = False
    """Whether each site keeps its `base`, which no fit needs."""


@dataclass(frozen=True)
class Program:
    """A model's structure. Equal programs share their compiled code, whatever their data."""

    tree: Any
    nodes: tuple[Node, ...]
    latents: tuple[str, ...] | None
    saw_values: bool
    """Whether the model ran on its data's values, so that the graph hides what it made of them."""

    def unpack(self) -> tuple[list[Parameter], list[Site]]:
        return jax.tree.unflatten(self.tree, self.nodes)


Constants = dict[Node, Any]
"""The array behind each `constant` node: the arguments, and whatever the model closes over."""


@dataclass(frozen=True)
class _Manner:
    """How the model is run. What it needs shows only by running it; see `Reading`."""

    on_values: bool = False
    labels: frozenset[str] = frozenset()
    indices: frozenset[str] = frozenset()

    def reading(self, model: Model) -> Reading:
        return Reading(model.jacobian, model.keeps_distributions, self.labels, self.indices)


def read(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, Constants]:
    leaves, structure = jax.tree.flatten((args, kwargs))
    try:
        return _seeded(*_read(functools.partial(_trace, model, leaves, structure), model))
    except (*NEEDS_VALUES, *_MODEL_FAILURES) as error:
        refusal = error if isinstance(error, ModelError | DataError) else explained(error, leaves)
        # While the trace lives on in a traceback, JAX keeps the model's arrays in its precision.
        traceback.clear_frames(error.__traceback__)
        if refusal is error:
            raise
        raise refusal from error


def _seeded(program: Program, constants: Constants) -> tuple[Program, Constants]:
    for site in program.unpack()[1] if UNSEEDED in _tags(program) else ():
        if any(node.op == "name" and node.name == UNSEEDED for node in graph.walk(site)):
            raise ModelError(
                f"Site {site.name!r} depends on a random draw, as from `prng_key` or a site under "
                "`block`, that the model has no seed for. Wrap that part in `handlers.seed`."
            )
    return program, constants


def _read(trace: Callable[..., tuple[Program, Constants]], model: Model) -> Any:
    """Run the model in each manner that it turns out to need."""
    manner = _Manner()
    while True:
        reading = manner.reading(model)
        try:
            program, constants = trace(reading, manner.on_values)
        except NEEDS_VALUES:
            if manner.on_values:
                raise
            manner = replace(manner, on_values=True)
        except (TypeError, IndexError):
            if reading.floats <= manner.indices:
                raise
            manner = replace(manner, indices=manner.indices | reading.floats)
        else:
            values = [(site.origin, site.value) for site in program.unpack()[1]]
            read = _tags(program) & reading.floats
            gappy = {name for name, v in values if name in read and may_hold_nan(v, constants)}
            if gappy <= manner.labels:
                break
            manner = replace(manner, labels=manner.labels | gappy)

    # Any of them may have been the index, so they get their floats back, by halves, if they can.
    suspects = [sorted(manner.indices)]
    while suspects:
        some = suspects.pop()
        if len(some) < len(manner.indices):
            fewer = replace(manner, indices=manner.indices.difference(some))
            with suppress(TypeError, IndexError):
                reading = fewer.reading(model)
                (program, constants), manner, some = trace(reading, fewer.on_values), fewer, []
        suspects += [some[::2], some[1::2]] if len(some) > 1 else []
    return program, constants


@functools.lru_cache(maxsize=64)
def _tags(program: Program) -> frozenset[str]:
    return frozenset(node.name for node in graph.walk(program.unpack()[1]) if node.op == "name")


def may_hold_nan(node: Node, constants: Constants) -> bool:
    """False only if the data behind a node is known to be complete."""
    for source in graph.walk(node):
        if jnp.issubdtype(source.dtype, jnp.floating) and source.op in ("constant", "literal"):
            values = constants.get(source, source.settings.get("value"))
            if is_traced(values) or np.isnan(np.min(np.asarray(values), initial=0)):
                return True
    return False


def _trace(
    model: Model, leaves: list[Any], structure: Any, reading: Reading, on_values: bool
) -> tuple[Program, Constants]:
    def is_input(leaf: Any) -> bool:
        return is_traced(leaf) if on_values else is_array(leaf)

    def run(anchor: Any, *inputs: Any) -> tuple[list[Parameter], list[Site]]:
        supply = iter(inputs)
        filled = [next(supply) if is_input(leaf) else _concrete(leaf) for leaf in leaves]
        args, kwargs = jax.tree.unflatten(structure, filled)

        def record(known: dict[str, Parameter]) -> ChainRecorder:
            recorder = ChainRecorder(anchor, reading)
            recorder.parameters |= known
            eagerly = jax.ensure_compile_time_eval() if on_values else nullcontext()
            with running_model(), reading.constructions.watching(), recorder, eagerly:
                model.function(*args, **kwargs)
            return recorder

        recorder = record({})
        # A module uses the weights that it has just made, and reads them only on a later call.
        recorder = record(recorder.parameters) if recorder.has_modules else recorder
        return list(recorder.parameters.values()), recorder.sites

    inputs = [np.zeros((), bool), *filter(is_input, leaves)]
    examples = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs]
    closed, shapes = jax.make_jaxpr(run, return_shape=True)(*examples)
    constants: Constants = {}

    def lift(value: Any) -> Node:
        place = {"position": len(constants), "is_argument": len(constants) < len(inputs)}
        constant = graph.node("constant", value.shape, value.dtype, **place)
        constants[constant] = value
        return constant

    nodes = tuple(from_jaxpr(closed, list(map(lift, inputs)), lift))
    return Program(jax.tree.structure(shapes), nodes, model.latents, on_values), constants


def _concrete(leaf: Any) -> Any:
    return indexable(np.asarray(leaf)) if is_array(leaf) and not is_key(leaf) else leaf
