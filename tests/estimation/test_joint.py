import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

import jaxid
from jaxid.base.reading import Reading
from jaxid.models.joint import Joint

RNG = np.random.default_rng(0)
XS = [np.arange(5), np.arange(8), np.arange(2, 7)]
YS = [2 * x + offset + RNG.normal(0, 0.1, len(x)) for x, offset in zip(XS, (1, 5, -3), strict=True)]
RUNS, START = list(zip(XS, YS, strict=True)), {"slope": 1.0, "offset": 0.0}
DESIGN = np.column_stack([np.concatenate(XS), block_diag(*[np.ones((len(x), 1)) for x in XS])])


def line(p, x):
    return p["slope"] * x + p["offset"]


def test_local_parameters_and_own_sigmas_give_the_weighted_regression():
    sigmas = [0.1, np.linspace(0.1, 0.3, 8), 0.5]
    weights = 1 / np.concatenate(
        [np.broadcast_to(s, len(x)) for s, x in zip(sigmas, XS, strict=True)]
    )
    inverse = np.linalg.pinv(DESIGN * weights[:, None])
    triples = [(*run, sigma) for run, sigma in zip(RUNS, sigmas, strict=True)]
    for fit in (
        jaxid.fit_joint(line, RUNS, START, local="offset", sigma=sigmas),
        jaxid.fit_joint(line, triples, START, local=("offset",)),
    ):
        assert fit.names == ("slope", "offset[0]", "offset[1]", "offset[2]")
        assert_allclose(
            np.hstack(list(fit.params.values())), inverse @ (weights * np.concatenate(YS))
        )
        assert_allclose(fit.cov, inverse @ inverse.T, atol=1e-14)
    fit = pickle.loads(pickle.dumps(fit))
    second = line(fit.model.own(fit.params, 1), XS[1])
    assert_allclose(fit.model.split(fit.residuals)[1], YS[1] - second)
    assert_allclose(fit.predict(XS[1])[1], second)
    assert_allclose(fit.predict(XS), fit.predict())
    assert_allclose(fit.plot().axes[1].lines[1].get_xydata(), np.column_stack([XS[1], second]))


def test_a_model_that_mixes_its_samples_is_not_padded():
    runs = [(x + 1, 3 * (x + 1) ** -1.0 / np.sum(x + 1)) for x in XS]
    fit = jaxid.fit_joint(lambda p, x: p * x**-1 / x.sum(), runs, 1.0)
    assert fit.params == pytest.approx(3) and fit.nobs == 18


def test_options_name_local_parameters_as_the_result_does():
    start = {"slope": 1.0, "offset": np.array([0.5, 0.0, 0.0])}
    with pytest.raises(ValueError, match="not local"):
        jaxid.fit_joint(line, RUNS, start, batched="p0.offset")
    options = {"batched": "p0.offset", "fixed": "offset[0]", "bounds": {"offset": (-2, None)}}
    fit = jaxid.fit_joint(line, RUNS, start, local="offset", **options)
    assert fit.params["offset"][[0, 2]].tolist() == [0.5, -2]


def test_driven_experiments_of_any_length_are_each_as_alone():
    model = jaxid.ode(
        lambda t, x, u, p: u - p["k"] * x, lambda p: p["x0"], hold="linear", solver="nonstiff"
    )
    xs = [(np.sort(RNG.uniform(0, 5, n)), RNG.normal(size=n)) for n in (4, 30, 11)]
    runs = [(x, model({"k": 0.5, "x0": i}, x)) for i, x in enumerate(xs)]
    fit = jaxid.fit_joint(model, runs, {"k": 1.0, "x0": 1.0}, local="x0")
    assert fit.params["k"] == pytest.approx(0.5) and fit.nobs == 45
    assert_allclose(fit.params["x0"], [0, 1, 2], atol=1e-7)
    data, curve = fit.plot().axes[2].lines
    assert_allclose(data.get_xdata(), xs[2][0])
    assert_allclose(curve.get_xydata()[[0, -1]], data.get_xydata()[[0, -1]], atol=1e-7)


def test_the_program_does_not_grow_with_the_number_of_experiments():
    def operations(count):
        joint = Joint(line, (True, False), (0, 1), ((5,),) * count, Reading())
        start = START | {"offset": np.zeros(count)}
        return len(jax.make_jaxpr(lambda p: joint(p, [XS[0]] * count))(start).eqns)

    assert operations(300) == operations(3)


@pytest.mark.parametrize(
    ("runs", "options", "text"),
    [
        ([], {}, "experiments must be"),
        ([(XS[0], YS[1]), (XS[1], YS[0])], {}, r"experiment 0 the model returns shape \(5,\)"),
        (RUNS, {"local": "ofset"}, "Did you mean 'offset'"),
        (RUNS, {"sigma": [0.1, 0.2]}, "sigma"),
    ],
)
def test_bad_input_is_refused(runs, options, text):
    with pytest.raises(ValueError, match=text):
        jaxid.fit_joint(line, runs, START, **options)
