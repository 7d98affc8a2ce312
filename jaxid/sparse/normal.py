"""The normal equations of a sparse problem, from derivatives taken in chunks of blocks.

Chunks stay in cache, which measured eight times faster than whole families. They also come in few
sizes, so a graph that has grown does not compile again.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.jacobian import Model
from jaxid.base.program import Constants
from jaxid.criteria.robust import MEstimator
from jaxid.sparse.family import Blocks, Family
from jaxid.sparse.pattern import find_pattern
from jaxid.sparse.variables import Variables

_CHUNK_NUMBERS = 2**19  # in the products of a chunk's columns


# [J r] in chunks: the unknown of each column of each block, and the columns by residuals by blocks.
Rows = list[tuple[np.ndarray, np.ndarray]]


def bordered(rows: Rows, size: int) -> Any:
    """The sparse matrix [J r], for so many unknowns."""
    from scipy.sparse import csr_array

    columns, entries, lengths = [], [], []
    for unknowns, chunk in rows:
        width, samples, blocks = chunk.shape
        places = np.append(unknowns, np.full(blocks, size)).reshape(width, 1, blocks)
        columns.append(np.broadcast_to(places.clip(0), chunk.shape).T.ravel())
        entries.append(np.where(places < 0, 0, chunk).T.ravel())
        lengths.append(np.full(samples * blocks, width))
    indptr = np.cumsum(np.concatenate([[0], *lengths]))
    parts = np.concatenate(entries), np.concatenate(columns), indptr
    matrix = csr_array(parts, (len(indptr) - 1, size + 1))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


class Local(NamedTuple):
    """The cost around one point."""

    squares: Any  # r'r, with the weights of any robust loss
    gradient: Any
    norms: Any
    cost: Any
    rss: Any
    entries: Any  # of J'J, in its pattern
    residuals: Any  # data minus model, for each chunk of each family
    rows: "Rows"

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.cost + self.squares + self.norms.sum()))

    def moved(self, move: np.ndarray) -> "Local":
        """With the rows, squares and gradient that the linear model gives after a move."""
        steps, gradient, rows = np.append(move, 0), np.zeros(len(move) + 1), []
        for unknowns, chunk in self.rows:
            places = unknowns.reshape(len(chunk) - 1, 1, -1)
            columns = np.where(places < 0, 0, chunk[:-1])
            residuals = chunk[-1] + np.sum(columns * steps[places], axis=0)
            np.add.at(gradient, unknowns, np.sum(columns * residuals, axis=1).ravel())
            rows.append((unknowns, np.concatenate([columns, residuals[None]])))
        squares = sum(np.sum(chunk[-1] ** 2) for _, chunk in rows)
        return self._replace(squares=squares, gradient=gradient[:-1], rows=rows)


class _Terms(NamedTuple):
    """What a chunk adds. Its blocks lie along the last axis."""

    totals: Any  # r'r, the cost and the RSS
    gradient: Any
    products: Any  # of each pair of columns
    residuals: Any
    rows: Any


class _Chunk(NamedTuple):
    blocks: Blocks  # padded with blocks of no weight
    unknowns: np.ndarray  # where the terms of the gradient go
    targets: np.ndarray  # where the products go


class Equations:
    """A problem that can be expanded around any point, which is a vector of its unknowns."""

    def __init__(self, variables: Variables, families: Sequence[Family]) -> None:
        self.variables, self.families = variables, families
        places = [family.blocks.places for family in families]
        self.pattern, targets, self.links = find_pattern(variables, places)
        self._chunks = [list(self._cut(*pair)) for pair in zip(families, targets, strict=True)]
        self._constants = jax.device_put([family.constants for family in families])

    def values(self, point: np.ndarray) -> np.ndarray:
        """All the values, the fixed ones included."""
        values = self.variables.start.copy()
        values[self.variables.free] = point
        return values

    def expand(self, point: np.ndarray) -> Local:
        """The cost around `point`."""
        # One more place takes the terms of the values that are fixed.
        gradient, entries = np.zeros(len(point) + 1), np.zeros(len(self.pattern.indices) + 1)
        totals, residuals = np.zeros(3), [[] for _ in self.families]  # type: ignore[var-annotated]
        rows: Rows = []
        with np.errstate(all="ignore"):
            for k, chunk, terms in self._evaluate(point):
                totals += terms.totals
                np.add.at(gradient, chunk.unknowns, terms.gradient.ravel())
                np.add.at(entries, chunk.targets, terms.products.ravel())
                residuals[k].append(terms.residuals.T)
                rows.append((chunk.unknowns, terms.rows))
            norms = np.sqrt(entries[self.pattern.diagonal])
        squares, cost, rss = totals.tolist()
        return Local(squares, gradient[:-1], norms, cost, rss, entries[:-1], residuals, rows)

    def not_finite(self, point: np.ndarray) -> str:
        """Where a residual or a derivative is not finite at the start."""
        before = [0] * len(self.families)
        for k, chunk, terms in self._evaluate(point):
            label, blocks = self.families[k].label, chunk.blocks
            if (bad := (blocks.counted & ~np.isfinite(terms.residuals.T)).any(axis=1)).any():
                gaps = any(not np.isfinite(leaf[bad]).all() for leaf in blocks.x)
                return (
                    f"{label} is not finite at the start, in block {before[k] + bad.argmax()}. "
                    + (
                        "x holds NaN or inf; to skip a value, put NaN in y."
                        if gaps
                        else "Check p0."
                    )
                )
            unknowns = self.variables.unknown[blocks.places]
            if (bad := ~np.isfinite(terms.gradient.T) & (unknowns >= 0)).any():
                (name,) = self.variables.names(unknowns[bad][:1])
                return (
                    f"The derivative of {label} by {name} is not finite at the start, in block "
                    f"{before[k] + bad.any(axis=1).argmax()}. A square root or a norm at 0 does "
                    "this, also in the branch that jnp.where discards."
                )
            before[k] += len(unknowns)
        return "The sum of squares overflows at the start. Check p0."

    def _evaluate(self, point: np.ndarray) -> Iterator[tuple[int, _Chunk, _Terms]]:
        values = self.values(point)
        for k, family in enumerate(self.families):
            kernel = _kernel(family.model, family.loss)
            for chunk in self._chunks[k]:
                own = values[chunk.blocks.places]
                terms = kernel(self._constants[k], family.unit, chunk.blocks, own)
                yield k, chunk, _Terms(*map(np.asarray, terms))

    def _cut(self, family: Family, targets: np.ndarray) -> Iterator[_Chunk]:
        count, width = family.blocks.places.shape
        each = width * max(width * family.model.samples, family.blocks.whitener[:1].size, 1)
        room = min(_CHUNK_NUMBERS // each, 1024)
        size = 1
        while size < count and 4 * size <= room:
            size *= 4
        for start in range(0, count, size):
            rows = np.arange(start, start + size)
            real, rows = rows < count, np.minimum(rows, count - 1)
            blocks = jax.tree.map(lambda array, rows=rows: array[rows], family.blocks)
            blocks.whitener[~real] = 0
            unknowns = self.variables.unknown[blocks.places.T]
            yield _Chunk(blocks, unknowns.ravel(), targets.take(rows, axis=1).ravel())


@functools.lru_cache(maxsize=128)
def _kernel(model: Model, loss: type[MEstimator] | None) -> Callable[..., _Terms]:
    def terms(constants: Constants, unit: Array, blocks: Blocks, own: Array) -> _Terms:
        def block(own: Array, x: list[Array]) -> tuple[Array, Array]:
            value, columns = model.linearise(constants, own, x, own)
            return value.ravel(), jnp.asarray(columns).reshape(len(own), -1)

        # The blocks go last, where they fill the vector registers.
        value, columns = jax.vmap(block, (1, 0), -1)(own.T, blocks.x)
        residuals = blocks.y.T - value
        rows = _whitened(blocks.whitener, jnp.concatenate([columns, -residuals[None]]))
        costs = squares = jnp.sum(rows[-1] ** 2, axis=0)
        if loss is not None:
            shares, weight, _ = loss().shape(squares / unit)  # type: ignore[call-arg]
            costs, rows = unit * shares, rows * jnp.sqrt(weight)
        rows = jax.lax.optimization_barrier(rows)
        # A block may use one variable twice. The product of those two columns then counts twice.
        u, v = np.triu_indices(len(columns))
        twice = (u != v)[:, None] & (blocks.places.T[u] == blocks.places.T[v])
        return _Terms(
            totals=jnp.stack([jnp.sum(rows[-1] ** 2), jnp.sum(costs), jnp.sum(squares)]),
            gradient=jnp.sum(rows[:-1] * rows[-1], axis=1),
            products=jnp.sum(rows[u] * rows[v], axis=1) * (1 + twice),
            residuals=residuals,
            rows=rows,
        )

    return xla.compiled(terms)


def _whitened(whitener: Array, rows: Array) -> Array:
    """A factor of zero drops its entry, even one that is not finite."""
    factors = jnp.moveaxis(whitener, 0, -1)
    if factors.ndim == 2:
        return jnp.where(factors == 0, 0, factors * rows)
    return jnp.sum(jnp.where(factors == 0, 0, factors * rows[:, None]), axis=2)
