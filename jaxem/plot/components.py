"""Read an observed site's distribution under each value of the latent, by running the program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from jaxem.checking.simulation import arguments_with, arrays_of
from jaxem.checking.simulation.distributions import parts_of, unwrap
from jaxem.checking.simulation.redraw import explanation
from jaxem.fit import Fit
from jaxem.support.errors import ModelError
from jaxem.support.locking import running_model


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
        latent, decoded = next(iter(fit.latent_sites), ""), fit.decode()
        trace = _sites(fit, {})
        observed = {
            name.removesuffix("_observed") if name[:-8] + "unobserved" in trace else name: name
            for name in trace
            if trace[name]["observed"]
        }
        self.site = only(list(observed), site, "observed")
        own = trace[observed[self.site]]
        base, present = unwrap(own["fn"])
        self.data = np.where(present, np.asarray(own["value"], float), np.nan)
        if own["steps"] is not None:  # NumPyro draws the steps past the end of a series.
            self.data[int(own["steps"]) :] = np.nan
        scale = np.asarray(own["scale"])
        self.weights = np.broadcast_to(
            scale.reshape(scale.shape + (1,) * own["fn"].event_dim), self.data.shape
        )
        self.posterior = np.asarray(fit.posterior(latent)) if latent else np.ones(1)
        self._parts, self._axis = [base], None
        count = self.posterior.shape[-1]

        if type(base) in (dist.MixtureSameFamily, dist.MixtureGeneral):
            shares = np.moveaxis(np.asarray(base.mixing_distribution.probs), -1, 0)
            if type(base) is dist.MixtureGeneral:
                self._parts = [unwrap(part)[0] for part in base.component_distributions]
            else:
                part = base.component_distribution
                self._parts = [unwrap(part)[0]] * count
                self._axis = len(self._parts[0].shape()) - part.event_dim - 1
        elif latent:
            low = int(np.min(getattr(unwrap(trace[latent]["fn"])[0], "low", 0)))
            shape = decoded[latent].shape
            traces = [_sites(fit, {latent: np.full(shape, low + k)}) for k in range(count)]
            self._parts = [unwrap(t[observed[self.site]]["fn"])[0] for t in traces]
            choice, present = unwrap(trace[latent]["fn"])
            if not present.any():  # Its own distribution then says nothing.
                shares = self.posterior.reshape(-1, count).mean(0)
            elif trace[latent]["scanned"]:
                shares = self.posterior[np.broadcast_to(present, shape)].mean(0)
            else:
                shares = np.exp([choice.log_prob(jnp.array(low + k)) for k in range(count)])
        else:
            shares = np.ones(1)
        self.base, self.shares = self._parts[0], shares
        means = shares.reshape(count, -1).mean(1)
        self.labels = [f"{latent} {k} ({p:.0%})" if latent else "fit" for k, p in enumerate(means)]

    def each(self, function: Callable[[Any], Any]) -> list[Any]:
        """Something of each component's distribution, with that distribution's batch axes first."""
        values = [function(part) for part in self._parts]
        if self._axis is None or self._axis < 0:
            return values
        return [jnp.take(x, k, self._axis, mode="clip") for k, x in enumerate(values)]


class _SeriesLengths(Messenger):
    """Notes how many steps a `condition` around a scan gives each of its sites."""

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            sites = msg["value"][1][0].trace
            for _, source in msg["kwargs"]["substitute_stack"]:
                for name in sites.keys() & (source if isinstance(source, dict) else ()):
                    if jnp.ndim(source[name]) == jnp.ndim(sites[name]["value"]):
                        sites[name]["steps"] = len(source[name])


def _sites(fit: Fit, latents: dict[str, Any]) -> dict[str, dict[str, Any]]:
    def run(arrays: Any, values: Any) -> Any:
        args, kwargs = arguments_with(fit, arrays)
        model = handlers.substitute(handlers.seed(_SeriesLengths(fit.model), 0), values)
        with running_model():
            trace = handlers.trace(model).get_trace(*args, **kwargs)
        return {
            name: {
                "fn": site["fn"],
                "value": site["value"],
                "scale": 1.0 if site["scale"] is None else site["scale"],
                "observed": site["is_observed"],
                "scanned": site.get("_control_flow_done", False),
                "steps": site.get("steps"),
            }
            for name, site in trace.items()
            if site["type"] == "sample"
        }

    inputs = jax.tree.map(jnp.array, (arrays_of(fit), fit.params | latents))
    try:
        try:  # Traced first, since NumPyro rejects a concrete weight of 0 and NaN padding.
            sites = jax.jit(run)(*inputs)
        except jax.errors.JAXTypeError:
            sites = jax.tree.map(lambda leaf: leaf, run(*inputs))  # a copy, to be changed below
    except TypeError as error:
        raise ModelError(
            f"This figure needs a model that runs under `Predictive`{explanation(error)}."
        ) from error
    # A copy of a distribution forgets to validate, and would have density outside its support.
    for site in sites.values():
        for part in parts_of(site["fn"]):
            part._validate_args = True
    return sites
