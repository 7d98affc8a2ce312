"""Triangular factors of `rows @ diag(weights) @ rows.T`, which is never indefinite."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base.linalg import SMALL, entry
from jaxid.filters.dense import each, ratio, times


def orthogonalise(rows: Array, weights: Array, floor: Array) -> tuple[Array, Array]:
    """A unit lower triangle and its weights, by Gram-Schmidt. Pivots up to `floor` are rounding."""
    index = np.arange(len(rows))

    def remove(rows: Array, k: Any) -> tuple[Array, tuple[Array, Array]]:
        row = entry(rows, k)
        inner = times(rows, row * weights)
        pivot = jnp.where(entry(inner, k) <= entry(floor, k), 0, entry(inner, k))
        column = jnp.where(index > k, ratio(inner, pivot), index == k)
        return rows - column[:, None] * row, (column, pivot)

    columns, pivots = each(remove, rows, len(rows))[1]
    return columns.T, pivots


def reduce(rows: Array, weights: Array, floor: Array) -> tuple[Array, Array]:
    """As `orthogonalise`, by the fastest route for the size. The diagonal need not be 1."""
    if len(rows) <= SMALL:
        return orthogonalise(rows, weights, floor)
    lower = jnp.linalg.qr((rows * jnp.sqrt(weights)).T, mode="r").T
    return jnp.where(lower**2 <= floor[:, None], 0, lower), jnp.ones_like(floor)
