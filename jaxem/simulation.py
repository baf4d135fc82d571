"""Draw new data from a fit, into the very arguments that it was given.

The program is run forwards with its observed sites redrawn. Numbering the entries of an argument
shows where each observation came from, so covariates, padding and gaps stay as they are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from jaxem.arrays import is_array
from jaxem.errors import ModelError
from jaxem.fit import Fit

Arrays = dict[int, Any]
"""Some of a fit's array arguments, by position among their leaves."""


def arrays_of(fit: Fit) -> Arrays:
    leaves = jax.tree.leaves((fit.args, fit.kwargs))
    return {i: np.asarray(leaf) for i, leaf in enumerate(leaves) if is_array(leaf)}


def arguments_with(fit: Fit, arrays: Arrays) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The fit's arguments, with these arrays in place of its own."""
    leaves, tree = jax.tree.flatten((fit.args, fit.kwargs))
    return jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])


def with_rows_repeated(fit: Fit) -> Fit:
    """The same fit with no frequency weights, since each counted row needs a draw of its own."""
    weights = np.asarray(fit.unit_weights())
    if (weights == 1).all():
        return fit
    counts = weights.round().astype(int)
    rows = {i: x for i, x in arrays_of(fit).items() if x.shape[:1] == counts.shape}
    # Data can equal the weights by chance, so each candidate is tried.
    for held in (i for i, x in rows.items() if x.size == len(x) and (x.ravel() == counts).all()):
        repeated = {i: np.repeat(x, counts, axis=0) for i, x in rows.items()}
        args, kwargs = arguments_with(fit, repeated | {held: np.ones_like(repeated[held])})
        try:
            moved = fit.with_data(*args, **kwargs)
        except ValueError:
            continue
        same = np.isclose(float(moved.log_likelihood), float(fit.log_likelihood), rtol=1e-6)
        if same and np.array_equal(moved.unit_weights(), np.ones(counts.sum())):
            return moved
    raise ModelError(
        "The frequency weights of `handlers.scale` cannot be simulated. Pass them as an argument "
        "of their own, one whole number for each row, or repeat the rows instead."
    )


class _Observation(NamedTuple):
    given: Any
    drawn: Any
    present: Any


class _Redraw(Messenger):
    """Makes each observed site draw its value, and keeps what it was given."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, _Observation] = {}
        self._pending: dict[str, Any] = {}

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":  # Handlers around a `scan` do not reach its body.
            msg["args"] = (_redrawn(msg["args"][0]), *msg["args"][1:])
        elif msg["type"] == "sample" and msg["is_observed"] and not msg.get("_control_flow_done"):
            fn, given = msg["fn"], jnp.asarray(msg["value"])
            shape = jnp.broadcast_shapes(fn.shape(), given.shape)
            self._pending[msg["name"]] = jnp.broadcast_to(given, shape)
            fn = fn.expand(shape[: len(shape) - fn.event_dim])
            msg.update(fn=fn, value=None, is_observed=False)

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            carry, (trace, (outputs, sites)) = msg["value"]
            msg["value"] = carry, (trace, outputs)
            self.sites |= sites
        elif msg["type"] == "sample" and msg["name"] in self._pending:
            given = self._pending.pop(msg["name"])
            present = jnp.broadcast_to(unwrap(msg["fn"])[1], given.shape) & ~jnp.isnan(given)
            self.sites[msg["name"]] = _Observation(given, msg["value"], present)


def _redrawn(body: Callable[..., Any]) -> Callable[..., Any]:
    def step(carry: Any, inputs: Any) -> Any:
        redraw = _Redraw()
        with redraw:
            carry, outputs = body(carry, inputs)
        return carry, (outputs, redraw.sites)

    return step


def unwrap(fn: Any) -> tuple[Any, Any]:
    """A distribution without its plates, masks and `to_event`, and the entries not masked."""
    present = jnp.array(True)
    while isinstance(fn, dist.MaskedDistribution | dist.ExpandedDistribution | dist.Independent):
        if isinstance(fn, dist.MaskedDistribution):  # NumPyro has no public name for the mask.
            present &= jnp.expand_dims(fn._mask, tuple(range(-fn.event_dim, 0)))
        fn = fn.base_dist
    return fn, present


class Simulator:
    """Draws a batch of data sets from a fit with no weights. `keys` are for a trial of that.

    Raises a `ModelError` if a draw would not be a draw from the model.
    """

    def __init__(self, fit: Fit, keys: jax.Array):
        self._fit, self._arrays = fit, arrays_of(fit)
        try:
            sites, densities = self._run(keys, {})
        except ModelError:
            raise
        except (ValueError, TypeError, NotImplementedError) as error:
            raise ModelError(
                f"NumPyro cannot sample the model ({type(error).__name__}: {error}). Make it run "
                "under `Predictive`."
            ) from error
        self._present = {name: site.present[0] for name, site in sites.items()}
        self._sources = self._locate(keys, sites)

        # The same keys must give the same draws and densities, whatever data the arguments hold.
        trial = {i: stack[0] for i, stack in self._fill(sites).items()}
        again, moved = self._run(keys, trial)
        for name in densities:
            same = np.allclose(densities[name], moved[name], 1e-12, 0, equal_nan=True)
            if name in sites:
                kept = self._present[name]
                drawn = sites[name].drawn[:, kept]
                same &= np.allclose(again[name].drawn[:, kept], drawn, 1e-12, 0)
                same &= np.array_equal(again[name].given[0][kept], drawn[0])
                same &= bool((again[name].present == kept).all())
            if not same:
                raise ModelError(
                    f"Site {name!r} cannot be simulated: its distribution or mask reads the "
                    "observed data. Use the value that `numpyro.sample` returns, or pass what is "
                    "to stay fixed as an argument of its own."
                )

    def __call__(self, keys: jax.Array) -> Arrays:
        """The arguments that hold observations, with a first axis for the keys."""
        return self._fill(self._run(keys, {})[0])

    def _run(self, keys: jax.Array, arrays: Arrays) -> Any:
        """For each key, the observations and the log density of every draw."""
        args, kwargs = arguments_with(self._fit, jax.tree.map(jnp.array, self._arrays | arrays))

        def run(key: jax.Array, params: Any) -> Any:
            redraw = _Redraw()
            seeded = handlers.seed(rng_seed=key)
            with handlers.trace() as trace, seeded, handlers.substitute(data=params), redraw:
                self._fit.model(*args, **kwargs)
            drawn = {n: s for n, s in trace.items() if s["type"] == "sample" and n not in params}
            for name, site in drawn.items():
                if np.prod(site["fn"].shape()) > jnp.size(site["value"]):
                    raise ModelError(
                        f"Site {name!r} cannot be simulated: its plate shares one value. Open the "
                        "plate inside the `scan`, and give a fixed value one entry for each row."
                    )
            return redraw.sites, {n: s["fn"].log_prob(s["value"]) for n, s in drawn.items()}

        # Batched parameters are traced, so NumPyro does not reject the padding that they meet.
        params = jax.tree.map(lambda x: np.stack([np.asarray(x)] * len(keys)), self._fit.params)
        return jax.device_get(jax.vmap(run)(keys, params))

    def _locate(self, keys: jax.Array, sites: Any) -> dict[str, tuple[int, np.ndarray]]:
        """For each site, the argument that its present entries come from, and their positions."""
        sources: dict[str, tuple[int, np.ndarray]] = {}
        given = {name: site.given[0][self._present[name]] for name, site in sites.items()}
        for i, array in self._arrays.items():
            if not any(n not in sources and np.isin(x, array).all() for n, x in given.items()):
                continue
            tags = 1 + np.arange(array.size, dtype=np.result_type(array, int))
            try:
                tagged = self._run(keys, {i: tags.reshape(array.shape)})[0]
            except (ValueError, TypeError):  # The model has another use for this argument.
                continue
            taken = np.zeros(0, int)
            for name in (name for name in given if name not in sources):
                seen = tagged[name].given[0][self._present[name]]
                if np.isin(seen, tags).all() and (not seen.size or (seen != given[name]).any()):
                    places = seen.astype(int) - 1
                    used = np.concatenate([taken, places])
                    if (array.flat[places] == given[name]).all() and len(set(used)) == len(used):
                        sources[name], taken = (i, places), used
        for name in sites:
            if name not in sources or not sites[name].drawn.size:
                raise ModelError(
                    f"Site {name!r} cannot be simulated: what it observes are not entries of one "
                    "argument, each used once. Transform the data before passing it to the model, "
                    "and fix a parameter with `substitute` rather than `condition`."
                )
        return sources

    def _fill(self, sites: dict[str, _Observation]) -> Arrays:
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
