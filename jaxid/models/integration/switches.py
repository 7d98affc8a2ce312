"""Switches: the comparisons, signs and roundings at which a rate may jump.

If a jump comes later by ds, the state gains the old rate and loses the new one for that long. No
derivative of the rate shows this, so it is added to the sensitivities at each crossing.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base.program import Program, Step

_SWITCHES = {"lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "rem"}
_HALVINGS = 40
_MOST_CROSSINGS = 16  # in one step


class View(NamedTuple):
    """The rate at a point, and for each switch its side and the quantity that decides that."""

    rate: Array
    sides: Array
    levels: Array


class Jumps(NamedTuple):
    """What the crossings in a step do. It is exact for a step as short as true jumps make it."""

    by_levels: Array  # the derivative of the last state by each level there
    height: Array  # for each state, the sum of the sizes of the jumps in its rate


class _Switch(Step):
    """A switch that is computed once, so that the rate agrees with its side to the last bit."""

    def apply(self, *operands: Any, **changes: Any) -> Sequence[Any]:
        return lax.optimization_barrier(Step.apply(self, *operands, **changes))

    def side_and_level(self, table: Sequence[Any]) -> tuple[Array, Array]:
        name, result = self.equation.primitive.name, table[self.results[0]]
        level, *other = (table[slot] for slot in self.operands)
        if name == "rem":
            result, level = jnp.round((level - result) / other[0]), level / other[0]
        elif other:
            level = level - other[0]
        return jnp.ravel(lax.stop_gradient(result)), jnp.ravel(level)


def has_switches(program: Program) -> bool:
    """Whether s or the state, the first two inputs of a field's program, moves any switch."""
    return any(isinstance(step, _Switch) for step in _marked(program).steps)


def view(program: Program, *arguments: Any) -> View:
    """What a field's program finds for these arguments."""
    program = _marked(program)
    table = program.table(*arguments)
    found = [step.side_and_level(table) for step in program.steps if isinstance(step, _Switch)]
    rate = table[program.outputs[0]]
    sides, levels = (jnp.concatenate(parts, dtype=rate.dtype) for parts in zip(*found, strict=True))
    return View(rate, jnp.nan_to_num(sides), levels)


def crosses(look: Callable[[Array], View], ends: Array) -> Array:
    """Whether a switch changes sides between two points, each a vector of s and the state."""
    first, last = jax.vmap(look)(ends).sides
    return jnp.any(first != last)


def jumps(look: Callable[[Array], View], push: Callable[..., Any], ends: Array) -> Jumps:
    """The jumps between the `ends` of a step. `push` is a `jax.jvp`.

    The two rates are taken on either side of each crossing itself, so that they cancel at a mere
    kink, and do not for a pulse that the step spans.
    """

    def at(share: Array) -> Array:
        return jnp.where(share < 1, ends[0] + share * (ends[1] - ends[0]), ends[1])

    def add_first(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        so_far, start, count = carry
        sides = look(at(start)).sides

        def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            (low, high), middle = bracket, (bracket[0] + bracket[1]) / 2
            same = jnp.all(look(at(middle)).sides == sides)
            return jnp.where(same, middle, low), jnp.where(same, high, middle)

        low, high = lax.fori_loop(0, _HALVINGS, halve, (start, jnp.ones_like(start)))
        rates, (before, after), _ = jax.vmap(lambda share: look(at(share)))(jnp.stack([low, high]))
        flow = jnp.pad(rates[0], (1, 0), constant_values=1)
        _, speeds = push(lambda point: look(point).levels, (at(low),), (flow,))
        # Of switches that change together, a later one may only follow from the first.
        first = (jnp.arange(len(sides)) == jnp.argmax(before != after)) & (before != after)
        jump = rates[1] - rates[0]
        own = Jumps(jnp.where(first, jump[:, None] / speeds, 0), jnp.abs(jump))
        total = jax.tree.map(lambda a, b: a + jnp.where(jnp.isfinite(b), b, 0), so_far, own)
        return total, high, count + 1

    def goes_on(carry: tuple[Any, ...]) -> Array:
        return (carry[1] < 1) & (carry[2] < _MOST_CROSSINGS)

    rate, sides, _ = jax.eval_shape(look, ends[0])
    nothing = Jumps(jnp.zeros(rate.shape + sides.shape, ends.dtype), jnp.zeros_like(rate))
    start: tuple[Any, ...] = nothing, jnp.zeros((), ends.dtype), jnp.int32(0)
    return lax.while_loop(goes_on, add_first, start)[0]


@functools.lru_cache(maxsize=128)
def _marked(program: Program) -> Program:
    marked, moving = copy.copy(program), {0, 1}
    marked.steps = list(program.steps)
    for i, step in enumerate(program.steps):
        if not moving.isdisjoint(step.operands) and step.equation.primitive.name != "stop_gradient":
            moving.update(step.results)
            if _is_switch(step.equation):
                marked.steps[i] = _Switch(*step)
    return marked


def _is_switch(equation: Any) -> bool:
    name = equation.primitive.name
    truncates = name == "convert_element_type" and equation.outvars[0].aval.dtype.kind in "iu"
    return (name in _SWITCHES or truncates) and equation.invars[0].aval.dtype.kind == "f"
