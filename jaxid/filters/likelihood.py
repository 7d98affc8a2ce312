"""The log-likelihood of a linear system alone, with no derivatives.

The textbook recursion, one output at a time, is several times as fast as the factored one, and as
accurate unless a variance is a small difference of large ones. To find that out, a probe vector
follows the mean's recursion, driven by random numbers of the size of the terms that are subtracted.
Its square then grows and fades as the covariance's rounding error does. Wherever that would cost
too many digits, and through a diffuse start, the factored filter takes the samples instead.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.base.linalg import diagonal, entry
from jaxid.filters import kalman
from jaxid.filters.dense import MOST_LOSS, congruent, each, symmetric, times
from jaxid.filters.kalman import Sample, State
from jaxid.filters.linear_system import Linear, is_constant
from jaxid.filters.scans import row_of

_UNROLLED = 2  # outputs


class Tally(NamedTuple):
    """As a `kalman.State`, without the covariance."""

    mean: Array
    last: Sample
    steps: Array
    loglik: Array


class Watched(NamedTuple):
    """A covariance, and the means to watch its rounding error."""

    cov: Array
    probe: Array
    seeds: Array  # of the probe's random numbers


class Readings(NamedTuple):
    """What each output tells, given those before it. One that is missing has zeros."""

    seen: Array
    gains: Array
    precisions: Array
    log_density: Array  # of a sample with no surprise


def loglik(system: Linear, state: State, record: Sample, independent: bool) -> Array:
    """The log-likelihood of a record.

    With constant matrices, a covariance that has settled is kept until the gaps change. With
    `independent` outputs, R is taken to be diagonal, and the time is linear in their number.
    """
    length = len(record["y"])

    def attempt(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, reached, _ = carry
        stop = jnp.minimum(reached + reached // 8 + 1, length)
        state = lax.while_loop(
            lambda state: state.steps < stop,
            lambda state: kalman.step(system, state, row_of(record, state.steps))[0],
            state,
        )
        progress = _textbook(system, state, record, independent)
        return state, progress.steps, progress.loglik

    start = state, state.steps, state.loglik
    return lax.while_loop(lambda carry: carry[1] < length, attempt, start)[2]


def _textbook(system: Linear, state: State, record: Sample, independent: bool) -> Tally:
    """Go on from `state`, to the end or to the first sample that would lose digits."""
    length = len(record["y"])

    def weigh_then_coast(carry: tuple[Tally, Watched, Array]) -> Any:
        progress, before, _ = carry
        sample = row_of(record, progress.steps)
        after, weighing, sound, settled = _weigh(system, before, progress.last, sample, independent)
        progress = _measure(system, progress, sample, weighing, sound)

        def coast(carry: tuple[Tally, Array]) -> tuple[Tally, Array]:
            sample = row_of(record, carry[0].steps)
            fits = jnp.all(kalman.measured(sample) == weighing.seen)
            return _measure(system, carry[0], sample, weighing, fits), fits

        if is_constant(record):
            start = progress, sound & settled
            progress = lax.while_loop(lambda c: c[1] & (c[0].steps < length), coast, start)[0]
        return progress, after, sound

    seeds = np.random.default_rng(0).integers(2**31, size=len(state.mean), dtype=np.int32)
    start = (
        Tally(state.mean, state.last, state.steps, state.loglik),
        _stirred(state.spread.cov, jnp.zeros_like(state.mean), seeds, state.spread.variances),
        jnp.all(state.spread.diffuse == 0),
    )
    return lax.while_loop(lambda c: c[2] & (c[0].steps < length), weigh_then_coast, start)[0]


def _weigh(
    system: Linear, before: Watched, last: Sample, sample: Sample, independent: bool
) -> tuple[Watched, Readings, Array, Array]:
    """The step of the covariance. Also whether it kept its digits, and whether it has settled."""
    A, _, noise = system.transition(last, sample)
    cov, probe = symmetric(congruent(A, before.cov)) + noise.cov, times(A, before.probe)
    C, R = system.matrix("C", sample), system.noise("R", sample).cov
    seen, sizes, count, own = kalman.measured(sample), diagonal(cov), len(A), diagonal(R)
    terms = times(C**2, sizes) + own
    if not independent:  # the noise joins the state
        cov, probe = jax.scipy.linalg.block_diag(cov, R), jnp.pad(probe, (0, len(R)))
        C, own = _widened(C), jnp.zeros_like(own)

    def measure(carry: tuple[Array, Array], k: Any) -> Any:
        (cov, probe), row = carry, entry(C, k)
        cross, error = jnp.sum(cov * row[:, None], axis=0), jnp.sum(row * probe)
        variance = jnp.sum(cross * row) + entry(own, k)
        precision = jnp.where(entry(seen, k), 1 / variance, 0)
        cross, precision, error = lax.optimization_barrier((cross, precision, error))
        gain = cross * precision
        return (cov - gain[:, None] * cross, probe - gain * error), (gain, variance, error)

    (cov, probe), (gains, variances, errors) = each(measure, (cov, probe), len(C), _UNROLLED)
    cov, usable = cov[:count, :count], jnp.where(seen, variances, 1)
    log_density = -jnp.sum(jnp.where(seen, jnp.log(2 * math.pi * usable), 0)) / 2
    tolerance = (64 * jnp.finfo(cov.dtype).eps) ** 2
    return (
        _stirred(cov, probe[:count], before.seeds, sizes),
        Readings(seen, gains, jnp.where(seen, 1 / usable, 0), log_density),
        jnp.all(~seen | (terms + errors**2 < MOST_LOSS * variances)),
        jnp.all((cov - before.cov) ** 2 <= tolerance * sizes[:, None] * sizes),
    )


def _measure(
    system: Linear, progress: Tally, sample: Sample, weighing: Readings, valid: Array
) -> Tally:
    """The step of the mean, if the weighing is `valid` for this sample."""
    A, drive, _ = system.transition(progress.last, sample)
    mean, C = times(A, progress.mean) + drive, system.matrix("C", sample)
    y = jnp.where(weighing.seen, sample["y"] - times(system.matrix("D", sample), sample["u"]), 0)
    if weighing.gains.shape[1] > len(A):
        mean, C = jnp.pad(mean, (0, len(C))), _widened(C)

    def measure(mean: Array, k: Any) -> tuple[Array, Array]:
        surprise = entry(y, k) - jnp.sum(entry(C, k) * mean)
        return mean + entry(weighing.gains, k) * surprise, surprise

    mean, surprises = each(measure, mean, len(C))
    loglik = (
        progress.loglik + weighing.log_density - jnp.sum(surprises**2 * weighing.precisions) / 2
    )
    after = Tally(mean[: len(A)], kalman.lasting(sample), progress.steps + 1, loglik)
    return jax.tree.map(lambda new, old: jnp.where(valid, new, old), after, progress)


def _stirred(cov: Array, probe: Array, seeds: Any, sizes: Array) -> Watched:
    """Add to the probe for the rounding of variances of these `sizes`."""
    seeds = seeds * 1664525 + 1013904223  # a congruential generator, modulo 2³²
    draws = seeds.astype(cov.dtype) / 2**30
    return Watched(cov, probe + jnp.sqrt(jnp.abs(sizes)) * draws, seeds)


def _widened(C: Array) -> Array:
    return jnp.concatenate([C, jnp.eye(len(C), dtype=C.dtype)], axis=1)
