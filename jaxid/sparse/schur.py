"""Elimination by the Schur complement, for many variables that touch only a few others.

In a bundle adjustment no residual joins two points. Eliminating them leaves a small, nearly dense
system of cameras, for which BLAS is far faster than a sparse factorisation. Points that the same
cameras see go together in a *tile*, whose coupling to those cameras is one dense panel.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxid.sparse.factor import Solver, raised
from jaxid.sparse.pattern import Pattern
from jaxid.sparse.variables import Variables

_TILES = (4, 16, 64, 256)  # variables in a tile
_MOST_KEPT = 8_000  # unknowns in the dense system, which then takes half a gigabyte
# Measured times, in those of one of QDLDL's multiplications.
_DENSE_PRODUCT, _MOVED_NUMBER, _TILE = 0.03, 1.0, 2e4


class _Tile(NamedTuple):
    variables: slice  # among those that are eliminated
    kept: np.ndarray  # the unknowns of the dense system that they touch
    panel: np.ndarray  # positions in J'J, as variables by their unknowns by `kept`
    targets: np.ndarray  # positions in the dense system, of each pair of `kept`


class Schur(Solver):
    """`eliminated` has a row of unknowns for each variable, with -1 where fixed."""

    def __init__(self, pattern: Pattern, eliminated: np.ndarray, tile: int) -> None:
        self._diagonal, self._eliminated = pattern.diagonal, eliminated
        size, width = len(self._diagonal), eliminated.shape[1]
        self._kept = np.setdiff1d(np.arange(size), eliminated)
        # Positions count from 1, so that 0 is an absent entry. A last, empty row serves for -1.
        upper = pattern.matrix(np.arange(1, len(pattern.indices) + 1, dtype=np.int32))
        places = upper.maximum(upper.T).tocsr()
        places.resize(size + 1, size + 1)
        rows, columns = np.broadcast_arrays(eliminated[:, :, None], eliminated[:, None])
        self._own = np.asarray(places[rows.ravel(), columns.ravel()]).reshape(rows.shape)
        coupling = places[:, self._kept]
        self._rest = coupling[self._kept].tocoo()
        coupling = coupling[eliminated.ravel()]
        self._tiles = []
        for start in range(0, len(eliminated), tile):
            part = coupling[start * width : (start + tile) * width]
            kept = np.flatnonzero(np.bincount(part.indices))
            panel = part[:, kept].toarray().reshape(part.shape[0] // width, width, len(kept))
            targets = np.ravel(kept[:, None] * len(self._kept) + kept).astype(np.int32)
            self._tiles.append(_Tile(slice(start, start + tile), kept, panel, targets))

    def update(self, entries: np.ndarray, extra: Any = 0.0) -> None:
        from scipy.linalg import lapack

        entries = np.concatenate([[0], entries])
        entries[self._diagonal + 1] = raised(entries[self._diagonal + 1], extra)
        self._roots = _inverse_roots(entries[self._own])
        self._panels = []
        reduced = np.zeros(self._rest.shape)
        reduced[self._rest.row, self._rest.col] = entries[self._rest.data]
        for variables, kept, panel, targets in self._tiles:
            white = self._roots[variables] @ entries.take(panel)
            white = white.reshape(len(white) * white.shape[1], len(kept))
            np.subtract.at(reduced.ravel(), targets, np.ravel(white.T @ white))
            self._panels.append(white)
        # Rounding can make a singular system indefinite, which Cholesky's method would refuse.
        self._units = entries[self._diagonal[self._kept] + 1] ** -0.5
        reduced *= self._units
        reduced *= self._units[:, None]
        self._dense = lapack.dgetrf(reduced.T, overwrite_a=True)[:2]

    def solve(self, vector: np.ndarray) -> np.ndarray:
        from scipy.linalg import lapack

        whole = np.append(vector, 0)
        own, rest = np.einsum("vij,vj->vi", self._roots, whole[self._eliminated]), whole[self._kept]
        for tile, white in zip(self._tiles, self._panels, strict=True):
            rest[tile.kept] -= own[tile.variables].ravel() @ white
        rest = self._units * lapack.dgetrs(*self._dense, self._units * rest)[0]
        for tile, white in zip(self._tiles, self._panels, strict=True):
            own[tile.variables] -= (white @ rest[tile.kept]).reshape(-1, own.shape[1])
        whole[self._kept], whole[self._eliminated] = rest, np.einsum("vij,vi->vj", self._roots, own)
        return whole[:-1]


def schur_if_faster(variables: Variables, pattern: Pattern, links: np.ndarray) -> Schur | None:
    """The elimination of the largest array, if none of its rows are linked and it saves time."""
    from scipy.sparse import csr_array

    unknowns = max(variables.split(variables.unknown).values(), key=lambda a: np.sum(a >= 0))
    unknowns = np.atleast_1d(unknowns)
    unknowns = unknowns.reshape(len(unknowns), -1)
    unknowns = unknowns[unknowns.max(axis=1) >= 0]
    owner = variables.owner[variables.free]
    own, sizes = owner[unknowns.max(axis=1)], np.bincount(owner, minlength=links.max() + 1)
    sizes[own] = 0
    if not 0 < (kept := int(sizes.sum())) <= _MOST_KEPT:
        return None
    graph = csr_array((np.ones(links.shape[1]), tuple(links)))
    graph = (graph + graph.T)[own]
    if graph[:, own].nnz > len(own):
        return None

    sees = graph[:, np.flatnonzero(sizes)]
    sizes, width = sizes[sizes > 0].astype(float), unknowns.shape[1]
    band = sizes @ (sees.T @ sees).sign() @ sizes / kept / 2  # the least fill that is possible
    sparse_time = (width * np.sum((sees @ sizes) ** 2) + kept * band**2) / 2
    # Variables whose first and last neighbours are the same tend to share the others too.
    number = np.arange(len(sizes))
    ends = [sees.multiply(rank).max(axis=1).toarray().ravel() for rank in (number, number[::-1])]
    order = np.lexsort(ends)
    times = {tile: _time(sees[order], sizes, width, tile) for tile in _TILES}
    tile = min(times, key=times.__getitem__)
    return Schur(pattern, unknowns[order], tile) if times[tile] < sparse_time else None


def _time(sees: Any, sizes: np.ndarray, width: int, tile: int) -> float:
    """What one factorisation would cost with tiles of this size."""
    from scipy.sparse import csr_array

    members = np.arange(sees.shape[0])
    tiles = csr_array((np.ones(len(members)), (members // tile, members)))
    touched, rows = (tiles @ sees).sign() @ sizes, tile * width
    products = rows * np.sum(touched**2) / 2 + sizes.sum() ** 3 / 3
    moved = np.sum(touched**2 + rows * touched)
    return _DENSE_PRODUCT * products + _MOVED_NUMBER * moved + _TILE * len(touched)


def _inverse_roots(matrices: np.ndarray) -> np.ndarray:
    """R with R'R the inverse of each small matrix. A direction without curvature gets zeros."""
    count = matrices.shape[1]
    rows = np.concatenate([matrices, np.broadcast_to(np.eye(count), matrices.shape)], axis=2)
    rows = np.ascontiguousarray(np.moveaxis(rows, 0, -1))
    for k in range(count):
        rows[k] /= np.sqrt(np.where(rows[k, k] > 0, rows[k, k], np.inf))
        rows[k + 1 :] -= rows[k, k + 1 : count, None] * rows[k]
    return np.ascontiguousarray(np.moveaxis(rows[:, count:], -1, 0))
