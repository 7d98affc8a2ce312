import pickle

import control
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import signal

import jaxid
from jaxid import Data, Innovations, Polynomial, TransferFunction
from jaxid.base import xla
from jaxid.models import predictor

U = np.random.default_rng(0).normal(size=200)
W = np.array([0.01, 0.3, 1.0, 2.5])
LAG = TransferFunction([3, 2], [4, 2, 1], delay=1.3)
MIXED = Polynomial(
    a=[[[-0.5, 0.1], [0.2]], [[-0.1], [-0.7]]],
    b=[[[1, 0.5], [0.3]], [[-1], [2, 1]]],
    c=[[0.4], [0.2]],
    nk=[[1, 3], [0, 2]],
    noise_cov=[1, 4],
)


def test_every_polynomial_acts_as_its_filter():
    a, b, c, d, f = [1, -0.6], [0, 0, 0, 1, 0.5], [1, 0.4], [1, -0.8], [1, -1.2, 0.5]
    model = Polynomial(a[1:], b[3:], c[1:], d[1:], f[1:], nk=3, offset=10, noise_cov=4)
    clean = signal.lfilter(b, np.convolve(a, f), U)
    assert np.allclose(model.simulate(U), 10 + clean)
    noise = model.simulate(U, noise=True, seed=1) - 10 - clean
    white = signal.lfilter(np.convolve(a, d), c, noise)
    assert np.allclose(np.abs(white), 2 * np.abs(np.random.default_rng(1).normal(size=200)))
    assert np.allclose(np.sort_complex(model.poles()), np.sort_complex(np.roots(np.convolve(a, f))))
    assert model.zeros() == pytest.approx([-0.5])
    assert np.allclose(model.frequency_response(W).value, signal.freqz(b, np.convolve(a, f), W)[1])
    assert np.allclose(model.spectrum(W), 4 * np.abs(signal.freqz(c, np.convolve(a, d), W)[1]) ** 2)
    assert "B = q^-3 + 0.5 q^-4" in repr(model)


@pytest.mark.parametrize(("a", "f", "nk"), [([], [], 0), ([-0.6, 0.1], [], 0), ([], [-0.5], 3)])
def test_a_long_numerator_needs_no_states(a, f, nk):
    b = np.random.default_rng(1).normal(size=21)
    model, peer = Polynomial(a, b, f=f, nk=nk), ([0] * nk + [*b], [1, *a, *f])
    assert len(model.realise(1).A) <= 2
    states = model.to_innovations().to_scipy()
    assert np.allclose(signal.dlsim(states, U)[1][:, 0], signal.lfilter(*peer, U))


def test_several_outputs_follow_their_equations_in_every_form():
    u, y = np.c_[U, U[::-1]], np.zeros((200, 2))
    for t, i, j in np.ndindex(200, 2, 2):
        y[t, i] += sum(b * u[t - k, j] for k, b in enumerate(MIXED.B[i][j]) if k <= t)
        y[t, i] -= sum(a * y[t - k, j] for k, a in enumerate(MIXED.A[i][j]) if 0 < k <= t)
    assert np.allclose(MIXED.simulate(u), y)
    assert np.allclose(signal.dlsim(MIXED.to_scipy(), u)[1], y)
    assert np.allclose(
        control.forced_response(control.ss(*MIXED.to_innovations().plant, 1), U=u.T).y.T, y
    )
    for other in (MIXED.to_transfer_function(), MIXED.to_innovations(), MIXED.to_polynomial()):
        assert np.allclose(other.frequency_response(W).value, MIXED.frequency_response(W).value)
    assert np.allclose(MIXED.gain(), control.dcgain(MIXED.to_control()))
    assert len(MIXED.poles()) == 3


@pytest.mark.parametrize("hold", ["zero", "linear"])
def test_sampling_is_exact_for_a_fraction_of_a_delay(hold):
    u, fine = np.append(0, U[:39]), np.arange(391) / 10
    held = np.interp(fine, np.arange(40), u) if hold == "linear" else np.repeat(u, 10)[:391]
    late = np.append(np.zeros(13), held[:-13])
    exact = signal.lsim(([3, 2], [4, 2, 1]), late, fine, interp=hold == "linear")[1][::10]
    assert np.allclose(LAG.simulate(Data(u, u, hold=hold)), exact)
    assert np.allclose(signal.dlsim(LAG.sample(1, hold).to_scipy(), u)[1][:, 0], exact)
    converted = LAG.sample(1, hold).to_innovations()
    assert np.allclose(signal.dlsim(converted.to_scipy(), u)[1][:, 0], exact)
    states = Innovations(*signal.tf2ss([3, 2], [4, 2, 1]), dt=None, delay=1.3)
    assert np.allclose(signal.dlsim(states.sample(1, hold).to_scipy(), u)[1][:, 0], exact)


@pytest.mark.parametrize("hold", ["zero", "linear"])
def test_random_plants_return_from_sampling(hold):
    rng = np.random.default_rng(2)
    for _ in range(10):
        den = np.poly(-rng.uniform(0.1, 3, rng.integers(1, 4)))
        plant = TransferFunction(1e-9 * rng.normal(size=len(den) - 1), den, delay=0.4)
        sampled = plant.sample(0.2, hold)
        if hold == "zero":
            peer = signal.cont2discrete((1e9 * plant.num, den), 0.2)
            assert np.allclose(1e9 * sampled.num, peer[0][0, 1:])
        for form in (sampled, sampled.to_polynomial()):
            back = form.to_continuous(hold).frequency_response(W).value
            assert np.allclose(back, plant.frequency_response(W).value, atol=0)


def test_a_negative_real_pole_has_no_continuous_twin():
    with pytest.raises(ValueError, match=r"-0\.5 is real and not positive"):
        Polynomial(a=[0.5], b=[1]).to_continuous()


def test_continuous_responses_and_exports():
    t = np.linspace(0, 20, 50)
    assert np.allclose(LAG.step_response(t + 1.3).y, signal.step(([3, 2], [4, 2, 1]), T=t)[1])
    exact = signal.freqs([3, 2], [4, 2, 1], W)[1] * np.exp(-1.3j * W)
    assert np.allclose(LAG.frequency_response(W).value, exact)
    assert np.allclose(LAG.to_scipy(pade=6).freqresp(W)[1], exact)
    assert np.allclose(LAG.to_control(pade=6)(1j * W), exact)
    assert np.allclose(LAG.to_innovations(pade=6).frequency_response(W).value, exact)
    assert (LAG.gain(), TransferFunction([1], [1, 0]).gain()) == (2, np.inf)
    assert pickle.loads(pickle.dumps(LAG)).step_response().y[-1] == pytest.approx(2, rel=0.01)
    with pytest.raises(ValueError, match="pade="):
        LAG.to_scipy()


def test_prediction_is_the_kalman_filters_at_any_horizon():
    model = Polynomial([-0.9], [1], [0.5], noise_cov=1)
    y = model.simulate(U, noise=True, seed=3)
    e = signal.lfilter([1, -0.9], [1, 0.5], y - model.simulate(U))
    h = signal.lfilter([1, 0.5], [1, -0.9], np.eye(1, 5)[0])
    data = Data(y, U, u0=0)
    for k in (1, 2, 5):
        expected = y - signal.lfilter(h[:k], 1, e)
        assert np.allclose(model.predict_ahead(data, k, initial="rest"), expected)
    y[np.r_[50:53, 80:200:7]] = np.nan
    exact = jaxid.kalman_filter(model.to_state_space(), y, U).innovations.ravel()
    errors = y - model.predict_ahead(Data(y, U))
    assert np.allclose(errors[45:], exact[45:], equal_nan=True)
    assert np.allclose(Innovations.of(model.to_state_space()).spectrum(W), model.spectrum(W))


def test_an_unstable_predictor_is_mirrored():
    system = Polynomial(b=[1.0], f=np.poly([1.25, 0.5])[1:]).realise(1)
    with xla.precision():
        stable, ratio = jax.jit(predictor.stabilised)(system, np.array([4.0]))
    poles = np.linalg.eigvals(np.asarray(stable.A) - np.asarray(stable.K) @ system.C)
    assert np.sort(poles) == pytest.approx([0.5, 0.8])
    assert np.asarray(ratio) == pytest.approx(1.25**2)


def test_a_pandas_index_gives_the_times_of_a_simulation():
    timed = pd.Series(U, pd.date_range("2025", periods=200, freq="250ms"))
    assert np.allclose(LAG.simulate(timed), LAG.simulate(U, dt=0.25))


def test_a_simulation_starts_at_rest():
    model = Polynomial([-0.9], [1], [0.5], offset=300, u0=2)
    assert np.allclose(model.simulate(np.full(9, 2)), 300)
    assert np.allclose(model.simulate(np.full(9, 3), u0=3), 310)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TransferFunction([1, 0, 0], [1, 1]), "lower degree"),
        (lambda: TransferFunction([1], [1, 1], delay=-1), "zero or more"),
        (lambda: TransferFunction([1], [1, 1], delay=0.5, dt=1), "multiple of dt"),
        (lambda: Polynomial(b=[[1], [2]], f=[0.5]), "1 by 2"),
        (lambda: LAG.simulate(U), "give dt"),
        (lambda: MIXED.simulate(U), "2 inputs"),
        (lambda: Polynomial(b=[1]).predict_ahead(Data(U, U, dt=2)), "dt = 1"),
        (lambda: Polynomial(b=[1]).predict_ahead(Data(U, U), 0), "horizon"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
