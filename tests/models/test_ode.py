import dataclasses
import datetime
import pickle

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal
from scipy.integrate import solve_ivp

import jaxid
from jaxid import Experiment
from jaxid.base import xla
from jaxid.models.integration import march

T = np.linspace(0, 4, 9)
U = np.array([1.0, 0, 2, 2, -1, 0, 0, 3, 1])
P = {"k": 0.7, "b": 2.0, "x0": 1.0}
START = {"k": 1.0, "b": 1.0, "x0": 0.5}


def lag(t, x, u, p):
    return -p["k"] * x + (0 if u is None else p["b"] * u)


LAG = jaxid.ode(lag, lambda p: p["x0"], solver="nonstiff")
EXACT = signal.lsim(([-0.7], [2.0], [1], [0]), U, T, X0=[1.0], interp=False)[1]


def test_a_short_pulse_is_never_stepped_over():
    pulse = Experiment([2.0], [0, 20, 0], t_u=[0, 1, 1.05])
    assert_allclose(LAG({"k": 1, "b": 1, "x0": 1}, pulse), [0.512567], atol=5e-7)
    written = dataclasses.replace(LAG, rhs=lambda t, x, u, p: 20 * ((t > 1) & (t < 1 + p["b"])) - x)
    for width in (0.05, 1e-6):
        exact = np.exp(-2) + 20 * np.expm1(width) / np.e
        assert_allclose(written(P | {"b": width}, [0, 2])[1], exact, rtol=1e-7)


def test_inputs_are_held_or_interpolated_also_on_times_of_their_own():
    fine = np.linspace(0, 4, 33)
    for hold, ramp in (("zero", U[(2 * fine).astype(int)]), ("linear", np.interp(fine, T, U))):
        model = dataclasses.replace(LAG, hold=hold, output=lambda t, x, u, p: [x, u, t])
        exact = signal.lsim(([-0.7], [2.0], [1], [0]), ramp, fine, [1.0], hold == "linear")[1]
        exact = np.column_stack([exact, ramp, fine])
        assert_allclose(model(P, (T, U)), exact[::4], atol=1e-7)
        picked = [30, 3, 8, 8, 17]
        assert_allclose(model(P, Experiment(fine[picked], U, t_u=T)), exact[picked], atol=1e-7)


def test_an_experiment_is_sampled_at_other_times():
    x = LAG.at_times(LAG.prepare((T, U)), T[[5, 2]])
    assert_allclose(LAG(P, x), EXACT[[5, 2]], atol=1e-7)


def long_record(dt, held):
    u = np.repeat(np.random.default_rng(0).normal(size=100_000 // held), held)
    pole = np.exp(-0.7 * dt)
    return (dt * np.arange(len(u)), u), signal.lfilter([0, 2 * (1 - pole) / 0.7], [1, -pole], u)


def test_a_long_held_input_takes_linear_time_and_reaches_no_step_limit(monkeypatch):
    monkeypatch.setattr(march, "STEPS_PER_INTERVAL", 3)
    (x, exact), model = long_record(0.1, 1), dataclasses.replace(LAG, max_steps=0)
    assert_allclose(model(P | {"x0": 0}, x), exact, atol=1e-8)
    # Nor does a step grow with the record: no loop's body has an array of its length.
    loops = [e for e in xla.walk(jax.make_jaxpr(model)(P, x).eqns) if e.primitive.name in xla.LOOPS]
    sizes = [v.aval.size for loop in loops for e in [*xla.walk([loop])][1:] for v in e.invars]
    assert 0 < max(sizes) < 100


def test_steps_pass_the_samples_between_changes_of_the_input(monkeypatch):
    monkeypatch.setattr(march, "STEPS_PER_INTERVAL", 0)
    (x, exact), model = long_record(0.002, 100), dataclasses.replace(LAG, max_steps=10_000)
    assert_allclose(model(P | {"x0": 0}, x), exact, atol=1e-9)


def test_a_pulse_in_a_rate_that_reads_the_time_is_seen_by_the_samples():
    model = dataclasses.replace(LAG, rhs=lambda t, x, u, p: jnp.exp(-((t - 700) ** 2)))
    assert model(P, np.arange(1000))[-1] == pytest.approx(1 + np.sqrt(np.pi), rel=1e-8)


def test_doses_add_up_and_a_sample_sees_the_state_after_them():
    def rhs(t, x, u, p):
        return {"gut": -x["gut"], "blood": x["gut"] - x["blood"] * p["k"] / p["weight"]}

    model = jaxid.ode(rhs, {"gut": 0, "blood": 0}, solver="nonstiff")
    doses = [(0, {"gut": 3.0}), (2, {"blood": 1.0}), (2, {"gut": 1.0}), (9, {"gut": 1.0})]
    found = model({"k": 4.0}, Experiment(T, doses=doses, constants={"weight": 2}))

    def after(time, shape):
        return np.where(time <= T, shape(T - time), 0)

    def absorbed(t):
        return np.exp(-t) - np.exp(-2 * t)

    blood = 3 * after(0, absorbed) + after(2, absorbed) + after(2, lambda t: np.exp(-2 * t))
    assert_allclose(found["blood"], blood, atol=1e-8)
    forms = [{0: 1.0, 2: 0.5}, [(0, 1.0), (2, 0.5)], (np.array([2, 0]), [0.5, 1.0])]
    decay = after(0, lambda t: np.exp(-0.7 * t)) + after(2, lambda t: np.exp(-0.7 * t)) / 2
    for doses in forms:
        assert_allclose(LAG(P | {"x0": 0}, Experiment(T, doses=doses)), decay, atol=1e-8)


def test_experiments_of_like_sizes_share_their_compiled_code(no_compilation):
    LAG(P, Experiment(T, doses=[(1, 1.0)]))
    t = np.linspace(0, 4, 20)
    with no_compilation():
        found = LAG(P, Experiment(t, doses=[(0, 1.0), (5, 1.0), (0, 2.0)]))
    assert_allclose(found, 4 * np.exp(-0.7 * t), rtol=1e-7)


EPOCH = pd.Timestamp("2024-03-31 01:59:59", tz="Europe/Berlin")  # summer time begins
TIMES = {
    "epoch": 1.7e9 + T,
    "list": T.tolist(),
    "float32": pd.Series(T, dtype="float32"),
    "zoned": pd.Series(EPOCH + pd.to_timedelta(T, "s")),
    "datetime64": np.datetime64("2024-01-01") + (1000 * T).astype("timedelta64[ms]"),
    "datetime": [datetime.datetime(2024, 1, 1) + datetime.timedelta(seconds=s) for s in T],
    "durations": pd.to_timedelta(T, "s"),
}


@pytest.mark.parametrize("form", TIMES)
def test_any_form_of_time_gives_the_same_fit(form):
    fit = jaxid.fit(LAG, (TIMES[form], U), EXACT, START)
    assert fit.params == pytest.approx(P, rel=1e-7)
    assert_allclose(fit.predict((TIMES[form], U)), EXACT, atol=1e-7)


def test_unsorted_repeated_and_missing_times_are_read_as_meant():
    t = np.array([3, 0, 1, 1, np.nan, 2.5])
    assert_allclose(LAG(P, t), np.exp(-0.7 * t), rtol=1e-7)
    assert_allclose(jax.jit(LAG)(P, t), np.exp(-0.7 * t), rtol=1e-5)
    fit = jaxid.fit(LAG, t, np.exp(-0.7 * t), START, fixed="b")
    assert fit.nobs == 5 and fit.params["k"] == pytest.approx(0.7, rel=1e-7)
    assert_allclose(fit.predict(np.arange(4, 10)), np.exp(-0.7 * np.arange(4, 10)), rtol=1e-6)


def test_times_that_the_host_would_refuse_give_nan_under_jit():
    assert np.isnan(jax.jit(LAG)(P, np.array([3, 4, 1, 1, 2, 2.5]))).all()
    for t in (T[::-1], 1.7e9 + 100 * T):
        assert np.isnan(jax.jit(LAG)(P, (t, U))).all()


@pytest.mark.parametrize(
    ("x", "text"),
    [
        (Experiment(T + 0.25, doses=[(0, 1.0)]), "Give t0"),
        (TIMES["datetime64"], "give t0"),
        (Experiment(T, t0=1), "before t0"),
        (Experiment(T, doses=[(-1, 1.0)]), "dose"),
        (Experiment(T, doses=[(1, [1.0, 2.0])]), "A dose gives shape"),
        (Experiment(T, doses=([1, 2], [1.0])), "one amount for each"),
        (Experiment(T, U, t0=-1), "not known at t0"),
        ((T[::-1], U), "must rise"),
        ((T, U[:5]), "a row for each"),
        ((T, np.where(T == 1, np.nan, U)), r"u is not finite at \[2\]"),
        ((T, np.column_stack([U, U])), "rhs gives shape"),
        (np.column_stack([T, U]), r"the tuple \(t, u\)"),
        ((np.float32(1.7e9 + 100 * T), U), "too coarse"),
        (Experiment(T, constants={"k": 1.0}), "both a parameter and a constant"),
    ],
)
def test_a_bad_experiment_is_refused(x, text):
    with pytest.raises(ValueError, match=text):
        LAG(P, x)


def test_other_containers_get_advice():
    forms = jaxid.Data(EXACT, U, t=T), (T, {"u": U}), (T, jnp.sin), [T, U[:, None]]
    for x, text in zip(forms, ("data.t", "columns", "inside rhs", "the tuple"), strict=True):
        with pytest.raises(TypeError, match=text):
            LAG(P, x)


def test_a_bad_model_is_refused():
    for options in ({"hold": "cubic"}, {"solver": "rk"}, {"rtol": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            jaxid.ode(lag, 1.0, **options)
    with pytest.raises(TypeError, match=r"rhs must be a function of \(t, state, u, p\)"):
        jaxid.ode(lambda t, x: -x, 1.0)
    with pytest.raises(TypeError, match="no input"):
        jaxid.ode(lambda t, x, u, p: u - x, 1.0)(P, T)
    with pytest.raises(TypeError, match="adaptive"):
        jaxid.ode(lag, 1.0, solver=diffrax.Euler())
    with pytest.raises(TypeError, match=r"jnp\.exp"):
        jaxid.ode(lambda t, x, u, p: np.exp(x), 1.0)(P, T)


def test_a_changed_closure_takes_effect_and_compiles_nothing(no_compilation):
    def fitted(speed):
        def rhs(t, x, u, p):
            return settings["speed"] * lag(t, x, u, p)

        settings["speed"] = speed
        return jaxid.fit(dataclasses.replace(LAG, rhs=rhs), (T, U), EXACT, START)

    settings = {}
    assert fitted(2.0).params["k"] == pytest.approx(0.35)
    with no_compilation():
        fit = fitted(7.0)
    assert fit.params["k"] == pytest.approx(0.1)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict((T, U)), EXACT, atol=1e-7)
    initial = [1.0]
    model = jaxid.ode(lag, initial, lambda t, x, u, p: x[0], solver="nonstiff")
    for initial[0] in (1.0, 5.0):
        assert model(P, T)[0] == initial[0]


def test_each_member_of_a_batch_is_as_its_lone_fit():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(5, len(T)))
    y = np.array([LAG(P, (T, row)) for row in u]) + rng.normal(0, 0.02, u.shape)
    batch = jaxid.fit_batch(LAG, (T, u), y, START, batched="x[1]")
    for i in (0, 4):
        lone = jaxid.fit(LAG, (T, u[i]), y[i], START)
        assert abs(batch.params["k"][i] - lone.params["k"]) < 1e-3 * lone.stderr["k"]
    assert_allclose(batch.predict((T, u)), y, atol=0.1)


def test_a_trial_that_blows_up_is_rejected():
    model = jaxid.ode(lambda t, x, u, p: p * x**2, 1.0, solver="nonstiff")
    t = np.linspace(0, 1.5, 7)
    assert np.isnan(model(1.25, t)).tolist() == [False] * 4 + [True] * 3
    fit = jaxid.fit(model, t, 1 / (1 - 0.5 * t), 0.0)
    assert fit.success and fit.params == pytest.approx(0.5, rel=1e-7)
    with pytest.raises(ValueError, match=r"past t = 0\.8: they blow up"):
        jaxid.fit(model, t, 1 / (1 - 0.5 * t), 1.25)


def test_an_emptying_tank_has_finite_derivatives_with_the_safe_functions():
    t = np.linspace(0, 6, 12)
    left = np.maximum(1 - 0.25 * t, 0)

    def tank(root):
        return jaxid.ode(lambda t, h, u, p: -p[0] * root(h, p[1]), 1.0, solver="nonstiff")

    root = tank(lambda h, _: jaxid.safe_sqrt(h))
    by_rate = jaxid.gradients.forward_mode(lambda p: root(p, t), np.array([0.5, 0.5]))[:, 0]
    assert_allclose(by_rate, -t * left, atol=1e-6)
    fit = jaxid.fit(tank(jaxid.safe_power), t, left**2, np.array([0.6, 0.7]))
    assert fit.success and fit.params == pytest.approx([0.5, 0.5], rel=1e-6)
    hint = tank(lambda h, _: jnp.sqrt(h)).explain(np.array([0.5, 0.5]), root.prepare(t))
    assert "past t = 4:" in hint and "safe_sqrt" in hint


def test_the_safe_functions_are_the_plain_ones_above_zero():
    x = np.array([-1, 0, 0.25, np.nan])
    assert_allclose(jaxid.safe_sqrt(x), [0, 0, 0.5, np.nan])
    assert_allclose(jaxid.safe_power(x, 1.5), [0, 0, 0.125, np.nan])
    slopes = jax.vmap(jax.grad(jaxid.safe_power, (0, 1)), (None, 0))(0.0, jnp.array([0.5, 1, 2]))
    assert np.array(slopes).tolist() == [[0, 1, 0], [0, 0, 0]]


def robertson(t, y, u, p):
    fast, slow = p[1] * y[1] ** 2, p[0] * y[0] - p[2] * y[1] * y[2]
    return [-slow, slow - fast, fast]


@pytest.mark.parametrize("solver", [None, diffrax.Kvaerno5()])
def test_stiff_kinetics_agree_with_scipy(solver):
    t, p = np.append(0, np.logspace(-4, 6, 11)), np.array([0.04, 3e7, 1e4])
    exact = solve_ivp(
        robertson, (0, 1e6), [1, 0, 0], "LSODA", t, args=(None, p), rtol=1e-12, atol=1e-22
    )
    assert_allclose(jaxid.ode(robertson, [1, 0, 0], solver=solver)(p, t), exact.y.T, rtol=2e-6)
    if solver is None:
        model = jaxid.ode(robertson, [1, 0, 0], solver="nonstiff")
        assert "solver='stiff'" in model.explain(p, model.prepare(t))


def test_rates_ten_orders_apart_are_fitted_by_default():
    model = jaxid.ode(lambda t, x, u, p: [-p[0] * x[0], p[0] * x[0] - p[1] * x[1]], [1, 0])
    t = np.append(0, np.logspace(-6, 5.5, 24))
    y = np.column_stack([np.exp(-1e5 * t), np.exp(-1e-5 * t) - np.exp(-1e5 * t)])
    fit = jaxid.fit(model, t, y, np.array([3e4, 3e-5]))
    assert fit.success and fit.params == pytest.approx([1e5, 1e-5], rel=1e-6)


def test_the_error_follows_the_tolerance_in_any_unit():
    def rhs(t, x, u, p):
        return [x[1] / p[0] * p[1], -x[0] * p[0] * p[1]]

    for solver, rtol in (("nonstiff", 1e-8), (diffrax.Dopri8(), 1e-12)):
        model = jaxid.ode(rhs, lambda p: [p[2], 0], solver=solver, rtol=rtol)
        for p in np.array([[1, 1, 1], [1e-8, 1e8, 1e-11], [1e8, 1e-8, 1e9]]):
            found = model(p, 3 * T / p[1]) / [p[2], p[2] * p[0]]
            assert_allclose(found, np.column_stack([np.cos(3 * T), -np.sin(3 * T)]), atol=5 * rtol)


def test_a_slow_state_switches_on_a_fast_one_that_was_zero():
    model = jaxid.ode(lambda t, x, u, p: [p, 1e3 * (x[0] > 1 + 1.3 * p)], [1, 0], solver="nonstiff")
    for speed in (1.0, 1e-4):
        assert_allclose(model(speed, T)[:, 1], 1e3 * np.maximum(T - 1.3, 0), rtol=1e-8)


def test_a_state_leaves_zero_at_a_jump_and_may_be_complex():
    model = jaxid.ode(lambda t, z, u, p: 1j * z + (t > p), 0j, solver="nonstiff")
    exact = np.where(T > 1.2, 1j - 1j * np.exp(1j * (T - 1.2)), 0)
    assert_allclose(model(1.2, T), exact, atol=1e-7)
