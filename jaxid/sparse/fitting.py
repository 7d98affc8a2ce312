"""`fit_sparse`."""

import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.display.progress import Progress
from jaxid.solvers import messages
from jaxid.solvers.status import Status, warn
from jaxid.solvers.stopping import Context, Limits, read_limits
from jaxid.sparse.bounds import read_bounds
from jaxid.sparse.family import Family, Residuals, read_family
from jaxid.sparse.normal import Equations
from jaxid.sparse.result import SparseFit
from jaxid.sparse.search import Search
from jaxid.sparse.variables import Variables

_LIMITS = Limits(gradient=1e-3, max_iterations=500.0)


def fit_sparse(
    residuals: Residuals | Iterable[Residuals],
    p0: Mapping[str, Any],
    *,
    fixed: Any = (),
    bounds: Any = None,
    max_iterations: int | None = None,
    tol: Any = None,
    progress: Any = None,
) -> SparseFit:
    """Solve a least-squares problem in which each residual involves a few of many variables.

    Trajectories, pose graphs and bundle adjustment have this form.

    Args:
        residuals: One family of `Residuals`, or several.
        p0: The start: a dict of arrays, each row of which is a variable.
        fixed: Names of arrays that are held at their start, or a dict from a name to the indices
            of its fixed rows, or to a mask of its fixed rows or entries.
        bounds: A dict from a name to `(low, high)`. Each side broadcasts against that array, and
            None is no bound.
        max_iterations: The most trial steps, 500 by default.
        tol: As in `fit`. By default the search stops 0.001 standard errors from the minimum.
        progress: As in `fit`.

    >>> import numpy as np, jaxid
    >>> moves = jaxid.Residuals(
    ...     lambda a, b: b - a, ("x", [0, 1, 0]), ("x", [1, 2, 2]), y=[1.0, 1.0, 2.3], sigma=0.1
    ... )
    >>> fit = jaxid.fit_sparse(moves, {"x": np.zeros(3)}, fixed={"x": 0})
    >>> fit.params["x"].round(6).tolist(), fit.stderr["x"].round(4).tolist()
    ([0.0, 1.1, 2.2], [0.0, 0.0816, 0.0816])
    """
    limits = read_limits(tol, max_iterations, _LIMITS)
    declared = list(residuals) if isinstance(residuals, Iterable) else [residuals]
    variables = Variables(p0, fixed)
    box = read_bounds(bounds, variables)
    with xla.precision():
        families = [read_family(family, variables, k) for k, family in enumerate(declared)]
        context = _context(families, variables, _is_noise_known(declared, families))
        equations = Equations(variables, families)
        start = variables.start[variables.free]
        if not (local := equations.expand(start)).is_finite:
            raise ValueError(equations.not_finite(start))
        search = Search(equations, start, local, box, context, limits)
        fit = _result(search, *search.conclude(_run(search, progress)))
    if not fit.success:
        warn(fit.message)
    return fit


def _is_noise_known(declared: Sequence[Residuals], families: Sequence[Family]) -> bool:
    if not declared:
        raise ValueError("residuals is empty. Give at least one family of Residuals.")
    known = [family.known for family in declared]
    if any(known) and not all(known):
        raise ValueError(
            f"{families[known.index(True)].label} states its noise, but "
            f"{families[known.index(False)].label} does not. Give every family sigma, noise_cov or "
            "information, or give weights alone to have one noise level estimated."
        )
    return all(known)


def _context(families: Sequence[Family], variables: Variables, known: bool) -> Context:
    count, unknowns = sum(family.samples for family in families), len(variables.free)
    if count < unknowns:
        raise ValueError(
            f"There are fewer residuals ({count}) than free values ({unknowns}). "
            "Fix some variables, or add residuals that act as a prior."
        )
    level = np.sqrt(sum(family.level for family in families))
    return Context(level, dof=count - unknowns, deviation=1.0 if known else np.inf, log=False)


def _run(search: Search, progress: Any) -> Status:
    equations = search.equations
    layout: Any = equations.variables  # a `Progress` only has it build the parameters
    with Progress(progress, layout) as display:
        try:
            while (status := search.advance()) == Status.RUNNING:
                values, rss = equations.values(search.point), search.local.rss
                news = types.SimpleNamespace(iterations=search.iterations, values=values, rss=rss)
                if display.iteration(news):
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            if not display.is_long:
                raise
            status = Status.INTERRUPTED
    return status


def _result(search: Search, status: Status, distance: float, idle: np.ndarray) -> SparseFit:
    equations, context, local = search.equations, search.context, search.local
    variables = equations.variables
    message = messages.describe(status, search.iterations, distance, [variables.listed(idle)])
    return SparseFit(
        params=variables.build(equations.values(search.point)),
        residuals=tuple(map(Family.residuals, equations.families, local.residuals)),
        status=status,
        message=message.replace("Call resume()", "Pass params as p0"),
        iterations=search.iterations,
        cost=local.cost,
        rss=local.rss,
        _surplus=context.dof,
        _labels=tuple(family.label for family in equations.families),
        _known_noise=context.deviation == 1,
        _variables=variables,
        _pattern=equations.pattern,
        _entries=local.entries,
        _rows=None if search.stepper.is_dense else local.rows,
        _sides=search.box.sides(search.point),
    )
