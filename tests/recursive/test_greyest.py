import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxid


def level(p):
    return jaxid.StateSpace(A=1, C=1, Q=p["q"], R=p["r"], P0="diffuse", dt=1)


@pytest.fixture(scope="module")
def nile(data):
    return pd.read_csv(data / "kalman/nile.csv")["volume"].to_numpy(float)


@pytest.mark.parametrize("start", [(1, 1), (1e4, 1e3), (1e8, 1e-2), (1e-2, 1e8)])
@pytest.mark.parametrize("unit", [1, 1e-8])
def test_nile(nile, start, unit):
    p0 = {"r": start[0] * unit**2, "q": start[1] * unit**2}
    fit = jaxid.greyest(level, jaxid.Data(nile * unit), p0)
    assert fit.success
    assert_allclose(
        [fit.params["r"], fit.params["q"]], np.array([15098.52, 1469.176]) * unit**2, 1e-6
    )
    assert fit.loglik == pytest.approx(-632.545625 - 99 * np.log(unit), abs=1e-6)
    assert fit.nobs == 99


def test_errors_are_those_of_the_information_matrix(nile):
    fit = pickle.loads(pickle.dumps(jaxid.greyest(level, nile, {"r": 1e4, "q": 1e3})))

    def slopes(name):
        up, down = (
            jaxid.kalman_filter(level(fit.params | {name: fit.params[name] + h}), nile)
            for h in (0.01, -0.01)
        )
        variance = (up.innovation_cov + down.innovation_cov)[1:, 0, 0] / 2
        mean = (up.predicted - down.predicted)[1:] / np.sqrt(variance)
        spread = (up.innovation_cov[1:] - down.innovation_cov[1:])[:, 0, 0] / variance / np.sqrt(2)
        return np.concatenate([mean, spread]) / 0.02

    columns = np.stack([slopes("r"), slopes("q")])
    assert_allclose(fit.cov, np.linalg.inv(columns @ columns.T), 1e-6)
    assert jaxid.kalman_loglik(fit.model, nile) == pytest.approx(fit.loglik)
    assert_allclose(fit.predict(nile[::-1]), jaxid.kalman_filter(fit.model, nile[::-1]).predicted)
    assert fit.plot().axes


def test_presidents(data):
    approval = pd.read_csv(data / "kalman/presidents.csv")["value"]

    def build(p):
        return jaxid.StateSpace(A=p["phi"], C=1, D=p["mean"], Q=p["q"], P0="stationary", dt=0.25)

    record = jaxid.Data(approval, np.ones(len(approval)), dt=0.25)
    fit = jaxid.greyest(build, record, {"phi": 0, "mean": 0, "q": 1})
    assert_allclose(list(fit.params.values()), [0.82415, 56.1504, 85.469], 2e-5)
    assert fit.loglik == pytest.approx(-416.8923, abs=1e-4)
    assert fit.nobs == 114


def test_armadillo_house(data):
    table = pd.read_csv(data / "armadillo_house/armadillo_data_H2.csv")[:-1]
    record = jaxid.Data(
        table["T_int"], table[["T_ext", "P_hea"]], t=table["Time"] / 86400, hold="linear"
    )

    def build(p):
        outer, inner = 1 / p["Ro"], 1 / p["Ri"]
        capacities = jnp.array([[p["Cw"]], [p["Ci"]]])
        return jaxid.StateSpace(
            A=jnp.array([[-outer - inner, inner], [inner, -inner]]) / capacities,
            B=jnp.array([[outer, 0], [0, 1]]) / capacities,
            C=[0, 1],
            Q=[p["sw"] ** 2, 0],
            R=p["sv"] ** 2,
            m0=[p["Tw"], 26.7],
            P0=0.1**2,
            dt=None,
        )

    p0 = {"Ro": 0.01, "Ri": 0.001, "Cw": 100, "Ci": 10, "sw": 0.1, "sv": 0.01, "Tw": 25}
    fit = jaxid.greyest(build, record, p0, log=list(p0)[:-1])
    published = [0.017593, 0.001984, 169.6, 18.95, 0.5213, 0.03433, 26.59]
    assert_allclose(list(fit.params.values()), published, 5e-4)
    assert fit.loglik == pytest.approx(331.0576, abs=1e-4)


def test_uneven_times_match_the_closed_form():
    rng = np.random.default_rng(0)
    t = np.cumsum(rng.exponential(size=100))
    y = np.cumsum(np.sqrt(2 * np.diff(t, prepend=0)) * rng.normal(size=100))
    records = [jaxid.Data(y[:50], t=t[:50]), jaxid.Data(y[50:], t=t[50:] + 1.7e9)]
    fit = jaxid.greyest(lambda q: jaxid.StateSpace(A=0, C=1, Q=q, dt=None), records, 1.0)
    rate = np.mean(np.delete(np.diff(y) ** 2 / np.diff(t), 49))
    assert_allclose([fit.params, fit.stderr], [rate, rate * np.sqrt(2 / 98)], 1e-5)


def test_two_outputs_with_gaps_match_the_closed_form():
    """Where only the second has gaps, the likelihood is that of the first and of a regression."""
    y = np.random.default_rng(0).normal(size=(100, 2)) @ [[2, 1], [0, 1]]
    y[70:, 1] = np.nan

    def white(p):
        return jaxid.StateSpace(0, C=[[0], [0]], R=[[p[0], p[1]], [p[1], p[2]]], m0=0, dt=1)

    (slope,), (rss,), *_ = np.linalg.lstsq(y[:70, :1], y[:70, 1])
    first = np.mean(y[:, 0] ** 2)
    fit = jaxid.greyest(white, y, np.array([1.0, 0, 1]))
    assert_allclose(fit.params, [first, slope * first, rss / 70 + slope**2 * first], 1e-7)


def test_a_variance_that_belongs_at_zero():
    y = np.resize([1.0, -1.0], 100)
    fit = jaxid.greyest(level, y, {"r": 3.0, "q": 3.0})
    assert fit.success
    assert fit.at_bound["q"]
    assert_allclose([fit.params["r"], fit.params["q"]], [np.var(y, ddof=1), 0], 1e-7)


def test_a_model_without_noise_is_simulated():
    u = np.random.default_rng(0).normal(size=50)
    y = np.convolve(u, [0, *0.5 ** np.arange(50)])[:50]
    fit = jaxid.greyest(lambda a: jaxid.StateSpace(a, 1, 1, m0=0, dt=1), jaxid.Data(y, u), 0.1)
    assert fit.params == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("record", "p0", "message"),
    [
        (jaxid.Data([1, 2, 3]), {"q": -1, "r": 1}, "Q is not a covariance"),
        (jaxid.Data([1, 2, 3]), {"q": 0, "r": 0}, "no noise"),
        (jaxid.Data([1, 2, 3], dt=2), {"q": 1, "r": 1}, "dt = 1, but .* 2 apart"),
        (jaxid.Data([1, 2, 3, 4], t=[0, 1, 2, 4]), {"q": 1, "r": 1}, "gaps"),
        (jaxid.Data([1, 2, 3], [1, 1, 1]), {"q": 1, "r": 1}, "u has shape .* 0 inputs"),
    ],
)
def test_bad_input_is_named(record, p0, message):
    with pytest.raises(ValueError, match=message):
        jaxid.greyest(level, record, p0)


def test_a_long_record_in_chunks_has_the_filters_likelihood():
    def level(p):
        return jaxid.StateSpace(A=1, C=1, Q=p["Q"], R=p["R"], dt=1)

    rng = np.random.default_rng(0)
    y = rng.normal(np.cumsum(rng.normal(size=4001)), 2)
    y[[127, 128, 3990]] = np.nan
    fit = jaxid.greyest(level, y, {"Q": 1.0, "R": 1.0})
    assert_allclose(fit.loglik, jaxid.kalman_loglik(fit.model, y), rtol=1e-12)
    assert all(abs(fit.params[k] - v) < 3 * fit.stderr[k] for k, v in {"Q": 1, "R": 4}.items())
