"""A NumPyro program as a function of its parameters and latents."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.ops.provenance import eval_provenance

from jaxem.compare.record import Arrays, CannotCheck, Findings, Record
from jaxem.compare.recorder import Recorder, packed
from jaxem.support.locking import running_model

# What JAX raises when a float or a boolean is used as an index.
_INDEX_ERRORS = (TypeError, IndexError, ValueError)


class Program:
    """A model bound to its data and its fitted parameters.

    `params` has one array for each site: a pytree, such as a network's weights, is one vector.
    `outline` is the record there, with every latent at its first value.
    """

    def __init__(self, model: Callable, args: tuple, kwargs: dict, fitted: Arrays):
        self._model = model
        self._fitted = jax.tree.map(lambda leaf: np.array(leaf, float), dict(fitted))
        self.params = {name: packed(self._fitted[name], np) for name in fitted}
        self._leaves, self._tree = jax.tree.flatten((args, kwargs))
        # Copies: a NumPy array that a float32 jit has captured stays float32 otherwise.
        self._data = {
            i: jax.device_put(np.array(leaf))
            for i, leaf in enumerate(self._leaves)
            if _holds_numbers(leaf)
        }
        # Traced data come first, since NumPyro rejects a concrete weight of 0 and NaN padding.
        try:
            self._explore(concrete=False)
        except Exception:
            try:
                self._explore(concrete=True)
            except CannotCheck:
                raise
            except Exception as error:
                raise CannotCheck(f"the model raised {describe(error)}") from error
        self.outline = self._outline()
        self._check_outline()
        self.outline = self.outline._replace(bounds=self._fixed_bounds())

    def __call__(self, params: Arrays, choices: Arrays, seed: int = 0) -> Record:
        """`choices` holds, for each latent, positions in its support."""
        # A new function each time: a cached trace would predate the findings.
        run = partial(self._run, seed)
        return (run if self._concrete else jax.jit(run))(self._data, params, choices)

    def unpacked(self, name: str, value: Any) -> Any:
        """A parameter, or a stack of them, in the form that the model declared."""
        leaves, tree = jax.tree.flatten(self._fitted[name])
        if jax.tree_util.treedef_is_leaf(tree):
            return value
        ends = np.cumsum([leaf.size for leaf in leaves])
        parts = [
            value[..., end - leaf.size : end].reshape(value.shape[:-1] + leaf.shape)
            for leaf, end in zip(leaves, ends, strict=True)
        ]
        return jax.tree.unflatten(tree, parts)

    def _explore(self, *, concrete: bool) -> None:
        """Get the model to run, with as few of its observations turned into integers as will do."""
        self._concrete, self.findings = concrete, Findings()
        found = self.findings
        while (error := self._failure()) is not None:
            if found.convertible <= found.indices:
                raise error
            found.indices |= found.convertible
        self._restore_dtypes(sorted(found.indices))

    def _restore_dtypes(self, names: list[str]) -> None:
        """Give their own dtype back to those of these sites that can keep it, by halves."""
        self.findings.indices -= set(names)
        if names and self._failure() is not None:
            self.findings.indices |= set(names)
            if half := len(names) // 2:
                self._restore_dtypes(names[:half])
                self._restore_dtypes(names[half:])

    def _failure(self) -> Exception | None:
        try:
            jax.eval_shape(lambda params: self(params, {}), self.params)
        except _INDEX_ERRORS as error:
            return error
        return None

    def _outline(self, seed: int = 0) -> Record:
        return jax.device_get(jax.jit(lambda params: self(params, {}, seed))(self.params))

    def _check_outline(self) -> None:
        """Note the sites with gaps, and refuse what no objective can be given for."""
        found = self.findings
        if found.asks_for_keys:
            for name, other in self._outline(seed=1).log_probs.items():
                if not np.array_equal(other, self.outline.log_probs[name], equal_nan=True):
                    raise CannotCheck(f"the density of site '{name}' depends on `prng_key`")
        found.with_gaps = {name for name, gap in self.outline.gaps.items() if gap}
        for name in sorted(found.with_gaps & found.indices - found.latents.keys()):
            raise CannotCheck(f"site '{name}' has missing values, and is used as an index")

    def _fixed_bounds(self) -> Arrays:
        """The bounds of priors that no parameter moves."""
        if not (bounds := self.outline.bounds):
            return {}
        moved = eval_provenance(lambda params: self(params, {}).bounds, params=self.params)
        return {name: ends for name, ends in bounds.items() if not any(moved[name])}

    def _run(self, seed: int, data: dict[int, Any], params: Arrays, choices: Arrays) -> Record:
        leaves = [data.get(i, leaf) for i, leaf in enumerate(self._leaves)]
        args, kwargs = jax.tree.unflatten(self._tree, leaves)
        values = {name: self.unpacked(name, value) for name, value in params.items()}
        recorder = Recorder(self.findings, values, choices, seed)
        with running_model(), _eagerly() if self._concrete else nullcontext(), recorder:
            self._model(*args, **kwargs)
        return recorder.record


def describe(error: Exception) -> str:
    """An exception's class and the first line of its message."""
    first_line = str(error).partition("\n")[0].rstrip(".")
    return type(error).__name__ + (f": {first_line}" if first_line else "")


def _holds_numbers(leaf: Any) -> bool:
    is_array = isinstance(leaf, np.ndarray | jax.Array)
    return is_array and isinstance(leaf.dtype, np.dtype) and leaf.dtype.kind in "biuf"


@contextmanager
def _eagerly() -> Iterator[None]:
    """Keep the data concrete. NumPyro then warns of each density of 0, which is no fault here."""
    with jax.ensure_compile_time_eval(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Out-of-support values")
        yield
