"""Solve one problem, in slices of time, so that it can show progress and be interrupted."""

import functools
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.linalg import SMALL
from jaxid.base.packing import Packing
from jaxid.base.program import Constants
from jaxid.base.xla import FLOAT64
from jaxid.criteria.criterion import Survey
from jaxid.display.progress import Progress
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.kernel import Plan, Setup
from jaxid.estimation.task import Member, Shared, Task
from jaxid.solvers.quadratic import Normal, Quadratic, Triangular
from jaxid.solvers.status import Status
from jaxid.solvers.stopping import Limits

_SLICE = 0.25  # seconds. Compiled code cannot be interrupted
# NumPy is slow with enums.
_RUNNING, _STALLED, _REFUSED = map(int, (Status.RUNNING, Status.STALLED, Status.NOT_FINITE))


def solve(task: Task, progress: Any, keep_cov: bool = True) -> Estimates:
    """Fit one problem, at the task's precision, which must be the current one."""
    model, _ = task.traced(task.dtype)
    count = len(task.layout.names)
    # QR is always safe. The normal equations come first only where they save real time.
    costly = count > SMALL or (task.y.size * count**2 > 20_000 and not model.has_loops)
    form = Normal if costly else Triangular
    with Progress(progress, task.layout) as display:
        estimates = _search(task, form, task.dtype, display)
        passing = not keep_cov and estimates.status == Status.MAX_ITERATIONS.value  # a rough start
        if (costly or task.dtype != FLOAT64) and not passing and estimates.need_care():
            with xla.precision():
                estimates = _search(task, Triangular, FLOAT64, display)
        if estimates.status == _STALLED:
            with xla.precision():
                if onward := task.after_stall(estimates.values):
                    found = _search(onward, Triangular, FLOAT64, display)
                    estimates = found._replace(iterations=estimates.iterations + found.iterations)
    if estimates.status >= _REFUSED:
        raise task.explain_refusal(estimates.status)
    if estimates.rank >= 0:
        return estimates._replace(factor=None)
    if estimates.factor is None:  # interrupted before the careful pass: nothing is determined yet
        estimates = estimates._replace(factor=np.zeros((count, count)))
    return estimates.resolved(task.absolute)


def _search(task: Task, form: type[Quadratic], dtype: np.dtype, display: Progress) -> Estimates:
    plan, shared = Plan.of(task, form, dtype)
    runner = _runner(plan, dtype)
    member, _ = task.arrays(dtype)
    data = member.x, member.y, member.whitener if task.noise.option else None
    (scalars, arrays), state, estimates = shared.constants, runner.fresh, None
    try:
        while estimates is None or estimates.status == _RUNNING:
            steps = 1 if display.every_step else runner.steps
            before, began = estimates.iterations if estimates else -1, time.perf_counter()
            parts = state, *member[:3], (*task.limits, steps), scalars
            numbers = np.concatenate(parts, dtype=dtype)
            packed = xla.fetch(runner.advance(numbers, arrays, shared[1:], *data))
            state, estimates = packed[: len(state)], runner.results.views(packed[len(state) :])
            pace = max(estimates.iterations - before, 1) / (time.perf_counter() - began)
            runner.steps = min(math.ceil(_SLICE * pace), 2**20)
            if display.iteration(estimates) and estimates.status == _RUNNING:
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        # A fit of one slice lets the interrupt through, or a loop of them could not be stopped.
        if estimates is None or estimates.status != _RUNNING:
            raise
        return estimates._replace(status=np.float64(Status.INTERRUPTED))
    return estimates


class _Runner:
    """The compiled search for one plan. Its arguments are few vectors, since each has a cost."""

    def __init__(self, plan: Plan, dtype: np.dtype) -> None:
        self.plan = plan
        self.steps = 2  # in a slice; learnt from the last one
        space, scalar = plan.model.space, jax.ShapeDtypeStruct((), dtype)
        flag, total = jax.ShapeDtypeStruct((), bool), space.size
        box = [jax.ShapeDtypeStruct((n,), dtype) for n in (total, len(space.free), len(space.free))]
        setup = Setup(box[0], box[1], box[2], Survey(scalar, scalar, flag, flag))  # type: ignore[arg-type]
        self.states = Packing(jax.eval_shape(plan.start, setup))
        self.results = plan.packing(cov=True)
        self.fresh = np.full(self.states.size, np.nan, dtype)
        self.advance = xla.compiled(self._advance)

    def _advance(self, numbers: Array, arrays: Any, others: Any, *data: Any) -> Array:
        plan, count = self.plan, len(self.plan.model.space.free)
        total = plan.model.space.size
        edges = np.cumsum([self.states.size, total, count, count, len(Limits._fields) + 1])
        packed, values, low, high, rest, scalars = jnp.split(numbers, edges.tolist())
        *limits, steps = jnp.unstack(rest)
        shared = Shared(Constants(scalars, arrays), *others)
        x, y, whitener = data
        member = Member(values, low, high, x, y, jnp.ones(()) if whitener is None else whitener)
        setup = plan.set_up(member)
        start = self.states.pack(plan.start(setup))
        state = self.states.unpack(jnp.where(jnp.isnan(packed[-1]), start, packed))
        state = plan.run(shared, Limits(*limits), member, setup, state, steps.astype(jnp.int32))
        estimates = plan.finish(setup, state)
        return jnp.concatenate([self.states.pack(state), self.results.pack(estimates)])


_runner = functools.lru_cache(maxsize=128)(_Runner)
