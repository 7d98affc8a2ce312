"""Share measurements among candidates: first in any proportion, then in whole numbers.

`rows` has the axes candidate, guess, output and parameter, in the criterion's coordinates.
"""

import numpy as np

from jaxid.design.criteria import Optimality

_GAP = 1e-7  # the loss of efficiency at which the search for proportions ends
_MOST_ROUNDS = 200
_SHORTLIST = 512  # the candidates that an exchange tries, of those that promise the most
_RANDOM_STARTS = 8


def optimal_weights(criterion: Optimality, rows: np.ndarray) -> tuple[np.ndarray, float]:
    """The best proportions, and a loss that no design can beat.

    The weights are optimised on a few candidates, and the one that promises most then joins them.
    By the equivalence theorem, what it promises also bounds what is left to gain.
    """
    weights, floor = np.zeros(len(rows)), -np.inf
    weights[_spanning(rows)] = 1
    weights /= weights.sum()
    for smooth in criterion.smoothed():
        active = np.flatnonzero(weights)
        for _ in range(_MOST_ROUNDS):
            weights[active] = _polished(smooth, _outer(rows[active]), weights[active])
            matrix = information(rows, weights)
            promise = _promise(smooth, matrix, rows)
            best = int(np.argmax(promise))
            floor = max(floor, _floor(criterion, smooth, matrix, promise[best]))
            if best in active or promise[best] < 1 + _GAP:
                break
            active = np.append(np.flatnonzero(weights), best)
    return weights, floor


def whole_counts(
    criterion: Optimality, rows: np.ndarray, weights: np.ndarray, n: int, repeats: bool, seed: int
) -> np.ndarray:
    """How often to measure at each candidate: rounded proportions, improved by exchanges."""
    starts = [_rounded(weights, n) if repeats else _greedy(criterion, rows, weights, n)]
    if n <= 4 * rows.shape[-1]:  # few points, so rounding is coarse and there are local optima
        random = np.random.default_rng(seed)
        for _ in range(_RANDOM_STARTS):
            starts.append(np.bincount(random.choice(len(rows), n, repeats), minlength=len(rows)))
    designs = [_exchanged(criterion, rows / np.sqrt(n), counts, repeats) for counts in starts]
    losses = [criterion.loss(information(rows, counts / n)) for counts in designs]
    return designs[np.argmax(losses <= np.min(losses) + 1e-12)]


def information(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The information of a design, for each guess."""
    used = np.flatnonzero(weights)
    return np.tensordot(weights[used], _outer(rows[used]), 1)


def _outer(rows: np.ndarray) -> np.ndarray:
    return rows.mT @ rows


def _promise(criterion: Optimality, matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The rate at which weight on each candidate lowers the loss: at most 1 at the optimum."""
    candidates, guesses, _, count = rows.shape
    flat = rows.swapaxes(0, 1).reshape(guesses, -1, count)
    rates = np.einsum("gij,gij->i", flat @ criterion.gain(matrix), flat)
    return np.einsum("io->i", rates.reshape(candidates, -1))


def _floor(criterion: Optimality, smooth: Optimality, matrix: np.ndarray, promise: float) -> float:
    """The dual bound on the least loss. For E, the smooth gain is a feasible dual point."""
    if smooth.order == criterion.order:
        return float(criterion.loss(matrix) - np.log(promise))
    below = smooth._replace(order=smooth.order - 1)
    loss = smooth.order * smooth.loss(matrix) - below.order * below.loss(matrix)
    return float(loss - np.log(promise))


def _spanning(rows: np.ndarray) -> np.ndarray:
    """A few candidates that together determine all that any can, for every guess."""
    from scipy.linalg import qr

    _, _, outputs, count = rows.shape
    pivots = [
        qr(guess.reshape(-1, count).T, mode="r", pivoting=True)[1][:count] // outputs
        for guess in rows.swapaxes(0, 1)
    ]
    return np.unique(pivots)


def _polished(criterion: Optimality, matrices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The best weights for these candidates."""
    from scipy.optimize import minimize

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        # Doubling the weights lowers the loss by ln 2, so this is least where they sum to 1.
        matrix = np.tensordot(weights.clip(0), matrices, 1)
        slopes = np.tensordot(matrices, criterion.gain(matrix), 3)
        return float(criterion.loss(matrix)) + weights.sum(), 1 - slopes

    found = minimize(
        cost,
        0.99 * weights + 0.01 / len(weights),
        jac=True,
        method="SLSQP",
        bounds=[(0, None)] * len(weights),
        options={"ftol": 1e-15, "maxiter": 500},
    ).x
    found = np.where(found > 1e-9, found, 0)
    return found / found.sum()


def _rounded(weights: np.ndarray, n: int) -> np.ndarray:
    counts = np.floor(n * weights).astype(int)
    counts[np.argsort(counts - n * weights)[: n - counts.sum()]] += 1
    return counts


def _greedy(criterion: Optimality, rows: np.ndarray, weights: np.ndarray, n: int) -> np.ndarray:
    """`n` distinct candidates, each the most promising when it is added."""
    counts, matrix = np.zeros(len(rows), int), 0.1 * information(rows, weights)
    for _ in range(n):
        best = np.argmax(np.where(counts, -1, _promise(criterion.smoothed()[0], matrix, rows)))
        counts[best], matrix = 1, matrix + _outer(rows[best])
    return counts


def _exchanged(
    criterion: Optimality, rows: np.ndarray, counts: np.ndarray, repeats: bool
) -> np.ndarray:
    """Move one measurement at a time to its best place, until no move helps."""
    smooth, moved = criterion.smoothed()[0], True
    while moved:
        moved, matrix = False, information(rows, counts)
        for source in np.flatnonzero(counts):
            rest = matrix - _outer(rows[source])
            allowed = np.flatnonzero(repeats | (counts == 0))
            if len(allowed) > _SHORTLIST:
                promise = _promise(smooth, rest, rows)[allowed]
                allowed = allowed[np.argpartition(-promise, _SHORTLIST)[:_SHORTLIST]]
            allowed = np.append(source, allowed)
            losses = criterion.loss(rest + _outer(rows[allowed]))
            if losses.min() < losses[0] - 1e-9:
                target = allowed[np.argmin(losses)]
                counts[source] -= 1
                counts[target] += 1
                moved, matrix = True, rest + _outer(rows[target])
    return counts
