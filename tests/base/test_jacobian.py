"""Jacobians of many parameters, against JAX's forward mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxid.base import xla
from jaxid.base.reading import Reading, read_model

X = np.linspace(0.1, 3, 36)  # as many as the parameters, so that no shape tells the axes apart


def lines(p, x):
    return jnp.sum(p[::3] / (1 + ((x[:, None] - p[1::3]) / p[2::3]) ** 2), axis=1)


def network(p, x):
    return jnp.tanh(x[:, None] * p[:9] + p[9:18]) @ p[18:].reshape(9, 2)


MODELS = {
    "lines": (lines, True),
    "two outputs": (network, True),
    "a parameter for each sample": (lambda p, x: p * x, False),
    "normalised": (lambda p, x: lines(p, x) / lines(p, x).sum(), False),
    "running sum": (lambda p, x: jnp.cumsum(lines(p, x)), False),
}


@pytest.mark.parametrize("name", MODELS)
def test_rows_are_taken_backward_only_where_they_stand_alone(name):
    function, by_rows = MODELS[name]
    p = np.random.default_rng(0).uniform(0.5, 2, 36)
    with xla.precision():
        layout, _ = Reading().flat(p, fixed=["p[4]"], log=["p[0]"])
        model, constants = read_model(function, layout, *Reading().inputs(X))
        given = constants, p, [X], np.r_[np.log(p[0]), p[layout.free[1:]]]
        assert bool(jax.eval_shape(model._by_rows, *given)) == by_rows
        value, columns = jax.jit(model.linearise)(*given)
        truth = jax.jit(jax.jacfwd(function))(p, X) * np.r_[p[0], np.ones(35)]
        assert_allclose(value, jax.jit(function)(p, X), rtol=1e-12)
    assert_allclose(np.moveaxis(columns, 0, -1), np.delete(truth, 4, -1), atol=1e-12)
