"""Whether a log was taken in closed loop."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxid.models.tracks import bridged
from jaxid.regression.regressors import lagged
from jaxid.sysid.regression import gram, solved

if TYPE_CHECKING:
    from jaxid.sysid.study import Study

_LAGS = 6  # of each output. Each input has four times as many
_JUMP = 7  # times the median change
_SWITCHES = 12  # the fewest that can show a relay
_CHANCE = 1e-5  # of finding feedback where there is none


def has_feedback(study: "Study") -> bool:
    """Whether past outputs help to predict an input, beyond its own past: Granger's test.

    Where the model has no feedthrough, the present output can only help through feedback too.
    An output also remembers the input's distant past, which foretells a designed input. So one that
    is mostly held, has two levels, or repeats exactly is taken to be free, unless it is a relay's.
    """
    lags = min(_LAGS, study.count // (20 * (study.outputs + 4 * study.inputs)))
    inputs = np.concatenate([record.u for record in study.records]).T
    varied = [j for j, u in enumerate(inputs) if not _is_switched(u)]
    longest = max(study.records, key=lambda record: len(record.y))
    if any(_is_relay(u, y) and not _repeats(u) for u in longest.u.T for y in longest.y.T):
        return True
    if not (lags and varied):
        return False
    # The floors discount the surprises of a smooth input, which a plant sees between samples too.
    inner = _inner(study, lags, calm=False)
    chances = _chances(inner, study, lags * study.outputs, study.outputs, 1e-6)
    if not study.direct:  # steps of a setpoint would drown what the present output explains
        inner = _inner(study, lags, calm=True)
        # A noisy measurement of a free input gains a little from the output too, but only a little.
        count = len(inner) - study.inputs
        before, after = (_left(inner, n, study.inputs) for n in (count - study.outputs, count))
        present = _chances(inner, study, study.outputs, 0, 1e-3)
        chances = np.where(after < 0.9 * before, np.minimum(chances, present), chances)
    return any(chances[j] < _CHANCE and not _repeats(longest.u[:, j]) for j in varied)


def _inner(study: "Study", lags: int, calm: bool) -> np.ndarray:
    """The inner products of a constant, past inputs, past outputs, the outputs and the inputs.

    Samples with a lost input are left out, and if `calm` so are those at which an input jumps.
    """
    tables = []
    for record, sketch in zip(study.records, study.sketches, strict=True):
        y, kept = sketch.y, np.ones(len(record.y), bool)
        if not record.complete:  # interpolation would let a lost output see the future
            y = np.nan_to_num(bridged(np.where(np.isnan(record.y), np.nan, y.T), "zero").T)
        if record.doubt is not None:
            kept &= ~record.doubt.any(1)
        if calm:
            changes = np.abs(np.diff(sketch.u))
            kept[1:] &= np.all(changes <= _JUMP * np.median(changes, 1, keepdims=True), axis=0)
        table = [np.ones((1, len(kept))), *[lagged(u, 1, 4 * lags) for u in sketch.u]]
        table += [*[lagged(row, 1, lags) for row in y], y, sketch.u]
        rows = study.rows(4 * lags)
        tables.append([part[:, rows][:, kept[rows]] for part in table])
    return gram(tables)


def _chances(inner: np.ndarray, study: "Study", tested: int, unused: int, floor: float) -> Any:
    """For each input, the chance that the `tested` regressors before the `unused` help so much."""
    from scipy.special import fdtrc

    count, inputs = len(inner) - study.inputs - unused, study.inputs
    before, after = _left(inner, count - tested, inputs), _left(inner, count, inputs)
    dof, size = max(inner[0, 0] - count, 1), inner.diagonal()[-inputs:] + 1e-300
    return fdtrc(tested, dof, (before - after).clip(0) / tested / (after + floor * size) * dof)


def _left(inner: np.ndarray, count: int, targets: int) -> np.ndarray:
    """The sum of squares of each target that a regression on the first `count` signals leaves."""
    kept = np.r_[:count, -targets:0]
    inner = inner[np.ix_(kept, kept)]
    explained = np.sum(solved(inner, targets) * inner[:-targets, -targets:], axis=0)
    return (inner.diagonal()[-targets:] - explained).clip(0)


def _is_switched(u: np.ndarray) -> bool:
    return bool(np.mean(u[1:] != u[:-1]) < 0.25 or np.all((u == u.min()) | (u == u.max())))


def _is_relay(u: np.ndarray, y: np.ndarray) -> bool:
    """Whether `u` leaves each of two levels just as `y`, or its last value, passes a limit."""
    high = u == u.max()
    switches = high[1:] != high[:-1]
    if np.count_nonzero(switches) < _SWITCHES or not np.all(high | (u == u.min())):
        return False

    def is_parted(seen: np.ndarray, level: np.ndarray) -> bool:
        leaves, stays = seen[level & switches], seen[level & ~switches]
        return len(stays) > 0 and (leaves.min() > stays.max() or leaves.max() < stays.min())

    return any(
        is_parted(seen, high[:-1]) and is_parted(seen, ~high[:-1]) for seen in (y[1:], y[:-1])
    )


def _repeats(u: np.ndarray) -> bool:
    periods = np.flatnonzero(np.abs(u[1 : 3 * len(u) // 4] - u[0]) <= 1e-6 * np.ptp(u)) + 1
    return any(np.abs(u[k:] - u[:-k]).max() <= 1e-6 * np.ptp(u) for k in periods[:100])
