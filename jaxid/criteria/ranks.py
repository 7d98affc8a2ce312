"""Criteria that depend on the order or the signs of the residuals, and so have kinks or jumps."""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.base.options import read_count
from jaxid.criteria.criterion import Evidence, Memo, times
from jaxid.criteria.noise import Noise
from jaxid.criteria.order import NORMAL_MEDIAN, median, ranked
from jaxid.criteria.robust import OUTLYING, Resistant
from jaxid.solvers.objective import Expansion
from jaxid.solvers.residuals import local_model


@dataclasses.dataclass(frozen=True)
class Ranked(Resistant):
    """A cost of all the residuals together.

    Where it is rough its local model is flat: a search finds the point, and the model only gives
    the errors there.
    """

    global_search: ClassVar[bool] = True  # whether it has many local minima, even for a line

    @abc.abstractmethod
    def cost(self, residual: Array, evidence: Evidence) -> tuple[Array, Array | None]:
        """The cost, and for a smooth one a mask of the residuals whose squares it sums."""

    def variance(self, sizes: Array, evidence: Evidence, scale: Array) -> Array:
        """What multiplies the inverse of J'J in the covariance.

        The median of squares and the sign changes converge as the cube root of n, with no
        Gaussian limit. This is the variance of trimming one half, widened at that rate.
        """
        slower = jnp.maximum(1, evidence.survey.count / 200) ** (1 / 3)
        return scale**2 * slower / _trimmed_efficiency(jnp.full_like(scale, 0.5))

    def expand(self, evidence: Evidence, last: Memo) -> Expansion:
        residual, columns = evidence.weighted()
        cost, kept = self.cost(residual, evidence)
        sizes = lax.stop_gradient(jnp.abs(residual))
        bread = local_model(evidence.form, 0 * residual, columns)
        local = bread
        if kept is not None:
            local = local_model(evidence.form, *times(kept, residual, columns))
        scale = self.scale(sizes, evidence)
        dispersion = self.variance(sizes, evidence, scale) * evidence.dof
        memo = Memo(jnp.sum(sizes**2), dispersion, cost, scale[None], bread)
        return Expansion(local, cost, None, memo)

    def scale(self, sizes: Array, evidence: Evidence) -> Array:
        """The deviation of the samples that a first scale, from the median, shows to be sound."""
        used, count = evidence.used, evidence.survey.count
        first = median(sizes, used, count) / NORMAL_MEDIAN * (1 + 5 / evidence.dof)
        sound = used & (sizes <= OUTLYING * first)
        spare = jnp.maximum(jnp.sum(sound, dtype=count.dtype) - evidence.around.unknowns, 1)
        variance = jnp.sum(sizes**2, where=sound) / spare / 0.911  # what the cut leaves of it
        return jnp.sqrt(jnp.maximum(variance, evidence.least_variance))


@dataclasses.dataclass(frozen=True)
class LeastAbsolute(Ranked):
    """Σ |r|."""

    label = "least absolute residuals"
    roughness = "has a kink at its minimum"
    global_search = False

    def cost(self, residual: Array, evidence: Evidence) -> tuple[Array, None]:
        return jnp.sum(jnp.abs(residual)), None

    def variance(self, sizes: Array, evidence: Evidence, scale: Array) -> Array:
        # 1 / (2 f(0))², with the density from the residuals nearest to zero, past the exact zeros.
        near = jnp.ceil(jnp.minimum(2 * evidence.dof ** (2 / 3), evidence.dof / 2))
        width = ranked(sizes, evidence.used, evidence.around.unknowns + near)
        return (width * (evidence.dof + 1) / near) ** 2

    def loglik(self, found: Any, noise: Noise, y: np.ndarray) -> Any:
        with np.errstate(divide="ignore", invalid="ignore"):  # of Laplace noise
            own = -found.nobs * (np.log(2 * found.misfit / found.nobs) + 1)
        return own + noise.log_weight(y, bool(np.ndim(found.nobs)))


@dataclasses.dataclass(frozen=True)
class Minimax(Ranked):
    """max |r|. Its errors are for Gaussian noise, and so are too large for bounded noise."""

    label = "the least greatest residual"
    roughness = "has a kink at its minimum"
    global_search = False

    def cost(self, residual: Array, evidence: Evidence) -> tuple[Array, None]:
        return jnp.max(jnp.abs(residual)), None

    def scale(self, sizes: Array, evidence: Evidence) -> Array:
        return jnp.sqrt(jnp.sum(sizes**2) / evidence.dof)

    def variance(self, sizes: Array, evidence: Evidence, scale: Array) -> Array:
        count = jnp.maximum(evidence.survey.count, 2)  # the variance of a Gaussian midrange
        return scale**2 * jnp.maximum(1, np.pi**2 / 24 * count / jnp.log(count))


@dataclasses.dataclass(frozen=True)
class LTS(Ranked):
    """Least trimmed squares: the sum of the `h` smallest r², by default (n + p + 1) // 2."""

    h: int | None = None

    label = "least trimmed squares"

    def __post_init__(self) -> None:
        if self.h is not None:
            read_count(self.h, "h")

    def rank(self, count: Any, unknowns: int) -> Any:
        """`h` for this many samples."""
        return (count + unknowns + 1) // 2 if self.h is None else count.clip(max=self.h)

    def cost(self, residual: Array, evidence: Evidence) -> tuple[Array, Array | None]:
        squares, used = residual**2, evidence.used
        rank = self.rank(evidence.survey.count, evidence.around.unknowns)
        edge = ranked(squares, used, rank)
        kept = used & (squares <= edge)
        tied = jnp.sum(kept, dtype=edge.dtype) - rank
        return jnp.sum(squares, where=kept) - tied * edge, kept

    def variance(self, sizes: Array, evidence: Evidence, scale: Array) -> Array:
        count = evidence.survey.count
        return scale**2 / _trimmed_efficiency(self.rank(count, evidence.around.unknowns) / count)


@dataclasses.dataclass(frozen=True)
class LMS(LTS):
    """Least median of squares: the `h`-th smallest r², by default n // 2 + 1."""

    label = "the least median of squares"
    roughness = "has a kink at each of its many minima"

    def rank(self, count: Any, unknowns: int) -> Any:
        return count // 2 + 1 if self.h is None else count.clip(max=self.h)

    def cost(self, residual: Array, evidence: Evidence) -> tuple[Array, None]:
        rank = self.rank(evidence.survey.count, evidence.around.unknowns)
        return ranked(residual**2, evidence.used, rank), None

    variance = Ranked.variance


@dataclasses.dataclass(frozen=True)
class SignChanges(Ranked):
    """Minus the number of sign changes from each residual to the next along the first axis."""

    label = "the most sign changes"
    roughness = "is a count, with no slope"
    default_method = "random"

    def cost(self, residual: Array, evidence: Evidence) -> tuple[Array, None]:
        signs = jnp.sign(residual)
        # A gap takes the sign of the last sample before it.
        _, filled = lax.scan(lambda last, s: (jnp.where(s == 0, last, s),) * 2, signs[0], signs)
        return -jnp.sum(jnp.maximum(-filled[1:] * filled[:-1], 0)), None


def _trimmed_efficiency(share: Array) -> Array:
    """That of least squares on this share of the smallest residuals, under Gaussian noise."""
    edge = lax.erf_inv(jnp.minimum(share, 0.99999))  # in units of √2 deviations
    return share - 2 / math.sqrt(math.pi) * edge * jnp.exp(-(edge**2))
