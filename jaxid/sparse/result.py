"""`SparseFit`: the result of a sparse problem, whose covariance is computed in parts on request."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxid.display.report import Report, Shown
from jaxid.solvers.status import Status
from jaxid.sparse.marginals import Marginals
from jaxid.sparse.normal import Rows
from jaxid.sparse.pattern import Pattern
from jaxid.sparse.variables import Choice, Variables
from jaxid.uncertainty.covariance import noise_variance, rescaled


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseFit(Shown):
    """What `fit_sparse` returns. It is immutable and can be pickled.

    Attributes:
        params: The estimates, as a dict in the shape of `p0`.
        residuals: Data minus model: an array for each family, in the shape of its `y`.
        rss: The sum of squares of the whitened residuals.
        cost: What was minimised, which is `rss` unless a loss is robust.
    """

    params: dict[str, Any]
    residuals: tuple[np.ndarray, ...]
    status: Status
    message: str
    iterations: int
    cost: float
    rss: float
    _surplus: int  # of residuals over unknowns
    _labels: tuple[str, ...]
    _known_noise: bool
    _variables: Variables
    _pattern: Pattern
    _entries: np.ndarray  # of J'J
    _rows: Rows | None = None  # for errors by QR, unless that would cost too much
    _sides: np.ndarray | None = None  # of each unknown that is on a bound

    @property
    def success(self) -> bool:
        """Whether the estimates are a minimum, and every free variable has an effect."""
        return self.status == Status.CONVERGED

    @property
    def dof(self) -> int:
        """The residuals less the number of combinations of the variables that they determine."""
        return self._surplus + self._marginals.nullity

    @property
    def identified(self) -> dict[str, Any]:
        """In the shape of `p0`, whether each value is fixed or determined by the data."""
        unknowns = self._variables.unknown
        return self._variables.build((unknowns < 0) | ~self._marginals.lost[unknowns])

    @property
    def at_bound(self) -> dict[str, Any]:
        """In the shape of `p0`, whether each value lies on a bound."""
        flags = np.zeros(len(self._variables.start), bool)
        flags[self._variables.free] = False if self._sides is None else self._sides
        return self._variables.build(flags)

    @functools.cached_property
    def stderr(self) -> dict[str, Any]:
        """The standard errors, in the shape of `p0`: 0 if fixed, and infinite if undetermined."""
        unknowns = self._variables.unknown
        return self._variables.build(
            np.sqrt(self._scaled(self._marginals.within(unknowns, unknowns)))
        )

    def marginal_cov(self, name: str, index: Any = None) -> np.ndarray:
        """The covariance of each chosen variable by itself, or of each row of `name`.

        For rows of d numbers the result has the shape of `index`, followed by (d, d). The first
        call costs a few factorisations, however many variables it asks for.
        """
        places = self._variables.places(name if index is None else (name, index), "marginal_cov")
        lead = places.shape[:1] if index is None else np.shape(index)
        width = np.prod(places.shape[len(lead) :], dtype=int)
        unknowns = self._variables.unknown[places].reshape(*lead, width)
        return self._scaled(self._marginals.within(unknowns[..., None], unknowns[..., None, :]))

    def joint_cov(self, *variables: Choice) -> np.ndarray:
        """The covariance of some variables together, flattened in the order given.

        Each is `(name, indices)`, or a name alone for a whole array.
        """
        if not variables:
            raise TypeError("joint_cov needs variables, as in joint_cov(('pose', [0, 9])).")
        places = [self._variables.places(choice, "joint_cov").ravel() for choice in variables]
        return self._scaled(self._marginals.joint(self._variables.unknown[np.concatenate(places)]))

    def _report(self) -> Report:
        variables, lost = self._variables, self._marginals.lost
        table = [["residuals", "blocks", "RMS", ""]] + [
            [label, f"{len(values):,}", f"{_root_mean_square(values):.4g}", ""]
            for label, values in zip(self._labels, self.residuals, strict=True)
        ]
        facts = [
            (name, f"shape {held.shape}" + (f", {held.sum():,} values fixed" if held.any() else ""))
            for name, held in variables.split(variables.unknown < 0).items()
        ]
        facts.append(("RSS", f"{self.rss:.8g} for {self.dof:,} degrees of freedom"))
        if self._sides is not None and self._sides.any():
            facts.append(("at a bound", variables.listed(self._sides)))
        if self.cost != self.rss:
            facts.append(("robust cost", f"{self.cost:.8g}"))
        note = (
            f"The data do not determine {variables.listed(lost)}, whose errors are infinite. "
            "If the whole solution can be moved or scaled, fix a variable to anchor it."
        )
        headline = self.message if self.success else f"Fit failed. {self.message}"
        return Report(headline, table, facts, [note] if lost.any() else [])

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _marginals(self) -> Marginals:
        return Marginals(self._pattern, self._entries, self._rows)

    def _scaled(self, unit: np.ndarray) -> np.ndarray:
        return rescaled(unit, noise_variance(np.asarray(self.cost), self.dof, self._known_noise))


def _root_mean_square(values: np.ndarray) -> float:
    present = values[~np.isnan(values)]
    return float(np.sqrt(np.mean(present**2))) if present.size else np.nan
