"""`design_points`: where to measure."""

from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.base.options import read_count
from jaxid.base.parameters import Names, abridge
from jaxid.design import weights as sharing
from jaxid.design.criteria import read_criterion, read_guesses
from jaxid.design.result import PointDesign
from jaxid.structure.information import analysed, sensitivities, stated_noise, undetermined
from jaxid.structure.practical import positions_of, precision_of
from jaxid.structure.subject import Subject, read_subject


def design_points(
    model: Any,
    p: Any,
    candidates: Any,
    n: int,
    criterion: str = "D",
    *,
    c: Any = None,
    sigma: Any = 1.0,
    prior: Any = None,
    draws: int = 32,
    repeats: bool = True,
    fixed: Names = (),
    log: Names = (),
    seed: int = 0,
) -> PointDesign:
    """Choose the `n` samples, among `candidates`, that tell the most about the parameters.

    Args:
        p: A guess at the parameters.
        candidates: An `x` for the model. Each row of the model's result is one choice, so for a
            dynamic model the choices are its sampling times.
        criterion: "D" minimises the volume of the error ellipsoid, "A" the sum of the variances,
            "E" its longest axis, and "c" the variance of the one quantity `c`.
        c: A parameter's name, weights of the parameters, or a function of them.
        sigma: The deviation of the noise, which may differ among candidates and outputs.
        prior: `{name: (mean, deviation)}`, a `Gaussian`, or a list of parameter sets. The logarithm
            of the criterion is averaged over it.
        draws: How many sets stand for a Gaussian prior.
        repeats: Whether a candidate may be chosen more than once.
        fixed: Names that are known.
        log: Names whose relative error counts in "A" and "E". Their prior is log-normal.

    >>> import jax.numpy as jnp, numpy as np, jaxid
    >>> decay = lambda p, t: p["a"] * jnp.exp(-p["k"] * t)
    >>> jaxid.design_points(decay, {"a": 1.0, "k": 0.5}, np.linspace(0, 10, 101), 4).points
    array([0., 0., 2., 2.])
    """
    n, draws = read_count(n, "n"), read_count(draws, "draws")
    with xla.precision():
        subject = read_subject(model, p, candidates, fixed, log)
        noise, guesses = stated_noise(subject, sigma), read_guesses(prior, subject, draws, seed)
        nominal = sensitivities(subject, noise, subject.values)
        every = nominal[None]
        if prior is not None:
            every = np.stack([sensitivities(subject, noise, guess) for guess in guesses])
        count = len(nominal)
        goal = read_criterion(criterion, c, subject, guesses, every / np.sqrt(count), "candidates")
    if n > count and not repeats:
        raise ValueError(f"n is {n}, but there are only {count} candidates and repeats is False.")

    flat = every.reshape(len(every), -1, every.shape[-1]) @ goal.basis
    rows = flat.reshape(*every.shape[:-1], -1).swapaxes(0, 1)
    weights, floor = sharing.optimal_weights(goal, rows)
    counts = sharing.whole_counts(goal, rows, weights, n, repeats, seed)
    indices = np.repeat(np.arange(count), counts)
    if c is None and (lost := undetermined(analysed(every[0, indices]), subject.layout.names)):
        raise ValueError(f"n is {n}, and so few points cannot determine {abridge(lost)}.")
    loss = goal.loss(sharing.information(rows, counts / n))
    support = np.flatnonzero(weights > 1e-6)
    return PointDesign(
        criterion=criterion,
        precision=precision_of(subject, nominal, indices),
        points=_chosen(subject, count, indices),
        indices=indices,
        support=_chosen(subject, count, support),
        weights=weights[support] / weights[support].sum(),
        efficiency=min(float(np.exp(floor - loss)), 1.0),
    )


def _chosen(subject: Subject, count: int, indices: np.ndarray) -> Any:
    """Some of the candidates: times for a dynamic model, and otherwise rows of each array."""
    if hasattr(subject.model, "positions"):
        return positions_of(subject, count)[indices]
    return subject.x.tree.build(
        array[indices] if array.shape[:1] == (count,) else array for array in subject.arrays
    )
