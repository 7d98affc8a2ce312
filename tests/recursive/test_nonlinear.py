import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxid

FILTERS = [jaxid.extended_filter, jaxid.unscented_filter]
FIELDS = "mean", "cov", "innovations", "innovation_cov", "loglik"


def as_functions(linear):
    return (
        lambda t, x, u, p: linear.A @ x + linear.B @ u,
        linear.m0,
        lambda t, x, u, p: linear.C @ x + linear.D @ u,
    )


def noise(linear):
    return {"Q": linear.Q, "R": linear.R, "P0": linear.P0}


def same(ours, theirs, tolerance):
    for name in FIELDS:
        assert_allclose(getattr(ours, name), getattr(theirs, name), tolerance, tolerance)


@pytest.mark.parametrize("run", FILTERS)
@pytest.mark.parametrize("change", [{}, {"P0": 0, "Q": np.ones((3, 3))}, {"R": 0}])
def test_on_a_linear_model_it_is_the_kalman_filter(draw, run, change):
    linear, y, u = draw(0, 0.3, **change)
    ours = run(jaxid.discrete(*as_functions(linear)), (np.arange(len(y)), u), y, **noise(linear))
    same(ours, jaxid.kalman_filter(linear, y, u), 1e-9)


@pytest.mark.parametrize(("run", "hold"), [(FILTERS[0], "linear"), (FILTERS[1], "zero")])
def test_on_a_linear_ode_it_is_the_kalman_filter(draw, run, hold):
    linear, y, u = draw(0, 0.3)
    linear = linear.replace(A=linear.A - np.eye(3), dt=None, hold=hold)
    t = np.cumsum(np.random.default_rng(0).exponential(size=len(y)))
    ours = run(
        jaxid.ode(*as_functions(linear), hold=hold, solver="nonstiff", rtol=1e-10),
        (t, u),
        y,
        **noise(linear),
    )
    same(ours, jaxid.kalman_filter(linear, y, u, t=t), 1e-8)


def swing(k, s, u, p):
    return {
        "speed": s["speed"] - 0.1 * p["g"] * jnp.sin(s["angle"]),
        "angle": s["angle"] + 0.1 * s["speed"],
    }


def side(k, s, u, p):
    return jnp.sin(s["angle"])


PENDULUM = jaxid.discrete(swing, {"speed": 0.0, "angle": 1.0}, side)
SWINGS = PENDULUM({"g": 0.8}, 60) + 0.02 * np.random.default_rng(0).normal(size=60)
OPTIONS = {"Q": [1e-5, 1e-6], "R": 4e-4, "P0": [0.01, 0.02], "estimate": {"g": (0.1, 1e-7)}}


def textbook(transform):
    def move(z):
        return np.array([z[0] - 0.1 * z[2] * np.sin(z[1]), z[1] + 0.1 * z[0], z[2]])

    mean, cov, means = np.array([0, 1, 1.0]), np.diag([0.01, 0.02, 0.1]), []
    for y in SWINGS:
        joint, S = transform(lambda z: np.array([np.sin(z[1]), *z]), mean, cov)
        gain = S[1:, 0] / (S[0, 0] + 4e-4)
        means.append(mean + gain * (y - joint[0]))
        mean, cov = transform(move, means[-1], cov - np.outer(gain, S[0, 1:]))
        cov += np.diag([1e-5, 1e-6, 1e-7])
    return np.array(means)


def test_extended_filter_is_the_textbook_one():
    def linearised(f, mean, cov):
        slopes = np.stack([f(mean + 1e-30j * unit).imag * 1e30 for unit in np.eye(3)], axis=1)
        return f(mean), slopes @ cov @ slopes.T

    found = jaxid.extended_filter(PENDULUM, 60, SWINGS, {"g": 1.0}, **OPTIONS)
    assert_allclose(found.mean, textbook(linearised), atol=1e-11)
    assert abs(found.params["g"][-1] - 0.8) < 3 * found.stderr[-1, 2] < 0.05
    assert [panel.get_ylabel() for panel in found.plot().axes] == ["speed", "angle", "g"]


@pytest.mark.parametrize(("alpha", "beta", "kappa"), [(1, 2, 0), (0.01, 2, 0), (1, 0, 1)])
def test_unscented_filter_is_the_textbook_one(alpha, beta, kappa):
    def unscented(f, mean, cov):
        reach = alpha**2 * (3 + kappa)
        steps = np.linalg.cholesky(reach * cov).T
        values = np.array([f(point) for point in [mean, *(mean + steps), *(mean - steps)]])
        weights = np.array([1 - 3 / reach, *[0.5 / reach] * 6])
        centre = weights @ values
        weights[0] += 1 - alpha**2 + beta
        return centre, (weights * (values - centre).T) @ (values - centre)

    tuning = {"alpha": alpha, "beta": beta, "kappa": kappa}
    found = jaxid.unscented_filter(PENDULUM, 60, SWINGS, {"g": 1.0}, **OPTIONS, **tuning)
    assert_allclose(found.mean, textbook(unscented), atol=1e-9)


@pytest.mark.parametrize(
    ("run", "Live"), [(FILTERS[0], jaxid.ExtendedFilter), (FILTERS[1], jaxid.UnscentedFilter)]
)
def test_live_steps_equal_the_whole_record(run, Live):
    whole, live = (
        run(PENDULUM, 60, SWINGS, {"g": 1.0}, **OPTIONS),
        Live(PENDULUM, {"g": 1.0}, **OPTIONS),
    )
    live = pickle.loads(pickle.dumps(live))
    state = live.init()
    for y in SWINGS:
        state, found = live.step(state, y)
    assert_allclose([found.params["g"], found.loglik], [whole.params["g"][-1], whole.loglik], 1e-11)


def test_live_steps_follow_the_callers_precision():
    whole = jaxid.extended_filter(PENDULUM, 60, SWINGS, {"g": 1.0}, **OPTIONS)
    live = jaxid.ExtendedFilter(PENDULUM, {"g": 1.0}, **OPTIONS)
    single = jax.lax.scan(live.step, live.init(), SWINGS)[1]
    assert single.mean.dtype == np.float32
    assert_allclose(single.mean, whole.mean, atol=1e-4)


@pytest.mark.parametrize(("run", "mode"), [(FILTERS[0], jax.jacfwd), (FILTERS[1], jax.grad)])
def test_gradient(jit, run, mode):
    def loglik(v):
        return run(PENDULUM, 60, SWINGS, {"g": v[0]}, Q=v[1] ** 2, R=4e-4, P0=0.01).loglik

    point = np.array([0.9, 0.01])
    with jax.enable_x64():
        both = jit(mode(lambda v: (loglik(v),) * 2, has_aux=True))
        expected = [(both(point + h)[1] - both(point - h)[1]) / 2e-7 for h in 1e-7 * np.eye(2)]
        assert_allclose(both(point)[0], expected, 1e-6)


def test_doses_and_a_late_first_sample():
    model = jaxid.ode(lambda t, x, u, p: -p["k"] * x, lambda p: p["x0"], t0=0, solver="nonstiff")
    p, x = (
        {"k": 0.3, "x0": 2.0},
        jaxid.Experiment([3, 0.5, 1, 2, 2, np.nan], doses=[(1, 5.0), (2.5, 1.0)]),
    )
    y = np.nan_to_num(model(p, x))  # a value without a time is not used
    found = jaxid.extended_filter(model, x, y, p | {"x0": 7.0}, R=1e-12, estimate={"x0": 100})
    assert_allclose(found.mean[:5], np.column_stack([y[:5], np.full(5, 2.0)]), 1e-7)
    assert np.isnan(found.innovations[5])
    live = jaxid.ExtendedFilter(model, p, R=1)
    assert_allclose(live.step(live.init(), np.nan, t=0.5)[1].mean, y[1], 1e-7)


def test_new_parameters_and_noise_by_name_reuse_the_trace(no_compilation):
    def run(g, Q):
        return jaxid.extended_filter(PENDULUM, 60, SWINGS, {"g": g}, **OPTIONS | {"Q": Q})

    expected = run(0.7, [0, 1e-4])
    with no_compilation():
        assert run(0.7, {"angle": 1e-4}).loglik == expected.loglik
        assert run(0.9, {"angle": 1e-4}).params["g"][0] == 0.9


def test_a_changed_closure_is_seen_without_compiling(no_compilation):
    def final(rate):
        model = jaxid.discrete(lambda k, s, u, p: rate * s, 1.0)
        return jaxid.extended_filter(model, 3, np.full(3, np.nan), R=1).mean[-1, 0]

    assert final(2.0) == 4
    with no_compilation():
        assert final(3.0) == 9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Q": np.eye(3)}, "Q has shape .* 2 states"),
        ({"R": [1, 1]}, "R has shape .* 1 output"),
        ({"Q": {"spin": 1}}, "key of Q must be 'speed' or 'angle'"),
        ({"R": -1}, "R is not a covariance"),
        ({"P0": "diffuse"}, "covariance for P0"),
        ({"estimate": {"h": 1}}, "not a parameter"),
        ({"estimate": {"g": -1}}, "must be a variance"),
        ({"y": SWINGS[:5]}, "60 times"),
        ({"y": np.ones((60, 2))}, "y has shape .* 1 output"),
        ({"beta": 0, "kappa": -1}, "stays positive"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        jaxid.unscented_filter(PENDULUM, 60, **{"y": SWINGS, "p": {"g": 1.0}} | OPTIONS | change)


def test_a_list_of_parameters_is_a_vector_and_a_complex_state_is_refused():
    halving = jaxid.discrete(lambda k, s, u, p: p @ np.ones(2) * s, 1.0)
    assert jaxid.extended_filter(halving, 3, [1, 1, 1], [0.25, 0.25], R=1).mean[-1, 0] == 0.25
    with pytest.raises(TypeError, match="must be real"):
        jaxid.extended_filter(jaxid.discrete(lambda k, s, u, p: s, 1j), 3, [1, 1, 1], R=1)


def test_a_failure_is_reported():
    root = jaxid.discrete(lambda k, s, u, p: jnp.sqrt(s), 1.0)
    with pytest.warns(jaxid.FitWarning, match="failed at sample 1"):
        jaxid.extended_filter(root, 3, [-5, 1, 1], R=1e-6, P0=1)
