"""Derivatives that stay right where the chain rule would multiply zero by infinity.

Ordinary models do that: (x / p) ** b and sqrt(p x) at x = 0, or 1 / (1 + exp(z)) where exp
overflows. JAX gives NaN there, though the derivative is finite. In a *guarded* operation zero wins:
what does not move changes nothing, and nor does what has no effect. A derivative that is truly
infinite stays so.
"""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxid.base.bilinear import bilinear
from jaxid.base.program import Program, Step, trace

# With a finite result but an infinite slope; with an infinite result; with a finite one from that.
_STEEP = {"sqrt", "cbrt", "pow", "asin", "acos", "acosh", "atan2"}
_UNBOUNDED = {"exp", "exp2", "expm1", "sinh", "cosh", "log", "log1p", "rsqrt", "pow"}
_LEVELLING = {"exp", "exp2", "expm1", "tanh", "atan", "erf", "erfc", "logistic", "rsqrt"}
_LEVELLING |= {"min", "max", "select_n"}
_WITH_SLOPE = (_STEEP | _UNBOUNDED | _LEVELLING) - {"select_n"}
_WITH_SLOPE |= {"mul", "div", "integer_pow", "square", "sin", "cos"}


def guarded(program: Program, moving: int) -> Program:
    """`program` with guards where its derivatives by its first `moving` inputs may need them.

    Reverse mode meets the same product on its way back, so all that leads to a hazard has one too.
    """
    moves, unbounded, hazards = program.reached_from(moving), set[int](), set[int]()
    for step in program.steps:
        name, divisor = step.equation.primitive.name, _divisor(step)
        if max((result.aval.size for result in step.equation.outvars), default=0) > 1:
            fed = unbounded.intersection(step.operands)
            if name in _STEEP or (fed and name in _LEVELLING) or divisor in fed:
                hazards.update(moves.intersection(step.results))
            if fed or name in _UNBOUNDED or divisor is not None:
                unbounded.update(step.results)
    if not hazards:
        return program
    changed = copy.copy(program)
    changed.steps = steps = list(program.steps)
    for i, step in reversed(list(enumerate(steps))):
        if hazards.intersection(step.results):
            hazards.update(moves.intersection(step.operands))
            equation = step.equation
            if (
                equation.primitive.name in _WITH_SLOPE
                and equation.outvars[0].aval.dtype.kind == "f"
            ):
                steps[i] = _Guarded(*step)
    return changed


def call_guarded(function: Callable[[Array], Array], values: Array) -> Array:
    """`function(values)`, for use inside a loop, where the guards of the whole do not reach."""
    program, constants, _ = trace(function, values)
    return guarded(program, 1)(constants, values)[0]


def _divisor(step: Step) -> int | None:
    """The slot of the array that a step divides by, if there is one."""
    name, settings = step.equation.primitive.name, step.equation.params
    divides = name == "div" or (name == "integer_pow" and settings["y"] < 0)
    return step.operands[-1] if divides and step.equation.invars[-1].aval.size > 1 else None


class _Guarded(Step):
    """An elementwise operation with a guard."""

    def apply(self, *operands: Any, **changes: Any) -> Sequence[Any]:
        def plain(*operands: Array) -> Array:
            return Step.apply(self, *operands, **changes)[0]

        return [_guard(plain, self.equation.primitive.name)(*operands)]


def _guard(plain: Callable[..., Array], name: str = "") -> Callable[..., Array]:
    """An elementwise function whose slopes, of every order, multiply by `_times`."""
    function = jax.custom_jvp(plain)

    def slope(i: int, *operands: Array) -> Array:
        if (name, i) == ("div", 1):  # JAX squares the divisor, which overflows far sooner
            return -plain(*operands) / operands[1]
        if (name, i) == ("pow", 0) and operands[1].size == 1:  # JAX takes a second, slow power
            base, exponent = operands[0], operands[1].astype(operands[0].dtype)
            at_zero = jnp.where(exponent == 0, 0, 0 ** (exponent - 1))
            return exponent * jnp.where(base == 0, at_zero, plain(*operands) / base)

        def along(operand: Array) -> Array:
            return plain(*operands[:i], operand, *operands[i + 1 :])

        return jax.jvp(along, (operands[i],), (jnp.ones_like(operands[i]),))[1]

    def rule(operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        result = function(*operands)
        terms = [
            _times(
                _guard(functools.partial(slope, i))(*operands),
                jnp.broadcast_to(tangent, result.shape),
            )
            for i, tangent in enumerate(tangents)
            if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        ]
        return result, functools.reduce(operator.add, terms)

    function.defjvp(rule, symbolic_zeros=True)
    return function


def _product(a: Array, b: Array) -> Array:
    return jnp.where((a == 0) | (b == 0), 0, a * b)


# JAX can neither transpose a `where` on a tangent nor see that it is linear.
_times: Callable[..., Array] = bilinear(
    "guarded_mul", _product, lambda ct, _, b: _times(ct, b), lambda ct, a, _: _times(a, ct)
)
