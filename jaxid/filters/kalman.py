"""One step of a Kalman filter, for any system that can predict and observe a Gaussian state."""

import math
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.filters.dense import rounding, times
from jaxid.filters.spread import Gains, Spread, compress, condition_noisy, correct

Sample = dict[str, Any]  # "y", "u", and whatever else changes from one sample to the next


class State(NamedTuple):
    """What is known after a sample's measurement."""

    mean: Array
    spread: Spread
    last: Sample  # as much of that sample as the next prediction needs
    steps: Array  # taken so far
    loglik: Array


class Image(NamedTuple):
    """A function of the state, before noise is added to its first entries."""

    mean: Array
    spread: Spread
    noise: Spread
    terms: Array  # for each of those entries, its variance if nothing had cancelled


class System(Protocol):
    """The model behind a filter."""

    def predict(self, state: State, sample: Sample) -> Image:
        """The state at `sample`. At the first sample that is the start."""

    def observe(self, mean: Array, spread: Spread, state: State, sample: Sample) -> Image:
        """The outputs, followed by the state itself."""

    def is_exact(self, sample: Sample) -> Array | bool:
        """Whether some combination of the outputs has no noise."""


class Weighing(NamedTuple):
    """The part of a step that depends on which outputs were measured, but not on their values."""

    spread: Spread
    cov: Array
    innovation_cov: Array
    gains: Gains
    scales: Array  # 1 / deviation of each surprise; 0 if it is left out of the likelihood
    log_density: Array  # of a sample with no surprise


class Update(NamedTuple):
    """All that a step found."""

    mean: Array
    predicted: Array  # outputs
    surprises: Array  # each output less its mean given the past and the outputs before it
    loglik: Array
    weighing: Weighing


def init(mean: Array, spread: Spread, sample: Sample, width: int) -> State:
    """The state before the first sample. A step leaves factors with `width` columns."""
    extra = (0, width - len(spread.weights))
    spread = spread._replace(
        rows=jnp.pad(spread.rows, ((0, 0), extra)), weights=jnp.pad(spread.weights, extra)
    )
    last = {name: jnp.zeros_like(value) for name, value in lasting(sample).items()}
    return State(mean, spread, last, jnp.int32(0), jnp.zeros((), mean.dtype))


def step(
    system: System, state: State, sample: Sample, settled: Weighing | None = None
) -> tuple[State, Update]:
    """Predict the state at `sample` and measure it, by a `settled` weighing if there is one."""
    exact = system.is_exact(sample)
    ahead = system.predict(state, sample)
    prior = compress(ahead.spread, ahead.noise, _floor(exact, ahead.terms))
    joint = system.observe(ahead.mean, prior, state, sample)
    seen = measured(sample)
    weighing = settled or _weigh(joint, seen, exact, prior.variances)
    mean, surprises = correct(joint.mean, jnp.where(seen, sample["y"], 0), weighing.gains.vectors)
    loglik = weighing.log_density - jnp.sum((surprises * weighing.scales) ** 2) / 2
    after = State(mean, weighing.spread, lasting(sample), state.steps + 1, state.loglik + loglik)
    return after, Update(mean, joint.mean[: len(seen)], surprises, loglik, weighing)


def measured(sample: Sample) -> Array:
    """Which outputs are present. Series that share their gaps may share this as "gaps"."""
    return ~jnp.isnan(sample["gaps" if "gaps" in sample else "y"])


def has_settled(before: State, after: State, variances: Array, update: Update) -> Array:
    """Whether a step left the covariance as it was. `variances` are those of the step before."""
    tolerance = 64 * jnp.finfo(variances.dtype).eps
    gains = update.weighing.gains

    def same_cov() -> Array:
        change = after.spread.multiplied().cov - before.spread.multiplied().cov
        removed = times(gains.vectors[:, len(variances) :].T ** 2, gains.variances)
        scale = jnp.sqrt(after.spread.variances + removed)
        same = jnp.all(jnp.abs(change) <= tolerance * scale[:, None] * scale)
        return same & jnp.all(before.spread.diffuse == 0)

    near = jnp.all(jnp.abs(gains.variances - variances) <= tolerance * variances)
    return lax.cond(near & (before.steps > 0), same_cov, lambda: jnp.array(False))


def _weigh(image: Image, seen: Array, exact: Array | bool, variances: Array) -> Weighing:
    floor = _floor(exact, image.terms + image.noise.variances)
    spread, gains = condition_noisy(image.spread, image.noise, seen, floor)
    outputs = image.spread.first(len(seen)).multiplied()
    if exact is not False:
        certain = spread.variances < _floor(exact, variances)
        spread = spread._replace(rows=jnp.where(certain[:, None], 0, spread.rows))
    spread = spread.multiplied()
    counted = seen & (gains.variances != 0) & (gains.variances != np.inf)
    usable = jnp.where(counted, gains.variances, 1)
    return Weighing(
        spread,
        spread.whole(),
        outputs._replace(cov=outputs.cov + image.noise.cov).whole(),
        gains,
        jnp.where(counted, 1 / jnp.sqrt(usable), 0),
        -jnp.sum(jnp.where(counted, jnp.log(2 * math.pi * usable), 0)) / 2,
    )


def _floor(exact: Array | bool, terms: Array) -> Array:
    """The variance that is mere rounding of `terms`, and stands for 0.

    Only a measurement without noise can make a variance exactly 0. With noise, a small variance
    is real, however far it lies under the one before.
    """
    return jnp.where(exact, rounding(terms) ** 2 * terms, 0)


def lasting(sample: Sample) -> Sample:
    """As much of a sample as the next prediction needs."""
    return {name: value for name, value in sample.items() if name in ("u", "t", "A", "B", "Q")}
