"""`distinguishability`: whether exact data could tell two structures apart."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.display.report import Report, Shown
from jaxid.structure.algebra.deadline import Deadline, read_time_limit
from jaxid.structure.algebra.expression import ONE, Unsupported, constant
from jaxid.structure.behaviour.kinds import Behaviour, Curve, System
from jaxid.structure.behaviour.linear import Transfer
from jaxid.structure.behaviour.reading import Specimen, read_specimen
from jaxid.structure.behaviour.static import at_given_x
from jaxid.structure.exact.copying import Copying
from jaxid.structure.exact.local import analyse
from jaxid.structure.experiments import other_experiments
from jaxid.structure.numerical import accurate, numerical_test
from jaxid.structure.refit import exact_fit, is_exact
from jaxid.structure.subject import Subject

_POINTS = 3  # in the numerical test
_STARTS = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Distinguishability(Shown):
    """A verdict in each direction.

    `b_from_a` is about data that come from model a. It is "distinguishable" if, for almost all
    parameters of a, none of b give the same behaviour; "indistinguishable" if for almost all some
    do; "depends_on_values" if both cases occur; and otherwise "undecided".
    """

    b_from_a: str
    a_from_b: str
    reasons: tuple[str, str]
    method: str  # "exact" or "numerical"

    @property
    def verdict(self) -> dict[str, str]:
        """Both verdicts, by the names of the attributes."""
        return {"b_from_a": self.b_from_a, "a_from_b": self.a_from_b}

    def _report(self) -> Report:
        """The verdicts and their reasons."""
        labels = "b, if a is true", "a, if b is true"
        rows = zip(labels, self.verdict.values(), self.reasons, strict=True)
        facts = [(label, f"{word}: {reason}") for label, word, reason in rows]
        return Report("Could exact data rule a model out?", [], [*facts, ("test", self.method)], [])


def distinguishability(
    a: Any, pa: Any, b: Any, pb: Any, x: Any = None, *, time_limit: float = 5.0
) -> Distinguishability:
    """Tell whether exact data from one model could rule out the other, in each direction.

    The arguments are as for `identifiability`, and parameters range over the real numbers.

    >>> import jaxid
    >>> any_poles = lambda q, s: 1 / (s**2 + q[0] * s + q[1])
    >>> real_poles = lambda p, s: 1 / ((s + p[0]) * (s + p[1]))
    >>> jaxid.distinguishability(any_poles, [3, 2], real_poles, [1, 2], [0.0, 1.0, 2.0]).verdict
    {'b_from_a': 'depends_on_values', 'a_from_b': 'indistinguishable'}
    """
    seconds = read_time_limit(time_limit)
    with xla.precision():
        first, second = read_specimen(a, pa, x), read_specimen(b, pb, x)
        shapes = [side.subject.shape for side in (first, second) if side.build is None]
        if len({np.prod(shape) for shape in shapes}) > 1:
            raise ValueError(f"The models must return one shape, not {shapes[0]} and {shapes[1]}.")
        try:
            one, other = map(analyse, _aligned(first, second))
        except Unsupported:
            return _numerical(first, second)
    deadline = Deadline(seconds)
    forward = Copying(one, other, deadline.share(0.5)).answer()
    words, reasons = zip(forward, Copying(other, one, deadline).answer(), strict=True)
    return Distinguishability(words[0], words[1], reasons, "exact")


def _aligned(first: Specimen, second: Specimen) -> list[Behaviour]:
    """The two behaviours, in forms whose batches hold the same observations."""
    a, b = first.behaviour(), second.behaviour()
    if isinstance(a, Transfer) and isinstance(b, Transfer):
        if (len(a.responses), a.discrete) != (len(b.responses), b.discrete):
            raise ValueError(
                "The models must have the same inputs and outputs, and be both continuous or both "
                "discrete."
            )
        noise = min(len(a.spectra), len(b.spectra))
        return [
            dataclasses.replace(
                side,
                inputs={**a.inputs, **b.inputs},
                outputs=[*side.responses, side.delay, *side.spectra[:noise]],
            )
            for side in (a, b)
        ]
    if type(a) is type(b) is Curve:
        same = a.inputs.keys() == b.inputs.keys()
        return [a, b] if same else [at_given_x(first.subject), at_given_x(second.subject)]
    systems = [_as_system(a, b.system()), _as_system(b, a.system())]
    if len({(s.discrete, s.t0, frozenset(s.inputs)) for s in systems}) > 1:
        raise Unsupported("models of different kinds")
    return list(systems)


def _as_system(behaviour: Behaviour, other: System | None) -> System:
    """A dynamic model's equations, or those of a curve in time that starts when `other` does."""
    system = behaviour.system()
    if system is None or other is None or (type(behaviour) is Curve and len(system.inputs) != 1):
        raise Unsupported("models of different kinds")
    if type(behaviour) is not Curve:
        return system
    (time,) = system.inputs
    return dataclasses.replace(
        system, inputs={}, rates={time: ONE}, initial={time: constant(other.t0)}, t0=other.t0
    )


def _numerical(a: Specimen, b: Specimen) -> Distinguishability:
    """The verdicts near the given parameters."""
    subjects = [accurate(side.subject) for side in (a, b)]
    ranks = [numerical_test(subject).rank for subject in subjects]

    def answer(original: int, copier: int) -> tuple[str, str]:
        if ranks[original] > ranks[copier]:
            return "distinguishable", "it has too few degrees of freedom"
        if a.build or b.build:
            return "undecided", "the models have no common form"
        return _by_fitting(subjects[original], subjects[copier])

    words, reasons = zip(answer(0, 1), answer(1, 0), strict=True)
    return Distinguishability(words[0], words[1], reasons, "numerical")


def _by_fitting(first: Subject, second: Subject) -> tuple[str, str]:
    """Whether fits of the second model reproduce the first."""
    experiments, random = [first, *other_experiments(first)], np.random.default_rng(0)
    copies = [second.with_arrays(dict(enumerate(each.x.arrays))) for each in experiments]
    for _ in range(_POINTS):
        truth = first.nearby(random, 0.2)
        data = [each.linearise(truth)[0].reshape(second.shape) for each in experiments]
        starts = (second.nearby(random, 0.1 + 0.3 * turn) for turn in range(_STARTS))
        if not any(_reproduces(copies, data, start) for start in starts):
            return "undecided", "no fit reproduced the other model's output"
    return "indistinguishable", f"a fit reproduced the other's output at {_POINTS} nearby points"


def _reproduces(experiments: list[Subject], data: list[np.ndarray], values: Any) -> bool:
    """Whether fits to one experiment after another end at values that serve them all."""
    pairs = list(zip(experiments, data, strict=True))

    def serves(experiment: Subject, y: np.ndarray) -> bool:
        with np.errstate(invalid="ignore"):
            return is_exact(y - experiment.linearise(values)[0], y)

    for experiment, y in pairs:
        if not serves(experiment, y):
            with contextlib.suppress(ValueError):  # the model is not finite at the start
                values = exact_fit(experiment, y, values)
            if values is None:
                return False
    return all(serves(*pair) for pair in pairs)
