import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, signal

import jaxid


@pytest.mark.parametrize("change", [{}, {"R": 0}, {"Q": np.ones((3, 3))}, {"R": [1e-10, 1e10]}])
@pytest.mark.parametrize("growth", [1, 2])
def test_steady_state_solves_the_riccati_equation(draw, change, growth):
    model, y, u = draw(1, **change)
    model = model.replace(A=growth * model.A)
    found, settled = jaxid.steady_state(model), jaxid.kalman_filter(model, y, u)
    assert_allclose(found.cov, settled.cov[-1], atol=1e-9)
    assert_allclose(found.innovation_cov, settled.innovation_cov[-1], 1e-9)
    assert_allclose(
        found.gain, found.predicted_cov @ model.C.T @ np.linalg.inv(found.innovation_cov), 1e-8
    )
    assert_allclose(jaxid.observer(model, y, u).innovations[-1], settled.innovations[-1], 1e-8)
    if not change:
        expected = linalg.solve_discrete_are(model.A.T, model.C.T, model.Q, model.R)
        assert_allclose(found.predicted_cov, expected, 1e-10)


def test_steady_state_at_the_edges(draw):
    model = draw(0)[0].replace(A=np.diag([1, 0.5, 0.2]))
    assert_allclose(jaxid.steady_state(model.replace(Q=0)).gain, 0, atol=1e-12)
    with pytest.raises(ValueError, match="no steady state"):
        jaxid.steady_state(model.replace(C=[[0, 1, 0], [0, 0, 1]]))


def test_steady_state_is_differentiable(jit):
    def variance(q):
        return jaxid.steady_state(jaxid.StateSpace(A=1, C=1, Q=q, R=2, dt=1)).predicted_cov[0, 0]

    with jax.enable_x64():  # of (q + sqrt(q² + 8 q)) / 2
        assert_allclose(jit(jax.grad(variance))(1.0), 4 / 3, 1e-10)


@pytest.mark.parametrize("poles", [[0.1, 0.2, 0.3], [0.5, 0.2 + 0.3j, 0.2 - 0.3j], [0, 0, 0]])
@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("units", [np.ones(3), np.array([1, 1e-8, 1e8])])
def test_poles_are_placed(draw, poles, outputs, units):
    model = draw(2, outputs=outputs)[0]
    sensors = units[1 : outputs + 1]
    scaled = model.replace(A=units[:, None] * model.A / units, C=sensors[:, None] * model.C / units)
    gain = jaxid.Observer(scaled, poles=poles).gain / units[:, None] * sensors
    assert_allclose(np.poly(model.A - gain @ model.C), np.poly(poles), atol=1e-9)


def test_a_given_gain_follows_the_recursion(draw):
    model, y, u = draw(0)
    gain = 0.1 * model.C.T / np.linalg.norm(model.C) ** 2
    loop = model.A - gain @ model.C, np.hstack([model.B - gain @ model.D, gain])
    states = signal.dlsim((*loop, np.eye(3), np.zeros((3, 3)), 1), np.hstack([u, y]), x0=model.m0)
    assert_allclose(jaxid.observer(model, y, u, gain=gain).mean, states[2], 1e-9, 1e-12)


def test_observer_finds_the_state_through_gaps(draw):
    model, _, u = draw(3)
    _, y, states = signal.dlsim((model.A, model.B, model.C, model.D, 1), u, x0=[5, 5, 5])
    y[2:6, 0] = np.nan
    result, live = (
        jaxid.observer(model, y, u, poles=[0, 0.1, 0.2]),
        jaxid.Observer(model, poles=[0, 0.1, 0.2]),
    )
    assert_allclose(result.mean[30:], states[30:], atol=1e-10)
    state = live.init()
    for k in range(8):
        state, found = live.step(state, y[k], u[k])
        assert_allclose(found.innovations, result.innovations[k], 1e-10)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"poles": [0.1, 0.2]}, "3 numbers"),
        ({}, {"poles": [-1, -2, -3]}, "unit circle"),
        ({}, {"poles": [0, 0.1j, 0.2]}, "conjugate"),
        ({}, {"gain": np.ones((2, 3))}, "gain has shape"),
        ({"A": np.eye(3)}, {"poles": [0.1, 0.2, 0.3]}, "cannot be placed"),
        ({"dt": None}, {}, r"sample\(dt\)"),
    ],
)
def test_bad_input_is_named(draw, change, options, message):
    with pytest.raises(ValueError, match=message):
        jaxid.Observer(draw(0, **change)[0], **options)


def test_observer_under_jit_and_grad(jit):
    def error(gain):  # of the second prediction, which is gain * 2
        level = jaxid.StateSpace(A=1, C=1, dt=1)
        return jaxid.observer(level, [2, 3], gain=gain).innovations[1] ** 2

    assert_allclose(jit(jax.vmap(jax.grad(error)))(np.array([0.5, 1])), [-8, -4])
