"""What every criterion provides. A criterion knows nothing of the method that minimises it.

Its cost is twice a negative log-likelihood, or a sum of squares. Around a point it is modelled as a
sum of squared *working residuals* that have the same gradient.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import linalg
from jaxid.criteria.noise import Noise
from jaxid.solvers.objective import Expansion
from jaxid.solvers.quadratic import Quadratic
from jaxid.solvers.residuals import Columns, each


class Survey(NamedTuple):
    """What one pass over a member's data shows."""

    count: Array  # type: ignore[assignment]  # of real numbers
    level: Array  # the length of the weighted data
    invalid: Array
    bad_noise: Array


class Surroundings(NamedTuple):
    """What only some criteria need."""

    point: Array  # whole, where the evidence has fewer columns
    arrays: Any  # the criterion's own, from `traced`
    x: Sequence[Array]
    value_at: Callable[[Sequence[Array]], Array]  # the model at this point, for another x

    @property
    def unknowns(self) -> int:
        return len(self.point)


class Evidence(NamedTuple):
    """One member's data, and its model at one point."""

    linearise: Callable[..., tuple[Array, Columns]]  # of the point, and optionally another x
    point: Array
    y: Array
    whitener: Array
    survey: Survey
    form: type[Quadratic]
    around: Surroundings

    @property
    def used(self) -> Array:
        """Which samples count."""
        return ~jnp.isnan(self.y) & (self.whitener != 0)

    @property
    def dof(self) -> Array:
        """The samples less the unknowns, and at least 1."""
        return jnp.maximum(self.survey.count - self.around.unknowns, 1)

    @property
    def least_variance(self) -> Array:
        """A floor for an estimated variance, which exact data would take to zero."""
        number = jnp.finfo(self.point.dtype)
        return (number.eps * self.survey.level) ** 2 / self.survey.count + number.tiny**0.5

    def weighted(self) -> tuple[Array, Columns]:
        """The weighted residuals and their columns."""
        return weigh(*self.linearise(self.point), self.y, self.whitener)[:2]


class Memo(NamedTuple):
    """What a criterion found at a point, beside its cost."""

    rss: Any
    dispersion: (
        Any  # over the degrees of freedom, it scales the covariance, unless that is absolute
    )
    misfit: Any  # the data's part of the cost
    noise: Any  # a vector of estimated noise parameters
    bread: Any = None  # the local model that the covariance inverts, if not the cost's own
    meat: Any = None  # that of the gradient's variance, where the covariance is a sandwich


@dataclasses.dataclass(frozen=True)
class Criterion(abc.ABC):
    """A cost, with the statistics that go with it. Its fields are settings, and hashable."""

    label: ClassVar[str]
    domain: ClassVar[str] = "The cost overflows at the start. Check p0 and the units."
    stall: ClassVar[str] = ""  # what else can stall a search, with a leading space
    results: ClassVar[int] = 1  # how many arrays the model returns
    has_bread: ClassVar[bool] = False
    observed: ClassVar[bool] = False  # whether the covariance inverts the cost's exact Hessian
    is_likelihood: ClassVar[bool] = True
    default_method: ClassVar[str] = "lm"
    roughness: ClassVar[str | None] = None  # why methods with derivatives cannot minimise it
    in_data_units: ClassVar[bool] = False  # whether the working residuals are in the data's units

    @property
    def absolute(self) -> bool:
        """Whether the covariance needs no estimate of the noise level."""
        return False

    @property
    def has_meat(self) -> bool:
        return False

    @property
    def correlated(self) -> bool:
        """Whether the whitener is a set of matrices, and not a factor for each sample."""
        return False

    @property
    def pilot(self) -> "Criterion | None":
        """A criterion with fewer local minima, whose estimate is the start for this one."""
        return None

    @abc.abstractmethod
    def expand(self, evidence: Evidence, last: Memo) -> Expansion:
        """The cost around `evidence.point`. `last` is from the best point so far, or blank."""

    def traced(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple["Criterion", Any]:
        """The criterion as compiled code takes it: hashable, and with its arrays apart."""
        return self, None

    def noise_size(self, shape: tuple[int, ...]) -> int:
        """The length of `Memo.noise` for data of this shape."""
        return 0

    def noise_count(self, shape: tuple[int, ...]) -> int:
        """How many noise parameters are estimated."""
        return self.noise_size(shape)

    def blank(self, local: Quadratic, shape: tuple[int, ...]) -> Memo:
        """A memo of zeros."""
        zero = jnp.zeros((), local.matrix.dtype)
        kept = [local if flag else None for flag in (self.has_bread, self.has_meat)]
        return Memo(zero, zero, zero, jnp.zeros(self.noise_size(shape), zero.dtype), *kept)

    def settle(self, memo: Memo, cost: Array) -> Memo:
        """`memo` after the last step, which is not evaluated, has brought the cost to `cost`."""
        return memo

    def count(self, memo: Memo, surveyed: Array) -> Array:
        """How many samples took part."""
        return surveyed

    def is_invalid(self, y: Any) -> Array:
        """Which data cannot be."""
        return jnp.isinf(y)

    def survey(self, y: Array, whitener: Array) -> Survey:
        """Count and check the data."""
        factor = whitener
        if self.correlated:
            factor = jnp.diagonal(whitener, axis1=-2, axis2=-1)
            y = y.reshape(-1, factor.shape[-1])
        used = ~jnp.isnan(y) & (factor != 0)
        square = jnp.where(used, (jnp.abs(y) * factor) ** 2, 0)
        flags = used, used & self.is_invalid(y), used & jnp.isnan(factor)
        count, invalid, bad_noise, squares = linalg.sums(
            [*[flag.astype(square.dtype) for flag in flags], square]
        )
        parts = 1 + jnp.iscomplexobj(y)
        return Survey(parts * count, jnp.sqrt(squares), invalid > 0, bad_noise > 0)

    # On the host. `found` is the fit's `Estimates`, with or without a batch axis.

    def loglik(self, found: Any, noise: Noise, y: np.ndarray) -> Any:
        """The log-likelihood, here for a misfit of Σ r² / v + ln v."""
        weight = noise.log_weight(y, bool(np.ndim(found.nobs)))
        return weight - (found.misfit + found.nobs * np.log(2 * np.pi)) / 2

    def noise_estimate(self, found: Any) -> Any:
        """What `Fit.noise` returns."""
        return None

    def draw(self, rng: np.random.Generator, centre: np.ndarray, count: int) -> np.ndarray | None:
        """New data sets around the prediction `centre`, if the criterion says how they scatter."""
        return None

    def noise_variance(self, found: Any, centre: np.ndarray) -> Any:
        """The variance of a measurement of unit weight around the prediction `centre`."""
        raise ValueError(f"A fit by {self.label} does not say how a measurement scatters.")


def weigh(value: Array, columns: Columns, y: Array, factor: Array) -> tuple[Array, Columns, None]:
    """Weighted residuals and their columns. A missing sample gives zeros, whatever the model."""
    used, factor = ~jnp.isnan(y) & (factor != 0), factor.astype(y.dtype)

    def scaled(vector: Array) -> Array:
        return jnp.where(used, vector * factor, 0)

    return scaled(value - y), each(scaled, columns), None


def times(factor: Array, residual: Array, columns: Columns) -> tuple[Array, Columns]:
    """Residuals and their columns with each sample multiplied by a real factor."""
    factor = factor.astype(residual.dtype)
    return residual * factor, each(lambda column: column * factor, columns)


def squared(residual: Array) -> Array:
    """|residual|², as real numbers."""
    return (residual * residual.conj()).real
