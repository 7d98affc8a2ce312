"""Branches in a model. Only those that guard the domain of a root or a logarithm can be removed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxid.structure.algebra.evaluation import Rewriting
from jaxid.structure.algebra.expression import (
    ONE,
    PRIME,
    ZERO,
    Node,
    Unsupported,
    as_constant,
    opaque,
    operation,
    reciprocal,
    residue,
    walk,
)

REASON = "a branch on its values"
_LARGEST_GUARD = 1e-6  # a floor above this, as in sqrt(max(x, 1)), is part of the model


def positive(value: Any) -> Any:
    """1 where the value is above 0, and 0 elsewhere."""
    number = as_constant(value)
    return operation("positive", value) if number is None else ONE if number > 0 else ZERO


def vanishes(value: Any) -> Any:
    """1 where the value is 0, and 0 elsewhere."""
    number = as_constant(value)
    return opaque(REASON) if number is None else ZERO if number else ONE


def choose(flag: Any, yes: Any, no: Any) -> Any:
    """One of two expressions."""
    if residue(flag) in (0, 1) or residue(yes) == residue(no):
        return yes if flag else no
    return operation("choose", flag, yes, no)


def largest(a: Any, b: Any) -> Any:
    """The greater of two expressions."""
    return choose(positive(a - b), a, b)


def smallest(a: Any, b: Any) -> Any:
    """The lesser of two expressions."""
    return choose(positive(a - b), b, a)


def resolved(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The expressions inside the domain of their roots and logarithms, where they are analytic."""
    nodes = walk(entry for array in arrays for entry in array.flat)
    if any(node.op in ("positive", "opaque") for node in nodes):
        run = _Resolving(_guards(nodes))
        arrays = [np.array(run.values(a.flat), object).reshape(a.shape) for a in arrays]
    for node in walk(entry for array in arrays for entry in array.flat):
        if node.op == "opaque":
            raise Unsupported(node.label)
    return list(arrays)


def _guards(nodes: Sequence[Node]) -> dict[int, Any]:
    """The outcome of each test of a sign that the domain settles, by the residue of its subject."""
    floors = {ZERO}
    for node in nodes:
        floors.update(a for a in node.args if type(a) is not Node and 0 < a <= _LARGEST_GUARD)
    signs: dict[int, Any] = {}
    for node in nodes:
        if node.op in ("sqrt", "log"):
            inner, own = node.args[0], set(floors)
            while getattr(inner, "op", None) == "choose":
                fixed = [a for a in inner.args[1:] if as_constant(a) is not None]
                if len(fixed) != 1:
                    break
                own.update(a for a in fixed if 0 <= as_constant(a) <= _LARGEST_GUARD)  # type: ignore[operator]
                (inner,) = (a for a in inner.args[1:] if a is not fixed[0])
            for floor in own:
                margin = residue(inner - floor)
                signs |= {margin: ONE, -margin % PRIME: ZERO}
    return signs


def _is_root(value: Any, signs: dict[int, Any]) -> bool:
    """Whether a branch has a guarded quantity as a factor, or a power or the logarithm of one."""
    if residue(value) in signs or type(value) is not Node:
        return residue(value) in signs
    if value.op == "mul":
        return any(_is_root(factor, signs) for factor in value.args)
    return value.op in ("sqrt", "log", "exp") and _is_root(value.args[0], signs)


def _is_plain(value: Any, signs: dict[int, Any]) -> bool:
    """Whether a branch tells nothing new: it is constant, or the guarded quantity itself."""
    if getattr(value, "op", None) == "choose":
        return all(_is_plain(branch, signs) for branch in value.args[1:])
    return as_constant(value) is not None or signs.get(residue(value)) == ONE


class _Resolving(Rewriting):
    """Takes the branch of each guard, and makes any other branch opaque."""

    def __init__(self, signs: dict[int, Any]) -> None:
        super().__init__({})
        self._signs = signs

    def _value(self, node: Node, args: list[Any]) -> Any:
        if node.op == "positive":
            return self._signs.get(residue(node.args[0]), opaque(REASON))
        if node.op == "choose":
            kept, dropped = (1, 2) if args[0] else (2, 1)
            guard = _is_root(args[kept], self._signs) and _is_plain(node.args[dropped], self._signs)
            return args[kept] if guard and type(args[0]) is not Node else opaque(REASON)
        return reciprocal(args[0]) if node.op == "inverse" else super()._value(node, args)
