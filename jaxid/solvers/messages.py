"""What the host tells a user about a start that cannot be used or a search that has ended."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base.arrays import first_index
from jaxid.base.jacobian import Model
from jaxid.base.options import counted
from jaxid.base.parameters import Layout, abridge
from jaxid.base.program import Constants
from jaxid.solvers.status import Status


def describe(
    status: Status, iterations: int, distance: float | None, no_effect: Sequence[str]
) -> str:
    """Why a search ended. `no_effect` names the parameters that do not change the model."""
    after = f"after {counted(iterations, 'iteration')}"
    away = "short of a minimum"
    if distance is not None and 0 < distance < np.inf:
        away = f"about {distance:.2g} standard errors from a minimum"
    match status:
        case Status.CONVERGED:
            return f"Converged {after}."
        case Status.MAX_ITERATIONS:
            return f"Reached max_iterations {after}, {away}. Raise it, or give a better start."
        case Status.INTERRUPTED:
            return f"Interrupted {after}. Call resume() to continue from the best point."
        case Status.NO_EFFECT:
            return (
                f"No effect on the model at the point reached: {abridge(no_effect)}. "
                "Give a better start, or fix a parameter that the data cannot show."
            )
        case Status.SADDLE:
            return f"Stopped {after} at a saddle or a maximum. Start a little away from it."
        case Status.STALLED:
            return (
                f"Stalled {after}, {away}: no step lowers the cost. "
                "The model may have a jump, a cusp, noise or a wrong derivative here."
            )
    return {
        Status.NOT_FINITE: "The model or its Jacobian is not finite at the start.",
        Status.INVALID_START: "The start is not finite, or lies outside the bounds.",
        Status.INVALID_DATA: "The data hold an infinite value, or a negative count.",
        Status.INVALID_NOISE: "A deviation is not positive, or a weight is negative or not finite.",
        Status.TOO_FEW_POINTS: "There are fewer data points than free parameters.",
    }[status]


def check_start(layout: Layout, values: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Raise if one problem's start or bounds cannot be used, naming the parameter."""
    for name, value in zip(layout.all_names, values, strict=True):
        if np.isnan(value):
            raise ValueError(f"p0 is not finite: {name} is {value}.")
    rows = zip(layout.names, values[layout.free], low, high, layout.space.log, strict=True)
    for name, value, lowest, highest, log in rows:
        if not np.isfinite(value):
            raise ValueError(f"p0 is not finite: {name} is {value}.")
        check_bounds(name, value, lowest, highest)
        if log and value <= 0:
            raise ValueError(f"{name} is named in `log`, so it must start above 0, not {value:g}.")


def check_bounds(name: str, value: float, lowest: float, highest: float) -> None:
    """Raise if a parameter's bounds are empty, or leave out its start."""
    if not lowest < highest:
        raise ValueError(
            f"The bounds of {name} are ({lowest:g}, {highest:g}), but the lower must be below "
            "the upper. To hold a parameter, name it in `fixed`."
        )
    if not lowest <= value <= highest:
        raise ValueError(
            f"{name} starts at {value:g}, outside its bounds ({lowest:g}, {highest:g})."
        )


def not_finite(
    model: Model,
    constants: Constants,
    layout: Layout,
    values: np.ndarray,
    x: Sequence[np.ndarray],
    used: Any = True,
) -> str | None:
    """Where the model or a derivative is not finite at the start, among the `used` samples."""
    value = np.asarray(jax.jit(model.value)(constants, values, x))
    if (bad := used & ~np.isfinite(value)).any():
        gaps = any(leaf.dtype.kind == "f" and not np.isfinite(leaf).all() for leaf in x)
        return (
            f"The model is not finite at the start: it gives {value[bad][0]} at sample "
            f"{first_index(bad) or 0}, one of {bad.sum()} such. "
            + ("x holds NaN or inf; to skip a sample, put NaN in y." if gaps else "Check p0.")
        )
    point = model.space.to_point(jnp.asarray(values[layout.free]))
    columns = jax.jit(model.linearise)(constants, values, x, point)[1]
    for name, column in zip(layout.names, columns, strict=True):
        if (bad := used & ~np.isfinite(column)).any():
            return (
                f"The model's derivative by {name} is not finite at the start, at sample "
                f"{first_index(bad) or 0}. A square root or a power at 0 does this."
            )
    return None
