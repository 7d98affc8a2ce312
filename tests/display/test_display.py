"""Reports, tables and plots."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jaxid
from jaxid.__main__ import main
from tests.cases import DECAY_START, PEAK_START, T, X, decay, decay_data, flat, peak, peak_data


def test_the_report_gives_each_estimate_to_its_error():
    fit = jaxid.fit(decay, T, decay_data(), DECAY_START)
    (row,) = [line.split() for line in str(fit).splitlines() if line.startswith("k ")]
    expected = [fit.params["k"], fit.stderr["k"], *fit.confint()["k"]]
    assert_allclose(np.array(row[1:], float), expected, atol=0.02 * fit.stderr["k"])
    assert_allclose(fit.to_pandas().loc["k"], expected)
    correlation = fit.cov[0, 1] / np.prod(flat(fit.stderr))
    assert f"(a, k) {correlation:+.3f}" in str(fit)


def test_names_stay_text_in_html():
    def model(p, t):
        return p["<b>"] * jnp.exp(-p["<script>"] * t)

    start, bounds = {"<b>": 1.0, "<script>": 1.0}, {"<script>": (0.9, None)}
    page = jaxid.fit(model, T, decay_data(), start, bounds=bounds)._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "<script>" not in page


def test_the_plot_shows_data_fit_bands_and_residuals():
    fit = jaxid.fit(decay, T, decay_data(), DECAY_START)
    top, bottom = fit.plot().axes
    assert_allclose(top.lines[0].get_ydata(), decay_data())
    t, curve = top.lines[1].get_data()
    assert len(t) > 400
    assert_allclose(curve, fit.params["a"] * np.exp(-fit.params["k"] * t))
    assert len(top.collections) == 2
    assert_allclose(bottom.lines[1].get_ydata(), fit.residuals)


def test_the_axis_suits_the_experiment():
    doses = np.r_[0, np.logspace(-3, 1, 99)]
    assert (
        jaxid.fit(decay, doses, decay_data(), DECAY_START).plot().axes[0].get_xscale() == "symlog"
    )

    rng = np.random.default_rng(0)
    sweeps = {"time": np.tile(T[:50], 2), "level": np.repeat([1.0, 5.0], 50)}
    top, bottom = jaxid.linear_fit(sweeps, rng.normal(sum(sweeps.values()), 0.1)).plot().axes
    assert bottom.get_xlabel() == "time" and np.isnan(top.lines[1].get_xdata()).sum() == 1

    scattered = {name: rng.normal(size=100) for name in sweeps}
    top, bottom = jaxid.linear_fit(scattered, rng.normal(sum(scattered.values()), 0.1)).plot().axes
    assert bottom.get_xlabel() == "prediction"
    assert_allclose(*top.lines[1].get_data())


def test_a_batch_as_a_table_and_a_plot():
    batch = jaxid.fit_batch(peak, X, peak_data(50), PEAK_START)
    frame = batch.to_pandas()
    assert_allclose(frame["width_stderr"], batch.stderr["width"])
    assert list(frame["status"].unique()) == ["CONVERGED"]
    assert "50 of 50 fits converged" in batch._repr_html_()
    assert [axes.get_xlabel() for axes in batch.plot().axes] == list(PEAK_START)


def test_the_demonstration(tmp_path, capsys):
    main(["--fits", "500", "--plot", str(tmp_path / "plot.png")])
    printed = capsys.readouterr().out
    assert "500 of 500 fits converged" in printed and "fits a second" in printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
