"""Other real parameter sets that behave exactly as the true one does."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxid.structure.algebra.deadline import Deadline
from jaxid.structure.algebra.expression import Name, walk
from jaxid.structure.exact.local import Local
from jaxid.structure.exact.matching import Matching, Side, distinct

_STARTS = 48
_SCREENED = 4096  # rearrangements, of which those that come closest are further starts
_QUIET_ROUNDS = 3  # without news, after which the search ends. Twice as many if the count is known
_MOST_ROUNDS = 40
_MOST_LISTED = 24


class Formula(NamedTuple):
    """A new value in terms of the old ones: a sum with whole weights, or a product of powers."""

    numbers: dict[Any, int]  # the weights or powers, by name
    product: bool
    constant: int  # the sign of a product, or the multiple of π that is added to a sum

    def value(self, old: Mapping[Any, float]) -> float:
        """The new value."""
        if not self.product:
            return sum(k * old[name] for name, k in self.numbers.items()) + self.constant * math.pi
        with np.errstate(all="ignore"):
            return self.constant * math.prod(
                np.float64(old[n]) ** k for n, k in self.numbers.items()
            )

    def text(self, label: Callable[[Any], str]) -> str:
        """The formula as it would be typed."""
        terms = sorted(
            [(label(n), k) for n, k in self.numbers.items()], key=lambda term: term[1] < 0
        )
        if self.product:
            text = "".join(f"{'*/'[k < 0]}{n}{f'**{abs(k)}' * (abs(k) > 1)}" for n, k in terms)
            return "-" * (self.constant < 0) + (text[1:] if text[0] == "*" else "1" + text)
        terms += [("pi", self.constant)] * bool(self.constant)
        text = "".join(f" {'+-'[k < 0]} {f'{abs(k)}*' * (abs(k) > 1)}{n}" for n, k in terms)
        return text[3:] if text[1] == "+" else "-" + text[3:]


Symmetry = dict[Name, Formula | None]  # for each unknown that changes


def find_symmetries(
    local: Local, names: Sequence[Name], most: int | None, deadline: Deadline
) -> list[Symmetry]:
    """The ways to change `names` that keep the behaviour at the analysis's own random point."""
    side = Side.of(local.thorough(), len(local.observations), local.jacobian.point)
    matching, everything = Matching(side, names, side), list(local.behaviour.unknowns)
    old = np.array([float(side.point(name)) for name in everything])
    symmetries = []
    for solution in _others(matching, most, deadline):
        changes = zip(names, solution, matching.response(solution, everything), strict=True)
        symmetries.append(
            {
                name: _formula(everything, old, new, slopes)
                for name, new, slopes in changes
                if not math.isclose(side.point(name), new, rel_tol=1e-9)
            }
        )
    return sorted(symmetries, key=_complexity)


def images(
    local: Local, names: Sequence[Name], symmetries: Sequence[Symmetry], deadline: Deadline
) -> list[dict[Name, float]]:
    """The equivalents of the given values: by the formulas, and by a search where there is none."""
    given, found = dict(local.behaviour.unknowns), []
    for symmetry in symmetries:
        if all(symmetry.values()):
            new = given | {name: f.value(given) for name, f in symmetry.items() if f}
            found.append(np.array([new[name] for name in names]))
    if len(found) < len(symmetries):

        def point(name: Name) -> Any:
            return Fraction(given[name]) if name in given else local.jacobian.point(name)

        side = Side.of(local.thorough(), len(local.observations), point)
        with contextlib.suppress(ArithmeticError):
            found += _others(Matching(side, names, side), len(symmetries) + 1, deadline)
    kept = distinct(
        [p for p in found if np.isfinite(p).all()], [np.array([given[n] for n in names])]
    )
    return [given | dict(zip(names, values.tolist(), strict=True)) for values in kept]


def _others(matching: Matching, most: int | None, deadline: Deadline) -> Iterator[np.ndarray]:
    """Confirmed solutions but for the true one. There are at most `most`, with it."""
    found = [np.array([float(matching.own.point(name)) for name in matching.names])]
    if not matching.is_sharp(found[0]):
        return
    random, quiet = np.random.default_rng(0), 0
    rejected, moves = list[np.ndarray](), list[np.ndarray]()
    for _ in range(_MOST_ROUNDS):
        quiet += 1
        guesses = distinct(
            matching.search(_starts(matching, found, random), deadline), found + rejected
        )
        for guess in sorted(guesses, key=lambda guess: np.abs(guess).sum()):
            if deadline.passed or len(found) > _MOST_LISTED:
                return
            if not distinct([guess], found):
                continue
            if (solution := matching.confirmed(guess)) is None:
                rejected.append(guess)
            elif distinct([solution], found):
                moves += _rearrangement(found[0], solution)
                quiet, before = 0, len(found)
                found = _orbit([*found, solution], moves)
                yield from found[before:]
        if deadline.passed or len(found) == most or quiet == _QUIET_ROUNDS * (2 if most else 1):
            return


def _rearrangement(old: np.ndarray, new: np.ndarray) -> list[np.ndarray]:
    """The signed permutation matrix that takes one solution to another, if there is just one."""
    same = np.isclose(np.abs(new[:, None]), np.abs(old), rtol=1e-13, atol=0)
    return [same * np.sign(np.outer(new, old))] if (same.sum(1) == 1).all() else []


def _orbit(solutions: list[np.ndarray], moves: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The solutions, followed by those that the rearrangements make of them."""
    for solution in solutions:  # the list grows
        if len(solutions) <= _MOST_LISTED:
            solutions += distinct([move @ solution for move in moves], solutions)
    return solutions


def _starts(
    matching: Matching, found: Sequence[np.ndarray], random: np.random.Generator
) -> np.ndarray:
    """Solutions with entries swapped, negated and scaled, as most symmetries would have them."""
    starts, rows = np.array(found)[random.integers(len(found), size=_SCREENED)], range(_SCREENED)
    swaps = random.integers(5, size=_SCREENED)
    for turn in range(4):
        a, b = random.integers(starts.shape[1], size=(2, _SCREENED)) * (turn < swaps)
        starts[rows, a], starts[rows, b] = starts[rows, b], starts[rows, a]
    starts *= np.where(random.random(starts.shape) < random.choice([0, 0.4], (_SCREENED, 1)), -1, 1)
    if any(node.op in ("sin", "cos") for node in walk(matching.own.first)):
        starts += np.pi * random.choice(3, starts.shape, p=[0.8, 0.1, 0.1])
    fresh = np.unique(starts[(starts[:, None] != np.array(found)).any(-1).all(-1)], axis=0)
    spread = random.choice([0.01, 0.3, 1], (_STARTS, 1))
    scaled = starts[:_STARTS] * np.exp(spread * random.normal(size=starts[:_STARTS].shape))
    return np.vstack([matching.best(fresh, _STARTS // 3), scaled])


def _formula(
    names: Sequence[Name], old: np.ndarray, new: float, slopes: np.ndarray
) -> Formula | None:
    """The formula that the derivatives of a new value suggest, if it gives that value."""
    values = dict(zip(names, old, strict=True))
    for product in (False, True):
        numbers = np.rint(slopes * old / new if product else slopes)
        if numbers.any() and np.abs(numbers).max() < 10:
            terms = {name: int(k) for name, k in zip(names, numbers, strict=True) if k}
            bare = Formula(terms, product, int(product)).value(values)
            constant = np.sign(new / bare) if product else np.rint((new - bare) / math.pi)
            formula = Formula(terms, product, int(constant))
            if math.isclose(formula.value(values), new, rel_tol=1e-11):
                return formula
    return None


def _complexity(symmetry: Symmetry) -> tuple[int, ...]:
    known = [formula for formula in symmetry.values() if formula]
    turns = sum(abs(formula.constant) for formula in known if not formula.product)
    return len(symmetry) - len(known), turns, len(symmetry)
