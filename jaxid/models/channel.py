"""The transfer function from one input to one output, and its responses."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxid.models import realisation
from jaxid.models.realisation import Block, padded

_AT_ORIGIN = 1e-12  # the size of a discrete pole or zero that is only rounding


class Channel(NamedTuple):
    """num / den, delayed. Both have one length, in falling powers of s or z, and `den` is monic."""

    num: Any
    den: Any
    delay: Any  # in units of time

    @classmethod
    def of(cls, block: Block, delay: float) -> "Channel":
        """From a block of one input. Markov parameters keep the digits of a gain of any size."""
        den, column = np.atleast_1d(np.poly(np.linalg.eigvals(block.A))).real, block.B[:, 0]
        markov = [block.D[0]]
        for _ in block.A:
            markov.append(block.C @ column)
            column = block.A @ column
        return cls(np.convolve(den, markov)[: len(den)], den, delay)

    @property
    def block(self) -> Block:
        """The observer form, without the delay."""
        return realisation.rational([self.num], self.den)

    def in_samples(self, dt: Any) -> "Channel":
        """A continuous channel with `dt` as its unit of time."""
        powers = dt ** np.arange(len(self.den))
        delay = None if self.delay is None else self.delay / dt
        return Channel(self.num * powers, self.den * powers, delay)

    def tidy(self, dt: float) -> "Channel":
        """A discrete channel with as few poles and zeros at the origin as its delay allows."""
        num, den, lag = self.num, self.den, round(self.delay / dt)
        small = _AT_ORIGIN * np.abs(num).max()
        while len(den) > 1 and abs(den[-1]) <= _AT_ORIGIN * abs(den[-2]):
            if abs(num[-1]) <= small:
                num, den = num[:-1], den[:-1]
            elif num[0] == 0:
                num, den, lag = num[1:], den[:-1], lag + 1
            else:
                break
        while lag and len(num) > 1 and num[-1] == 0 and num.any():
            num, lag = np.roll(num, 1), lag - 1
        return Channel(num, den, lag * dt)

    def rational(self, dt: float | None, pade: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Numerator and denominator with the delay in them: a continuous one by Padé's rule."""
        if dt is not None:
            lag = round(self.delay / dt)
            size = len(self.den) + lag
            return padded(self.num, lag, size), padded(self.den, 0, size)
        if not self.delay:
            return self.num, self.den
        if pade is None:
            raise ValueError(
                "A continuous delay has no finite state. Give the order of an approximation, as "
                "in pade=4, or convert model.sample(dt), which is exact."
            )
        k = np.arange(pade + 1)
        den = np.array([math.comb(pade, i) * math.perm(pade + i, i) for i in k]) / self.delay**k
        return np.convolve(self.num, den * (-1.0) ** (pade - k)), np.convolve(self.den, den)

    def gain(self, dt: float | None) -> float:
        """The steady output for a unit input. An integrator's is infinite."""
        num, den = self.num, self.den
        if dt is None:
            top, bottom = num[-1], den[-1]
        else:
            top, bottom = num.sum(), den.sum() * (abs(den.sum()) > 4e-16 * np.abs(den).sum())
        return top / bottom if bottom else math.copysign(math.inf, top) if top else 0.0

    def frequency(self, w: np.ndarray, dt: float | None) -> np.ndarray:
        """The complex response, without the delay, at angular frequencies `w`."""
        at = 1j * w if dt is None else np.exp(1j * w * dt)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.polyval(self.num, at) / np.polyval(self.den, at)

    def step(self, t: np.ndarray, dt: float | None) -> np.ndarray:
        """The output at times `t` after a unit step of the input."""
        from scipy.signal import lfilter

        since = t - self.delay
        if dt is not None:
            rows = np.floor(since / dt + realisation.WHOLE).astype(int)
            path = lfilter(self.num, self.den, np.ones(max(rows.max(), 0) + 1))
            return np.where(rows >= 0, path[rows.clip(0)], 0)
        A, B, C, D = self.block
        held = realisation.integrals(A, B, since.clip(0)[:, None, None])[1]
        return np.where(since >= 0, held[..., 0] @ C + D[0], 0)
