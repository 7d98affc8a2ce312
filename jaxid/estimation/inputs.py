"""A model's `x` as it is read and held, and which arguments carry the axis of a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxid.base.arrays import as_array, own_copy
from jaxid.base.jacobian import Model
from jaxid.base.parameters import Layout, Names, abridge, as_names
from jaxid.base.program import Constants
from jaxid.base.reading import Reading, read_model
from jaxid.base.tree import Tree, is_within


class Inputs(NamedTuple):
    """The model's `x`."""

    tree: Tree
    arrays: Sequence[np.ndarray]
    batched: tuple[bool, ...]
    reading: Reading

    def select(self, members: Any) -> "Inputs":
        """The inputs of some members of a batch, or of one."""
        pairs = zip(self.arrays, self.batched, strict=True)
        arrays = [array[members, ...] if batched else array for array, batched in pairs]
        one = isinstance(members, int)
        return self._replace(arrays=arrays, batched=tuple(b and not one for b in self.batched))

    def build(self) -> Any:
        """The pytree."""
        return self.tree.build(self.arrays)

    def equals(self, other: "Inputs") -> bool:
        """Whether both hold the same numbers."""
        return len(self.arrays) == len(other.arrays) and all(
            np.array_equal(a, b, equal_nan=True)
            for a, b in zip(self.cast(float), other.cast(float), strict=True)
        )

    def cast(self, dtype: Any) -> list[np.ndarray]:
        """The arrays as the model gets them."""
        return [self.reading.cast(array, dtype) for array in self.arrays]

    def read(self, model: Any, layout: Layout, dtype: Any) -> tuple[Model, Constants]:
        """Trace `model` for one member's inputs."""
        one = self.select(0) if any(self.batched) else self
        return read_model(model, layout, one.tree, one.cast(dtype))


class BatchAxis:
    """The `batched` option: which arguments carry the batch axis."""

    def __init__(self, names: Names, members: int | None) -> None:
        self.names, self.members = as_names(names), members
        self._seen: list[str] = []

    def __call__(self, path: str) -> int | None:
        """The length of the batch axis if the argument at `path` has one."""
        self._seen.append(path)
        return self.members if any(is_within(path, name) for name in self.names) else None

    def of(self, tree: Tree, arrays: Sequence[np.ndarray], argument: str) -> tuple[bool, ...]:
        """Which arrays of a pytree have the axis."""
        if not self.names:
            return (False,) * len(arrays)
        flags = []
        for path, array in zip(tree.paths(argument), arrays, strict=True):
            flags.append(self(path) is not None)
            if flags[-1] and array.shape[:1] != (self.members,):
                raise ValueError(
                    f"{path} is batched, so its first axis must have length {self.members}, "
                    f"but its shape is {array.shape}."
                )
        return tuple(flags)

    def check_all_used(self) -> None:
        """Raise for a name that matched no argument."""
        for name in self.names:
            if not any(is_within(path, name) for path in ["y", *self._seen]):
                raise ValueError(
                    f"batched names {name!r}, which was not given. "
                    f"It may name {abridge(list(dict.fromkeys(self._seen)))}."
                )


def prepared(model: Any, x: Any, batched: Names) -> Any:
    """`x` after the model's own checks and conversions, if it has any."""
    if not hasattr(model, "prepare"):
        return x
    return model.prepare(x, tuple(n for n in as_names(batched) if is_within(n, "x")))


def read_inputs(x: Any, reading: Reading, axis: BatchAxis) -> Inputs:
    """Read `x`. What has no batch axis is copied, so that a result does not change with it."""
    tree, arrays = reading.inputs(x)
    arrays = [as_array(array, "x") for array in arrays]
    flags = axis.of(tree, arrays, "x")
    arrays = [array if flag else own_copy(array) for array, flag in zip(arrays, flags, strict=True)]
    return Inputs(tree, arrays, flags, reading)
