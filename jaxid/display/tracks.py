"""Reports and tables of estimates that have a row for each sample."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxid.base import xla
from jaxid.base.options import counted
from jaxid.display.report import Report

_MOST_ROWS = 20


def is_printable(*values: Any) -> bool:
    """Whether all are numbers. A transform may put tracers, shapes or None in their place."""
    arrays = all(isinstance(value, np.ndarray | float | jax.Array) for value in values)
    return arrays and not xla.is_traced(values)


def report(
    noun: str, mean: Any, stderr: Any, names: Sequence[str], facts: list[tuple[str, str]]
) -> Report:
    """What was estimated, and for one series its last estimates."""
    mean, stderr = np.asarray(mean), np.asarray(stderr)
    headline = f"Estimates of {counted(len(names), noun)}"
    if mean.ndim > 1:
        headline += f" at {counted(mean.shape[-2], 'sample')}"
    if mean.ndim > 2:
        return Report(f"{headline} of {np.prod(mean.shape[:-2]):,} series.", [], facts, [])
    last = zip(names, np.atleast_2d(mean)[-1], np.atleast_2d(stderr)[-1], strict=True)
    rows = [[name, f"{value:.6g}", f"{error:.3g}", ""] for name, value, error in last]
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS:] = [[f"{len(rows) - _MOST_ROWS} more", "", "", ""]]
    return Report(f"{headline}.", [[noun, "last estimate", "std. error", ""], *rows], facts, [])


def frame(t: Any, mean: Any, stderr: Any, names: Sequence[str]) -> Any:
    """A DataFrame with the columns of "estimate" and then those of "stderr"."""
    import pandas as pd

    check_one_series(mean, "to_pandas")
    index = (
        pd.RangeIndex(len(mean), name="sample") if t is None else pd.Index(np.asarray(t), name="t")
    )
    columns = pd.MultiIndex.from_product([("estimate", "stderr"), names])
    return pd.DataFrame(np.hstack([mean, stderr]), index, columns)


def check_one_series(mean: Any, method: str) -> None:
    """Raise unless `mean` is samples by columns."""
    if np.ndim(mean) != 2:
        raise ValueError(
            f"{method} takes the whole record of one series, but the estimates have shape "
            f"{np.shape(mean)}. Filter that series by itself."
        )
