"""Data as people hold them, turned into NumPy arrays."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxid.base import xla
from jaxid.base.rows import Rows

MOST_OUTPUTS = 8  # columns of a matrix of data; a wider one is an image


def as_array(value: Any, name: str) -> np.ndarray:
    """View `value` as an array of numbers. An array is not copied, and keeps its dtype and mask."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    if isinstance(value, Rows):
        return cast(np.ndarray, value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced, but this function needs concrete values. "
            "Under jit, vmap or grad use jaxid.least_squares."
        )
    if isinstance(value, np.ma.MaskedArray):
        array: np.ndarray = value
    elif isinstance(value, list) and value and isinstance(value[0], np.ma.MaskedArray):
        array = np.ma.stack(value)
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} has rows of different lengths; pad them with NaN.") from error
    if array.dtype.kind in "biufc":
        return array
    if array.dtype.kind in "mM":
        raise TypeError(
            f"{name} holds dates or durations, which have no unit as numbers. "
            "Convert them, as in (t - t[0]) / np.timedelta64(1, 's')."
        )
    try:
        if array.dtype.kind in "SU":
            raise TypeError("found text")
        if hasattr(value, "fillna"):  # pandas.NA, unlike None, has no float value
            array = np.where(np.asarray(value.isna()), np.nan, array)
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers: {error}.") from error


def as_float(array: np.ndarray, dtype: DTypeLike = np.float64, copy: bool = False) -> np.ndarray:
    """Cast to the real `dtype` or its complex twin, with NaN where `array` is masked."""
    if array.dtype.kind == "c":
        dtype = np.result_type(dtype, np.complex64)
    if isinstance(array, np.ma.MaskedArray):
        return np.ma.filled(array.astype(dtype), np.nan)
    return array.astype(dtype, copy=copy)


def as_real(value: Any, name: str) -> Any:
    """Real numbers: in float64 if they are concrete, and else at the caller's precision."""
    if type(value) is np.ndarray and value.dtype == np.float64:
        return value
    nested = isinstance(value, list | tuple | jax.core.Tracer)
    array: Any = jnp.asarray(value) if nested and xla.is_traced(value) else as_array(value, name)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real. Give its real and imaginary parts separately.")
    return as_float(array) if isinstance(array, np.ndarray) else array.astype(float)


def as_finite(value: Any, name: str) -> Any:
    """As `as_real`, with no NaN or infinity among those that are concrete."""
    array = as_real(value, name)
    if isinstance(array, np.ndarray) and not np.isfinite(array).all():
        raise ValueError(f"{name}{first_index(~np.isfinite(array))} is not finite.")
    return array


def own_copy(array: np.ndarray) -> np.ndarray:
    """A copy. A long one starts on a multiple of 64 bytes, or XLA would copy it at each call."""
    if array.size < 2**14 or type(array) is not np.ndarray:
        return array.copy()
    room = np.empty(array.nbytes + 64, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, room, offset=-room.ctypes.data % 64)
    copy[...] = array
    return copy


def frozen(array: Any) -> Any:
    """The array, made read-only."""
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    return array


def first_index(mask: np.ndarray) -> str:
    """The position of the first true entry as it would be typed: "[3]", "[2, 5]" or ""."""
    position = np.unravel_index(np.argmax(mask), mask.shape)
    return f"[{', '.join(map(str, position))}]" if position else ""
