"""The adaptive loop. It stops at every change of input and every dose, so it passes over none."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxid.models.integration import steps
from jaxid.models.integration.fields import Blocks, Chord, Field, Lifted, Problem
from jaxid.models.integration.stretches import stretched
from jaxid.models.integration.tableaus import Tableau

STEPS_PER_INTERVAL = 100  # allowed on top of `max_steps`
_SAFETY = 0.88
_MOST_GROWTH = 10
_MANY_PIECES = 20  # steps still to go in an interval; fewer cost less than going implicit
_MOST_STRAIN = 15
_PASSING = 0.5  # of the allowed step, for one that passes samples: they are as exact as its end
_SHARP = 0.01  # of rtol times s: a step across a switch need be no shorter
_FADED = 1e-5  # a state below this share of its peak is held to an absolute tolerance
_FAINT = 1e-3  # as is a sensitivity below this share of the state's peak


class Outcome(enum.IntEnum):
    """How an integration ended."""

    REACHED = 0
    NOT_FINITE = 1
    TOO_MANY_STEPS = 2


class Place(NamedTuple):
    """Where the loop stands."""

    interval: Array
    s: Array  # the share of the stretch, or else the interval, that is behind
    y: Blocks
    peak: Blocks  # the largest size of each entry so far
    step: Array  # the next to try, in time
    tried: Array  # how many steps
    strain: Array  # how many of those were held back by stability
    outcome: Array
    latest: Any  # h and the slopes of the latest step, if steps may pass samples
    notes: Any


Note = Callable[[Array, int, Array, Place, Place], Any]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """All that decides the code of an integration."""

    field: Field | Lifted
    methods: tuple[Tableau, ...]  # a second takes over once the problem has proved stiff
    rtol: float
    atol: float
    max_steps: int
    passes: bool  # whether the first method may pass the samples in a stretch, and interpolate

    def table(self, tables: Sequence[Array]) -> tuple[Array, Callable[[Array], Any]]:
        """The packed tables, and a row's parts together with the `s` at which its interval ends."""
        table, split = packed(tables)
        if self.passes:
            return stretched(table), lambda row: (split(row[:-1]), row[-1])
        return table, lambda row: (split(row), jnp.ones((), row.dtype))

    def step(
        self,
        method: Tableau,
        s: Array,
        h: Array,
        y: Blocks,
        rows: Sequence[Array],
        args: Sequence[Any],
        size: Callable[[Blocks, Blocks], Array],
    ) -> steps.Step:
        """One step by `method`."""
        rate = functools.partial(self.field, rows=rows, args=args)
        if not method.implicit:
            return steps.explicit(method, rate, s, h, y)
        jacobian = functools.partial(self.field.base.jacobian, rows=rows, args=args)
        return steps.implicit(method, rate, jacobian, size, s, h, y)

    def size(
        self, strides: Sequence[Any], y: Blocks, peak: Blocks, change: Blocks, new: Blocks
    ) -> Array:
        """The largest ratio of a `change` to its tolerance, on a step from `y` to `new`.

        Each tolerance follows the entry's own size, so no unit matters. The floor of a few
        roundings of the largest entry lets an entry leave zero.
        """
        limits = jnp.finfo(y[0].dtype)
        rtol, worst = max(self.rtol, 4 * float(limits.eps)), []
        for i, stride in enumerate(strides):
            if i == 0:
                scale = jnp.maximum(jnp.abs(y[0]), _FADED * peak[0])
            else:
                scale = peak[i] + _FAINT * stride * peak[0].reshape(-1, *[1] * (y[i].ndim - 1))
            scale = jnp.maximum(scale, jnp.abs(new[i]))
            floor = limits.eps * jnp.max(scale, 0) + (self.atol * stride + limits.tiny)
            worst.append(jnp.max(jnp.abs(change[i]) / (rtol * scale + floor)))
        return lax.stop_gradient(functools.reduce(jnp.maximum, worst))


def march(
    scheme: Scheme, problem: Problem, note: Note | None = None, notes: Any = None
) -> tuple[Blocks, Place]:
    """The state at the end of each interval, NaN from a failure on, and where the loop ended.

    `note(accepted, phase, h, before, after)` may keep a record of the steps, and gives the next
    `notes`. `phase` is the position of the method that tried the step.
    """
    table, split_row = scheme.table(problem.tables)
    strides = lax.stop_gradient(scheme.field.strides(problem.args))
    budget = min(scheme.max_steps + STEPS_PER_INTERVAL * len(table), 2**31 - 1)
    loop = _Loop(scheme, problem.args, strides, budget, note)

    def cross(place: Place, row: Array) -> tuple[Place, Array]:
        rows, sample = split_row(lax.optimization_barrier(row))
        for phase in range(len(scheme.methods)):
            attempt = functools.partial(loop.attempt, phase, rows, sample)
            place = lax.while_loop(functools.partial(loop.goes_on, phase, sample), attempt, place)
        reached = place.outcome == Outcome.REACHED
        state = jnp.where(reached, ravel_pytree(loop.state_at(sample, place))[0], jnp.nan)
        s = jnp.where(reached & (sample == 1), 0, place.s)
        return place._replace(interval=place.interval + 1, s=s), state

    y, zero, none = list(problem.start), jnp.zeros((), table.dtype), jnp.zeros((), jnp.int32)
    peak = [jnp.abs(block) for block in y]
    latest = (zero + 1, steps.blank(y, len(scheme.methods[0].b))) if scheme.passes else None
    start = Place(none, zero, y, peak, zero + jnp.inf, none, none, none, latest, notes)
    end, states = lax.scan(cross, start, table)
    return jax.vmap(ravel_pytree(y)[1])(states), end


@dataclasses.dataclass(frozen=True)
class _Loop:
    """The control of the step within an interval."""

    scheme: Scheme
    args: Sequence[Any]
    strides: Sequence[Any]
    budget: int
    note: Note | None

    def hands_over(self, phase: int) -> bool:
        return phase + 1 < len(self.scheme.methods)

    def state_at(self, sample: Array, place: Place) -> Blocks:
        if not self.scheme.passes:
            return place.y
        method, (h, slopes) = self.scheme.methods[0], place.latest
        return steps.within(method, h, place.y, slopes, place.s - sample)

    def goes_on(self, phase: int, sample: Array, place: Place) -> Array:
        running = (place.s < sample) & (place.outcome == Outcome.REACHED)
        return running & (place.strain < _MOST_STRAIN) if self.hands_over(phase) else running

    def aim(self, phase: int, length: Array, sample: Array, place: Place) -> tuple[Array, Array]:
        """The next h, and the s that it leads to.

        Steps to the goal are equal. They change with the parameters only in jumps, so between those
        the derivatives are exactly those of the computed state.
        """
        s, goal, step = place.s, sample, place.step
        if self.scheme.passes and phase == 0:
            passing = _PASSING * step > (sample - s) * length
            goal, step = jnp.where(passing, 1, goal), jnp.where(passing, _PASSING * step, step)
        pieces = jnp.maximum(jnp.ceil((goal - s) * length / step), 1)
        h = jnp.maximum((goal - s) / pieces, _least(s))
        return h, jnp.where(pieces > 1, jnp.minimum(s + h, goal), goal)

    def attempt(self, phase: int, rows: Sequence[Array], sample: Array, place: Place) -> Place:
        """Try a step, take it or not, and choose the next."""
        s, y, peak, method = place.s, place.y, place.peak, self.scheme.methods[phase]
        length, least = lax.stop_gradient(rows[0][0]), _least(s)
        h, end = self.aim(phase, length, sample, place)
        size = functools.partial(self.scheme.size, self.strides, y, peak)
        new, error, slopes = self.scheme.step(method, s, h, y, rows, self.args, size)
        if self.scheme.field.base.has_switches:
            # The method's own estimate takes a jump for a hundredth of what it is.
            chord = Chord(self.scheme.field, (s, y), (end, new), rows, self.args)
            new, height = chord.jumped()
            turns = [jnp.where(chord.crosses, abs(k[-1] - k[0]), 0) for k in slopes]
            turns[0] = jnp.maximum(turns[0], height)
            error = [abs(own) + h * turn for own, turn in zip(error, turns, strict=True)]
            least = jnp.maximum(least, chord.crosses * _SHARP * self.scheme.rtol * s)

        ratio = size(error, new)
        ratio = jnp.where(jnp.isnan(ratio), jnp.inf, ratio)
        # No step is short enough for a jump in the rate at a zero state: the least must do.
        accepted = jnp.where(h > least, ratio <= 1, ratio < jnp.inf)
        stuck = ~accepted & ~((h > least) & (length > 0))
        outcome = jnp.where(place.tried >= self.budget, Outcome.TOO_MANY_STEPS, Outcome.REACHED)
        factor = jnp.clip(_SAFETY * _inverse_root(ratio, method.order), 0.1, _MOST_GROWTH)
        # A sliver of an interval says nothing against the longer step before it.
        sliver = (length == 0) | ((factor == _MOST_GROWTH) & (place.step > h * length * factor))

        strain = place.strain
        if self.hands_over(phase):
            strain += lax.cond(
                accepted & (sample - s > _MANY_PIECES * h),
                lambda: steps.is_at_stability_limit(method, slopes, lambda part: size(part, y)),
                lambda: False,
            )
        y = [jnp.where(accepted, a, b) for a, b in zip(new, y, strict=True)]
        after = place._replace(
            s=jnp.where(accepted, end, s),
            y=y,
            peak=[jnp.maximum(a, jnp.abs(b)) for a, b in zip(peak, y, strict=True)],
            step=jnp.where(sliver, place.step, h * length * factor),
            tried=place.tried + 1,
            strain=strain,
            outcome=jnp.where(stuck, Outcome.NOT_FINITE, outcome).astype(jnp.int32),
            latest=(h, slopes) if self.scheme.passes and phase == 0 else place.latest,
        )
        return after._replace(notes=self.note and self.note(accepted, phase, h, place, after))


def _inverse_root(x: Array, order: int) -> Array:
    """x ** (-1 / order), or up to 9 % more, since the bits of a float are nearly its logarithm.

    The exact power takes a seventh of the time of a small step.
    """
    kind = np.dtype(f"i{x.dtype.itemsize}")
    one, bits = np.ones((), x.dtype).view(kind), lax.bitcast_convert_type(x, kind)
    return lax.bitcast_convert_type(one - lax.div(bits - one, kind.type(order)), x.dtype)


def _least(s: Array) -> Array:
    """The shortest step that still moves s."""
    eps = jnp.finfo(s.dtype).eps
    return eps * (4 * s + eps)


def packed(tables: Sequence[Array]) -> tuple[Array, Callable[[Array], list[Array]]]:
    """Long arrays as one, since a loop in one CPU kernel may read only one, and a row's parts."""
    split_row = ravel_pytree([table[0] for table in tables])[1]
    return jnp.concatenate([table.reshape(len(table), -1) for table in tables], axis=1), split_row
