"""The one loop that runs every method, and the verdict on where it ends."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base import linalg
from jaxid.solvers import kinks, loop, stopping
from jaxid.solvers.explorers import Explorer, Terrain
from jaxid.solvers.loop import Problem, Review, State, first_that_holds
from jaxid.solvers.methods import Method
from jaxid.solvers.objective import MOST_DENSE, Objective
from jaxid.solvers.quadratic import Quadratic
from jaxid.solvers.status import Status
from jaxid.solvers.stopping import Gauge, Limits


class Round(NamedTuple):
    """An explorer's memory."""

    notes: Any
    cost: Array  # when the round began
    over: Array


def init(method: Method, start: Array, blank: Quadratic, status: Any, memo: Any = None) -> State:
    """The state before the first evaluation. The search runs only if `status` is `RUNNING`."""
    state = loop.init(start, blank, status, memo)
    if method.needs_residuals:
        return state
    state = state._replace(review=Review(blank, jnp.zeros(len(start), bool)))
    if (explorer := method.explorer) is None:
        return state._replace(local=method.curvature.blank(start))
    terrain = Terrain(jnp.sum, start, start, False, state.iterations, start, state.cost)
    shapes = jax.eval_shape(lambda: explorer.begin(terrain))
    notes = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    return state._replace(local=None, notes=Round(notes, state.cost + jnp.inf, jnp.ones((), bool)))


def advance(
    objective: Objective, problem: Problem, method: Method, limits: Limits, state: State
) -> State:
    """One iteration."""
    if method.explorer:
        return _explore(objective, problem, method.explorer, limits, state)
    if method.curvature:
        candidate = method.curvature(objective, state)
    elif method.kinks:
        candidate = kinks.expand(objective, problem, state)
    else:
        candidate = objective.expand(state.trial, state.memo)
    return loop.step(objective, problem, method, limits, state, candidate)


def run(
    objective: Objective,
    problem: Problem,
    method: Method,
    limits: Limits,
    state: State,
    steps: Any = None,
) -> State:
    """Iterate until the search stops, or for at most `steps`, after which it can be run again."""
    last = jnp.iinfo(jnp.int32).max if steps is None else state.iterations + steps
    state = lax.while_loop(
        lambda state: (state.status == Status.RUNNING) & (state.iterations < last),
        lambda state: advance(objective, problem, method, limits, state),
        state,
    )
    return review(objective, problem, method, limits, state)


def review(
    objective: Objective, problem: Problem, method: Method, limits: Limits, state: State
) -> State:
    """Judge a search that has stopped by the objective's own local model, if it used another."""
    if method.needs_residuals:
        return state

    def judged() -> State:
        settled = (state.status == Status.CONVERGED) & (method.explorer is None)
        point = jnp.where(settled, state.trial, state.point)
        local, cost, _, memo = objective.expand(point, state.memo)
        local = jax.tree.map(lambda part: jnp.where(jnp.isfinite(part), part, 0), local)
        outlook = loop.look(problem, point, local, local.norms)
        status = state.status
        if method.needs_derivatives:
            gauge = Gauge.at(point, local, problem.context)
            passed = stopping.is_minimum(outlook, gauge, problem.context)
            passed |= stopping.has_converged(outlook, gauge, problem.context, limits, 0 * cost)
            step, decrease, _ = outlook.full
            passed |= objective.has_vanished(step / outlook.scale, decrease, local.squares)
            status = first_that_holds(
                (~passed, jnp.where(status == Status.CONVERGED, jnp.int32(Status.STALLED), status)),
                (_is_saddle(objective, problem, point, memo), Status.SADDLE),
                (True, Status.CONVERGED),
            )
        return state._replace(
            point=point,
            trial=point,
            cost=cost,
            memo=memo,
            predicted=jnp.zeros_like(cost),
            scale=local.norms,
            decrement=jnp.sqrt(outlook.full.decrease),
            status=status,
            review=Review(local, _active(objective, problem, point, memo, local)),
        )

    ended = (state.status != Status.RUNNING) & (state.status < Status.NOT_FINITE)
    return lax.cond(ended, judged, lambda: state)


def _explore(
    objective: Objective, problem: Problem, explorer: Explorer, limits: Limits, state: State
) -> State:
    def terrain(memo: Any, least: Array) -> Terrain:
        def cost(point: Array) -> Array:
            value = objective.cost(point, memo)
            return jnp.where(jnp.isnan(value), jnp.inf, value)

        low, high, context = problem
        return Terrain(cost, low, high, context.log, state.iterations + 1, state.point, least)

    def begin() -> State:
        memo = objective.adapt(state.point, state.memo)
        cost = objective.cost(state.point, memo)
        noise = jnp.finfo(cost.dtype).eps ** 0.75 * jnp.abs(cost)
        level = (jnp.abs(cost - state.notes.cost) <= noise) | (
            jnp.all(jnp.abs(state.point - state.trial) <= limits.step * jnp.abs(state.point))
            & (state.iterations >= 0)
        )
        status = first_that_holds(
            (~jnp.isfinite(cost), Status.NOT_FINITE), (level, Status.CONVERGED)
        )
        fresh = lax.cond(
            level, lambda: state.notes.notes, lambda: explorer.begin(terrain(memo, cost))
        )
        notes = Round(fresh, cost, jnp.zeros((), bool))
        return state._replace(trial=state.point, cost=cost, memo=memo, notes=notes, status=status)

    def go_on() -> State:
        move = explorer.step(terrain(state.memo, state.cost), state.notes.notes)
        better = move.cost < state.cost
        cost = jnp.where(better, move.cost, state.cost)
        notes = Round(move.notes, jnp.where(move.sure, cost, state.notes.cost), move.done)
        return state._replace(
            point=jnp.where(better, move.point, state.point), cost=cost, notes=notes
        )

    state = lax.cond(state.notes.over, begin, go_on)
    iterations = state.iterations + 1
    spent = (state.status == Status.RUNNING) & (iterations >= limits.max_iterations)
    status = jnp.where(spent, jnp.int32(Status.MAX_ITERATIONS), state.status)
    return state._replace(iterations=iterations, status=status)


def _is_saddle(objective: Objective, problem: Problem, point: Array, memo: Any) -> Any:
    """Whether the cost curves downward along some direction within the bounds."""
    if objective.has_residuals or len(point) > MOST_DENSE:
        return False
    hessian = objective.hessian(point, memo)
    inside = (point > problem.low) & (point < problem.high) & jnp.any(hessian != 0, axis=0)
    slack = jnp.finfo(point.dtype).eps ** 0.4
    return ~linalg.is_definite(hessian, inside, slack) & jnp.all(jnp.isfinite(hessian))


def _active(
    objective: Objective, problem: Problem, point: Array, memo: Any, local: Quadratic
) -> Array:
    """Which parameters show no effect in the local model, yet change the cost when moved."""
    count = len(point)
    size = jnp.where(problem.context.log | (point == 0), 1, jnp.abs(point))
    moves = jnp.array([0, -0.5, 0.5], point.dtype)[:, None]

    def matters(i: Array) -> Array:
        def probe() -> Array:
            points = point + moves * jnp.where(jnp.arange(count) == i, size, 0)
            points = jnp.clip(points, problem.low, problem.high)
            costs = lax.map(lambda point: objective.cost(point, memo), points)
            return jnp.any(costs != costs[0])

        return lax.cond(local.norms[i] > 0, lambda: jnp.zeros((), bool), probe)

    none = jnp.zeros(count, bool)
    return lax.cond(
        jnp.all(local.norms > 0), lambda: none, lambda: lax.map(matters, jnp.arange(count))
    )
