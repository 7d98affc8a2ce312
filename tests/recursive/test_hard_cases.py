"""Models on which the textbook recursions lose their digits, against exact answers."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.sarimax import SARIMAX

import jaxid

STEPS = np.arange(10_000)


def constant_velocity(**noise):
    return jaxid.StateSpace([[1, 1], [0, 1]], C=[1, 0], m0=0, dt=1, **noise)


def assert_semidefinite(cov):
    scale = np.sqrt(np.diagonal(cov, 0, 1, 2)) + 1e-300
    assert np.linalg.eigvalsh(cov / scale[:, None] / scale[..., None]).min() > -1e-14


@pytest.mark.parametrize("P0", [1e8, 1e14])
def test_a_vague_start_and_a_precise_sensor(P0):
    y = 3 + 0.5 * STEPS + 1e-5 * np.random.default_rng(0).normal(size=len(STEPS))
    model = constant_velocity(P0=P0, R=1e-10)
    filtered, smoothed = jaxid.kalman_filter(model, y), jaxid.kalman_smoother(model, y)
    assert_semidefinite(filtered.cov)
    assert_semidefinite(smoothed.cov)
    n = STEPS[1:] + 1.0  # the variances of a straight line through n points
    assert_allclose(filtered.cov[1:, 1, 1], 1e-10 * 12 / (n**3 - n), 1e-7)
    assert_allclose(smoothed.cov[:, 1, 1], 1e-10 * 12 / (1e12 - 1e4), 1e-7)
    assert_allclose(
        smoothed.mean[:, 0], np.polyval(np.polyfit(STEPS, y, 1), STEPS), rtol=0, atol=1e-9
    )


def test_an_update_with_no_innovation_variance_is_skipped():
    result = jaxid.kalman_smoother(constant_velocity(P0=1e8), 3 + 0.1 * STEPS)
    assert_allclose(result.mean[:, 1], 0.1)
    assert not result.cov.any()
    assert np.isnan(result.normalized[2:]).all()
    assert result.loglik == pytest.approx(-np.log(2e8 * np.pi))


@pytest.mark.parametrize("seed", range(30))
def test_no_noise_at_all_in_any_basis(draw, seed):
    model, _, u = draw(seed, Q=0, R=0)
    y = jaxid.kalman_filter(model.replace(m0=[1, 2, 3]), np.full((len(u), 2), np.nan), u).predicted
    result = jaxid.kalman_filter(model, y, u)
    assert np.count_nonzero(~np.isnan(result.normalized)) == 3
    assert not result.cov[2:].any()
    assert jaxid.kalman_loglik(model, y, u) == pytest.approx(result.loglik)


@pytest.mark.parametrize("P0", [1, 1e4, 1e7, 1e14, "diffuse"])
@pytest.mark.parametrize("Q", [0, 1e-8, 1])
@pytest.mark.parametrize("growth", [1, 1.2])
def test_likelihood_alone_keeps_the_digits_of_the_filter(draw, P0, Q, growth):
    """Three integrators in a basis that hides their small variances, with a long gap."""
    model, y, u = draw(0, 0.3)
    basis = np.linalg.qr(model.A)[0]
    A = basis @ (np.diag([1, 1, growth]) + np.eye(3, k=1)) @ basis.T
    model = model.replace(A=A, C=basis.T[[0, 0]], Q=Q, P0=P0)
    model = model.replace(m0=None) if P0 == "diffuse" else model
    assert_allclose(
        jaxid.kalman_loglik(model, y, u), jaxid.kalman_filter(model, y, u).loglik, 1e-10
    )


def joint_posterior(model, y):
    """The smoothed states from the joint law of the whole record, in 80 digits."""
    with mpmath.workdps(80):
        exact = np.frompyfunc(mpmath.mpf, 1, 1)
        A, (C,), Q, cov = (exact(matrix) for matrix in (model.A, model.C, model.Q, model.P0))
        cross = {}
        for i in range(len(y)):
            cross[i, i] = cov
            for j in range(i + 1, len(y)):
                cross[j, i] = A @ cross[j - 1, i]
                cross[i, j] = cross[j, i].T
            cov = A @ cov @ A.T + Q
        seen = np.flatnonzero(~np.isnan(y))
        links = np.array([[cross[k, j] @ C for j in seen] for k in range(len(y))])
        inverse = (
            mpmath.matrix((links[seen] @ C + model.R[0, 0] * np.eye(len(seen))).tolist()) ** -1
        )
        gains = links.mT @ np.array(inverse.tolist())
        covs = np.array([cross[k, k] for k in range(len(y))]) - gains @ links
        return (gains @ y[seen]).astype(float), covs.astype(float)


@pytest.mark.parametrize(
    "matrices",
    [
        {"A": [[0.5, 1], [0, 0]], "Q": np.outer([1, 0.25], [1, 0.25]), "R": 0, "P0": 1},
        {"A": [[0.9, 0.4], [0.2, 0.1]], "Q": 0, "R": 1, "P0": 1},
        {"A": [[0.9, 0.4], [0.2, 0.1]], "Q": 0, "R": 1, "P0": 1e10},
        {"A": [[1, 1], [0, 1]], "Q": [0, 1e-4], "R": 1e-2, "P0": 1e12},
    ],
)
def test_smoother_keeps_its_digits(matrices):
    model = jaxid.StateSpace(C=[1, 0], m0=0, dt=1, **matrices)
    y = np.random.default_rng(0).normal(size=25)
    y[[0, 1, 20]] = np.nan
    (mean, cov), result = joint_posterior(model, y), jaxid.kalman_smoother(model, y)
    assert_allclose(result.mean, mean, 1e-9, 1e-9)
    assert_allclose(result.cov, cov, 1e-9, 1e-9)


@pytest.mark.parametrize("P0", ["diffuse", 1.0])
def test_units_do_not_matter(draw, P0):
    model, y, u = draw(0, 0.3, m0=None if P0 == "diffuse" else 0, P0=P0)
    state, output = np.array([1e-8, 1, 1e6]), np.array([1e9, 1e-9])
    scaled = model.replace(
        A=state[:, None] * model.A / state,
        B=state[:, None] * model.B,
        C=output[:, None] * model.C / state,
        D=output[:, None] * model.D,
        Q=model.Q * np.outer(state, state),
        R=model.R * np.outer(output, output),
        P0=P0 if P0 == "diffuse" else state**2,
    )
    plain, other = jaxid.kalman_smoother(model, y, u), jaxid.kalman_smoother(scaled, y * output, u)
    assert_allclose(other.mean / state, plain.mean, 1e-8, 1e-8)
    assert_allclose(other.normalized, plain.normalized, 1e-8, 1e-8)


def test_what_the_data_never_fix_stays_diffuse(draw):
    model, y, u = draw(0, A=np.eye(3), C=[[1, 1 / 3, 0], [0, 0, 1]], m0=None, P0="diffuse")
    for result in (jaxid.kalman_filter(model, y, u), jaxid.kalman_smoother(model, y, u)):
        assert (np.isinf(result.stderr) == [True, True, False]).all()
        assert np.isfinite(result.innovation_cov[1:]).all()


def test_the_shortcut_waits_for_every_part_of_the_covariance(draw):
    P0 = [[1, 0, 0], [0, 1, 0.5], [0, 0.5, 1]]
    model, y, u = draw(0, A=np.diag([0.1, 1, -1]), C=[[1, 0, 0]] * 2, Q=[1, 0, 0], P0=P0)
    assert_allclose(jaxid.kalman_filter(model, y, u).cov[:, 1, 2], np.resize([0.5, -0.5], len(y)))


@pytest.mark.filterwarnings("ignore:.*numpy.require:DeprecationWarning")  # in statsmodels
def test_seasonal_arima_whose_past_is_ill_conditioned_given_its_future():
    rng = np.random.default_rng(0)
    y = np.where(rng.random(150) < 0.07, np.nan, np.cumsum(rng.normal(size=150)))
    peer = SARIMAX(y, order=(1, 1, 1), seasonal_order=(0, 1, 1, 12), use_exact_diffuse=True)
    theirs = peer.smooth([0.5, -0.3, -0.6, 1.0], cov_type="none")
    Q, P0 = peer["selection"] @ peer["selection"].T, ["diffuse"] * 13 + ["stationary"] * 14
    model = jaxid.StateSpace(peer["transition"], C=peer["design"], Q=Q, P0=P0, dt=1)
    ours = jaxid.kalman_smoother(model, y)
    assert_allclose(ours.mean, theirs.smoothed_state.T, 1e-9, 1e-9)
    assert_allclose(ours.cov, theirs.smoothed_state_cov.T, 1e-9, 1e-9)
