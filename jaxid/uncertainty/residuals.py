"""Tests of what the errors assume: that residuals are independent, Gaussian and of one spread."""

import numpy as np

MEANINGS = {
    "runs": "their signs come in runs: the model misses a trend",
    "autocorrelation": "neighbours are correlated: the errors are too small",
    "normality": "they are not Gaussian: try a robust loss",
    "constant variance": "their spread follows the prediction: try noise='combined'",
}
_LEAST = 8


def p_values(residuals: np.ndarray, fitted: np.ndarray) -> dict[str, float]:
    """The chance of residuals this odd, by each test. Both arrays have a column for each output.

    The least chance among the outputs is corrected for their number.
    """
    pairs = [
        (r[np.isfinite(r)], f[np.isfinite(r)]) for r, f in zip(residuals.T, fitted.T, strict=True)
    ]
    chances = [_tests(r, f) for r, f in pairs if len(r) >= _LEAST and np.ptp(r) > 0]
    if not chances:
        raise ValueError(f"Residual checks need at least {_LEAST} residuals that differ.")
    least = np.minimum(np.min(chances, axis=0) * len(chances), 1)
    return dict(zip(MEANINGS, least.tolist(), strict=True))


def autocorrelation(residuals: np.ndarray, lags: int) -> np.ndarray:
    """At lags from 1. NaN is a gap."""
    seen = ~np.isnan(residuals)
    centred = np.where(seen, residuals - residuals[seen].mean(), 0)
    products = np.correlate(np.append(centred, np.zeros(lags)), centred)
    return products[1:] / (products[0] or 1.0)


def whiteness(correlations: np.ndarray, count: int) -> np.ndarray:
    """Ljung and Box's chance of autocorrelations this large in `count` samples, up to each lag."""
    from scipy.special import chdtrc

    lags = np.arange(1, len(correlations) + 1)
    terms = count * (count + 2.0) * correlations**2 / np.maximum(count - lags, 1)
    return chdtrc(lags, np.cumsum(terms))


def _tests(residuals: np.ndarray, fitted: np.ndarray) -> list[float]:
    from scipy import stats

    count, above = len(residuals), residuals > np.median(residuals)
    pairs = 2.0 * above.sum() * (count - above.sum())  # Wald and Wolfowitz
    spread = np.sqrt(max(pairs * (pairs - count), 1) / (count**2 * (count - 1.0)))
    runs = stats.norm.cdf((np.sum(above[1:] != above[:-1]) + 0.5 - pairs / count) / spread)
    white = whiteness(autocorrelation(residuals, min(10, count // 4)), count)[-1]
    normal = stats.shapiro(residuals) if count <= 5000 else stats.normaltest(residuals)
    sizes = np.abs(residuals)
    varies = np.ptp(np.abs(fitted)) > 0 and np.ptp(sizes) > 0
    even = stats.spearmanr(sizes, np.abs(fitted)).pvalue if varies else 1.0
    return [runs, white, normal.pvalue, even]
