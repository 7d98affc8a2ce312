"""What the design functions return."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxid.base.options import counted
from jaxid.base.parameters import abridge
from jaxid.display.report import Report, Shown
from jaxid.structure.practical import Precision

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class Design(Shown):
    """An experiment, with the errors that it will give if the parameters are `p`."""

    criterion: str
    precision: Precision

    @property
    def names(self) -> tuple[str, ...]:
        """The free parameters."""
        return self.precision.names

    @property
    def information(self) -> np.ndarray:
        """The Fisher information, in the order of `names`."""
        return self.precision.information

    @property
    def stderr(self) -> Any:
        """The predicted standard errors, in the shape of `p`."""
        return self.precision.stderr


@dataclasses.dataclass(frozen=True, repr=False)
class PointDesign(Design):
    """Where to measure.

    Attributes:
        points: The `n` chosen candidates in their given order, repeated where that is best.
        indices: Their positions among the candidates.
        support, weights: The optimum for unlimited `n`: its points, and the share of each.
        efficiency: A lower bound on the efficiency of `points`, against that optimum.
    """

    points: Any
    indices: np.ndarray
    support: Any
    weights: np.ndarray
    efficiency: float

    def _report(self) -> Report:
        """The points and the errors."""
        headline = (
            f"{self.criterion}-optimal design of {counted(len(self.indices), 'point')}, "
            f"with an efficiency of at least {np.floor(1e4 * self.efficiency + 1e-3) / 100:g} %."
        )
        _, first, counts = np.unique(self.indices, return_index=True, return_counts=True)
        plain = isinstance(self.points, np.ndarray)
        labels = [
            np.array2string(self.points[i], precision=5) if plain else f"[{self.indices[i]}]"
            for i in first
        ]
        facts = [("points", abridge([f"{a} ({k}×)" for a, k in zip(labels, counts, strict=True)]))]
        return Report(headline, self.precision.table(), facts, list(self.precision.notes))


@dataclasses.dataclass(frozen=True, repr=False)
class InputDesign(Design):
    """What to apply.

    Attributes:
        t, u: The times, and the input at each.
        response: The model's output for it.
        gain: How many repeats of the best random binary input that was tried it is worth.
    """

    t: np.ndarray
    u: np.ndarray
    response: np.ndarray
    gain: float

    def _report(self) -> Report:
        """The errors."""
        headline = (
            f"Input designed for the {self.criterion} criterion. It gives {self.gain:.3g} times "
            "the information of the best random binary input that was tried."
        )
        return Report(headline, self.precision.table(), [], list(self.precision.notes))

    def plot(self) -> "Figure":
        """The input, below the output that it is expected to give."""
        from jaxid.display.experiments import plot_input

        return plot_input(self.t, self.u, self.precision.positions, self.response)
