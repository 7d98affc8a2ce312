"""The experiments that a structure allows beside the given one."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxid.base import xla
from jaxid.models.ode import ODE
from jaxid.structure.subject import INPUT, Subject, read_subject

_REACHES = (1, 30, 0.03, 1000)  # of other inputs, against the largest given value
_SAMPLES = 4  # for each parameter
_STRETCHES = 12  # of a dynamic model's input, each at one level


class Pointwise(NamedTuple):
    """A model that treats each sample alone.

    `tables` holds the arrays of `x` that vary, by their position, with a sample in each row.
    """

    subject: Subject
    tables: dict[int, np.ndarray]

    def one_sample(self, values: Any, *rows: Any) -> list[Any]:
        """The results for one row of each table."""
        given = dict(enumerate(self.subject.arrays)) | dict(zip(self.tables, rows, strict=True))
        return self.subject.call(values, list(given.values()))


def as_pointwise(subject: Subject) -> Pointwise | None:
    """The model for one sample, if it is pointwise in arrays of `x` that could hold any values."""
    shape = subject.traced.program.out_avals[0].shape
    for depth in range(len(shape), 0, -1) or [0]:
        found = {i: _table(array, shape[:depth]) for i, array in enumerate(subject.arrays)}
        form = Pointwise(subject, {i: table for i, table in found.items() if table is not None})
        if form.tables and all(map(_may_vary, form.tables.values())) and _agrees(form):
            return form
    return None


def well_sampled(subject: Subject) -> Subject:
    """A differential equation's experiment with more samples, if it has few for its parameters."""
    count = _SAMPLES * len(subject.layout.names)
    if not isinstance(subject.model, ODE) or subject.shape[0] >= count:
        return subject
    x = subject.x.tree.build(subject.arrays)
    t = np.linspace(subject.model.timeline(x).starts[0], np.max(x.t), count)
    if x.u is not None:
        rows = np.searchsorted(x.t if x.t_u is None else x.t_u, t, side="right") - 1
        x = x.replace(u=x.u[rows.clip(0)], t_u=None)
    p = subject.layout.build(subject.values)
    return read_subject(subject.model, p, x.replace(t=t), subject.layout.fixed)


def other_experiments(subject: Subject) -> Iterator[Subject]:
    """Those with random inputs: over the given range, and then of both signs and other sizes."""
    random = np.random.default_rng(0)
    if subject.is_dynamic:
        free = subject.arrays_named(INPUT)
    else:
        free = list(form.tables) if (form := as_pointwise(subject)) else []

    def drawn(given: np.ndarray, reach: float | None) -> np.ndarray:
        known = np.atleast_1d(np.nan_to_num(given, posinf=0, neginf=0))
        low, high, largest = known.min(0), known.max(0), np.abs(known).max(0)
        largest = np.where(largest == 0, 1, largest)
        if reach:
            low, high = -reach * largest, reach * largest
        else:
            low, high = np.where(low < high, [low, high], [0 * largest, largest])
        shares = random.random(known.shape)
        if subject.is_dynamic:
            shares = shares[np.arange(len(known)) * min(_STRETCHES, len(known)) // len(known)]
        return np.reshape(low + (high - low) * shares, given.shape)

    for reach in (None, *_REACHES) if free else ():
        yield subject.with_arrays({i: drawn(subject.arrays[i], reach) for i in free})


def _table(array: np.ndarray, lead: tuple[int, ...]) -> np.ndarray | None:
    """The array as it would be for each sample alone, if it begins or ends with the axes `lead`."""
    depth, ones = len(lead), (1,) * len(lead)
    if array.size and array.shape[:depth] == lead:
        return array.reshape(-1, *ones, *array.shape[depth:])
    if array.size and array.shape[-depth:] == lead:
        front = array.shape[:-depth]
        return np.moveaxis(array.reshape(*front, -1), -1, 0).reshape(-1, *front, *ones)
    return None


def _may_vary(table: np.ndarray) -> bool:
    """Whether these are real inputs. Indices are not, nor a design matrix with tied columns."""
    if table.dtype.kind != "f":
        return False
    matrix = table.reshape(len(table), -1)
    matrix = matrix[np.isfinite(matrix).all(1)]
    count = matrix.shape[1]
    if count == 1 or len(matrix) <= count + 1:
        return True
    spread = np.ptp(matrix, axis=0)
    return bool(spread.all()) and np.linalg.matrix_rank((matrix - matrix[0]) / spread) == count


def _agrees(form: Pointwise) -> bool:
    """Whether the model, given one sample at a time, returns what it does for all at once."""
    subject = form.subject

    def both(values: Any, arrays: list[Any], *tables: Any) -> Any:
        apart = jax.vmap(lambda *rows: form.one_sample(values, *rows))(*tables)
        return subject.call(values, arrays), apart

    def same(whole: Any, apart: Any) -> bool:
        whole, apart = np.ravel(np.asarray(whole)), np.ravel(np.asarray(apart))
        sizes = np.abs(whole[np.isfinite(whole)])
        return (whole.size == apart.size and len(sizes) > 0) and np.allclose(
            whole, apart, rtol=1e-9, atol=1e-12 * sizes.max(), equal_nan=True
        )

    values = subject.nearby(np.random.default_rng(0), 0.05)
    with contextlib.suppress(Exception):  # any error shows that the model needs all the samples
        results = xla.compiled_hastily(both)(values, subject.arrays, *form.tables.values())
        return all(map(same, *results))
    return False
