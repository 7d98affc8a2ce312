"""Scalar expressions as graphs, so that a shared term is stored and evaluated once.

An expression is a `Node` or a `Fraction`. Each node carries its value at one random point, modulo a
large prime and with every function taken as an arbitrary one. Nodes with the same `residue` are
equal as formulas, except with a probability near 1e-30. So terms that cancel vanish at once.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

Name = Any  # of a symbol: mostly a tuple that begins with its kind, as ("p", "k") does

PRIME = 2**127 - 1
ZERO, ONE = Fraction(0), Fraction(1)

_SERIALS = itertools.count()
_ON_FLOATS: dict[str, Any] = {"add": sum, "mul": math.prod, "inverse": lambda args: 1 / args[0]}


class Unsupported(Exception):
    """The exact tests do not apply to this model. The message says why."""


class Function(NamedTuple):
    """An analytic function. `slope(a, f, call)` is its derivative, where it takes `a` to `f`."""

    slope: Callable[[Any, Any, Callable[[str, Any], Any]], Any]
    one_to_one: bool = True  # on the real numbers


FUNCTIONS = {
    "exp": Function(lambda a, f, call: f),
    "log": Function(lambda a, f, call: 1 / a),
    "sqrt": Function(lambda a, f, call: 1 / (f + f)),
    "sin": Function(lambda a, f, call: call("cos", a), one_to_one=False),
    "cos": Function(lambda a, f, call: -call("sin", a), one_to_one=False),
    "atan": Function(lambda a, f, call: 1 / (a * a + 1)),
    "gauss": Function(lambda a, f, call: call("exp", -a * a)),  # the integral of exp(-a²) from 0
}


class Field:
    """Subtraction and division, for numbers that define `+`, `*` and `inverse`."""

    __slots__ = ()
    __add__: Callable[..., Any]
    __mul__: Callable[..., Any]
    inverse: Callable[..., Any]

    def __radd__(self, other: Any) -> Any:
        return self + other

    def __rmul__(self, other: Any) -> Any:
        return self * other

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __truediv__(self, other: Any) -> Any:
        return self * (other.inverse() if isinstance(other, Field) else ONE / other)

    def __rtruediv__(self, other: Any) -> Any:
        return self.inverse() * other


class Node(Field):
    """An operation on other expressions, or a leaf with a `label`.

    The leaves are "symbol", "inexact" for a constant that is known only as a float, and "opaque"
    for the result of an operation that has no exact form.
    """

    __slots__ = ("args", "label", "op", "residue", "serial", "varies")

    def __init__(self, op: str, args: tuple[Any, ...], value: int, label: Any = None) -> None:
        self.op, self.args, self.residue, self.label = op, args, value, label
        self.serial = next(_SERIALS)
        self.varies: bool = op != "inexact" and (
            op not in _ON_FLOATS or args[0].varies or getattr(args[-1], "varies", False)
        )

    def __add__(self, other: Any) -> Any:
        if type(other) not in _OPERANDS:
            return NotImplemented
        if not other:
            return self
        value = (self.residue + residue(other)) % PRIME
        return Node("add", (self, other), value) if value else ZERO

    def __mul__(self, other: Any) -> Any:
        if type(other) not in _OPERANDS:
            return NotImplemented
        if not other:
            return ZERO
        factor = residue(other)
        if factor == 1:
            return self
        value = self.residue * factor % PRIME
        return ONE if value == 1 else Node("mul", (self, other), value)

    def inverse(self) -> "Node":
        """One over the expression."""
        return Node("inverse", (self,), pow(self.residue, -1, PRIME))


_OPERANDS = Node, Fraction, int


def symbol(name: Name) -> Node:
    """A variable. Those of one name are the same."""
    return Node("symbol", (), scramble(name), name)


def symbols(kind: str, shape: tuple[int, ...]) -> np.ndarray:
    """An array of variables, named (kind, 0), (kind, 1) and so on."""
    return np.array([symbol((kind, i)) for i in range(math.prod(shape))], object).reshape(shape)


def opaque(reason: str) -> Node:
    """A value of which nothing is known."""
    return Node("opaque", (), scramble(next(_SERIALS)), reason)


def operation(name: str, *args: Any) -> Node:
    """A node that depends on nothing but its arguments."""
    return Node(name, args, scramble((name, *map(residue, args))))


def call(name: str, argument: Any) -> Any:
    """One of the `FUNCTIONS` of an expression."""
    if (value := as_constant(argument)) is None:
        return operation(name, argument)
    with np.errstate(all="ignore"):
        result = float(in_floats(name, value))
    is_root = name in ("sin", "cos") and abs(result) <= 4 * math.ulp(value)  # as sin(π) is
    return ZERO if is_root else constant(result)


def in_floats(name: str, value: Any) -> Any:
    """One of the `FUNCTIONS` of NumPy values."""
    if name != "gauss":
        return getattr(np, name)(value)
    from scipy.special import erf

    return erf(value) * math.sqrt(math.pi) / 2


def power(base: Any, exponent: Any) -> Any:
    """`base ** exponent`, without logarithms where the exponent is a multiple of a half."""
    if isinstance(exponent, Node) or exponent.denominator > 2:
        return call("exp", exponent * call("log", base))
    if exponent.denominator == 2:
        return call("sqrt", base) * power(base, exponent - Fraction(1, 2))
    if exponent < 0:
        return power(reciprocal(base), -exponent)
    if exponent < 2:
        return base if exponent else ONE
    half = power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def reciprocal(value: Any) -> Any:
    """One over an expression that may be zero."""
    return ONE / value if value else opaque("a division by zero")


@functools.lru_cache(maxsize=4096)
def constant(value: float) -> Any:
    """The number that a float was written for: 1/3 for 0.333…, and 3/10 for 0.1 + 0.2."""
    if not math.isfinite(value):
        return Node("opaque", (), scramble(value), f"the constant {value}")
    exact = Fraction(value)
    largest = max(int((1e9 / max(abs(value), 1)) ** 0.5), 1)  # beyond it, any float has a ratio
    for meant in Fraction(f"{value:.10g}"), exact.limit_denominator(largest):
        if abs(meant - exact) <= 4 * math.ulp(value):
            return meant
    if 1e-30 < abs(value) < 1e30 and float(np.float32(value)) == value:
        short = f"{value:.6g}"
        if np.float32(short) == np.float32(value):
            return Fraction(short)
    return Node("inexact", (), residue(exact), value)


def as_constant(expression: Any) -> float | None:
    """The value of an expression that holds no variable."""
    if not isinstance(expression, Node):
        return float(expression)
    if expression.varies:
        return None
    values: dict[Any, float] = {}
    for node in walk([expression]):
        args = [values[a] if isinstance(a, Node) else float(a) for a in node.args]
        values[node] = _ON_FLOATS[node.op](args) if args else node.label
    return values[expression]


def residue(value: Any) -> int:
    """An expression or a rational number, modulo the prime."""
    if type(value) is Node:
        return value.residue
    return value.numerator * _inverse(value.denominator) % PRIME


def scramble(key: Any) -> int:
    """A residue that is as good as random, and the same for the same key."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=16).digest()) % PRIME


def walk(expressions: Iterable[Any], done: Any = ()) -> list[Node]:
    """The nodes of these expressions that are not `done`, each after its arguments."""
    found: set[Node] = set()
    stack = list(expressions)
    while stack:
        node = stack.pop()
        if type(node) is Node and node not in found and node not in done:
            found.add(node)
            stack += node.args
    return sorted(found, key=lambda node: node.serial)


def symbols_in(expressions: Iterable[Any]) -> set[Name]:
    """The names of the variables in these expressions."""
    return {node.label for node in walk(expressions) if node.op == "symbol"}


def horner(coefficients: Sequence[Any], x: Any) -> Any:
    """A polynomial whose highest power comes first."""
    return functools.reduce(lambda result, coefficient: result * x + coefficient, coefficients)


def total(terms: Iterable[Any]) -> Any:
    """A sum of expressions."""
    return sum(terms, ZERO)


@functools.lru_cache(maxsize=1024)
def _inverse(value: int) -> int:
    return pow(value, -1, PRIME)
