"""Roots and powers whose derivatives stay finite at zero, for states that may run empty."""

from typing import Any

from jax import lax

from jaxid.base import xla


def safe_sqrt(x: Any) -> Any:
    """The square root of `x` where it is positive, else 0, with derivatives of 0 there.

    >>> import jax, jaxid
    >>> float(jaxid.safe_sqrt(4.0)), float(jax.grad(jaxid.safe_sqrt)(0.0))
    (2.0, 0.0)
    """
    xp, x = _namespace(x)
    empty = _is_empty(x)
    return xp.where(empty, 0, xp.sqrt(xp.where(empty, 1, x)))[()]


def safe_power(x: Any, exponent: Any) -> Any:
    """`x ** exponent` where `x` is positive, else 0, with derivatives of 0 there.

    At 0 the exponents 0 and 1 are exact, so that a fitted order may start from either.
    """
    xp, x, exponent = _namespace(x, exponent)
    empty = _is_empty(x)
    edge = xp.where((exponent == 1) & (x == 0), x, xp.where(exponent == 0, 1.0, 0.0))
    return xp.where(empty, edge, xp.where(empty, 1, x) ** exponent)[()]


def _is_empty(x: Any) -> Any:
    """Nothing jumps at 0, so an integration need not watch this comparison as a switch."""
    return (lax.stop_gradient(x) if xla.is_traced(x) else x) <= 0


def _namespace(*values: Any) -> tuple[Any, ...]:
    xp = xla.namespace(values)
    return xp, *[xp.asarray(value, float) for value in values]
