import jax.numpy as jnp
import numpy as np
import pytest

import jaxid

U = np.linspace(0.5, 4, 15)
DRIVEN = np.arange(15.0), U


@pytest.mark.parametrize(
    ("model", "x", "expected"),
    [
        (lambda p, u: p[0] * u, U, (True, True)),
        (lambda p, u: p[0] * u**2, U, (True, False)),
        (jaxid.discrete(lambda k, y, u, p: p[0] * y + p[1] * u, 0), DRIVEN, (False, True)),
        (jaxid.discrete(lambda k, y, u, p: p[0] * y**2 + p[1] * u, 0), DRIVEN, (False, False)),
        (jaxid.ode(lambda t, y, u, p: p[0] * jnp.sin(t) * u + p[1], 0), DRIVEN, (True, True)),
        (jaxid.ode(lambda t, y, u, p: -p[0] * y, 1), DRIVEN[0], (False, None)),
        (lambda p, u: jnp.log(jnp.exp(p[0]) * u), U, (True, False)),
        (lambda p, u: p[0] * u + 1e-30 * p[1] ** 2, U, (False, True)),
    ],
)
def test_linearity_in_the_parameters_and_the_input(model, x, expected):
    result = jaxid.linearity(model, np.ones(2), x)
    assert (result.in_parameters, result.in_input, result.method) == (*expected, "exact")


def test_a_measured_output_leaves_the_input_undecided():
    model, x = lambda p, x: p[0] * x["y"] + p[1] * x["u"], {"y": U**2, "u": U}
    result = jaxid.linearity(model, np.ones(2), x, measured="x.y")
    assert (result.in_parameters, result.in_input) == (True, None)
    with pytest.raises(ValueError, match=r"It holds x\.y, x\.u"):
        jaxid.linearity(model, np.ones(2), x, measured="y")


def test_a_delay_is_not_linear():
    p = {"Kp": 1.0, "Tp1": 2.0, "Td": 1.0}
    for fixed in (["Tp1"], ["Tp1", "Td"]):
        result = jaxid.linearity(jaxid.process_model("P1D"), p, DRIVEN, fixed=fixed)
        assert (result.in_parameters, result.in_input) == ("Td" in fixed, True)


def test_a_decay_is_linear_in_logs():
    decay = lambda p, t: p["a"] * jnp.exp(-p["k"] * t)  # noqa: E731
    result = jaxid.linearity(decay, {"a": 1, "k": 1}, U)
    assert (result.in_parameters, result.logs) == (False, ("a",))
    assert jaxid.linearity(lambda p, t: decay(p, t) + 1, {"a": 1, "k": 1}, U).logs is None
    assert jaxid.linearity(decay, {"a": 1, "k": 1}, U, fixed="k").in_parameters


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda p, u: jnp.convolve(u, p), (True, True)),
        (lambda p, u: p[0] * jnp.abs(u - p[1]), (False, False)),
        (lambda p, u: jnp.abs(p[0]) * jnp.minimum(u, 100), (False, False)),
    ],
)
def test_superposition_is_tried_where_there_is_no_exact_form(model, expected):
    result = jaxid.linearity(model, np.ones(2), U)
    assert (result.in_parameters, result.in_input, result.method) == (*expected, "numerical")
