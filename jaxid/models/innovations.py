"""`Innovations`: a state-space model whose noise is its own prediction error."""

from typing import Any

import numpy as np

from jaxid.base.arrays import as_finite
from jaxid.models import clock, realisation
from jaxid.models.channel import Channel
from jaxid.models.linear import LinearModel
from jaxid.models.matrices import read_vector
from jaxid.models.realisation import Block, Part, Realisation, padded
from jaxid.models.state_space import StateSpace

_ROOTS = 4


class Innovations(LinearModel):
    """x[k+1] = A x[k] + B u[k] + K e[k] and y[k] = C x[k] + D u[k] + e[k].

    With `dt=None` the state follows x' = A x + B u, and there is no `K`.

    Args:
        A, B, C, D, K: The matrices. One that is left out is zero.
        dt: The sampling interval, or None.
        delay: That of each input, in units of time.
        offset, u0, noise_cov: As `LinearModel` has them.

    >>> import jaxid
    >>> model = jaxid.Innovations(A=0.5, B=1.0, C=2.0, dt=0.1)
    >>> model.simulate([1, 1, 1]).tolist(), model.gain()
    ([0.0, 2.0, 3.0], 4.0)
    """

    A: Any
    B: Any
    C: Any
    D: Any
    K: Any
    delay: np.ndarray

    def __init__(
        self,
        A: Any,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        K: Any = None,
        *,
        dt: Any,
        delay: Any = 0.0,
        offset: Any = 0.0,
        u0: Any = 0.0,
        noise_cov: Any = None,
    ) -> None:
        dt = None if dt is None else clock.read_duration(dt)
        plant = StateSpace(A, B, C, D, dt=dt)
        if plant.varying:
            raise ValueError(f"{', '.join(plant.varying)} must not vary in time.")
        shape = plant.states, plant.outputs
        K = np.zeros(shape) if K is None else as_finite(K, "K").copy()
        if K.shape != shape and (K.ndim > 1 or K.size != max(shape) or min(shape) > 1):
            raise ValueError(f"K has shape {K.shape}, but it must be states by outputs, {shape}.")
        if dt is None and K.any():
            raise ValueError("K belongs to a discrete model. Give dt, or use StateSpace with Q.")
        delay = read_delays(read_vector(delay, "delay", plant.inputs, "each input has one"), dt)
        matrices = {name: getattr(plant, name) for name in "ABCD"} | {"K": K.reshape(shape)}
        raw = self._raw(plant.outputs, plant.inputs, dt, **matrices, delay=delay)
        self._become(raw, offset, u0, noise_cov)

    @classmethod
    def of(cls, model: StateSpace) -> "Innovations":
        """A `StateSpace`, with the gain of its steady Kalman filter if it is discrete and noisy."""
        from scipy.linalg import solve_discrete_are

        A, B, C, D = model.A, model.B, model.C, model.D
        if model.dt is None or model.varying or not model.Q.any():
            return cls(A, B, C, D, dt=model.dt, noise_cov=model.R)
        P = solve_discrete_are(A.T, C.T, model.Q, model.R)
        cov = C @ P @ C.T + model.R
        return cls(A, B, C, D, np.linalg.solve(cov, C @ P @ A.T).T, dt=model.dt, noise_cov=cov)

    @classmethod
    def of_channels(cls, channels: list[list[Channel]], pade: int | None) -> "Innovations":
        """Continuous channels side by side."""
        parts = []
        for i, j in np.ndindex(len(channels), len(channels[0])):
            num, den = channels[i][j].rational(None, pade)
            parts.append(Part(realisation.rational([num], den), i, [j]))
        return cls(*realisation.side_by_side(parts, len(channels), len(channels[0])), dt=None)

    @classmethod
    def sampling(cls, model: LinearModel, dt: float, hold: str) -> "Innovations":
        """Any continuous model, sampled. Whole samples of delay stay apart from the states."""
        system = model.realise(dt, hold)
        kept = np.array([system.lags[system.sources == j].min() for j in range(model.inputs)], int)
        kept = kept.clip(0)
        return cls(*realisation.absorbed(system, model.inputs, kept), dt=dt, delay=kept * dt)

    @property
    def states(self) -> int:
        """The number of states."""
        return len(self.A)

    @property
    def plant(self) -> tuple[np.ndarray, ...]:
        """A, B, C and D."""
        return self.A, self.B, self.C, self.D

    def realise(self, dt: float, hold: str = "zero") -> Realisation:
        if self.dt is not None:
            lags = np.rint(self.delay / dt).astype(int)
            return Realisation(self.A, self.B, self.C, self.D, self.K, np.arange(self.inputs), lags)
        A = realisation.integrals(self.A, self.B, dt)[0]
        B, D, sources, lags = [self.B[:, :0]], [self.D[:, :0]], [], []
        for j, delay in enumerate(self.delay):
            alone = Block(self.A * dt, self.B[:, [j]] * dt, self.C, np.ones(1))
            block, own = realisation.sampled(alone, delay / dt or None, hold)
            B.append(block.B)
            D.append(np.outer(self.D[:, j], block.D))
            sources += [j] * len(own)
            lags += list(own)
        taps = np.array(sources, int), np.array(lags, int)
        return Realisation(A, np.hstack(B), self.C, np.hstack(D), self.K, *taps)

    def poles(self) -> np.ndarray:
        return np.linalg.eigvals(self.A)

    def to_innovations(self, *, pade: int | None = None) -> "Innovations":
        return super().to_innovations(pade=pade) if self.delay.any() else self

    def to_scipy(self, *, pade: int | None = None) -> Any:
        """G as a `scipy.signal.StateSpace`."""
        from scipy import signal

        timing = {} if self.dt is None else {"dt": self.dt}
        return signal.StateSpace(*self.to_innovations(pade=pade).plant, **timing)

    def to_control(self, *, pade: int | None = None) -> Any:
        """G as a python-control `StateSpace`."""
        import control

        return control.ss(*self.to_innovations(pade=pade).plant, self.dt or 0)

    def __repr__(self) -> str:
        lines = [self._heading()]
        for name in ("A", "B", "C", "D", "K", "delay"):
            if (value := getattr(self, name)).any():
                text = np.array2string(value, precision=5)
                lines.append(f"{name} = " + text.replace("\n", "\n    "))
        return "\n".join(lines + self._footing())

    def _channels(self) -> list[list[Channel]]:
        def channel(i: int, j: int) -> Channel:
            block = Block(self.A, self.B[:, [j]], self.C[i], self.D[i, [j]])
            return Channel.of(block, self.delay[j])

        return [[channel(i, j) for j in range(self.inputs)] for i in range(self.outputs)]

    def _disturbances(self) -> list[tuple[np.ndarray, np.ndarray]] | None:
        if self.outputs > 1 or not self.K.any():
            return None
        c, d, _ = Channel.of(Block(self.A, self.K, self.C[0], np.ones(1)), 0.0)
        return [(c[1:], d[1:])]

    def _sampled(self, dt: float, hold: str) -> LinearModel:
        return self._lent(self.sampling(self, dt, hold))

    def _continuous(self, hold: str) -> LinearModel:
        poles, n = self.poles(), self.states
        refused = (np.abs(poles) < 1e-12) | ((poles.real < 0) & (np.abs(poles.imag) < 1e-12))
        if refused.any():
            raise ValueError(
                f"The pole at {poles[refused][0].real:.6g} is real and not positive, so no "
                "continuous model of the same order has these samples. Estimate one with tfest."
            )
        rates = _logarithm(self.A) if n else self.A  # for one sample as the unit of time
        _, held, ramp = realisation.integrals(rates, np.eye(n), 1.0)
        ramp = ramp * (hold == "linear")
        B = np.linalg.solve(held + (self.A - np.eye(n)) @ ramp, self.B)
        D = self.D - self.C @ ramp @ B
        model = Innovations(rates / self.dt, B / self.dt, self.C, D, dt=None, delay=self.delay)
        return self._lent(model)

    def _for_filters(self) -> StateSpace:
        """A `StateSpace` has independent noises, so a driving innovation joins the state."""
        if not self.K.any():
            return StateSpace(*self.plant, R=self.noise_cov, dt=self.dt)
        n, p = self.K.shape
        A = np.pad(np.hstack([self.A, self.K]), ((0, p), (0, 0)))
        B, C = np.pad(self.B, ((0, p), (0, 0))), np.hstack([self.C, np.eye(p)])
        Q = np.pad(self.noise_cov, (n, 0))
        start = "stationary" if self.is_stable() else Q + np.diag(padded([np.inf] * n, 0, n + p))
        return StateSpace(A, B, C, self.D, Q=Q, P0=start, dt=self.dt)


def _logarithm(A: np.ndarray) -> np.ndarray:
    """Square roots bring `A` near the identity, where Gauss's rule integrates log(1 + x).

    SciPy's `logm` does the same, but its check of the result warns under recent NumPy.
    """
    from scipy.linalg import sqrtm

    for _ in range(_ROOTS):
        A = sqrtm(A).real
    (nodes, weights), eye = np.polynomial.legendre.leggauss(16), np.eye(len(A))
    terms = np.linalg.solve(eye + (nodes[:, None, None] + 1) / 2 * (A - eye), A - eye)
    return 2**_ROOTS * np.tensordot(weights / 2, terms, 1)


def read_delays(delay: Any, dt: float | None) -> np.ndarray:
    """Delays in units of time. Those of a discrete model are whole samples."""
    delay = as_finite(delay, "delay")
    if (delay < 0).any():
        raise ValueError(f"delay must be zero or more, not {delay.min():g}.")
    if dt is not None and not np.allclose(delay / dt, np.rint(delay / dt), rtol=0, atol=1e-6):
        raise ValueError(f"The delay of a discrete model must be a multiple of dt = {dt:g}.")
    return delay
