"""A user's function of a pytree, as a function from one vector to another."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.calling import Transform, call_afresh, call_program
from jaxid.base.parameters import Layout
from jaxid.base.program import Constants, Program, trace
from jaxid.base.reading import Reading, advice, first_reading
from jaxid.models.dynamic import as_state


def columns(layout: Layout, derivative: Any, shape: tuple[int, ...], name: str) -> Any:
    """A derivative of a result of this `shape`, with the parameters along one last axis.

    It may come so already, in the order of their names, or as a pytree in the form of `p`.
    """
    xp = xla.namespace(derivative)
    count, places = len(layout.names), layout.build(np.arange(len(layout.names)))
    named = isinstance(places, Mapping) and isinstance(derivative, Mapping)
    if named and (unknown := derivative.keys() - places.keys()):
        raise ValueError(f"{name} names {unknown.pop()!r}, which is not a parameter.")
    structure: Any = jax.tree.structure(places)
    whole = structure.num_nodes == 1 or hasattr(derivative, "shape")
    try:
        if whole or (type(derivative) is list and type(places) is not list):
            table = xp.asarray(derivative)
            if shape and table.shape == (count, math.prod(shape)) != table.shape[::-1]:
                raise ValueError("its parameters must be along the last axis")
            return table.reshape(*shape, count)
        leaves = zip(jax.tree.leaves(places), structure.flatten_up_to(derivative), strict=True)
        pairs = [(np.ravel(place), part) for place, part in leaves if hasattr(place, "dtype")]
        parts = [xp.asarray(part).reshape(*shape, len(place)) for place, part in pairs]
        order = np.argsort(np.concatenate([place for place, _ in pairs]))
        return xp.concatenate(parts, axis=-1)[..., order]
    except (TypeError, ValueError) as error:
        if isinstance(error, jax.errors.JAXTypeError):
            raise
        raise ValueError(
            f"{name} must have shape {(*shape, count)}, or the form of p: {error}"
        ) from None


class Flat:
    """`f` near `p`. It may be a JAX function, which is then compiled, or plain NumPy."""

    def __init__(self, f: Callable[[Any], Any], p: Any) -> None:
        if not callable(f):
            raise TypeError(f"f must be a function of p, not {type(f).__name__}.")
        self.f = f
        first_reading(functools.partial(self._read, p))

    def _read(self, p: Any, reading: Reading) -> None:
        self.layout, self.point = reading.point(p)
        self.xp = xla.namespace(self.point)
        self._program: tuple[Program, Constants] | None = None
        self._refusal: Exception | None = None
        if self.xp is jnp:
            return
        try:
            with xla.precision(), advice():
                program, constants, _ = trace(self.traced, self.point)
        except Exception as error:  # It is no JAX function, or else the plain call fails too.
            self._refusal = error
            self.plain(self.point)
        else:
            self._program = None if xla.is_traced(constants) else (program, constants)

    def traced(self, values: Array) -> Array:
        """The result as one array, for JAX to transform."""
        return _joined(jax.tree.leaves(as_state(self.f(self.layout.build(values)), "f")), jnp)

    def plain(self, values: np.ndarray) -> np.ndarray:
        """The result as one array, from a call with NumPy values."""
        with xla.precision(), np.errstate(all="ignore"):
            result = self.f(self.layout.build(values.copy()))
            if result is None:
                raise TypeError("f returned None. Is its `return` missing?")
            return _joined(jax.tree.leaves(result), np)

    def at(self, points: Any) -> Any:
        """The result at each row of `points`."""
        if self.xp is jnp:
            return jax.lax.map(self.traced, points)
        if self._program is None:
            return np.stack([self.plain(point) for point in points])
        return np.stack([call_program(*self._program, point)[0] for point in points])

    def transformed(self, transform: Transform) -> Any:
        """`transform(f)(p)`, for a JAX transform such as `jax.jacfwd`. It is compiled once."""
        if self._refusal:
            raise self._refusal
        if self._program is None:
            return call_afresh(transform(lambda values: [self.traced(values)]), self.point)[0]
        return call_program(*self._program, self.point, transform=transform)[0]


def _joined(parts: list[Any], xp: Any) -> Any:
    parts = [xp.asarray(part) for part in parts]
    whole = parts[0] if len(parts) == 1 else xp.concatenate([part.ravel() for part in parts])
    return whole if whole.dtype.kind in "fc" else whole.astype(float)
