"""Matrix factorisations that are safe and quick in batches.

On a CPU, jaxlib splits a large batch of LAPACK work over XLA's threads and blocks one of them to
wait, so the program hangs when as many such calls run at once as there are threads. LAPACK's own
threads also spin against XLA's, which can slow a pass tenfold. So the factorisations of each pass
are array code unless they are large, and `eigh` takes a large batch in turns. Outside a trace they
are NumPy's.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxem.support.arrays import under_transform

UNSPLIT_WORK = 10_000
"""A batch's count times its size cubed, safely under what jaxlib splits."""
LARGEST_IN_ARRAYS = 96
"""A larger matrix is factorised by LAPACK, one at a time."""
FEW_SUMS, LONG_SUM, STRANDS = 24, 2048, 8
DIRECTIONS_AT_ONCE = 32
"""How many columns of a Hessian are computed together, which bounds its memory."""


def matmul(left: Any, right: Any) -> Any:
    return jnp.matmul(left, right, precision="highest") if under_transform() else left @ right


def long_matmul(left: Array, right: Array) -> Array:
    """For a few long sums, a CPU's matrix product is several times slower than plain arithmetic."""
    length = left.shape[-1]
    if left.shape[-2] * right.shape[-1] > FEW_SUMS or length < LONG_SUM or length % STRANDS:
        return matmul(left, right)
    both = lax.optimization_barrier((left, right.mT))  # or each strand would compute them again
    strands = zip(*(jnp.split(each, STRANDS, -1) for each in both), strict=True)
    products = [a[..., :, None, :] * b[..., None, :, :] for a, b in strands]
    return lax.optimization_barrier(sum(products[1:], products[0])).sum(-1)


def gradient_and_hessian(function: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """In the last axis of `x`. Along any others the function must be a sum of separate parts."""
    gradient, curve = jax.linearize(jax.grad(function), x)
    size = x.shape[-1]
    # Equal batches compile once; one that is never full needs no loop.
    divisors = (n for n in range(DIRECTIONS_AT_ONCE, 0, -1) if size % n == 0)
    batch = next(divisors) if size >= DIRECTIONS_AT_ONCE else DIRECTIONS_AT_ONCE
    directions = jnp.eye(size, dtype=x.dtype)
    columns = lax.map(lambda e: curve(jnp.broadcast_to(e, x.shape)), directions, batch_size=batch)
    return gradient, jnp.moveaxis(columns, 0, -1)


def eigh(matrices: Any) -> Any:
    return _eigh(matrices) if under_transform() else np.linalg.eigh(matrices)


def singular_values(matrix: Any) -> Any:
    if under_transform():
        return jax.custom_batching.sequential_vmap(jnp.linalg.svdvals)(matrix)
    return np.linalg.svdvals(matrix)


def cholesky(matrices: Any) -> Any:
    """NaN, in the last entry at least, for a matrix that is not positive definite."""
    return _cholesky(matrices) if under_transform() else _or_nan(np.linalg.cholesky, matrices)


def invert_lower(lower: Any) -> Any:
    # LAPACK does not pivot on an upper triangle, so this is plain substitution there too.
    return _invert_lower(lower) if under_transform() else _or_nan(np.linalg.inv, lower.mT).mT


def _or_nan(function: Callable[[Any], Any], matrices: Any) -> Any:
    try:
        return function(matrices)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full_like(matrices, np.nan)
        return np.stack([_or_nan(function, each) for each in matrices])


@jax.custom_batching.custom_vmap
def _eigh(matrices: Array) -> tuple[Array, Array]:
    size = matrices.shape[-1]
    flat, most = matrices.reshape(-1, size, size), max(1, UNSPLIT_WORK // size**3)
    if len(flat) <= most:
        return tuple(jnp.linalg.eigh(matrices))
    values, vectors = lax.map(jnp.linalg.eigh, flat, batch_size=most)
    return values.reshape(matrices.shape[:-1]), vectors.reshape(matrices.shape)


_eigh.def_vmap(lambda size, batched, matrices: (_eigh(matrices), (True, True)))


def _one_by_one(function: Callable[[Array], Array], matrices: Array) -> Array:
    flat = matrices.reshape(-1, *matrices.shape[-2:])
    return jax.vmap(jax.custom_batching.sequential_vmap(function))(flat).reshape(matrices.shape)


def _eliminate(rows: Array, lower: Array | None) -> Array:
    """Forward substitution by `lower`; if None, by the Cholesky factor of `rows`, as it appears."""
    position = np.arange(rows.shape[-1])[:, None]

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
def _cholesky(matrix: Array) -> Array:
    if matrix.shape[-1] > LARGEST_IN_ARRAYS:
        return _one_by_one(jnp.linalg.cholesky, matrix)
    return jnp.where(
        np.tri(matrix.shape[-1], dtype=bool), _eliminate((matrix + matrix.mT) / 2, None).mT, 0
    )


@jax.custom_jvp
@jax.jit
def _invert_lower(lower: Array) -> Array:
    if (size := lower.shape[-1]) > LARGEST_IN_ARRAYS:
        identity = jnp.eye(size, dtype=lower.dtype)
        return _one_by_one(lambda one: solve_triangular(one, identity, lower=True), lower)
    return _eliminate(
        jnp.broadcast_to(np.eye(lower.shape[-1], dtype=lower.dtype), lower.shape), lower
    )


@_invert_lower.defjvp
def _invert_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = invert_lower(*primals)
    return inverse, -matmul(matmul(inverse, jnp.tril(tangents[0])), inverse)


@_cholesky.defjvp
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
