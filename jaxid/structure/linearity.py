"""`linearity`: whether a model is linear in its parameters, and in its input."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.base.parameters import Names, abridge, as_names
from jaxid.display.report import Report, Shown
from jaxid.structure.algebra.evaluation import curvatures, derivatives
from jaxid.structure.algebra.expression import ONE, Name, Unsupported, symbol, symbols_in
from jaxid.structure.behaviour.kinds import Curve, System
from jaxid.structure.behaviour.linear import Transfer
from jaxid.structure.behaviour.reading import read_specimen
from jaxid.structure.exact.local import Local, analyse
from jaxid.structure.numerical import accurate
from jaxid.structure.subject import INPUT, Subject

_TOLERANCE = 1e-8  # of a second difference in the numerical test, relative to the outputs
_SIZES = (0.1, 1, 3, 3, 10, 10, 30, 100, 1000)  # of its random moves, relative to the values
_WORDS = {True: "yes", False: "no", None: "cannot be decided"}


@dataclasses.dataclass(frozen=True, repr=False)
class Linearity(Shown):
    """Whether superposition holds, apart from a known term.

    Attributes:
        in_parameters: If so, `linear_fit` finds the estimate directly.
        in_input: None if the model has no input, or if it uses measured outputs.
        logs: If the logarithm of a curve is linear in the parameters, those that enter it by
            their own logarithm; else None. A fit in logs gives a start, but not the estimate.
        method: "exact" or "numerical".
    """

    in_parameters: bool
    in_input: bool | None
    logs: tuple[str, ...] | None
    method: str

    def _report(self) -> Report:
        """The answers."""
        facts = [("in the parameters", _WORDS[self.in_parameters])]
        facts += [("in the input", _WORDS[self.in_input]), ("test", self.method)]
        notes = []
        if self.logs is not None:
            given = f", with the logarithm of {abridge(self.logs)}" * bool(self.logs)
            notes.append(f"The output's logarithm is linear in the parameters{given}.")
        return Report("Is the model linear?", [], facts, notes)


def linearity(
    model: Any, p: Any, x: Any = None, *, input: Names = (), measured: Names = (), fixed: Names = ()
) -> Linearity:
    """Tell whether the output is linear in the parameters, and whether it is in the input.

    Args:
        input: The parts of `x` that are the input, such as "x[1]" or "x.u". By default that is a
            dynamic model's `u`, or all of a plain function's `x`.
        measured: The parts of `x` that are measured outputs. How they depend on the input is not
            in the model, so linearity in the input then cannot be affirmed.
        fixed: Names of parameters that are known.

    >>> import jaxid
    >>> result = jaxid.linearity(lambda p, u: p * u**2, 1.0, [1.0, 2.0, 3.0])
    >>> result.in_parameters, result.in_input
    (True, False)
    """
    with xla.precision():
        specimen = read_specimen(model, p, x, fixed)
        subject = specimen.subject
        observed, inputs = _parts(subject, measured, "measured"), _parts(subject, input, "input")
        if not inputs:
            named = subject.arrays_named(INPUT if subject.is_dynamic else "x")
            inputs = [i for i in named if subject.arrays[i].dtype.kind == "f" and i not in observed]
        try:
            result = _exact(analyse(specimen.behaviour()), inputs)
        except Unsupported:
            result = _numerical(accurate(subject), inputs)
    in_input = result.in_input if inputs or specimen.build else None
    return dataclasses.replace(result, in_input=None if observed and in_input else in_input)


def _parts(subject: Subject, names: Names, option: str) -> list[int]:
    for name in as_names(names):
        if not subject.arrays_named(name):
            paths = abridge(subject.x.tree.paths("x"))
            raise ValueError(f"{option} names {name!r}, which is not in x. It holds {paths}.")
    return subject.arrays_named(names)


def _exact(local: Local, arrays: list[int]) -> Linearity:
    behaviour = local.behaviour
    parameters: list[Any] = [name for name in behaviour.unknowns if name[0] == "p"]

    def holds(second: Callable[[list[Any]], Iterable[Any]]) -> bool:
        batches = local.thorough() if isinstance(behaviour, System) else local.observations[:1]
        return not any(any(local.jacobian.values(list(second(batch)))) for batch in batches)

    def in_input(batch: list[Any]) -> list[Any]:
        choices: Any = [name for name in symbols_in(batch) if name[0] == "input"]
        if type(behaviour) is Curve:
            choices = [name for name in choices if name[1][0] in {f"x{i}" for i in arrays}]
        return curvatures(batch, choices)

    if (
        arrays
        and type(behaviour) is Curve
        and not {f"x{i}" for i in arrays} <= {n[0] for n in behaviour.inputs}
    ):
        raise Unsupported("an input that is held as it was given")
    in_parameters = holds(lambda batch: curvatures(batch, parameters))
    if isinstance(behaviour, Transfer) and symbols_in([behaviour.delay]):
        in_parameters = False
    logs = None if in_parameters or type(behaviour) is not Curve else _logs(local, parameters)
    return Linearity(
        in_parameters, isinstance(behaviour, Transfer) or holds(in_input), logs, "exact"
    )


def _logs(local: Local, parameters: list[Any]) -> tuple[str, ...] | None:
    """The parameters to take the logarithm of, if that makes the output's logarithm linear."""
    outputs = [output for output in local.observations[0] if output]
    slopes = {}
    for name in parameters:
        pairs = zip(derivatives(outputs, {name: ONE}), outputs, strict=True)
        slopes[name] = [slope / output for slope, output in pairs]
    logged = [n for n in parameters if any(local.jacobian.values(derivatives(slopes[n], {n: ONE})))]
    scaled = [s * (symbol(n) if n in logged else ONE) for n in parameters for s in slopes[n]]
    direction: dict[Name, Any] = {n: symbol(("direction", n)) for n in parameters}
    linear = not any(local.jacobian.values(derivatives(scaled, direction)))
    return tuple(name[1] for name in logged) if linear else None


def _numerical(subject: Subject, arrays: list[int]) -> Linearity:
    random = np.random.default_rng(0)
    values = subject.nearby(random, 0.05)

    def moved(array: np.ndarray, size: float) -> np.ndarray:
        return array + size * (np.abs(array).max() or 1) * random.normal(size=array.shape)

    def superposes(output: Callable[..., np.ndarray], *given: np.ndarray) -> bool:
        for size in _SIZES:
            a, b = ([moved(array, size) for array in given] for _ in range(2))
            one, other = output(*a), output(*b)
            middle = output(*((u + v) / 2 for u, v in zip(a, b, strict=True)))
            with np.errstate(invalid="ignore"):
                bend, scale = np.abs(one + other - 2 * middle), np.abs(one) + np.abs(other)
            if np.any(bend > _TOLERANCE * np.max(scale, 0, where=np.isfinite(scale), initial=0)):
                return False
        return True

    def driven(*inputs: np.ndarray) -> np.ndarray:
        return subject.with_arrays(dict(zip(arrays, inputs, strict=True))).linearise(values)[0]

    free = values[subject.layout.free]
    in_parameters = superposes(lambda *each: subject.output(np.array(each)), *free)
    in_input = not arrays or superposes(driven, *(subject.arrays[i] for i in arrays))
    return Linearity(in_parameters, in_input, None, "numerical")
