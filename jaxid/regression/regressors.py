"""Builders of regressor matrices for `linear_fit`.

Samples before the record are taken as zero: a system at rest. For one that was not, drop the first
rows of both the matrix and `y`.
"""

from typing import Any

import numpy as np

from jaxid.base.arrays import as_array, as_float
from jaxid.base.options import read_count

__all__ = ["arx", "bilinear", "fir", "polynomial"]


def polynomial(x: Any, degree: int) -> np.ndarray:
    """The columns 1, x, ..., x^degree."""
    return _signal(x, "x")[:, None] ** np.arange(read_count(degree, "degree", 0) + 1)


def fir(u: Any, taps: int, *, delay: int = 0) -> np.ndarray:
    """The columns u(t - delay), ..., u(t - delay - taps + 1).

    >>> from jaxid import regressors
    >>> regressors.fir([1, 2, 3], 2).tolist()
    [[1.0, 0.0], [2.0, 1.0], [3.0, 2.0]]
    """
    delay, taps = read_count(delay, "delay", 0), read_count(taps, "taps", 0)
    return lagged(_signal(u, "u"), delay, taps).T.copy()


def arx(y: Any, u: Any, na: int, nb: int, nk: int = 1) -> np.ndarray:
    """The columns -y(t - 1), ..., -y(t - na), u(t - nk), ..., whose parameters are a and b."""
    y, u = _signal(y, "y"), _signal(u, "u")
    if len(y) != len(u):
        raise ValueError(f"y has {len(y)} samples, but u has {len(u)}.")
    na, nb, nk = read_count(na, "na", 0), read_count(nb, "nb", 0), read_count(nk, "nk", 0)
    return np.hstack([-lagged(y, 1, na).T, lagged(u, nk, nb).T])


def bilinear(y: Any, u: Any, na: int, nb: int, nk: int = 1) -> np.ndarray:
    """The columns of `arx`, and then each past y times each past u, with the lag of y slowest."""
    linear = arx(y, u, na, nb, nk)
    past_y, past_u = np.hsplit(linear, [int(na)])
    products = -past_y[:, :, None] * past_u[:, None]
    return np.hstack([linear, products.reshape(len(linear), -1)])


def lagged(signal: np.ndarray, first: int, count: int) -> np.ndarray:
    """A view of `signal` at `count` delays from `first` on, a row each, after zeros."""
    longer = np.concatenate([np.zeros(first + count), signal])
    step = longer.itemsize
    return np.ndarray((count, len(signal)), longer.dtype, longer, count * step, (-step, step))


def _signal(value: Any, name: str) -> np.ndarray:
    array = as_float(as_array(value, name))
    if array.ndim == 0 or array.size != len(array):
        raise ValueError(f"{name} must be one signal, but has shape {array.shape}.")
    return array.ravel()
