"""Solve a batch in blocks, on all cores or devices, in working memory that does not grow."""

import concurrent.futures
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.display.progress import Progress
from jaxid.estimation.batches import devices
from jaxid.estimation.batches.devices import Job
from jaxid.estimation.batches.schedules import block_solver
from jaxid.estimation.batches.table import Stage, Table
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.kernel import Plan
from jaxid.estimation.task import Task, too_few_points
from jaxid.solvers import messages
from jaxid.solvers.quadratic import Normal, Quadratic, Triangular
from jaxid.solvers.status import Status


def solve(task: Task, progress: Any, keep_cov: bool, on_device: bool) -> Estimates:
    """Fit every member, at the task's precision, which must be the current one.

    All go through the normal equations. A block may put off its few slowest members, which then
    run together. The few for which the normal equations are not accurate are fitted again as a
    lone fit would be: by QR, in float64. Those that have stalled may then go on along a kink.
    """
    check_shared(task)
    table, places = Table(task, keep_cov, on_device), devices.devices_for(task)
    with jax.default_device(places[0]), Progress(progress, task.layout, task.members) as display:
        sweep = functools.partial(_sweep, table, places)
        try:
            sweep(task, range(len(task.y)), Normal, task.dtype, display.members)
            sweep(task, table.members(Stage.WAITING), Normal, task.dtype, display.members)
            with xla.precision():
                careful = Triangular, xla.FLOAT64, lambda _: False
                sweep(task, doubtful := table.members(Stage.DOUBTFUL), *careful)
                stalled = doubtful[table.found.status[doubtful] == Status.STALLED.value]
                if len(stalled) and (onward := task.after_stall(table.found.values)):
                    before = table.found.iterations[stalled]
                    sweep(onward, stalled, *careful)
                    table.found.iterations[stalled] += before
        except KeyboardInterrupt:
            if not display.is_long:  # or a loop of small batches could not be stopped
                raise
        return table.finish()


def check_shared(task: Task) -> None:
    """Raise for bad input that all members share. What is one member's own becomes its status."""
    if task.values.ndim == task.low.ndim == task.high.ndim == 1:
        messages.check_start(task.layout, task.values, task.low, task.high)
    count = math.prod(task.shape) * (1 + np.iscomplexobj(task.y))
    if count < len(task.layout.names) and not (task.prior or task.minimum_norm):
        raise too_few_points(count, task)
    if task.noise.option and not task.noise.batched:
        invalid = np.isnan(task.noise.whitener(np.zeros(task.shape))[0])
        if invalid.any():  # it does no harm at a sample that every member lacks
            lacked = np.all([np.isnan(task.select(i).data()) for i in (0, -1)], axis=0)
            task.noise.check(np.where(lacked, np.nan, 0))


def _sweep(
    table: Table,
    places: list[Any],
    task: Task,
    members: Any,
    form: type[Quadratic],
    dtype: np.dtype,
    report: Callable[[int], bool],
) -> None:
    if not len(members):
        return
    plan, arrays = Plan.of(task, form, dtype)
    size = devices.block_size(task, plan, len(members), places)
    shared = functools.cache(functools.partial(jax.device_put, (arrays, task.limits)))
    hurry = isinstance(members, range) and len(members) > size

    def run(job: Job) -> int:
        rows, count = job.members, len(job.members)
        index = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        with xla.precision(dtype), jax.default_device(job.device):  # both belong to a thread
            block, batched = task.select(index).arrays(dtype)
            block = jax.tree.map(
                lambda array, own: _padded(array, size, job.device) if own else array,
                block,
                batched,
            )
            solver = block_solver(plan, batched, table.keep_cov)
            found = solver(block, np.int32(count), np.bool_(hurry), *shared(job.device))
            return table.store(index, count, found, plan)

    threads = devices.workers(places)
    _in_parallel(run, devices.jobs(task, members, size, places, threads), threads, report)


def _in_parallel(
    run: Callable[[Job], int], jobs: Iterator[Job], threads: int, report: Callable[[int], bool]
) -> None:
    """Run the jobs, and report on this thread. One's transfers overlap another's work."""
    first = list(itertools.islice(jobs, 2 * threads))
    if len(first) == 1:
        report(run(first[0]))
        return
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    try:
        pending = {pool.submit(run, job) for job in first}
        while pending:
            done, pending = concurrent.futures.wait(pending, return_when="FIRST_COMPLETED")
            pending |= {pool.submit(run, job) for job in itertools.islice(jobs, len(done))}
            if report(sum(future.result() for future in done)):
                raise KeyboardInterrupt
    finally:
        pool.shutdown(cancel_futures=True)


def _padded(array: Any, size: int, device: Any) -> Any:
    """`array` with `size` rows. What is on any device moves to this one."""
    if isinstance(array, jax.Array):
        array = jax.device_put(array, device)
    if len(array) == size:
        return array
    if isinstance(array, jax.Array):
        return jnp.pad(array, [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1))
    padded = np.zeros((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
