"""Pytrees with names, in the order in which the user wrote them.

JAX sorts the keys of a dict. That would reorder a report, and hand `a, b = p.values()` the wrong
values, so dicts are walked here. Every other container is left to JAX.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax


class _Static:
    """A leaf that holds no numbers, such as a string or a function. It is compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self.value is other.value


class _Node(NamedTuple):
    container: Any  # a PyTreeDef of one level, or None for a dict
    keys: tuple[Any, ...]
    children: tuple[Any, ...]  # each a _Node, a _Static, or None for a numeric leaf


class Tree(NamedTuple):
    """The structure of a pytree without its numeric leaves. It is hashable."""

    root: _Node | _Static | None

    def build(self, leaves: Iterable[Any]) -> Any:
        """The pytree that has `leaves` for its numeric leaves."""
        return _build(self.root, iter(leaves))

    def paths(self, prefix: str = "") -> list[str]:
        """The name of each numeric leaf, such as "pk.rates"."""
        return list(_paths(self.root, prefix))

    def is_plain(self) -> bool:
        """Whether it has only built-in containers and constants, which run no code of a user's."""
        return _is_plain(self.root)


def flatten(tree: Any, read: Callable[[Any], Any]) -> tuple[Tree, list[Any]]:
    """Split `tree` into its structure and its numeric leaves.

    `read(node)` gives the array that a node stands for, or None if it stands for none.
    """
    leaves: list[Any] = []

    def walk(node: Any) -> _Node | _Static | None:
        if type(node) is dict:
            return _Node(None, tuple(node), tuple(map(walk, node.values())))
        if (leaf := read(node)) is not None:
            leaves.append(leaf)
            return None
        if node is None:
            return _Static(None)
        depth = itertools.count()
        pairs, container = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(depth) > 0)
        if not pairs or not pairs[0][0]:
            return _Static(node)
        keys = tuple(path[0] for path, _ in pairs)
        return _Node(container, keys, tuple(walk(child) for _, child in pairs))

    return Tree(walk(tree)), leaves


def is_within(path: str, name: str) -> bool:
    """Whether `path` is `name` or a part of it, as "pk.rates[0]" is of "pk.rates" and of "pk"."""
    return path == name or path.startswith((name + ".", name + "["))


def _build(node: _Node | _Static | None, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    if isinstance(node, _Static):
        return node.value
    children = [_build(child, leaves) for child in node.children]
    if node.container is None:
        return dict(zip(node.keys, children, strict=True))
    return node.container.unflatten(children)


def _is_plain(node: _Node | _Static | None) -> bool:
    if isinstance(node, _Node):
        built_in = node.container is None or node.container.node_data()[0] in (list, tuple)
        return built_in and all(map(_is_plain, node.children))
    return node is None or node.value is None or type(node.value) in (bool, int, str)


def _paths(node: _Node | _Static | None, path: str) -> Iterator[str]:
    if node is None:
        yield path
    elif isinstance(node, _Node):
        for key, child in zip(node.keys, node.children, strict=True):
            if isinstance(key, jax.tree_util.SequenceKey):
                yield from _paths(child, f"{path}[{key.idx}]")
            else:
                label = key if node.container is None else jax.tree_util.keystr((key,), simple=True)
                yield from _paths(child, f"{path}.{label}" if path else str(label))
