"""Single steps of the methods, against the formulas that define them."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxid import methods
from jaxid.base import xla
from jaxid.solvers.directions import Outlook
from jaxid.solvers.objective import Scalar
from jaxid.solvers.quadratic import Normal
from jaxid.solvers.search import init
from jaxid.solvers.steps import line_search

HESSIAN = np.array([[1, 2, 0.5], [2, 1, 0.1], [0.5, 0.1, 1]])  # indefinite, with a unit diagonal


@pytest.fixture(autouse=True)
def _in_float64():
    with xla.precision():
        yield


@pytest.mark.parametrize("mend", ["spectrum", "shift", "gershgorin"])
def test_an_indefinite_hessian_is_mended(mend):
    values, axes = np.linalg.eigh(HESSIAN)
    expected = {
        "spectrum": axes * np.abs(values) @ axes.T,
        "shift": HESSIAN - values[0] * np.eye(3),
        "gershgorin": HESSIAN + 1.5 * np.eye(3),
    }
    method, point = methods.newton(mend), jnp.ones(3)
    state = init(method, point, Normal.blank(point), 0)
    found = method.curvature(Scalar(lambda p: p @ HESSIAN @ p, point), state)
    assert_allclose(found.local.square, expected[mend], atol=1e-10)


def test_the_parabola_and_the_exact_search():
    def stretch(rule, along):
        return line_search(rule).stretch(along, along(jnp.zeros(())))

    def bowl(a):
        return jnp.exp(a) - 2 * a

    r0, half, r1 = 1, np.exp(0.5) - 1, np.e - 2
    assert_allclose(stretch("parabola", bowl), 0.5 + (r0 - r1) / (4 * (r0 - 2 * half + r1)))
    assert stretch("parabola", lambda a: -a - a**2) == 1  # not convex
    assert_allclose(stretch("exact", bowl), np.log(2), rtol=1e-6)


def test_directions_of_least_squares():
    rng = np.random.default_rng(0)
    J, r = rng.normal(size=(9, 3)) * [1, 10, 100], rng.normal(size=9)
    local, free, wide = Normal.of([*J.T, r]), np.ones(3, bool), np.full(3, np.inf)
    D, g = np.linalg.norm(J, axis=0), J.T @ r
    outlook = Outlook(local, D, free, local.solve(D, free), -wide, wide)

    def move(method, reach):
        return method.direction(outlook, jnp.asarray(reach)) / D

    assert_allclose(move(methods.gauss_newton(), 1.0), -np.linalg.lstsq(J, r)[0])
    assert_allclose(
        move(methods.lm("nielsen"), 2.0), -np.linalg.solve(J.T @ J + 2 * np.diag(D**2), g)
    )
    identity = 2 * np.mean(D**2) * np.eye(3)
    assert_allclose(move(methods.lm(scaled=False), 2.0), -np.linalg.solve(J.T @ J + identity, g))
    assert_allclose(move(methods.gradient(), 1.0), -g * (g @ g) / np.sum((J @ g) ** 2))
    assert_allclose(move(methods.gradient(normalised=True), 1.0), -g / np.linalg.norm(g))


@pytest.mark.parametrize(
    ("damping", "factors"),
    [("nielsen", [1.512, 1, 0.488]), ("fletcher", [2, 1, 1 / 3]), ("trace", [0.3] * 3)],
)
def test_damping_follows_the_gain(damping, factors):
    rule, gains = methods.lm(damping).step_rule, jnp.array([0.1, 0.5, 0.9])
    assert_allclose(rule.update(jnp.ones(3), 1.0, gains, ratio=0.3), factors)
