"""Reading and checking the record that a filter is given."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_finite, as_real, first_index
from jaxid.base.options import counted
from jaxid.filters.kalman import Sample
from jaxid.models import clock
from jaxid.models.data import Data
from jaxid.models.state_space import StateSpace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Record:
    """The data of a linear model. "y" and "u" may have an axis of series before the samples."""

    samples: Sample  # with "t" if a continuous model must be sampled at each step
    interval: Any  # of a continuous model that can be sampled once
    u0: Any
    vector: bool = dataclasses.field(metadata={"static": True})  # whether y came as one

    @property
    def series(self) -> Sample:
        """The arrays that have an axis of series."""
        return {name: array for name, array in self.samples.items() if array.ndim == 3}

    def having(self, samples: Sample) -> "Record":
        """The record with some of its arrays replaced."""
        return dataclasses.replace(self, samples=self.samples | samples)

    def with_matrices(self, model: StateSpace) -> Sample:
        """The samples, and the matrices that vary."""
        return self.samples | {name: getattr(model, name) for name in model.varying}


def read_model(model: Any) -> StateSpace:
    """A linear model in float64, which one that a transform or an optimiser built need not be."""
    if not isinstance(model, StateSpace):
        raise TypeError(
            f"The model must be a StateSpace, not {type(model).__name__}. For a model from ode or "
            "discrete, use extended_filter or unscented_filter."
        )
    return jax.tree.map(lambda a: a if type(a) is float else as_real(a, "model"), model)


def read_record(model: StateSpace, y: Any, u: Any, t: Any) -> tuple[StateSpace, Record, Any]:
    """The model with the data's hold, the record, and the times that were given, if any."""
    model, u0 = read_model(model), None
    if isinstance(y, Data):
        if u is not None or t is not None:
            raise ValueError("y is a Data, which holds u and t already.")
        if y.hold == "linear" and model.dt is None:
            model = model.replace(hold="linear")
        y, u, t, u0 = y.y, y.u, y.t, y.u0
    y = as_real(y, "y")
    vector, y = y.ndim == 1, read_outputs(y, model.outputs, "C has")
    count = y.shape[-2]
    if wrong := {name: length for name, length in model.varying.items() if length != count}:
        name, length = wrong.popitem()
        raise ValueError(f"{name} varies over {length} samples, but y has {count}.")
    samples, interval = {"y": y, "u": read_inputs(u, model.inputs, y.shape[:-1])}, None
    t = None if t is None else clock.read_times(t, count)
    if model.dt is not None:
        _check_interval(t, model.dt)
    elif t is None:
        raise ValueError("The model is continuous, so give t=, the time of each sample.")
    elif (interval := _even_interval(t)) is None or model.varying.keys() & set("ABQ"):
        samples["t"], interval = t - t[0], None
    return model, Record(samples, interval, u0, vector), t


def read_outputs(y: Any, outputs: int, whose: str) -> Any:
    """Samples by outputs, or series by samples by outputs."""
    given = y = as_real(y, "y")
    y = y[:, None] if y.ndim == 1 and outputs == 1 else y
    if y.ndim not in (2, 3) or y.shape[-1] != outputs or not y.size:
        raise ValueError(
            f"y has shape {given.shape}, but {whose} {counted(outputs, 'output')}, so it must have "
            f"shape (samples, {outputs}), or (series, samples, {outputs}) for several series."
        )
    check_not_infinite(given, "y")
    return y


def read_inputs(u: Any, inputs: int, lead: tuple[int, ...]) -> Any:
    """Samples by inputs. For several series it may have their axis too."""
    if u is None:
        if inputs:
            raise ValueError(f"B has {counted(inputs, 'input')}, so u is required.")
        return np.zeros((lead[-1], 0))
    given = u = as_finite(u, "u")
    u = u[:, None] if u.ndim == 1 else u
    if u.shape not in ((*lead, inputs), (lead[-1], inputs)):
        raise ValueError(
            f"u has shape {given.shape}, but y has {lead[-1]} samples and B has "
            f"{counted(inputs, 'input')}, so it must have shape ({lead[-1]}, {inputs})."
        )
    return u


def check_not_infinite(values: Any, name: str) -> None:
    """Raise for an infinity among concrete data, where NaN is allowed."""
    if isinstance(values, np.ndarray) and (endless := np.isinf(values)).any():
        raise ValueError(
            f"{name}{first_index(endless)} is infinite. Mark a missing value with NaN."
        )


def _even_interval(t: Any) -> float | None:
    """The interval of times that are even but for rounding."""
    if not isinstance(t, np.ndarray):
        return None
    if len(t) == 1:
        return 0.0
    even = np.ptp(np.diff(t)) <= 4 * np.spacing(np.abs(t).max())
    return float(t[-1] - t[0]) / (len(t) - 1) if even else None


def _check_interval(t: Any, dt: Any) -> None:
    if not isinstance(t, np.ndarray) or len(t) == 1:
        return
    grid = clock.grid_of(t)
    if grid is None or grid.ticks[-1] != len(t) - 1:
        raise ValueError(
            "The model is discrete, but the times are uneven or have gaps. Give every sample a "
            "row, with NaN in y where it is missing, or make the model continuous with dt=None."
        )
    if not xla.is_traced(dt) and abs(grid.dt / dt - 1) > 0.02:
        raise ValueError(f"The model has dt = {dt:g}, but the samples are {grid.dt:g} apart.")
