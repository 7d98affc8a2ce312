"""The exact diffuse start: directions, held as columns, along which nothing is known yet.

Whether a measurement meets such a direction must be decided exactly, in any units. So whatever
cancels to rounding is set to zero, and each direction that is measured leaves a column of zeros.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.base.linalg import entry
from jaxid.filters.dense import times
from jaxid.filters.guided import guided


def product(matrix: Array, columns: Array) -> Array:
    """`matrix @ columns`, with exact zeros where the terms cancel."""
    zeros = jnp.zeros((len(matrix), columns.shape[1]), columns.dtype)
    if not columns.size:
        return zeros
    return lax.cond(
        jnp.any(columns != 0),
        lambda: cleaned(times(matrix, columns), times(jnp.abs(matrix), jnp.abs(columns))),
        lambda: zeros,
    )


def measure(columns: Array, k: Any, gain: Array) -> tuple[Array, Array, Array]:
    """The gain and diffuse variance of entry `k`, and the columns left after it is measured.

    The given `gain` stands if no column reaches that entry.
    """
    reached = jnp.any(entry(columns, k) != 0)

    def resolve() -> tuple[Array, Array, Array]:
        # A reflection gathers the entry's whole reach in one column, which is then dropped.
        row = jnp.where(reached, entry(columns, k), 1)  # under vmap this branch always runs
        square = jnp.sum(row**2)
        chosen = jnp.arange(len(row)) == jnp.argmax(jnp.abs(row))
        normal = row + jnp.where(chosen, jnp.sign(row) * jnp.sqrt(square), 0)
        scaled = normal * (2 / jnp.sum(normal**2))
        rest = cleaned(
            columns - times(columns, normal)[:, None] * scaled,
            jnp.abs(columns) + times(jnp.abs(columns), jnp.abs(normal))[:, None] * jnp.abs(scaled),
        )
        return times(columns, row) / square, square, jnp.where(chosen, 0, rest)

    return lax.cond(reached, resolve, lambda: (gain, jnp.zeros_like(gain[0]), columns))


def marked(cov: Array, endless: Array) -> Array:
    """The limit of `cov + c * endless` as c grows."""
    return jnp.where(endless > 0, np.inf, jnp.where(endless < 0, -np.inf, cov))


def cleaned(sums: Array, terms: Array) -> Array:
    """`sums`, with zeros where they are mere rounding of `terms`, the sums of magnitudes."""
    least = jnp.finfo(sums.dtype).eps ** 0.6 * terms
    return guided(jnp.where(jnp.abs(sums) <= least, 0, sums), sums)
