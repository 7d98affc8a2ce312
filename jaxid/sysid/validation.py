"""`compare`: how well models predict other data."""

import dataclasses
import numbers
from typing import Any

import numpy as np

from jaxid.base.options import counted
from jaxid.display.report import Report, Shown
from jaxid.estimation.result import Fit
from jaxid.models import running
from jaxid.models.data import Data, Records, read_records
from jaxid.models.innovations import Innovations
from jaxid.models.linear import LinearModel, read_horizon
from jaxid.models.state_space import StateSpace
from jaxid.sysid.study import Study


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(Shown):
    """Models' outputs beside the measured ones.

    With several models, each field but `data` has them along a first axis.

    Attributes:
        fit_percent: 100 (1 - ‖y - ŷ‖ / ‖y - mean y‖): a number, or one for each output.
        rmse: The root of the mean squared error, in the same shape.
        y: The model's output, in the shape of the data's. Records are joined end to end.
        horizon: How many samples ahead it was predicted, or None if it was simulated.
        initial: How it was started: "estimate"d from these data, or at "rest".
        skipped: The first samples, which are not scored, as their delayed input is unknown.
    """

    data: list[Data]
    names: tuple[str, ...]
    fit_percent: Any
    rmse: Any
    y: np.ndarray
    horizon: Any
    initial: Any
    skipped: Any

    def each(self, field: str) -> list[Any]:
        """A field's value for each model, however many there are."""
        value = getattr(self, field)
        return [value] if len(self.names) == 1 else list(value)

    def rules(self) -> list[str]:
        """For each model, how it was run."""
        return [
            ("simulated" if horizon is None else f"predicted {horizon} ahead")
            + (" from rest" if initial == "rest" else " from an estimated state")
            for horizon, initial in zip(self.each("horizon"), self.each("initial"), strict=True)
        ]

    def plot(self) -> Any:
        """Draw each output with the models' and their scores. Returns the figure."""
        from jaxid.display import system_plots

        return system_plots.plot_comparison(self)

    def _report(self) -> Report:
        table = [["", *[f"{name}, fit" for name in self.data[0].y_names], ""]]
        fields = self.names, self.each("fit_percent"), self.rules(), self.each("skipped")
        for name, scores, rule, skipped in zip(*fields, strict=True):
            late = f", scored after {counted(skipped, 'sample')}" * bool(skipped)
            table.append(
                [name, *[f"{score:.4g} %" for score in np.atleast_1d(scores)], rule + late]
            )
        return Report(
            f"Comparison on {counted(sum(map(len, self.data)), 'sample')}.", table, [], []
        )


def compare(
    data: Records, *models: Any, horizon: Any = "auto", initial: str = "auto"
) -> Comparison:
    """Score models on `data`, which should not be those that they were fitted to.

    Args:
        models: Fits or linear models, or one dict of them by name.
        horizon: How many samples ahead to predict, or None or inf to simulate. By default a model
            is simulated, as a poor one can still predict one step well. One that is unstable, has
            no input, or integrates under feedback is predicted one step ahead.
        initial: The state at the start: "estimate", "rest", or "auto", which is rest for a step
            test. The model's offset is never estimated again.

    >>> import jaxid
    >>> plant, u = jaxid.Polynomial(a=[-0.8], b=[0.5]), jaxid.prbs(100)
    >>> score = jaxid.compare(jaxid.Data(plant.simulate(u), u), plant)
    >>> round(score.fit_percent, 6), score.horizon, score.initial
    (100.0, None, 'estimate')
    """
    records = read_records(data)
    if len(models) > 1 and isinstance(models[-1], numbers.Real):  # as MATLAB takes the horizon
        models, horizon = models[:-1], models[-1]
    named = _named(models[0] if len(models) == 1 else models)
    if not named:
        raise TypeError("compare needs a model: compare(data, fit).")
    rows = [_scored(records, linear_model(model), horizon, initial) for model in named.values()]
    if len(rows) == 1:
        return Comparison(records, tuple(map(str, named)), *rows[0])
    percent, rmse, y, *rest = zip(*rows, strict=True)
    return Comparison(records, tuple(map(str, named)), *map(np.array, (percent, rmse, y)), *rest)


def _named(given: Any) -> dict[Any, Any]:
    """One model, or a list, a batch or a dict of them, by name."""
    given = given.model if isinstance(given, Fit) else given
    if isinstance(given, dict):
        return given
    if isinstance(given, list | tuple) and len(given) != 1:
        return {f"model {i + 1}": model for i, model in enumerate(given)}
    return {"model": given[0] if isinstance(given, list | tuple) else given}


def linear_model(model: Any) -> LinearModel:
    """The linear model in a fit, or the model itself."""
    model = model.model if isinstance(model, Fit) else model
    if isinstance(model, StateSpace):
        return Innovations.of(model)
    if not isinstance(model, LinearModel):
        raise TypeError(
            "The model must be linear: the fit of an estimator such as armax or procest, or its "
            f"model, not a {type(model).__name__}."
        )
    return model


def _fit_percent(y: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each output's fit in percent and its root mean squared error, where it was measured."""
    seen = ~np.isnan(y)
    counts = np.maximum(seen.sum(0), 1)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        error = np.sum((y - predicted) ** 2, axis=0, where=seen)
        spread = np.sum((y - np.sum(y, axis=0, where=seen) / counts) ** 2, axis=0, where=seen)
        percent = 100 * (1 - np.sqrt(error / spread))
    return np.where(np.isnan(error), -np.inf, percent), np.sqrt(error / counts)


def _scored(records: list[Data], model: LinearModel, horizon: Any, initial: str) -> tuple[Any, ...]:
    horizon = _default_horizon(records, model) if horizon == "auto" else read_horizon(horizon)
    runs = [model.forecast(record, horizon, initial) for record in records]
    measured = [
        np.where(np.arange(len(record))[:, None] < skip, np.nan, record.outputs)
        for record, (_, skip, _) in zip(records, runs, strict=True)
    ]
    predicted = np.concatenate([y for y, _, _ in runs])
    scores = _fit_percent(np.concatenate(measured), predicted)
    return (
        *[score.item() if model.outputs == 1 else score for score in scores],
        predicted.reshape(-1, *records[0].y.shape[1:]),
        horizon,
        "rest" if all(at_rest for _, _, at_rest in runs) else "estimate",
        sum(skip for _, skip, _ in runs),
    )


def _default_horizon(records: list[Data], model: LinearModel) -> int | None:
    """One step where a simulation would say nothing of the model."""
    if not model.inputs:
        return 1
    poles, span = model.poles().astype(complex), max(np.ptp(record.t) for record in records)
    rates = span * (poles if model.dt is None else np.log(poles + 1e-300) / model.dt)
    if rates.real.max(initial=0) > 0.1:
        return 1
    # Feedback hides an integrator's drift, which the smallest error lets loose in a simulation.
    integrates = np.any(np.abs(rates) < running.MOST_GROWTH)
    drifts = integrates and Study(records, "auto", model.dt is None).feedback
    return 1 if drifts else None
