"""A fitting problem, or a batch of them, as the user stated it: read, checked and held."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_float, first_index
from jaxid.base.jacobian import Model
from jaxid.base.parameters import Layout
from jaxid.base.program import Constants
from jaxid.criteria.criterion import Criterion
from jaxid.criteria.noise import Noise
from jaxid.criteria.prior import Prior
from jaxid.estimation.inputs import Inputs
from jaxid.solvers import messages
from jaxid.solvers.methods import Method
from jaxid.solvers.status import Status
from jaxid.solvers.stopping import Limits

# A lone fit runs to the last digit. A batch stops within 0.001 standard errors (0.05 in float32).
BATCH_TOLERANCE = {np.dtype(np.float64): 5e-4, np.dtype(np.float32): 1e-2}
_CHUNK = 2**22  # numbers


class Member(NamedTuple):
    """The arrays of one problem as compiled code takes them. Any may have a batch axis."""

    values: Any
    low: Any
    high: Any
    x: Any
    y: Any
    whitener: Any


class Shared(NamedTuple):
    """The arrays that all members have in common."""

    constants: Constants
    prior: Any
    criterion: Any


@dataclasses.dataclass(slots=True)
class Task:
    """One problem, or a batch. A batch's large arrays are the user's own, cast block by block."""

    model: Any
    x: Inputs
    y: np.ndarray
    layout: Layout
    values: np.ndarray  # the start. It and the bounds have a batch axis only if they need one
    low: np.ndarray
    high: np.ndarray
    noise: Noise
    criterion: Criterion
    prior: Prior | None
    method: Method
    limits: Limits
    dtype: np.dtype
    members: int | None
    minimum_norm: bool = False
    starts: Any = None  # how many, or the free values of each
    seed: int = 0
    _traced: dict[np.dtype, tuple[Model, Constants]] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one member's data."""
        return self.y.shape if self.members is None else self.y.shape[1:]

    @property
    def absolute(self) -> bool:
        """Whether the covariance needs no estimate of the noise level."""
        return self.criterion.absolute or self.prior is not None

    def explanation(self, values: np.ndarray) -> str:
        """What the model itself can say of its trouble at `values`, with a leading space."""
        if not hasattr(self.model, "explain"):
            return ""
        with xla.precision():
            x = self.x.tree.build(self.x.cast(np.float64))
            hint = self.model.explain(self.layout.build(np.asarray(values, np.float64)), x)
        return f" {hint}" if hint else ""

    def traced(self, dtype: np.dtype) -> tuple[Model, Constants]:
        """The model as it was when first read at this precision, which must be the current one."""
        if dtype not in self._traced:
            self._traced[dtype] = self.x.read(self.model, self.layout, dtype)
        return self._traced[dtype]

    def select(self, members: Any) -> "Task":
        """Some members of a batch, or one."""
        y = self.y[members, ...]
        values, low, high = (
            a[members] if a.ndim > 1 else a for a in (self.values, self.low, self.high)
        )
        return dataclasses.replace(
            self,
            x=self.x.select(members),
            y=y,
            values=values,
            low=low,
            high=high,
            noise=self.noise.select(members),
            members=None if isinstance(members, int) else len(y),
        )

    def each(self) -> Iterable["Task"]:
        """The members of a batch, or else this one problem."""
        return [self] if self.members is None else map(self.select, range(self.members))

    def repeated(self, count: int, **changes: Any) -> "Task":
        """One problem as a batch of `count`, which differ in the `changes` that have that axis."""
        gradient = max(self.limits.gradient, BATCH_TOLERANCE[self.dtype])
        same: dict[str, Any] = {
            "y": np.broadcast_to(self.data(), (count, *self.shape)),
            "limits": self.limits._replace(gradient=gradient),
            "members": count,
            "minimum_norm": False,
        }
        return dataclasses.replace(self, **same | changes)

    def chunks(self, count: int) -> list[np.ndarray]:
        """The numbers under `count`, in runs of as many copies of the data as may be held."""
        return np.array_split(np.arange(count), min(-(-count * self.y.size // _CHUNK), count))

    def continued(self, values: Any) -> "Task":
        """The task from where a search ended. A member that could not start keeps its start."""
        values = np.asarray(values, np.float64)
        return dataclasses.replace(self, values=np.where(np.isnan(values), self.values, values))

    def after_stall(self, values: Any) -> "Task | None":
        """The task that goes on from `values` along a kink, if the model may have one."""
        if getattr(self.model, "minds_kinks", False):
            return None
        method = self.method.across_kinks(self.traced(xla.FLOAT64)[0])
        return dataclasses.replace(self.continued(values), method=method) if method else None

    def data(self, dtype: Any = np.float64) -> np.ndarray:
        """`y` as floats, with NaN wherever it, its `x` or its noise is masked."""
        y = as_float(self.y, dtype)
        if isinstance(self.noise.array, np.ma.MaskedArray) and not self.noise.correlated:
            y = np.where(self.noise.array.mask, np.nan, y)
        for array, batched in zip(self.x.arrays, self.x.batched, strict=True):
            if isinstance(array, np.ma.MaskedArray) and array.mask.any():
                y = np.where(_rows_masked(array.mask, self.shape, batched), np.nan, y)
        return y

    def arrays(self, dtype: np.dtype) -> tuple[Member, Member]:
        """The arrays for compiled code, and which of them have a batch axis."""
        y, batch = self.data(dtype), self.members is not None
        whitener, own_noise = self.noise.whitener(y, batch)
        box = [a.astype(dtype, copy=False) for a in (self.values, self.low, self.high)]
        return (
            Member(box[0], box[1], box[2], tuple(self.x.cast(dtype)), y, whitener),
            Member(
                box[0].ndim > 1, box[1].ndim > 1, box[2].ndim > 1, self.x.batched, batch, own_noise
            ),
        )

    def explain_refusal(self, status: Any) -> ValueError:
        """Why one problem could not start."""
        messages.check_start(self.layout, self.values, self.low, self.high)
        y, dtype = self.data(), xla.FLOAT64
        self.noise.check(y)
        used = ~np.isnan(y) & (self.noise.correlated or self.noise.whitener(y)[0] != 0)
        if (infinite := used & np.isinf(y)).any():
            return ValueError(
                f"y is infinite at sample {first_index(infinite)}. To skip a sample, put NaN there."
            )
        with xla.precision():
            if (invalid := used & np.asarray(self.criterion.is_invalid(y))).any():
                return ValueError(
                    f"y is {y[invalid][0]:g} at sample {first_index(invalid)}, "
                    "but a count cannot be negative."
                )
            if status == Status.TOO_FEW_POINTS:
                return too_few_points(used.sum() * (1 + np.iscomplexobj(y)), self)
            model, constants = self.traced(dtype)
            x = self.x.cast(dtype)
            if self.criterion.results > 1:
                used = np.tile(used.ravel(), self.criterion.results)
            error = messages.not_finite(model, constants, self.layout, self.values, x, used)
        return ValueError((error or self.criterion.domain) + self.explanation(self.values))


def too_few_points(count: int, task: Task) -> ValueError:
    """The error for data that cannot determine the parameters."""
    if task.prior:
        return ValueError(
            f"y has too few points ({count}) to estimate the noise level. Give sigma."
        )
    unknowns = len(task.layout.names)
    return ValueError(f"y has fewer usable points ({count}) than free parameters ({unknowns}).")


def _rows_masked(mask: Any, shape: tuple[int, ...], batched: bool) -> Any:
    """Which samples of `y` a masked array in `x` hides. The samples lie along the first axis."""
    lead, own = mask.shape[:batched], mask.shape[batched:]
    if own == shape:
        return mask
    if not own or own[:1] != shape[:1]:
        return np.False_
    return mask.reshape(*lead, own[0], -1).any(-1).reshape(*lead, own[0], *[1] * (len(shape) - 1))
