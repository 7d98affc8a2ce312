"""Plots of what filters find. Importing this module imports Matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxid.base.options import read_choice, read_count
from jaxid.display.plots import DATA, MODEL, new_figure
from jaxid.display.tracks import check_one_series
from jaxid.uncertainty.intervals import quantile

_MOST_PANELS = 8
_MOST_POINTS = 5000


def plot_tracks(
    t: Any,
    mean: Any,
    stderr: Any,
    names: Sequence[str],
    chosen: Any,
    level: float,
    jumps: Any = (),
) -> Figure:
    """A panel for each chosen column of `mean`, with its band, and a line at each jump."""
    check_one_series(mean, "plot")
    panels = _panels(names, chosen)
    along = np.arange(len(mean)) if t is None else np.asarray(t)
    shown = np.argsort(along, kind="stable")[:: -(-len(along) // _MOST_POINTS)]
    figure, axes = new_figure(len(panels), 1, (8, 1 + 1.7 * len(panels)), sharex=True)
    for (label, column), (panel,) in zip(panels, axes, strict=True):
        half = quantile(level, 1, True) * np.asarray(stderr)[shown, column]
        centre = np.where(np.isfinite(half), np.asarray(mean)[shown, column], np.nan)
        low, high = centre - half, centre + half
        panel.plot(along[shown], centre, color=MODEL, lw=1.3, label="estimate")
        band = f"{100 * level:g} % band"
        panel.fill_between(along[shown], low, high, color=MODEL, alpha=0.2, lw=0, label=band)
        if np.any(jumps):
            across = panel.get_xaxis_transform()
            panel.vlines(
                along[jumps], 0, 1, colors=DATA, ls=":", label="jump", transform=across, lw=1
            )
        _ignore_the_start(panel, low, high)
        panel.set_ylabel(str(label), parse_math=False)
    axes[-1, 0].set_xlabel("sample" if t is None else "time")
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=3, frameon=False
    )
    return figure


def plot_innovations(normalized: Any, correlations: Any, level: float, title: str) -> Figure:
    """For each output its normalized innovations and their autocorrelation, with bands."""
    rows, edge = min(normalized.shape[1], _MOST_PANELS), quantile(level, 1, True)
    figure, axes = new_figure(rows, 2, (10, 1 + 2 * rows), sharex="col", width_ratios=(2, 1))
    shown = np.arange(len(normalized))[:: -(-len(normalized) // _MOST_POINTS)]
    lags = np.arange(1, len(correlations) + 1)
    for i, (left, right) in enumerate(axes):
        left.plot(shown, normalized[shown, i], ".", color=DATA, ms=4 if len(shown) < 300 else 2)
        left.set_ylabel(f"output {i}")
        right.bar(lags, correlations[:, i], 0.5, color=DATA)
        count = np.count_nonzero(~np.isnan(normalized[:, i]))
        for panel, half in ((left, edge), (right, edge / np.sqrt(count))):
            panel.axhspan(-half, half, color=MODEL, alpha=0.15, lw=0)
    for column, names in zip(
        axes.T, [("normalized innovations", "sample"), ("autocorrelation", "lag")], strict=True
    ):
        column[0].set_title(names[0], fontsize="medium")
        column[-1].set_xlabel(names[1])
    figure.suptitle(title)
    return figure


def _panels(names: Sequence[str], chosen: Any) -> list[tuple[Any, int]]:
    """The label and the column of each panel."""

    def column(key: Any) -> int:
        if isinstance(key, str):
            return names.index(read_choice(key, "A column to plot", names))
        return read_count(key, "A column to plot", -len(names), len(names) - 1)

    if chosen is None:
        chosen = range(min(len(names), _MOST_PANELS))
    if isinstance(chosen, Mapping):
        return [(label, column(key)) for label, key in chosen.items()]
    return [(names[i], i) for i in map(column, np.ravel(np.array(chosen, object)))]


def _ignore_the_start(panel: Any, low: np.ndarray, high: np.ndarray) -> None:
    """Scale to the usual band, since the first few after a vague start would flatten the rest."""
    known = np.isfinite(low)
    if known.any():
        width = (high - low)[known]
        usual = width <= 5 * np.quantile(width, 0.9)
        bottom, top = low[known][usual].min(), high[known][usual].max()
        if not usual.all() and top > bottom:
            panel.set_ylim(bottom - 0.05 * (top - bottom), top + 0.05 * (top - bottom))
