"""Starting values for polynomial models, from linear regressions alone."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxid.models.realisation import monic
from jaxid.regression.regressors import lagged
from jaxid.sysid import regression
from jaxid.sysid.polynomials import Orders, Row
from jaxid.sysid.regression import ONE, delayed, mirrored, pieces, regressed, summed, through
from jaxid.sysid.study import LongModel, Sketch, Study

_ITERATIONS = 5
_SETTLED = 2e-3  # the change in a denominator, over its value for a constant signal
_PREFILTERS = (0.0, 0.7, 0.93, 0.99, -0.6)  # poles from which the iterations begin


def starts(study: Study, orders: Orders) -> Iterator[Any]:
    """Parameters to start from, the likeliest first. Each is worked out on demand."""
    rows = [_distinct(_Equation(study, orders, i).starts()) for i in range(study.outputs)]
    first = [next(row) for row in rows]
    yield orders.parameters(first)
    for others in itertools.zip_longest(*rows):
        yield orders.parameters([new or old for new, old in zip(others, first, strict=True)])


def steiglitz_mcbride(
    signals: Sequence[Sketch],
    order: int,
    nb: Sequence[int],
    nk: Sequence[int],
    prefilter: np.ndarray,
    iterations: int = _ITERATIONS,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """A denominator and each input's numerator, by regressions filtered by the last one."""
    skip = 0 if all(s.at_rest for s in signals) else min(nk, default=0)
    for _ in range(iterations if order else 1):
        tables = []
        for y, u, at_rest in signals:
            y, u = through(ONE, prefilter, y), through(ONE, prefilter, u)
            free = regression.transient(prefilter, len(y))
            if at_rest:
                free = through(ONE, prefilter, free[:1])
            tables.append([-lagged(y, 1, order), *map(lagged, u, nk, nb), free, y[None]])
        tables = tables if len({len(table[-2]) for table in tables}) == 1 else _alike(tables)
        den, *nums = pieces(regressed(tables, skip), [order, *nb])
        prefilter, before = mirrored(monic(den)), prefilter
        if np.abs(prefilter - before).max() < _SETTLED * np.abs(np.sum(prefilter)):
            break
    return monic(den), nums


def _alike(tables: list[list[np.ndarray]]) -> list[list[np.ndarray]]:
    return [[*table[:-2], table[-2][:1], table[-1]] for table in tables]


def _distinct(rows: Iterator[Row]) -> Iterator[Row]:
    seen: list[np.ndarray] = []
    for row in rows:
        poles = np.concatenate([*row.a, *row.f, row.c, row.d])
        if np.isfinite(poles).all() and all(np.abs(poles - p).max(initial=0) > 2e-3 for p in seen):
            seen.append(poles)
            yield row


class _Equation:
    """The regressions for one output."""

    def __init__(self, study: Study, orders: Orders, i: int) -> None:
        self.study, self.orders, self.i = study, orders, i
        self.na, self.nb, self.nf, self.nk = orders.na[i], orders.nb[i], orders.nf[i], orders.nk[i]
        self.nc, self.nd = orders.nc[i], orders.nd[i]

    @property
    def long(self) -> LongModel:
        return self.orders.long_model(self.study)

    def starts(self) -> Iterator[Row]:
        if not any(self.nf) and not self.nd:
            yield self._by_equation()
            if not self.nc:
                return
        alone = not any(n for j, n in enumerate(self.na) if j != self.i)
        if any(self.nb) and (alone or any(self.nf)):
            yield self._with_noise(self._by_reduction())
            for pole in _PREFILTERS:
                yield self._with_noise(self._by_filtering(pole))
        if any(self.nf) or self.nd:
            yield self._by_equation()
        if self.nc:
            for pole in (0.0, 0.8, -0.8):
                yield self._by_equation(np.poly([pole] * self.nc))

    def _by_equation(self, moving: np.ndarray | None = None) -> Row:
        """Regress on past signals, and on the long model's errors, or after filtering by 1 / C."""
        nc = self.nc if moving is None and not self.nd else 0
        tables = []
        for k, (y, u, _) in enumerate(self.study.sketches):
            if moving is not None:
                y, u = through(ONE, moving, y), through(ONE, moving, u)
            table = [*[-lagged(s, 1, n) for s, n in zip(y, self.na, strict=True)]]
            table += map(lagged, u, self.nk, self.nb)
            table += [lagged(self.long.errors[k][self.i], 1, nc)] if nc else []
            tables.append([*table, np.ones((1, y.shape[1])), y[self.i][None]])
        reach = max(*self.na, 0, *[k + n - 1 for k, n in zip(self.nk, self.nb, strict=True)])
        skip = 0 if all(sketch.at_rest for sketch in self.study.sketches) else reach
        *found, c = pieces(regressed(tables, skip), [*self.na, *self.nb, nc])
        a, b = found[: len(self.na)], found[len(self.na) :]
        # An F of zero would make its coefficients mimic those of B.
        f = [np.poly([0.1] * n)[1:] if n else np.zeros(0) for n in self.nf]
        c = mirrored(monic(c), 0.98)[1:] if moving is None else moving[1:]
        row = Row(a, b, f, c, np.zeros(0))
        return self._with_noise(row) if self.nd else row

    def _by_reduction(self) -> Row:
        """Reduce the long model, as it answers the inputs with its noise whitened."""
        long, i = self.long, self.i
        tops = [
            np.append(np.zeros(k), b) for k, b in zip(self.orders.delays, long.b[i], strict=True)
        ]

        def signals(inputs: list[int]) -> list[Sketch]:
            own, chosen = [tops[j] for j in inputs], [s.u[inputs] for s in self.study.sketches]
            return [Sketch(summed(own, u), through(long.a[i, i], ONE, u), True) for u in chosen]

        if self.study.outputs > 1:  # the other outputs carry part of each input's effect
            return self._by_filtering(0.85)
        return self._plant(signals, 0.0)

    def _by_filtering(self, pole: float) -> Row:
        """Fit the output itself, and with several inputs what the others leave of it."""
        sketches, row = self.study.sketches, None

        def signals(inputs: list[int]) -> list[Sketch]:
            others = [j for j in range(len(self.nb)) if j not in inputs and row is not None]
            return [
                Sketch(y[self.i] - sum(self._part(row, j, u) for j in others), u[inputs], at_rest)
                for y, u, at_rest in sketches
            ]

        for _ in range(3 if any(self.nf) and np.count_nonzero(self.nb) > 1 else 1):
            row = self._plant(signals, pole)
        assert row is not None
        return row

    def _plant(self, signals: Any, pole: float) -> Row:
        """B over A, or each B over its F, for the `signals` that belong to some of the inputs."""
        a, b, f = ([np.zeros(n) for n in counts] for counts in (self.na, self.nb, self.nf))
        used = [j for j, n in enumerate(self.nb) if n]
        for group in [[j] for j in used] if any(self.nf) else [used]:
            order = self.nf[group[0]] if any(self.nf) else self.na[self.i]
            nb, nk = ([counts[j] for j in group] for counts in (self.nb, self.nk))
            prefilter = np.atleast_1d(np.poly([pole] * min(order, 3) + [0.0] * (order - 3)))
            den, nums = steiglitz_mcbride(signals(group), order, nb, nk, prefilter)
            for j, num in zip(group, nums, strict=True):
                b[j] = num
            if any(self.nf):
                f[group[0]] = (den if self.study.unstable else mirrored(den))[1:]
            else:
                a[self.i] = den[1:]
        return Row(a, b, f, np.zeros(0), np.zeros(0))

    def _part(self, row: Any, j: int, u: np.ndarray) -> np.ndarray:
        return through(row.b[j], mirrored(monic(row.f[j])), delayed(u[j], self.nk[j]))

    def _with_noise(self, row: Row) -> Row:
        if not self.nc + self.nd:
            return row
        c, d, _ = regression.arma(self.disturbance(row), self.nc, self.nd)
        return row._replace(c=c, d=d)

    def disturbance(self, row: Row) -> list[np.ndarray]:
        """A y - B / F u for each record. An unstable F is mirrored, which keeps the spectrum."""
        series = []
        for y, u, _ in self.study.sketches:
            v = y[self.i] + summed([np.append(0, a) for a in row.a], y)
            for j in np.flatnonzero(self.nb).tolist():
                den = monic(row.f[j])
                v = through(den, mirrored(den), v) - self._part(row, j, u)
            series.append(v[min(max(self.nk, default=0) + 10, len(v) // 5) :])
        return series


def noise_orders(study: Study, orders: Orders) -> list[tuple[int, int]]:
    """For each output, the nc and nd that suit what a first estimate of the plant leaves."""
    equations = [_Equation(study, orders, i) for i in range(study.outputs)]
    return [regression.arma_orders(e.disturbance(next(e.starts()))) for e in equations]
