"""Starting values for continuous channels: sets of poles, each scored at every delay at once.

Time is in samples here.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxid.models.realisation import companion, integrals
from jaxid.regression.regressors import lagged
from jaxid.sysid.forms import Form
from jaxid.sysid.polynomial_starts import steiglitz_mcbride
from jaxid.sysid.regression import ONE, mirrored, through, transient
from jaxid.sysid.study import Sketch, Study

_GRID = 2.5  # the ratio between the time scales that are scanned
_KEPT = 3
_FASTEST = 4.0


class Guess(NamedTuple):
    """One channel, and the sum of squares that it leaves."""

    cost: float
    poles: np.ndarray
    num: np.ndarray
    delay: int

    @property
    def is_unstable(self) -> bool:
        return bool((self.poles.real > 0).any())

    def parameters(self, form: Form, dt: float) -> dict[str, Any]:
        """In the form's own terms and the user's unit of time."""
        powers = form.poles + form.integrates - np.arange(len(self.num))[::-1]
        # The cost has a corner at each whole delay, so the search starts between two.
        return form.parameters(self.poles / dt, self.num / dt**powers, (self.delay + 0.2) * dt)


def guesses(
    study: Study, i: int, forms: Sequence[Form | None], ranges: Sequence[Any], weighting: np.ndarray
) -> tuple[dict[int, list[Guess]], list[np.ndarray]]:
    """For each input of output `i` its likeliest channels, and what the best leave of each record.

    `ranges` holds each channel's least and greatest delay. The errors pass through `weighting`.
    """
    used = {j: form for j, form in enumerate(forms) if form}
    left = [sketch.y[i] for sketch in study.sketches]
    found: dict[int, list[Guess]] = {}
    explained = {j: [0.0] * len(left) for j in used}
    for j in [*used, *used][: 2 * len(used) - 1]:  # each is fitted to what the others leave
        target = [rest + own for rest, own in zip(left, explained[j], strict=True)]
        signals = [
            Sketch(y, s.u[[j]], s.at_rest) for y, s in zip(target, study.sketches, strict=True)
        ]
        scan = _Scan(signals, used[j], ranges[j], weighting, study.unstable)
        found[j] = scan.best()
        left = scan.left(found[j][0])
        explained[j] = [y - rest for y, rest in zip(target, left, strict=True)]
    return found, left


class _Scan:
    """The search for one channel."""

    def __init__(
        self, signals: list[Sketch], form: Form, delays: Any, weighting: np.ndarray, unstable: bool
    ) -> None:
        self.raw, self.form, self.unstable = signals, form, unstable
        self.signals = [_weighted(signal, weighting) for signal in signals]
        self.length = max(len(signal.y) for signal in signals)
        last = int(min(delays[1], self.length // 2)) if form.delayed else 0
        self.delays = np.arange(min(int(delays[0]), last), last + 1)

    def best(self) -> list[Guess]:
        """The best guess, and the best that differ from it."""
        scales = np.geomspace(0.7, self.length, max(int(np.log(self.length) / np.log(_GRID)), 2))
        shapes = [shape / scale for shape in self.form.shapes() for scale in scales]
        if self.unstable:
            shapes += [
                np.append(-poles[:1], poles[1:]) for poles in shapes if poles[:1].imag.sum() == 0
            ]
        shapes = shapes if self.form.poles else shapes[:1]
        found = sorted((guess for poles in shapes for guess in self.scores(poles)), key=_cost)
        if self.form.poles:
            tried = _varied(found)
            seeds: list[Any] = [(guess.delay, guess.poles) for guess in tried]
            seeds += [(self.delays[0], tried[0].poles), (tried[0].delay, None)]
            found += [guess for seed in seeds for guess in self.refined(*seed)]
        found.sort(key=_cost)
        return _varied([g for g in found if g.is_unstable == found[0].is_unstable])

    def refined(self, delay: int, poles: np.ndarray | None) -> Iterator[Guess]:
        """Take the poles of a discrete model at about this delay."""
        order = self.form.poles + self.form.integrates
        prefilter = np.eye(1, order + 1)[0] if poles is None else mirrored(self.sampled(poles)[1])
        nk = max(delay, self.form.zeros < order and not self.form.delayed)
        den, _ = steiglitz_mcbride(self.signals, order, [order + 1], [nk], prefilter)
        if not np.isfinite(den).all():
            return
        roots = np.roots(den if self.unstable else mirrored(den, 1 - 0.01 / self.length))
        roots = np.delete(roots, np.argmin(np.abs(roots - 1))) if self.form.integrates else roots
        sizes = np.abs(roots).clip(np.exp(-_FASTEST))
        rates = np.log(sizes) + 1j * np.where(roots.imag == 0, 0, np.angle(roots))
        rates = np.where((roots.imag == 0) & (roots.real <= 0), -_FASTEST, rates)
        if len(rates) == self.form.poles and rates.all():
            yield from self.scores(rates)

    def sampled(self, poles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each power of s that the numerator has, over the poles, for a held input."""
        poles = np.append(poles, [0.0] * self.form.integrates)
        n, count = len(poles), self.form.zeros + 1
        if not n:
            return ONE[None], ONE
        den = np.poly(poles).real
        tops = np.eye(n + 1)[-count:]
        A, column, _ = integrals(companion(den[1:]), (tops[:, 1:] - tops[:, :1] * den[1:]).T, 1.0)
        markov = [tops[:, 0]]
        for _ in range(n):
            markov.append(column[0])
            column = A @ column
        below = np.poly(np.exp(poles)).real
        return np.array([np.convolve(below, h)[: n + 1] for h in np.transpose(markov)]), below

    def scores(self, poles: np.ndarray) -> Iterator[Guess]:
        """The best numerator and delay for these poles, and those in the cost's next dip."""
        from scipy import fft

        poles = self.form.admitted(poles)
        nums, den = self.sampled(poles)
        inner, cross, total = np.zeros(()), np.zeros(()), 0.0
        for y, basis, free in self._columns(self.signals, nums, den):
            y = y - (free @ y) @ free
            size = fft.next_fast_len(len(y) + self.delays[-1] + 1, real=True)
            rows = np.vstack([y, free])
            if len(self.delays) > 1:
                spectra = fft.rfft(rows, size)[:, None] * fft.rfft(basis, size).conj()
                products = fft.irfft(spectra, size)[..., self.delays]
            else:
                products = (rows @ _delayed(basis, self.delays[0]).T)[..., None]
            energy = np.cumsum(basis[:, None] * basis, axis=-1)
            energy = energy[..., (len(y) - 1 - self.delays).clip(0)]
            mimicked = np.einsum("mkd,mld->kld", products[1:], products[1:])
            inner = inner + energy * (1 + 1e-10) - mimicked
            cross, total = cross + products[0], total + y @ y
        inner, cross = np.transpose(inner), np.transpose(cross)
        inner = inner + np.eye(len(nums)) * (1e-10 * inner + 1e-300)
        num = (
            np.linalg.solve(inner, cross[..., None])[..., 0]
            if len(nums) > 1
            else cross / inner[:, 0]
        )
        costs = np.nan_to_num(total - np.sum(num * cross, axis=1), nan=np.inf)
        walled = np.concatenate([[np.inf], costs, [np.inf]])
        dips = np.flatnonzero((costs <= walled[:-2]) & (costs <= walled[2:]))
        for k in dips[np.argsort(costs[dips])[:2]]:
            yield Guess(costs[k], poles, num[k], int(self.delays[k]))

    def left(self, guess: Guess) -> list[np.ndarray]:
        """What a guess leaves of each record, with no weighting."""
        errors = []
        for y, basis, free in self._columns(self.raw, *self.sampled(guess.poles)):
            error = y - guess.num @ _delayed(basis, guess.delay)
            errors.append(error - (free @ error) @ free)
        return errors

    def _columns(self, signals: list[Sketch], nums: np.ndarray, den: np.ndarray) -> Iterator[Any]:
        """For each record: the target, the regressors, and orthonormal rows that cost nothing."""
        stable = mirrored(den, 1 + 1e-6) if self.unstable else den
        if stable is not den:  # filter the error by den / stable, scaled to keep its size
            scale = np.linalg.norm(stable) / np.linalg.norm(den)
            den, nums = den * scale, nums * scale
        for y, u, at_rest in signals:
            y = y if stable is den else through(den, stable, y)
            basis = np.array([through(num, stable, u[0]) for num in nums])
            free = np.ones((1, len(y))) if at_rest else transient(stable, len(y))
            if self.form.integrates and not at_rest:
                free[0] = np.arange(len(y))
            yield y, basis, np.linalg.qr(free.T)[0].T


def _weighted(signal: Sketch, weighting: np.ndarray) -> Sketch:
    """A record through a filter, less the first rows, for which the filter lacks the past."""
    skip = 0 if signal.at_rest else min(len(weighting) - 1, len(signal.y) // 2)
    y, u = (through(weighting, ONE, s)[..., skip:] for s in signal[:2])
    return Sketch(y, u, signal.at_rest)


def _delayed(signals: np.ndarray, delay: int) -> np.ndarray:
    return np.array([lagged(signal, delay, 1)[0] for signal in signals])


def _cost(guess: Guess) -> float:
    return guess.cost


def _varied(found: list[Guess]) -> list[Guess]:
    """The first of the ranked guesses with other poles, and with other delays.

    A zero in the right half plane, or a further lag, can pass for a longer delay.
    """
    kept = _different(found, _is_like)
    late = _different(found, lambda one, other: abs(one.delay - other.delay) <= 2)
    return kept + [guess for guess in late if not any(guess is other for other in kept)]


def _different(found: list[Guess], is_like: Callable[[Guess, Guess], bool]) -> list[Guess]:
    kept: list[Guess] = []
    for guess in found:
        if len(kept) < _KEPT and not any(is_like(guess, other) for other in kept):
            kept.append(guess)
    return kept


def _is_like(one: Guess, other: Guess) -> bool:
    first, second = np.sort_complex(one.poles), np.sort_complex(other.poles)
    near = np.all(np.abs(first - second) < 0.3 * np.abs(first + second))
    return bool(near and abs(one.delay - other.delay) <= 1)
