"""Count the linear relations among products of a system's signals, along one random trajectory.

This needs hundreds of Taylor coefficients, so it runs modulo a small prime, in NumPy's integers. An
unlucky point can only show too many relations, which never leads to a wrong conclusion.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxid.structure.algebra.deadline import Deadline
from jaxid.structure.algebra.evaluation import Arithmetic, Evaluation
from jaxid.structure.algebra.expression import Field, Name, Node, scramble
from jaxid.structure.behaviour.kinds import System

_PRIME = 2**25 - 39  # a sum of 4,096 products fits in 64 bits


class _PowerSeries(Field):
    """A power series, to a given length. A constant has only its first coefficient."""

    def __init__(self, terms: Any, length: int) -> None:
        self.terms, self.length = np.asarray(terms)[:length] % _PRIME, length

    def __add__(self, other: Any) -> "_PowerSeries":
        short, long = sorted((self.terms, getattr(other, "terms", [other])), key=len)
        return _PowerSeries(
            np.concatenate([long[: len(short)] + short, long[len(short) :]]), self.length
        )

    def __mul__(self, other: Any) -> "_PowerSeries":
        return _PowerSeries(np.convolve(self.terms, getattr(other, "terms", other)), self.length)

    def inverse(self) -> "_PowerSeries":
        if not self.terms[0]:
            raise ZeroDivisionError
        result = _PowerSeries([pow(int(self.terms[0]), -1, _PRIME)], 1)
        while result.length < self.length and len(self.terms) > 1:  # Newton doubles the length
            result = _PowerSeries(result.terms, min(2 * result.length, self.length))
            result = result * (2 - result * self)
        return _PowerSeries(result.terms, self.length)

    def padded(self, length: int) -> np.ndarray:
        return np.concatenate([self.terms, np.zeros(length, int)])[:length]


class _Truncated(Arithmetic):
    def __init__(self, length: int) -> None:
        self.length = length

    def number(self, value: Any) -> _PowerSeries:
        above, below = (_PowerSeries([n % _PRIME], self.length) for n in value.as_integer_ratio())
        return above if value.denominator == 1 else above / below

    def inexact(self, node: Node) -> _PowerSeries:
        return self.number(Fraction(node.label))

    def values(self, formulas: Any, signals: dict[Name, Any]) -> list[_PowerSeries]:
        def point(name: Name) -> _PowerSeries:
            return _PowerSeries(signals.get(name, [scramble(name) % _PRIME]), self.length)

        return Evaluation(self, point).values(formulas)


def count_relations(
    system: System, products: Sequence[Sequence[tuple[Any, int]]], deadline: Deadline
) -> int:
    """The corank of the Wronskian. A product lists its factors, each a signal and an order."""
    length = len(products) + 4 * len(system.rates)
    highest = max((order for product in products for _, order in product), default=0)
    signals = _signals(system, length + highest, deadline)
    known = {(): np.ones(length, int) if system.discrete else np.eye(1, length, dtype=int)[0]}

    def column(factors: Any) -> np.ndarray:
        if factors not in known:
            (name, order), rest = factors[-1], column(factors[:-1])
            signal = signals[name]
            for _ in range(order):
                signal = signal[1:] * (1 if system.discrete else np.arange(1, len(signal))) % _PRIME
            both = rest * signal[:length] if system.discrete else np.convolve(rest, signal[:length])
            known[factors] = both[:length] % _PRIME
        return known[factors]

    return len(products) - _rank(np.array([column(tuple(p)) for p in products]), deadline)


def _signals(system: System, length: int, deadline: Deadline) -> dict[Name, np.ndarray]:
    """The first Taylor coefficients, or values, of the inputs and of the outputs ("y", i)."""
    random, now = np.random.default_rng(0), _Truncated(1)
    inputs = {name: random.integers(_PRIME, size=length) for name in system.inputs}
    starts = now.values(system.initial.values(), {})
    states = {name: start.terms for name, start in zip(system.initial, starts, strict=True)}
    rows = []
    reciprocals = np.array([pow(k, -1, _PRIME) for k in range(1, length + 1)])
    for k in range(1, length + 1):
        deadline.check()
        if system.discrete:
            signals = states | {name: values[k - 1 : k] for name, values in inputs.items()}
            rows.append([output.terms[0] for output in now.values(system.outputs, signals)])
            rates = now.values(system.rates.values(), signals)
            states = {name: rate.terms for name, rate in zip(system.rates, rates, strict=True)}
        else:  # Picard's iteration gains a coefficient each time
            rates = _Truncated(k).values(system.rates.values(), states | inputs)
            states = {
                name: np.append(states[name][0], rate.padded(k) * reciprocals[:k])
                for name, rate in zip(system.rates, rates, strict=True)
            }
    outputs: Any = np.transpose(rows)
    if not system.discrete:
        outputs = [
            y.padded(length) for y in _Truncated(length).values(system.outputs, states | inputs)
        ]
    return inputs | {("y", i): output for i, output in enumerate(outputs)}


def _rank(rows: np.ndarray, deadline: Deadline) -> int:
    rank = 0
    while len(rows):
        deadline.check()
        first, rows = rows[0] % _PRIME, rows[1:]
        if first.any():
            pivot = np.argmax(first != 0)
            first = first * pow(int(first[pivot]), -1, _PRIME) % _PRIME
            rows -= (rows[:, pivot, None] % _PRIME) * first  # reduced only when a row is used
            rank += 1
    return rank
