"""A model from `ode` or `discrete` as functions of one vector: its state, then some parameters."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base.tree import Tree, flatten
from jaxid.filters.kalman import Sample
from jaxid.models.discrete import Discrete
from jaxid.models.dynamic import as_state, ravel
from jaxid.models.experiment import with_constants
from jaxid.models.timeline import Timeline

Given = list[Any]  # the arrays of the parameters' leaves, the constants and the amounts of doses


class Augmented:
    """The methods are for tracing. They take all numbers as `given`, so one trace serves for any.

    A state that is a dict is laid out in the order of its keys.
    """

    def __init__(
        self, model: Any, p_tree: Tree, tree: Tree, given: Given, tracked: tuple[int, ...]
    ) -> None:
        self._model, self._p_tree, self._tree = model, p_tree, tree
        self._tracked = np.array(tracked, int)  # positions in the flattened p
        self._like, self._order, self.states = self._read_state(given)

    def start(self, given: Given) -> tuple[Array, Array]:
        """The first vector, and its derivative by the tracked parameters."""

        def vector(tracked: Array) -> Array:
            state = self._model.start(self._parameters(given, tracked))
            return jnp.concatenate([self._vector(state), tracked])

        values = _joined([np.zeros(0), *self._tree.build(given)[0]])[self._tracked]
        return vector(values), jax.jacfwd(vector)(values)

    def move(self, given: Given, vector: Array, k: Array, last: Sample, sample: Sample) -> Array:
        """The vector one row later."""
        state, p = self._split(given, vector)
        if isinstance(self._model, Discrete):
            after = self._vector(self._model.law(k, state, last.get("u"), p))
        else:
            line = self._interval(last, sample)._replace(amounts=self._tree.build(given)[2])
            after = self._model.solve(p, state, line)[0][self._order]
        return jnp.concatenate([after, vector[len(after) :]])

    def gathered(
        self, given: Given, vector: Array, last: Sample, sample: Sample, Q: Array
    ) -> Array:
        """The covariance that noise of density `Q` builds up along the path to the next row."""

        def rate(t: Array, u: Any, vector: Array) -> Array:
            state, p = self._split(given, vector)
            return jnp.pad(self._vector(self._model.law(t, state, u, p)), (0, len(self._tracked)))

        def rates(t: Array, both: Array, u: Any, _: None) -> Array:
            value, slope = jax.linearize(lambda vector: rate(t, u, vector), both[0])
            growth = jax.vmap(slope)(both[1:])
            return jnp.concatenate([value[None], growth + growth.T + Q])

        start = jnp.pad(vector[None], ((0, len(Q)), (0, 0)))
        line = self._interval(last, sample)._replace(doses=None)
        ends = dataclasses.replace(self._model, rhs=rates).solve(None, start, line)[0]
        return ends.reshape(start.shape)[1:]

    def measure(self, given: Given, vector: Array, k: Array, sample: Sample) -> Array:
        """The outputs, as a vector."""
        if self._model.output is None:
            return vector[: len(self.states)]
        state, p = self._split(given, vector)
        outputs = self._model.observe(sample.get("t", k), state, sample.get("u"), p)
        return _joined(_arrays(outputs)[1])

    def _parameters(self, given: Given, tracked: Array | None = None) -> Any:
        """`p` as the model's functions see it, with these values for the tracked ones."""
        leaves, constants, _ = self._tree.build(map(jnp.asarray, given))
        if tracked is not None and tracked.size:
            stops = np.cumsum([leaf.size for leaf in leaves])
            source = np.arange(stops[-1])
            source[self._tracked] = len(source) + np.arange(len(tracked))
            values = jnp.split(jnp.concatenate([_joined(leaves), tracked])[source], stops[:-1])
            leaves = [value.reshape(leaf.shape) for value, leaf in zip(values, leaves, strict=True)]
        return with_constants(self._p_tree.build(leaves), constants)

    def _interval(self, last: Sample, sample: Sample) -> Timeline:
        length = jnp.where(sample["t"] < last["t"], np.nan, sample["t"] - last["t"])
        change = sample["u"] - last["u"] if "u" in sample and self._model.hold == "linear" else None
        dose = sample["dose"].astype(jnp.int32) if "dose" in sample else None
        row = Timeline(last["t"], length, last.get("u"), change, dose)
        return jax.tree.map(lambda a: a[None], row)

    def _vector(self, state: Any) -> Array:
        return ravel(state)[0][self._order]

    def _split(self, given: Given, vector: Array) -> tuple[Any, Any]:
        unravel = ravel(jax.tree.map(lambda like: jnp.zeros(like.shape), self._like))[1]
        p = self._parameters(given, vector[len(self.states) :])
        return unravel(vector[np.argsort(self._order)]), p

    def _read_state(self, given: Given) -> tuple[Any, np.ndarray, tuple[str, ...]]:
        """The state's shapes, where JAX, which sorts keys, puts each entry, and their names."""
        initial, written = self._model.initial, []

        def start(given: Given) -> Any:
            p = self._parameters(given)
            state = as_state(initial(p) if callable(initial) else initial, "initial")
            written.extend(_arrays(state)[0])
            return self._model.start(p)

        like = jax.eval_shape(start, given)
        paths, leaves = _arrays(like)
        if any(leaf.dtype.kind == "c" for leaf in leaves):
            raise TypeError("A filter's state must be real. Give it real and imaginary parts.")
        stops = np.cumsum([leaf.size for leaf in leaves])
        places = dict(zip(paths, np.split(np.arange(stops[-1]), stops[:-1]), strict=True))
        order = np.concatenate([places[path] for path in written])
        names = [
            f"{path}{list(index) or ''}" if path[:1] not in ("", "[") else None
            for path, leaf in zip(paths, leaves, strict=True)
            for index in np.ndindex(leaf.shape)
        ]
        return like, order, tuple(names[k] or f"state {i}" for i, k in enumerate(order))


def _arrays(tree: Any) -> tuple[list[str], list[Any]]:
    structure, leaves = flatten(tree, lambda node: node if hasattr(node, "shape") else None)
    return structure.paths(), leaves


def _joined(arrays: list[Any]) -> Array:
    return jnp.concatenate([jnp.ravel(jnp.asarray(array, float)) for array in arrays])
