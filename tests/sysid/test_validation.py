import numpy as np
import pytest
from scipy.signal import lfilter
from statsmodels.stats.diagnostic import acorr_ljungbox

from jaxid import Data, Polynomial, compare, residual_tests, search_orders

TRUTH = Polynomial([-1.5, 0.7], [1, 0.5], [0.5], nk=3, noise_cov=0.25, offset=7)


def record(seed, model=TRUTH):
    u = np.random.default_rng(seed).normal(size=1000)
    return Data(model.simulate(u, noise=True, seed=seed + 100), u, u0=0, y_names="$\\bad{$")


def test_compare_simulates_by_default_and_says_so():
    slow = Polynomial([-0.99], [0.1])
    data, lazy = (
        record(0, slow._with(noise_cov=np.array([[1e-6]]))),
        Polynomial([-0.9], [1e-3], nk=1),
    )
    assert compare(data, lazy).fit_percent < 10
    assert compare(data, lazy, horizon=1).fit_percent > 75
    both = compare(data, {"$\\bad{$": slow, "lazy": lazy}, initial="rest")
    error = data.y - lfilter([0, 1e-3], [1, -0.9], data.u)
    assert both.fit_percent[1] == pytest.approx(
        100 * (1 - np.linalg.norm(error) / np.std(data.y) / 1000**0.5)
    )
    assert "lazy" in repr(both)
    assert "simulated from rest" in repr(both)
    assert "predicted 5 ahead from an estimated state" in repr(
        compare([data, data], slow, horizon=5)
    )
    both.plot().canvas.draw()


def test_compare_does_not_forgive_a_wrong_offset():
    data = record(0)
    assert compare(Data(data.y + 50, data.u), TRUTH).fit_percent < 0


def test_residual_tests_pass_the_truth_and_find_each_fault():
    verdicts = [residual_tests(record(seed), TRUTH) for seed in range(60)]
    assert np.mean([bool(verdict) for verdict in verdicts]) > 0.93
    data = record(0)
    errors = data.y - TRUTH.predict_ahead(data)
    assert verdicts[0].whiteness == pytest.approx(acorr_ljungbox(errors, [25]).lb_pvalue.values)
    assert verdicts[0].auto_band == pytest.approx(2.5758 / 1000**0.5, rel=1e-4)
    assert residual_tests(Data(TRUTH.simulate(data), data.u), TRUTH)
    no_noise_model = residual_tests(data, Polynomial(b=[1, 0.5], f=[-1.5, 0.7], nk=3, offset=7))
    assert (no_noise_model.white, no_noise_model.independent) == (False, True)
    late = residual_tests(data, Polynomial([-1.5, 0.7], [1, 0.2], [0.5], nk=3, offset=7))
    assert np.argmax(np.abs(late.cross_correlation)) - 25 == 4
    assert "not independent of u" in repr(late)
    late.plot().canvas.draw()


def test_arx_searches_find_the_orders_and_compile_nothing(no_compilation):
    plant = Polynomial([-1.5, 0.7], [1, 0.5], nk=3, noise_cov=0.25)
    data, ranges = record(1, plant), {"na": range(1, 5), "nb": range(1, 5), "nk": range(7)}
    with no_compilation():
        by_bic, by_aic, by_fpe = (
            search_orders(data, **ranges, criterion=c) for c in ("bic", "aic", "fpe")
        )
    assert by_bic.orders == {"na": 2, "nb": 2, "nk": 3}
    assert by_aic.orders == by_fpe.orders
    assert by_bic.fit.params["a"] == pytest.approx([-1.5, 0.7], abs=0.03)
    held_out = search_orders(data, **ranges, validation=record(2, plant))
    assert held_out.scores[0] == pytest.approx(
        compare(record(2, plant), held_out.fit).fit_percent, abs=0.2
    )
    assert len(held_out.to_pandas()) == 112
    assert held_out.plot().axes


def test_other_searches_share_one_program(no_compilation):
    search_orders(record(3), 3, 3, 2, nk=4)
    with no_compilation():
        found = search_orders(record(3), [1, 2, 3], [1, 2, 3], [0, 1, 2], nk=[1, 2, 3, 4])
    assert found.orders == {"na": 2, "nb": 2, "nc": 1, "nk": 3}
