import pickle

import jax
import numpy as np
import pytest
from scipy import signal

import jaxid
from jaxid import Data, procest

N = 1000
U, E = jaxid.prbs(N, hold=7), np.random.default_rng(0).normal(size=N)


def response(num, den, delay=0.0, u=U):
    """A plant's samples, from SciPy on a grid ten times as fine."""
    late = np.append(np.zeros(round(10 * delay)), np.repeat(u, 10))[: 10 * len(u)]
    return signal.dlsim(signal.cont2discrete(signal.tf2ss(num, den), 0.1), late)[1][::10, 0]


def distance(fit, **truth):
    return max(np.max(np.abs(fit.params[k] - v) / fit.stderr[k]) for k, v in truth.items())


LAG = Data(response([2], [5, 1], 3.7) + 0.05 * E, U)


@pytest.mark.parametrize("delay", [0.0, 3.7, 45.0])
def test_a_delay_is_found_to_a_fraction_of_a_sample(delay):
    u = jaxid.prbs(N + 200, hold=7)
    clean = response([2], [5, 1], delay, u)
    for seed in range(5):  # the minimum often lies on the corner at a whole delay
        y = 300 + clean[200:] + 0.05 * np.random.default_rng(seed).normal(size=N)
        fit = procest(Data(y + 50 * np.exp(-np.arange(N) / 5), u[200:] + 40), "P1D")
        assert list(fit.params) == ["Kp", "Tp1", "Td"]
        assert distance(fit, Kp=2, Tp1=5, Td=delay) < 3.5
        assert fit.stderr["Td"] < 0.05
        assert delay == 0 or not fit.at_bound["Td"]


def test_times_are_in_the_users_units(no_compilation):
    slow = procest(LAG, "P1D").params
    with no_compilation():
        fast = procest(Data(LAG.y, U, dt=0.001), "P1D").params
    assert fast == pytest.approx({k: v * (1 if k == "Kp" else 1e-3) for k, v in slow.items()})


@pytest.mark.parametrize("start", [0, 10])
def test_a_step_test_gives_the_gain(start):
    u = jaxid.steps(N, [20, 30], at=[start])
    y = 50 + response([2], [80, 1], 12.5, u - 20) + 0.3 * E
    fit = procest(Data(y, u, u0=None if start else 20), "P1D")
    assert distance(fit, Kp=2, Tp1=80, Td=12.5) < 3
    assert fit.stderr["Kp"] < 0.02
    assert np.std(fit.model.simulate(u) - y) < 0.31


@pytest.mark.parametrize(
    ("name", "truth", "num", "den"),
    [
        ("P0D", {"Kp": -3, "Td": 6}, [-3], [1]),
        ("P2DZ", {"Kp": 2, "Tp1": 11, "Tp2": 4, "Tz": -4, "Td": 29.3}, [-8, 2], [44, 15, 1]),
        ("P3U", {"Kp": 1, "Tw": 5, "Zeta": 0.2, "Tp3": 3}, [1], np.convolve([25, 2, 1], [3, 1])),
    ],
)
def test_process_models(name, truth, num, den):
    fit = procest(Data(response(num, den, truth.get("Td", 0)) + 0.05 * E, U), name)
    assert list(fit.params) == list(truth)
    assert distance(fit, **truth) < 3.5


@pytest.mark.parametrize("name", ["P0", "P0I", "P0IZ", "P1Z", "P1DIZ", "P2UZ", "P3DIUZ"])
def test_each_name_has_its_transfer_function(name):
    p = {"Kp": 2, "Tz": 3, "Td": 1.5, "Tw": 2, "Zeta": 0.3, "Tp1": 5, "Tp2": 4, "Tp3": 0.5}
    s, lags = 0.7j, range(2 * ("U" in name), int(name[1]))
    factors = {"Z": 1 + 3 * s, "D": np.exp(-1.5 * s), "I": 1 / s, "U": 1 / (1 + 1.2 * s + 4 * s**2)}
    expected = 2 * np.prod(
        [factors[k] for k in name[2:]] + [1 / (1 + p[f"Tp{k + 1}"] * s) for k in lags]
    )
    assert jaxid.process_model(name).system(p).frequency_response(0.7).value == pytest.approx(
        expected
    )


def test_a_process_model_is_a_plain_function():
    model, t = jaxid.process_model("P1D"), np.arange(100.0)
    p = {"Kp": 2.0, "Tp1": 5.0, "Td": 3.7}
    assert np.allclose(model(p, (t, U[:100])), response([2], [5, 1], 3.7, U[:100]))
    by_input = jax.grad(lambda u: model(p, (t, u))[-1])(U[:100])
    assert np.allclose(by_input[::-1], response([2], [5, 1], 3.7, np.eye(1, 100)[0]), atol=1e-5)


def test_servo_axis():
    den = np.poly([-1 / 20, -1 / 0.8, -1 / 0.3]) * 20 * 0.8 * 0.3
    speed = procest(Data(response([3], den) + 0.01 * E, U, dt=0.001), "P1").params
    assert speed == pytest.approx({"Kp": 3, "Tp1": 0.021}, rel=0.1)
    position = procest(Data(9 + response([3], [20, 1, 0]) + E, U + 0.2, dt=0.001), "P1I")
    assert distance(position, Kp=3000, Tp1=0.02) < 3
    assert position.model.u0 == pytest.approx(0.2, abs=1e-3)
    square = np.sign(np.sin((np.arange(N) + 0.5) / 25))
    swung = procest(Data(response([3], [20, 1, 0], u=square) + E, square, dt=0.001), "P1I")
    assert distance(swung, Kp=3000, Tp1=0.02) < 3
    backward = signal.lfilter([3 / 21], [1, -20 / 21], U)
    discrete = jaxid.arx(Data(backward, U), 1, 1, nk=0).params
    assert np.allclose([*discrete["a"], *discrete["b"]], [-20 / 21, 3 / 21])


def test_a_disturbance_and_a_focus():
    c, d = [1, 0.5, 0.2], [1, -1.5, 0.7]
    data = Data(response([2], [5, 1], 3.7) + signal.lfilter(c, d, 0.05 * E), U)
    fit = procest(data, "P1D", disturbance="arma2")
    assert distance(fit, Kp=2, Tp1=5, Td=3.7, c=c[1:], d=d[1:]) < 3.5
    assert jaxid.residual_tests(data, fit)
    simulating = pickle.loads(
        pickle.dumps(procest(data, "P1D", disturbance="arma2", focus="simulation"))
    )
    assert simulating.params == pytest.approx(procest(data, "P1D").params)
    assert np.allclose(simulating.model.d, d[1:], atol=0.08)
    benchmark = signal.lfilter([0, 1, 0.5], d, U) + signal.lfilter([1], d, E)
    assert procest(Data(benchmark, U), "P1D", disturbance="arma2").success


def test_a_band_leaves_out_what_lies_beyond_it():
    drift = 20 * np.sin(np.arange(N) / 300)
    fit = procest(Data(LAG.y + drift, U), "P1D", focus=(0.1, None))
    assert fit.params == pytest.approx({"Kp": 2, "Tp1": 5, "Td": 3.7}, rel=0.02)


def test_known_and_bounded_parameters():
    assert procest(LAG, "P1D", bounds={"Td": (5, 9)}).params["Td"] == 5
    known = procest(LAG, "P1D", fixed={"Td": 3.7})
    assert (known.params["Td"], known.stderr["Td"]) == (3.7, 0)
    assert distance(known, Kp=2, Tp1=5) < 3


def test_a_structure_for_each_pair():
    other = jaxid.prbs(N, hold=3, seed=5)
    y = LAG.y + response([-1], [30, 1], u=other)
    fit = procest(
        Data(np.c_[y, 100 * (4 * other + E)], np.c_[U, other]), [["P1D", "P1"], [None, "P0"]]
    )
    (first, second), (none, static) = fit.params["G"]
    assert first == pytest.approx({"Kp": 2, "Tp1": 5, "Td": 3.7}, rel=0.02)
    assert second == pytest.approx({"Kp": -1, "Tp1": 30}, rel=0.1)
    assert (none, static) == ({}, pytest.approx({"Kp": 400}, rel=0.03))


def test_slow_inputs_are_told_apart():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        pulse = jaxid.steps(N, [0, 1, 0], at=[100, 250])
        wander = signal.lfilter([0.02], np.poly([0.95, 0.9]), rng.normal(size=N))
        y = response([2], [40, 1], 24, pulse) + response([-3], [70, 1], u=wander) + 0.02 * E
        u = np.c_[pulse, wander]
        fit = procest(
            Data(np.c_[y, 4 * wander + rng.normal(size=N)], u), [["P1D", "P1"], [None, "P0"]]
        )
        first, second = fit.params["G"][0]
        assert first == pytest.approx({"Kp": 2, "Tp1": 40, "Td": 24}, rel=0.02)
        assert second == pytest.approx({"Kp": -3, "Tp1": 70}, rel=0.02)


def test_one_sine_shows_the_plant_if_its_start_is_known():
    u = 1 + np.sin(np.arange(N) / 48)
    y = 20 + response([2], [80, 1], 12.5, u) + 0.05 * E
    assert distance(procest(Data(y, u, u0=0), "P1D"), Kp=2, Tp1=80, Td=12.5) < 3
    with pytest.raises(ValueError, match="exciting of order 2"):
        procest(Data(y, u), "P1D")


def test_a_staircase_need_not_begin_at_rest():
    u = jaxid.steps(N + 150, [0, 1, 2, 3, 4, 5], at=[80, 170, 400, 600, 800])
    y = response([2], [80, 1], 12.5, u)[150:] + 0.05 * E
    assert distance(procest(Data(y, u[150:]), "P1D"), Kp=2, Tp1=80) < 3


def test_uneven_times():
    rng = np.random.default_rng(3)
    t, u = np.cumsum(rng.uniform(0.3, 1.7, 300)), U[:300]
    since = (t[:, None] - t - 3.7).clip(0)
    y = 2 * (1 - np.exp(-since / 5)) @ np.diff(u, prepend=0)
    fit = procest(Data(y, u, t=t), "P1D")
    assert fit.params == pytest.approx({"Kp": 2, "Tp1": 5, "Td": 3.7}, rel=0.01)


def test_tfest():
    num, den = [0.3, 0.08], [1, 0.12, 0.16]
    fit = jaxid.tfest(Data(response(num, den, 6.4) + 0.1 * E, U, dt=0.1), 2)
    assert distance(fit, num=[3, 8], den=[1.2, 16], Td=0.64) < 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: procest(LAG, "P4"), "0 to 3 poles"),
        (lambda: procest(LAG, "P1U"), "needs 2 or 3 poles"),
        (lambda: procest(LAG, "P1", focus="best"), "focus must be"),
        (lambda: procest(LAG, "P1", disturbance="pink"), "disturbance must be"),
        (lambda: procest(LAG, "P1", bounds={"Td": (0, 1)}), "'Td', which is not a parameter"),
        (lambda: procest(LAG, "P1D", fixed={"Td": -1}), "Td must be zero or more"),
        (lambda: procest(LAG[:5], "P2D"), "too short"),
        (lambda: jaxid.tfest(LAG, 1, 2), "no more zeros"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
