"""The records of one estimation, and what a first look at them shows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxid.base.options import counted
from jaxid.models import tracks
from jaxid.models.conditioning import filled
from jaxid.models.data import read_records
from jaxid.models.running import growth
from jaxid.regression.regressors import lagged
from jaxid.sysid.feedback import has_feedback
from jaxid.sysid.regression import (
    delayed,
    gram,
    is_well_conditioned,
    solved,
    summed,
    triangle,
)

_MOST_ROWS = 20_000  # in a long regression. Of more, every so many are taken
LONG = 20


class Sketch(NamedTuple):
    """A record for quick regressions: channels by samples, complete, and about zero."""

    y: np.ndarray
    u: np.ndarray
    at_rest: bool


class LongModel(NamedTuple):
    """An ARX model of high order, which is near the truth in open and in closed loop."""

    a: np.ndarray  # outputs by outputs by lags, from lag 0
    b: np.ndarray  # outputs by inputs by lags, from each input's delay
    errors: list[np.ndarray]  # for each record, outputs by samples
    variances: np.ndarray
    size: int  # the number of coefficients for each output

    def is_matched(self, fit: Any) -> bool:
        """Whether a fit's errors are as small as these, but for chance."""
        allowed = 1 + 5 * np.sqrt(self.size) * len(self.variances) / fit.nobs
        return bool(np.all(np.square(fit.noise) <= allowed * self.variances + 1e-300))


class Study:
    """Checked records on one grid. A `precedent` is the structure that their batch has taken."""

    def __init__(
        self,
        data: Any,
        initial: str,
        continuous: bool = False,
        *,
        dt: float | None = None,
        precedent: Any = None,
    ) -> None:
        self.data, self.initial, self.precedent = read_records(data), initial, precedent
        first = self.data[0]
        self.outputs, self.inputs = len(first.y_names), len(first.u_names)
        if len({record.hold for record in self.data}) > 1:
            raise ValueError("The records differ in hold. Give them all the same.")
        self.y = np.concatenate([record.outputs for record in self.data])
        if len(self.y) < self.outputs:
            raise ValueError(
                f"The record is too short: it has {counted(len(self.y), 'sample')} of "
                f"{self.outputs} outputs. Time must run along the first axis."
            )
        counts = len(self.y) - np.isnan(self.y).sum(0)
        if not counts.all():
            raise ValueError(f"The output {first.y_names[counts.argmin()]!r} holds no value.")
        self.count, self.size = int(counts.min()), np.fmax.reduce(np.abs(self.y))
        self.dt = dt or tracks.common_interval(self.data, continuous)
        self.is_even = all(r.grid and abs(r.grid.dt / self.dt - 1) < 0.01 for r in self.data)
        self.records = [tracks.on_grid(record, self.dt, initial) for record in self.data]
        self.length = sum(len(record.y) for record in self.records)
        self.direct = True  # whether the model may have feedthrough
        self._long: dict[tuple[int, ...], LongModel] = {}

    @functools.cached_property
    def sketches(self) -> list[Sketch]:
        """The records as the starting regressions take them."""
        sketches = []
        for record in self.records:
            y = filled(np.arange(len(record.y)), record.y).T.copy()
            u = record.u.T.copy()
            y -= (y[:, :3] if record.at_rest else y).mean(1, keepdims=True)
            u -= record.before[:, None] if record.at_rest else u.mean(1, keepdims=True)
            sketches.append(Sketch(y, u, record.at_rest))
        return sketches

    def expect(self, direct: bool, feedback: bool | None = None) -> None:
        """State whether the model has feedthrough, and whether there is feedback, if known."""
        self.direct = direct
        if feedback is not None:
            self.feedback = feedback

    def require(self, unknowns: int, states: int, delay: int = 0) -> None:
        """Raise unless there are more samples than one output has unknowns."""
        free = sum(not record.at_rest for record in self.records)
        needed = unknowns + free * states + len(self.records) * (delay + 1)
        if self.count <= needed:
            raise ValueError(
                f"The record is too short: it has {counted(self.count, 'usable sample')}, but "
                f"this model needs more than {needed}, for {counted(unknowns, 'parameter')}, its "
                "delay, its initial state and an offset. Lower the orders, or record for longer."
            )

    def require_excitation(self, orders: Any, offset: bool) -> None:
        """Raise unless each input, and all together, can tell so many coefficients apart."""
        if not self.inputs:
            return
        names = self.data[0].u_names
        paths = [np.vstack([r.before, r.u]).T if r.knows_past else r.u.T for r in self.records]
        paths = [path - path[:, :1] * offset for path in paths]
        for j in np.flatnonzero(orders):
            if not any(path[j].any() for path in paths):
                raise ValueError(_constant(names[j], self.data[0].u0 is not None, self.inputs))
            if not any(record.at_rest and record.u[:, j].any() for record in self.records):
                found = _excitation([path[j] for path in paths], orders[j], offset)
                if found < orders[j]:
                    raise ValueError(
                        f"The input {names[j]!r} cannot excite this model: it is persistently "
                        f"exciting of order {found}, and the model needs {orders[j]}. Lower the "
                        "orders, or use a richer input, such as jaxid.prbs."
                    )
        used = np.flatnonzero(orders)
        if len(used) > 1:
            together = np.hstack([path[used] for path in paths])
            together /= np.linalg.norm(together, axis=1, keepdims=True)
            if np.linalg.eigvalsh(together @ together.T)[0] < 1e-13:
                raise ValueError(
                    f"The inputs {', '.join(names[j] for j in used)} move together, so they cannot "
                    "excite a model that tells them apart. Leave one out, with data.select(u=...)."
                )

    def rows(self, first: int) -> slice:
        """The rows of a long regression, from `first` on."""
        return slice(first, None, -(-self.length // _MOST_ROWS))

    def long_model(self, delays: Sequence[int], order: int = LONG) -> LongModel:
        """The model whose inputs have these delays, of this order if the data allow."""
        channels = self.outputs + self.inputs
        shortest = min(len(record.y) for record in self.records)
        order = max(min(order, self.length // (5 * channels), shortest // 3), 1)
        key = order, *delays
        if key not in self._long:
            self._long[key] = self._regress(order, delays)
        return self._long[key]

    @functools.cached_property
    def feedback(self) -> bool:
        """Whether an input reacts to the outputs."""
        return self.is_even and has_feedback(self)

    @functools.cached_property
    def unstable(self) -> bool:
        """Whether feedback holds a plant that is unstable by itself."""
        if not self.feedback:
            return False
        a = self.long_model([1] * self.inputs).a
        matrix = np.eye(a[..., 1:].size // self.outputs, k=-self.outputs)
        matrix[: self.outputs] = -a[..., 1:].transpose(0, 2, 1).reshape(self.outputs, -1)
        worst = growth(matrix, 1)
        return worst > max(10 / self.length, 3e-3)

    def _regress(self, order: int, delays: Sequence[int]) -> LongModel:
        tables = [
            [
                *[lagged(y, 1, order) for y in sketch.y],
                *[lagged(u, k, order) for u, k in zip(sketch.u, delays, strict=True)],
                np.ones((1, sketch.y.shape[1])),
                sketch.y,
            ]
            for sketch in self.sketches
        ]
        skip = 0 if all(record.at_rest for record in self.records) else order
        found = solved(gram(tables, self.rows(skip)), self.outputs)
        lags = found[:-1].T.reshape(self.outputs, -1, order)
        a = np.concatenate([np.eye(self.outputs)[..., None], -lags[:, : self.outputs]], axis=2)
        b, errors = lags[:, self.outputs :], []
        for sketch in self.sketches:
            signals = [*sketch.y, *map(delayed, sketch.u, delays)]
            error = np.array([summed([*a[i], *-b[i]], signals) for i in range(self.outputs)])
            error -= found[-1][:, None]
            error[:, :skip] = 0
            errors.append(error)
        dof = max(self.length - len(errors) * skip - len(found), 1)
        return LongModel(a, b, errors, np.sum(np.hstack(errors) ** 2, axis=1) / dof, len(found))


def _constant(name: str, has_u0: bool, inputs: int) -> str:
    advice = "If it was stepped as the record began, give its earlier level: Data(y, u, u0=...)."
    if has_u0:
        advice = "u0 must be its level before the step."
    advice += " Or leave it out, with data.select(u=...)." * (inputs > 1)
    return f"The input {name!r} is constant, so it cannot excite any model. {advice}"


def _excitation(signals: list[np.ndarray], order: int, offset: bool) -> int:
    """The number of lags, up to `order`, of which none is a combination of those before it."""
    tables = [[np.ones((int(offset), len(u))), lagged(u, 0, order)] for u in signals]
    if is_well_conditioned(gram(tables, slice(order - 1, 20 * order)), 1e-10):
        return order
    roots = np.vstack([triangle(table, slice(order - 1, None)) for table in tables])
    sizes = np.abs(np.linalg.qr(roots)[1].diagonal())[int(offset) :]
    # A smooth input's new part shrinks by degrees. Only a sudden fall shows an exact recurrence.
    fallen = sizes < 1e-6 * np.append(np.linalg.norm(roots[:, -1]), sizes[:-1])
    return int(np.argmax(fallen)) if fallen.any() else len(sizes)
