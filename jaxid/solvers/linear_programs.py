"""The step d in a box that minimises the sum or the maximum of |r + J d|, on the host.

Few samples decide either, so a program takes in only those, and more until the rest agree. J is
given as its columns, and the box as its lower and upper corner.
"""

from typing import Any

import numpy as np

_SHORT = 500  # samples that one program takes whole


def least_maximum(columns: np.ndarray, residual: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The samples that decide are those that come to exceed the maximum."""
    active, sizes, more = np.zeros(0, int), np.abs(residual), 30 * (len(columns) + 1)
    while True:
        active = np.union1d(active, np.argsort(sizes)[-more:])
        gains, matrix = (np.hstack([a, -a]) for a in (residual[active], columns[:, active]))
        total = np.repeat([1.0, 0.0], [len(gains), 2 * len(columns)])
        step = _dual(gains, matrix, 0 * box[0], (0, np.inf), box, A_ub=[total], b_ub=[1.0])
        sizes = np.abs(residual + step @ columns)
        if sizes.max() <= sizes[active].max():
            return step


def least_sum(columns: np.ndarray, residual: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The samples that decide are those near zero. The others keep the sign of a first guess."""
    guess = residual + _reweighted(columns, residual, box) @ columns
    signs, order = np.sign(guess), np.argsort(np.abs(guess))
    active, taken = np.zeros(len(residual), bool), max(_SHORT, 30 * len(columns))
    while True:
        active[order[:taken]] = True
        pull = columns @ np.where(active, 0, signs)
        step = _dual(residual[active], columns[:, active], pull, (-1, 1), box)
        crossed = ~active & (np.sign(residual + step @ columns) != signs)
        if not crossed.any():
            return step
        if crossed.sum() < taken:
            active |= crossed
        taken *= 2


def _reweighted(columns: np.ndarray, residual: np.ndarray, box: np.ndarray) -> np.ndarray:
    """A step near that of the least sum, by a few rounds of reweighted least squares."""
    from scipy import optimize

    step, rows = np.zeros(len(columns)), np.vstack([columns, -residual])
    for _ in range(8 * (len(residual) > _SHORT)):
        sizes = np.abs(residual + step @ columns)
        factor: Any = np.linalg.qr((rows / np.sqrt(sizes + 1e-3 * sizes.mean() + 1e-100)).T, "r")
        step = optimize.lsq_linear(factor[:, :-1], factor[:, -1], tuple(box), "bvls").x
    return step


def _dual(
    gains: np.ndarray,
    matrix: np.ndarray,
    pull: np.ndarray,
    ends: tuple[float, float],
    box: np.ndarray,
    **limits: Any,
) -> np.ndarray:
    """The dual has one constraint for each parameter, not each sample, and d is its multiplier."""
    from scipy import optimize

    (count, samples), (below, above) = matrix.shape, box
    solved = optimize.linprog(
        np.concatenate([-gains, above, -below]),
        A_eq=np.hstack([matrix, np.eye(count), -np.eye(count)]),
        b_eq=-pull,
        bounds=np.repeat([ends, (0, np.inf)], [samples, 2 * count], axis=0),
        method="highs-ipm" if samples > 2000 and not limits else "highs-ds",
        options={"presolve": False, "dual_feasibility_tolerance": 1e-10},
        **limits,
    )
    if not solved.success:
        raise ArithmeticError(f"A linear program failed: {solved.message}")
    return np.clip(solved.eqlin.marginals, below, above)
