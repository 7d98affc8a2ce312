"""`fit_batch` for Dask arrays and xarray cubes: each chunk is a batch of its own."""

import functools
import math
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.base.parameters import as_names
from jaxid.base.tree import is_within
from jaxid.estimation.batches import batch, devices
from jaxid.estimation.batches.arguments import change_arrays, is_batched
from jaxid.estimation.batches.cubes import Cube, is_labelled
from jaxid.estimation.batches.maps import FitMaps, record_type, records
from jaxid.estimation.result import attempted
from jaxid.estimation.task import Task

Read = Callable[..., Task]  # from the arguments of `fit_batch`


def wants_maps(x: Any, y: Any, dim: Any) -> bool:
    """Whether these arguments of `fit_batch` ask for `FitMaps`."""
    if dim is None and is_labelled(x) and is_labelled(y) and x.dims == y.dims[:1] != y.dims:
        raise ValueError(
            f"x runs along {x.dims[0]!r}, the first dimension of y, which would be read as the "
            f"members of the batch. Pass dim={x.dims[0]!r}, or plain arrays."
        )
    return dim is not None or _is_lazy(y)


def fit_maps(read: Read, dim: Any, arguments: dict[str, Any]) -> FitMaps:
    """Fit at each place of `y`: at once if all is in memory, and otherwise when asked."""
    progress, on_device = arguments.pop("progress"), arguments.pop("on_device")
    if on_device:
        raise ValueError("on_device cannot be used with a Dask array or with dim.")
    cube = Cube.of(arguments["y"], dim)
    arguments, arrays = _separate(cube.unlabelled(arguments), cube.shape)
    rank, keep_cov = len(cube.shape), arguments.pop("cov")
    task = read(**arguments)  # for one stand-in member, so that bad input raises now
    batch.check_shared(task)
    if not any(map(_is_lazy, arrays.values())):
        table = _fit_chunk(read, arguments, keep_cov, rank, arrays, progress=progress)
        return FitMaps(table, task.layout, cube).warned()
    if progress:
        raise ValueError("progress cannot follow a lazy fit. Use one of Dask's progress bars.")

    import cloudpickle
    import dask.array

    # Pickling fixes the model and what it closes over as they are now, and gives Dask its token.
    recipe = cloudpickle.dumps((read, arguments, keep_cov, rank, list(arrays)))
    chunks = _chunks(list(arrays.values()), rank)
    members = [f"member {k}" for k in range(rank)]
    operands: list[Any] = []
    for path, array in arrays.items():
        whole = dask.array.asarray(array).rechunk(chunks + (-1,) * (array.ndim - rank))
        operands += whole, members + [f"{path} {k}" for k in range(rank, array.ndim)]
    meta = np.empty((0,) * rank, record_type(task, keep_cov))
    table = dask.array.blockwise(
        functools.partial(_run, recipe),
        members,
        *operands,
        meta=meta,
        concatenate=True,
        token="fit_batch",
    )
    return FitMaps(table, task.layout, cube)


def _separate(
    arguments: dict[str, Any], shape: tuple[int, ...]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments for one stand-in member, and the batched arrays by their paths."""
    arrays = {}

    def stand_in(path: str, array: Any) -> Any:
        if not is_batched(path, arguments) or (is_within(path, "bounds") and not np.ndim(array)):
            return np.asarray(array) if _is_lazy(array) else array
        array = array if _is_lazy(array) else np.asanyarray(array)
        if any(map(math.isnan, array.shape)):
            raise ValueError(f"{path} has chunks of unknown size. Call its compute_chunk_sizes().")
        if array.shape[: len(shape)] != shape or not math.prod(shape):
            raise ValueError(
                f"{path} is batched, so its shape must begin with that of the members, {shape}, "
                f"and not be empty, but it is {array.shape}."
            )
        arrays[path] = array
        if is_within(path, "x"):  # a model may check its values
            return np.asarray(array[(0,) * len(shape)])[None]
        return np.full((1, *array.shape[len(shape) :]), 1 if path != "y" else 0, array.dtype)

    single = change_arrays(arguments, stand_in)
    for name in as_names(arguments["batched"]):
        if not any(is_within(path, name) for path in arrays):
            raise ValueError(f"batched names {name!r}, which is not a NumPy, Dask or xarray array.")
    return single, arrays


def _chunks(arrays: list[Any], rank: int) -> tuple[Any, ...]:
    """Chunks of members that hold all their samples and are not too large for that."""
    leader = next(filter(_is_lazy, sorted(arrays, key=lambda array: -array.size)))
    if math.prod(leader.numblocks[rank:]) > 1:
        leader = leader.rechunk(("auto",) * rank + (-1,) * (leader.ndim - rank))
    return leader.chunks[:rank]


def _run(recipe: bytes, *chunks: np.ndarray) -> np.ndarray:
    """One task of the graph. Dask runs many at once, so each keeps to one thread."""
    read, arguments, keep_cov, rank, paths = _opened(recipe)
    arrays = dict(zip(paths, chunks, strict=True))
    with devices.one_thread():
        return _fit_chunk(read, arguments, keep_cov, rank, arrays)


_opened = functools.lru_cache(maxsize=8)(pickle.loads)


def _fit_chunk(
    read: Read,
    arguments: dict[str, Any],
    keep_cov: bool,
    rank: int,
    arrays: dict[str, np.ndarray],
    progress: Any = False,
) -> np.ndarray:
    shape = arrays["y"].shape[:rank]
    count = math.prod(shape)
    flat = {path: a.reshape(count, *a.shape[rank:]) for path, a in arrays.items() if count}
    task = read(**change_arrays(arguments, flat.get))
    if not count:
        return np.empty(shape, record_type(task, keep_cov))
    with xla.precision(task.dtype):
        fit = attempted(task, progress, keep_cov)
    return records(fit, record_type(task, keep_cov)).reshape(shape)


def _is_lazy(array: Any) -> bool:
    return hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None
