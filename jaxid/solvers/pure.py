"""`least_squares` and `minimize`: the solvers as pure functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_float
from jaxid.base.parameters import Layout, Names
from jaxid.base.reading import Reading, first_reading, read_model
from jaxid.solvers import curvature, messages
from jaxid.solvers.methods import Method, read_method
from jaxid.solvers.minimiser import Minimiser, Numbers
from jaxid.solvers.objective import MOST_DENSE
from jaxid.solvers.status import Status, warn
from jaxid.solvers.stopping import Limits, read_limits

Function = Callable[[Any, Any], Any]


class Solution(NamedTuple):
    """What a pure solver returns. It is a pytree."""

    params: Any
    success: Any
    status: Any  # a `Status`, or its number under a JAX transformation
    cost: Any  # for `least_squares`, the sum of squared residuals
    iterations: Any
    path: Any = None  # with `record`: `params` with a leading axis, from the start to the end


def least_squares(
    residual: Function,
    p0: Any,
    args: Any = None,
    *,
    bounds: Any = None,
    fixed: Names = (),
    log: Names = (),
    method: Any = "lm",
    tol: Any = None,
    max_iterations: int | None = None,
    seed: int = 0,
    record: bool = False,
) -> Solution:
    """Minimise the sum of squares of `residual(p, args)`, an array or a pytree of arrays.

    The options are those of `fit`, and `record` keeps the best point after each iteration as
    `path`. With concrete arguments this computes in float64, returns NumPy, raises on bad input
    and warns of a failure. Under `jit`, `vmap` or `grad` it follows the caller's precision and
    only reports, through `success` and `status`. Derivatives of the solution come from the
    implicit function theorem, and reach `args`, `bounds`, fixed parameters and whatever
    `residual` closes over.

    >>> import jax, jaxid
    >>> root = lambda a: jaxid.least_squares(lambda p, a: p**2 - a, 1.0, a).params
    >>> print(f"{root(4.0):.6f} {jax.grad(root)(4.0):.6f}")
    2.000000 0.250000
    """
    return _solve(residual, p0, args, bounds, fixed, log, method, tol, max_iterations, seed, record)


def minimize(
    cost: Function,
    p0: Any,
    args: Any = None,
    *,
    bounds: Any = None,
    constraints: Function | None = None,
    fixed: Names = (),
    log: Names = (),
    method: Any = None,
    tol: Any = None,
    max_iterations: int | None = None,
    seed: int = 0,
    record: bool = False,
) -> Solution:
    """Minimise `cost(p, args)`, a number. All else is as for `least_squares`.

    The default method is "bfgs", or "lbfgs" for more than 200 parameters. `constraints(p, args)`
    gives values that must stay zero or more. They need a method without derivatives, by default
    "box", and a start that meets them.

    >>> import jaxid
    >>> print(jaxid.minimize(lambda p, a: (p - a) ** 2 + 1, 0.0, 3.0).params)
    3.0
    """
    options = bounds, fixed, log, method, tol, max_iterations, seed, record
    return _solve(cost, p0, args, *options, scalar=True, constraints=constraints)


def _solve(
    function: Function,
    p0: Any,
    args: Any,
    bounds: Any,
    fixed: Names,
    log: Names,
    method: Any,
    tol: Any,
    max_iterations: int | None,
    seed: int,
    record: bool,
    scalar: bool = False,
    constraints: Function | None = None,
) -> Solution:
    def read(reading: Reading) -> tuple[Layout, Minimiser, Numbers, Limits]:
        dtype = jax.dtypes.canonicalize_dtype(float)
        layout, values = reading.flat(p0, fixed, log)
        args_tree, arrays = reading.inputs(args)
        arrays = [_cast(reading, array, dtype) for array in arrays]
        model, constants = read_model(function, layout, args_tree, arrays)
        fence, own = (
            read_model(constraints, layout, args_tree, arrays) if constraints else (None,) * 2
        )
        count = len(layout.names)
        if scalar and model.samples != 1:
            raise ValueError(f"cost must return one real number, not {model.samples}.")
        if not scalar and model.samples < count:
            raise ValueError(
                f"There are fewer residuals ({model.samples}) than free parameters ({count})."
            )
        chosen = (
            _for_scalar(method, seed, count, bool(fence)) if scalar else read_method(method, seed)
        )
        limits = read_limits(tol, max_iterations, Limits(max_iterations=chosen.max_iterations))
        rows = min(int(limits.max_iterations), 200_000) + 2 if record else 0
        inputs = Numbers(values.astype(dtype), *layout.box(bounds, dtype), constants, own, arrays)
        return layout, Minimiser(model, fence, chosen, scalar, rows), inputs, limits

    if not xla.is_traced(p0, args, bounds):
        with xla.precision():
            layout, minimiser, inputs, limits = first_reading(read)
            if not xla.is_traced(inputs):
                return _on_host(layout, minimiser, inputs, limits)

    with xla.precision(jax.dtypes.canonicalize_dtype(float)):
        layout, minimiser, inputs, limits = first_reading(read)
        values, cost, outcome, iterations, path = _traceable(minimiser)(inputs, limits)
        success = outcome.status == Status.CONVERGED
        path = layout.build(path) if record else None
        return Solution(layout.build(values), success, outcome.status, cost, iterations, path)


def _for_scalar(method: Any, seed: int, count: int, constrained: bool) -> Method:
    automatic = "box" if constrained else "bfgs" if count <= MOST_DENSE else "lbfgs"
    chosen = read_method(automatic if method is None else method, seed)
    if constrained and chosen.needs_derivatives:
        raise ValueError(
            f"method={chosen.name!r} cannot follow constraints. Use 'box' or another method "
            "without derivatives, or state them as bounds."
        )
    if chosen.name == "gradient":  # its step length and its stopping test need some curvature
        return dataclasses.replace(chosen, curvature=curvature.BFGS())
    if chosen.needs_residuals:
        raise ValueError(f"method={chosen.name!r} needs residuals: call least_squares.")
    return chosen


def _cast(reading: Reading, leaf: Any, dtype: Any) -> Any:
    if not isinstance(leaf, jax.core.Tracer):
        return reading.cast(leaf, dtype)
    kept = reading.keeps(leaf.dtype) if leaf.dtype.kind in "biuf" else True
    return leaf if kept else leaf.astype(dtype)


def _on_host(layout: Layout, minimiser: Minimiser, inputs: Numbers, limits: Limits) -> Solution:
    with jax.core.eval_context():
        values, cost, outcome, iterations, path = _search(minimiser, inputs, limits)
        status = Status(int(outcome.status))
        if not status.started:
            messages.check_start(layout, inputs.values, inputs.low, inputs.high)
            start = minimiser.model, inputs.constants, layout, inputs.values, inputs.args
            last = "p0 breaks the constraints." if minimiser.fence else "The cost overflows at p0."
            raise ValueError(messages.not_finite(*start) or last)
    if status != Status.CONVERGED:
        idle = [name for name, flag in zip(layout.names, outcome.no_effect, strict=True) if flag]
        distance = None if minimiser.scalar else float(outcome.distance)
        warn(messages.describe(status, iterations, distance, idle))
    params = layout.build(as_float(values, copy=True))
    path = layout.build(path.copy()) if minimiser.rows else None
    return Solution(params, status == Status.CONVERGED, status, cost[()], iterations, path)


def _search(minimiser: Minimiser, inputs: Numbers, limits: Limits) -> tuple[Any, ...]:
    """The results of one search, and of another along a kink if that has stalled."""
    numbers = np.concatenate([*inputs[:3], limits])
    packed = xla.fetch(_concrete(minimiser)(numbers, *inputs[3:]))
    values, cost, outcome, iterations, path = minimiser.packing.views(packed)
    iterations, stalled = int(iterations), int(outcome.status) == Status.STALLED
    if stalled and (method := minimiser.method.across_kinks(minimiser.model)):
        onward = dataclasses.replace(minimiser, method=method), inputs._replace(values=values)
        *found, more, rest = _search(*onward, limits)
        return *found, iterations + more, np.concatenate([path[:iterations], rest])
    return values, cost, outcome, iterations, path[: iterations + 2]


@functools.lru_cache(maxsize=128)
def _concrete(minimiser: Minimiser) -> Callable[..., Any]:
    # A cost with long matrix products needs the library fusions that a single kernel turns off.
    small = xla.fits_one_kernel(minimiser.model.program.equations)
    return (xla.compiled if small else jax.jit)(minimiser.packed)


@functools.lru_cache(maxsize=128)
def _traceable(minimiser: Minimiser) -> Callable[..., Any]:
    return jax.jit(minimiser.differentiable)
