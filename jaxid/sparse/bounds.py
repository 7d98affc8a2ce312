"""The bounds of a sparse problem."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxid.solvers.messages import check_bounds
from jaxid.sparse.variables import Variables


class Box(NamedTuple):
    """The lowest and the highest value of each unknown."""

    low: np.ndarray
    high: np.ndarray

    def sides(self, point: np.ndarray) -> np.ndarray:
        """For each unknown: -1 on its lower bound, 1 on its upper, else 0."""
        return (point >= self.high).astype(np.int8) - (point <= self.low)

    def pressed(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Which unknowns the gradient holds against a bound."""
        return self.sides(point) * gradient < 0


def read_bounds(bounds: Any, variables: Variables) -> Box:
    """Read the `bounds` option, and check the start against it."""
    if not isinstance(bounds, Mapping | None):
        raise TypeError("bounds must be a dict from a name to (low, high).")
    ends = np.full((2, len(variables.start)), [[-np.inf], [np.inf]])
    for name, pair in (bounds or {}).items():
        places = variables.places(name, "bounds")
        try:
            for end, side in zip(ends, pair, strict=True):
                if side is not None:
                    given = np.array(side, float)  # an entry of None becomes NaN
                    end[places] = np.where(np.isnan(given), end[places], given)
        except (TypeError, ValueError):
            raise ValueError(
                f"bounds[{name!r}] must be a pair (low, high), with None for no bound. Each side "
                f"must broadcast to the shape {places.shape}."
            ) from None
    (low, high), start = ends[:, variables.free], variables.start[variables.free]
    for i in np.flatnonzero(~((low < high) & (low <= start) & (start <= high)))[:1]:
        check_bounds(variables.names(i[None])[0], start[i], low[i], high[i])
    return Box(low, high)
