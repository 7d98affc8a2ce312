"""Matrix arithmetic for filters. Small products are plain arithmetic, which fuses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base.linalg import SMALL

MOST_LOSS = 1e5  # the factor by which a subtraction may magnify rounding without a doubt

_TINY = 512  # multiplications in a product, up to which any layout of its operands is fast
_UNROLLED = 4  # passes of a loop; more are slow to compile


def times(a: Array, b: Array) -> Array:
    """`a @ b` for a matrix `a` and a matrix or vector `b`, at full precision on any device."""
    if min(a.shape) > SMALL or a.size * (b.size // max(len(b), 1)) > 2 * SMALL**3:
        # XLA would fold a transpose of `a` into the product, and then pass over its best routine.
        return jnp.matmul(lax.optimization_barrier(a), b, precision="highest")
    if b.ndim == 1:
        return jnp.sum(a * b, axis=-1)
    product = jnp.sum(a[:, :, None] * b, axis=1)
    return product if a.size * b.shape[1] <= _TINY else lax.optimization_barrier(product)


def transposed(matrix: Array) -> Array:
    """`matrix.T` as the right operand of `times`: written out, so that the product vectorises."""
    if len(matrix) > SMALL or matrix.size * len(matrix) <= _TINY:
        return matrix.T
    return lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.T.shape)


def weighted_gram(rows: Array, weights: Array) -> Array:
    """`rows @ diag(weights) @ rows.T`."""
    return times(rows * weights, transposed(rows))


def congruent(a: Array, cov: Array) -> Array:
    """The covariance of `a @ x`, from that of `x`."""
    return times(times(a, cov), transposed(a))


def symmetric(matrix: Array) -> Array:
    """The symmetric part."""
    return (matrix + matrix.T) / 2


def repeat(count: int, change: Callable[[Any], Any], value: Any) -> Any:
    """`change` applied `count` times, in a loop that reverse mode can pass through."""
    return lax.scan(lambda value, _: (change(value), None), value, length=count)[0]


def ratio(a: Array | float, b: Array) -> Array:
    """`a / b`, and 0 with a finite derivative where `b` is 0."""
    return a * jnp.where(b == 0, 0, 1 / jnp.where(b == 0, 1, b))


def each(body: Callable[[Any, Any], Any], carry: Any, count: int, unrolled: int = _UNROLLED) -> Any:
    """`lax.scan` over `range(count)`. A short loop is unrolled, which halves its time."""
    if count > unrolled:
        return lax.scan(body, carry, jnp.arange(count))
    results = []
    for k in range(count):
        carry, result = body(carry, k)
        results.append(result)
    return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *results)


def rounding(like: Array) -> float:
    """The share of a sum's terms under which the sum is taken for rounding error."""
    return float(jnp.finfo(like.dtype).eps) ** 0.8
