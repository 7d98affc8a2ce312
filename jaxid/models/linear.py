"""`LinearModel`: what a linear system can do, in whichever form it is written."""

import abc
import copy
import functools
import numbers
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxid.base.arrays import as_finite
from jaxid.base.options import counted, read_count
from jaxid.models import clock, responses, running, tracks
from jaxid.models.channel import Channel
from jaxid.models.data import Data, has_times, read_hold, read_signals
from jaxid.models.matrices import read_covariance, read_vector
from jaxid.models.realisation import Realisation, absorbed

if TYPE_CHECKING:
    from jaxid.models.innovations import Innovations
    from jaxid.models.polynomial import Polynomial
    from jaxid.models.state_space import StateSpace
    from jaxid.models.transfer import TransferFunction


class LinearModel(abc.ABC):
    """y = offset + G (u - u0) + H e, where e is white noise. It is immutable.

    Attributes:
        dt: The sampling interval, or None if G is continuous.
        interval: `dt`, or for a continuous model that of its data and of H, if it has one.
        u0, offset: An operating point: the output rests at `offset` while the input is at `u0`.
        noise_cov: The covariance of e, outputs by outputs.
    """

    dt: float | None
    interval: float | None
    outputs: int
    inputs: int
    offset: np.ndarray
    u0: np.ndarray
    noise_cov: np.ndarray
    neighbours: tuple["LinearModel", ...] = ()  # an estimate, nudged along each axis of its error
    _as_matrix = False  # whether one output is returned as a column

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A {type(self).__name__} is immutable, so {name!r} cannot be set.")

    # What each form provides

    @abc.abstractmethod
    def realise(self, dt: float, hold: str = "zero") -> Realisation:
        """The system as it is run at the interval `dt`."""

    @abc.abstractmethod
    def poles(self) -> np.ndarray:
        """The poles of G, in s or in z. A delay adds none."""

    @abc.abstractmethod
    def _channels(self) -> list[list[Channel]]: ...

    @abc.abstractmethod
    def _disturbances(self) -> list[tuple[np.ndarray, np.ndarray]] | None:
        """Each output's c and d, with H = C / D, or None if H couples the outputs."""

    # Properties

    @functools.cached_property
    def channels(self) -> list[list[Channel]]:
        """The transfer function to each output from each input."""
        dt, rows = self.dt, self._channels()
        return rows if dt is None else [[channel.tidy(dt) for channel in row] for row in rows]

    def zeros(self) -> Any:
        """The zeros of G. With several channels, `zeros()[output][input]` are those of one."""
        found = [[np.roots(channel.num) for channel in row] for row in self.channels]
        return found[0][0] if (self.outputs, self.inputs) == (1, 1) else found

    def gain(self) -> Any:
        """The steady change in output for a unit one in input: a number, or outputs by inputs."""
        return self._gains.item() if self._gains.size == 1 else self._gains

    def is_stable(self) -> bool:
        """Whether every pole of G decays."""
        poles = self.poles()
        return bool(np.all(poles.real < 0 if self.dt is None else np.abs(poles) < 1 - 1e-14))

    def step_response(self, t: Any = None, level: float = 0.95) -> responses.StepResponse:
        """The response to a unit step at time 0, with a confidence band if it was estimated."""
        return responses.step(self, t, level)

    def frequency_response(self, w: Any = None, level: float = 0.95) -> responses.FrequencyResponse:
        """The response at `w`, in radians per unit of time, with bands if it was estimated."""
        return responses.frequency(self, w, level)

    def spectrum(self, w: Any) -> np.ndarray:
        """The two-sided spectral density of H e in each output, per cycle, at angular `w`."""
        dt = self._interval(None)
        A, _, C, _, K, *_ = self.realise(dt)
        z = np.exp(1j * dt * np.atleast_1d(as_finite(w, "w")))[:, None, None]
        H = C @ np.linalg.solve(z * np.eye(len(A)) - A, K + 0 * z) + np.eye(self.outputs)
        return self._shaped(dt * np.einsum("wij,jk,wik->wi", H, self.noise_cov, H.conj()).real)

    # Running

    def simulate(
        self, u: Any, *, dt: Any = None, u0: Any = None, noise: bool = False, seed: Any = None
    ) -> np.ndarray:
        """The output for the input `u`, from rest.

        Args:
            u: Samples by inputs, or a `Data`, whose times, `u0` and hold are then used. For a time
                series, the number of samples.
            dt: The interval of `u` for a continuous model, by default that of a pandas index
                of times, or else of the data that the model came from.
            u0: The input's earlier level, by default the model's own `u0`.
            noise, seed: Whether to add H e, and the seed or generator of e.
        """
        data = u if isinstance(u, Data) else self._driven_by(u, dt)
        step = self._step_for(data, outputs=False)
        if np.isnan(data.inputs).any():
            raise ValueError("u has missing values, so the output is not determined.")
        record = tracks.on_grid(data, step, "rest")
        before = next(level for level in (u0, data.u0, self.u0) if level is not None)
        before = read_vector(before, "u0", self.inputs, f"the model has {self._sizes}")
        e = np.zeros((len(record.u), self.outputs))
        if noise and not self.noise_cov.any():
            raise ValueError("The model has no noise to add. Give it a noise_cov.")
        if noise:
            e = np.random.default_rng(seed).multivariate_normal(e[0], self.noise_cov, len(e))
        system = self.realise(step, data.hold)
        y = running.response(system, record.u - self.u0, e, before - self.u0)
        return self._shaped(self.offset + y[record.ticks])

    def predict_ahead(self, data: Data, horizon: Any = 1, *, initial: str = "auto") -> np.ndarray:
        """Each output of `data`, from the outputs up to `horizon` samples before, and the inputs.

        A horizon of None or inf uses no outputs, but for the initial state. That is "estimate"d
        from the record, or at "rest"; "auto" takes rest for a step test. Outputs that are NaN are
        predicted too, so that padding a record with them gives a forecast.
        """
        y = self.forecast(data, horizon, initial)[0]
        return y.reshape(data.y.shape)

    def forecast(self, data: Data, horizon: Any, initial: str) -> tuple[np.ndarray, int, bool]:
        """`predict_ahead`, how many samples need unknown inputs, and whether it began at rest."""
        if not isinstance(data, Data):
            raise TypeError(f"data must be a jaxid.Data(y, u, dt=...), not {type(data).__name__}.")
        horizon, step = read_horizon(horizon), self._step_for(data, outputs=True)
        record, system = tracks.on_grid(data, step, initial), self.realise(step, data.hold)
        if horizon is not None and data.grid is None and system.K.any():
            raise ValueError("A noise model needs even times. Use data.resample(dt).")
        floats = record.at_rest and bool(np.isinf(self._gains).any())  # it can rest at any output
        variances = np.diag(self.noise_cov)
        variances = variances if variances.all() else np.ones(self.outputs)
        arguments = system, record, (self.offset, self.u0), variances, horizon, floats
        skip = record.unknown(np.max(system.lags, initial=0))
        y = running.forecast(*arguments, skip)
        if skip:
            y[:skip] = running.forecast(*arguments, 0)[:skip]
        return y[record.ticks], int(np.sum(record.ticks < skip)), record.at_rest

    # Other forms

    def sample(self, dt: Any, hold: str = "zero") -> "LinearModel":
        """The discrete model that agrees exactly with this one every `dt`, for any delay.

        `hold` is the input between samples: "zero" if held, "linear" if interpolated.
        """
        if self.dt is not None:
            raise ValueError("This model is discrete already. Use to_continuous().sample(dt).")
        return self._sampled(clock.read_duration(dt), read_hold(hold))

    def to_continuous(self, hold: str = "zero") -> "LinearModel":
        """The continuous model whose `sample` this is. A negative real pole has none."""
        return self if self.dt is None else self._continuous(read_hold(hold))

    def to_transfer_function(self) -> "TransferFunction":
        """The model as a ratio for each channel. H is kept unless it couples the outputs."""
        from jaxid.models.transfer import TransferFunction

        return self._lent(TransferFunction.of(self.channels, self._disturbances(), self.dt))

    def to_polynomial(self) -> "Polynomial":
        """A discrete model as B / F and C / D. H is kept unless it couples the outputs."""
        from jaxid.models.polynomial import Polynomial

        if self.dt is None:
            raise ValueError("A polynomial model is discrete. Use sample(dt).to_polynomial().")
        return self._lent(Polynomial.of(self.channels, self._disturbances(), self.dt))

    def to_innovations(self, *, pade: int | None = None) -> "Innovations":
        """The model in state space. `pade` is the order that stands in for a continuous delay."""
        from jaxid.models.innovations import Innovations

        if self.dt is None:
            return self._lent(Innovations.of_channels(self.channels, pade))
        matrices = absorbed(self.realise(self.dt), self.inputs, np.zeros(self.inputs, int))
        return self._lent(Innovations(*matrices, dt=self.dt))

    def to_state_space(self, *, pade: int | None = None) -> "StateSpace":
        """The model as the Kalman filters take it, for u - u0 and y - offset."""
        return self.to_innovations(pade=pade)._for_filters()

    def to_scipy(self, *, pade: int | None = None) -> Any:
        """G as a `scipy.signal.TransferFunction`, or with several channels a `StateSpace`."""
        from scipy import signal

        timing = {} if self.dt is None else {"dt": self.dt}
        if (self.outputs, self.inputs) != (1, 1):
            return signal.StateSpace(*self.to_innovations(pade=pade).plant, **timing)
        system = signal.TransferFunction(1.0, 1.0, **timing)
        num, system.den = self.channels[0][0].rational(self.dt, pade)
        system.num = np.trim_zeros(num, "f")  # the constructor drops small leading coefficients
        return system

    def to_control(self, *, pade: int | None = None) -> Any:
        """G as a python-control `TransferFunction`."""
        import control

        pairs = [[channel.rational(self.dt, pade) for channel in row] for row in self.channels]
        num, den = ([[pair[i] for pair in row] for row in pairs] for i in (0, 1))
        return control.tf(num, den, self.dt or 0)

    # Helpers

    def _muted(self) -> Self:
        """The model without the states that only H has."""
        return self

    def _sampled(self, dt: float, hold: str) -> "LinearModel":
        return self.to_transfer_function()._sampled(dt, hold)

    def _continuous(self, hold: str) -> "LinearModel":
        return self.to_transfer_function()._continuous(hold)

    @classmethod
    def _raw(cls, outputs: int, inputs: int, dt: float | None, **fields: Any) -> Self:
        """A model with no checks, as its numbers may be traced."""
        model = object.__new__(cls)
        levels = {"offset": np.zeros(outputs), "u0": np.zeros(inputs)}
        vars(model).update(levels, noise_cov=np.zeros((outputs, outputs)), interval=dt)
        vars(model).update(fields, outputs=outputs, inputs=inputs, dt=dt)
        return model

    def _become(self, raw: "LinearModel", offset: Any, u0: Any, noise_cov: Any) -> None:
        """End a constructor."""
        why = f"the model has {raw._sizes}"
        vars(self).update(
            vars(raw),
            offset=read_vector(offset, "offset", raw.outputs, why),
            u0=read_vector(u0, "u0", raw.inputs, why),
            noise_cov=read_covariance(noise_cov, "noise_cov", raw.outputs, why, varying=False),
        )

    def _with(self, **changes: Any) -> Self:
        model = copy.copy(self)
        vars(model).update(changes)
        return model

    def _lent(self, model: Any) -> Any:
        """`model`, which is another form of this one, at its operating point and with its noise."""
        kept = {name: getattr(self, name) for name in ("offset", "u0", "noise_cov", "_as_matrix")}
        if model.dt == self.dt:
            kept["neighbours"] = self.neighbours
        return model._with(**kept, interval=model.dt or self.interval)

    @property
    def _sizes(self) -> str:
        return f"{counted(self.outputs, 'output')} and {counted(self.inputs, 'input')}"

    @functools.cached_property
    def _gains(self) -> np.ndarray:
        return np.array([[channel.gain(self.dt) for channel in row] for row in self.channels])

    def _heading(self) -> str:
        timing = "continuous" if self.dt is None else f"dt = {self.dt:.6g}"
        return f"{type(self).__name__}: {self._sizes}, {timing}"

    def _footing(self) -> list[str]:
        named = {"offset": self.offset, "u0": self.u0, "noise variance": np.diag(self.noise_cov)}
        parts = [f"{k} {', '.join(f'{x:.5g}' for x in v)}" for k, v in named.items() if v.any()]
        return ["; ".join(parts)] if parts else []

    def _shaped(self, y: np.ndarray) -> np.ndarray:
        return y[:, 0] if self.outputs == 1 and not self._as_matrix else y

    def _interval(self, dt: Any) -> float:
        if dt is None and self.interval is None:
            raise ValueError("The model is continuous, so it needs the interval: give dt.")
        return clock.read_duration(self.interval if dt is None else dt)

    def _driven_by(self, u: Any, dt: Any) -> Data:
        if isinstance(u, numbers.Integral) and not self.inputs:
            return Data(np.zeros(int(u)), dt=self._interval(dt))
        if dt is None and has_times(u):
            return Data(u, u)
        u = read_signals(u, "u")
        return Data(np.zeros(len(u)), u, dt=self._interval(dt))

    def _step_for(self, data: Data, outputs: bool) -> float:
        """The interval at which to run through `data`, if the model suits it."""
        sizes = data.outputs.shape[1] if outputs else self.outputs, data.inputs.shape[1]
        if sizes != (self.outputs, self.inputs):
            raise ValueError(
                f"The model has {self._sizes}, but the data have {sizes[0]} and {sizes[1]}."
            )
        step = tracks.common_interval([data], self.dt is None)
        if self.interval and abs(step / self.interval - 1) < (0.01 if self.dt else 1e-3):
            return self.dt or step
        if self.dt is not None:
            raise ValueError(f"The model has dt = {self.dt:.6g}, but the data have {step:.6g}.")
        return step


def read_horizon(horizon: Any) -> int | None:
    """A whole number of samples, or None for simulation."""
    if horizon is None or (isinstance(horizon, numbers.Real) and horizon == np.inf):
        return None
    return read_count(horizon, "horizon")
