"""The stopping tests of the dense solver, applied to a sparse problem."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.solvers import stopping
from jaxid.solvers.directions import Outlook
from jaxid.solvers.quadratic import Solve
from jaxid.solvers.stopping import Context, Gauge, Limits
from jaxid.sparse.normal import Local
from jaxid.sparse.steps import Step


class Verdict(NamedTuple):
    """What the tests say of a step, were it the undamped one."""

    converged: Any
    minimum: Any
    distance: Any  # its length, in standard errors
    unresolved: Any  # whether its effect on the cost is rounding error


class _Slope(NamedTuple):
    """All that the tests read of a `Quadratic`."""

    squares: float
    gradient: np.ndarray
    norms: np.ndarray


def judge(
    point: np.ndarray, local: Local, step: Step, rate: float, context: Context, limits: Limits
) -> Verdict:
    """Test a step. `rate` is the factor by which the length of the steps last fell."""
    arguments = _padded(point), _slope(local), _padded(step.move), step.predicted, float(rate)
    return Verdict(*map(np.asarray, _judge(*arguments, context, limits)))


def without_effect(
    point: np.ndarray, local: Local, scale: np.ndarray, context: Context, converged: bool
) -> np.ndarray:
    """Which unknowns leave the residuals as they are. `scale` holds the greatest `local.norms`."""
    flags = _without_effect(_padded(point), _slope(local), _padded(scale), context, converged)
    return np.asarray(flags)[: len(point)]


def _slope(local: Local) -> _Slope:
    return _Slope(local.squares, _padded(local.gradient), _padded(local.norms))


def _padded(vector: np.ndarray) -> np.ndarray:
    """Unknowns without effect change no test, and let many sizes share compiled code."""
    padded = np.zeros(max(1 << (len(vector) - 1).bit_length(), 1024))
    padded[: len(vector)] = vector
    return padded


@jax.jit
def _judge(
    point: Any, local: Any, move: Any, decrease: Any, rate: Any, context: Context, limits: Limits
) -> Verdict:
    scale = jnp.where(local.norms > 0, local.norms, 1)
    unused: Any = None
    full = Solve(step=scale * move, decrease=decrease, inverse=unused)
    outlook = Outlook(local, scale, local.norms > 0, full, below=unused, above=unused)
    gauge = Gauge.at(point, local, context)
    return Verdict(
        converged=stopping.has_converged(outlook, gauge, context, limits, rate),
        minimum=stopping.is_minimum(outlook, gauge, context),
        distance=jnp.sqrt(decrease) / gauge.deviation,
        unresolved=~(decrease > gauge.resolution),
    )


@jax.jit
def _without_effect(point: Any, local: Any, scale: Any, context: Context, converged: Any) -> Any:
    gauge = Gauge.at(point, local, context)
    return stopping.without_effect(local, scale, gauge, context, converged)
