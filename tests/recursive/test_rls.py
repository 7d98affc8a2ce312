import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxid

TRUE = np.array([1.0, -2.0, 0.5])


def record(seed=0, samples=300, outputs=()):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(samples, *outputs, 3))
    return X, X @ TRUE + 0.1 * rng.normal(size=X.shape[:-1]), rng.uniform(0.1, 3, X.shape[:-1])


def batch(X, y, weights, forgetting=1.0):
    roots = np.sqrt((weights.T * forgetting ** np.arange(len(y))[::-1]).T).ravel()
    keep = np.isfinite(y).ravel()
    return np.linalg.lstsq((X.reshape(-1, 3) * roots[:, None])[keep], (y.ravel() * roots)[keep])[0]


@pytest.mark.parametrize("outputs", [(), (2,)])
@pytest.mark.parametrize("forgetting", [0.7, 0.98])
@pytest.mark.parametrize("seed", range(3))
def test_equals_the_weighted_batch_solution(seed, forgetting, outputs):
    X, y, weights = record(seed, outputs=outputs)
    y.flat[10::7] = np.nan
    result = jaxid.rls(X, y, weights=weights, forgetting=forgetting)
    expected = [batch(X[:k], y[:k], weights[:k], forgetting) for k in range(3, len(y) + 1)]
    assert_allclose(result.params[2:], expected, 1e-10)
    assert_allclose(
        result.innovations[1:], y[1:] - np.einsum("k...j,kj->k...", X[1:], result.params[:-1])
    )


@pytest.mark.parametrize("units", [1, np.array([1e-11, 1, 1e8])])
def test_errors_equal_the_batch_errors(units):
    X, y, _ = record()
    result = jaxid.rls(X * units, y)
    params, (rss,), *_ = np.linalg.lstsq(X, y)
    cov = np.linalg.inv(X.T @ X) * rss / 297
    assert_allclose(result.params[-1] * units, params, 1e-12)
    assert_allclose(result.cov[-1], cov / np.outer(units, units), 1e-10)
    assert_allclose(result.noise[-1], np.sqrt(rss / 297))
    assert np.isinf(result.stderr[:3]).all()
    assert np.nanstd(result.normalized[20:]) == pytest.approx(1, abs=0.15)


def test_collinear_regressors_leave_the_others_alone():
    X, y, _ = record()
    X[:, 1] = X[:, 0] / 3
    result = jaxid.rls(X, y)
    assert_allclose(result.params[-1, [0, 2]], np.linalg.lstsq(X[:, [0, 2]], y)[0])
    assert np.isinf(result.stderr[-1]).tolist() == [True, True, False]


def test_longley_keeps_its_digits(data):
    table = np.loadtxt(data / "nist_linear/Longley.dat", skiprows=60)
    certified = np.loadtxt(data / "nist_linear/Longley.dat", skiprows=30, max_rows=7, usecols=1)
    result = jaxid.rls(np.column_stack([np.ones(16), table[:, 1:]]), table[:, 0])
    assert_allclose(result.params[-1], certified, 1e-10)


@pytest.mark.parametrize("scale", [1e-2, 1e6, 1e24])
def test_a_prior_of_any_width(scale):
    X, y, _ = record()
    p0, P0 = np.array([3.0, 2.0, 1.0]), scale * (np.eye(3) + 0.5)
    result, prior = jaxid.rls(X, y, p0=p0, P0=P0), np.linalg.inv(P0)
    for k in (3, 300):
        expected = np.linalg.solve(X[:k].T @ X[:k] + prior, X[:k].T @ y[:k] + prior @ p0)
        assert_allclose(result.params[k - 1], expected, 1e-11)


@pytest.mark.parametrize("drift", [0, [1e-3, 0, 1e-2]])
def test_with_drift_and_correlated_noise_it_is_a_kalman_filter(drift):
    X, y, _ = record(samples=50, outputs=(2,))
    y.flat[4::5] = np.nan
    R = [[0.02, 0.01], [0.01, 0.03]]
    result = jaxid.rls(X, y, noise_cov=R, drift=drift)
    kalman = jaxid.kalman_filter(jaxid.StateSpace(np.eye(3), C=X, Q=drift, R=R, dt=1), y)
    assert_allclose(result.params[1:], kalman.mean[1:], 1e-9)
    assert_allclose(result.cov[1:], kalman.cov[1:], 1e-9)
    assert_allclose(result.normalized, kalman.normalized, 1e-8)


@pytest.mark.parametrize("idle", [0, 1e-17, np.array([1.0, 0.3, 0.7])])
def test_forgetting_does_not_wind_up(idle):
    X, y, _ = record(samples=40_600)
    noise = y - X @ TRUE
    X[300:-300] = idle
    y = X @ TRUE + noise
    y[-300:] += X[-300:, 0]
    result = jaxid.rls(X, y, forgetting=0.98)
    assert_allclose(result.params[100:-300], np.tile(TRUE, (40_200, 1)), atol=0.15)
    assert result.stderr[3:].max() < 1e5
    assert_allclose(result.params[-1], batch(X, y, np.ones(len(y)), 0.98), 1e-8)


@pytest.mark.parametrize("large", [np.s_[50, 0], np.s_[:300]])
def test_forgetting_outlives_regressors_that_were_far_larger(large):
    X, y, _ = record(samples=40_600)
    X[large] *= 1e8
    y[-300:] += X[-300:, 0]
    result = jaxid.rls(X, y, forgetting=0.98)
    assert_allclose(result.params[-1], batch(X, y, np.ones(len(y)), 0.98), 1e-8)


@pytest.mark.parametrize("noise", [{}, {"sigma": 0.1}])
def test_a_jump_is_detected_and_the_past_dropped(noise):
    X, y, _ = record()
    assert not jaxid.rls(X, y, jump=1e-5, **noise).jumps.any()
    assert not jaxid.rls(X, X @ TRUE, jump=1e-5, **noise).jumps.any()
    y[200:] += X[200:] @ [3, 3, -3]
    result = jaxid.rls(X, y, jump=1e-5, **noise)
    assert np.flatnonzero(result.jumps).tolist() == [200]
    assert_allclose(result.params[-1], np.linalg.lstsq(X[200:], y[200:])[0], 1e-10)
    inflated = jaxid.rls(X, y, jump=1e-5, inflation=100, **noise)
    weights = np.where(np.arange(201) < 200, 0.01, 1)
    assert_allclose(inflated.params[200], batch(X[:201], y[:201], weights), 1e-10)


def test_false_alarms_come_at_the_stated_rate():
    alarms = [jaxid.rls(*record(seed)[:2], jump=0.02, inflation=1).jumps[8:] for seed in range(40)]
    assert np.mean(alarms) == pytest.approx(0.02, abs=0.004)


def test_live_steps_equal_the_whole_record():
    X, y, weights = record()
    whole, live = jaxid.rls(X, y, weights=weights, forgetting=0.9), jaxid.RLS(3, forgetting=0.9)
    state = live.init()
    for k in range(10):
        state, found = live.step(state, X[k], y[k], weights[k])
        assert_allclose(found.params, whole.params[k], 1e-12)
    assert_allclose(live.cov(state), whole.cov[9], 1e-10)
    single = jax.lax.scan(lambda state, row: live.step(state, *row), live.init(), (X, y, weights))
    assert_allclose(single[1].params[5:], whole.params[5:], 1e-4)


def test_under_jit_vmap_and_grad(jit):
    X, y, _ = record()

    def cost(forgetting, y):
        return (jaxid.rls(X, y, forgetting=forgetting).innovations[5:] ** 2).sum()

    with jax.enable_x64():
        slopes = jit(jax.vmap(jax.grad(cost), (None, 0)))(0.9, np.stack([y, 2 * y]))
    expected = (cost(0.9 + 1e-6, y) - cost(0.9 - 1e-6, y)) / 2e-6
    assert_allclose(slopes, [expected, 4 * expected], 1e-6)


def test_derivative_by_a_zero_that_comes_before_full_rank(jit):
    X, y, _ = record(samples=8)
    X, direction = X[:, :2], np.random.default_rng(1).normal(size=(8, 2))
    X[0, 0] = 0

    @jit
    def last(X, options):
        def run(X):
            result = jaxid.rls(X, y, **options)
            return jnp.concatenate([result.params[-1], result.normalized[-1:]])

        return jax.jvp(run, (X,), (direction,))

    with jax.enable_x64():
        for options in ({"drift": 0.0, "forgetting": 1.0}, {"drift": 0.1, "forgetting": 0.9}):
            up, down = (last(X + step * direction, options)[0] for step in (1e-5, -1e-5))
            assert_allclose(last(X, options)[1], (up - down) / 2e-5, 1e-5)


def test_errors_of_a_result_from_vmap():
    y = record()[1]
    both = jax.vmap(jaxid.rls, (None, 0))(np.ones(300), np.stack([y, 2 * y]))
    assert_allclose(both.stderr[:, -1, 0], np.array([1, 2]) * np.std(y, ddof=1) / 300**0.5, 1e-4)


def test_containers_and_dtypes():
    X, y, _ = record()
    X, y = np.round(100 * X), np.round(100 * y)
    masked = np.ma.array(y.astype(np.int32), mask=np.arange(300) == 9)
    y[9] = np.nan
    assert_allclose(
        jaxid.rls(pd.DataFrame(X, dtype="float32"), masked).params, jaxid.rls(X, y).params
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.ones(3)}, r"X has shape \(4, 2\) and y has \(3,\)"),
        ({"y": [1, 2, np.inf, 4]}, r"y\[2\] is infinite"),
        ({"forgetting": 1.1}, "forgetting"),
        ({"forgetting": 0}, "forgetting"),
        ({"weights": [1, -1, 1, 1]}, r"weights\[1\]"),
        ({"weights": [1, 1]}, "weights has shape"),
        ({"sigma": 0}, "sigma is 0"),
        ({"sigma": 1, "weights": 1}, "Give one"),
        ({"P0": 0}, "P0 is singular"),
        ({"P0": -1}, "P0 is not a covariance"),
        ({"p0": [1, 2, 3]}, "p0 has shape"),
        ({"jump": 5}, "false alarm"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        jaxid.rls(**{"X": np.ones((4, 2)), "y": np.ones(4)} | change)
