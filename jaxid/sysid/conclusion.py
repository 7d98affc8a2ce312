"""From the solver's result to honest errors, and to a model that can be used."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxid.criteria.squares import Ridge
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.result import Fit
from jaxid.models import running
from jaxid.models.linear import LinearModel
from jaxid.models.predictor import Track
from jaxid.models.realisation import balance
from jaxid.models.responses import NUDGE
from jaxid.sysid import regression
from jaxid.sysid.regression import ONE
from jaxid.sysid.study import Study
from jaxid.uncertainty import covariance

if TYPE_CHECKING:
    from jaxid.sysid.objective import Predictor, Signals


def amended(model: "Predictor", fit: Fit) -> Fit:
    """`fit` with its initial states and offsets counted, and with errors that allow for colour."""
    task, found = fit._task, fit._found
    if task.members is not None:
        return Fit(task, stacked([amended(model, member)._found for member in fit]))
    if not fit.status.started:
        return fit
    x, structure = task.x.build(), model.structure
    is_penalised = task.prior or isinstance(task.criterion, Ridge)
    if model.cov and found.cov is not None and not (structure.estimates_noise or is_penalised):
        found = _coloured(model, fit, x)
    if x.tracks.doubt is not None or model.unstable:
        found = _unscaled(model, fit.params, found, x, task.absolute)
    sizes = np.array([structure.states, x.y_levels.shape[1], x.u_levels.shape[1]])
    skipped = np.count_nonzero(~np.isnan(task.y[x.place < 0]))
    rank = found.rank + np.sum(x.tracks.free * sizes) + skipped
    before = found.level(task.absolute)
    found = found._replace(rank=np.minimum(rank, found.nobs - 1))
    if found.cov is not None:
        variance = covariance.rescaled(found.cov.diagonal(), found.level(task.absolute))
    else:
        variance = found.errors**2 * (found.level(task.absolute) / before if before else 1)
    return Fit(task, found._replace(errors=np.sqrt(variance), cov=found.cov if model.cov else None))


def stacked(members: list[Estimates]) -> Estimates:
    """The estimates of a batch with these members."""
    fields = zip(*[member[:-1] for member in members], strict=True)
    arrays = [None if any(a is None for a in field) else np.array(field) for field in fields]
    factors = {i: member.factor for i, member in enumerate(members) if member.factor is not None}
    return Estimates._make([*arrays, factors])


def estimated(model: "Predictor", fit: Fit) -> LinearModel | None:
    """The system that `fit` found, with its operating point, its noise and its uncertainty."""
    if np.isnan(fit._found.values).any():
        return None
    task, found = fit._task, fit._found
    x, system = task.x.build(), model.structure.system(fit.params, model.dt)
    offset, u0 = _levels(model, system, x) if model.offset else (system.offset, system.u0)
    neighbours = tuple(
        model.structure.system(task.layout.build(found.values + NUDGE * shift), model.dt)
        for shift in task.layout.spread(_root(fit))
    )
    return system._with(
        offset=offset,
        u0=u0,
        noise_cov=_noise_cov(model, fit, x),
        interval=model.dt,
        neighbours=neighbours,
        _as_matrix=not model.flat,
    )._with(**x.extras or {})


def leaves_white(fit: Fit) -> bool:
    """Whether the errors in each output pass as white."""
    errors = _errors(fit._task.model, fit.params, fit._task.x.build())
    return all(map(regression.is_white, errors.T))


def require_like(model: "Predictor", study: Study) -> None:
    """Raise unless new records have the interval of the fitted ones."""
    if abs(study.dt / model.dt - 1) > 0.01:
        raise ValueError(
            f"The fit has dt = {model.dt:.6g}, but the data have {study.dt:.6g}. "
            "A continuous fit.model can simulate at any interval."
        )


def _each_track(model: "Predictor", x: "Signals") -> list[Track]:
    tracks = x.tracks
    if model.unstable and tracks.doubt is None:
        tracks = tracks._replace(doubt=0 * tracks.u, vague=tracks.variances.max(1))
    return [jax.tree.map(lambda a, i=i: a[i], tracks) for i in range(len(x.y_levels))]


def _levels(model: "Predictor", found: LinearModel, x: "Signals") -> tuple[Any, Any]:
    """The output's offset and the input's level that belongs to it, over all the records."""
    system, tracks = found.realise(model.dt, model.hold), _each_track(model, x)
    n, outputs = system.K.shape
    # A noise model with a slow pole leaves the offset vague. The simulation error does not.
    plant = found._muted().realise(model.dt, model.hold)
    if found.inputs and running.growth(plant.A, x.span) < -running.MOST_GROWTH:
        system, n = plant._replace(K=0 * plant.K), len(plant.A)
        tracks = [track._replace(doubt=None) for track in tracks]
    # Rows that read the input from before a record in motion say nothing reliable of its level.
    rows, lag = np.arange(len(tracks[0].y))[:, None], min(model.structure.lag, x.span // 2)
    tracks = [t._replace(seen=t.seen * ((t.first + rows > lag) | ~t.free[0])) for t in tracks]
    starts = np.array([running.settled(system, track)[0] for track in tracks])
    y, u = x.y_levels + starts[:, n : n + outputs], x.u_levels + starts[:, n + outputs :]
    shares = x.tracks.seen.sum(1) + 1e-300
    if not np.isfinite(found._gains).all():  # an integrator rests at one input, and at any output
        first = x.measured[0] if x.tracks.free[0, 0] else y[0]
        return first, np.average(u, axis=0, weights=shares.sum(1))
    return np.average(y + (x.u0 - u) @ found._gains.T, axis=0, weights=shares), x.u0


def _root(fit: Fit) -> np.ndarray:
    """Rows whose outer products sum to the covariance of whatever the data determine."""
    found = fit._found
    if found.cov is None or not np.isfinite(level := found.level(fit._task.absolute)):
        return np.zeros((0, len(fit.names)))
    if found.factor is not None:
        return covariance.decompose(found.factor).root * np.sqrt(level)
    scale = np.sqrt(found.cov.diagonal()) + 1e-300
    variances, axes = np.linalg.eigh(found.cov / scale / scale[:, None])
    return (axes * np.sqrt(variances.clip(0) * level)).T * scale


def _noise_cov(model: "Predictor", fit: Fit, x: "Signals") -> np.ndarray:
    deviations = np.atleast_1d(fit.noise)
    if len(deviations) == 1:
        return deviations[None] ** 2
    errors = _errors(model, fit.params, x)
    errors *= deviations / (np.linalg.norm(errors, axis=0) + 1e-300)
    return errors.T @ errors


def _unscaled(
    model: "Predictor", p: Any, found: Estimates, x: "Signals", absolute: bool
) -> Estimates:
    """The noise level without the factor that made a filter's sum of squares a likelihood."""
    system = model.realise(p)
    spread = sum(running.settled(system, track)[1].spread.sum() for track in _each_track(model, x))
    factor = np.exp(spread / x.tracks.seen.sum())
    if np.size(found.noise):
        return found._replace(noise=found.noise / factor)
    return found._replace(
        dispersion=found.dispersion / factor,
        cov=found.cov if absolute or found.cov is None else found.cov * factor,
        factor=found.factor if absolute or found.factor is None else found.factor / factor**0.5,
    )


def _errors(model: "Predictor", p: Any, x: "Signals") -> np.ndarray:
    """Each sample's prediction error, or 0, by compiled code that models of one size share."""
    rows, seen = [], x.tracks.seen
    for track in _each_track(model, x):
        own: Any = model.structure.regression_errors(p, track)
        if own is None:
            system = model.realise(p)
            state = balance(system, track.u[0]) * ~track.free[0]
            own = running.settled(system, track, state)[1].white[: len(track.y)]
        rows.append(own)
    errors = np.where(seen > 0, rows, 0).reshape(-1, seen.shape[-1])[x.place]
    return np.where(x.place[:, None] < 0, 0, errors * model.structure.error_gain)


def _coloured(model: "Predictor", fit: Fit, x: "Signals") -> Estimates:
    """The sandwich covariance, if the errors of a model with no noise model are not white."""
    layout, found = fit._task.layout, fit._found
    errors = _errors(model, fit.params, x)
    filters = [_colour(series) for series in errors.T]
    is_exact = np.abs(errors).max() <= 1e-10 * np.abs(x.measured).max()
    if is_exact or all(len(polynomial) == 1 for polynomial, _ in filters):
        return found
    # Each step changes the errors by a small part of the noise, whatever the parameter's unit.
    if found.factor is None:
        effects = np.sqrt(np.abs(np.linalg.inv(found.cov).diagonal()))
    else:
        effects = np.linalg.norm(found.factor[: len(fit.names)], axis=0)
    steps = NUDGE * np.sqrt(found.level(False)) / np.where(effects > 0, effects, np.inf) + 1e-300
    columns = np.array(
        [
            (_errors(model, layout.build(found.values + shift), x) - errors) / step
            for shift, step in zip(layout.spread(np.diag(steps)), steps, strict=True)
        ]
    )
    columns = columns / np.sqrt(found.noise) if np.size(found.noise) else columns
    # The gradient is J'v with v = e / A. Filtering J backward turns that into a sum over white e.
    spread = [
        gain * regression.through(ONE, polynomial, columns[:, ::-1, i])
        for i, (polynomial, gain) in enumerate(filters)
    ]
    meat = np.linalg.qr(np.hstack(spread).T)[1]
    if found.factor is not None:
        return found._replace(factor=np.vstack([found.factor[: len(steps)], meat])).resolved(False)
    return found._replace(cov=found.cov @ meat.T @ meat @ found.cov)


def _colour(series: np.ndarray) -> tuple[np.ndarray, float]:
    """The autoregression that whitens a series, if it needs one, and the share of its size left."""
    if regression.is_white(series):
        return ONE, 1.0
    polynomial, variance = regression.whitener([series])
    return polynomial, np.sqrt(variance / np.mean(series**2))
