"""Vector fields, and the sensitivity equations as a field like any other.

Every problem is brought to one form: a chain of intervals, on each of which dy/ds = f(s, y, row,
args) for s from 0 to 1. A row of the table holds all that is particular to its interval, so times,
inputs and doses are differentiated as any other argument is.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base import xla
from jaxid.base.program import Constants, Program
from jaxid.models.integration import switches

Blocks = list[Array]  # the state vector, then its derivatives, whose directions are trailing axes
Function = Callable[[Array, Blocks, Sequence[Array], Sequence[Any]], Blocks]  # of s, y, rows, args


class Problem(NamedTuple):
    """The arrays that a solution depends on. As tangents, those that do not move are None."""

    start: Sequence[Any]  # blocks
    tables: Sequence[Any]  # a row for each interval. The first begins with its length and its start
    args: Sequence[Any]


@dataclasses.dataclass(frozen=True)
class Field:
    """A traced function of (s, y, row). Its `args` are the numbers that it closed over."""

    program: Program
    arrays: int  # how many of the args follow the vector of scalars

    @property
    def base(self) -> "Field":
        """The field of the state alone."""
        return self

    @property
    def has_switches(self) -> bool:
        return switches.has_switches(self.program)

    @property
    def has_forward_mode(self) -> bool:
        return all(e.primitive.name != "custom_vjp_call" for e in xla.walk(self.program.equations))

    @property
    def is_autonomous(self) -> bool:
        """Whether the rate does not depend on s."""
        timed = {0}
        for step in self.program.steps:
            if not timed.isdisjoint(step.operands):
                timed.update(step.results)
        return timed.isdisjoint(self.program.outputs)

    def __call__(self, s: Array, y: Blocks, rows: Sequence[Array], args: Sequence[Any]) -> Blocks:
        return self.program(self._constants(args), s, y[0], rows[0])

    def view(self, point: Array, rows: Sequence[Array], args: Sequence[Any]) -> switches.View:
        """The rate and the switches at a `point`, which is s and then the state."""
        return switches.view(self.program, self._constants(args), point[0], point[1:], rows[0])

    def lifted(self, function: Function) -> Function:
        """A `function` of the state's block, as one of all the blocks of this field."""
        return function

    def push(self, function: Callable[..., Any], values: Any, changes: Any) -> tuple[Any, Any]:
        """`jax.jvp`, also through rules that only reverse mode has."""
        if self.has_forward_mode:
            return jax.jvp(function, values, changes)
        value, pull = jax.vjp(function, *values)
        return value, jax.vjp(pull, value)[1](changes)[0]

    def jacobian(self, s: Array, y: Blocks, rows: Sequence[Array], args: Sequence[Any]) -> Array:
        """The derivative of the state's rate by the state, which also drives every other block."""

        def rate(state: Array) -> Array:
            return self(s, [state], rows, args)[0]

        # One direction at a time: a product of matrices would keep the loop from being one kernel.
        basis = jnp.eye(len(y[0]), dtype=y[0].dtype)
        if self.has_forward_mode:
            return lax.map(jax.linearize(rate, y[0])[1], basis).T
        return lax.map(jax.vjp(rate, y[0])[1], basis)[0]

    def strides(self, args: Sequence[Any]) -> list[Any]:
        """For each block, how far its directions move the arguments, relative to their size."""
        return [1.0]

    def _constants(self, args: Sequence[Any]) -> Constants:
        return Constants(args[0], tuple(args[1 : 1 + self.arrays]))


@dataclasses.dataclass(frozen=True)
class Lifted:
    """A field together with its sensitivity equations."""

    inner: "Field | Lifted"
    moving_tables: tuple[bool, ...]
    moving_args: tuple[bool, ...]

    @property
    def base(self) -> Field:
        return self.inner.base

    def __call__(self, s: Array, y: Blocks, rows: Sequence[Array], args: Sequence[Any]) -> Blocks:
        return self.lifted(self.base)(s, y, rows, args)

    def lifted(self, function: Function) -> Function:
        return functools.partial(self._with_changes, self.inner.lifted(function))

    def _with_changes(
        self, inner: Function, s: Array, y: Blocks, rows: Sequence[Array], args: Sequence[Any]
    ) -> Blocks:
        half, moving = len(y) // 2, (True,) * (len(y) // 2) + self.moving_tables + self.moving_args
        rows, row_changes = _cut(rows, len(self.moving_tables))
        args, arg_changes = _cut(args, len(self.moving_args))
        operands = [*y[:half], *rows, *args]

        def rate(*values: Array) -> Blocks:
            state, rest = _cut(replaced(operands, moving, values), half)
            return inner(s, state, *_cut(rest, len(rows)))

        def push(*changes: Array) -> tuple[Blocks, Blocks]:
            return self.base.push(rate, tuple(chosen(operands, moving)), changes)

        value, change = jax.vmap(push, -1, (None, -1))(*y[half:], *row_changes, *arg_changes)
        return value + change

    def strides(self, args: Sequence[Any]) -> list[Any]:
        args, changes = _cut(args, len(self.moving_args))
        stride: Any = jnp.zeros(1, args[0].dtype)
        for value, change in zip(chosen(args, self.moving_args), changes, strict=True):
            relative = jnp.abs(change) / jnp.maximum(jnp.abs(value), 1)[..., None]
            stride = jnp.maximum(stride, jnp.max(relative, range(value.ndim), initial=0))
        inner = self.inner.strides(args)
        return inner + [jnp.asarray(own, stride.dtype)[..., None] * stride for own in inner]


def lift(field: Field | Lifted, problem: Problem, tangents: Problem) -> tuple[Lifted, Problem]:
    """The problem that also gives the derivatives along `tangents`, directions last."""
    count = jax.tree.leaves(tangents)[0].shape[-1]
    start = [
        jnp.zeros((*block.shape, count), block.dtype) if change is None else change
        for block, change in zip(problem.start, tangents.start, strict=True)
    ]
    moving = [tuple(change is not None for change in part) for part in tangents[1:]]
    return Lifted(field, *moving), Problem(
        [*problem.start, *start],
        [*problem.tables, *jax.tree.leaves(tangents.tables)],
        [*problem.args, *jax.tree.leaves(tangents.args)],
    )


class Chord:
    """The line from s and the blocks `before` a step to those `after` it, and its switches."""

    def __init__(
        self,
        field: Field | Lifted,
        before: tuple[Array, Blocks],
        after: tuple[Array, Blocks],
        rows: Sequence[Array],
        args: Sequence[Any],
    ) -> None:
        self.field, self.after, self.rows, self.args = field, after, rows, args
        self.ends = lax.stop_gradient(jnp.stack([jnp.append(s, y[0]) for s, y in (before, after)]))
        self.crosses = switches.crosses(self._look, self.ends)

    def jumped(self) -> tuple[Blocks, Array]:
        """The last blocks, whose derivatives gain what the jumps add, and the jumps' height."""
        y = list(self.after[1])
        return lax.cond(self.crosses, self._jumped, lambda: (y, jnp.zeros_like(y[0])))

    def _look(self, point: Array) -> switches.View:
        return self.field.base.view(point, *lax.stop_gradient((self.rows, self.args)))

    def _jumped(self) -> tuple[Blocks, Array]:
        matrix, height = switches.jumps(self._look, self.field.base.push, self.ends)

        def shifted(s: Array, y: Blocks, rows: Sequence[Array], args: Sequence[Any]) -> Blocks:
            levels = self.field.base.view(jnp.append(s, y[0]), rows, args).levels
            shifts = matrix * (levels - lax.stop_gradient(levels))  # zero, but for derivatives
            return [y[0] + jnp.sum(jnp.where(matrix == 0, 0, shifts), axis=1)]

        return self.field.lifted(shifted)(*self.after, self.rows, self.args), height


def chosen(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """The values whose flag is set."""
    return [value for value, flag in zip(values, flags, strict=True) if flag]


def replaced(values: Sequence[Any], flags: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    """`values`, with `new` ones in the places whose flag is set."""
    supply = iter(new)
    return [next(supply) if flag else value for value, flag in zip(values, flags, strict=True)]


def _cut(values: Sequence[Any], count: int) -> tuple[list[Any], list[Any]]:
    return list(values[:count]), list(values[count:])
