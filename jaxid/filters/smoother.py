"""The backward pass of the Kalman smoother.

De Jong's recursion inverts nothing, so it suits singular covariances, but it finds the smoothed
covariance by subtraction, which loses digits after a vague start. Rauch, Tung and Striebel's
regression subtracts nothing, but it amplifies rounding along every mode that decays without noise.
So where the first is in doubt both are computed, and each entry comes from the more accurate.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base.linalg import diagonal, entry
from jaxid.filters import diffuse, scans
from jaxid.filters.dense import (
    MOST_LOSS,
    congruent,
    each,
    rounding,
    symmetric,
    times,
    weighted_gram,
)
from jaxid.filters.guided import guided
from jaxid.filters.kalman import Sample, Update
from jaxid.filters.linear_system import Linear, linear_image
from jaxid.filters.spread import Spread, add, condition, correct, responses, stack


class Stored(NamedTuple):
    """What the forward pass keeps of a sample."""

    spread: Any
    vectors: Array
    series: Array
    surprises: Array
    scales: Array
    mean: Array  # read last, so that writing the result waits for every read: see `xla.slices`

    @classmethod
    def of(cls, update: Update, derivatives: bool) -> "Stored":
        """From a step's results. Only `derivatives` need the covariance beside its factors."""
        found, spread = update.weighing, update.weighing.spread
        spread = spread if derivatives else spread._replace(cov=None)  # type: ignore[arg-type]
        vectors, _, series = found.gains
        return cls(spread, vectors, series, update.surprises, found.scales, update.mean)


class Score(NamedTuple):
    """The gradient of some samples' log-likelihood by a state's mean, and minus its Hessian."""

    score: Array
    information: Array


class Smoothed(NamedTuple):
    """A state given the whole record."""

    mean: Array
    cov: Array
    endless: Array  # the diffuse part of the covariance
    error: Array  # the likely rounding error of `cov`, over the machine's precision


class Later(NamedTuple):
    """What the samples from some point on say of the state there."""

    sample: Sample
    exists: Array
    evidence: Score
    series: tuple[Score, ...]  # its terms in e and e², if a diffuse part has variance 1 / e
    peaks: Array  # the most that the information's diagonal has been, which sets its rounding
    smoothed: Smoothed


def run(system: Linear, record: Sample, forward: scans.Table) -> scans.Table:
    """The smoothed mean and covariance at each sample. The `forward` rows begin with `Stored`."""

    def back(later: Later, row: Sample) -> tuple[Later, tuple[Array, Array]]:
        stored = row.pop("stored")[0]
        if stored.spread.cov is None:
            stored = stored._replace(
                spread=stored.spread._replace(cov=weighted_gram(*stored.spread[:2]))
            )
        later = _step(system, later, row, stored)
        mean, cov, endless, _ = later.smoothed
        return later, (mean, diffuse.marked(cov, endless) if later.series else cov)

    last = {name: array[-1] for name, array in record.items()}
    like = forward.packing.views(forward.rows[-1])[0]
    vector, matrix = jnp.zeros_like(like.mean), jnp.zeros_like(like.mean, shape=like.mean.shape * 2)
    none, blank = Score(vector, matrix), Smoothed(vector, matrix, matrix, matrix)
    start = Later(last, jnp.array(False), none, (none,) * 2 * bool(like.series.size), vector, blank)
    return scans.scan(back, start, record | {"stored": forward}, reverse=True)[1]


def _step(system: Linear, later: Later, sample: Sample, stored: Stored) -> Later:
    (A, drive, noise), C = system.transition(sample, later.sample), system.matrix("C", sample)
    evidence, cov = _before_moving(A, later.evidence), stored.spread.cov
    peaks = jnp.maximum(later.peaks, lax.stop_gradient(diagonal(evidence.information)))
    terms = lax.stop_gradient(times(jnp.abs(cov), jnp.sqrt(peaks)) ** 2)
    quick = Smoothed(
        stored.mean + times(cov, evidence.score),
        symmetric(cov - times(cov, times(evidence.information, cov))),
        jnp.zeros_like(cov),
        jnp.diag(terms + lax.stop_gradient(diagonal(cov))),
    )

    def with_care() -> tuple[Smoothed, tuple[Score, ...]]:
        subtracted, series = quick, tuple(_before_moving(A, term) for term in later.series)
        if series:
            subtracted = _with_diffuse_part(quick, stored.spread, *series)
            series = _series_before_measuring(C, stored, evidence, *series)
        return _best(subtracted, _by_regression(stored, A, drive, noise, later)), series

    sound = jnp.all(terms <= MOST_LOSS * diagonal(quick.cov))
    sound &= jnp.all(stored.spread.diffuse == 0) & jnp.all(stored.series == 0)
    smoothed, series = lax.cond(sound, lambda: (quick, later.series), with_care)
    evidence = _before_measuring(C, stored.vectors, stored.scales**2, stored.surprises, evidence)
    return Later(sample, jnp.array(True), evidence, series, peaks, smoothed)


def _best(subtracted: Smoothed, regressed: Smoothed) -> Smoothed:
    ours, theirs = (jnp.sqrt(jnp.abs(diagonal(one.error))) for one in (subtracted, regressed))
    # The two differ in the finite part of what stays diffuse, so they cannot be mixed there.
    better = (10 * ours[:, None] * ours < theirs[:, None] * theirs) & ~jnp.any(regressed.endless)
    rows, cov = diagonal(better), jnp.where(better, subtracted.cov, regressed.cov)
    certain = (diagonal(cov) < 0) & (diagonal(regressed.endless) == 0)  # but for rounding
    return Smoothed(
        jnp.where(rows, subtracted.mean, regressed.mean),
        guided(jnp.where(certain[:, None] | certain, 0, cov), cov),
        regressed.endless,
        jnp.where(rows[:, None] | rows, subtracted.error, regressed.error),
    )


def _by_regression(stored: Stored, A: Array, drive: Array, noise: Spread, later: Later) -> Smoothed:
    """Treat the next state as a measurement of this one, and average over its smoothed law."""
    mean = jnp.concatenate([times(A, stored.mean) + drive, stored.mean])
    image, after = linear_image(mean, A, stored.spread, noise, stack), later.smoothed
    floor = rounding(mean) ** 2 * (image.terms + noise.variances)
    rest, gains = condition(add(image.spread, noise), jnp.broadcast_to(later.exists, len(A)), floor)
    slope, endless = responses(gains.vectors)[0], after.endless
    if rest.diffuse.size:
        carried = diffuse.product(slope, diffuse.product(slope, endless).T)
        endless = diffuse.product(rest.diffuse, rest.diffuse.T) + carried
    cov = rest.multiplied().cov + symmetric(congruent(slope, after.cov))
    error = lax.stop_gradient(congruent(slope, after.error) + jnp.diag(diagonal(cov)))
    return Smoothed(correct(mean, after.mean, gains.vectors)[0], cov, endless, error)


def _with_diffuse_part(quick: Smoothed, spread: Spread, first: Score, second: Score) -> Smoothed:
    """Add what remains of the series in the limit, where they meet the diffuse part."""
    endless = times(spread.diffuse, spread.diffuse.T)

    def change(endless: Array, cov: Array, first: Array, second: Array) -> Array:
        return symmetric(times(endless, 2 * times(first, cov) + times(second, endless)))

    parts = endless, spread.cov, first.information, second.information
    terms = lax.stop_gradient(diagonal(change(*map(jnp.abs, parts))))
    return quick._replace(
        mean=quick.mean + times(endless, first.score),
        cov=quick.cov - change(*parts),
        error=quick.error + jnp.diag(terms),
    )


def _before_moving(A: Array, evidence: Score) -> Score:
    return Score(times(A.T, evidence.score), times(A.T, times(evidence.information, A)))


def _before_measuring(
    C: Array, vectors: Array, precisions: Array, surprises: Array, evidence: Score
) -> Score:
    """Carry the evidence back over a sample's measurements, and add theirs."""
    (score, information), outputs = evidence, len(C)

    # Each surprise as a function of the predicted state: its row of C, less what the earlier
    # outputs of the sample have explained.
    def explain(rows: Array, k: Any) -> tuple[Array, Array]:
        row = entry(rows, k)
        return rows - entry(vectors, k)[:outputs, None] * row, row

    rows, gains = each(explain, C, outputs)[1], vectors[:, outputs:]
    score += times(rows.T, surprises * precisions - times(gains, score))
    # (I - G'H)' N (I - G'H) + H' F⁻¹ H is N less one product and its transpose.
    moved = times(gains, information)
    inner = times(moved, gains.T) + jnp.diag(precisions)
    half = times(rows.T, moved - times(inner, rows) / 2)
    return Score(score, symmetric(information - 2 * half))


def _series_before_measuring(C: Array, stored: Stored, *terms: Score) -> tuple[Score, ...]:
    """The terms in e and e² of `_before_measuring`, by differentiating it at e = 0."""
    zero, slopes = jnp.zeros_like(stored.mean[0]), stored.series

    def at(e: Array) -> Score:
        evidence = jax.tree.map(lambda a, b, c: a + e * (b + e * c), *terms)
        vectors = stored.vectors + e * slopes[:, :-2]
        precisions = stored.scales**2 + e * (slopes[:, -2] + e * slopes[:, -1])
        return _before_measuring(C, vectors, precisions, stored.surprises, evidence)

    first, second = jax.jvp(lambda e: jax.jvp(at, (e,), (zero + 1,))[1], (zero,), (zero + 0.5,))
    return first, second
