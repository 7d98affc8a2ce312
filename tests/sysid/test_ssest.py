import numpy as np
import pytest

import jaxid
from jaxid import Data, Innovations

W = np.array([0.01, 0.3, 1.5])


def test_it_finds_the_order_and_the_system_of_two_outputs():
    A = [[0.8, 0.3, 0], [-0.3, 0.8, 0], [0, 0, -0.5]]
    B, C = [[1, 0], [0, 1], [1, -1]], np.array([[1, 0, 1], [0, 1e3, -1e3]])
    K = np.array([[0.3, 0], [0, 2e-4], [0.1, 0]])
    truth = Innovations(A, B, C, K=K, dt=1, noise_cov=[0.04, 4e4], offset=[5, 0])
    u = np.random.default_rng(0).normal(size=(1000, 2))
    fit = jaxid.ssest(Data(truth.simulate(u, noise=True, seed=1), u))
    assert fit.model.states == 3
    assert all(fit.identified.values())
    low, high = fit.model.frequency_response(W, level=0.9999).magnitude_band
    size = truth.frequency_response(W).magnitude
    assert np.all((low < size) & (size < high) & (high - low < 0.1 * size.max(0)))
    assert fit.noise == pytest.approx([0.2, 200], rel=0.06)


def test_it_agrees_with_armax_for_one_output():
    u = jaxid.prbs(1000)
    plant = jaxid.Polynomial([-1.5, 0.7], [1, 0.5], [0.5, 0.1], noise_cov=1)
    data = Data(plant.simulate(u, noise=True, seed=0), u)
    states, polynomials = jaxid.ssest(data, 2), jaxid.armax(data, 2, 2, 2)
    assert states.loglik == pytest.approx(polynomials.loglik, abs=1e-6)
    assert np.allclose(states.model.to_polynomial().c, polynomials.params["c"], atol=1e-5)


def test_a_minimum_on_the_edge_of_stability_is_reached():
    step = np.ones(1000)
    clean = jaxid.TransferFunction([2], [6000, 190, 1]).simulate(step, dt=1)
    for seed in range(5):  # white noise draws the zeros of the noise model to the slow poles
        y = clean + 0.01 * np.random.default_rng(seed).normal(size=1000)
        model = jaxid.ssest(Data(y, step, u0=0), 2).model
        assert model.gain() == pytest.approx(2, rel=0.005)
        assert np.abs(np.linalg.eigvals(model.A - model.K @ model.C)).max() < 1


def test_constant_data_stop_at_once():
    with pytest.warns(jaxid.FitWarning, match="No effect"):
        assert jaxid.ssest(Data(np.ones(500), jaxid.prbs(500)), 2).model.gain() == 0


def test_feedthrough_and_a_focus_on_simulation():
    u, truth = jaxid.prbs(300), Innovations(0.9, 1.0, 2.0, 3.0, dt=1)
    fit = jaxid.ssest(Data(truth.simulate(u), u), 1, nk=0, focus="simulation")
    assert {k: v.item() for k, v in fit.params.items()} == pytest.approx(
        {"A": 0.9, "B": 2, "C": 1, "D": 3}
    )
