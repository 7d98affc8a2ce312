"""Estimators of the state with a constant gain."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.calling import precise
from jaxid.base.options import counted
from jaxid.filters import riccati, scans
from jaxid.filters.dense import times
from jaxid.filters.kalman import Sample, measured
from jaxid.filters.riccati import SteadyState
from jaxid.models.matrices import read_matrix
from jaxid.models.state_space import StateSpace
from jaxid.recursive.live import Stepper
from jaxid.recursive.reading import read_model, read_record


class Observed(NamedTuple):
    """The state at each sample, from the samples before it, and `y` less its prediction."""

    mean: Any
    innovations: Any


def steady_state(model: StateSpace) -> SteadyState:
    """The gain and covariances at which the Kalman filter of a discrete model settles.

    >>> import jaxid
    >>> print(jaxid.steady_state(jaxid.StateSpace(A=1, C=1, Q=1, R=2, dt=1)).gain.round(6))
    [[0.5]]
    """
    model = _read_constant(model)
    found = _solve(model.A, model.C, model.Q, model.R)
    if isinstance(found.gain, np.ndarray) and not np.isfinite(found.predicted_cov).all():
        raise ValueError(
            "There is no steady state: C does not see a mode of A that does not decay."
        )
    return found


def observer(
    model: StateSpace, y: Any, u: Any = None, *, gain: Any = None, poles: Any = None
) -> Observed:
    """Luenberger's observer, x[k+1] = A x[k] + B u[k] + gain @ (y[k] - C x[k] - D u[k]), from `m0`.

    Give the `gain`, or the `poles` of A - gain @ C. With neither, the gain is that of the settled
    Kalman filter. A missing value makes no correction.

    >>> import jaxid
    >>> ramp = jaxid.StateSpace(A=[[1, 1], [0, 1]], C=[1, 0], dt=1)
    >>> jaxid.observer(ramp, [1, 4, 7], poles=[0, 0]).mean[-1].round(6).tolist()
    [7.0, 3.0]
    """
    system, start = _set_up(model, gain, poles)
    record = read_record(model, y, u, None)[1]
    if record.samples["y"].ndim == 3:
        raise ValueError("observer takes one series. For several, use jax.vmap.")
    result = _run(system, start, record.samples).columns()
    return result._replace(innovations=result.innovations[:, 0]) if record.vector else result


class Observer:
    """`observer` as a pure pair of `init` and `step`. Its gain is `gain`."""

    def __init__(self, model: StateSpace, *, gain: Any = None, poles: Any = None) -> None:
        system, start = _set_up(model, gain, poles)
        sample = {"y": np.zeros(model.outputs), "u": np.zeros(model.inputs)}
        self.gain, self._stepper = system["gain"], Stepper(_step, system, start, sample)

    def init(self) -> Any:
        """The state at the first sample."""
        return self._stepper.start

    def step(self, state: Any, y: Any, u: Any = None) -> tuple[Any, Observed]:
        """The state at the next sample, and one row of the results of `observer`."""
        return self._stepper(state, {"y": y, "u": u})


def _step(system: dict[str, Any], mean: Any, sample: Sample) -> tuple[Any, Observed]:
    A, B, C, D, gain = (system[name] for name in (*"ABCD", "gain"))
    seen = measured(sample)
    error = jnp.where(seen, sample["y"] - times(C, mean) - times(D, sample["u"]), 0)
    after = times(A, mean) + times(B, sample["u"]) + times(gain, error)
    return after, Observed(mean, jnp.where(seen, error, np.nan))


@functools.partial(precise, compiler=xla.compiled)
def _run(system: dict[str, Any], start: Any, record: Sample) -> scans.Table:
    return scans.scan(lambda mean, sample: _step(system, mean, sample), start, record)[1]


_solve = precise(riccati.solve)


def _set_up(model: StateSpace, gain: Any, poles: Any) -> tuple[dict[str, Any], Any]:
    model = _read_constant(model)
    if gain is not None and poles is not None:
        raise ValueError("Give gain or poles, not both.")
    if gain is None:
        gain = steady_state(model).predictor_gain if poles is None else _place(model, poles)
    why = f"the model has {counted(model.states, 'state')} and {counted(model.outputs, 'output')}"
    gain = read_matrix(gain, "gain", (model.states, model.outputs), why)
    if gain.ndim == 3:
        raise ValueError("An observer's gain is constant. For one that varies, use kalman_filter.")
    start = np.zeros(model.states) if model.m0 is None else model.m0
    return {name: getattr(model, name) for name in "ABCD"} | {"gain": gain}, start


def _place(model: StateSpace, poles: Any) -> np.ndarray:
    """The gain that gives A - gain @ C these poles."""
    if xla.is_traced(model.A, model.C, poles):
        raise TypeError("Poles are placed outside jit, vmap and grad. Pass Observer(...).gain.")
    A, C, poles = model.A, model.C, np.atleast_1d(np.asarray(poles, complex))
    wanted = np.poly(poles) if poles.shape == (len(A),) else None
    if wanted is None or np.iscomplexobj(wanted) or not np.all(np.abs(poles) < 1):
        raise ValueError(
            f"poles must be {counted(len(A), 'number')} inside the unit circle, with complex ones "
            f"in conjugate pairs, not {np.real_if_close(poles)}."
        )
    # In units in which the outputs see each state equally, and are themselves of one size.
    states = _sizes(np.concatenate(_observability(A, C)))
    outputs = _sizes((C / states).T)
    A, C = states[:, None] * A / states, C / states / outputs[:, None]
    try:
        gain = _placed(A, C, poles)
        reached = np.allclose(np.poly(A - gain @ C), wanted, rtol=0, atol=1e-6)
    except (np.linalg.LinAlgError, ValueError):
        reached = False
    if not reached:
        raise ValueError("The poles cannot be placed: C does not see every mode of A well enough.")
    return gain / states[:, None] / outputs


def _observability(A: np.ndarray, C: np.ndarray) -> list[np.ndarray]:
    return [C @ np.linalg.matrix_power(A, k) for k in range(len(A))]


def _sizes(columns: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(columns, axis=0)
    return np.where(norms > 0, norms, 1)


def _placed(A: np.ndarray, C: np.ndarray, poles: np.ndarray) -> np.ndarray:
    from scipy.signal import place_poles

    def robust(poles: np.ndarray) -> np.ndarray:
        mix = np.linalg.svd(C)[0][:, : np.linalg.matrix_rank(C)].T  # independent outputs
        placed = place_poles(A.T, (mix @ C).T, np.real_if_close(poles), rtol=-1, maxiter=10)
        return placed.gain_matrix.T @ mix

    if len(set(poles)) == len(poles):
        return robust(poles)
    # SciPy refuses most repeated poles. Once the poles are distinct, one generic mixture of the
    # outputs sees every mode, and Ackermann's formula applies.
    first = robust(np.linspace(-0.5, 0.5, len(A))) if len(C) > 1 else np.zeros_like(C.T)
    A, mix = A - first @ C, np.sqrt(np.arange(2, len(C) + 2))
    seen = np.stack(_observability(A, mix @ C))
    column = np.linalg.solve(seen, np.eye(len(A))[-1]).astype(complex)
    for pole in poles:
        column = A @ column - pole * column
    return first + np.outer(column.real, mix)


def _read_constant(model: StateSpace) -> StateSpace:
    model = read_model(model)
    if model.dt is None:
        raise ValueError("A constant gain needs a discrete model. Pass model.sample(dt).")
    if model.varying:
        raise ValueError(f"{', '.join(model.varying)} varies in time, so no gain is constant.")
    return model
