"""`Fit`: the one result of every estimator."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.display import report
from jaxid.estimation import staging, storage
from jaxid.estimation.inference.inferences import Inferences
from jaxid.estimation.task import Task
from jaxid.solvers.status import warn
from jaxid.solvers.stopping import read_limits


class Fit(Inferences, report.Shown):
    """Estimates, how far they can be trusted, and how the search ended. It is immutable.

    From `fit_batch` every field has the batch axis first, and `fit[i]` is one member.
    """

    @functools.cached_property
    def model(self) -> Any:
        """The function that was fitted, or the system that an estimator of systems found."""
        model = self._task.model
        model = model.load() if isinstance(model, storage.StoredModel) else model
        return model.estimated(self) if hasattr(model, "estimated") else model

    def resume(
        self, *, max_iterations: int | None = None, tol: Any = None, progress: Any = None
    ) -> "Fit":
        """Continue from the best point, as after an interrupt or `max_iterations`."""
        task = self._task.continued(self._found.values)
        limits = task.limits._replace(max_iterations=task.method.max_iterations)
        task.limits = read_limits(tol, max_iterations, limits)
        with xla.precision(task.dtype):
            on_device = not isinstance(self._found.values, np.ndarray)
            return solved(task, progress, self._found.cov is not None, on_device)

    def plot(self, x: Any = None, level: float = 0.95) -> Any:
        """Draw the data, the fit with its bands, and the residuals. Returns the figure.

        `x` gives the horizontal axis. By default it is the model's first variable, on a log scale
        if its values are spread over decades. Where several variables make that a zigzag, it is the
        prediction. For a batch, this draws the distribution of each estimate, and for a joint fit
        each experiment.
        """
        from jaxid.display import joint_plots, plots

        if self._task.members is not None:
            return plots.plot_batch(self)
        if x is None and joint_plots.has_panels(self):
            return joint_plots.plot_joint(self)
        return plots.plot_fit(self, x, level)

    def plot_ellipses(self, levels: Sequence[float] = (0.68, 0.95)) -> Any:
        """Draw the joint confidence regions of each pair of parameters. Returns the figure."""
        from jaxid.display import uncertainty_plots

        self._alone("plot_ellipses")
        return uncertainty_plots.plot_ellipses(self, levels)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each parameter, or for a batch a row for each member."""
        return report.frame(self)

    def _report(self) -> report.Report:
        return report.summarise(self)

    def __getstate__(self) -> dict[str, Any]:
        # What needs the model is stored too, so that a report opens where the model does not.
        names = () if self._task.members else ("fitted", "entangled")
        derived = {name: getattr(self, f"_{name}") for name in names}
        return storage.store(staging.Solved(self._task, self._found, self._census), derived)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        solved, derived = storage.restore(stored)
        Fit.__init__(self, *solved)
        vars(self).update({f"_{name}": value for name, value in derived.items()})


def solved(task: Task, progress: Any, keep_cov: bool = True, on_device: bool = False) -> Fit:
    """Solve a task at its precision, which must be the current one, and warn of any failure."""
    result = attempted(task, progress, keep_cov, on_device)
    return warned(task.model.amend(result) if hasattr(task.model, "amend") else result)


def attempted(task: Task, progress: Any, keep_cov: bool = True, on_device: bool = False) -> Fit:
    """As `solved`, but silent, and before the model has amended the result."""
    return Fit(*staging.estimate(task, progress, keep_cov, on_device))


def warned(result: Fit) -> Fit:
    """`result`, after a warning if it failed."""
    success = result.success
    if success is not True and not np.all(success):
        warn(result.message)
    return result
