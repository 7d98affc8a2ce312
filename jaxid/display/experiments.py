"""Plots of planned experiments. Importing this module imports Matplotlib."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from jaxid.display.plots import DATA, MODEL, new_figure

_MOST_PANELS = 8
_DASHES = ("-", "--", ":", "-.")


def plot_sensitivities(positions: np.ndarray, scaled: np.ndarray, names: Sequence[str]) -> Figure:
    """A panel for each output, with a curve for each parameter. Like shapes are confounded."""
    if scaled.shape[1] > _MOST_PANELS:
        scaled = scaled.reshape(-1, 1, len(names))
        positions = np.arange(len(scaled))
    order, outputs = np.argsort(positions, kind="stable"), scaled.shape[1]
    figure, axes = new_figure(outputs, 1, (7.5, 1.6 + 2.2 * outputs), sharex=True)
    for output, panel in enumerate(axes[:, 0]):
        panel.axhline(0, color="0.8", lw=0.8)
        for i, column in enumerate(scaled[order, output].T):
            panel.plot(positions[order], column, ls=_DASHES[i % 4], marker="." * (len(order) < 40))
        panel.set_ylabel("|p| ∂y/∂p / σ")
        panel.set_title(f"output {output}" if outputs > 1 else "")
    labels = [name.replace("$", r"\$") for name in names]
    figure.legend(panel.lines[1:], labels, loc="outside right upper", frameon=False)
    axes[-1, 0].set_xlabel("x")
    return figure


def plot_input(t: np.ndarray, u: np.ndarray, samples: np.ndarray, response: np.ndarray) -> Figure:
    """The output above the input."""
    figure, axes = new_figure(2, 1, (7.5, 4.8), sharex=t.dtype.kind in "iuf", height_ratios=(3, 2))
    top, bottom = axes[:, 0]
    outputs = response.reshape(len(samples), -1)
    top.plot(samples, outputs, color=MODEL if outputs.shape[1] == 1 else None)
    bottom.step(t, u, where="post", color=DATA if u.size == len(t) else None)
    for panel, name in (top, "y"), (bottom, "u"):
        if 1 < len(panel.lines) <= _MOST_PANELS:
            labels = [f"{name}[{i}]" for i in range(len(panel.lines))]
            panel.legend(labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    top.set_ylabel("expected y")
    bottom.set(xlabel="t", ylabel="u")
    return figure
