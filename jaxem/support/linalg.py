"""Matrix factorisations that are safe and quick in batches.

On a CPU, jaxlib splits a large batch of LAPACK work over XLA's threads and blocks one of them to
wait, so the program hangs when as many such calls run at once as there are threads. LAPACK's own
threads also spin against XLA's, which can slow a pass tenfold. So the factorisations of each pass
are array code, and `eigh` takes a large batch in turns.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

UNSPLIT_WORK = 10_000
"""A batch's count times its size cubed, safely under what jaxlib splits."""

matmul = functools.partial(jnp.matmul, precision="highest")


@jax.custom_batching.custom_vmap
def eigh(matrices: Array) -> tuple[Array, Array]:
    size = matrices.shape[-1]
    flat, most = matrices.reshape(-1, size, size), max(1, UNSPLIT_WORK // size**3)
    if len(flat) <= most:
        return tuple(jnp.linalg.eigh(matrices))
    values, vectors = lax.map(jnp.linalg.eigh, flat, batch_size=most)
    return values.reshape(matrices.shape[:-1]), vectors.reshape(matrices.shape)


eigh.def_vmap(lambda size, batched, matrices: (eigh(matrices), (True, True)))


def _eliminate(rows: Array, lower: Array | None) -> Array:
    """Forward substitution by `lower`; if None, by the Cholesky factor of `rows`, as it appears."""
    position = jnp.arange(rows.shape[-1])[:, None]

    def step(j: Any, rows: Array) -> Array:
        row = lax.dynamic_index_in_dim(rows, j, -2)
        column = row.mT if lower is None else lax.dynamic_index_in_dim(lower, j, -1)
        pivot = lax.dynamic_index_in_dim(column, j, -2)
        done = row / (jnp.sqrt(pivot) if lower is None else pivot)
        return jnp.where(
            position == j, done, rows - jnp.where(position > j, column / pivot * row, 0)
        )

    return lax.fori_loop(0, rows.shape[-1], step, rows)


@jax.custom_jvp
@jax.jit
def cholesky(matrix: Array) -> Array:
    """NaN from the first column at which the matrix is not positive definite."""
    return jnp.tril(_eliminate((matrix + matrix.mT) / 2, None).mT)


@jax.custom_jvp
@jax.jit
def invert_lower(lower: Array) -> Array:
    return _eliminate(
        jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape), lower
    )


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


def cholesky_of_lower(matrix: Array, **_: Any) -> Array:
    """Stands in for JAX's primitive, which reads one triangle and fails as a whole."""
    lower = cholesky(jnp.tril(matrix) + jnp.tril(matrix, -1).mT)
    return jnp.where(lower[..., -1:, -1:] > 0, lower, jnp.nan)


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
