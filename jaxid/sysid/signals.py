"""Inputs for experiments. Each has `n` samples, and frequencies are in radians per unit of time."""

from typing import Any

import numpy as np

from jaxid.base.arrays import as_finite
from jaxid.base.options import read_choice, read_count
from jaxid.models.clock import read_duration
from jaxid.models.conditioning import read_band

Band = tuple[float | None, float | None]


def prbs(
    n: int, *, levels: Any = (-1.0, 1.0), hold: int = 1, order: int | None = None, seed: Any = 0
) -> np.ndarray:
    """A pseudo-random binary sequence of maximal length, which is as white as two levels can be.

    Args:
        levels: The two values.
        hold: The samples for which each bit lasts. More moves the power to low frequencies.
        order: The register's length. The period is 2^order - 1 bits, by default at least all.
        seed: Chooses the register's first state, and so a shift of the one sequence.

    >>> import jaxid
    >>> int(jaxid.prbs(127).sum())
    1
    """
    from scipy.signal import max_len_seq

    n, hold = read_count(n, "n"), read_count(hold, "hold")
    bits = -(-n // hold)
    order = max(bits.bit_length(), 2) if order is None else read_count(order, "order", 2, 32)
    state = np.random.default_rng(seed).integers(1, 2**order) >> np.arange(order) & 1
    return np.repeat(_pair(levels)[max_len_seq(order, state, bits)[0]], hold)[:n]


def random_gaussian(
    n: int, *, std: float = 1.0, band: Band = (None, None), dt: Any = 1.0, seed: Any = 0
) -> np.ndarray:
    """Gaussian noise of deviation `std`, whose spectrum is flat within `band` and zero outside."""
    n = read_count(n, "n")
    white = np.random.default_rng(seed).standard_normal(n)
    if tuple(band) == (None, None):
        return std * white
    lines = _lines(n, band, dt)
    spectrum = np.zeros(n // 2 + 1, complex)
    spectrum[lines] = np.fft.rfft(white)[lines]
    return std * np.sqrt(n / (2 * len(lines))) * np.fft.irfft(spectrum, n)


def steps(n: int, levels: Any = (0.0, 1.0), *, at: Any = None) -> np.ndarray:
    """Each of `levels` in turn. They change at the samples `at`, by default at even distances.

    >>> import jaxid
    >>> jaxid.steps(5, [0, 2, 1], at=[1, 4]).tolist()
    [0.0, 2.0, 2.0, 2.0, 1.0]
    """
    levels, n = np.ravel(as_finite(levels, "levels")), read_count(n, "n")
    at = (
        np.arange(1, len(levels)) * n // len(levels)
        if at is None
        else np.ravel(as_finite(at, "at"))
    )
    if len(at) != len(levels) - 1 or (np.diff(at) < 0).any():
        raise ValueError(f"at must hold {len(levels) - 1} rising sample numbers, one a change.")
    return levels[np.searchsorted(at, np.arange(n), "right")]


def chirp(
    n: int, band: Band, *, dt: Any = 1.0, amplitude: float = 1.0, sweep: str = "linear"
) -> np.ndarray:
    """A sine whose frequency rises through `band`, by a "linear" or a "logarithmic" `sweep`."""
    from scipy import signal

    dt = read_duration(dt)
    low, high = np.divide(read_band(band, dt), 2 * np.pi)
    if read_choice(sweep, "sweep", ("linear", "logarithmic")) == "logarithmic" and not low:
        raise ValueError("A logarithmic sweep needs a band above zero.")
    return amplitude * signal.chirp(
        dt * np.arange(read_count(n, "n")), low, n * dt, high, sweep, -90
    )


def multisine(
    n: int,
    band: Band = (None, None),
    *,
    dt: Any = 1.0,
    amplitude: float = 1.0,
    lines: int | None = None,
    period: int | None = None,
    seed: Any = None,
) -> np.ndarray:
    """A periodic sum of equal sines within `band`, whose peak is `amplitude`.

    Args:
        lines: How many, spread evenly. By default there is one at each harmonic of the period.
        period: In samples, by default `n`.
        seed: Makes the phases random. Without it they are Schroeder's, which keep the peak low.
    """
    n = read_count(n, "n")
    period = n if period is None else read_count(period, "period")
    harmonics = _lines(period, band, dt)
    if lines is not None:
        if (lines := read_count(lines, "lines")) > len(harmonics):
            raise ValueError(
                f"The band holds {len(harmonics)} harmonics, too few for {lines} lines."
            )
        harmonics = harmonics[np.linspace(0, len(harmonics) - 1, lines).round().astype(int)]
    k = np.arange(len(harmonics))
    turns = (
        -k * (k + 1) / (2 * len(k)) if seed is None else np.random.default_rng(seed).random(len(k))
    )
    spectrum = np.zeros(period // 2 + 1, complex)
    spectrum[harmonics] = np.exp(2j * np.pi * turns)
    wave = np.fft.irfft(spectrum, period)
    return np.resize(amplitude * wave / np.abs(wave).max(), n)


def _pair(levels: Any) -> np.ndarray:
    pair = as_finite(levels, "levels")
    if pair.shape != (2,):
        raise ValueError(f"levels must be two numbers, not {levels!r}.")
    return pair


def _lines(period: int, band: Band, dt: Any) -> np.ndarray:
    """The harmonics of a period that lie in the band, but for the mean and the Nyquist line."""
    dt = read_duration(dt)
    low, high = np.multiply(read_band(band, dt), period * dt / (2 * np.pi))
    harmonics = np.arange(1, (period + 1) // 2)
    harmonics = harmonics[(harmonics >= low - 1e-9) & (harmonics <= high + 1e-9)]
    if not len(harmonics):
        raise ValueError(f"No harmonic of {period} samples lies in the band {tuple(band)}.")
    return harmonics
