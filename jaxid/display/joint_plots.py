"""The plot of a joint fit. Importing this module imports Matplotlib."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

from jaxid.base.arrays import MOST_OUTPUTS
from jaxid.display.plots import DATA, MODEL, panel_grid

if TYPE_CHECKING:
    from jaxid.estimation.result import Fit

_CURVE_POINTS = 256


def has_panels(fit: "Fit") -> bool:
    """Whether this is a joint fit whose experiments are each a few real curves."""
    if not hasattr(fit.model, "experiments") or np.iscomplexobj(fit._task.y):
        return False
    return all(shape and np.prod(shape[1:]) <= MOST_OUTPUTS for shape in fit.model.shapes)


def plot_joint(fit: "Fit") -> Figure:
    """The data and the fit of each experiment, in a panel of its own."""
    joint, inputs = fit.model, fit._task.x
    xs = joint.experiments(inputs.tree.build(inputs.cast(float)))
    data, fitted = joint.split(fit._task.data()), joint.split(fit.predict())
    figure, panels = panel_grid([""] * len(xs))
    for i, (panel, x, y, curve) in enumerate(zip(panels, xs, data, fitted, strict=False)):
        position, label = _axis(joint.model, x, len(y))
        along, curve = np.sort(position), curve[np.argsort(position)]
        if hasattr(joint.model, "at_times") and len(y) < _CURVE_POINTS:
            along = np.linspace(np.nanmin(position), np.nanmax(position), _CURVE_POINTS)
            curve = joint.model(joint.own(fit.params, i), joint.model.at_times(x, along))
        dots = panel.plot(position, y.reshape(len(y), -1), "o", ms=3.5 if len(y) < 100 else 1)
        for k, line in enumerate(panel.plot(along, curve.reshape(len(along), -1), lw=1.4)):
            dots[k].set_color(DATA if len(dots) == 1 else f"C{k}")
            line.set(color=MODEL if len(dots) == 1 else f"C{k}", label=f"output {k}")
        panel.set(title=f"experiment {i}", xlabel=label)
    if data[0].size > len(data[0]):
        panels[0].legend(frameon=False)
    if not fit.success:
        figure.suptitle(f"Fit failed: {fit.status.name}", color=MODEL)
    elif len(panels) < len(xs):
        figure.suptitle(f"The first {len(panels)} of {len(xs):,} experiments")
    return figure


def _axis(model: Any, x: Any, length: int) -> tuple[np.ndarray, str]:
    if hasattr(model, "positions"):
        return np.asarray(model.positions(x))[:length], "time"
    if isinstance(x, np.ndarray) and x.shape == (length,):
        return x, "x"
    return np.arange(length), "sample"
