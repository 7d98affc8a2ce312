"""Optima of the public data sets, with default tolerances."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxid
from tests import systems


def test_pinene_from_zero(data):
    t, y = systems.table(data / "cops" / "pinene.csv")
    model = jaxid.ode(systems.pinene, [100, 0, 0, 0, 0], t0=0)
    fit = jaxid.fit(model, t, y, np.zeros(5), bounds=(0, None))
    assert fit.success and fit.rss == pytest.approx(19.872167, abs=5e-7)
    assert_allclose(1e5 * fit.params, [5.925849, 2.963402, 2.047284, 27.44679, 3.997950], rtol=3e-7)


def test_gas_oil_from_zero(data):
    t, y = systems.table(data / "cops" / "gasoil.csv")
    fit = jaxid.fit(jaxid.ode(systems.gas_oil, [1, 0], solver="nonstiff"), t, y, np.zeros(3))
    assert fit.success and fit.rss == pytest.approx(5.2365958e-3, abs=5e-11)
    assert_allclose(fit.params, [11.84674, 8.34452, 1.00144], atol=5e-6)


def test_marine(data):
    t, y = systems.table(data / "cops" / "marine.csv")
    model, start = (
        jaxid.ode(systems.marine, lambda p: p["y0"], solver="nonstiff"),
        {"g": np.zeros(7), "m": np.zeros(8)},
    )
    fit = jaxid.fit(model, t, y, start | {"y0": y[0]}, bounds=dict.fromkeys(start, (0, None)))
    assert fit.success and fit.rss == pytest.approx(1.974653e7, abs=5)
    assert [name for name, flag in fit.at_bound.items() if flag] == ["m[5]"]


def test_lynx_and_hare(data):
    t, y = systems.table(data / "lynx_hare" / "hudson-bay-lynx-hare.csv")
    model = jaxid.ode(
        systems.lotka_volterra, lambda p: p[4:], lambda t, y, u, p: jnp.log(y), t0=1900
    )
    fit = jaxid.fit(model, t, np.log(y[:, ::-1]), np.array([1, 0.05, 1, 0.05, 30, 4]))
    assert fit.success and fit.rss == pytest.approx(2.0186612, abs=5e-8)
    assert_allclose(fit.params, [0.540159, 0.0271654, 0.796386, 0.0236946, 34.6024, 5.84451], 2e-6)


def test_tclab_exactly_and_by_backward_euler(data):
    t, columns = systems.table(data / "tclab" / "tclab_sine_test_5min_period.csv")
    y, power = columns[:, 0], columns[:, 2]
    start, known = {"Ua": 0.05, "Ub": 0.02, "CH": 5.0, "CS": 0.5}, {"ambient": y[0]}
    model = jaxid.ode(systems.heater, [y[0]] * 2, lambda t, x, u, p: x[1])
    fit = jaxid.fit(model, jaxid.Experiment(t, power, constants=known), y, start)
    # SciPy's least squares on the matrix exponential gives these two figures.
    assert fit.success and fit.rss == pytest.approx(60.832859, abs=1e-6)
    assert fit.params["Ua"] == pytest.approx(0.04167183, abs=1e-8)
    assert [name for name, flag in fit.identified.items() if flag] == ["Ua"]

    def backward_euler(k, x, u, p):
        a, b, c = (
            u[0] * rate for rate in (p["Ua"] / p["CH"], p["Ub"] / p["CH"], p["Ub"] / p["CS"])
        )
        hot = (x[0] + u[0] * 0.032 * u[1] / p["CH"] + b * x[1] / (1 + c)) / (1 + a + b / (1 + c))
        return [hot, (x[1] + c * hot) / (1 + c)]

    model = jaxid.discrete(backward_euler, [0, 0], lambda k, x, u, p: x[1] + y[0])
    ahead = np.column_stack([np.diff(t, append=t[-1]), np.roll(power, -1)])
    fit = jaxid.fit(model, (None, ahead), y, start)
    assert (round(fit.rss, 1), round(fit.params["Ua"], 5)) == (53.8, 0.04171)


def test_boehm_has_its_published_likelihood(data):
    t, y = systems.boehm_data(data)
    model = jaxid.ode(systems.boehm, systems.BOEHM_START, systems.boehm_output)
    misfit = (y - model(systems.BOEHM_RATES, t)) / systems.BOEHM_NOISE
    cost = np.sum(misfit**2 / 2 + np.log(np.sqrt(2 * np.pi) * systems.BOEHM_NOISE))
    assert cost == pytest.approx(138.2220, abs=5e-5)


def test_theophylline_in_one_joint_fit_agrees_with_the_closed_form(data):
    def absorption(t, x, u, p):
        return [-p["ka"] * x[0], p["ka"] * x[0] - p["ke"] * x[1]]

    def closed(p, x):
        (t, dose), (ke, ka, clearance) = x, p.values()
        return dose * ke * ka * (jnp.exp(-ke * t) - jnp.exp(-ka * t)) / (clearance * (ka - ke))

    subjects = [
        s for _, s in pd.read_csv(data / "pharmacokinetics" / "Theoph.csv").groupby("Subject")
    ]
    model = jaxid.ode(
        absorption, [0, 0], lambda t, x, u, p: x[1] * p["ke"] / p["Cl"], solver="nonstiff"
    )
    runs = [(jaxid.Experiment(s.Time, doses=[(0, [s.Dose.iloc[0], 0])]), s.conc) for s in subjects]
    start, options = {"ke": 0.1, "ka": 1.5, "Cl": 0.04}, {"local": "Cl", "log": ("ke", "ka", "Cl")}
    found = jaxid.fit_joint(model, runs, start, **options)
    runs = [((s.Time, s.Dose.iloc[0]), s.conc) for s in subjects]
    exact = jaxid.fit_joint(closed, runs, start, **options)
    assert found.success and found.params["Cl"].shape == (12,)
    for name in start:
        assert_allclose(found.params[name], exact.params[name], rtol=1e-7)
        assert_allclose(found.stderr[name], exact.stderr[name], rtol=1e-6)


def test_cascaded_tanks_with_overflow(data):
    """The structure is the one that bench/tanks.py chooses on the training record."""
    assert systems.score_tanks(data, without=("curve", "leak2")) <= 0.30
