"""Parameters: from the user's pytree and names to the vector that a solver searches."""

import dataclasses
import difflib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.arrays import as_array, as_float, as_real
from jaxid.base.tree import Tree, flatten, is_within

Names = str | int | Iterable[str | int]

_NO_NUMBERS = "p0 holds no numbers, or is of a class that is not registered as a JAX pytree"


@dataclasses.dataclass(frozen=True)
class Space:
    """All that a compiled solver knows of the parameters. It holds no names and no values.

    *Values* are all the parameters, flattened. A *point* is the free ones, on the scale on which
    they are searched.
    """

    shapes: tuple[tuple[int, ...], ...]
    free: tuple[int, ...]  # positions among the values
    log: tuple[bool, ...]  # for each free parameter

    @property
    def size(self) -> int:
        """How many values there are."""
        return sum(map(math.prod, self.shapes))

    def split(self, values: Any) -> list[Any]:
        """Cut the last axis of `values` into the leaves."""
        leaves, start, lead = [], 0, values.shape[:-1]
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaves.append(
                values[..., start:stop].reshape(lead + shape) if shape else values[..., start]
            )
            start = stop
        return leaves

    def to_point(self, free_values: Array) -> Array:
        """Take free values, or their bounds, to the scale of the search."""
        if not any(self.log):
            return free_values
        log = np.array(self.log)
        return jnp.where(log, jnp.log(jnp.where(log, jnp.maximum(free_values, 0), 1)), free_values)

    def from_point(self, point: Array) -> Array:
        """The free values at `point`."""
        if not any(self.log):
            return point
        log = np.array(self.log)
        return jnp.where(log, jnp.exp(jnp.where(log, point, 0)), point)

    def snap(self, point: Array, at_bound: Array, low: Array, high: Array) -> Array:
        """`from_point`, with a value on its bound exactly that bound, which exp(log) is not."""
        inside = jnp.clip(self.from_point(point), low, high) if any(self.log) else point
        return jnp.where(at_bound < 0, low, jnp.where(at_bound > 0, high, inside))

    def take(self, values: Array) -> Array:
        """The free ones among `values`."""
        return values if len(self.free) == len(values) else values[np.array(self.free)]

    def put(self, values: Array, free_values: Array) -> Array:
        """`values` with the free ones replaced."""
        if len(self.free) == len(values):
            return free_values
        source = np.arange(len(values))
        source[list(self.free)] = len(values) + np.arange(len(self.free))
        return jnp.concatenate([values, free_values])[source]


class Layout:
    """The names and places of the parameters in a pytree. Get one from `layout_of`."""

    def __init__(
        self, tree: Tree, shapes: tuple[tuple[int, ...], ...], fixed: tuple, log: tuple
    ) -> None:
        self.tree = tree
        self.leaf_names = ["p" + path if path[:1] in ("", "[") else path for path in tree.paths()]
        self.all_names = tuple(
            f"{leaf}[{', '.join(map(str, index))}]" if index else leaf
            for leaf, shape in zip(self.leaf_names, shapes, strict=True)
            for index in np.ndindex(shape)
        )
        self._places = {name: i for i, name in enumerate(self.all_names)}
        held = {i for name in fixed for i in self.select(name, "fixed")}
        logged = {i for name in log for i in self.select(name, "log")}
        free = tuple(i for i in range(len(self.all_names)) if i not in held)
        if not free:
            cause = "every parameter is fixed" if held else _NO_NUMBERS
            raise ValueError(f"There is nothing to fit: {cause}.")
        self.space = Space(shapes, free, tuple(i in logged for i in free))
        self.names = tuple(self.all_names[i] for i in free)
        self.fixed = tuple(self.all_names[i] for i in sorted(held))
        self.logged = tuple(self.all_names[i] for i in free if i in logged)
        self.free = np.array(free)
        self._unbounded = np.broadcast_to(-np.inf, len(free)), np.broadcast_to(np.inf, len(free))
        self._selected: dict[Any, np.ndarray] = {}

    def select(self, name: str | int, option: str) -> list[int]:
        """The positions of the values that `name` covers. `option` is for the error message."""
        path = name if isinstance(name, str) else f"p[{name}]"
        if path.endswith("]") and path in self._places:  # thousands may be named one by one
            return [self._places[path]]
        spellings = (path, "p" + path) if path.startswith("[") else (path,)
        found = [
            i
            for i, candidate in enumerate(self.all_names)
            if any(is_within(candidate, spelling) for spelling in spellings)
        ]
        if not found:
            close = difflib.get_close_matches(path, self.all_names, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(
                f"{option} names {name!r}, which is not a parameter.{hint} "
                f"The parameters are {abridge(self.all_names)}."
            )
        return found

    def holding(self, values: Any, fixed: Names) -> Any:
        """`values`, with those that the `fixed` option gives, if it is a dict."""
        for name, value in fixed.items() if isinstance(fixed, Mapping) else ():
            where, option = np.array(self.select(name, "fixed")), f"fixed[{name!r}]"
            given = as_real(value, option).ravel()
            if isinstance(value, bool) or given.size not in (1, len(where)):
                raise ValueError(f"{option} must be the value to hold, not {value!r}.")
            if xla.is_traced(values, given):
                values = jnp.asarray(values).at[where].set(given)
            else:
                values = np.array(values)
                values[..., where] = given
        return values

    def build(self, values: Any) -> Any:
        """The user's pytree from `values`, whose leading axes are kept."""
        return self.tree.build(leaf[()] for leaf in self.space.split(values))

    def spread(self, free_values: Any) -> Any:
        """Values for all the parameters, with zeros for the fixed ones. Leading axes are kept."""
        if len(self.names) == len(self.all_names):
            return free_values
        xp = free_values.__array_namespace__()
        source = np.full(len(self.all_names), len(self.names))
        source[self.free] = range(len(self.names))
        return xp.concat([free_values, xp.zeros_like(free_values[..., :1])], axis=-1)[..., source]

    def box(
        self, bounds: Any, dtype: Any, members: Callable[[str], int | None] = lambda _: None
    ) -> tuple[Any, Any]:
        """Read the `bounds` option as the low and high of each free parameter.

        `members(name)` is the length of the batch axis, if the bound of that name carries one.
        """
        if bounds is None:
            return self._unbounded
        count = len(self.all_names)
        box: list[Any] = [np.full(count, -np.inf, dtype), np.full(count, np.inf, dtype)]
        if isinstance(bounds, Mapping):
            entries = [(f"bounds.{k}", self._covered(k), pair) for k, pair in bounds.items()]
        else:
            entries = [("bounds", np.arange(count), bounds)]
        for name, where, pair in entries:
            for i, side in enumerate(_pair(pair, name, len(where), members(name))):
                if isinstance(side, jax.Array) or isinstance(box[i], jax.Array):
                    box[i] = jnp.asarray(box[i]).at[where].set(side)
                    continue
                if np.ndim(side) > box[i].ndim:
                    box[i] = np.tile(box[i], (len(side), 1))
                box[i][..., where] = side
        return box[0][..., self.free], box[1][..., self.free]

    def _covered(self, name: str | int) -> np.ndarray:
        if name not in self._selected:
            self._selected[name] = np.array(self.select(name, "bounds"))
        return self._selected[name]


@functools.lru_cache(maxsize=256)
def _cached_layout(tree: Tree, shapes: tuple, fixed: tuple, log: tuple) -> Layout:
    return Layout(tree, shapes, fixed, log)


def layout_of(tree: Tree, shapes: Iterable[tuple], fixed: Names = (), log: Names = ()) -> Layout:
    """The layout of parameters with this structure and these `fixed` and `log` options."""
    return _cached_layout(tree, tuple(shapes), as_names(fixed), as_names(log))


def flatten_parameters(p: Any) -> tuple[Tree, list[Any]]:
    """Split `p` into its structure and its numbers. Flags, text and functions are structure."""
    return flatten(p, _read_parameter)


def as_names(names: Names | None) -> tuple:
    """One name, several or None, as a tuple."""
    if names is None:
        return ()
    return (names,) if isinstance(names, str | int) else tuple(names)


def abridge(names: Sequence[str], most: int = 12) -> str:
    """Names joined for a message."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _read_parameter(node: Any) -> Any:
    if isinstance(node, float):
        return np.array(node)
    if isinstance(node, jax.core.Tracer):
        leaf: Any = node
    elif isinstance(node, int | complex) or hasattr(node, "__array__"):
        leaf = as_array(node, "p0")
    else:
        return None
    if leaf.dtype.kind == "c":
        raise TypeError("p0 is complex. Give real and imaginary parts as two real parameters.")
    return None if leaf.dtype.kind == "b" else leaf


def _pair(pair: Any, name: str, count: int, members: int | None) -> tuple[Any, Any]:
    try:
        low, high = (pair.lb, pair.ub) if hasattr(pair, "lb") else pair  # SciPy's Bounds
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be a pair (low, high), with None for no bound. Each side may list a "
            "number for each parameter: turn a list of pairs with tuple(zip(*pairs))."
        ) from None
    return _side(low, -np.inf, name, count, members), _side(high, np.inf, name, count, members)


def _side(side: Any, absent: float, name: str, count: int, members: int | None) -> Any:
    if side is None:
        return absent
    if isinstance(side, int | float):
        return float(side)
    if isinstance(side, list | tuple):
        side = [absent if entry is None else entry for entry in side]
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(side))
    array: Any = jnp.asarray(side) if traced else as_float(as_array(side, name))
    lead = (members,) if members is not None and array.shape[:1] == (members,) else ()
    if math.prod(array.shape[len(lead) :]) not in (1, count):
        raise ValueError(f"{name} has shape {array.shape}, but covers {count} parameter(s).")
    return array.reshape(*lead, -1)
