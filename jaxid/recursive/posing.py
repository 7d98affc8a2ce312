"""Reading and checking the arguments of a nonlinear filter."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_finite, as_real
from jaxid.base.calling import Function, slot
from jaxid.base.options import counted, read_choice
from jaxid.base.parameters import layout_of
from jaxid.base.reading import advice, first_reading
from jaxid.base.tree import Tree, flatten
from jaxid.filters.kalman import Sample, lasting
from jaxid.filters.nonlinear_system import Functions, Problem
from jaxid.models.discrete import Discrete
from jaxid.models.experiment import Experiment
from jaxid.models.matrices import read_covariance
from jaxid.models.ode import ODE
from jaxid.models.state_space import read_start
from jaxid.recursive.augmented import Augmented, Given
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
        """Itself, if the model and `estimate` are of the right kinds."""
        if not isinstance(self.model, ODE | Discrete):
            raise TypeError(
                f"The model must come from ode or discrete, not be a {type(self.model).__name__}. "
                "For a StateSpace, use kalman_filter."
            )
        if not isinstance(self.estimate, Mapping | None):
            raise TypeError("estimate must give each parameter a variance, as in {'k': 0.1}.")
        return self


def pose(options: Options, x: Experiment, sample: Sample) -> tuple[Problem, Names]:
    """Read the model for samples like this one, and check the noise against it."""
    return first_reading(lambda reading: _pose(options, x, sample, *reading.parameters(options.p)))


def record_of(model: Any, x: Experiment, y: Any) -> tuple[Sample, Any]:
    """A row for each event, with NaN in "y" unless it is a timed sample; and the samples' rows.

    The other events of a differential equation are its start, doses and changes of the input.
    """
    if isinstance(model, Discrete):
        return {"y": y} | ({} if x.u is None else {"u": jnp.asarray(x.u, float)}), None
    line = model.timeline(x)
    xp = xla.namespace(line.lengths, line.samples.intervals)
    ends = xp.append(line.starts, line.starts[-1] + line.lengths[-1])
    record = {"t": xp.where(xp.any(xp.isnan(line.lengths)), np.nan, ends)}
    intervals = line.samples.intervals
    rows = 1 + (np.arange(len(y)) if intervals is None else intervals)
    if isinstance(rows, np.ndarray):  # on the host, since a scatter would split the kernel
        source: Any = np.zeros(len(ends), int)
        source[rows] = 1 + np.arange(len(y))
    else:
        source = jnp.zeros(len(ends), int).at[rows].set(1 + np.arange(len(y)))
    source = xp.where(xp.pad(xp.isnan(line.samples.times), (1, 0))[source], 0, source)
    record["y"] = xla.namespace(y, source).pad(y, ((1, 0), (0, 0)), constant_values=np.nan)[source]
    if x.u is not None:
        record["u"] = jnp.concatenate([line.inputs, line.samples.inputs[rows.argmax()][None]])
    if line.doses is not None:
        record["dose"] = xp.pad(xp.asarray(line.doses, float), (1, 0))
    return record, rows


def _pose(
    options: Options, x: Experiment, sample: Sample, p_tree: Tree, leaves: list[Any]
) -> tuple[Problem, Names]:
    tracked, estimated = _read_estimate(options.estimate, p_tree, leaves)
    spreads = as_finite(list(tracked.values()), "estimate").reshape(-1, 2)
    numbers = [as_real(leaf, "p") for leaf in leaves], x.constants, x.doses and x.doses.amounts
    tree, given = flatten(numbers, lambda node: node if hasattr(node, "dtype") else None)
    gathers = "t" in sample and not _is_zero(options.Q, spreads[:, 1])
    parts = p_tree, tree, tuple(tracked), gathers
    key = options.model.fingerprint(p_tree.build(numbers[0]), x)
    shapes = jax.tree.flatten(jax.tree.map(lambda a: (a.shape, a.dtype), (given, sample)))
    known = slot(key, *parts, *shapes[0], shapes[1], jnp.result_type(float)) if key else []
    functions, states = known[0] if known else _trace(options.model, given, sample, *parts)
    if not known and not xla.is_traced(functions):
        known.append((jax.tree.map(copy.copy, functions), states))

    count, outputs = len(states), functions.measure.result.size
    why = f"the model has {counted(count, 'state')}"
    P0, starts = read_start(_by_name(options.P0, "P0", states), True, count, why)
    if "stationary" in starts or ("diffuse" in starts and options.tuning):
        raise ValueError(f"This filter needs a covariance for P0, not {options.P0!r}.")
    problem = Problem(
        functions,
        given,
        read_covariance(_by_name(options.Q, "Q", states), "Q", count, why, varying=False),
        read_covariance(
            options.R, "R", outputs, f"the model has {counted(outputs, 'output')}", varying=False
        ),
        P0,
        np.eye(count)[:, np.array(starts) == "diffuse"],
        spreads,
        options.tuning and _read_tuning(options.tuning, count + len(tracked)),
    )
    return problem, Names(states, estimated)


def _trace(
    model: Any, given: Given, sample: Sample, p_tree: Tree, tree: Tree, tracked: Any, gathers: bool
) -> tuple[Functions, tuple[str, ...]]:
    """The model's functions, and the names of its states."""
    with advice():
        augmented = Augmented(model, p_tree, tree, given, tracked)
        size, dtype = len(augmented.states) + len(tracked), jnp.result_type(float)
        vector, cov = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((size,), (size, size)))
        k, last, now = np.int32(0), lasting(sample), {n: v for n, v in sample.items() if n != "y"}
        functions = Functions(
            Function.of(augmented.start, given),
            Function.of(augmented.move, given, vector, k, last, now),
            Function.of(augmented.gathered, given, vector, last, now, cov) if gathers else None,
            Function.of(augmented.measure, given, vector, k, last),
        )
    return functions, augmented.states


def _read_estimate(
    estimate: Mapping[str, Any] | None, tree: Tree, leaves: list[Any]
) -> tuple[dict[int, Any], tuple[str, ...]]:
    """By position in the flattened p, the variance and the drift; and those parameters' names."""
    if not estimate:
        return {}, ()
    layout = layout_of(tree, [leaf.shape for leaf in leaves])
    tracked: dict[int, Any] = {}
    for name, value in estimate.items():
        label = f"estimate[{name!r}]"
        pair = as_finite(value if isinstance(value, tuple | list) else (value, 0.0), label)
        if pair.shape != (2,) or (isinstance(pair, np.ndarray) and pair.min() < 0):
            raise ValueError(f"{label} must be a variance, or a pair of it and a drift.")
        tracked |= dict.fromkeys(layout.select(name, "estimate"), pair)
    return tracked, tuple(layout.all_names[i] for i in tracked)


def _by_name(cov: Any, name: str, states: tuple[str, ...]) -> Any:
    """A dict from the names of some states to their variances, as a diagonal."""
    if not isinstance(cov, Mapping):
        return cov
    keys = [state.partition("[")[0] for state in states]
    for key in cov:
        read_choice(key, f"A key of {name}", dict.fromkeys(keys))
    return [cov.get(key, 0.0) for key in keys]


def _is_zero(Q: Any, drifts: Any) -> bool:
    values = list(Q.values()) if isinstance(Q, Mapping) else 0.0 if Q is None else Q
    return not (xla.is_traced(values, drifts) or as_real(values, "Q").any() or drifts.any())


def _read_tuning(values: tuple[float, float, float], size: int) -> Any:
    alpha, beta, kappa = tuning = as_finite(values, "(alpha, beta, kappa)")
    valid = (alpha > 0) & (size + kappa > 0) & (beta + alpha**2 * kappa / size >= 0)
    if not xla.is_traced(valid) and not valid:
        raise ValueError(
            "The covariance stays positive only with alpha > 0, kappa > -n and "
            f"beta + alpha² kappa / n >= 0, where n = {size}."
        )
    return tuning
