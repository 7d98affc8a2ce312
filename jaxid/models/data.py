"""`Data`: one record of a system's outputs and inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxid.base.arrays import as_array, as_real, first_index, frozen
from jaxid.base.options import counted, read_choice
from jaxid.models import clock, conditioning
from jaxid.models.matrices import read_vector

Channels = str | int | Sequence[str | int] | None


class Data:
    """Outputs and inputs, sampled together. It is immutable. Several experiments are a list.

    Args:
        y, u: The outputs and the inputs: a vector, samples by channels, or a pandas object.
            NaN or a mask marks a missing value. A time series has no `u`.
        dt, t: The sampling interval, or the time of each sample. Dates and durations become
            seconds. With neither, the times are those of a pandas index of dates, durations or
            floats, and otherwise `dt` is 1. Rows that any rising index lacks are a gap.
        u0: The level of each input before the record, as for a step test that begins at the step.
        y_names, u_names: The channels' names, by default those of the pandas objects.
        hold: The input between samples: "zero" if it is held, "linear" if it is interpolated.

    Attributes:
        y, u: Float arrays in the shape that was given. `u` is None for a time series.
        outputs, inputs: The same as matrices, samples by channels.
        t: The time of each sample.
        dt: The interval, if the samples are even but for jitter. None with gaps or uneven times.

    >>> import jaxid
    >>> data = jaxid.Data([0.0, 0.4, 0.7, 0.8], [1, 1, 1, 1], dt=0.5, u0=0)
    >>> data[1:].t.tolist()
    [0.5, 1.0, 1.5]
    """

    y: np.ndarray
    u: np.ndarray | None
    t: np.ndarray
    u0: np.ndarray | None
    y_names: tuple[str, ...]
    u_names: tuple[str, ...]
    hold: str
    grid: clock.Grid | None

    def __init__(
        self,
        y: Any,
        u: Any = None,
        *,
        dt: Any = None,
        t: Any = None,
        u0: Any = None,
        y_names: str | Sequence[str] | None = None,
        u_names: str | Sequence[str] | None = None,
        hold: str = "zero",
    ) -> None:
        outputs = read_signals(y, "y")
        inputs = None if u is None else read_signals(u, "u")
        if inputs is not None and len(inputs) != len(outputs):
            raise ValueError(
                f"y has shape {outputs.shape} and u has {inputs.shape}, but they need the same "
                "number of samples, along the first axis."
            )
        if hasattr(y, "iloc") and hasattr(u, "iloc") and not y.index.equals(u.index):
            raise ValueError("y and u have different indexes. Align them, or pass their values.")
        if u0 is not None and inputs is None:
            raise ValueError("u0 is the input's level before the record, but there is no u.")
        times, grid = _read_clock(y, dt, t, len(outputs))
        vars(self).update(y=outputs, u=inputs, t=frozen(times), grid=grid, hold=read_hold(hold))
        count = self.inputs.shape[1]
        why = f"u has {counted(count, 'channel')}"
        vars(self).update(
            u0=None if u0 is None else frozen(read_vector(u0, "u0", count, why)),
            y_names=_read_names(y_names, y, "y", self.outputs.shape[1]),
            u_names=_read_names(u_names, u, "u", count),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Data is immutable, so {name!r} cannot be set.")

    @property
    def outputs(self) -> np.ndarray:
        return self.y.reshape(len(self), -1)

    @property
    def inputs(self) -> np.ndarray:
        return np.zeros((len(self), 0)) if self.u is None else self.u.reshape(len(self), -1)

    @property
    def dt(self) -> float | None:
        return self.grid.dt if self.grid and self.grid.ticks[-1] == len(self) - 1 else None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> "Data":
        """The samples in a slice or a mask, at their own times. What is left out is a gap."""
        if isinstance(rows, int | np.integer | str | tuple):
            raise TypeError("Index Data by a slice or a mask of samples. For channels, use select.")
        index = np.arange(len(self))[rows]
        if not len(index) or (np.diff(index) <= 0).any():
            raise ValueError("The selection must hold at least one sample, in order of time.")
        if self.grid:
            ticks = self.grid.ticks[index] - self.grid.ticks[index[0]]
            stride = max(int(np.gcd.reduce(ticks)), 1)
            grid: clock.Grid | None = clock.Grid(self.grid.dt * stride, ticks // stride)
        else:
            grid = clock.grid_of(self.t[index])
        return self._with(
            y=self.y[index],
            u=None if self.u is None else self.u[index],
            t=self.t[index],
            grid=grid,
            u0=None if index[0] else self.u0,
        )

    def select(self, y: Channels = None, u: Channels = None) -> "Data":
        """Some of the channels, by name or position. None keeps them all."""
        rows, columns = _positions(y, self.y_names, "y"), _positions(u, self.u_names, "u")
        inputs = self.u if u is None else self.inputs[:, columns]
        return self._with(
            y=self.y if y is None else self.outputs[:, rows],
            u=inputs if inputs is not None and inputs.size else None,
            u0=self.u0[np.ravel(columns)] if self.u0 is not None and np.size(columns) else None,
            y_names=tuple(self.y_names[i] for i in np.ravel(rows)),
            u_names=tuple(self.u_names[i] for i in np.ravel(columns)),
        )

    def detrend(self, kind: str = "constant") -> "Data":
        """The record less each channel's mean, or with "linear" less its straight line."""
        read_choice(kind, "kind", ("constant", "linear"))
        y, u = (conditioning.trend(self.t, s, kind) for s in (self.outputs, self.inputs))
        u0 = None if self.u0 is None else self.u0 - u[0]
        return self._with_signals(self.outputs - y, self.inputs - u, u0=u0)

    def bandpass(self, low: float | None, high: float | None, order: int = 4) -> "Data":
        """Every channel through one causal Butterworth filter, which leaves the dynamics intact.

        The edges are in radians per unit of time. None, or 0 for `low`, leaves that side open.
        """
        if self.dt is None:
            raise ValueError("Filtering needs even samples with no gap. Use resample(dt) first.")
        through = functools.partial(conditioning.bandpass, (low, high), order, self.dt)
        y, u = self.outputs, self.inputs
        # A high-pass filter remembers its start for long. Unless the record begins at rest, its
        # mean is a better guess at the past than its first sample.
        if low and self.u0 is None and conditioning.swings(u if u.size else y):
            y, u = (s - conditioning.trend(self.t, s, "constant") for s in (y, u))
            return self._with_signals(through(y, 0.0), through(u, 0.0))
        u0 = self.u0 if self.u0 is None or not low else 0 * self.u0
        return self._with_signals(through(y), through(u, self.u0), u0=u0)

    def resample(self, dt: Any) -> "Data":
        """The record at even times `dt` apart. What is missing, and any gap, comes out as NaN.

        Outputs are interpolated, after a filter against aliasing if `dt` is longer than before.
        A held input takes its mean over each new interval.
        """
        dt = clock.read_duration(dt)
        if len(self) < 2:
            raise ValueError("One sample cannot be resampled.")
        old = self.t - self.t[0]
        ticks = np.arange(int(old[-1] / dt + 1e-6) + 1)
        y = conditioning.interpolated(old, self.outputs, ticks * dt, dt)
        change = conditioning.averaged if self.hold == "zero" else conditioning.interpolated
        u = change(old, self.inputs, ticks * dt, dt)
        return self._with_signals(y, u, t=self.t[0] + ticks * dt, grid=clock.Grid(dt, ticks))

    def plot(self) -> Any:
        """Draw the outputs above the inputs. Returns the figure."""
        from jaxid.display import system_plots

        return system_plots.plot_data(self)

    def to_pandas(self) -> Any:
        """A DataFrame of the outputs and the inputs, indexed by time."""
        import pandas as pd

        table, names = np.hstack([self.outputs, self.inputs]), [*self.y_names, *self.u_names]
        return pd.DataFrame(table, pd.Index(self.t, name="t"), names)

    def __repr__(self) -> str:
        timing = f"dt = {self.grid.dt:.6g}" if self.grid else "uneven times"
        missing = int(np.isnan(self.y).sum())
        parts = [
            f"Data: {counted(len(self), 'sample')}, {timing}",
            ", with gaps" * bool(self.grid and self.dt is None),
            f"; outputs {', '.join(self.y_names)}",
            f" ({missing} missing)" * bool(missing),
            f"; inputs {', '.join(self.u_names)}" * bool(self.u_names),
        ]
        return "".join(parts)

    def _with(self, **changes: Any) -> "Data":
        data = object.__new__(Data)
        vars(data).update(vars(self) | {name: frozen(value) for name, value in changes.items()})
        return data

    def _with_signals(self, y: np.ndarray, u: np.ndarray, **changes: Any) -> "Data":
        inputs = None if self.u is None else u.reshape(-1, *self.u.shape[1:])
        return self._with(y=y.reshape(-1, *self.y.shape[1:]), u=inputs, **changes)


Records = Data | list[Data]


def read_records(data: Any) -> list[Data]:
    """One `Data` or a list of them, as a list whose members have the same channels."""
    records = list(data) if isinstance(data, list | tuple) else [data]
    if not records or not all(isinstance(record, Data) for record in records):
        raise TypeError("data must be a jaxid.Data(y, u, dt=...), or a list of them.")
    first = records[0]
    for i, record in enumerate(records):
        for mine, theirs in ((record.y_names, first.y_names), (record.u_names, first.u_names)):
            if len(mine) != len(theirs) or (mine != theirs and set(mine) == set(theirs)):
                raise ValueError(
                    f"data[{i}] has the channels {list(mine)}, but data[0] has {list(theirs)}."
                )
    return records


def read_signals(value: Any, name: str) -> np.ndarray:
    """A vector, or samples by channels, as a frozen copy in float64."""
    array = as_real(as_array(value, name), name)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{name} must be a vector, or samples by channels, not {array.shape}.")
    array = np.array(array, order="C")
    if np.isinf(array).any():
        raise ValueError(
            f"{name}{first_index(np.isinf(array))} is infinite. Mark a missing value with NaN."
        )
    return frozen(array)


def has_times(value: Any) -> bool:
    """Whether `value` is a pandas object whose index holds dates, durations or floats."""
    return hasattr(value, "iloc") and value.index.dtype.kind in "mMf"


def read_hold(hold: str) -> str:
    """Read the `hold` option."""
    return read_choice(hold, "hold", ("zero", "linear"))


def _read_clock(y: Any, dt: Any, t: Any, count: int) -> tuple[np.ndarray, clock.Grid | None]:
    if dt is not None and t is not None:
        raise ValueError("Give dt or t, not both.")
    index = y.index if hasattr(y, "iloc") else None
    if t is None and has_times(y):
        t = index
    if t is None:
        found = _row_numbers(index)
    else:
        times = clock.read_times(t, count)
        found = clock.grid_of(times)
        if dt is None:
            return times, found
    # `dt` sets the unit, and the index still shows where samples are lacking.
    interval = clock.read_duration(1.0 if dt is None else dt)
    grid = clock.Grid(interval, found.ticks if found else np.arange(count))
    return grid.dt * grid.ticks, grid


def _row_numbers(index: Any) -> clock.Grid | None:
    """The grid of a rising index of integers or periods, which shows the rows that were dropped."""
    if index is None or not (index.dtype.kind in "iu" or hasattr(index, "to_timestamp")):
        return None
    numbers = np.asarray(index.astype("int64"))
    return clock.grid_of(1.0 * (numbers - numbers[0])) if (np.diff(numbers) > 0).all() else None


def _read_names(names: Any, source: Any, stem: str, count: int) -> tuple[str, ...]:
    if names is None and hasattr(source, "iloc"):
        names = getattr(source, "columns", None) if source.ndim == 2 else source.name
    if names is None:
        return (stem,) if count == 1 else tuple(f"{stem}{i + 1}" for i in range(count))
    names = tuple(map(str, [names] if np.ndim(names) == 0 else names))
    if len(names) != count:
        raise ValueError(f"{stem} has {counted(count, 'channel')}, but {len(names)} names.")
    return names


def _positions(chosen: Channels, names: tuple[str, ...], what: str) -> Any:
    if chosen is None:
        return list(range(len(names)))
    if not isinstance(chosen, str | int | np.integer):
        return [_positions(one, names, what) for one in chosen]
    if chosen not in names and chosen not in range(len(names)):
        raise ValueError(f"{what} has no channel {chosen!r}. Its channels are {list(names)}.")
    return names.index(chosen) if isinstance(chosen, str) else chosen
