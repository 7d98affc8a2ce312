"""`fit_joint`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_array, as_float
from jaxid.base.parameters import Layout, Names, as_names, layout_of
from jaxid.base.reading import Reading, first_reading
from jaxid.base.tree import is_within
from jaxid.criteria.noise import read_noise
from jaxid.estimation.fitting import fit
from jaxid.estimation.inputs import BatchAxis, read_inputs
from jaxid.estimation.result import Fit
from jaxid.models.joint import Joint, end_to_end


def fit_joint(
    model: Callable[[Any, Any], Any],
    experiments: Sequence[tuple[Any, ...]],
    p0: Any,
    *,
    local: Names = (),
    batched: Names = (),
    **options: Any,
) -> Fit:
    """Fit one model to several experiments of any lengths at once.

    The result treats the data as one record, end to end. `fit.model.split(fit.residuals)` gives
    each experiment's part, and `fit.model.own(fit.params, i)` its parameters.

    Args:
        experiments: `(x, y)` for each, or `(x, y, sigma)`.
        p0: The start, as the model takes it for one experiment.
        local: The parameters that each experiment has for itself. They gain a leading axis, and the
            options name them as the result does: "a" for all, and "a[2]" for one experiment's.
        batched: Local parameters whose start has that axis already, as in `("p0.a",)`.
        options: Those of `fit`. `sigma`, `weights` and `noise_cov` may be lists, with an entry for
            each experiment.

    >>> import numpy as np, jaxid
    >>> line = lambda p, x: p["slope"] * x + p["offset"]
    >>> runs = [(np.arange(3), [1, 3, 5]), (np.arange(4), [7, 9, 11, 13])]
    >>> result = jaxid.fit_joint(line, runs, {"slope": 1.0, "offset": 0.0}, local="offset")
    >>> print(result.params["slope"].round(6), result.params["offset"].round(6))
    2.0 [1. 7.]
    """
    xs, ys, sigmas = _unzipped(experiments)
    if sigmas:
        if options.get("sigma") is not None:
            raise ValueError("Give sigma in the experiments or as an option, not both.")
        options["sigma"] = sigmas
    shapes, count = tuple(y.shape for y in ys), len(ys)

    def attempt(reading: Reading) -> tuple[Reading, Layout, list[Any]]:
        axis = BatchAxis(batched, count)
        tree, leaves = reading.parameters(p0)
        given = axis.of(tree, leaves, "p0")
        axis.check_all_used()
        layout = layout_of(tree, [a.shape[flag:] for a, flag in zip(leaves, given, strict=True)])
        if not hasattr(model, "prepare"):
            read_inputs(xs[0], reading, BatchAxis((), None)).read(model, layout, np.float64)
        return reading, layout, leaves

    with xla.precision():
        reading, one, leaves = first_reading(attempt, hasattr(model, "prepare"))
    flags = _local_leaves(one, as_names(local))
    start = one.tree.build(map(_start, leaves, one.space.shapes, flags, [count] * len(flags)))
    for name in ("sigma", "weights"):
        options[name] = _joined_noise(name, options.get(name), shapes)
    options["noise_cov"] = _joined_cov(options.get("noise_cov"), shapes)
    for name in ("bounds", "prior"):
        if isinstance(options.get(name), Mapping):
            options[name] = _for_all(options[name], one, as_names(local), count)
    free = _free(one, flags, count, options.get("fixed", ()))
    joint = Joint(model, flags, free, shapes, reading)
    runs = dataclasses.replace(joint.gather(xs), shapes=shapes)
    return fit(joint, runs, end_to_end(ys), start, **options)


def _unzipped(experiments: Any) -> tuple[list[Any], list[np.ndarray], list[Any]]:
    experiments = list(experiments)
    sizes = {len(entry) if isinstance(entry, tuple | list) else 0 for entry in experiments}
    if sizes not in ({2}, {3}):
        raise ValueError("experiments must be a list of (x, y) pairs, or all of (x, y, sigma).")
    ys = [
        as_float(as_array(entry[1], f"y of experiment {i}")) for i, entry in enumerate(experiments)
    ]
    return [entry[0] for entry in experiments], ys, [s for entry in experiments for s in entry[2:]]


def _local_leaves(layout: Layout, names: tuple[Any, ...]) -> tuple[bool, ...]:
    chosen = np.zeros(len(layout.all_names), bool)
    for name in names:
        chosen[layout.select(name, "local")] = True
    leaves = layout.space.split(chosen)
    for path, leaf in zip(layout.tree.paths(), leaves, strict=True):
        if leaf.any() != leaf.all():
            raise ValueError(
                f"local names only a part of the array {path or 'p'}, which cannot gain an axis. "
                "Make that part a parameter of its own, in a dict."
            )
    return tuple(bool(leaf.any()) for leaf in leaves)


def _start(leaf: np.ndarray, shape: tuple[int, ...], local: bool, count: int) -> np.ndarray:
    if leaf.shape != shape and not local:
        raise ValueError("batched names a parameter that is not local.")
    return np.broadcast_to(leaf, (count, *shape)) if local else leaf


def _free(one: Layout, flags: tuple[bool, ...], count: int, fixed: Names) -> tuple[int, ...]:
    """The positions among one experiment's parameters that are free in any experiment."""
    places = one.space.split(np.arange(len(one.all_names)))
    places = [_start(a, a.shape, flag, count) for a, flag in zip(places, flags, strict=True)]
    whole = layout_of(one.tree, [place.shape for place in places], fixed)
    return tuple(np.unique(np.concatenate(places, axis=None)[whole.free]).tolist())


def _for_all(pairs: Mapping[Any, Any], one: Layout, local: tuple[Any, ...], count: int) -> Any:
    """Bounds or priors, with those that fit one experiment's array repeated for them all."""

    def repeated(name: str, side: Any) -> Any:
        own = any(is_within(str(name), str(whole)) for whole in local) and name in one.tree.paths()
        if own and np.ndim(side) and np.size(side) == len(one.select(name, "bounds")):
            return list(np.ravel(side)) * count
        return side

    return {
        name: tuple(repeated(name, side) for side in pair) if isinstance(pair, tuple) else pair
        for name, pair in pairs.items()
    }


def _joined_noise(name: str, value: Any, shapes: Sequence[tuple[int, ...]]) -> Any:
    """`sigma` or `weights` for the data end to end."""
    count, whole = len(shapes), end_to_end([np.empty(shape, bool) for shape in shapes]).shape
    if not isinstance(value, list | tuple) or len(value) != count:
        if value is None or np.shape(value) in ((), whole):
            return value
        value = as_array(value, name)
        if value.shape == (count,) == whole[1:]:
            raise ValueError(
                f"{name} has an entry for each experiment, or for each output. For the first give "
                f"a list, and for the second an array of shape (1, {count})."
            )
        if len(value) != count:
            value = [value] * count
    parts = [
        np.broadcast_to(as_float(read_noise({name: own}, shape, lambda _: None).array), shape)
        for own, shape in zip(value, shapes, strict=True)
    ]
    return end_to_end(parts)


def _joined_cov(value: Any, shapes: Sequence[tuple[int, ...]]) -> Any:
    """`noise_cov` for the data end to end, if there is a matrix for each experiment."""
    if not isinstance(value, list | tuple) or np.ndim(value[0]) != 2:
        return value
    from scipy.linalg import block_diag

    if len(value) != len(shapes):
        raise ValueError(f"noise_cov needs a matrix for each of the {len(shapes)} experiments.")
    blocks = []
    for own, shape in zip(value, shapes, strict=True):
        matrix = read_noise({"noise_cov": own}, shape, lambda _: None).array
        blocks += [matrix] * (int(np.prod(shape)) // len(matrix))
    return block_diag(*blocks)
