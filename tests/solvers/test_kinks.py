"""Minima on a kink, against the linear fit at each place of a change point."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxid

X = np.arange(40.0)
START = np.array([0, 1, 1, 18.5])
Y = np.random.default_rng(0).normal(1 + 0.2 * X + 0.5 * np.maximum(X - 17, 0), 0.7, (200, 40))


def hinge(p, x):
    return p[0] + p[1] * x + p[2] * jnp.maximum(x - p[3], 0)


def at_place(y, place):
    """The parameters and the RSS with the change point held."""
    line, (rss,), *_ = np.linalg.lstsq(np.c_[X**0, X, np.maximum(X - place, 0)], y)
    return np.append(line, place), rss


def is_minimum_at_a_sample(y, params, errors):
    truth, least = at_place(y, params[3].round())
    rises = all(at_place(y, truth[3] + shift)[1] > least for shift in (-1e-6, 1e-6))
    return rises and np.all(np.abs(params - truth) < 1e-3 * errors)


@pytest.fixture(scope="module")
def batch():
    return jaxid.fit_batch(hinge, X, Y, START)


def on_a_sample(fits):
    return np.flatnonzero(np.abs(fits.params[:, 3] - fits.params[:, 3].round()) < 1e-4)


def test_members_that_end_on_a_kink_succeed_at_its_minimum(batch):
    assert batch.success.all() and len(on_a_sample(batch)) > 20
    for i in on_a_sample(batch):
        assert is_minimum_at_a_sample(Y[i], batch.params[i], batch.stderr[i])


def test_a_lone_fit_and_the_pure_solver_do_too(batch):
    y = Y[on_a_sample(batch)[0]]
    fit = jaxid.fit(hinge, X, y, START)
    pure = jaxid.least_squares(lambda p, y: hinge(p, X) - y, START, y, record=True)
    assert all(is_minimum_at_a_sample(y, found.params, fit.stderr) for found in (fit, pure))
    assert len(pure.path) == pure.iterations + 2
    assert_allclose(pure.path[[0, -1]], [START, pure.params])
