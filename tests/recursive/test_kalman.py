import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxid


def close(ours, theirs, tolerance=1e-9):
    assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def check_against(theirs, model, y, u, start=0):
    filtered, smoothed = jaxid.kalman_filter(model, y, u), jaxid.kalman_smoother(model, y, u)
    close(filtered.mean, theirs.filtered_state.T)
    close(filtered.cov[start:], theirs.filtered_state_cov.T[start:])
    close(smoothed.mean, theirs.smoothed_state.T)
    close(smoothed.cov, theirs.smoothed_state_cov.T)
    for result in (filtered, smoothed):
        close(result.sample_loglik[start:], theirs.llf_obs[start:])
        close(result.loglik, result.sample_loglik.sum())
    return filtered


@pytest.mark.parametrize("gaps", [0, 0.3])
@pytest.mark.parametrize("seed", range(5))
def test_random_models_equal_statsmodels(draw, peer, seed, gaps):
    model, y, u = draw(seed, gaps)
    theirs = peer(model, y, u)
    filtered = check_against(theirs, model, y, u)
    close(jaxid.kalman_loglik(model, y, u), theirs.llf)
    close(filtered.predicted, theirs.forecasts.T)
    close(filtered.innovations, y - theirs.forecasts.T)
    close(filtered.innovation_cov, theirs.forecasts_error_cov.T)
    whole = ~np.isnan(y).any(axis=1)
    close(filtered.normalized[whole], theirs.standardized_forecasts_error.T[whole])
    assert np.array_equal(np.isnan(filtered.normalized), np.isnan(y))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "singular", [{"Q": 0}, {"Q": np.ones((3, 3))}, {"R": 0}, {"R": np.ones((2, 2))}, {"P0": 0}]
)
def test_singular_covariances(draw, peer, seed, singular):
    model, y, u = draw(seed, 0.2, **singular)
    filtered = check_against(peer(model, y, u), model, y, u)
    close(jaxid.kalman_loglik(model, y, u), filtered.loglik, 1e-11)


@pytest.mark.parametrize("seed", range(5))
def test_diffuse_start_is_exact(draw, peer, seed):
    model, y, u = draw(seed, 0.3, m0=None, P0="diffuse", R=[1.0, 2.0])
    theirs = peer(model, y, u)
    filtered = check_against(theirs, model, y, u, theirs.nobs_diffuse)
    assert np.isinf(filtered.stderr[: theirs.nobs_diffuse - 1]).all()
    assert np.isnan(filtered.normalized).sum() == np.isnan(y).sum() + 3


@pytest.mark.parametrize(
    "kind",
    [
        {"varying": True, "m0": None, "P0": "stationary"},
        {"states": 9, "outputs": 10},
        {"states": 40},
    ],
)
def test_other_kinds_of_model(draw, peer, kind):
    model, y, u = draw(0, 0.1, **kind)
    check_against(peer(model, y, u), model, y, u)


@pytest.mark.parametrize(("states", "outputs"), [(9, 10), (40, 2)])
def test_large_models_fall_back_where_pivots_cancel(draw, peer, states, outputs):
    model, y, u = draw(0, 0.1, states, outputs, Q=np.ones((states, states)), P0=0)
    close(jaxid.kalman_filter(model, y, u).mean, peer(model, y, u).filtered_state.T)
    # Sensors that repeat each other are one sensor with less noise.
    model = model.replace(C=model.C[[0] * outputs], D=0, R=1e-16, P0=1)
    one = model.replace(C=model.C[:1], D=0, R=1e-16 / outputs)
    ours = jaxid.kalman_filter(model, y[:, [0] * outputs], u)
    close(ours.mean, peer(one, y[:, :1], u).filtered_state.T)


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_likelihood_of_a_large_model_with_many_outputs(draw, peer, gaps):
    model, y, u = draw(0, gaps, states=40, outputs=30, R=np.linspace(0.5, 2, 30))
    close(jaxid.kalman_loglik(model, y, u), peer(model, y, u).llf, 1e-11)


@pytest.mark.parametrize("change", [{}, {"R": np.eye(10) + 0.5}, {"R": [0, *[1] * 9]}])
def test_many_outputs_with_independent_noise_or_not(draw, peer, change):
    model, y, u = draw(0, 0.3, 9, 10, **{"R": np.linspace(0.5, 2, 10)} | change)
    theirs = peer(model, y, u)
    close(check_against(theirs, model, y, u).innovation_cov, theirs.forecasts_error_cov.T)


def test_an_overflow_is_reported(draw):
    model, y, u = draw(0, A=np.diag([1e4, 0.5, 0.5]), C=[[0, 1, 0], [0, 0, 1]])
    with pytest.warns(jaxid.FitWarning, match="failed at sample 39: the state overflowed"):
        jaxid.kalman_filter(model, y, u)
    with pytest.warns(jaxid.FitWarning, match="overflowed"):
        jaxid.kalman_loglik(model, y, u)


def test_nile(data):
    flow = pd.read_csv(data / "kalman/nile.csv")["volume"]
    model = jaxid.StateSpace(A=1, C=1, Q=1469.1, R=15099, P0="diffuse", dt=1)
    result = jaxid.kalman_filter(model, flow)
    assert result.loglik == pytest.approx(-632.545625, abs=1e-6)
    assert result.innovations.shape == (100,)
    close([result.mean[0, 0], result.cov[0, 0, 0]], [1120, 15099], 1e-14)


def test_clark_gdp(data, peer):
    gdp = np.log(pd.read_csv(data / "kalman/clark1987_gdp.csv")["gdp"])
    published = pd.read_csv(data / "kalman/clark1987_filtered_states.csv").iloc[:, 1:]
    A = np.array([[1, 0, 0, 1], [0, 1.531659, -0.585422, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
    Q = np.square([0.005539, 0.006164, 0, 0.000184])
    model = jaxid.StateSpace(A, C=[1, 1, 0, 0], Q=Q, m0=0, P0=100 * A @ A.T, dt=0.25)
    result = jaxid.kalman_filter(model, gdp)
    assert result.sample_loglik[20:].sum() == pytest.approx(578.52089, abs=1e-5)
    # The published states come from parameters with more digits than were printed.
    assert_allclose(result.mean[20:, [0, 1, 3]], published, atol=5e-5)
    theirs = peer(model, gdp.to_numpy()[:, None], np.zeros((len(gdp), 0)))
    close(result.mean, theirs.filtered_state.T, 1e-8)


def test_continuous_model_on_even_and_uneven_times(draw):
    model, y, u = draw(0, 0.3, dt=None)
    model = model.replace(A=model.A - np.eye(3))
    u, t = np.repeat(u[::4], 4, axis=0), 0.1 * np.arange(len(y))
    keep = np.isin(np.arange(len(y)) % 4, [0, 1])
    y[~keep] = np.nan
    expected = jaxid.kalman_filter(model.sample(0.1), y, u)
    close(jaxid.kalman_filter(model, jaxid.Data(y, u, dt=0.1)).mean, expected.mean)
    dates = np.datetime64("2020-01-01") + np.round(1000 * t[keep]).astype("timedelta64[ms]")
    close(jaxid.kalman_filter(model, y[keep], u[keep], t=dates).cov, expected.cov[keep])


def test_a_start_that_is_partly_stationary():
    A, P0 = np.diag([1, 0.5]), ["diffuse", "stationary"]
    model = jaxid.StateSpace(A, [0, 1], np.eye(2), Q=3, P0=P0, dt=1)
    nothing = np.full((2, 2), np.nan)
    result = jaxid.kalman_filter(model, jaxid.Data(nothing, [7, 7], u0=1))
    close(result.cov[0], np.diag([np.inf, 4]))
    close(result.mean[:, 1], [2, 8])


def test_containers_and_dtypes(draw):
    model, y, u = draw(0, 0.3)
    y = np.round(y)
    expected = jaxid.kalman_filter(model, y, u).mean
    masked = np.ma.array(np.nan_to_num(y).astype(np.int8), mask=np.isnan(y))
    for given in (masked, y.astype(np.float32), y.tolist(), pd.DataFrame(y).astype("Int64")):
        close(jaxid.kalman_filter(model, given, pd.Series(u[:, 0])).mean, expected)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ({}, {"y": np.ones((2, 200))}, r"y has shape \(2, 200\), but C has 2 outputs"),
        ({}, {"y": np.full((200, 2), np.inf)}, r"y\[0, 0\] is infinite"),
        ({}, {"u": None}, "u is required"),
        ({}, {"u": np.ones(199)}, "u has shape"),
        ({}, {"u": np.full(200, np.nan)}, r"u\[0\] is not finite"),
        ({}, {"t": np.arange(200) ** 1.5}, "uneven"),
        ({"dt": None}, {}, "give t="),
        ({"dt": None}, {"t": -np.arange(200)}, "t must rise"),
        ({"C": np.ones((9, 2, 3))}, {}, "C varies over 9 samples"),
    ],
)
def test_bad_data_are_named(draw, kind, change, message):
    model, y, u = draw(0, **kind)
    with pytest.raises(ValueError, match=message):
        jaxid.kalman_filter(model, **{"y": y, "u": u} | change)
