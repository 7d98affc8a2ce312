"""Whether one structure can copy the behaviour of another, for almost all its parameters."""

import contextlib
import dataclasses
import itertools
import math
import random
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxid.structure.algebra.deadline import Abandoned, Deadline
from jaxid.structure.algebra.expression import FUNCTIONS, Name, walk
from jaxid.structure.behaviour.kinds import Curve
from jaxid.structure.exact.equations import Equations
from jaxid.structure.exact.local import Local
from jaxid.structure.exact.matching import Matching, Side, distinct
from jaxid.structure.exact.relaxation import relaxed, relaxed_rank

_POINTS = 16  # half with every parameter positive, and half with any signs
_FAR_POINTS = 16  # with values of other magnitudes
_ROUNDS = 4
_STARTS = 32
_GUESSES = 4  # of a round, that are tried at high precision


class Copy(NamedTuple):
    """The original's parameters, those of a copy, and the derivatives of the latter."""

    truth: np.ndarray
    values: np.ndarray
    slopes: np.ndarray

    def moved(self, truth: np.ndarray) -> list[np.ndarray]:
        """The copy of another original, were each of its values a sum, or a product of powers."""
        with np.errstate(all="ignore"):
            powers = np.rint(self.slopes * self.truth / self.values[:, None])
            products = self.values * np.prod((truth / self.truth) ** powers, axis=1)
        sums = self.values + self.slopes @ (truth - self.truth)
        return [sums, np.where(np.isfinite(products), products, sums)]


@dataclasses.dataclass
class Copying:
    """Can `copier` behave as `original` does? Their batches must correspond."""

    original: Local
    copier: Local
    deadline: Deadline

    def __post_init__(self) -> None:
        models = self.original, self.copier
        first = max(len(model.observations) for model in models)
        count = first + max(sum(1 for _ in model.thorough()) for model in models)
        self._batches = [list(itertools.islice(m.behaviour.batches(), count)) for m in models]
        self._target, self._own = (
            Side.of(batches, first, self.original.jacobian.point) for batches in self._batches
        )
        nodes = walk(entry for batches in self._batches for batch in batches for entry in batch)
        self._operations = {node.op for node in nodes}
        self._names = list(self.copier.behaviour.unknowns)
        self._random = np.random.default_rng(0)
        self._known: Copy | None = None

    def answer(self) -> tuple[str, str]:
        """The verdict, and the reason for it."""
        if self.original.rank > self.copier.rank:
            return "distinguishable", "it has too few degrees of freedom"
        first = self._matching(0)
        matched = first is not None and self._copies(first)
        count = None
        with contextlib.suppress(Abandoned, ArithmeticError):
            count = self._solutions(matched)
        if count == 0 and not matched and not self._is_rounding(first):
            return "distinguishable", "the equations for a copy have no solution"
        if count and count % 2:
            return "indistinguishable", "the equations for a copy always have a real solution"
        return self._by_sampling(count)

    def _solutions(self, matched: bool) -> int | None:
        """The number of complex solutions at a general point. With functions, only 0 is known."""
        original, copier = self.original.behaviour, self.copier.behaviour
        deadline = self.deadline.share(0.2 if matched else 0.6)
        if not self._operations & FUNCTIONS.keys():
            equations = Equations(self._names, deadline, general=False)
            if isinstance(copier, Curve) and isinstance(original, Curve):
                equations.match_curve(copier, original)
            else:
                for targets, batch in zip(*self._batches, strict=True):
                    equations.match(batch, targets)
                    equations.solve()
                    if equations.ideal.contradictory:
                        break
            equations.finish()
            return equations.solutions()
        if matched:
            return None
        (first, targets), (second, batches) = relaxed([original, copier], deadline)
        targets, again = itertools.tee(targets)
        functions = len(first.functions) + len(second.functions)
        if relaxed_rank(original, first, again, deadline).rank != self.original.rank:
            return None  # the relaxed original can do more than the true one
        equations = Equations(
            [*self._names, *second.unknowns], deadline, second.truth, general=False
        )
        most = len(equations.unknowns) + 3
        pairs = zip(itertools.islice(batches, most), targets, strict=False)
        equations.match(*(list(itertools.chain(*side)) for side in zip(*pairs, strict=True)))
        if len(first.functions) + len(second.functions) > functions:
            return None
        equations.finish()
        return 0 if equations.ideal.contradictory else None

    def _by_sampling(self, count: int | None) -> tuple[str, str]:
        outcomes: dict[int, bool | None] = {}
        for seed in range(_POINTS + _FAR_POINTS * bool(count)):
            if (matching := self._matching(seed)) is None:
                continue
            if self._copies(matching):
                outcomes[seed] = True
            elif self._only_complex(matching, count):
                outcomes[seed] = False
            elif seed < _POINTS:  # a search from afar may fail, which shows nothing
                outcomes[seed] = None
            if {True, False} <= set(outcomes.values()):
                return (
                    "depends_on_values",
                    "a copy exists for some values, and for others is complex",
                )
            if self.deadline.passed:
                return "undecided", "the time ran out"
        copies = sum(map(bool, outcomes.values()))
        if copies == len(outcomes) >= _POINTS // 4:
            return "indistinguishable", f"an exact copy was found at each of {copies} random points"
        return "undecided", f"a copy was found at {copies} of {len(outcomes)} random points"

    def _matching(self, seed: int) -> Matching | None:
        """The equations at a random point, unless that lies outside the original's domain."""
        base, unknowns = self.original.jacobian.point, self.original.behaviour.unknowns

        def origin(name: Name) -> Any:
            if not seed or name not in unknowns:
                return base(name)
            draw = random.Random(repr((seed, name)))
            sign = draw.choice((1, -1)) if seed >= _POINTS // 2 else 1
            far = draw.choice((1, -1)) * draw.uniform(4, 12) * (seed >= _POINTS)
            return base(name) * Fraction(sign * math.exp(draw.gauss(0, 0.8) + far))

        try:
            return Matching(self._own, self._names, self._target._replace(point=origin))
        except ArithmeticError:
            return None

    def _truth(self, matching: Matching) -> np.ndarray:
        return np.array([float(matching.target.point(n)) for n in self.original.behaviour.unknowns])

    def _starts(self, matching: Matching) -> np.ndarray:
        """Random points: of the copier's own size, or with 0, 1 and values of the original."""
        shape, random = (_STARTS, len(self._names)), self._random
        own = np.array([float(self.copier.jacobian.point(name)) for name in self._names])
        signs = np.where(random.random(shape) < random.choice([0, 0.4], (_STARTS, 1)), -1, 1)
        borrowed = random.choice([0.01, 1, *self._truth(matching)], (32 * _STARTS, shape[1]))
        if self._known is not None:
            like = random.choice(2, borrowed.shape).choose(self._known.moved(self._truth(matching)))
            borrowed = np.where(random.random(borrowed.shape) < 0.8, like, borrowed)
        borrowed *= np.exp(0.01 * random.normal(size=borrowed.shape))
        return np.vstack(
            [own * signs * np.exp(random.normal(size=shape)), matching.best(borrowed, _STARTS)]
        )

    def _guesses(self, matching: Matching) -> Iterator[np.ndarray]:
        for _ in range(_ROUNDS):
            found = matching.search(self._starts(matching), self.deadline, enough=_GUESSES)
            yield from distinct(found)[:_GUESSES]

    def _copies(self, matching: Matching) -> bool:
        for guess in self._guesses(matching):
            if (solution := matching.confirmed(guess)) is not None:
                if self._known is None:
                    slopes = matching.response(solution, list(self.original.behaviour.unknowns))
                    self._known = Copy(self._truth(matching), solution, slopes)
                return True
        return False

    def _is_rounding(self, matching: Matching | None) -> bool:
        """Whether a copy might fail only by the rounding of the models' constants."""
        return (
            "inexact" in self._operations
            and matching is not None
            and any(True for _ in self._guesses(matching))
        )

    def _only_complex(self, matching: Matching, count: int | None) -> bool:
        """Whether all the `count` solutions have been found, and none is real."""
        found: list[np.ndarray] = []
        for _ in range(_ROUNDS if count else 0):
            starts = self._starts(matching)
            starts = starts * np.exp(1j * self._random.normal(size=starts.shape))
            found = distinct(found + matching.search(starts, self.deadline))
            if len(found) == count:
                return all(self._is_complex(matching, point) for point in found)
        return False

    def _is_complex(self, matching: Matching, point: np.ndarray) -> bool:
        """Whether the imaginary parts matter. Those of a value near 0 may be large beside it."""
        return not np.abs(matching.linearise(point.real[None])[0]).max() < 1e-4
