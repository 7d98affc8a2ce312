"""Simulation and prediction with a known model, on the host."""

from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.base.calling import precise
from jaxid.models import predictor
from jaxid.models.predictor import Track
from jaxid.models.realisation import Realisation, balance
from jaxid.models.tracks import Gridded, shared_length

MOST_GROWTH = 5.0  # a predictor's mode may grow by e to this power in a record, and count as stable


def response(system: Realisation, u: np.ndarray, e: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The output for the input `u` and the innovations `e`, from rest at the input `before`."""
    (count, outputs), inputs = e.shape, u.shape[1]
    driven = Realisation(
        system.A,
        np.hstack([system.B, system.K]),
        system.C,
        np.hstack([system.D, np.eye(outputs)]),
        np.zeros_like(system.K),
        np.r_[system.sources, inputs : inputs + outputs].astype(int),
        np.r_[system.lags, np.zeros(outputs)],
    )
    level, zero = np.r_[before, np.zeros(outputs)], np.zeros(outputs)
    record = Gridded(0 * e, np.hstack([u, e]), None, np.arange(count), level, True, True)
    track = record.track((zero, 0 * level), 0, shared_length(count), (False,) * 3, zero + 1, False)
    start = np.r_[balance(system, before), zero]
    return -_run(_floating(driven), track, start).errors[:count]


def forecast(
    system: Realisation,
    record: Gridded,
    levels: tuple[np.ndarray, np.ndarray],
    variances: np.ndarray,
    horizon: int | None,
    floats: bool,
    skip: int,
) -> np.ndarray:
    """Predict each row from the outputs `horizon` rows earlier, or with None from none of them.

    The rows before `skip` are NaN. If the output `floats`, its offset is estimated.
    """
    count, (n, outputs) = len(record.y) - skip, system.K.shape
    if horizon is None:
        system, record = system._replace(K=np.zeros_like(system.K)), record._replace(doubt=None)
    filtered = record.doubt is not None or (system.K.any() and not record.complete)
    unstable = horizon is not None and growth(system.A - system.K @ system.C, count) > MOST_GROWTH
    free = not record.at_rest, floats, False
    track = record.track(levels, skip, len(record.y), free, variances, filtered, unstable)
    state = balance(system, record.before - levels[1]) if record.at_rest else np.zeros(n)
    found = settled(system, track, state)[1]
    predicted = track.y[:count] - found.errors[:count] + levels[0]
    if horizon is not None and horizon > 1:
        predicted -= _recent(system, found.corrections[:count], min(horizon, count) - 1)
    return np.vstack([np.full((skip, outputs), np.nan), predicted])


def settled(system: Realisation, track: Track, state: Any = 0.0) -> tuple[Any, predictor.Pass]:
    """The best start of a track, and the run from it, which may go on beyond the track's end."""
    more = ((0, shared_length(len(track.y)) - len(track.y)), (0, 0))
    long = {name: getattr(track, name) for name in ("y", "seen", "u", "doubt")}
    track = track._replace(**{k: np.pad(v, more) for k, v in long.items() if v is not None})
    given = np.zeros(sum(system.K.shape) + track.u.shape[1])
    given[: len(system.A)] = state
    return _settle(_floating(system), track, given)


def growth(matrix: np.ndarray, steps: int) -> float:
    """The logarithm of the factor by which the least stable mode grows in so many steps."""
    return steps * np.log(np.abs(np.linalg.eigvals(matrix)).max(initial=1e-300))


def _settled(system: Realisation, track: Track, given: Any) -> tuple[Any, predictor.Pass]:
    start = predictor.settle(system, track, True, given).start
    return start, predictor.run(system, track, start)


def _recent(system: Realisation, corrections: Any, steps: int) -> np.ndarray:
    """What the corrections of the last `steps` samples add to each prediction."""
    from scipy.signal import convolve

    effects = [np.zeros_like(system.C), system.C]
    for _ in range(steps - 1):
        effects.append(effects[-1] @ system.A)
    total = np.zeros((len(corrections), len(system.C)))
    for i, k in np.ndindex(system.C.shape):
        total[:, i] += convolve(corrections[:, k], np.array(effects)[:, i, k])[: len(total)]
    return total


def _floating(system: Realisation) -> Realisation:
    """With lags of one dtype, so that discrete and continuous models share compiled code."""
    return system._replace(lags=np.asarray(system.lags, float))


_run, _settle = (precise(function, xla.compiled) for function in (predictor.run, _settled))
