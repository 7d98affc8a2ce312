import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import jaxid
from jaxid import Data, compare


@pytest.mark.parametrize(
    "estimate",
    [
        lambda data: jaxid.arx(data, na=2, nb=2, nk=3),
        lambda data: jaxid.armax(data, na=2, nb=2, nc=2, nk=3),
        lambda data: jaxid.oe(data, nb=2, nf=2, nk=3),
        jaxid.ssest,
    ],
)
def test_hair_dryer(daisy, estimate):
    dryer = daisy("dryer", 0.08)
    fit = estimate(dryer[:500])
    score = compare(dryer[500:], fit)
    assert fit.success
    assert score.horizon is None
    assert score.fit_percent >= 85


def test_hair_dryer_as_a_process(daisy):
    dryer = daisy("dryer", 0.08)
    fit = jaxid.procest(dryer[:500], "P1D")
    assert fit.params == pytest.approx({"Kp": 0.958, "Tp1": 0.374, "Td": 0.221}, abs=0.003)
    assert compare(dryer[500:], fit).fit_percent >= 82


def test_gas_furnace(data):
    frame = pd.read_csv(data / "gas_furnace" / "gas-furnace.csv")
    furnace = Data(frame.CO2, frame.InputGasRate)
    fit = jaxid.bj(furnace, nb=3, nc=0, nd=2, nf=1, nk=3)
    assert fit.params["b"] == pytest.approx([-0.530, -0.380, -0.519], abs=0.003)
    assert fit.params["f"] == pytest.approx([-0.549], abs=0.003)
    assert fit.params["d"] == pytest.approx([-1.532, 0.632], abs=0.003)
    assert fit.noise**2 == pytest.approx(0.0574, abs=0.002)
    assert jaxid.residual_tests(furnace, fit)


def test_cd_player_arm(daisy):
    arm = daisy("CD_player_arm")
    fit = jaxid.ssest(arm[:1024], 2)
    assert fit.success
    assert fit.model.is_stable()
    assert np.all(compare(arm[1024:], fit).fit_percent > [58, 72])
    assert np.all(compare(arm[1024:], jaxid.arx(arm[:1024], 6, 6), horizon=1).fit_percent > 90)


def test_robot_arm(daisy):
    arm = daisy("robot_arm")
    fit = jaxid.ssest(arm[:700], 6)
    assert fit.success
    assert 0.97 < np.abs(fit.model.poles()).max() < 1
    assert compare(arm[700:], fit).fit_percent > 96
    assert compare(arm, fit).horizon is None


def test_tclab_step(data):
    frame = pd.read_csv(data / "tclab" / "tclab_step_test.csv")
    with pytest.raises(ValueError, match=r"'Q1' is constant.*u0="):
        jaxid.procest(Data(frame.T1, frame.Q1, t=frame.Time), "P1D")
    step = Data(frame.T1, frame.Q1, t=frame.Time, u0=0)
    fit = jaxid.procest(step, "P1D")
    assert 50 * fit.params["Kp"] == pytest.approx(frame.T1[-50:].mean() - frame.T1[0], rel=0.02)
    assert compare(step, fit).fit_percent > 98


def test_tclab_sine(data):
    step, sine = (
        Data(frame.T1, frame.Q1, t=frame.Time, u0=0)
        for frame in map(pd.read_csv, sorted((data / "tclab").glob("*.csv"), reverse=True))
    )
    gains = [jaxid.procest(test, "P1D").params["Kp"] for test in (step, sine)]
    assert gains[1] == pytest.approx(gains[0], rel=0.15)


def test_dc_motor(data):
    frame = pd.read_csv(data / "dc_motor" / "arduino_SID.csv")
    step = Data(frame.rpm, frame.pwm, t=frame.time_ms / 1000, u0=0)
    fit = jaxid.procest(step, "P1")
    assert fit.model.simulate(step)[-1] == pytest.approx(710, rel=0.005)
    assert 0.2 < fit.params["Tp1"] < 0.26
    assert fit.noise < 1.1 * frame.rpm[100:].std()  # the quantisation


def test_presidents_with_missing_quarters(data):
    y = pd.read_csv(data / "kalman" / "presidents.csv").iloc[1:, -1].to_numpy()
    seen = np.flatnonzero(~np.isnan(y))
    gaps = np.diff(seen)

    def cost(p):  # the likelihood of each sample given the last one seen
        ratios = (1 - p[0] ** (2 * gaps)) / (1 - p[0] ** 2)
        errors = y[seen[1:]] - p[1] - p[0] ** gaps * (y[seen[:-1]] - p[1])
        return len(seen) * np.log(np.sum(errors**2 / ratios)) + np.log(ratios).sum()

    phi, mean = minimize(cost, [0.8, 55], method="Nelder-Mead", tol=1e-9).x
    fit = jaxid.ar(y, 1)
    assert [-fit.params["a"][0], fit.model.offset[0]] == pytest.approx([phi, mean], rel=1e-5)
