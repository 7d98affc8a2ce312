"""The factors of J'J from a sparse QR factorisation of J, which loses only half as many digits.

A sum of squares drowns a residual whose deviation is 10⁸ times that of another on the same
variables. Rotations do not, but they cost tens of times as much, so they serve only where needed.
"""

from typing import Any

import numpy as np

from jaxid.sparse.factor import Solver, Triangle, trapezoid
from jaxid.sparse.normal import Local, bordered

Rest = tuple[np.ndarray, np.ndarray]  # some columns of L, and rows of [J r] on them


class Multifrontal(Solver):
    """By the multifrontal method, on the pattern and the order of a `triangle` of J'J.

    Each group of columns of L has a dense *front*: the rows of J that begin in those columns, and
    what the groups before it have left over. Its QR factorisation gives the group's rows of R.
    """

    ridge = 1e-24

    def __init__(self, triangle: Triangle) -> None:
        self.triangle, self._groups = triangle, triangle.groups()

    def update(self, entries: Any, extra: Any = 0.0) -> None:
        """As for the other solvers, but `entries` is the sparse matrix [J r]."""
        from scipy.linalg.lapack import dgeqrf
        from scipy.sparse import csr_array

        indptr, indices, _, _, order = self.triangle
        size = len(order)
        diagonal = entries.power(2).sum(axis=0)[:size]
        added = np.sqrt(np.where(diagonal > 0, self.ridge * diagonal + extra, 1))[order]
        found, rotated = np.empty(len(indices)), np.empty(size)
        left: dict[int, list[Rest]] = {}
        own = self._own_rows(entries)
        for group, (start, stop, parent) in enumerate(self._groups):
            width, columns = stop - start, indices[indptr[start] : indptr[start + 1]]
            front = _front(columns, added[start:stop], own[group], left.pop(group, []))
            upper = dgeqrf(front, overwrite_a=True)[0][: len(columns)]
            upper = upper * trapezoid(*upper.shape)
            found[indptr[start] : indptr[stop]] = upper[:width, :-1][trapezoid(width, len(columns))]
            rotated[start:stop] = upper[:width, -1]
            if parent >= 0:
                left.setdefault(parent, []).append((columns[width:], upper[width:, width:]))
        roots = found[indptr[:-1]]
        found /= np.repeat(roots, np.diff(indptr))
        self.triangle = self.triangle._replace(entries=found, pivots=roots**2)
        self._upper = csr_array((found, indices.astype(np.int32), indptr.astype(np.int32)))
        self._rotated, self._roots = rotated, roots

    def solve(self, vector: np.ndarray) -> np.ndarray:
        from scipy.sparse.linalg import spsolve_triangular

        half = spsolve_triangular(self._upper.T, vector[self.triangle.order], unit_diagonal=True)
        return self._back(half / self.triangle.pivots)

    def minimise(self, local: Local, extra: np.ndarray) -> tuple[np.ndarray, float]:
        self.update(bordered(local.rows, len(extra)), extra)
        return self._back(-self._rotated / self._roots), float(np.sum(self._rotated**2))

    def _back(self, vector: np.ndarray) -> np.ndarray:
        from scipy.sparse.linalg import spsolve_triangular

        result = np.empty(len(vector))
        result[self.triangle.order] = spsolve_triangular(
            self._upper, vector, lower=False, unit_diagonal=True
        )
        return result

    def _own_rows(self, matrix: Any) -> list[np.ndarray]:
        """For each group, the rows of [J r] that begin in its columns, on those of its front."""
        triangle, size = self.triangle, len(self.triangle.order)
        starts = np.array([start for start, _, _ in self._groups])
        matrix = matrix[:, np.append(triangle.order, size)].sorted_indices()
        matrix = matrix[np.flatnonzero(np.diff(matrix[:, :size].indptr))]
        groups = np.searchsorted(starts, matrix.indices[matrix.indptr[:-1]], side="right") - 1
        ranking = np.argsort(groups, kind="stable")
        cells, groups = matrix[ranking].tocoo(), groups[ranking]
        widths = np.diff(triangle.indptr)[starts] + 1
        first, keys = starts[groups[cells.row]], triangle.keys()
        # The last column of [J r] has the key that follows all those of the group's first column.
        columns = keys.searchsorted(first * size + cells.col) - triangle.indptr[first]
        offsets = np.cumsum(widths[groups]) - widths[groups]
        flat = np.zeros(widths[groups].sum())
        flat[offsets[cells.row] + columns] = cells.data
        ends = np.cumsum(np.bincount(groups, minlength=len(starts)) * widths)
        parts = zip(np.split(flat, ends[:-1]), widths, strict=True)
        return [part.reshape(-1, width) for part, width in parts]


def _front(columns: np.ndarray, added: np.ndarray, own: np.ndarray, left: list[Rest]) -> np.ndarray:
    """The rows of the damping, the group's own, and those that other groups have left to it."""
    top = len(added) + len(own)
    front = np.zeros((top + sum(len(rows) for _, rows in left), len(columns) + 1), order="F")
    np.fill_diagonal(front[: len(added)], added)
    front[len(added) : top] = own
    for theirs, rows in left:
        front[top : top + len(rows), columns.searchsorted(theirs)] = rows[:, :-1]
        front[top : top + len(rows), -1] = rows[:, -1]
        top += len(rows)
    return front
