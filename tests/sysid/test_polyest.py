import pickle

import numpy as np
import pytest
from scipy.signal import lfilter
from statsmodels.regression.linear_model import yule_walker

import jaxid
from jaxid import Data, FitWarning, Status

A, B = [1, -1.5, 0.7], [0, 1, 0.5]
U, E = jaxid.prbs(1000), np.random.default_rng(1).normal(size=1000)
NOISES = {"white": E, "c": lfilter([1, 0.5], 1, E), "d": lfilter([1], [1, 0.5], E)}
PLANT = {name: Data(lfilter(B, A, U) + lfilter([1], A, v), U) for name, v in NOISES.items()}
TRUTH = {"a": A[1:], "b": B[1:], "c": [0.5], "d": [0.5]}


def distance(fit, truth=TRUTH):
    """The largest error, in standard errors."""
    return max(
        np.max(np.abs(fit.params[k] - truth[k]) / fit.stderr[k]) for k in truth if k in fit.params
    )


def armax(data=PLANT["c"], **options):
    return jaxid.armax(data, 2, 2, 1, **options)


def test_benchmark_plant():
    assert distance(jaxid.arx(PLANT["white"], 2, 2)) < 3
    assert distance(armax()) < 3
    assert distance(jaxid.ararx(PLANT["d"], 2, 2, 1)) < 3
    assert distance(jaxid.arx(PLANT["c"], 2, 2)) > 4
    assert distance(jaxid.arx(PLANT["d"], 2, 2)) > 4


def test_ararmax_has_both_noise_polynomials():
    noise = lfilter([1, 0.5], np.convolve(A, [1, -0.6]), E)
    fit = jaxid.ararmax(Data(lfilter(B, A, U) + noise, U), 2, 2, 1, 1)
    assert list(fit.params) == ["a", "b", "c", "d"]
    assert distance(fit, TRUTH | {"d": [-0.6]}) < 3


def test_arx_is_the_textbook_regression_and_compiles_nothing(no_compilation):
    y = PLANT["c"].y
    X = np.c_[-y[3:-1], -y[2:-2], U[1:-3], U[:-4], np.ones(996)]
    coefficients, (rss,), *_ = np.linalg.lstsq(X, y[4:])
    with no_compilation():
        fit = jaxid.arx(PLANT["c"], 2, 2, 3)
    assert np.allclose(np.r_[fit.params["a"], fit.params["b"]], coefficients[:4], rtol=1e-10)
    assert np.allclose(fit.cov, np.linalg.inv(X.T @ X)[:4, :4] * rss / 991)
    assert np.allclose(fit.residuals[4:], y[4:] - X @ coefficients)
    searched = jaxid.arx(PLANT["c"], 2, 2, 3, bounds={"a": (-9, 9)})
    assert np.allclose(searched.cov, fit.cov)
    assert searched.aic == pytest.approx(fit.aic)


def test_offsets_initial_states_and_units_change_nothing(no_compilation):
    clean, y = armax(), PLANT["c"].y
    with no_compilation():
        raw = armax(Data(1e-6 * (y + 300), 1e3 * U + 7e3, dt=1e-3))
        started = armax(Data(y + lfilter([50], A, np.eye(1, 1000)[0]), U))
    assert distance(started) < 3
    assert started.noise == pytest.approx(clean.noise, rel=1e-3)
    assert np.allclose(raw.params["a"], clean.params["a"], atol=1e-6)
    assert np.allclose(raw.params["b"], 1e-9 * clean.params["b"], rtol=1e-5, atol=0)
    level = raw.model.simulate(np.full(9, 7e3), u0=7e3)
    assert np.allclose(1e6 * level, 300 + clean.model.offset, rtol=1e-3)


def test_records_of_other_lengths_share_the_compiled_search(no_compilation):
    whole = armax()
    with no_compilation():
        part = armax(PLANT["c"][:613])
    assert part.nobs == 613
    assert distance(part, whole.params) < 2


def test_a_moving_average_comes_out_invertible():
    fit = jaxid.arma(lfilter([1, 2], 1, E), 0, 1)
    assert distance(fit, {"c": [0.5]}) < 3
    assert fit.noise**2 == pytest.approx(4, rel=0.1)
    for seed in range(8):  # a zero on the circle
        edge = jaxid.arma(np.diff(np.random.default_rng(seed).normal(size=1001)), 0, 1)
        assert edge.success
        assert -1 < edge.params["c"][0] < -0.97


def test_yule_walker_agrees_with_statsmodels():
    y = 5 + lfilter([1], A, E)
    peer = yule_walker(y, 3, method="mle", result_object=False)
    model = jaxid.yule_walker(y, 3)
    assert np.allclose(-model.a, peer[0])
    assert model.noise_cov[0, 0] == pytest.approx(peer[1] ** 2)


def test_missing_outputs_and_gaps_do_not_bias():
    rng, data = np.random.default_rng(0), PLANT["c"]
    holed = armax(Data(np.where(rng.random(1000) < 0.3, np.nan, data.y), U))
    assert distance(holed) < 3
    assert holed.noise == pytest.approx(1, abs=0.08)
    kept = np.r_[0:300, 340:700, 701:1000]
    gapped = armax(Data(data.y[kept], U[kept], t=0.1 * kept + rng.uniform(-0.01, 0.01, len(kept))))
    assert distance(gapped, armax().params) < 1
    assert gapped.noise == pytest.approx(armax().noise, rel=0.02)


def test_several_experiments_each_have_their_own_start_and_offset():
    data = PLANT["c"]
    fit = armax([data[600:], Data(data.y[:600] + 40, U[:600])])
    assert distance(fit, armax().params) < 0.5
    assert fit.residuals.shape == (1000,)


def test_several_inputs_and_outputs():
    rng = np.random.default_rng(2)
    truth = jaxid.Polynomial(
        b=[[[1.0], [-2.0]], [[], [300.0]]],
        f=[[[-0.9], [0.4]], [[], [-0.6]]],
        nk=[[1, 4], [1, 0]],
        noise_cov=[0.1, 1e4],
    )
    u = rng.normal(size=(600, 2))
    orders = [[1, 1], [0, 1]]
    fit = jaxid.oe(Data(truth.simulate(u, noise=True, seed=0), u), orders, orders, truth.nk)
    for name, i, j in [(name, i, j) for name in "bf" for i, j in [(0, 0), (0, 1), (1, 1)]]:
        error = fit.params[name][i][j] - getattr(truth, name)[i][j]
        assert abs(error) < 3.5 * fit.stderr[name][i][j]
    assert fit.noise == pytest.approx([0.1**0.5, 100], rel=0.1)
    coupled = jaxid.Polynomial([[[-0.5], [0.2]], [[-0.3], [-0.7]]], [[[1, 2]], [[3, 4]]])
    exact = jaxid.arx(Data(coupled.simulate(U) + 9, U), 1, 2).params
    assert np.allclose(exact["a"], coupled.a)
    assert np.allclose(exact["b"], coupled.b)


def test_output_error_intervals_allow_for_coloured_noise():
    truth, hits = {"b": [1.0], "f": [-0.8]}, []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        u = np.repeat(rng.normal(size=100), 10)
        y = lfilter([0, 1], [1, -0.8], u) + lfilter([0.3], [1, -0.9], rng.normal(size=1000))
        ends = jaxid.oe(Data(y, u), 1, 1).confint()
        hits += [ends[f"{k}[0]"][0] < v[0] < ends[f"{k}[0]"][1] for k, v in truth.items()]
    assert np.mean(hits) > 0.88


def test_known_guessed_and_bounded_parameters():
    assert armax(fixed={"a[1]": 0.7}).params["a"][1] == 0.7
    bounded = armax(bounds={"c": (None, 0.3)})
    assert (bounded.params["c"][0], bounded.at_bound["c[0]"]) == (0.3, True)
    assert distance(armax(p0={"a": [0.5, 0.1], "c": -0.9}), armax().params) < 0.01


def test_ridge_is_the_penalised_regression():
    y = lfilter(np.r_[0, 1, 0.5, np.linspace(1, 0.3, 8)], 1, U) + E
    X = np.transpose([U[10 - k : -k] for k in range(1, 11)])
    X, target = X - X.mean(0), y[10:] - y[10:].mean()
    exact = np.linalg.solve(X.T @ X + 500 * np.eye(10), X.T @ target)
    assert np.allclose(jaxid.fir(Data(y, U), 10, ridge=500).params["b"], exact)
    pulled = np.linalg.solve(X.T @ X + 9e3 * np.eye(10), X.T @ target + 9e3 * 2)
    assert np.allclose(jaxid.fir(Data(y, U), 10, ridge=9e3, p0={"b": 2}).params["b"], pulled)
    plain = jaxid.fir(Data(y, U), 10)
    assert np.allclose(plain.params["b"], np.linalg.lstsq(X, target)[0])
    assert plain.dof == 990 - 11
    assert np.allclose(plain.predict(Data(y, U))[10:], X @ plain.params["b"] + y[10:].mean())


def test_a_search_can_be_stopped_and_continued():
    whole = armax()
    with pytest.warns(FitWarning, match="max_iterations"):
        early = armax(max_iterations=1)
    with pytest.warns(FitWarning):
        stopped = armax(progress=lambda *_: True)
    assert stopped.status == Status.INTERRUPTED
    for resumed in (early.resume(), stopped.resume()):
        assert distance(resumed, whole.params) < 1e-3
        assert np.allclose(resumed.cov, whole.cov, rtol=1e-4)
    with pytest.raises(AttributeError, match="cov=False"):
        _ = armax(cov=False).cov


def test_the_result_is_a_whole_fit():
    fit, data = pickle.loads(pickle.dumps(armax())), PLANT["c"]
    assert np.allclose(fit.predict(data), data.y - fit.residuals)
    assert np.allclose(fit.model.predict_ahead(data)[20:], fit.predict()[20:], atol=0.02)
    assert "c[0]" in repr(fit)
    assert fit.plot().axes
    model, step = pickle.loads(pickle.dumps(fit.model)), lfilter(B, A, np.ones(30))
    response = model.step_response(np.arange(30), level=0.999)
    assert np.all((response.low <= step) & (step <= response.high))
    slope = np.r_[-model.gain(), -model.gain(), 1, 1, 0] / model.A.sum()
    low, high = model.frequency_response([0.0]).magnitude_band
    assert (high - low) / 2 == pytest.approx(1.96 * np.sqrt(slope @ fit.cov @ slope), rel=1e-3)
    assert response.plot().axes
    assert model.frequency_response().plot().axes


def test_many_records_at_once():
    records = [*PLANT.values(), Data(E, np.ones(1000)), PLANT["c"][:4]]
    with pytest.warns(FitWarning, match="3 of 5"):
        fits = armax(records, batch=True)
    assert fits.params["a"].shape == (5, 2)
    assert list(fits.status[3:]) == [Status.INVALID_DATA, Status.TOO_FEW_POINTS]
    member = pickle.loads(pickle.dumps(fits))[1]
    assert np.allclose(member.cov, armax().cov)
    assert np.allclose(member.model.simulate(U), armax().model.simulate(U))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: armax(PLANT["c"][:8]), "too short"),
        (lambda: armax(Data(E[None], U[None])), "Time must run along the first axis"),
        (lambda: jaxid.oe(Data(E, np.sin(0.3 * np.arange(1000))), 2, 2), "exciting of order 2"),
        (lambda: jaxid.arx(Data(E, np.c_[U, 2 * U]), 1, 1), "move together"),
        (lambda: jaxid.arx(Data(E, U, t=np.cumsum(np.abs(E))), 1, 1), "uneven"),
        (lambda: jaxid.arx([Data(E, U), Data(E, U, dt=2)], 1, 1), "differ in dt"),
        (lambda: jaxid.arx(Data(E), 1, 1), "no input"),
        (lambda: jaxid.arx(Data(E, U), -1, 1), "na must hold whole numbers"),
        (lambda: jaxid.arx(Data(E * np.nan, U), 1, 1), "holds no value"),
        (lambda: armax(fixed="a"), "needs a value"),
        (lambda: armax(initial="zero"), "initial must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
