"""A dynamic model that starts afresh, from a state of its own, in each segment of a record."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base.calling import call_afresh
from jaxid.base.parameters import Layout, flatten_parameters
from jaxid.models.dynamic import Dynamic, ravel
from jaxid.models.experiment import Experiment, with_constants
from jaxid.models.members import for_each


@dataclasses.dataclass(frozen=True)
class Segments:
    """A record, cut after the intervals at `cuts`. A node is the state that follows a cut."""

    model: Dynamic
    layout: Layout
    cuts: np.ndarray

    def simulate(self, values: Any, nodes: Any, x: Experiment) -> tuple[Array, Array]:
        """The outputs, and the state in which each segment but the last arrives at its node."""
        model, line, count = self.model, self.model.timeline(x), len(values)
        edges = np.concatenate([[0], self.cuts + 1, [len(line.starts)]])
        index = edges[:-1, None] + np.arange(np.diff(edges).max())
        used = index < edges[1:, None]

        def parameters(values: Array) -> Any:
            return with_constants(self.layout.build(values), x.constants)

        def segment(row: Array, own: Any) -> Array:
            p, (index, used) = parameters(row[:count]), own
            start, unravel = ravel(model.start(p))
            state = unravel(jnp.where(index[0] == 0, start, row[count:]))
            return model.solve(p, state, line.take(index, used))

        starts = jnp.concatenate([nodes[:1], nodes])  # the first is not read
        rows = jnp.concatenate([jnp.broadcast_to(values, (len(starts), count)), starts], axis=1)
        free = np.append(self.layout.free, np.arange(count, rows.shape[1]))
        states = for_each(segment, rows, free, (np.minimum(index, edges[1:, None] - 1), used))
        states, p = states[np.nonzero(used)], parameters(values)
        return model.sample(p, line, states, ravel(model.start(p))[1]), states[self.cuts]

    def __call__(self, unknowns: dict[str, Any], x: Experiment) -> Array:
        """The outputs and then the gaps at the nodes, as one vector."""
        outputs, ends = self.simulate(unknowns["values"], unknowns["nodes"], x)
        return jnp.append(outputs, ends - unknowns["nodes"])

    def prepare(self, x: Any, batched: tuple[str, ...] = ()) -> Experiment:
        return self.model.prepare(x, batched)

    def explain(self, unknowns: dict[str, Any], x: Experiment) -> str:
        return (
            "Here a segment starts from a state that was guessed from the data. Try more segments."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Anchored:
    """The model of a fit that no single simulation can follow, as one of a chaotic system.

    It restarts from the estimated `nodes`, so it holds for the fitted record alone.
    """

    segments: Segments
    nodes: np.ndarray
    x: Experiment

    def __call__(self, p: Any, x: Any) -> Any:
        def outputs(p: Any, x: Experiment) -> Array:
            return self.segments.simulate(
                jnp.concatenate([jnp.ravel(leaf) for leaf in flatten_parameters(p)[1]]),
                self.nodes,
                x,
            )[0]

        return call_afresh(outputs, p, self.prepare(x))

    def prepare(self, x: Any, batched: tuple[str, ...] = ()) -> Experiment:
        x = self.segments.prepare(x, batched)
        if isinstance(x.t, np.ndarray) and not np.array_equal(x.t, self.x.t, equal_nan=True):
            raise ValueError(
                "This fit follows its own record from node to node, since the model is unstable. "
                "To simulate another, call the model itself with the estimates."
            )
        return x

    def positions(self, x: Any) -> Any:
        return self.segments.model.positions(x)
