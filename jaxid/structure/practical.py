"""Practical identifiability: what one experiment determines at one level of noise."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxid.base import xla
from jaxid.base.parameters import Names, abridge
from jaxid.display.report import Report, Shown
from jaxid.structure.information import analysed, sensitivities, stated_noise
from jaxid.structure.subject import Subject, read_subject
from jaxid.uncertainty.covariance import combinations

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CONFOUNDED = 10  # the collinearity that the report blames
_RELATIVE_ERROR = 0.5  # beyond it, the 95 % interval holds zero


@dataclasses.dataclass(frozen=True, repr=False)
class Precision(Shown):
    """The errors that an experiment will give, to first order.

    Attributes:
        names: The free parameters, in the order of the matrices.
        stderr: The standard errors, in the shape of `p`. One that is not determined is infinite.
        relative: For each name, its error divided by its magnitude.
        identifiable: For each name, whether that ratio is within the tolerance.
        collinearity: For each name, how many times larger its error is than it would be if all the
            other parameters were known.
        sensitivities: The derivatives in units of the noise, by samples, outputs and parameters.
    """

    names: tuple[str, ...]
    values: np.ndarray
    information: np.ndarray
    cov: np.ndarray
    stderr: Any
    relative: dict[str, float]
    identifiable: dict[str, bool]
    collinearity: dict[str, float]
    sensitivities: np.ndarray
    positions: np.ndarray
    notes: tuple[str, ...]

    def table(self) -> list[list[str]]:
        """The errors as rows of text, under a heading."""
        table = [["parameter", "value", "std. error", "relative", "collinearity", ""]]
        errors = np.sqrt(np.diagonal(self.cov))
        for name, value, error in zip(self.names, self.values, errors, strict=True):
            numbers = f"{value:.6g}", f"{error:.3g}", f"{100 * self.relative[name]:.3g} %"
            table.append([name, *numbers, f"{self.collinearity[name]:.3g}", ""])
        return table

    def _report(self) -> Report:
        """The error of each parameter, and the cause of a large one."""
        table = self.table()
        for row, name in zip(table[1:], self.names, strict=True):
            if not self.identifiable[name]:
                confounded = self.collinearity[name] > _CONFOUNDED
                row[-1] = "confounded with others" if confounded else "too little effect"
        weak = [name for name in self.names if not self.identifiable[name]]
        what = f"does not determine {abridge(weak)}" if weak else "determines every parameter"
        return Report(
            f"At this level of noise, the experiment {what}.", table, [], list(self.notes)
        )

    def plot(self) -> "Figure":
        """Each output's sensitivity to a relative change in each parameter."""
        from jaxid.display.experiments import plot_sensitivities

        scaled = self.sensitivities * np.where(self.values == 0, 1, np.abs(self.values))
        return plot_sensitivities(self.positions, scaled, self.names)


def practical_identifiability(
    model: Any,
    p: Any,
    x: Any,
    sigma: Any = 1.0,
    *,
    fixed: Names = (),
    tolerance: float = _RELATIVE_ERROR,
) -> Precision:
    """Which parameters the experiment `x` determines, if they are `p` and the noise is `sigma`.

    A parameter counts as identifiable if its standard error is below `tolerance` times its
    magnitude. A parameter that is 0 has no such scale, and needs only a finite error.

    >>> import numpy as np, jaxid
    >>> saturation = lambda p, x: p["V"] * x / (p["K"] + x)
    >>> early = np.linspace(0, 0.1, 11)
    >>> jaxid.practical_identifiability(saturation, {"V": 1.0, "K": 2.0}, early, 0.01).identifiable
    {'V': False, 'K': False}
    """
    if not tolerance > 0:
        raise ValueError(f"tolerance must be positive, not {tolerance}.")
    with xla.precision():
        subject = read_subject(model, p, x, fixed)
        rows = sensitivities(subject, stated_noise(subject, sigma), subject.values)
    return precision_of(subject, rows, tolerance=tolerance)


def precision_of(
    subject: Subject, rows: np.ndarray, taken: Any = slice(None), tolerance: float = _RELATIVE_ERROR
) -> Precision:
    """The errors if these samples are `taken`, on the scale of the parameters themselves."""
    layout = subject.layout
    names, values = layout.names, subject.values[layout.free]
    positions = positions_of(subject, len(rows))[taken]
    rows = rows[taken] / np.where(layout.space.log, values, 1)
    parts = analysed(rows)
    flat, cov = rows.reshape(-1, len(names)), parts.covariance()
    errors, effects = np.sqrt(np.diagonal(cov)), np.linalg.norm(flat, axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        relative, collinearity = errors / np.abs(values), np.where(effects, errors * effects, 1)
    good = np.where(values == 0, np.isfinite(errors), relative < tolerance)

    def by_name(array: np.ndarray) -> dict[str, Any]:
        return dict(zip(names, array.tolist(), strict=True))

    def output(free: np.ndarray) -> np.ndarray:
        with xla.precision():
            return np.atleast_1d(subject.output(free))[taken]

    groups = combinations(parts, names, values, output) if parts.rank < len(names) else []
    return Precision(
        names=names,
        values=values,
        information=flat.T @ flat,
        cov=cov,
        stderr=layout.build(layout.spread(errors)),
        relative=by_name(relative),
        identifiable=by_name(good),
        collinearity=by_name(collinearity),
        sensitivities=rows,
        positions=positions,
        notes=tuple(
            f"Of {abridge(group)}, it determines only {abridge(known)}."
            for group, known in groups
            if known
        ),
    )


def positions_of(subject: Subject, samples: int) -> np.ndarray:
    """Where along a plot's axis each sample lies."""
    x = subject.x.tree.build(subject.arrays)
    if hasattr(subject.model, "positions"):
        x = subject.model.positions(x)
    return x if isinstance(x, np.ndarray) and x.shape == (samples,) else np.arange(samples)
