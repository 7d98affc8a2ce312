"""A fitted model's values, and their variance by the delta method."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.jacobian import Model
from jaxid.base.program import Constants
from jaxid.base.reading import Reading, first_reading
from jaxid.base.xla import FLOAT64
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.inputs import BatchAxis, Inputs, prepared, read_inputs
from jaxid.estimation.task import Task
from jaxid.solvers.quadratic import rank_tolerance
from jaxid.uncertainty.covariance import decompose

_BLOCK_NUMBERS = 2**20


def predict(task: Task, values: Any, x: Inputs | None) -> np.ndarray:
    """The model at `values`, for `x` or for the inputs of the fit."""
    return _evaluate(task, values, x, _value)


def own_variance(task: Task, values: Any, x: Inputs | None = None) -> np.ndarray:
    """The variance that a model returns beside its mean."""
    return _evaluate(task, values, x, _second)


def evaluate(model: Any, p: Any, x: Any) -> np.ndarray:
    """`model(p, x)`, with the arguments read as `fit` reads them."""

    def attempt(reading: Reading) -> np.ndarray:
        layout, values = reading.point(p)
        inputs = read_inputs(prepared(model, x, ()), reading, BatchAxis((), None))
        traced, constants = inputs.read(model, layout, FLOAT64)
        return np.array(_compiled(traced, _value, None)(constants, values, inputs.cast(FLOAT64)))

    with xla.precision():
        return first_reading(attempt, hasattr(model, "prepare"))


def variance(task: Task, found: Estimates, x: Inputs | None) -> np.ndarray:
    """The variance of a prediction at unit noise. A last axis holds the parts of a complex one."""
    lead, columns = found.values.shape[:-1], _evaluate(task, found.values, x, _columns)
    parts = np.stack([columns.real, columns.imag][: 1 + np.iscomplexobj(columns)], axis=-1)
    gradients = parts.reshape(*parts.shape[: len(lead) + 1], -1)
    with np.errstate(invalid="ignore"):
        spread = np.sum(gradients * (np.asarray(found.cov) @ gradients), axis=-2)
    # A prediction can be determined when the parameters are not.
    factors = found.factor if lead else {} if found.factor is None else {(): found.factor}
    for member, factor in factors.items():
        spread[member] = decompose(factor).variance(gradients[member])
    return spread.reshape(lead + parts.shape[len(lead) + 1 :]).clip(0)


def influence(task: Task, values: Any) -> tuple[np.ndarray, np.ndarray]:
    """The singular values of one problem's weighted and scaled Jacobian, and the leverages."""
    y, columns = task.data(), _evaluate(task, values, None, _columns)
    whitener = task.noise.whitener(y)[0]
    columns = np.where(np.isnan(y), 0, columns)
    if task.noise.correlated:
        groups = columns.reshape(len(columns), -1, whitener.shape[-1], 1)
        columns = whitener @ groups
    else:
        columns = np.where(np.isnan(y), 0, columns * whitener)
    matrix = columns.reshape(len(columns), -1).view(float)
    norms = np.linalg.norm(matrix, axis=1, keepdims=True)
    _, singular, axes = np.linalg.svd(matrix / np.where(norms > 0, norms, 1), full_matrices=False)
    kept = axes[singular > rank_tolerance(FLOAT64) * singular[0]]
    leverage = np.sum(kept**2, axis=0).reshape(*y.shape, -1).sum(axis=-1)
    return singular, np.where(np.isnan(y), np.nan, leverage)


def _second(model: Model, constants: Constants, values: Array, x: Any) -> Array:
    return _first(model, jnp.split(model.value(constants, values, x), 2)[1])


def _value(model: Model, constants: Constants, values: Array, x: Any) -> Array:
    return _first(model, model.value(constants, values, x))


def _columns(model: Model, constants: Constants, values: Array, x: Any) -> Array:
    space = model.space
    free = space.take(values)
    columns = jnp.asarray(model.linearise(constants, values, x, space.to_point(free))[1])
    columns = jax.vmap(functools.partial(_first, model))(columns)
    return (columns.T / jnp.where(np.array(space.log), free, 1)).T


def _first(model: Model, joined: Array) -> Array:
    """The mean, where a model also returns a variance."""
    mean = model.program.out_avals[0]
    return joined.ravel()[: mean.size].reshape(mean.shape)


def _evaluate(task: Task, values: Any, x: Inputs | None, what: Callable[..., Array]) -> np.ndarray:
    values = np.asarray(values, FLOAT64)
    with xla.precision():
        model, constants = x.read(task.model, task.layout, FLOAT64) if x else task.traced(FLOAT64)
        x = x or task.x
        if task.members is None:
            return np.array(_compiled(model, what, None)(constants, values, x.cast(FLOAT64)))
        function, (result, *_) = _compiled(model, what, x.batched), model.program.out_avals
        shape = (len(task.layout.names),) * (what is _columns) + result.shape
        table = np.empty((len(values), *shape), np.result_type(result.dtype, FLOAT64))
        size = min(max(_BLOCK_NUMBERS // max(result.size, 1), 1), len(values))
        for start in range(0, len(values), size):
            rows = slice(min(start, len(values) - size), start + size)  # one shape for all blocks
            table[rows] = function(constants, values[rows], tuple(x.select(rows).cast(FLOAT64)))
        return table


@functools.lru_cache(maxsize=128)
def _compiled(model: Model, what: Callable[..., Array], batched: tuple[bool, ...] | None) -> Any:
    function = functools.partial(what, model)
    if batched is not None:
        function = jax.vmap(function, (None, 0, tuple(0 if flag else None for flag in batched)))
    return xla.compiled(function)
