"""Plots of records and of linear systems. Importing this module imports Matplotlib."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

from jaxid.display.plots import DATA, MODEL, new_figure

if TYPE_CHECKING:
    from jaxid.models.data import Data
    from jaxid.models.responses import FrequencyResponse, StepResponse
    from jaxid.sysid.residuals import ResidualTests
    from jaxid.sysid.selection import OrderSearch
    from jaxid.sysid.validation import Comparison

_MODELS = (MODEL, "#00798c", "#edae49", "#6a4c93", "#66a182", "#8d6a4f")


def plot_data(data: "Data") -> Figure:
    """A panel for each output, above one for each input."""
    held = "steps-post" if data.hold == "zero" else "default"
    lines = [(column, DATA, "default") for column in data.outputs.T]
    lines += [(column, MODEL, held) for column in data.inputs.T]
    figure, axes = new_figure(len(lines), 1, (8, 1 + 1.6 * len(lines)), sharex=True)
    names = data.y_names + data.u_names
    for panel, name, (column, colour, style) in zip(axes.flat, names, lines, strict=True):
        panel.plot(data.t, column, color=colour, lw=1, drawstyle=style)
        panel.set_ylabel(name, parse_math=False)
    axes[-1, 0].set_xlabel("time")
    return figure


def plot_comparison(comparison: "Comparison") -> Figure:
    """A row for each output and a column for each record."""
    records, names = comparison.data, comparison.data[0].y_names
    size = min(5 + 4 * len(records), 18), 1.2 + 2.4 * len(names)
    figure, axes = new_figure(len(names), len(records), size, sharex="col", sharey="row")
    ends = np.cumsum([len(record) for record in records])[:-1]
    fields = comparison.names, comparison.each("y"), comparison.each("fit_percent")
    rules = comparison.rules()
    for i, k in np.ndindex(axes.shape):
        panel, t = axes[i, k], records[k].t
        panel.plot(t, records[k].outputs[:, i], color=DATA, lw=1, label="measured")
        for m, (name, y, scores) in enumerate(zip(*fields, strict=True)):
            rule = f", {rules[m]}" if len(set(rules)) > 1 else ""
            text = f"{name}: {np.atleast_1d(scores)[i]:.1f} %{rule}"
            own = np.split(y.reshape(len(y), -1)[:, i], ends)[k]
            panel.plot(t, own, color=_MODELS[m % len(_MODELS)], lw=1.1, label=text)
    for row, name in zip(axes, names, strict=True):
        row[0].set_ylabel(name, parse_math=False)
        legend = row[-1].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        for text in legend.get_texts():
            text.set_parse_math(False)
    for panel in axes[-1]:
        panel.set_xlabel("time")
    if len(set(rules)) == 1:
        figure.suptitle(rules[0].capitalize())
    return figure


def plot_residual_tests(tests: "ResidualTests") -> Figure:
    """A row for each output: the autocorrelation, and the correlation with each input."""
    rows, columns = len(tests.y_names), 1 + len(tests.u_names)
    figure, axes = new_figure(rows, columns, (min(1 + 4 * columns, 18), 0.8 + 2.4 * rows))
    lags = np.arange(-tests.lags, tests.lags + 1)
    for i, (row, output) in enumerate(zip(axes, tests.y_names, strict=True)):
        panels = [("itself", lags[lags > 0], tests.autocorrelation[:, i], tests.auto_band[i])]
        for j, name in enumerate(tests.u_names):
            panels.append((name, lags, tests.cross_correlation[:, i, j], tests.cross_band[i, j]))
        for panel, (name, at, values, band) in zip(row, panels, strict=True):
            colours = np.where(np.abs(values) > band, MODEL, DATA)
            panel.axhspan(-band, band, color=DATA, alpha=0.12, lw=0)
            panel.vlines(at, 0, values, colours, lw=1)
            panel.scatter(at, values, 10, colours)
            panel.set_title(f"error in {output} with {name}", fontsize=10, parse_math=False)
        row[0].set_ylabel(f"correlation, {100 * tests.level:g} % band")
    for panel in axes[-1]:
        panel.set_xlabel("lag")
    return figure


def plot_step(response: "StepResponse") -> Figure:
    """A row for each output and a column for each input."""
    y, low, high = (_by_channel(a) for a in (response.y, response.low, response.high))
    rows, columns = y.shape[1:]
    figure, axes = new_figure(rows, columns, (2.5 + 3.5 * columns, 1 + 2.4 * rows), sharex=True)
    for i, j in np.ndindex(axes.shape):
        _curve(axes[i, j], response.t, y, None if low is None else (low, high), (i, j))
        axes[i, j].axhline(0, color=DATA, lw=0.6)
        axes[i, 0].set_ylabel("step response" if rows == 1 else f"output {i + 1}")
        axes[-1, j].set_xlabel("time")
        axes[0, j].set_title(f"input {j + 1}" * (columns > 1))
    return figure


def plot_bode(response: "FrequencyResponse") -> Figure:
    """The magnitude above the phase for each output, and a column for each input."""
    size, phase = _by_channel(response.magnitude), np.degrees(_by_channel(response.phase))
    sizes = response.magnitude_band and [_by_channel(a) for a in response.magnitude_band]
    phases = response.phase_band and [np.degrees(_by_channel(a)) for a in response.phase_band]
    rows, columns = size.shape[1:]
    figure, axes = new_figure(2 * rows, columns, (2.5 + 3.5 * columns, 1 + 3.8 * rows), sharex=True)
    for i, j in np.ndindex(rows, columns):
        top, bottom = axes[2 * i, j], axes[2 * i + 1, j]
        _curve(top, response.w, size, sizes, (i, j))
        _curve(bottom, response.w, phase, phases, (i, j))
        if size[:, i, j].any():
            top.set(yscale="log", ylim=(size[:, i, j].min() / 3, size[:, i, j].max() * 3))
        top.set_xscale("log")
        which = f", output {i + 1}" * (rows > 1)
        axes[2 * i, 0].set_ylabel(f"magnitude{which}")
        axes[2 * i + 1, 0].set_ylabel("phase, degrees")
        axes[-1, j].set_xlabel("radians per unit of time")
        axes[0, j].set_title(f"input {j + 1}" * (columns > 1))
    return figure


def plot_order_search(search: "OrderSearch") -> Figure:
    """Each candidate's score, with the best marked. The worst quarter lie beyond the axis."""
    figure, ((panel,),) = new_figure(1, 1, (6.5, 4))
    best = ", ".join(f"{name}={count}" for name, count in search.orders.items())
    panel.plot(search.sizes, search.scores, "o", color=DATA, ms=3.5, alpha=0.6)
    panel.plot(search.sizes[0], search.scores[0], "o", color=MODEL)
    first, last = search.scores[0], search.scores[3 * len(search.scores) // 4]
    if np.isfinite(last) and first != last:
        panel.set_ylim(sorted([first - 0.05 * (last - first), last + 0.05 * (last - first)]))
    name = (
        "fit to held-out data, %" if search.criterion == "validation" else search.criterion.upper()
    )
    panel.set(xlabel="parameters", ylabel=name, title=f"Best: {best}")
    panel.xaxis.get_major_locator().set_params(integer=True)
    return figure


def _by_channel(array: Any) -> Any:
    return array[:, None, None] if array is not None and array.ndim == 1 else array


def _curve(
    panel: Any, along: np.ndarray, values: np.ndarray, band: Any, at: tuple[int, int]
) -> None:
    panel.plot(along, values[:, *at], color=MODEL, lw=1.5)
    if band:
        panel.fill_between(along, band[0][:, *at], band[1][:, *at], color=MODEL, alpha=0.25, lw=0)
