"""One iteration of a method that follows a local model, as a pure `init` and `step`.

Each step expands the cost once, at the trial point, so the model is
compiled once and the first evaluation is a step like any other.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base.linalg import norm, product
from jaxid.solvers import stopping
from jaxid.solvers.directions import Outlook, predicted_decrease
from jaxid.solvers.methods import Method
from jaxid.solvers.objective import Expansion, Objective
from jaxid.solvers.quadratic import Quadratic
from jaxid.solvers.status import Status
from jaxid.solvers.stopping import Context, Gauge, Limits

_LEAP = np.log(100)
_YOUTH = 20  # iterations
_PATIENCE = 4  # steps near the minimum that improve nothing, before the search gives up


class Problem(NamedTuple):
    """All that a search needs to know, apart from the residuals themselves."""

    low: Array
    high: Array
    context: Context

    def admits(self, start: Array) -> Array:
        """Whether a search can begin at `start`."""
        within = (self.low <= start) & (start <= self.high) & (self.low < self.high)
        return jnp.all(within & jnp.isfinite(start))

    def around(self, point: Array) -> "Problem":
        """The bounds of one step. A logarithm that leapt could lose its effect for good."""
        if not np.any(self.context.log):
            return self
        leap = np.where(self.context.log, _LEAP, np.inf).astype(point.dtype)
        low, high = jnp.maximum(self.low, point - leap), jnp.minimum(self.high, point + leap)
        return self._replace(low=low, high=high)


class Review(NamedTuple):
    """What the objective itself shows at a point."""

    local: Quadratic
    active: Array  # parameters that have an effect, though `local` shows none


class State(NamedTuple):
    """All that a search remembers."""

    point: Array  # the best so far
    local: Any  # a `Quadratic` around `point`; None for an explorer
    cost: Array
    memo: Any
    resolution: Array  # of the cost there
    trial: Array  # the next to evaluate; once the search has stopped, the answer
    predicted: Array  # the decrease in cost from `point` to `trial`
    scale: Array  # the greatest length that each column of J has had
    reach: Array
    decrement: Array  # the least so far
    rate: Array  # the factor by which it last fell
    close: Array
    idle: Array  # steps since the last improvement
    failures: Array  # rejections in a row
    review: Review | None  # of the end of a search by a method with another curvature, or none
    notes: Any  # an explorer's
    iterations: Array  # trials after the start
    status: Array

    @property
    def own(self) -> Quadratic:
        """The objective's own local model, which for a sum of squares is Gauss-Newton's."""
        return self.local if self.review is None else self.review.local


def init(start: Array, blank: Quadratic, status: Any = Status.RUNNING, memo: Any = None) -> State:
    """The state before the first evaluation. With another `status` the search never runs."""
    zero, count = jnp.zeros((), start.dtype), jnp.zeros((), jnp.int32)
    return State(
        point=start,
        local=blank,
        cost=zero,
        memo=memo,
        resolution=zero,
        trial=start,
        predicted=zero,
        scale=jnp.zeros_like(start),
        reach=zero,
        decrement=zero + jnp.inf,
        rate=zero,
        close=jnp.zeros((), bool),
        idle=count,
        failures=count,
        review=None,
        notes=None,
        iterations=count - 1,
        status=jnp.asarray(status, jnp.int32),
    )


def step(
    objective: Objective,
    problem: Problem,
    method: Method,
    limits: Limits,
    state: State,
    candidate: Expansion,
) -> State:
    """Accept or reject the trial, which `candidate` describes, and stop or propose the next."""
    context, rule, first = problem.context, method.step_rule, state.iterations < 0

    valid = jnp.isfinite(candidate.cost + candidate.local.squares + jnp.sum(candidate.local.norms))
    decrease = state.cost - (candidate.cost if candidate.before is None else candidate.before)
    gain = jnp.where(valid, _gain(state, candidate.local, decrease, rule.linear), -jnp.inf)
    if not rule.linear:
        gain = _unless_mirrored(gain, state, context)
    accepted = first | (gain > rule.least_gain)
    point, local, cost, memo = either(
        accepted,
        (state.trial, candidate.local, candidate.cost, candidate.memo),
        (state.point, state.local, state.cost, state.memo),
    )

    scale = jnp.maximum(state.scale, local.norms)
    # Parameters that start alike and act alike would stay alike, up to a saddle. A tilt parts them.
    tilt = np.linspace(1, 1.02, len(scale), dtype=scale.dtype)
    problem = problem.around(point)
    outlook = look(problem, point, local, scale * tilt)
    outlook = outlook._replace(bend=functools.partial(objective.bend, point, memo))
    gauge = Gauge.at(point, local, context)
    length = norm(state.scale * (state.trial - state.point))
    reach = jnp.where(
        first,
        rule.start(_size_of_start(outlook, gauge)),
        rule.update(state.reach, length, gain, state.failures, local.squares / state.local.squares),
    )
    close = stopping.is_close(outlook, gauge)
    direction = method.direction(outlook, reach)
    stretch = rule.stretch(
        lambda a: objective.cost(_arrive(problem, point, outlook, a * direction), memo), cost
    )
    if isinstance(stretch, Array):  # costs that differ by rounding alone show no line's minimum
        direction *= jnp.where(outlook.full.decrease > 1e4 * gauge.resolution, stretch, 1)
    trial = _arrive(problem, point, outlook, direction)
    predicted = predicted_decrease(local, trial - point)

    decrement = jnp.sqrt(outlook.full.decrease)
    nearer = decrement < state.decrement
    rate = jnp.where(accepted, decrement / state.decrement, state.rate)
    improved = nearer | (accepted & (decrease > 10 * gauge.resolution))
    idle = jnp.where(close & ~improved, state.idle + 1, 0)
    out_of_reach = ~(norm(direction) * jnp.sqrt(local.squares) >= gauge.resolution / 2)
    stuck = (idle >= _PATIENCE) | (~accepted & ~close & out_of_reach)

    converged = stopping.has_converged(outlook, gauge, context, limits, rate)
    iterations = state.iterations + 1
    status = first_that_holds(
        (first & ~valid, Status.NOT_FINITE),
        (converged | (stuck & stopping.is_minimum(outlook, gauge, context)), Status.CONVERGED),
        (stuck, Status.STALLED),
        (iterations >= limits.max_iterations, Status.MAX_ITERATIONS),
    )
    # The last step is too short to need checking, and gains as many digits as any other.
    go_on = (status == Status.RUNNING) | (converged & stopping.is_settled(outlook, gauge))
    trial, predicted = either(go_on, (trial, predicted), (point, 0))
    decrement = jnp.where(close, jnp.minimum(decrement, state.decrement), decrement)
    return State(
        point,
        local,
        cost,
        memo,
        gauge.resolution,
        trial,
        predicted,
        scale,
        reach,
        decrement,
        rate,
        close,
        idle,
        jnp.where(accepted, 0, state.failures + 1),
        state.review,
        None,
        iterations,
        status,
    )


class Outcome(NamedTuple):
    """Where a search stands."""

    point: Array
    cost: Array
    status: Array
    at_bound: Array  # for each parameter: -1 on its lower bound, 1 on its upper, else 0
    no_effect: Array
    distance: Array  # to the minimum of the local model, in standard errors


def conclude(state: State, problem: Problem) -> Outcome:
    """The best point, and a status that is a success only if every parameter has an effect."""
    context, converged = problem.context, state.status == Status.CONVERGED
    point = jnp.where(converged, state.trial, state.point)
    gauge = Gauge.at(state.point, state.own, context)
    at_rest = converged | (state.status == Status.STALLED)
    no_effect = stopping.without_effect(
        state.own, state.scale, gauge, context, state.status != Status.STALLED
    )
    if state.review is not None:
        no_effect &= ~state.review.active
    return Outcome(
        point=point,
        cost=state.cost - jnp.where(converged, state.predicted, 0),
        status=jnp.where(at_rest & jnp.any(no_effect), jnp.int32(Status.NO_EFFECT), state.status),
        at_bound=(point >= problem.high).astype(jnp.int8) - (point <= problem.low).astype(jnp.int8),
        no_effect=no_effect,
        distance=jnp.where(state.decrement > 0, state.decrement / gauge.deviation, 0),
    )


def first_that_holds(*cases: tuple[Any, Any]) -> Array:
    """The status of the first true condition, or `RUNNING`."""
    status = jnp.int32(Status.RUNNING)
    for condition, outcome in reversed(cases):
        status = jnp.where(condition, jnp.int32(outcome), status)
    return status


def _gain(state: State, candidate: Quadratic, actual: Array, linear: bool) -> Array:
    """The actual decrease in cost over the one that the local model, or its slope, predicted."""
    # Near the minimum the former is noise, long before the parameters have all their digits.
    # The trapezoidal rule on the two gradients gives the same decrease without the cancellation.
    plausible = actual >= -jnp.maximum(1e-6 * state.local.squares, 100 * state.resolution)
    move = state.trial - state.point
    integral = -product(state.local.gradient + candidate.gradient, move)
    actual = jnp.where(state.close & plausible, integral, actual)
    predicted = -2 * product(state.local.gradient, move) if linear else state.predicted
    return jnp.where(predicted > 0, actual / predicted, -jnp.inf)


def _unless_mirrored(gain: Array, state: State, context: Context) -> Array:
    """No gain for an early step that changes a parameter's sign and did not go as predicted.

    Across zero, a rate or a width often has a mirror minimum.
    """
    crosses = jnp.any((state.point * state.trial < 0) & ~context.log)
    return jnp.where(crosses & (gain < 0.95) & ~state.close & (state.iterations < _YOUTH), 0, gain)


def look(problem: Problem, point: Array, local: Quadratic, scale: Array) -> Outlook:
    """The outlook from `point`."""
    pressed = jnp.where(local.gradient > 0, point <= problem.low, point >= problem.high)
    free = ~pressed & (local.norms > 0)
    scale = jnp.where(scale > 0, scale, 1)
    full = local.solve(scale, free)
    below, above = scale * (problem.low - point), scale * (problem.high - point)
    return Outlook(local, scale, free, full, below, above)


def _size_of_start(outlook: Outlook, gauge: Gauge) -> Array:
    """How far the first step may go: as far as the start is from zero, if that is any guide."""
    size, length = norm(outlook.local.norms * gauge.size), jnp.sqrt(outlook.local.squares)
    return jnp.where(size > 1e-6 * length, size, length)


def _arrive(problem: Problem, point: Array, outlook: Outlook, step: Array) -> Array:
    """The point after a scaled step: exactly on a bound if the step reaches it."""
    moved = jnp.clip(point + step / outlook.scale, problem.low, problem.high)
    moved = jnp.where(step <= outlook.below, problem.low, moved)
    return jnp.where(step >= outlook.above, problem.high, moved)


def either(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` for pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
