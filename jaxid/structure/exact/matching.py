"""Search for parameters that reproduce given observations, and confirm each to many digits."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxid.structure.algebra.deadline import Deadline
from jaxid.structure.algebra.evaluation import Evaluation, Floats
from jaxid.structure.algebra.expression import Name
from jaxid.structure.algebra.numbers import Digits, Point

_ITERATIONS = 40
_HUGE = 1e100
_DIGITS = 70
_SOLVED = 1e-40
_CONFIRMED = 1e-25  # of the later observations, which magnify an error
_WORST_CONDITION = 1e13


class Side(NamedTuple):
    """One side of the equations: its observations, and the value of each symbol in them."""

    first: list[Any]  # enough to leave few solutions, so they are the ones to solve
    later: list[Any]  # which confirm a solution
    point: Point

    @classmethod
    def of(cls, batches: Iterable[list[Any]], count: int, point: Point) -> "Side":
        """The side whose first observations are those of `count` batches."""
        source = iter(batches)
        first = list(itertools.chain(*itertools.islice(source, count)))
        return cls(first, list(itertools.chain(*source)), point)


class Matching:
    """The equations `own = target`, in the symbols `names` of the first."""

    def __init__(self, own: Side, names: Sequence[Name], target: Side) -> None:
        self.own, self.names, self.target = own, names, target
        self._digits = Digits(_DIGITS)
        self._exact = self._precisely(target.first, target.point)
        self._values = np.array(self._exact, float)
        self._scales = np.where(self._values == 0, 1, np.abs(self._values))

    def is_sharp(self, at: np.ndarray) -> bool:
        """Whether floats can tell that each unknown has an effect of its own, around a solution."""
        _, slopes = self.linearise(at[None])
        if not np.isfinite(slopes).all():
            return False
        singular = np.linalg.svd(slopes[0] * np.where(at == 0, 1, at), compute_uv=False)
        return bool(singular[-1] * _WORST_CONDITION > max(singular[0], 1))

    def best(self, points: np.ndarray, count: int) -> np.ndarray:
        """Those of many points that come closest."""
        values = np.broadcast_arrays(*self._in_floats(points).values(self.own.first), points[:, 0])
        with np.errstate(all="ignore"):
            misfit = np.log1p(np.abs((np.transpose(values[:-1]) - self._values) / self._scales))
        return points[np.argsort(misfit.sum(1))[:count]]

    def linearise(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The relative residuals and their Jacobian, at each of some points."""
        seeds = dict(zip(self.names, np.eye(len(self.names))[..., None], strict=True))
        run = self._in_floats(points, seeds)
        values = np.zeros((len(self.own.first), len(points)), points.dtype)
        slopes = np.zeros((len(values), *points.T.shape), points.dtype)
        pairs = zip(run.values(self.own.first), run.slopes(self.own.first), strict=True)
        for i, (value, slope) in enumerate(pairs):
            values[i], slopes[i] = value, 0 if slope is None else slope
        with np.errstate(all="ignore"):
            residuals = (values.T - self._values) / self._scales
            return residuals, slopes.transpose(2, 0, 1) / self._scales[:, None]

    def search(
        self, starts: np.ndarray, deadline: Deadline, enough: float = np.inf
    ) -> list[np.ndarray]:
        """Where Gauss-Newton steps come to rest with no residual. Complex starts give complex ends.

        No step is refused: a wild one serves as a new start.
        """
        points, found = starts, list[np.ndarray]()
        size = np.median(np.abs(starts), axis=0)
        for _ in range(_ITERATIONS):
            if deadline.passed or not len(points) or len(found) >= enough:
                break
            residuals, slopes = self.linearise(points)
            alive = (np.abs(residuals).max(1) < _HUGE) & (np.abs(slopes).max((1, 2)) < _HUGE)
            points, residuals, slopes = points[alive], residuals[alive], slopes[alive]
            reach = np.abs(points) + 0.3 * size
            steps = _steps(slopes * reach[:, None], residuals)
            lengths = np.abs(steps).max(1, initial=0)
            points = points - reach * (steps / np.maximum(lengths / 0.7, 1)[:, None])
            arrived = (lengths < 1e-4) & (np.abs(residuals).max(1) < 1e-6)
            found += list(points[arrived])
            points = points[~arrived & (lengths > 1e-7)]
        return found

    def confirmed(self, guess: np.ndarray) -> np.ndarray | None:
        """A real solution near `guess`, if corrections drive every residual to nothing."""
        exact, last = [Fraction(value) for value in guess], np.inf
        try:
            while True:
                residuals = self._misfit(self.own.first, self._exact, exact)
                point, size = np.array(exact, float), np.abs(residuals).max()
                if size < _SOLVED:
                    break
                slopes = self.linearise(point[None])[1]
                if not size < last / 10 or not np.isfinite(slopes).all():
                    return None
                reach = np.abs(point) + np.abs(point).max() / 1e3
                (step,) = reach * _steps(slopes * reach, residuals[None])
                exact, last = [a - Fraction(b) for a, b in zip(exact, step, strict=True)], size
            later = self._misfit(self.own.later, self._later, exact)
        except ArithmeticError:
            return None
        return point if np.all(np.abs(later) < _CONFIRMED) else None

    def response(self, solution: np.ndarray, causes: Sequence[Name]) -> np.ndarray:
        """The derivatives of a solution by symbols of the target, or of both sides."""
        old = np.array([float(self.target.point(name)) for name in causes])
        pull = Matching(self.target, causes, self.target).linearise(old[None])[1][0]
        slopes = self.linearise(solution[None])[1][0]
        if self.own is self.target:  # a symbol that is not solved for moves on both sides
            new = dict(zip(causes, old, strict=True)) | dict(zip(self.names, solution, strict=True))
            both = Matching(self.own, causes, self.own).linearise(np.array([[*new.values()]]))[1][0]
            pull -= np.where([name in self.names for name in causes], 0, both)
        return np.linalg.lstsq(slopes, pull * old, rcond=1e-15)[0] / old

    @functools.cached_property
    def _later(self) -> list[Decimal]:
        return self._precisely(self.target.later, self.target.point)

    def _misfit(self, own: list[Any], targets: list[Decimal], at: list[Fraction]) -> np.ndarray:
        """The relative residuals, computed precisely."""
        given = dict(zip(self.names, at, strict=True))
        values = self._precisely(own, lambda n: given[n] if n in given else self.own.point(n))
        pairs = zip(values, targets, strict=True)
        with self._digits.context():
            return np.array([(a - b) / (abs(b) or 1) for a, b in pairs], float)

    def _in_floats(self, points: np.ndarray, seeds: Any = None) -> Evaluation:
        given = dict(zip(self.names, points.T, strict=True))
        return Evaluation(
            Floats(), lambda n: given[n] if n in given else np.float64(self.own.point(n)), seeds
        )

    def _precisely(self, expressions: Sequence[Any], point: Point) -> list[Decimal]:
        return Evaluation(self._digits, lambda n: self._digits.number(point(n))).values(expressions)


def distinct(points: Sequence[np.ndarray], known: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
    """Those of `points` that differ from each other and from the `known` ones."""
    kept = list(known)
    for point in points:
        if not any(np.allclose(point, other, rtol=1e-4, atol=0) for other in kept):
            kept.append(point)
    return kept[len(known) :]


def _steps(slopes: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """The least-squares steps. A Jacobian that has all but underflowed gives none."""
    slopes = np.where(np.abs(slopes) * _HUGE < 1, 0, slopes)
    return (np.linalg.pinv(slopes, rcond=1e-14) @ residuals[..., None])[..., 0]
