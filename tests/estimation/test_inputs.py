"""Data as people hold them, and input that must be refused."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxid
from tests.cases import DECAY_START, LINE_START, T, decay, flat, line, line_data, linear_solution

N = np.arange(100.0)
COUNTS = np.round(100 * line_data())


@pytest.mark.parametrize(
    "hold",
    [
        lambda a: a.astype(np.float32),
        lambda a: a.astype(np.int32),
        lambda a: a.astype(np.uint16),
        lambda a: a.astype(">f8"),
        lambda a: a.astype(object),
        lambda a: a.tolist(),
        lambda a: tuple(a.tolist()),
        lambda a: pd.Series(a, index=N[::-1]),
        lambda a: pd.Series(a).astype("Int64"),
        np.ma.array,
        jnp.asarray,
    ],
)
def test_containers_and_dtypes_give_the_float64_result(hold):
    expected = jaxid.fit(line, N, COUNTS, LINE_START)
    fit = jaxid.fit(line, hold(N), hold(COUNTS), {"slope": 1, "intercept": np.float32(0)})
    assert fit.params == expected.params and fit.stderr == expected.stderr
    assert fit.params["slope"].dtype == np.float64


def test_masks_none_and_na_mean_missing():
    gap = N % 10 == 0
    with_nan = np.where(gap, np.nan, COUNTS)
    expected = jaxid.fit(line, N, with_nan, LINE_START).params
    for x, y in [
        (N, np.ma.array(np.where(gap, -999, COUNTS).astype(int), mask=gap)),
        (np.ma.array(N, mask=gap), COUNTS),
        (N, pd.Series(with_nan).astype("Int64")),
        (N, [None if hidden else value for value, hidden in zip(COUNTS, gap, strict=True)]),
    ]:
        assert jaxid.fit(line, x, y, LINE_START).params == expected


def test_models_that_index_columns_or_need_a_vector():
    frame = pd.DataFrame({"group": np.arange(100) % 2, "t": T, "note": "text"})
    design = np.stack([frame.group == 0, frame.group == 1], 1) * T[:, None]
    fit = jaxid.fit(lambda p, x: p[x["group"]] * x["t"], frame, line_data(), [1.0, 1.0])
    assert_allclose(fit.params, linear_solution(design, line_data())[0])
    assert_allclose(fit.predict(frame), design @ fit.params)


def test_integers_beside_an_index_do_not_overflow():
    x = {
        "t": np.arange(100) * 10**6,
        "level": np.arange(100, dtype=np.uint8),
        "i": np.arange(100) % 2,
    }
    design = np.eye(2)[x["i"]] * (x["t"] ** 3.0 * (x["level"] - 50.0))[:, None]
    fit = jaxid.fit(
        lambda p, x: p[x["i"]] * x["t"] ** 3 * (x["level"] - 50), x, design @ [2, 3], [1, 1]
    )
    assert_allclose(fit.params, [2, 3])


def test_fixed_may_give_the_value():
    y = line_data()
    fit = jaxid.fit(line, T, y, LINE_START, fixed={"slope": 1.5})
    assert_allclose(flat(fit.params), [1.5, np.mean(y - 1.5 * T)])
    with pytest.raises(ValueError, match="the value to hold"):
        jaxid.fit(line, T, y, LINE_START, fixed={"slope": True})


def test_the_result_does_not_change_with_the_users_arrays():
    x, y = T.copy(), line_data()
    fit = jaxid.fit(line, x, y, LINE_START)
    x[:] = y[:] = 0
    assert_allclose(np.sum(fit.residuals**2), fit.rss)
    with pytest.raises(AttributeError, match="immutable"):
        fit.rss = 0
    with pytest.raises(ValueError, match="read-only"):
        fit.cov[0, 0] = 0


def _with(index, value, array=None):
    array = line_data() if array is None else array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sigma": _with(7, 0, T + 1)}, r"sigma must be positive, but is 0.0 at sample \[7\]"),
        ({"sigma": _with(7, -1, T + 1)}, "sigma must be positive"),
        ({"sigma": _with(7, np.nan, T + 1)}, "sigma must be positive"),
        ({"sigma": 0.0}, "sigma must be positive"),
        ({"sigma": np.ones(99)}, r"sigma has shape \(99,\)"),
        ({"weights": -T}, "weights must be finite and not negative"),
        ({"sigma": 1, "weights": 1}, "only one of sigma and weights"),
        ({"noise_cov": -np.eye(100)}, "positive definite"),
        ({"noise_cov": np.eye(3)}, r"must be \(100, 100\)"),
        ({"y": _with(4, np.inf)}, r"y is infinite at sample \[4\]"),
        ({"y": _with(slice(1, None), np.nan)}, r"fewer usable points \(1\)"),
        ({"y": line_data()[:, None]}, r"returns shape \(100,\), but y has \(100, 1\)"),
        ({"x": T[:, None]}, r"returns shape \(100, 1\)"),
        ({"x": _with(9, np.nan, T)}, r"not finite at the start.*sample \[9\].*x holds NaN"),
        ({"bounds": {"slop": (0, 1)}}, "bounds names 'slop'.*Did you mean 'slope'"),
        ({"bounds": {"slope": (2, 3)}}, r"slope starts at 1, outside its bounds \(2, 3\)"),
        ({"bounds": {"slope": (3, 0)}}, "bounds of slope"),
        ({"bounds": {"slope": 3}}, "must be a pair"),
        ({"fixed": "c"}, "fixed names 'c'"),
        ({"fixed": ["slope", "intercept"]}, "every parameter is fixed"),
        ({"p0": {"slope": np.nan, "intercept": 0.0}}, "slope is nan"),
        ({"log": "intercept"}, "intercept is named in `log`"),
        ({"method": "best"}, "method must be one of"),
        ({"tol": {"ftol": 1}}, "not 'ftol'"),
        ({"max_iterations": -1}, "max_iterations"),
        ({"dtype": "float16"}, "dtype"),
        ({"x": T + 1.7e9, "dtype": "float32"}, "too coarse"),
    ],
)
def test_bad_values_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        jaxid.fit(**{"model": line, "x": T, "y": line_data(), "p0": LINE_START} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda p, t: p["a"] * np.exp(-p["k"] * t)}, "jnp.exp for numpy.exp"),
        ({"model": lambda p, t: t * math.exp(p["k"])}, "jnp.exp for math.exp"),
        ({"model": lambda p, t: t if p["k"] > 0 else -t}, "jnp.where"),
        ({"model": lambda p, t: None}, "returned None"),
        ({"model": lambda p, t: (t, t)}, "one array"),
        ({"y": T + 1j}, "model is real, but y is complex"),
        ({"y": ["a"] * 100}, "y must hold numbers"),
        ({"x": np.arange(100).astype("datetime64[s]")}, "x holds dates"),
        ({"p0": {"a": 1j, "k": 1.0}}, "p0 is complex"),
    ],
)
def test_bad_types_are_named(change, message):
    with pytest.raises(TypeError, match=message):
        jaxid.fit(**{"model": decay, "x": T, "y": line_data(), "p0": DECAY_START} | change)


def test_a_derivative_that_is_not_finite_names_the_sample_and_the_parameter():
    with pytest.raises(ValueError, match=r"derivative by k .* sample \[0\]"):
        jaxid.fit(lambda p, t: p["a"] * jnp.sqrt(t + 1 - p["k"]), T, T, DECAY_START)


def test_fit_under_jit_points_to_least_squares():
    with pytest.raises(TypeError, match="least_squares"):
        jax.jit(lambda y: flat(jaxid.fit(line, T, y, LINE_START).params))(T)


def test_options_as_scipy_and_pandas_hold_them():
    y, start = line_data(), pd.Series(LINE_START)
    fit = jaxid.fit(line, T, y, start, bounds=optimize.Bounds([0, -9], [1.5, 9]))
    assert_allclose(flat(fit.params), [1.5, np.mean(y - 1.5 * T)])
    with pytest.raises(ValueError, match="list of pairs"):
        jaxid.fit(line, T, y, start, bounds=[(0, 1)] * 3)
    with pytest.raises(TypeError, match=r"must take \(p, x\), but takes \(x, a, b\)"):
        jaxid.fit(lambda x, a, b: a * x + b, T, y, [1.0, 0.0])
