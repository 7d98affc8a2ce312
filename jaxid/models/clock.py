"""Times as people hold them, and the even grid that they lie on, if there is one."""

import datetime
from typing import Any, NamedTuple

import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_array, as_finite, as_real

_SECOND = np.timedelta64(1, "s")
_JITTER = 0.3  # of an interval: how far a time stamp may lie from its place on the grid
_WANDER = 0.05  # of an interval: how far a step may be off, where the errors add up


class Grid(NamedTuple):
    """An interval, and each sample's whole number of them since the first."""

    dt: float
    ticks: np.ndarray


def is_date(value: Any) -> bool:
    """Whether `value` is one point of the calendar."""
    return isinstance(value, datetime.date | np.datetime64)


def is_coarse(t: Any) -> Any:
    """Whether float32 runs these times together, as it does seconds since 1970. May be traced."""
    xp = xla.namespace(t)
    known = xp.where(xp.isnan(t), t.ravel()[0], t)
    rounding, span = np.finfo(np.float32).eps * xp.max(abs(known)), xp.ptp(known)
    return (rounding > 0.25 * span / t.size) & ((span > 0) | ((rounding > 1) & (t.size > 1)))


def read_stamps(value: Any, name: str) -> np.ndarray:
    """Times of any shape, as an array of numbers, of dates in UTC or of durations."""
    zoned = hasattr(getattr(value, "dtype", None), "tz")
    array = np.asarray(value, "datetime64[ns]" if zoned else None)
    first = array.flat[0] if array.size and array.dtype == object else None
    if isinstance(first, datetime.timedelta):
        return array.astype("timedelta64[us]")
    if is_date(first):
        naive = [
            d.astimezone(datetime.UTC).replace(tzinfo=None) if getattr(d, "tzinfo", None) else d
            for d in array.flat
        ]
        return np.array(naive, "datetime64[us]").reshape(array.shape)
    if array.dtype.kind in "mM":
        return array
    array = as_array(value, name)
    if array.dtype == np.float32 and array.size and is_coarse(array):
        raise ValueError(f"{name} is float32, which is too coarse for its spacing. Use float64.")
    return array


def in_seconds(stamps: np.ndarray, name: str) -> np.ndarray:
    """Durations in seconds, and numbers as they are, in float64."""
    if stamps.dtype.kind != "m":
        return as_real(stamps, name)
    if np.datetime_data(stamps.dtype)[0] in "YM":
        raise ValueError(f"{name} is in months or years, which differ in length. Give numbers.")
    return np.asarray(stamps / _SECOND)


def read_duration(dt: Any, name: str = "dt") -> Any:
    """One positive float, which may be traced. A duration is taken in seconds."""
    if type(dt) is float and 0 < dt < np.inf:
        return dt
    traced = xla.is_traced(dt)
    value = as_real(dt, name) if traced else in_seconds(read_stamps(dt, name), name)
    if value.shape or not (traced or 0 < value < np.inf):
        hint = " For an array of times, use t=." if value.shape else ""
        raise ValueError(f"{name} must be one positive number, not {dt}.{hint}")
    return value if traced else float(value)


def read_times(t: Any, count: int) -> Any:
    """The rising times of `count` samples, which may be traced. Dates count from the first."""
    traced = xla.is_traced(t)
    stamps = as_real(t, "t") if traced else read_stamps(t, "t")
    if stamps.shape != (count,):
        raise ValueError(f"t has shape {stamps.shape}, but y has {count} samples.")
    if traced:
        return stamps
    elapsed = stamps - stamps[0] if stamps.dtype.kind == "M" else stamps
    times = as_finite(in_seconds(elapsed, "t"), "t").copy()
    if (back := np.diff(times) <= 0).any():
        i = int(np.argmax(back)) + 1
        raise ValueError(
            f"t must rise, but t[{i}] = {times[i]:.10g} follows {times[i - 1]:.10g}. "
            "Sort the rows, and drop or average those that repeat a time."
        )
    return times


def grid_of(times: np.ndarray) -> Grid | None:
    """The grid that `times` lie on but for jitter and gaps, or None if they are uneven."""
    elapsed, steps = times - times[0], np.diff(times)
    if not len(steps):
        return None
    if len(steps) > 1 and (even := _through(elapsed, np.arange(len(times)), steps)):
        return even
    # Where most rows are lacking, the least step is still a common one, and divides all the others.
    multiples = steps / steps.min()
    if np.allclose(multiples, np.rint(multiples), 0, 1e-6) and np.mean(multiples < 1.5) > 0.2:
        counts = np.rint(multiples).astype(int)
    else:
        typical = np.quantile(steps, 0.5, method="lower")
        typical = np.mean(steps[np.abs(steps / typical - 1) < 0.5])
        counts = np.rint(steps / typical).astype(int)
    if counts.min() < 1:
        return None
    return _through(elapsed, np.concatenate([[0], np.cumsum(counts)]), steps)


def _through(elapsed: np.ndarray, ticks: np.ndarray, steps: np.ndarray) -> Grid | None:
    """The grid with these ticks, if the times keep to it."""
    centred = ticks - ticks.mean()
    dt = float(centred @ elapsed / (centred @ centred))
    astray = np.abs(elapsed - elapsed.mean() - dt * centred).max() / dt
    counts = np.diff(ticks)
    uneven = np.abs(steps / dt - counts).max()
    if (astray > _JITTER or uneven > 2 * _JITTER) and uneven > _WANDER:
        return None
    return Grid(float(f"{dt:.13g}"), ticks)
