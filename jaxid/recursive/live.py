"""Stepping a recursion from Python, one sample at a time.

Each array that enters or leaves compiled code costs as much as a small filter's arithmetic. So
the state is one vector. It goes in joined to the system and the sample, and comes out joined to
the results.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.arrays import as_finite, as_real, frozen
from jaxid.base.packing import Packing
from jaxid.base.xla import FLOAT64
from jaxid.filters import kalman
from jaxid.filters.kalman import Sample
from jaxid.recursive.reading import check_not_infinite
from jaxid.recursive.results import Filtered

Advance = Callable[[Any, Any, Sample], tuple[Any, Any]]  # (system, state, sample) to state, report

_BUNDLED = 1024  # entries in an array, up to which copying it costs less than passing it
_NOTHING = np.empty(0)


class Stepper:
    """One step of a recursion. Its states are vectors, and the first is `start`."""

    start: Any

    def __init__(self, advance: Advance, system: Any, state: Any, sample: Sample) -> None:
        traced = any(isinstance(leaf, Array) for leaf in jax.tree.leaves((system, state)))
        parts = system, state, sample
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, parts) if traced else parts)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        self._arguments, self._system = (advance, *parts), system
        self._shapes = [(name, sample[name].shape) for name in sorted(sample)]
        self._placed: Any = None
        if traced:
            self._plan = _Plan(advance, structure, shapes)
            self.start = self._plan.states.pack(state)
        else:
            self.start = np.concatenate(jax.tree.leaves(state), axis=None, dtype=np.float64)
            frozen(self.start)
            with xla.precision(), jax.core.eval_context():
                self._plan = _plan(advance, structure, shapes)
                self._numbers, *large = self._plan.bundle(system)
                self._placed = jax.device_put(large, jax.devices("cpu")[0])

    def __call__(self, state: Any, sample: Sample) -> tuple[Any, Any]:
        """The next state and the report. A value in `sample` may be None if it has no entries."""
        plan, given, traced = self._plan, [state], self._placed is None
        if getattr(state, "shape", None) != self.start.shape:
            raise TypeError("state must come from init() or from step() of a filter like this.")
        plain = type(state) is np.ndarray
        for name, shape in self._shapes:
            value = sample[name]
            if type(value) is not np.ndarray or value.shape != shape or value.dtype != FLOAT64:
                value = _read(value, name, shape)
                plain = plain and type(value) is np.ndarray
            given.append(value)
        if traced or (not plain and xla.is_traced(given)):
            vector = jnp.concatenate([jnp.ravel(part) for part in given])
            return plan.advance(jax.tree.map(jnp.asarray, self._system), vector)[:2]
        with jax.enable_x64(True):
            joined = np.concatenate((self._numbers, *given), axis=None)
            results = plan.compiled(self._placed)(*self._placed, joined)
        after, *report, amiss = np.frombuffer(xla.fetch(results), plan.fields).item()
        if amiss:
            _check(zip(self._shapes, given[1:], strict=True), after)
        return after, plan.report.unflatten(report)

    def __reduce__(self) -> tuple[Any, Any]:
        return Stepper, self._arguments  # compiled code and devices cannot be pickled

    def parts(self, state: Any) -> Any:
        """A state as the recursion holds it."""
        return self._plan.states.views(as_real(state, "state"))


def kalman_advance(system: kalman.System, state: kalman.State, sample: Sample) -> tuple[Any, Any]:
    """The step of every Kalman filter, with its report."""
    state, update = kalman.step(system, state, sample)
    return state, Filtered.of(update, sample)._replace(loglik=state.loglik)


class _Plan:
    """The code of a step for one set of shapes."""

    def __init__(self, advance: Advance, structure: Any, shapes: tuple[Any, ...]) -> None:
        system, state, sample = structure.unflatten(shapes)
        self._advance, self._like = advance, (state, sample)
        leaves, self._structure = jax.tree.flatten(system)
        self._small = [leaf.dtype == np.float64 and leaf.size <= _BUNDLED for leaf in leaves]
        self._bundle = Packing([np.zeros(1), *itertools.compress(leaves, self._small)])
        self.states, self._given = Packing(state), Packing(self._like)
        report = jax.eval_shape(advance, system, state, sample)[1]
        self.report: Any = jax.tree.structure(report)
        results = [(self.states.size,), *(leaf.shape for leaf in jax.tree.leaves(report)), ()]
        self.fields = np.dtype([("", np.float64, shape) for shape in results])
        self._compiled: Any = None

    def compiled(self, large: list[Array]) -> Any:
        """The step, which also runs at once while a caller's `jit` is tracing."""
        if self._compiled is None:
            with (
                xla.precision(),
                jax.core.eval_context(),
                jax.default_device(jax.devices("cpu")[0]),
            ):
                joined = np.zeros(self._bundle.size + self._given.size)
                function: Any = xla.compiled(self._advance_bundled)
                self._compiled = function.lower(*large, joined).compile()
        return self._compiled

    def bundle(self, system: Any) -> list[np.ndarray]:
        """The system's small arrays as one vector, and then its others."""
        leaves = jax.tree.leaves(system)
        vector = np.concatenate([0.0, *itertools.compress(leaves, self._small)], axis=None)
        return [vector, *(a for a, small in zip(leaves, self._small, strict=True) if not small)]

    def _advance_bundled(self, *arrays: Array) -> Array:
        vector, given = jnp.split(arrays[-1], [self._bundle.size])
        sources = iter(arrays), iter(self._bundle.views(vector)[1:])
        leaves = [next(sources[small]) for small in self._small]
        results = self.advance(jax.tree.unflatten(self._structure, leaves), given)
        return Packing(results).pack(results)

    def advance(self, system: Any, given: Array) -> tuple[Array, Any, Array]:
        """The state, the report, and whether anything is amiss with the sample or the new state."""
        state, sample = jax.tree.map(_cast, self._given.views(given), self._like)
        after, report = self._advance(system, state, sample)
        suspect = [~jnp.isfinite(v) if k != "y" else jnp.isinf(v) for k, v in sample.items()]
        after = self.states.pack(after)
        amiss = jnp.concatenate([part.ravel() for part in (*suspect, jnp.isnan(after))])
        return after, report, jnp.any(amiss)


_plan = functools.lru_cache(maxsize=128)(_Plan)


def _cast(value: Array, like: Any) -> Array:
    """Counters become integers again. Floats stay at the caller's precision."""
    return value if like.dtype.kind == "f" else value.astype(like.dtype)


def _read(value: Any, name: str, shape: tuple[int, ...]) -> Any:
    if value is None:
        if 0 not in shape:
            raise ValueError(f"This filter needs {name} at each step.")
        return _NOTHING
    array = as_real(value, name)
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"{name} has shape {array.shape}, but one sample of it has {shape}.")
    return array


def _check(sample: Iterable[Any], after: Any) -> None:
    for (name, _), value in sample:
        (as_finite if name in ("u", "t") else check_not_infinite)(value, name)
    if np.isnan(after).any():
        raise ValueError(
            "The step gave NaN: t went backward, a matrix that varies has no more entries, "
            "or the model is not finite at the estimate."
        )
