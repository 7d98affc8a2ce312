"""Identifiable combinations of parameters that are not identifiable alone.

Candidates come from the coefficients of a rational curve, and from a search among products, sums
and quadratic forms. Each is kept only if the rank test shows it to be identifiable.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from jaxid.structure.algebra.deadline import Abandoned, Deadline
from jaxid.structure.algebra.expression import ONE, Name, power, symbol, total
from jaxid.structure.algebra.numbers import Echelon, Residue
from jaxid.structure.algebra.polynomials import Polynomial, Ring, exponents, monic, split
from jaxid.structure.behaviour.kinds import Curve
from jaxid.structure.exact.local import Local

_SECONDS = 1.5
_MOST_TERMS = 16
_MOST_FEATURES = 40


def find_combinations(
    local: Local, lost: Sequence[Name], count: int, label: Callable[[Any], str]
) -> list[str]:
    """Up to `count` independent combinations of the parameters in `lost`, the simplest first."""
    import sympy

    variables = {name: sympy.Symbol(label(name)) for name in local.behaviour.unknowns}
    names = {variable: name for name, variable in variables.items()}
    hidden = {variables[name] for name in variables if name[0] != "p"}
    tangled = [variables[name] for name in lost]
    settled = [symbol(name) for name in variables if name not in lost]

    def independent(candidates: list[Any]) -> list[Any]:
        span = Echelon(local.jacobian.rows(settled))
        usable = [c for c in dict.fromkeys(candidates) if not c.free_symbols & hidden]
        pairs = [(c, _as_expression(c, names)) for c in sorted(usable, key=sympy.count_ops)]
        return [
            c for c, e in pairs if local.determines(e) and span.add(local.jacobian.rows([e])[0])
        ]

    candidates, deadline = list[Any](), Deadline(_SECONDS)
    with contextlib.suppress(Abandoned):
        kernels = _Kernels(local, lost, deadline)
        candidates += kernels.products(tangled)
        candidates += kernels.sums(tangled, tangled)
        if len(independent(candidates)) < count:
            for coefficient in _coefficients(local, variables, deadline):
                candidates += _parts(coefficient, tangled)
        if len(independent(candidates)) < count:
            pairs = itertools.combinations_with_replacement(tangled, 2)
            ratios = itertools.permutations(tangled, 2)
            features = [*tangled, *(a * b for a, b in pairs), *(a / b for a, b in ratios)]
            candidates += kernels.sums(features[:_MOST_FEATURES], tangled)
    return [str(combination) for combination in independent(candidates)]


class _Kernels:
    """The directions without effect, at as many random points as are needed."""

    def __init__(self, local: Local, lost: Sequence[Name], deadline: Deadline) -> None:
        self._lost, self._deadline, self._found = lost, deadline, [local]

    def products(self, variables: Sequence[Any]) -> list[Any]:
        """Products of powers that no such direction changes."""

        def slopes(local: Local) -> list[list[Any]]:
            nodes = [symbol(name) for name in self._lost]
            pairs = zip(local.jacobian.rows(nodes), local.jacobian.values(nodes), strict=True)
            return [[entry / value for entry in row] for row, value in pairs]

        products = []
        for powers in self._constant(slopes, len(variables)):
            scale = math.lcm(*(k.denominator for k in powers))
            products.append(
                math.prod(v ** int(k * scale) for v, k in zip(variables, powers, strict=True))
            )
        return products

    def sums(self, features: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Weighted sums of `features` that no such direction changes."""
        names = dict(zip(variables, self._lost, strict=True))
        nodes = [_as_expression(feature, names) for feature in features]
        return [
            sum(feature * weight for feature, weight in zip(features, weights, strict=True))
            for weights in self._constant(lambda local: local.jacobian.rows(nodes), len(nodes))
        ]

    def _constant(
        self, slopes: Callable[[Local], list[list[Any]]], count: int
    ) -> Iterator[list[Fraction]]:
        """The rational combinations of some functions that are constant along the directions."""
        span = Echelon(leftmost=True)
        for local in self._points():
            gradients = slopes(local)
            rows = [[_dot(gradient, way) for gradient in gradients] for way in local.kernel()]
            if not sum(map(span.add, rows)) or len(span) == count:
                break
        for weights in span.kernel(self._found[0].jacobian.values([ONE])[0], count):
            plain = [weight.fraction() for weight in weights]
            if None not in plain:
                sign = 1 if next(filter(None, plain)) > 0 else -1
                yield [sign * weight for weight in plain]

    def _points(self) -> Iterator[Local]:
        first = self._found[0]
        yield from self._found[:]
        while True:
            self._deadline.check()
            local = first.elsewhere(len(self._found))
            if local is None:
                raise Abandoned
            self._found.append(local)
            yield local


def _coefficients(local: Local, variables: dict[Name, Any], deadline: Deadline) -> Iterator[Any]:
    """Those of a rational curve, as ratios to the simplest one above or below the line."""
    curve = local.behaviour
    if not (isinstance(curve, Curve) and curve.rational):
        return
    ring = Ring(deadline)
    inputs = [ring.index(name) for name in curve.inputs]
    for ratio in ring.converter(lambda _: None).values(curve.outputs):
        above, below = (list(split(p, inputs).values()) for p in (ratio.above, ratio.denominator()))
        for parts in (above, below, above + below):
            short = [_as_sympy(monic(p), ring, variables) for p in parts if len(p) <= _MOST_TERMS]
            short = sorted(filter(None, short), key=lambda part: part.count_ops())
            yield from (part / short[0] for part in short[1:])
            deadline.check()


def _parts(coefficient: Any, tangled: Sequence[Any]) -> Iterator[Any]:
    """A coefficient and its factors, without the terms and factors that are identifiable anyway."""
    import sympy

    factored = sympy.factor(coefficient).as_independent(*tangled, as_Add=False)[1]
    for part in (factored, *(factor.as_base_exp()[0] for factor in sympy.Mul.make_args(factored))):
        terms = sympy.expand(part).as_independent(*tangled, as_Add=True)[1]
        for form in (part, terms, sympy.factor(terms).as_independent(*tangled, as_Add=False)[1]):
            if form.has(*tangled):
                yield -form if form.could_extract_minus_sign() else form


def _as_sympy(polynomial: Polynomial, ring: Ring, variables: dict[Name, Any]) -> Any:
    """A polynomial with rational coefficients, or None if they are too long to recover."""
    import sympy

    terms = []
    for term, value in polynomial.items():
        if (weight := Residue(value).fraction()) is None:
            return None
        powers = zip(ring.names, exponents(term), strict=False)
        terms.append(sympy.Mul(weight, *(variables[name] ** k for name, k in powers if k)))
    return sympy.Add(*terms)


def _as_expression(formula: Any, names: dict[Any, Name]) -> Any:
    if formula.is_Symbol:
        return symbol(names[formula])
    if formula.is_Rational:
        return Fraction(formula.p, formula.q)
    parts = [_as_expression(part, names) for part in formula.args]
    return power(*parts) if formula.is_Pow else total(parts) if formula.is_Add else math.prod(parts)


def _dot(a: Sequence[Any], b: Sequence[Any]) -> Any:
    return sum(x * y for x, y in zip(a, b, strict=True))
