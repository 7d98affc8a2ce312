"""Products of our own, as primitives: JAX then differentiates the product and not its code."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Rule = Callable[..., Array]


def bilinear(name: str, function: Rule, to_first: Rule, to_second: Rule) -> Rule:
    """`function(a, b, **settings)`, which is linear in each and takes any common leading axes.

    The other rules take `(cotangent, a, b, **settings)` to the cotangent of `a` and of `b`.
    """
    primitive = Primitive(name)

    def abstract(a: Any, b: Any, **settings: Any) -> Any:
        shape = jax.eval_shape(lambda a, b: function(a, b, **settings), a, b).shape
        return jax.core.ShapedArray(shape, a.dtype)

    primitive.def_impl(function)
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    ad.defbilinear(primitive, to_first, to_second)
    batch_in_front(primitive)
    return primitive.bind


def batch_in_front(primitive: Primitive) -> None:
    """Give `vmap` its rule for a primitive whose operands may have any common leading axes."""

    def batched(operands: Sequence[Array], places: Sequence[Any], **settings: Any) -> Any:
        pairs = list(zip(operands, places, strict=True))
        size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
        fronted = [batching.bdim_at_front(*pair, size) for pair in pairs]
        return primitive.bind(*fronted, **settings), 0

    batching.primitive_batchers[primitive] = batched
