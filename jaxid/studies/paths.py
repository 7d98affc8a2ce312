"""Solvers' paths over the contours of a cost."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.parameters import flatten_parameters
from jaxid.base.reading import Reading
from jaxid.solvers.pure import Solution

_POINTS = 200


def plot_paths(
    function: Callable[[Any, Any], Any],
    solutions: Solution | Mapping[str, Solution],
    args: Any = None,
    *,
    names: tuple[str, str] | None = None,
) -> Any:
    """Draw paths that were found with `record=True`. Returns the figure.

    Args:
        function: The cost, or the residuals.
        solutions: One, or several by label.
        names: The two parameters to show, by default the first two. For the contours, the others
            stay at their values in the first solution.
    """
    from jaxid.display import uncertainty_plots

    solutions = {"path": solutions} if isinstance(solutions, Solution) else solutions
    if any(solution.path is None for solution in solutions.values()):
        raise ValueError("A solution has no path. Solve with record=True.")
    layout, end = Reading().flat(next(iter(solutions.values())).params)
    shown = [i for name in names or layout.names[:2] for i in layout.select(name, "names")]
    if len(shown) != 2:
        raise ValueError(f"A contour plot needs two parameters, not {len(shown)}.")
    paths = {
        label: np.hstack([a.reshape(len(a), -1) for a in flatten_parameters(solution.path)[1]])[
            :, shown
        ]
        for label, solution in solutions.items()
    }
    visited = np.vstack(list(paths.values()))
    margin = 0.15 * np.where(np.ptp(visited, axis=0) > 0, np.ptp(visited, axis=0), 1)
    grid = np.array(
        np.meshgrid(*np.linspace(visited.min(0) - margin, visited.max(0) + margin, _POINTS).T)
    )

    def cost(pair: Any) -> Any:
        result = function(layout.build(jnp.asarray(end).at[np.array(shown)].set(pair)), args)
        parts = [jnp.asarray(part) for part in jax.tree.leaves(result)]
        scalar = len(parts) == 1 and parts[0].size == 1
        return parts[0].sum() if scalar else sum(jnp.sum(jnp.abs(part) ** 2) for part in parts)

    with xla.precision():
        costs = np.asarray(jax.lax.map(cost, grid.reshape(2, -1).T, batch_size=_POINTS))
    labels = [layout.all_names[i] for i in shown]
    return uncertainty_plots.plot_paths(labels, grid, costs.reshape(grid.shape[1:]), paths)
