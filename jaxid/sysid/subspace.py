"""A state-space model from regressions alone, by the predictor-based subspace method.

The long ARX model gives what the past predicts of the future, in closed loop too. The leading
directions of that map are the state.
"""

import numpy as np

from jaxid.regression.regressors import lagged
from jaxid.sysid.regression import gram, solved
from jaxid.sysid.study import Study

Matrices = dict[str, np.ndarray]


class Subspace:
    """The inner products of the past and the present, from which a model of any order follows."""

    def __init__(self, study: Study, nk: int, past: int) -> None:
        self.study, self.direct = study, nk == 0
        self.long = long = study.long_model([nk] * study.inputs, past + self.direct)
        self.past, shift = long.b.shape[2] - self.direct, max(nk - 1, 0)
        tables = [
            [
                *[lagged(y, 0, self.past + 1) for y in sketch.y],
                *[lagged(u, shift, self.past + 1) for u in sketch.u],
            ]
            for sketch in study.sketches
        ]
        skip = 0 if all(record.at_rest for record in study.records) else self.past
        inner = gram([[*t, np.ones((1, t[0].shape[1]))] for t in tables], study.rows(skip))
        self.count = inner[-1, -1]
        self.inner = inner[:-1, :-1] - np.outer(inner[-1, :-1], inner[-1, :-1]) / self.count
        self.rows = np.eye(len(self.inner)).reshape(-1, self.past + 1, len(self.inner))

    def directions(self, future: int) -> np.ndarray:
        """Combinations of the past, channels by lags, in order of their effect on the future."""
        long, past = self.long, self.past
        effects = np.concatenate([-long.a[..., 1 : past + 1], long.b[..., self.direct :]], axis=1)
        effects = effects / np.sqrt(long.variances + 1e-300)[:, None, None]
        effects = np.concatenate([effects, 0 * effects], axis=2)
        table = np.concatenate([effects[..., k : k + past] for k in range(future)])
        table = table.reshape(len(table), -1)
        earlier = table @ self.rows[:, 1:].reshape(-1, len(self.inner))
        sizes, axes = np.linalg.eigh(earlier @ self.inner @ earlier.T)
        sizes = np.maximum(sizes, 1e-14 * sizes[-1]) + 1e-300
        return (axes / np.sqrt(sizes)).T[::-1] @ table  # states of equal variance

    def order(self, most: int) -> int:
        """The number of states that BIC chooses."""
        outputs, inputs = self.study.outputs, self.study.inputs
        directions = self.directions(max(self.past // 2, 1))
        scores = []
        for n in range(1, min(most, len(directions)) + 1):
            variances = self._equations(directions[:n])[2]
            size = n * (2 * outputs + inputs)
            scores.append(self.count * np.log(variances).sum() + size * np.log(self.count))
        return int(np.argmin(scores)) + 1

    def model(self, order: int, future: int, noise: bool) -> Matrices:
        """A, B, C, D and K, with a stable predictor."""
        advance, observe, _ = self._equations(self.directions(future)[:order])
        outputs, inputs = self.study.outputs, self.study.inputs
        A, B, K = np.split(advance, [order, order + inputs], axis=1)
        C = observe[:, :order]
        D = observe[:, order:] if self.direct else np.zeros((outputs, inputs))
        A, B = _damped(A) + K @ C, B + K @ D
        return {"A": A if noise else _damped(A), "B": B, "C": C, "D": D, "K": K}

    def _equations(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The next state from the state, u and y; y from the state; and its error's variance."""
        outputs, width = self.study.outputs, len(self.inner)
        state, later = (
            directions @ r.reshape(-1, width) for r in (self.rows[:, 1:], self.rows[:, :-1])
        )
        y, u = self.rows[:outputs, 0], self.rows[outputs:, 0]
        first = np.vstack([state, u, y, later])
        second = np.vstack([state, u[: len(u) * self.direct], y])
        advance = solved(first @ self.inner @ first.T, len(later)).T
        inner = second @ self.inner @ second.T
        observe = solved(inner, outputs).T
        squares = inner.diagonal()[-outputs:]
        left = squares - np.sum(observe * inner[-outputs:, :-outputs], axis=1)
        return advance, observe, np.maximum(left, 1e-10 * squares + 1e-300) / self.count


def _damped(matrix: np.ndarray) -> np.ndarray:
    """`matrix` with its unstable modes reflected into the unit circle."""
    poles, modes = np.linalg.eig(matrix)
    if np.abs(poles).max() < 1:
        return matrix
    poles = np.where(np.abs(poles) < 1, poles, 0.99 * poles / np.maximum(np.abs(poles), 1) ** 2)
    return (modes * poles @ np.linalg.pinv(modes)).real
