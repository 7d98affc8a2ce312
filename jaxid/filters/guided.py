"""A value from one computation, with its derivatives from another.

It is a primitive because a `jax.custom_jvp` inside a scan loses its rule in reverse mode, which
leaves any further derivative wrong. Unless something is differentiated, the formula is dead code.
"""

from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def guided(value: Array, formula: Array) -> Array:
    """`value`, with the derivatives of a `formula` that is equal to it but for rounding."""
    return _primitive.bind(value, formula)


def _value(value: Any, formula: Any) -> Any:
    return value


def _batch(operands: Any, axes: Any) -> tuple[Array, int]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    return guided(*(batching.bdim_at_front(*pair, size) for pair in pairs)), 0


_primitive = Primitive("guided")
_primitive.def_impl(_value)
_primitive.def_abstract_eval(_value)
mlir.register_lowering(_primitive, lambda context, value, formula: [value])
ad.primitive_jvps[_primitive] = lambda primals, tangents: (guided(*primals), tangents[1])
batching.primitive_batchers[_primitive] = _batch
