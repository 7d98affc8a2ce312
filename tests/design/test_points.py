import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxid

GRID = np.linspace(0, 10, 1001)
SIGNED = np.linspace(-1, 1, 41)
DECAY = {"a": 2.0, "k": 0.5}


def decay(p, t):
    return p["a"] * jnp.exp(-p["k"] * t)


def quadratic(p, x):
    return p[0] + p[1] * x + p[2] * x**2


def saturation(p, x):
    return p["V"] * x / (p["K"] + x)


def intermediate(p, t):
    return p[0] / (p[0] - p[1]) * (jnp.exp(-p[1] * t) - jnp.exp(-p[0] * t))


def decay_rows(t, a=2.0, k=0.5):
    return np.stack([np.exp(-k * t), -a * t * np.exp(-k * t)], axis=-1)


def test_fisher_follows_the_written_order_and_the_options():
    rows = decay_rows(GRID) / 0.1
    expected = rows.T @ rows
    np.testing.assert_allclose(jaxid.fisher(decay, DECAY, GRID, 0.1), expected, rtol=1e-12)
    turned = jaxid.fisher(decay, {"k": 0.5, "a": 2}, list(GRID), 0.1)
    np.testing.assert_allclose(turned, expected[::-1, ::-1], rtol=1e-12)
    found = jaxid.fisher(decay, DECAY, GRID, 0.1, fixed="a", log="k")
    np.testing.assert_allclose(found, expected[1:, 1:] * 0.25, rtol=1e-12)


def test_fisher_inverts_to_the_covariance_of_a_fit():
    t = GRID[::100]
    noise_cov = 0.01 * 0.6 ** np.abs(t - t[:, None])
    fit = jaxid.fit(decay, t, 2 * np.exp(-0.5 * t), DECAY, noise_cov=noise_cov)
    information = jaxid.fisher(decay, DECAY, t, noise_cov=noise_cov)
    np.testing.assert_allclose(np.linalg.inv(information), fit.cov, rtol=1e-8)


def test_fisher_counts_both_parts_of_a_complex_output():
    found = jaxid.fisher(lambda p, x: jnp.exp(1j * p * x), 0.3, SIGNED)
    np.testing.assert_allclose(found, [[np.sum(SIGNED**2)]])


def test_fisher_can_be_differentiated():
    def volume(time):
        return jnp.linalg.slogdet(jaxid.fisher(decay, DECAY, jnp.array([0.0, time])))[1]

    assert jax.jit(jax.grad(volume))(1.0) == pytest.approx(2 / 1.0 - 2 * 0.5, rel=1e-4)


@pytest.mark.parametrize(
    ("model", "p", "candidates", "expected"),
    [
        (decay, DECAY, GRID, [0, 2]),
        (quadratic, np.ones(3), SIGNED, [-1, 0, 1]),
        (saturation, {"V": 1.0, "K": 2.0}, GRID, [10 / 7, 10]),
        (intermediate, np.array([0.7, 0.2]), GRID, [1.23, 6.86]),
    ],
)
def test_published_d_optimal_points(model, p, candidates, expected):
    for repeats in (1, 3):
        design = jaxid.design_points(model, p, candidates, repeats * len(expected))
        np.testing.assert_allclose(design.points, np.repeat(expected, repeats), atol=0.006)
        assert design.efficiency > 0.9999


@pytest.mark.parametrize(
    ("criterion", "c", "counts"),
    [("A", None, [5, 10, 5]), ("E", None, [4, 12, 4]), ("c", "p[2]", [5, 10, 5])],
)
def test_classical_weights_for_a_quadratic(criterion, c, counts):
    design = jaxid.design_points(quadratic, np.ones(3), SIGNED, 20, criterion, c=c)
    np.testing.assert_allclose(design.points, np.repeat([-1, 0, 1], counts), atol=1e-12)
    np.testing.assert_allclose(design.weights, np.divide(counts, 20), atol=1e-3)
    assert design.efficiency > 0.999


def test_a_c_optimal_design_may_be_singular():
    design = jaxid.design_points(quadratic, np.ones(3), SIGNED, 4, "c", c=lambda p: p[1])
    assert design.points.tolist() == [-1, -1, 1, 1]
    np.testing.assert_allclose(design.stderr, [np.inf, 0.5, np.inf])


@pytest.mark.parametrize("criterion", "DAE")
@pytest.mark.parametrize("repeats", [True, False])
def test_exact_designs_match_an_exhaustive_search(criterion, repeats):
    rows = np.random.default_rng(ord(criterion)).normal(size=(12, 3)) * [1, 3, 0.5]
    mean = {"D": lambda v: np.prod(v) ** (1 / 3), "A": np.sum, "E": np.max}[criterion]

    def loss(chosen):
        return mean(1 / np.linalg.eigvalsh(rows[list(chosen)].T @ rows[list(chosen)]).clip(1e-12))

    choose = itertools.combinations_with_replacement if repeats else itertools.combinations
    design = jaxid.design_points(
        lambda p, x: x @ p, np.ones(3), rows, 4, criterion, repeats=repeats
    )
    assert loss(design.indices) == pytest.approx(min(map(loss, choose(range(12), 4))))
    np.testing.assert_array_equal(design.points, rows[design.indices])
    many = jaxid.design_points(lambda p, x: x @ p, np.ones(3), rows, 4000, criterion)
    assert design.efficiency == pytest.approx(
        1000 * loss(many.indices) / loss(design.indices), abs=2e-3
    )


def test_units_do_not_move_the_points():
    design = jaxid.design_points(decay, {"a": 2e-12, "k": 5e8}, GRID * 1e-9, 2)
    np.testing.assert_allclose(design.points, [0, 2e-9])
    # The rate's variance hardly counts here, but one point must still go to it.
    design = jaxid.design_points(decay, {"a": 1e9, "k": 1e-3}, GRID * 1e3, 10, "A")
    assert np.count_nonzero(design.points) == 1


def test_a_prior_is_averaged_over():
    guesses = [{"k": k, "a": 2.0} for k in (0.2, 0.6, 1.2)]
    design = jaxid.design_points(decay, DECAY, GRID, 2, prior=guesses)
    np.testing.assert_allclose(design.points, [0, 1.5])  # 1 / mean(k)
    design = jaxid.design_points(decay, DECAY, GRID, 2, prior={"k": (0.25, 0.05)})
    np.testing.assert_allclose(design.points, [0, 4])


def test_a_dynamic_model_chooses_among_its_times():
    model = jaxid.discrete(lambda k, y, u, p: jnp.exp(-p["k"] * u) * y, lambda p: p["a"])
    t = np.arange(41) / 4
    assert jaxid.design_points(model, DECAY, (t, np.full(41, 0.25)), 2).points.tolist() == [0, 2]


def test_the_result_prints_and_pickles():
    design = pickle.loads(pickle.dumps(jaxid.design_points(decay, DECAY, GRID, 4, sigma=0.1)))
    rows = decay_rows(design.points) / 0.1
    np.testing.assert_allclose(design.information, rows.T @ rows)
    assert design.stderr["a"] == pytest.approx(0.1 / np.sqrt(2))
    assert "efficiency of at least 100 %" in str(design)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n": 1}, "so few points"),
        ({"n": 0}, "1 or more"),
        ({"n": 2000, "repeats": False}, "only 1001 candidates"),
        ({"criterion": "G"}, "criterion must be"),
        ({"criterion": "c"}, "Give c"),
        ({"criterion": "c", "c": [1.0]}, "each of a, k"),
        ({"sigma": 0.0}, "sigma must be positive"),
        ({"candidates": 0 * GRID}, "determines k"),
        ({"candidates": np.where(GRID == 1, np.nan, GRID)}, r"not finite at sample \[100\]"),
        ({"p": {"a": np.nan, "k": 1.0}}, "p must be finite"),
        ({"prior": [{"a": 1.0}]}, "like p"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        jaxid.design_points(**{"model": decay, "p": DECAY, "candidates": GRID, "n": 2} | changes)
