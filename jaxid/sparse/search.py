"""Levenberg-Marquardt on the host, with the step rule and the stopping tests of the dense solver.

A factorisation costs more than all the rest of a step, so most have just one. For that the
*reach* is 1 / λ here. As a length it would take several factorisations to meet, and a few weakly
determined variables, such as distant landmarks, would set the damping of all the others.
"""

import numpy as np

from jaxid.solvers.status import Status
from jaxid.solvers.steps import LEAST_GAIN, TrustRegion
from jaxid.solvers.stopping import Context, Limits
from jaxid.sparse.bounds import Box
from jaxid.sparse.normal import Equations, Local
from jaxid.sparse.steps import Step, Stepper
from jaxid.sparse.verdict import Verdict, judge, without_effect

_FIRST_REACH = 1e4  # once an undamped step has failed
_NEGLIGIBLE = 0.1  # the length of a step that no longer matters, in standard errors
_PATIENCE = 4  # such steps that could not be lengthened, before the search may give up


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
        self.stepper = Stepper(equations, box)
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

    def conclude(self, status: Status) -> tuple[Status, float, np.ndarray]:
        """The status, the standard errors to a minimum, and the unknowns without effect.

        The status is a success only if there are none of those.
        """
        stalled = status == Status.STALLED
        idle = without_effect(self.point, self.local, self.scale, self.context, not stalled)
        if status == Status.CONVERGED:
            return Status.NO_EFFECT if idle.any() else status, 0.0, idle
        distance = float(self._judge(self._solve(0.0)).distance)
        return Status.NO_EFFECT if stalled and idle.any() else status, distance, idle

    def _solve(self, damping: float) -> Step:
        return self.stepper.step(self.point, self.local, damping)

    def _take(self, step: Step, checked: bool = True) -> float:
        """Move by `step` if the cost falls enough. Returns the gain ratio."""
        trial, gain = self.stepper.follow(self.point, self.local, step), 1.0
        if checked:
            trial = self.stepper.corrected(self.local, step, trial)
            decrease = self.local.cost - trial.local.cost
            gain = decrease / trial.predicted if trial.predicted > 0 else -np.inf
        if not trial.local.is_finite:
            gain = -np.inf
        if gain > LEAST_GAIN:
            self.point, self.local, self._last_decrease = trial.point, trial.local, step.predicted
            self.scale = np.maximum(self.scale, self.local.norms)
        self.rejections = 0 if gain > LEAST_GAIN else self.rejections + 1
        return gain

    def _is_on_floor(self, step: Step) -> bool:
        """Whether the cost has levelled out, though the undamped step still promises more.

        That happens where the least cost lies at infinity, as it does for a landmark without
        parallax. What the damping leaves of the gradient must then pass the test of a minimum.
        """
        return bool(self._judge(self._solve(0.0), -step.extra * step.move).minimum)

    def _judge(self, step: Step, gradient: np.ndarray | None = None) -> Verdict:
        if gradient is None:
            gradient = self.local.gradient * ~self.box.pressed(self.point, self.local.gradient)
        local = self.local._replace(gradient=gradient)
        return judge(self.point, local, step, self.rate, self.context, self.limits)


def _next_reach(reach: float, gain: float, rejections: int) -> float:
    """The rule of a trust region, which tightens faster with each rejection in a row."""
    tried = reach if reach < np.inf else 2 * _FIRST_REACH
    length = tried / 2 ** max(rejections - 1, 0)
    return float(TrustRegion().update(*np.array([reach, length, gain])))
