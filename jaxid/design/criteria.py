"""The criteria of a design: D, A, E and c, at one guess or averaged over a prior."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxid.base.arrays import as_array, as_float
from jaxid.base.options import read_choice
from jaxid.base.parameters import abridge
from jaxid.criteria.prior import read_prior
from jaxid.structure.information import analysed, undetermined
from jaxid.structure.subject import Subject

_ORDERS = {"D": 0.0, "A": 1.0, "E": np.inf, "c": 1.0}
_SHORTEST = 1e-4  # of the longest axis. A shorter one could be given up for the price of the ridge
_RIDGE = 1e-10  # of a reference design's information, so that singular designs can be compared


class Optimality(NamedTuple):
    """The logarithm of a power mean of the variances along the axes of the error ellipsoid.

    Information matrices are taken in coordinates in which that of a reference design is the
    identity. That keeps them well conditioned, whatever the units. The last axes of every array are
    the guess and the matrix; the loss is the mean over the guesses.
    """

    order: float  # 0 is the geometric mean, and infinity the largest
    basis: np.ndarray  # takes sensitivities to those coordinates
    targets: np.ndarray  # the axes there along which the variance counts

    def loss(self, information: np.ndarray) -> np.ndarray:
        """The loss of each of a stack of designs."""
        information = _ridged(information)
        if self.order == 0:
            return -np.linalg.slogdet(information)[1].mean(-1) / information.shape[-1]
        cov = self.targets @ np.linalg.inv(information) @ self.targets.mT
        if self.order == 1:
            return np.log(np.linalg.trace(cov)).mean(-1)
        variances = np.linalg.eigvalsh(cov).clip(0)
        largest = variances[..., -1:]
        spread = np.log(np.sum((variances / largest) ** self.order, -1)) / self.order
        return (np.log(largest[..., 0]) + spread).mean(-1)

    def gain(self, information: np.ndarray) -> np.ndarray:
        """Minus the derivative of one design's loss by each guess's information."""
        inverse = np.linalg.inv(_ridged(information))
        if self.order == 0:
            return inverse / inverse.shape[-1] / len(inverse)
        half = self.targets @ inverse
        variances, axes = np.linalg.eigh(half @ self.targets.mT)
        ratios = variances.clip(0) / variances[:, -1:]
        shares = ratios ** (self.order - 1) / np.sum(ratios**self.order, -1, keepdims=True)
        half = axes.mT @ half
        return half.mT @ ((shares / variances[:, -1:])[..., None] * half) / len(inverse)

    def smoothed(self) -> list["Optimality"]:
        """Differentiable criteria that tend to this one, to be minimised in turn."""
        orders = [4.0, 32.0, 256.0, 4096.0] if self.order == np.inf else [self.order]
        return [self._replace(order=order) for order in orders]


def read_criterion(
    name: str, c: Any, subject: Subject, guesses: np.ndarray, reference: np.ndarray, what: str
) -> Optimality:
    """The criterion, given for each guess the sensitivities of a design that tries everything."""
    read_choice(name, "criterion", _ORDERS)
    if (name == "c") != (c is not None):
        raise ValueError("Give c, the quantity to estimate, with criterion='c' and only with it.")
    names, bases, targets = subject.layout.names, [], []
    for values, rows in zip(guesses, reference, strict=True):
        parts = analysed(rows)
        wanted = np.eye(len(names)) if c is None else _gradient(c, subject, values)[None]
        if np.isinf(parts.variance(wanted.T)).any():
            raise ValueError(
                f"No choice of {what} determines {abridge(undetermined(parts, names))}. "
                "See jaxid.identifiability for what to name in `fixed`."
            )
        bases.append(parts.root.T)
        _, lengths, axes = np.linalg.svd(wanted @ parts.root.T, full_matrices=False)
        targets.append(np.maximum(lengths, _SHORTEST * lengths[0])[:, None] * axes)
    return Optimality(_ORDERS[name], np.stack(bases), np.stack(targets))


def read_guesses(prior: Any, subject: Subject, draws: int, seed: int) -> np.ndarray:
    """The parameter values to average over, one set a row."""
    layout = subject.layout
    if isinstance(prior, list):
        rows = [_by_name(guess, subject) for guess in prior]
        if not rows or any(set(row) != set(layout.all_names) for row in rows):
            raise ValueError("A list given as prior must hold sets of parameters like p.")
        return np.array([[row[name] for name in layout.all_names] for row in rows])
    if (gaussian := read_prior(prior, layout)) is None:
        return subject.values[None]
    if gaussian.density is not None:
        raise TypeError("A log-density cannot be sampled. Give prior as a list of draws from it.")
    from scipy.stats import norm, qmc

    where = np.flatnonzero(np.diagonal(gaussian.root))
    normal = norm.ppf(qmc.LatinHypercube(len(where), scramble=False, seed=seed).random(draws))
    shifts = np.linalg.solve(gaussian.root[np.ix_(where, where)], normal.T).T
    guesses, mean = np.tile(subject.values, (draws, 1)), gaussian.mean[where]
    guesses[:, where] = mean + shifts
    logged = np.isin(where, layout.free[np.array(layout.space.log)])
    if np.any(mean[logged] <= 0):
        raise ValueError("The mean of a prior must be positive for a parameter that is in log.")
    guesses[:, where[logged]] = mean[logged] * np.exp(shifts[:, logged] / mean[logged])
    return guesses


def _by_name(guess: Any, subject: Subject) -> dict[str, float]:
    layout, values = subject.x.reading.point(guess)
    return dict(zip(layout.all_names, values, strict=True))


def _gradient(c: Any, subject: Subject, values: np.ndarray) -> np.ndarray:
    """The derivative of the quantity of interest, on the scale of the sensitivities."""
    layout = subject.layout
    if callable(c):
        function: Callable[[Any], Any] = c
        slopes = np.asarray(jax.grad(lambda v: function(layout.build(v)))(values))[layout.free]
    elif isinstance(c, str | Mapping):
        slopes = np.zeros(len(values))
        for name, weight in ({c: 1.0} if isinstance(c, str) else c).items():
            slopes[layout.select(name, "c")] = weight
        slopes = slopes[layout.free]
    else:
        slopes = as_float(as_array(c, "c"))
    if slopes.shape != (len(layout.names),) or not np.isfinite(slopes).all() or not slopes.any():
        raise ValueError(
            f"c must give a finite weight, not always 0, to each of {abridge(layout.names)}."
        )
    return slopes * np.where(layout.space.log, values[layout.free], 1)


def _ridged(information: np.ndarray) -> np.ndarray:
    rounding = 1e-15 * np.linalg.trace(information)[..., None, None]  # as near a blow-up
    return information + (_RIDGE + rounding) * np.eye(information.shape[-1])
