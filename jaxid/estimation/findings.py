"""The part of a `Fit` that reads off what the search found."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import frozen
from jaxid.display import report
from jaxid.estimation import prediction
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.starts import Census, Minimum
from jaxid.estimation.task import Task
from jaxid.solvers import messages
from jaxid.solvers.status import Status
from jaxid.uncertainty import covariance

_STATUSES = np.array(list(Status), object)


class Findings:
    """The estimates, the end of the search and the quality of the fit, for one or a batch."""

    _task: Task
    _found: Estimates
    _census: Census | None

    def __init__(self, task: Task, found: Estimates, census: Census | None = None) -> None:
        vars(self).update(_task=task, _found=found, _census=census)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A Fit is immutable, so {name!r} cannot be set.")

    @property
    def names(self) -> tuple[str, ...]:
        """The free parameters, flattened, in the order in which they were written."""
        return self._task.layout.names

    @property
    def params(self) -> Any:
        """The estimates, in the shape of `p0`."""
        return self._tree(self._found.values)

    @property
    def stderr(self) -> Any:
        """The standard errors, in the shape of `p0`: 0 if fixed, and inf if not determined."""
        return self._tree(self._errors)

    @functools.cached_property
    def cov(self) -> Any:
        """The covariance of the parameters in `names`."""
        return frozen(self._at_noise_level(self._unit_cov))

    @property
    def identified(self) -> dict[str, Any]:
        """For each name, whether the data determine that parameter."""
        return self._by_name(self._found.lost == 0)

    @property
    def at_bound(self) -> dict[str, Any]:
        """For each name, whether the estimate lies on a bound."""
        return self._by_name(self._found.at_bound != 0)

    @property
    def success(self) -> Any:
        """Whether the point passed the test of a minimum, and each parameter has an effect."""
        return plain(self._found.status == Status.CONVERGED.value)

    @functools.cached_property
    def status(self) -> Any:
        """How the search ended: a `Status`."""
        return frozen(_STATUSES[self._found.status.astype(int)])

    @functools.cached_property
    def message(self) -> str:
        """How the search ended, in words. For a batch, a count of each status."""
        found = self._found
        if self._task.members is not None:
            return report.tally(found.status.astype(int))
        idle = [name for name, lost in zip(self.names, found.lost, strict=True) if lost == 2]
        text = messages.describe(self.status, self.iterations, found.distance, idle)
        text += self._task.criterion.stall * (self.status == Status.STALLED)
        failed = self.status.started and self.status not in (Status.CONVERGED, Status.INTERRUPTED)
        return text + self._task.explanation(found.values) if failed else text

    @property
    def iterations(self) -> Any:
        """The number of trial steps."""
        return plain(self._found.iterations.astype(int))

    @property
    def minima(self) -> list[Minimum]:
        """The distinct minima that `starts` led to, lowest first."""
        if self._census is None:
            raise AttributeError("Only one fit with several `starts` has a list of minima.")
        rows = zip(*self._census[:3], strict=True)
        return [Minimum(float(cost), self._tree(values), int(n)) for cost, values, n in rows]

    @property
    def skipped_starts(self) -> int:
        """How many of `starts` were left out, since the model is not finite there."""
        return self._census.skipped if self._census else 0

    @functools.cached_property
    def residuals(self) -> np.ndarray:
        """The data minus the model, not weighted, with NaN where data are missing."""
        return frozen(self._task.data() - self._fitted)

    @property
    def rss(self) -> Any:
        """The sum of squared weighted residuals. With known noise it is chi-square."""
        return plain(self._found.rss)

    @property
    def nobs(self) -> Any:
        """The number of data points used. A complex one counts twice."""
        return plain(self._found.nobs.astype(int))

    @property
    def rank(self) -> Any:
        """The number of parameter combinations that the data determine."""
        return plain(self._found.rank.astype(int))

    @property
    def defect(self) -> Any:
        """The number that they leave open."""
        return plain(np.maximum(len(self.names) - self._found.rank, 0).astype(int))

    @property
    def dof(self) -> Any:
        """The data points less the number of parameter combinations that they determine."""
        return plain((self._found.nobs - self._found.rank).astype(int))

    @functools.cached_property
    def loglik(self) -> Any:
        """The log-likelihood at the estimates."""
        task = self._task
        return plain(task.criterion.loglik(self._found, task.noise, task.data()))

    @property
    def cost(self) -> Any:
        """The value that was minimised: for least squares, `rss`."""
        return plain(self._found.cost)

    @property
    def noise(self) -> Any:
        """The estimated noise of a sample of unit weight, or None if none was estimated.

        It is a deviation, or one for each output; for "full" noise a covariance; for "proportional"
        and "combined" noise the b, or the (a, b), of a + b |f|; and for a robust loss its scale.
        """
        estimate = self._task.criterion.noise_estimate(self._found)
        return None if estimate is None else plain(estimate)

    @property
    def aic(self) -> Any:
        """-2 loglik + 2 k, where k counts the free parameters and the noise parameters."""
        return -2 * self.loglik + 2 * self._estimated

    @property
    def aicc(self) -> Any:
        """AIC + 2 k (k + 1) / (n - k - 1), for few samples."""
        k = self._estimated
        with np.errstate(divide="ignore"):
            return self.aic + 2 * k * (k + 1) / np.maximum(self.nobs - k - 1, 0)

    @property
    def fpe(self) -> Any:
        """Akaike's final prediction error, (rss / n) (n + p) / (n - p)."""
        found = self._found
        with np.errstate(divide="ignore", invalid="ignore"):
            return plain(
                found.rss / found.nobs * (found.nobs + found.rank) / (found.nobs - found.rank)
            )

    @property
    def bic(self) -> Any:
        """-2 loglik + k ln n."""
        return -2 * self.loglik + self._estimated * np.log(np.maximum(self.nobs, 1))

    def __len__(self) -> int:
        if self._task.members is None:
            raise TypeError("This is one fit, not a batch. Its estimates are in `params`.")
        return self._task.members

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        """One member, or for a slice, a mask or a list of positions a smaller batch."""
        if isinstance(index, str):
            raise TypeError(f"Index a batch by position. For a parameter, use params[{index!r}].")
        if isinstance(index, int | np.integer):
            index = range(len(self))[operator.index(index)]
        else:
            index = np.arange(len(self))[index]
        with xla.precision():
            return type(self)(self._task.select(index), self._found.select(index))

    @functools.cached_property
    def _fitted(self) -> np.ndarray:
        return prediction.predict(self._task, self._found.values, None)

    @property
    def _errors(self) -> Any:
        with xla.precision_of(self._found.errors):
            return self._task.layout.spread(self._found.errors)

    @property
    def _estimated(self) -> Any:
        # The rank exceeds the names where a model estimates more, such as its initial state.
        count = np.maximum(self._found.rank, len(self.names)).astype(int)
        return plain(count + self._task.criterion.noise_count(self._task.shape))

    @property
    def _unit_cov(self) -> Any:
        if self._found.cov is None:
            raise AttributeError("This batch kept no covariance, as it was fitted with cov=False.")
        return self._found.cov

    def _at_noise_level(self, unit: Any) -> Any:
        with xla.precision_of(unit):
            return covariance.rescaled(unit, self._found.level(self._task.absolute))

    def _each(self, function: Callable[[Any], Any]) -> np.ndarray:
        """What a function of one fit gives, for each member if this is a batch."""
        return np.asarray(function(self) if self._task.members is None else [*map(function, self)])

    def _alone(self, what: str) -> None:
        if self._task.members is not None:
            raise TypeError(f"{what} is for one fit. Take a member of the batch, as in fit[0].")

    def _tree(self, values: Any) -> Any:
        with xla.precision_of(values):
            return self._task.layout.build(frozen(values))

    def _by_name(self, table: np.ndarray) -> dict[str, Any]:
        return {name: plain(table[..., i]) for i, name in enumerate(self.names)}


def plain(value: Any) -> Any:
    """A Python number for one fit, and a read-only array for a batch."""
    return frozen(value) if value.ndim else value.item()
