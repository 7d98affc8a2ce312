"""Evaluate a long result a block of rows at a time, so that the work stays in cache.

The traced program is followed backward from its outputs. An operation is cut into blocks only if
its rows depend on the same rows of its operands. Any other, such as a sum, a convolution or a loop
over the samples, is computed whole and its result is cut. The split is therefore always exact.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxid.base import xla
from jaxid.base.program import Program, Step, trace


class Split:
    """The steps of a program that can work on some of its rows, and the values that they cut."""

    def __init__(self, program: Program) -> None:
        self._outputs, self._plan = program.outputs, []
        wanted = {slot: {0} for slot in program.outputs}  # the axes along which a value is cut
        for step in reversed(program.steps):
            for axis in sorted(wanted.get(step.results.start, ())):
                axes = _operand_axes(step, axis)
                if axes is not None:
                    self._plan.append((step, axis, axes))
                    for slot, operand_axis in zip(step.operands, axes, strict=True):
                        if operand_axis is not None:
                            wanted.setdefault(slot, set()).add(operand_axis)
        computed = {(step.results.start, axis) for step, axis, _ in self._plan}
        self.in_rows = {slot for slot, _ in computed}
        self.sources = [
            (s, axis) for s, axes in wanted.items() for axis in axes if (s, axis) not in computed
        ]

    def to_cut(self, whole: Sequence[Any]) -> list[Array]:
        """The sources in a program's table of values, each with its rows first."""
        return [jnp.moveaxis(whole[slot], axis, 0) for slot, axis in self.sources]

    def rows(self, whole: Sequence[Any], parts: Sequence[Array], size: int) -> list[Array]:
        """The outputs for `size` rows of the sources. The rest of `whole` is dead code."""
        pairs = zip(self.sources, parts, strict=True)
        blocks = {(slot, axis): jnp.moveaxis(part, 0, axis) for (slot, axis), part in pairs}

        def block(slot: int, axis: int | None) -> Array:
            return whole[slot] if axis is None else blocks[slot, axis]

        for step, axis, axes in reversed(self._plan):
            operands = map(block, step.operands, axes)
            (blocks[step.results.start, axis],) = step.apply(
                *operands, **_resized(step, axis, size)
            )
        return [block(slot, 0) for slot in self._outputs]


def by_rows(function: Callable[[], list[Array]], size: int) -> Callable[[Array], list[Array]]:
    """Return `rows(start)`, which is `[output[start : start + size] for output in function()]`."""
    program, constants, _ = trace(function, keep_rules=False)
    split, whole = Split(program), program.table(constants)
    sources = split.to_cut(whole)
    return lambda start: split.rows(whole, xla.slices(sources, start, size), size)


def _operand_axes(step: Step, axis: int) -> list[int | None] | None:
    """The axis of each operand that becomes `axis` of the result, or None if rows are mixed."""
    name, settings = step.equation.primitive.name, step.equation.params
    if len(step.results) != 1:
        return None
    shapes = [operand.aval.shape for operand in step.equation.invars]
    length = step.equation.outvars[0].aval.shape[axis]

    def others(shape: tuple[int, ...], removed: Any) -> list[int]:
        return [i for i in range(len(shape)) if i not in removed]

    match name:
        case _ if name in xla.ELEMENTWISE:
            return [axis if shape and shape[axis] == length else None for shape in shapes]
        case "broadcast_in_dim":
            kept = list(settings["broadcast_dimensions"])
            varies = axis in kept and shapes[0][kept.index(axis)] == length
            return [kept.index(axis) if varies else None]
        case "reduce_sum" | "reduce_prod" | "reduce_max" | "reduce_min":
            return [others(shapes[0], settings["axes"])[axis]]
        case "squeeze":
            return [others(shapes[0], settings["dimensions"])[axis]]
        case "transpose":
            return [settings["permutation"][axis]]
        case "slice" if shapes[0][axis] == length:
            return [axis]
        case "concatenate" if axis != settings["dimension"]:
            return [axis] * len(shapes)
        case "stack" if axis != settings["axis"]:
            return [axis - (axis > settings["axis"])] * len(shapes)
        case "dot_general" if not settings["dimension_numbers"][1][0]:
            left, right = map(others, shapes, settings["dimension_numbers"][0])
            return [left[axis], None] if axis < len(left) else [None, right[axis - len(left)]]
    return None


def _resized(step: Step, axis: int, size: int) -> dict[str, Any]:
    """The settings that state the length of `axis`, restated for a block."""
    key = {"broadcast_in_dim": "shape", "slice": "limit_indices"}.get(step.equation.primitive.name)
    if key is None:
        return {}
    lengths = step.equation.params[key]
    return {key: (*lengths[:axis], size, *lengths[axis + 1 :])}
