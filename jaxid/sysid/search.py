"""Run the core solver from several starts, and keep the best. Every estimator goes through here."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.base.parameters import as_names, flatten_parameters, layout_of
from jaxid.criteria.squares import Ridge
from jaxid.estimation.fitting import posed
from jaxid.estimation.inputs import BatchAxis, read_inputs
from jaxid.estimation.result import Fit, attempted
from jaxid.estimation.task import Task
from jaxid.models.tracks import shared_length
from jaxid.solvers import methods
from jaxid.solvers.status import Status
from jaxid.sysid.objective import Predictor, Signals, Structure, lengthened
from jaxid.sysid.options import Options, is_cut_short, is_stopped, merged_bounds, stated_values
from jaxid.sysid.study import Study

_TOLERANCE, _ROUGH = 1e-4, 1e-2  # in standard errors: for the answer, and for a rival start
_HEAT, _FINAL = 12, 60  # iterations
_LEADERS = 3
_BETTER = 0.01  # in -2 log-likelihood
_UNFINISHED = Status.MAX_ITERATIONS, Status.STALLED
_ROUNDS = 30  # of going on
_NEARLY = 0.2  # in the logarithm of the variance


def flat(p: Any) -> np.ndarray:
    """The values of some parameters, in the order of their names."""
    return np.concatenate(flatten_parameters(p)[1], axis=None)


class Search:
    """One structure on one study. `like` is any member's parameters."""

    def __init__(
        self,
        study: Study,
        structure: Structure,
        like: Any,
        options: Options,
        *,
        bounds: Mapping[str, Any] | None = None,
        fixed: Iterable[str] = (),
        log: Iterable[str] = (),
        unstable: bool = False,
    ) -> None:
        self.study, self.options, self.like = study, options, like
        model = Predictor.of(study, structure, options.get("offset", True), unstable)
        self.model = dataclasses.replace(model, cov=options.get("cov", True))
        self.bounds = merged_bounds(bounds or {}, options.get("bounds") or {})
        self.fixed, self.log = (*fixed, *as_names(options.get("fixed"))), tuple(log)
        tree, leaves = flatten_parameters(like)
        self.layout = layout_of(tree, [leaf.shape for leaf in leaves], self.fixed, self.log)
        self.given, self.known = stated_values(self.layout, options)
        self.y = study.y[:, 0] if model.flat else study.y
        self.lag, self.variances = 0, np.ones(study.outputs)
        self._is_automatic = options.get("method") in ("auto", None)
        self._leaders: list[Fit] = []

    def pose(self, lag: int, variances: np.ndarray | None = None) -> Task:
        """Lay out the records for a system that looks `lag` samples back, at these noise levels."""
        self.lag = lag
        if variances is not None:
            self.variances = self._floored(variances)
        return self.pose_on(self.model.signals(self.study, lag, self.variances))

    def pose_on(self, x: Signals) -> Task:
        """Take `x` as the records that every attempt fits."""
        self.x, options, model = x, self.options, self.model
        criterion: dict[str, Any] = {"noise": "shared" if self.study.outputs == 1 else "per_output"}
        if ridge := options.get("ridge"):
            centre = tuple(np.nan_to_num(self.given)[self.layout.free])
            loss = Ridge(strength=ridge, centre=centre, natural=self.layout.space.log)
            criterion = {"loss": dataclasses.replace(loss, by_output=self.study.outputs > 1)}
        count = shared_length(len(self.y))
        self.task = posed(
            model,
            x.padded(count),
            lengthened(self.y, count, np.nan),
            self.like,
            **criterion,
            prior=options.get("prior"),
            bounds=self.bounds or None,
            fixed=self.fixed,
            log=self.log,
            method="lm" if self._is_automatic else options["method"],
            max_iterations=options.get("max_iterations"),
            tol=_TOLERANCE if options.get("tol") is None else options["tol"],
        )
        return self.task

    def attempt(
        self, values: np.ndarray, rough: bool = False, most: float = np.inf, **changes: Any
    ) -> Fit:
        """One run of the solver, from a start with the known values and within the bounds."""
        task = dataclasses.replace(self.task, **changes)
        values = np.where(np.isnan(self.known), values, self.known)
        values[self.layout.free] = values[self.layout.free].clip(task.low, task.high)
        limits = task.limits
        if self.options.get("max_iterations") is None and self._is_automatic:
            limits = limits._replace(max_iterations=min(limits.max_iterations, most))
        if rough:
            limits = limits._replace(gradient=max(_ROUGH, limits.gradient))
        task.values, task.limits = values, limits
        with xla.precision():
            return attempted(task, self.options.get("progress"), keep_cov=not rough)

    def best(self, starts: Iterable[Any], enough: Callable[[Fit], bool] = lambda _: False) -> Fit:
        """The best fit from the starts, which are tried until one is `enough`.

        They race: each takes a few steps, and only the leaders go on.
        """
        heats: list[Fit] = []
        errors = []
        for values in itertools.islice(self._with_guess(starts), self.options.get("starts")):
            try:
                heats.append(self.attempt(values, True, _HEAT) if heats else self._first(values))
            except ValueError as error:  # the predictor overflows from this start
                errors.append(error)
                continue
            if is_stopped(heats[-1]):
                return _stopped(min(heats, key=_cost))
            if len(heats) == 1 and enough(heats[0]):
                return heats[0]
        if not heats:
            raise errors[0]
        best = heats[0] if heats[0].success else None
        self._leaders = sorted(heats, key=_cost)
        for fit in self._leaders[:_LEADERS]:
            if best is None or not fit.success or gain(best, fit) > _BETTER:
                best = self.challenge(best, fit)
        assert best is not None
        return best

    def challenge(self, best: Fit | None, rival: Fit) -> Fit:
        """The better of `best` and what a rough fit comes to."""
        if best is not None and is_stopped(best):
            return best
        if rival.status == Status.MAX_ITERATIONS and not is_cut_short(rival, self.options):
            rival = self.continued(rival, rough=True)
        if is_stopped(rival):
            return _stopped(min(best or rival, rival, key=_cost))
        if best is not None and gain(best, rival) < (_BETTER if best.success else -_BETTER):
            return best
        rival = self.continued(rival) if rival.success else rival
        return rival if best is None or rival.success or gain(best, rival) > 0 else best

    def nearby(self, best: Fit, values: np.ndarray) -> Fit:
        """The better of `best` and a fit from `values`."""
        return self.challenge(best, self.attempt(values, True, _HEAT))

    def is_on_edge(self, fit: Fit) -> bool:
        """Whether a fit stands against the barrier of stability."""
        return self.model.is_on_edge(fit.params, self.x)

    def continued(self, fit: Fit, rough: bool = False, most: float = _FINAL, **changes: Any) -> Fit:
        """Another run from where `fit` stands."""
        found = self.attempt(fit._found.values, rough, most, **changes)._found
        return Fit(self.task, found._replace(iterations=found.iterations + fit.iterations))

    def refined(self, fit: Fit) -> Fit:
        """`fit` carried to its end.

        One that ends against the barrier of stability gives way to a minimum nearly as low.
        """
        fit = self._ended(fit)
        if fit.success or is_cut_short(fit, self.options) or not self.is_on_edge(fit):
            return fit
        posed_now = self.task, self.x
        for other in [other for other in self._leaders if not self.is_on_edge(other)][:2]:
            other = self._ended(self.continued(other))
            if other.success and gain(other, fit) < _NEARLY * fit.nobs:
                return other
        self.task, self.x = posed_now
        return fit

    def finish(self, fit: Fit, extras: Any = None) -> Fit:
        """`fit` as the user gets it, but for the warning. `extras` are attributes of its model."""
        x = self.x._replace(extras=extras)
        inputs = read_inputs(x, self.task.x.reading, BatchAxis((), None))
        task = dataclasses.replace(
            self.task, x=inputs, y=self.y, values=fit._task.values, _traced={}
        )
        return self.model.amend(Fit(task, fit._found))

    def _ended(self, fit: Fit) -> Fit:
        """Go on while that gains anything, with the predictor at the noise levels that it shows."""
        filtered = self.x.tracks.doubt is not None
        adapts = self.study.outputs > 1 or filtered
        for _ in range(_ROUNDS):
            variances = np.atleast_1d(fit.noise) ** 2
            is_stale = adapts and not np.allclose(self._floored(variances), self.variances, 1e-3, 0)
            if is_cut_short(fit, self.options) or not (
                is_stale or fit.status == Status.MAX_ITERATIONS
            ):
                break
            if is_stale:
                self.pose(self.lag, variances)
            fit, before = self.continued(fit, fit.iterations > 4 * _FINAL), fit
            if not is_stale and gain(before, fit) < 0.5 and self.is_on_edge(fit):
                break
        may_go_on = self._is_automatic and not is_cut_short(fit, self.options)
        if may_go_on and fit.status in _UNFINISHED and self.is_on_edge(fit):
            # Gauss-Newton's model lacks the barrier's own curvature, which secants learn.
            other = self.continued(fit, True, 2 * _FINAL, method=methods.bfgs())
            fit = other if other.success or gain(fit, other) > 0 else fit
        if fit.status == Status.STALLED and self.options.get("tol") is None:
            fit = self.continued(fit, rough=True)  # rounding may hide the last digits
        return fit

    def _floored(self, variances: np.ndarray) -> np.ndarray:
        if self.options.get("ridge"):  # it weights all the outputs alike
            variances = np.full_like(variances, variances.mean())
        return np.maximum(variances, (1e-8 * self.study.size) ** 2 + 1e-200)

    def _first(self, values: np.ndarray) -> Fit:
        if self.study.outputs > 1:  # the outputs' weights must suit this model
            pilot = self.attempt(values, True, _HEAT)
            self.pose(self.lag, pilot.noise**2)
            return pilot if is_cut_short(pilot, self.options) else self.continued(pilot, most=_HEAT)
        return self.attempt(values, most=2 * _HEAT)

    def _with_guess(self, starts: Iterable[Any]) -> Iterator[np.ndarray]:
        guessed = ~np.isnan(self.given) & np.isnan(self.known)
        for i, start in enumerate(map(flat, starts)):
            if i == 0 and guessed.any():
                yield np.where(guessed, self.given, start)
            yield start


def gain(old: Fit, new: Fit) -> float:
    """How much lower `new` has brought -2 log-likelihood."""
    if not old._task.criterion.in_data_units or old._task.prior:
        return old.cost - new.cost
    floor = old.nobs * (1e-13 * np.nanmax(np.abs(old._task.y))) ** 2 + 1e-300
    return old.nobs * np.log((old.cost + floor) / (new.cost + floor))


def _cost(fit: Fit) -> float:
    return fit.cost


def _stopped(fit: Fit) -> Fit:
    return Fit(fit._task, fit._found._replace(status=np.float64(Status.INTERRUPTED)))
