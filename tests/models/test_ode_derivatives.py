import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxid
from jaxid import gradients
from jaxid.base import xla
from jaxid.models.integration import adjoint

T = np.linspace(0, 4, 5)
P = np.array([0.5, 3.0])
LOGISTIC = jaxid.ode(lambda t, x, u, p: p[0] * x * (1 - x), lambda p: p[1], solver="nonstiff")


def cost(p):
    return jnp.sum(LOGISTIC(p, T) ** 2)


def exact(p):
    return jnp.sum(1 / (1 + (1 / p[1] - 1) * jnp.exp(-p[0] * T)) ** 2)


TRANSFORMS = {
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "forward over reverse": jax.hessian,
    "reverse over reverse": lambda f: jax.grad(lambda p: jax.grad(f)(p) @ P),
    "reverse over a checkpoint of vmap": lambda f: jax.grad(
        jax.checkpoint(lambda p: jax.vmap(f)(jnp.stack([p, 2 * p])).sum())
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_compose(name):
    with jax.enable_x64(True):
        found, wanted = (jax.jit(TRANSFORMS[name](f))(P) for f in (cost, exact))
    assert_allclose(found, wanted, rtol=1e-7)


def test_a_caller_sets_the_precision():
    value, slope = jax.jit(jax.value_and_grad(cost))(P)
    assert value.dtype == slope.dtype == np.float32
    assert_allclose(slope, jax.jit(jax.grad(exact))(P), rtol=1e-5)
    assert jax.jit(lambda: LOGISTIC(P, T))().shape == T.shape
    assert type(LOGISTIC(P, T)) is np.ndarray and LOGISTIC(P, T).dtype == np.float64


def test_members_run_side_by_side_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(xla, "on_cpu", lambda: False)
    points = P * np.array([[[1], [2]], [[0.1], [5]]])
    with jax.enable_x64(True):
        found, wanted = (
            jax.jit(jax.grad(lambda p, f=f: jax.vmap(jax.vmap(f))(p).sum()))(points)
            for f in (cost, exact)
        )
    assert_allclose(found, wanted, rtol=1e-6)


def test_a_flat_state_has_its_lively_sensitivity_in_both_modes(monkeypatch):
    monkeypatch.setattr(adjoint, "_TAPE_NUMBERS", 0)  # so that the steps overflow the tape
    model = jaxid.ode(lambda t, x, u, p: 1 - x + p * jnp.sin(50 * t), 1.0, solver="nonstiff")
    wanted = (np.sin(50 * T) - 50 * np.cos(50 * T) + 50 * np.exp(-T)) / 2501
    assert_allclose(gradients.forward_mode(lambda p: model(p, T), 0.0), wanted, atol=1e-9)
    assert_allclose(gradients.reverse_mode(lambda p: model(p, T), 0.0), wanted, atol=1e-9)


def test_a_start_at_equilibrium_gets_the_right_errors():
    fit = jaxid.fit(LOGISTIC, 10 * T, np.ones(5), np.array([0.5, 1.0]), sigma=0.1, fixed=0)
    assert fit.stderr[1] == pytest.approx(0.1 / np.linalg.norm(np.exp(-5 * T)), rel=1e-9)


def test_inputs_times_and_doses_are_differentiated():
    model = jaxid.ode(lambda t, x, u, p: t * u - x**2, 1.0, hold="linear", solver="nonstiff")

    def last(v):
        x = jaxid.Experiment(v["t"], v["u"], t_u=[0, 1, 3], t0=0, doses=[(v["when"], v["dose"])])
        return jnp.sum(model(None, x))

    assert jaxid.check_gradient(last, {"t": [2.5, 0.4], "u": [1, 0, 2], "when": 1.5, "dose": 2})


def test_samples_within_a_step_have_their_derivatives_by_parameters_and_inputs():
    rng = np.random.default_rng(0)
    t = np.sort(np.append([0, 1, 2, 2], rng.uniform(0, 4, 396)))
    u, weights = np.where(t < 1, 1.0, 3.0), rng.normal(size=400)
    model = jaxid.ode(lambda t, x, u, p: u - p[0] * x, lambda p: p[1], solver="nonstiff")

    def closed(p, u):
        decays = jnp.exp(-p[0] * np.maximum(t[:, None] - t, 0))
        return weights @ (p[1] * decays[:, 0] + jnp.diff(decays) @ u[:-1] / p[0])

    def simulated(p, u):
        return weights @ model(p, (t, u))

    wanted = gradients.reverse_mode(lambda both: closed(*both), (P, u))
    for mode in (gradients.forward_mode, gradients.reverse_mode):
        assert_allclose(mode(lambda p: simulated(p, u), P), wanted[0], rtol=1e-8)
    assert_allclose(gradients.reverse_mode(lambda u: simulated(P, u), u), wanted[1], atol=1e-10)


def test_a_stiff_model_has_both_modes():
    t = np.append(0, np.logspace(-9, 0.6, 300))  # at first, steps pass samples
    model = jaxid.ode(lambda t, x, u, p: [p[0] * (x[1] ** 2 - x[0]), -p[1] * x[1]], [0, 1])

    def closed(p):
        return p[0] / (p[0] - 2 * p[1]) * (jnp.exp(-2 * p[1] * t) - jnp.exp(-p[0] * t))

    p = np.array([1e5, 0.3])
    wanted = gradients.forward_mode(closed, p) * p
    for mode in (gradients.forward_mode, gradients.reverse_mode):
        assert_allclose(mode(lambda p: model(p, t)[:, 0], p) * p, wanted, atol=1e-7)


def test_jumps_at_times_that_move_have_their_derivatives_in_both_modes():
    def rhs(t, x, u, p):
        lagged, pulsed = jnp.heaviside(t - p[0], 0.5) - x[0], t % p[1] < p[2]
        return [lagged, pulsed, jnp.where(x[0] > p[3], 1, 0), jnp.where(x[0] > p[3], x[0], p[3])]

    def closed(p):
        """At the last two samples, which lie after the threshold; the last lies in a pulse."""
        t, reached = T[3:], p[0] - jnp.log(1 - p[3])
        rise = 1 - jnp.exp(p[0] - t)
        kinked = p[3] * reached + t - reached - rise + p[3]
        pulses = 3 * p[2] + jnp.maximum(t - 3 * p[1], 0)
        return jnp.column_stack([rise, pulses, t - reached, kinked])

    model, p = jaxid.ode(rhs, np.zeros(4), solver="nonstiff"), np.array([1.0, 1.25, 0.4, 0.6])
    wanted = gradients.forward_mode(closed, p)
    for mode in (gradients.forward_mode, gradients.reverse_mode):
        assert_allclose(mode(lambda p: model(p, T)[3:], p), wanted, atol=1e-7)


def test_a_rate_with_only_a_reverse_rule_is_fitted():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    model = jaxid.ode(lambda t, x, u, p: -double(p * x), 1.0)
    assert jaxid.fit(model, T, np.exp(-T), 1.0).params == pytest.approx(0.5, rel=1e-7)
