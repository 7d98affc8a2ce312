"""Dense linear algebra for few unknowns, as plain arithmetic that fuses with its neighbours.

The factorisations are loops over columns, since unrolling pays only for the very smallest.
Beyond `SMALL` columns the work goes to LAPACK. A set of vectors is a list of arrays, or one array
with the vectors along its first axis.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.base import xla

SMALL = 32
_WRITTEN_OUT = 12  # vectors whose inner products are compiled one by one
_TINY = 4  # beyond which XLA repeats the work of scalars in many fusions


def product(a: Array, b: Array) -> Array:
    """`a @ b` for a matrix or vector `a` and a vector `b`."""
    return jnp.sum(a * b, axis=-1)


def norm(vector: Array) -> Array:
    """The Euclidean length."""
    return jnp.sqrt(product(vector, vector))


def diagonal(matrix: Array) -> Array:
    """`jnp.diagonal`, which compiles to a gather, as a slice."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


@jax.custom_jvp
def sums(terms: Sequence[Array]) -> list[Array]:
    """Sum each of several arrays of one shape, in one pass over them."""
    zeros = [np.zeros((), term.dtype) for term in terms]
    axes = tuple(range(terms[0].ndim))
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), axes)


sums.defjvp(lambda terms, changes: (sums(*terms), [jnp.sum(change) for change in changes[0]]))


def gram(vectors: Sequence[Array] | Array) -> Array:
    """The inner product of each vector with each."""
    count = len(vectors)
    if count > SMALL + 1:
        matrix = jnp.asarray(vectors).reshape(count, -1)
        return xla.matmul(matrix, matrix.T)
    # Tiles of 3 by 4 keep their sums in the 16 vector registers of AVX2. One reduction for each
    # entry, one for all of them, and a matrix product all measured 2 to 10 times slower.
    apart = lax.optimization_barrier([vector.ravel() for vector in vectors])
    if count > _WRITTEN_OUT:
        return _gram_in_a_loop(jnp.stack(apart))
    pairs = [(i, j) for i in range(count) for j in range(i + 1)]
    pairs.sort(key=lambda pair: (pair[0] // 3, pair[1] // 4))
    groups = -(-len(pairs) // 12)
    edges = np.linspace(0, len(pairs), groups + 1).round().astype(int)
    entries = []
    for start, stop in itertools.pairwise(edges):
        entries += sums([lax.mul(apart[i], apart[j]) for i, j in pairs[start:stop]])
    place = np.zeros((count, count), np.int32)
    for k, (i, j) in enumerate(pairs):
        place[i, j] = place[j, i] = k
    return jnp.stack(entries).at[place].get(mode="promise_in_bounds")


def _gram_in_a_loop(rows: Array) -> Array:
    """The same tiles in a loop, so that one is compiled. Those at the edges overlap."""
    count = len(rows)
    corners = [(i, j) for i in range(0, count, 3) for j in range(0, min(i + 3, count), 4)]

    def add(matrix: Array, corner: Array) -> tuple[Array, None]:
        i, j = corner
        left = [entry(rows, i + k) for k in range(3)]
        right = [entry(rows, j + k) for k in range(4)]
        tile = jnp.stack(sums([lax.mul(a, b) for a in left for b in right])).reshape(3, 4)
        return lax.dynamic_update_slice(matrix, tile, (i, j), allow_negative_indices=False), None

    inside = jnp.asarray(np.minimum(corners, [count - 3, count - 4]), jnp.int32)
    lower = lax.scan(add, jnp.zeros((count, count), rows.dtype), inside)[0]
    return jnp.where(np.tri(count, dtype=bool), lower, lower.T)


def triangle(vectors: Sequence[Array] | Array) -> Array:
    """The R of a QR factorisation, with the vectors as columns. R'R is `gram(vectors)`."""
    count = len(vectors)
    # Fused into the stack, each vector would repeat the work that they share.
    rows = jnp.asarray(lax.optimization_barrier(vectors)).reshape(count, -1)
    if count > SMALL + 1:
        factor = jnp.linalg.qr(rows.T, mode="r")
        return jnp.pad(factor, ((0, count - len(factor)), (0, 0)))
    index = jnp.arange(count)

    # Modified Gram-Schmidt, whose R is as accurate as Householder's.
    def remove(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, factor = carry
        row = entry(rows, k)
        inner = jnp.where(index >= k, product(rows, row), 0)
        square = jnp.where(entry(inner, k) == 0, 1, entry(inner, k))
        rows = rows - (inner / square)[:, None] * row
        return rows, lax.dynamic_update_index_in_dim(factor, inner / jnp.sqrt(square), k, 0)

    return lax.fori_loop(0, count, remove, (rows, jnp.zeros((count, count), rows.dtype)))[1]


def cholesky(matrix: Array) -> Array:
    """The lower factor. It is not finite unless `matrix` is positive definite."""
    if len(matrix) > SMALL:
        return lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    index = np.arange(len(matrix))

    def extend(upper: Array, k: Array) -> tuple[Array, None]:
        rest = entry(matrix, k) - jnp.sum(entry(upper.T, k)[:, None] * upper, axis=0)
        row = jnp.where(index >= k, rest * lax.rsqrt(entry(rest, k)), 0)
        return lax.dynamic_update_index_in_dim(upper, row, k, 0), None

    return lax.scan(extend, jnp.zeros_like(matrix), jnp.asarray(index, jnp.uint32))[0].T


def regress_gram(matrix: Array, use: Array, tolerance: float) -> tuple[Array, Array, Array]:
    """Regress the last of some vectors on the others, given their inner products.

    The last entry of `matrix`, that vector's own square, must be given as zero.
    Only vectors marked in `use` take part, less any whose independent part has a squared length
    under `tolerance` times its own. Returns the coefficients, the sum of squares that they
    explain, and the inverse of the inner products. Vectors left out have zeros in both.
    """
    count = len(use)
    if count <= _TINY:
        return _regress_entries(matrix, use, tolerance)
    own = diagonal(matrix)[:count]
    if count > SMALL:
        both = use[:, None] & use
        ridge = jnp.diag(jnp.where(use, tolerance * own, 1))
        factor = jnp.linalg.cholesky(jnp.where(both, matrix[:count, :count], 0) + ridge)
        root = lax.linalg.triangular_solve(
            factor, jnp.diag(use.astype(factor.dtype)), left_side=True, lower=True
        )
        return _from_root(root, product(root, matrix[count, :count]))
    least = jnp.where(use, tolerance * own, jnp.inf)

    # The sweep operator: Gauss-Jordan elimination in place, which can pass over any pivot.
    def sweep(k: Array, matrix: Array) -> Array:
        row, here = entry(matrix, k), (jnp.arange(count + 1) == k).astype(matrix.dtype)
        reciprocal = jnp.where(entry(row, k) > entry(least, k), 1 / entry(row, k), 0)
        line = row * (1 - here) - here
        line, scaled, others = lax.optimization_barrier((line, line * reciprocal, 1 - here))
        return matrix * others[:, None] * others - scaled[:, None] * line

    matrix = lax.fori_loop(0, count, sweep, matrix)
    return matrix[count, :count], -matrix[count, count], -matrix[:count, :count]


def _regress_entries(matrix: Array, use: Array, tolerance: float) -> tuple[Array, Array, Array]:
    """By L D L', with each entry a scalar of its own. An inverse that is not read is not made."""
    count = len(use)
    rest = {(i, j): matrix[i, j] for i in range(count + 1) for j in range(i + 1)}
    least = [jnp.where(use[k], tolerance * rest[k, k], jnp.inf) for k in range(count)]
    lower, inverse, rows = {}, jnp.zeros((count, count), matrix.dtype), list[Array]()
    for k in range(count):
        reciprocal = jnp.where(rest[k, k] > least[k], 1 / rest[k, k], 0)
        for i in range(k + 1, count + 1):
            lower[i, k] = lax.mul(rest[i, k], reciprocal)
            for j in range(k + 1, i + 1):
                rest[i, j] = lax.sub(rest[i, j], lax.mul(lower[i, k], rest[j, k]))
        unit = jnp.asarray(np.arange(count) == k, matrix.dtype)
        rows.append(unit - sum(lower[k, j] * rows[j] for j in range(k)))  # of the inverse of L
        inverse += (reciprocal * rows[k])[:, None] * rows[k]
    for k, i in reversed(list(itertools.combinations(range(count), 2))):
        lower[count, k] = lax.sub(lower[count, k], lax.mul(lower[i, k], lower[count, i]))
    return jnp.stack([lower[count, k] for k in range(count)]), -rest[count, count], inverse


def is_definite(matrix: Array, use: Array, slack: float) -> Array:
    """Whether the rows and columns in `use` are positive definite, given a relative `slack`."""
    matrix = matrix + slack * jnp.diag(jnp.abs(diagonal(matrix)))
    inverse = regress_gram(jnp.pad(matrix, (0, 1)), use, 0.0)[2]
    return jnp.all(~use | (diagonal(inverse) > 0))


def regress(vectors: Array, use: Array, tolerance: float) -> tuple[Array, Array, Array]:
    """As `regress_gram`, from the vectors themselves, so that the condition is not squared."""
    count, length = len(use), vectors.shape[1]
    own = product(vectors, vectors)[:count]
    if count > SMALL:
        unit = jnp.where(use & (own > 0), lax.rsqrt(own), 0)
        left, singular, right = jnp.linalg.svd(vectors[:count] * unit[:, None], False)
        keep = singular**2 > tolerance
        root = jnp.where(keep, 1 / singular, 0)[:, None] * left.T * unit
        return _from_root(root, jnp.where(keep, product(right, vectors[count]), 0))
    index = jnp.arange(count + 1)
    least = jnp.where(use, tolerance * own, jnp.inf)

    # Gram-Schmidt again. Each row carries, after its entries, the combination that it now is.
    def remove(k: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, explained, inverse = carry
        row = entry(rows, k)
        inner = product(rows[:, :length], row[:length])
        reciprocal = jnp.where(entry(inner, k) > entry(least, k), 1 / entry(inner, k), 0)
        combination = row[length:]
        return (
            rows - jnp.where(index > k, inner * reciprocal, 0)[:, None] * row,
            explained + inner[count] ** 2 * reciprocal,
            inverse + (combination * reciprocal)[:, None] * combination,
        )

    rows = jnp.concatenate([vectors, jnp.eye(count + 1, count, dtype=vectors.dtype)], axis=1)
    start = rows, jnp.zeros((), rows.dtype), jnp.zeros((count, count), rows.dtype)
    rows, explained, inverse = lax.fori_loop(0, count, remove, start)
    return -rows[count, length:], explained, inverse


def entry(array: Array, k: Any) -> Array:
    """`array[k]` for an index that is known to be in range."""
    if isinstance(k, int):
        return lax.index_in_dim(array, k, keepdims=False)
    return lax.dynamic_index_in_dim(array, k, keepdims=False, allow_negative_indices=False)


def _from_root(root: Array, projection: Array) -> tuple[Array, Array, Array]:
    """The results of a regression from a root of the inverse and the target in that basis."""
    inverse = xla.matmul(root.T, root)
    return product(root.T, projection), product(projection, projection), inverse
