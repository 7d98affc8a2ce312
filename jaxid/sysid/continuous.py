"""Continuous channels with delays and a discrete disturbance: what `procest` and `tfest` share."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxid.models.channel import Channel
from jaxid.models.nesting import label, nested, unnested
from jaxid.models.realisation import Realisation, companion
from jaxid.models.transfer import TransferFunction
from jaxid.sysid.forms import Coefficients, Form
from jaxid.sysid.objective import Structure

Pair = tuple[int, int]
_NOTHING = Channel(np.zeros(1), np.ones(1), None)


@dataclasses.dataclass(frozen=True)
class Channels(Structure):
    """A form, or None, for each output and input, and each output's nc and nd."""

    forms: tuple[tuple[Form | None, ...], ...]
    noise: tuple[Pair, ...]
    weighting: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # a filter for the errors

    def each(self) -> Iterator[tuple[Pair, Form, str]]:
        """Each channel's place, its form, and what its parameters' names begin with."""
        shape = len(self.forms), len(self.forms[0])
        for i, j in np.ndindex(shape):
            if form := self.forms[i][j]:
                yield (i, j), form, "" if shape == (1, 1) else label("G", i, j, *shape) + "."

    @property
    def has_noise(self) -> bool:
        return self.weighting is not None or self.estimates_noise

    @property
    def estimates_noise(self) -> bool:
        return any(map(any, self.noise))

    @property
    def error_gain(self) -> float:
        return self.weighting[0][0] if self.weighting else 1.0

    @property
    def states(self) -> int:
        noise = len(self.noise) * (len(self.weighting[1]) - 1) if self.weighting else 0
        plant = sum(form.poles + form.integrates for _, form, _ in self.each())
        return plant + noise + sum(map(max, self.noise))

    @property
    def drifts(self) -> bool:
        return any(form.integrates for _, form, _ in self.each())

    def parameters(self, channels: dict[Pair, Any], noise: list[Any]) -> dict[str, Any]:
        """The parameters with these for each channel, and with each output's c and d."""
        rows = [[channels.get((i, j), {}) for j in range(len(r))] for i, r in enumerate(self.forms)]
        p = {"G": nested(rows)} if len(rows) * len(rows[0]) > 1 else dict(rows[0][0])
        for name, sizes, found in zip(
            "cd", zip(*self.noise, strict=True), zip(*noise, strict=True), strict=True
        ):
            p |= {name: nested([found])} if any(sizes) else {}
        return p

    def example(self) -> dict[str, Any]:
        """Any parameters."""
        channels = {pair: form.example() for pair, form, _ in self.each()}
        return self.parameters(channels, [tuple(map(np.zeros, sizes)) for sizes in self.noise])

    def system(self, p: Any, dt: float) -> TransferFunction:
        rows = zip(self.forms, self._table(p), strict=True)
        channels = [
            [f.channel(q) if f else _NOTHING for f, q in zip(*r, strict=True)] for r in rows
        ]
        noise = list(zip(self._noise(p, "c"), self._noise(p, "d"), strict=True))
        if self.weighting:
            num, den = map(np.array, self.weighting)
            noise = [(den[1:], num[1:] / num[0])] * len(noise)
        return TransferFunction.of(channels, noise if self.has_noise else None, None)

    def noise_modes(self, p: Any, system: Realisation) -> list[Any]:
        return list(map(companion, self._noise(p, "c")))

    def plant_modes(self, p: Any, system: Realisation) -> list[Any]:
        size = sum(form.poles + form.integrates for _, form, _ in self.each())
        is_free = any(isinstance(form, Coefficients) for _, form, _ in self.each())
        return [system.A[:size, :size]] * is_free

    def _table(self, p: Any) -> list[list[Any]]:
        return unnested(p.get("G", p), len(self.forms), len(self.forms[0]))

    def _noise(self, p: Any, name: str) -> list[Any]:
        outputs = len(self.forms)
        return unnested(p[name], 1, outputs)[0] if name in p else [np.zeros(0)] * outputs
