"""`check_gradient`: derivatives against each other, and against differences."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.gradients.flat import Flat, columns
from jaxid.gradients.sweep import Sweep, sweep
from jaxid.gradients.verdict import Finding, GradientCheck, Verdict

_MOST_ROWS = 256  # of a Jacobian by reverse mode, which takes a pass for each


def check_gradient(
    f: Callable[[Any], Any], p: Any, *, reference: Any = None, order: int = 1, rtol: float = 1e-5
) -> GradientCheck:
    """Check the derivatives of `f` at `p`: reverse mode, forward mode and a `reference`.

    Each is compared with central differences over a sweep of steps. A derivative fails if it is
    off by more than the differences' own error can explain. Where they are too unsure to judge, as
    at a kink, the verdict is "cannot tell". The result is true only on a pass.

    Args:
        f: A function of `p`. For a scalar the gradient is checked, and otherwise the Jacobian. With
            a `reference` it may be plain NumPy.
        p: Any pytree of numbers.
        reference: Your own derivative, or a function of `p` that gives it: a pytree as
            `jax.jacobian` returns, or an array with the parameters last, in the order written.
        order: 2 checks the Hessian of a scalar `f`, against differences of its gradient. That
            gradient is checked first, and its check is the result unless it passes.
        rtol: The relative error that counts as wrong.

    >>> import jax.numpy as jnp, jaxid
    >>> cost = lambda p: p["a"] * jnp.sin(p["b"])
    >>> by_hand = lambda p: {"a": jnp.sin(p["b"]), "b": 1.01 * p["a"] * jnp.cos(p["b"])}
    >>> check = jaxid.check_gradient(cost, {"a": 2.0, "b": 1.0}, reference=by_hand)
    >>> print(check.verdict, check.failed)
    fail ('b',)
    """
    if order not in (1, 2):
        raise ValueError(f"order must be 1, or 2 for the Hessian, not {order!r}.")
    if not 0 < rtol < 1:
        raise ValueError(f"rtol must lie between 0 and 1, not {rtol!r}.")
    flat = Flat(f, p)
    if flat.xp is not np:
        raise TypeError("check_gradient needs concrete values, so call it outside jit and grad.")
    with xla.precision():
        if callable(reference):
            reference = reference(flat.layout.build(flat.point.copy()))
        if order == 1:
            return _check(flat, reference, rtol)
        if flat.at(flat.point[None])[0].shape:
            raise ValueError("order=2 checks a Hessian, so f must return a scalar.")
        first = _check(flat, None, rtol)
        if not first:
            return first
        mode = jax.jacfwd if "forward" in first.derivatives else jax.grad
        slope = mode(flat.traced)
        gradient = Flat(
            lambda p: slope(columns(flat.layout, p, (), "p")), flat.layout.build(flat.point)
        )
        return _check(gradient, _square(flat, reference), rtol, "Hessian")


def _check(flat: Flat, reference: Any, rtol: float, kind: str = "") -> GradientCheck:
    point, value = flat.point, flat.at(flat.point[None])[0]
    if not np.isfinite(value).all():
        raise ValueError("f is not finite at p, so it has no derivative there.")
    centre = _real(value.ravel())

    found, skipped = {}, {}
    modes = {"reverse": (_reverse, _rows(len(centre))), "forward": (_forward, slice(None))}
    for name, (mode, chosen) in modes.items():
        try:
            part = flat.transformed(mode)
        except Exception as error:  # f itself has run, so it is the mode that does not apply
            skipped[name] = str(error).strip().partition("\n")[0].partition(". ")[0]
            continue
        found[name] = np.ma.masked_all((len(centre), len(point)))
        found[name][chosen] = part
    if reference is not None:
        table = columns(flat.layout, reference, value.shape, "reference").reshape(-1, len(point))
        table = table.astype(complex if np.iscomplexobj(value) else float)
        found["reference"] = np.ma.asarray(_real(table.T).T)
    if not found:
        raise TypeError(
            f"JAX cannot differentiate f, and there is no reference to check. {skipped['forward']}."
        )

    def at(points: np.ndarray) -> np.ndarray:
        return _real(flat.at(points).reshape(len(points), -1))

    sizes = np.where(point == 0, 1, abs(point))
    effects = [np.ma.masked_invalid(abs(table) * sizes).filled(0) for table in found.values()]
    negligible = 1e-12 * np.max(effects, axis=(0, 2))[:, None] / sizes
    findings = [
        _judge(
            sweep(at, point, centre, i),
            {name: table[:, i] for name, table in found.items()},
            negligible[:, i],
            rtol,
        )
        for i in range(len(point))
    ]
    shape = (*value.shape, *[2] * np.iscomplexobj(value), len(point))
    derivatives = {name: table.filled(np.nan).reshape(shape) for name, table in found.items()}
    derivatives["differences"] = np.stack([f.estimate for f in findings], axis=-1).reshape(shape)
    kind = kind or ("Jacobian" if value.shape else "gradient")
    return GradientCheck(
        kind, dict(zip(flat.layout.names, findings, strict=True)), derivatives, skipped
    )


def _forward(function: Callable[[Array], list[Array]]) -> Callable[[Array], list[Array]]:
    return jax.jacfwd(lambda values: [_real(function(values)[0].ravel())])


def _reverse(function: Callable[[Array], list[Array]]) -> Callable[[Array], list[Array]]:
    def some(values: Array) -> list[Array]:
        results = _real(function(values)[0].ravel())
        return [results[_rows(len(results))]]

    return jax.jacrev(some)


def _rows(count: int) -> np.ndarray:
    """The rows of a Jacobian that reverse mode checks."""
    return np.unique(np.linspace(0, count - 1, _MOST_ROWS).round().astype(int))


@np.errstate(all="ignore")
def _judge(
    found: Sweep, claims: dict[str, np.ma.MaskedArray], negligible: np.ndarray, rtol: float
) -> Finding:
    """The verdict on one parameter. Each result is judged on its own scale."""
    usable = np.isfinite(found.uncertainty)
    scale = np.where(usable, np.fmax(abs(found.estimate), found.slope), 0)
    scale = np.maximum(scale, 1e-3 * scale.max())  # a result that has faded has fewer digits
    allowed = rtol * scale + 10 * found.uncertainty + negligible
    resolved = found.uncertainty <= 10 * rtol * scale
    # A parameter without effect: nothing but rounding shows.
    idle = abs(found.estimate) <= 10 * found.uncertainty
    idle &= found.uncertainty * found.steps[0] <= 1e-6 * found.level
    telling = resolved | idle | (found.uncertainty <= 1e-2 * scale)
    errors, curves, wrong = {}, {}, []
    for name, claim in claims.items():
        made, values = ~np.ma.getmaskarray(claim), claim.filled(0)
        gap = np.nan_to_num(abs(values - found.estimate), nan=np.inf, posinf=np.inf)
        if np.any(made & (gap > allowed) & telling):
            wrong.append(name)
        idle &= ~made | (abs(values) <= negligible)
        unit = np.where(scale > 0, scale, np.where(values == 0, 1, abs(values)))
        errors[name] = float(np.max((gap / unit)[made]))
        curves[name] = np.max((abs(found.central - values) / unit)[:, made], axis=1)
    sure = np.all(resolved | idle)
    verdict = Verdict.FAIL if wrong else Verdict.PASS if sure else Verdict.CANNOT_TELL
    spread = np.where(idle, 0, found.uncertainty / np.where(scale > 0, scale, 1))
    return Finding(
        verdict, tuple(wrong), found.estimate, float(spread.max()), errors, found.steps, curves
    )


def _real(array: Any) -> Any:
    """Each complex entry of the last axis as two real ones."""
    xp = xla.namespace(array)
    if not xp.iscomplexobj(array):
        return array
    return xp.stack([array.real, array.imag], axis=-1).reshape(*array.shape[:-1], -1)


def _square(flat: Flat, reference: Any) -> Any:
    """A Hessian, given as a matrix or as `jax.hessian` nests it, with its rows along one axis."""
    if reference is None or hasattr(reference, "shape") or np.isscalar(reference):
        return reference
    layout = flat.layout
    places = layout.build(np.arange(len(flat.point)))
    if type(reference) is list and type(places) is not list:
        return reference
    read = functools.partial(columns, layout, name="reference")
    rows = jax.tree.map(
        lambda place, row: np.moveaxis(read(row, np.shape(place)), -1, 0), places, reference
    )
    return read(rows, flat.point.shape).T
