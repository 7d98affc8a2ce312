"""`linear_fit`, its regressors, and the linearised estimate."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import io, signal

import jaxid
from jaxid import regressors
from tests import nist
from tests.cases import (
    LINE_DESIGN,
    LINE_START,
    T,
    decay,
    decay_data,
    flat,
    line,
    line_data,
    linear_solution,
)

NIST = "Norris Pontius NoInt1 NoInt2 Filip Longley Wampler1 Wampler2 Wampler3 Wampler4 Wampler5"


@pytest.mark.filterwarnings("ignore:.*rank-deficient")  # statsmodels, on Filip
@pytest.mark.parametrize("name", NIST.split())
def test_nist_has_as_many_digits_as_the_peers(data, name):
    text = (data / "nist_linear" / f"{name}.dat").read_text()
    values, errors = np.array(re.findall(r"^\s+B\d+\s+(\S+)\s+(\S+)", text, re.M), float).T
    table = np.loadtxt(text.splitlines()[60:])
    y, X = table[:, 0], table[:, 1:]
    if name == "Longley":
        X = sm.add_constant(X)
    elif not name.startswith("NoInt"):
        X = regressors.polynomial(X, len(values) - 1)
    fit = jaxid.linear_fit(X, y)
    peers = [nist.digits(p, values) for p in (np.linalg.lstsq(X, y)[0], sm.OLS(y, X).fit().params)]
    assert nist.digits(fit.params, values) >= max(max(peers) - 0.5, 7)
    assert fit.rank == len(values)
    assert not errors.all() or nist.digits(fit.stderr, errors) >= 6


def test_weights_covariances_and_gaps():
    y, kept = line_data(), np.arange(100) % 9 > 0
    y[~kept], X = np.nan, np.where(kept[:, None], LINE_DESIGN, np.nan)
    full = 0.5 ** np.abs(np.subtract.outer(range(100), range(100)))
    for options, cov in (({"sigma": 1 + T}, np.diag((1 + T) ** 2)), ({"noise_cov": full}, full)):
        fit = jaxid.linear_fit(X, y, **options)
        estimate, unit, rss = linear_solution(X[kept], y[kept], cov[kept][:, kept])
        assert_allclose([*fit.params, fit.rss, fit.dof], [*estimate, rss, kept.sum() - 2])
        assert_allclose(fit.cov, unit)
        assert_allclose(np.nansum(fit.leverage), 2)
    with pytest.raises(ValueError, match=r"X is not finite at \[0, 0\]"):
        jaxid.linear_fit(X, line_data())
    with pytest.raises(ValueError, match="a row a sample"):
        jaxid.linear_fit(X.T, y)


def test_long_data_and_named_columns():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(50_000, 3)) * [1e-8, 1, 1e8], columns=["z", "b", "a"])
    y = rng.normal(frame.to_numpy() @ [1e8, 2, 3e-8])
    fit = jaxid.linear_fit(frame, y)
    peer = sm.OLS(y, frame / [1e-8, 1, 1e8]).fit()
    assert fit.names == ("z", "b", "a")
    assert_allclose(flat(fit.params) * [1e-8, 1, 1e8], peer.params, rtol=1e-12)
    assert_allclose(fit.predict(frame[["a", "b", "z"]][:5]), peer.fittedvalues[:5])


def test_dependent_columns_are_named():
    fit = jaxid.linear_fit({"one": 1 + 0 * T, "t": T, "twice": 2 * T}, line_data())
    assert (fit.rank, fit.dof) == (2, 98) and "t + 2 twice" in str(fit)
    assert np.isinf(flat(fit.stderr)).tolist() == [False, True, True]


def test_ridge_and_a_gaussian_prior():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(4, 6)), rng.normal(size=4)
    ridge = jaxid.linear_fit(X, y, ridge=0.3)
    assert_allclose(ridge.params, np.linalg.solve(X.T @ X + 0.3 * np.eye(6), X.T @ y))
    assert_allclose(ridge.resume().params, ridge.params)
    mean, cov = np.arange(6.0), np.eye(6) + 0.5
    fit = jaxid.linear_fit(X, y, sigma=2, prior=jaxid.Gaussian(mean, cov))
    posterior = np.linalg.inv(X.T @ X / 4 + np.linalg.inv(cov))
    assert_allclose(fit.params, posterior @ (X.T @ y / 4 + np.linalg.solve(cov, mean)))
    assert_allclose(fit.cov, posterior)


def test_total_least_squares_is_the_least_singular_vector():
    rng = np.random.default_rng(0)
    exact = rng.normal(size=(60, 2))
    table = rng.normal(np.c_[exact, exact @ [1, -2] + 3], 0.3)
    fit = jaxid.linear_fit(np.c_[table[:, :2], np.ones(60)], table[:, 2], total=True)
    normal = np.linalg.svd(table - table.mean(0))[2][-1]
    assert_allclose(fit.params, np.r_[-normal[:2], table.mean(0) @ normal] / normal[2])


def test_a_channel_and_a_bilinear_system():
    rng = np.random.default_rng(0)
    u, taps = rng.choice([-1, 1], 200), [1, -0.5, 0.2]
    fit = jaxid.linear_fit(regressors.fir(u, 3), rng.normal(signal.lfilter(taps, 1, u), 0.05))
    assert np.all(np.abs(fit.params - taps) < 3 * fit.stderr)
    y = np.zeros(200)
    for k in range(1, 200):
        y[k] = 0.6 * y[k - 1] + 2 * u[k - 1] + 0.1 * y[k - 1] * u[k - 1]
    assert_allclose(jaxid.linear_fit(regressors.bilinear(y, u, 1, 1), y).params, [-0.6, 2, 0.1])


def test_the_inverse_model_of_emps(data):
    record = io.loadmat(data / "emps" / "DATA_EMPS.mat")
    position = signal.filtfilt(*signal.butter(4, 0.2), record["qm"].ravel())
    speed = np.gradient(position, 1e-3)
    force = (record["gtau"] * record["vir"]).ravel()
    columns = np.c_[np.gradient(speed, 1e-3), speed, np.sign(speed), 1 + 0 * speed, force]
    table = signal.decimate(columns[49:], 10, axis=0)
    fit = jaxid.linear_fit(table[:, :4], table[:, 4])  # the published filters differ a little
    assert np.all(np.abs(fit.params - [95.1089, 203.5034, 20.3935, -3.1648]) < 0.5 * fit.stderr)


def test_one_step_is_exact_for_a_line_and_is_checked_otherwise():
    once = jaxid.linearised_fit(line, T, line_data(), LINE_START)
    assert_allclose(flat(once.fit.params), linear_solution(LINE_DESIGN, line_data())[0])
    assert once.error < 1e-12
    near, far = (
        jaxid.linearised_fit(decay, T, decay_data(), {"a": 3.0, "k": k}) for k in (0.71, 2.0)
    )
    assert near.valid and not far.valid


def test_a_ridge_pulls_toward_its_centre():
    y, centre = line_data(), np.array([5.0, -1.0])
    fit = jaxid.linear_fit(LINE_DESIGN, y, loss=jaxid.Ridge(strength=30, centre=centre))
    inner = LINE_DESIGN.T @ LINE_DESIGN + 30 * np.eye(2)
    assert_allclose(fit.params, np.linalg.solve(inner, LINE_DESIGN.T @ y + 30 * centre))
