"""Likelihoods and priors, against textbook formulas and direct minimisation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxid
from tests.cases import (
    DECAY_START,
    LINE_DESIGN,
    LINE_START,
    T,
    decay,
    flat,
    line,
    line_data,
    linear_solution,
    two_lines,
)


def direct(cost, start):
    options = {"xatol": 1e-10, "fatol": 1e-13, "maxiter": 20_000, "maxfev": 20_000}
    return optimize.minimize(cost, start, method="Nelder-Mead", options=options)


def test_a_constant_gives_the_mean_and_the_variance_with_divisor_n():
    y = line_data()
    pair = jaxid.fit(
        lambda p, _: (jnp.full(100, p[0]), jnp.full(100, p[1])), None, y, np.ones(2), noise="model"
    )
    assert_allclose(pair.params, [y.mean(), y.var()], rtol=1e-10)
    assert_allclose(pair.stderr, [y.std() / 10, y.var() * 0.02**0.5], rtol=1e-8)
    assert_allclose(pair.loglik, stats.norm.logpdf(y, y.mean(), y.std()).sum())


def test_poisson_and_any_likelihood_match_generalised_linear_models():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(1.5 - 0.6 * T))
    fit = jaxid.fit(lambda p, x: jnp.exp(x @ p), LINE_DESIGN, counts, np.zeros(2), loss="poisson")
    flips = rng.random(100) < stats.logistic.cdf(T - 2)
    loss = jaxid.LogLikelihood(lambda y, q: y * jnp.log(q) + (1 - y) * jnp.log1p(-q))
    logit = jaxid.fit(
        lambda p, x: jax.nn.sigmoid(x @ p), LINE_DESIGN, flips, np.zeros(2), loss=loss
    )
    peers = sm.Poisson(counts, LINE_DESIGN), sm.Logit(flips, LINE_DESIGN)
    for ours, peer in zip((fit, logit), (peer.fit(disp=0) for peer in peers), strict=True):
        assert_allclose(ours.params, peer.params, rtol=1e-8)
        assert_allclose(ours.cov, peer.cov_params(), rtol=1e-7)
        assert_allclose([ours.loglik, ours.aic, ours.bic], [peer.llf, peer.aic, peer.bic])


def test_poisson_images_with_their_own_starts():
    def spot(p, x, xp=jnp):
        squared = (x[0] - p["centre"][0]) ** 2 + (x[1] - p["centre"][1]) ** 2
        return p["height"] * xp.exp(-squared / (2 * p["width"] ** 2)) + p["floor"]

    rng, x = np.random.default_rng(0), tuple(np.mgrid[:7, :7])
    centres = rng.uniform(2, 4, (2000, 2))
    truth = {"height": 80.0, "width": 1.1, "floor": 4.0}
    y = rng.poisson([spot(truth | {"centre": c}, x, np) for c in centres]).astype(float)
    y[1] += 0.25
    y[2, 0, 0] = -1
    start = {"height": 60.0, "width": 1.0, "floor": 3.0, "centre": centres.round()}
    with pytest.warns(jaxid.FitWarning, match="1,999 of 2,000"):
        fits = jaxid.fit_batch(spot, x, y, start, batched="p0.centre", loss="poisson")
    assert "negative count" in fits[2].message
    scores = ((fits.params["centre"] - centres) / fits.stderr["centre"])[fits.success]
    assert 0.93 < np.mean(np.abs(scores) < 1.96) < 0.97


@pytest.mark.parametrize("noise", ["per_output", "full"])
def test_unknown_noise_of_several_outputs_with_gaps(noise):
    rng = np.random.default_rng(0)
    y = two_lines(np.array([2.0, 1.0]), T, np) + rng.normal(size=(100, 2)) @ [[0.1, 0.5], [0, 0.4]]
    y[:10, 0] = y[8:15, 1] = np.nan

    def cost(v):
        e = y - two_lines(v[:2], T, np)
        root = np.array([[v[2], 0], [v[4] * (noise == "full"), v[3]]])
        cov, both = root @ root.T, ~np.isnan(e).any(axis=1)
        alone = np.nansum(stats.norm.logpdf(e[~both], 0, np.sqrt(np.diag(cov))))
        return -alone - stats.multivariate_normal.logpdf(e[both], cov=cov).sum()

    best, fit = (
        direct(cost, [2, 1, 0.1, 0.4, 0.5]),
        jaxid.fit(two_lines, T, y, np.ones(2), noise=noise),
    )
    assert_allclose(fit.params, best.x[:2], rtol=1e-6)
    assert_allclose(fit.loglik, -best.fun, rtol=1e-10)
    assert_allclose(fit.aic, 2 * best.fun + 2 * (5 if noise == "full" else 4))


@pytest.mark.parametrize("noise", ["proportional", "combined"])
def test_noise_that_grows_with_the_prediction(noise):
    mean = 3 * np.exp(-0.7 * T)
    y = np.random.default_rng(0).normal(mean, 0.03 + 0.1 * mean)

    def cost(v):
        mean = v[0] * np.exp(-v[1] * T)
        return -stats.norm.logpdf(y, mean, abs(v[3]) * (noise == "combined") + v[2] * mean).sum()

    best, fit = direct(cost, [3, 0.7, 0.1, 0.03]), jaxid.fit(decay, T, y, DECAY_START, noise=noise)
    assert_allclose(flat(fit.params), best.x[:2], rtol=1e-6)
    assert_allclose(fit.loglik, -best.fun, rtol=1e-10)


def test_binned_weights_come_near_the_true_ones():
    x = np.linspace(0, 4, 2000)
    deviation = 0.02 * np.exp(x)
    y = np.random.default_rng(0).normal(2 * x + 1, deviation)
    fit, ideal = (
        jaxid.fit(line, x, y, LINE_START, **o) for o in ({"noise": "binned"}, {"sigma": deviation})
    )
    assert_allclose(flat(fit.stderr), flat(ideal.stderr), rtol=0.15)
    assert np.all(np.abs(flat(fit.params) - flat(ideal.params)) < 0.5 * flat(ideal.stderr))


def test_gaussian_priors_in_each_form():
    y, mean, spread = line_data(), np.array([1.8, 1.3]), np.array([0.05, 0.1])
    precision = LINE_DESIGN.T @ LINE_DESIGN / 0.09 + np.diag(spread**-2)
    expected = np.linalg.solve(precision, LINE_DESIGN.T @ y / 0.09 + mean / spread**2)
    for prior in (
        {"slope": (1.8, 0.05), "intercept": (1.3, 0.1)},
        jaxid.Gaussian(mean, np.diag(spread**2)),
        lambda p: -0.5 * (((p["slope"] - 1.8) / 0.05) ** 2 + ((p["intercept"] - 1.3) / 0.1) ** 2),
    ):
        fit = jaxid.fit(line, T, y, LINE_START, sigma=0.3, prior=prior)
        assert_allclose(flat(fit.params), expected, rtol=1e-10)
        assert_allclose(fit.cov, np.linalg.inv(precision), rtol=1e-9)


def test_a_prior_with_an_unknown_noise_level():
    y = line_data()
    fit = jaxid.fit(line, T, y, LINE_START, prior={"slope": (1.8, 0.05)})

    def cost(p):
        return 98 * np.log(np.sum((LINE_DESIGN @ p - y) ** 2)) + ((p[0] - 1.8) / 0.05) ** 2

    assert_allclose(flat(fit.params), direct(cost, linear_solution(LINE_DESIGN, y)[0]).x, rtol=1e-7)


def test_pearsons_points_with_yorks_weights():
    x = [0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4]
    y = [5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5]
    sigma_x = np.power([1000, 1000, 500, 800, 200, 80, 60, 20, 1.8, 1], -0.5)
    sigma = np.power([1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500], -0.5)
    fit = jaxid.fit(line, x, y, LINE_START, sigma=sigma, sigma_x=sigma_x)
    assert_allclose(flat(fit.params), [-0.480533, 5.479910], atol=5e-7)
    with pytest.raises(ValueError, match="its own row"):
        jaxid.fit(lambda p, x: p * jnp.cumsum(x), x, y, 1.0, sigma=1, sigma_x=1)


def test_orthogonal_distance_equals_a_fit_of_every_true_x():
    rng = np.random.default_rng(0)
    x, y = rng.normal(T, 0.1), rng.normal(3 * np.exp(-0.7 * T), 0.05)

    def residual(v):
        return np.r_[(v[0] * np.exp(-v[1] * v[2:]) - y) / 0.05, (v[2:] - x) / 0.1]

    peer = optimize.least_squares(residual, np.r_[3, 0.7, x], "cs", xtol=1e-15, ftol=1e-15)
    fit = jaxid.fit(decay, x, y, DECAY_START, sigma=0.05, sigma_x=0.1)
    assert_allclose(flat(fit.params), peer.x[:2], rtol=1e-7)
    assert_allclose(fit.cov, np.linalg.inv(peer.jac.T @ peer.jac)[:2, :2], rtol=1e-6)
