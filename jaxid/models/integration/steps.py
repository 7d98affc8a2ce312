"""One Runge-Kutta step, by the tableau of a Diffrax solver.

Diffrax's own `step` loops over the stages with primitives that cannot be part of one CPU kernel,
and its implicit solvers would factor the Jacobian of all the sensitivities, not only the state's.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.base import linalg
from jaxid.models.integration.fields import Blocks
from jaxid.models.integration.tableaus import Tableau

Rate = Callable[[Array, Blocks], Blocks]
Jacobian = Callable[[Array, Blocks], Array]

LARGEST_PLAIN = 200  # states. Beyond that an implicit step needs LAPACK, and is not the default
_STABLE = 2.5  # Tsit5 is stable for a step times rate of up to 3.5
_NEWTON_STEPS = 8
_NEWTON_SHARE = 0.03  # of the step's tolerance, which the iteration may leave


class Step(NamedTuple):
    """The result of a step."""

    y: Blocks
    error: Blocks
    slopes: Blocks  # with a leading axis of stages


def explicit(tableau: Tableau, rate: Rate, s: Array, h: Array, y: Blocks) -> Step:
    """A step of `h` from `y` at `s`."""
    weights = np.array([*tableau.a[1:], tableau.b])  # of the stage that follows each
    following = h * jnp.asarray(weights if weights[-1, -1] else weights[:, :-1], h.dtype)
    nodes = s + h * jnp.asarray(np.sum(tableau.a, 1), h.dtype)

    def add_stage(i: Array, carry: tuple[Blocks, Blocks]) -> tuple[Blocks, Blocks]:
        stage, slopes = carry
        slopes = _put(slopes, i, rate(linalg.entry(nodes, i), stage))
        return list(map(lax.add, y, _combine(linalg.entry(following, i), slopes))), slopes

    # Unrolled, XLA computes each stage again inside all later ones: up to 8 times as slow.
    end, slopes = lax.fori_loop(0, len(nodes), add_stage, (y, blank(y, len(nodes))))
    return Step(end, [h * block for block in _combine(tableau.error, slopes)], slopes)


def weights_within(tableau: Tableau, back: Array) -> Array:
    """The weights of an explicit step's slopes from its end to the point `back` steps before."""
    weights = jnp.zeros((), back.dtype)
    for row in np.asarray(tableau.interpolant, back.dtype)[::-1]:
        weights = (weights + row) * -back
    return weights


def within(tableau: Tableau, h: Array, end: Blocks, slopes: Blocks, distance: Array) -> Blocks:
    """The state at a `distance` before the `end` of an explicit step."""
    weights = lax.optimization_barrier(h * weights_within(tableau, distance / h))
    return _plus(end, 1, _combine(weights, slopes))


def is_at_stability_limit(
    tableau: Tableau, slopes: Blocks, size: Callable[[Blocks], Array]
) -> Array:
    """Whether stability, not accuracy, set an explicit step whose last two stages share a time.

    The change in slope between those, over the change in state, is the fastest mode's rate.
    """
    apart = _combine(np.subtract(tableau.a[-2], tableau.a[-1]).tolist(), slopes)  # over h
    return size([block[-1] - block[-2] for block in slopes]) > _STABLE * size(apart)


def implicit(
    tableau: Tableau,
    rate: Rate,
    jacobian: Jacobian,
    size: Callable[[Blocks, Blocks], Array],
    s: Array,
    h: Array,
    y: Blocks,
) -> Step:
    """As `explicit`. `size(change, y)` is a change over the tolerance. A failed step gives NaN.

    One inverse, from the state's `jacobian`, serves every stage and every sensitivity.
    """
    a, gamma = np.array(tableau.a), tableau.a[-1][-1]
    lower, guesses = (jnp.asarray(w, h.dtype) for w in (np.tril(a, -1), _extrapolation(a)))
    nodes = jnp.asarray(a.sum(1), h.dtype)
    inverse = lax.stop_gradient(_damping(h * gamma, jacobian(s, y)))

    def add_stage(i: Array, slopes: Blocks) -> Blocks:
        known, guess = (_plus(y, h, _combine(linalg.entry(w, i), slopes)) for w in (lower, guesses))

        def correction(stage: Blocks) -> Blocks:
            implied = _plus(known, h * gamma, rate(s + linalg.entry(nodes, i) * h, stage))
            return _apply(inverse, _plus(stage, -1, implied))

        stage = _iterate(correction, size, guess)
        return _put(slopes, i, [block / (h * gamma) for block in _plus(stage, -1, known)])

    slopes = lax.fori_loop(1, len(a), add_stage, _put(blank(y, len(a)), 0, rate(s, y)))
    # The raw estimate overstates the error of the fast modes, which the step damps.
    error = _apply(inverse, [h * block for block in _combine(tableau.error, slopes)])
    return Step(_plus(y, h, _combine(tableau.b, slopes)), error, slopes)


def transposed(
    tableau: Tableau,
    rate: Callable[[Array, Blocks, Any], Blocks],
    jacobian: Jacobian,
    taken: tuple[Array, Array, Blocks, Blocks],
    inputs: Any,
    cotangents: tuple[Blocks, Blocks | None, Any],
) -> tuple[Blocks, Any]:
    """Pull the state's cotangent back through a step, and add to that of the rate's `inputs`.

    `taken` is the step's s, h, first state and slopes. This is the adjoint Runge-Kutta method.
    JAX's own transpose would keep a copy of the rate's constants for each stage. The `cotangents`
    are those of the last state, of h times the slopes if samples lie within, and of the inputs.
    """
    (s, h, y, slopes), (after, by_slopes, by_inputs) = taken, cotangents
    a, b = (jnp.asarray(weights, h.dtype) for weights in (tableau.a, tableau.b))

    def ready(i: Any, by_stages: Blocks) -> tuple[Blocks, Blocks]:
        """Stage i, and the cotangent of its slope. Carried by the loop, they are computed once."""
        weighted = _plus(_combine(linalg.entry(a.T, i), by_stages), linalg.entry(b, i), after)
        if by_slopes is not None:
            weighted = _plus(weighted, 1, [linalg.entry(rows, i) for rows in by_slopes])
        return _plus(y, h, _combine(linalg.entry(a, i), slopes)), [h * part for part in weighted]

    def undo_stage(done: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        i, (by_stages, by_inputs, stage, direct) = len(b) - 1 - done, carry
        time, by_slope = s + jnp.sum(linalg.entry(a, i)) * h, direct
        pull = jax.vjp(functools.partial(rate, time), stage, inputs)[1]
        if tableau.implicit:  # the blocks form a triangle, so each pass settles one more
            own = h * linalg.entry(linalg.entry(a, i), i)
            inverse = _damping(own, jacobian(time, stage)).T
            by_slope = _apply(inverse, direct)
            for _ in y[1:]:
                left = _plus(_plus(direct, own, pull(by_slope)[0]), -1, by_slope)
                by_slope = _plus(by_slope, 1, _apply(inverse, left))
        by_stage, more = pull(by_slope)
        by_stages, by_inputs = _put(by_stages, i, by_stage), jax.tree.map(jnp.add, by_inputs, more)
        return by_stages, by_inputs, *ready(jnp.maximum(i - 1, 0), by_stages)

    zeros = blank(y, len(b))
    start = zeros, by_inputs, *ready(len(b) - 1, zeros)
    by_stages, by_inputs, _, _ = lax.fori_loop(0, len(b), undo_stage, start)
    return _plus(after, 1, [jnp.sum(rows, axis=0) for rows in by_stages]), by_inputs


def _damping(step: Array, jacobian: Array) -> Array:
    """The inverse of I - step J. An infinite slope, as of a root at 0, would freeze its state."""
    return _inverse(jnp.eye(len(jacobian)) - step * jnp.where(jnp.isfinite(jacobian), jacobian, 0))


def _iterate(
    correction: Callable[[Blocks], Blocks], size: Callable[[Blocks, Blocks], Array], guess: Blocks
) -> Blocks:
    def improve(carry: tuple[Blocks, Array, Array]) -> tuple[Blocks, Array, Array]:
        change = correction(carry[0])
        stage = _plus(carry[0], -1, change)
        return stage, size(change, stage), carry[2] + 1

    stage, left, _ = lax.while_loop(
        lambda carry: (carry[1] > _NEWTON_SHARE) & (carry[2] < _NEWTON_STEPS),
        improve,
        (guess, jnp.ones((), guess[0].dtype), jnp.int32(0)),
    )
    return [jnp.where(left <= _NEWTON_SHARE, block, jnp.nan) for block in stage]


def _apply(matrix: Array, blocks: Blocks) -> Blocks:
    """A product as a loop: XLA would fuse a small one with the rate, and compute that n times."""
    if len(matrix) > LARGEST_PLAIN:
        return [jnp.tensordot(matrix, block, 1, precision="highest") for block in blocks]

    def add_column(j: Array, totals: Blocks) -> Blocks:
        column = linalg.entry(matrix.T, j)
        return [
            total + column.reshape(-1, *[1] * (block.ndim - 1)) * linalg.entry(block, j)
            for total, block in zip(totals, blocks, strict=True)
        ]

    return lax.fori_loop(0, len(matrix), add_column, [jnp.zeros_like(block) for block in blocks])


def blank(y: Blocks, stages: int) -> Blocks:
    """Slopes of zero."""
    return [jnp.zeros((stages, *block.shape), block.dtype) for block in y]


def _put(slopes: Blocks, i: Any, slope: Blocks) -> Blocks:
    return [
        lax.dynamic_update_index_in_dim(rows, row, i, 0, allow_negative_indices=False)
        for rows, row in zip(slopes, slope, strict=True)
    ]


def _combine(weights: Any, slopes: Blocks) -> Blocks:
    weights = list(weights)
    return [functools.reduce(lax.add, map(operator.mul, weights, rows)) for rows in slopes]


def _plus(y: Blocks, factor: Any, change: Blocks) -> Blocks:
    return [block + factor * part for block, part in zip(y, change, strict=True)]


def _extrapolation(a: np.ndarray) -> np.ndarray:
    """Weights of the earlier slopes that guess each stage: the three nearest stages' parabola."""
    nodes, weights = a.sum(1), np.zeros_like(a)
    for i in range(1, len(a)):
        _, distinct = np.unique(nodes[:i].round(6), return_index=True)
        near = sorted(distinct, key=lambda j: abs(nodes[j] - nodes[i]))[:3]
        powers = np.vander(nodes[near] - nodes[i], increasing=True)
        weights[i] = np.linalg.inv(powers)[0] @ a[near]
    return weights


def _inverse(matrix: Array) -> Array:
    """Gauss-Jordan elimination. The matrix nears the identity as the step shrinks, so a poor
    pivot only rejects a step, and leaving out the search for one keeps units out of the result."""
    count = len(matrix)
    if count > LARGEST_PLAIN:
        return jnp.linalg.inv(matrix)

    def eliminate(k: Array, matrix: Array) -> Array:
        here = jnp.arange(count) == k
        row, column = linalg.entry(matrix, k), linalg.entry(matrix.T, k)
        row = jnp.where(here, 1, row) / linalg.entry(row, k)
        return jnp.where(here[:, None], row, jnp.where(here, 0, matrix) - column[:, None] * row)

    return lax.fori_loop(0, count, eliminate, matrix)
