"""The compiled part of a fit: one member from its arrays to its estimates."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import linalg
from jaxid.base.jacobian import Model
from jaxid.base.packing import Packing
from jaxid.criteria.criterion import Criterion, Evidence, Surroundings, Survey
from jaxid.criteria.prior import Penalty, with_prior
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.task import Member, Shared, Task
from jaxid.solvers import loop, search
from jaxid.solvers.methods import Method
from jaxid.solvers.objective import Expansion, Linearise, ModelCost
from jaxid.solvers.quadratic import Normal, Quadratic, Triangular
from jaxid.solvers.status import Status
from jaxid.solvers.stopping import Context, Limits
from jaxid.uncertainty import covariance


class Setup(NamedTuple):
    """What the search needs of a member, apart from its long arrays."""

    values: Array
    low: Array
    high: Array
    survey: Survey


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that decides a fit's compiled code."""

    model: Model
    criterion: Criterion
    penalty: Penalty | None
    method: Method
    form: type[Quadratic]
    shape: tuple[int, ...]  # of one member's data
    lenient: bool  # whether there may be fewer points than parameters

    @classmethod
    def of(cls, task: Task, form: type[Quadratic], dtype: np.dtype) -> tuple["Plan", Shared]:
        """The plan of a task at the current precision, with the arrays that all members share."""
        model, constants = task.traced(dtype)
        penalty = prior = None
        if task.prior:
            density, prior = task.prior.traced(task.layout, dtype)
            penalty = Penalty(model.space, density)
        criterion, arrays = task.criterion.traced(task.shape, dtype)
        plan = cls(model, criterion, penalty, task.method, form, task.shape, task.minimum_norm)
        return plan, Shared(constants, prior, arrays)

    @property
    def absolute(self) -> bool:
        """Whether the covariance needs no estimate of the noise level."""
        return self.criterion.absolute or self.penalty is not None

    def packing(self, cov: bool) -> Packing:
        """The layout of one member's estimates."""
        factors = (self.form is Triangular) * (1 + self.criterion.has_meat)
        noise = self.criterion.noise_size(self.shape)
        return Estimates.packing(self.model.space, noise, cov, factors)

    def set_up(self, member: Member) -> Setup:
        """Count and check a member's data."""
        survey = self.criterion.survey(member.y, member.whitener)
        return Setup(member.values, member.low, member.high, survey)

    def start(self, setup: Setup) -> loop.State:
        """The first state, which has already stopped if the member cannot be fitted."""
        problem, space = self._problem(setup), self.model.space
        start = space.to_point(space.take(setup.values))
        enough = (setup.survey.count > 0) if self.lenient else (problem.context.dof >= 0)
        if self.penalty:  # a prior can stand in for data, but not for a noise level
            enough = self.criterion.absolute | (problem.context.dof > 0)
        status = loop.first_that_holds(
            (setup.survey.invalid, Status.INVALID_DATA),
            (setup.survey.bad_noise, Status.INVALID_NOISE),
            (~enough, Status.TOO_FEW_POINTS),
            (~problem.admits(start), Status.INVALID_START),
        )
        local = self.form.blank(start)
        return search.init(
            self.method, start, local, status, self.criterion.blank(local, self.shape)
        )

    def objective(self, shared: Shared, member: Member, setup: Setup) -> ModelCost:
        """A member's cost."""
        model, given = self.model, (shared.constants, member.values)

        def linearise(point: Array, x: Any = member.x) -> tuple[Array, Any]:
            return model.linearise(*given, x, point)

        def assemble(
            form: type[Quadratic], linearise: Linearise, point: Array, last: Any, width: Any = None
        ) -> Expansion:
            evidence = Evidence(
                linearise,
                point[:width],
                member.y,
                member.whitener,
                setup.survey,
                form,
                Surroundings(
                    point,
                    shared.criterion,
                    member.x,
                    lambda x: model.value_at(*given, x, point),
                ),
            )
            if self.penalty is None:
                return self.criterion.expand(evidence, last)
            residual, columns, cost = self.penalty.rows(shared.prior, member.values, point)
            return with_prior(self.criterion, evidence, last, residual, columns[:width], cost)

        def judge(linearise: Linearise, point: Array, last: Any) -> Expansion:
            value, columns = linearise(point)
            return assemble(Normal, lambda *_: (value, columns), point, last, len(columns))

        value = functools.partial(model.value_at, *given, member.x)
        return ModelCost(value, linearise, functools.partial(assemble, self.form), judge)

    def run(
        self,
        shared: Shared,
        limits: Limits,
        member: Member,
        setup: Setup,
        state: loop.State,
        steps: Any = None,
    ) -> loop.State:
        """Search on from `state`."""
        objective = self.objective(shared, member, setup)
        state = search.run(objective, self._problem(setup), self.method, limits, state, steps)
        if not self.criterion.observed:
            return state
        bread = covariance.observed(state.own, objective.hessian(state.point, state.memo))
        return state._replace(memo=state.memo._replace(bread=bread))

    def finish(self, setup: Setup, state: loop.State) -> Estimates:
        """The estimates of a search that stands at `state`."""
        space, count = self.model.space, len(state.point)
        outcome = loop.conclude(state, self._problem(setup))
        started = state.status < Status.NOT_FINITE
        memo = state.memo if self.penalty else self.criterion.settle(state.memo, outcome.cost)
        nobs = self.criterion.count(memo, setup.survey.count)

        free_values = space.snap(outcome.point, outcome.at_bound, setup.low, setup.high)
        slope = jnp.where(np.array(space.log), free_values, 1)  # of a value by its point
        bread = state.own if memo.bread is None else memo.bread
        inverse, accurate = covariance.invert(bread, memo.meat)
        cov = jnp.where(started, inverse * slope[:, None] * slope, np.diag([np.inf] * count))
        variance = linalg.diagonal(cov)
        accurate &= ~jnp.any(outcome.no_effect) & jnp.all(jnp.isfinite(variance))
        level = covariance.noise_variance(memo.dispersion, nobs - count, self.absolute)
        factor = None
        if self.form is Triangular:
            roots = [part.matrix[:-1, :-1] for part in (bread, memo.meat) if part is not None]
            factor = jnp.where(outcome.no_effect, 0, jnp.concatenate(roots) / slope)

        def found(value: Array) -> Array:
            return jnp.where(started, value, jnp.nan)

        return Estimates(
            values=space.put(setup.values, found(free_values)),
            errors=jnp.sqrt(covariance.rescaled(variance, level)),
            cov=cov,
            cost=found(outcome.cost),
            rss=found(memo.rss),
            dispersion=found(memo.dispersion),
            misfit=found(memo.misfit),
            noise=found(memo.noise),
            nobs=nobs,
            rank=jnp.where(started, jnp.where(accurate, count, -1), 0),
            status=outcome.status,
            iterations=jnp.maximum(state.iterations, 0),
            distance=outcome.distance,
            at_bound=jnp.where(started, outcome.at_bound, 0),
            lost=jnp.where(started, 2 * outcome.no_effect, 1),
            factor=factor,
        )

    def _problem(self, setup: Setup) -> loop.Problem:
        space, survey = self.model.space, setup.survey
        plain = self.criterion.in_data_units and self.penalty is None
        context = Context(
            level=survey.level if plain else 0.0,
            dof=survey.count - len(space.free),
            deviation=np.inf if plain and not self.absolute else 1.0,
            log=np.array(space.log),
        )
        return loop.Problem(space.to_point(setup.low), space.to_point(setup.high), context)
