"""A `Data` laid on an even grid for a predictor, with what can be said of the time before it."""

from typing import NamedTuple

import numpy as np

from jaxid.base.options import read_choice
from jaxid.models.conditioning import filled, swings
from jaxid.models.data import Data
from jaxid.models.predictor import Track

_FINER = 16  # grid points to a typical step of uneven times
_SHORTEST = 1024  # rows. On fewer a fit would be little faster
_CLEAR = 4  # standard errors
_MOST_PADDING = 100  # grid points to a sample


class Gridded(NamedTuple):
    """One experiment, with a row for each point of the grid."""

    y: np.ndarray  # NaN where nothing was measured
    u: np.ndarray  # with a guess wherever it was lost
    doubt: np.ndarray | None  # the variance of those guesses, if there are any
    ticks: np.ndarray  # the row of each sample
    before: np.ndarray  # the input's earlier level
    knows_past: bool  # whether that level is more than a guess
    at_rest: bool  # whether the system starts in balance with it

    @property
    def complete(self) -> bool:
        """Whether every output was measured at every point."""
        return not np.isnan(self.y.sum())

    def unknown(self, lag: int) -> int:
        """How many of the first rows would need unknown inputs, to look `lag` rows back."""
        return 0 if self.knows_past else int(min(lag, len(self.y) // 2))

    def track(
        self,
        levels: tuple[np.ndarray, np.ndarray],
        skip: int,
        length: int,
        free: tuple[bool, bool, bool],
        variances: np.ndarray,
        filtered: bool,
        unstable: bool = False,
    ) -> Track:
        """The record from row `skip` on, about the `levels` of y and u, padded to `length`.

        It is `filtered` by Kalman's rule if anything is lost, or the predictor is `unstable`.
        """
        y, seen = np.zeros((2, length, self.y.shape[1]))
        kept = self.y[skip:] - levels[0]
        seen[: len(kept)] = known = ~np.isnan(kept)
        np.copyto(y[: len(kept)], kept, where=known)
        u = np.empty((length + 1, self.u.shape[1]))
        u[0], u[1 : len(self.u) + 1], u[len(self.u) + 1 :] = self.before, self.u, self.u[-1]
        doubt = np.zeros_like(u) if filtered or unstable else None
        if doubt is not None and self.doubt is not None:
            doubt[1 : len(self.u) + 1] = self.doubt
        first, vague = np.array(skip + 1), np.array(unstable * variances.max())
        return Track(y, seen, u - levels[1], doubt, first, np.array(free), variances, vague)


def shared_length(count: int) -> int:
    """The length to which records of about this size are padded, to share compiled code."""
    step = min(max(1 << (count - 1).bit_length() >> 3, 1), 4 * _SHORTEST)
    return max(-(-count // step) * step, _SHORTEST)


def common_interval(records: list[Data], continuous: bool) -> float:
    """The interval of one grid for all the records. A continuous model can take uneven times."""
    grids = [record.grid for record in records]
    intervals = [grid.dt for grid in grids if grid]
    if len(intervals) == len(grids) and max(intervals) < 1.01 * min(intervals):
        return float(np.mean(intervals)) if len(set(intervals)) > 1 else intervals[0]
    if any(len(record) < 2 for record in records):
        raise ValueError("The record is too short: it has one sample.")
    if continuous:
        steps = [r.grid.dt if r.grid else np.median(np.diff(r.t)) for r in records]
        finest = min(np.diff(record.t).min() for record in records)
        return float(min(min(steps) / _FINER, max(0.99 * finest, min(steps) / (4 * _FINER))))
    cause = "The records differ in dt" if all(grids) else "The times are uneven"
    raise ValueError(
        f"{cause}, but a discrete model needs one even interval. "
        "Use data.resample(dt), or a continuous model: procest or tfest."
    )


def on_grid(data: Data, dt: float, initial: str) -> Gridded:
    """`data` on a grid of interval `dt`. `initial` is the rule for the state at its start."""
    read_choice(initial, "initial", ("auto", "estimate", "rest"))
    own = data.grid is not None and abs(data.grid.dt / dt - 1) < 0.01
    ticks = data.grid.ticks if data.grid and own else np.rint((data.t - data.t[0]) / dt).astype(int)
    if ticks[-1] > _MOST_PADDING * len(ticks):
        raise ValueError(
            f"The record's {len(ticks)} samples span {ticks[-1]} intervals. "
            "Split it at its gaps, and pass the parts as a list."
        )
    y, u = data.outputs, data.inputs
    for name, column in zip(data.u_names, u.T, strict=True):
        if np.isnan(column[0]) and np.isnan(column).all():
            raise ValueError(f"The input {name!r} holds no value.")
    if ticks[-1] != len(ticks) - 1 or not own:
        y, u = (_spread(signals, ticks) for signals in (y, u))
    doubt = None
    if np.isnan(u.sum()):
        lost = np.isnan(u if own else data.inputs[_latest(ticks)])
        u = bridged(u, data.hold)
        doubt = _doubt(u, lost) if lost.any() else None
    before = u[0] if data.u0 is None else data.u0
    quiet = _quiet_start(u, before)
    if initial != "auto":
        at_rest = initial == "rest"
    elif quiet is not None:
        # More steps than a pulse has leave enough to estimate the state from, which is safer.
        at_rest = _steps(u, before) <= 2 and all(_is_level(column, quiet) for column in y.T)
    else:
        at_rest = data.u0 is not None and any(map(_is_sine, u.T))
    knows_past = at_rest or quiet is not None or data.u0 is not None
    return Gridded(y, u, doubt, ticks, before, knows_past, at_rest)


def _latest(ticks: np.ndarray) -> np.ndarray:
    """For each point of the grid, the last sample up to it."""
    return np.searchsorted(ticks, np.arange(ticks[-1] + 1), "right") - 1


def _spread(signals: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    table = np.full((ticks[-1] + 1, signals.shape[1]), np.nan)
    table[ticks] = signals
    return table


def bridged(u: np.ndarray, hold: str) -> np.ndarray:
    """`u` carried across its NaN as it is between samples."""
    rows = np.arange(len(u))
    if hold == "linear":
        return filled(rows, u)
    known = ~np.isnan(u)
    latest = np.maximum.accumulate(np.where(known, rows[:, None], known.argmax(0)), axis=0)
    return np.take_along_axis(u, latest, axis=0)


def _doubt(u: np.ndarray, lost: np.ndarray) -> np.ndarray | None:
    """The variance of a guessed input: that of a random walk, up to that of the input itself."""
    rows = np.arange(len(u))[:, None]
    since = rows - np.maximum.accumulate(np.where(lost, -1, rows), axis=0)
    pace = np.sum(np.diff(u, axis=0) ** 2, axis=0) / np.maximum((~lost).sum(0), 1)
    doubt = np.minimum(pace * since**2, 2 * np.var(u, axis=0))
    return doubt if doubt.any() else None


def _quiet_start(u: np.ndarray, before: np.ndarray) -> int | None:
    """If the input is a step, a pulse or a staircase, the number of samples before it begins."""
    quiet, paths = len(u), np.vstack([before, u])
    if swings(paths):
        return None
    for path in paths.T:
        if (size := np.ptp(path)) == 0:
            continue
        jumps = np.abs(np.diff(path)) > 0.19 * size
        first = int(np.argmax(jumps))
        if not jumps[first] or np.std(path[: first + 1]) > 0.05 * size:
            return None
        quiet = min(quiet, first)
    return quiet if quiet < len(u) else None


def _steps(u: np.ndarray, before: np.ndarray) -> int:
    """The greatest number of steps in any input. One may take several samples."""
    path = np.vstack([before, before, u])
    moves = np.abs(np.diff(path, axis=0)) > 0.15 * np.ptp(path, axis=0)
    return int(np.sum(moves[1:] & ~moves[:-1], axis=0).max())


def _is_sine(u: np.ndarray) -> bool:
    """Whether an input is about one sine, which shows the dynamics only by how it begins."""
    power = np.sort(np.abs(np.fft.rfft((u - u.mean()) * np.hanning(len(u)))) ** 2)
    return bool(power[-5:].sum() > 0.99 * power.sum()) and len(u) > 20


def _is_level(y: np.ndarray, count: int) -> bool:
    """Whether the first samples of an output show no trend, and no swing that matters."""
    rows = np.flatnonzero(~np.isnan(y[:count]))
    if len(rows) <= 3 or np.ptp(early := y[rows]) == 0:
        return True
    explained = np.corrcoef(rows, early)[0, 1] ** 2
    if explained * (len(rows) - 2) > _CLEAR**2 * (1 - explained):
        return False
    smooth = np.var(early) - np.mean(np.diff(early) ** 2) / 2  # what white noise does not explain
    return bool(smooth < max(3 * np.var(early) / len(rows) ** 0.5, 1e-5 * np.nanvar(y)))
