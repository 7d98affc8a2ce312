"""A value from one computation, with its derivatives from another.

It is a primitive because a `jax.custom_jvp` inside a scan loses its rule in reverse mode, which
leaves any further derivative wrong. Unless something is differentiated, the formula is dead code.
"""

from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxid.base.bilinear import batch_in_front


def guided(value: Array, formula: Array) -> Array:
    """`value`, with the derivatives of a `formula` that is equal to it but for rounding."""
    return _primitive.bind(value, formula)


def _value(value: Any, formula: Any) -> Any:
    return value


_primitive = Primitive("guided")
_primitive.def_impl(_value)
_primitive.def_abstract_eval(_value)
mlir.register_lowering(_primitive, lambda context, value, formula: [value])
ad.primitive_jvps[_primitive] = lambda primals, tangents: (guided(*primals), tangents[1])
batch_in_front(_primitive)
