"""An experiment as a chain of intervals, laid out on the host or under any transform."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.models.clock import is_coarse, is_date
from jaxid.models.experiment import Experiment

_MOST_COMPARED = 256  # events that are sorted by comparing all pairs, which fits one CPU kernel


class Samples(NamedTuple):
    """Where the output is taken."""

    times: Any = None  # NaN for a missing one
    inputs: Any = None
    intervals: Any = None  # the one that ends at each sample; None if there is one for each

    def of(self, rows: Any) -> Any:
        """Of a row for each interval, the row for each sample."""
        return rows if self.intervals is None else rows[self.intervals]


class Timeline(NamedTuple):
    """The intervals between events. A dose has an interval of its own, of length zero."""

    starts: Any
    lengths: Any  # NaN for times that the host would have refused
    inputs: Any  # at each start, or None
    changes: Any = None  # of the input across each interval, or None if it is held
    doses: Any = None  # for each interval, 1 + the position of its dose in `amounts`, or else 0
    amounts: Any = None
    samples: Samples = Samples()

    def take(self, index: Any, used: Any) -> "Timeline":
        """Some of the intervals. Those that are not `used` leave the state as it is."""
        part = Timeline(*jax.tree.map(lambda rows: jnp.asarray(rows)[index], self[:5]))
        doses = None if part.doses is None else jnp.where(used, part.doses, 0)
        lengths = jnp.where(used, part.lengths, 0)
        return part._replace(lengths=lengths, doses=doses, amounts=self.amounts)


def timeline(x: Experiment, t0: Any, hold: str) -> Timeline:
    """The intervals of a prepared experiment. Concrete times are subtracted in float64."""
    xp: Any = jnp if has_traced_times(x, t0) else np
    x = x.updated(t=xp.atleast_1d(_times(x.t, xp)), t_u=_times(x.t_u, xp))
    start, valid = start_of(x, t0, xp)
    t, events = x.t, xp.concatenate([xp.atleast_1d(xp.asarray(a, float)) for a in events_of(x)])
    t_u = t if x.t_u is None else x.t_u
    if is_plain(x):
        order = samples = None
        ends, held = t, np.maximum(np.arange(len(t)) - 1, 0)
    else:
        order, rank = x.route if x.route is not None else route_of(events, xp)
        ends, samples = events[order], rank[len(events) - len(t) :]
        is_input = order >= len(events) - len(t) if x.t_u is None else order < len(t_u)
        held = xp.maximum(xp.cumsum(is_input) - is_input - 1, 0)
    last = xp.max(xp.where(xp.isnan(t), start, t))
    ends = xp.where(ends < start, start, xp.where(ends <= last, ends, last))
    starts = xp.concatenate([xp.reshape(start, 1), ends[:-1]])
    valid &= ~xp.any(t < start) & (x.u is None or xp.all(rises(t_u, xp)) & (t_u[0] <= start))
    lengths = xp.where(valid, ends - starts, np.nan)

    doses = inputs = changes = sampled = None
    if x.doses is not None:
        count = np.size(x.doses.times)
        if any(np.shape(part)[:1] != (count,) for part in jax.tree.leaves(x.doses.amounts)):
            raise ValueError("doses needs one amount for each of its times.")
        position = order - (len(events) - len(t) - count) + 1  # type: ignore[operator]
        doses = xp.where((position > 0) & (position <= count), position, 0)
    if x.u is not None:
        u = jnp.where(_column(xp.isnan(t_u), x.u), 0, jnp.asarray(x.u, float))
        inputs = jnp.concatenate([u[:1], u[:-1]]) if order is None else u[held]
        if hold == "linear":
            following = xp.minimum(held + 1, len(t_u) - 1)
            gap = t_u[following] - t_u[held]
            rise = (u if order is None else u[following]) - inputs

            def share(time: Any) -> Any:
                return _column(xp.where(gap > 0, time, 0) / xp.where(gap > 0, gap, 1), u)

            inputs, changes = inputs + share(starts - t_u[held]) * rise, share(lengths) * rise
        sampled = u if x.t_u is None else (inputs if changes is None else inputs + changes)[samples]
    amounts = x.doses and x.doses.amounts
    return Timeline(starts, lengths, inputs, changes, doses, amounts, Samples(t, sampled, samples))


def has_traced_times(x: Experiment, t0: Any) -> bool:
    """Whether any time belongs to a transform, so that the host cannot see it."""
    return xla.is_traced(x.t, x.t_u, x.t0, x.doses and x.doses.times, x.route, t0)


def is_plain(x: Experiment) -> bool:
    """Whether the samples are the only events, and in order."""
    return x.t_u is None and x.doses is None and (x.in_order or x.u is not None)


def events_of(x: Experiment) -> list[Any]:
    """The times of all events. At equal times the input changes first and the sample comes last."""
    doses = [] if x.doses is None else [x.doses.times] * 2  # to reach it, and to give it
    return [*([] if x.t_u is None else [x.t_u]), *doses, x.t]


def route_of(events: Any, xp: Any) -> tuple[Any, Any]:
    """The event at each place in time, and the place of each event. Ties keep their order."""
    events = xp.where(xp.isnan(events), np.inf, events)
    if xp is np or len(events) > _MOST_COMPARED:
        order = xp.argsort(events, stable=True)
        return order, xp.argsort(order)
    index = xp.arange(len(events))
    tied = (events == events[:, None]) & (index < index[:, None])
    rank = xp.sum((events < events[:, None]) | tied, axis=1)
    return xp.argmax(rank == index[:, None], axis=1), rank


def start_of(x: Experiment, t0: Any, xp: Any) -> tuple[Any, Any]:
    """The time of the initial state, and whether it can be known."""
    given = x.t0 if x.t0 is not None else 0.0 if is_date(t0) else t0
    if given is not None:
        return xp.asarray(given, float), True
    if x.u is not None:
        return (x.t if x.t_u is None else x.t_u)[..., 0], True
    first = xp.where(xp.isnan(x.t), np.inf, x.t).min(axis=-1)
    return xp.zeros(()), first == 0


def rises(t: Any, xp: Any = np) -> Any:
    """For each time but the first, whether it is in order. Missing ones belong at the end."""
    return (t[..., 1:] >= t[..., :-1]) | xp.isnan(t[..., 1:])


def _times(t: Any, xp: Any) -> Any:
    if t is None:
        return None
    t = xp.asarray(t, float)
    return xp.where(is_coarse(t), np.nan, t) if t.dtype == np.float32 else t


def _column(vector: Any, like: Any) -> Any:
    return vector.reshape(-1, *[1] * (like.ndim - 1))
