"""Runge-Kutta methods, read from Diffrax's solvers."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

_NAMED = {None: ("Tsit5", "KenCarp5"), "nonstiff": ("Tsit5",), "stiff": ("KenCarp5",)}


@dataclasses.dataclass(frozen=True)
class Tableau:
    """An explicit or singly diagonally implicit method, with an estimate of its error."""

    a: tuple[tuple[float, ...], ...]
    b: tuple[float, ...]
    error: tuple[float, ...]
    order: int

    @property
    def implicit(self) -> bool:
        return self.a[-1][-1] != 0

    @functools.cached_property
    def interpolant(self) -> np.ndarray | None:
        """Weights of the slopes that lead from the end of a step back into it, if there are such.

        Row m goes with the power m + 1 of the distance, in steps. They meet the conditions of
        order 4, and those of order 5 as nearly as they can, so only a method of order 5 has them.
        """
        if self.implicit or self.order != 5:
            return None
        stages, orders, densities = map(np.array, zip(*_trees(np.array(self.a), 5), strict=True))
        wanted = np.array([[math.comb(n, m) for m in range(1, 6)] for n in orders])
        wanted, firm = wanted / densities[:, None], np.where(orders < 5, 1e7, 1)[:, None]
        weights = np.linalg.lstsq(firm * stages, firm * wanted)[0]
        return weights.T if np.abs(stages @ weights - wanted)[orders < 5].max() < 1e-11 else None

    def without_error(self) -> "Tableau":
        """The method less a last stage that serves only the estimate of the error."""
        count = len(self.b) - (self.b[-1] == 0)
        a = tuple(row[:count] for row in self.a[:count])
        return Tableau(a, self.b[:count], (0.0,) * count, self.order)


def read_solver(solver: Any) -> tuple[Tableau, ...]:
    """Read the `solver` option: one method, or a first and another for a stiff problem."""
    if solver is None or isinstance(solver, str):
        return _named(solver)
    solver = solver() if isinstance(solver, type) else solver
    table = getattr(solver, "tableau", None)
    table = getattr(table, "tableaus", [table])[-1]  # of an additive pair, the implicit half
    if not hasattr(table, "b_error"):
        raise TypeError(
            "solver must be 'stiff', 'nonstiff' or one of Diffrax's adaptive Runge-Kutta solvers, "
            f"such as Dopri8() or Kvaerno5(), not {type(solver).__name__}."
        )
    a = np.diag(table.a_diagonal if table.implicit else np.zeros(table.num_stages))
    for i, row in enumerate(table.a_lower, 1):
        a[i, :i] = row
    b, error = tuple(table.b_sol.tolist()), tuple(table.b_error.tolist())
    return (Tableau(tuple(map(tuple, a.tolist())), b, error, solver.order(None)),)


def _trees(a: np.ndarray, order: int) -> list[tuple[np.ndarray, int, float]]:
    """For each rooted tree up to `order`: its weight at each stage, its order and its density."""
    trees = [(np.ones(len(a)), 1, 1.0)]
    for n in range(2, order + 1):  # one tree grafted on the root of another; some come twice
        trees += [
            (stem * (a @ branch), n, n * density / size * branch_density)
            for stem, size, density in trees
            for branch, branch_size, branch_density in trees
            if size + branch_size == n
        ]
    return trees


@functools.cache
def _named(name: str | None) -> tuple[Tableau, ...]:
    import diffrax

    if name not in _NAMED:
        raise ValueError(f"solver must be 'stiff', 'nonstiff' or a Diffrax solver, not {name!r}.")
    return tuple(read_solver(getattr(diffrax, solver))[0] for solver in _NAMED[name])
