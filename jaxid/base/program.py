"""A user's function, traced afresh and split into its structure and its numbers.

JAX caches by the identity of a function: a changed global goes unnoticed, and the same function
defined again is compiled again. A `Program` is compared by what it computes, and the numbers that
it closed over travel beside it as `Constants`, so compiled code is never stale and rarely redone.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxid.base import convolution
from jaxid.base.fingerprint import Key, operation_key


class Constants(NamedTuple):
    """The numbers that a function closed over."""

    scalars: Any  # one vector, since each argument of a compiled call has a cost
    arrays: tuple[Any, ...]


class Step(NamedTuple):
    """One operation. Its operands and results are slots in a table of values."""

    equation: Any
    operands: tuple[int, ...]
    results: range

    def apply(self, *operands: Any, **changes: Any) -> Sequence[Any]:
        """Run the operation, with `changes` to its settings."""
        primitive = self.equation.primitive
        if primitive.name == "div" and _divides_by_scalar(*self.equation.invars):
            return [jax.lax.mul(operands[0], jax.lax.reciprocal(operands[1]))]
        results = primitive.bind(
            *operands, **primitive.get_bind_params(self.equation.params) | changes
        )
        return results if primitive.multiple_results else [results]


class Program:
    """A flat list of steps, equal to any other that computes the same from its inputs."""

    def __init__(self, closed: Any, keep_rules: bool) -> None:
        self._calls = {"jit": "jaxpr"} | ({} if keep_rules else {"custom_jvp_call": "call_jaxpr"})
        self.steps: list[Step] = []
        self.slots = len(closed.in_avals)
        self.out_avals = tuple(closed.out_avals)
        self._scalars: list[tuple[int, Any]] = []  # slot and dtype
        self._arrays: list[tuple[int, Any]] = []  # slot and abstract value
        self._inline: list[tuple[int, Any, Any]] = []  # slot, dtype and value
        self._found: tuple[list[float], list[Any]] = [], []
        outputs = self._record(closed, list(range(self.slots)))
        self.outputs = tuple(self._slot(output, None) for output in outputs)
        self._key: Hashable = Key(
            *closed.in_avals,
            *[(operation_key(step.equation), step.operands) for step in self.steps],
            *[tuple(slots) for slots in (self._scalars, self._arrays, self._inline)],
            self.outputs,
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    @property
    def equations(self) -> list[Any]:
        """The JAX equation behind each step."""
        return [step.equation for step in self.steps]

    def reached_from(self, inputs: int) -> set[int]:
        """The slots whose values depend on this many first inputs."""
        slots = set(range(inputs))
        for step in self.steps:
            if slots.intersection(step.operands):
                slots.update(step.results)
        return slots

    def __call__(self, constants: Constants, *inputs: Any) -> list[Any]:
        """The flat outputs. An input may be a NumPy array of traced scalars: see `_pick`."""
        table = self.table(constants, *inputs)
        return [_whole(table[slot]) for slot in self.outputs]

    def table(self, constants: Constants, *inputs: Any) -> list[Any]:
        """The value in every slot."""
        table = [*inputs] + [None] * (self.slots - len(inputs))
        for i, (slot, dtype) in enumerate(self._scalars):
            table[slot] = jax.lax.convert_element_type(constants.scalars[i], dtype)
        for (slot, _), array in zip(self._arrays, constants.arrays, strict=True):
            table[slot] = array
        for slot, dtype, value in self._inline:
            table[slot] = np.asarray(value, dtype)
        for step in self.steps:
            operands = [table[slot] for slot in step.operands]
            results = _pick(step.equation, *operands) or step.apply(*map(_whole, operands))
            table[step.results.start : step.results.stop] = results
        return table

    def _record(self, closed: Any, inputs: list[Any]) -> list[Any]:
        """Append the steps of a jaxpr, with inner calls opened. Values are slots or literals."""
        known = dict(zip(closed.jaxpr.invars, inputs, strict=True))
        for variable, value in zip(closed.jaxpr.constvars, closed.consts, strict=True):
            known[variable] = self._array_slot(value, variable.aval)

        def read(atoms: list[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else known[atom] for atom in atoms]

        for equation in closed.jaxpr.eqns:
            results: Sequence[Any]
            if body := self._calls.get(equation.primitive.name):
                results = self._record(equation.params[body], read(equation.invars))
            elif faster := convolution.replacement(equation):
                results = self._record(faster, read(equation.invars))
            else:
                operands = tuple([self._slot(value, equation) for value in read(equation.invars)])
                results = range(self.slots, self.slots + len(equation.outvars))
                self.slots = results.stop
                self.steps.append(Step(equation, operands, results))
            known.update(zip(equation.outvars, results, strict=True))
        return read(closed.jaxpr.outvars)

    def _slot(self, value: Any, user: Any) -> int:
        if not isinstance(value, Literal):
            return value
        dtype = value.aval.dtype  # type: ignore[attr-defined]
        if value.aval.shape or dtype.kind == "c":  # type: ignore[attr-defined]
            return self._array_slot(np.asarray(value.val, dtype), value.aval)
        if _shapes_the_code(value.val, dtype, user):
            self._inline.append((self.slots, dtype, np.asarray(value.val, dtype).item()))
        else:
            self._scalars.append((self.slots, dtype))
            self._found[0].append(float(value.val))
        self.slots += 1
        return self.slots - 1

    def _array_slot(self, value: Any, aval: Any) -> int:
        self._arrays.append((self.slots, aval))
        self._found[1].append(value)
        self.slots += 1
        return self.slots - 1


def trace(
    function: Callable[..., Any], *inputs: Any, keep_rules: bool = True
) -> tuple[Program, Constants, Any]:
    """Read `function` now, for inputs of these shapes and dtypes, at the current precision.

    Returns the program, its constants, and the pytree structure of its outputs. Without
    `keep_rules`, hand-written derivatives are dropped, so the program must not be differentiated.
    """
    structure = None

    def fresh(*values: Any) -> Any:
        nonlocal structure
        outputs, structure = jax.tree.flatten(function(*values))
        return outputs

    program = Program(jax.make_jaxpr(fresh)(*inputs), keep_rules)
    scalars, arrays = vars(program).pop("_found")  # a cached program must not keep them alive
    dtype = jax.dtypes.canonicalize_dtype(float)
    return program, Constants(np.array(scalars, dtype), tuple(arrays)), structure


def _shapes_the_code(value: Any, dtype: np.dtype, user: Any) -> bool:
    """Whether a literal must stay in the program: an index, a flag, or the 2 of a square."""
    name = user.primitive.name if user else None
    if dtype.kind == "f":
        return name == "pow" and value in (2, 3)  # XLA multiplies these out, 20 times as fast
    return name != "convert_element_type" or np.dtype(user.params["new_dtype"]).kind != "f"


def _divides_by_scalar(dividend: Any, divisor: Any) -> bool:
    """Whether one reciprocal can replace many divisions. XLA does this too, but only sometimes."""
    return divisor.aval.dtype.kind == "f" and divisor.aval.size == 1 < dividend.aval.size


def _is_scalars(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _pick(equation: Any, operand: Any = None, *_: Any) -> list[Any] | None:
    """Index an array of separate scalars without joining them.

    A derivative by `p[0]` then skips every term that only `p[1]` enters.
    """
    if not _is_scalars(operand):
        return None
    settings = equation.params
    match equation.primitive.name:
        case "slice":
            strides = settings["strides"] or [1] * operand.ndim
            index = map(slice, settings["start_indices"], settings["limit_indices"], strides)
            parts = [operand[tuple(index)]]
        case "squeeze" | "reshape" if (
            settings.get("new_sizes") is None or not settings["dimensions"]
        ):
            parts = [operand.reshape(equation.outvars[0].aval.shape)]
        case "unstack":
            return list(np.moveaxis(operand, settings["axis"], 0))
        case _:
            return None
    return [part[()] for part in parts]


def _whole(value: Any) -> Any:
    if not _is_scalars(value):
        return value
    return jnp.array(list(value.flat), float).reshape(value.shape)
