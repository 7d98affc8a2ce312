"""Step and frequency responses, with confidence bands by the delta method."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxid.base.arrays import as_finite
from jaxid.base.options import read_level

if TYPE_CHECKING:
    from jaxid.models.linear import LinearModel

NUDGE = 1e-4  # standard deviations by which a model's `neighbours` differ from it
_POINTS = 400


class StepResponse(NamedTuple):
    """The change in each output after a unit step in each input.

    `y`, `low` and `high` are times by outputs by inputs, or vectors for one of each. The band is
    None for a model that was not estimated.
    """

    t: np.ndarray
    y: np.ndarray
    low: np.ndarray | None
    high: np.ndarray | None

    def plot(self) -> Any:
        """Draw the response in its band. Returns the figure."""
        from jaxid.display import system_plots

        return system_plots.plot_step(self)


class FrequencyResponse(NamedTuple):
    """The complex gain at angular frequencies `w`, shaped as a `StepResponse`.

    `phase` is in radians, and unwrapped. Each band is a pair of low and high, or None.
    """

    w: np.ndarray
    value: np.ndarray
    magnitude: np.ndarray
    phase: np.ndarray
    magnitude_band: tuple[np.ndarray, np.ndarray] | None
    phase_band: tuple[np.ndarray, np.ndarray] | None

    def plot(self) -> Any:
        """Draw the Bode diagram. Returns the figure."""
        from jaxid.display import system_plots

        return system_plots.plot_bode(self)


def step(model: "LinearModel", t: Any, level: float) -> StepResponse:
    """The step response at `t`, by default until it has settled."""
    t = _settling_times(model) if t is None else _axis(t, "t")
    y = _each(model, lambda channel: channel.step(t, model.dt))
    others = [_each(other, lambda c: c.step(t, model.dt)) for other in model.neighbours]
    return StepResponse(t, y, *(_band(y, [other - y for other in others], level) or (None, None)))


def frequency(model: "LinearModel", w: Any, level: float) -> FrequencyResponse:
    """The frequency response at `w`, by default from well under the poles to well over them."""
    w = _frequencies(model) if w is None else _axis(w, "w")

    def parts(model: "LinearModel") -> tuple[np.ndarray, np.ndarray]:
        gain = _each(model, lambda channel: channel.frequency(w, model.dt))
        return gain, _each(model, lambda channel: w * channel.delay)

    gain, lag = parts(model)
    size, phase = np.abs(gain), np.unwrap(np.angle(gain), axis=0) - lag
    others = [parts(other) for other in model.neighbours]
    sizes = _band(size, [np.abs(other) - size for other, _ in others], level)
    phases = _band(phase, [np.angle(g * gain.conj()) + lag - late for g, late in others], level)
    sizes = sizes and (sizes[0].clip(0), sizes[1])
    return FrequencyResponse(w, gain * np.exp(-1j * lag), size, phase, sizes, phases)


def _each(model: "LinearModel", function: Callable[[Any], np.ndarray]) -> np.ndarray:
    if not model.inputs:
        raise ValueError("A time series has no input to respond to. See spectrum(w).")
    table = np.array([list(map(function, row)) for row in model.channels]).transpose(2, 0, 1)
    return table[:, 0, 0] if table.shape[1:] == (1, 1) else table


def _band(centre: np.ndarray, changes: list[np.ndarray], level: float) -> Any:
    from scipy.special import ndtri

    level = read_level(level)
    if not changes:
        return None
    half_width = ndtri((1 + level) / 2) * np.linalg.norm(changes, axis=0) / NUDGE
    return centre - half_width, centre + half_width


def _axis(values: Any, name: str) -> np.ndarray:
    array = np.atleast_1d(as_finite(values, name))
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{name} must be a vector, not of shape {array.shape}.")
    return array


def _rates(model: "LinearModel") -> np.ndarray:
    """The continuous poles, less those of integrators and pure delays."""
    poles = model.poles().astype(complex)
    if model.dt is not None:
        poles = np.log(poles[np.abs(poles) > 1e-6]) / model.dt
    poles = poles[np.abs(poles) > 1e-9 * np.abs(poles).max(initial=0)]
    return poles if len(poles) else np.array([-0.2 / (model.interval or 1) + 0j])


def _settling_times(model: "LinearModel") -> np.ndarray:
    rates = _rates(model)
    delay = max((channel.delay for row in model.channels for channel in row), default=0)
    end = 1.2 * delay + 6 / np.maximum(np.abs(rates.real), np.abs(rates) / 50).min()
    if model.dt is None:
        return np.linspace(0, end, _POINTS)
    longest = max((len(channel.den) for row in model.channels for channel in row), default=0)
    return model.dt * np.arange(min(end / model.dt + longest, 1e5))


def _frequencies(model: "LinearModel") -> np.ndarray:
    sizes = np.abs(_rates(model))
    top = np.pi / model.interval if model.interval else 30 * sizes.max()
    return np.geomspace(min(sizes.min() / 30, top / 100), top, _POINTS)
