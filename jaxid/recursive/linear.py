"""The Kalman filter, smoother and likelihood of a `StateSpace`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.linalg import SMALL, entry
from jaxid.filters import linear_system, scans, smoother
from jaxid.filters.kalman import Sample, State, Update
from jaxid.models.matrices import evaluate
from jaxid.models.state_space import StateSpace
from jaxid.recursive.live import Stepper, kalman_advance
from jaxid.recursive.reading import Record, read_model, read_record
from jaxid.recursive.results import Filtered


def kalman_filter(model: StateSpace, y: Any, u: Any = None, *, t: Any = None) -> Filtered:
    """The state at each sample, given the samples up to it.

    Args:
        model: The system, its noise and its start.
        y: Samples by outputs, a vector for one output, or a `Data`. NaN marks a missing value.
            Series by samples by outputs filters many series at once.
        u: Samples by inputs.
        t: The time of each sample, which a continuous model needs. It may be uneven.

    >>> import numpy as np, jaxid
    >>> level = jaxid.StateSpace(A=1, C=1, R=1, P0="diffuse", dt=1)
    >>> jaxid.kalman_filter(level, [2, 4, np.nan, 9]).mean.ravel().tolist()
    [2.0, 3.0, 3.0, 5.0]
    """
    return _results(_filter, model, y, u, t)


def kalman_smoother(model: StateSpace, y: Any, u: Any = None, *, t: Any = None) -> Filtered:
    """The state at each sample, given all the samples. The rest is as for `kalman_filter`.

    >>> import numpy as np, jaxid
    >>> walk = jaxid.StateSpace(A=1, C=1, Q=1, P0="diffuse", dt=1)
    >>> jaxid.kalman_smoother(walk, [2, np.nan, 6]).mean.ravel().round(6).tolist()
    [2.0, 4.0, 6.0]
    """
    return _results(_smooth, model, y, u, t)


def kalman_loglik(model: StateSpace, y: Any, u: Any = None, *, t: Any = None) -> Any:
    """The `loglik` of `kalman_filter`, in constant memory."""
    model, record, _ = read_record(model, y, u, t)
    return _evaluate(_loglik, model, record)[0][()]


class KalmanFilter:
    """`kalman_filter` as a pure pair of `init` and `step`, for samples that arrive one at a time.

    The state is a vector. It may pass to the filter of another model of the same sizes, whose `A`,
    `B` and `Q` then take it to the next sample.

    >>> import jaxid
    >>> live = jaxid.KalmanFilter(jaxid.StateSpace(A=1, C=1, R=1, P0="diffuse", dt=1))
    >>> state = live.init()
    >>> for y in (2, 4):
    ...     state, estimate = live.step(state, y)
    >>> estimate.mean.tolist(), estimate.cov.tolist()
    ([3.0], [[0.5]])
    """

    def __init__(self, model: StateSpace) -> None:
        model = read_model(model)
        sample = {"y": np.zeros(model.outputs), "u": np.zeros(model.inputs)}
        sample |= {"t": np.zeros(())} if model.dt is None else {}
        varying = {name: getattr(model, name) for name in model.varying}
        first = sample | {name: matrix[0] for name, matrix in varying.items()}
        system, state = evaluate(linear_system.set_up, _SET_UP, model, first)
        if "R" in system.fixed and not xla.is_traced(
            system
        ):  # the checks for 0 cost a tenth of a step
            system = dataclasses.replace(system, noisy=bool(system.fixed["R"].weights.all()))
        self.model, self._stepper = model, Stepper(_advance, (system, varying), state, sample)

    def init(self) -> Any:
        """The state before the first sample."""
        return self._stepper.start

    def step(self, state: Any, y: Any, u: Any = None, *, t: Any = None) -> tuple[Any, Filtered]:
        """The next state, and one row of `kalman_filter`. A continuous model needs the time `t`."""
        if t is not None and self.model.dt is not None:
            raise ValueError("The model is discrete, so each step is one dt and takes no t.")
        return self._stepper(state, {"y": y, "u": u, "t": t})


def forward(model: StateSpace, record: Record, report: scans.Report, settling: bool) -> Any:
    """Filter one series: its system, its log-likelihood, and a table of the reports."""
    system, state, samples = _set_up(model, record)
    constant = not model.varying and "t" not in samples
    run = scans.run_settling if settling and constant else scans.run
    state, table = run(system, state, samples, report)
    return system, state.loglik, table


def _set_up(model: StateSpace, record: Record) -> tuple[linear_system.Linear, State, Sample]:
    samples = record.with_matrices(model)
    first = {name: array[0] for name, array in samples.items()}
    return *linear_system.set_up(model, first, record.interval, record.u0), samples


def _advance(system: tuple[linear_system.Linear, Sample], state: State, sample: Sample) -> Any:
    fixed, varying = system
    for name, matrix in varying.items():
        sample = sample | {
            name: jnp.where(state.steps < len(matrix), entry(matrix, state.steps), np.nan)
        }
    return kalman_advance(fixed, state, sample)


_SET_UP = jax.jit(linear_system.set_up)


def _loglik(model: StateSpace, record: Record, settling: bool) -> Any:
    return forward(model, record, lambda *_: None, settling)[1], None, None


def _filter(model: StateSpace, record: Record, settling: bool) -> Any:
    return *forward(model, record, Filtered.of, settling)[1:], None


def _smooth(model: StateSpace, record: Record, settling: bool) -> Any:
    def report(update: Update, sample: Sample) -> Any:
        return smoother.Stored.of(update, not settling), Filtered.of(update, sample)._replace(
            mean=None, cov=None
        )

    system, loglik, table = forward(model, record, report, settling)
    smoothed = smoother.run(system, record.with_matrices(model), table)
    return loglik, scans.Table.of_columns(table.columns()[1]), smoothed


def _results(job: Callable[..., Any], model: StateSpace, y: Any, u: Any, t: Any) -> Filtered:
    model, record, t = read_record(model, y, u, t)
    if job is _filter and _share_gaps(model, record):
        result = _filter_together(model, record)
    else:
        loglik, table, smoothed = _evaluate(job, model, record)
        result = table.columns()._replace(loglik=loglik[()])
        if smoothed:
            mean, cov = smoothed.columns()
            result = result._replace(mean=mean, cov=cov)
    result = result._replace(t=np.arange(result.mean.shape[-2]) * model.dt if t is None else t)
    return result.like_vector() if record.vector else result


def _evaluate(job: Callable[..., Any], model: StateSpace, record: Record) -> Any:
    return evaluate(
        functools.partial(_each_series, job, False),
        _compiled(job, model.states > SMALL),
        model,
        record,
    )


@functools.cache
def _compiled(job: Callable[..., Any], large: bool) -> Callable[..., Any]:
    # One kernel goes without XLA's fastest matrix product, which matters more to a large model.
    whole = functools.partial(_each_series, job, True)
    return jax.jit(whole) if large else xla.compiled(whole)


def _each_series(job: Callable[..., Any], settling: bool, model: StateSpace, record: Record) -> Any:
    if not record.series:
        return job(model, record, settling)
    return jax.lax.map(lambda own: job(model, record.having(own), settling), record.series)


def _share_gaps(model: StateSpace, record: Record) -> bool:
    """Whether these are concrete series that all have the same covariances."""
    if not record.series or xla.is_traced(model, record):
        return False
    gaps = np.isnan(record.samples["y"])
    return bool(np.all(gaps == gaps[0]))


def _filter_together(model: StateSpace, record: Record) -> Filtered:
    first = record.having({name: array[0] for name, array in record.series.items()})
    shared = _evaluate(_filter, model, first)[1].columns()
    loglik, rows = evaluate(_means, _MEANS, model, record)
    result = jax.tree.map(lambda array: array.swapaxes(0, 1), rows)
    cov, innovation_cov = (
        np.broadcast_to(a, (len(loglik), *a.shape)) for a in (shared.cov, shared.innovation_cov)
    )
    return result._replace(cov=cov, innovation_cov=innovation_cov, loglik=loglik)


def _means(model: StateSpace, record: Record) -> Any:
    """All that differs among series with the same gaps, with the samples first."""

    def one(own: Sample) -> Any:
        system, state, samples = _set_up(
            model, record.having(own | {"gaps": record.samples["y"][0]})
        )

        def step(state: State, sample: Sample) -> tuple[State, Filtered]:
            state, row = kalman_advance(system, state, sample)
            return state, row._replace(cov=None, innovation_cov=None, loglik=None)

        state, rows = jax.lax.scan(step, state, samples)
        return state.loglik, rows

    return jax.vmap(one, out_axes=(0, 1))(record.series)


_MEANS = xla.compiled(_means)
