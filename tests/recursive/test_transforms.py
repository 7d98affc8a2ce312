"""The linear filter under jit, vmap and grad, live, and on many series."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxid


def test_likelihood_gradient_with_gaps(draw):
    model, y, u = draw(0, 0.3)

    def loglik(p):
        noise = {name: p[name] @ p[name].T for name in ("Q", "R", "P0")}
        return jaxid.kalman_loglik(jaxid.StateSpace(**p | noise, dt=1), y, u)

    p = {name: getattr(model, name) for name in (*"ABCDQR", "m0", "P0")}
    assert jaxid.check_gradient(loglik, p)


def differences(function, point, step=1e-6):
    shifts = step * np.eye(len(point))
    return np.stack([function(point + h) - function(point - h) for h in shifts], -1) / (2 * step)


def test_derivatives_where_the_factors_have_none(jit, draw):
    """A moving average at 0, whose first state has no variance but a covariance of first order."""
    y = draw(0, 0.2)[1][:, 0]

    def loglik(p):
        root = [p[0], 1.0]
        Q = [[p[1] * a * b for a in root] for b in root]
        return jaxid.kalman_loglik(jaxid.StateSpace([[0, 0], [1, 0]], C=[0, 1], Q=Q, P0=Q, dt=1), y)

    point = np.array([0.0, 5.0])
    with jax.enable_x64():
        first = jax.jacfwd(lambda p: (loglik(p),) * 2, has_aux=True)
        both = jit(lambda p: jax.jvp(first, (p,), (np.array([1.0, 0]),), has_aux=True))
        slopes, curvature, _ = both(point)
        assert_allclose(slopes, differences(lambda p: both(p)[2], point), 1e-6)
        assert_allclose(curvature, differences(lambda p: both(p)[0], point)[:, 0], 1e-6)


def test_second_derivatives_through_reverse_mode(jit):
    y = np.random.default_rng(0).normal(size=6)

    def by_filter(p, y):
        return jaxid.kalman_loglik(jaxid.StateSpace(A=1, C=1, Q=p[0], R=p[1], m0=0, dt=1), y)

    def jointly(p, y):
        cov = p[0] * np.minimum.outer(range(6), range(6)) + p[1] * np.eye(6)
        return jax.scipy.stats.multivariate_normal.logpdf(y, np.zeros(6), cov)

    with jax.enable_x64():
        ours, theirs = (
            jit(jax.jacfwd(jax.grad(loglik), (0, 1)))(np.array([0.5, 2.0]), y)
            for loglik in (by_filter, jointly)
        )
    assert_allclose(np.hstack(ours), np.hstack(theirs), 1e-10)


def test_smoother_gradient_through_a_diffuse_start(jit, draw):
    y = draw(0, 0.2)[1][:30, 0]

    def total(p):
        model = jaxid.StateSpace([[1, 1], [0, p[0]]], C=[p[1], 0], Q=[0, p[2]], R=1, dt=1)
        result = jaxid.kalman_smoother(model, y)
        return (result.mean**2).sum() + result.cov.sum() + result.loglik

    point = np.array([0.3, 1.5, 2.0])
    with jax.enable_x64():
        both = jit(jax.value_and_grad(total))
        assert_allclose(both(point)[1], differences(lambda p: both(p)[0], point), 1e-6)


def test_vmap_over_models_and_series_in_float32(jit, draw):
    cases = [draw(seed, 0.3) for seed in range(3)]
    results = jit(jax.vmap(jaxid.kalman_filter))(*jax.tree.map(lambda *a: np.stack(a), *cases))
    assert results.mean.dtype == np.float32
    assert_allclose(results.mean, [jaxid.kalman_filter(*case).mean for case in cases], atol=1e-4)


def test_a_traced_matrix_that_is_no_covariance_gives_nan(jit):
    def loglik(Q):
        return jaxid.kalman_loglik(
            jaxid.StateSpace(np.eye(2), C=[1, 1], Q=Q, R=9, m0=0, dt=1), [1, 2]
        )

    found = jit(jax.vmap(loglik))(
        jnp.array([[[1, 1], [1, 1]], [[1, 2], [2, 1]], [[1, 0], [0, -1e-3]]])
    )
    assert np.isnan(found).tolist() == [False, True, True]


def test_likelihood_needs_constant_memory(jit, draw):
    def memory(samples):
        like = (
            jax.ShapeDtypeStruct((samples, 2), "float32"),
            jax.ShapeDtypeStruct((samples, 1), "float32"),
        )
        return (
            jit(jaxid.kalman_loglik)
            .lower(draw(0)[0], *like)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert memory(10**7) < 10_000


@pytest.mark.parametrize(
    ("gaps", "run"), [("own", jaxid.kalman_smoother), ("shared", jaxid.kalman_filter)]
)
def test_many_series_equal_each_alone(draw, gaps, run):
    model = draw(0)[0]
    y, u = (np.stack([draw(seed, 0.2)[part] for seed in range(5)]) for part in (1, 2))
    if gaps == "shared":
        y = np.nan_to_num(y) + 0 * y[0]
    together = run(model, y, u)
    for i in range(5):
        for ours, alone in zip(together[:8], run(model, y[i], u[i])[:8], strict=True):
            assert_allclose(ours[i], alone, 1e-10, 1e-12)


@pytest.mark.parametrize(
    "kind", [{}, {"varying": True, "m0": None, "P0": "stationary"}, {"dt": None, "hold": "linear"}]
)
def test_live_steps_equal_the_whole_record(draw, kind):
    model, y, u = draw(0, 0.3, **kind)
    t = (
        1.7e9 + np.cumsum(np.random.default_rng(0).exponential(size=len(y)))
        if "dt" in kind
        else None
    )
    whole, live = jaxid.kalman_filter(model, y, u, t=t), jaxid.KalmanFilter(model)
    state = live.init()
    for k in range(len(y)):
        state, found = live.step(
            pickle.loads(pickle.dumps(state)), y[k], u[k], t=None if t is None else t[k]
        )
        assert_allclose(found.mean, whole.mean[k], 1e-9, 1e-12)
    assert_allclose([found.loglik, jaxid.kalman_loglik(model, y, u, t=t)], whole.loglik, 1e-11)
    if kind:
        with pytest.raises(ValueError, match="gave NaN"):
            live.step(state, y[0], u[0], t=None if t is None else t[0])


def test_live_steps_under_scan_and_grad(jit, draw, peer):
    model, y, u = draw(0, 0.3, outputs=9, R=2)

    def loglik(scale):
        live = jaxid.KalmanFilter(model.replace(R=scale * model.R))
        return jax.lax.scan(lambda state, row: live.step(state, *row), live.init(), (y, u))[
            1
        ].loglik[-1]

    def whole(scale):
        return peer(model.replace(R=scale * model.R), y, u).llf

    with jax.enable_x64():
        slope = jit(jax.jacfwd(loglik))(1.0)
    assert_allclose(slope, (whole(1 + 1e-6) - whole(1 - 1e-6)) / 2e-6, 1e-6)


def test_live_steps_check_their_sample(draw):
    live = pickle.loads(pickle.dumps(jaxid.KalmanFilter(draw(0)[0])))
    for sample, message in {
        ((1, 2, 3), 0): "y has shape",
        ((1, np.inf), 0): r"y\[1\] is infinite",
        ((1, 2), np.nan): "u is not finite",
        ((1, 2), None): "needs u",
    }.items():
        with pytest.raises(ValueError, match=message):
            live.step(live.init(), *sample)


def test_a_model_of_float32_leaves_is_run_in_float64(draw):
    model, y, u = draw(0)
    single = jax.tree.map(lambda leaf: jnp.asarray(leaf) if np.ndim(leaf) else leaf, model)
    assert jaxid.kalman_loglik(single, y, u) == jaxid.kalman_loglik(single.replace(), y, u)


def test_new_numbers_do_not_compile_again(draw, no_compilation):
    jaxid.kalman_filter(*draw(0))
    with no_compilation():
        assert jaxid.kalman_filter(*draw(1, 0.5, Q=0)).mean.dtype == np.float64
