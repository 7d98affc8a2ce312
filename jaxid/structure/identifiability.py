"""`identifiability`: which parameters exact data could determine."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxid.base import xla
from jaxid.base.parameters import Names, abridge
from jaxid.display.report import Report, Shown
from jaxid.structure.algebra.deadline import Deadline, read_time_limit
from jaxid.structure.algebra.expression import Name, Unsupported, symbol
from jaxid.structure.behaviour.reading import read_specimen
from jaxid.structure.exact.combinations import find_combinations
from jaxid.structure.exact.equivalents import find_symmetries, images
from jaxid.structure.exact.local import Local, analyse
from jaxid.structure.exact.uniqueness import decide
from jaxid.structure.numerical import numerical_test
from jaxid.structure.subject import Subject

_MEANINGS = {
    "global": "one value",
    "local": "several separate values",
    "at_least_local": "one value or several",
    "nonidentifiable": "a continuum of values",
}
_METHODS = {
    "exact": "exact arithmetic",
    "high_precision": "high-precision arithmetic",
    "numerical": "numerical, in floating point",
}
_MOST_SHOWN = 6


@dataclasses.dataclass(frozen=True, repr=False)
class Identifiability(Shown):
    """What exact data could determine.

    Attributes:
        verdict: For each name, "global", "local", "at_least_local" or "nonidentifiable".
        method: The arithmetic of the rank test: "exact", "high_precision" or "numerical".
        rank: How many independent combinations of the parameters are determined.
        fix: A smallest set of parameters that, once known, makes the others identifiable.
        symmetries: For each other solution that was found, the new value of each parameter that
            changes: a formula in the old ones, or None if there is no simple one.
        equivalents: The sets, in the shape of `p`, that those make of `p`.
    """

    verdict: dict[str, str]
    method: str
    rank: int
    fix: tuple[str, ...]
    _find_combinations: Callable[[], Sequence[str]]
    symmetries: tuple[dict[str, str | None], ...] = ()
    equivalents: tuple[Any, ...] = ()
    notes: tuple[str, ...] = ()

    @functools.cached_property
    def combinations(self) -> tuple[str, ...]:
        """Locally identifiable formulas in the parameters that are not, found on demand."""
        return tuple(self._find_combinations())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"combinations": self.combinations, "_find_combinations": None}

    @property
    def identifiable(self) -> dict[str, bool]:
        """For each name, whether it is at least locally identifiable."""
        return {name: word != "nonidentifiable" for name, word in self.verdict.items()}

    def _report(self) -> Report:
        """The verdicts, and what can be done about them."""
        lost = [name for name, good in self.identifiable.items() if not good]
        kind = "globally" if set(self.verdict.values()) == {"global"} else "at least locally"
        headline = (
            f"Not identifiable: {abridge(lost)}."
            if lost
            else f"Every parameter is {kind} identifiable."
        )
        table = [["parameter", "verdict", ""]]
        table += [[name, word, _MEANINGS[word]] for name, word in self.verdict.items()]
        facts = [("test", f"{_METHODS[self.method]}, rank {self.rank} of {len(self.verdict)}")]
        facts += [("identifiable", ", ".join(self.combinations))] * bool(self.combinations)
        facts += [("to fix", ", ".join(self.fix))] * bool(self.fix)
        for symmetry in self.symmetries[:_MOST_SHOWN]:
            changes = [f"{name} → {new or 'another value'}" for name, new in symmetry.items()]
            facts.append(("equivalent", ", ".join(changes)))
        if (more := len(self.symmetries) - _MOST_SHOWN) > 0:
            facts.append(("", f"and {more} more"))
        return Report(headline, table, facts, list(self.notes))


def identifiability(
    model: Any, p: Any, x: Any = None, *, fixed: Names = (), time_limit: float = 3.0
) -> Identifiability:
    """Tell for each parameter whether exact data could determine it.

    The verdicts hold for almost all values, and so do not depend on those in `p`. An input is taken
    to vary freely, and a dynamic model's output to be known at all times.

    Args:
        model: What `fit` takes, or a function of `p` that returns a `StateSpace`.
        p: Parameters in the form that the model takes. An unknown initial state belongs here.
        x: An `x` as `fit` would get it.
        fixed: Names that are known, with their values in `p`.
        time_limit: The seconds for the global test. What it leaves open is "at_least_local".

    >>> import jaxid
    >>> lag = lambda p, s: p["a"] * p["b"] / (s + p["c"] ** 2)
    >>> result = jaxid.identifiability(lag, {"a": 1.0, "b": 1.0, "c": 1.0}, [0.0, 1.0, 2.0])
    >>> result.verdict, result.combinations
    ({'a': 'nonidentifiable', 'b': 'nonidentifiable', 'c': 'local'}, ('a*b',))
    """
    seconds = read_time_limit(time_limit)
    with xla.precision():
        specimen = read_specimen(model, p, x, fixed)
        try:
            local = analyse(specimen.behaviour())
        except Unsupported as obstacle:
            return _numerical(specimen.subject, str(obstacle))
    return _exact(specimen.subject, local, seconds)


def _numerical(subject: Subject, obstacle: str) -> Identifiability:
    found = numerical_test(subject)
    verdict = {
        name: "nonidentifiable" if name in found.lost else "at_least_local"
        for name in subject.layout.names
    }
    note = (
        f"The exact test cannot handle this model, because of {obstacle}. The numerical test holds "
        "for parameters near the given ones."
    )
    return Identifiability(
        verdict,
        "numerical",
        found.rank,
        tuple(found.fix),
        lambda: found.combinations,
        notes=(note,),
    )


def _exact(subject: Subject, local: Local, seconds: float) -> Identifiability:
    layout, unknowns = subject.layout, list(local.behaviour.unknowns)
    parameters, hidden = unknowns[: len(layout.names)], unknowns[len(layout.names) :]
    lost = [name for name in parameters if not local.determines(symbol(name))]
    held = local.to_fix(parameters[::-1] + hidden)
    fix = [name for name in parameters if name in held]
    count = len(lost) - len(fix)

    deadline = Deadline(seconds)
    proof = decide(local, held, deadline.share(0.75))
    undecided = [n for n in parameters if n not in lost and n not in proof.unique]
    moving = [name for name in unknowns if name not in held and name not in proof.unique]
    symmetries = find_symmetries(local, moving, proof.solutions, deadline) if undecided else []
    several = {name for symmetry in symmetries for name in symmetry}

    def word(name: Name) -> str:
        if name in lost:
            return "nonidentifiable"
        if name in proof.unique:
            return "global"
        return "local" if proof.complete or name in several else "at_least_local"

    symmetries = [s for s in symmetries if s.keys() & set(undecided)]
    equivalents = [
        layout.build(subject.with_free([image[name] for name in parameters]))
        for image in images(local, moving, symmetries, deadline)
    ]
    notes = [local.behaviour.scope]
    if proof.complete and undecided:
        notes.append(f"There are {proof.solutions} solutions, if complex ones count.")
    return Identifiability(
        verdict={_label(name): word(name) for name in parameters},
        method="exact" if local.jacobian.digits is None else "high_precision",
        rank=len(parameters) - len(fix),
        fix=tuple(map(_label, fix)),
        _find_combinations=lambda: find_combinations(local, lost, count, _label) if count else (),
        symmetries=tuple(
            {_label(n): f and f.text(_label) for n, f in symmetry.items() if n in parameters}
            for symmetry in symmetries
        ),
        equivalents=tuple(equivalents),
        notes=tuple(notes),
    )


def _label(name: Any) -> str:
    return name[1] if name[0] == "p" else f"start[{name[1]}]"
