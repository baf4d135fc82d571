"""From an exception in the user's model to a message that names the site and the cause."""

import traceback
from typing import Any

import jax
import scipy.sparse

from jaxem.support.arrays import is_array
from jaxem.support.errors import DataError, ModelError

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.UnexpectedTracerError,
)


def explained(error: Exception, leaves: list[Any]) -> Exception:
    """`leaves` are those of the model's arguments."""
    model = f"The model{_place(error)}"
    if any(is_array(leaf) and not leaf.size for leaf in leaves):
        return DataError(f"{model} was given no rows: an argument is empty.")
    if any(map(scipy.sparse.issparse, leaves)):
        return DataError(f"{model} cannot use a sparse matrix. Pass `matrix.toarray()`.")
    if isinstance(error, jax.errors.UnexpectedTracerError):
        return ModelError(
            f"{model} has a site inside one of JAX's own transformations, or a derivative rule "
            "that closes over a parameter or a latent. Use NumPyro's `scan` or a plate for sites, "
            "and pass such values to the function as arguments."
        )
    if isinstance(error, NEEDS_VALUES):
        return ModelError(
            f"{model} uses Python or NumPy on a parameter, a latent or traced data. Use "
            "`jnp.where` for `if`, and `jnp.asarray(table)[z]` to index a list or array."
        )
    if "broadcast" in str(error):
        return ModelError(
            f"{model} has shapes that do not match: {error} Give each axis of the data a plate or "
            "`to_event`, and give masks and weights one entry a row."
        )
    if isinstance(error, AssertionError):
        last = traceback.extract_tb(error.__traceback__)[-1]
        if "occupied_dims" in str(last.line):
            return ModelError(f"{model} opens a plate at a `dim` that an outer plate has taken.")
        condition = str(error) or f"`{str(last.line).removeprefix('assert ')}`"
        return ModelError(f"{model} breaks a rule of `{last.name}`: {condition}")
    return ModelError(f"{model} raised {type(error).__name__}: {error}")


def _place(error: Exception) -> str:
    """The site that NumPyro was handling when it raised, if any."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "numpyro.primitives" and "name" in frame.f_locals:
            return f", at {frame.f_locals['name']!r},"
    return ""
