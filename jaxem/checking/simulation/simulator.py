"""Run a fitted program forwards, and put what it draws where its observations came from.

Numbering the entries of an argument shows where each observation came from, so covariates, padding
and gaps stay as they are.
"""

from collections import OrderedDict
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from jaxem.checking.simulation.arguments import Arrays, arguments_with, arrays_of
from jaxem.checking.simulation.redraw import Draw, Plan, Redraw, explanation, refusal
from jaxem.fit import Fit
from jaxem.support.errors import ModelError
from jaxem.support.locking import running_model

Draws = dict[str, Draw]
"""By site, with a first axis for the keys."""

SAME = 1e-12
"""The relative difference allowed between two runs that compute the same thing."""


class Simulator:
    """Draws a batch of data sets from a fit with no weights. `keys` are for a trial of that.

    Raises a `ModelError` if a draw would not be a draw from the density that was fitted.
    """

    def __init__(self, fit: Fit, keys: jax.Array):
        self._fit, self._arrays = fit, arrays_of(fit)
        self._indices: Any = frozenset()
        try:
            draws = self._run(keys, {})
        except ModelError:
            draws = self._run_with_indices(keys)
        for name, draw in draws.items():
            _require_plain(name, draw)
            self._require_unread(keys, name, draws)
        sites = {name: draw for name, draw in draws.items() if draw.given is not None}
        self._present = {name: site.present[0] for name, site in sites.items()}
        self._sources = self._locate(keys, sites)

        # The same keys must give the same draws and densities, whatever data the arguments hold.
        trial = {i: stack[0] for i, stack in self._fill(sites).items()}
        for name, again in self._run(keys, trial).items():
            same = _alike(again, draws[name])
            if name in sites:
                kept = self._present[name]
                same &= np.array_equal(again.given[0][kept], sites[name].drawn[0][kept])
                same &= bool((again.present == kept).all())
            if not same:
                raise refusal(
                    name,
                    "its distribution or mask reads the observed data. Use the value that "
                    "`numpyro.sample` returns, or pass what is to stay fixed as an argument of "
                    "its own",
                )

    def __call__(self, keys: jax.Array) -> Arrays:
        """The arguments that hold observations, with a first axis for the keys."""
        return self._fill(self._run(keys, {}))

    def _run(self, keys: jax.Array, arrays: Arrays, held: dict[str, Any] | None = None) -> Draws:
        """For each key, a draw of every latent and observed site."""
        args, kwargs = arguments_with(self._fit, jax.tree.map(jnp.array, self._arrays | arrays))

        def run(key: jax.Array, params: Any, held: dict[str, Any]) -> Draws:
            redraw = Redraw(Plan(params, self._indices, held))
            seeded, fitted = handlers.seed(rng_seed=key), handlers.substitute(data=params)
            try:
                with running_model(), seeded, fitted, redraw:
                    self._fit.model(*args, **kwargs)
            except ModelError:
                raise
            except Exception as error:
                where = "".join(f" after site {name!r}" for name in list(redraw.draws)[-1:])
                raise ModelError(
                    f"The model cannot be simulated: it fails on drawn values{where}"
                    f"{explanation(error)}. Make it run under `Predictive`."
                ) from error
            return OrderedDict(redraw.draws)  # JAX would sort a plain dict.

        # Batched parameters are traced, so NumPyro does not reject the padding that they meet.
        params = jax.tree.map(lambda x: np.stack([np.asarray(x)] * len(keys)), self._fit.params)
        return jax.device_get(jax.vmap(run)(keys, params, held or {}))

    def _run_with_indices(self, keys: jax.Array) -> Draws:
        """Hand the model integers at those sites where it fails on the dtype that it was given."""
        self._indices = _Everything()
        draws = self._run(keys, {})
        needed = {
            draw.own_name
            for draw in draws.values()
            if draw.given is not None and draw.given.dtype != draw.drawn.dtype
        }
        for name in sorted(needed):
            self._indices = needed - {name}
            with suppress(ModelError):
                draws, needed = self._run(keys, {}), self._indices
        self._indices = needed
        return draws

    def _require_unread(self, keys: jax.Array, name: str, draws: Draws) -> None:
        """A masked latent is drawn from its distribution, but was fitted with equal weights."""
        draw = draws[name]
        unknown = True if draw.given is None else np.isnan(draw.given)
        if draw.values is None or not (draw.masked & unknown).any():
            return
        # Each key is run with the masked entries at each value in turn.
        size = draw.values.shape[-1]
        which, position = np.divmod(np.arange(max(len(keys) // size, 1) * size), size)
        for reader, held in self._run(keys[which], {}, {draw.own_name: position}).items():
            if not _alike(held, jax.tree.map(lambda x: x[which * size], held)):
                raise refusal(
                    name,
                    f"site {reader!r} reads it where it is masked. There each of its values has "
                    "weight 1, which no draw follows. Leave it unmasked",
                )

    def _locate(self, keys: jax.Array, sites: Draws) -> dict[str, tuple[int, np.ndarray]]:
        """For each site, the argument that its present entries come from, and their positions."""
        sources: dict[str, tuple[int, np.ndarray]] = {}
        given = {name: site.given[0][self._present[name]] for name, site in sites.items()}
        for i, array in self._arrays.items():
            if not any(n not in sources and np.isin(x, array).all() for n, x in given.items()):
                continue
            tags = 1 + np.arange(array.size, dtype=np.result_type(array, int))
            try:
                tagged = self._run(keys, {i: tags.reshape(array.shape)})
            except ModelError:  # The model has another use for this argument.
                continue
            taken = np.zeros(0, int)
            for name in (name for name in given if name not in sources):
                seen = tagged[name].given[0][self._present[name]]
                if np.isin(seen, tags).all() and (not seen.size or (seen != given[name]).any()):
                    places = seen.astype(int) - 1
                    used = np.concatenate([taken, places])
                    if (array.flat[places] == given[name]).all() and len(set(used)) == len(used):
                        sources[name], taken = (i, places), used
        for name in (name for name in sites if name not in sources):
            raise refusal(
                name,
                "what it observes are not entries of one argument, each used once. Transform "
                "the data before passing it to the model, and fix a parameter with `substitute` "
                "rather than `condition`",
            )
        return sources

    def _fill(self, sites: Draws) -> Arrays:
        filled: Arrays = {}
        for name, (i, places) in self._sources.items():
            array, drawn = self._arrays[i], sites[name].drawn
            stack = filled.get(i, np.stack([array] * len(drawn)))
            # Whole-numbered measurements become real, but true and false stay so.
            if array.dtype != bool or drawn.dtype.kind == "f" or drawn.max() > 1:
                stack = stack.astype(np.result_type(stack, drawn))
            stack = np.ascontiguousarray(stack)
            stack.reshape(len(drawn), -1)[:, places] = drawn[:, self._present[name]]
            filled[i] = stack
        return filled


class _Everything:
    def __contains__(self, name: object) -> bool:
        return True


def _alike(one: Draw, other: Draw) -> bool:
    """Whether two runs drew the same present entries, with the same densities."""
    same = partial(np.allclose, rtol=SAME, atol=0, equal_nan=True)
    kept = other.present
    return same(one.drawn[kept], other.drawn[kept]) and same(one.log_prob, other.log_prob)


def _require_plain(name: str, draw: Draw) -> None:
    """Refuse a site whose draws are not once each from its density."""
    if not np.isin(draw.weight, (0, 1)).all():
        raise refusal(name, "it has weights inside its unit. Repeat those entries instead")
    if not (draw.log_prob > -np.inf).all():
        raise refusal(name, "NumPyro draws values of it to which its own `log_prob` gives no mass")
