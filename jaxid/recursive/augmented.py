"""A model from `ode` or `discrete` as functions of one vector: its state, then some parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.arrays import as_finite
from jaxid.base.options import counted
from jaxid.base.parameters import flatten_parameters, layout_of
from jaxid.base.reading import advice
from jaxid.base.tree import flatten
from jaxid.filters.kalman import Sample, lasting
from jaxid.filters.nonlinear_system import Function, Problem
from jaxid.models.discrete import Discrete
from jaxid.models.dynamic import as_state, ravel
from jaxid.models.experiment import Experiment, with_constants
from jaxid.models.matrices import read_covariance
from jaxid.models.ode import ODE
from jaxid.models.state_space import read_start
from jaxid.models.timeline import Timeline, timeline
from jaxid.recursive.results import Names


class Options(NamedTuple):
    """The arguments of a nonlinear filter, but for the data."""

    model: Any
    p: Any
    Q: Any
    R: Any
    P0: Any
    estimate: Mapping[str, Any] | None
    tuning: tuple[float, float, float] | None

    def checked(self) -> "Options":
        """Itself, if the model is of the right kind."""
        if not isinstance(self.model, ODE | Discrete):
            raise TypeError(
                f"The model must come from ode or discrete, not be a {type(self.model).__name__}. "
                "For a StateSpace, use kalman_filter."
            )
        if not isinstance(self.estimate, Mapping | None):
            raise TypeError("estimate must give each parameter a variance, as in {'k': 0.1}.")
        return self


class Augmented:
    """The methods are for tracing. A state that is a dict is laid out in the order of its keys."""

    def __init__(self, options: Options, x: Experiment) -> None:
        self.options, self.model, self.x = options, options.model, x
        self._tree, self._leaves = flatten_parameters(options.p)
        self._sizes = np.cumsum([leaf.size for leaf in self._leaves])
        self.tracked: dict[int, Any] = {}  # by position in p: the variance and the drift
        estimated: tuple[str, ...] = ()
        if options.estimate:
            layout = layout_of(self._tree, [leaf.shape for leaf in self._leaves])
            for name, value in options.estimate.items():
                self.tracked |= dict.fromkeys(layout.select(name, "estimate"), _pair(value, name))
            estimated = tuple(layout.all_names[i] for i in self.tracked)
        self._like, self._order, states = self._read_state()
        self.states, self.names = len(states), Names(states, estimated)

    def problem(self, sample: Sample) -> Problem:
        """Read the functions for samples like this one, and check the noise against them."""
        options, size = self.options, self.states + len(self.tracked)
        why = f"the model has {counted(self.states, 'state')}"
        Q = read_covariance(options.Q, "Q", self.states, why, varying=False)
        P0, starts = read_start(options.P0, True, self.states, why)
        if "stationary" in starts or ("diffuse" in starts and options.tuning):
            raise ValueError(f"This filter needs a covariance for P0, not {options.P0!r}.")
        tracked = as_finite(list(self.tracked.values()), "estimate").reshape(-1, 2)
        quiet = not xla.is_traced(Q, tracked) and not Q.any() and not tracked[:, 1].any()
        vector, cov = (
            jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in ((size,), (size, size))
        )
        k, last = np.int32(0), lasting(sample)
        row = vector, k, last, {name: value for name, value in sample.items() if name != "y"}
        with advice():
            move, measure = Function.of(self.move, *row), Function.of(self.measure, vector, k, last)
            gathered = None if quiet or "t" not in sample else Function.of(self.gathered, *row, cov)
        outputs = measure.result.size
        why = f"the model has {counted(outputs, 'output')}"
        return Problem(
            Function.of(self.start),
            (move, gathered, measure),
            Q,
            read_covariance(options.R, "R", outputs, why, varying=False),
            P0,
            np.eye(self.states)[:, np.array(starts) == "diffuse"],
            tracked,
            options.tuning and _tuning(options.tuning, size),
        )

    def parameters(self, tracked: Array | None = None) -> Any:
        """`p` as the model's functions see it, with these values for the tracked ones."""
        leaves = [jnp.asarray(leaf, float) for leaf in self._leaves]
        if self.tracked and tracked is not None:
            source = np.arange(self._sizes[-1])
            source[list(self.tracked)] = len(source) + np.arange(len(self.tracked))
            values = jnp.split(
                jnp.concatenate([_joined(leaves), tracked])[source], self._sizes[:-1]
            )
            leaves = [value.reshape(leaf.shape) for value, leaf in zip(values, leaves, strict=True)]
        return with_constants(self._tree.build(leaves), self.x.constants)

    def start(self) -> tuple[Array, Array]:
        """The first vector, and its derivative by the tracked parameters."""

        def vector(tracked: Array) -> Array:
            return jnp.concatenate(
                [self._vector(self.model.start(self.parameters(tracked))), tracked]
            )

        values = _joined([np.zeros(0), *self._leaves])[np.array(list(self.tracked), int)]
        return vector(values), jax.jacfwd(vector)(values)

    def record(self, y: Any) -> tuple[Sample, Any]:
        """A row for each event, with NaN in "y" unless it is a sample; and the samples' rows.

        The other events of a differential equation are its start, doses and changes of the input.
        """
        x = self.x
        if isinstance(self.model, Discrete):
            return {"y": y} | ({} if x.u is None else {"u": jnp.asarray(x.u, float)}), None
        line = timeline(x, self.model.t0, self.model.hold)
        ends = jnp.append(jnp.asarray(line.starts), line.starts[-1] + line.lengths[-1])
        record = {"t": jnp.where(jnp.any(jnp.isnan(line.lengths)), np.nan, ends)}
        intervals = line.samples.intervals
        rows = 1 + (np.arange(len(y)) if intervals is None else intervals)
        if isinstance(rows, np.ndarray):  # on the host, since a scatter would split the kernel
            source: Any = np.zeros(len(ends), int)
            source[rows] = 1 + np.arange(len(y))
        else:
            source = jnp.zeros(len(ends), int).at[rows].set(1 + np.arange(len(y)))
        record["y"] = jnp.pad(y, ((1, 0), (0, 0)), constant_values=np.nan)[source]
        if x.u is not None:
            record["u"] = jnp.concatenate([line.inputs, line.samples.inputs[rows.argmax()][None]])
        if line.doses is not None:
            record["dose"] = jnp.pad(jnp.asarray(line.doses, float), (1, 0))
        return record, rows

    def move(self, vector: Array, k: Array, last: Sample, sample: Sample) -> Array:
        """The vector one row later."""
        state, p = self._split(vector)
        if isinstance(self.model, Discrete):
            after = self._vector(self.model.advance(k, state, last.get("u"), p))
        else:
            line = self._interval(last, sample)._replace(
                amounts=self.x.doses and self.x.doses.amounts
            )
            after = self.model.solve(p, state, line)[0][self._order]
        return jnp.concatenate([after, vector[self.states :]])

    def gathered(self, vector: Array, k: Array, last: Sample, sample: Sample, Q: Array) -> Array:
        """The covariance that noise of density `Q` builds up along the path to the next row."""

        def rate(t: Array, u: Any, vector: Array) -> Array:
            state, p = self._split(vector)
            return jnp.pad(self._vector(self.model.rate(t, state, u, p)), (0, len(self.tracked)))

        def rates(t: Array, both: Array, u: Any, _: None) -> Array:
            value, slope = jax.linearize(lambda vector: rate(t, u, vector), both[0])
            growth = jax.vmap(slope)(both[1:])
            return jnp.concatenate([value[None], growth + growth.T + Q])

        start = jnp.pad(vector[None], ((0, len(Q)), (0, 0)))
        line = self._interval(last, sample)._replace(doses=None)
        ends = dataclasses.replace(self.model, rhs=rates).solve(None, start, line)[0]
        return ends.reshape(start.shape)[1:]

    def measure(self, vector: Array, k: Array, sample: Sample) -> Array:
        """The outputs, as a vector."""
        if self.model.output is None:
            return vector[: self.states]
        state, p = self._split(vector)
        return _joined(
            _arrays(self.model.observe(sample.get("t", k), state, sample.get("u"), p))[1]
        )

    def _interval(self, last: Sample, sample: Sample) -> Timeline:
        length = jnp.where(sample["t"] < last["t"], np.nan, sample["t"] - last["t"])
        change = sample["u"] - last["u"] if "u" in sample and self.model.hold == "linear" else None
        dose = sample["dose"].astype(jnp.int32) if "dose" in sample else None
        return jax.tree.map(
            lambda a: a[None], Timeline(last["t"], length, last.get("u"), change, dose)
        )

    def _vector(self, state: Any) -> Array:
        return ravel(state)[0][self._order]

    def _split(self, vector: Array) -> tuple[Any, Any]:
        unravel = ravel(jax.tree.map(lambda like: jnp.zeros(like.shape), self._like))[1]
        return unravel(vector[np.argsort(self._order)]), self.parameters(vector[self.states :])

    def _read_state(self) -> tuple[Any, np.ndarray, tuple[str, ...]]:
        """The state's shapes, where JAX, which sorts keys, puts each entry, and their names."""
        initial, written = self.model.initial, []

        def start() -> Any:
            p = self.parameters()
            written.extend(
                _arrays(as_state(initial(p) if callable(initial) else initial, "initial"))[0]
            )
            return self.model.start(p)

        like = jax.eval_shape(start)
        paths, leaves = _arrays(like)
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


def _pair(value: Any, name: str) -> Any:
    pair = as_finite(
        value if isinstance(value, tuple | list) else (value, 0.0), f"estimate[{name!r}]"
    )
    if pair.shape != (2,) or (isinstance(pair, np.ndarray) and pair.min() < 0):
        raise ValueError(f"estimate[{name!r}] must be a variance, or a pair of it and a drift.")
    return pair


def _tuning(values: tuple[float, float, float], size: int) -> Any:
    alpha, beta, kappa = tuning = as_finite(values, "(alpha, beta, kappa)")
    valid = (alpha > 0) & (size + kappa > 0) & (beta + alpha**2 * kappa / size >= 0)
    if not xla.is_traced(valid) and not valid:
        raise ValueError(
            "The covariance stays positive only with alpha > 0, kappa > -n and "
            f"beta + alpha² kappa / n >= 0, where n = {size}."
        )
    return tuning
