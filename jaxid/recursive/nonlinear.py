"""The extended and unscented Kalman filters, on the models of `ode` and `discrete`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_finite, as_real
from jaxid.base.calling import Function, precise
from jaxid.filters import nonlinear_system, scans
from jaxid.filters.nonlinear_system import Problem
from jaxid.models.experiment import Experiment
from jaxid.models.ode import ODE
from jaxid.recursive.live import Stepper, kalman_advance
from jaxid.recursive.posing import Options, pose, record_of
from jaxid.recursive.reading import read_outputs
from jaxid.recursive.results import Filtered, Names, finished

Estimate = Mapping[str, Any] | None


def extended_filter(
    model: Any,
    x: Any,
    y: Any,
    p: Any = None,
    *,
    Q: Any = None,
    R: Any,
    P0: Any = None,
    estimate: Estimate = None,
) -> Filtered:
    """The extended Kalman filter, which linearises the model along the estimate.

    Args:
        model, x, y, p: As for `fit`, with a model from `ode` or `discrete`.
        Q: The covariance of the noise that is added at each step; for `ode`, its spectral density.
        R: The covariance of a measurement.
        P0: The covariance of the model's initial state, 0 by default, or "diffuse".
        estimate: Parameters to estimate with the state, as `{name: variance}`, starting from `p`.
            One that drifts takes `(variance, drift)`, where the drift is its entry of `Q`. They
            follow the states in `mean` and `cov`, and are in `params` by name.

    >>> import jaxid
    >>> decay = jaxid.discrete(lambda k, s, u, p: p["a"] * s, 8.0)
    >>> found = jaxid.extended_filter(decay, 3, [8, 4, 2], {"a": 0.9}, R=1e-9, estimate={"a": 1})
    >>> found.params["a"].round(6).tolist()
    [0.9, 0.5, 0.5]
    """
    return _filter(Options(model, p, Q, R, P0, estimate, None), x, y)


def unscented_filter(
    model: Any,
    x: Any,
    y: Any,
    p: Any = None,
    *,
    Q: Any = None,
    R: Any,
    P0: Any = None,
    estimate: Estimate = None,
    alpha: float = 1.0,
    beta: float = 2.0,
    kappa: float = 0.0,
) -> Filtered:
    """The unscented Kalman filter, which passes 2n + 1 points through the model.

    The arguments are those of `extended_filter`, but the start cannot be diffuse. The points lie
    `alpha * sqrt(n + kappa)` deviations from the mean, and `beta = 2` suits a Gaussian state.
    """
    return _filter(Options(model, p, Q, R, P0, estimate, (alpha, beta, kappa)), x, y)


class ExtendedFilter:
    """`extended_filter` as a pure pair of `init` and `step`. The model is read once, here.

    `u` is the input at the start, if the model has one. The initial state holds at the model's
    `t0`, or if it has none at the first step.
    """

    def __init__(
        self,
        model: Any,
        p: Any = None,
        *,
        Q: Any = None,
        R: Any,
        P0: Any = None,
        estimate: Estimate = None,
        u: Any = None,
    ) -> None:
        self._open(Options(model, p, Q, R, P0, estimate, None), u)

    def init(self) -> Any:
        """The state before the first sample."""
        return self._start

    def step(self, state: Any, y: Any, u: Any = None, *, t: Any = None) -> tuple[Any, Filtered]:
        """The next state, and one row of the results. A model from `ode` needs the time `t`."""
        stepper = self._stepper
        if jax.dtypes.canonicalize_dtype(float) == np.float32 and xla.is_traced(state, y, u, t):
            parts = nonlinear_system.set_up(
                *jax.tree.map(jnp.asarray, (self._read()[0], self._sample))
            )
            stepper = Stepper(kalman_advance, *parts, self._sample)
        state, found = stepper(state, {"y": y, "u": u, "t": t})
        return state, _named(found, self._names)

    def __getstate__(self) -> tuple[Options, Any]:
        return self._options, self._sample.get("u")  # traced code cannot be pickled

    def __setstate__(self, state: tuple[Options, Any]) -> None:
        self._open(*state)

    def _open(self, options: Options, u: Any) -> None:
        model = options.checked().model
        self._options, self._sample = options, {} if u is None else {"u": as_finite(u, "u")}
        if isinstance(model, ODE):
            self._sample["t"] = as_finite(0.0 if model.t0 is None else model.t0, "t0")
        problem, self._names = _precisely(self._read, options, u)
        self._sample["y"] = np.full(len(problem.R), np.nan)
        system, state = _set_up(problem, self._sample)
        self._stepper = Stepper(kalman_advance, system, state, self._sample)
        self._start = self._stepper.start
        if isinstance(model, ODE) and model.t0 is not None:
            self._start = self._stepper(self._start, self._sample)[0]

    def _read(self) -> tuple[Problem, Names]:
        sample = {name: value for name, value in self._sample.items() if name != "y"}
        return pose(self._options, Experiment(None), sample)


class UnscentedFilter(ExtendedFilter):
    """`unscented_filter` as a pure pair of `init` and `step`, used like an `ExtendedFilter`."""

    def __init__(
        self,
        model: Any,
        p: Any = None,
        *,
        Q: Any = None,
        R: Any,
        P0: Any = None,
        estimate: Estimate = None,
        u: Any = None,
        alpha: float = 1.0,
        beta: float = 2.0,
        kappa: float = 0.0,
    ) -> None:
        self._open(Options(model, p, Q, R, P0, estimate, (alpha, beta, kappa)), u)


def _filter(options: Options, x: Any, y: Any) -> Filtered:
    x, y = options.checked().model.prepare(x, ()), as_real(y, "y")
    if y.ndim not in (1, 2) or len(y) != len(x.t):
        raise ValueError(f"y has shape {y.shape}, but it needs a row for each of {len(x.t)} times.")

    def read() -> tuple[Problem, Names, Function]:
        record = Function.of(lambda: record_of(options.model, x, y.reshape(len(y), -1)))
        rows = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), record.result[0])
        return *pose(options, x, rows), record

    problem, names, record = _precisely(read, options, x, y)
    read_outputs(y, len(problem.R), "the model has")
    loglik, table = _run(problem, record)
    result = _named(table.columns()._replace(loglik=loglik[()]), names)
    return finished(result, x.t, y.ndim == 1, "the model is not finite there")


@functools.partial(precise, compiler=xla.compiled)
def _run(problem: Problem, record: Function) -> tuple[Any, scans.Table]:
    samples, rows = record()
    system, state = nonlinear_system.set_up(
        problem, {name: array[0] for name, array in samples.items()}
    )
    state, table = scans.run(system, state, samples, Filtered.of)
    return state.loglik, table if rows is None else scans.Table(table.rows[rows], table.packing)


_set_up = precise(nonlinear_system.set_up)


def _precisely(read: Any, *given: Any) -> Any:
    """`read()` in float64, unless it is given, or closes over, a traced value."""
    if not xla.is_traced(given):
        with xla.precision():
            found = read()
        if not xla.is_traced(found):
            return found
    return read()


def _named(found: Filtered, names: Names) -> Filtered:
    columns = enumerate(names.params, len(names.states))
    params = {name: found.mean[..., column] for column, name in columns}
    return found._replace(params=params or None, labels=names)
