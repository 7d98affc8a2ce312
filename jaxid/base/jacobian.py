"""The value and the Jacobian of a traced model, by whichever mode is fastest for it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.blocks import Split
from jaxid.base.guards import guarded
from jaxid.base.linalg import SMALL
from jaxid.base.parameters import Space
from jaxid.base.program import Constants, Program

_MOST_STEPS = 4000  # in all the columns together; more would be slow to compile


@dataclasses.dataclass(frozen=True)
class Model:
    """A program whose first inputs are the leaves of the parameters. It is hashable."""

    program: Program
    space: Space

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result of a model that must return one array."""
        if len(results := self.program.out_avals) != 1:
            raise TypeError(
                f"The model must return one array, not {len(results)}. "
                "For several outputs, return jnp.stack([a, b], axis=-1)."
            )
        return results[0].shape

    @property
    def samples(self) -> int:
        """How many real numbers the model returns."""
        return sum(aval.size * (1 + (aval.dtype.kind == "c")) for aval in self.program.out_avals)

    @property
    def has_loops(self) -> bool:
        """Whether the model steps through a loop, as a differential equation does."""
        return any(e.primitive.name in xla.LOOPS for e in xla.walk(self.program.equations))

    @property
    def has_kinks(self) -> bool:
        """Whether the model may be pieced together."""
        return bool(self._operations & {"abs", "max", "min", "clamp", "select_n", "cond", "floor"})

    def value(self, constants: Constants, values: Array, x: Sequence[Any]) -> Array:
        """The model's result for flat `values`. Several results are flattened and joined."""
        return self._run(constants, self.space.split(values), x)

    def value_at(
        self, constants: Constants, values: Array, x: Sequence[Any], point: Array
    ) -> Array:
        """The result at `point`. `values` supplies the fixed parameters."""
        return self.value(constants, self.space.put(values, self.space.from_point(point)), x)

    def linearise(
        self, constants: Constants, values: Array, x: Sequence[Any], point: Array
    ) -> tuple[Array, list[Array] | Array]:
        """The result at `point`, and its derivative by each entry of `point`.

        The derivatives are a list where they are cheaper apart, and otherwise one array with
        the entries along its first axis.
        """
        count = len(point)
        few = count <= SMALL and self.space.size <= 4 * SMALL
        if few and count * len(self.program.steps) <= _MOST_STEPS and self._is_plain:
            return self._by_columns(constants, values, x, point)
        if count > SMALL and (found := self._by_rows(constants, values, x, point)):
            return found
        return value_and_jacobian(functools.partial(self.value_at, constants, values, x), point)

    def _run(self, constants: Constants, leaves: Sequence[Any], x: Sequence[Any]) -> Array:
        return _joined(guarded(self.program, len(leaves))(constants, *leaves, *x))

    def _by_columns(
        self, constants: Constants, values: Array, x: Sequence[Any], point: Array
    ) -> tuple[Array, list[Array]]:
        """Each column by itself, with no work on the terms that its parameter is not in."""
        space, free = self.space, jnp.unstack(self.space.from_point(point))

        def function(*free: Array) -> Array:
            entries = np.empty(len(values), object)
            for i, scalar in [*enumerate(jnp.unstack(values)), *zip(space.free, free, strict=True)]:
                entries[i] = scalar
            return self._run(constants, [leaf[()] for leaf in space.split(entries)], x)

        value, push = jax.linearize(function, *free)
        zero = jnp.zeros_like(free[0])

        def column(i: int) -> Array:
            # Pushing zeros would multiply by them. A derivative by one entry drops those terms.
            def push_one(change: Array) -> Array:
                return push(*[change if k == i else zero for k in range(len(free))])

            return jax.jvp(push_one, (zero,), (free[i] if space.log[i] else zero + 1,))[1]

        return value, [column(i) for i in range(len(free))]

    def _by_rows(
        self, constants: Constants, values: Array, x: Sequence[Any], point: Array
    ) -> tuple[Array, Array] | None:
        """A backward pass for each sample, whose cost does not grow with the parameters' number.

        It is None unless the parameters enter each row by itself, after little work in common.
        """
        space, (result, *others) = self.space, self.program.out_avals
        narrow = result.ndim and 0 < 4 * result.size <= len(point) * result.shape[0]
        if others or result.dtype.kind != "f" or not (narrow and self._is_plain):
            return None
        program = guarded(self.program, len(space.shapes))
        split, moving = Split(program), program.reached_from(len(space.shapes))
        whole = moving - split.in_rows
        common = [step for step in program.steps if step.results.start in whole]
        largest = max((v.aval.size for s in common for v in s.equation.outvars), default=0)
        if largest > space.size or any(slot in moving for slot, _ in split.sources):
            return None

        def table(point: Array) -> list[Any]:
            return program.table(
                constants, *space.split(space.put(values, space.from_point(point))), *x
            )

        def row(point: Array, parts: list[Array]) -> tuple[Array, Array]:
            value = split.rows(table(point), [part[None] for part in parts], 1)[0][0]
            return value, value

        rows = jax.vmap(
            jax.jacrev(row, has_aux=True), (None, 0), (-1, 0), axis_size=result.shape[0]
        )
        columns, value = rows(point, split.to_cut(table(point)))
        return value, jnp.moveaxis(columns, (-2, -1), (0, 1))

    @property
    def _is_plain(self) -> bool:
        """Whether it is arithmetic alone, whose derivatives cost no more apart than together."""
        costly = {*xla.LOOPS, "cond", "custom_vjp_call", "pure_callback", "io_callback"}
        return not self._operations & costly

    @property
    def _operations(self) -> set[str]:
        return {equation.primitive.name for equation in xla.walk(self.program.equations)}


def value_and_jacobian(function: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
    """`function(point)`, and its derivatives with the entries of `point` along the first axis."""
    basis = jnp.eye(len(point), dtype=point.dtype)
    try:
        return jax.vmap(lambda v: jax.jvp(function, (point,), (v,)), out_axes=(None, 0))(basis)
    except TypeError as error:
        if "custom_vjp" not in str(error):
            raise
    return _by_reverse_mode(function, point, basis)


def _by_reverse_mode(
    function: Callable[[Array], Array], point: Array, basis: Array
) -> tuple[Array, Array]:
    value, pull = jax.vjp(function, point)
    try:  # The pull-back is linear, and its own pull-back gives a column a pass.
        _, push = jax.vjp(lambda cotangent: pull(cotangent)[0], jnp.zeros_like(value))
        return value, jax.vmap(lambda v: push(v)[0])(basis)
    except (TypeError, ValueError, NotImplementedError, RuntimeError):
        pass  # It cannot be differentiated, so each sample takes a pass.

    def row(sample: Array) -> Array:
        unit = (jnp.arange(value.size) == sample).astype(value.dtype).reshape(value.shape)
        real = pull(unit)[0]
        return jax.lax.complex(real, -pull(1j * unit)[0]) if jnp.iscomplexobj(value) else real

    return value, jax.lax.map(row, jnp.arange(value.size)).T.reshape(-1, *value.shape)


def _joined(outputs: list[Array]) -> Array:
    joined = outputs[0] if len(outputs) == 1 else jnp.concatenate([o.ravel() for o in outputs])
    return jnp.asarray(joined, complex if jnp.iscomplexobj(joined) else float)
