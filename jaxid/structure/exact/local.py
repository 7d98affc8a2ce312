"""The local test: the rank of the observations' Jacobian, at a random point, free of rounding."""

import contextlib
import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxid.structure.algebra.expression import Name, Node, Unsupported, symbol, walk
from jaxid.structure.algebra.numbers import Echelon, Jacobian
from jaxid.structure.behaviour.kinds import Behaviour, System

_ATTEMPTS = 12  # to find a point at which the model is real
_MOST_WORK = 4_000_000  # entries of gradients, in exact arithmetic


@dataclasses.dataclass(frozen=True)
class Sample:
    """A random rational point: near the given values, or else with every number of order 1."""

    behaviour: Behaviour
    seed: int
    near: bool = False

    def __call__(self, name: Any) -> Fraction:
        draw, given = random.Random(repr((self.seed, name))), 0.0
        if self.near and name[0] == "input":
            given = _pick(self.behaviour.inputs[name[1]], random.Random(repr((self.seed, name[2]))))
        elif self.near:
            given = self.behaviour.unknowns.get(name, 0.0)
        if given:
            value = given * (1 + draw.uniform(-0.2, 0.2) / (1 + self.seed % _ATTEMPTS) ** 2)
        else:  # later seeds try smaller numbers and both signs, for the sake of a narrow domain
            attempt = self.seed % _ATTEMPTS
            width = 2.0 if name[:2] == ("input", "s") else 0.8
            value = math.exp(draw.uniform(-width, width)) * (1, 0.2, 5)[attempt // 2 % 3]
            value *= draw.choice((1, -1)) if attempt >= 6 else 1
        return Fraction(f"{value:.14g}")


class Local(NamedTuple):
    """What the observations determine near a point."""

    behaviour: Behaviour
    jacobian: Jacobian
    span: Echelon  # of the observations' gradients
    observations: list[list[Any]]  # the batches that reach that span, and two more

    @property
    def rank(self) -> int:
        """How many independent combinations of the unknowns are determined."""
        return len(self.span)

    def thorough(self) -> Iterator[list[Any]]:
        """The observations, and the later batches in which a further term may show."""
        count = len(self.observations) + self.behaviour.latency
        return itertools.islice(self.behaviour.batches(), count)

    def determines(self, expression: Any) -> bool:
        """Whether a function of the unknowns is locally identifiable."""
        return self.jacobian.rows([expression])[0] in self.span

    def kernel(self) -> list[list[Any]]:
        """The directions in which the unknowns can move without effect."""
        return self.span.kernel(self.jacobian.values([Fraction(1)])[0], len(self.jacobian.unknowns))

    def to_fix(self, order: Sequence[Name]) -> list[Name]:
        """A smallest set of unknowns that leaves the rest identifiable, preferring earlier ones."""
        kernel, chosen = self.kernel(), Echelon()
        place = list(self.jacobian.unknowns).index
        return [name for name in order if chosen.add([row[place(name)] for row in kernel])]

    def elsewhere(self, turn: int) -> "Local | None":
        """The same analysis at another random point, a different one for each `turn`."""
        old, observations = self.jacobian, list(itertools.chain(*self.observations))
        here: Any = old.point
        for seed in range(turn * _ATTEMPTS, (turn + 1) * _ATTEMPTS):
            jacobian = Jacobian(old.unknowns, dataclasses.replace(here, seed=seed), old.digits)
            with contextlib.suppress(ArithmeticError):
                span = Echelon()
                for observation in observations:
                    if len(span) < self.rank:
                        span.add(jacobian.rows([observation])[0])
                if len(span) == self.rank:
                    return self._replace(jacobian=jacobian, span=span)
        return None


def analyse(behaviour: Behaviour) -> Local:
    """Find the rank. A point can only fall short of it, so the best of the points tried counts."""
    exact = behaviour.rational and "inexact" not in behaviour.operations
    found: list[Local] = []
    for near in (False, True):
        found += itertools.islice(_at_points(behaviour, near, exact), 1)
        if found and (exact or found[-1].rank == len(behaviour.unknowns)):
            break
    if not found:
        raise Unsupported("a point at which it is not smooth, or not real")
    return max(found, key=lambda local: local.rank)


def _at_points(behaviour: Behaviour, near: bool, exact: bool) -> Iterator[Local]:
    """The analysis at each of some points that lie in the model's domain."""
    digits = None if exact else _digits(behaviour, near)
    for seed in range(_ATTEMPTS):
        try:
            yield _explore(behaviour, Sample(behaviour, seed, near), digits)
        except ArithmeticError:
            continue


def _explore(behaviour: Behaviour, point: Sample, digits: int | None) -> Local:
    """Take in batches until more would add nothing.

    From a general point, one batch that adds nothing shows that none will. From a special start,
    such as rest, the rank may pause. It cannot pass the rank for a start moved by known amounts.
    """
    most = len(behaviour.unknowns)
    if not isinstance(behaviour, System) or behaviour.starts_anywhere:
        return _gather(behaviour, point, digits, 1, most)
    states = len(behaviour.rates)
    local = _gather(behaviour, point, digits, states + 1, most)
    if local.rank == most:
        return local
    moved = {
        name: start + symbol(("offset", name)) / 1000 for name, start in behaviour.initial.items()
    }
    ceiling = _gather(
        dataclasses.replace(behaviour, initial=moved), point, digits, states + 1, most
    )
    if local.rank >= ceiling.rank:
        return local
    return _gather(behaviour, point, digits, behaviour.latency + most, ceiling.rank)


def _gather(
    behaviour: Behaviour, point: Sample, digits: int | None, patience: int, most: int
) -> Local:
    jacobian, span = Jacobian(list(behaviour.unknowns), point, digits), Echelon()
    batches, taken, needed = behaviour.batches(), [], 0
    for batch in batches:
        taken.append(batch)
        if jacobian.work(batch) > _MOST_WORK:
            raise Unsupported("its size")
        for observation in batch:
            if len(span) < most and span.add(jacobian.rows([observation])[0]):
                needed = len(taken)
        if len(span) == most or len(taken) - needed >= patience:
            break
    taken += itertools.islice(batches, max(needed + 2 - len(taken), 0))
    return Local(behaviour, jacobian, span, taken[: needed + 2])


def _digits(behaviour: Behaviour, near: bool) -> int:
    """Enough for the slowest part of a system to show beside the fastest, in the last batch."""
    nodes = walk(behaviour.expressions)
    numbers = [a for node in nodes for a in node.args if type(a) is not Node]
    numbers += [node.label for node in nodes if node.op == "inexact"]
    numbers += behaviour.unknowns.values() if near else ()
    sizes = [0.0, *(_log10(abs(number)) for number in numbers if number)]
    return min(60 + int((max(sizes) - min(sizes) + 1) * len(behaviour.unknowns)), 1000)


@functools.lru_cache(maxsize=1024)
def _log10(number: Any) -> float:
    above, below = number.as_integer_ratio()
    return math.log10(above) - math.log10(below)


def _pick(column: np.ndarray, draw: random.Random) -> float:
    """One value of an input, or a small one in place of 0."""
    known = np.abs(column[np.isfinite(column)])
    if not known.any():
        return 0.0
    value = column[draw.randrange(len(column))]
    return float(value if value and np.isfinite(value) else known.max() / 20)
