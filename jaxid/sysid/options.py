"""The options that all the estimators of linear systems share."""

from collections.abc import Mapping, Sized
from typing import Any, TypedDict

import numpy as np

from jaxid.base.arrays import as_finite
from jaxid.base.options import read_count
from jaxid.base.parameters import Layout, as_names
from jaxid.estimation.result import Fit
from jaxid.solvers.status import Status


class Options(TypedDict, total=False):
    """What every estimator of linear systems takes.

    Attributes:
        offset: Whether to estimate a constant offset in each output. True by default.
        initial: The state at the start of each record: "estimate", "rest", or by default "auto",
            which takes rest for a step or a pulse that begins level, and for a sine after `u0`.
        p0: Guesses for any of the parameters, by name. They are tried before the automatic starts.
        fixed: Known parameters: a dict of their values, or names of those in `p0`.
        bounds, prior, max_iterations, tol, progress: As in `fit`.
        ridge: Adds this times the squared distance of the parameters from `p0`, or from zero, to
            the sum of squared errors.
        method: That of `fit`. By default "auto": a regression where that is exact, else
            Levenberg-Marquardt, with BFGS to finish on the edge of stability.
        starts: The most starts to try.
        cov: False skips the covariance, and the correction of the errors for coloured residuals.
        batch: Whether `data` is a list of independent records, each to get its own model.
    """

    offset: bool
    initial: str
    p0: Mapping[str, Any] | None
    fixed: Any
    bounds: Mapping[str, Any] | None
    prior: Any
    ridge: float
    method: Any
    starts: int | None
    max_iterations: int | None
    tol: Any
    progress: Any
    cov: bool
    batch: bool


def checked(options: Options) -> Options:
    """`options`, if they are all known and sound."""
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise TypeError(
            f"There is no option {unknown[0]!r}. "
            f"The options are {', '.join(Options.__annotations__)}."
        )
    for name in ("offset", "cov", "batch"):
        if options.get(name, True) not in (True, False):
            raise TypeError(f"{name} must be True or False, not {options[name]!r}.")
    bounds = options.get("bounds") or {}
    if not isinstance(bounds, Mapping) or not all(map(_is_pair, bounds.values())):
        raise TypeError("bounds must be a dict from a parameter's name to (low, high).")
    if not 0 <= (options.get("ridge") or 0) < np.inf:
        raise ValueError(f"ridge must be zero or more, not {options['ridge']!r}.")
    if options.get("ridge") and options.get("prior") is not None:
        raise ValueError("Give ridge or prior, not both.")
    if (starts := options.get("starts")) is not None:
        return options | {"starts": read_count(starts, "starts")}
    return options


def is_helped(options: Options) -> bool:
    """Whether the user has supplied knowledge that can stand in for data."""
    return any(options.get(name) for name in ("prior", "ridge", "fixed"))


def is_stopped(fit: Fit) -> bool:
    """Whether the user has stopped the search."""
    return fit.status == Status.INTERRUPTED


def is_cut_short(fit: Fit, options: Options) -> bool:
    """Whether the user has stopped the search, or limited it to the iterations that it took."""
    limited = options.get("max_iterations") is not None
    return is_stopped(fit) or (limited and fit.status == Status.MAX_ITERATIONS)


def stated_values(layout: Layout, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """The values that are guessed or known, and those that are known. The others are NaN."""
    held, (given, known) = options.get("fixed"), np.full((2, len(layout.all_names)), np.nan)
    stated = {**(options.get("p0") or {}), **(held if isinstance(held, Mapping) else {})}
    for name, value in stated.items():
        where, numbers = layout.select(name, "p0 or fixed"), _numbers(value, name)
        if len(numbers) not in (1, len(where)):
            raise ValueError(f"{name} has {len(where)} value(s), but {len(numbers)} are given.")
        given[where] = numbers
    for name in as_names(held):
        where = layout.select(name, "fixed")
        known[where] = given[where]
        if np.isnan(known[where]).any():
            raise ValueError(f"fixed names {name!r}, so it needs a value: fixed={{{name!r}: ...}}.")
    return given, known


def knowing(options: Options, known: Mapping[str, float]) -> Options:
    """`options` with more parameters fixed."""
    held = options.get("fixed")
    if isinstance(held, Mapping):
        return options | {"fixed": {**held, **known}}
    return options | {
        "fixed": [*as_names(held), *known],
        "p0": {**(options.get("p0") or {}), **known},
    }


def merged_bounds(own: Mapping[str, Any], user: Mapping[str, Any]) -> dict[str, Any]:
    """The bounds that a structure needs, narrowed by the user's."""
    merged = {**own, **user}
    for name in own.keys() & user.keys():
        (low, high), (least, most) = user[name], own[name]
        merged[name] = (
            least if low is None else max(low, least),
            most if high is None else min(high, most),
        )
    return merged


def _is_pair(value: Any) -> bool:
    return isinstance(value, Sized) and len(value) == 2


def _numbers(value: Any, name: str) -> np.ndarray:
    """The numbers in a value, in the order in which they were written."""
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return np.concatenate([[], *[_numbers(part, name) for part in parts]])
    return np.ravel(as_finite(value, name))
