"""One step of recursive least squares, on the factors of the information matrix.

The information is U' diag(d) U with U unit triangular, and Gentleman's rotations add each row to
it. No information is d = 0, so the start is exact, a vague prior costs no digits, and the estimate
is as accurate as that of a QR factorisation of the whole record.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.base.linalg import SMALL, diagonal, entry
from jaxid.filters import diffuse
from jaxid.filters.dense import congruent, each, ratio, rounding, times, weighted_gram
from jaxid.filters.guided import guided
from jaxid.filters.kalman import Sample
from jaxid.filters.spread import condition, correct, factor
from jaxid.filters.triangles import orthogonalise

_UNROLLED = 12  # parameters
_LEAST_DOF = 5  # of an estimated noise level before it may detect a jump


class Settings(NamedTuple):
    """The options of a recursion. Those that are None cost nothing."""

    forgetting: Any
    drift: Any  # the variance that is added to each parameter between samples
    thresholds: Any  # of the jump test, for 0, 1, 2... values in a sample
    retained: Any  # the share of the information that outlasts a jump
    level: Any  # the noise variance of a value of unit weight, or None to estimate it


class State(NamedTuple):
    """What the samples so far say. The last column of `upper` and `sizes` belongs to y."""

    upper: Array  # U above its diagonal, beside U @ params
    pivots: Array
    peaks: Array  # the largest that each pivot has been
    sizes: Array  # the weighted sum of squares of each column
    params: Array
    rss: Array
    dof: Array
    # 0, with the derivative of the information that the factors cannot hold yet; or None.
    pending: Any


class Found(NamedTuple):
    """The results at one sample."""

    params: Array
    innovations: Array
    normalized: Array
    noise: Array
    jumps: Array


def init(p0: Array, P0: Array | None, known: Array | None, pending: Any) -> State:
    """No information, or that of a prior on the `known` parameters."""
    count, zeros = len(p0), jnp.zeros_like(p0)
    upper = jnp.pad(p0[:, None], ((0, 0), (count, 0)))
    state = State(upper, zeros, zeros, jnp.pad(zeros, (0, 1)), p0, zeros[0], zeros[0], pending)
    if P0 is None or known is None:
        return state
    rows = jnp.eye(count, count + 1, dtype=p0.dtype) + upper
    state = _absorb_all(state, *_decorrelate(rows, P0, known))[0]
    return state._replace(rss=zeros[0], dof=zeros[0] - jnp.sum(known, dtype=p0.dtype))


def step(settings: Settings, state: State, sample: Sample) -> tuple[State, Found]:
    """Take in a sample: "X", "y", and "weights" or "noise_cov" if it has either."""
    rows = jnp.concatenate([sample["X"], sample["y"][:, None]], axis=1)
    weights = sample.get("weights", jnp.ones_like(sample["y"]))
    seen = ~jnp.any(jnp.isnan(rows), axis=1) & ~jnp.isnan(weights)
    rows, weights = jnp.where(seen[:, None], rows, 0), jnp.where(seen, weights, 0)
    innovations = jnp.where(seen, rows[:, -1] - times(rows[:, :-1], state.params), np.nan)
    if "noise_cov" in sample:
        rows, weights = _decorrelate(rows, sample["noise_cov"], seen)
    before = _aged(settings, state, rows, weights)
    state, (errors, shares) = _absorb_all(before, rows, weights)
    jumped = jnp.array(False)
    if settings.thresholds is not None:
        jumped = _has_jumped(settings, before, errors, shares)
        loosened = _faded(before, settings.retained)._replace(
            peaks=settings.retained * before.peaks
        )
        state = lax.cond(jumped, lambda: _absorb_all(loosened, rows, weights)[0], lambda: state)
    if state.pending is not None:
        state = _caught_up(state, jumped | jnp.any(before.pivots == 0))
    state = state._replace(params=_solve(state.upper, state.upper[:, -1]))
    level = _level(settings, before)
    tested = (shares > 0) & (level > 0)
    scales = jnp.sqrt(jnp.where(tested, ratio(shares, level), 1))
    level = _level(settings, state)
    noise = jnp.where(level > 0, jnp.sqrt(jnp.where(level > 0, level, 1)), level)
    return state, Found(
        state.params,
        innovations,
        jnp.where(tested, errors * scales, np.nan),
        jnp.where(level < 0, np.nan, noise),
        jumped,
    )


def covariance(settings: Settings, state: State) -> Array:
    """The covariance of the parameters, infinite where nothing is known."""
    inverse, level = _inverse(state.upper[:, :-1]), _level(settings, state)
    cov = weighted_gram(inverse, ratio(level, state.pivots))

    def with_infinities() -> Array:
        terms = _inverse(-jnp.abs(state.upper[:, :-1]))
        blind = jnp.where(state.pivots == 0, diffuse.cleaned(inverse, terms), 0)
        eye = jnp.eye(len(cov), dtype=cov.dtype)
        return diffuse.marked(cov, jnp.where(level < 0, eye, diffuse.product(blind, blind.T)))

    return lax.cond(jnp.all(state.pivots > 0) & (level >= 0), lambda: cov, with_infinities)


def _level(settings: Settings, state: State) -> Array:
    """The noise variance, or -1 while there is nothing to estimate it from."""
    if settings.level is not None:
        return settings.level
    return jnp.where(state.dof > 0, ratio(state.rss, state.dof), -1)


def _aged(settings: Settings, state: State, rows: Array, weights: Array) -> State:
    """The state one sample later, before the `rows` of that sample are taken in."""
    if settings.drift is not None:
        state = _drifted(state, settings.drift)
    if settings.forgetting is None:
        return state
    # Against wind-up, no pivot falls under 1e-10 of its peak, however long nothing excites it. A
    # column that has merely become smaller lowers that floor, unless it is as good as zero.
    peaks, share = jnp.maximum(state.peaks, state.pivots), jnp.finfo(rows.dtype).eps ** 0.64
    least = share * jnp.minimum(peaks, state.sizes[:-1])
    idle = times(rows.T**2, weights) < share**2 * jnp.pad(peaks, (0, 1))
    fading = jnp.where(jnp.any(weights != 0) & (state.dof > 0), settings.forgetting, 1)
    state = _faded(state, settings.forgetting)
    return state._replace(
        pivots=jnp.maximum(state.pivots, least),
        peaks=peaks,
        sizes=jnp.where(idle, 1, settings.forgetting) * state.sizes,
        rss=fading * state.rss,
        dof=fading * state.dof,
    )


def _faded(state: State, share: Array) -> State:
    """With only this share of its information."""
    pending = None if state.pending is None else share * state.pending
    return state._replace(pivots=share * state.pivots, pending=pending)


def _drifted(state: State, drift: Array) -> State:
    """Add `drift` to the covariance, by eliminating the unknown step from the information."""
    count = len(state.params)
    eye = jnp.eye(count, dtype=drift.dtype)
    columns = (eye + state.upper[:, :-1]).T
    root = jnp.sqrt(drift)[:, None]
    rows = jnp.block([[-root * columns, eye], [columns, jnp.zeros_like(eye)]])
    weights = jnp.concatenate([state.pivots, jnp.ones_like(drift)])
    lower, pivots = orthogonalise(rows, weights, rounding(drift) ** 2 * times(rows**2, weights))
    unit = lower[count:, count:].T
    upper = jnp.concatenate([unit - eye, times(unit, state.params)[:, None]], axis=1)
    state = state._replace(upper=upper, pivots=pivots[count:])
    if state.pending is None:
        return state
    information = weighted_gram(_square(upper).T, jnp.pad(state.pivots, (0, 1)))
    loosened = jnp.eye(count + 1, dtype=drift.dtype) - information * jnp.pad(drift, (0, 1))
    return state._replace(pending=_of_no_size(congruent(loosened, state.pending)))


def _has_jumped(settings: Settings, state: State, errors: Array, shares: Array) -> Array:
    count = jnp.sum(shares > 0, dtype=jnp.int32)
    squares, threshold = jnp.sum(shares * errors**2), entry(settings.thresholds, count)
    if settings.level is not None:
        return squares > threshold * settings.level
    # Bartlett's correction, as the noise level is itself an estimate.
    rss = state.rss + rounding(squares) ** 2 * state.sizes[-1]
    statistic = (state.dof + count.astype(rss.dtype) / 2 - 1) * jnp.log1p(squares / rss)
    return (state.dof >= _LEAST_DOF) & (statistic > threshold)


def _decorrelate(rows: Array, cov: Array, seen: Array) -> tuple[Array, Array]:
    """Rows with independent noise, and their weights."""
    gains = condition(factor(cov), seen)[1]
    zeros = jnp.zeros_like(gains.variances)
    rows = jax.vmap(lambda column: correct(zeros, column, gains.vectors)[1], 1, 1)(rows)
    return rows, jnp.where(seen, ratio(1.0, gains.variances), 0)


def _absorb_all(state: State, rows: Array, weights: Array) -> tuple[State, tuple[Array, Array]]:
    return each(lambda now, k: _absorb(now, entry(rows, k), entry(weights, k)), state, len(rows), 1)


def _absorb(state: State, row: Array, weight: Array) -> tuple[State, tuple[Array, Array]]:
    """Add a row. Also returns its prediction error, and the noise variance over that error's."""
    sizes, old, count = state.sizes + weight * row**2, state.pivots, len(state.pivots)
    # A column that only rounding sets apart from the earlier ones gives no information.
    least = jnp.where(old == 0, rounding(row) ** 2 * sizes[:-1], -1)

    def reduce(row: Array, k: Any) -> tuple[Array, tuple[Array, Array]]:
        leading = entry(row, k)
        value = jnp.where(weight * leading**2 <= entry(least, k), 0, leading)
        stage = jnp.where(np.arange(count + 1) == k, value, row)
        return row - value * entry(state.upper, k), (stage, leading)

    row, (stages, leading) = each(reduce, row, count, _UNROLLED)
    values, earlier = diagonal(stages[:, :-1]), np.tri(count + 1, count, -1, dtype=bool)
    spent = jnp.sum(jnp.where(earlier, ratio(values**2, old), 0), axis=1)
    used_up = jnp.any(earlier & (old == 0) & (values != 0), axis=1)
    weights = jnp.where(used_up, 0, weight / (1 + weight * spent))
    pivots, weight = old + weights[:-1] * values**2, weights[-1]
    kept = jnp.where(pivots == 0, 1, ratio(old, pivots))
    taken = ratio(weights[:-1] * values, pivots)
    kept, taken = lax.optimization_barrier((kept, taken))
    upper = jnp.where(earlier.T, kept[:, None] * state.upper + taken[:, None] * stages, 0)
    rss, dof = state.rss + weight * row[-1] ** 2, state.dof + (weight > 0).astype(weight.dtype)
    state = state._replace(upper=upper, pivots=pivots, sizes=sizes, rss=rss, dof=dof)
    if state.pending is not None:
        # An entry of 0 that meets no information is passed over, but it may have a derivative.
        passed = jnp.where(earlier.T, (weights[:-1] * (leading - values))[:, None] * stages, 0)
        passed = jnp.pad(passed, ((0, 1), (0, 0)))
        state = state._replace(pending=_of_no_size(state.pending + passed + passed.T))
    return state, (row[-1], weight)


def _caught_up(state: State, lacked_rank: Array) -> State:
    """Hand the `pending` derivative to the factors, if they have just reached full rank."""
    full = jnp.all(state.pivots > 0)
    factors = state.upper, state.pivots, state.rss

    def changed() -> tuple[Array, Array, Array]:
        whole = _square(state.upper)
        change = congruent(_inverse(whole).T, state.pending)
        slopes = ratio(jnp.triu(change, 1)[:-1], state.pivots[:, None])
        changes = times(slopes, whole), diagonal(change)[:-1], change[-1, -1]
        return jax.tree.map(jnp.add, factors, changes)

    formulas = lax.cond(full & lacked_rank, changed, lambda: factors)
    upper, pivots, rss = map(guided, factors, formulas)
    pending = _of_no_size(jnp.where(full, 0, state.pending))
    return state._replace(upper=upper, pivots=pivots, rss=rss, pending=pending)


def _of_no_size(formula: Array) -> Array:
    return guided(jnp.zeros_like(formula), formula)


def _square(upper: Array) -> Array:
    """The whole unit triangle, with a row for y."""
    return jnp.pad(upper, ((0, 1), (0, 0))) + jnp.eye(len(upper) + 1, dtype=upper.dtype)


def _inverse(upper: Array) -> Array:
    """The inverse of the unit triangle that has these entries above its diagonal."""
    eye = jnp.eye(len(upper), dtype=upper.dtype)
    if len(upper) > SMALL:
        return jax.scipy.linalg.solve_triangular(upper, eye, unit_diagonal=True)
    return jax.vmap(lambda unit: _solve(jnp.triu(upper, 1), unit, unrolled=0), 0, 1)(eye)


def _solve(upper: Array, target: Array, unrolled: int = _UNROLLED) -> Array:
    """Back substitution."""
    count = len(target)

    def substitute(rest: Array, k: Any) -> tuple[Array, None]:
        return rest - entry(upper.T, count - 1 - k) * entry(rest, count - 1 - k), None

    return each(substitute, target, count, unrolled)[0]
