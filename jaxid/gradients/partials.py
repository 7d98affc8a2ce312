"""The partial derivatives of a dynamic model, written by hand or else found by JAX."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base.parameters import Layout
from jaxid.base.reading import Reading
from jaxid.gradients.flat import columns
from jaxid.models.dynamic import Dynamic, Function, as_state, ravel
from jaxid.models.experiment import Experiment, with_constants


@dataclasses.dataclass(frozen=True, kw_only=True)
class Partials:
    """Partial derivatives written by hand. JAX supplies any that is left out.

    f is the model's `rhs` or `step`, h its `output` and x0 its `initial`. All but `x0_p(p)` take
    `(t, state, u, p)`, and give a matrix with a row for each state or output. The columns of one by
    `p` are in the order in which the parameters were written. It may also be a dict of columns by
    name, in which those that are zero can be left out.
    """

    f_x: Function | None = None
    f_p: Function | None = None
    f_u: Function | None = None
    h_x: Function | None = None
    h_p: Function | None = None
    h_u: Function | None = None
    x0_p: Callable[[Any], Any] | None = None


class Differentiated:
    """A model at `p`, on vectors, with its partial derivatives as matrices."""

    def __init__(self, model: Dynamic, p: Any, x: Experiment, partials: Partials | None) -> None:
        self.model, self.partials, self._constants = model, partials or Partials(), x.constants
        self.layout, self.values = Reading().flat(p)
        self.p = self._parameters(self.values)
        self.start, self.unravel = ravel(model.start(self.p))
        self.line = model.timeline(x)

    def f(self, t: Array, state: Array, u: Any, p: Any = None) -> Array:
        """The rate, or the next state."""
        return ravel(self.model.law(t, self.unravel(state), u, self.p if p is None else p))[0]

    def h(self, t: Array, state: Array, u: Any, p: Any = None) -> Array:
        """The output."""
        return ravel(self.model.observe(t, self.unravel(state), u, self.p if p is None else p))[0]

    def partial(self, name: str, t: Array, state: Array, u: Any) -> Array:
        """The matrix called `name` in `Partials`."""
        function, by = getattr(self, name[0]), name[-1]
        point = {"x": state, "p": self.values, "u": u}[by]

        def moved(value: Array) -> Array:
            p = self._parameters(value) if by == "p" else None
            return function(t, value if by == "x" else state, value if by == "u" else u, p)

        rows = jax.eval_shape(moved, point).size
        if (given := getattr(self.partials, name)) is not None:
            return self._matrix(name, given(t, self.unravel(state), u, self.p), rows, point.size)
        if name == "h_x" and self.model.output is None:
            return jnp.eye(rows)
        return jax.jacfwd(moved)(point).reshape(rows, -1)

    def start_by_p(self) -> Array:
        """The matrix `x0_p`."""
        if self.partials.x0_p is None:
            by_p = jax.jacfwd(lambda values: ravel(self.model.start(self._parameters(values)))[0])
            return by_p(self.values)
        return self._matrix("x0_p", self.partials.x0_p(self.p), len(self.start), len(self.values))

    def _parameters(self, values: Array) -> Any:
        return with_constants(self.layout.build(values), self._constants)

    def _matrix(self, name: str, given: Any, rows: int, count: int) -> Array:
        if isinstance(given, Mapping) and name.endswith("p"):
            return columns(self.layout, _with_zeros(self.layout, given, rows), (rows,), name)
        matrix = as_state(given, name)
        shape = getattr(matrix, "shape", None)
        if shape != (rows, count) and not (
            min(rows, count) == 1 and np.size(matrix) == rows * count
        ):
            raise ValueError(f"{name} must have shape {(rows, count)}, not {shape}.")
        return jnp.reshape(matrix, (rows, count)).astype(float)


def checked(model: Any) -> Dynamic:
    """`model`, if it is a dynamic one."""
    if not isinstance(model, Dynamic):
        raise TypeError("This method needs a model from jaxid.ode or jaxid.discrete.")
    return model


def _with_zeros(layout: Layout, given: Mapping[str, Any], rows: int) -> dict[str, Any]:
    return layout.build(jnp.zeros((rows, len(layout.names)))) | as_state(given, "A partial")
