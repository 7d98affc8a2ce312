import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.stats.diagnostic import acorr_ljungbox

import jaxid

WALK = jaxid.StateSpace(A=1, C=1, Q=1, R=4, dt=1)


def walk(seed):
    steps, noise = np.random.default_rng(seed).normal(size=(2, 200))
    return np.cumsum(steps) + 2 * noise


def test_a_right_model_passes_at_the_stated_level():
    gaps = np.where(np.random.default_rng(0).random(200) < 0.2, np.nan, 0)
    passed = [
        bool(jaxid.kalman_filter(WALK, walk(seed) + gaps).consistency(0.9)) for seed in range(400)
    ]
    assert np.mean(passed) == pytest.approx(0.9, abs=0.035)


def test_whiteness_is_the_ljung_box_test():
    result = jaxid.kalman_filter(WALK, walk(0))
    expected = acorr_ljungbox(result.normalized[1:], [25]).iloc[0]
    assert_allclose(result.consistency().whiteness[0], expected)


@pytest.mark.parametrize(
    ("change", "slope", "words"),
    [
        ({"Q": 0.25, "R": 1}, 0, "too small"),
        ({"Q": 0.01, "R": 12}, 0, "correlated"),
        ({}, 0.5, "offset"),
    ],
)
def test_a_wrong_model_is_named(change, slope, words):
    check = jaxid.kalman_filter(
        WALK.replace(**change), walk(0) + slope * np.arange(200)
    ).consistency()
    assert not check
    assert words in repr(check)
    assert "contradict" in check.plot().get_suptitle()


def test_plots_show_the_estimate_and_its_band():
    result = jaxid.kalman_filter(WALK, walk(0))
    (panel,) = result.plot({"$level": 0}).axes
    panel.figure.canvas.draw()
    assert_allclose(panel.lines[0].get_ydata(), result.mean[:, 0])
    top = panel.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(np.max(result.mean + 1.959964 * result.stderr))
    y = walk(0) - np.cumsum(np.random.default_rng(0).normal(size=200)) + 50 * (np.arange(200) > 99)
    (panel,) = jaxid.rls(np.ones(200), y, jump=1e-6).plot().axes
    assert [line[0, 0] for line in panel.collections[1].get_segments()] == [100]


def test_results_print_as_reports_and_tables():
    result = jaxid.kalman_filter(WALK, walk(0))
    assert "1 state at 200 samples" in repr(result)
    assert f"{result.mean[-1, 0]:.6g}" in repr(result)
    assert f"{result.loglik:.8g}" in result._repr_html_()
    assert_allclose(result.to_pandas()["stderr", "state 0"], result.stderr[:, 0])
    assert "None" in repr(jax.tree.map(lambda _: None, result))
    tracked = jaxid.rls(pd.DataFrame({"<level>": np.ones(200)}), walk(0), jump=1e-6)
    tracked = pickle.loads(pickle.dumps(tracked))
    assert "&lt;level&gt;" in tracked._repr_html_()
    assert_allclose(tracked.to_pandas()["estimate", "<level>"], tracked.params[:, 0])
    assert tracked.plot("<level>").axes[0].get_ylabel() == "<level>"
    with pytest.raises(ValueError, match="column to plot must be '<level>'"):
        tracked.plot(["slope"])
