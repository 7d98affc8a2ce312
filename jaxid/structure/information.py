"""The Fisher information of an experiment with Gaussian noise."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import first_index
from jaxid.base.jacobian import value_and_jacobian
from jaxid.base.parameters import Names
from jaxid.base.reading import Reading
from jaxid.criteria.noise import Noise, read_noise
from jaxid.structure.subject import Subject, read_subject
from jaxid.uncertainty.covariance import Decomposition, decompose


def fisher(
    model: Any,
    p: Any,
    x: Any,
    sigma: Any = 1.0,
    *,
    noise_cov: Any = None,
    fixed: Names = (),
    log: Names = (),
) -> Any:
    """The information matrix J' Σ⁻¹ J of the experiment `x` at `p`.

    Its rows are the free parameters in the order in which `p` was written, as in `Fit.names`. Its
    inverse is the covariance that a fit with this noise will report. It works under `jit`, `vmap`
    and `grad`, where `sigma` broadcasts against the model's result.

    Args:
        sigma: The deviation of the noise, one or an array of them.
        noise_cov: In place of `sigma`, the covariance of all the samples or of the outputs.
        fixed: Names that are known, and are left out.
        log: Names whose rows are for their logarithm.

    >>> import numpy as np, jaxid
    >>> line = lambda p, x: p["offset"] + p["slope"] * x
    >>> jaxid.fisher(line, {"slope": 2.0, "offset": 1.0}, np.arange(3.0), sigma=0.5).tolist()
    [[20.0, 12.0], [12.0, 12.0]]
    """
    if noise_cov is not None and np.ndim(sigma) == 0 and sigma == 1:
        sigma = None
    if xla.is_traced(p, x, sigma, noise_cov):
        rows = _traced_rows(model, p, x, sigma, noise_cov, fixed, log)
        return xla.matmul(rows.T, rows)
    with xla.precision(), jax.core.eval_context():
        subject = read_subject(model, p, x, fixed, log)
        rows = sensitivities(subject, stated_noise(subject, sigma, noise_cov), subject.values)
    rows = rows.reshape(-1, rows.shape[-1])
    return rows.T @ rows


def stated_noise(subject: Subject, sigma: Any, noise_cov: Any = None) -> Noise:
    """The noise options, read and checked."""
    noise = read_noise({"sigma": sigma, "noise_cov": noise_cov}, subject.shape, lambda _: None)
    noise.check(np.zeros(subject.shape))
    return noise


def sensitivities(subject: Subject, noise: Noise, values: np.ndarray) -> np.ndarray:
    """The Jacobian in units of the noise, with the axes samples, outputs and parameters."""
    whitener, _ = noise.whitener(np.zeros(subject.shape))
    value, columns = subject.linearise(values)
    if not noise.correlated:  # a sample with infinite noise is not taken
        value, columns = (np.where(whitener == 0, 0, array) for array in (value, columns))
    if not np.isfinite(value).all():
        raise ValueError(f"The model is not finite at sample {first_index(~np.isfinite(value))}.")
    for name, column in zip(subject.layout.names, columns, strict=True):
        if not np.isfinite(column).all():
            raise ValueError(
                f"The derivative by {name} is not finite at sample "
                f"{first_index(~np.isfinite(column))}."
            )
    return as_rows(_whitened(columns, whitener, noise.correlated))


def as_rows(columns: Any) -> Any:
    """Derivatives by samples, outputs and parameters. A complex output counts as two."""
    xp = columns.__array_namespace__()
    rows = xp.moveaxis(columns.reshape(len(columns), (*columns.shape, 1)[1], -1), 0, -1)
    return xp.concat([rows.real, rows.imag], axis=1) if rows.dtype.kind == "c" else rows


def analysed(rows: np.ndarray) -> Decomposition:
    """What these sensitivities determine, by the rule that a fit's errors follow."""
    count = rows.shape[-1]
    padded = np.vstack([rows.reshape(-1, count), np.zeros((count, count))])
    return decompose(np.asarray(np.linalg.qr(padded, mode="r")))


def undetermined(parts: Decomposition, names: Sequence[str]) -> list[str]:
    """The parameters whose error is infinite."""
    return [n for n, v in zip(names, np.diagonal(parts.covariance()), strict=True) if v == np.inf]


def _whitened(columns: Any, whitener: Any, correlated: bool) -> Any:
    if not correlated:
        return columns * whitener
    size = whitener.shape[-1]
    return (columns.reshape(-1, size) @ whitener.reshape(size, size).T).reshape(columns.shape)


def _traced_rows(
    model: Any, p: Any, x: Any, sigma: Any, noise_cov: Any, fixed: Names, log: Names
) -> Any:
    layout, values = Reading().flat(p, fixed, log)
    space, values = layout.space, jnp.asarray(values)
    _, columns = value_and_jacobian(
        lambda point: model(layout.build(space.put(values, space.from_point(point))), x),
        space.to_point(space.take(values)),
    )
    if noise_cov is None:
        whitener = 1 / jnp.broadcast_to(jnp.asarray(sigma), columns.shape[1:])
    else:
        whitener = jnp.linalg.inv(jnp.linalg.cholesky(jnp.asarray(noise_cov)))
    return as_rows(_whitened(columns, whitener, noise_cov is not None)).reshape(-1, len(columns))
