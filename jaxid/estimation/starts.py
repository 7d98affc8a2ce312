"""The `starts` option: where searches begin, and the distinct minima that they find."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxid.base.options import read_count
from jaxid.base.parameters import Layout, layout_of
from jaxid.base.reading import Reading
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.task import Task
from jaxid.solvers.status import Status

_MOST_STARTS = 10**7
_DECADES = 100  # positive bounds that are this far apart call for a log scale


class Minimum(NamedTuple):
    """One of the places where searches ended."""

    cost: float
    params: Any
    starts: int  # how many led here


class Census(NamedTuple):
    """What became of the starts of one problem. The arrays have a row for each minimum."""

    costs: np.ndarray
    values: np.ndarray
    counts: np.ndarray
    total: int
    skipped: int  # the model was not finite there


def read_starts(starts: Any, layout: Layout, reading: Reading) -> Any:
    """A number of starts, or the values of each that was given."""
    if starts is None:
        return None
    if not isinstance(starts, Iterable):
        return read_count(starts, "starts", most=_MOST_STARTS)
    if hasattr(starts, "columns"):  # a DataFrame
        starts = starts.to_dict("records")  # type: ignore[attr-defined]
    if isinstance(starts, Mapping):
        leaves, structure = jax.tree.flatten(starts, is_leaf=lambda node: isinstance(node, list))
        starts = [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]
    rows = []
    for start in starts:
        own, values = reading.flat(start)
        if sorted(own.all_names) != sorted(layout.all_names):
            raise ValueError("Each of starts must have the names and the shapes of p0.")
        named = dict(zip(own.all_names, values, strict=True))
        rows.append([named[name] for name in layout.names])
    return np.array(rows).reshape(-1, len(layout.names))


def on_natural_scales(task: Task) -> Task:
    """The task with a log scale for each parameter whose bounds span decades."""
    wide = (task.low > 0) & (task.high >= _DECADES * task.low) & np.isfinite(task.high)
    log = wide.reshape(-1, wide.shape[-1]).all(axis=0) | task.layout.space.log
    if tuple(log) == task.layout.space.log:
        return task
    layout = task.layout
    logged = [name for name, flag in zip(layout.names, log, strict=True) if flag]
    layout = layout_of(layout.tree, layout.space.shapes, layout.fixed, logged)
    return dataclasses.replace(task, layout=layout, _traced={})


def shares(task: Task) -> np.ndarray:
    """A Latin hypercube in the unit box, with a row for each start after `p0`."""
    rng, shape = np.random.default_rng(task.seed), (task.starts - 1, len(task.layout.names))
    return (rng.permuted(np.indices(shape)[0], axis=0) + rng.random(shape)) / max(shape[0], 1)


def placed(task: Task, share: np.ndarray) -> np.ndarray:
    """Free values at these shares of the range.

    That is the bounds. Where one is missing it is a factor of 10 around `p0`, or ±1 around a zero.
    """
    start, low, high = task.values[..., task.layout.free], task.low, task.high
    log = np.array(task.layout.space.log)
    with np.errstate(all="ignore"):
        boxed = np.isfinite(high - low) & ~(log & (low <= 0))
        inside = np.where(log, low * (high / low) ** share, low + (high - low) * share)
        around = np.where(start == 0, 2 * share - 1, start * 10 ** (2 * share - 1))
        folded = np.where(
            around < low, 2 * low - around, np.where(around > high, 2 * high - around, around)
        )
    return np.clip(np.where(boxed, inside, folded), low, high)


def ranking(found: Estimates) -> np.ndarray:
    """The cost, with a slight preference for a search that succeeded."""
    cost = found.cost + 1e-6 * np.abs(found.cost) * (found.status != Status.CONVERGED.value)
    return np.where(np.isnan(cost), np.inf, cost)


def census(found: Estimates, final: Estimates, free: np.ndarray) -> Census:
    """Group the searches that converged, lowest cost first. The best went on to be `final`."""
    best = np.argmin(ranking(found))
    for name in ("values", "errors", "cost", "status"):
        getattr(found, name)[best] = getattr(final, name)
    left = np.flatnonzero(found.status == Status.CONVERGED.value)
    left, groups = left[np.argsort(found.cost[left], kind="stable")], []
    while len(left):
        first, values = left[0], found.values[left][:, free]
        slack = np.maximum(0.05 * found.errors[first], 1e-5 * np.abs(values[0]))
        same = np.all(np.abs(values - values[0]) <= slack, axis=1)
        if np.isinf(slack).any():  # along a valley, only the cost tells minima apart
            same &= np.isclose(
                found.cost[left], found.cost[first], 1e-4, 1e-12 * np.abs(found.cost[left[-1]])
            )
        groups.append((first, same.sum()))
        left = left[~same]
    firsts, counts = np.array(groups, int).reshape(-1, 2).T
    skipped = int(np.sum(found.status >= Status.NOT_FINITE.value))
    return Census(found.cost[firsts], found.values[firsts], counts, len(found.cost), skipped)
