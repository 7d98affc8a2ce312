"""Run a traced JAX program on NumPy arrays of expressions.

Floats are arrays of objects. Integers and flags stay plain arrays while they are constant. An
operation that has no exact form gives opaque values, which matter only if a result uses them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxid.base import xla
from jaxid.base.reading import advice
from jaxid.structure.algebra import primitives
from jaxid.structure.algebra.expression import Unsupported, opaque
from jaxid.structure.algebra.primitives import as_expressions, as_numbers
from jaxid.structure.algebra.switches import resolved

_MOST_ENTRIES = 150_000  # over all the operations of a program
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}


def interpret(
    function: Callable[..., Any], *arrays: np.ndarray, dtypes: Sequence[Any] = ()
) -> list[np.ndarray]:
    """The flat results of `function`, as arrays of analytic expressions.

    The arguments are floats, unless `dtypes` says otherwise. A complex result gains a last axis,
    for its two parts.
    """
    shapes = map(jax.ShapeDtypeStruct, [a.shape for a in arrays], dtypes or [float] * len(arrays))
    with advice():
        closed = jax.make_jaxpr(lambda *given: function(*given))(*shapes)
    run = _Run()
    results = run.program(closed, [run.read(array) for array in arrays])
    pairs = zip(results, closed.out_avals, strict=True)
    return resolved([primitives.real_parts(as_expressions(r), aval.dtype) for r, aval in pairs])


class _Run:
    """One run, which keeps count of its work."""

    def __init__(self) -> None:
        self.entries = 0
        self._handlers: dict[str, Callable[..., Any]] = primitives.HANDLERS | {
            "call_hi_primitive": self._expanded,
            "cond": self._cond,
            "scan": self._scan,
            "custom_linear_solve": self._linear_solve,
        }

    def read(self, value: Any) -> np.ndarray:
        array = np.asarray(value)
        self._count(array.size)
        return as_expressions(array) if array.dtype.kind in "fc" else array

    def program(self, closed: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, constants, strict=True):
            known[variable] = self.read(_plain(value))

        def look_up(atom: Any) -> np.ndarray:
            if isinstance(atom, Literal):
                return self.read(np.asarray(_plain(atom.val), atom.aval.dtype))  # type: ignore[attr-defined]
            return known[atom]

        for equation in jaxpr.eqns:
            for variable in equation.outvars:
                self._count(_size(variable.aval))
            results = self._apply(equation, [look_up(atom) for atom in equation.invars])
            for variable, result in zip(equation.outvars, results, strict=True):
                known[variable] = _conformed(result, variable.aval)
        return [look_up(atom) for atom in jaxpr.outvars]

    def _count(self, entries: int) -> None:
        self.entries += max(entries, 4)
        if self.entries > _MOST_ENTRIES:
            raise Unsupported("its size")

    def _apply(self, equation: Any, args: list[np.ndarray]) -> Sequence[Any]:
        name, settings = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.program(settings[_CALLS[name]], args)
        if name == "dot_general":
            (summed, _), _ = settings["dimension_numbers"]
            self._count(_size(equation.outvars[0].aval) * np.prod(np.take(args[0].shape, summed)))
        handler = self._handlers.get(name)
        if handler and (results := handler(equation, *args)) is not None:
            return results if equation.primitive.multiple_results else [results]
        numbers = [as_numbers(a, v.aval.dtype) for a, v in zip(args, equation.invars, strict=True)]
        if all(array is not None for array in numbers) and not equation.effects:
            results = primitives.bind(equation, *numbers)
            return [self.read(_plain(result)) for result in results]
        unknown = np.frompyfunc(lambda _: opaque(f"the operation {name}"), 1, 1)
        return [unknown(np.empty(variable.aval.shape)) for variable in equation.outvars]

    def _expanded(self, equation: Any, *args: np.ndarray) -> Any:
        return self.program(xla.expansion(equation), args)

    def _cond(self, equation: Any, index: np.ndarray, *args: np.ndarray) -> Any:
        branches = equation.params["branches"]
        if index.dtype != object:
            return self.program(branches[int(index)], args)
        if len(branches) != 2:
            return None
        cases = zip(*[self.program(branch, args) for branch in branches], strict=True)
        return [primitives.HANDLERS["select_n"](equation, index, *pair) for pair in cases]

    def _scan(self, equation: Any, *args: np.ndarray) -> Any:
        settings = equation.params
        body, length = settings["jaxpr"], settings["length"]
        # What is scanned over, or stacked, has one axis more outside the body than inside.
        given = sum(a.ndim == v.ndim for a, v in zip(args, body.in_avals, strict=True))
        pairs = zip(equation.outvars, body.out_avals, strict=True)
        carried = sum(outer.aval.ndim == inner.ndim for outer, inner in pairs)
        constants, carry, rows = args[: given - carried], args[given - carried : given], []
        step = -1 if settings["reverse"] else 1
        for i in range(length)[::step]:
            results = self.program(body, [*constants, *carry, *(a[i, ...] for a in args[given:])])
            carry = tuple(results[:carried])
            rows.append(results[carried:])
        return [*carry, *map(np.stack, zip(*rows[::step], strict=True))] if length else None

    def _linear_solve(self, equation: Any, *args: np.ndarray) -> Any:
        lengths, product = equation.params["const_lengths"], equation.params["jaxprs"].matvec
        right = args[sum(lengths) :]
        if len(right) != 1 or len(equation.outvars) != 1:
            return None
        self._count(right[0].size ** 2)
        units = as_expressions(np.eye(right[0].size))
        apply = functools.partial(self.program, product)
        columns = [apply([*args[: lengths.matvec], u.reshape(right[0].shape)])[0] for u in units]
        solution = _solved(
            [[*row] for row in zip(*(c.flat for c in (*columns, *right)), strict=True)]
        )
        return solution and [np.array(solution, object).reshape(right[0].shape)]


def _solved(rows: list[list[Any]]) -> list[Any] | None:
    """Gauss-Jordan elimination on an augmented matrix. Any pivot that is not zero will do."""
    for i in range(len(rows)):
        if (k := next((k for k in range(i, len(rows)) if rows[k][i]), None)) is None:
            return None
        rows[i], rows[k] = rows[k], rows[i]
        scale = 1 / rows[i][i]
        pivot = rows[i] = [entry * scale for entry in rows[i]]
        for k, row in enumerate(rows):
            if k != i and row[i]:
                rows[k] = [a - row[i] * b for a, b in zip(row, pivot, strict=True)]
    return [row[-1] for row in rows]


def _plain(value: Any) -> Any:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise Unsupported("its random numbers")
    return value


def _size(aval: Any) -> int:
    if not isinstance(getattr(aval, "dtype", None), np.dtype):
        raise Unsupported(f"its values of type {aval}")
    return aval.size


def _conformed(result: Any, aval: Any) -> np.ndarray:
    """A handler's result with the shape that the program expects, and plain if it can be."""
    array = np.broadcast_to(result, aval.shape)
    if aval.dtype.kind in "fc":
        return as_expressions(array)
    return array if (numbers := as_numbers(array, aval.dtype)) is None else numbers
