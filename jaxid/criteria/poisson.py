"""Poisson counts."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.criteria.criterion import Criterion, Evidence, Memo
from jaxid.criteria.noise import Noise
from jaxid.solvers.objective import Expansion
from jaxid.solvers.residuals import Columns, accumulate, each


@dataclasses.dataclass(frozen=True)
class Poisson(Criterion):
    """The deviance, 2 Σ (m - y + y ln(y / m)), minimised by Fisher's scoring.

    Counts need not be whole. A trial that predicts a negative count is rejected.
    """

    label = "Poisson maximum likelihood"
    domain = "With loss='poisson' the model must be positive at the start. Check p0."
    stall = " Among counts of 0 the minimum may lie where the model is 0: bound a background at 0."

    @property
    def absolute(self) -> bool:
        return True

    def expand(self, evidence: Evidence, last: Memo) -> Expansion:
        local, cost = accumulate(
            evidence.form, evidence.linearise, evidence.point, _weigh, evidence.y
        )
        return Expansion(local, cost, None, Memo(local.squares, cost, cost, last.noise))

    def is_invalid(self, y: Array) -> Array:
        return (y < 0) | jnp.isinf(y)

    def loglik(self, found: Any, noise: Noise, y: np.ndarray) -> Any:
        from scipy import special

        with np.errstate(invalid="ignore"):
            saturated = special.xlogy(y, y) - y - special.gammaln(y + 1)
        return np.nansum(saturated, tuple(range(np.ndim(found.nobs), y.ndim))) - found.misfit / 2

    def draw(self, rng: np.random.Generator, centre: np.ndarray, count: int) -> np.ndarray:
        return rng.poisson(np.nan_to_num(centre).clip(0), (count, *centre.shape)).astype(float)

    def noise_variance(self, found: Any, centre: np.ndarray) -> Any:
        return np.maximum(centre, 0)


def _weigh(mean: Array, columns: Columns, y: Array) -> tuple[Array, Columns, Array]:
    # A tail that underflows to 0 may meet a count of 0.
    used = ~jnp.isnan(y) & ((y > 0) | (mean != 0))
    factor, excess = lax.rsqrt(mean), mean - y

    def scaled(vector: Array) -> Array:
        return jnp.where(used, vector * factor, 0)

    # The logarithm sees the rounded ratio, so the term beside it must too: their errors cancel.
    ratio = mean / jnp.where(y > 0, y, 1)
    terms = 2 * jnp.where(y > 0, y * (ratio - 1 - jnp.log(ratio)), mean)
    return scaled(excess), each(scaled, columns), jnp.where(used, terms, 0)
