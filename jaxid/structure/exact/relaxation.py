"""Rational stand-ins for observations that hold exponentials, logarithms and the like.

The value of each function becomes an unknown of its own. That admits more solutions than there are,
so what is unique even then is unique.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from jaxid.structure.algebra.deadline import Abandoned, Deadline
from jaxid.structure.algebra.evaluation import Arithmetic, Evaluation
from jaxid.structure.algebra.expression import (
    FUNCTIONS,
    Name,
    Node,
    residue,
    scramble,
    symbols_in,
    walk,
)
from jaxid.structure.algebra.numbers import Echelon, Jacobian, Modular, Residue
from jaxid.structure.behaviour.kinds import Behaviour, Curve, System
from jaxid.structure.exact.local import Local

_MOST_FUNCTIONS = 16


class Relaxation(Arithmetic):
    """Rewrites expressions at one random point, at which every square root must exist."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.truth: dict[Name, int] = {}
        self.functions: dict[tuple[str, int], tuple[Any, Any]] = {}  # each argument and value
        self.rewritten = Evaluation(self, self.symbol).values

    def call(self, name: str, value: Any) -> Any:
        key = name, residue(value)
        if key not in self.functions:
            if len(self.functions) == _MOST_FUNCTIONS:
                raise Abandoned
            if name == "sqrt":
                result = Node(name, (value,), Modular().call(name, Residue(key[1])).value)
            else:
                result = self.symbol(("function", *key))
            self.functions[key] = value, result
        return self.functions[key][1]

    @property
    def unknowns(self) -> list[Name]:
        """The names that stand for the functions."""
        return [value.label for _, value in self.functions.values() if value.op == "symbol"]

    def symbol(self, name: Name) -> Node:
        """A variable, with its value at this point."""
        return Node("symbol", (), self.truth.setdefault(name, scramble((self.seed, name))), name)


def relaxed(
    behaviours: Sequence[Behaviour], deadline: Deadline
) -> list[tuple[Relaxation, Iterator[list[Any]]]]:
    """For each behaviour, a relaxation that has met all its functions, and its batches.

    The inputs have the same values in all of them.
    """
    forms: Sequence[Any] = behaviours
    if not all(map(_has_constant_functions, behaviours)):  # or each batch would bring new ones
        forms = [behaviour.system() for behaviour in behaviours]
    if not all(forms):
        raise Abandoned
    sources = [form.batches() for form in forms]
    # A function shows once its term reaches the output, and its derivative's one batch later.
    flows = [form for form in forms if isinstance(form, System) and not form.discrete]
    count = 3 + max((len(form.rates) for form in flows), default=0)
    firsts = [list(itertools.islice(source, count)) for source in sources]
    for seed in range(2**_MOST_FUNCTIONS):
        deadline.check()
        with contextlib.suppress(ArithmeticError):
            found: list[tuple[Relaxation, Iterator[list[Any]]]] = []
            for first, source in zip(firsts, sources, strict=True):
                relaxation = Relaxation(seed)
                start = [relaxation.rewritten(batch) for batch in first]
                found.append(
                    (relaxation, itertools.chain(start, map(relaxation.rewritten, source)))
                )
            return found
    raise Abandoned


def _has_constant_functions(behaviour: Behaviour) -> bool:
    """Whether this is a curve that is rational in its inputs."""
    arguments = [node.args[0] for node in walk(behaviour.outputs) if node.op in FUNCTIONS]
    free = isinstance(behaviour, Curve) and bool(behaviour.inputs)
    return free and not symbols_in(arguments) & behaviour.inputs.keys()


def relaxed_rank(
    behaviour: Behaviour, relaxation: Relaxation, batches: Iterator[list[Any]], deadline: Deadline
) -> Local:
    """The local analysis of a relaxed behaviour."""
    unknowns = [*behaviour.unknowns, *relaxation.unknowns]
    jacobian = Jacobian(unknowns, lambda name: Fraction(relaxation.truth[name]), None)
    span, taken, needed = Echelon(), list[list[Any]](), 0
    patience = 1 + len(getattr(behaviour.system(), "rates", ()))
    while len(taken) - needed < patience and (len(span) < len(unknowns) or len(taken) == needed):
        deadline.check()
        batch = next(batches)
        if len(unknowns) < len(behaviour.unknowns) + len(relaxation.unknowns):
            break  # a difference equation meets new functions at every step
        taken.append(batch)
        if sum(map(span.add, jacobian.rows(batch))):
            needed = len(taken)
    return Local(behaviour, jacobian, span, taken[: needed + 2])
