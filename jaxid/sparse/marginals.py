"""Parts of the inverse of J'J, which as a whole would be dense."""

import collections
from typing import Any

import numpy as np

from jaxid.sparse.factor import Factor, Triangle, trapezoid
from jaxid.sparse.normal import Rows, bordered
from jaxid.sparse.orthogonal import Multifrontal
from jaxid.sparse.pattern import Pattern

_WEAK = 1e-10  # a curvature, as a share of the diagonal, that J'J gives to fewer than six digits


class Marginals:
    """Covariances for residuals of unit variance. An undetermined unknown has infinite variance.

    Attributes:
        lost: Which unknowns are undetermined. Their variance would be set by the factors' ridge.
        nullity: How many directions have no curvature.
    """

    def __init__(self, pattern: Pattern, entries: np.ndarray, rows: Rows | None) -> None:
        self._diagonal = entries[pattern.diagonal]
        self._factor: Factor | Multifrontal = Factor(pattern)
        self._selected: Any = None  # a key for each entry of L, the inverse there, and L's order
        self._factor.update(entries)
        if rows and self._has_curvature_under(_WEAK):
            self._factor = Multifrontal(self._factor.triangle)
            self._factor.update(entries := bordered(rows, len(self._diagonal)))
        ridge, idle, every = self._factor.ridge, self._diagonal == 0, np.arange(len(self._diagonal))

        def variances(ridge: float) -> np.ndarray:
            self._refactor(entries, ridge)
            return np.abs(self._inverse(every, every))

        self.lost, self.nullity = idle, int(idle.sum())
        if self._has_curvature_under(100 * ridge):
            stiffer, found = variances(10 * ridge), variances(ridge)
            self.lost = idle | (found > 2 * stiffer)
            # Each such direction adds 1 to the trace of ridge / curvature.
            self.nullity += round(np.sum(ridge * self._diagonal * found, where=self.lost))
        if np.array_equal(self.lost, idle):
            self._refactor(entries, 0.0)

    def joint(self, unknowns: np.ndarray) -> np.ndarray:
        """The covariance of any unknowns, by one solve for each. -1 stands for a fixed value."""
        cov, unit = np.zeros((len(unknowns),) * 2), np.zeros(len(self.lost))
        for k in np.flatnonzero((unknowns >= 0) & ~self.lost[unknowns]):
            unit[unknowns[k]] = 1
            cov[k] = self._factor.solve(unit)[unknowns]
            unit[unknowns[k]] = 0
        return self._marked((cov + cov.T) / 2, unknowns[:, None], unknowns)

    def within(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The covariances of pairs of unknowns that belong to the same variable."""
        return self._marked(self._inverse(rows, columns), rows, columns)

    def _refactor(self, entries: Any, ridge: float) -> None:
        self._factor.ridge, self._selected = ridge, None
        self._factor.update(entries)

    def _inverse(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if self._selected is None:
            triangle = self._factor.triangle
            self._selected = triangle.keys(), selected_inverse(triangle), np.argsort(triangle.order)
        keys, inverse, position = self._selected
        i, j = position[rows], position[columns]
        return inverse[np.searchsorted(keys, np.minimum(i, j) * len(position) + np.maximum(i, j))]

    def _has_curvature_under(self, share: float) -> bool:
        """Whether inverse iteration finds a direction with less than this share of the diagonal."""
        norms = np.sqrt(self._diagonal)
        probe = np.random.default_rng(0).normal(size=len(norms))
        for _ in range(4):
            probe = norms * self._factor.solve(norms * probe / np.linalg.norm(probe))
            if not 0 < share * np.linalg.norm(probe) < 1:
                return bool(probe.any())
        return False

    def _marked(self, cov: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        cov = np.where(
            self.lost[rows] | self.lost[columns], np.where(rows == columns, np.inf, 0), cov
        )
        return np.where((rows < 0) | (columns < 0), 0, cov)


def selected_inverse(triangle: Triangle) -> np.ndarray:
    """The entries of Z = (L D L')⁻¹ that lie in the pattern of L, by Takahashi's recurrence.

    For a group of columns J, with the rows S below them and Y = L_SJ L_JJ⁻¹, Z_SJ = -Z_SS Y and
    Z_JJ = (L_JJ D L_JJ')⁻¹ - Y' Z_SJ. Z_SS is part of the parent's *front*: Z on its J and S.
    """
    from scipy.linalg.lapack import dtrtri

    indptr, indices, entries, pivots, _ = triangle
    groups = triangle.groups()
    waiting = collections.Counter(parent for _, _, parent in groups)

    inverse = np.empty_like(entries)
    fronts: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for group, (start, stop, parent) in reversed(list(enumerate(groups))):
        width, rows = stop - start, indices[indptr[start] : indptr[start + 1]]
        span, stored = slice(indptr[start], indptr[stop]), trapezoid(width, len(rows))
        panel = np.zeros(stored.shape)  # the columns J of L, transposed
        panel[stored] = entries[span]
        root = dtrtri(panel[:, :width], unitdiag=True)[0]
        front = np.empty((len(rows),) * 2)
        front[:width, :width] = root / pivots[start:stop] @ root.T
        if parent >= 0:
            known, outer = fronts[parent]
            place = known.searchsorted(rows[width:])
            front[width:, width:] = below = outer[place[:, None], place]
            gain = root @ panel[:, width:]
            front[:width, width:] = cross = -gain @ below
            front[width:, :width] = cross.T
            front[:width, :width] -= cross @ gain.T
            waiting[parent] -= 1
            if not waiting[parent]:
                del fronts[parent]
        inverse[span] = front[:width][stored]
        if waiting[group]:
            fronts[group] = rows, front
    return inverse
