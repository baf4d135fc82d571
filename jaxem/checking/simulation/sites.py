"""The sites of a fit's program as arrays, on its own arguments or with others in their places."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxem.fit import Fit
from jaxem.program import graph
from jaxem.program.checks import active
from jaxem.program.read import read
from jaxem.program.sites import Site
from jaxem.support.arrays import clean, held, is_array, is_key

Arrays = dict[int, Any]
"""Some of a fit's array arguments, by position among their leaves."""


def arrays_of(fit: Fit) -> Arrays:
    leaves = jax.tree.leaves((fit.args, fit.kwargs))
    return {i: np.asarray(x) for i, x in enumerate(leaves) if is_array(x) and not is_key(x)}


def arguments_with(fit: Fit, arrays: Arrays) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The fit's arguments, with these arrays in place of its own."""
    leaves, tree = jax.tree.flatten((fit.args, fit.kwargs))
    return jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])


class WholeSite:
    """A site as the model wrote it. The description splits it by step, and a mixture or a label
    into a latent and then its data. Each array has an entry for each value, with time first.
    """

    def __init__(self, parts: list[Site], known: dict[graph.Node, Any]):
        self.parts, self._known = parts, known
        self.steps = list({site.step: site for site in parts}.values())
        self.first, self.is_observed = self.steps[0], parts[-1].role != "latent"
        outer = parts[: len(self.steps)]  # without the masks of a mixture's components
        self.values = self._joined([site.value for site in self.steps])
        self.unmasked = self._joined([active(site) for site in outer])
        self.weights = self._joined([site.scale or graph.literal(1.0) for site in outer])
        self.present = self.unmasked & ~np.isnan(self.values)

    def evaluate(self, nodes: Any, position: int = 0) -> Any:
        """At the fit's parameters, with every latent at this position in its support."""
        latents = graph.variables(nodes, "latent")
        values = {z: np.full(z.shape, z.settings["low"] + position, z.dtype) for z in latents}
        return graph.evaluate(nodes, self._known | values)

    def _joined(self, nodes: list[graph.Node]) -> np.ndarray:
        arrays = []
        for site, array in zip(self.steps, self.evaluate(nodes), strict=True):
            event = tuple(range(array.ndim, len(site.value.shape)))
            arrays.append(np.broadcast_to(np.expand_dims(array, event), site.value.shape))
        return np.concatenate([arrays[0][None], *arrays[1:]]) if self.first.step else arrays[0]


def sites_of(fit: Fit, arrays: Arrays, keeps_distributions: bool = False) -> dict[str, WholeSite]:
    """The observed sites and latents. The program is read afresh, since its graph holds only for
    arguments of the same dtypes, and for the same values if the model looked at them.
    """
    roles = fit._call.bound().problem.plan.description.roles
    model = replace(fit._call.model, keeps_distributions=keeps_distributions)
    program, constants = read(model, *clean(arguments_with(fit, arrays)))
    # Copies, since JAX remembers the precision of an array for as long as it is held.
    known = {node: held(value) for node, value in constants.items()}
    parameters, sites = program.unpack()
    for each in parameters:
        flat = ravel_pytree(clean(fit.params[each.name]))[0]
        known[each.value] = flat.reshape(each.value.shape).astype(each.value.dtype)
    parts: dict[str, list[Site]] = {}
    for site in sites:
        if roles[site.name] in ("likelihood", "latent") and site.value and not site.hidden:
            parts.setdefault(site.name, []).append(site)
    return {name: WholeSite(each, known) for name, each in parts.items()}
