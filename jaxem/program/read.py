"""Trace a model once, at full size, into a graph and the arrays that it reads."""

import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from jaxem.arrays import indexable, is_array, is_traced
from jaxem.errors import DataError, ModelError
from jaxem.program import graph
from jaxem.program.chains import ChainRecorder
from jaxem.program.graph import Node
from jaxem.program.sites import Parameter, Site

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@dataclass(frozen=True)
class Program:
    """A model's structure. Equal programs share their compiled code, whatever their data."""

    tree: Any
    nodes: tuple[Node, ...]

    def unpack(self) -> tuple[list[Parameter], list[Site]]:
        return jax.tree.unflatten(self.tree, self.nodes)


Constants = dict[Node, Any]
"""The array behind each `constant` node: the arguments, and whatever the model closes over."""


def read(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Program, Constants]:
    labels: frozenset[str] = frozenset()
    while True:
        program, constants = _trace(model, (args, kwargs), labels)
        found = {
            tag.name
            for tag in graph.walk([site.density for site in program.unpack()[1]])
            if tag.op == "name" and _may_have_gaps(tag.name, program, constants)
        }
        if found <= labels:
            return program, constants
        labels |= found


def may_hold_nan(node: Node, constants: Constants) -> bool:
    """False only if the data behind a node is known to be complete."""
    for source in graph.walk(node):
        if jnp.issubdtype(source.dtype, jnp.floating) and source.op in ("constant", "literal"):
            values = constants.get(source, source.settings.get("value"))
            if is_traced(values) or np.isnan(np.min(np.asarray(values), initial=0)):
                return True
    return False


def _may_have_gaps(name: str, program: Program, constants: Constants) -> bool:
    sites = [
        site
        for site in program.unpack()[1]
        if site.name.rpartition("/")[2] == name or site.name == name
    ]
    return any(may_hold_nan(site.value, constants) for site in sites)


def _trace(
    model: Callable[..., Any], arguments: Any, labels: frozenset[str]
) -> tuple[Program, Constants]:
    leaves, structure = jax.tree.flatten(arguments)

    def attempt(concrete: bool) -> tuple[Program, Constants]:
        def is_input(leaf: Any) -> bool:
            return is_traced(leaf) if concrete else is_array(leaf)

        def run(anchor: Any, *inputs: Any) -> tuple[list[Parameter], list[Site]]:
            supply = iter(inputs)
            filled = [next(supply) if is_input(leaf) else _concrete(leaf) for leaf in leaves]
            args, kwargs = jax.tree.unflatten(structure, filled)

            def record(known: dict[str, Parameter]) -> ChainRecorder:
                recorder = ChainRecorder(anchor, labels)
                recorder.parameters |= known
                eagerly = jax.ensure_compile_time_eval() if concrete else nullcontext()
                # NumPyro's checks cannot judge tracers, yet build a real matrix for every row. The
                # switch is off only while the handler stack, which is as global, is in use.
                with recorder, eagerly, numpyro.validation_enabled(False):
                    model(*args, **kwargs)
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

        nodes = graph.from_jaxpr(closed, list(map(lift, inputs)), lift)
        return Program(jax.tree.structure(shapes), tuple(nodes)), constants

    try:
        try:
            return attempt(concrete=False)
        except _NEEDS_VALUES:
            return attempt(concrete=True)
    except (ModelError, DataError):
        raise
    except _NEEDS_VALUES as error:
        raise ModelError(
            f"The model{_place(error)} uses Python or NumPy on a parameter, a latent or traced "
            "data. Use `jnp.where` for `if`, and `jnp.asarray(table)[z]` to index a list or array."
        ) from error
    except (ValueError, TypeError, AssertionError) as error:
        raise _explained(error, leaves) from error


def _concrete(leaf: Any) -> Any:
    return indexable(np.asarray(leaf)) if is_array(leaf) else leaf


def _place(error: Exception) -> str:
    """The site that NumPyro was handling when it raised, if any."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals["__name__"] == "numpyro.primitives" and "name" in frame.f_locals:
            return f", at {frame.f_locals['name']!r},"
    return ""


def _explained(error: Exception, leaves: list[Any]) -> Exception:
    if any(is_array(leaf) and not leaf.size for leaf in leaves):
        return DataError(f"The model{_place(error)} was given no rows: an argument is empty.")
    if "broadcast" in str(error):
        return ModelError(
            f"The model{_place(error)} has shapes that do not match: {error} Give each axis of "
            "the data a plate or `to_event`, and give masks and weights one entry a row."
        )
    return ModelError(f"The model{_place(error)} raised {type(error).__name__}: {error}")
