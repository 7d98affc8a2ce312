"""Step rules: how far to go in a direction, and what to learn from the result.

A step rule and its direction rule share one number, the *reach*. It is a radius for `TrustRegion`,
the λ of a `Damping` rule, and the multiple of the direction for a `LineSearch`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxid.base.options import read_choice

LEAST_GAIN = 1e-4  # a trial that gains less is rejected

Along = Callable[[Array], Array]  # the cost at a multiple of the step


@dataclasses.dataclass(frozen=True)
class StepRule:
    """Sets the reach from the gain: the actual decrease in cost over the predicted one."""

    linear: ClassVar[bool] = False  # whether the prediction is the slope's alone

    @property
    def least_gain(self) -> float:
        return LEAST_GAIN

    def start(self, size: Array) -> Array:
        """The first reach, for a start of this scaled size."""
        return jnp.ones_like(size)

    def update(
        self, reach: Array, length: Array, gain: Array, failures: Any = 0, ratio: Any = 1
    ) -> Array:
        """The reach after a step of this scaled length. The gain of an invalid trial is -inf.

        `failures` counts the rejections just before, and `ratio` is the new cost over the old.
        """
        raise NotImplementedError

    def stretch(self, along: Along, cost: Array) -> Array | float:
        """The multiple of a proposed step that is worth a trial."""
        return 1.0


@dataclasses.dataclass(frozen=True)
class TrustRegion(StepRule):
    """Tighten the radius under a gain of 1/4, and relax it over 3/4."""

    def start(self, size: Array) -> Array:
        return size

    def update(
        self, reach: Array, length: Array, gain: Array, failures: Any = 0, ratio: Any = 1
    ) -> Array:
        xp = gain.__array_namespace__()  # searches on the host follow this rule too
        relaxed = xp.where(gain > 0.75, xp.maximum(reach, 3 * length), reach)
        return xp.where(gain < 0.25, 0.5 * xp.minimum(reach, length), relaxed)


@dataclasses.dataclass(frozen=True)
class Damping(StepRule):
    """Sets λ itself. It starts as a thousandth of the mean diagonal of the scaled J'J."""

    rule: str

    def start(self, size: Array) -> Array:
        return jnp.full_like(size, 1e-3)

    def update(
        self, reach: Array, length: Array, gain: Array, failures: Any = 0, ratio: Any = 1
    ) -> Array:
        accepted = {
            "nielsen": jnp.maximum(1 / 3, 1 - (2 * gain - 1) ** 3),
            "fletcher": jnp.where(gain < 0.25, 2, jnp.where(gain > 0.75, 1 / 3, 1)),
            "trace": ratio,
        }[self.rule]
        factor = jnp.where(gain > LEAST_GAIN, accepted, jnp.exp2(failures + jnp.ones_like(reach)))
        return jnp.maximum(reach * factor, jnp.finfo(reach.dtype).eps ** 2)


@dataclasses.dataclass(frozen=True)
class LineSearch(StepRule):
    """Chooses a multiple of the direction, and halves it for as long as the trial is rejected."""

    linear = True

    def update(
        self, reach: Array, length: Array, gain: Array, failures: Any = 0, ratio: Any = 1
    ) -> Array:
        return jnp.where(gain > self.least_gain, self.start(reach), self._shrink * reach)

    @property
    def _shrink(self) -> float:
        return 0.5


@dataclasses.dataclass(frozen=True)
class Full(LineSearch):
    """The whole step, even uphill. It is shortened only where the cost is not finite."""

    @property
    def least_gain(self) -> float:
        return -jnp.inf


@dataclasses.dataclass(frozen=True)
class Backtracking(LineSearch):
    """Shrink a from `first` until Armijo's condition holds: f(x + a d) <= f(x) + a β g'd."""

    first: float = 1.0
    shrink: float = 0.5
    beta: float = LEAST_GAIN

    def __post_init__(self) -> None:
        if not (self.first > 0 and 0 < self.shrink < 1 and 0 < self.beta < 1):
            raise ValueError("Backtracking needs first > 0, and shrink and beta between 0 and 1.")

    @property
    def least_gain(self) -> float:
        return self.beta

    def start(self, size: Array) -> Array:
        return jnp.full_like(size, self.first)

    @property
    def _shrink(self) -> float:
        return self.shrink


@dataclasses.dataclass(frozen=True)
class Parabola(LineSearch):
    """The vertex of the parabola through the costs at a = 0, 1/2 and 1.

    Where that is not convex, or its vertex is not ahead, a is the better of 1/2 and 1.
    """

    def stretch(self, along: Along, cost: Array) -> Array:
        half, whole = lax.map(along, jnp.array([0.5, 1], cost.dtype))
        bend = cost - 2 * half + whole
        vertex = 0.5 + (cost - whole) / (4 * bend)
        better = jnp.where(whole <= half, 1, 0.5).astype(cost.dtype)
        return jnp.where((bend > 0) & (vertex > 0), jnp.minimum(vertex, 10), better)


@dataclasses.dataclass(frozen=True)
class Exact(LineSearch):
    """The minimum along the direction: a is doubled to pass it, and golden sections close in."""

    def stretch(self, along: Along, cost: Array) -> Array:
        def finite(a: Array) -> Array:
            value = along(a)
            return jnp.where(jnp.isnan(value), jnp.inf, value)

        def refine(carry: Any) -> Any:
            low, best, high, least, count = carry  # the minimum lies between low and high
            wider = jnp.where(high - best > best - low, high, low)
            a = jnp.where(
                high < jnp.inf, best + 0.381966 * (wider - best), jnp.maximum(2 * best, 1)
            )
            value = finite(a)
            better, ahead = value < least, a > best
            end = jnp.where(better, best, a)
            low, high = jnp.where(better == ahead, end, low), jnp.where(better == ahead, high, end)
            return low, jnp.where(better, a, best), high, jnp.minimum(value, least), count + 1

        def is_wide(carry: Any) -> Array:
            low, best, high, _, count = carry
            return (high - low > jnp.finfo(best.dtype).eps ** 0.5 * best) & (count < 100)

        zero = jnp.zeros_like(cost)
        best = lax.while_loop(is_wide, refine, (zero, zero, zero + jnp.inf, cost, zero))[1]
        return jnp.where(best > 0, best, 1)


_NAMED = {"full": Full(), "exact": Exact(), "backtracking": Backtracking(), "parabola": Parabola()}


def line_search(step: str | LineSearch) -> LineSearch:
    """Read a method's `step` setting."""
    return step if isinstance(step, LineSearch) else _NAMED[read_choice(step, "step", _NAMED)]
