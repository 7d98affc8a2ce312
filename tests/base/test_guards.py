"""Derivatives where the chain rule meets zero times infinity, against differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxid
from jaxid.base import xla
from jaxid.base.guards import guarded
from jaxid.base.reading import Reading, read_model
from tests.cases import PEAK_START, X, peak

DOSES = np.array([0, 0.1, 1, 2, 10, 400, 709.5, 2000])


def hazards(p, x, xp=jnp):
    """Each row but the last is NaN at some sample under plain differentiation."""
    a, b, c = p[0], p[1], p[2]
    return xp.stack(
        [
            a / (1 + (x / b) ** c),
            a / (1 + (b / x) ** c),
            b + xp.sqrt(b * x),
            a / (1 + xp.exp(x / b - c)),
            xp.exp(-((xp.log(x) - a) ** 2) / c),
            xp.maximum(x - b / 2, 0) ** c,
            xp.where(x > 0, xp.sin(b * x) / x, b),
            xp.exp(xp.minimum(x, 400) * b) / (a + xp.exp(xp.minimum(x, 400) * b)),
        ]
    )


def stretched(p, t, xp=jnp):
    return p[0] * xp.exp(-((t / p[1]) ** p[2]))


def traced(function, p, x):
    layout, values = Reading().flat(p)
    tree, arrays = Reading().inputs(x)
    return *read_model(function, layout, tree, arrays), values


def test_every_mode_gives_the_true_derivative():
    with xla.precision(), np.errstate(all="ignore"):
        model, constants, p = traced(hazards, np.array([2.0, 1.0, 0.6]), DOSES)
        truth = [
            (hazards(p + h, DOSES, np) - hazards(p - h, DOSES, np)) / 2e-7 for h in 1e-7 * np.eye(3)
        ]

        def value(p):
            return model.value(constants, p, [DOSES])

        @jax.jit
        def derivatives(p):
            whole = [jnp.moveaxis(mode(value)(p), -1, 0) for mode in (jax.jacfwd, jax.jacrev)]
            return jnp.stack(model.linearise(constants, p, [DOSES], p)[1]), *whole

        for found in derivatives(p):
            assert_allclose(found, truth, rtol=1e-5, atol=1e-7)


def test_a_model_without_a_hazard_pays_nothing():
    with xla.precision():
        program = traced(peak, PEAK_START, X)[0].program
    assert guarded(program, 4) is program


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_stretched_exponential_from_time_zero_matches_scipy():
    t = np.linspace(0, 10, 3000)  # long enough to be cut into blocks
    y = np.random.default_rng(0).normal(stretched([5, 2, 0.6], t, np), 0.03)
    values, cov = optimize.curve_fit(
        lambda t, *p: stretched(p, t, np), t, y, np.ones(3), ftol=1e-14
    )
    fit = jaxid.fit(stretched, np.repeat(t, 2), np.repeat(y, 2), np.ones(3))
    assert_allclose(fit.params, values, rtol=1e-7)
    assert_allclose(2 * fit.cov, cov, rtol=1e-3)


def test_second_derivatives_and_joint_fits_are_guarded_too():
    t = np.linspace(0, 10, 30)
    y = np.random.default_rng(0).normal(stretched([5, 2, 0.6], t, np), 0.03)
    newton = jaxid.fit(stretched, t, y, np.ones(3), method="newton")
    joint = jaxid.fit_joint(stretched, [(t[::2], y[::2]), (t[1::2], y[1::2])], np.ones(3))
    assert_allclose(newton.params, joint.params, rtol=1e-8)
