"""Choosing among fits to the same data."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxid.base.options import read_choice
from jaxid.display.report import Report, Shown
from jaxid.estimation.inference import resampling
from jaxid.estimation.result import Fit

_SCORES = {"aic": "AIC", "aicc": "AICc", "bic": "BIC", "fpe": "FPE", "cv": "held-out RMS"}


@dataclasses.dataclass(frozen=True, repr=False)
class Ranking(Shown):
    """Scores of several fits, as `scores[label][criterion]`. Lower is better."""

    scores: dict[Any, dict[str, float]]

    def best(self, criterion: str = "aicc") -> Any:
        """The label of the best fit by "aic", "aicc", "bic", "fpe" or "cv"."""
        read_choice(criterion, "criterion", _SCORES)
        column = [row[criterion] for row in self.scores.values()]
        if np.isnan(column).any():
            raise ValueError(f"Not every fit has a score by {criterion!r}. Try 'cv'.")
        return list(self.scores)[int(np.argmin(column))]

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each fit."""
        import pandas as pd

        return pd.DataFrame.from_dict(self.scores, orient="index")

    def _report(self) -> Report:
        columns = {key: [row[key] for row in self.scores.values()] for key in _SCORES}
        shown = [key for key in _SCORES if not np.isnan(columns[key]).all()]
        table = [["fit", "parameters", *[_SCORES[key] for key in shown], "best by"]]
        for label, row in self.scores.items():
            wins = ", ".join(_SCORES[key] for key in shown if row[key] == np.nanmin(columns[key]))
            numbers = [f"{row[key]:.6g}" for key in ("parameters", *shown)]
            table.append([str(label), *numbers, wins])
        return Report("Lower is better.", table, [], [])


def compare_fits(
    fits: Mapping[Any, Fit] | Iterable[Fit], *, folds: int | None = 5, seed: int = 0
) -> Ranking:
    """Score fits to the same data by AIC, AICc, BIC, FPE and cross-validation.

    Args:
        fits: By label, or a list.
        folds: How many parts the samples are dealt into, each predicted by a fit to the rest.
            None skips cross-validation.
    """
    fits = dict(fits if isinstance(fits, Mapping) else enumerate(fits))
    if not fits or any(fit._task.members is not None for fit in fits.values()):
        raise ValueError("fits must hold at least one fit, and no batch.")
    first, *others = (fit._task.data() for fit in fits.values())
    if not all(np.array_equal(first, y, equal_nan=True) for y in others):
        raise ValueError("The fits have different data, so their scores cannot be compared.")

    def held_out(fit: Fit) -> float:
        if folds is None:
            return np.nan
        residuals = resampling.held_out_residuals(fit._task, fit._found, folds, seed)
        return float(np.sqrt(np.mean(np.abs(residuals[np.isfinite(fit.residuals)]) ** 2)))

    return Ranking(
        {
            label: {"parameters": len(fit.names)}
            | {key: float(getattr(fit, key)) for key in ("aic", "aicc", "bic", "fpe")}
            | {"cv": held_out(fit)}
            for label, fit in fits.items()
        }
    )
