"""Any log-likelihood of independent samples."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base.program import trace
from jaxid.base.reading import advice
from jaxid.criteria.criterion import Criterion, Evidence, Memo, weigh
from jaxid.criteria.noise import Noise
from jaxid.solvers.objective import Expansion
from jaxid.solvers.residuals import local_model


@dataclasses.dataclass(frozen=True)
class LogLikelihood(Criterion):
    """-2 Σ log_density(y, prediction), with errors from the observed information.

    >>> import jax.numpy as jnp, jaxid
    >>> bernoulli = jaxid.LogLikelihood(lambda y, q: jnp.log(jnp.where(y > 0, q, 1 - q)))
    >>> coin = jaxid.fit(lambda q, _: jnp.full(4, q), None, [1, 1, 1, 0], 0.5, loss=bernoulli)
    >>> print(f"{coin.params:.4f} {coin.stderr:.4f}")
    0.7500 0.2165
    """

    log_density: Callable[..., Any]  # elementwise

    label = "maximum likelihood"
    domain = "The log-likelihood is not finite at the start. Check p0."
    has_bread = observed = True

    @property
    def absolute(self) -> bool:
        return True

    def traced(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple["LogLikelihood", Any]:
        with advice():
            program, constants, _ = trace(
                self.log_density, *[jax.ShapeDtypeStruct(shape, dtype)] * 2
            )
        if [aval.shape for aval in program.out_avals] != [shape]:
            raise ValueError("log_density must return one number for each sample.")
        return LogLikelihood(program), constants

    def expand(self, evidence: Evidence, last: Memo) -> Expansion:
        value, columns = evidence.linearise(evidence.point)
        used, y = evidence.used, evidence.y

        def terms(value: Array) -> Array:
            return -self.log_density(evidence.around.arrays, jnp.where(used, y, 1), value)[0]

        def slope(value: Array) -> Array:
            return jax.jvp(terms, (value,), (jnp.ones_like(value),))[1]

        score, curvature = (
            jnp.where(used, a, 0) for a in jax.jvp(slope, (value,), (1 + 0 * value,))
        )
        # A sample whose term is flat or concave gets enough weight to carry its slope.
        weight = jnp.where(
            curvature > 1e-3 * score**2, curvature, jnp.maximum(-curvature, score**2)
        )
        root = jnp.sqrt(weight)
        residual = jnp.where(root > 0, score / root, 0)
        local = local_model(evidence.form, residual, weigh(value, columns, y, root)[1])
        cost = 2 * jnp.sum(terms(value), where=used)
        rss = jnp.sum((value - y) ** 2, where=used)
        return Expansion(local, cost, None, Memo(rss, cost, cost, last.noise, local))

    def loglik(self, found: Any, noise: Noise, y: np.ndarray) -> Any:
        return -found.misfit / 2
