"""Plots of fits. Importing this module imports Matplotlib."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from jaxid.base.arrays import MOST_OUTPUTS
from jaxid.criteria.poisson import Poisson
from jaxid.criteria.robust import Resistant
from jaxid.criteria.variances import Proportional
from jaxid.display.curves import MOST_POINTS, choose_axis, trace_curve

if TYPE_CHECKING:
    from jaxid.estimation.result import Fit

DATA, MODEL = "#30475e", "#d1495b"


def new_figure(rows: int, columns: int, size: tuple[float, float], **options: Any) -> Any:
    """A figure and its grid of axes. A notebook shows it once, though it is also returned."""
    figure, axes = plt.subplots(
        rows, columns, figsize=size, layout="constrained", squeeze=False, **options
    )
    if "inline" in plt.get_backend():
        figure._ipython_display_ = lambda: _show_once(figure)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def panel_grid(names: Sequence[str]) -> tuple[Figure, list[Any]]:
    """A figure with a labelled panel for each of the first 20 parameters."""
    count = min(len(names), 20)
    columns = min(count, 4)
    rows = -(-count // columns)
    figure, axes = new_figure(rows, columns, (3 * columns + 0.5, 2.4 * rows + 0.5))
    for name, panel in zip(names, axes.flat, strict=False):
        panel.set_xlabel(name, parse_math=False)
        panel.locator_params(nbins=5)
    for panel in axes.flat[count:]:
        panel.set_visible(False)
    return figure, list(axes.flat[:count])


def plot_fit(fit: "Fit", x: Any, level: float) -> Figure:
    """Data, fit and bands above the residuals, side by side for each output."""
    y = fit._task.data()
    if y.ndim > 2 or (y.ndim == 2 and y.shape[1] > MOST_OUTPUTS):
        return _plot_image(y, fit.predict())
    y = np.atleast_1d(y)
    axis = choose_axis(fit, x, len(y))
    position, (along, curve, bands) = axis.position, trace_curve(fit, axis, level)
    noise = fit._task.noise
    deviation = np.sqrt(np.broadcast_to(noise.variance(y.shape), y.shape))
    if varying := isinstance(fit._task.criterion, Poisson | Proportional):
        deviation = np.where(fit._deviations > 0, fit._deviations, np.nan)
    shown = slice(None, None, max(len(y) // MOST_POINTS, 1))
    panels = _panels(y)

    figure, axes = new_figure(
        2, len(panels), (min(3.5 + 3.5 * len(panels), 18), 5.2), sharex=True, height_ratios=(3, 1)
    )
    dots = {"color": DATA, "ms": 4 if len(y) < 300 else 1.5, "ls": "none", "marker": "o"}
    for (title, part, column), top, bottom in zip(panels, *axes, strict=True):

        def pick(array: np.ndarray, part: Any = part, column: int = column) -> np.ndarray:
            return part(array.reshape(len(array), -1)[:, column])

        scale = deviation.reshape(len(y), -1)[:, column]
        bars = scale[shown] if noise.known and len(y) < 300 else None
        top.errorbar(position[shown], pick(y)[shown], bars, elinewidth=0.7, label="data", **dots)
        if isinstance(fit._task.criterion, Resistant):
            marked = fit.outliers.reshape(len(y), -1)[:, column]
            top.plot(
                position[marked], pick(y)[marked], "o", mfc="none", mec=MODEL, label="outliers"
            )
        top.plot(along, pick(curve), color=MODEL, lw=1.6, label="fit", zorder=3)
        for (kind, edges), alpha in zip(bands.items(), (0.35, 0.12), strict=False):
            name = f"{100 * level:g} % {kind}"
            top.fill_between(along, *map(pick, edges), color=MODEL, alpha=alpha, lw=0, label=name)
        top.set_title(title)
        bottom.axhline(0, color=MODEL, lw=1)
        residuals = pick(np.atleast_1d(fit.residuals)) / scale
        bottom.plot(position[shown], residuals[shown], **dots)
        bottom.set_xlabel(axis.label, parse_math=False)
    if (least := axis.log_from) and np.any(position == 0):
        bottom.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(least)))
    elif least:
        bottom.set_xscale("log")
    axes[0, 0].set_ylabel("y")
    axes[1, 0].set_ylabel("weighted residual" if noise.option or varying else "residual")
    axes[0, 0].legend(frameon=False, loc="best" if len(y) < 5000 else "upper right")
    if not fit.success:
        figure.suptitle(f"Fit failed: {fit.status.name}", color=MODEL)
    return figure


def plot_batch(fit: "Fit") -> Figure:
    """A histogram of each estimate over the members that converged."""
    names, layout = fit.names, fit._task.layout
    values = np.asarray(fit._found.values)[fit.success][:, layout.free]
    figure, panels = panel_grid(names)
    for column, panel in zip(values.T, panels, strict=False):
        if len(column):
            low, high = np.percentile(column, [0.1, 99.9], method="nearest")
            margin = max(1e-9 * abs(high), 0.02 * (high - low)) or 1
            bins = int(np.clip(np.sqrt(len(column)), 8, 60))
            panel.hist(column, bins, range=(low - margin, high + margin), color=DATA)
    panels[0].set_ylabel("members")
    figure.suptitle(f"{len(values):,} of {len(fit):,} fits converged")
    return figure


def _show_once(figure: Figure) -> None:
    from IPython.display import display

    del figure._ipython_display_  # type: ignore[attr-defined]
    display(figure)
    plt.close(figure)


def _panels(y: np.ndarray) -> list[tuple[str, Any, int]]:
    """The title, the part and the output of each panel."""
    parts = (
        {"real part": np.real, "imaginary part": np.imag} if np.iscomplexobj(y) else {"": np.real}
    )
    outputs = [f"output {i}" for i in range(y.shape[1])] if y.ndim == 2 else [""]
    return [
        (", ".join(filter(None, (output, name))), part, column)
        for column, output in enumerate(outputs)
        for name, part in parts.items()
    ]


def _plot_image(y: np.ndarray, fitted: np.ndarray) -> Figure:
    show: Any = np.abs if np.iscomplexobj(y) else np.real
    data, model, residual = (show(a).reshape(len(y), -1) for a in (y, fitted, y - fitted))
    figure, (axes,) = new_figure(1, 3, (11, 3.4), sharey=True)
    limits = {"vmin": np.nanmin(data), "vmax": np.nanmax(data)}
    most = np.nanmax(np.abs(residual))
    styles = limits, limits, {"vmin": -most, "vmax": most, "cmap": "RdBu_r"}
    titles = "data", "fit", "residual"
    for panel, image, style, title in zip(
        axes, (data, model, residual), styles, titles, strict=True
    ):
        figure.colorbar(panel.imshow(image, aspect="auto", **style), ax=panel)
        panel.set_title(title)
    return figure
