"""The behaviour of a model made by `ode` or `discrete`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.models.discrete import Discrete
from jaxid.models.dynamic import ravel
from jaxid.models.experiment import with_constants
from jaxid.models.ode import dose_table
from jaxid.structure.algebra.expression import (
    ONE,
    ZERO,
    Unsupported,
    constant,
    symbol,
    symbols,
    symbols_in,
)
from jaxid.structure.algebra.interpreter import interpret
from jaxid.structure.algebra.primitives import as_expressions
from jaxid.structure.behaviour.kinds import System
from jaxid.structure.behaviour.static import parameter_symbols
from jaxid.structure.subject import Subject


def read_dynamic(subject: Subject) -> System:
    """The equations, with the input free. So are doses, unless they are given at the start."""
    model, x = subject.model, subject.x.tree.build(subject.arrays)
    discrete = isinstance(model, Discrete)

    def start(values: Any) -> tuple[Any, Any]:
        p = with_constants(subject.layout.build(values), x.constants)
        return p, model.start(p)

    def equations(values: Any, t: Any, vector: Any, u: Any) -> list[Any]:
        p, first = start(values)
        initial, unravel = ravel(first)
        now = t, unravel(vector), None if x.u is None else u, p
        rates = model.law(*now)
        return [initial, ravel(rates)[0], *jax.tree.leaves(model.observe(*now))]

    shapes = jax.eval_shape(lambda values: start(values)[1], subject.values)
    if any(leaf.dtype.kind == "c" for leaf in jax.tree.leaves(shapes)):
        raise Unsupported("its complex state")
    states = symbols("state", (sum(leaf.size for leaf in jax.tree.leaves(shapes)),))
    given = np.empty((1, 0)) if x.u is None else x.u
    u, time = symbols("u", given.shape[1:]), np.array(symbol("t"))
    parameters, unknowns = parameter_symbols(subject.layout, subject.values)
    dtypes = float, int if discrete else float, float, float
    initial, rates, *outputs = interpret(equations, parameters, time, states, u, dtypes=dtypes)
    columns = given.reshape(len(given), -1).T
    inputs = {entry.label: column for entry, column in zip(u.flat, columns, strict=True)}

    t0 = 0.0 if discrete else float(model.timeline(x).starts[0])
    if x.doses is not None:
        empty = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes)
        amounts = np.asarray(dose_table(x.doses.amounts, empty))[1:]
        first = np.ravel(x.doses.times) == t0
        initial = initial + as_expressions(amounts[first].sum(0))
        for i, direction in enumerate(_directions(amounts[~first])):
            inputs["dose", i] = np.empty(0)
            rates = rates + as_expressions(direction) * symbol(("dose", i))

    names = [state.label for state in states]
    flows, starts = dict(zip(names, rates, strict=True)), dict(zip(names, initial, strict=True))
    measured = [entry for output in outputs for entry in output.flat]
    if "t" in symbols_in([*rates, *measured]):
        flows["t"], starts["t"] = ONE + (time[()] if discrete else ZERO), constant(t0)
    return System(
        unknowns=unknowns,
        inputs=inputs,
        outputs=measured,
        scope=f"The output is known exactly, at all times{', for any input' * bool(inputs)}.",
        rates=flows,
        initial=starts,
        discrete=discrete,
        t0=t0,
    )


def _directions(amounts: np.ndarray) -> list[np.ndarray]:
    """Doses that together span the others, each scaled to a largest entry of 1."""
    found: list[np.ndarray] = []
    for amount in amounts[amounts.any(1)]:
        unit = amount / amount[np.argmax(np.abs(amount))]
        if np.linalg.matrix_rank([*found, unit]) > len(found):
            found.append(unit)
    return found
