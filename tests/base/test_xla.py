"""Compilation as one CPU kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxid.base import xla


def repeated(step):
    return lambda x, *rest: lax.fori_loop(0, 3, lambda _, x: step(x, *rest), x)


@pytest.mark.parametrize(
    ("step", "one_kernel"),
    [
        (jnp.sin, True),
        (lambda x: jnp.interp(x, jnp.arange(3.0), jnp.sinc(x / 4)), True),
        (lambda x: jnp.einsum("i,j->i", x, jnp.cumprod(x / 9)), True),
        (jnp.sort, False),
        (lambda x: jnp.linalg.solve(jnp.diag(x), x), False),
    ],
)
def test_only_plain_arithmetic_is_one_kernel(step, one_kernel):
    x, function = np.array([3.0, 1.0, 2.0], np.float32), repeated(step)
    assert xla.fits_one_kernel(jax.make_jaxpr(function)(x).eqns) == (one_kernel and xla.on_cpu())
    assert_allclose(xla.compiled(function)(x), step(step(step(x))), rtol=1e-6)


def test_arguments_that_optimisation_removes():
    def step(x, dropped, empty, unused, scalar):
        return jnp.concatenate([x, dropped, empty])[:2] + jnp.stack([scalar, 1.0])[1]

    x = np.ones(2, np.float32)
    assert_allclose(xla.compiled(repeated(step))(x, x, x[:0], x, x[0]), 4)
    assert_allclose(xla.compiled(step)(x, x, x[:0], x, x[0]), 2)
