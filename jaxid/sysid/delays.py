"""The search for continuous delays."""

from collections.abc import Mapping

import numpy as np

from jaxid.base.parameters import as_names
from jaxid.estimation.result import Fit
from jaxid.solvers.status import Status
from jaxid.sysid.continuous import Channels
from jaxid.sysid.options import Options, is_stopped
from jaxid.sysid.search import Search, gain

_INSIDE = 1e-8  # of a sample: how far a delay is held under a whole number, to stay in its interval


def delay_ranges(structure: Channels, options: Options) -> np.ndarray:
    """The least and the greatest delay that the options leave to each channel."""
    held, bounds = options.get("fixed"), options.get("bounds") or {}
    values = {**(options.get("p0") or {}), **(held if isinstance(held, Mapping) else {})}
    ranges = np.zeros((len(structure.forms), len(structure.forms[0]), 2))
    for pair, _, prefix in structure.each():
        name = prefix + "Td"
        low, high = bounds.get(name, (None, None))
        is_known = name in as_names(held) and name in values
        if is_known and values[name] < 0:
            raise ValueError(f"{name} must be zero or more, not {values[name]!r}.")
        ranges[pair] = values[name] if is_known else (low or 0, np.inf if high is None else high)
    return ranges.clip(0)


class Delays:
    """The cost is smooth only while each delay stays between two samples, so they need care."""

    def __init__(self, search: Search, structure: Channels) -> None:
        self.search, self.structure, self.dt = search, structure, search.study.dt
        self.names = {pair: stem + "Td" for pair, form, stem in structure.each() if form.delayed}
        self.places = [search.layout.all_names.index(name) for name in self.names.values()]
        self.free = [place for place in self.places if place in search.layout.free]

    def moved(self, fit: Fit) -> Fit:
        """The best fit nearby, a sample at a time, on the rows that such a delay can predict."""
        search = self.search
        for place in self.free if search.options.get("starts") != 1 else ():
            for direction in (1, -1):
                for _ in range(20):
                    values = fit._found.values.copy()
                    values[place] += direction * self.dt
                    fit, before = search.nearby(fit, values), fit
                    if is_stopped(fit) or gain(before, fit) < 0.01:
                        break
        lag = int(np.ceil(fit._found.values[self.places].max(initial=0) / self.dt - 0.01))
        if not is_stopped(fit) and lag != search.lag:
            search.pose(lag)
            fit = search.continued(fit)
        return fit

    def settled(self, fit: Fit) -> Fit:
        """A search that stalls on a whole delay is at a minimum if it is one from both sides."""
        for _ in range(2 * len(self.free) if fit.status == Status.STALLED else 0):
            samples = fit._found.values / self.dt
            corners = [k for k in self.free if abs(samples[k] - round(samples[k])) < 1e-3]
            if not corners or is_stopped(fit):
                break
            sides = [
                self._within(fit, corners, np.rint(samples[corners]) - side) for side in (0, 1)
            ]
            fit, before = max(sides, key=lambda side: (side.success, gain(fit, side))), fit
            if gain(before, fit) < 1e-3 and fit.status != Status.MAX_ITERATIONS:
                break
            fit = self.search.continued(fit)
            if fit.status != Status.STALLED:
                break
        return fit

    def _within(self, fit: Fit, places: list[int], first: np.ndarray) -> Fit:
        task = self.search.task
        where = np.searchsorted(task.layout.free, places)
        low, high = task.low.copy(), task.high.copy()
        edges = np.clip([first * self.dt, (first + 1 - _INSIDE) * self.dt], low[where], high[where])
        low[where], high[where] = np.where(edges[0] < edges[1], edges, [low[where], high[where]])
        found = self.search.continued(fit, low=low, high=high)._found
        free = found.values[task.layout.free]
        at_bound = found.at_bound * ((free <= task.low) | (free >= task.high))
        return Fit(task, found._replace(at_bound=at_bound))
