"""A `Fit` as a pickle."""

import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxid
from tests.cases import DECAY_START, PEAK_START, T, X, decay, decay_data, flat, peak, peak_data


def test_format_1_opens():
    """It holds Huber's loss with a prior, a log scale and starts, and a batch with `fixed`."""
    one, batch = pickle.loads(Path(__file__).with_name("format1.pickle").read_bytes())
    assert one.minima[0].starts == 3 and "Huber's loss, with a prior" in str(one)
    assert np.all(np.abs(flat(one.params) - [3, 0.7]) < 2 * flat(one.stderr))
    assert_allclose(one.residuals, decay_data() - decay(one.params, T), atol=1e-6)
    assert_allclose(flat(one.resume().params), flat(one.params), rtol=1e-9)
    again = jaxid.fit_batch(peak, X, peak_data(3), PEAK_START, sigma=0.1, fixed="offset")
    assert_allclose(batch.cov, again.cov, rtol=1e-4)
    assert_allclose(batch.predict(), again.predict(), rtol=1e-5)


def test_format_1_opens_for_every_kind_of_model():
    """Each fit is stored beside its estimates, errors and band, and each model its simulation."""
    stored = pickle.loads(Path(__file__).with_name("format1-systems.pickle").read_bytes())
    for fit, table, band in stored["fits"].values():
        assert_array_equal(fit.to_pandas().iloc[:, :2], table)
        assert str(fit).startswith("Converged")
        assert_allclose(fit.band(), band, atol=1e-6)
    for name, (model, simulated) in stored["models"].items():
        for system in (model, stored["fits"][name][0].model):
            assert_allclose(system.simulate(stored["data"].u), simulated, atol=1e-9)


def test_local_functions_survive():
    loss = jaxid.LogLikelihood(lambda y, mean: -((y - mean) ** 2) / 2)
    fit = jaxid.fit(lambda p, t: p[0] * jnp.exp(-p[1] * t), T, decay_data(), [1.0, 1.0], loss=loss)
    again = pickle.loads(pickle.dumps(fit))
    assert str(again) == str(fit)
    assert_array_equal(again.band([0.5, 9.0]), fit.band([0.5, 9.0]))
    assert_allclose(again.resume().params, fit.params)


def test_estimates_open_though_the_model_does_not():
    fit = jaxid.fit(decay, T, decay_data(), DECAY_START)
    again = pickle.loads(pickle.dumps(fit).replace(b"tests.cases", b"tests.gone_"))
    assert str(again) == str(fit)
    assert_array_equal(again.residuals, fit.residuals)
    with pytest.raises(ModuleNotFoundError):
        again.predict(T)


def test_a_later_format_is_refused():
    state = jaxid.fit(decay, T, decay_data(), DECAY_START).__getstate__() | {"format": 99}
    with pytest.raises(ValueError, match="newer jaxid"):
        object.__new__(jaxid.Fit).__setstate__(state)
