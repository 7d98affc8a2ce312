"""`refit_test`: simulate exact data, and see whether fits from several starts all come back."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.base.options import read_count
from jaxid.base.parameters import Names, abridge
from jaxid.display.report import Report, Shown
from jaxid.estimation.fitting import fit
from jaxid.solvers.status import FitWarning
from jaxid.structure.subject import Subject, read_subject

_EXACT = 1e-7  # the residual of a fit that counts, relative to the data
_RETURNED = 1e-3  # the error of an estimate that counts, relative to the spread of the starts


@dataclasses.dataclass(frozen=True, repr=False)
class Refit(Shown):
    """The outcome of `refit_test`.

    Attributes:
        identifiable: For each name, whether every fit that reproduced the data returned to it.
        truth: The values that made the data, in the order of the names.
        estimates: Those of each such fit, a row each.
    """

    identifiable: dict[str, bool]
    truth: np.ndarray
    estimates: np.ndarray
    starts: int

    def _report(self) -> Report:
        """The range of each parameter's estimates."""
        lost = [name for name, good in self.identifiable.items() if not good]
        headline = f"The fits disagree on {abridge(lost)}." if lost else "Every fit came back."
        table = [["parameter", "true", "lowest", "highest", ""]]
        for name, true, found in zip(self.identifiable, self.truth, self.estimates.T, strict=True):
            numbers = [f"{value:.8g}" for value in (true, found.min(), found.max())]
            table.append([name, *numbers, "not identifiable" * (name in lost)])
        counted = f"{len(self.estimates)} of {self.starts} reproduced the data"
        return Report(headline, table, [("fits", counted)], [])


def refit_test(
    model: Any,
    p: Any,
    x: Any,
    *,
    fixed: Names = (),
    starts: int = 8,
    spread: float = 0.1,
    seed: int = 0,
) -> Refit:
    """Test local identifiability by experiment, for any model that `fit` takes.

    Exact data are simulated at a random point near `p`, and fitted from `starts` points around
    that one. `spread` is the relative size of these moves.

    >>> import numpy as np, jaxid
    >>> line = lambda p, x: p["a"] * p["b"] * x + p["c"]
    >>> jaxid.refit_test(line, {"a": 1.0, "b": 2.0, "c": 3.0}, np.arange(5.0)).identifiable
    {'a': False, 'b': False, 'c': True}
    """
    starts, random = read_count(starts, "starts"), np.random.default_rng(seed)
    if not 0 < spread < np.inf:
        raise ValueError(f"spread must be positive, not {spread}.")
    with xla.precision():
        subject = read_subject(model, p, x, fixed)
        subject = subject._replace(values=subject.nearby(random, spread))
        y = subject.linearise(subject.values)[0]
    found = [exact_fit(subject, y, subject.nearby(random, spread)) for _ in range(starts)]
    free = subject.layout.free
    estimates, truth = (
        np.array([row[free] for row in found if row is not None]),
        subject.values[free],
    )
    if not len(estimates):
        raise ValueError(f"None of the {starts} fits reproduced the data. Try a smaller spread.")
    returned = np.abs(estimates / truth - 1).max(0) < _RETURNED * spread
    return Refit(
        dict(zip(subject.layout.names, returned.tolist(), strict=True)), truth, estimates, starts
    )


def exact_fit(subject: Subject, y: np.ndarray, start: np.ndarray) -> np.ndarray | None:
    """The values of all the parameters after a fit from `start`, if it reproduces `y`."""
    layout = subject.layout
    if not np.isfinite(y).any():
        raise ValueError("The model is not finite near p.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        x = subject.x.tree.build(subject.arrays)
        result = fit(subject.model, x, y, layout.build(start), fixed=layout.fixed, progress=False)
    return subject.x.reading.flat(result.params)[1] if is_exact(result.residuals, y) else None


def is_exact(residuals: np.ndarray, y: np.ndarray) -> bool:
    """Whether a model has reproduced `y`, wherever both are finite."""
    known = np.isfinite(residuals)
    return bool(np.all(np.abs(residuals[known]) <= _EXACT * np.abs(y[known]).max(initial=0)))
