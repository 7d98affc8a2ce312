"""Reverse mode: record the steps of an integration, then pull a cotangent back through them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxid.base import linalg, xla
from jaxid.models.integration import steps
from jaxid.models.integration.fields import Blocks, Chord, Problem, chosen, lift, replaced
from jaxid.models.integration.march import Outcome, Place, Scheme, march, packed
from jaxid.models.integration.tableaus import Tableau

_HEAD = 5
_TAPE_NUMBERS = 2**14  # or eight steps an interval. Steps beyond the tape are integrated again
_LONG_TAPE = 2**24  # numbers, beyond which two steps an interval must do


class _Tape(NamedTuple):
    """The latest steps, in a ring: for each its interval, phase, h, first and last s, and the
    state before it. Where there are switches, the state after it follows."""

    ring: Array
    kept: Array


class _Sums(NamedTuple):
    """The cotangents so far, and the interval of the step that was last undone."""

    y: Blocks
    table: Array  # of the tables that move, packed
    args: list[Array]
    interval: Array


def pull_back(scheme: Scheme, moving: Sequence[bool], problem: Problem, weights: Blocks) -> Any:
    """The gradient of Σ weights · states by each array of `problem` that is `moving`."""
    flags = jax.tree.unflatten(jax.tree.structure(problem), moving)
    intervals, size = len(weights[0]), sum(block.size for block in problem.start)
    width = _HEAD + size * (1 + scheme.field.base.has_switches)
    ample = min(8 * intervals, _LONG_TAPE // width)
    capacity = max(ample, 2 * intervals, _TAPE_NUMBERS // width, 256)

    def sweep(carry: tuple[_Sums, Array]) -> tuple[_Sums, Array]:
        sums, stop = carry
        tape, end = _record(scheme, problem, flags, (capacity, width), stop)
        last = jnp.where(end.outcome == Outcome.REACHED, tape.kept, 0)
        first = jnp.maximum(last - capacity, 0)
        undo = _undoing(scheme, problem, flags, weights, end.peak[: len(weights)])

        def step(i: Array, sums: _Sums) -> _Sums:
            return undo(linalg.entry(tape.ring, (first + last - 1 - i) % capacity), sums)

        return lax.fori_loop(first, last, step, sums), first

    table, split_row = packed([weights[0][:, :0], *chosen(problem.tables, flags.tables)])
    zeros = jax.tree.map(
        jnp.zeros_like, (list(problem.start), table, chosen(problem.args, flags.args))
    )
    start = _Sums(zeros[0], zeros[1], zeros[2], jnp.int32(intervals)), jnp.int32(2**30)
    sums, _ = lax.while_loop(lambda carry: carry[1] > 0, sweep, start)
    gradients = *chosen(sums.y, flags.start), *jax.vmap(split_row)(sums.table)[1:], *sums.args
    return [jnp.where(sums.interval == 0, gradient, jnp.nan) for gradient in gradients]


def _undoing(
    scheme: Scheme, problem: Problem, flags: Problem, weights: Blocks, peak: Blocks
) -> Callable[[Array, _Sums], _Sums]:
    """The function that takes the cotangents back through one entry of the tape."""
    table, split_row = scheme.table(problem.tables)
    if scheme.passes:
        weights = [table[:, -1], *weights]
    weight_table, split_weights = packed(weights)
    flat, unravel = ravel_pytree(list(problem.start))
    strides = lax.stop_gradient(scheme.field.strides(problem.args))

    def sampled(k: Array, last: Array, end: Array, h: Array, y: Blocks) -> tuple[Blocks, Blocks]:
        """The cotangents of a step's last state and of h times its slopes, from these samples."""

        def add(j: Array, totals: tuple[Blocks, Blocks]) -> tuple[Blocks, Blocks]:
            sample, *own = split_weights(xla.slices([weight_table], j, 1)[0][0])
            shares = lax.optimization_barrier(steps.weights_within(first, (end - sample) / h))
            by_slopes = [jnp.tensordot(shares, part, 0) for part in own]
            return jax.tree.map(jnp.add, totals, (own, by_slopes))

        first = scheme.methods[0]
        return lax.fori_loop(k, last, add, (y, steps.blank(y, len(first.b))))

    def undo(entry: Array, sums: _Sums) -> _Sums:
        k, phase, h, s, end = jnp.unstack(lax.stop_gradient(entry[:_HEAD]))
        k, (y, *later) = k.astype(jnp.int32), map(unravel, entry[_HEAD:].reshape(-1, len(flat)))
        (row,), (weight,) = xla.slices([table, weight_table], k, 1)
        rows, _ = split_row(row)
        if scheme.passes:
            after, by_slopes = sampled(k, sums.interval, end, h, sums.y)
        else:
            own = split_weights(jnp.where(k < sums.interval, weight, 0))
            after, by_slopes = jax.tree.map(jnp.add, sums.y, own), None
        inputs = chosen(rows, flags.tables), chosen(problem.args, flags.args)
        so_far = [jnp.zeros_like(part) for part in inputs[0]], sums.args

        def whole(inputs: Any) -> tuple[list[Array], list[Array]]:
            own = replaced(rows, flags.tables, inputs[0])
            return own, replaced(problem.args, flags.args, inputs[1])

        def rate(s: Array, y: Blocks, inputs: Any) -> Blocks:
            return scheme.field(s, y, *whole(inputs))

        def jump(state: Blocks, inputs: Any) -> Blocks:
            return Chord(scheme.field, (s, y), (end, state), *whole(inputs)).jumped()[0]

        if later:
            after, more = jax.vjp(jump, *later, inputs)[1](after)
            so_far = jax.tree.map(jnp.add, so_far, more)

        def pull(method: Tableau, by_slopes: Blocks | None) -> tuple[Blocks, Any]:
            method = method.without_error() if by_slopes is None else method
            size = functools.partial(scheme.size, strides, y, peak)
            taken = s, h, y, scheme.step(method, s, h, y, rows, problem.args, size).slopes
            jacobian = functools.partial(scheme.field.base.jacobian, rows=rows, args=problem.args)
            return steps.transposed(
                method, rate, jacobian, taken, inputs, (after, by_slopes, so_far)
            )

        pairs = zip(scheme.methods, (by_slopes, None), strict=False)
        branches = [functools.partial(pull, *pair) for pair in pairs]
        by_y, (by_rows, by_args) = lax.switch(phase.astype(jnp.int32), branches)
        by_table = sums.table
        if by_rows:
            total = linalg.entry(by_table, k) + ravel_pytree(by_rows)[0]
            by_table = lax.dynamic_update_index_in_dim(by_table, total, k, 0)
        return _Sums(by_y, by_table, by_args, k)

    return undo


def _record(
    scheme: Scheme, problem: Problem, flags: Problem, shape: tuple[int, int], stop: Array
) -> tuple[_Tape, Place]:
    """Integrate, and keep the last steps before step number `stop`.

    Steps that suit a state at rest are too long for its derivatives. So one sensitivity comes
    along, in a direction that moves every argument, and the steps must suit that too.
    """
    blocks = len(problem.start)

    def note(accepted: Array, phase: int, h: Array, before: Place, after: Place) -> _Tape:
        tape, head = before.notes, [before.interval, phase, h, before.s, after.s]
        places = [before, after] if scheme.field.base.has_switches else [before]
        states = ravel_pytree([place.y[:blocks] for place in places])[0]
        entry = jnp.append(jnp.array(head, h.dtype), states)
        keep = accepted & (tape.kept < stop)
        slot = jnp.where(keep, tape.kept % shape[0], shape[0])  # the spare row
        ring = lax.dynamic_update_index_in_dim(tape.ring, entry, slot, 0)
        return _Tape(ring, tape.kept + keep)

    probe = jax.tree.map(lambda value, flag: _probe(value) if flag else None, problem, flags)
    field, lifted = lift(scheme.field, problem, lax.stop_gradient(probe))
    ring = jnp.zeros((shape[0] + 1, shape[1]), problem.tables[0].dtype)
    blank = _Tape(ring, jnp.int32(0))
    _, end = march(dataclasses.replace(scheme, field=field), lifted, note, blank)
    return end.notes, end


def _probe(value: Array) -> Array:
    """A change of each entry by about its size, or by 1 if that is 0, in which no terms cancel."""
    index = lax.iota(value.dtype, value.size).reshape(value.shape)
    size = jnp.where(jnp.abs(value) > np.finfo(value.dtype).eps ** 0.5, value, 1)
    return (size * (1 + jnp.sin(1 + 7 * index + 1e3 * size) / 2))[..., None]
