"""What a fit is plotted against, and its curve and bands along that axis."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxid.base.arrays import as_array, as_float
from jaxid.criteria.likelihood import LogLikelihood

if TYPE_CHECKING:
    from jaxid.estimation.result import Fit

MOST_POINTS = 20_000
_CURVE_POINTS = 400


class Axis(NamedTuple):
    """The horizontal place of each sample."""

    position: np.ndarray
    label: str
    order: np.ndarray  # in which a line joins the samples; -1 lifts the pen
    smooth: bool = False  # whether the model may be asked for points between the samples

    @classmethod
    def rising(cls, position: np.ndarray, label: str, smooth: bool = False) -> "Axis":
        every = max(len(position) // MOST_POINTS, 1)
        return cls(position, label, np.argsort(position)[::every], smooth)

    @property
    def log_from(self) -> float | None:
        """The least positive position, if the samples are spread over decades, as doses are."""
        levels = np.unique(self.position[self.position > 0])
        if len(levels) < 5 or np.any(self.position < 0) or self.label in ("sample", "prediction"):
            return None
        return levels[0] if 20 * np.median(levels) < levels[-1] > 100 * levels[0] else None


class Curve(NamedTuple):
    """The fit as a line, with NaN where it breaks."""

    along: np.ndarray
    centre: np.ndarray
    bands: dict[str, list[np.ndarray]]


def choose_axis(fit: "Fit", x: Any, length: int) -> Axis:
    """The given `x`, or else the first variable of the model's.

    Where other variables would make the line zigzag, each sweep of the first gets a line of its
    own. Failing that, the data are set against the prediction.
    """
    model, inputs = fit._task.model, fit._task.x
    arrays = inputs.cast(float)
    if x is not None:
        axis = Axis.rising(as_float(as_array(x, "x")), "x")
        if axis.position.shape != (length,):
            raise ValueError(f"x must have one value for each of the {length} samples.")
    elif hasattr(model, "positions"):
        return Axis.rising(np.asarray(model.positions(inputs.tree.build(arrays))), "time", True)
    else:
        pairs = zip(inputs.tree.paths("x"), arrays, strict=True)
        vectors = (
            Axis.rising(array, path.removeprefix("x."), True)
            for path, array in pairs
            if array.shape == (length,) and array.dtype.kind == "f"
        )
        axis = next(vectors, Axis.rising(np.arange(length), "sample"))

    variables = sum(array.size // length for array in arrays if length in array.shape)
    fitted = np.real(fit.predict()).reshape(length, -1)
    if variables < 2 or not _zigzags(fitted[axis.order, 0]):
        return axis
    steps = np.diff(axis.position)
    starts = 1 + np.flatnonzero(steps * np.nanmedian(steps) < 0)
    if 0 < len(starts) < length / 3 and length <= MOST_POINTS:
        return Axis(axis.position, axis.label, np.insert(np.arange(length), starts, -1))
    lone = x is None and fitted.shape[1] == 1 and not np.iscomplexobj(fit.residuals)
    return Axis.rising(fitted[:, 0], "prediction") if lone else axis


def trace_curve(fit: "Fit", axis: Axis, level: float) -> Curve:
    """The fit and its bands along the axis."""
    task, position, order = fit._task, axis.position, axis.order
    at: Any = ...
    if axis.smooth and len(position) < _CURVE_POINTS and (finer := _finer(fit, axis)):
        at, position = finer
        order = np.arange(len(position))
    kinds = ["confidence"] * (fit._found.cov is not None)
    even = np.ptp(task.noise.variance(task.shape)) == 0
    if kinds and even and not isinstance(task.criterion, LogLikelihood):
        kinds.append("prediction")

    def joined(array: np.ndarray) -> np.ndarray:
        return np.where(order < 0, np.nan, np.atleast_1d(array)[order].T).T

    bands = {kind: [*map(joined, fit.band(at, kind, level))] for kind in kinds}
    return Curve(joined(position), joined(fit.predict(at)), bands)


def _zigzags(values: np.ndarray) -> bool:
    turns = np.diff(np.sign(np.diff(values))) != 0
    return len(values) > 6 and turns.mean() > 0.3


def _finer(fit: "Fit", axis: Axis) -> tuple[Any, np.ndarray] | None:
    """An `x` with more samples and their positions, if the model gives the same curve on it."""
    model, inputs, position = fit._task.model, fit._task.x, axis.position
    known = np.isfinite(position)
    low, high = position[known].min(), position[known].max()
    grid = np.union1d(np.linspace(low, high, _CURVE_POINTS), position[known])
    if least := axis.log_from:
        grid = np.union1d(grid, np.geomspace(least, high, _CURVE_POINTS)[1:-1])
    if hasattr(model, "prepare"):
        return (model.at_times(inputs.build(), grid), grid) if hasattr(model, "at_times") else None
    arrays = inputs.cast(float)
    which = [i for i, array in enumerate(arrays) if array.shape[:1] == position.shape]
    if len(which) != 1 or not np.array_equal(arrays[which[0]], position, equal_nan=True):
        return None
    arrays[which[0]] = grid
    x = inputs.tree.build(arrays)
    try:
        curve = fit.predict(x)[np.searchsorted(grid, position[known])]
    except (TypeError, ValueError, IndexError):  # the model is tied to the length of its x
        return None
    fitted = fit.predict()[known]
    same = np.allclose(curve, fitted, rtol=0, atol=1e-5 * np.nanmax(np.abs(fitted)), equal_nan=True)
    return (x, grid) if same else None
