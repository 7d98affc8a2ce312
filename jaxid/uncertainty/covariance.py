"""Covariance from the Jacobian, including what the data do not determine.

Everything here is for weighted residuals of unit variance. `rescaled` applies the noise level.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import linalg
from jaxid.solvers.quadratic import Normal, Quadratic, rank_tolerance


def invert(local: Quadratic, meat: Quadratic | None = None) -> tuple[Array, Array]:
    """The inverse of J'J, and whether it is accurate. If not, `decompose` is the way.

    With `meat`, the J'J of the gradient's variance, this is the sandwich of it between inverses.
    """
    norms = jnp.where(local.norms > 0, local.norms, 1)
    inverse = local.solve(norms, local.norms > 0).inverse
    inflation = linalg.diagonal(inverse)
    accurate = jnp.all((inflation > 0.5) & (inflation < local.most_inflation))
    inverse = inverse / norms[:, None] / norms
    if meat is not None:
        inverse = jax.vmap(lambda row: jax.vmap(meat.curvature, (None, 0))(row, inverse))(inverse)
    return inverse, accurate


def observed(local: Quadratic, hessian: Array) -> Quadratic:
    """The local model of the Hessian. `local` stays where either is singular, to show the rank."""
    exact = type(local).curved(hessian)
    sound = invert(Normal.curved(local.square))[1] & invert(Normal.curved(hessian))[1]
    return type(local)(jnp.where(sound, exact.matrix, local.matrix))


class Decomposition(NamedTuple):
    """The directions in parameter space that the data determine, and those that they do not."""

    root: np.ndarray  # its rows' outer products sum to the covariance of whatever is determined
    null: np.ndarray  # orthonormal rows, in units of `norms`, along which the model is constant
    norms: np.ndarray
    rank: np.ndarray
    blur: np.ndarray  # how much rounding may have turned the rows of `null`

    def covariance(self) -> np.ndarray:
        """The covariance. An undetermined parameter has infinite variance and no covariance."""
        lost = np.linalg.norm(self.null, axis=-2) > self.blur[..., None]
        cov = np.where(lost[..., None] | lost[..., None, :], 0, self.root.mT @ self.root)
        return np.where(lost[..., None] & np.eye(lost.shape[-1], dtype=bool), np.inf, cov)

    def variance(self, gradients: np.ndarray) -> np.ndarray:
        """The variance of quantities with these gradients, one a column."""
        scaled = gradients / self.norms[:, None]
        lost = np.linalg.norm(self.null @ scaled, axis=0) > self.blur * np.linalg.norm(
            scaled, axis=0
        )
        return np.where(lost, np.inf, np.sum((self.root @ gradients) ** 2, axis=0))


def decompose(factor: np.ndarray) -> Decomposition:
    """Analyse a square matrix F with F'F = J'J, or a stack of them.

    Further rows are such a factor of the meat of a sandwich.
    """
    factor, meat = np.split(factor, [factor.shape[-1]], axis=-2)
    norms = np.linalg.norm(factor, axis=-2)
    norms = np.where(norms > 0, norms, 1)
    _, singular, directions = np.linalg.svd(factor / norms[..., None, :])
    tolerance = rank_tolerance(factor.dtype) * singular[..., :1]
    kept = singular > tolerance
    reciprocal = np.where(kept, 1 / np.where(kept, singular, 1), 0)
    root = reciprocal[..., None] * directions / norms[..., None, :]
    return Decomposition(
        root=meat @ root.mT @ root if meat.size else root,
        null=np.where(kept[..., None], 0, directions),
        norms=norms,
        rank=kept.sum(-1),
        blur=np.clip(np.max(tolerance * reciprocal, axis=-1), 1e-9, 1e-3),
    )


def noise_variance(dispersion: Any, dof: Any, known: Any) -> Any:
    """The variance of a weighted residual. With no degree of freedom it is not determined."""
    xp = dispersion.__array_namespace__()
    return xp.where(known, 1, xp.where(dof > 0, dispersion / xp.maximum(dof, 1), xp.inf))


def rescaled(unit: Any, level: Any) -> Any:
    """Variances or covariances at a noise `level`, which has their leading axes."""
    xp = unit.__array_namespace__()
    with np.errstate(invalid="ignore"):
        scaled = unit * level.reshape(level.shape + (1,) * (unit.ndim - level.ndim))
    return xp.where(xp.isnan(scaled), unit, scaled)  # 0 times inf: what is unknown stays unknown


def combinations(
    parts: Decomposition,
    names: Sequence[str],
    values: np.ndarray,
    model: Callable[[np.ndarray], np.ndarray] | None = None,
) -> list[tuple[list[str], list[str]]]:
    """Each group of entangled parameters, with the combinations of them that are determined.

    At one point a product and a sum can have the same gradient. `model(values)` tells them apart.
    """
    from scipy.sparse.csgraph import connected_components

    projector = parts.null.T @ parts.null
    _, labels = connected_components(np.abs(projector) > parts.blur)
    lost = np.sqrt(np.diagonal(projector)) > parts.blur
    groups = []
    for label in dict.fromkeys(labels[lost]):
        members = np.flatnonzero(labels == label)
        weights, vectors = np.linalg.eigh(projector[np.ix_(members, members)])
        gradients = _echelon(vectors[:, weights < 0.5].T) * parts.norms[members]
        own = [names[i] for i in members.tolist()]
        free = np.zeros_like(values)
        free[members] = vectors[:, -1] / parts.norms[members]
        product = bool(len(gradients) and np.all(values[members])) and (
            model is None or _keeps_products(model, values, free)
        )
        groups.append((own, [_formula(row, own, values[members], product) for row in gradients]))
    return groups


def _keeps_products(model: Callable[..., np.ndarray], values: np.ndarray, free: np.ndarray) -> bool:
    """Whether the model stays the same along `free` by factors, and not by equal steps."""
    shares = np.divide(free, values, np.zeros_like(free), where=free != 0)
    shares *= 0.1 / np.max(np.abs(shares))
    by_factors, by_steps = (
        np.nansum(np.abs(model(values * change) - model(values)))
        for change in (np.exp(shares), 1 + shares)
    )
    return by_factors < 1e-2 * by_steps


def _echelon(rows: np.ndarray) -> np.ndarray:
    """The reduced row echelon form, whose rows involve few parameters each."""
    rows, done = rows.copy(), 0
    for column in range(rows.shape[1]):
        if done < len(rows) and np.max(np.abs(rows[done:, column])) > 1e-6:
            best = done + int(np.argmax(np.abs(rows[done:, column])))
            rows[[done, best]] = rows[[best, done]]
            pivot = rows[done] / rows[done, column]
            rows -= np.outer(rows[:, column], pivot)
            rows[done], done = pivot, done + 1
    return np.where(np.abs(rows) > 1e-6, rows, 0)


def _formula(gradient: np.ndarray, names: Sequence[str], values: np.ndarray, product: bool) -> str:
    """With this gradient: a `product` of powers if there is a plain one, and otherwise a sum."""
    used = np.flatnonzero(gradient).tolist()
    if product:
        powers = gradient[used] * values[used]
        powers /= powers[0]
        plain = [Fraction(power).limit_denominator(4) for power in powers]
        if np.allclose(np.array(plain, float), powers, rtol=1e-6, atol=0) and max(abs(powers)) < 5:
            text = "".join(
                f" {'*' if power > 0 else '/'} {names[i]}"
                + ("" if abs(power) == 1 else f"^{float(abs(power)):.3g}")
                for i, power in zip(used, plain, strict=True)
            )
            return f"the {'product' if min(plain) > 0 else 'ratio'} {text[3:]}"
    text = "".join(
        f" {'+' if weight > 0 else '-'} {abs(weight):.4g} {names[i]}".replace(" 1 ", " ", 1)
        for i, weight in zip(used, gradient[used] / gradient[used[0]], strict=True)
    )
    return f"the combination {text[3:]}"
