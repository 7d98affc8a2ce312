"""The adjoint state: a cost's whole gradient from one pass forward and one backward."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base.arrays import as_real
from jaxid.base.calling import call_afresh
from jaxid.base.reading import Reading
from jaxid.gradients.partials import Differentiated, Partials, checked
from jaxid.gradients.sensitivity import output_sensitivities, state_sensitivities
from jaxid.models.dynamic import Dynamic, ravel
from jaxid.models.experiment import Experiment
from jaxid.models.ode import ODE
from jaxid.models.timeline import Timeline

Cost = Callable[[Array, Array], Array]


class Adjoint(NamedTuple):
    """What the backward pass gives."""

    cost: Any
    gradient: Any  # in the form of `p`
    costates: Any  # λ at each sample: the derivative of the cost from there on by the state there
    by_y: Any  # the gradient by the data
    by_u: Any  # and by the input, or None


def adjoint_state(
    model: Dynamic,
    p: Any,
    x: Any,
    y: Any,
    partials: Partials | None = None,
    *,
    cost: Cost | None = None,
) -> Adjoint:
    """The gradient of Σ r, where r = (y - output)², by the adjoint state.

    For a difference equation λ(k) = f_x' λ(k+1) + ∂r/∂x, backward from λ(N+1) = 0, and the gradient
    is x0_p' λ(0) + Σ (f_p' λ(k+1) + ∂r/∂p). For a differential equation λ' = -f_x' λ between the
    samples, λ jumps by ∂r/∂x at each, and the sum over f_p' λ is an integral.

    Args:
        y: The data. NaN marks a missing value.
        partials: Any of those matrices, written by hand.
        cost: Another r, as a function of one output and its datum, which JAX differentiates.

    >>> import jaxid
    >>> growth = jaxid.discrete(lambda k, s, u, p: p["rate"] * s, lambda p: p["start"])
    >>> found = jaxid.gradients.adjoint_state(growth, {"rate": 2.0, "start": 1.0}, 3, [0, 0, 0])
    >>> print(found.cost, found.gradient["rate"], found.gradient["start"])
    21.0 36.0 42.0
    """

    def solve(p: Any, x: Experiment, y: Array) -> Adjoint:
        local = Differentiated(model, p, x, partials)
        back = _backward(local, y, cost)
        by_u = None
        if x.u is not None:  # the timeline is linear in u, and its transpose gathers the parts

            def spread(u: Array) -> Any:
                line = model.timeline(x.updated(u=u))
                return line.inputs, line.changes, line.samples.inputs

            by_u = jax.vjp(spread, jnp.asarray(x.u, float))[1](back.by_inputs)[0]
        costates = local.line.samples.of(back.costates)
        return Adjoint(back.cost, back.gradient, costates, back.by_y, by_u)

    found = call_afresh(solve, p, checked(model).prepare(x), as_real(y, "y"))
    return found._replace(gradient=Reading().flat(p)[0].build(found.gradient))


def adjoint_invariant(
    model: Dynamic,
    p: Any,
    x: Any,
    y: Any,
    partials: Partials | None = None,
    *,
    cost: Cost | None = None,
) -> Any:
    """λ' δx of the state extended by the cost and the parameters, at each point of the path.

    There is a column for a unit change in each parameter. The sensitivity equations give δx and
    the adjoint gives λ, so the rows are all equal, to the gradient, only if the two agree. The
    arguments are those of `adjoint_state`.
    """

    def solve(p: Any, x: Experiment, y: Array) -> Array:
        local = Differentiated(model, p, x, partials)
        back, (states, by_p) = _backward(local, y, cost), state_sensitivities(local)
        terms = jnp.sum(back.weights[..., None] * output_sensitivities(local, states, by_p), axis=1)
        terms = _by_interval(local.line, jnp.where(jnp.any(back.weights, 1)[:, None], terms, 0))
        so_far = jnp.cumsum(terms, axis=0) - terms
        return jnp.sum(back.costates[..., None] * by_p, axis=1) + so_far + back.to_come

    return call_afresh(solve, p, checked(model).prepare(x), as_real(y, "y"))


class _Backward(NamedTuple):
    cost: Array
    gradient: Array
    weights: Array  # the derivative of the cost by each output
    costates: Array  # at the end of each interval
    to_come: Array  # the parameters' own costate there: their direct effect on the rest of the cost
    by_y: Array
    by_inputs: Any  # by the timeline's inputs, their changes, and the inputs at the samples


def _backward(local: Differentiated, y: Array, cost: Cost | None) -> _Backward:
    model, line, samples = local.model, local.line, local.line.samples
    states = model.solve(local.p, local.unravel(local.start), line)
    output = model.sample(local.p, line, states, local.unravel)
    if jnp.shape(y) != output.shape:
        raise ValueError(f"The model returns shape {output.shape}, but y has {jnp.shape(y)}.")
    if cost is None:
        parts = (y - output) ** 2, 2 * (output - y), 2 * (y - output)
    else:
        parts = tuple(
            jnp.vectorize(f)(output, y) for f in (cost, jax.grad(cost), jax.grad(cost, 1))
        )
    terms, weights, by_y = (jnp.where(jnp.isnan(y), 0, part) for part in parts)
    weights = weights.reshape(len(y), -1)

    def direct(name: str) -> Array:
        def one(t: Array, state: Array, u: Any, weight: Array) -> Array:
            return _pull(weight, local.partial(name, t, state, u))

        return jax.vmap(one)(samples.times, samples.of(states), samples.inputs, weights)

    def step(carry: tuple[Array, Array], own: Any) -> tuple[Any, Any]:
        state, row, by_x, by_p = own
        costate, to_come = carry[0] + by_x, carry[1] + by_p
        before, by_p, *by_inputs = _cross(local, state, row, costate)
        return (before, to_come + by_p), (costate, to_come, *by_inputs)

    befores = jnp.concatenate([local.start[None], states[:-1]])
    own = befores, Timeline(*line[:4]), *[_by_interval(line, direct(n)) for n in ("h_x", "h_p")]
    nothing = jnp.zeros_like(local.start), jnp.zeros_like(local.values)
    (first, total), (costates, to_come, *by_inputs) = lax.scan(step, nothing, own, reverse=True)
    by_inputs.append(None if line.inputs is None else direct("h_u").reshape(samples.inputs.shape))
    gradient = _pull(first, local.start_by_p()) + total
    return _Backward(jnp.sum(terms), gradient, weights, costates, to_come, by_y, tuple(by_inputs))


def _cross(local: Differentiated, state: Array, row: Timeline, costate: Array) -> list[Any]:
    """λ before an interval that starts at `state`, and the interval's share of the gradient by the
    parameters, by its input, and by the change in that input."""
    model, start, length, u, change = local.model, *row[:4]

    def pulled(t: Array, state: Array, u: Any, costate: Array) -> list[Any]:
        names = "f_x", "f_p", *["f_u"] * (u is not None)
        by_x, by_p, *by_u = (_pull(costate, local.partial(name, t, state, u)) for name in names)
        return [by_x, by_p, by_u[0].reshape(u.shape) if by_u else None]

    if not isinstance(model, ODE):
        by_x, *rest = pulled(start, state, u, costate)
        rest = jax.tree.map(lambda part: jnp.where(length > 0, part, 0), rest)
        return [jnp.where(length > 0, by_x, costate), *rest, None]

    def rates(back: Array, costate: Array) -> list[Any]:
        # The state comes from the interval's start each time: backward, a decay would explode.
        share = 1 - back / jnp.where(length > 0, length, 1)
        now = u if change is None else u + share * change
        end = None if change is None else now
        there = model.advance(start, local.unravel(state), u, local.p, share * length, end)
        by_x, by_p, by_u = pulled(start + share * length, ravel(there)[0], now, costate)
        return [by_x, by_p, by_u, None if change is None else share * by_u]

    blank = jax.tree.map(jnp.zeros_like, [local.values, u, change])
    joined, unravel = ravel([costate, *blank])
    backward = dataclasses.replace(model, rhs=lambda t, z, *_: ravel(rates(t, unravel(z)[0]))[0])
    return unravel(backward.advance(0.0, joined, None, None, length))


def _by_interval(line: Timeline, rows: Array) -> Array:
    """Rows for the samples as rows for the intervals that end there, with zeros for the others."""
    if line.samples.intervals is None:
        return rows
    return jnp.zeros((len(line.starts), *rows.shape[1:])).at[line.samples.intervals].set(rows)


def _pull(weights: Array, matrix: Array) -> Array:
    """weights' matrix, where a weight of zero, as of a missing value, skips its row."""
    return jnp.sum(jnp.where(weights[:, None] == 0, 0, weights[:, None] * matrix), axis=0)
