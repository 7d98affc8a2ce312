"""Buchberger's algorithm, in a form that can be stopped and still tells what it has found."""

import heapq
import itertools
from collections.abc import Iterable

from jaxid.structure.algebra.deadline import Deadline
from jaxid.structure.algebra.expression import PRIME
from jaxid.structure.algebra.polynomials import (
    Polynomial,
    combined,
    content,
    divides,
    exponents,
    lcm,
    monic,
    monomial_of,
    subtract,
    variable,
    variables_in,
)

_MOST_SOLUTIONS = 5000


class Ideal:
    """All that follows from some polynomial equations.

    Args:
        nonzero: Variables that cannot be 0, and so may be divided out of an equation.
    """

    def __init__(self, nonzero: Iterable[int] = ()) -> None:
        self._nonzero = set(nonzero)
        self._found: list[tuple[int, Polynomial]] = []  # each with its leading monomial
        self._basis: list[int] = []  # positions in `_found`
        self._queue: list[tuple[int, int, tuple[int, int] | Polynomial]] = []  # smallest first
        self._divisors: dict[int, int | None] = {}
        self._tickets = itertools.count()

    @property
    def contradictory(self) -> bool:
        """Whether the equations have been shown to have no solution."""
        return any(not self._found[i][0] for i in self._basis)

    def extend(self, equations: Iterable[Polynomial], deadline: Deadline) -> None:
        """Add equations, and complete the Gröbner basis."""
        for equation in filter(None, equations):
            equation = self._stripped(equation)
            heapq.heappush(self._queue, (max(equation), next(self._tickets), equation))
        while self._queue:
            common, _, item = heapq.heappop(self._queue)
            if isinstance(item, tuple):
                (lead_a, a), (lead_b, b) = (self._found[i] for i in item)
                item = combined((a, 1, common - lead_a), (b, -1, common - lead_b))
            while (item := self.remainder(item, deadline)) and (
                (stripped := self._stripped(item)) is not item
            ):
                item = stripped
            if item:
                self._admit(monic(item), deadline)

    def remainder(self, polynomial: Polynomial, deadline: Deadline) -> Polynomial:
        """The simplest polynomial that the basis shows to be equal to this one."""
        rest, result = dict(polynomial), {}
        waiting = sorted(-term for term in rest)
        while waiting:
            term = -heapq.heappop(waiting)
            if value := rest[term] % PRIME:
                if (divisor := self._divisor(term)) is None:
                    result[term] = value
                else:
                    deadline.check()
                    lead, other = self._found[divisor]
                    subtract(rest, waiting, other, value, term - lead)
        return result

    def determines(self, index: int) -> bool:
        """Whether a variable has been shown to have the same value in every solution."""
        return not any(self.remainder({variable(index): 1}, Deadline(float("inf"))))

    def solutions(self, count: int) -> int | None:
        """The number of complex solutions in `count` variables, or None if it is not finite."""
        leads = [self._found[i][0] for i in self._basis]
        if self.contradictory:
            return 0
        if len({tuple(used) for lead in leads if len(used := variables_in([lead])) == 1}) < count:
            return None
        standard, waiting = {0}, [0]
        while waiting and len(standard) < _MOST_SOLUTIONS:
            last = waiting.pop()
            for term in (last + variable(i) for i in range(count)):
                if term not in standard and self._divisor(term) is None:
                    standard.add(term)
                    waiting.append(term)
        return None if waiting else len(standard)

    def _divisor(self, term: int) -> int | None:
        if term not in self._divisors:
            found = (i for i in self._basis if divides(self._found[i][0], term))
            self._divisors[term] = next(found, None)
        return self._divisors[term]

    def _stripped(self, polynomial: Polynomial) -> Polynomial:
        powers = enumerate(exponents(content(polynomial)))
        common = monomial_of(power * (i in self._nonzero) for i, power in powers)
        return combined((polynomial, 1, -common)) if common else polynomial

    def _admit(self, polynomial: Polynomial, deadline: Deadline) -> None:
        """Add to the basis, with the pairs that Gebauer and Möller's criteria do not rule out."""
        deadline.check()
        lead, new = max(polynomial), len(self._found)
        leads = [other for other, _ in self._found]

        def implied(common: int, pair: tuple[int, int]) -> bool:
            return divides(lead, common) and all(lcm(leads[i], lead) != common for i in pair)

        self._queue = [
            e for e in self._queue if not (isinstance(e[2], tuple) and implied(e[0], e[2]))
        ]
        heapq.heapify(self._queue)
        pairs = [(common := lcm(leads[i], lead), common != leads[i] + lead, i) for i in self._basis]
        kept: list[int] = []
        for common, overlaps, i in sorted(pairs):
            if not any(divides(other, common) for other in kept):
                kept.append(common)
                if overlaps:
                    heapq.heappush(self._queue, (common, next(self._tickets), (i, new)))
        self._found.append((lead, polynomial))
        self._basis = [i for i in self._basis if not divides(lead, leads[i])] + [new]
        self._basis.sort(key=lambda i: len(self._found[i][1]))
        self._divisors.clear()
        for i in self._basis:
            if i != new and lead in self._found[i][1]:  # keep the tails short
                other = self._found[i][1]
                self._found[i] = leads[i], combined((other, 1, 0), (polynomial, -other[lead], 0))
