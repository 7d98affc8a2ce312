"""What a filter returns."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.display import tracks
from jaxid.display.report import Report, as_html, as_text
from jaxid.filters.kalman import Sample, Update, measured
from jaxid.recursive.consistency import Consistency, check_consistency
from jaxid.solvers.status import warn


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Names:
    """The columns of a nonlinear filter's `mean`. A pytree has no leaves of text."""

    states: tuple[str, ...]
    params: tuple[str, ...]


class Filtered(NamedTuple):
    """The results of a filter or smoother, with a row for each sample. A live step gives one row.

    Attributes:
        mean, cov: The state given the samples so far, or from a smoother given them all. A
            variance is infinite until the data have made up for a diffuse start.
        predicted: The outputs given the samples before, also where they are missing.
        innovations, innovation_cov: `y - predicted`, and its covariance.
        normalized: The innovations made independent and of unit variance, in the order of the
            outputs. They are NaN where a value takes no part in the likelihood.
        sample_loglik, loglik: Each sample's log-likelihood, and their sum so far. Values that are
            missing, that were certain, or that served to fix a diffuse start take no part.
        t: The time of each sample.
        params: The columns of `mean` that are parameters, by name, if the filter estimates any.
        labels: The source of `names`, if the model names its states.
    """

    mean: Any
    cov: Any
    predicted: Any
    innovations: Any
    innovation_cov: Any
    normalized: Any
    sample_loglik: Any
    loglik: Any = None
    t: Any = None
    params: Any = None
    labels: Names | None = None

    @classmethod
    def of(cls, update: Update, sample: Sample) -> "Filtered":
        """One row, from a step's results."""
        found, seen = update.weighing, measured(sample)
        return cls(
            update.mean,
            found.cov,
            update.predicted,
            jnp.where(seen, jnp.where(seen, sample["y"], 0) - update.predicted, np.nan),
            found.innovation_cov,
            jnp.where(found.scales == 0, np.nan, update.surprises * found.scales),
            update.loglik,
        )

    @property
    def stderr(self) -> Any:
        """The standard deviation of each state."""
        return self.cov.diagonal(0, -2, -1) ** 0.5

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each column of `mean`."""
        if self.labels is None:
            return tuple(f"state {i}" for i in range(self.mean.shape[-1]))
        return self.labels.states + self.labels.params

    def consistency(self, level: float = 0.99) -> Consistency:
        """Test that the innovations are centred, white, and as large as the model expects."""
        tracks.check_one_series(self.mean, "consistency")
        return check_consistency(self.normalized, level)

    def plot(self, states: Any = None, level: float = 0.95) -> Any:
        """Draw each state with its band. `states` has names or positions, or a dict of them."""
        from jaxid.display import filter_plots

        return filter_plots.plot_tracks(self.t, self.mean, self.stderr, self.names, states, level)

    def to_pandas(self) -> Any:
        """The states and their errors, as a DataFrame with a row for each time."""
        return tracks.frame(self.t, self.mean, self.stderr, self.names)

    def __repr__(self) -> str:
        return as_text(self._report())

    def _repr_html_(self) -> str:
        return as_html(self._report())

    def _report(self) -> Report:
        if not tracks.is_printable(self.mean, self.cov, self.loglik):
            return Report(f"Filtered, with the mean {self.mean}.", [], [], [])
        facts = [("log-likelihood", f"{np.sum(self.loglik):.8g}")]
        return tracks.report("state", self.mean, self.stderr, self.names, facts)


def finished(result: Filtered, t: Any, vector: bool, cause: str) -> Filtered:
    """A record's results with their times, after a warning that names the `cause` of a failure.

    If `y` was a `vector`, so is all that belongs to its one output.
    """
    if not xla.is_traced(result) and np.isnan(result.mean[..., -1, :].sum() + result.loglik).any():
        lost = np.isnan(result.mean).any(axis=-1) | np.isnan(result.sample_loglik)
        warn(f"The filter failed at sample {lost.nonzero()[-1].min()}: {cause}.")
    names = ("predicted", "innovations", "normalized") if vector else ()
    return result._replace(t=t, **{name: getattr(result, name)[..., 0] for name in names})
