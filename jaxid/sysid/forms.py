"""How a continuous channel's parameters are written: as a process model, or as coefficients."""

import abc
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxid.base.xla import namespace
from jaxid.models.channel import Channel
from jaxid.models.realisation import monic, multiplied, padded

Bounds = dict[str, tuple[float, float]]

_SHORTEST, _LONGEST = 1e-3, 1e3  # time constants: of a sample, and of the record
_APART = 1.3  # two real poles start this far from their mean, as equal ones would stay equal


@dataclasses.dataclass(frozen=True)
class Form(abc.ABC):
    """A channel with so many poles, besides an integrator's, and so many zeros."""

    poles: int
    zeros: int
    delayed: bool
    integrates: bool = False

    @abc.abstractmethod
    def channel(self, p: Any) -> Channel:
        """The channel with the parameters `p`, which may be traced."""

    @abc.abstractmethod
    def parameters(self, poles: np.ndarray, num: np.ndarray, delay: float) -> dict[str, Any]:
        """Those of `num` over the monic polynomial with these poles, which must be `admitted`."""

    def admitted(self, poles: np.ndarray) -> np.ndarray:
        """The nearest poles that this form can have."""
        return poles

    def shapes(self) -> Iterator[np.ndarray]:
        """Sets of poles to scan, of which the slowest has size 1."""
        yield -(3.0 ** np.arange(self.poles))
        for damping in (0.7, 0.2) if self.poles > 1 else ():
            yield np.append(np.roots([1, 2 * damping, 1]), -(2.0 ** np.arange(1, self.poles - 1)))

    def bounds(self, dt: float, span: float) -> Bounds:
        """What the parameters must keep within."""
        return {"Td": (0.0, span)} if self.delayed else {}

    @property
    def positive(self) -> tuple[str, ...]:
        """The parameters that are searched on a log scale."""
        return ()

    @property
    def lags(self) -> tuple[str, ...]:
        """The time constants that can change places."""
        return ()

    def example(self) -> dict[str, Any]:
        """Any parameters."""
        return self.parameters(self.admitted(next(self.shapes())), np.ones(self.zeros + 1), 0.0)


@dataclasses.dataclass(frozen=True)
class Coefficients(Form):
    """The polynomial "num" over 1 and the further coefficients "den", delayed by "Td"."""

    def channel(self, p: Any) -> Channel:
        num = padded(p["num"], self.poles - self.zeros, self.poles + 1)
        return Channel(num, monic(p["den"]), p["Td"] if self.delayed else None)

    def parameters(self, poles: np.ndarray, num: np.ndarray, delay: float) -> dict[str, Any]:
        den = np.atleast_1d(np.poly(poles)).real[1:]
        return {"num": num, "den": den} | ({"Td": delay} if self.delayed else {})


@dataclasses.dataclass(frozen=True)
class Process(Form):
    """Kp (1 + Tz s) e^(-Td s) over lags 1 + Tp s, of which two may be 1 + 2 Zeta Tw s + (Tw s)²."""

    underdamped: bool = False

    @classmethod
    def named(cls, name: Any) -> "Process":
        """The form with a name such as "P1D"."""
        found = re.fullmatch(r"P([0-3])([DZUI]*)", name.upper()) if isinstance(name, str) else None
        if not found or len(set(found[2])) < len(found[2]):
            raise ValueError(
                "A process model is named P, then 0 to 3 poles, then any of D (delay), Z (zero), "
                f"U (underdamped) and I (integrator), as in 'P1D'. {name!r} is not."
            )
        poles, has = int(found[1]), found[2].__contains__
        if has("U") and poles < 2:
            raise ValueError(f"{name!r} cannot be: an underdamped model needs 2 or 3 poles.")
        if has("Z") and not (poles or has("I")):
            raise ValueError(f"{name!r} cannot be: a zero needs a pole or an integrator beside it.")
        return cls(poles, int(has("Z")), has("D"), has("I"), has("U"))

    @property
    def lags(self) -> tuple[str, ...]:
        return tuple(f"Tp{k + 1}" for k in range(2 * self.underdamped, self.poles))

    @property
    def positive(self) -> tuple[str, ...]:
        return ("Tw", "Zeta") * self.underdamped + self.lags

    def channel(self, p: Any) -> Channel:
        xp = namespace(p)
        factors = [xp.stack([1 / p[name]]) for name in self.lags]
        if self.underdamped:
            factors.append(xp.stack([2 * p["Zeta"] / p["Tw"], p["Tw"] ** -2.0]))
        den = np.ones(1)
        for factor in factors:
            den = multiplied(den, monic(factor))
        num = p["Kp"] * den[-1] * xp.stack([p["Tz"], 1.0] if self.zeros else [1.0])
        size = len(den) + self.integrates
        delay = p["Td"] if self.delayed else None
        return Channel(padded(num, size - len(num), size), padded(den, 0, size), delay)

    def parameters(self, poles: np.ndarray, num: np.ndarray, delay: float) -> dict[str, Any]:
        last = num[-1] or 1e-300
        found = {"Kp": last / np.prod(-poles).real}
        if self.underdamped:
            period = np.abs(poles[0] * poles[1]) ** -0.5
            found |= {"Tw": period, "Zeta": -(poles[0] + poles[1]).real * period / 2}
        found |= dict(zip(self.lags, -1 / poles[2 * self.underdamped :].real, strict=True))
        found |= {"Tz": num[0] / last} if self.zeros else {}
        return found | ({"Td": delay} if self.delayed else {})

    def admitted(self, poles: np.ndarray) -> np.ndarray:
        pair, real = poles[poles.imag != 0], poles[poles.imag == 0].real
        if len(pair) and not self.underdamped:
            pair, real = pair[:0], np.append(real, -abs(pair[0]) * _APART ** np.array([-1, 1]))
        real = np.sort(real)[::-1]
        for k in range(1, len(real)):
            real[k] = min(real[k], _APART * real[k - 1]) if real[k - 1] < 0 else real[k]
        return np.concatenate([pair, real])

    def shapes(self) -> Iterator[np.ndarray]:
        if self.underdamped:
            yield from super().shapes()
            return
        for ratio in (1.6, 6.0)[: 1 + (self.poles > 1)]:
            yield -(ratio ** np.arange(self.poles))

    def bounds(self, dt: float, span: float) -> Bounds:
        times: Bounds = dict.fromkeys(self.positive, (_SHORTEST * dt, _LONGEST * span))
        damping: Bounds = {"Zeta": (1e-6, 1e3)} if self.underdamped else {}
        return super().bounds(dt, span) | times | damping
