"""`linear_fit`: least squares by a QR factorisation of the scaled regressors, refined."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_array, as_float, first_index
from jaxid.criteria.squares import Ridge, Squares
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.fitting import posed
from jaxid.estimation.result import Fit, solved, warned
from jaxid.estimation.task import Task, too_few_points
from jaxid.uncertainty import covariance

_BLOCK = 2**16  # numbers that are factorised together, in cache


def by_position(p: Any, X: Any) -> Any:
    """The model of a matrix of regressors, or of a vector that is the only one."""
    return jnp.reshape(X, (len(X), -1)) @ p


def by_name(p: dict[str, Any], X: Any) -> Any:
    """The model of named columns."""
    return sum(p[name] * X[name] for name in p)


def linear_fit(X: Any, y: Any, *, ridge: float = 0.0, total: bool = False, **options: Any) -> Fit:
    """Fit `y ≈ X @ p`, with no start. No intercept is added: give `X` a column of ones.

    The result also reports `rank`, `condition` and `leverage`.

    Args:
        X: A row of regressors for each sample. The columns of a DataFrame, or the keys of a dict,
            name the parameters.
        ridge: Adds this multiple of Σ p² to the cost.
        total: Total least squares: each column of `X` that varies is as noisy as `y`.
        options: Those of `fit`. Weights, known noise and a Gaussian prior with known noise are
            solved directly; the rest, such as bounds or a robust loss, search on from there.

    >>> import jaxid
    >>> jaxid.linear_fit([[1, 0], [1, 1], [1, 2]], [1, 3, 5]).params.round(6).tolist()
    [1.0, 2.0]
    """
    y, progress = as_array(y, "y"), options.pop("progress", None)
    names = [*X.keys()] if hasattr(X, "keys") and getattr(X, "ndim", 2) == 2 else []
    p0: Any
    if names and all(isinstance(name, str) for name in names) and y.ndim == 1 and not total:
        design = np.column_stack([as_float(as_array(X[name], f"X[{name!r}]")) for name in names])
        model, p0 = by_name, dict.fromkeys(names, 0.0)
    else:
        X = as_array(X, "X")
        design = as_float(X).reshape(*X.shape[:1], -1)
        model, p0 = by_position, np.zeros(design.shape[-1:] + y.shape[1:])
    if y.ndim not in (1, 2) or design.ndim != 2 or len(design) != len(y):
        raise ValueError(
            f"X has shape {np.shape(X)} and y {y.shape}, but both need a row a sample."
        )
    if "c" in (design.dtype.kind, y.dtype.kind):
        raise TypeError(
            "linear_fit needs real X and y, since parameters are real. For complex coefficients, "
            "fit [[X.real, -X.imag], [X.imag, X.real]] to y.real followed by y.imag."
        )
    if ridge:
        if options.setdefault("loss", Ridge(strength=ridge)) != Ridge(strength=ridge):
            raise ValueError("ridge needs least squares. With another loss, give a prior.")
        options["minimum_norm"] = True  # the penalty stands in for missing samples
    if total:
        noisy = np.nanmax(design, axis=0) > np.nanmin(design, axis=0)
        options |= {
            "sigma_x": np.broadcast_to(noisy, design.shape).reshape(X.shape),
            "weights": 1.0,
        }
    task = posed(model, X, y, p0, **options)
    if _is_direct(task, options):
        return warned(Fit(task, _solve(task, design)))
    if y.ndim == 1 and not task.prior and not options.get("minimum_norm"):
        plain = posed(model, X, np.where(np.isinf(y), np.nan, task.data()), p0)
        task.values[task.layout.free] = _solve(plain, design).values[task.layout.free]
    task.values[task.layout.free] = np.clip(task.values[task.layout.free], task.low, task.high)
    with xla.precision(task.dtype):
        return solved(task, progress)


def _is_direct(task: Task, options: dict[str, Any]) -> bool:
    plain = options.keys() <= {"sigma", "weights", "noise_cov", "prior", "loss", "minimum_norm"}
    prior = not task.prior or (task.prior.density is None and task.noise.known)
    unique = isinstance(task.criterion, Ridge) or not task.minimum_norm
    return (
        plain and prior and unique and task.y.ndim == 1 and type(task.criterion) in (Squares, Ridge)
    )


def _solve(task: Task, design: np.ndarray) -> Estimates:
    rows = _whitened(task, design)
    samples, count = len(rows), design.shape[1]
    if task.prior:
        rows = np.vstack(
            [rows, np.column_stack([task.prior.root, task.prior.root @ task.prior.mean])]
        )
    elif isinstance(task.criterion, Ridge):
        pull = np.column_stack([np.eye(count), np.broadcast_to(task.criterion.centre, count)])
        rows = np.vstack([rows, task.criterion.strength**0.5 * pull])
    if len(rows) < count:
        raise too_few_points(samples, task)
    size = max(_BLOCK // (count + 1), 8 * (count + 1))
    whole = triangle(rows[i : i + size] for i in range(0, len(rows), size))
    factor = whole[:count, :count]
    parts = covariance.decompose(factor)
    values = parts.root.T @ (parts.root @ factor.T @ whole[:count, count])

    # Refinement by the seminormal equations. Extended precision is slow, and so kept for problems
    # that are ill conditioned, and the more so the longer they are.
    exacting = np.abs(parts.root * parts.norms).max() > (3 if rows.size <= _BLOCK else 1e3)
    table = rows.astype(np.longdouble if exacting else float, copy=False)
    for _ in range(2 if exacting else 1):
        residuals = table[:, -1] - table[:, :-1] @ values
        values = values + parts.root.T @ (parts.root @ (residuals @ table[:, :-1]))
    squares = ((table[:, -1] - table[:, :-1] @ values) ** 2).astype(float)

    found = Estimates.direct(values, factor, samples, squares[:samples].sum(), cost=squares.sum())
    return found.resolved(task.absolute, parts)


def _whitened(task: Task, design: np.ndarray) -> np.ndarray:
    """The weighted rows of [X y] that are used."""
    y = task.data()
    task.noise.check(y)
    rows, used = np.column_stack([design, y]), ~np.isnan(y)
    whitener = task.noise.whitener(y)[0]
    if task.noise.option and not task.noise.correlated:
        used &= whitener != 0
    if not np.isfinite(rows).all() and (bad := ~np.isfinite(rows) & used[:, None]).any():
        name, where = ("y", bad[:, -1]) if bad[:, -1].any() else ("X", bad)
        raise ValueError(
            f"{name} is not finite at {first_index(where)}. To skip a row, put NaN in y."
        )
    if task.noise.correlated:
        rows = whitener[0] @ np.where(used[:, None], rows, 0)
    elif task.noise.option:
        rows = np.where(used[:, None], rows, 0) * np.reshape(whitener, (-1, 1))
    return rows if used.all() else rows[used]


def triangle(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """The R of a QR factorisation of a tall matrix, from that of each block of its rows."""
    first, *others = (np.asarray(np.linalg.qr(block, "r")) for block in blocks)
    return triangle([np.vstack([first, *others])]) if others else first
