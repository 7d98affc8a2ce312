"""Calls from the host: concrete arguments give NumPy in float64, and traced ones pass through."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxid.base import xla
from jaxid.base.program import Constants, Program, trace
from jaxid.base.reading import advice, slot
from jaxid.base.tree import flatten

Transform = Callable[[Callable[..., Any]], Callable[..., Any]]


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


def precise(function: Callable[..., Any], compiler: Transform = jax.jit) -> Callable[..., Any]:
    """A function of the package's own, compiled: by `compiler` if its arguments are concrete."""
    traced, concrete = jax.jit(function), compiler(function)

    def call(*args: Any) -> Any:
        if xla.is_traced(args):
            return traced(*args)
        with xla.precision(), jax.core.eval_context():
            return jax.tree.map(xla.fetch, concrete(*args))

    return call


def call_afresh(function: Callable[..., Any], *args: Any, key: Hashable = None) -> Any:
    """`function(*args)`, compiled, for a function that may reach code of the user's.

    It is traced again, unless it has been under the same `key` for such arguments.
    """
    if xla.is_traced(args):
        return function(*args)
    tree, leaves = flatten(args, _read)
    known = [] if key is None else slot(key, tree, *[(a.shape, a.dtype) for a in leaves])
    if not known:
        with xla.precision(), advice():
            program, constants, form = trace(lambda *given: function(*tree.build(given)), *leaves)
        if xla.is_traced(constants):
            return function(*args)
        known.append((program, copy.deepcopy(constants), form))
    program, constants, form = known[0]
    return form.unflatten(call_program(program, constants, *leaves))


def call_program(
    program: Program, constants: Constants, *inputs: Any, transform: Transform | None = None
) -> list[np.ndarray]:
    """The outputs of a program that was traced in float64, or of a `transform` of it."""
    # Concrete arguments may still arrive while a caller's `jit` is tracing.
    with xla.precision(), jax.core.eval_context():
        return [np.array(output) for output in _compiled(program, transform)(constants, *inputs)]


@functools.lru_cache(maxsize=128)
def _compiled(program: Program, transform: Transform | None) -> Callable[..., Any]:
    def run(constants: Constants, *inputs: Any) -> list[Any]:
        function = functools.partial(program, constants)
        return (transform(function) if transform else function)(*inputs)

    return xla.compiled(run)


def _read(node: Any) -> np.ndarray | None:
    if isinstance(node, bool | str) or not (
        isinstance(node, int | float | complex) or hasattr(node, "dtype")
    ):
        return None
    array = np.asarray(node)
    return array.astype(float) if array.dtype.kind == "f" or isinstance(node, int) else array
