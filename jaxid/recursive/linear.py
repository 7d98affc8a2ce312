"""The Kalman filter, smoother and likelihood of a `StateSpace`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.calling import precise
from jaxid.base.linalg import SMALL, entry
from jaxid.filters import likelihood, scans, smoother
from jaxid.filters.kalman import Sample, State, Update
from jaxid.filters.linear_system import Linear, is_constant, set_up
from jaxid.models.state_space import StateSpace
from jaxid.recursive.live import Stepper, kalman_advance
from jaxid.recursive.reading import Record, read_model, read_record
from jaxid.recursive.results import Filtered, finished
from jaxid.solvers.status import warn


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
    loglik = _evaluate(_loglik, model, record, independent=_is_diagonal(model.R))[()]
    if not xla.is_traced(loglik) and np.isnan(loglik).any():
        warn("The likelihood is NaN, as the state overflowed. kalman_filter tells where.")
    return loglik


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
        system, state = _set_up_live(model, first)
        if "R" in system.fixed and not xla.is_traced(system):
            # The checks for a variance of 0 cost a tenth of a step.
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


def forward(
    model: StateSpace, record: Record, report: scans.Report, concrete: bool, chunked: bool = False
) -> Any:
    """Filter one series: its system, its log-likelihood, and a table of the reports.

    Only a `concrete` run, which nobody differentiates, may keep a covariance that has settled.
    """
    system, state, samples = _set_up(model, record)
    if concrete and is_constant(samples):
        state, table = scans.run_settling(system, state, samples, report)
    else:
        state, table = scans.run(system, state, samples, report, chunked)
    return system, state.loglik, table


def _set_up(model: StateSpace, record: Record) -> tuple[Linear, State, Sample]:
    samples = record.with_matrices(model)
    first = {name: array[0] for name, array in samples.items()}
    return *set_up(model, first, record.interval, record.u0), samples


_set_up_live = precise(set_up)


def _advance(system: tuple[Linear, Sample], state: State, sample: Sample) -> Any:
    fixed, varying = system
    now = {
        name: jnp.where(state.steps < len(matrix), entry(matrix, state.steps), np.nan)
        for name, matrix in varying.items()
    }
    return kalman_advance(fixed, state, sample | now)


def _loglik(model: StateSpace, record: Record, concrete: bool, independent: bool) -> Any:
    if concrete:
        return likelihood.loglik(*_set_up(model, record), independent)
    return forward(model, record, lambda *_: None, concrete)[1]


def _filter(model: StateSpace, record: Record, concrete: bool) -> Any:
    return *forward(model, record, Filtered.of, concrete)[1:], None


def _smooth(model: StateSpace, record: Record, concrete: bool) -> Any:
    def report(update: Update, sample: Sample) -> Any:
        rest = Filtered.of(update, sample)._replace(mean=None, cov=None)
        return smoother.Stored.of(update, derivatives=not concrete), rest

    system, loglik, table = forward(model, record, report, concrete)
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
    t = np.arange(result.mean.shape[-2]) * model.dt if t is None else t
    return finished(result, t, record.vector, "the state overflowed")


def _evaluate(job: Callable[..., Any], model: StateSpace, record: Record, **options: bool) -> Any:
    concrete = not xla.is_traced(model, record)
    return _compiled(job, model.states > SMALL, concrete=concrete, **options)(model, record)


@functools.cache
def _compiled(job: Callable[..., Any], large: bool, **options: bool) -> Callable[..., Any]:
    def each_series(model: StateSpace, record: Record) -> Any:
        if not record.series:
            return job(model, record, **options)
        return jax.lax.map(lambda own: job(model, record.having(own), **options), record.series)

    # One kernel goes without XLA's fastest matrix product, which matters more to a large model.
    return precise(each_series, jax.jit if large else xla.compiled)


def _is_diagonal(R: Any) -> bool:
    if xla.is_traced(R):
        return False
    return bool(np.count_nonzero(R) == np.count_nonzero(R.diagonal(0, -2, -1)))


def _share_gaps(model: StateSpace, record: Record) -> bool:
    """Whether these are concrete series that all have the same covariances."""
    if not record.series or xla.is_traced(model, record):
        return False
    gaps = np.isnan(record.samples["y"])
    return bool(np.all(gaps == gaps[0]))


def _filter_together(model: StateSpace, record: Record) -> Filtered:
    first = record.having({name: array[0] for name, array in record.series.items()})
    shared = _evaluate(_filter, model, first)[1].columns()
    loglik, rows = _means(model, record)
    result = jax.tree.map(lambda array: array.swapaxes(0, 1), rows)
    cov, innovation_cov = (
        np.broadcast_to(a, (len(loglik), *a.shape)) for a in (shared.cov, shared.innovation_cov)
    )
    return result._replace(cov=cov, innovation_cov=innovation_cov, loglik=loglik)


@functools.partial(precise, compiler=xla.compiled)
def _means(model: StateSpace, record: Record) -> Any:
    """All that differs among series with the same gaps, with the samples first."""

    def one(own: Sample) -> Any:
        sharing = record.having(own | {"gaps": record.samples["y"][0]})
        system, state, samples = _set_up(model, sharing)

        def step(state: State, sample: Sample) -> tuple[State, Filtered]:
            state, row = kalman_advance(system, state, sample)
            return state, row._replace(cov=None, innovation_cov=None, loglik=None)

        state, rows = jax.lax.scan(step, state, samples)
        return state.loglik, rows

    return jax.vmap(one, out_axes=(0, 1))(record.series)
