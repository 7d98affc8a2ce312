"""Several experiments as one model, whose result is theirs end to end."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.base.calling import call_afresh
from jaxid.base.guards import call_guarded
from jaxid.base.parameters import flatten_parameters, layout_of
from jaxid.base.reading import Reading
from jaxid.base.source import source_key
from jaxid.base.tree import Tree, flatten
from jaxid.models.dynamic import Dynamic
from jaxid.models.members import for_each
from jaxid.models.preparation import aligned

_MOST_PADDING = 3  # an experiment is padded to at most this many times its length


class _Group(NamedTuple):
    """Experiments whose arrays have the same shapes, and so share their code."""

    tree: Tree
    members: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runs:
    """The `x` of all the experiments, prepared."""

    arrays: tuple[tuple[Any, ...], ...]  # for each group, stacked
    groups: tuple[_Group, ...] = dataclasses.field(metadata={"static": True})
    lengths: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})  # if padded
    shapes: tuple[Any, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    one: bool = dataclasses.field(default=False, metadata={"static": True})  # one x for all


@dataclasses.dataclass(frozen=True, eq=False)
class Joint:
    """The model of a joint fit. Its `x` is a list with one for each experiment, or one for all.

    Attributes:
        model: The model of one experiment.
        local: For each leaf of the parameters, whether it has a leading axis of experiments.
        free: The positions, among one experiment's parameters, of those that may move.
        shapes: The shape of each experiment's data.
    """

    model: Any
    local: tuple[bool, ...]
    free: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    reading: Reading

    @property
    def dynamic(self) -> bool:
        return getattr(self.model, "dynamic", False)

    @property
    def tol(self) -> float:
        return getattr(self.model, "tol", 0.0)

    def __call__(self, p: Any, x: Any) -> Any:
        return call_afresh(self._results, p, self.prepare(x, ()))

    def own(self, p: Any, experiment: int) -> Any:
        """One experiment's parameters, or their errors, as its model takes them."""
        tree, leaves = flatten_parameters(p)
        pairs = zip(leaves, self.local, strict=True)
        return tree.build(leaf[experiment] if local else leaf[()] for leaf, local in pairs)

    def split(self, joined: np.ndarray) -> list[np.ndarray]:
        """Each experiment's part of an array in the form of the data, such as the residuals."""
        stops = np.cumsum([math.prod(shape) for shape in self.shapes])
        parts = np.split(np.ravel(joined), stops[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def prepare(self, x: Any, batched: tuple[str, ...] = ()) -> Runs:
        """Prepare each experiment, and stack those that are alike."""
        if isinstance(x, Runs):
            return x
        one = type(x) is not list or all(isinstance(entry, int | float) for entry in x)
        count = len(self.shapes) if any(self.local) else 1
        if not one and any(self.local) and len(x) != count:
            raise ValueError(f"x must list all {count} experiments, or be one x for them all.")
        return dataclasses.replace(self.gather([x] * count if one else x), one=one)

    def gather(self, xs: list[Any]) -> Runs:
        """`prepare`, for a list with one `x` for each experiment."""
        lengths: list[Any] = [None] * len(xs)
        if hasattr(self.model, "prepare"):
            xs = [self.model.prepare(x, ()) for x in xs]
        if isinstance(self.model, Dynamic):
            lengths = [len(x.t) for x in xs]
            for members in _similar(lengths):
                for i, x in zip(members, aligned([xs[i] for i in members]), strict=True):
                    xs[i] = x
        found: dict[Any, dict[int, list[Any]]] = {}
        for i, x in enumerate(xs):
            tree, arrays = self.reading.inputs(x)
            arrays = [self.reading.cast(array, np.float64) for array in arrays]
            found.setdefault((tree, *[(a.shape, a.dtype) for a in arrays]), {})[i] = arrays
        stacks = [tuple(map(np.stack, zip(*own.values(), strict=True))) for own in found.values()]
        groups = [_Group(key[0], tuple(own)) for key, own in found.items()]
        return Runs(tuple(stacks), tuple(groups), tuple(lengths))

    def fingerprint(self, p: Any, x: Runs) -> Hashable | None:
        """A key that changes whenever the model could, or None."""
        firsts = [_first(group, arrays) for group, arrays in zip(x.groups, x.arrays, strict=True)]
        if isinstance(self.model, Dynamic):
            keys = [self.model.fingerprint(p, first) for first in firsts]
        else:
            shapes, _ = flatten((p, *firsts), lambda node: node if hasattr(node, "dtype") else None)
            keys = [source_key(self.model) if shapes.is_plain() else None]
        return None if None in keys else (Joint, self.local, self.free, *keys)

    def experiments(self, x: Runs) -> list[Any]:
        """Each experiment's own `x`. That of a dynamic model may be padded with missing times."""
        found = {
            i: group.tree.build(array[k, ...] for array in arrays)
            for group, arrays in zip(x.groups, x.arrays, strict=True)
            for k, i in enumerate(group.members)
        }
        return [found[i] for i in range(len(found))]

    def explain(self, p: Any, x: Runs) -> str:
        """What the model can say of the first experiment in trouble."""
        if hasattr(self.model, "explain"):
            for i, own in enumerate(self.experiments(x)):
                if hint := self.model.explain(self.own(p, i), own):
                    return f"In experiment {i}: {hint}"
        return ""

    def _results(self, p: Any, x: Runs) -> Array:
        tree, leaves = flatten_parameters(p)
        count, pairs = len(x.lengths), list(zip(leaves, self.local, strict=True))
        layout = layout_of(tree, [leaf.shape[local:] for leaf, local in pairs])
        rows = [
            leaf if local else jnp.broadcast_to(leaf, (count, *leaf.shape)) for leaf, local in pairs
        ]
        values = jnp.concatenate([row.reshape(count, -1) for row in rows], axis=1)
        stacks = []
        for group, arrays in zip(x.groups, x.arrays, strict=True):

            def result(values: Array, own: Any, tree: Tree = group.tree) -> Array:
                x = tree.build(own)
                return call_guarded(lambda v: _one_array(self.model(layout.build(v), x)), values)

            own = values[np.array(group.members)]
            if any(self.local):
                stacks.append(for_each(result, own, np.array(self.free), arrays))
            else:
                stacks.append(lax.map(lambda pair: result(*pair), (own, arrays)))
        places = _places(x, stacks)
        if not x.one:
            index = end_to_end(places)
        else:
            index = np.stack(places) if any(self.local) else places[0]
        # One gather: a slice for each experiment takes a tenth of a second apiece to compile.
        flat = jnp.concatenate([stack.ravel() for stack in stacks])
        return flat.at[index].get(unique_indices=True, mode="promise_in_bounds")


def end_to_end(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Arrays joined along their first axis, or flattened if their other axes differ."""
    if len({part.shape[1:] for part in parts}) > 1 or not all(part.ndim for part in parts):
        parts = [part.ravel() for part in parts]
    return np.concatenate(parts)


def _places(x: Runs, stacks: Sequence[Array]) -> list[np.ndarray]:
    """Where each experiment's result lies among the groups' `stacks`, flattened and joined."""
    places: list[Any] = [None] * len(x.lengths)
    start = 0
    for group, stack in zip(x.groups, stacks, strict=True):
        own = start + np.arange(stack.size).reshape(stack.shape)
        for k, i in enumerate(group.members):
            places[i] = own[k, ...] if x.lengths[i] is None else own[k, : x.lengths[i]]
        start += stack.size
    for i, (place, shape) in enumerate(zip(places, x.shapes or (), strict=False)):
        if place.shape != shape:
            raise ValueError(
                f"For experiment {i} the model returns shape {place.shape}, but y has {shape}."
            )
    return places


def _similar(lengths: Sequence[int]) -> list[list[int]]:
    """Positions, in sets whose lengths are near enough to be padded to the longest."""
    sets: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if not sets or lengths[sets[-1][0]] > _MOST_PADDING * max(lengths[i], 100):
            sets.append([])
        sets[-1].append(i)
    return sets


def _first(group: _Group, arrays: Sequence[Any]) -> Any:
    return group.tree.build(jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for a in arrays)


def _one_array(result: Any) -> Array:
    if not hasattr(result, "shape"):
        raise TypeError("In a joint fit the model must return one array.")
    return jnp.asarray(result, complex if jnp.iscomplexobj(result) else float)
