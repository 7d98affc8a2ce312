"""Quick regressions on lagged signals, from which searches start. Time is the last axis here."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxid.models.realisation import companion, monic
from jaxid.regression import linear
from jaxid.regression.regressors import lagged
from jaxid.uncertainty.residuals import autocorrelation, whiteness

Table = Sequence[np.ndarray]  # one record's signals: views, each of some signals by samples

ONE = np.ones(1)
_BLOCK = 2048  # samples at a time, so that the work stays in cache
_RIDGE = 1e-13  # beside a unit diagonal, so that exact or collinear data still give an answer
_INSIDE = 0.9999


def gram(tables: Iterable[Table], rows: slice = slice(None)) -> np.ndarray:
    """The inner products of some signals, summed over the records."""
    return np.asarray(sum(block @ block.T for table in tables for block in _blocks(table, rows)))


def triangle(table: Table, rows: slice) -> np.ndarray:
    """R with R'R = `gram`: by Cholesky where that keeps ten digits, and else by QR."""
    inner = gram([table], rows)
    if is_well_conditioned(inner, 1e-6):
        return np.linalg.cholesky(inner).T
    return linear.triangle(itertools.chain([0 * inner], map(np.transpose, _blocks(table, rows))))


def is_well_conditioned(inner: np.ndarray, least: float) -> bool:
    """Whether every combination of the signals keeps the share `least` of their size squared."""
    try:
        np.linalg.cholesky(inner - least * np.diag(inner.diagonal()))
    except np.linalg.LinAlgError:
        return False
    return True


def _blocks(table: Table, rows: slice) -> Iterator[np.ndarray]:
    parts = [part[:, rows] for part in table]
    for first in range(0, max(parts[0].shape[1], 1), _BLOCK):
        yield np.concatenate([part[:, first : first + _BLOCK] for part in parts])


def solved(inner: np.ndarray, targets: int = 1) -> np.ndarray:
    """The coefficients, regressors by targets, of the last signals of a `gram` on the others."""
    scale = np.sqrt(np.abs(inner.diagonal()[:-targets]))[:, None] + 1e-300
    unit = inner[:-targets, :-targets] / scale / scale.T
    unit.flat[:: len(unit) + 1] += _RIDGE
    return np.linalg.solve(unit, inner[:-targets, -targets:] / scale) / scale


def regressed(tables: Iterable[Table], skip: int = 0) -> np.ndarray:
    """The coefficients of the last signal of each table on the others, from row `skip` on."""
    return solved(gram(tables, slice(skip, None)))[:, 0]


def pieces(vector: np.ndarray, sizes: Iterable[int]) -> list[np.ndarray]:
    """The first entries of `vector`, cut into pieces of these sizes."""
    parts, first = [], 0
    for size in sizes:
        parts.append(vector[first : first + size])
        first += size
    return parts


def through(num: np.ndarray, den: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """`signal` filtered by num / den, in rising powers of the delay, from rest."""
    from scipy.signal import lfilter

    if not (len(num) and signal.size):
        return 0 * signal
    if len(den) > 1:
        return lfilter(num, den, signal)
    if signal.ndim > 1:
        return np.array([through(num, den, row) for row in signal])
    return np.convolve(signal, num)[: len(signal)]


def summed(polynomials: Iterable[np.ndarray], signals: Iterable[np.ndarray]) -> Any:
    """The sum of each signal through its own polynomial in the delay."""
    return sum(through(p, ONE, signal) for p, signal in zip(polynomials, signals, strict=True))


def delayed(signal: np.ndarray, delay: int) -> np.ndarray:
    """`signal`, or each of its rows, so many samples later and after zeros."""
    late = np.zeros_like(signal)
    late[..., delay:] = signal[..., : max(signal.shape[-1] - delay, 0)]
    return late


def transient(den: np.ndarray, length: int) -> np.ndarray:
    """A constant, and the free responses of 1 / den: what an offset and an initial state add."""
    pulse = np.full(length, 1e-100)  # not zero, as subnormal numbers are slow
    pulse[0] = 1
    return np.concatenate([np.ones((1, length)), lagged(through(ONE, den, pulse), 0, len(den) - 1)])


def mirrored(den: np.ndarray, limit: float = _INSIDE) -> np.ndarray:
    """A monic polynomial with its roots reflected into the unit circle, and within `limit`."""
    if np.abs(den[1:]).sum() < limit ** len(den):
        return den
    roots = np.linalg.eigvals(companion(den[1:]))
    sizes = np.abs(roots)
    if sizes.max() <= limit:
        return den
    shrunk = np.minimum(1 / np.maximum(sizes, 1) ** 2, limit / np.maximum(sizes, limit))
    return np.poly(roots * shrunk).real


def autoregression(series: Sequence[np.ndarray], most: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Yule-Walker polynomials of each order up to `most`, and their errors' variances.

    This is Levinson's recursion on the biased autocovariance, so each polynomial is stable.
    """
    products = [lagged(signal, 0, most + 1) @ signal for signal in series]
    lags = np.sum(products, axis=0) / sum(map(len, series))
    polynomials, variances = [ONE], [lags[0]]
    for order in range(1, most + 1):
        last = np.append(polynomials[-1], 0)
        reflection = -(last @ lags[order::-1]) / variances[-1] if variances[-1] > 0 else 0.0
        polynomials.append(last + reflection * last[::-1])
        variances.append(variances[-1] * (1 - reflection**2))
    return polynomials, np.array(variances)


def is_white(series: np.ndarray) -> bool:
    """Whether a series, in which NaN is a gap, shows no clear autocorrelation."""
    count = int(np.sum(~np.isnan(series)))
    chances = whiteness(autocorrelation(series, min(30, count // 8)), count)
    return bool(chances.min(initial=1) > 1e-4)


def whitener(series: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
    """The autoregression that AIC chooses, and the variance that it leaves."""
    count = sum(map(len, series))
    polynomials, variances = autoregression(series, min(30, count // 8))
    best = np.argmin(count * np.log(variances + 1e-300) + 2 * np.arange(len(variances)))
    return polynomials[best], variances[best]


def arma(series: Sequence[np.ndarray], nc: int, nd: int) -> tuple[np.ndarray, np.ndarray, float]:
    """c and d of D v = C e by Hannan and Rissanen's regression, and the variance of e."""
    series = [signal - signal.mean() for signal in series]
    count, shocks = sum(map(len, series)), series
    if nc:
        long = autoregression(series, max(min(30, count // 8), nc + nd + 1))[0][-1]
        shocks = [through(long, ONE, signal) for signal in series]
    tables = [
        [lagged(e, 1, nc), -lagged(v, 1, nd), v[None]] for v, e in zip(series, shocks, strict=True)
    ]
    c, d = pieces(regressed(tables, max(nc, nd)), (nc, nd))
    c = mirrored(monic(c), 0.98)
    errors = np.concatenate([through(monic(d), c, signal)[max(nc, nd) :] for signal in series])
    return c[1:], d, float(np.mean(errors**2))


def arma_orders(series: Sequence[np.ndarray]) -> tuple[int, int]:
    """The nc and nd that BIC chooses for a disturbance."""
    count = sum(map(len, series))
    choices = [(0, 1), (1, 1), (0, 2), (1, 2), (2, 2), (2, 3), (3, 3), (4, 4)]
    return min(
        choices, key=lambda n: count * np.log(arma(series, *n)[2] + 1e-300) + sum(n) * np.log(count)
    )
