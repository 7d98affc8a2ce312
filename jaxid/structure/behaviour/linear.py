"""Linear dynamics, whose behaviour is a curve: the transfer functions, at any `s`."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.parameters import Layout
from jaxid.models.state_space import StateSpace
from jaxid.structure.algebra.evaluation import curvatures, derivatives, substitute
from jaxid.structure.algebra.expression import (
    ONE,
    ZERO,
    Unsupported,
    horner,
    scramble,
    symbol,
    symbols,
    symbols_in,
)
from jaxid.structure.algebra.interpreter import interpret
from jaxid.structure.behaviour.kinds import Curve, System
from jaxid.structure.behaviour.static import parameter_symbols

_MOST_PRODUCTS = 60_000
_NONE = np.empty(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transfer(Curve):
    """A linear system. Its `outputs` are these parts, and whatever else is known of it."""

    responses: Sequence[Any]  # for each output, to each input and then to the start
    delay: Any = ZERO
    spectra: Sequence[Any] = ()  # of the noise
    source: System | None = None
    discrete: bool = False

    def system(self) -> System | None:
        return self.source


def as_transfer(system: System) -> Transfer | None:
    """The transfer functions of a system, if it is linear and not too large."""
    names, n = [*system.rates, *system.inputs], len(system.rates)
    formulas, rest = [*system.rates.values(), *system.outputs], dict.fromkeys(names, ZERO)
    if any(curvatures(formulas, names)):
        return None
    try:
        columns = [substitute(derivatives(formulas, {name: ONE}), rest) for name in names]
        table = np.array([*columns, substitute(formulas, rest)], object).T
        s = symbol("s")
        resolvent = _Resolvent(table[:n, :n], table[n:, :n])
    except (ZeroDivisionError, Unsupported):
        return None
    table[:, -1] = table[:, -1] / (s - int(system.discrete))  # a constant term is a step
    table[:n, -1] += list(system.initial.values())
    responses = list((resolvent.at(s, table[:n, n:]) + table[n:, n:]).flat)
    return Transfer(
        unknowns=system.unknowns,
        inputs={"s": _NONE},
        outputs=responses,
        scope=system.scope,
        source=system,
        discrete=system.discrete,
        responses=responses,
    )


def read_channel(channel: Callable[[Any], Any], layout: Layout, values: np.ndarray) -> Transfer:
    """The behaviour of `channel(p)`: a numerator, a denominator, and a delay or None."""
    parameters, unknowns = parameter_symbols(layout, values)
    above, below, *given = interpret(
        lambda values: tuple(channel(layout.build(values))), parameters
    )
    s, delay = symbol("s"), given[0].item() if given else ZERO
    responses = [horner(list(above), s) / horner(list(below), s), ZERO]
    return Transfer(
        unknowns=unknowns,
        inputs={"s": _NONE},
        outputs=[*responses, delay],
        scope="The response to any input is known exactly, at all times.",
        responses=responses,
        delay=delay,
    )


def built(build: Callable[[Any], Any], p: Any) -> StateSpace:
    """The model that `build` gives."""
    model = build(p)
    if not isinstance(model, StateSpace):
        raise TypeError(
            "A model takes (p, x). A function of p alone must return a StateSpace, "
            f"not {type(model).__name__}."
        )
    if model.varying:
        raise ValueError(
            f"{', '.join(model.varying)} varies in time. Write this model with jaxid.discrete."
        )
    return model


def read_build(build: Callable[[Any], Any], layout: Layout, values: np.ndarray) -> Transfer:
    """The behaviour of `build(p)`: the mean of its output, and the spectrum of its noise."""
    example = built(build, layout.build(values))
    kinds, discrete = np.array(example.start[1]), example.dt is not None

    def matrices(values: Any) -> list[Any]:
        model = built(build, layout.build(values))
        mean = jnp.zeros(model.states) if model.m0 is None else model.m0
        return [*(getattr(model, name) for name in "ABCDQR"), mean, model.start[0]]

    parameters, unknowns = parameter_symbols(layout, values)
    A, B, C, D, Q, R, mean, P0 = interpret(matrices, parameters)
    start = np.where(kinds == "diffuse", symbols("start", mean.shape), mean)
    unknowns |= dict.fromkeys(sorted(symbols_in(start) - unknowns.keys()), 0.0)
    s, resolvent = symbol("s"), _Resolvent(A, C)
    means = np.column_stack([resolvent.at(s, B) + D, resolvent.at(s, start)])

    def spectrum(cov: np.ndarray, other: Any) -> np.ndarray:
        return resolvent.at(s, resolvent.at(other, cov).T)

    noise = [spectrum(Q, 1 / s) + R] if discrete else [spectrum(Q, -s), R]
    inputs = {"s": _NONE}
    if symbols_in(P0.flat):
        noise, inputs = [*noise, spectrum(P0, symbol("z"))], inputs | {"z": _NONE}
    spectra = [entry for part in noise for entry in part[np.triu_indices(len(C))]]
    poles = horner(resolvent.poles(Q), s)  # a spectrum cannot tell them from their mirror images
    return Transfer(
        unknowns=unknowns,
        inputs=inputs,
        outputs=[*means.flat, *spectra, poles],
        scope="The response to any input is known, and so is the spectrum of the noise.",
        discrete=discrete,
        responses=list(means.flat),
        spectra=spectra,
    )


def sampled_behaviour(build: Callable[[Any], Any], example: StateSpace) -> Callable[..., Any]:
    """A model for the numerical test: what `read_build` gives, at some frequencies."""
    n, discrete = example.states, example.dt is not None
    poles = np.abs(np.linalg.eigvals(example.A - discrete * np.eye(n)))
    poles = poles[poles > 1e-9 * poles.max()] if poles.any() else np.ones(1)
    highest = min(3.0, 3 * poles.max()) if discrete else 3 * poles.max()
    points = (0.1 + 1j) * np.geomspace(min(poles.min(), highest) / 3, highest, 4 * n + 4)

    def behaviour(p: Any, _: None) -> Any:
        model = built(build, p)

        def response(s: np.ndarray) -> Any:
            s = np.exp(s) if discrete else s
            return model.C @ jnp.linalg.inv(s[:, None, None] * np.eye(n) - model.A)

        H, mean = response(points), jnp.zeros(n) if model.m0 is None else model.m0
        spectrum = H @ model.Q @ response(-points).mT
        parts = [H @ model.B + model.D, H @ mean, spectrum + discrete * model.R]
        parts += [] if discrete else [model.R]
        parts += [H @ P0 @ H[::-1].mT] if xla.is_traced(P0 := model.start[0]) else []
        return jnp.concatenate([jnp.ravel(part) for part in parts])

    return behaviour


class _Resolvent:
    """C (sI - A)⁻¹ as polynomials in s, by Faddeev and LeVerrier's recurrence."""

    def __init__(self, A: np.ndarray, C: np.ndarray) -> None:
        n, entries = len(A), [(i, j) for i, j in np.ndindex(A.shape) if A[i, j]]
        if len(entries) * n**2 > _MOST_PRODUCTS:
            raise Unsupported("its size")
        adjugate = np.full((n, n), ZERO)
        self._above, self._below = list[np.ndarray](), [ONE]
        for k in range(1, n + 1):
            adjugate[range(n), range(n)] += np.full(n, self._below[-1])
            self._above.append(C @ adjugate)
            product = np.full((n, n), ZERO)
            for i, j in entries:
                product[i] += adjugate[j] * A[i, j]
            adjugate = product
            self._below.append(-np.trace(product) / k)

    def at(self, s: Any, B: np.ndarray) -> np.ndarray:
        """C (sI - A)⁻¹ B."""
        return horner([part @ B for part in self._above], s) * (1 / horner(self._below, s))

    def poles(self, B: np.ndarray) -> list[Any]:
        """The monic denominator of that, once common factors are cancelled."""
        shape = len(self._above[0]), B.shape[1]
        mixture = np.reshape([Fraction(1 + scramble(i) % 997) for i in np.ndindex(shape)], shape)
        common, rest = self._below, [np.sum(part @ B * mixture) for part in self._above]
        while rest := list(itertools.dropwhile(operator.not_, rest)):
            common, rest = rest, _divided(common, rest)[1]
        if len(common) == 1:
            return self._below
        return _divided(self._below, [entry / common[0] for entry in common])[0]


def _divided(dividend: Sequence[Any], divisor: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The quotient and remainder of polynomials whose highest power comes first."""
    quotient, rest = [], list(dividend)
    while len(rest) >= len(divisor):
        quotient.append(rest[0] / divisor[0])
        pairs = itertools.zip_longest(rest[1:], divisor[1:], fillvalue=ZERO)
        rest = [a - quotient[-1] * b for a, b in pairs]
    return quotient, rest
