"""The two forms of behaviour: a curve, and a system with a state.

Either gives an endless series of batches of observations. These are expressions in the unknowns and
in inputs that may be chosen freely. Equivalent sets of parameters agree on them all.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxid.structure.algebra.evaluation import substitute
from jaxid.structure.algebra.expression import (
    FUNCTIONS,
    ZERO,
    Name,
    Node,
    call,
    symbol,
    symbols_in,
    total,
    walk,
)

Forcing = Callable[[Name, int], Any]

_MOST_LATENCY = 40  # that powers are taken to add


def free_input(name: Name, k: int) -> Node:
    """An input's k-th choice, value or Taylor coefficient."""
    return symbol(("input", name, k))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Behaviour:
    """Outputs, as expressions in named symbols."""

    unknowns: Mapping[Name, float]  # with their given values. The parameters come first
    inputs: Mapping[Name, np.ndarray]  # with values that they take, if any are known
    outputs: Sequence[Any]
    scope: str  # what is taken to be known, in words

    @property
    def expressions(self) -> list[Any]:
        """Every formula of the model."""
        return list(self.outputs)

    @property
    def operations(self) -> set[str]:
        """The kinds of node in the formulas."""
        return {node.op for node in walk(self.expressions)}

    @property
    def rational(self) -> bool:
        """Whether the formulas need only the four operations of arithmetic."""
        return not self.operations & FUNCTIONS.keys()

    @property
    def latency(self) -> int:
        """How many batches a term may take to show in the output."""
        return 0

    def batches(self) -> Iterator[list[Any]]:
        """The observations."""
        raise NotImplementedError

    def system(self) -> "System | None":
        """The same behaviour as that of a system, whose observations all lie at one point."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curve(Behaviour):
    """Outputs that depend on nothing but the present inputs."""

    def batches(self) -> Iterator[list[Any]]:
        for k in itertools.count() if self.inputs else [0]:
            yield substitute(self.outputs, {name: free_input(name, k) for name in self.inputs})

    def system(self) -> "System | None":
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Behaviour)}
        return System(**fields, rates={}, initial={})


@dataclasses.dataclass(frozen=True, kw_only=True)
class System(Behaviour):
    """A differential or difference equation. Batch k is the output's k-th coefficient or value."""

    rates: Mapping[Name, Any]  # for each state, its derivative or its next value
    initial: Mapping[Name, Any]
    discrete: bool = False
    t0: float = 0.0

    @property
    def expressions(self) -> list[Any]:
        return [*self.outputs, *self.rates.values(), *self.initial.values()]

    def batches(self) -> Iterator[list[Any]]:
        return (outputs for _, outputs in self.trajectory())

    def system(self) -> "System":
        return self

    @property
    def degree(self) -> int:
        """The highest power of the states and inputs. A function counts as a cubic."""
        degrees: dict[Node, int] = {}
        for node in walk(self.expressions):
            own = [degrees[a] for a in node.args if type(a) is Node]
            if node.op == "symbol":
                degrees[node] = int(node.label in self.rates or node.label in self.inputs)
            else:
                factor = 1 if node.op in ("add", "inverse") else 3
                degrees[node] = sum(own) if node.op == "mul" else factor * max(own, default=0)
        return max(degrees.values(), default=0)

    @property
    def starts_anywhere(self) -> bool:
        """Whether each state starts at an unknown of its own."""
        own = {s.label for s in self.initial.values() if type(s) is Node and s.op == "symbol"}
        return len(own - symbols_in([*self.rates.values(), *self.outputs])) == len(self.rates)

    @property
    def latency(self) -> int:
        """Each state adds to it, and from a special start, such as rest, so does each power."""
        states = len(self.rates) + 1
        if self.starts_anywhere:
            return states
        return min(states * (self.degree + 1), 2 * states + _MOST_LATENCY)

    def trajectory(self, forcing: Forcing = free_input) -> Iterator[tuple[dict, list[Any]]]:
        """The states and the outputs, step by step or order by order."""
        formulas, count = [*self.outputs, *self.rates.values()], len(self.outputs)
        series = None if self.discrete else _Series(formulas, {*self.rates, *self.inputs})
        state = dict(self.initial)
        for k in itertools.count():
            now = state | {name: forcing(name, k) for name in self.inputs}
            results = substitute(formulas, now) if series is None else series.extend(now)
            yield state, results[:count]
            step = Fraction(1, 1 if self.discrete else k + 1)
            state = {
                name: rate * step for name, rate in zip(self.rates, results[count:], strict=True)
            }


class _Series:
    """The Taylor coefficients of formulas, from those of their symbols, one order at a time."""

    def __init__(self, formulas: Sequence[Any], moving: set[Name]) -> None:
        self._formulas, self._order = formulas, 0
        self._slopes: dict[Node, Any] = {}  # the derivative of each function, as a further formula
        self._terms: dict[int, list[Any]] = {}  # by residue, for what changes in time
        self._nodes: list[Node] = []
        seen: set[Node] = set()
        while nodes := walk([*formulas, *self._slopes.values()], seen):
            seen.update(nodes)
            for node in nodes:
                moves = node.label in moving or any(map(self._moves, node.args))
                if moves and node.residue not in self._terms:
                    self._terms[node.residue] = []
                    self._nodes.append(node)
                    if node.op in FUNCTIONS:
                        self._slopes[node] = FUNCTIONS[node.op].slope(node.args[0], node, call)

    def extend(self, now: Mapping[Name, Any]) -> list[Any]:
        """The next coefficient of each formula."""
        k = self._order
        for node in self._nodes:
            term = now[node.label] if node.op == "symbol" else self._next(node, k)
            self._terms[node.residue].append(term)
        self._order += 1
        return [self._term(formula, k) for formula in self._formulas]

    def _moves(self, value: Any) -> bool:
        return type(value) is Node and value.residue in self._terms

    def _term(self, value: Any, k: int) -> Any:
        return self._terms[value.residue][k] if self._moves(value) else ZERO if k else value

    def _next(self, node: Node, k: int) -> Any:
        a, b, term = node.args[0], node.args[-1], self._term
        if node.op == "add":
            return term(a, k) + term(b, k)
        if node.op == "mul":
            if not (self._moves(a) and self._moves(b)):
                return term(a, k) * b if self._moves(a) else a * term(b, k)
            return total(term(a, j) * term(b, k - j) for j in range(k + 1))
        if not k:
            return 1 / term(a, 0) if node.op == "inverse" else call(node.op, term(a, 0))
        if node.op == "inverse":
            return -term(node, 0) * total(term(a, j) * term(node, k - j) for j in range(1, k + 1))
        slope = self._slopes[node]
        return total(term(a, j) * Fraction(j, k) * term(slope, k - j) for j in range(1, k + 1))
