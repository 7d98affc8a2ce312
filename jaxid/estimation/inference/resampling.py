"""Refitting to new or partial copies of the data, as batches: the bootstrap, cross-validation."""

from collections.abc import Iterator

import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import MOST_OUTPUTS
from jaxid.base.options import read_count
from jaxid.criteria.orthogonal import Orthogonal
from jaxid.criteria.robust import Resistant
from jaxid.estimation import prediction, staging
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.task import Task
from jaxid.solvers.status import Status


def bootstrap(task: Task, found: Estimates, draws: int, seed: int) -> np.ndarray:
    """The free values of each refit that converged, to data drawn around the fitted model."""
    draws = read_count(draws, "draws", 2)
    task, rng = task.continued(found.values), np.random.default_rng(seed)
    centre, y = prediction.predict(task, found.values, None), task.data()
    rows = []
    for part in task.chunks(draws):
        drawn = np.where(np.isnan(y), np.nan, _draw(task, found, centre, len(part), rng))
        with xla.precision(task.dtype):
            refits = staging.estimate(task.repeated(len(part), y=drawn), keep_cov=False).found
        rows.append(refits.values[refits.status == Status.CONVERGED.value])
    return np.vstack(rows)[:, task.layout.free]


def held_out_residuals(task: Task, found: Estimates, folds: int, seed: int) -> np.ndarray:
    """Each sample's residual from a fit to the other folds. Rows are dealt out at random."""
    y, task = task.data(), task.continued(found.values)
    folds = read_count(folds, "folds", 2)
    fold = np.random.default_rng(seed).permutation(len(y)) % folds
    residuals = np.full_like(y, np.nan)
    for part in task.chunks(min(folds, len(y))):
        hidden = np.equal.outer(part, fold).reshape(len(part), len(y), *[1] * (y.ndim - 1))
        partial = task.repeated(len(part), y=np.where(hidden, np.nan, y))
        with xla.precision(task.dtype):
            values = staging.estimate(partial, keep_cov=False).found.values
        errors = np.where(hidden, y - prediction.predict(partial, values, None), 0).sum(axis=0)
        residuals = np.where(hidden.any(axis=0), errors, residuals)
    return residuals


def deviations(task: Task, found: Estimates, centre: np.ndarray) -> np.ndarray:
    """The deviation of each sample's noise around the prediction `centre`."""
    if task.criterion.results == 2:
        return np.sqrt(prediction.own_variance(task, found.values))
    variance = task.noise.variance(task.shape) * task.criterion.noise_variance(found, centre)
    return np.broadcast_to(np.sqrt(variance), centre.shape)


def _draw(
    task: Task, found: Estimates, centre: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Data sets from the stated distribution, or else with the residuals drawn again."""
    if isinstance(task.criterion, Orthogonal):
        raise ValueError("The bootstrap cannot draw a new x. Use confint(method='profile').")
    if (drawn := task.criterion.draw(rng, centre, count)) is not None:
        return drawn
    shape = (count, *centre.shape)
    if task.noise.known and task.absolute:
        noise = next(parts := _gaussian(task, shape, rng))
        return centre + (noise + 1j * next(parts) if np.iscomplexobj(centre) else noise)
    spread = deviations(task, found, centre)
    spread = np.where(np.isfinite(spread), spread, np.nan)
    standard = (task.data() - centre) / np.where(spread == 0, 1, spread)
    pool = standard[np.isfinite(standard)]
    if centre.ndim == 2 and centre.shape[1] <= MOST_OUTPUTS:
        whole = standard[np.isfinite(standard).all(axis=1)]
        pool, shape = (whole, shape[:2]) if 2 * whole.size >= pool.size else (pool, shape)
    if not isinstance(task.criterion, Resistant):
        pool = pool - pool.mean(axis=0)
    pool = pool * np.sqrt(found.nobs / max(found.nobs - found.rank, 1))  # the fit shrank them
    return centre + spread * pool[rng.integers(len(pool), size=shape)]


def _gaussian(task: Task, shape: tuple[int, ...], rng: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        noise = rng.standard_normal(shape)
        if task.noise.correlated:
            root = np.linalg.cholesky(task.noise.array)
            yield (noise.reshape(-1, len(root)) @ root.T).reshape(shape)
        else:
            yield noise * np.where(np.isfinite(task.noise.array), task.noise.array, 0)
