"""The behaviour of a plain function `model(p, x)`."""

import contextlib

import numpy as np

from jaxid.base.parameters import Layout
from jaxid.structure.algebra.expression import Name, Unsupported, symbol, symbols
from jaxid.structure.algebra.interpreter import interpret
from jaxid.structure.algebra.primitives import as_expressions
from jaxid.structure.behaviour.kinds import Curve
from jaxid.structure.experiments import Pointwise, as_pointwise
from jaxid.structure.subject import Subject


def parameter_symbols(layout: Layout, values: np.ndarray) -> tuple[np.ndarray, dict[Name, float]]:
    """All the parameters as expressions, and the value of each unknown one by its name."""
    parameters = as_expressions(values)
    parameters[layout.free] = [symbol(("p", name)) for name in layout.names]
    return parameters, {("p", layout.all_names[i]): float(values[i]) for i in layout.free}


def read_function(subject: Subject) -> Curve:
    """The curve for any `x` if the model is pointwise, and else its values at the given one."""
    if form := as_pointwise(subject):
        with contextlib.suppress(Unsupported):  # a branch on x alone is settled by the given x
            return _at_any_x(form)
    return at_given_x(subject)


def at_given_x(subject: Subject) -> Curve:
    """The values of the model at the given `x`."""
    parameters, unknowns = parameter_symbols(subject.layout, subject.values)
    results = interpret(lambda values: subject.call(values, subject.arrays), parameters)
    outputs = [entry for result in results for entry in result.flat]
    scope = "The output is known exactly, at the given x."
    return Curve(unknowns=unknowns, inputs={}, outputs=outputs, scope=scope)


def _at_any_x(form: Pointwise) -> Curve:
    parameters, unknowns = parameter_symbols(form.subject.layout, form.subject.values)
    rows = [symbols(f"x{i}", table.shape[1:]) for i, table in form.tables.items()]
    inputs = {
        entry.label: column
        for row, table in zip(rows, form.tables.values(), strict=True)
        for entry, column in zip(row.flat, table.reshape(len(table), -1).T, strict=True)
    }
    results = interpret(form.one_sample, parameters, *rows)
    outputs = [entry for result in results for entry in result.flat]
    scope = "The output is known exactly, at any x."
    return Curve(unknowns=unknowns, inputs=inputs, outputs=outputs, scope=scope)
