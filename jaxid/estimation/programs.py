"""Minimise a sum or a maximum of absolute residuals by linear programs in a trust region.

A linear model needs one program, once the region holds its solution.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.jacobian import Model
from jaxid.base.xla import FLOAT64
from jaxid.criteria.criterion import weigh
from jaxid.criteria.ranks import LMS, LeastAbsolute
from jaxid.estimation.task import Task
from jaxid.solvers.linear_programs import least_maximum, least_sum
from jaxid.solvers.status import Status
from jaxid.solvers.steps import LEAST_GAIN, TrustRegion

_EPS = np.finfo(float).eps


class Ending(NamedTuple):
    """Where the programs led."""

    values: np.ndarray
    cost: float
    status: Status
    iterations: int


def minimise(task: Task) -> Ending:
    """Solve one problem from its start. One that is not valid there is left as it is."""
    with xla.precision(), np.errstate(all="ignore"):
        search, status, iterations = _Search(task), Status.RUNNING, 0
        if not search.is_valid:
            return Ending(task.values, np.inf, Status.NOT_FINITE, 0)
        while status == Status.RUNNING:
            if iterations >= task.limits.max_iterations:
                return Ending(search.values, search.cost, Status.MAX_ITERATIONS, iterations)
            status = search.advance()
            iterations += status == Status.RUNNING
        return Ending(search.values, search.cost, status, iterations)


class _Search:
    """The cost is the sum of the absolute residuals, or else the one of a given rank.

    `rows` holds the columns of J and then the residuals. Steps are in units that move a residual
    by about as much.
    """

    def __init__(self, task: Task) -> None:
        member, _ = task.arrays(FLOAT64)
        model, constants = task.traced(FLOAT64)
        self.task, self.log = task, np.array(task.layout.space.log)
        self.linearise = functools.partial(_linearised(model), constants, task.values, *member[3:])
        self.used = (~np.isnan(member.y) & (member.whitener != 0)).ravel()
        self.summed, self.rank = isinstance(task.criterion, LeastAbsolute), self.used.sum()
        if isinstance(task.criterion, LMS):
            self.rank = task.criterion.rank(self.rank, len(self.log))
        box = task.values[task.layout.free], task.low, task.high
        self.point, self.low, self.high = (np.where(self.log, np.log(a.clip(0)), a) for a in box)
        self.rows, self.cost = self._at(self.point)
        within = np.all((self.low <= self.point) & (self.point <= self.high))
        self.is_valid = within and self.cost < np.inf
        if self.is_valid:
            sizes = np.abs(member.y * member.whitener).ravel()[self.used]
            self.rounding = 10 * _EPS * (sizes.sum() if self.summed else sizes.max())
            self.scale = np.sqrt(np.mean(self.rows[:-1] ** 2, axis=1))
            self.radius = max(np.max(np.abs(self.point) * self.scale), np.abs(self.rows[-1]).max())

    @property
    def values(self) -> np.ndarray:
        task, free = self.task, np.where(self.log, np.exp(self.point), self.point)
        values = task.values.copy()
        values[task.layout.free] = np.select(
            [self.point <= self.low, self.point >= self.high], [task.low, task.high], free
        )
        return values

    def advance(self) -> Status:
        """Solve one program, and stop or try its step."""
        if self.cost <= self.rounding:
            return Status.CONVERGED
        self.scale = np.maximum(self.scale, np.sqrt(np.mean(self.rows[:-1] ** 2, axis=1)))
        unit = np.where(self.scale > 0, self.scale, 1)
        rows = self.rows[:, np.argsort(np.abs(self.rows[-1]))] / np.append(unit, 1)[:, None]
        columns, residual = rows[:-1, : self.rank], rows[-1, : self.rank]
        room = np.array([self.low - self.point, self.high - self.point]) * unit
        typical = self.cost / self.rank if self.summed else self.cost
        box = room.clip(-self.radius, self.radius) / typical
        solve = least_sum if self.summed else least_maximum
        step = typical * solve(columns, residual / typical, box)
        step = np.where(self.scale > 0, step, 0)
        predicted = self.cost - self._measure(residual + step @ columns)

        slope = predicted / self.cost * typical / self.radius  # the subgradient test
        if predicted <= self.rounding or slope < 1e-9:
            leaps = self.rank < rows.shape[1] and self._move(self._leap(rows), unit, room) > 0
            return Status.RUNNING if leaps else Status.CONVERGED if slope < 1e-4 else Status.STALLED
        gain: Any = np.float64(self._move(step, unit, room, LEAST_GAIN * predicted) / predicted)
        self.radius = float(TrustRegion().update(self.radius, np.abs(step).max(), gain))
        return Status.RUNNING

    def _leap(self, rows: np.ndarray) -> np.ndarray:
        """A step to a nearby minimum of a residual that is not the greatest.

        Those are many. At each, one more residual than there are parameters lie on the edge.
        """
        count, samples = len(rows), rows.shape[1]
        near = np.arange(max(self.rank - 4 * count, 0), min(self.rank + 2 * count, samples))
        draws = np.random.default_rng(self.task.seed).random((10**5 // samples + 50, len(near)))
        edges = rows.T[near[np.argsort(draws)[:, :count]]]
        residuals = edges[..., -1:]
        systems = np.concatenate([edges[..., :-1], -np.sign(residuals)], axis=-1)
        steps = -(np.linalg.pinv(systems) @ residuals)[:, :-1, 0]
        return steps[np.argmin(self._measure(rows[-1] + steps @ rows[:-1]))]

    def _move(
        self, step: np.ndarray, unit: np.ndarray, room: np.ndarray, least: float = 0
    ) -> float:
        """Take the step if the cost falls by more than `least`. Returns that decrease."""
        reached = step <= room[0] * (1 - 1e-12), step >= room[1] * (1 - 1e-12)
        point = np.select(reached, [self.low, self.high], self.point + step / unit)
        rows, cost = self._at(point)
        decrease = self.cost - cost
        if decrease > max(least, self.rounding):
            self.point, self.rows, self.cost = point, rows, cost
            return decrease
        return min(decrease, 0)

    def _at(self, point: np.ndarray) -> tuple[np.ndarray, float]:
        rows = np.asarray(self.linearise(point))[:, self.used]
        sound = np.isfinite(rows).all() and rows.shape[1] >= len(point)
        return rows, self._measure(rows[-1]) if sound else np.inf

    def _measure(self, residuals: np.ndarray) -> Any:
        if self.summed:
            return np.abs(residuals).sum(axis=-1)
        return np.partition(np.abs(residuals), self.rank - 1)[..., self.rank - 1]


@functools.lru_cache(maxsize=128)
def _linearised(model: Model) -> Callable[..., Array]:
    def rows(
        constants: Any, values: Array, x: Any, y: Array, whitener: Array, point: Array
    ) -> Array:
        residual, columns, _ = weigh(*model.linearise(constants, values, x, point), y, whitener)
        return jnp.concatenate([jnp.asarray(columns), residual[None]]).reshape(len(point) + 1, -1)

    return xla.compiled(rows)
