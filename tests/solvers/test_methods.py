"""Every method and step rule, on the textbook's examples."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxid
from jaxid import FitWarning, Status, methods
from tests.cases import DECAY_START, T, decay, decay_data, flat

START = np.array([-1.2, 1.0])


def valley(p, units):
    p = p / units
    return jnp.stack([10 * (p[1] - p[0] ** 2), 1 - p[0]])


def rosenbrock(p, units):
    return jnp.sum(valley(p, units) ** 2)


def solve(method, units=(1.0, 1.0), solver=jaxid.least_squares, **options):
    function, units = valley if solver is jaxid.least_squares else rosenbrock, np.array(units)
    return solver(function, START * units, units, method=method, record=True, **options)


OF_RESIDUALS = {
    "lm": "lm",
    "nielsen, geodesic": methods.lm(geodesic=True),
    "fletcher, identity": methods.lm("fletcher", scaled=False),
    "trace": methods.lm("trace"),
    "dogleg": "dogleg",
    "parabola": methods.gauss_newton("parabola"),
    "exact": methods.gauss_newton("exact"),
    "gradient": "gradient",
}
OF_COSTS = {
    **{name: name for name in ("trust_region", "bfgs", "lbfgs", "nelder_mead", "random", "grid")},
    "box": "box",
    "gershgorin, differences": methods.newton("gershgorin", hessian="difference"),
    "adam": optax.adam(0.02),
}


@pytest.mark.parametrize("name", [*OF_RESIDUALS, *OF_COSTS])
def test_rosenbrock_free_and_bounded(name):
    options = {"method": (OF_RESIDUALS | OF_COSTS)[name]}
    options["solver"] = jaxid.minimize if name in OF_COSTS else jaxid.least_squares
    free, held = solve(**options), solve(**options, bounds=(-2, [0.5, 2]))
    assert_allclose(free.params, 1, rtol=1e-7)
    assert_allclose(held.params, [0.5, 0.25], rtol=1e-6)
    assert_allclose(free.path[[0, -1]], [START, free.params])
    assert len(free.path) == free.iterations + 2


def test_newtons_error_squares_and_units_leave_its_path_alone():
    method = methods.newton(step="full")
    plain, scaled = (solve(method, units, jaxid.minimize) for units in ((1.0, 1.0), (1e4, 1e-3)))
    assert_allclose(scaled.path[:6] / [1e4, 1e-3], plain.path[:6], rtol=1e-8)
    assert_allclose(plain.path[1], [-1.1752809, 1.3806742], rtol=1e-7)

    errors = np.linalg.norm(solve("newton", solver=jaxid.minimize).path - 1, axis=1)
    late = errors[(errors < 0.02) & (errors > 1e-14)]
    assert len(late) >= 3 and np.all(late[2:] < 30 * late[:-2] ** 2)


def test_units_change_the_path_of_steepest_descent_but_not_of_lm():
    plain, scaled = solve("lm"), solve("lm", (1e4, 1e-3))
    assert_allclose(scaled.path[:20] / [1e4, 1e-3], plain.path[:20], rtol=1e-8)
    plain, scaled = solve("gradient"), solve("gradient", (3.0, 1.0))
    assert plain.iterations > 1000 and np.abs(scaled.path[9] / [3, 1] - plain.path[9]).max() > 0.01


def test_descent_alone_is_not_enough():
    def square(p, _):
        return p**2

    def last_point(length):
        visited = []

        def watched(p, _):
            jax.debug.callback(visited.append, p, ordered=True)
            return p**2

        steps = optax.chain(optax.scale_by_sign(), optax.scale_by_schedule(lambda k: -length(k)))
        with pytest.warns(FitWarning):
            found = jaxid.minimize(watched, 2.0, method=steps, max_iterations=40)
        assert found.status is Status.MAX_ITERATIONS
        return found.params, np.sign(visited[:40])

    far, signs = last_point(lambda k: 2 + 3 / 2.0 ** (k + 1))
    assert_allclose(abs(far), 1, rtol=1e-6)
    assert np.sum(signs[1:] != signs[:-1]) > 30
    assert_allclose(last_point(lambda k: 2.0 ** -(k + 1))[0], 1, rtol=1e-6)
    armijo = methods.gradient(methods.Backtracking(3.7, 0.3, beta=0.2), normalised=True)
    assert abs(jaxid.minimize(square, 2.0, method=armijo).params) < 1e-12


def test_box_follows_inequality_constraints():
    def disc(p, _):
        return 1 - p @ p

    found = jaxid.minimize(rosenbrock, np.zeros(2), np.ones(2), constraints=disc)
    assert_allclose(found.params, [0.7864152, 0.6176983], rtol=1e-5)
    with pytest.raises(ValueError, match="breaks the constraints"):
        jaxid.minimize(rosenbrock, START, np.ones(2), constraints=disc)
    with pytest.raises(ValueError, match="cannot follow constraints"):
        jaxid.minimize(rosenbrock, START, np.ones(2), constraints=disc, method="bfgs")
    with pytest.raises(ValueError, match="needs residuals"):
        solve("lm", solver=jaxid.minimize)


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_minimize_earns_its_success(unit):
    def cost(p, c):
        return unit * (c[0] * p[0] ** 2 + c[1] * (p[1] - 1) ** 2 + c[2] * p[0] + c[3])

    def found(*c, **options):
        return jaxid.minimize(cost, np.array([0.0, 3.0]), np.array(c, float), **options)

    assert_allclose(found(1, 1, -4, 1e6).params, [2, 1], rtol=1e-10)
    assert_allclose(found(0, 1, 1, 0, bounds=(-5, 5)).params, [-5, 1], rtol=1e-9)
    for c, status in (((-1, 1, 0, 0), Status.SADDLE), ((0, 1, 0, 0), Status.NO_EFFECT)):
        with pytest.warns(FitWarning):
            assert found(*c).status is status
    with pytest.warns(FitWarning):
        assert not found(0, 1, 1, 0).success  # it has no lower bound


def test_a_minimum_with_a_singular_hessian():
    def powell(p, _):
        a, b, c, d = p
        return (a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4

    assert_allclose(jaxid.minimize(powell, np.array([3.0, -1, 0, 1])).params, 0, atol=1e-6)


def test_minimize_many_parameters_and_under_transformations():
    def cost(p, a):
        return jnp.sum(jnp.exp(p) - a * p)

    def coupled(p, unit):
        return cost(p / unit, a) + jnp.sum(jnp.diff(p / unit - np.log(a)) ** 2)

    a = np.linspace(1, 9, 5000)
    for unit in (a**0, np.logspace(-8, 8, 5000), np.r_[1e8, a[1:]]):
        assert_allclose(jaxid.minimize(coupled, 0 * a, unit).params / unit, np.log(a), atol=1e-5)
    slope = jax.jit(jax.vmap(jax.grad(lambda a: jaxid.minimize(cost, 0.0, a).params)))
    assert_allclose(slope(jnp.array([2.0, 5.0])), [0.5, 0.2], rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "loss"), [("newton", "l2"), ("bfgs", "poisson"), ("nelder_mead", "huber")]
)
def test_fit_gives_the_same_result_by_any_method(method, loss):
    y = np.abs(decay_data())
    ours, theirs = (
        jaxid.fit(decay, T, y, DECAY_START, loss=loss, method=m) for m in (method, "lm")
    )
    assert np.all(np.abs(flat(ours.params) - flat(theirs.params)) < 1e-4 * flat(theirs.stderr))
    assert_allclose(ours.cov, theirs.cov, rtol=1e-4)


def test_a_step_needs_no_derivative_and_a_grid_finds_a_frequency():
    def step(p, t):
        return jnp.where(t > p, 1.0, 0.0)

    assert abs(jaxid.fit(step, T, T > 2.5, 1.0, method="grid").params - 2.5) < 0.05

    def cosine(p, t):
        return p[0] * jnp.cos(p[1] * t + p[2])

    y = np.random.default_rng(0).normal(cosine([2, 17.3, 1], T), 0.2)
    fit = jaxid.fit(
        cosine, T, y, np.ones(3), bounds=([0, 1, -np.pi], [5, 30, np.pi]), method="grid"
    )
    assert np.all(np.abs(fit.params - [2, 17.3, 1]) < 3 * fit.stderr)


@pytest.mark.parametrize("unit", [1.0, 1e-7])
def test_classification(unit):
    def kind(point, *c):
        def cost(p, c):
            return c[0] * (p[0] / unit) ** 2 + c[1] * p[1] ** 2 + p[1] ** 4

        return jaxid.classify(cost, np.array(point), np.array(c, float)).kind

    signs = [(1, 1), (1, -1), (-1, -1), (1, 0)]
    assert [kind([0.0, 0], *c) for c in signs] == ["minimum", "saddle", "maximum", "degenerate"]
    assert kind([unit, 0], 1, 1) == "not stationary"


def test_the_minimisers_of_a_quadratic():
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(3, 5)), rng.normal(size=3)
    found = jaxid.minimize_quadratic(design.T @ design, -design.T @ y)
    assert_allclose(found.point, np.linalg.pinv(design) @ y)
    assert_allclose(design @ found.directions.T, np.zeros((3, 2)), atol=1e-12)
    assert_allclose(found.cost, -y @ y / 2)
    with pytest.raises(ValueError, match="no lower bound"):
        jaxid.minimize_quadratic(design.T @ design, np.ones(5))


def test_paths_over_contours():
    paths = {"lm": solve("lm"), "dogleg": solve("dogleg")}
    (panel,) = jaxid.plot_paths(valley, paths, np.ones(2)).axes
    assert_allclose(panel.lines[1].get_xydata(), paths["dogleg"].path)
