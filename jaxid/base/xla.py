"""Precision and compilation: the one place that knows how XLA behaves."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params
from numpy.typing import DTypeLike

FLOAT64 = np.dtype(np.float64)
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt guarded_mul imag integer_pow is_finite le lgamma log log1p logistic lt max min
    mul ne neg nextafter not or pow real rem round rsqrt select_n sign sin sinh sqrt square
    stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
LOOPS = frozenset({"scan", "while"})

# What XLA can emit inside one CPU kernel. Anything else, such as LAPACK, a sort, an FFT or a
# callback, fails to compile there, so an operation that is not listed is taken to be unsafe.
_IN_ONE_KERNEL = (
    ELEMENTWISE
    | LOOPS
    | frozenset(
        """argmax argmin bitcast_convert_type broadcast_in_dim closed_call concatenate cond
        correlate cumprod cumsum custom_jvp_call custom_vjp_call dot_general dynamic_slice
        dynamic_update_slice empty empty2 gather guided igamma integrate iota jit le_to lt_to
        optimization_barrier pad platform_index polynomial reduce reduce_and reduce_max reduce_min
        reduce_or reduce_prod reduce_sum reshape rev slice remat2 split squeeze stack tile
        transpose unstack""".split()  # noqa: SIM905
    )
)
_NEWER = jax.__version_info__ >= (0, 11)
_CHUNK = 128  # steps of a scan
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_cpu_prefer_vector_width": 512}
_LIBRARY_REDUCTION = 4096  # entries from which JAX 0.10 hands a reduction to a library
_LARGEST_PRODUCT = 4096  # entries in an operand; beyond that a library's matrix product is faster


@contextlib.contextmanager
def precision(dtype: DTypeLike = np.float64) -> Iterator[None]:
    """Compute in `dtype` on this thread, with full-precision products (no TF32) on any device."""
    with jax.enable_x64(dtype == FLOAT64), jax.default_matmul_precision(_exactness(dtype)):
        yield


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision, for code that a caller's transform may run."""
    return jnp.matmul(a, b, precision=_exactness(jnp.result_type(a, b)))


def _exactness(dtype: DTypeLike) -> str | None:
    """A CPU's float64 products are exact anyway, and asking keeps them from XLA's library.

    In a loop that library is four times as fast in JAX 0.12, and three times as slow in 0.10.
    """
    return None if _NEWER and dtype == FLOAT64 and on_cpu() else "highest"


def precision_of(array: Any) -> contextlib.AbstractContextManager[None]:
    """Keep float64 in arithmetic on a result that was left on the device."""
    return contextlib.nullcontext() if isinstance(array, np.ndarray) else precision()


def is_traced(*trees: Any) -> bool:
    """Whether any leaf belongs to a caller's `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if anything is traced, and else NumPy."""
    return jnp if is_traced(trees) else np


def on_cpu() -> bool:
    """Whether programs run on the CPU."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device or jax.default_backend()) == "cpu"


def workers() -> int:
    """How many calls to keep in flight. One for each core, and one to hide the host's work."""
    if not on_cpu():
        return 4
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (cores or 1) + 1


def walk(equations: Iterable[Any]) -> Iterator[Any]:
    """Each equation, and all those nested in it."""
    for equation in equations:
        yield equation
        for jaxpr in jaxprs_in_params(equation.params):
            yield from walk(jaxpr.eqns)


def fits_one_kernel(equations: Iterable[Any]) -> bool:
    """Whether XLA can compile these equations, loops and all, as one CPU kernel."""

    def fits(equation: Any) -> bool:
        name = equation.primitive.name
        if name == "call_hi_primitive":
            return fits_one_kernel(expansion(equation).eqns)
        if name == "dot_general":
            return max(operand.aval.size for operand in equation.invars) <= _LARGEST_PRODUCT
        return name in _IN_ONE_KERNEL

    return on_cpu() and all(map(fits, walk(equations)))


def expansion(equation: Any) -> Any:
    """The jaxpr of an operation that JAX 0.12 defines by simpler ones, such as `einsum`."""
    shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
    return jax.make_jaxpr(functools.partial(equation.primitive.to_lojax, **equation.params))(
        *shapes
    )


def slices(arrays: Sequence[Array], start: Array, size: int, axis: int = 0) -> list[Array]:
    """The same `size` rows of several long arrays, for use inside a loop.

    XLA gives up the single kernel if two operations in a loop's body each touch a long array and
    neither needs the other. So each slice here waits for the one before. For the same reason a
    loop should write to one long array only.
    """
    parts = []
    for array in arrays:
        part = lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)
        parts.append(lax.optimization_barrier(part))
        if part.size:
            never = parts[-1].ravel()[0].real.astype(np.float32) > np.inf
            start = start + never.astype(start.dtype)
    return parts


def scan_in_chunks(
    step: Callable[[Any, Any], Any], state: Any, rows: Any, count: int | None = None
) -> tuple[Any, Any]:
    """`lax.scan`, a chunk at a time.

    A loop that writes two long arrays, as one with a derivative does, cannot be one CPU kernel. The
    loop over a chunk can, which is ten times as fast.
    """
    count = len(jax.tree.leaves(rows)[0]) if count is None else count
    chunks, rest = divmod(count, _CHUNK)
    if chunks < 2:
        return lax.scan(step, state, rows, count)
    whole = jax.tree.map(lambda a: a[: count - rest].reshape(chunks, _CHUNK, *a.shape[1:]), rows)
    state, first = lax.scan(lambda s, part: lax.scan(step, s, part, _CHUNK), state, whole, chunks)
    state, last = lax.scan(step, state, jax.tree.map(lambda a: a[count - rest :], rows), rest)
    return state, jax.tree.map(
        lambda a, b: jnp.concatenate([lax.collapse(a, 0, 2), b]), first, last
    )


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, as one CPU kernel where the program allows it. Call it with concrete arrays.

    XLA otherwise dispatches each operation of a loop body by itself, which costs ten times the
    arithmetic of a small problem. The tag cannot be used under a caller's `jit`: it needs XLA's
    library fusions to be off, and only the outermost `jit` takes compiler options.
    """
    inner = jax.jit(function)
    if not on_cpu():
        return inner

    @functools.wraps(function)
    def outer(*args: Any) -> Any:
        if not fits_one_kernel(inner.trace(*args).jaxpr.eqns):
            return inner(*args)
        return _tagged(inner, args)

    return jax.jit(outer, compiler_options=_CPU_OPTIONS)


def compiled_hastily(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for a program that runs once. It is not optimised, which halves its compilation."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def fetch(result: Any) -> np.ndarray:
    """A result on the host. To sleep and be woken takes as long as a small fit, so it polls."""
    patience = time.perf_counter() + 2e-4
    while not result.is_ready() and time.perf_counter() < patience:
        pass
    return np.asarray(result)


def in_own_kernel(closed: Any, *args: Array) -> list[Any]:
    """Evaluate a jaxpr that is past all transforms, as one CPU kernel even under a caller's `jit`.

    JAX 0.12 does that by itself. In 0.10 the library fusions are on, so the jaxpr must hold nothing
    that they take: a product of two matrices, or a long reduction.
    """

    def is_taken(equation: Any) -> bool:
        sizes = [operand.aval.size for operand in equation.invars]
        if equation.primitive.name == "dot_general":
            (inner, _), _ = equation.params["dimension_numbers"]
            summed = math.prod(equation.invars[0].aval.shape[axis] for axis in inner)
            return 1 < summed < min(sizes)
        name = equation.primitive.name
        return name.startswith(("reduce", "cumsum", "arg")) and max(sizes) >= _LIBRARY_REDUCTION

    function = jaxpr_as_fun(closed)
    if _NEWER or not fits_one_kernel(closed.eqns):
        return function(*args)
    if any(map(is_taken, walk(closed.eqns))):
        return function(*args)
    return _tagged(function, lax.optimization_barrier(args))


def _tagged(function: Callable[..., Any], args: Any) -> Any:
    leaves, structure = jax.tree.flatten(args)

    # JAX 0.10 aborts the process if optimisation leaves the kernel an argument that it does not
    # read. So it also returns one entry of each, and takes no empty array.
    @jax.jit
    def kernel(*arrays: Array) -> Any:
        given = iter(arrays)
        whole = [next(given) if a.size else np.zeros(a.shape, a.dtype) for a in leaves]
        entries = [lax.slice(a, (0,) * a.ndim, (1,) * a.ndim) for a in arrays]
        return function(*jax.tree.unflatten(structure, whole)), entries

    results = kernel(*[leaf for leaf in leaves if leaf.size])
    results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier(results)[0]
