"""The uncertainty of a Gaussian vector in factored form, and what a filter does to it.

A covariance is held as `rows @ diag(weights) @ rows.T` with no negative weight, so rounding cannot
make it indefinite. Every operation subtracts multiples of one row from the others: Thornton's
weighted Gram-Schmidt, which for a measurement is also Joseph's form.

Factors have no derivative where a covariance is singular, and a useless one nearby. So values come
from the factors, and derivatives from the textbook formulas, which `cov` carries alongside.
Unless something is differentiated, those formulas are dead code and cost nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.base.linalg import SMALL, cholesky, diagonal, entry
from jaxid.filters import diffuse, triangles
from jaxid.filters.dense import congruent, each, ratio, symmetric, times, weighted_gram
from jaxid.filters.guided import guided

_FEW = 6  # states, up to which Gram-Schmidt is the fastest way to compress
_FEW_OUTPUTS = 8


class Spread(NamedTuple):
    """A covariance. Along the columns of `diffuse` the variance is infinite."""

    rows: Array
    weights: Array
    cov: Array
    diffuse: Array

    @property
    def variances(self) -> Array:
        """The diagonal of the finite part. It has no derivative."""
        return times(self.rows**2, self.weights)

    def multiplied(self) -> "Spread":
        """With `cov` computed from the factors."""
        product = weighted_gram(self.rows, self.weights)
        return self._replace(cov=guided(symmetric(product), symmetric(self.cov)))

    def whole(self) -> Array:
        """`cov`, with infinities where the diffuse part reaches."""
        return diffuse.marked(self.cov, diffuse.product(self.diffuse, self.diffuse.T))

    def first(self, count: int) -> "Spread":
        """The spread of the first `count` entries."""
        head = slice(count)
        return Spread(self.rows[head], self.weights, self.cov[head, head], self.diffuse[head])

    def last(self, count: int) -> "Spread":
        """The spread of the last `count` entries."""
        tail = slice(len(self.rows) - count, None)
        return Spread(self.rows[tail], self.weights, self.cov[tail, tail], self.diffuse[tail])


class Gains(NamedTuple):
    """What each measured entry tells, given the entries before it."""

    vectors: Array  # a row for each: the change of the whole vector for a unit of surprise
    variances: Array  # of the surprise: 0 if the entry was certain, and inf if it was diffuse
    # With a diffuse part of variance 1 / e: a vector's term in e, and a precision's in e and e².
    series: Array


def factor(cov: Array) -> Spread:
    """Factor a covariance, which may be singular. The weights are NaN if it is indefinite."""
    rest, eps = lax.stop_gradient(cov), jnp.finfo(cov.dtype).eps
    own = diagonal(rest)

    def remove(rest: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        left = jnp.where(diagonal(rest) > 4 * len(cov) * eps * jnp.abs(own), diagonal(rest), 0)
        row, pivot = entry(rest, jnp.argmax(left)), jnp.max(left)
        column = ratio(row, pivot)
        return rest - column[:, None] * row, (column, pivot)

    rest, (columns, weights) = lax.scan(remove, rest, length=len(cov))
    scale = jnp.sqrt(jnp.maximum(own, eps**0.5 * jnp.abs(own).max()))
    valid = jnp.all(jnp.abs(rest) <= 1e-3 * scale[:, None] * scale)
    return finite(columns.T, jnp.where(valid, weights, np.nan), symmetric(cov))


def finite(rows: Array, weights: Array, cov: Array) -> Spread:
    """A spread with no diffuse part."""
    return Spread(rows, weights, cov, jnp.zeros((len(rows), 0), rows.dtype))


def transform(matrix: Array, spread: Spread) -> Spread:
    """The spread of `matrix @ x`."""
    rows = times(lax.stop_gradient(matrix), spread.rows)
    unknown = diffuse.product(matrix, spread.diffuse)
    return Spread(rows, spread.weights, congruent(matrix, spread.cov), unknown)


def stack(matrix: Array, spread: Spread) -> Spread:
    """The spread of `matrix @ x` followed by `x` itself."""
    top, cross = transform(matrix, spread), times(matrix, spread.cov)
    return Spread(
        jnp.concatenate([top.rows, spread.rows]),
        spread.weights,
        jnp.block([[top.cov, cross], [cross.T, spread.cov]]),
        jnp.concatenate([top.diffuse, spread.diffuse]),
    )


def add(spread: Spread, noise: Spread) -> Spread:
    """The spread after independent `noise` is added to the first entries."""
    below = (0, len(spread.rows) - len(noise.rows))
    return Spread(
        jnp.concatenate([spread.rows, jnp.pad(noise.rows, (below, (0, 0)))], axis=1),
        jnp.concatenate([spread.weights, noise.weights]),
        spread.cov + jnp.pad(noise.cov, (below, below)),
        spread.diffuse,
    )


def compress(spread: Spread, noise: Spread, floor: Array) -> Spread:
    """As `add`, with square factors. A pivot up to `floor` is rounding."""
    total = add(spread, noise)

    def carefully() -> tuple[Array, Array]:
        return triangles.reduce(total.rows, total.weights, floor)

    if len(floor) <= _FEW:
        rows, weights = carefully()
    else:
        # Factoring the product is several times as fast, and as good if no pivot cancels much.
        cov = weighted_gram(spread.rows, spread.weights) + lax.stop_gradient(noise.cov)
        root = cholesky(cov)
        least = jnp.maximum(_least_pivots(diagonal(cov)), floor)
        sound = jnp.all(diagonal(root) ** 2 > least) & jnp.all(noise.weights >= 0)
        rows, weights = lax.cond(sound, lambda: (root, jnp.ones_like(floor)), carefully)
    return total._replace(rows=rows, weights=weights)


def condition(joint: Spread, seen: Array, floor: Array | float = 0.0) -> tuple[Spread, Gains]:
    """Measure the first entries of a vector, where `seen`, and return the spread of the others."""
    floor, others = jnp.broadcast_to(floor, seen.shape), len(joint.rows) - len(seen)
    if others <= SMALL:
        return _one_by_one(joint, seen, floor)

    # Many other entries are best updated by matrix products, which is as good unless the measured
    # entries nearly repeat each other.
    top, rest = joint.first(len(seen)), joint.last(others)
    vectors, variances, series = _one_by_one(top, seen, floor)[1]
    sound = jnp.all(top.diffuse == 0) & jnp.all(variances > _least_pivots(top.variances))

    def at_once() -> tuple[Spread, Gains]:
        mix = responses(vectors)[1]
        lines = times(lax.stop_gradient(mix), top.rows)
        formula = times(mix, joint.cov[: len(seen), len(seen) :])
        cross = guided(times(rest.rows, (lines * top.weights).T).T, formula)
        gains = jnp.where(seen[:, None], ratio(cross, variances[:, None]), 0)
        rows = rest.rows - times(lax.stop_gradient(gains).T, lines)
        after = rest._replace(rows=rows, cov=rest.cov - times(gains.T, cross))
        zeros = jnp.zeros_like(series, shape=(len(seen), series.size and len(joint.rows) + 2))
        return after, Gains(jnp.concatenate([vectors, gains], axis=1), variances, zeros)

    return lax.cond(sound, at_once, lambda: _one_by_one(joint, seen, floor))


def condition_noisy(
    spread: Spread, noise: Spread, seen: Array, floor: Array
) -> tuple[Spread, Gains]:
    """As `condition`, after `noise` is added to the measured entries.

    That is cubic in their number. If they are many and their noise is independent, Potter's update
    of the factors is linear, and as good unless one of them shrinks a variance by too much.
    """
    count, own = len(seen), diagonal(noise.cov)

    def jointly() -> tuple[Spread, Gains]:
        return condition(add(spread, noise), seen, floor)

    if count <= max(_FEW_OUTPUTS, len(spread.weights)):
        return jointly()

    def measure(root: Array, k: Any) -> tuple[Array, tuple[Array, Array]]:
        row = jnp.sum(root * entry(spread.rows, k)[:, None], axis=0)
        variance = jnp.sum(row**2) + entry(own, k)
        cross = jnp.where(entry(seen, k), times(root, row), 0)
        step = cross / (variance + jnp.sqrt(variance * entry(own, k)))
        return root - step[:, None] * row, (cross / variance, variance)

    def singly() -> tuple[Spread, Gains]:
        root, (slopes, variances) = each(measure, jnp.diag(jnp.sqrt(spread.weights)), count)
        rows, weights = lax.stop_gradient(
            (times(spread.rows[count:], root), jnp.ones_like(root[0]))
        )
        formulas, gains = jointly()
        rows, weights = jnp.pad(rows, ((0, 0), (0, count))), jnp.pad(weights, (0, count))
        return Spread(rows, weights, formulas.cov, spread.diffuse[count:]), Gains(
            guided(times(slopes, spread.rows.T), gains.vectors),
            guided(variances, gains.variances),
            jnp.zeros_like(gains.series),
        )

    sound = jnp.all(noise.cov == jnp.diag(own)) & jnp.all(spread.diffuse == 0)
    sound &= jnp.all(_least_pivots(_least_pivots(spread.variances[:count])) < own)
    return lax.cond(sound, singly, jointly)


def _least_pivots(variances: Array) -> Array:
    """Under these, a route that is not Gram-Schmidt would lose more than five digits."""
    return jnp.finfo(variances.dtype).eps ** 0.3 * variances


def _one_by_one(joint: Spread, seen: Array, floor: Array) -> tuple[Spread, Gains]:
    def measure(joint: Spread, k: Any) -> tuple[Spread, Gains]:
        rows, weights, cov, unknown = joint
        row, line = entry(rows, k), entry(cov, k)
        inner = guided(times(rows, row * weights), line)
        variance = jnp.where(entry(inner, k) <= entry(floor, k), 0, entry(inner, k))
        gain, series = ratio(inner, variance), inner[:0]
        if unknown.size:
            gain, reach, rest = diffuse.measure(unknown, k, gain)
            variance, own = jnp.where(reach > 0, np.inf, variance), entry(inner, k)
            slope = jnp.where(entry(seen, k), ratio(1.0, reach), 0)
            series = slope * jnp.append(inner - gain * own, jnp.stack([1, -own * slope]))
            unknown = jnp.where(entry(seen, k), rest, unknown)
        gain = jnp.where(entry(seen, k), gain, 0)
        half = gain[:, None] * (inner - gain * entry(inner, k) / 2)
        rows = rows - lax.stop_gradient(gain)[:, None] * row
        return Spread(rows, weights, cov - half - half.T, unknown), Gains(gain, variance, series)

    joint, gains = each(measure, joint, len(seen))
    return joint.last(len(joint.rows) - len(seen)), gains


def correct(mean: Array, y: Array, vectors: Array) -> tuple[Array, Array]:
    """The mean of the other entries once the first are `y`, and the surprise of each of those."""

    def measure(mean: Array, k: Any) -> tuple[Array, Array]:
        surprise = entry(y, k) - entry(mean, k)
        return mean + entry(vectors, k) * surprise, surprise

    mean, surprises = each(measure, mean, len(y))
    return mean[len(y) :], surprises


def responses(vectors: Array) -> tuple[Array, Array]:
    """The derivatives of both results of `correct` by `y`. The first is the gain matrix."""
    zeros, units = jnp.zeros_like(vectors[0]), jnp.eye(len(vectors), dtype=vectors.dtype)
    return jax.vmap(lambda unit: correct(zeros, unit, vectors), 0, 1)(units)
