"""Least squares: ordinary, weighted and generalised."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.criteria.criterion import Criterion, Evidence, Memo, squared, times, weigh
from jaxid.criteria.noise import Noise
from jaxid.solvers.objective import Expansion
from jaxid.solvers.residuals import Columns, accumulate, local_model


@dataclasses.dataclass(frozen=True)
class Squares(Criterion):
    """Σ w r², or r' C⁻¹ r."""

    known: bool = False  # the noise level
    full: bool = False  # the noise has a covariance matrix
    by_output: bool = False  # the errors allow each output its own noise level

    label = "least squares"
    in_data_units = True

    @property
    def absolute(self) -> bool:
        return self.known

    @property
    def correlated(self) -> bool:
        return self.full

    @property
    def has_meat(self) -> bool:
        return self.by_output

    def expand(self, evidence: Evidence, last: Memo) -> Expansion:
        linearise, point, y, whitener, survey, form, _ = evidence
        if self.full:
            local = local_model(form, *_whiten(*linearise(point), y, whitener))
        elif not self.by_output:
            local, _ = accumulate(form, linearise, point, weigh, y, whitener)
        else:
            residual, columns = evidence.weighted()
            local = local_model(form, residual, columns)
            variances = output_variances(evidence, residual)
            shares = variances / jnp.maximum(local.squares / survey.count, evidence.least_variance)
            meat = local_model(form, *times(jnp.sqrt(shares), residual, columns))
            last = last._replace(noise=shares, meat=meat)
        return Expansion(local, local.squares, None, self.settle(last, local.squares))

    def noise_size(self, shape: tuple[int, ...]) -> int:
        return shape[-1] if self.by_output else 0

    def noise_count(self, shape: tuple[int, ...]) -> int:
        return 0 if self.known else 1

    def settle(self, memo: Memo, cost: Array) -> Memo:
        rss = jnp.maximum(cost, 0)
        return memo._replace(rss=rss, dispersion=rss, misfit=rss)

    def loglik(self, found: Any, noise: Noise, y: np.ndarray) -> Any:
        if not self.known:  # the noise level takes its maximum-likelihood value
            with np.errstate(divide="ignore", invalid="ignore"):
                found = found._replace(misfit=found.nobs * (np.log(found.rss / found.nobs) + 1))
        return super().loglik(found, noise, y)

    def noise_estimate(self, found: Any) -> Any:
        if self.known:
            return None
        level = found.level(False)
        return np.sqrt(level[..., None] * found.noise if self.by_output else level)

    def noise_variance(self, found: Any, centre: np.ndarray) -> Any:
        return 1.0 if self.known else self.noise_estimate(found) ** 2


@dataclasses.dataclass(frozen=True)
class Ridge(Squares):
    """Least squares plus `strength` times the squared distance of the parameters from `centre`.

    One that is searched on a log scale counts by its logarithm, unless it is marked in `natural`.
    """

    strength: float = dataclasses.field(kw_only=True)
    centre: Any = dataclasses.field(default=0.0, kw_only=True)
    natural: Any = dataclasses.field(default=False, kw_only=True)

    label = "ridge regression"

    def __post_init__(self) -> None:
        if not 0 <= self.strength < np.inf:
            raise ValueError(f"The strength of a ridge must be zero or more, not {self.strength}.")

    def traced(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple["Ridge", Any]:
        numbers = np.asarray(self.strength**0.5, dtype), np.asarray(self.centre, dtype)
        return dataclasses.replace(self, strength=0.0, centre=0.0), numbers

    def expand(self, evidence: Evidence, last: Memo) -> Expansion:
        data, point = super().expand(evidence, last), evidence.around.point
        (root, centre), natural = evidence.around.arrays, np.array(self.natural)
        slope = jnp.exp(point * natural)
        columns = root * jnp.eye(len(evidence.point), len(point), dtype=point.dtype) * slope
        distance = jnp.where(natural, slope, point) - centre
        local = data.local.merge(local_model(evidence.form, root * distance, columns))
        memo = data.memo._replace(rss=data.cost, dispersion=data.cost, misfit=data.cost)
        return Expansion(local, local.squares, None, memo)

    def settle(self, memo: Memo, cost: Array) -> Memo:
        return memo


@dataclasses.dataclass(frozen=True)
class Binned(Squares):
    """Least squares with weights from the scatter of the residuals at each level of the model."""

    label = "least squares, with weights from binned residuals"

    @staticmethod
    def weights(fitted: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """The inverse variance of each sample, interpolated among bins of equal counts."""
        present = np.isfinite(residuals)
        level, squares = fitted[present], residuals[present] ** 2
        if not squares.any():
            return np.ones(fitted.shape)
        bins = np.array_split(
            np.argsort(level), max(min(len(level) // 20, int(len(level) ** 0.4)), 1)
        )
        centres, variances = np.transpose([(level[i].mean(), squares[i].mean()) for i in bins])
        variances = np.maximum(variances, 1e-8 * variances.max())
        return np.nan_to_num(np.exp(-np.interp(fitted, centres, np.log(variances))))


def output_counts(evidence: Evidence) -> Array:
    """How many real numbers each output has. Outputs lie along the last axis."""
    used = evidence.used.reshape(-1, evidence.y.shape[-1]).astype(evidence.point.dtype)
    return jnp.sum(used, axis=0) * (1 + jnp.iscomplexobj(evidence.y))


def output_variances(evidence: Evidence, residual: Array) -> Array:
    """The mean squared residual of each output."""
    counts = jnp.maximum(output_counts(evidence), 1)
    weighted = jnp.where(evidence.used, squared(evidence.y) * evidence.whitener**2, 0)
    squares, sizes = (a.reshape(-1, len(counts)).sum(0) for a in (squared(residual), weighted))
    number = jnp.finfo(counts.dtype)
    return jnp.maximum(squares, number.eps**2 * sizes) / counts + number.tiny**0.5


def _whiten(value: Array, columns: Columns, y: Array, matrices: Array) -> tuple[Array, Columns]:
    vectors = jnp.concatenate([jnp.asarray(columns), (value - y)[None]])
    groups = jnp.where(jnp.isnan(y), 0, vectors).reshape(len(vectors), -1, matrices.shape[-1])
    white = jnp.einsum("gij,vgj->vgi", matrices.astype(y.dtype), groups)
    return white[-1], white[:-1]
