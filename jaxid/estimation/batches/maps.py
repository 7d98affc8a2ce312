"""`FitMaps`: the results of a batch as maps, which may be lazy and labelled."""

import dataclasses
from typing import Any

import numpy as np

from jaxid.base.parameters import Layout, abridge
from jaxid.display import report
from jaxid.estimation.batches.cubes import Cube
from jaxid.estimation.result import Fit
from jaxid.estimation.task import Task
from jaxid.solvers.status import Status, warn

_COUNTS = ("iterations", "nobs", "dof")
_STATISTICS = ("rss", "cost", "loglik", "aic", "bic")
_FLAGS = ("identified", "at_bound")


def record_type(task: Task, keep_cov: bool) -> np.dtype:
    """The record that holds one member's results."""
    total, free = len(task.layout.all_names), len(task.layout.names)
    return np.dtype(
        [(name, task.dtype, (total,)) for name in ("params", "stderr")]
        + [("cov", task.dtype, (free, free))] * keep_cov
        + [(name, task.dtype) for name in _STATISTICS]
        + [(name, np.int32) for name in ("status", *_COUNTS)]
        + [(name, bool, (free,)) for name in _FLAGS],
        align=True,
    )


def records(fit: Fit, kind: np.dtype) -> np.ndarray:
    """The results of a batch as an array of records."""
    table = np.zeros(len(fit), kind)
    table["params"], table["stderr"] = fit._found.values, fit._errors
    table["status"] = fit._found.status
    for name in {"cov", *_STATISTICS, *_COUNTS} & set(kind.names or ()):
        table[name] = getattr(fit, name)
    for name in _FLAGS:
        table[name] = np.column_stack(list(getattr(fit, name).values()))
    return table


def _field(name: str, doc: str) -> Any:
    return property(lambda self: self._cube.label(self._table[name], name), doc=doc)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitMaps:
    """What `fit_batch` returns for a Dask array, or for an xarray cube with `dim`.

    The fields are those of a batch's `Fit`, as arrays of the kind that `y` was. Lazy ones share
    one graph: `compute()` or `persist()` runs the fits once for all of them.
    """

    _table: Any  # of records
    _layout: Layout
    _cube: Cube

    status = _field("status", "How each search ended: the number of a `Status`.")
    iterations = _field("iterations", "The number of trial steps.")
    rss = _field("rss", "The sum of squared weighted residuals.")
    cost = _field("cost", "The value that was minimised.")
    nobs = _field("nobs", "The number of data points used.")
    dof = _field("dof", "The degrees of freedom.")
    loglik = _field("loglik", "The log-likelihood at the estimates.")
    aic = _field("aic", "Akaike's information criterion.")
    bic = _field("bic", "The Bayesian information criterion.")

    @property
    def names(self) -> tuple[str, ...]:
        """The free parameters, flattened."""
        return self._layout.names

    @property
    def params(self) -> Any:
        """The estimates: a map for each leaf of `p0`."""
        return self._layout.tree.build(self._leaves("params").values())

    @property
    def stderr(self) -> Any:
        """The standard errors: a map for each leaf of `p0`."""
        return self._layout.tree.build(self._leaves("stderr").values())

    @property
    def cov(self) -> Any:
        """The covariance of the parameters in `names`, along the last two axes."""
        if "cov" not in self._table.dtype.names:
            raise AttributeError(
                "These maps kept no covariance, as they were fitted with cov=False."
            )
        names = list(self.names)
        return self._cube.label(self._table["cov"], "cov", cov_i=names, cov_j=names)

    @property
    def success(self) -> Any:
        """Whether each fit converged."""
        return self._cube.label(self._table["status"] == Status.CONVERGED.value, "success")

    @property
    def identified(self) -> dict[str, Any]:
        """For each name, where the data determine that parameter."""
        return self._by_name("identified")

    @property
    def at_bound(self) -> dict[str, Any]:
        """For each name, where the estimate lies on a bound."""
        return self._by_name("at_bound")

    @property
    def message(self) -> str:
        """A count of each status. This computes lazy maps."""
        text = report.tally(np.asarray(self._table["status"]).ravel())
        return text.replace("fit[i].message", "status")

    def compute(self, **options: Any) -> "FitMaps":
        """The maps in memory, with one warning if any fit failed. `options` go to Dask."""
        if not self._is_lazy:
            return self
        return dataclasses.replace(self, _table=self._table.compute(**options)).warned()

    def persist(self, **options: Any) -> "FitMaps":
        """The same lazy maps, with the fits running or done in the workers' memory."""
        if not self._is_lazy:
            return self
        return dataclasses.replace(self, _table=self._table.persist(**options))

    def warned(self) -> "FitMaps":
        """These maps, after a warning if any fit failed."""
        if not np.all(self._table["status"] == Status.CONVERGED.value):
            warn(self.message)
        return self

    def to_xarray(self) -> Any:
        """A Dataset of the estimates, their errors as "NAME_stderr", and the fit statistics."""
        import xarray

        maps = dataclasses.replace(self, _cube=self._cube._replace(coords=self._cube.coords or {}))
        fields = maps._leaves("params")
        others = {f"{name}_stderr": error for name, error in maps._leaves("stderr").items()}
        others |= {
            name: getattr(maps, name) for name in ("success", "status", *_COUNTS, *_STATISTICS)
        }
        for name, array in others.items():
            fields[f"fit_{name}" if name in fields else name] = array
        return xarray.Dataset(fields)

    def __repr__(self) -> str:
        sizes = zip(self._cube.dims, self._cube.shape, strict=True)
        state = "Not computed yet." if self._is_lazy else self.message
        places = ", ".join(f"{dim}: {size:,}" for dim, size in sizes)
        return f"Maps of {abridge(self.names)} over ({places}). {state}"

    @property
    def _is_lazy(self) -> bool:
        return not isinstance(self._table, np.ndarray)

    def _leaves(self, field: str) -> dict[str, Any]:
        layout = self._layout
        leaves = zip(layout.leaf_names, layout.space.split(self._table[field]), strict=True)
        return {path: self._cube.label(leaf, path) for path, leaf in leaves}

    def _by_name(self, field: str) -> dict[str, Any]:
        columns = self._table[field]
        return {name: self._cube.label(columns[..., k], name) for k, name in enumerate(self.names)}
