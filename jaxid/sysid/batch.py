"""What every estimator does around its own work: one model, or one for each of many records."""

import concurrent.futures
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.base.tree import flatten
from jaxid.display.progress import Progress
from jaxid.estimation.inputs import BatchAxis, read_inputs
from jaxid.estimation.result import Fit, warned
from jaxid.models.data import Data, read_records
from jaxid.models.tracks import common_interval
from jaxid.solvers.status import Status
from jaxid.sysid import conclusion
from jaxid.sysid.objective import Signals
from jaxid.sysid.options import Options, checked
from jaxid.sysid.study import Study

Estimator = Callable[[Study, Options], Fit]


def identified(data: Any, estimator: Estimator, options: Options, continuous: bool = False) -> Fit:
    """Run `estimator` on `data`, and warn if it fails."""
    initial = checked(options).get("initial", "auto")
    if not options.get("batch"):
        return warned(estimator(Study(data, initial, continuous), options))
    records = read_records(data)
    dt, precedent = common_interval(records, continuous), None

    def member(record: Data) -> Fit | ValueError:
        try:
            study = Study(record, initial, continuous, dt=dt, precedent=precedent)
            return estimator(study, options | {"progress": False})
        except ValueError as error:
            return error

    # The first record that can be fitted decides the structure, and compiles it for the others.
    members: list[Any] = []
    while precedent is None:
        if len(members) == len(records):
            raise members[0]
        members.append(first := member(records[len(members)]))
        precedent = first._task.model.structure if isinstance(first, Fit) else None
    assert isinstance(first, Fit)
    pool = concurrent.futures.ThreadPoolExecutor(xla.workers())
    try:
        with Progress(options.get("progress"), first._task.layout, len(records)) as display:
            stopped = display.members(len(members))
            for result in pool.map(member, records[len(members) :]):
                members.append(result)
                if stopped or (stopped := display.members(1)):
                    break
    finally:
        pool.shutdown(cancel_futures=True)
    return warned(_joined(first, members + [None] * (len(records) - len(members))))


def _joined(first: Fit, members: list[Any]) -> Fit:
    """One batch from fits, errors, and None for those not reached. Short records are padded."""
    fits = [fit if isinstance(fit, Fit) else _failed(first, fit) for fit in members]
    tasks = [fit._task for fit in fits]
    xs: list[Signals] = [task.x.build() for task in tasks]
    if any(x.tracks.doubt is not None for x in xs):
        doubts = [0 * x.tracks.u if x.tracks.doubt is None else x.tracks.doubt for x in xs]
        xs = [
            x._replace(tracks=x.tracks._replace(doubt=d)) for x, d in zip(xs, doubts, strict=True)
        ]
    trees, leaves = zip(*[flatten(x, _array) for x in xs], strict=True)
    x = trees[0].build([_stacked(arrays, 0) for arrays in zip(*leaves, strict=True)])
    x = x._replace(place=_stacked([x.place for x in xs], -1), t=_stacked([x.t for x in xs], np.nan))
    flags = {name: any(getattr(t.model, name) for t in tasks) for name in ("primed", "unstable")}
    task = dataclasses.replace(
        first._task,
        model=dataclasses.replace(first._task.model, **flags),
        x=read_inputs(x, first._task.x.reading, BatchAxis("x", len(fits))),
        y=_stacked([task.y.reshape(-1, *first._task.y.shape[1:]) for task in tasks], np.nan),
        values=np.array([task.values for task in tasks]),
        members=len(fits),
        _traced={},
    )
    return Fit(task, conclusion.stacked([fit._found for fit in fits]))


def _failed(like: Fit, error: ValueError | None) -> Fit:
    found = like._found
    status = Status.INVALID_DATA if error else Status.INTERRUPTED
    status = Status.TOO_FEW_POINTS if "too short" in str(error) else status
    unknown = ("values", "cost", "rss", "dispersion", "misfit", "noise", "distance")
    found = found._replace(
        **{name: np.nan * getattr(found, name) for name in unknown},
        **{name: 0 * getattr(found, name) for name in ("nobs", "rank", "iterations", "at_bound")},
        errors=np.full_like(found.errors, np.inf),
        cov=None if found.cov is None else np.diag(np.full_like(found.errors, np.inf)),
        lost=np.ones_like(found.lost),
        status=np.float64(status),
        factor=None,
    )
    return Fit(dataclasses.replace(like._task, y=np.nan * like._task.y), found)


def _array(node: Any) -> Any:
    return node if isinstance(node, np.ndarray) else None


def _stacked(arrays: Any, filler: float) -> np.ndarray:
    shape = tuple(map(max, zip(*[array.shape for array in arrays], strict=True)))
    table = np.full((len(arrays), *shape), filler, arrays[0].dtype)
    for i, array in enumerate(arrays):
        table[i, ...][tuple(map(slice, array.shape))] = array
    return table
