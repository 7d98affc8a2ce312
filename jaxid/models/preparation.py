"""What the host does with an experiment: convert it, check it, and put its events in order."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_array, as_float, first_index
from jaxid.base.tree import is_within
from jaxid.models.clock import in_seconds, read_stamps
from jaxid.models.experiment import Doses, Experiment, as_experiment
from jaxid.models.timeline import (
    events_of,
    has_traced_times,
    is_plain,
    rises,
    route_of,
    start_of,
)

_PATHS = {"x.t": "t", "x[0]": "t", "x.u": "u", "x[1]": "u", "x.t_u": "t_u"}


def prepare(x: Any, t0: Any, batched: Sequence[str] = ()) -> Experiment:
    """`x` as an experiment of checked float64 arrays, for a model whose own start is `t0`."""
    x = as_experiment(x)
    if x.doses is not None:
        x = x.updated(doses=x.doses._replace(amounts=_numbers(x.doses.amounts, "doses")))
    if has_traced_times(x, t0):
        return x.updated(u=_numbers(x.u, "u"))
    x = _in_seconds(x, t0)
    own = {name for given in batched for path, name in _PATHS.items() if is_within(path, given)}
    t, u, t_u = _vector(x.t, "t", "t" in own), _numbers(x.u, "u"), x.t_u
    if t_u is not None:
        t_u = _vector(t_u, "t_u", "t_u" in own)
        t_u = None if not batched and np.array_equal(t, t_u) else t_u
    if u is not None:
        times = t if t_u is None else t_u
        if u.shape["u" in own :][:1] != times.shape[-1:]:
            raise ValueError(
                f"u needs a row for each of the {times.shape[-1]} times in "
                f"{'t' if t_u is None else 't_u'}, but has shape {u.shape}."
            )
        if not batched and not (timed := ~np.isnan(times)).all():
            t_u, u = times[timed], u[timed]
        _check_input(t if t_u is None else t_u, u, "u" in own)
    constants, in_order = _constants(x.constants), bool(rises(t).all())
    x = x.updated(t=t, u=u, t_u=t_u, constants=constants, route=None, in_order=in_order)
    _check_start(x, t0)
    return x if "x" in batched else _with_route(x)


def aligned(xs: Sequence[Experiment]) -> list[Experiment]:
    """Prepared experiments, padded with missing times to the same shapes where that is possible."""
    sizes, in_order = np.max([_sizes(x) for x in xs], axis=0), all(x.in_order for x in xs)
    return [_padded(x.updated(in_order=in_order), sizes) for x in xs]


def rounded_up(x: Experiment) -> Experiment:
    """A prepared experiment, padded with missing times to one of few shapes."""

    def rounded(size: int, least: int) -> int:
        unit = max(least, 2 ** (size.bit_length() - 3))
        return -(-size // unit) * unit

    return _padded(x, map(rounded, _sizes(x), (32, 32, 8)))


def _sizes(x: Experiment) -> tuple[int, int, int]:
    """How many samples, times of the input, and doses."""
    return (
        len(x.t),
        0 if x.t_u is None else len(x.t_u),
        0 if x.doses is None else len(x.doses.times),
    )


def _padded(x: Experiment, sizes: Iterable[int]) -> Experiment:
    samples, inputs, doses = map(operator.sub, sizes, _sizes(x))
    x = x.updated(
        t=_pad(x.t, samples, np.nan),
        u=_pad(x.u, samples if x.t_u is None else inputs, None),
        t_u=_pad(x.t_u, inputs, np.nan),
        doses=x.doses and Doses(_pad(x.doses.times, doses, None), _pad(x.doses.amounts, doses, 0)),
        paired=False,
    )
    return _with_route(x)


def _pad(array: Any, more: int, value: float | None) -> Any:
    """An array, or each in a dict, with `more` rows: of `value`, or else copies of its last."""
    if isinstance(array, dict):
        return {name: _pad(part, more, value) for name, part in array.items()}
    if array is None or not array.ndim:
        return array
    filler = np.full((more, *array.shape[1:]), array[-1] if value is None else value)
    return np.concatenate([array, filler])


def _with_route(x: Experiment) -> Experiment:
    if is_plain(x) or any(times.ndim > 1 for times in events_of(x)):
        return x
    return x.updated(route=route_of(np.concatenate(events_of(x)), np))


def _numbers(value: Any, name: str) -> Any:
    """An array of floats, or a dict of them. What is traced stays as it is."""
    if value is None or isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, Mapping):
        return {key: _numbers(entry, name) for key, entry in value.items()}
    return jnp.asarray(value) if xla.is_traced(value) else as_float(as_array(value, name))


def _constants(constants: Any) -> Any:
    def read(name: str, value: Any) -> Any:
        plain = isinstance(value, bool | str) or callable(value) or xla.is_traced(value)
        return value if plain else _numbers(value, f"The constant {name!r}")

    return constants and {name: read(name, value) for name, value in constants.items()}


def _in_seconds(x: Experiment, t0: Any) -> Experiment:
    """Dates as seconds from the start, and durations as seconds."""
    given = {"t": x.t, "t_u": x.t_u, "t0": x.t0, "doses": x.doses and x.doses.times}
    times = {name: read_stamps(value, name) for name, value in given.items() if value is not None}
    dated = [a.dtype.kind == "M" for a in times.values()]
    origin: Any = None
    if any(dated):
        origin = times.get("t0", None if t0 is None else read_stamps(t0, "t0"))
        if origin is None and x.u is None:
            raise ValueError("t holds dates, so give t0, the date of the initial state.")
        origin = times.get("t_u", times["t"])[..., 0] if origin is None else origin
        if not all(dated) or origin.dtype.kind != "M":
            raise TypeError(
                "If one of t, t_u, t0 and the times of the doses is a date, all must be."
            )
    for name, array in times.items():
        if origin is not None:
            array = array - (origin if name == "t0" or not origin.ndim else origin[:, None])
        times[name] = in_seconds(array, name)
    doses = x.doses and x.doses._replace(times=times.pop("doses"))
    return x.updated(doses=doses, **times)


def _vector(t: np.ndarray, name: str, batched: bool) -> np.ndarray:
    if t.shape[batched:] == () or t.shape[batched + 1 :] == (1,):
        t = t.reshape(*t.shape[:batched], -1)
    if t.ndim != 1 + batched or t.size == 0:
        hint = " With an input, x is the tuple (t, u)." * (name == "t" and t.size > 0)
        raise ValueError(f"{name} must be a vector of times, but has shape {t.shape}.{hint}")
    if np.isinf(t).any():
        raise ValueError(f"{name} is infinite at {first_index(np.isinf(t))}.")
    return t


def _check_input(times: np.ndarray, u: Any, batched: bool) -> None:
    if not (rising := rises(times)).all():
        raise ValueError(
            f"The input's times must rise, but fall after position {first_index(~rising)}. "
            "Sort the rows by time, or fit separate runs with fit_joint."
        )
    if not batched and times.ndim == 1 and not xla.is_traced(u) and not np.isfinite(u).all():
        raise ValueError(
            f"u is not finite at {first_index(~np.isfinite(u))}. The input must be known "
            "throughout: fill the gap, or leave the row out and give the input's times as t_u."
        )


def _check_start(x: Experiment, t0: Any) -> None:
    start, known = start_of(x, t0, np)
    if not np.asarray(known).all():
        raise ValueError(
            f"The first time is {np.nanmin(x.t):g}, not 0, so the time of the initial state is "
            "unclear. Give t0, to `ode` or to the Experiment: t0=0 if that is when the run began."
        )
    start = np.asarray(start)[..., None]
    if not np.isfinite(start).all():
        raise ValueError("t0 must be finite.")
    if (x.t < start).any():
        raise ValueError(
            f"t has a sample before t0 or the input's start, at {first_index(x.t < start)}."
        )
    if x.doses is not None and not np.all(x.doses.times >= start):
        raise ValueError("The time of a dose is missing, or before t0.")
    if x.u is not None and np.any((x.t if x.t_u is None else x.t_u)[..., :1] > start):
        raise ValueError("The input is not known at t0. Give it a first row there, with t_u.")
