"""Whether a filter's innovations behave as its model says that they should."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxid.base.options import read_level
from jaxid.display.report import Report, Shown
from jaxid.uncertainty.residuals import autocorrelation

_LAGS = 25


class Test(NamedTuple):
    """A statistic of one output's normalized innovations, and its p-value."""

    value: float
    p: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Consistency(Shown):
    """Three tests for each output. It is true if all pass, which a right model does at `level`.

    Attributes:
        mean, variance: The mean, which should be 0, and the mean square, which should be 1.
        whiteness: Ljung and Box's statistic of the autocorrelations.
        correlations: Those, lags by outputs, from lag 1.
    """

    mean: tuple[Test, ...]
    variance: tuple[Test, ...]
    whiteness: tuple[Test, ...]
    correlations: np.ndarray
    normalized: np.ndarray
    level: float

    @property
    def faults(self) -> list[str]:
        """Each test that failed, in words."""
        least, found = (1 - self.level) / (3 * len(self.mean)), []
        for i, tests in enumerate(zip(self.mean, self.variance, self.whiteness, strict=True)):
            size = "small" if tests[1].value > 1 else "large"
            words = (
                f"the mean is {tests[0].value:.3g}, not 0, so an offset or an input is lacking",
                f"the mean square is {tests[1].value:.3g}, not 1, so Q or R is too {size}",
                "they are correlated in time, so the dynamics, or Q beside R, is wrong",
            )
            found += [
                f"output {i}: {text} (p = {test.p:.2g})"
                for text, test in zip(words, tests, strict=True)
                if test.p < least
            ]
        return found

    def __bool__(self) -> bool:
        return not self.faults

    def _report(self) -> Report:
        verdict = "contradict" if self.faults else "are consistent with"
        headline = f"The innovations {verdict} the model, at the {100 * self.level:g} % level."
        table = [["output", "mean", "p", "mean square", "p", "Ljung-Box", "p"]] + [
            [str(i), *(f"{number:.3g}" for test in tests for number in test)]
            for i, tests in enumerate(zip(self.mean, self.variance, self.whiteness, strict=True))
        ]
        return Report(headline, table, [], self.faults)

    def plot(self) -> Any:
        """Draw the normalized innovations and their autocorrelation. Returns the figure."""
        from jaxid.display import filter_plots

        title = self._report().headline
        return filter_plots.plot_innovations(self.normalized, self.correlations, self.level, title)


def check_consistency(normalized: Any, level: float) -> Consistency:
    """Test the normalized innovations of one series."""
    from scipy.special import chdtr, chdtrc

    normalized = np.asarray(normalized, float).reshape(len(normalized), -1)
    seen = ~np.isnan(normalized)
    values, counts = np.where(seen, normalized, 0), seen.sum(0)
    if counts.min() < 8:
        raise ValueError(f"Output {counts.argmin()} has only {counts.min()} innovations to test.")
    sums, squares = values.sum(0), (values**2).sum(0)
    lags = min(_LAGS, counts.min() // 4)
    correlations = np.column_stack([autocorrelation(column, lags) for column in normalized.T])
    # Gaps leave fewer pairs at each lag than Ljung and Box count, so they are counted here.
    pairs = np.array([(seen[lag:] & seen[:-lag]).sum(0) for lag in range(1, lags + 1)])
    statistic = counts * (counts + 2) * (correlations**2 / np.maximum(pairs, 1)).sum(0)
    tails = 2 * np.minimum(chdtr(counts, squares), chdtrc(counts, squares))
    return Consistency(
        tuple(map(Test, sums / counts, chdtrc(1, sums**2 / counts))),
        tuple(map(Test, squares / counts, tails)),
        tuple(map(Test, statistic, chdtrc(np.maximum((pairs > 0).sum(0), 1), statistic))),
        correlations,
        normalized,
        read_level(level),
    )
