"""Convolution of one signal or image with one kernel, as a loop over the kernel's entries.

XLA's own is made for neural networks. On the CPU it made a batch of fits with one channel in
float64 over a hundred times as slow.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base import xla
from jaxid.base.bilinear import bilinear


def replacement(equation: Any) -> Any:
    """A jaxpr to run in place of this equation, if it is such a convolution."""
    if equation.primitive.name != "conv_general_dilated" or not xla.on_cpu():
        return None
    settings, (signal, kernel) = equation.params, (atom.aval for atom in equation.invars)
    spacings = {
        n for key in ("window_strides", "lhs_dilation", "rhs_dilation") for n in settings[key]
    }
    in_order = set(settings["dimension_numbers"]) == {tuple(range(signal.ndim))}
    plain = spacings == {1} and in_order and signal.shape[:2] == kernel.shape[:2] == (1, 1)
    if not (plain and signal.dtype == equation.outvars[0].aval.dtype):
        return None

    def convolve(signal: Array, kernel: Array) -> Array:
        return _correlate(_padded(signal, settings["padding"]), kernel, axes=signal.ndim - 2)

    return jax.make_jaxpr(convolve)(signal, kernel)


def _padded(array: Array, ends: Sequence[tuple[int, int]]) -> Array:
    """`array` with zeros at the ends of its last axes."""
    widths = [(0, 0, 0)] * (array.ndim - len(ends)) + [(*pair, 0) for pair in ends]
    return lax.pad(array, jnp.zeros((), array.dtype), widths)


def _shape(signal: Any, kernel: Any, axes: int) -> tuple[int, ...]:
    pairs = zip(signal.shape[-axes:], kernel.shape[-axes:], strict=True)
    return (*signal.shape[:-axes], *[length - taps + 1 for length, taps in pairs])


def _loop(signal: Array, kernel: Array, *, axes: int) -> Array:
    """Σ signal[i + k] kernel[k] along the last `axes`, wherever the kernel fits."""
    shape, lead, taps = _shape(signal, kernel, axes), kernel.shape[:-axes], kernel.shape[-axes:]
    cut = functools.partial(lax.dynamic_slice, allow_negative_indices=False)

    def add(k: Array, total: Array) -> Array:
        places = [lax.rem(lax.div(k, math.prod(taps[i + 1 :])), taps[i]) for i in range(axes)]
        start = [0 * k] * len(lead) + places
        return total + cut(signal, start, shape) * cut(kernel, start, lead + (1,) * axes)

    return lax.fori_loop(0, math.prod(taps), add, jnp.zeros(shape, signal.dtype))


def _to_signal(cotangent: Array, _: Any, kernel: Array, *, axes: int) -> Array:
    wide = _padded(cotangent, [(taps - 1, taps - 1) for taps in kernel.shape[-axes:]])
    return _correlate(wide, jnp.flip(kernel, range(-axes, 0)), axes=axes)


def _to_kernel(cotangent: Array, signal: Array, _: Any, *, axes: int) -> Array:
    return _correlate(signal, cotangent, axes=axes)


_correlate = bilinear("correlate", _loop, _to_signal, _to_kernel)
