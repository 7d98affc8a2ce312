"""Order statistics by passes that narrow a bracket, since a sort cannot join a single kernel."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

NORMAL_MEDIAN = 0.6745  # of |z| for a standard normal z, rounded as is customary


def ranked(sizes: Array, used: Array, rank: Array) -> Array:
    """The `rank`-th smallest of the `used` sizes, counted from 1. It has no derivative."""
    sizes = lax.stop_gradient(jnp.where(used, sizes, jnp.inf)).ravel()

    # False position on the counts. An end that stays loses half its weight: the Illinois rule.
    def narrow(bracket: Any) -> Any:
        low, high, short, over, last = bracket  # the size of that rank lies between the ends
        pivot = low + (high - low) * (short / (short + over))
        number, below, above = _split(sizes, jnp.where(pivot < high, pivot, low))
        excess = number - rank
        weight = jnp.where(excess * last > 0, 0.5, 1).astype(short.dtype)
        return (
            jnp.where(excess > 0, low, jnp.where(excess < 0, above, below)),
            jnp.where(excess < 0, high, below),
            jnp.where(excess < 0, -excess - 0.5, weight * short),
            jnp.where(excess < 0, weight * over, excess + 0.5),
            excess,
        )

    most, count = jnp.max(sizes, where=used.ravel(), initial=0), jnp.sum(used, dtype=sizes.dtype)
    rank = jnp.clip(rank, 1, count).astype(sizes.dtype)
    start = jnp.zeros_like(most), most, rank - 0.5, count - rank + 0.5, jnp.zeros_like(most)
    return lax.while_loop(lambda b: (b[0] < b[1]) & (b[1] < jnp.inf), narrow, start)[1]


def median(sizes: Array, used: Array, count: Array) -> Array:
    """The median of the `count` sizes that are `used`. It has no derivative."""
    lower = ranked(sizes, used, jnp.ceil(count / 2))
    number, _, above = _split(lax.stop_gradient(jnp.where(used, sizes, jnp.inf)).ravel(), lower)
    return jnp.where(number > count / 2, lower, (lower + above) / 2)


def _split(sizes: Array, pivot: Array) -> list[Array]:
    """How many sizes are at most `pivot`, the greatest of them, and the least of the rest."""
    low = sizes <= pivot
    terms = [low.astype(sizes.dtype), jnp.where(low, sizes, 0), jnp.where(low, jnp.inf, sizes)]
    start = [np.array(value, sizes.dtype) for value in (0, 0, np.inf)]
    return lax.reduce(
        terms, start, lambda a, b: [a[0] + b[0], lax.max(a[1], b[1]), lax.min(a[2], b[2])], (0,)
    )
