"""The polynomial family, as a structure with its orders."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxid.models.nesting import nested, read_counts, unnested
from jaxid.models.polynomial import Polynomial, Tap, wiring
from jaxid.models.predictor import Track
from jaxid.models.realisation import Realisation, companion
from jaxid.sysid.objective import Structure
from jaxid.sysid.options import Options, is_helped
from jaxid.sysid.regression import delayed, summed
from jaxid.sysid.study import LONG, LongModel, Study

Counts = tuple[tuple[int, ...], ...]


class Row(NamedTuple):
    """The coefficients of one output's equation."""

    a: list[np.ndarray]
    b: list[np.ndarray]
    f: list[np.ndarray]
    c: np.ndarray
    d: np.ndarray


@dataclasses.dataclass(frozen=True)
class Orders(Structure):
    """The number of coefficients in each polynomial, and the delays, as full tables."""

    na: Counts
    nb: Counts
    nc: tuple[int, ...]
    nd: tuple[int, ...]
    nf: Counts
    nk: Counts

    @classmethod
    def read(cls, study: Study, na: Any, nb: Any, nc: Any, nd: Any, nf: Any, nk: Any) -> "Orders":
        """From one number for all, or tables."""
        outputs, inputs = study.outputs, study.inputs
        if not inputs and (np.any(nb) or np.any(nf)):
            raise ValueError("The data have no input, so nb and nf must be 0. Use ar or arma.")
        orders = cls(
            read_counts(na, "na", outputs, outputs),
            read_counts(nb, "nb", outputs, inputs),
            read_counts(nc, "nc", 1, outputs)[0],
            read_counts(nd, "nd", 1, outputs)[0],
            read_counts(nf, "nf", outputs, inputs),
            read_counts(nk, "nk", outputs, inputs),
        )
        if any(f and not b for b, f in zip(sum(orders.nb, ()), sum(orders.nf, ()), strict=True)):
            raise ValueError("nf must be 0 wherever nb is: F has no effect without B.")
        if not orders.sizes:
            raise ValueError("Every order is 0, so there is nothing to estimate.")
        return orders

    @functools.cached_property
    def sizes(self) -> dict[str, Counts]:
        """The polynomials that have coefficients, with a table of their numbers."""
        tables = {"a": self.na, "b": self.nb, "c": (self.nc,), "d": (self.nd,), "f": self.nf}
        return {name: table for name, table in tables.items() if any(map(any, table))}

    @functools.cached_property
    def delays(self) -> list[int]:
        """The least delay of each input."""
        return [min(column) for column in zip(*self.nk, strict=True)]

    @property
    def lag(self) -> int:
        return max((tap.lag for row in self._wiring for own in row for tap in own), default=0)

    @functools.cached_property
    def memory(self) -> list[int]:
        """The number of states in each output's equation."""
        counts = []
        for i, row in enumerate(self._wiring):
            tops = [max((tap.last - tap.lag for tap in own), default=0) for own in row]
            ratios = list(zip([self.nc[i], *tops], [self.nd[i], *self.nf[i]], strict=True))
            shared = max(*self.na[i], 0, *[top for top, bottom in ratios if not bottom])
            counts.append(shared + sum(max(pair) for pair in ratios if pair[1]))
        return counts

    @functools.cached_property
    def _wiring(self) -> list[list[list[Tap]]]:
        return wiring(self.nk, self.na, self.nb, self.nf)

    @property
    def states(self) -> int:
        return sum(self.memory)

    @property
    def has_noise(self) -> bool:
        return bool(self.sizes.keys() & {"a", "c", "d"})

    def parameters(self, rows: Sequence[Row]) -> dict[str, Any]:
        """The parameters with these equations."""
        tables = {name: [getattr(row, name) for row in rows] for name in self.sizes}
        return {name: nested([table] if name in "cd" else table) for name, table in tables.items()}

    def filled(self, fill: Any = np.zeros) -> dict[str, Any]:
        """Parameters whose polynomial of n coefficients is `fill(n)`."""
        return {k: nested([list(map(fill, row)) for row in v]) for k, v in self.sizes.items()}

    def system(self, p: Any, dt: float) -> Polynomial:
        outputs, inputs = len(self.nb), len(self.nb[0])
        shapes = {"a": (outputs, outputs), "c": (1, outputs), "d": (1, outputs)}
        a, b, c, d, f = (_table(p, name, *shapes.get(name, (outputs, inputs))) for name in "abcdf")
        return Polynomial._raw(outputs, inputs, dt, _a=a, _b=b, _c=c[0], _d=d[0], _f=f, _nk=self.nk)

    def regression_errors(self, p: Any, track: Track) -> np.ndarray | None:
        count = int(track.seen[:, 0].sum())
        even = track.doubt is None and track.seen[:count].all() and not track.seen[count:].any()
        if self.sizes.keys() - {"a", "b"} or not (even and track.free[0]):
            return None
        outputs, errors = len(self.na), np.zeros_like(track.y)
        y, inputs = track.y[:count].T, [np.append([u[0]] * self.lag, u) for u in track.u.T]
        tables = _table(p, "a", outputs, outputs), _table(p, "b", outputs, len(inputs))
        for i, (a, b, nk) in enumerate(zip(*tables, self.nk, strict=True)):
            own = y[i] + delayed(summed(a, y), 1)
            if inputs:
                own -= summed(b, map(delayed, inputs, nk))[self.lag + track.first :][:count]
            own = own[self.memory[i] :]
            errors[self.memory[i] : count, i] = own - own.mean() * track.free[1]
        return errors

    def noise_modes(self, p: Any, system: Realisation) -> list[Any]:
        return [companion(c) for c in _table(p, "c", 1, len(self.nc))[0]]

    def plant_modes(self, p: Any, system: Realisation) -> list[Any]:
        return [companion(f) for row in _table(p, "f", len(self.nb), len(self.nb[0])) for f in row]

    def long_model(self, study: Study) -> LongModel:
        """An ARX model long enough to stand in for any of these."""
        longest = max(n for table in self.sizes.values() for row in table for n in row)
        return study.long_model(self.delays, max(3 * longest, LONG))

    def require(self, study: Study, options: Options) -> None:
        """Raise unless the records are long and rich enough."""
        for i, states in enumerate(self.memory):
            unknowns = sum(self.na[i] + self.nb[i] + self.nf[i]) + self.nc[i] + self.nd[i]
            if options.get("prior") is not None or options.get("ridge"):
                unknowns = 0
            study.require(unknowns, states, self.lag)
        if not is_helped(options):
            columns = zip(zip(*self.nb, strict=True), zip(*self.nf, strict=True), strict=True)
            needs = [max(map(sum, zip(*pair, strict=True))) for pair in columns]
            study.require_excitation(needs, options.get("offset", True))


def _table(p: Any, name: str, rows: int, columns: int) -> list[list[Any]]:
    return unnested(p[name], rows, columns) if name in p else [[np.zeros(0)] * columns] * rows
