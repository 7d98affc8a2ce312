"""The part of a `Fit` that goes back to the model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxid.base.arrays import MOST_OUTPUTS, frozen
from jaxid.base.options import read_choice
from jaxid.base.parameters import Names
from jaxid.criteria.noise import read_noise
from jaxid.criteria.robust import OUTLYING
from jaxid.display.checks import ResidualChecks
from jaxid.estimation import prediction
from jaxid.estimation.findings import Findings, plain
from jaxid.estimation.inference import posterior, profiles, resampling
from jaxid.estimation.inputs import BatchAxis, Inputs, prepared, read_inputs
from jaxid.estimation.task import Task
from jaxid.solvers.status import warn
from jaxid.uncertainty import covariance, intervals


class Inferences(Findings):
    """Predictions, intervals and diagnostics."""

    def predict(self, x: Any = ..., *, batched: Names | None = None) -> np.ndarray:
        """The fitted model at `x`, by default the `x` of the fit.

        For a batch, the same parts of `x` carry the batch axis as in the fit, or those named.
        """
        if x is ...:
            return self._fitted.copy()
        return prediction.predict(self._task, self._found.values, self._inputs(x, batched))

    def band(
        self, x: Any = ..., kind: str = "confidence", level: float = 0.95, *, sigma: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The low and high edges of a pointwise band around `predict(x)`.

        A "confidence" band holds the true curve, and a "prediction" band a new measurement. Where
        the fit's noise differs among samples, the latter needs the `sigma` of the new ones.
        """
        read_choice(kind, "kind", ("confidence", "prediction"))
        inputs = None if x is ... else self._inputs(x, None)
        centre, variance = self.predict(x), self._variance(self._task, inputs)
        if kind == "prediction":
            variance = variance + self._each_noise(centre, sigma, inputs)[..., None]
        return self._around(centre, np.sqrt(variance), level)

    def derive(self, function: Callable[[Any], Any], level: float = 0.95) -> intervals.Derived:
        """The value of `function(params)`, a number or an array, with its error and interval."""
        task = dataclasses.replace(self._task, model=lambda p, _: jnp.asarray(function(p)))
        inputs = read_inputs(None, task.x.reading, BatchAxis((), None))
        value = prediction.predict(task, self._found.values, inputs)
        errors = np.sqrt(self._variance(task, inputs))
        parts = value, errors.view(value.dtype)[..., 0], *self._around(value, errors, level)
        return intervals.Derived(*[part[()] for part in parts])

    def confint(
        self, level: float = 0.95, method: str = "wald", *, draws: int = 1000, seed: int = 0
    ) -> dict[str, tuple[Any, Any]]:
        """For each name, the low and high ends of a confidence interval.

        "wald" is the estimate plus or minus a multiple of its error. "profile" follows the
        likelihood, and so a model's curvature. "bootstrap" takes percentiles of `draws` refits.
        """
        task, quantile = self._task, self._quantile(level)
        if read_choice(method, "method", ("wald", "profile", "bootstrap")) == "wald":
            free = task.layout.free
            values, errors = (np.asarray(a)[..., free] for a in (self._found.values, self._errors))
            half_width = quantile[..., None] * errors
            ends: Any = intervals.wald(
                values, half_width, task.layout.space.log, task.low, task.high
            )
        else:
            ends = np.moveaxis(
                self._each(lambda fit: fit._refitted(method, level, draws, seed)), -2, 0
            )
        low, high = map(self._by_name, ends)
        return {name: (low[name], high[name]) for name in self.names}

    def profile(self, level: float = 0.95, points: int = 21) -> profiles.Profile:
        """The profile likelihood of each parameter, across its interval. It has a `plot`."""
        self._alone("profile")
        return profiles.profile(
            self._task, self._found, float(self._quantile(level)), level, points
        )

    def ellipse(self, first: str, second: str, level: float = 0.95) -> np.ndarray:
        """Points around the joint confidence region of two parameters, as two rows."""
        self._alone("ellipse")
        if not (self.identified.get(first) and self.identified.get(second)):
            raise ValueError(f"{first!r} and {second!r} must be in `names`, and be determined.")
        pair = [self.names.index(first), self.names.index(second)]
        centre, known = (
            self._found.values[self._task.layout.free][pair],
            self._task.criterion.absolute,
        )
        return intervals.ellipse(centre, self.cov[np.ix_(pair, pair)], level, self.dof, known)

    def sample(self, draws: int = 1000, *, chains: int = 4, seed: int = 0) -> posterior.Posterior:
        """Posterior draws, so many from each chain. It needs the `mcmc` extra.

        Without a prior, a parameter is uniform within its bounds, or its logarithm if in `log`.
        """
        self._alone("sample")
        return posterior.sample(self._task, self._found, draws, chains, seed)

    @functools.cached_property
    def outliers(self) -> np.ndarray:
        """Which samples lie more than 2.5 noise deviations from the model."""
        return frozen(np.abs(self.residuals) > OUTLYING * self._deviations)

    @property
    def leverage(self) -> np.ndarray:
        """How far each sample pulls its own prediction, from 0 to 1."""
        return self._each(lambda fit: prediction.influence(fit._task, fit._found.values)[1])

    @property
    def condition(self) -> Any:
        """The condition number of the weighted Jacobian, with its columns scaled to length 1."""
        singular = self._each(lambda fit: prediction.influence(fit._task, fit._found.values)[0])
        with np.errstate(divide="ignore"):
            return plain(singular[..., 0] / singular[..., -1])

    def check_residuals(self) -> ResidualChecks:
        """Test the residuals for trends, correlation, heavy tails and a spread that varies."""
        self._alone("check_residuals")
        with np.errstate(invalid="ignore"):
            standardised = self.residuals / np.where(
                np.isinf(self._deviations), np.nan, self._deviations
            )
        shape = self._fitted.shape
        outputs = shape[1] if len(shape) == 2 and shape[1] <= MOST_OUTPUTS else 1
        columns = [a.reshape(-1, outputs).view(float) for a in (standardised, self._fitted)]
        return ResidualChecks(*columns)

    @functools.cached_property
    def _deviations(self) -> np.ndarray:
        """Of each sample's noise."""
        return self._each(lambda fit: resampling.deviations(fit._task, fit._found, fit._fitted))

    @functools.cached_property
    def _entangled(self) -> list[tuple[list[str], list[str]]]:
        """Groups of parameters that are not determined, each with the combinations that are."""
        task, found = self._task, self._found
        if found.factor is None or not found.lost.any():
            return []

        def model(free_values: np.ndarray) -> np.ndarray:
            values = found.values.astype(float)
            values[task.layout.free] = free_values
            return prediction.predict(task, values, None)

        parts = covariance.decompose(found.factor)
        return covariance.combinations(parts, self.names, found.values[task.layout.free], model)

    def _refitted(self, method: str, level: float, draws: int, seed: int) -> Any:
        """The ends of one fit's intervals, by refitting."""
        task, found = self._task, self._found
        if not self.status.started:
            return np.full((2, len(self.names)), np.nan)
        if method == "profile":
            return profiles.interval(task, found, float(self._quantile(level)))
        refits = resampling.bootstrap(task, found, draws, seed)
        if len(refits) < 0.9 * draws:
            message = f"Only {len(refits)} of {draws} bootstrap refits converged."
            warn(f"{message} The intervals may be too narrow.")
        box = np.array([task.low, task.high])
        ends = (
            np.quantile(refits, [(1 - level) / 2, (1 + level) / 2], axis=0) if len(refits) else box
        )
        return np.where(found.lost > 0, box, ends)

    def _variance(self, task: Task, inputs: Inputs | None) -> np.ndarray:
        """Of the result of a task's model, with a last axis for the parts of a complex one."""
        found = self._found._replace(cov=self._unit_cov)
        return self._at_noise_level(prediction.variance(task, found, inputs))

    def _around(self, centre: np.ndarray, errors: np.ndarray, level: float) -> tuple[Any, Any]:
        half_width = covariance.rescaled(errors, self._quantile(level)).view(centre.dtype)[..., 0]
        return centre - half_width, centre + half_width

    def _each_noise(self, centre: np.ndarray, sigma: Any, inputs: Inputs | None) -> np.ndarray:
        """The variance of new measurements around `centre`."""
        if self._task.members is None:
            return np.broadcast_to(self._noise_variance(centre, sigma, inputs), centre.shape)
        members = enumerate(zip(self, centre, strict=True))
        return np.array(
            [fit._each_noise(c, sigma, inputs and inputs.select(i)) for i, (fit, c) in members]
        )

    def _noise_variance(self, centre: np.ndarray, sigma: Any, inputs: Inputs | None) -> Any:
        task = self._task
        if sigma is not None:
            return read_noise({"sigma": sigma}, centre.shape, lambda _: None).variance(centre.shape)
        if task.criterion.results == 2:
            return prediction.own_variance(task, self._found.values, inputs)
        variance = np.asarray(task.noise.variance(task.shape))
        if variance.ndim and np.all(variance == variance[:1]):
            variance = variance[0]
        elif variance.ndim and inputs is not None and not inputs.equals(task.x):
            raise ValueError(
                f"The fit's {task.noise.option} differs among its samples, so a prediction band "
                "at a new x needs the deviation there: pass sigma."
            )
        return variance * task.criterion.noise_variance(self._found, centre)

    def _quantile(self, level: float) -> Any:
        return np.asarray(intervals.quantile(level, self.dof, self._task.criterion.absolute))

    def _inputs(self, x: Any, batched: Names | None) -> Inputs:
        own = self._task.x
        if batched is None:
            batched = [
                path for path, flag in zip(own.tree.paths("x"), own.batched, strict=True) if flag
            ]
        if hasattr(self._task.model, "following") and not batched:
            x = self._task.model.following(x, own.build())
        x = prepared(self._task.model, x, batched)
        return read_inputs(x, own.reading, BatchAxis(batched, self._task.members))
