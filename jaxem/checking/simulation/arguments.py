"""The arrays among a fit's arguments, and the same arguments with others in their places."""

from typing import Any

import jax
import numpy as np

from jaxem.fit import Fit
from jaxem.support.arrays import is_array
from jaxem.support.errors import ModelError

Arrays = dict[int, Any]
"""Some of a fit's array arguments, by position among their leaves."""


def arrays_of(fit: Fit) -> Arrays:
    leaves = jax.tree.leaves((fit.args, fit.kwargs))
    return {i: np.asarray(leaf) for i, leaf in enumerate(leaves) if _holds_data(leaf)}


def _holds_data(leaf: Any) -> bool:
    return is_array(leaf) and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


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
