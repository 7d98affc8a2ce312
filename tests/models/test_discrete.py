import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import jaxid

ARX = jaxid.discrete(
    lambda k, s, u, p: [p["a"] * s[0] + s[1] + u, p["c"] * s[0]],
    [0, 0],
    lambda k, s, u, p: s[0] + p["d"] * u,
)
P = {"a": 1.5, "c": -0.7, "d": 0.3}


@pytest.mark.parametrize("count", [1, 256, 1000])
def test_the_timing_is_that_of_a_linear_filter(count):
    u = np.random.default_rng(0).normal(size=count)
    exact = signal.lfilter([0, 1], [1, -1.5, 0.7], u) + 0.3 * u
    assert_allclose(ARX(P, (0.1 * np.arange(count), u)), exact, atol=1e-12)
    assert_allclose(ARX(P, (None, u)), exact, atol=1e-12)


def test_k_counts_steps_and_can_index():
    table = jnp.array([5, 6, 7])
    model = jaxid.discrete(lambda k, s, u, p: s + table[k] * p["g"], 0, lambda k, s, u, p: [k, s])
    x = jaxid.Experiment([2001, 2002, 2003], constants={"g": 2})
    assert model({}, x).tolist() == [[0, 0], [1, 10], [2, 22]]
    assert model.states({"g": 1}, 3).tolist() == [0, 5, 11]


def test_it_is_fitted_and_transformed():
    t, u = np.arange(300), np.random.default_rng(0).normal(size=(2, 300))
    y = jax.jit(jax.vmap(lambda u: ARX(P, (t, u))))(u)
    fit = jaxid.fit_batch(ARX, (t, u), y, {"a": 1.0, "c": -0.5, "d": 0.0}, batched="x[1]")
    assert_allclose(fit.params["c"], -0.7, rtol=1e-5)
    assert jaxid.check_gradient(lambda p: jnp.sum(ARX(p, (t, u[0])) ** 2), P)


def test_a_gap_and_an_overflow_are_named():
    with pytest.raises(ValueError, match=r"uneven after position \[2\]"):
        ARX(P, ([0, 1, 2, 4, 5], np.ones(5)))
    with pytest.raises(ValueError, match="from step 2 on"):
        jaxid.fit(jaxid.discrete(lambda k, s, u, p: p * s, 1.0), 5, np.ones(5), 1e200)
