"""Trends, filters and resampling for signals that are samples by channels, and may hold NaN."""

from typing import Any

import numpy as np

_GAP = 3  # typical steps, beyond which nothing is interpolated


def filled(t: np.ndarray, signals: np.ndarray) -> np.ndarray:
    """`signals` with straight lines across what is missing. A channel of NaN alone becomes 0."""
    missing = np.isnan(signals)
    if not missing.any():
        return signals
    signals = signals.copy()
    for column, lost in zip(signals.T, missing.T, strict=True):
        column[lost] = 0 if lost.all() else np.interp(t[lost], t[~lost], column[~lost])
    return signals


def trend(t: np.ndarray, signals: np.ndarray, kind: str) -> np.ndarray:
    """Each channel's mean or, if `kind` is "linear", its least-squares line."""
    lines = np.zeros_like(signals)
    for line, column in zip(lines.T, signals.T, strict=True):
        if (known := ~np.isnan(column)).any():
            line += column[known].mean()
        if kind == "linear" and known.sum() > 1:
            centred = t - t[known].mean()
            slope = centred[known] @ (column - line)[known] / np.sum(centred[known] ** 2)
            line += slope * centred
    return lines


def swings(signals: np.ndarray) -> bool:
    """Whether any channel moves to and fro, as a step or a pulse does not, however noisy."""
    for column in filled(np.arange(len(signals)), signals).T:
        middle, size = (column.max() + column.min()) / 2, np.ptp(column)
        high = column[np.abs(column - middle) > 0.15 * size] > middle
        if np.count_nonzero(high[1:] != high[:-1]) > 2:
            return True
    return False


def butterworth(band: tuple[Any, Any], order: int, dt: float, output: str) -> Any:
    """A filter for a band in radians per unit of time, or None if the band holds everything."""
    from scipy import signal

    low, high = np.array(read_band(band, dt)) * dt / np.pi
    if high > 1 - 1e-12:
        return signal.butter(order, low, "highpass", output=output) if low else None
    return signal.butter(
        order, [low, high] if low else high, "band" if low else "low", output=output
    )


def read_band(band: tuple[Any, Any], dt: float) -> tuple[float, float]:
    """The edges of a band, of which None is open, up to the Nyquist frequency."""
    nyquist = np.pi / dt
    low, high = band[0] or 0.0, nyquist if band[1] is None else min(band[1], nyquist)
    if not 0 <= low < high:
        raise ValueError(
            f"The band must have 0 <= low < high, with low under the Nyquist frequency "
            f"{nyquist:.6g} radians per unit of time, not {tuple(band)}."
        )
    return low, high


def bandpass(
    band: tuple[Any, Any], order: int, dt: float, signals: np.ndarray, before: Any = None
) -> np.ndarray:
    """A Butterworth filter that starts at rest at the levels `before`, or at the first samples."""
    from scipy import signal

    sections = butterworth(band, order, dt, "sos")
    if sections is None or not signals.size:
        return signals
    whole = filled(np.arange(len(signals)), signals)
    level = whole[0] if before is None else before
    passed = signal.sosfilt(sections, whole - level, axis=0)
    return np.where(np.isnan(signals), np.nan, passed + (0 if band[0] else level))


def interpolated(t: np.ndarray, signals: np.ndarray, new: np.ndarray, dt: float) -> np.ndarray:
    """`signals` at the times `new`, less the frequencies that an interval of `dt` would alias."""
    from scipy import signal

    step, whole, at = np.median(np.diff(t)), filled(t, signals), t
    if dt > 1.2 * step and signals.size:
        at = np.linspace(t[0], t[-1], round((t[-1] - t[0]) / step) + 1)
        sections = signal.butter(8, 0.9 * step / dt, output="sos")
        edge = min(len(at) - 1, round(12 * dt / step))
        whole = signal.sosfiltfilt(sections, _at(at, t, whole), axis=0, padlen=edge)
    return np.where(_lacking(t, signals, new, dt), np.nan, _at(new, at, whole))


def averaged(t: np.ndarray, signals: np.ndarray, new: np.ndarray, dt: float) -> np.ndarray:
    """The mean of held `signals` over the interval of `dt` that begins at each time in `new`."""
    edges, whole = np.append(t, t[-1] + 2 * dt), filled(t, signals)
    area = np.cumsum((whole - whole[0]) * np.diff(edges)[:, None], axis=0)
    area = _at(np.append(new, new[-1] + dt), edges, np.vstack([0 * whole[0], area]))
    return np.where(_lacking(t, signals, new, dt), np.nan, whole[0] + np.diff(area, axis=0) / dt)


def _at(new: np.ndarray, t: np.ndarray, signals: np.ndarray) -> np.ndarray:
    columns = [np.interp(new, t, column) for column in signals.T]
    return np.reshape(columns, (-1, len(new))).T


def _lacking(t: np.ndarray, signals: np.ndarray, new: np.ndarray, dt: float) -> np.ndarray:
    """Which new samples have no old one near them."""
    step, lacking = np.median(np.diff(t)), np.ones((len(new), signals.shape[1]), bool)
    for flags, column in zip(lacking.T, signals.T, strict=True):
        known = np.concatenate([[-np.inf], t[~np.isnan(column)], [np.inf]])
        after = np.searchsorted(known, new)
        since, until = new - known[after - 1], known[after] - new
        flags[:] = (np.minimum(since, until) > dt / 2) & (since + until > _GAP * step)
    return lacking
