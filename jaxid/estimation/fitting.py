"""`fit` and `fit_batch`."""

from collections.abc import Callable
from typing import Any

from jaxid.base import xla
from jaxid.base.parameters import Names, as_names
from jaxid.estimation.batches.arguments import left_on_device
from jaxid.estimation.batches.lazy import fit_maps, wants_maps
from jaxid.estimation.posing import read_task
from jaxid.estimation.result import Fit, solved
from jaxid.estimation.task import Task


def fit(
    model: Callable[[Any, Any], Any],
    x: Any,
    y: Any,
    p0: Any,
    *,
    sigma: Any = None,
    weights: Any = None,
    noise_cov: Any = None,
    sigma_x: Any = None,
    loss: Any = "l2",
    noise: str = "shared",
    prior: Any = None,
    bounds: Any = None,
    fixed: Names = (),
    log: Names = (),
    method: Any = None,
    starts: Any = None,
    seed: int = 0,
    minimum_norm: bool = False,
    max_iterations: int | None = None,
    tol: Any = None,
    progress: Any = None,
    dtype: Any = None,
) -> Fit:
    """Estimate `p` in `y ≈ model(p, x)`, by default by least squares, starting from `p0`.

    Args:
        model: A JAX function of the parameters and `x`.
        x: Whatever describes the experiment: an array, a pytree of arrays, or None.
        y: The data, in the shape of the model's result. NaN or a mask marks a missing value.
        p0: The start: any pytree of numbers. A name is a path in it, such as "pk.rates[0]".
        sigma: The known deviation of the noise, one or an array of them.
        weights: The cost is Σ w r², and the noise level is estimated, as it is by default.
        noise_cov: The known covariance of all the samples, or of the outputs at each sample.
        sigma_x: The deviation of the noise in `x`, for a fit by orthogonal distance.
        loss: "l2", "l1", "linf", "huber", "tukey", "cauchy", "soft_l1", "lts", "lms",
            "sign_changes", "poisson", or an object with settings, such as `Huber(threshold=2)`,
            `LTS(h=30)` or `LogLikelihood(log_density)`.
        noise: The unknown noise: "shared", "per_output", "full", "proportional", "combined" or
            "binned". With "model", the model returns a mean and a variance.
        prior: `{name: (mean, deviation)}`, a `Gaussian`, or a log-density of the parameters.
        bounds: `{name: (low, high)}` with None for no bound, or one `(low, high)` for all.
        fixed: Names that are held at their value in `p0`, or `{name: value}`.
        log: Names of positive parameters that are searched on a log scale.
        method: A name or a method from `jaxid.methods`, or an Optax optimiser. The default is
            "lm", Levenberg-Marquardt, unless the loss needs a search of its own.
        starts: A number of starts, drawn within the bounds or around `p0`, or a list of them.
            `p0` is always among them. The result is the best, and its `minima` lists the others.
        seed: The seed of anything random.
        minimum_norm: Where the data leave the parameters undetermined, whether to take the
            solution nearest to `p0`, with the pseudo-inverse covariance.
        max_iterations: The most trial steps; for "lm", 2,000 by default.
        tol: The distance from the minimum at which to stop, in standard errors, or a dict that
            sets the "gradient", "step" and "cost" tests apart.
        progress: True or False to show or hide a bar, which by default appears for long work.
            Or a function, called after each iteration, that may return True to stop.
        dtype: float64, the default, or float32.

    >>> import jax.numpy as jnp, numpy as np, jaxid
    >>> t = np.linspace(0, 4, 9)
    >>> decay = lambda p, t: p["a"] * jnp.exp(-p["k"] * t)
    >>> result = jaxid.fit(decay, t, 3 * np.exp(-0.5 * t), {"a": 1.0, "k": 1.0})
    >>> print(f"{result.params['a']:.6f} {result.params['k']:.6f}")
    3.000000 0.500000
    """
    return _estimate(**locals())


def fit_batch(
    model: Callable[[Any, Any], Any],
    x: Any,
    y: Any,
    p0: Any,
    *,
    batched: Names = (),
    dim: Any = None,
    cov: bool = True,
    on_device: bool = False,
    sigma: Any = None,
    weights: Any = None,
    noise_cov: Any = None,
    sigma_x: Any = None,
    loss: Any = "l2",
    noise: str = "shared",
    prior: Any = None,
    bounds: Any = None,
    fixed: Names = (),
    log: Names = (),
    method: Any = None,
    starts: Any = None,
    seed: int = 0,
    max_iterations: int | None = None,
    tol: Any = None,
    progress: Any = None,
    dtype: Any = None,
) -> Any:
    """Fit independent problems that lie along the first axis of `y`.

    `model` is written for one member. The fields of the result carry the batch axis, and
    `result[i]` is one member. A member with bad data fails alone, with a status that says why.
    The other arguments are those of `fit`. For a Dask array, or with `dim`, the result is not a
    `Fit` but `FitMaps`.

    Args:
        batched: The other arguments that carry the batch axis, whole or in part, as in
            `("sigma", "p0.centre", "x[1]", "bounds.centre")`.
        dim: For an xarray `y`, the dimension of the samples, or several. There is a member at each
            place along the others. `x` may then be the name of a coordinate.
        cov: Whether to keep the covariance matrices. Standard errors are always kept.
        on_device: Whether to leave `params`, `stderr` and `cov` on the device, as JAX arrays.

    >>> import numpy as np, jaxid
    >>> x = np.arange(5.0)
    >>> lines = jaxid.fit_batch(lambda p, x: p * x, x, np.outer([1, 2, 3], x), 0.0)
    >>> lines.params.round(6).tolist(), lines.success.tolist()
    ([1.0, 2.0, 3.0], [True, True, True])
    """
    batched = as_names(batched)
    arguments = {name: value for name, value in locals().items() if name != "dim"}
    if wants_maps(x, y, dim):
        return fit_maps(read_task, dim, arguments)
    return _estimate(**left_on_device(arguments))


def posed(model: Any, x: Any, y: Any, p0: Any, **options: Any) -> Task:
    """The task that `fit` would solve, or with `batched` the one that `fit_batch` would."""
    options = (fit.__kwdefaults__ or {}) | options
    del options["progress"]
    return read_task(model=model, x=x, y=y, p0=p0, **options)


def _estimate(*, progress: Any, cov: bool = True, on_device: bool = False, **problem: Any) -> Fit:
    task = read_task(**problem)
    with xla.precision(task.dtype):
        return solved(task, progress, cov, on_device)
