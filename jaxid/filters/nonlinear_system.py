"""A nonlinear system as the extended and the unscented filter see it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base.calling import Function
from jaxid.base.jacobian import value_and_jacobian
from jaxid.filters import kalman
from jaxid.filters.dense import congruent, times
from jaxid.filters.kalman import Image, Sample, State, lasting
from jaxid.filters.linear_system import linear_image, silenced
from jaxid.filters.spread import Spread, condition, factor, finite, stack, transform


class Functions(NamedTuple):
    """A model as it was read. Each takes the `given` numbers first. `k` counts the samples."""

    start: Function  # the first mean, and its derivative by the parameters that it ends with
    move: Function  # of (state, k, last, sample): from sample k to the next
    gathered: Function | None  # of (state, last, sample, Q): the noise of a continuous model
    measure: Function  # of (state, k, sample)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Nonlinear:
    """A model's functions and noise."""

    functions: Functions
    given: list[Array]
    Q: Spread
    R: Spread
    tuning: Array | None  # alpha, beta and kappa of the unscented filter; None for the extended

    def predict(self, state: State, sample: Sample) -> Image:
        first = state.steps == 0
        now = {name: value for name, value in sample.items() if name != "y"}
        last = {name: jnp.where(first, sample[name], old) for name, old in state.last.items()}
        k, noise = jnp.maximum(state.steps - 1, 0), self.Q
        if self.functions.gathered is not None:
            noise = factor(self.functions.gathered(self.given, state.mean, last, now, self.Q.cov))

        def move(mean: Array) -> Array:
            return jnp.where(first, mean, self.functions.move(self.given, mean, k, last, now))

        if self.tuning is not None:
            return _unscented(move, state.mean, state.spread, silenced(noise, first), self.tuning)
        mean, slopes = value_and_jacobian(move, state.mean)
        return linear_image(mean, slopes.T, state.spread, silenced(noise, first), transform)

    def observe(self, mean: Array, spread: Spread, state: State, sample: Sample) -> Image:
        def measure(mean: Array) -> Array:
            return self.functions.measure(self.given, mean, state.steps, lasting(sample))

        if self.tuning is not None:
            return _unscented(
                lambda point: jnp.concatenate([measure(point), point]),
                mean,
                spread,
                self.R,
                self.tuning,
            )
        outputs, slopes = value_and_jacobian(measure, mean)
        return linear_image(jnp.concatenate([outputs, mean]), slopes.T, spread, self.R, stack)

    def is_exact(self, sample: Sample) -> Array:
        return jnp.any(self.R.weights == 0)


class Problem(NamedTuple):
    """A `Nonlinear` as it was read, before any arithmetic."""

    functions: Functions
    given: list[Any]
    Q: Any
    R: Any
    P0: Any
    diffuse: Any
    tracked: Any  # for each estimated parameter, its variance and its drift
    tuning: Any


def set_up(problem: Problem, sample: Sample) -> tuple[Nonlinear, State]:
    """The system and its first state, for samples like this one."""
    (mean, slopes), (variances, drifts) = problem.functions.start(problem.given), problem.tracked.T
    extra = (0, len(drifts))
    Q = jnp.pad(problem.Q, extra) + jnp.diag(jnp.pad(drifts, (len(problem.Q), 0)))
    P0 = jnp.pad(problem.P0, extra) + congruent(slopes, jnp.diag(variances))
    spread = factor(P0)._replace(diffuse=jnp.pad(problem.diffuse, (extra, (0, 0))))
    width = len(problem.R) + (len(mean) if problem.tuning is None else 2 * len(mean) + 1)
    system = Nonlinear(
        problem.functions, problem.given, factor(Q), factor(problem.R), problem.tuning
    )
    return system, kalman.init(mean, spread, sample, width)


def _unscented(
    function: Callable[[Array], Array], mean: Array, spread: Spread, noise: Spread, tuning: Array
) -> Image:
    """The scaled unscented transform.

    The centre's usual weight may be negative. About the average of the outer points, the same
    covariance is a sum with no negative weight, so it needs no downdate and cannot be indefinite.
    """
    (alpha, beta, kappa), count = tuning, len(mean)
    reach = alpha**2 * (count + kappa)
    columns, pivots, _ = condition(spread, jnp.ones(count, bool))[1]
    lengths = jnp.where(pivots == 0, 0, jnp.sqrt(reach * jnp.where(pivots == 0, 1, pivots)))
    steps = columns * lengths[:, None]
    values = jax.vmap(function)(mean + jnp.concatenate([jnp.zeros_like(mean)[None], steps, -steps]))
    centre, around = values[0], values[1:] - values[0]
    average = jnp.mean(around, axis=0)
    shift = average * count / reach
    rows = jnp.concatenate([around - average, shift[None]]).T
    weights = jnp.append(jnp.full(2 * count, 0.5 / reach), beta + alpha**2 * kappa / count)
    image = finite(*lax.stop_gradient((rows, weights)), times(rows * weights, rows.T))
    terms = (image.variances + lax.stop_gradient(centre) ** 2)[: len(noise.rows)]
    return Image(centre + shift, image, noise, terms)
