"""What a model's prediction errors still hold of their own past, and of the input."""

import dataclasses
from typing import Any

import numpy as np

from jaxid.base.options import read_count, read_level
from jaxid.display.report import Report, Shown
from jaxid.models.data import Data, Records, read_records
from jaxid.models.linear import LinearModel
from jaxid.regression.regressors import lagged
from jaxid.sysid import regression
from jaxid.sysid.validation import linear_model
from jaxid.uncertainty.residuals import autocorrelation, whiteness

_ROUNDING = 1e-12  # of an output: errors under this are none


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ResidualTests(Shown):
    """Correlations of the one-step prediction errors. It is true if both tests pass.

    Attributes:
        autocorrelation: Lags 1 to `lags`, by outputs.
        cross_correlation: Of e(t) with u(t - lag): lags -`lags` to `lags`, by outputs by inputs.
        auto_band, cross_band: The size that each correlation stays under at the stated level.
        whiteness, independence: For each output, and each output and input, the chance of
            correlations as large as these in all. The latter looks at past inputs alone, since
            feedback correlates the errors with later ones.
    """

    y_names: tuple[str, ...]
    u_names: tuple[str, ...]
    lags: int
    level: float
    autocorrelation: np.ndarray
    cross_correlation: np.ndarray
    auto_band: np.ndarray
    cross_band: np.ndarray
    whiteness: np.ndarray
    independence: np.ndarray

    @property
    def white(self) -> bool:
        """Whether the errors pass as white. If not, the noise model is lacking."""
        return self._passes(self.whiteness)

    @property
    def independent(self) -> bool:
        """Whether they pass as independent of past inputs. If not, the dynamics are lacking."""
        return self._passes(self.independence)

    def __bool__(self) -> bool:
        return self.white and self.independent

    def plot(self) -> Any:
        """Draw the correlations in their bands. Returns the figure."""
        from jaxid.display import system_plots

        return system_plots.plot_residual_tests(self)

    def _report(self) -> Report:
        table = [["output", "chance", "verdict"]]
        for i, output in enumerate(self.y_names):
            tests = [("white", self.whiteness[i], self.whiteness.size)] + [
                (f"independent of {name}", self.independence[i, j], self.independence.size)
                for j, name in enumerate(self.u_names)
            ]
            for text, chance, count in tests:
                table.append(
                    [output, f"{chance:.2g}", "not " * int(chance * count < 1 - self.level) + text]
                )
        verdict = "pass" if self else "fail"
        return Report(
            f"The residuals {verdict} over {self.lags} lags, at {100 * self.level:g} %.",
            table,
            [],
            [],
        )

    def _passes(self, chances: np.ndarray) -> bool:
        return bool(np.all(chances * chances.size >= 1 - self.level))


def residual_tests(
    data: Records, model: Any, *, lags: int = 25, level: float = 0.99
) -> ResidualTests:
    """Test whether a model's prediction errors are white, and independent of the input."""
    from scipy.special import ndtri

    records, system = read_records(data), linear_model(model)
    level = read_level(level)
    lags = read_count(lags, "lags")
    if 2 * lags >= (longest := max(map(len, records))):
        raise ValueError(f"lags is {lags}, but must be under half the record's {longest} samples.")
    errors, inputs = (_joined(records, table, lags) for table in _errors(records, system))
    counts = np.sum(~np.isnan(errors), axis=1)
    errors, inputs = (np.nan_to_num(s - np.nanmean(s, 1, keepdims=True)) for s in (errors, inputs))
    auto = np.array([autocorrelation(e, lags) for e in errors]).T
    cross = np.zeros((2 * lags + 1, len(errors), len(inputs)))
    spread, chances = np.ones((2, len(errors), len(inputs)))
    for i, j in np.ndindex(spread.shape):
        e, u = errors[i], inputs[j]
        cross[:, i, j] = _correlation(e, u, lags)
        spread[i, j] = max(_correlation(e, e, lags) @ _correlation(u, u, lags), 1e-12)  # Bartlett's
        chances[i, j] = _independence(e, u, lags, counts[i])
    quantile = ndtri((1 + level) / 2)
    return ResidualTests(
        records[0].y_names,
        records[0].u_names,
        lags,
        level,
        auto,
        cross,
        quantile / np.sqrt(counts),
        quantile * np.sqrt(spread / counts[:, None]),
        np.array([whiteness(*pair)[-1] for pair in zip(auto.T, counts, strict=True)]),
        chances,
    )


def _errors(records: list[Data], model: LinearModel) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The prediction errors and the inputs of each record."""
    errors = []
    for record in records:
        predicted, skip, _ = model.forecast(record, 1, "auto")
        error, size = record.outputs - predicted, np.fmax.reduce(np.abs(record.outputs))
        errors.append(error * (np.fmax.reduce(np.abs(error[skip:])) > _ROUNDING * size))
        errors[-1][:skip] = np.nan
    return errors, [record.inputs for record in records]


def _joined(records: list[Data], tables: list[np.ndarray], apart: int) -> np.ndarray:
    """Channels by samples, with NaN in the gaps and between the records."""
    rows = []
    for record, table in zip(records, tables, strict=True):
        ticks = record.grid.ticks if record.grid else np.arange(len(record))
        rows.append(np.full((ticks[-1] + 1 + apart, table.shape[1]), np.nan))
        rows[-1][ticks] = table
    return np.concatenate(rows).T


def _correlation(first: np.ndarray, second: np.ndarray, lags: int) -> np.ndarray:
    """Of `first` with `second` delayed by each of -`lags` to `lags`."""
    products = np.correlate(np.pad(first, lags), second, "valid")
    return products / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-300)


def _independence(e: np.ndarray, u: np.ndarray, lags: int, count: int) -> float:
    """The chance that past inputs explain so much of errors that are independent of them."""
    from scipy.special import chdtrc

    # Whitening both keeps the regression's test valid for errors that are coloured.
    polynomial = regression.whitener([e])[0]
    e, u = (regression.through(polynomial, regression.ONE, s) for s in (e, u))
    inner = regression.gram([[lagged(u, 1, lags), e[None]]])
    explained = regression.solved(inner)[:, 0] @ inner[:-1, -1]
    return chdtrc(lags, count * explained / (inner[-1, -1] + 1e-300))
