"""Run a fitted program forwards, and put what it draws where its observations came from."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.checking.simulation.redraw import Draw, Redraw, explanation, refusal
from jaxem.checking.simulation.sites import Arrays, WholeSite, arguments_with, arrays_of, sites_of
from jaxem.fit import Fit
from jaxem.program import graph
from jaxem.program.layout import Group
from jaxem.program.masks import exposed
from jaxem.program.read import Constants
from jaxem.support.errors import ModelError
from jaxem.support.locking import running_model

Sources = dict[str, tuple[int, np.ndarray]]
"""By site, an argument and some flat positions in it."""

SAME_DRAW = 1e-12
"""The relative difference that rounding leaves between two runs that compute the same thing."""
SAME_LIKELIHOOD = 1e-6
"""Likewise between the log-likelihoods of weighted and repeated rows, even in single precision."""

_READS_DATA = (
    "its distribution or mask reads the observed data. Use the value that `numpyro.sample` "
    "returns, or pass what is to stay fixed as an argument of its own"
)
_NO_SOURCE = (
    "what it observes are not entries of one argument, each used once. Transform the data before "
    "passing it to the model"
)


class Simulator:
    """Draws a batch of data sets from a fit with no weights. `keys` are for a trial of that.

    Raises a `ModelError` if a draw would not be a draw from the density that was fitted.
    """

    def __init__(self, fit: Fit, keys: jax.Array):
        problem, _, constants = fit._call.bound()
        description = problem.plan.description
        for group in description.groups:
            _require_drawable(group, constants)
        self._fit, self._arrays, self._sites = fit, arrays_of(fit), sites_of(fit, {})
        self._fixed = {prior.name: None for prior in description.priors}
        draws = self._run(keys, {})
        for name in (name for name, draw in draws.items() if not (draw.log_prob > -np.inf).all()):
            raise refusal(name, "NumPyro draws values of it to which its `log_prob` gives no mass")
        self._sources = self._locate()
        self._require_data_unread(keys, draws)

    def __call__(self, keys: jax.Array) -> Arrays:
        """The arguments that hold observations, with a first axis for the keys."""
        return self._fill(self._run(keys, {}))

    def _run(self, keys: jax.Array, arrays: Arrays) -> dict[str, Draw]:
        """For each key, a draw of every latent and observed site."""
        args, kwargs = arguments_with(self._fit, jax.tree.map(jnp.array, self._arrays | arrays))
        sites = {site.first.origin: site for site in self._sites.values()}

        def run(key: jax.Array, params: Any) -> dict[str, Draw]:
            redraw = Redraw(sites, self._fixed | params, key)
            try:
                with running_model(), redraw:
                    self._fit.model(*args, **kwargs)
            except ModelError:
                raise
            except Exception as error:
                where = "".join(f" after site {name!r}" for name in list(redraw.draws)[-1:])
                raise ModelError(
                    f"The model cannot be simulated: it fails on drawn values{where}"
                    f"{explanation(error)}. Make it run under `Predictive`."
                ) from error
            return redraw.draws

        # Batched parameters are traced, so NumPyro does not reject the padding that they meet.
        params = jax.tree.map(lambda x: np.stack([np.asarray(x)] * len(keys)), self._fit.params)
        return jax.device_get(jax.vmap(run)(keys, params))

    def _locate(self) -> Sources:
        """Where each site's present entries come from."""
        sites = {name: s for name, s in self._sites.items() if s.is_observed and s.present.any()}
        sources = _sources(self._fit, sites, lambda s: s.values[sites[s.first.name].present])
        uses = {i: np.zeros(x.size, int) for i, x in self._arrays.items()}
        for name, site in sites.items():
            choices = graph.variables([part.value for part in site.parts if part.is_choice])
            if set(graph.variables([part.masks for part in site.parts])) - set(choices):
                raise refusal(name, "a latent masks it, so its gaps would move from draw to draw")
            if name not in sources or any(step.value.reads for step in site.steps):
                raise refusal(name, _NO_SOURCE)
            i, places = sources[name]
            np.add.at(uses[i], places, 1)
            if uses[i].max() > 1:
                raise refusal(name, _NO_SOURCE)
        return sources

    def _fill(self, draws: dict[str, Draw]) -> Arrays:
        filled: Arrays = {}
        for name, (i, places) in self._sources.items():
            array, drawn = self._arrays[i], draws[name].value[:, self._sites[name].present]
            stack = filled.get(i, np.stack([array] * len(drawn)))
            # Whole-numbered measurements become real, but true and false stay so.
            if array.dtype != bool or drawn.dtype.kind == "f" or drawn.max() > 1:
                stack = stack.astype(np.result_type(stack, drawn))
            filled[i] = np.ascontiguousarray(stack)
            filled[i].reshape(len(drawn), -1)[:, places] = drawn
        return filled

    def _require_data_unread(self, keys: jax.Array, draws: dict[str, Draw]) -> None:
        """The same keys must give the same draws and masks, whatever data the arguments hold.

        The graph cannot show this: there an argument and what `sample` returns are one node.
        """
        same, stacks = partial(np.allclose, rtol=SAME_DRAW, atol=0), self._fill(draws)
        trials = [{i: stack[row] for i, stack in stacks.items()} for row in range(len(keys))]
        for name, again in self._run(keys, trials[0]).items():
            kept, (value, log_prob) = self._sites[name].present, draws[name]
            if not (same(again.value[:, kept], value[:, kept]) and same(again.log_prob, log_prob)):
                raise refusal(name, _READS_DATA)
        for row, trial in enumerate(trials):
            for name, site in sites_of(self._fit, trial).items():
                kept = self._sites[name].present
                if not np.array_equal(site.present, kept):
                    raise refusal(name, _READS_DATA)
                if site.is_observed and not same(site.values[kept], draws[name].value[row][kept]):
                    raise refusal(name, _NO_SOURCE)


def _require_drawable(group: Group, constants: Constants) -> None:
    for member in group.members:
        name, read = member.site.name, exposed(group, member)
        if member.site.role == "factor":
            raise refusal(name, "it is a `factor`, which changes the density but not the draws")
        if read and member.own.settings["size"] > 1 and graph.evaluate(read, constants).any():
            others = (m for m in group.members if m is not member and member.own in m.latents)
            readers = " or ".join(sorted({repr(m.site.name) for m in others})) or "its next step"
            raise refusal(
                name,
                f"{readers} reads it where it is masked. There each of its values has weight 1, "
                "which no draw follows. Leave it unmasked",
            )


def _sources(fit: Fit, sites: dict[str, WholeSite], part: Callable[[WholeSite], Any]) -> Sources:
    """For each site whose `part` is a copy of some entries of an argument, which those are.

    With an argument's entries numbered, the part holds the numbers of those that it copies.
    """
    sources: Sources = {}
    for i, array in arrays_of(fit).items():
        names = [n for n, s in sites.items() if n not in sources and np.isin(part(s), array).all()]
        tags = 1 + np.arange(array.size, dtype=np.result_type(array, int)).reshape(array.shape)
        tags += array.size * (tags == array)  # or an entry would pass for its own number
        tags[np.isnan(array)] = array[np.isnan(array)]
        # The model fails if it has another use for this argument.
        with suppress(ValueError, LookupError):
            numbered = sites_of(fit, {i: tags}) if names else {}
            for name in (name for name in names if np.isin(part(numbered[name]), tags).all()):
                places = (part(numbered[name]).astype(int) - 1) % array.size
                if np.array_equal(array.flat[places], part(sites[name])):
                    sources[name] = i, places
    return sources


def with_rows_repeated(fit: Fit) -> Fit:
    """The same fit with no frequency weights, since each counted row needs a draw of its own."""
    weights, arrays = np.asarray(fit.unit_weights()), arrays_of(fit)
    if (weights == 1).all():
        return fit
    counts = weights.astype(int)
    sites = {name: site for name, site in sites_of(fit, {}).items() if (site.weights != 1).any()}
    for i, places in _sources(fit, sites, lambda site: site.weights.ravel()).values():
        arrays[i] = arrays[i].copy()
        arrays[i].flat[places] = 1
    rows = {i: np.repeat(x, counts, 0) for i, x in arrays.items() if x.shape[:1] == counts.shape}
    args, kwargs = arguments_with(fit, rows)
    # Which arguments run along the rows is a guess from their lengths, so the result is checked.
    with suppress(ValueError):
        moved = fit.with_data(*args, **kwargs)
        same = np.isclose(moved.log_likelihood, fit.log_likelihood, rtol=SAME_LIKELIHOOD)
        is_plain = np.array_equal(moved.unit_weights(), np.ones(counts.sum()))
        if same and is_plain and (counts == weights).all():
            return moved
    raise ModelError(
        f"Sites {list(sites)} have frequency weights that cannot be simulated. Pass them to "
        "`handlers.scale` from an argument, one whole number for each row, or repeat the rows."
    )
