"""`search_orders`: the orders and the delay of a polynomial model, by trying them all."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxid.display.report import Report, Shown
from jaxid.estimation.result import Fit
from jaxid.models.data import Records, read_records
from jaxid.models.nesting import read_counts, unnested
from jaxid.models.realisation import padded
from jaxid.sysid import direct, polynomial_starts
from jaxid.sysid.options import Options
from jaxid.sysid.polyest import polyest
from jaxid.sysid.polynomials import Orders
from jaxid.sysid.search import Search, flat
from jaxid.sysid.study import Study
from jaxid.sysid.validation import compare

_NAMES = ("na", "nb", "nc", "nd", "nf", "nk")
_CRITERIA = ("aic", "bic", "fpe", "validation")
_STARTS, _ITERATIONS, _SHOWN = 2, 25, 8

Trial = tuple[np.ndarray, np.ndarray]  # the parameters, padded, and each output's sum of squares


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OrderSearch(Shown):
    """The candidates of a search, the best first.

    Attributes:
        candidates: Each one's orders, as `polyest` takes them.
        scores: Their values of the criterion. Lower is better, but for "validation", whose score
            is the mean fit in percent.
        sizes: Their numbers of parameters.
    """

    criterion: str
    candidates: list[dict[str, int]]
    scores: np.ndarray
    sizes: np.ndarray
    _estimate: Callable[..., Fit]

    @property
    def orders(self) -> dict[str, int]:
        """The best candidate."""
        return self.candidates[0]

    @functools.cached_property
    def fit(self) -> Fit:
        """The best candidate's fit."""
        return self._estimate(**self.orders)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each candidate."""
        import pandas as pd

        columns = {"parameters": self.sizes, self.criterion: self.scores}
        return pd.DataFrame(self.candidates).assign(**columns)

    def plot(self) -> Any:
        """Draw the scores against the numbers of parameters. Returns the figure."""
        from jaxid.display import system_plots

        return system_plots.plot_order_search(self)

    def _report(self) -> Report:
        table = [[*self.orders, self.criterion, ""]]
        for orders, score in zip(self.candidates[:_SHOWN], self.scores, strict=False):
            table.append([*map(str, orders.values()), f"{score:.6g}", ""])
        return Report(f"The best of {len(self.candidates)} candidates.", table, [], [])


def search_orders(
    data: Records,
    na: Any = 0,
    nb: Any = 0,
    nc: Any = 0,
    nd: Any = 0,
    nf: Any = 0,
    nk: Any = 1,
    *,
    criterion: str | None = None,
    validation: Records | None = None,
    horizon: Any = "auto",
    offset: bool = True,
    initial: str = "auto",
) -> OrderSearch:
    """Try every combination of these orders and delays, each a number or a range, for `polyest`.

    All are scored on the same samples. ARX models come from one factorisation, and any others
    share one compiled program. With several channels, an order holds for each of them.

    Args:
        criterion: "bic", the default, "aic" or "fpe".
        validation: Held-out data. The criterion is then the fit that `compare` gives at `horizon`.

    >>> import jaxid
    >>> u = jaxid.prbs(500)
    >>> y = jaxid.Polynomial([-0.8], [1, 0.5], nk=3, noise_cov=0.01).simulate(u, noise=True, seed=0)
    >>> jaxid.search_orders(jaxid.Data(y, u), range(1, 5), range(1, 5), nk=range(6)).orders
    {'na': 1, 'nb': 2, 'nk': 3}
    """
    criterion = criterion or ("bic" if validation is None else "validation")
    if criterion not in _CRITERIA or (criterion == "validation") != (validation is not None):
        raise ValueError(
            f"criterion must be 'aic', 'bic', 'fpe', or absent with validation, not {criterion!r}."
        )
    study, options = Study(data, initial), Options(offset=offset, initial=initial)
    ranges = {k: _read_range(v, k) for k, v in zip(_NAMES, (na, nb, nc, nd, nf, nk), strict=True)}
    ranges = {k: v for k, v in ranges.items() if (study.inputs if k == "nk" else any(v))}
    candidates = [
        dict(zip(ranges, row, strict=True)) for row in itertools.product(*ranges.values())
    ]
    candidates = [c for c in candidates if _is_sound(c)]
    family = _Family(
        study, {k: max(v) for k, v in ranges.items()}, min(ranges.get("nk", [1])), options
    )
    trials = list(family.trials(candidates))
    sizes = np.array([family.size(candidate) for candidate in candidates])
    if validation is None:
        scores = _scores(
            criterion, np.array([squares for _, squares in trials]), sizes, family.count
        )
    else:
        held_out = read_records(validation)
        models = [
            family.model(c, values) for c, (values, _) in zip(candidates, trials, strict=True)
        ]
        horizon = 1 if horizon == "auto" and (study.feedback or not study.inputs) else horizon
        run = functools.partial(
            compare, horizon=None if horizon == "auto" else horizon, initial=initial
        )
        scores = np.array([np.mean(run(held_out, model).fit_percent) for model in models])
    ranked = np.argsort(scores if validation is None else -scores, kind="stable")
    estimate = functools.partial(polyest, data, **options)
    return OrderSearch(
        criterion, [candidates[i] for i in ranked], scores[ranked], sizes[ranked], estimate
    )


class _Family:
    """The candidates as cases of the largest, with some coefficients at zero and a later input."""

    def __init__(self, study: Study, most: dict[str, int], first: int, options: Options) -> None:
        self.study, self.options, self.first, self.last = study, options, first, most.get("nk", 1)
        self.most, self.lead = most, min(first, 1)
        self.whole = whole = self.orders(most | {"nk": self.lead})
        dataclasses.replace(whole, nk=self.orders(most).nk).require(study, options)
        self.lag = self.last - self.lead + whole.lag
        self.skips = [record.unknown(self.lag) + max(whole.memory) for record in study.records]
        self.count = max(study.count - sum(self.skips), 1)
        self.search = Search(study, whole, whole.filled(), options)

    def orders(self, candidate: dict[str, int]) -> Orders:
        return Orders.read(self.study, *[candidate.get(name, 0) for name in _NAMES])

    def size(self, candidate: dict[str, int]) -> int:
        return len(flat(self.orders(candidate).filled()))

    def widened(self, own: Orders, p: Any) -> np.ndarray:
        """The values of the largest model that a smaller one's parameters come to."""
        parts = []
        for name, table in self.whole.sizes.items():
            given = unnested(p[name], len(table), len(table[0])) if name in p else None
            for i, j in np.ndindex(np.shape(table)):
                parts.append(padded(given[i][j] if given else np.zeros(0), 0, table[i][j]))
        return np.concatenate(parts)

    def trials(self, candidates: list[dict[str, int]]) -> Iterator[Trial]:
        """Each candidate's estimate."""
        if direct.applies(self.study, self.whole, self.options):
            return self._regressed(candidates)
        return self._searched(candidates)

    def model(self, candidate: dict[str, int], values: np.ndarray) -> Any:
        """A candidate's model, padded with zeros so that all run through one compiled program."""
        study, nk = self.study, candidate.get("nk", 1)
        late = dataclasses.replace(self.whole, nk=self.orders(candidate | {"nk": nk}).nk)
        system = late.system(self.search.layout.build(values), study.dt)
        if not self.options["offset"]:
            return system
        inputs = np.concatenate([record.u for record in study.records])
        return system._with(offset=np.nanmean(study.y, axis=0), u0=inputs.mean(0))

    def _regressed(self, candidates: list[dict[str, int]]) -> Iterator[Trial]:
        study, outputs, inputs = self.study, self.study.outputs, self.study.inputs
        na, nb = self.most.get("na", 0), self.most.get("nb", 0)
        span = nb + self.last - self.first
        lags = [na] * outputs, [span] * inputs, [self.first] * inputs
        triangles = [
            direct.triangle(study, i, *lags, self.skips, self.options["offset"])
            for i in range(outputs)
        ]
        for candidate in candidates:
            own_a, own_b = (np.arange(candidate.get(name, 0)) for name in ("na", "nb"))
            late = outputs * na + candidate.get("nk", 1) - self.first
            a = (na * np.arange(outputs)[:, None] + own_a).ravel()
            b = (late + span * np.arange(inputs)[:, None] + own_b).ravel()
            fits = [direct.least_squares(R[:, np.r_[a, b, -1]]) for R in triangles]
            first, second = np.hsplit(np.array([found for found, _ in fits]), [len(a)])
            values = np.zeros((outputs, outputs, na)), np.zeros((outputs, inputs, nb))
            values[0][..., own_a] = first.reshape(outputs, outputs, len(own_a))
            values[1][..., own_b] = second.reshape(outputs, inputs, len(own_b))
            yield np.concatenate(values, axis=None), np.array([squares for _, squares in fits])

    def _searched(self, candidates: list[dict[str, int]]) -> Iterator[Trial]:
        study, search, layout = self.study, self.search, self.search.layout
        search.variances = self.whole.long_model(study).variances + 1e-200
        x = search.model.signals(study, self.lag, search.variances)
        for candidate in candidates:
            own = self.orders(candidate)
            first = x.tracks.first - (candidate.get("nk", self.lead) - self.lead)
            mask = layout.build(self.widened(own, own.filled(np.ones)))
            search.pose_on(x._replace(tracks=x.tracks._replace(first=first), mask=mask))
            starts = itertools.islice(polynomial_starts.starts(study, own), _STARTS)
            fits = [
                search.attempt(self.widened(own, p), rough=True, most=_ITERATIONS) for p in starts
            ]
            best = min(fits, key=lambda fit: fit.cost)
            squares = np.array([best.rss]) if study.outputs == 1 else best.noise**2 * study.count
            yield best._found.values, squares


def _read_range(value: Any, name: str) -> list[int]:
    values = list(value) if np.ndim(value) else [value]
    if not values:
        raise ValueError(f"{name} is an empty range.")
    return sorted(set(read_counts(values, name, 1, len(values))[0]))


def _is_sound(candidate: dict[str, int]) -> bool:
    has_any = any(count for name, count in candidate.items() if name != "nk")
    return has_any and bool(candidate.get("nb") or not candidate.get("nf"))


def _scores(criterion: str, squares: np.ndarray, sizes: np.ndarray, count: int) -> np.ndarray:
    """From each candidate's sums of squares, on `count` samples of each output."""
    outputs = squares.shape[1]
    variances = np.maximum(squares, 1e-20 * squares.max(0) + 1e-300) / count  # exact data all tie
    if criterion == "fpe":
        share = sizes / (count * outputs)
        return variances.prod(1) * ((1 + share) / (1 - share)) ** outputs
    misfit = count * np.sum(np.log(2 * np.pi * variances) + 1, axis=1)
    return misfit + (sizes + outputs) * (2 if criterion == "aic" else np.log(count * outputs))
