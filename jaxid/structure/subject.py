"""A model with its parameters and its `x`, read as `fit` reads them but without data."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.jacobian import Model
from jaxid.base.parameters import Layout, Names, as_names
from jaxid.base.program import Constants
from jaxid.base.reading import Reading, first_reading
from jaxid.base.tree import is_within
from jaxid.estimation.inputs import BatchAxis, Inputs, prepared, read_inputs
from jaxid.models.data import Data
from jaxid.models.dynamic import Dynamic

INPUT = "x[1]", "x.u"  # where a dynamic model has it


class Subject(NamedTuple):
    """What is analysed. Its methods need float64 to be the current precision."""

    model: Any
    layout: Layout
    values: np.ndarray  # of all the parameters, the fixed ones too
    x: Inputs
    traced: Model
    constants: Constants

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the model's result."""
        return self.traced.shape

    @property
    def arrays(self) -> list[np.ndarray]:
        """The arrays of `x` as the model gets them."""
        return self.x.cast(np.float64)

    @property
    def is_dynamic(self) -> bool:
        """Whether `x` holds times, and perhaps an input."""
        return getattr(self.model, "dynamic", False)

    def with_arrays(self, changed: Mapping[int, np.ndarray]) -> "Subject":
        """The same model with some arrays of `x`, by their position, replaced by like ones."""
        arrays = [changed.get(i, array) for i, array in enumerate(self.x.arrays)]
        return self._replace(x=self.x._replace(arrays=arrays))

    def arrays_named(self, names: Names) -> list[int]:
        """The positions of the arrays of `x` that lie within these paths, such as "x[1]"."""
        paths = enumerate(self.x.tree.paths("x"))
        return [i for i, path in paths if any(is_within(path, name) for name in as_names(names))]

    def nearby(self, random: np.random.Generator, spread: float) -> np.ndarray:
        """The values, each free one moved by about this share of itself, or by this if it is 0."""
        free = self.values[self.layout.free]
        factors = np.exp(spread * random.normal(size=len(free)))
        return self.with_free(np.where(free == 0, spread, free) * factors)

    def with_free(self, free: Any) -> np.ndarray:
        """The values, with these for the free parameters."""
        values = self.values.copy()
        values[self.layout.free] = free
        return values

    def call(self, values: Any, arrays: list[Any]) -> list[Any]:
        """The leaves of the model's result, for traced code."""
        return jax.tree.leaves(self.model(self.layout.build(values), self.x.tree.build(arrays)))

    def output(self, free: np.ndarray) -> np.ndarray:
        """The result for these values of the free parameters."""
        return self.linearise(self.with_free(free))[0]

    def linearise(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The result at `values`, and its derivatives with the free parameters along axis 0."""
        value, columns = compiled_linearise(self.traced)(self.constants, values, self.arrays)
        return np.asarray(value), np.asarray(columns)


def read_subject(model: Any, p: Any, x: Any, fixed: Names = (), log: Names = ()) -> Subject:
    """Read the arguments at the current precision."""
    if is_build(model, x):
        raise TypeError(
            "The model must be a function of (p, x). Write a StateSpace with jaxid.ode or "
            "jaxid.discrete here."
        )
    x = prepared(model, x, ())

    def attempt(reading: Reading) -> Subject:
        layout, values = reading.point(p, fixed, log)
        inputs = read_inputs(x, reading, BatchAxis((), None))
        return Subject(model, layout, values, inputs, *inputs.read(model, layout, np.float64))

    return first_reading(attempt, hasattr(model, "prepare"))


def is_build(model: Any, x: Any) -> bool:
    """Whether the model is a function of `p` alone. If a second argument is optional, `x` tells."""
    if not callable(model) or isinstance(model, Dynamic):
        return False
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    arguments = [a for a in inspect.signature(model).parameters.values() if a.kind in positional]
    if sum(a.default is a.empty for a in arguments) != 1:
        return False
    return len(arguments) == 1 or x is None or isinstance(x, Data)


def linearise(model: Model, constants: Constants, values: Array, x: Any) -> tuple[Array, Array]:
    """`Subject.linearise` for traced code. A parameter in `log` is differentiated on that scale."""
    point = model.space.to_point(model.space.take(values))
    value, columns = model.linearise(constants, values, x, point)
    return value, jnp.asarray(columns)


@functools.lru_cache(maxsize=64)
def compiled_linearise(model: Model) -> Callable[..., Any]:
    """`linearise` for this model, as compiled code."""
    return xla.compiled(functools.partial(linearise, model))
