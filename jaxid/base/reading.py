"""Reading a user's `function(p, x)` and its arguments."""

import contextlib
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_array, as_float, as_real
from jaxid.base.jacobian import Model
from jaxid.base.parameters import Layout, Names, abridge, flatten_parameters, layout_of
from jaxid.base.program import Constants, trace
from jaxid.base.source import JITTED, source_key
from jaxid.base.tree import Tree, flatten

T = TypeVar("T")

_NUMBER = (int, float, complex, np.number)
_TRACED: weakref.WeakKeyDictionary[Any, dict[Any, list[Any]]]
_TRACED = weakref.WeakKeyDictionary()


class Reading(NamedTuple):
    """How to present containers that a model may mean in two ways."""

    integers: bool = False  # integers in x may stay so, to index with; else they become floats
    columns: bool = False  # a DataFrame, or a Series in p, is a dict; else an array
    vectors: bool = False  # a list of numbers in p is an array; else a list

    def parameters(self, p: Any) -> tuple[Tree, list[Any]]:
        """The structure and the numbers of `p`."""
        if self.columns:
            p = _map_containers(lambda table: dict(table.items()), _is_labelled, p)
        if self.vectors:
            p = _map_containers(lambda node: as_array(node, "p0"), _is_numbers, p)
        return flatten_parameters(p)

    def flat(self, p: Any, fixed: Names = (), log: Names = ()) -> tuple[Layout, Any]:
        """The names of the parameters, and their values as one vector, which may be traced."""
        tree, leaves = self.parameters(p)
        layout = layout_of(tree, [leaf.shape for leaf in leaves], fixed, log)
        xp = xla.namespace(leaves)
        values = xp.concatenate([xp.ravel(as_real(leaf, "p")) for leaf in leaves])
        return layout, layout.holding(values, fixed)

    def point(self, p: Any, fixed: Names = (), log: Names = ()) -> tuple[Layout, Any]:
        """As `flat`, for values at which a function is to be evaluated."""
        layout, values = self.flat(p, fixed, log)
        if isinstance(values, np.ndarray):
            if bad := [layout.all_names[i] for i in np.flatnonzero(~np.isfinite(values))]:
                raise ValueError(f"p must be finite, but {abridge(bad)} is not.")
            if bad := [name for name in layout.logged if values[layout.select(name, "log")] <= 0]:
                raise ValueError(f"log names {abridge(bad)}, which must then be positive.")
        return layout, values

    def inputs(self, x: Any) -> tuple[Tree, list[Any]]:
        """The structure and the arrays of `x`, which are not yet cast."""
        if self.columns:
            x = _map_containers(_columns, lambda node: hasattr(node, "select_dtypes"), x)
        return flatten(x, self._read_input)

    def cast(self, leaf: np.ndarray, dtype: Any, copy: bool = False) -> np.ndarray:
        """One array of `x` as the model gets it."""
        if self.keeps(leaf.dtype):
            if isinstance(leaf, jax.Array):  # a block of a batch that is on its device
                return leaf
            wide = bool if leaf.dtype.kind == "b" else jax.dtypes.canonicalize_dtype(int)
            return np.array(leaf, wide, copy=copy or None)
        return as_float(leaf, dtype, copy)

    def keeps(self, dtype: np.dtype) -> bool:
        """Whether arrays of this dtype stay as they are."""
        return dtype.kind == "b" or (self.integers and dtype.kind in "iu")

    def _read_input(self, node: Any) -> Any:
        if isinstance(node, jax.core.Tracer):
            return node
        if isinstance(node, bool) or (self.integers and isinstance(node, int)):
            return None
        if isinstance(node, jax.Array) and jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key):
            return None
        if isinstance(node, (*_NUMBER, range)) or hasattr(node, "__array__") or _is_table(node):
            return None if isinstance(node, str) else as_array(node, "x")
        return None


def first_reading(attempt: Callable[[Reading], T], integers: bool = False) -> T:
    """`attempt(reading)` for the first reading that the model takes, `integers` first if asked."""
    errors = []
    for choices in itertools.product((integers, not integers), (False, True), (False, True)):
        try:
            return attempt(Reading(*choices))
        except (TypeError, IndexError, KeyError, AttributeError) as error:
            errors.append(error)
    raise errors[0]


def read_model(
    function: Callable[[Any, Any], Any], layout: Layout, x_tree: Tree, x: Sequence[Any]
) -> tuple[Model, Constants]:
    """Trace `function(p, x)` at the current precision, for arrays with the shapes of `x`.

    A jitted function is traced once, as JAX itself does. A plain one is traced again unless its
    source shows that nothing has changed, and an object unless its method `fingerprint(p, x)`
    gives the same key.
    """
    dtype = jax.dtypes.canonicalize_dtype(float)
    key: Any = layout, x_tree, dtype, *[(a.shape, a.dtype) for a in x]
    if type(function) is JITTED:
        known = _TRACED.setdefault(function, {}).setdefault(key, [])
    elif (mark := _fingerprint(function, layout, x_tree, x)) is not None:
        known = slot(mark, key)
    else:
        return _read(function, layout, x_tree, x)
    if not known:
        model, constants = _read(function, layout, x_tree, x)
        if any(isinstance(array, jax.core.Tracer) for array in constants.arrays):
            return model, constants
        own = [
            array.copy() if isinstance(array, np.ndarray) else array for array in constants.arrays
        ]
        known.append((model, constants._replace(arrays=tuple(own))))
    return known[0]


@functools.lru_cache(maxsize=256)
def slot(*key: Hashable) -> list[Any]:
    """A place for one trace, which is empty the first time that this key is given."""
    return []


def _fingerprint(function: Any, layout: Layout, x_tree: Tree, x: Sequence[Any]) -> Any:
    if not hasattr(function, "fingerprint"):
        return source_key(function) if layout.tree.is_plain() and x_tree.is_plain() else None
    dtype = jax.dtypes.canonicalize_dtype(float)
    p = layout.tree.build(jax.ShapeDtypeStruct(shape, dtype) for shape in layout.space.shapes)
    with advice():
        return function.fingerprint(
            p, x_tree.build(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in x)
        )


def _read(
    function: Callable[[Any, Any], Any], layout: Layout, x_tree: Tree, x: Sequence[Any]
) -> tuple[Model, Constants]:
    _check_signature(function)
    dtype, count = jax.dtypes.canonicalize_dtype(float), len(layout.space.shapes)

    def model(*leaves: Any, floats: Sequence[int]) -> Any:
        inputs = [a.astype(dtype) if i in floats else a for i, a in enumerate(leaves[count:])]
        result = function(layout.tree.build(leaves[:count]), x_tree.build(inputs))
        if result is None:
            raise TypeError("The model returned None. Is its `return` missing?")
        return result

    def traced(*floats: int) -> tuple[Model, Constants]:
        shapes = [(shape, dtype) for shape in layout.space.shapes] + [(a.shape, a.dtype) for a in x]
        inputs = itertools.starmap(jax.ShapeDtypeStruct, shapes)
        with advice():
            program, constants, _ = trace(functools.partial(model, floats=floats), *inputs)
        return Model(program, layout.space), constants

    # Integer arithmetic overflows, so only the arrays that the model needs as integers stay so.
    found, floats = traced(), list[int]()
    for i, array in enumerate(() if hasattr(function, "prepare") else x):
        if array.dtype.kind in "iu":
            with contextlib.suppress(TypeError, IndexError, ValueError):
                found = traced(*floats, i)
                floats.append(i)
    return found


def _check_signature(function: Any) -> None:
    if not callable(function):
        raise TypeError(f"The model must be a function of (p, x), not {type(function).__name__}.")
    if isinstance(function, types.FunctionType):
        signature = inspect.signature(function, follow_wrapped=False)
        try:
            signature.bind("p", "x")
        except TypeError:
            raise TypeError(
                f"The function must take (p, x), but takes {signature}. All the parameters come "
                "first, as one dict or array, and x follows even if it is not used."
            ) from None


@contextlib.contextmanager
def advice() -> Iterator[None]:
    """Turn JAX's errors about traced values into advice on what to write."""
    try:
        yield
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            "The model passes a traced value to NumPy or SciPy, which cannot be differentiated. "
            "Write it with jax.numpy: jnp.exp for numpy.exp, jax.scipy.special for scipy.special, "
            "and jnp.asarray(table)[i] to index a NumPy array."
        ) from error
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            "The model branches on a parameter or on x with `if`, `while`, `min` or `max`. "
            "Write jnp.where(condition, a, b), jnp.minimum, jnp.maximum or jax.lax.cond instead."
        ) from error
    except (jax.errors.ConcretizationTypeError, jax.errors.NonConcreteBooleanIndexError) as error:
        raise TypeError(
            "The model needs the value of a traced array, as `math.exp`, `float` and `x[mask]` do. "
            "Write it with jax.numpy: jnp.exp for math.exp, and jnp.where(mask, a, b) to select."
        ) from error


def _is_numbers(node: Any) -> bool:
    return type(node) in (list, tuple) and bool(node) and all(isinstance(n, _NUMBER) for n in node)


def _is_labelled(node: Any) -> bool:
    """Whether `node` is a Series or a DataFrame whose keys are names."""
    return hasattr(node, "iloc") and all(isinstance(key, str) for key in node.keys())  # noqa: SIM118


def _is_table(node: Any) -> bool:
    """Whether `node` is a sequence of numbers, or a list of rows of one shape."""
    if type(node) not in (list, tuple) or not node:
        return False
    if all(entry is None or isinstance(entry, _NUMBER) for entry in node):
        return type(node) is list or _is_numbers(node)
    rows = type(node) is list and all(
        isinstance(row, list | tuple) or hasattr(row, "__array__") for row in node
    )
    return (
        rows
        and not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(node))
        and len({np.shape(row) for row in node}) == 1
    )


def _columns(frame: Any) -> dict[Any, Any]:
    return dict(frame.select_dtypes(["number", "bool"], exclude="timedelta").items())


def _map_containers(change: Callable[[Any], Any], chosen: Callable[[Any], bool], tree: Any) -> Any:
    structure, nodes = flatten(tree, lambda node: node if chosen(node) else None)
    return structure.build(map(change, nodes))
