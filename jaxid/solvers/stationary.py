"""What kind of point this is, and the minimisers of a quadratic."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_array, as_float
from jaxid.base.jacobian import Model
from jaxid.base.reading import Reading, first_reading, read_model

_FLAT = 1e-10  # an eigenvalue of the scaled Hessian that counts as zero
_STILL = 1e-6  # a Newton step that counts as none, over the size of the point


class Classification(NamedTuple):
    """The nature of a point."""

    kind: str  # "minimum" (a strict one), "saddle", "maximum", "degenerate" or "not stationary"
    gradient: np.ndarray
    hessian: np.ndarray


class Minimisers(NamedTuple):
    """The set of minimisers: `point` plus any combination of the rows of `directions`."""

    point: np.ndarray  # the one nearest to zero
    directions: np.ndarray  # orthonormal; there are none if the minimiser is unique
    cost: float


def classify(cost: Callable[[Any, Any], Any], p: Any, args: Any = None) -> Classification:
    """Classify `p` by the gradient and the Hessian of `cost(p, args)`, whatever the units.

    >>> import jaxid
    >>> jaxid.classify(lambda p, _: p[0] ** 2 - p[1] ** 2, [0.0, 0.0]).kind
    'saddle'
    """

    def derivatives(reading: Reading) -> tuple[np.ndarray, ...]:
        layout, values = reading.point(p)
        args_tree, arrays = reading.inputs(args)
        arrays = [reading.cast(array, np.float64) for array in arrays]
        model, constants = read_model(cost, layout, args_tree, arrays)
        if model.samples != 1:
            raise ValueError(f"cost must return one real number, not {model.samples}.")
        return values, *map(np.asarray, _derivatives(model, constants, values, arrays))

    with xla.precision():
        values, value, gradient, hessian = first_reading(derivatives)
    if not (np.isfinite(gradient).all() and np.isfinite(hessian).all()):
        raise ValueError("The gradient or the Hessian of cost is not finite at p.")
    scale, curvatures, _ = _spectrum(hessian)
    size = np.linalg.norm(np.where(np.any(hessian, axis=0), values * scale, 0)) + abs(value) ** 0.5
    if np.linalg.norm(gradient / scale) > _STILL * size:
        kind = "not stationary"
    elif curvatures.min() < 0 < curvatures.max():
        kind = "saddle"
    else:
        kind = (
            "degenerate" if not curvatures.all() else "minimum" if curvatures[0] > 0 else "maximum"
        )
    return Classification(kind, gradient, hessian)


def minimize_quadratic(hessian: Any, gradient: Any) -> Minimisers:
    """All the minimisers of x' H x / 2 + g' x. A cost without a lower bound is refused.

    >>> import jaxid
    >>> found = jaxid.minimize_quadratic([[1, 1], [1, 1]], [-2, -2])
    >>> found.point.round(6).tolist(), len(found.directions)
    ([1.0, 1.0], 1)
    """
    matrix, slope = as_float(as_array(hessian, "hessian")), as_float(as_array(gradient, "gradient"))
    if matrix.shape != slope.shape * 2 or slope.ndim != 1 or not np.isfinite(matrix + slope).all():
        raise ValueError("hessian must be a finite n by n matrix, and gradient n finite numbers.")
    scale, curvatures, axes = _spectrum((matrix + matrix.T) / 2)
    along, flat = axes.T @ (slope / scale), curvatures == 0
    if curvatures[0] < 0:
        raise ValueError("The cost has no lower bound: hessian has a negative eigenvalue.")
    if np.linalg.norm(along[flat]) > _FLAT**0.5 * np.linalg.norm(along):
        raise ValueError("The cost has no lower bound: it slopes where hessian is singular.")
    point = -axes[:, ~flat] @ (along[~flat] / curvatures[~flat]) / scale
    directions = np.linalg.qr(axes[:, flat] / scale[:, None])[0].T
    point -= directions.T @ (directions @ point)
    return Minimisers(point, directions, float(slope @ point / 2))


@functools.partial(jax.jit, static_argnums=0)
def _derivatives(model: Model, constants: Any, values: Any, args: Any) -> tuple[Any, ...]:
    """The cost, its gradient and its Hessian."""
    slope = jax.value_and_grad(lambda values: model.value(constants, values, args).sum())
    return *slope(values), jax.jacfwd(slope)(values)[1]


def _spectrum(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A scale for each parameter, and the eigenvalues and eigenvectors in those units."""
    own, most = np.abs(np.diagonal(hessian)), np.max(np.abs(hessian), axis=0)
    scale = np.sqrt(np.where(own > 0, own, np.where(most > 0, most, 1)))
    curvatures, axes = np.linalg.eigh(hessian / scale / scale[:, None])
    return scale, np.where(np.abs(curvatures) > _FLAT, curvatures, 0), axes
