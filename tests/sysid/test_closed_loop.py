import numpy as np
import pytest
from scipy.signal import lfilter

import jaxid
from jaxid import Data
from jaxid.sysid.study import Study


def loop(pole, gain, seed):
    """y = 0.5 / (q - pole) u + v under u = r - gain y, where v is coloured."""
    r, e = np.random.default_rng(seed).normal(size=(2, 1000))
    v, closed = lfilter([0.5], [1, -0.9], e), [1, 0.5 * gain - pole]
    y = lfilter([0, 0.5], closed, r) + lfilter([1, -pole], closed, v)
    return Data(y, r - gain * y)


def test_feedback_is_detected_and_the_intervals_cover():
    fits = [jaxid.oe(loop(0.7, 1, seed), 1, 1) for seed in range(40)]
    assert all("d" in fit.params for fit in fits)
    scores = np.array([(f.params["b"][0] - 0.5) / f.stderr["b"][0] for f in fits])
    assert abs(scores.mean()) < 0.5
    assert np.mean(np.abs(scores) < 1.96) >= 0.875


def test_an_open_loop_is_not_taken_for_a_closed_one():
    inputs = [jaxid.prbs(1000, hold=5), jaxid.chirp(1000, (0.01, 1)), jaxid.multisine(1000, (0, 1))]
    inputs += [jaxid.multisine(1000, period=60, seed=1), np.sign(np.sin(np.arange(1000) / 16))]
    for seed in range(20):
        noise = lfilter([0.1], [1, -0.95], np.random.default_rng(seed).normal(size=1000))
        for u in [*inputs, jaxid.random_gaussian(1000, band=(0, 0.8), seed=seed + 99)]:
            study = Study(Data(lfilter([0, 1], [1, -0.9], u) + noise, u), "auto")
            study.expect(direct=False)
            assert not study.feedback


def test_feedback_within_a_sample_is_detected_under_a_held_setpoint():
    r, v = (
        jaxid.prbs(1000, hold=20),
        lfilter([0.02], [1, -0.99], np.random.default_rng(0).normal(size=1000)),
    )
    y = lfilter([0, 0.05], [1, -0.85], r) + lfilter([1, -0.9], [1, -0.85], v)
    assert "d" in jaxid.oe(Data(y, r - y), 1, 1).params


def test_a_relay_is_feedback():
    v = lfilter([0.1], [1, -0.95], np.random.default_rng(0).normal(size=1000))
    y, u, state = np.zeros(1000), np.ones(1000), 0.0
    for k in range(1000):
        y[k] = state + v[k]
        u[k] = u[k - 1] if abs(y[k]) < 0.3 else -np.sign(y[k])
        state = 0.9 * state + 0.1 * u[k]
    fit = jaxid.oe(Data(y, u), 1, 1)
    assert "d" in fit.params
    assert abs(fit.params["f"][0] + 0.9) < 3 * fit.stderr["f"][0]
    assert "d" not in jaxid.oe(Data(y, u), 1, 1, feedback=False).params


def test_a_process_model_gains_a_disturbance():
    fit = jaxid.procest(loop(0.7, 1, 0), "P1")
    for name, value in {"Kp": 0.5 / 0.3, "Tp1": -1 / np.log(0.7)}.items():
        assert abs(fit.params[name] - value) < 3 * fit.stderr[name]


@pytest.mark.parametrize(
    "estimate",
    [
        lambda data: jaxid.oe(data, 1, 1),
        lambda data: jaxid.procest(data, "P1"),
        jaxid.ssest,
    ],
)
def test_an_unstable_plant_is_found_and_scored_by_prediction(estimate):
    fit = estimate(loop(1.1, 1, 0))
    sampled = fit.model if fit.model.dt else fit.model.sample(1)
    assert np.abs(sampled.poles()).max() == pytest.approx(1.1, abs=0.075)  # 3 errors
    score = jaxid.compare(loop(1.1, 1, 1), fit)
    assert score.horizon == 1
    assert score.rmse == pytest.approx(0.55, rel=0.06)  # the all-pass factor 1.1 times the noise
