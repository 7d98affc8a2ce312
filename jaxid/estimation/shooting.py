"""`fit_shooting`: multiple shooting."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.calling import call_afresh
from jaxid.base.options import read_count
from jaxid.criteria.noise import Noise
from jaxid.criteria.squares import Squares
from jaxid.estimation.fitting import posed
from jaxid.estimation.result import Fit, attempted, solved, warned
from jaxid.estimation.task import Task
from jaxid.models.dynamic import Dynamic, ravel
from jaxid.models.experiment import Experiment, with_constants
from jaxid.models.segments import Anchored, Segments
from jaxid.solvers.pure import least_squares

# The weight of a gap at a node, against a misfit of the same share of its own signal.
_TIGHTENING = (0.3, 3.0, 30.0, 1e3)
_STAGE_ITERATIONS = 300
_MOST_SEGMENTS, _MOST_UNKNOWNS = 100, 240  # by default


def fit_shooting(
    model: Dynamic, x: Any, y: Any, p0: Any, *, segments: int | None = None, **options: Any
) -> Fit:
    """As `fit`, for an `ode` or `discrete` model on which one long simulation gets stuck.

    The record is cut into segments that each start from a state of their own, first guessed from
    the data. The gaps between them are then closed by stages. The last stage is `fit` itself, so
    the result is the same as `fit` would give from a good start. If the model is too unstable for
    that, the result keeps the states at the cuts, and predicts the fitted record alone.

    Args:
        segments: How many. Each should be shorter than half a period, or than the time in which
            the model diverges. By default there is one for each sample, up to 100.
        options: Those of `fit`.
    """
    if not isinstance(model, Dynamic):
        raise TypeError("fit_shooting needs a model from jaxid.ode or jaxid.discrete.")
    progress = options.get("progress")
    task = posed(model, x, y, p0, **options)
    with xla.precision():
        stage, nodes, pieces = _joined_up(task, segments, progress)
        ending = task.continued(stage.params["values"])
        whole = model(task.layout.build(ending.values), task.x.build())
    with np.errstate(all="ignore"):
        apart = np.nan_to_num(abs(whole - pieces) * _whitener(task), nan=np.inf)
        astray = np.sqrt(np.mean(np.where(np.isnan(task.data()), 0, apart) ** 2))
    if astray <= 0.1 * _spread(task):
        with xla.precision(task.dtype):
            return solved(ending, progress)
    return warned(_anchored(ending, stage, nodes))


def _joined_up(task: Task, count: Any, progress: Any) -> tuple[Fit, np.ndarray, np.ndarray]:
    """The least-squares fit with the gaps all but closed, its nodes, and its outputs."""
    x, layout = task.x.tree.build(task.x.cast(np.float64)), task.layout
    cuts, nodes = _first_nodes(task, x, count)
    segments, y = Segments(task.model, layout, cuts), task.data().ravel()
    low, high = (np.full(len(task.values), end) for end in (-np.inf, np.inf))
    low[layout.free], high[layout.free] = task.low, task.high
    names = np.array([f"values[{i}]" for i in range(len(task.values))])
    stage = posed(
        segments,
        x,
        np.append(y, np.zeros(nodes.size)),
        {"values": task.values, "nodes": nodes},
        bounds={"values": (low, high)},
        fixed=np.delete(names, layout.free).tolist(),
        log=names[layout.free][np.array(layout.space.log)].tolist(),
        max_iterations=_STAGE_ITERATIONS,
    )
    ends = call_afresh(segments.simulate, task.values, nodes, x)[1]
    for tightness in _TIGHTENING:
        states = np.concatenate([nodes, np.where(np.isfinite(ends), ends, nodes)])
        scale = _scales(nodes, states)
        factors = np.append(
            _whitener(task), np.broadcast_to(tightness * _spread(task) / scale, nodes.shape)
        )
        with np.errstate(divide="ignore"):
            noise = (
                Noise("sigma", 1 / factors) if task.noise.known else Noise("weights", factors**2)
            )
        criterion = Squares(known=task.noise.known)
        result = attempted(dataclasses.replace(stage, noise=noise, criterion=criterion), progress)
        nodes = ends = np.array(result.params["nodes"])
        stage = dataclasses.replace(stage, values=np.append(result.params["values"], nodes))
    return result, nodes, call_afresh(segments.simulate, result.params["values"], nodes, x)[0]


def _scales(nodes: np.ndarray, states: np.ndarray) -> np.ndarray:
    """How much each state varies; or, for one that does not yet, its size, or else 1."""
    scale = np.ones(nodes.shape[1])
    for candidate in (abs(states).max(0), states.std(0), nodes.std(0)):
        scale = np.where(candidate > 1e-6 * abs(nodes).max(0), candidate, scale)
    return scale


def _first_nodes(task: Task, x: Experiment, count: Any) -> tuple[np.ndarray, np.ndarray]:
    """Where to cut, and the states there that come nearest to the data, from the initial one."""
    model, p, y = task.model, task.layout.build(task.values), task.data()
    start = call_afresh(lambda p, x: ravel(model.start(with_constants(p, x.constants)))[0], p, x)
    samples = model.timeline(x).samples
    intervals = np.arange(len(y)) if samples.intervals is None else samples.intervals
    order = np.argsort(intervals)[: np.count_nonzero(~np.isnan(x.t))]
    if count is None:
        count = max(min(len(order) - 1, _MOST_SEGMENTS, _MOST_UNKNOWNS // len(start)), 2)
    count = read_count(count, "segments", 2, len(order) - 1)
    chosen = order[np.linspace(0, len(order) - 1, count + 1).round().astype(int)[1:-1]]

    def filled(output: np.ndarray) -> np.ndarray:
        known = order[~np.isnan(output[order])]
        return np.interp(x.t[chosen], x.t[known], output[known]) if len(known) else output[chosen]

    def nearest(p: Any, x: Experiment, targets: Array) -> Array:
        p, samples = with_constants(p, x.constants), model.timeline(x).samples
        start, unravel = ravel(model.start(p))

        def misfit(state: Array, own: Any) -> Array:
            t, u, target = own
            gap = jnp.ravel(model.observe(t, unravel(state), u, p)) - target
            return jnp.pad(jnp.where(jnp.isnan(target), 0, gap), (0, len(state)))

        own = jax.tree.map(lambda rows: jnp.asarray(rows)[chosen], (samples.times, samples.inputs))
        return jax.lax.map(lambda own: least_squares(misfit, start, own).params, (*own, targets))

    targets = np.column_stack([filled(output) for output in y.reshape(len(y), -1).T])
    if model.output is None and targets.shape[1] == len(start):
        nodes = targets
    else:
        nodes = call_afresh(nearest, p, x, targets)
    return intervals[chosen], np.where(np.isfinite(nodes), nodes, start)


def _whitener(task: Task) -> np.ndarray:
    """One over each sample's deviation, known or relative; 0 if it is missing."""
    factors = np.broadcast_to(task.noise.variance(task.shape), task.shape) ** -0.5
    return np.where(np.isnan(task.data()), 0, factors)


def _spread(task: Task) -> float:
    """How much the weighted data vary about each output's mean."""
    y = np.ma.masked_invalid(task.data())
    return float(np.sqrt(np.mean(abs((y - y.mean(0)) * _whitener(task)) ** 2))) or 1.0


def _anchored(task: Task, stage: Fit, nodes: np.ndarray) -> Fit:
    """The last stage as a fit of the parameters alone. Each node is paid for by its own gap."""
    if not isinstance(task.criterion, Squares) or task.noise.correlated or task.prior:
        raise ValueError(
            "No single simulation follows these data, so only plain or weighted least squares "
            "applies. Leave out loss, noise, noise_cov and prior."
        )
    found, free = stage._found, len(task.layout.names)
    found = found._replace(
        values=task.values,
        cov=found.cov[:free, :free],
        nobs=found.nobs - nodes.size,
        rank=found.rank - nodes.size,
        factor=None,
        **{name: getattr(found, name)[:free] for name in ("errors", "at_bound", "lost")},
    )
    model = Anchored(stage._task.model, nodes, task.x.build())
    return Fit(
        dataclasses.replace(task, model=model, criterion=stage._task.criterion, _traced={}), found
    )
