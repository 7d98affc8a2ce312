"""The results of a batch, as its blocks come in."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base.packing import Packing
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.kernel import Plan
from jaxid.estimation.task import Task
from jaxid.solvers.quadratic import Triangular
from jaxid.solvers.status import Status


class Stage(enum.IntEnum):
    """How far a member has come."""

    WAITING = 0  # not reached, or put off because it is slow
    DOUBTFUL = 1  # the normal equations were not accurate
    DONE = 2


class Table:
    """A packed row for each member. Blocks may be stored from several threads."""

    def __init__(self, task: Task, keep_cov: bool, on_device: bool) -> None:
        self.task, self.keep_cov, self.on_device = task, keep_cov, on_device
        noise = task.criterion.noise_size(task.shape)
        self._packing = Estimates.packing(task.layout.space, noise, keep_cov, 0)
        self._rows = np.zeros((len(task.y), self._packing.size), task.dtype)
        self._stage = np.zeros(len(task.y), np.int8)
        self._factors: dict[int, np.ndarray] = {}
        # The fields that may stay on the device lead each row.
        self._leading = Packing(self._packing.views(self._rows[0])[:3])
        self._kept: dict[int, jax.Array] = {}  # by the first member of their block
        self._rewritten = [np.zeros(0, int)]  # members whose rows here replace those

    @property
    def found(self) -> Estimates:
        """Views of the rows as they stand."""
        return self._packing.views(self._rows)

    def members(self, stage: Stage) -> np.ndarray:
        """The positions of the members at this stage."""
        return np.flatnonzero(self._stage == stage.value)

    def store(self, index: Any, count: int, rows: jax.Array, plan: Plan) -> int:
        """Keep the first `count` of `rows` as the members at `index`. Returns how many ended."""
        if plan.form is Triangular:
            self._store_careful(index, np.asarray(rows)[:count], plan)
            return count
        if self.on_device and isinstance(index, slice):
            self._kept[index.start], rest = jnp.split(rows[:count], [self._leading.size], axis=1)
            self._rows[index, self._leading.size :] = rest
        else:
            self._replace(index, np.asarray(rows)[:count])
        found = self._packing.views(self._rows[index])
        ended = found.status != Status.RUNNING.value
        self._stage[index] = ended * (Stage.DONE.value - found.need_care())
        return int(ended.sum())

    def finish(self) -> Estimates:
        """The estimates of the whole batch. A member that is not done keeps its start."""
        task = self.task
        if len(left := np.flatnonzero(self._stage != Stage.DONE.value)):
            self._replace(left, np.zeros((1, self._packing.size)))
            start = task.values[left] if task.values.ndim > 1 else task.values
            unknown = {"errors": np.inf, "cov": np.diag([np.inf] * len(task.layout.names))}
            unknown |= dict.fromkeys(("cost", "rss", "dispersion", "misfit", "noise"), np.nan)
            self._write(left, values=start, status=Status.INTERRUPTED, lost=1, **unknown)
        found = self.found._replace(factor=self._factors)
        if not self.on_device:
            return found
        values, errors, cov = self._leading.views(self._gathered())
        return found._replace(values=values, errors=errors, cov=cov)

    def _store_careful(self, index: np.ndarray, rows: np.ndarray, plan: Plan) -> None:
        self._replace(index, rows[:, : self._packing.size])
        views = plan.packing(self.keep_cov).views
        if (doubtful := views(rows).rank < 0).any():
            found = views(rows[doubtful]).resolved(self.task.absolute)
            self._write(index[doubtful], **found._replace(factor=None)._asdict())
            self._factors.update(zip(index[doubtful].tolist(), found.factor, strict=True))
        self._stage[index] = Stage.DONE

    def _gathered(self) -> jax.Array:
        """The leading columns of all the rows, on the device of the first block."""
        width, parts, end = self._leading.size, [], 0
        for start, part in [*sorted(self._kept.items()), (len(self._rows), None)]:
            if start > end:  # a gap that an interrupt left
                parts.append(jnp.zeros((start - end, width)))
            if part is not None:
                parts.append(part)
                end = start + len(part)
        whole = jnp.concatenate(jax.device_put(parts, parts[0].sharding))
        changed = np.unique(np.concatenate(self._rewritten))
        return whole.at[changed].set(self._rows[changed, :width]) if len(changed) else whole

    def _replace(self, index: Any, rows: np.ndarray) -> None:
        with np.errstate(over="ignore"):  # float64 results may not fit a float32 table
            self._rows[index] = rows
        if self.on_device:
            self._rewritten.append(index)

    def _write(self, index: np.ndarray, **fields: Any) -> None:
        columns = self.found
        for name, value in fields.items():
            if (column := getattr(columns, name)) is not None:
                with np.errstate(over="ignore"):
                    column[index] = value
