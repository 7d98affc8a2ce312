"""From a task to its estimates, by as many searches as its options need."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxid.criteria.noise import Noise
from jaxid.criteria.ranks import LMS, LTS, Ranked
from jaxid.criteria.squares import Binned, Squares
from jaxid.estimation import prediction, programs, single, starts
from jaxid.estimation.batches import batch
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.starts import Census
from jaxid.estimation.task import Task
from jaxid.solvers import messages
from jaxid.solvers.methods import read_method
from jaxid.solvers.status import Status
from jaxid.uncertainty import covariance

_SUBSET_WORK = 100_000  # samples in all the starts that cost next to nothing
_REFINED = 40  # candidates that linear programs take on; fewer for long data


class Solved(NamedTuple):
    """The estimates, with the task as it stood for the last search."""

    task: Task
    found: Estimates
    census: Census | None = None


def estimate(
    task: Task, progress: Any = False, keep_cov: bool = True, on_device: bool = False
) -> Solved:
    """Solve a task at its precision, which must be the current one."""
    tried, criterion, output = None, task.criterion, (progress, keep_cov, on_device)
    if task.starts is not None:
        values, tried = _best_start(task.continued(task.values), progress)
        task = dataclasses.replace(task, values=values, starts=None)
    else:
        task = _piloted(task)
    if isinstance(criterion, Ranked) and criterion.global_search:
        values = np.array([_best_subset(member) for member in task.each()])
        task = dataclasses.replace(task, values=values if task.members else values[0])
    if isinstance(criterion, Binned):
        task = _with_binned_weights(task)
    found = _nearest_minimum(task, progress) if task.minimum_norm else search(task, *output)
    return Solved(task, found, tried and starts.census(tried, found, task.layout.free))


def search(
    task: Task, progress: Any = False, keep_cov: bool = True, on_device: bool = False
) -> Estimates:
    """One local search for each member."""
    if not task.criterion.roughness or task.method.explorer:
        return _compiled(task, progress, keep_cov, on_device)
    values, _, status, iterations = (
        np.array(column) for column in zip(*map(programs.minimise, task.each()), strict=True)
    )
    if task.members is None:
        values, status, iterations = values[0], status[0], iterations[0]
    found = _compiled(dataclasses.replace(task, values=values), False, keep_cov, on_device)
    status = np.where(found.status == Status.CONVERGED.value, status, found.status)[()]
    return found._replace(status=status, iterations=iterations.astype(float))


def _compiled(
    task: Task, progress: Any = False, keep_cov: bool = True, on_device: bool = False
) -> Estimates:
    if task.members is None:
        return single.solve(task, progress, keep_cov)
    return batch.solve(task, progress, keep_cov, on_device)


def _piloted(task: Task) -> Task:
    """The task from the start that its criterion's pilot finds, if it has one."""
    if (pilot := task.criterion.pilot) is None:
        return task
    return task.continued(search(dataclasses.replace(task, criterion=pilot), keep_cov=False).values)


def _best_start(task: Task, progress: Any) -> tuple[np.ndarray, Estimates | None]:
    """Where the best of the searches ended, and for one problem the estimates of them all."""
    free = task.layout.free
    if task.members is None:
        messages.check_start(task.layout, task.values, task.low, task.high)
    natural = dataclasses.replace(starts.on_natural_scales(task), starts=None)
    given = task.starts if isinstance(task.starts, np.ndarray) else None

    def spread(free_values: np.ndarray) -> np.ndarray:
        shape = np.broadcast_shapes(task.values.shape[:-1], free_values.shape[:-1])
        values = np.broadcast_to(task.values, (*shape, task.values.shape[-1])).copy()
        values[..., free] = free_values
        return values

    if task.members is None:
        others = starts.placed(natural, starts.shares(task)) if given is None else given
        values = np.vstack([task.values, spread(others)])
        found = search(_piloted(natural.repeated(len(values), values=values)), progress, False)
        best = found.values[np.argmin(starts.ranking(found))]
        return task.continued(best).values, found

    found = search(_piloted(natural), progress, False)
    best, least = found.values, starts.ranking(found)
    for row in starts.shares(task) if given is None else given:
        values = spread(starts.placed(natural, row) if given is None else row)
        values = np.broadcast_to(values, best.shape)
        found = search(_piloted(dataclasses.replace(natural, values=values)), False, False)
        best = np.where((starts.ranking(found) < least)[:, None], found.values, best)
        least = np.minimum(starts.ranking(found), least)
    return task.continued(best).values, None


def _best_subset(task: Task) -> np.ndarray:
    """A start that outliers have not pulled: the best of exact fits to a few samples each."""
    y, unknowns, rng = task.data(), len(task.layout.names), np.random.default_rng(task.seed)
    present = np.flatnonzero(~np.isnan(y))
    if len(present) <= unknowns:
        return task.values
    task = dataclasses.replace(task, method=read_method("lm"))
    # With half of the samples bad, 10 * 2^p subsets all miss the good ones once in 20,000 times.
    count = min(max(_SUBSET_WORK // y.size, 10 * 2**unknowns), 2000)
    brief = task.limits._replace(max_iterations=50)
    found = [task.values[None]]
    for subsets in task.chunks(count):
        kept = np.full((len(subsets), y.size), np.nan)
        for row in kept:
            chosen = rng.choice(present, unknowns, replace=False)
            row[chosen] = y.flat[chosen]
        exact = task.repeated(
            len(kept), y=kept.reshape(-1, *y.shape), criterion=Squares(), limits=brief
        )
        found.append(_compiled(exact, keep_cov=False).values)
    values = np.vstack(found)

    # A few steps show which starts are worth taking to the end.
    trimmed = task.criterion if type(task.criterion) is LTS else LTS()
    if len(values) > (room := max(_SUBSET_WORK // y.size, 10) + 1):
        glance = brief._replace(max_iterations=2)
        ends, costs = _from_each(task, values, criterion=trimmed, limits=glance)
        values = ends[np.argsort(costs)[:room]]
    ends, costs = _from_each(task, values, criterion=trimmed, limits=brief)
    if task.criterion is not trimmed:
        ends, costs = _from_each(task, np.unique(np.vstack([values, ends]), axis=0))
    if isinstance(task.criterion, LMS):
        distinct = np.unique(costs.astype(np.float32), return_index=True)[1]
        chosen = ends[distinct[: max(_REFINED // (1 + y.size // 300), 5)]]
        endings = [programs.minimise(task.continued(values)) for values in chosen]
        return min(endings, key=lambda ending: ending.cost).values
    return task.continued(ends[np.argmin(costs)]).values


def _from_each(task: Task, values: np.ndarray, **changes: Any) -> tuple[np.ndarray, np.ndarray]:
    """Where a search from each row of `values` ends, and how it ranks."""
    found = _compiled(task.repeated(len(values), values=values, **changes), keep_cov=False)
    return found.values, starts.ranking(found)


def _with_binned_weights(task: Task) -> Task:
    """The task with weights from the scatter of its residuals, after two rounds of fitting."""
    for _ in range(2):
        task = task.continued(search(task, keep_cov=False).values)
        fitted = prediction.predict(task, task.values, None)
        residuals, lone = task.data() - fitted, task.members is None
        pairs = [(fitted, residuals)] if lone else zip(fitted, residuals, strict=True)
        weights = np.stack([Binned.weights(*pair) for pair in pairs])
        noise = Noise("weights", weights[0] if lone else weights, not lone)
        task = dataclasses.replace(task, noise=noise)
    return task


def _nearest_minimum(task: Task, progress: Any) -> Estimates:
    """Of the many minima, the one nearest to the start, with the pseudo-inverse covariance."""
    found, free = search(task, progress), task.layout.free
    for _ in range(100):
        if found.factor is None:
            return found
        parts = covariance.decompose(found.factor)
        along = np.linalg.qr((parts.null[parts.rank :] / parts.norms).T)[0]
        values, correction = found.values.copy(), (found.values - task.values)[free]
        surplus = along @ (along.T @ correction)
        if np.linalg.norm(surplus) <= 1e-10 * np.linalg.norm(correction) + 1e-14 * np.linalg.norm(
            values
        ):
            break
        values[free] = np.clip(values[free] - surplus, task.low, task.high)
        found = search(task.continued(values))
    root = parts.root - parts.root @ along @ along.T
    errors = np.sqrt(covariance.rescaled(np.sum(root**2, axis=0), found.level(task.absolute)))
    lost = np.where(found.lost == 2, found.lost, 0)
    return found._replace(cov=root.T @ root, errors=errors, lost=lost, factor=None)
