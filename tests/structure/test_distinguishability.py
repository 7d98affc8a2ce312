import jax.numpy as jnp
import numpy as np
import pytest

import jaxid

T = np.linspace(0, 4, 21)
DRIVEN = T, 1.5 + np.sin(T)
SAME, APART, DEPENDS = "indistinguishable", "distinguishable", "depends_on_values"


def verdicts(a, b, x, sizes=(2, 2)):
    result = jaxid.distinguishability(a, np.ones(sizes[0]), b, np.ones(sizes[1]), x, time_limit=60)
    return result.b_from_a, result.a_from_b


def first(t, x, u, p):
    return x[0]


def decay(p, t):
    return p[0] * jnp.exp(-p[1] * t)


@pytest.mark.parametrize(("output", "expected"), [(first, SAME), (None, APART)])
def test_the_second_compartment_tells_where_the_leak_is(output, expected):
    def near(t, x, u, p):
        return [-(p[0] + p[1]) * x[0] + p[2] * x[1] + u, p[0] * x[0] - p[2] * x[1]]

    def far(t, x, u, q):
        return [-q[1] * x[0] + q[0] * x[1] + u, q[1] * x[0] - (q[0] + q[2]) * x[1]]

    models = [jaxid.ode(rate, [0, 0], output) for rate in (near, far)]
    assert verdicts(*models, DRIVEN, (3, 3)) == (expected, expected)


def test_real_poles_can_copy_only_some_second_order_systems():
    general = jaxid.ode(lambda t, x, u, q: [x[1], u - q[0] * x[1] - q[1] * x[0]], [0, 0], first)

    def lags(p):
        return jaxid.StateSpace(A=[[-p[0], 1], [0, -p[1]]], B=[0, 1], C=[1, 0], m0=0, dt=None)

    assert verdicts(general, lags, DRIVEN) == (DEPENDS, SAME)


@pytest.mark.parametrize(
    ("other", "size", "expected"),
    [
        (lambda p, t: p[0] * jnp.exp(-t / p[1]), 2, (SAME, SAME)),
        (lambda p, t: p[0] / (1 + p[1] * t), 2, (APART, APART)),
        (lambda p, t: decay(p, t) + decay(p[2:], t), 4, (SAME, APART)),
        (lambda p, t: jnp.exp(p[0] - p[1] * t), 2, ("undecided", SAME)),  # not if p[0] < 0
        (jaxid.ode(lambda t, x, u, p: -p[1] * x, lambda p: p[0]), 2, (SAME, SAME)),
        (jaxid.ode(lambda t, x, u, p: -p[1] * x**2, lambda p: p[0]), 2, (APART, APART)),
    ],
)
def test_rivals_of_an_exponential(other, size, expected):
    assert verdicts(decay, other, T, (2, size)) == expected


def test_a_draining_tank_is_not_a_lag():
    tank = jaxid.ode(lambda t, h, u, p: p[0] * u - p[1] * jaxid.safe_sqrt(h), 1.0)
    lag = jaxid.ode(lambda t, h, u, p: p[0] * u - p[1] * h, 1.0)
    assert verdicts(tank, lag, DRIVEN) == (APART, APART)


def test_a_copy_may_need_a_parameter_of_zero():
    def epidemic(returning):
        def rate(t, x, u, p):
            new, well = p[0] * x[0] * x[1], p[1] * x[0]
            return [new - well, returning * well - new]

        return jaxid.ode(rate, lambda p: p[2:], first)

    assert verdicts(epidemic(0), epidemic(1), T, (4, 4)) == (APART, SAME)  # logistic growth


@pytest.mark.parametrize("more", [lambda x: x**12, lambda x: x - jnp.sin(x)])
def test_a_term_that_shows_late_tells_models_apart(more):
    lag = jaxid.ode(lambda t, x, u, p: u - p[0] * x, 0.0)
    other = jaxid.ode(lambda t, x, u, p: u - p[0] * x - more(x), 0.0)
    assert verdicts(lag, other, DRIVEN, (1, 1)) == (APART, APART)


@pytest.mark.parametrize(
    ("a", "b", "sizes", "expected"),
    [
        (lambda p, x: p[0] * x, lambda p, x: (p[0] ** 2 - 30) * x, (1, 1), (DEPENDS, SAME)),
        (
            lambda p, x: p[0] * x / (p[1] + x),
            lambda p, x: p[0] * x ** p[2] / (p[1] + x ** p[2]),
            (2, 3),
            (SAME, APART),
        ),
    ],
)
def test_curves_are_compared_at_any_values(a, b, sizes, expected):
    assert verdicts(a, b, 1 + T, sizes) == expected


def test_a_branch_gets_the_numerical_test():
    hinge = lambda p, x: p[0] * x + p[1] * jnp.maximum(x - p[2], 0)  # noqa: E731
    result = jaxid.distinguishability(hinge, [1, 1, 2], lambda p, x: p * x, 1.0, T)
    assert (result.b_from_a, result.a_from_b, result.method) == (APART, SAME, "numerical")
    assert "too few degrees of freedom" in str(result)


def test_a_copy_must_hold_beyond_the_given_x():
    result = jaxid.distinguishability(lambda p, x: p * x, 1.0, lambda p, x: jnp.abs(p * x), 1.0, T)
    assert set(result.verdict.values()) == {"undecided"}


def test_models_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match="one shape"):
        verdicts(decay, lambda p, t: jnp.outer(t, p), T)
