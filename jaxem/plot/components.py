"""An observed site's distribution under each value of the latent."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxem.checking.simulation.distributions import parts_of
from jaxem.checking.simulation.sites import WholeSite, sites_of
from jaxem.fit import Fit
from jaxem.program import graph
from jaxem.program.describe import peel
from jaxem.support.arrays import promote
from jaxem.support.errors import ModelError


def only(names: list[str], chosen: str | None, kind: str) -> str:
    """The chosen site, or the only one that there is."""
    if chosen is None and len(names) == 1:
        return names[0]
    if chosen is None or chosen not in names:
        raise ModelError(f"Give `site` one of the model's {kind} sites: {names}.")
    return chosen


class Components:
    """One observed site of a model with at most one latent.

    Attributes:
        site: its name.
        data: its values, NaN where missing or masked.
        weights: their frequencies.
        base: its distribution, for the first component.
        posterior: the latent's, with the components last.
        shares: each component's probability, first, before the data are seen. In a chain, that is
            its mean posterior probability.
        labels: each component's name and share, for a legend.
    """

    def __init__(self, fit: Fit, site: str | None):
        if len(fit.latent_sites) > 1:
            raise ModelError(f"This figure shows one latent, but there are {fit.latent_sites}.")
        fit._require_unchanged()
        latent = next(iter(fit.latent_sites), "")
        self.posterior = np.asarray(fit.posterior(latent)) if latent else np.ones(1)
        count, sites = self.posterior.shape[-1], sites_of(fit, {}, keeps_distributions=True)
        self.site = only([name for name in sites if sites[name].is_observed], site, "observed")
        own = sites[self.site]
        self.data, self.weights = np.where(own.present, own.values, np.nan), own.weights
        self._own = own
        self._bases = [own.evaluate([step.base for step in own.steps], k) for k in range(count)]
        # A copy of a distribution forgets to validate, and would have density outside its support.
        for part in (part for bases in self._bases for base in bases for part in parts_of(base)):
            part._validate_args = True
        self.base = _component(self._bases[0][0], 0)
        self.shares = _shares(sites[latent], self.posterior) if latent else np.ones(1)
        means = self.shares.reshape(count, -1).mean(1)
        self.labels = [f"{latent} {k} ({p:.0%})" if latent else "fit" for k, p in enumerate(means)]

    def each(self, function: Callable[[Any], Any]) -> list[Any]:
        """Something of each component's distribution, with that distribution's batch axes first."""

        def measure(base: Any, k: int) -> Any:
            part = _component(base, k)
            if type(base) is not dist.MixtureSameFamily:
                return function(part)
            axis = len(part.shape()) - base.event_dim - 1
            return function(part) if axis < 0 else jnp.take(function(part), k, axis, mode="clip")

        return [_over_time(measure, self._own, bases, k) for k, bases in enumerate(self._bases)]


def _component(base: Any, k: int) -> Any:
    """Those of a `MixtureSameFamily` stay together, on its last batch axis."""
    if type(base) is dist.MixtureGeneral:
        return peel(base.component_distributions[k]).base
    return peel(base.component_distribution).base if type(base) is dist.MixtureSameFamily else base


def _over_time(function: Callable[[Any, int], Any], site: WholeSite, bases: Any, k: int) -> Any:
    """A function of a site's distribution; in a `scan`, of that at each step, with time first."""
    if len(bases) == 1:
        return function(bases[0], k)

    def beside_first(base: Any) -> Any:
        pair = jnp.broadcast_arrays(function(bases[0], k), function(base, k))
        return [promote(x, len(site.first.shape)) for x in pair]

    first, later = jax.vmap(beside_first, axis_size=len(site.values) - 1)(bases[1])
    return jnp.concatenate([first[:1], later])


def _shares(latent: WholeSite, posterior: np.ndarray) -> np.ndarray:
    count = posterior.shape[-1]
    owners = [site for site in latent.parts if site.role == "latent"]
    present = latent.unmasked.reshape(*posterior.shape[:-1], -1).any(-1)
    if not present.any():  # Its own distribution then says nothing.
        return posterior.reshape(-1, count).mean(0)
    if latent.first.step and not owners[0].is_choice:
        return posterior[present].mean(0)
    low = graph.variables(owners[0].value, "latent")[0].settings["low"]
    bases = latent.evaluate([site.base for site in owners])
    values = low + np.arange(count)
    return np.exp([_over_time(lambda d, z: d.log_prob(z), latent, bases, z) for z in values])
