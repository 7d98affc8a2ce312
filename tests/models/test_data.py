import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from jaxid import Data

Y, U = np.sin(np.arange(40.0)), np.arange(40) % 3


def test_containers_give_the_same_record():
    frame = pd.DataFrame({"level": Y, "valve": U})
    for y, u in [(list(Y), list(U)), (frame.level, frame.valve), (np.ma.array(Y), U.astype("f4"))]:
        data = Data(y, u, dt=0.5)
        assert np.array_equal(data.y, Y)
        assert np.array_equal(data.u, U)
        assert data.u.dtype == np.float64
    named = pickle.loads(pickle.dumps(Data(frame[["level"]], frame.valve)))
    assert (named.y_names, named.u_names, named.dt) == (("level",), ("valve",), 1)
    assert np.isnan(Data(np.ma.masked_less(Y, 0)).y).sum() == (Y < 0).sum()


def test_dates_become_seconds():
    index = pd.date_range("2024-03-31 00:50", periods=40, freq="10min", tz="Europe/Paris")
    for t in (index, list(index.to_pydatetime()), index - index[0], index.tz_convert(None).values):
        assert Data(Y, t=t).dt == 600
    assert Data(pd.Series(Y, index)).dt == 600
    assert Data(Y, dt=datetime.timedelta(milliseconds=1)).dt == 0.001
    assert Data(pd.Series(Y, index).drop(index[7]), dt=10).t[7] == 80


def test_jitter_is_accepted_and_a_gap_is_never_closed():
    rng = np.random.default_rng(0)
    t = 1.7e9 + 0.001 * (np.arange(40) + rng.uniform(-0.2, 0.2, 40))
    assert Data(Y, t=t).dt == pytest.approx(0.001, rel=0.01)
    kept = np.r_[0:10, 15:40]
    for gapped in (Data(Y[kept], t=t[kept]), Data(Y, t=t)[kept]):
        assert gapped.dt is None
        assert np.array_equal(gapped.grid.ticks, kept)
    assert Data(Y, t=np.cumsum(rng.uniform(0.3, 1.7, 40))).grid is None


def test_rows_that_pandas_has_dropped_are_a_gap():
    kept = np.r_[0:10, 12:40:3]
    for index in (pd.RangeIndex(40), pd.period_range("2024-01", periods=40, freq="M")):
        assert np.array_equal(Data(pd.Series(Y, index).iloc[kept], dt=2).t, 2 * kept)
    sparse = np.cumsum([0, 1, 2, 3, 1, 2, 2, 1, 4, 2, 1, 3])
    assert np.array_equal(Data(Y[sparse], t=0.1 * sparse).grid.ticks, sparse)
    assert Data(pd.concat([pd.Series(Y), pd.Series(Y)])).dt == 1


def test_slices_and_channels():
    data = Data(np.c_[Y, -Y], np.c_[U, 2 * U], dt=2, u0=[1, 5], u_names=["a", "b"])
    assert (data[10:].t[0], data[::4].dt, data[1:].u0) == (20, 8, None)
    part = data[:5].select("y2", ["b"])
    assert np.array_equal(part.y, -Y[:5])
    assert (part.u.shape, part.u0.tolist(), part.u_names) == ((5, 1), [5], ("b",))
    assert list(data.to_pandas()) == ["y1", "y2", "a", "b"]
    assert len(data.plot().axes) == 4


def test_detrending_skips_missing_values_and_moves_u0():
    y = np.where(np.arange(40) == 3, np.nan, 5 + 2.0 * np.arange(40))
    data = Data(y, np.full(40, 7.0), u0=2)
    assert np.nanmax(np.abs(data.detrend("linear").y)) < 1e-12
    assert np.nanmean(data.detrend().y) == pytest.approx(0, abs=1e-12)
    assert data.detrend().u0 == -5


def test_bandpass_keeps_the_band_alone():
    t = 0.01 * np.arange(20_000)
    data = Data(300 + np.sin(0.2 * t) + np.sin(10 * t) + np.sin(200 * t), dt=0.01)
    assert np.std(data.bandpass(5, 20).y[2000:]) == pytest.approx(0.5**0.5, rel=0.01)


def test_bandpass_keeps_the_dynamics():
    u = np.repeat(np.random.default_rng(0).choice([-1.0, 1.0], 500), 2)
    passed = Data(300 + lfilter([0, 0.4], [1, -0.8], u), 5 + u).bandpass(0.01, 1)
    assert np.std(passed.y - lfilter([0, 0.4], [1, -0.8], passed.u)) < 0.01


def test_resampling_does_not_alias_or_invent():
    t = 0.01 * np.arange(5000)
    slow = Data(np.sin(t) + np.sin(60 * t), np.arange(5000) // 10, dt=0.01).resample(0.1)
    assert np.abs(slow.y - np.sin(slow.t))[20:-20].max() < 1e-3
    assert np.allclose(slow.u, np.arange(500))
    assert np.isnan(Data(Y, U)[np.r_[0:10, 20:40]].resample(1).y).sum() == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"u": U[:-1]}, "same number of samples"),
        ({"dt": 0}, "positive"),
        ({"dt": 1, "t": U}, "not both"),
        ({"t": U}, "must rise"),
        ({"t": np.float32(1.7e9 + np.arange(40))}, "too coarse"),
        ({"u0": 0}, "there is no u"),
        ({"u": np.where(U, 1, np.inf)}, r"u\[0\] is infinite"),
        ({"y_names": ["a", "b"]}, "2 names"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Data(Y, **arguments)
