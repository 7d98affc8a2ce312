"""Eliminate the states of a rational system, which leaves relations among inputs and outputs.

A state is solved for wherever it occurs linearly. To divide by its coefficient is safe if that does
not vanish on the true trajectory: the true parameters are general, and so are their equivalents.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxid.structure.algebra.evaluation import derivatives, substitute
from jaxid.structure.algebra.expression import PRIME, ZERO, Name, residue, symbol, symbols_in
from jaxid.structure.algebra.polynomials import (
    Polynomial,
    Ratio,
    Ring,
    combined,
    exponents,
    split,
    variable,
    variables_in,
)
from jaxid.structure.behaviour.kinds import System, free_input
from jaxid.structure.exact.equations import Equations
from jaxid.structure.exact.wronskian import count_relations

_MOST_TERMS = 400  # in an equation that is solved for a state
_MOST_PRODUCTS = 1000  # of signals, in a relation whose coefficients are compared


def _jet(signal: Name, order: int) -> Any:
    """A signal's derivative, or its value some steps ahead."""
    return symbol(("jet", signal, order))


class Elimination:
    """A system on its way to a form without states. It reports what it finds to `equations`."""

    def __init__(self, system: System, equations: Equations) -> None:
        self._system, self._equations = system, equations
        self._ring = Ring(equations.deadline)
        self._ring.names = list(equations.unknowns)
        inputs = {name: _jet(name, 0) for name in system.inputs}
        self._rates = dict(
            zip(system.rates, substitute(system.rates.values(), inputs), strict=True)
        )
        outputs = substitute(system.outputs, inputs)
        self._open = [_jet(("y", i), 0) - output for i, output in enumerate(outputs)]
        self._solved: list[Any] = []  # the equations that each gave a state
        self._unused: list[Any] = []  # relations that are not the only one among their terms
        self._trajectory, self._true = system.trajectory(), list[dict[Name, Any]]()

    def run(self) -> None:
        """Solve for states while that is cheap, and use each relation that is free of them."""
        while True:
            polynomials = [self._ring.essence(ratio.above) for ratio in self._ratios(self._open)]
            kept = [(e, p) for e, p in zip(self._open, polynomials, strict=True) if self._states(p)]
            self._open = [equation for equation, _ in kept]
            for polynomial in sorted(polynomials, key=len):
                if polynomial and not self._states(polynomial):
                    self._compare_coefficients(polynomial)
            if (pivot := self._pivot([polynomial for _, polynomial in kept])) is None:
                return
            self._eliminate(*pivot)

    def links(self) -> list[Any]:
        """Expressions in the unknowns that vanish: the solved equations, at the start."""
        return next(self._over_time(self._solved, dict.fromkeys(self._system.rates, ZERO)))

    def remainder(self) -> Iterator[list[Any]]:
        """Batches of expressions that vanish: the equations that are left, order by order."""
        left = [*self._unused, *self._open]
        return self._over_time(left, self._rates) if left else iter(())

    def _over_time(self, formulas: Sequence[Any], rates: Mapping[Name, Any]) -> Iterator[list[Any]]:
        """The entries of formulas in the true signals, and in states that follow `rates`."""
        signals = [n for n in symbols_in([*formulas, *rates.values()]) if self._is_signal(n)]
        system = dataclasses.replace(
            self._system,
            inputs={name: np.empty(0) for name in signals if name not in rates},
            outputs=formulas,
            rates=rates,
            initial={name: self._system.initial[name] for name in rates},
        )
        return (batch for _, batch in system.trajectory(self._entry))

    def _entry(self, name: Any, k: int) -> Any:
        """A symbol that stands for a true Taylor coefficient, or value, of a state or a jet."""
        signal, order = (name, 0) if name in self._system.rates else name[1:]
        while len(self._true) <= k + order:
            states, outputs = next(self._trajectory)
            inputs = {u: free_input(u, len(self._true)) for u in self._system.inputs}
            self._true.append(states | inputs | {("y", i): y for i, y in enumerate(outputs)})
        factor = 1 if self._system.discrete else math.perm(k + order, order)
        value = residue(self._true[k + order][signal]) * factor % PRIME
        self._equations.truth["entry", name, k] = value
        return symbol(("entry", name, k)) if value else ZERO

    def _is_signal(self, name: Any) -> bool:
        return name in self._system.rates or name[0] == "jet"

    def _ratios(self, expressions: Sequence[Any]) -> list[Ratio]:
        """In the signals and the unknowns, but with what has been determined taken as known."""
        left = set(self._equations.unknowns) - self._equations.determined()
        converter = self._ring.converter(
            lambda name: None if name in left or self._is_signal(name) else symbol(name)
        )
        return converter.values(expressions)

    def _states(self, polynomial: Polynomial) -> list[int]:
        return [i for i in variables_in(polynomial) if self._ring.names[i] in self._rates]

    def _pivot(self, polynomials: list[Polynomial]) -> tuple[int, int, Polynomial] | None:
        """The equation and the state for the cheapest step, and that equation's polynomial."""
        choices = []
        for position, polynomial in enumerate(polynomials):
            for state in self._states(polynomial) if len(polynomial) <= _MOST_TERMS else ():
                parts = split(polynomial, [state])
                if max(parts) == variable(state):
                    slope = parts[max(parts)]
                    cost = len(self._states(slope)), len(slope) * len(polynomial)
                    choices.append((cost, position, state, slope))
        for _, position, state, slope in sorted(choices):
            entries = self._over_time([self._ring.expression(slope)], {})
            if any(
                map(
                    self._equations.is_nonzero,
                    itertools.islice(entries, len(self._system.rates) + 2),
                )
            ):
                return position, state, polynomials[position]
        return None

    def _eliminate(self, position: int, index: int, polynomial: Polynomial) -> None:
        state, parts = self._ring.names[index], split(polynomial, [index])
        slope, offset = (
            self._ring.expression(parts.get(term, {}), self._rates) for term in (variable(index), 0)
        )
        value = -offset / slope
        self._solved.append(slope * symbol(state) + offset)
        names: Any = symbols_in([value])
        following = {name: _jet(name[1], name[2] + 1) for name in names if name[0] == "jet"}
        advance = substitute if self._system.discrete else derivatives
        (ahead,) = advance([value], self._rates | following)
        self._open[position] = ahead - self._rates.pop(state)
        changed = substitute([*self._open, *self._rates.values()], {state: value})
        self._rates = dict(zip(self._rates, changed[len(self._open) :], strict=True))
        self._open = changed[: len(self._open)]

    def _compare_coefficients(self, relation: Polynomial) -> None:
        """If its terms have no other relation, the coefficients keep their true proportions."""
        names: list[Any] = self._ring.names
        parts = split(relation, range(len(self._equations.unknowns), len(names)))
        products = [
            [
                name[1:]
                for name, power in zip(names, exponents(term), strict=False)
                for _ in range(power)
            ]
            for term in parts
        ]
        if (
            len(parts) > _MOST_PRODUCTS
            or count_relations(self._system, products, self._ring.deadline) != 1
        ):
            self._unused.append(self._ring.expression(relation))
            return
        pairs = [(part, residue(self._ring.expression(part))) for part in parts.values()]
        unit, scale = min(pairs, key=lambda pair: (len(pair[0]), max(pair[0])))
        self._equations.exclude(self._ring.expression(unit))
        self._equations.require(
            combined((part, scale, 0), (unit, -true, 0)) for part, true in pairs
        )
        self._equations.solve()
