"""A nonlinear system as the extended and the unscented filter see it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base.jacobian import value_and_jacobian
from jaxid.base.program import Constants, Program, trace
from jaxid.filters import kalman
from jaxid.filters.dense import congruent, times
from jaxid.filters.kalman import Image, Sample, State, lasting
from jaxid.filters.linear_system import linear_image, silenced
from jaxid.filters.spread import Spread, condition, factor, finite, stack, transform


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Function:
    """A function read afresh, as a pytree, so that compiled code is neither stale nor redone."""

    constants: Constants
    program: Program = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., Any], *like: Any) -> "Function":
        """Read `function` for arguments of these shapes."""
        program, constants, structure = trace(function, *like)
        return cls(constants, program, structure)

    @property
    def result(self) -> Any:
        """The shapes of what it returns."""
        return self.structure.unflatten(self.program.out_avals)

    def __call__(self, *args: Any) -> Any:
        return self.structure.unflatten(self.program(self.constants, *jax.tree.leaves(args)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Nonlinear:
    """A model's functions and noise. `k` counts samples, and each `sample` is without its "y"."""

    move: Function  # of (state, k, last, sample): from sample k to the next
    gathered: Function | None  # of the same and Q: the noise that a continuous model gathers
    measure: Function  # of (state, k, sample)
    Q: Spread
    R: Spread
    tuning: Array | None  # alpha, beta and kappa of the unscented filter; None for the extended

    def predict(self, state: State, sample: Sample) -> Image:
        first = state.steps == 0
        given = {name: value for name, value in sample.items() if name != "y"}
        last = {name: jnp.where(first, sample[name], old) for name, old in state.last.items()}
        context = jnp.maximum(state.steps - 1, 0), last, given
        noise = self.Q
        if self.gathered is not None:
            noise = factor(self.gathered(state.mean, *context, self.Q.cov))

        def move(mean: Array) -> Array:
            return jnp.where(first, mean, self.move(mean, *context))

        if self.tuning is not None:
            return _unscented(move, state.mean, state.spread, silenced(noise, first), self.tuning)
        mean, slopes = value_and_jacobian(move, state.mean)
        return linear_image(mean, slopes.T, state.spread, silenced(noise, first), transform)

    def observe(self, mean: Array, spread: Spread, state: State, sample: Sample) -> Image:
        def measure(mean: Array) -> Array:
            return self.measure(mean, state.steps, lasting(sample))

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

    start: Function  # the first mean, and its derivative by the parameters that it ends with
    functions: tuple[Function, Function | None, Function]
    Q: Any
    R: Any
    P0: Any
    diffuse: Any
    tracked: Any  # for each of those parameters, its variance and its drift
    tuning: Any


def set_up(problem: Problem, sample: Sample) -> tuple[Nonlinear, State]:
    """The system and its first state, for samples like this one."""
    (mean, slopes), (variances, drifts) = problem.start(), problem.tracked.T
    extra = (0, len(drifts))
    Q = jnp.pad(problem.Q, extra) + jnp.diag(jnp.pad(drifts, (len(problem.Q), 0)))
    P0 = jnp.pad(problem.P0, extra) + congruent(slopes, jnp.diag(variances))
    spread = factor(P0)._replace(diffuse=jnp.pad(problem.diffuse, (extra, (0, 0))))
    width = len(problem.R) + (len(mean) if problem.tuning is None else 2 * len(mean) + 1)
    system = Nonlinear(*problem.functions, factor(Q), factor(problem.R), problem.tuning)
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
    steps = (
        columns
        * jnp.where(pivots == 0, 0, jnp.sqrt(reach * jnp.where(pivots == 0, 1, pivots)))[:, None]
    )
    values = jax.vmap(function)(mean + jnp.concatenate([jnp.zeros_like(mean)[None], steps, -steps]))
    centre, around = values[0], values[1:] - values[0]
    average = jnp.mean(around, axis=0)
    shift = average * count / reach
    rows = jnp.concatenate([around - average, shift[None]]).T
    weights = jnp.append(jnp.full(2 * count, 0.5 / reach), beta + alpha**2 * kappa / count)
    image = finite(*lax.stop_gradient((rows, weights)), times(rows * weights, rows.T))
    terms = (image.variances + lax.stop_gradient(centre) ** 2)[: len(noise.rows)]
    return Image(centre + shift, image, noise, terms)
