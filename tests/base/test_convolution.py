"""Convolutions in a traced program, against JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.signal import convolve2d
from numpy.testing import assert_allclose

from jaxid.base import xla
from jaxid.base.program import trace

CASES = {
    "full": (jnp.convolve, (9,), (4,)),
    "same, with the longer second": (lambda a, b: jnp.correlate(a, b, "same"), (4,), (9,)),
    "image": (lambda a, b: convolve2d(a, b, "same"), (6, 5), (3, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives_by_both_operands(name):
    function, *shapes = CASES[name]
    operands = [*map(np.random.default_rng(0).random, shapes)]

    def everything(f):
        modes = [mode(f, (0, 1)) for mode in (jax.jacfwd, jax.jacrev)]
        return jax.tree.leaves(jax.jit(lambda *a: [g(*a) for g in (f, *modes)])(*operands))

    with xla.precision():
        program, constants, _ = trace(function, *operands)
        assert xla.fits_one_kernel(program.equations) == xla.on_cpu()
        ours = everything(lambda *a: program(constants, *a)[0])
        for found, truth in zip(ours, everything(function), strict=True):
            assert_allclose(found, truth, atol=1e-13)
