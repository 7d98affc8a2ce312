"""Reading and checking the arguments of `fit`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_array, as_float, own_copy
from jaxid.base.jacobian import Model
from jaxid.base.parameters import Names, layout_of
from jaxid.base.reading import Reading, first_reading
from jaxid.base.rows import JoinedRows
from jaxid.criteria.choice import method_for, read_criterion
from jaxid.criteria.noise import read_noise
from jaxid.criteria.orthogonal import Orthogonal
from jaxid.criteria.prior import read_prior
from jaxid.criteria.squares import Squares
from jaxid.estimation.inputs import BatchAxis, Inputs, prepared, read_inputs
from jaxid.estimation.starts import read_starts
from jaxid.estimation.task import BATCH_TOLERANCE, Task
from jaxid.solvers.stopping import Limits, read_limits


def read_task(
    model: Callable[[Any, Any], Any],
    x: Any,
    y: Any,
    p0: Any,
    *,
    bounds: Any,
    fixed: Names,
    log: Names,
    method: Any,
    tol: Any,
    max_iterations: int | None,
    dtype: Any,
    starts: Any,
    seed: int,
    sigma_x: Any,
    loss: Any,
    noise: str,
    prior: Any,
    batched: Names | None = None,
    minimum_norm: bool = False,
    **stated: Any,
) -> Task:
    """Read the arguments of `fit`, or with `batched` of `fit_batch`."""
    data, dtype = as_array(y, "y"), read_dtype(dtype)
    if batched is not None and (data.ndim == 0 or len(data) == 0):
        raise ValueError(
            f"y needs the members of the batch along its first axis, not {data.shape}."
        )
    members = None if batched is None else len(data)
    shape, x = data.shape[members is not None :], prepared(model, x, batched or ())

    def attempt(reading: Reading) -> Task:
        axis = BatchAxis(batched or (), members)
        tree, leaves = reading.parameters(p0)
        own = axis.of(tree, leaves, "p0")
        shapes = [leaf.shape[flag:] for leaf, flag in zip(leaves, own, strict=True)]
        layout = layout_of(tree, shapes, fixed, log)
        inputs = read_inputs(x, reading, axis)
        known = read_noise(stated, shape, axis)
        if known.option and not known.batched:
            known = known._replace(array=known.array.copy())
        dynamic = getattr(model, "dynamic", False)
        criterion = read_criterion(loss, noise, known, shape, data.dtype, dynamic)
        chosen = method_for(criterion, method, seed, prior is not None)
        limits = Limits(max_iterations=chosen.max_iterations)
        if members is not None:
            limits = limits._replace(gradient=BATCH_TOLERANCE[dtype])
        limits = limits._replace(gradient=max(limits.gradient, getattr(model, "tol", 0.0)))
        task = Task(
            model,
            inputs,
            own_copy(data) if members is None else data,
            layout,
            layout.holding(_flat_values(leaves, own, members), fixed),
            *layout.box(bounds, np.float64, axis),
            known,
            criterion,
            read_prior(prior, layout),
            chosen,
            read_limits(tol, max_iterations, limits),
            dtype,
            members,
            minimum_norm,
            read_starts(starts, layout, reading),
            seed,
        )
        axis.check_all_used()
        _check_result(task.traced(dtype)[0], task)
        return task

    with xla.precision(dtype):
        task = first_reading(attempt, hasattr(model, "prepare"))
        if sigma_x is not None:
            task.criterion = _orthogonal(task, sigma_x)
    if dtype == np.float32:
        _check_spacing(task.x)
    return task


def read_dtype(dtype: Any) -> np.dtype:
    """Read the `dtype` option."""
    chosen = np.dtype(np.float64 if dtype is None else dtype)
    if chosen not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float64 or float32, not {chosen}.")
    return chosen


def _orthogonal(task: Task, sigma_x: Any) -> Orthogonal:
    """The criterion for errors in variables, if the task can have it."""
    if task.criterion != Squares(task.noise.known) or task.y.dtype.kind == "c":
        raise ValueError("sigma_x needs real data, least squares and independent noise.")
    if not task.noise.option:
        raise ValueError("sigma_x needs sigma, or weights if only their ratio is known.")
    x = task.x.select(0).cast(task.dtype)
    if len(x) != 1 or x[0].shape[: len(task.shape)] != task.shape or x[0].dtype.kind != "f":
        raise ValueError("sigma_x needs an x that is one array, with a row for each sample of y.")
    deviation = as_float(read_noise({"sigma_x": sigma_x}, x[0].shape, lambda _: None).array)
    if np.any(~(deviation >= 0) & ~np.isnan(x[0])) or np.isinf(deviation).any():
        raise ValueError("sigma_x must be finite, and zero or more.")
    model, constants = task.traced(task.dtype)
    values = next(iter(task.each())).values.astype(task.dtype)
    if not np.all(_treats_rows_apart(model, constants, values, x[0])):
        raise ValueError(
            "sigma_x needs a model whose every sample depends on its own row of x alone."
        )
    return Orthogonal(
        task.noise.known, sigma_x=np.broadcast_to(np.nan_to_num(deviation), x[0].shape)
    )


@functools.partial(jax.jit, static_argnums=0)
def _treats_rows_apart(model: Model, constants: Any, values: Any, x: Any) -> Any:
    """Whether the samples in a random half stay as they are when the other rows of `x` move."""
    shape = model.shape
    still = np.random.default_rng(0).random(shape) < 0.5
    change = np.where(still.reshape(shape + (1,) * (x.ndim - len(shape))), 0, 1) + 0 * x
    moved = jax.jvp(lambda x: model.value(constants, values, [x]), (x,), (change,))[1]
    return ~(still & (abs(moved) > 0))


def _flat_values(leaves: Iterable[np.ndarray], own: Sequence[bool], members: Any) -> Any:
    arrays = [as_float(a) if isinstance(a, np.ma.MaskedArray) else a for a in leaves]
    if any(own):
        return JoinedRows(arrays, own, members)
    return np.concatenate(arrays, axis=None, dtype=np.float64)


def _check_result(model: Model, task: Task) -> None:
    results = model.program.out_avals
    if task.criterion.results == 2 and [result.shape for result in results] != [task.shape] * 2:
        raise TypeError(
            f"noise='model' needs the model to return (mean, variance), each of shape {task.shape}."
        )
    result = results[0]
    if task.criterion.results == 1 and model.shape != task.shape:
        whose = "y" if task.members is None else "each member of y"
        hint = "They must be the same, with the samples along the first axis."
        if task.members is not None and result.shape[:1] == (task.members,):
            hint = "Name in `batched` whatever differs among the members, as in batched=('x',)."
        raise ValueError(
            f"The model returns shape {result.shape}, but {whose} has {task.shape}. {hint}"
        )
    if (result.dtype.kind == "c") != (task.y.dtype.kind == "c"):
        kinds = ("complex", "real") if result.dtype.kind == "c" else ("real", "complex")
        raise TypeError(
            f"The model is {kinds[0]}, but y is {kinds[1]}. Make both complex, or take the real "
            "part or the magnitude of the complex one."
        )


def _check_spacing(x: Inputs) -> None:
    """Refuse an `x`, such as seconds since 1970, whose samples float32 would run together."""
    one = x.select(0)
    for path, array in zip(x.tree.paths("x"), one.arrays, strict=True):
        if array.size > 1 and array.dtype.kind in "iuf" and not x.reading.keeps(array.dtype):
            values = as_float(array)
            distinct = np.unique(values[np.isfinite(values)])
            if len(distinct) > 1:
                error = np.finfo(np.float32).eps * np.max(np.abs(distinct))
                if error > 0.25 * np.ptp(distinct) / len(distinct):
                    raise ValueError(
                        f"float32 is too coarse for the spacing of {path}. "
                        "Subtract its first value, or fit in float64."
                    )
