import numpy as np
import pytest

import jaxid

T = np.arange(60.0)


def tank(t, level, u, p):
    return p["b"] * u - p["k"] * jaxid.safe_sqrt(level)


def static_gains(p, x):
    return x[1] @ p


def random_binary(random, low, high):
    """Each has its own chance of a switch, from every other sample to every thirtieth."""
    switches = random.random(len(T)) < 1 / np.exp(random.uniform(np.log(2), np.log(30)))
    return np.where((np.cumsum(switches) + random.integers(2)) % 2, high, low)


@pytest.mark.parametrize(
    ("make", "p", "bounds"),
    [
        (lambda: jaxid.process_model("P1D"), {"Kp": 2.0, "Tp1": 5.0, "Td": 2.3}, (-1.0, 1.0)),
        (lambda: jaxid.ode(tank, 1.0, solver="nonstiff"), {"b": 0.4, "k": 0.5}, (0.2, 2.0)),
    ],
    ids=["process", "tank"],
)
def test_a_designed_input_beats_100_random_ones_and_gives_the_predicted_errors(make, p, bounds):
    model, random, sigma = make(), np.random.default_rng(1), 0.02
    design = jaxid.design_input(model, p, T, bounds, sigma=sigma)
    assert design.u.shape == T.shape
    assert bounds[0] <= design.u.min() <= design.u.max() <= bounds[1]

    def volume(u):
        return np.linalg.slogdet(jaxid.fisher(model, p, (T, u), sigma))[1]

    assert volume(design.u) > max(volume(random_binary(random, *bounds)) for _ in range(100))
    y = design.response + sigma * random.normal(size=(400, len(T)))
    found = jaxid.fit_batch(model, (T, design.u), y, p, sigma=sigma).params
    for name in p:  # three standard errors of a deviation from 400 draws are 11 %
        assert np.std(found[name]) == pytest.approx(design.stderr[name], rel=0.11)
    assert len(design.plot().axes) == 2


@pytest.mark.parametrize("criterion", "DAE")
def test_two_static_gains_get_orthogonal_inputs_of_full_size(criterion):
    bounds = [-1, -3], [1, 3]
    design = jaxid.design_input(static_gains, np.ones(2), T[:16], bounds, criterion, hold=2)
    np.testing.assert_array_equal(design.u[::2], design.u[1::2])
    assert design.stderr[0] == pytest.approx(1 / 4, rel=1e-3)
    if criterion != "E":  # which looks only at the weaker input
        np.testing.assert_allclose(design.information, np.diag([16, 144]), atol=1e-2)


def test_the_best_input_may_lie_inside_the_bounds():
    def saturation(p, x):
        return p["V"] * x[1] / (p["K"] + x[1])

    design = jaxid.design_input(saturation, {"V": 1.0, "K": 2.0}, T[:4], (0, 10))
    np.testing.assert_allclose(np.sort(design.u), [10 / 7, 10 / 7, 10, 10], atol=0.01)


def test_inputs_that_blow_up_are_passed_over():
    growth = jaxid.discrete(lambda k, y, u, p: p[0] * y**2 + p[1] * u, 0.0)
    design = jaxid.design_input(growth, [0.3, 1.0], T[:50], (0, 1), starts=1)
    assert np.isfinite(design.response).all() and design.gain >= 1


@pytest.mark.parametrize("bounds", [(1, 1), (0, np.inf), (0, None), 1.0, [(0, 1), (0, 5)]])
def test_bad_bounds_are_refused(bounds):
    with pytest.raises(ValueError, match="u_bounds must be"):
        jaxid.design_input(static_gains, np.ones(2), T, bounds)


def test_no_input_helps_an_unidentifiable_model():
    with pytest.raises(ValueError, match="No choice of input determines a, b"):
        jaxid.design_input(lambda p, x: p["a"] * p["b"] * x[1], {"a": 1, "b": 2}, T, (0, 1))
