"""Matrix factorisations that are safe in large batches.

On a CPU, jaxlib splits a large batch of LAPACK work over XLA's threads and blocks one of them to
wait. When as many such calls run at once as there are threads, the program hangs. These functions
keep each call below the size that is split, under `vmap` too, and differentiate by products alone.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

UNSPLIT_WORK = 20_000
"""A batch's count times its size cubed, safely under what jaxlib splits."""

matmul = functools.partial(jnp.matmul, precision="highest")


def _in_turn(factorise: Callable[[Array], Any]) -> Callable[[Array], Any]:
    @jax.custom_batching.custom_vmap
    def in_turn(matrices: Array) -> Any:
        batch, size = matrices.shape[:-2], matrices.shape[-1]
        count, most = math.prod(batch), max(1, UNSPLIT_WORK // size**3)
        if count <= most or jax.default_backend() != "cpu":
            return factorise(matrices)
        results = lax.map(factorise, matrices.reshape(count, size, size), batch_size=most)
        return jax.tree.map(lambda each: each.reshape(batch + each.shape[1:]), results)

    @in_turn.def_vmap
    def _(size: int, batched: Any, matrices: Array) -> Any:
        results = in_turn(matrices)
        return results, jax.tree.map(lambda _: True, results)

    return in_turn


def _invert(lower: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


eigh = _in_turn(lambda matrix: tuple(jnp.linalg.eigh(matrix)))
cholesky = jax.custom_jvp(_in_turn(jnp.linalg.cholesky))
invert_lower = jax.custom_jvp(_in_turn(_invert))


@invert_lower.defjvp
def _invert_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = invert_lower(*primals)
    return inverse, -matmul(matmul(inverse, jnp.tril(tangents[0])), inverse)


@cholesky.defjvp
def _cholesky_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower = cholesky(*primals)
    inverse = invert_lower(lower)
    white = matmul(matmul(inverse, (tangents[0] + tangents[0].mT) / 2), inverse.mT)
    return lower, matmul(lower, (jnp.tril(white) + jnp.tril(white, -1)) / 2)


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Array:
    """Stands in for JAX's primitive in a traced program."""
    if unit_diagonal:
        a = jnp.where(jnp.eye(a.shape[-1], dtype=bool), 1, a)
    inverse = invert_lower(a if lower else a.mT)
    inverse = inverse.mT if transpose_a == lower else inverse
    return matmul(inverse, b) if left_side else matmul(b, inverse)
