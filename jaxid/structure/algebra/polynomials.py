"""Polynomials and their ratios, modulo the prime.

SymPy's algorithms cannot be stopped once they run. These look at a deadline as they go, and are
faster, because a monomial is one integer: multiplying two is an addition, and comparing two is the
graded reverse lexicographic order.
"""

import heapq
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any

from jaxid.structure.algebra.deadline import Abandoned, Deadline
from jaxid.structure.algebra.evaluation import Arithmetic, Evaluation
from jaxid.structure.algebra.expression import PRIME, ZERO, Field, Name, Node, residue, symbol

Polynomial = dict[int, int]  # from monomials to coefficients

_VARIABLES = 80  # a byte each. The highest bit of each byte stays clear, to catch a borrow
_TOP = 8 * _VARIABLES  # the total degree lies above the exponents, which are subtracted from it
_EXPONENTS = (1 << _TOP) - 1
_GUARDS = int.from_bytes(b"\x80" * _VARIABLES)
_MOST_TERMS = 200_000


def exponents(monomial: int) -> bytes:
    """The power of each variable."""
    return (-monomial & _EXPONENTS).to_bytes(_VARIABLES, "little")


def degree(monomial: int) -> int:
    """The sum of the powers."""
    return -(-monomial >> _TOP)


def monomial_of(powers: Iterable[int]) -> int:
    """The monomial with these powers."""
    powers = bytes(powers)
    return (sum(powers) << _TOP) - int.from_bytes(powers, "little")


def variable(index: int) -> int:
    """The monomial of one variable."""
    return (1 << _TOP) - (1 << 8 * index)


def divides(divisor: int, monomial: int) -> bool:
    """Whether no power in `divisor` exceeds that in `monomial`."""
    return not (divisor - monomial) & _GUARDS


def lcm(a: int, b: int) -> int:
    """The least common multiple of two monomials."""
    a, b = -a & _EXPONENTS, -b & _EXPONENTS
    from_a = ((((a | _GUARDS) - b) & _GUARDS) >> 7) * 0xFF
    return monomial_of((a & from_a | b & ~from_a).to_bytes(_VARIABLES, "little"))


def content(polynomial: Polynomial) -> int:
    """The greatest monomial that divides every term."""
    common = min(polynomial)
    for term in polynomial:
        if common and not divides(common, term):
            common += term - lcm(common, term)
    return common


def combined(*parts: tuple[Polynomial, int, int]) -> Polynomial:
    """The sum of polynomials, each times a number and a monomial."""
    result: Polynomial = {}
    for polynomial, factor, shift in parts:
        for term, value in polynomial.items():
            result[term + shift] = result.get(term + shift, 0) + factor * value
    return {term: rest for term, value in result.items() if (rest := value % PRIME)}


def monic(polynomial: Polynomial) -> Polynomial:
    """The multiple whose leading coefficient is 1."""
    return combined((polynomial, pow(polynomial[max(polynomial)], -1, PRIME), 0))


def split(polynomial: Polynomial, indices: Iterable[int]) -> dict[int, Polynomial]:
    """The coefficient, in the other variables, of each monomial in these."""
    mask = sum(0xFF << 8 * index for index in indices)
    parts, outers = dict[int, Polynomial](), dict[int, int]()
    for term, value in polynomial.items():
        if (key := -term & mask) not in outers:
            outers[key] = monomial_of(key.to_bytes(_VARIABLES, "little"))
        parts.setdefault(outers[key], {})[term - outers[key]] = value
    return parts


def variables_in(polynomial: Iterable[int]) -> list[int]:
    """The variables that occur."""
    present = 0
    for term in polynomial:
        present |= -term & _EXPONENTS
    return [i for i, power in enumerate(present.to_bytes(_VARIABLES, "little")) if power]


class Ring(Arithmetic):
    """Ratios of polynomials in named variables, as an arithmetic for expressions."""

    def __init__(self, deadline: Deadline) -> None:
        self.deadline = deadline
        self.names: list[Name] = []
        self.factors: list[Polynomial] = []  # of denominators. A ratio refers to them by position

    def index(self, name: Name) -> int:
        """The position of a variable, which is added if it is new."""
        if name not in self.names:
            if len(self.names) == _VARIABLES:
                raise Abandoned
            self.names.append(name)
        return self.names.index(name)

    def converter(self, known: Callable[[Name], Any]) -> Evaluation:
        """Turns expressions to ratios. A symbol is a variable if `known` gives None for it."""

        def point(name: Name) -> Ratio:
            value = known(name)
            return self.variable(name) if value is None else self.number(value)

        return Evaluation(self, point)

    def variable(self, name: Name) -> "Ratio":
        """A variable as a ratio."""
        return Ratio(self, {variable(self.index(name)): 1}, {})

    def number(self, value: Any) -> "Ratio":
        return Ratio(self, {0: residue(value)} if residue(value) else {}, {})

    def inexact(self, node: Node) -> "Ratio":
        return self.number(node)

    def expression(self, polynomial: Polynomial, outermost: Iterable[Name] = ()) -> Any:
        """A polynomial in Horner's form, nested so that the names in `outermost` occur seldom."""
        present, first = variables_in(polynomial), list(outermost)
        if not present:
            return Fraction(polynomial.get(0, 0))
        index = max(present, key=lambda i: (self.names[i] in first, i))
        parts, result, base = split(polynomial, [index]), ZERO, symbol(self.names[index])
        for power in range(degree(max(parts)), -1, -1):
            result = result * base + self.expression(parts.get(power * variable(index), {}), first)
        return result

    def product(self, a: Polynomial, b: Polynomial) -> Polynomial:
        """The product of two polynomials."""
        if not a or not b:
            return {}
        if len(a) * len(b) > _MOST_TERMS or degree(max(a) + max(b)) > 100:
            raise Abandoned
        self.deadline.check()
        a, b = sorted((a, b), key=len)
        return combined(*[(b, value, term) for term, value in a.items()])

    def quotient(self, dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
        """The quotient by a monic polynomial, if nothing remains."""
        lead = max(divisor)
        if not (divides(lead, max(dividend)) and divides(min(divisor), min(dividend))):
            return None
        rest, result = dict(dividend), {}
        waiting = sorted(-term for term in rest)
        while waiting:
            term = -heapq.heappop(waiting)
            if value := rest[term] % PRIME:
                if not divides(lead, term):
                    return None
                self.deadline.check()
                result[term - lead] = value
                subtract(rest, waiting, divisor, value, term - lead)
        return result

    def factored(self, polynomial: Polynomial) -> dict[int, int]:
        """A monic polynomial as powers of `factors`, to which whatever is new is added."""
        common = content(polynomial)
        fresh = [{variable(i): 1} for i in variables_in([common])]
        self.factors += [factor for factor in fresh if factor not in self.factors]
        polynomial, powers = self._divided(polynomial)
        if max(polynomial):
            powers[len(self.factors)] = 1
            self.factors.append(polynomial)
        return powers

    def essence(self, polynomial: Polynomial) -> Polynomial:
        """A polynomial without the `factors`, which as denominators cannot be what makes it 0."""
        return self._divided(polynomial)[0] if polynomial else polynomial

    def _divided(self, polynomial: Polynomial) -> tuple[Polynomial, dict[int, int]]:
        powers: dict[int, int] = {}
        for i, factor in enumerate(self.factors):
            while (rest := self.quotient(polynomial, factor)) is not None:
                polynomial, powers[i] = rest, powers.get(i, 0) + 1
        return polynomial, powers


def subtract(
    rest: Polynomial, waiting: list[int], polynomial: Polynomial, factor: int, shift: int
) -> None:
    """One step of a division. `waiting` is a heap of the negated monomials that are yet to do."""
    for term, value in polynomial.items():
        term += shift
        if term in rest:
            rest[term] -= factor * value
        else:
            rest[term] = -factor * value
            heapq.heappush(waiting, -term)


class Ratio(Field):
    """A polynomial over powers of its ring's factors. Trial division stands in for a GCD."""

    __slots__ = ("above", "below", "ring")

    def __init__(self, ring: Ring, above: Polynomial, below: dict[int, int]) -> None:
        self.ring, self.above, self.below = ring, above, below if above else {}

    def __add__(self, other: Any) -> "Ratio":
        other = self._coerced(other)
        below = {i: max(self.below.get(i, 0), power) for i, power in other.below.items()}
        below = self.below | below
        above = combined((self._over(below), 1, 0), (other._over(below), 1, 0))
        shared = [i for i in self.below if self.below[i] == other.below.get(i)]
        return Ratio(self.ring, self._cancelled(above, below, shared), below)

    def __mul__(self, other: Any) -> "Ratio":
        other = self._coerced(other)
        below = {i: self.below.get(i, 0) + power for i, power in other.below.items()}
        below = self.below | below
        first = self._cancelled(self.above, below, other.below.keys() - self.below.keys())
        second = self._cancelled(other.above, below, self.below.keys() - other.below.keys())
        return Ratio(self.ring, self.ring.product(first, second), below)

    def inverse(self) -> "Ratio":
        """One over the ratio."""
        if not self.above:
            raise ZeroDivisionError
        scale = pow(self.above[max(self.above)], -1, PRIME)
        above = combined((self.denominator(), scale, 0))
        return Ratio(self.ring, above, self.ring.factored(monic(self.above)))

    def denominator(self) -> Polynomial:
        """The product of the factors below."""
        return self.ring.number(1)._over(self.below)

    def _coerced(self, other: Any) -> "Ratio":
        return other if type(other) is Ratio else self.ring.number(other)

    def _over(self, below: dict[int, int]) -> Polynomial:
        """The numerator for a larger denominator."""
        above = self.above
        for i, power in below.items():
            for _ in range(power - self.below.get(i, 0)):
                above = self.ring.product(above, self.ring.factors[i])
        return above

    def _cancelled(
        self, above: Polynomial, below: dict[int, int], tried: Iterable[int]
    ) -> Polynomial:
        """`above`, without the factors that it shares with `below`, which loses them too."""
        for i in tried:
            while (
                above and i in below and (rest := self.ring.quotient(above, self.ring.factors[i]))
            ):
                above, below[i] = rest, below[i] - 1
                if not below[i]:
                    del below[i]
        return above
