"""Starting values for continuous channels: sets of poles, each scored at every delay at once.

Time is in samples here.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxid.models.realisation import companion, integrals
from jaxid.sysid.forms import Form
from jaxid.sysid.polynomial_starts import steiglitz_mcbride
from jaxid.sysid.regression import ONE, delayed, mirrored, through, transient
from jaxid.sysid.study import Sketch, Study

_GRID = 2.5  # the ratio between the time scales that are scanned
_BANK = 10  # filters that stand in for a channel of any kind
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
    used, sketches = {j: form for j, form in enumerate(forms) if form}, study.sketches
    # A channel that was fitted alone would take over the slow part of what the others do. So each
    # scan allows for those: first as anything that a bank of filters can do, then near their guess.
    scales = np.geomspace(study.length / 8, 0.7, _BANK)
    rivals = {j: [_anything(s, j, scales) for s in sketches] for j in used if len(used) > 1}
    found: dict[int, list[Guess]] = {}
    for j in [*used] * (1 + (len(used) > 1)):
        signals = []
        for k, (y, u, at_rest) in enumerate(sketches):
            others = [rivals[other][k] for other in used if other != j]
            target = y[i] - sum(rows[0] for rows in others)
            spare = np.vstack([np.zeros((0, len(target))), *others])
            signals.append(_Signals(Sketch(target, u[[j]], at_rest), spare))
        scan = _Scan(signals, used[j], ranges[j], weighting, study.unstable)
        found[j] = scan.best()
        if rivals:
            rivals[j] = scan.near(found[j][0])
    return found, scan.left(found[j][0])


def _anything(sketch: Sketch, j: int, scales: np.ndarray) -> np.ndarray:
    """Zero as what input `j` adds to an output, and rows that span what it might add."""
    u = sketch.u[j]
    start = [] if sketch.at_rest else _bank(np.ones(len(u)), scales[::2])
    return np.array([0 * u, *_bank(u, scales), *start])


def _bank(signal: np.ndarray, scales: np.ndarray) -> list[np.ndarray]:
    """`signal` through Takenaka and Malmquist's orthogonal filters, with these time constants."""
    rows = []
    for pole in np.exp(-1 / scales):
        den = np.array([1, -pole])
        rows.append(through(ONE, den, signal))
        signal = through(den[::-1], den, signal)
    return rows


class _Signals(NamedTuple):
    """One record of a channel, and rows of which any combination may be added to its output."""

    sketch: Sketch
    spare: np.ndarray

    def weighted(self, weighting: np.ndarray) -> "_Signals":
        """Through a filter, less the first rows, for which the filter lacks the past."""
        (y, u, at_rest), spare = self
        skip = 0 if at_rest else min(len(weighting) - 1, len(y) // 2)
        y, u, spare = (through(weighting, ONE, s)[..., skip:] for s in (y, u, spare))
        return _Signals(Sketch(y, u, at_rest), _orthonormal(spare))


class _Scan:
    """The search for one channel."""

    def __init__(
        self, raw: list[_Signals], form: Form, delays: Any, weighting: np.ndarray, unstable: bool
    ) -> None:
        self.raw, self.form, self.unstable = [s.weighted(ONE) for s in raw], form, unstable
        self.signals = self.raw if len(weighting) == 1 else [s.weighted(weighting) for s in raw]
        self.length = max(len(s.sketch.y) for s in raw)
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
        sketches = [s.sketch for s in self.signals]
        den, _ = steiglitz_mcbride(sketches, order, [order + 1], [nk], prefilter)
        if not np.isfinite(den).all():
            return
        roots = np.roots(den if self.unstable else mirrored(den, 1 - 0.01 / self.length))
        if self.form.integrates:  # the root nearest 1 goes, and its partner, if any, turns real
            roots = np.roots(np.poly(np.delete(roots, np.argmin(np.abs(roots - 1)))).real)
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
        """The numerator and the delay for these poles: in the two best dips, and the first."""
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
                products = (rows @ delayed(basis, self.delays[0]).T)[..., None]
            energy = np.cumsum(basis[:, None] * basis, axis=-1)
            energy = energy[..., (len(y) - 1 - self.delays).clip(0)]
            mimicked = np.einsum("mkd,mld->kld", products[1:], products[1:])
            inner = inner + energy * (1 + 1e-10) - mimicked
            cross, total = cross + products[0], total + y @ y
        inner, cross = np.transpose(inner), np.transpose(cross)
        inner = inner + np.eye(len(nums)) * (1e-10 * inner + 1e-300)
        if len(nums) == 1:
            num: Any = cross / inner[:, 0]
        else:
            num = np.linalg.solve(inner, cross[..., None])[..., 0]
        costs = np.nan_to_num(total - np.sum(num * cross, axis=1), nan=np.inf)
        walled = np.concatenate([[np.inf], costs, [np.inf]])
        dips = np.flatnonzero((costs <= walled[:-2]) & (costs <= walled[2:]))
        for k in {*dips[np.argsort(costs[dips])[:2]], *dips[:1]}:
            yield Guess(costs[k], poles, num[k], int(self.delays[k]))

    def left(self, guess: Guess) -> list[np.ndarray]:
        """What a guess leaves of each record, with no weighting."""
        errors = []
        for y, basis, free in self._columns(self.raw, *self.sampled(guess.poles)):
            error = y - guess.num @ delayed(basis, guess.delay)
            errors.append(error - (free @ error) @ free)
        return errors

    def near(self, guess: Guess) -> list[np.ndarray]:
        """For each record: what a guess adds to the output, and rows that span small changes."""
        (nums, den), tables = self.sampled(guess.poles), []
        stable, scales = mirrored(den), 1 / np.abs(guess.poles)
        for (y, u, at_rest), _ in self.raw:
            basis = delayed(np.array([through(num, stable, u[0]) for num in nums]), guess.delay)
            own = guess.num @ basis
            start = () if at_rest else transient(stable, len(y))[1:]
            changes = np.diff(own, prepend=0), *basis[1:], *_bank(own, scales)
            tables.append(np.array([own, *changes, *start]))
        return tables

    def _columns(self, signals: list[_Signals], nums: np.ndarray, den: np.ndarray) -> Iterator[Any]:
        """For each record: the target, the regressors, and orthonormal rows that cost nothing."""
        stable = mirrored(den, 1 + 1e-6) if self.unstable else den
        if stable is not den:  # filter the error by den / stable, scaled to keep its size
            scale = np.linalg.norm(stable) / np.linalg.norm(den)
            den, nums = den * scale, nums * scale
        for (y, u, at_rest), spare in signals:
            if stable is not den:
                y, spare = through(den, stable, y), _orthonormal(through(den, stable, spare))
            basis = np.array([through(num, stable, u[0]) for num in nums])
            free = np.ones((1, len(y))) if at_rest else transient(stable, len(y))
            if self.form.integrates and not at_rest:
                free[0] = np.arange(len(y))
            yield y, basis, np.linalg.qr(np.vstack([spare, free]).T)[0].T


def _orthonormal(rows: np.ndarray) -> np.ndarray:
    """Orthonormal rows that span these."""
    if not len(rows):
        return rows
    unit = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-300)
    _, sizes, axes = np.linalg.svd(unit, full_matrices=False)
    return axes[sizes > 1e-8]


def _cost(guess: Guess) -> float:
    return guess.cost


def _varied(found: list[Guess]) -> list[Guess]:
    """The first of the ranked guesses with other poles, other delays, and other signs.

    A zero in the right half plane, or a further lag, can pass for a longer delay. So can a gain of
    the wrong sign, if the input is periodic. Those nearer the worst than the best are left out.
    """
    kept: list[Guess] = []
    costs = [guess.cost for guess in found if np.isfinite(guess.cost)] or [np.inf]
    found = [guess for guess in found if guess.cost <= (costs[0] + costs[-1]) / 2]
    for is_like, most in ((_has_like_poles, 3), (_has_like_delay, 3), (_has_like_signs, 2)):
        kept += [g for g in _different(found, is_like, most) if all(g is not k for k in kept)]
    return kept


def _different(
    found: list[Guess], is_like: Callable[[Guess, Guess], bool], most: int
) -> list[Guess]:
    kept: list[Guess] = []
    for guess in found:
        if len(kept) < most and not any(is_like(guess, other) for other in kept):
            kept.append(guess)
    return kept


def _has_like_signs(one: Guess, other: Guess) -> bool:
    return np.array_equal(one.num > 0, other.num > 0)


def _has_like_delay(one: Guess, other: Guess) -> bool:
    return abs(one.delay - other.delay) <= max(2, 0.2 * (one.delay + other.delay))


def _has_like_poles(one: Guess, other: Guess) -> bool:
    first, second = np.sort_complex(one.poles), np.sort_complex(other.poles)
    near = np.all(np.abs(first - second) < 0.3 * np.abs(first + second))
    return bool(near and abs(one.delay - other.delay) <= 1)
