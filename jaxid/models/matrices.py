"""Reading and checking the matrices of a filter's model, which may be concrete or traced."""

from typing import Any

import numpy as np

from jaxid.base.arrays import as_finite, first_index

_ROUNDING = 1e-6  # in a correlation. It lets in a covariance that was computed in float32


def read_matrix(value: Any, name: str, shape: tuple[int | None, int | None], why: str) -> Any:
    """A matrix, or one for each sample. None in `shape` admits any size."""
    array = given = as_finite(value, name)
    if array.ndim < 2:
        column = shape[1] is None or (shape[1] == 1 and shape[0] is not None)
        array = array.reshape((-1, 1) if column else (1, -1))
    if array.ndim > 3 or any(
        n not in (None, m) for n, m in zip(shape, array.shape[-2:], strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} has shape {given.shape}, but {why}, so it must have shape ({wanted}), "
            f"or (samples, {wanted}) to vary in time."
        )
    return array


def read_covariance(value: Any, name: str, size: int, why: str, varying: bool = True) -> Any:
    """A covariance, given whole, by its diagonal, or as one variance for every entry."""
    array = as_finite(0.0 if value is None else value, name)
    if array.shape in ((), (size,)):
        array = array * np.eye(size, dtype=array.dtype)
    if not varying and array.shape != (size, size):
        raise ValueError(
            f"{name} has shape {array.shape}, but {why}, so it must have shape ({size}, {size})."
        )
    array = read_matrix(array, name, (size, size), why)
    if isinstance(array, np.ndarray) and array.size:
        _check_covariance(array, name)
    return array


def read_vector(value: Any, name: str, size: int, why: str) -> Any:
    """A vector, given flat, as a column, or as one number for every entry."""
    array = as_finite(value, name)
    if array.shape not in ((), (size,), (size, 1)):
        raise ValueError(f"{name} has shape {array.shape}, but {why}, so it must be ({size},).")
    return array.ravel() + np.zeros(size, array.dtype)


def _check_covariance(array: np.ndarray, name: str) -> None:
    """Judge the correlations, so that the units of the entries do not matter."""
    variances = np.diagonal(array, axis1=-2, axis2=-1)
    largest = variances.max(axis=-1, keepdims=True)
    scale = np.sqrt(np.where(variances > 0, variances, np.where(largest > 0, 1e-9 * largest, 1)))
    unit = array / scale[..., None] / scale[..., None, :]
    faults = {
        "it has a negative variance": (variances < -1e-15 * largest).any(-1),
        "it is not symmetric": (np.abs(unit - unit.mT) > _ROUNDING).any((-2, -1)),
        "it has a negative eigenvalue": np.linalg.eigvalsh(unit)[..., 0] < -_ROUNDING,
    }
    for cause, where in faults.items():
        if where.any():
            raise ValueError(f"{name}{first_index(where)} is not a covariance: {cause}.")
