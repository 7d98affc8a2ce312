"""`Polynomial`: a discrete model as an equation in its inputs and outputs."""

import itertools
from typing import Any, NamedTuple, Self

import numpy as np

from jaxid.models import clock, nesting
from jaxid.models.channel import Channel
from jaxid.models.linear import LinearModel
from jaxid.models.nesting import Table, nested, read_polynomials
from jaxid.models.realisation import (
    Part,
    Realisation,
    delay_line,
    monic,
    padded,
    side_by_side,
)

_ONE = np.ones(1)
_SPARE_STATES = 6


class Polynomial(LinearModel):
    """A(q) y(t) = B(q) / F(q) u(t - nk) + C(q) / D(q) e(t), in rising powers of the delay 1/q.

    Args:
        a, c, d, f: The coefficients after the leading 1. One that is left out is just the 1.
        b: The coefficients after the delay. A time series has none.
        nk: The delay in samples. 0 is direct feedthrough.
        dt, offset, u0, noise_cov: As `LinearModel` has them.

    With several inputs, `b`, `f` and `nk` are lists. With several outputs they are
    `[output][input]`, `a` is `[output][output]`, and `c` and `d` are `[output]`. The attributes
    `A`, `B`, `C`, `D` and `F` are the whole polynomials.

    >>> import jaxid
    >>> plant = jaxid.Polynomial(a=[-1.5, 0.7], b=[1, 0.5], nk=1, dt=1)
    >>> print(plant.B, round(plant.gain(), 6))
    [0.  1.  0.5] 7.5
    """

    _a: Table
    _b: Table
    _f: Table
    _c: list[Any]
    _d: list[Any]
    _nk: Any

    def __init__(
        self,
        a: Any = None,
        b: Any = None,
        c: Any = None,
        d: Any = None,
        f: Any = None,
        *,
        nk: Any = 1,
        dt: Any = 1.0,
        offset: Any = 0.0,
        u0: Any = 0.0,
        noise_cov: Any = None,
    ) -> None:
        if b is not None:
            outputs, inputs = nesting.shape_of(b)
        else:
            outputs, inputs = max(max(nesting.shape_of(given)) for given in (a, c, d)), 0
        raw = self._raw(
            outputs,
            inputs,
            clock.read_duration(dt),
            _a=read_polynomials(a, "a", outputs, outputs),
            _b=read_polynomials(b, "b", outputs, inputs),
            _f=read_polynomials(f, "f", outputs, inputs),
            _c=read_polynomials(c, "c", 1, outputs)[0],
            _d=read_polynomials(d, "d", 1, outputs)[0],
            _nk=nesting.read_counts(nk, "nk", outputs, inputs),
        )
        self._become(raw, offset, u0, noise_cov)

    @classmethod
    def of(cls, channels: list[list[Channel]], disturbances: Any, dt: float) -> "Polynomial":
        """The model with these transfer functions, and with each output's c and d."""
        b = [[np.trim_zeros(ch.num) for ch in row] for row in channels]
        f = [[np.trim_zeros(ch.den, "b")[1:] for ch in row] for row in channels]
        nk = [[round(ch.delay / dt) + np.argmax(ch.num != 0) for ch in row] for row in channels]
        c, d = zip(*disturbances, strict=True) if disturbances else (None, None)
        return cls(
            None, b if b[0] else None, c, d, f if b[0] else None, nk=nk if b[0] else 1, dt=dt
        )

    a = property(lambda self: nested(self._a))
    b = property(lambda self: nested(self._b))
    c = property(lambda self: nested([self._c]))
    d = property(lambda self: nested([self._d]))
    f = property(lambda self: nested(self._f))
    nk = property(lambda self: nested(self._nk))
    A = property(lambda self: nested(self._whole()["A"]))
    B = property(lambda self: nested(self._whole()["B"]))
    C = property(lambda self: nested(self._whole()["C"]))
    D = property(lambda self: nested(self._whole()["D"]))
    F = property(lambda self: nested(self._whole()["F"]))

    def realise(self, dt: float, hold: str = "zero") -> Realisation:
        sizes = ([[*map(len, row)] for row in table] for table in (self._a, self._b, self._f))
        outputs, wired = self.outputs, wiring(self._nk, *sizes)
        taps = sorted({(tap.source, tap.lag) for row in wired for own in row for tap in own})
        # The signals are the taps, the innovations, and the outputs themselves.
        parts, count = [], len(taps)
        for i in range(outputs):
            direct = {
                count + outputs + j: padded(-a, 1, len(a) + 1) for j, a in enumerate(self._a[i])
            }
            ratios = [({count + i: monic(self._c[i])}, self._d[i])]
            for b, f, nk, own in zip(self._b[i], self._f[i], self._nk[i], wired[i], strict=True):
                ratios.append(({taps.index(tap[:2]): tap.numerator(b, nk) for tap in own}, f))
            for tops, bottom in ratios:
                if not len(bottom):
                    direct |= tops
                elif tops:
                    parts.append(Part(delay_line([*tops.values()], monic(bottom)), i, [*tops]))
            parts.append(Part(delay_line([*direct.values()], _ONE), i, [*direct]))
        A, B, C, D = side_by_side(parts, outputs, count + 2 * outputs)
        by_u, by_e, by_y, D = B[:, :count], B[:, count:-outputs], B[:, -outputs:], D[:, :count]
        sources, lags = np.array(taps, int).reshape(-1, 2).T
        return Realisation(A + by_y @ C, by_u + by_y @ D, C, D, by_e + by_y, sources, lags)

    def poles(self) -> np.ndarray:
        alone = Polynomial(self._a).realise(1).A
        poles = np.linalg.eigvals(alone)
        if self.outputs > 1:  # rows of unequal length leave poles at the origin
            poles = poles[np.abs(poles) > 1e-8]
        return np.concatenate([poles, *[np.roots(monic(f)) for row in self._f for f in row]])

    def __repr__(self) -> str:
        lines = [self._heading()]
        for name, table in self._whole().items():
            for i, j in itertools.product(range(len(table)), range(len(table[0]))):
                whole = table[i][j]
                if len(whole) > 1 or name == "B":
                    text = nesting.written(whole, -np.arange(len(whole)), "q")
                    lines.append(f"{nesting.label(name, i, j, len(table), len(table[0]))} = {text}")
        return "\n".join(lines + self._footing())

    def _muted(self) -> Self:
        return self._with(_c=[np.zeros(0)] * self.outputs, _d=[np.zeros(0)] * self.outputs)

    def _whole(self) -> dict[str, Table]:
        delayed = map(zip, self._b, self._nk)
        return {
            "A": [[np.r_[i == j, a] for j, a in enumerate(row)] for i, row in enumerate(self._a)],
            "B": [[padded(b, nk, nk + len(b)) for b, nk in row] for row in delayed],
            "F": [list(map(monic, row)) for row in self._f],
            "C": [list(map(monic, self._c))],
            "D": [list(map(monic, self._d))],
        }

    @property
    def _is_coupled(self) -> bool:
        return any(a.any() for i, row in enumerate(self._a) for j, a in enumerate(row) if i != j)

    def _channels(self) -> list[list[Channel]]:
        if self._is_coupled:
            return self._muted().to_innovations()._channels()

        def channel(i: int, j: int) -> Channel:
            b, den = self._b[i][j], np.convolve(monic(self._a[i][i]), monic(self._f[i][j]))
            size = max(len(b), len(den))
            return Channel(padded(b, 0, size), padded(den, 0, size), self._nk[i][j] * self.dt)

        return [[channel(i, j) for j in range(self.inputs)] for i in range(self.outputs)]

    def _disturbances(self) -> list[tuple[np.ndarray, np.ndarray]] | None:
        if self._is_coupled:
            return None
        below = [np.convolve(monic(self._a[i][i]), monic(d))[1:] for i, d in enumerate(self._d)]
        return list(zip(self._c, below, strict=True))


class Tap(NamedTuple):
    """An input, read `lag` samples late, for the terms of B with delays from `first` to `last`."""

    source: int
    lag: int
    first: int
    last: int

    def numerator(self, b: Any, nk: int) -> Any:
        """Those terms, as a polynomial that acts on the tap."""
        terms = b[self.first - nk : self.last - nk + 1]
        return padded(terms, self.first - self.lag, self.last - self.lag + 1)


def wiring(nk: Any, na: Any, nb: Any, nf: Any) -> list[list[list[Tap]]]:
    """The taps of each channel. One is enough, unless B would need many states of its own."""

    columns = zip(zip(*nk, strict=True), zip(*nb, strict=True), strict=True)
    least = [min(itertools.compress(*pair), default=0) for pair in columns]
    orders = [max(*row, 1) for row in na]

    def taps(i: int, j: int) -> list[Tap]:
        if not nb[i][j]:
            return []
        first, last, order = nk[i][j], nk[i][j] + nb[i][j] - 1, nf[i][j] or orders[i]
        shared = max(least[j] - 1, 0)
        if last - shared <= order + _SPARE_STATES:
            return [Tap(j, shared, first, last)]
        *tops, lowest = range(last, max(first, 1) - 1, -order)
        later = [Tap(j, top - order, top - order + 1, top) for top in tops]
        return [Tap(j, max(lowest - order, 0), first, lowest), *later]

    return [[taps(i, j) for j in range(len(row))] for i, row in enumerate(nb)]
