"""The polynomial equations that parameters must satisfy to behave as the true ones do.

The true values are the residues that the expressions carry, which are as good as random.
"""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

from jaxid.structure.algebra.deadline import Deadline
from jaxid.structure.algebra.evaluation import Evaluation
from jaxid.structure.algebra.expression import Name, Node, scramble, symbol
from jaxid.structure.algebra.groebner import Ideal
from jaxid.structure.algebra.numbers import Modular, Residue
from jaxid.structure.algebra.polynomials import Polynomial, Ratio, Ring, combined, split, variable
from jaxid.structure.behaviour.kinds import Curve


class Equations(Ring):
    """Equations in some unknowns, and what has been deduced from them.

    Args:
        truth: The residue of each symbol that does not have its usual one.
        general: Whether only solutions as general as the true one count, so that no unknown is 0.
    """

    def __init__(
        self,
        unknowns: Iterable[Name],
        deadline: Deadline,
        truth: dict[Name, int] | None = None,
        general: bool = True,
    ) -> None:
        super().__init__(deadline)
        self.unknowns, self.truth = list(unknowns), {} if truth is None else truth
        indices = [self.index(name) for name in self.unknowns]
        self.ideal = Ideal(indices if general else ())
        self._pending: list[Polynomial] = []
        self._roots: list[Ratio] = []
        self._ratios = self.converter(self._known)

    def call(self, name: str, value: Ratio) -> Ratio:
        """A square root, as a further unknown."""
        for i, other in enumerate(self._roots):
            if not (other - value).above:
                return self.variable(("root", i))
        root = self.variable(("root", len(self._roots)))
        self._roots.append(value)
        self._pending.append((root * root - value).above)
        return root

    def product(self, a: Polynomial, b: Polynomial) -> Polynomial:
        """The product, simplified by all that has been deduced. That keeps new equations short."""
        return self.ideal.remainder(super().product(a, b), self.deadline)

    def require(self, polynomials: Iterable[Polynomial]) -> None:
        """Note that these polynomials, in this ring's variables, vanish."""
        self._pending += polynomials

    def match(self, expressions: Sequence[Any], targets: Sequence[Any] | None = None) -> None:
        """Note that the expressions have the true values of `targets`, by default their own."""
        for ratio, target in zip(
            self._ratios.values(expressions), targets or expressions, strict=True
        ):
            self._pending.append((ratio - self.number(target)).above)

    def exclude(self, expression: Any) -> None:
        """Note that an expression is not 0."""
        self._ratios.values([expression])[0].inverse()

    def is_nonzero(self, expressions: Sequence[Any]) -> bool:
        """Whether any of the expressions has a true value other than 0."""
        return any(Evaluation(Modular(), lambda n: Residue(int(self._true(n)))).values(expressions))

    def match_curve(self, curve: Curve, target: Curve) -> None:
        """Note that a rational curve is the same function of its inputs as the true `target`."""
        ring = Ring(self.deadline)
        ring.names = list(self.names)
        inputs = [ring.index(name) for name in curve.inputs]

        def known(name: Name) -> Node | None:
            return None if name in curve.inputs else symbol(name)

        free = ring.converter(lambda name: None if name in self.unknowns else known(name))
        fixed = ring.converter(known)
        for output, goal in zip(curve.outputs, target.outputs, strict=True):
            (mine,), (true,) = free.values([output]), fixed.values([goal])
            left = ring.product(mine.above, true.denominator())
            right = ring.product(true.above, mine.denominator())
            self._pending += split(combined((left, 1, 0), (right, -1, 0)), inputs).values()
        for factor in ring.factors:
            parts = split(factor, inputs)
            if all(map(any, parts.values())):  # no coefficient is a constant
                mixed = combined(*[(part, scramble(term), 0) for term, part in parts.items()])
                Ratio(self, mixed, {}).inverse()

    def solve(self, strict: bool = False) -> None:
        """Draw the consequences of what has been noted, with no denominator 0.

        To forbid 0 takes a further variable. For a denominator that is itself one variable, it is
        far cheaper to do so last, with `strict`.
        """
        for i, factor in enumerate(self.factors):
            if ("inverse", i) not in self.names and (strict or len(factor) > 1):
                inverse = variable(self.index(("inverse", i)))
                self._pending.append(combined((factor, 1, inverse), ({0: 1}, -1, 0)))
        pending, self._pending = self._pending, []
        self.ideal.extend(pending, self.deadline)

    def finish(self) -> None:
        """Solve, and then rule out every zero denominator."""
        self.solve()
        self.solve(strict=True)

    def determined(self) -> set[Name]:
        """The unknowns that have been shown to have only their true value."""
        if self.ideal.contradictory:
            return set()
        return {name for i, name in enumerate(self.unknowns) if self.ideal.determines(i)}

    def determines(self, expression: Any) -> bool:
        """Whether an expression has been shown to have only its true value."""
        difference = self._ratios.values([expression])[0] - self.number(expression)
        return not self.ideal.remainder(difference.above, self.deadline)

    def solutions(self) -> int | None:
        """How many complex solutions there are, or None if they are not finitely many."""
        return self.ideal.solutions(len(self.names))

    def _known(self, name: Name) -> Any:
        return None if name in self.unknowns else self._true(name)

    def _true(self, name: Name) -> Fraction:
        return Fraction(self.truth[name] if name in self.truth else scramble(name))
