"""The steps of a sparse search: by the fastest solver that is accurate, and within the bounds."""

from typing import NamedTuple

import numpy as np

from jaxid.sparse.bounds import Box
from jaxid.sparse.factor import RIDGE, Factor, Solver
from jaxid.sparse.normal import Equations, Local
from jaxid.sparse.orthogonal import Multifrontal
from jaxid.sparse.schur import Schur, schur_if_faster

_HELD = 1e30  # the damping of an unknown that is held on a bound
_PASSES = 3  # in which a step may be mended


class Step(NamedTuple):
    """The minimiser of ‖r + J d‖² + λ ‖D d‖², where D holds the lengths of the columns of J."""

    move: np.ndarray  # d
    predicted: float  # the decrease in cost
    extra: np.ndarray  # λ D²


class Trial(NamedTuple):
    """Where a step ends."""

    point: np.ndarray
    local: Local
    predicted: float


class Stepper:
    """Finds steps and follows them."""

    def __init__(self, equations: Equations, box: Box) -> None:
        self._equations, self._box = equations, box
        schur = schur_if_faster(equations.variables, equations.pattern, equations.links)
        self._solver: Solver = schur or Factor(equations.pattern)

    @property
    def is_dense(self) -> bool:
        """Whether the rows of J meet in a Schur complement, which makes their QR very dear."""
        return isinstance(self._solver, Schur)

    def step(self, point: np.ndarray, local: Local, damping: float) -> Step:
        """The step of the unknowns that no bound holds."""
        extra, held = damping * local.norms**2, self._box.pressed(point, local.gradient)
        move, decrease = self._minimise(local, extra, held)
        # A Schur complement stays, because a scene's distant points are always lost in rounding.
        if not damping and isinstance(self._solver, Factor) and _is_rounding(local, move, decrease):
            self._solver = Multifrontal(self._solver.triangle)
            move, decrease = self._minimise(local, extra, held)
        return Step(move, decrease + float(np.sum(extra * move**2)), extra)

    def follow(self, point: np.ndarray, local: Local, step: Step) -> Trial:
        """Unknowns that would cross a bound stay on it, and the others are solved for again."""
        end, predicted = point + step.move, step.predicted
        if not np.array_equal(end, inside := end.clip(*self._box)):
            held = self._box.pressed(point, local.gradient)
            for _ in range(_PASSES):
                held |= inside != end
                start = np.where(held, inside, point)
                end = start + self._minimise(local.moved(start - point), step.extra, held)[0]
                if np.array_equal(end, inside := end.clip(*self._box)):
                    break
            predicted = local.squares - local.moved(inside - point).squares
        return Trial(inside, self._equations.expand(inside), predicted)

    def corrected(self, local: Local, step: Step, trial: Trial) -> Trial:
        """A trial after further steps, if it fell short.

        The curvature of a stiff residual spoils even a good step, and the next one mends that.
        """
        for _ in range(0 if self.is_dense else _PASSES):
            if not trial.local.is_finite or local.cost - trial.local.cost >= trial.predicted / 4:
                break
            move, _ = self._minimise(trial.local, step.extra, self._box.sides(trial.point) != 0)
            further = self._equations.expand(point := (trial.point + move).clip(*self._box))
            if not further.cost < trial.local.cost:
                break
            trial = trial._replace(point=point, local=further)
        return trial

    def _minimise(
        self, local: Local, extra: np.ndarray, held: np.ndarray
    ) -> tuple[np.ndarray, float]:
        move, decrease = self._solver.minimise(local, np.where(held, _HELD * local.norms**2, extra))
        return np.where(held, 0, move), decrease


def _is_rounding(local: Local, move: np.ndarray, decrease: float) -> bool:
    """Whether an undamped step goes where J'J is no more than its rounding error."""
    doubtful = RIDGE * np.sum((local.norms * move) ** 2)
    return not doubtful <= 1e-4 * decrease + RIDGE * local.squares
