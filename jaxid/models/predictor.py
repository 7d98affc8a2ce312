"""Prediction errors of a `Realisation`, with its initial state and offsets at their best values.

Those enter linearly, so each evaluation finds them by regression, and no search has to. The
derivative is Kaufman's: that of the errors with them held, less what they could mimic. Its J'J is
the information on the model's parameters with the others unknown.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.base import linalg
from jaxid.filters import riccati
from jaxid.filters.dense import repeat, times
from jaxid.models.realisation import Realisation

_FEW_STATES = 4  # beyond which the effect of an initial state gets a loop of its own
MANY_STATES = 8  # beyond which matrix products beat fused arithmetic
_STIRRED = 1e-12  # noise on the states, which rounds off the corner at the edge of stability
_DEPENDENT = 1e-14  # a column's independent share of its squared length, under which it is dropped


class Track(NamedTuple):
    """One record on an even grid, as departures from reference levels."""

    y: Any  # samples by outputs, with any number where nothing was measured
    seen: Any  # 1 where something was, and else 0
    u: Any  # the level before the record, and then samples by inputs
    doubt: Any  # the variance of each entry of `u` that was lost. None if no filter is needed
    first: Any  # the row of `u` that belongs to the first row of `y`
    free: Any  # whether to estimate the initial state, the output's offset, and the input's
    variances: Any  # of each output's innovation
    vague: Any = 0.0  # the variance of each initial state, by which the filter finds a stable gain


class Pass(NamedTuple):
    """One run through a track."""

    errors: Array  # of the one-step prediction
    white: Array  # the same, each scaled to the variance that it has when nothing is missing
    spread: Array  # the logarithm of the ratio of those variances
    corrections: Array  # what each sample's error adds to the next state


class Settled(NamedTuple):
    """The best start of a track, and what is needed to take its effect out of other signals."""

    start: Array  # the initial state, the output's offset and, if `drifts`, the input's
    columns: Array  # the effect of each on the errors of what was seen
    inverse: Array  # of the columns' weighted inner products


def run(system: Realisation, track: Track, start: Array, share: Any = 1.0) -> Pass:
    """Filter `share` times the track's signals, less the offsets in `start`."""
    n, outputs = system.K.shape
    state, y_offset, u_offset = jnp.split(start, [n, n + outputs])
    inputs = share * _taps(system, track, track.u)
    inputs -= u_offset[system.sources] if len(u_offset) else 0
    signals = jnp.concatenate([inputs, share * track.y - y_offset], axis=1)
    if track.doubt is None:
        return _steady(system, state, signals)
    noise = jnp.broadcast_to(track.variances, track.y.shape)
    rows = jnp.concatenate([signals, _taps(system, track, track.doubt), noise, track.seen], axis=1)
    return _varying(system, state, track.vague, rows)


def settle(system: Realisation, track: Track, drifts: bool, given: Any = 0.0) -> Settled:
    """Regress the errors on the free entries of the start. The others are those of `given`."""
    n, outputs = system.K.shape
    sizes = [n, outputs, track.u.shape[1] * drifts]
    count = sum(sizes)
    starts = jnp.concatenate([jnp.eye(count), given + jnp.zeros((1, count))])
    shares = np.eye(1, count + 1, count)[0]
    apart = n if n > _FEW_STATES and track.doubt is None else 0
    columns = jax.vmap(lambda *a: run(system, track, *a).white)(starts[apart:], shares[apart:])
    if apart:
        columns = jnp.concatenate([_free_errors(system, len(track.y)), columns])
    columns = jnp.where(track.seen > 0, columns, 0)  # an unstable filter may overflow in padding
    vectors = (columns * _weights(track)).reshape(count + 1, -1)
    free = track.free[np.repeat(np.arange(3), sizes)]
    coefficients, _, inverse = linalg.regress(vectors, free, _DEPENDENT)
    return Settled(given - coefficients, columns[:count], inverse)


def least_errors(
    system: Realisation, track: Track, drifts: bool, given: Any = 0.0
) -> tuple[Array, Array, Array]:
    """The errors from the best start, their `spread`, and a direction that no parameter can take.

    The last has unit weighted length, and is orthogonal to the errors and all their derivatives.
    """
    held, held_given = lax.stop_gradient((system, given))
    start, columns, inverse = settle(held, track, drifts, held_given)
    found = run(system, track, start + (given - held_given))
    weights = _weights(track)
    vectors = columns.reshape(len(columns), -1)
    weighted = jnp.where(track.seen > 0, found.white * weights**2, 0).ravel()
    if len(system.A) > MANY_STATES:
        mimicked = inverse @ (vectors @ weighted) @ vectors
    else:  # a long matrix product would keep the search out of one kernel
        shares = linalg.product(inverse, linalg.product(vectors, weighted))
        mimicked = jnp.sum(shares[:, None] * vectors, axis=0)
    errors = found.white - mimicked.reshape(found.white.shape)
    spare = columns[jnp.argmax(linalg.diagonal(inverse) > 0)] * jnp.any(inverse != 0)
    spare *= lax.rsqrt(jnp.sum((spare * weights) ** 2) + 1e-300)
    return errors, jnp.sum(found.spread), spare


def stabilised(system: Realisation, variances: Array) -> tuple[Realisation, Array]:
    """The system with the gain at which the filter settles, if its own predictor is unstable.

    Each output's innovation then has a greater variance, and the second result is that factor.
    """
    A, _, C, _, K = system[:5]
    noise = _STIRRED * jnp.diag(variances @ C**2)
    steady = riccati.solve(A - K @ C, C, noise, jnp.diag(variances))
    ratios = linalg.diagonal(steady.innovation_cov) / variances
    return system._replace(K=K + steady.predictor_gain), ratios


def soft_growth(matrix: Array, steps: Array, most: int) -> Array:
    """The logarithm of the factor by which the least stable modes grow in `steps`, up to `most`.

    It compares the energy of the free response in two long windows, one after the other. Unlike
    the largest eigenvalue or the norm of one power, that is smooth where modes tie or oscillate.
    """
    times, eye = _product(matrix), np.eye(len(matrix))

    def double(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        power, energy, window = carry
        longer = times(power, power), energy + times(times(power, energy), power.T), 2 * window
        return jax.tree.map(functools.partial(jnp.where, window <= steps), longer, carry)

    start = jnp.asarray(matrix), jnp.asarray(eye), jnp.ones(())
    power, energy, window = repeat(most.bit_length(), double, start)
    later = jnp.sum(times(power, energy) * power)
    return jnp.log(later / jnp.sum(energy * eye) + 1e-100) * steps / (2 * window)


def _product(matrix: Array) -> Callable[[Array, Array], Array]:
    """The matrix product whose derivatives are fastest for a system with this square matrix."""
    return jnp.matmul if len(matrix) > MANY_STATES else times


def _free_errors(system: Realisation, length: int) -> Array:
    """The errors that each initial state leaves, at the cost of one run and not of one for each."""
    advance = (system.A - times(system.K, system.C)).T

    def step(rows: Array, _: None) -> tuple[Array, Array]:
        return jnp.sum(rows[:, None] * advance, axis=-1), rows

    return jnp.moveaxis(lax.scan(step, -jnp.asarray(system.C), length=length)[1], -1, 0)


def _weights(track: Track) -> Array:
    return track.seen * lax.rsqrt(track.variances)


def _taps(system: Realisation, track: Track, table: Array) -> Array:
    if not len(system.sources):
        return jnp.zeros((len(track.y), 0))
    rows = jnp.arange(len(track.y))[:, None] + (track.first - system.lags).astype(int)
    flat = jnp.clip(rows, 0, len(table) - 1) * table.shape[1] + system.sources
    return table.ravel().at[flat].get(mode="promise_in_bounds")


def _steady(system: Realisation, state: Array, signals: Array) -> Pass:
    """The predictor with the constant gain K."""
    A, B, C, D, K = system[:5]
    error = jnp.concatenate([-C, -D, jnp.eye(len(C))], axis=1)
    advance = jnp.concatenate([A, B, jnp.zeros_like(K)], axis=1) + times(K, error)
    table = jnp.concatenate([advance, error])

    def step(state: Array, row: Array) -> tuple[Array, Array]:
        result = _product(A)(table, jnp.concatenate([state, row]))
        return result[: len(A)], result[len(A) :]

    errors = lax.scan(step, state, signals)[1]
    return Pass(errors, errors, jnp.zeros(()), jnp.sum(K * errors[:, None], axis=-1))


def _varying(system: Realisation, state: Array, vague: Any, rows: Array) -> Pass:
    """The Kalman filter, whose gain departs from K after a lost output or input."""
    A, B, C, D, K = system[:5]
    (n, outputs), taps, times = K.shape, B.shape[1], _product(A)
    by_state, by_input = jnp.concatenate([A, C]), jnp.concatenate([B, D])
    by_noise = jnp.concatenate([by_input, jnp.concatenate([K, jnp.eye(outputs)])], axis=1)

    def step(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        u, y, variances, seen = jnp.split(row, np.cumsum([taps, outputs, taps + outputs]).tolist())
        # The next state and this output are jointly Gaussian. Condition on one output at a time.
        mean = prior = times(by_state, carry[0]) + times(by_input, u)
        cov = times(times(by_state, carry[1]), by_state.T)
        cov += times(by_noise * variances, by_noise.T)
        white, spread = [], []
        for j in range(outputs):
            ratio = jnp.where(seen[j] > 0, cov[n + j, n + j] / variances[taps + j], 1)
            gain = seen[j] * cov[n + j] / cov[n + j, n + j]
            error = y[j] - mean[n + j]
            mean, cov = mean + gain * error, cov - gain[:, None] * cov[n + j]
            white.append(error * lax.rsqrt(ratio))
            spread.append(jnp.log(ratio))
        parts = [y - prior[n:], jnp.stack(white), jnp.stack(spread), (mean - prior)[:n]]
        return (mean[:n], (cov[:n, :n] + cov[:n, :n].T) / 2), jnp.concatenate(parts)

    table = lax.scan(step, (state, vague * jnp.eye(n)), rows)[1]
    return Pass(*jnp.split(table, [outputs, 2 * outputs, 3 * outputs], axis=1))
