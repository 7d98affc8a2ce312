"""Stretches: runs of intervals that differ in nothing but their times, and are crossed as one.

That holds only for a field that does not read the time. One that does may hide a pulse, which a
long step would pass over.
"""

import jax.numpy as jnp
from jax import Array, lax

LEAST_INTERVALS = 128  # fewer are crossed in less time than stretches take to compile
_LONGEST = 256  # intervals, which bounds the rounding in the sum of their lengths


def stretched(table: Array) -> Array:
    """The table with each interval's length replaced by its stretch's, and one more column: the
    share of the stretch that is behind at the end of the interval."""
    lengths, rest = table[:, 0], table[:, 2:]
    alike = jnp.all(rest[1:] == rest[:-1], axis=1) & (lengths[1:] > 0) & (lengths[:-1] > 0)
    joins = alike & (jnp.arange(1, len(table)) % _LONGEST > 0)
    follows, goes_on = jnp.pad(joins, (1, 0)), jnp.pad(joins, (0, 1))
    behind = _carried(lengths, follows, reverse=False)
    whole = _carried(jnp.where(goes_on, 0, behind), goes_on, reverse=True)
    share = jnp.where(goes_on, jnp.minimum(behind / whole, 1 - jnp.finfo(table.dtype).eps), 1)
    return jnp.column_stack([whole, table[:, 1:], share])


def _carried(terms: Array, continues: Array, reverse: bool) -> Array:
    """A running sum that starts afresh at each term that does not continue it."""

    def add(total: Array, row: Array) -> tuple[Array, Array]:
        term, kept = lax.optimization_barrier(row)
        total = term + jnp.where(kept > 0, total, 0)
        return total, total

    rows = jnp.column_stack([terms, continues])
    return lax.scan(add, jnp.zeros((), terms.dtype), rows, reverse=reverse)[1]
