"""The sparse LDL' factorisation of J'J + λ D'D, by QDLDL, which orders the unknowns only once."""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxid.sparse.normal import Local
from jaxid.sparse.pattern import Pattern

# The share of each diagonal entry that is added to it. A pose graph that nothing anchors, or a
# scene that may be moved and scaled, has a singular J'J, and can be factored only so.
RIDGE = 50 * np.finfo(float).eps


class Triangle(NamedTuple):
    """L in compressed columns, with its unit diagonal; the diagonal of D; each row's unknown."""

    indptr: np.ndarray
    indices: np.ndarray
    entries: np.ndarray
    pivots: np.ndarray
    order: np.ndarray

    def groups(self) -> list[tuple[int, int, int]]:
        """Runs of columns that have the same rows below them, each as (start, stop, parent).

        The parent is the later group that holds the first of those rows, or -1.
        """
        indptr, size, heights = self.indptr, len(self.pivots), np.diff(self.indptr)
        below = self.indices[np.minimum(indptr[:-1] + 1, len(self.indices) - 1)]
        below = np.where(heights > 1, below, -1)
        joined = (below[:-1] == np.arange(1, size)) & (heights[:-1] == heights[1:] + 1)
        starts = np.flatnonzero(np.concatenate([[True], ~joined]))
        stops = np.append(starts[1:], size)
        parents = np.searchsorted(starts, below[stops - 1], side="right") - 1
        return list(zip(starts.tolist(), stops.tolist(), parents.tolist(), strict=True))

    def keys(self) -> np.ndarray:
        """For each entry of L, its column times the size plus its row. They are sorted."""
        size = len(self.pivots)
        return np.repeat(np.arange(size), np.diff(self.indptr)) * size + self.indices


@functools.lru_cache(maxsize=64)
def trapezoid(width: int, height: int) -> np.ndarray:
    """Which entries of a group's columns, transposed, L stores."""
    return ~np.tri(width, height, -1, dtype=bool)


def raised(diagonal: np.ndarray, extra: Any, ridge: float = RIDGE) -> np.ndarray:
    """The diagonal that is factored. An unknown without effect gets 1."""
    return np.where(diagonal > 0, diagonal * (1 + ridge) + extra, 1)


class Solver:
    """The factors of one matrix J'J after another, all with the same pattern."""

    def update(self, entries: Any, extra: Any = 0.0) -> None:
        """Factor a matrix, with `extra` added to its diagonal."""
        raise NotImplementedError

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """The inverse of the matrix times `vector`."""
        raise NotImplementedError

    def minimise(self, local: Local, extra: np.ndarray) -> tuple[np.ndarray, float]:
        """The d that minimises ‖r + J d‖² + Σ extra d², and by how much that lowers it."""
        self.update(local.entries, extra)
        move = self.solve(-local.gradient)
        return move, abs(float(np.sum(local.gradient * move)))


class Factor(Solver):
    """By QDLDL."""

    ridge = RIDGE

    def __init__(self, pattern: Pattern) -> None:
        self._diagonal = pattern.diagonal
        self._matrix = pattern.matrix(np.zeros(len(pattern.indices)))
        self._solver: Any = None

    def update(self, entries: np.ndarray, extra: Any = 0.0) -> None:
        import qdldl

        self._matrix.data[:] = entries
        self._matrix.data[self._diagonal] = raised(entries[self._diagonal], extra, self.ridge)
        if self._solver is None:
            self._solver = qdldl.Solver(self._matrix, upper=True)
        else:
            self._solver.update(self._matrix, upper=True)

    def solve(self, vector: np.ndarray) -> np.ndarray:
        return self._solver.solve(vector)

    @property
    def triangle(self) -> Triangle:
        """The factors."""
        lower, pivots, order = self._solver.factors()
        tops, diagonal = lower.indptr[:-1], np.arange(len(pivots))
        indices, entries = np.insert(lower.indices, tops, diagonal), np.insert(lower.data, tops, 1)
        return Triangle(lower.indptr + np.arange(len(pivots) + 1), indices, entries, pivots, order)
