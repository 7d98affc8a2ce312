"""Levenberg-Marquardt on the host, with the step rule and the stopping tests of the dense solver.

A factorisation costs more than all the rest of a step, so a step has just one. For that the
*reach* is 1 / λ here. As a length it would take several factorisations to meet, and a few weakly
determined variables, such as distant landmarks, would set the damping of all the others.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.solvers import stopping
from jaxid.solvers.directions import Outlook
from jaxid.solvers.quadratic import Solve
from jaxid.solvers.status import Status
from jaxid.solvers.steps import LEAST_GAIN, TrustRegion
from jaxid.solvers.stopping import Context, Gauge, Limits
from jaxid.sparse.bounds import Box
from jaxid.sparse.factor import RIDGE, Factor, Solver
from jaxid.sparse.normal import Equations, Local, Rows
from jaxid.sparse.orthogonal import Orthogonal
from jaxid.sparse.schur import Schur, schur_if_faster

_FIRST_REACH = 1e4  # once an undamped step has failed
_NEGLIGIBLE = 0.1  # the length of a step that no longer matters, in standard errors
_HELD = 1e30  # the damping of an unknown that is held on a bound
_PASSES = 3  # in which a step may be mended
_PATIENCE = 4  # such steps that could not be lengthened, before the search may give up


class Step(NamedTuple):
    """The minimiser of ‖r + J d‖² + λ ‖D d‖², where D holds the lengths of the columns of J."""

    move: np.ndarray  # d
    predicted: float  # the decrease in cost
    extra: np.ndarray  # λ D²


class _Slope(NamedTuple):
    """All that the stopping tests read of a `Quadratic`."""

    squares: float
    gradient: np.ndarray
    norms: np.ndarray


class Verdict(NamedTuple):
    """What the stopping tests say of a step, were it the undamped one."""

    converged: Any
    minimum: Any
    distance: Any  # its length, in standard errors
    unresolved: Any  # whether its effect on the cost is rounding error


class Outcome(NamedTuple):
    """Where a search ended."""

    point: np.ndarray
    local: Local
    status: Status
    iterations: int
    distance: float
    no_effect: np.ndarray
    sides: np.ndarray
    rows: Rows | None


class Search:
    """The state of a search from a start at which `local` is finite."""

    def __init__(
        self,
        equations: Equations,
        point: np.ndarray,
        local: Local,
        box: Box,
        context: Context,
        limits: Limits,
    ) -> None:
        self.equations, self.context, self.limits = equations, context, limits
        self.point, self.local, self.scale, self.box = point, local, local.norms, box
        schur = schur_if_faster(equations.variables, equations.pattern, equations.links)
        self.solver: Solver = schur or Factor(equations.pattern)
        self.reach, self.rate = np.inf, 0.0
        self.iterations = self.rejections = self.idle = 0
        self._last_decrease = np.inf

    def advance(self) -> Status:
        """Test for the end, and otherwise try one step."""
        step = self._solve(1 / self.reach)
        if not self.rejections:
            self.rate = np.sqrt(step.predicted / self._last_decrease)
        verdict = self._judge(step)
        if verdict.converged or verdict.unresolved:
            # A damped step is the shorter one, so it passes a test first.
            full = step if self.reach == np.inf else self._solve(0.0)
            final = verdict if full is step else self._judge(full)
            if final.converged:
                self._take(full, checked=False)
                return Status.CONVERGED
            if verdict.unresolved:
                return Status.CONVERGED if final.minimum else Status.STALLED
        if self.idle >= _PATIENCE and self._is_on_floor(step):
            return Status.CONVERGED
        if self.iterations >= self.limits.max_iterations:
            return Status.MAX_ITERATIONS

        reach = _next_reach(self.reach, self._take(step), self.rejections)
        self.idle = (
            self.idle + (reach <= self.reach < np.inf) if verdict.distance < _NEGLIGIBLE else 0
        )
        self.reach = reach
        self.iterations += 1
        return Status.RUNNING

    def conclude(self, status: Status) -> Outcome:
        """The best point, and a status that is a success only if every unknown has an effect."""
        converged = status == Status.CONVERGED
        arguments = _padded(self.point), self._slope(self.local.gradient), _padded(self.scale)
        no_effect = _without_effect(*arguments, self.context, status != Status.STALLED)
        no_effect = np.asarray(no_effect)[: len(self.point)]
        distance = 0.0 if converged else float(self._judge(self._solve(0.0)).distance)
        if no_effect.any() and status in (Status.CONVERGED, Status.STALLED):
            status = Status.NO_EFFECT
        # The many rows that meet in a Schur complement would make their QR far too dear.
        rows = None if isinstance(self.solver, Schur) else self.local.rows
        found = self.point, self.local, status, self.iterations, distance, no_effect
        return Outcome(*found, self.box.sides(self.point), rows)

    @property
    def _pressed(self) -> np.ndarray:
        """The unknowns that the gradient holds against a bound."""
        return self.box.sides(self.point) * self.local.gradient < 0

    def _solve(self, damping: float) -> Step:
        extra = damping * self.local.norms**2
        move, decrease = self._minimise(self.local, extra, self._pressed)
        if not damping and self._needs_rotations(move, decrease):
            factor = Factor(self.equations.pattern)
            factor.update(self.local.entries)
            self.solver = Orthogonal(factor.triangle)
            return self._solve(damping)
        return Step(move, decrease + float(np.sum(extra * move**2)), extra)

    def _needs_rotations(self, move: np.ndarray, decrease: float) -> bool:
        """Whether an undamped step goes where J'J is no more than its rounding error.

        A scene's distant points drift that way in the end, and are not worth the cost.
        """
        late = isinstance(self.solver, Schur) and self.iterations
        if late or isinstance(self.solver, Orthogonal):
            return False
        doubtful = RIDGE * np.sum((self.local.norms * move) ** 2)
        return not doubtful <= 1e-4 * decrease + RIDGE * self.local.squares

    def _minimise(self, local: Local, extra: np.ndarray, held: np.ndarray) -> tuple[Any, float]:
        move, decrease = self.solver.minimise(local, np.where(held, _HELD * local.norms**2, extra))
        return np.where(held, 0, move), decrease

    def _arrive(self, step: Step) -> tuple[np.ndarray, float]:
        """The end of a step, and the decrease that it predicts.

        Unknowns that would cross a bound stay on it, and the others are then solved for again.
        """
        point, held, passes = self.point + step.move, self._pressed, 0
        while (crossing := (inside := point.clip(*self.box)) != point).any() and passes < _PASSES:
            held, passes = held | crossing, passes + 1
            start = np.where(held, inside, self.point)
            point = (
                start + self._minimise(self.local.moved(start - self.point), step.extra, held)[0]
            )
        if not passes:
            return point, step.predicted
        return inside, self.local.squares - self.local.moved(inside - self.point).squares

    def _take(self, step: Step, checked: bool = True) -> float:
        """Move by `step` if the cost falls enough. Returns the gain ratio."""
        point, predicted = self._arrive(step)
        trial = self.equations.expand(point)
        if checked and not isinstance(self.solver, Schur):
            point, trial = self._corrected(point, trial, step.extra, predicted)
        gain = -np.inf
        if trial.is_finite and (predicted > 0 or not checked):
            gain = (self.local.cost - trial.cost) / predicted if checked else 1.0
        if gain > LEAST_GAIN:
            self.point, self.local, self.scale = point, trial, np.maximum(self.scale, trial.norms)
            self._last_decrease = step.predicted
        self.rejections = 0 if gain > LEAST_GAIN else self.rejections + 1
        return gain

    def _corrected(
        self, point: np.ndarray, trial: Local, extra: np.ndarray, predicted: float
    ) -> tuple[np.ndarray, Local]:
        """A trial after further steps, if it fell short.

        The curvature of a stiff residual spoils even a good step, and the next one mends that.
        """
        for _ in range(_PASSES):
            if not trial.is_finite or self.local.cost - trial.cost >= predicted / 4:
                break
            move, _ = self._minimise(trial, extra, self.box.sides(point) != 0)
            further = self.equations.expand(end := (point + move).clip(*self.box))
            if not further.cost < trial.cost:
                break
            point, trial = end, further
        return point, trial

    def _is_on_floor(self, step: Step) -> bool:
        """Whether the cost has levelled out, though the undamped step still promises more.

        That happens where the least cost lies at infinity, as it does for a landmark without
        parallax. What the damping leaves of the gradient must then pass the test of a minimum.
        """
        return bool(self._judge(self._solve(0.0), -step.extra * step.move).minimum)

    def _judge(self, step: Step, gradient: np.ndarray | None = None) -> Verdict:
        if gradient is None:
            gradient = np.where(self._pressed, 0, self.local.gradient)
        slope = self._slope(gradient)
        arguments = _padded(self.point), slope, _padded(step.move), step.predicted, float(self.rate)
        return Verdict(*map(np.asarray, _judge(*arguments, self.context, self.limits)))

    def _slope(self, gradient: np.ndarray) -> _Slope:
        return _Slope(self.local.squares, _padded(gradient), _padded(self.local.norms))


def _padded(vector: np.ndarray) -> np.ndarray:
    """Unknowns without effect change no test, and let many sizes share compiled code."""
    padded = np.zeros(max(1 << (len(vector) - 1).bit_length(), 1024))
    padded[: len(vector)] = vector
    return padded


def _next_reach(reach: float, gain: float, rejections: int) -> float:
    """The rule of a trust region, which tightens faster with each rejection in a row."""
    tried = reach if reach < np.inf else 2 * _FIRST_REACH
    return float(_update(reach, tried / 2 ** max(rejections - 1, 0), gain))


_update = jax.jit(TrustRegion().update)


@jax.jit
def _judge(
    point: Any, local: Any, move: Any, decrease: Any, rate: Any, context: Context, limits: Limits
) -> Verdict:
    scale = jnp.where(local.norms > 0, local.norms, 1)
    unused: Any = None
    full = Solve(step=scale * move, decrease=decrease, inverse=unused)
    outlook = Outlook(local, scale, local.norms > 0, full, below=unused, above=unused)
    gauge = Gauge.at(point, local, context)
    return Verdict(
        converged=stopping.has_converged(outlook, gauge, context, limits, rate),
        minimum=stopping.is_minimum(outlook, gauge, context),
        distance=jnp.sqrt(decrease) / gauge.deviation,
        unresolved=~(decrease > gauge.resolution),
    )


@jax.jit
def _without_effect(point: Any, local: Any, scale: Any, context: Context, converged: Any) -> Any:
    gauge = Gauge.at(point, local, context)
    return stopping.without_effect(local, scale, gauge, context, converged)
