"""Running a step over a whole record. What each step reports becomes one row of a table."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base import xla
from jaxid.base.packing import Packing
from jaxid.filters import kalman
from jaxid.filters.guided import guided
from jaxid.filters.kalman import Sample, State, System, Update

Report = Callable[[Update, Sample], Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """Pytrees as rows. A loop stays one kernel only if it writes to a single long array."""

    rows: Any
    packing: Packing = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, report: Any) -> Any:
        """One row, or None if there is nothing to report."""
        if report is None:
            return None
        packing = Packing(report)
        return cls(packing.pack(report), packing)

    @classmethod
    def of_columns(cls, columns: Any) -> "Table":
        """A row for each entry along the first axis of the leaves."""
        return jax.vmap(cls.of)(columns)

    def columns(self) -> Any:
        """The pytree, with the table's leading axes on each leaf."""
        return self.packing.views(self.rows)


def row_of(record: Sample, k: Array) -> Sample:
    """Sample `k`, read in the way that keeps a loop in one kernel."""
    arrays, structure = jax.tree.flatten(_opened(record))  # "y" is last, so vmap spares the others
    return jax.tree.unflatten(structure, [part[0] for part in xla.slices(arrays, k, 1)])


def scan(
    step: Callable[[Any, Sample], tuple[Any, Any]],
    state: Any,
    record: Sample,
    reverse: bool = False,
    chunked: bool = False,
) -> tuple[Any, Table]:
    """`lax.scan`, with the reports of `step` in a table.

    A long table that is differentiated forward should be `chunked`.
    """
    frozen = lax.stop_gradient(record)

    # Derivatives take the rows from scan itself: the transpose of a slice is as long as the record.
    def body(carry: tuple[Array, Any], row: Sample) -> tuple[tuple[Array, Any], Table]:
        k, state = carry
        state, report = step(state, jax.tree.map(guided, row_of(frozen, k), _opened(row)))
        return (k - 1 if reverse else k + 1, state), Table.of(report)

    start = jnp.int32(len(record["y"]) - 1 if reverse else 0), state
    loop = xla.scan_in_chunks if chunked else functools.partial(lax.scan, reverse=reverse)
    (_, state), table = loop(body, start, record)
    return state, table


def run(
    system: System, state: State, record: Sample, report: Report, chunked: bool = False
) -> tuple[State, Table]:
    """Filter a record, as a scan of `kalman.step`."""

    def step(state: State, sample: Sample) -> tuple[State, Any]:
        state, update = kalman.step(system, state, sample)
        return state, report(update, sample)

    return scan(step, state, record, chunked=chunked)


def run_settling(
    system: System, state: State, record: Sample, report: Report
) -> tuple[State, Table]:
    """As `run`, for fixed matrices, and with no derivatives.

    Once the covariance has settled to rounding, only the mean moves until the gaps next change.
    """
    length = len(record["y"])

    def advance(state: State, rows: Any, settled: Any = None) -> Any:
        sample = row_of(record, state.steps)
        after, update = kalman.step(system, state, sample, settled)
        row = Table.of(report(update, sample)).rows
        rows = lax.dynamic_update_index_in_dim(rows, row, state.steps.astype(jnp.uint32), 0)
        return after, rows, update, kalman.measured(sample)

    def weigh_then_coast(carry: Any) -> Any:
        before, rows, variances = carry
        after, rows, update, seen = advance(before, rows)

        def coast(carry: Any) -> Any:
            """A step that meets other gaps is undone, and its row will be written again."""
            old, rows, _ = carry
            new, rows, _, now = advance(old._replace(spread=after.spread), rows, update.weighing)
            fits = jnp.all(now == seen)
            kept = jax.tree.map(lambda a, b: jnp.where(fits, a, b), new._replace(spread=None), old)
            return kept, rows, fits

        settled = kalman.has_settled(before, after, variances, update)
        state, rows, _ = lax.while_loop(
            lambda carry: carry[2] & (carry[0].steps < length),
            coast,
            (after._replace(spread=None), rows, settled),
        )
        return state._replace(spread=after.spread), rows, update.weighing.gains.variances

    first = row_of(record, state.steps)
    table = jax.eval_shape(lambda: Table.of(report(kalman.step(system, state, first)[1], first)))
    rows = jnp.empty((length, *table.rows.shape), table.rows.dtype)
    start = state, rows, jnp.zeros(kalman.measured(first).shape, state.mean.dtype)
    state, rows, _ = lax.while_loop(lambda c: c[0].steps < length, weigh_then_coast, start)
    return state, Table(rows, table.packing)


def _opened(record: Sample) -> Sample:
    return {name: v.columns() if isinstance(v, Table) else v for name, v in record.items()}
