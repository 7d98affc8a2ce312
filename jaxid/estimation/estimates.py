"""The numbers that a fit finds, as compiled code hands them to the host."""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxid.base.packing import Packing
from jaxid.base.parameters import Space
from jaxid.solvers.status import Status
from jaxid.uncertainty import covariance

_ENDED = Status.CONVERGED.value, Status.INTERRUPTED.value, Status.STALLED.value


class Estimates(NamedTuple):
    """What one member, or each of a batch, found. All are floats: views of one packed array."""

    values: Any  # all the parameters; the arrays below cover the free ones
    errors: Any
    cov: Any  # for weighted residuals of unit variance; None if it was dropped
    cost: Any
    rss: Any  # this and the next three are the criterion's `Memo`
    dispersion: Any
    misfit: Any
    noise: Any
    nobs: Any
    rank: Any  # -1 until `resolved`, where the covariance needs more care than compiled code gives
    status: Any
    iterations: Any
    distance: Any
    at_bound: Any
    lost: Any  # 1 for a parameter that is not determined, and 2 if it has no effect at all
    factor: Any  # F with F'F = J'J where that care was needed, else None; in a batch, by member

    @staticmethod
    @functools.cache
    def packing(space: Space, noise: int, cov: bool, factors: int) -> Packing:
        """The layout of one member's row. The factor comes last."""
        count = len(space.free)
        shapes: dict[str, Any] = dict.fromkeys(Estimates._fields, ()) | {
            "values": space.size,
            "cov": (count, count) if cov else None,
            "noise": noise,
            "factor": (factors * count, count) if factors else None,
            **dict.fromkeys(("errors", "at_bound", "lost"), count),
        }
        return Packing(Estimates(*[s if s is None else np.empty(s) for s in shapes.values()]))

    @classmethod
    def direct(
        cls, values: np.ndarray, factor: np.ndarray, nobs: int, rss: float, **others: Any
    ) -> "Estimates":
        """Those of a regression that needed no search, still to be `resolved`."""
        idle = ~factor.any(axis=0)
        fields: dict[str, Any] = dict.fromkeys(("cost", "rss", "dispersion", "misfit"), rss) | {
            "values": values,
            **dict.fromkeys(("errors", "at_bound"), np.zeros(len(values))),
            **dict.fromkeys(("cov", "factor"), factor),
            **dict.fromkeys(("iterations", "distance"), 0),
            "noise": (),
            "nobs": nobs,
            "rank": -1,
            "status": Status.NO_EFFECT if idle.any() else Status.CONVERGED,
            "lost": 2 * idle,
        }
        return cls(**{name: np.float64(value) for name, value in (fields | others).items()})

    def level(self, absolute: bool) -> Any:
        """The variance of a weighted residual, by which `cov` is to be multiplied."""
        return covariance.noise_variance(self.dispersion, self.nobs - self.rank, absolute)

    def need_care(self) -> Any:
        """Whether a fit by the normal equations, or in float32, must be done again by QR."""
        first, interrupted, stalled = _ENDED
        ended = (self.status >= first) & (self.status < interrupted)
        return ended & ((self.rank < 0) | (self.status == stalled))

    def resolved(self, absolute: bool, parts: Any = None) -> "Estimates":
        """These estimates with the rank and the covariance from the factor, or from its `parts`."""
        parts = parts or covariance.decompose(self.factor)
        cov = parts.covariance()
        variance = np.diagonal(cov, 0, -2, -1)
        level = self._replace(rank=parts.rank).level(absolute)
        return self._replace(
            errors=np.sqrt(covariance.rescaled(variance, level)),
            cov=None if self.cov is None else cov,
            rank=parts.rank,
            lost=np.maximum(self.lost, np.isinf(variance)),
        )

    def select(self, members: Any) -> "Estimates":
        """The estimates of one member of a batch, on the host, or of an array of members."""
        if isinstance(members, int):
            rows = [a if a is None else np.asarray(a[members])[()] for a in self[:-1]]
            return Estimates._make([*rows, self.factor.get(members)])
        factor = {i: self.factor[k] for i, k in enumerate(members) if k in self.factor}
        return Estimates._make([*[a if a is None else a[members] for a in self[:-1]], factor])
