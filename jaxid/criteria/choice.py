"""The `loss`, `noise` and `sigma_x` options."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxid.base.options import read_choice
from jaxid.criteria.criterion import Criterion
from jaxid.criteria.likelihood import LogLikelihood
from jaxid.criteria.noise import Noise
from jaxid.criteria.orthogonal import Orthogonal
from jaxid.criteria.poisson import Poisson
from jaxid.criteria.ranks import LMS, LTS, LeastAbsolute, Minimax, SignChanges
from jaxid.criteria.robust import Cauchy, Huber, MEstimator, SoftL1, Tukey
from jaxid.criteria.squares import Binned, Ridge, Squares
from jaxid.criteria.variances import FullCovariance, ModelVariance, PerOutput, Proportional
from jaxid.solvers.methods import Method, read_method

LOSSES: dict[str, Criterion] = {
    "l2": Squares(),
    "l1": LeastAbsolute(),
    "linf": Minimax(),
    "huber": Huber(),
    "tukey": Tukey(),
    "cauchy": Cauchy(),
    "soft_l1": SoftL1(),
    "lts": LTS(),
    "lms": LMS(),
    "sign_changes": SignChanges(),
    "poisson": Poisson(),
}
NOISE_MODELS: dict[str, Criterion] = {
    "shared": Squares(),
    "per_output": PerOutput(),
    "full": FullCovariance(),
    "proportional": Proportional(),
    "combined": Proportional(floor=True),
    "binned": Binned(),
    "model": ModelVariance(),
}
KINDS = {
    kind.__name__: kind
    for kind in (
        *map(type, [*LOSSES.values(), *NOISE_MODELS.values()]),
        LogLikelihood,
        Orthogonal,
        Ridge,
    )
}

_squares = functools.cache(Squares)


def read_criterion(
    loss: Any, model: str, noise: Noise, shape: tuple[int, ...], dtype: np.dtype, dynamic: bool
) -> Criterion:
    """The criterion for these options and data. A pairing that has no meaning is refused."""
    if loss == "l2" and model == "shared":
        by_output = dynamic and len(shape) == 2 and shape[1] > 1 and not noise.known
        return _squares(noise.known, noise.correlated, by_output)
    if loss != "l2" and model != "shared":
        raise ValueError(f"noise={model!r} is a Gaussian likelihood, so loss must be 'l2'.")
    if isinstance(loss, Ridge):
        return dataclasses.replace(loss, known=noise.known, full=noise.correlated)
    if loss == "l2":
        chosen, asked = NOISE_MODELS[read_choice(model, "noise", NOISE_MODELS)], f"noise={model!r}"
    else:
        chosen = loss if isinstance(loss, Criterion) else LOSSES[read_choice(loss, "loss", LOSSES)]
        asked = f"loss={loss!r}"
    if dtype.kind == "c" and not isinstance(chosen, PerOutput):
        raise TypeError(f"{asked} needs real data. Stack the real and imaginary parts as outputs.")
    if isinstance(chosen, PerOutput | FullCovariance) and len(shape) < 2:
        raise ValueError(f"{asked} reads the last axis of y as outputs, but y has shape {shape}.")
    takes = {"sigma", "weights"} if chosen.in_data_units else {"weights"}
    if noise.option and (noise.option not in takes or chosen.absolute or model == "binned"):
        raise ValueError(f"{asked} cannot be used with {noise.option}: both describe the noise.")
    if isinstance(chosen, MEstimator) and noise.known and chosen.scale is None:
        return dataclasses.replace(chosen, scale=1.0)
    return chosen


def method_for(criterion: Criterion, method: Any, seed: int, prior: bool) -> Method:
    """Read the `method` option. A method that cannot minimise `criterion` is refused."""
    chosen = read_method(criterion.default_method if method is None else method, seed)
    if criterion.roughness and method is not None and chosen.needs_derivatives:
        raise ValueError(
            f"method={chosen.name!r} follows derivatives, but the cost of {criterion.label} "
            f"{criterion.roughness}. Leave method out, or use 'nelder_mead' or 'random'."
        )
    if prior and (criterion.roughness or isinstance(criterion, LTS | Ridge)):
        raise ValueError(f"A prior cannot be weighed against {criterion.label}. Try loss='huber'.")
    return chosen
