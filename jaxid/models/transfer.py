"""`TransferFunction`: a ratio of polynomials and a delay for each channel."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxid.base.xla import namespace
from jaxid.models import clock, nesting, realisation
from jaxid.models.channel import Channel
from jaxid.models.innovations import Innovations, read_delays
from jaxid.models.linear import LinearModel
from jaxid.models.nesting import nested, read_polynomials
from jaxid.models.realisation import Part, Realisation, delay_line, monic, padded


class TransferFunction(LinearModel):
    """G = num / den, delayed, in falling powers of s, or with `dt` of z.

    Args:
        num, den: The coefficients. With several inputs they are lists, and with several outputs
            `[output][input]`.
        delay: In units of time: one, or one for each channel.
        dt: The sampling interval, or None for a continuous model.
        offset, u0, noise_cov: As `LinearModel` has them.

    An estimated model may have a disturbance C(q) / D(q) e in each output, at its `interval`.

    >>> import jaxid
    >>> lag = jaxid.TransferFunction([2], [5, 1], delay=3.7)
    >>> print(lag.step_response([3.0, 8.7]).y.round(4), lag.gain())
    [0.     1.2642] 2.0
    """

    _table: list[list[Channel]]  # a delay of None is known to be zero
    _noise: list[tuple[Any, Any]] | None

    def __init__(
        self,
        num: Any,
        den: Any,
        *,
        delay: Any = 0.0,
        dt: Any = None,
        offset: Any = 0.0,
        u0: Any = 0.0,
        noise_cov: Any = None,
    ) -> None:
        shape, dt = nesting.shape_of(num), None if dt is None else clock.read_duration(dt)
        tops, bottoms = read_polynomials(num, "num", *shape), read_polynomials(den, "den", *shape)
        delays = read_delays(nesting.read_table(delay, "delay", *shape).tolist(), dt)
        table = [list(map(_channel, *row)) for row in zip(tops, bottoms, delays, strict=True)]
        self._become(self.of(table, None, dt), offset, u0, noise_cov)

    @classmethod
    def of(cls, channels: list[list[Channel]], noise: Any, dt: float | None) -> "TransferFunction":
        """The model with these channels, and with each output's c and d."""
        return cls._raw(len(channels), len(channels[0]), dt, _table=channels, _noise=noise)

    num = property(lambda self: self._nested(lambda channel: np.trim_zeros(channel.num, "f")))
    den = property(lambda self: self._nested(lambda channel: channel.den))
    delay = property(lambda self: self._nested(lambda channel: channel.delay))
    c = property(lambda self: self._noise and nested([[c for c, _ in self._noise]]))
    d = property(lambda self: self._noise and nested([[d for _, d in self._noise]]))

    def realise(self, dt: float, hold: str = "zero") -> Realisation:
        parts, lags = [], [np.zeros(0)]
        sources: list[int] = []
        for i, j in np.ndindex(self.outputs, self.inputs):
            channel = self._table[i][j]
            if self.dt is None:
                channel = channel.in_samples(dt)
                block, own = realisation.sampled(channel.block, channel.delay, hold)
            else:
                block, own = channel.block, np.rint([channel.delay / dt])
            parts.append(Part(block, i, range(len(sources), len(sources) + len(own))))
            lags.append(own)
            sources += [j] * len(own)
        taps = len(sources)
        for i, (c, d) in enumerate(self._noise if self._noise and self._suits(dt) else ()):
            parts.append(Part(delay_line([monic(c)], monic(d)), i, [taps + i]))
        A, B, C, D = realisation.side_by_side(parts, self.outputs, taps + self.outputs)
        delays = namespace(lags).concatenate(lags)
        return Realisation(
            A, B[:, :taps], C, D[:, :taps], B[:, taps:], np.array(sources, int), delays
        )

    def poles(self) -> np.ndarray:
        return np.concatenate([[], *[np.roots(ch.den) for row in self.channels for ch in row]])

    def __repr__(self) -> str:
        lines, symbol = [self._heading()], "s" if self.dt is None else "z"
        for i, j in np.ndindex(self.outputs, self.inputs):
            num, den, delay = self.channels[i][j]
            top, bottom = (nesting.written(p, np.arange(len(p))[::-1], symbol) for p in (num, den))
            name = nesting.label("G", i, j, self.outputs, self.inputs)
            lines.append(f"{name} = ({top}) / ({bottom})" + f", delay {delay:.5g}" * bool(delay))
        for i, pair in enumerate(self._noise or ()):
            top, bottom = (nesting.written(monic(p), -np.arange(len(p) + 1), "q") for p in pair)
            lines.append(f"{nesting.label('H', 0, i, 1, self.outputs)} = ({top}) / ({bottom})")
        return "\n".join(lines + self._footing())

    def _nested(self, part: Callable[[Channel], Any]) -> Any:
        return nested([list(map(part, row)) for row in self.channels])

    def _muted(self) -> Self:
        return self._with(_noise=None)

    def _suits(self, dt: float | None) -> bool:
        """Whether the disturbance is for this interval."""
        return dt is None or self.interval is None or abs(dt / self.interval - 1) < 0.01

    def _channels(self) -> list[list[Channel]]:
        return [[ch._replace(delay=ch.delay or 0.0) for ch in row] for row in self._table]

    def _disturbances(self) -> list[tuple[np.ndarray, np.ndarray]] | None:
        return self._noise

    def _sampled(self, dt: float, hold: str) -> LinearModel:
        def one(channel: Channel) -> Channel:
            return Innovations.sampling(self.of([[channel]], None, None), dt, hold).channels[0][0]

        table = [list(map(one, row)) for row in self.channels]
        return self._lent(self.of(table, self._noise if self._suits(dt) else None, dt))

    def _continuous(self, hold: str) -> LinearModel:
        def one(channel: Channel) -> Channel:
            A, B, C, D = channel.block
            alone = Innovations(A, B, C[None], D[None], dt=self.dt, delay=channel.delay)
            return alone.to_continuous(hold).channels[0][0]

        table = [list(map(one, row)) for row in self.channels]
        return self._lent(self.of(table, self._noise, None))


def _channel(num: np.ndarray, den: np.ndarray, delay: float) -> Channel:
    num, den = np.trim_zeros(num, "f"), np.trim_zeros(den, "f")
    if len(num) > len(den) or not len(den):
        raise ValueError("den must not be zero, nor of lower degree than num.")
    return Channel(padded(num, len(den) - len(num), len(den)) / den[0], den / den[0], delay)
