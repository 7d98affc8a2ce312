"""Derivatives from values of a function alone."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxid.base.options import read_choice, read_count
from jaxid.gradients.flat import Flat

# For each formula: the multiples of the step, their weights, and the order of its error.
_FORMULAS = {
    "forward": ((1, 0), (1, -1), 1),
    "central": ((1, -1), (1 / 2, -1 / 2), 2),
    "richardson": ((1, -1, 2, -2), (2 / 3, -2 / 3, -1 / 12, 1 / 12), 4),
}


def finite_difference(
    f: Callable[[Any], Any], p: Any, method: str = "central", step: Any = None
) -> Any:
    """The derivative of `f` at `p` by differences, in the form that `jax.jacobian` gives.

    Args:
        f: A function of `p`, in JAX or plain NumPy.
        method: "forward", "central" or "richardson", whose errors are of order 1, 2 and 4 in the
            step, and which take n + 1, 2 n and 4 n evaluations.
        step: One step, or one for each name. By default each balances the formula's error against
            rounding, for a parameter that acts on the scale of its own value, or of 1 if that is 0.

    >>> from jaxid import gradients
    >>> print(gradients.finite_difference(lambda p: p["a"] ** 3, {"a": 2.0})["a"].round(6))
    12.0
    """
    multiples, weights, order = _FORMULAS[read_choice(method, "method", _FORMULAS)]
    flat = Flat(f, p)
    xp, point = flat.xp, flat.point
    steps = _steps(flat, step, np.finfo(point.dtype).eps ** (1 / (order + 1)))
    steps = (point + steps) - point  # the step that the arithmetic really takes
    total = sum(
        weight * flat.at(point + multiple * xp.diag(steps) if multiple else point[None])
        for multiple, weight in zip(multiples, weights, strict=True)
    )
    return flat.layout.build(xp.moveaxis(total, 0, -1) / steps)


def complex_step(f: Callable[[Any], Any], p: Any) -> Any:
    """The derivative as Im f(p + i h) / h, which has no cancellation and so is exact to rounding.

    `f` must be real for real `p` and analytic: `abs`, `real` and comparisons break it.
    """
    flat = Flat(f, p)
    xp, steps = flat.xp, _steps(flat, None, np.finfo(flat.point.dtype).eps ** 1.5)
    call = flat.traced if xp is jnp else flat.plain
    results = xp.stack([call(point) for point in flat.point + 1j * xp.diag(steps)], axis=-1)
    if not xp.iscomplexobj(results) or xp.iscomplexobj(call(flat.point)):
        raise TypeError("The complex step needs an f that is complex just when p is.")
    return flat.layout.build(results.imag / steps)


def random_directions(
    f: Callable[[Any], Any],
    p: Any,
    directions: int = 100,
    *,
    step: float = 1e-6,
    distribution: str = "gaussian",
    seed: int = 0,
) -> Any:
    """The estimate φ / (b μ) Σ (f(p + μ v) - f(p)) v, from b random `directions` v and a `step` μ.

    It takes b + 1 evaluations, and its variance falls as n / b for n parameters. The directions are
    "gaussian", with φ = 1, or uniform on the unit "sphere", with φ = n.
    """
    read_choice(distribution, "distribution", ("gaussian", "sphere"))
    directions = read_count(directions, "directions")
    if not step > 0:
        raise ValueError(f"step must be positive, not {step!r}.")
    flat = Flat(f, p)
    count = len(flat.point)
    vectors, factor = np.random.default_rng(seed).standard_normal((directions, count)), 1
    if distribution == "sphere":
        vectors, factor = vectors / np.linalg.norm(vectors, axis=1, keepdims=True), count
    values = flat.at(flat.point + step * np.vstack([np.zeros(count), vectors]))
    total = flat.xp.tensordot(values[1:] - values[0], vectors, (0, 0))
    return flat.layout.build(factor / (directions * step) * total)


def _steps(flat: Flat, step: Any, share: float) -> Any:
    if step is None:
        return share * flat.xp.where(flat.point == 0, 1, abs(flat.point))
    if np.shape(step) not in ((), flat.point.shape) or not np.all(np.asarray(step) > 0):
        raise ValueError(f"step must be one positive number, or {len(flat.point)} of them.")
    return np.broadcast_to(step, flat.point.shape)
