"""Wald intervals and ellipses, and the test of a stated noise level."""

from typing import Any, NamedTuple

import numpy as np

from jaxid.base.options import read_level


def quantile(level: float, dof: Any, known: bool) -> Any:
    """The half-width of a central interval in standard errors: Student's, unless noise is known."""
    from scipy import special

    upper = (1 + read_level(level)) / 2
    if known:
        return np.full(np.shape(dof), special.ndtri(upper))
    distinct, which = np.unique(np.maximum(dof, 1), return_inverse=True)
    return special.stdtrit(distinct, upper)[which]


class Derived(NamedTuple):
    """A function of the parameters, with its error and its interval by the delta method."""

    value: Any
    stderr: Any
    low: Any
    high: Any


def ellipse(centre: np.ndarray, cov: np.ndarray, level: float, dof: int, known: bool) -> np.ndarray:
    """Points around the joint confidence region of two parameters, as two rows."""
    level = read_level(level)
    square = -2 * np.log1p(-level) if known else dof * np.expm1(-2 * np.log1p(-level) / max(dof, 1))
    errors, angle = np.sqrt(np.diagonal(cov)), np.linspace(0, 2 * np.pi, 201)
    lean = np.arccos(np.clip(cov[0, 1] / errors.prod(), -1, 1))
    return centre[:, None] + square**0.5 * errors[:, None] * np.cos([angle, angle - lean])


def wald(
    values: np.ndarray, half_width: np.ndarray, log: Any, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Intervals that are symmetric on each parameter's own scale, and cut at its bounds."""
    with np.errstate(all="ignore"):
        ratio = np.exp(half_width / values)
        lower = np.where(log, values / ratio, values - half_width)
        upper = np.where(log, values * ratio, values + half_width)
    return np.maximum(lower, low), np.minimum(upper, high)


def contradicts_noise(rss: Any, dof: Any) -> Any:
    """Whether a chi-square this far out, on either side, has a chance under 1 in 1,000."""
    from scipy import special

    above = special.chdtrc(np.maximum(dof, 1), rss)
    return (dof > 0) & (np.minimum(above, 1 - above) < 0.0005)
