"""What differential and difference equations share: the state, and calls from the host."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxid.base import xla
from jaxid.base.calling import call_afresh
from jaxid.base.source import source_key
from jaxid.base.tree import flatten
from jaxid.models.experiment import Experiment, as_experiment, with_constants
from jaxid.models.timeline import Timeline

Function = Callable[[Any, Any, Any, Any], Any]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Dynamic(abc.ABC):
    """A model with a state. `model(p, x)` gives its output at each sample."""

    initial: Any
    output: Function | None

    dynamic = True
    law_name: ClassVar[str]  # of the field that holds the equation

    def __post_init__(self) -> None:
        _check_function(getattr(self, self.law_name), self.law_name)
        if self.output is not None:
            _check_function(self.output, "output")

    def __call__(self, p: Any, x: Any) -> Any:
        x = self.prepare(x, ())
        if xla.is_traced(p, x):
            return self._outputs(p, x)
        outputs = call_afresh(self._outputs, p, self._padded(x), key=self.fingerprint(p, x))
        return jax.tree.map(lambda output: output[: len(x.t)], outputs)

    def states(self, p: Any, x: Any) -> Any:
        """The whole state at each sample, whatever the output."""
        return dataclasses.replace(self, output=None)(p, x)

    def start(self, p: Any) -> Any:
        """The initial state, in arrays of floats: complex ones if it or `p` is complex."""
        state = as_state(self.initial(p) if callable(self.initial) else self.initial, "initial")
        kind = complex if _is_complex((state, p)) else float
        return jax.tree.map(lambda leaf: leaf.astype(kind), state)

    def law(self, t: Any, state: Any, u: Any, p: Any) -> Any:
        """The rate, or the next state, in the form of the state."""
        return like(state, _called(getattr(self, self.law_name), t, state, u, p), self.law_name)

    def observe(self, t: Any, state: Any, u: Any, p: Any) -> Any:
        """The output at one time."""
        if self.output is None:
            return state
        return as_state(_called(self.output, t, state, u, p), "output")

    def positions(self, x: Any) -> Any:
        """The time of each sample."""
        return as_experiment(x).t

    def fingerprint(self, p: Any, x: Any) -> Hashable | None:
        """A key that changes whenever the model could, or None if only tracing it can tell."""
        settings = tuple(self._settings().values())
        shapes, _ = flatten((p, x.constants), lambda node: node if hasattr(node, "dtype") else None)
        key = source_key(_as_tuples(settings)) if shapes.is_plain() else None
        return key and (type(self), key)

    @abc.abstractmethod
    def prepare(self, x: Any, batched: tuple[str, ...] = ()) -> Experiment:
        """`x`, checked and in the form in which the model reads it."""

    @abc.abstractmethod
    def timeline(self, x: Experiment) -> Timeline:
        """The intervals of a prepared experiment."""

    @abc.abstractmethod
    def solve(self, p: Any, state: Any, line: Timeline) -> Array:
        """From `state`, the state as a vector at the end of each interval."""

    def sample(self, p: Any, line: Timeline, states: Array, unravel: Callable[..., Any]) -> Any:
        """The output at each sample, from the result of `solve`."""
        samples = line.samples

        def observe(t: Array, state: Array, u: Any) -> Any:
            missing = jnp.isnan(t)
            output = self.observe(
                jnp.where(missing, jnp.asarray(line.starts)[0], t), unravel(state), u, p
            )
            return jax.tree.map(lambda part: jnp.where(missing, jnp.nan, part), output)

        return jax.vmap(observe)(jnp.asarray(samples.times), samples.of(states), samples.inputs)

    def _outputs(self, p: Any, x: Experiment) -> Any:
        p, line = with_constants(p, x.constants), self.timeline(x)
        state = self.start(p)
        return self.sample(p, line, self.solve(p, state, line), ravel(state)[1])

    def _padded(self, x: Experiment) -> Experiment:
        """`x`, perhaps with more samples at its end, so that like lengths share compiled code."""
        return x

    def _settings(self) -> dict[str, Any]:
        return dict(vars(self))


def as_state(value: Any, name: str) -> Any:
    """Arrays for the numbers in a state. A list or a tuple of like entries is one array."""
    if value is None:
        raise TypeError(f"{name} gave None. Is its `return` missing?")
    if isinstance(value, Mapping):
        return {key: as_state(entry, name) for key, entry in value.items()}
    if type(value) in (list, tuple):
        parts = [as_state(entry, name) for entry in value]
        alike = len({getattr(part, "shape", id(part)) for part in parts}) == 1
        return jnp.stack(parts) if alike and isinstance(parts[0], Array) else tuple(parts)
    return jax.tree.map(jnp.asarray, value)


def like(state: Any, value: Any, name: str) -> Any:
    """What the function `name` returned, in the form of `state`."""
    value = as_state(value, name)
    if isinstance(state, tuple) and type(value) is not type(state) and len(value) == len(state):
        value = jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(list(value)))

    def fits(a: Array, b: Array) -> bool:
        return a.shape == b.shape or a.size == b.size == 1

    same = len({jax.tree.structure(tree) for tree in (value, state)}) == 1
    if not same or not jax.tree.all(jax.tree.map(fits, state, value)):
        shapes = [jax.tree.map(jnp.shape, tree) for tree in (value, state)]
        raise ValueError(f"{name} gives shape {shapes[0]}, but the initial state has {shapes[1]}.")
    if _is_complex(value) and not _is_complex(state):
        raise TypeError(f"{name} is complex, so the initial state must be too: add 0j to it.")
    return jax.tree.map(lambda a, b: b.astype(a.dtype).reshape(a.shape), state, value)


def ravel(state: Any) -> tuple[Array, Callable[[Array], Any]]:
    """A state as a real vector, and the way back."""
    if _is_complex(state):
        flat, unravel = ravel_pytree(state)
        return jnp.append(flat.real, flat.imag), lambda v: unravel(lax.complex(*jnp.split(v, 2)))
    if isinstance(state, Array):
        return state.ravel(), lambda flat: flat.reshape(state.shape)
    return ravel_pytree(state)


def _check_function(function: Any, name: str) -> None:
    try:
        if inspect.isfunction(function) or not callable(function):  # an object may hide its own
            inspect.signature(function, follow_wrapped=False).bind(*range(4))
    except TypeError as error:
        raise TypeError(f"{name} must be a function of (t, state, u, p): {error}.") from None


def _called(function: Function, t: Any, state: Any, u: Any, p: Any) -> Any:
    try:
        return function(t, state, u, p)
    except (TypeError, AttributeError) as error:
        if u is not None or "NoneType" not in str(error):
            raise
        raise TypeError(f"{error}. x holds no input, so u is None: give (t, u).") from error


def _is_complex(tree: Any) -> bool:
    kinds = [getattr(getattr(leaf, "dtype", None), "kind", "") for leaf in jax.tree.leaves(tree)]
    return "c" in kinds


def _as_tuples(value: Any) -> Any:
    """Lists and dicts as they are now, in a form that `source_key` reads."""
    if type(value) is dict:
        return "dict", _as_tuples(tuple(value.items()))
    return tuple(map(_as_tuples, value)) if type(value) in (list, tuple) else value
