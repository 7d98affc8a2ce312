"""Small sparse problems against dense solutions."""

import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

import jaxid
from jaxid import Residuals, fit_sparse

MIX = np.array([[1.0, 0.4], [-0.3, 0.8]])


def mix(a, b):
    return b - MIX @ a


def network(seed, nodes=40, edges=150):
    """A random linear problem, with repeated edges and edges from a node to itself."""
    rng = np.random.default_rng(seed)
    i, j = rng.integers(nodes, size=(2, edges))
    i[:nodes], j[:3] = np.arange(nodes), np.arange(3)
    roots = rng.normal(size=(edges, 2, 2))
    return i, j, rng.normal(size=(edges, 2)), roots @ roots.mT + 0.1 * np.eye(2)


def dense(i, j, y, cov, start, held):
    """The estimates and their covariance by generalised least squares."""
    picks = np.eye(len(start))
    design = np.kron(picks[j], np.eye(2)) - np.kron(picks[i], MIX)
    present, free, values = ~np.isnan(y.ravel()), ~held.ravel(), start.ravel().copy()
    weight = np.linalg.inv(scipy.linalg.block_diag(*cov)[np.ix_(present, present)])
    part, full = design[np.ix_(present, free)], np.zeros((start.size,) * 2)
    full[np.ix_(free, free)] = inverse = np.linalg.inv(part.T @ weight @ part)
    values[free] += inverse @ part.T @ weight @ (y.ravel() - design @ values)[present]
    return values.reshape(start.shape), full


def solve(i, j, y, fixed=(), start=None, bounds=None, **noise):
    start = np.zeros((40, 2)) if start is None else start
    edges = Residuals(mix, ("v", i), ("v", j), y=y, **noise)
    return fit_sparse(edges, {"v": start}, fixed=fixed, bounds=bounds)


@pytest.mark.parametrize("seed", range(8))
def test_equals_generalised_least_squares(seed):
    i, j, y, cov = network(seed)
    rng = np.random.default_rng(seed + 100)
    y[rng.random(y.shape) < 0.1 * (seed % 2)] = np.nan
    start, held = rng.normal(size=(40, 2)), rng.random((40, 2)) < 0.2
    noise = {"noise_cov": cov} if seed < 4 else {"information": np.linalg.inv(cov)}
    fit = solve(i, j, y, {"v": held}, start, **noise)

    values, full = dense(i, j, y, cov, start, held)
    close = {"rtol": 1e-9, "atol": 1e-11}
    assert fit.success and fit.dof == np.isfinite(y).sum() - (~held).sum()
    np.testing.assert_allclose(fit.params["v"], values, **close)
    np.testing.assert_array_equal(fit.params["v"][held], start[held])
    np.testing.assert_allclose(fit.residuals[0], y - values[j] + values[i] @ MIX.T, **close)
    np.testing.assert_allclose(fit.stderr["v"].ravel(), np.sqrt(np.diag(full)), **close)
    np.testing.assert_allclose(fit.joint_cov("v"), full, **close)
    blocks = np.einsum("kikj->kij", full.reshape(40, 2, 40, 2))
    np.testing.assert_allclose(fit.marginal_cov("v"), blocks, **close)
    np.testing.assert_allclose(fit.marginal_cov("v", 7), blocks[7], **close)
    chosen = [18, 19, 4, 5, 6, 7]
    np.testing.assert_allclose(
        fit.joint_cov(("v", 9), ("v", [2, 3])), full[np.ix_(chosen, chosen)], **close
    )


def test_without_a_stated_noise_the_level_is_estimated():
    i, j, y, _ = network(0)
    weights = np.linspace(1, 4, len(y))
    estimated, known = solve(i, j, y, weights=weights), solve(i, j, y, sigma=weights**-0.5)
    level = np.sqrt(known.rss / (300 - 80))
    np.testing.assert_allclose(estimated.stderr["v"], level * known.stderr["v"], rtol=1e-9)


def test_singular_information_says_nothing_of_one_direction():
    i, j, y, _ = network(1)
    half = np.arange(len(y)) >= 100
    singular = solve(
        i, j, y, information=np.where(half[:, None, None], np.diag([1.0, 0]), np.eye(2))
    )
    y[half, 1] = np.nan
    gaps = solve(i, j, y, sigma=1.0)
    np.testing.assert_allclose(singular.params["v"], gaps.params["v"], atol=1e-10)
    assert singular.dof == gaps.dof


def distance(pose, mark, shared):
    return shared[0] * jnp.linalg.norm(pose - mark) + shared[1]


def survey(unit=1.0):
    """Ranges from 30 places to 6 marks, by a sensor whose gain and bias are unknown."""
    rng = np.random.default_rng(3)
    places, marks = rng.uniform(0, 10, (30, 2)), rng.uniform(0, 10, (6, 2))
    i, j = np.indices((30, 6)).reshape(2, -1)
    y = 1.1 * np.linalg.norm(places[i] - marks[j], axis=1) + 0.2 + 0.02 * rng.normal(size=180)
    start = {"place": places + 0.3 * rng.normal(size=(30, 2)), "mark": marks, "sensor": [1.0, 0]}
    start = {
        name: value * np.array([1 if name == "sensor" else unit, unit])
        for name, value in start.items()
    }
    return i, j, y * unit, start


def fit_survey(i, j, y, start, sigma=0.02, loss="l2", **options):
    ranges = Residuals(distance, ("place", i), ("mark", j), "sensor", y=y, sigma=sigma, loss=loss)
    return fit_sparse([ranges], start, **{"fixed": {"mark": [0, 1, 2]}} | options)


@pytest.mark.parametrize("loss", ["l2", "huber", "cauchy", "soft_l1"])
def test_a_nonlinear_problem_with_a_shared_variable_agrees_with_scipy(loss):
    i, j, y, start = survey()
    y[::17] += 0.3 * (loss != "l2")
    kinds = {"huber": jaxid.Huber, "cauchy": jaxid.Cauchy, "soft_l1": jaxid.SoftL1}
    fit = fit_survey(i, j, y, start, loss=kinds[loss](threshold=2.0) if loss in kinds else loss)

    def residuals(free):
        places, marks = (
            free[:60].reshape(30, 2),
            np.vstack([start["mark"][:3], free[60:66].reshape(3, 2)]),
        )
        return (free[66] * np.linalg.norm(places[i] - marks[j], axis=1) + free[67] - y) / 0.02

    def free(tree):
        return np.concatenate([tree["place"].ravel(), tree["mark"][3:].ravel(), tree["sensor"]])

    peer = scipy.optimize.least_squares(
        residuals,
        free(fit.params),
        "3-point",
        loss=loss.replace("l2", "linear"),
        f_scale=2.0,
        ftol=1e-14,
    )
    assert fit.success
    assert fit.cost == pytest.approx(2 * peer.cost, abs=1e-5)
    assert np.max(np.abs(free(fit.params) - peer.x) / free(fit.stderr)) < 2e-3
    if loss == "l2":
        errors = np.sqrt(np.diag(np.linalg.inv(peer.jac.T @ peer.jac)))
        np.testing.assert_allclose(free(fit.stderr), errors, rtol=1e-5)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_units_do_not_matter(unit):
    plain, scaled = fit_survey(*survey()), fit_survey(*survey(unit), sigma=0.02 * unit)
    assert scaled.iterations == plain.iterations
    np.testing.assert_allclose(scaled.params["place"] / unit, plain.params["place"], atol=1e-9)
    np.testing.assert_allclose(scaled.stderr["place"] / unit, plain.stderr["place"], rtol=1e-8)


def test_exact_data_stop_at_the_answer():
    i, j, _, start = survey()
    truth = start["place"] + 0.1
    y = np.linalg.norm(truth[i] - start["mark"][j], axis=1)
    fit = fit_survey(i, j, y, start, sigma=None)
    assert fit.success and fit.iterations < 30
    np.testing.assert_allclose(fit.params["place"], truth, atol=1e-10)


def test_what_is_determined_keeps_its_error_when_the_rest_is_not():
    i, j, y, start = survey()
    loose = fit_survey(i, j, y, start, fixed=())
    gauge = np.zeros((6, 2), bool)
    gauge[:2] = True  # position, direction and scale
    held = fit_survey(i, j, y, start, fixed={"mark": gauge})
    assert loose.success and np.isinf(loose.stderr["sensor"][0])
    assert np.isinf(loose.stderr["place"]).all() and loose.dof == held.dof
    assert loose.stderr["sensor"][1] == pytest.approx(held.stderr["sensor"][1], rel=1e-4)
    np.testing.assert_allclose(loose.joint_cov("sensor"), np.diag(loose.stderr["sensor"] ** 2))


def test_a_step_into_nan_is_rejected():
    logs = Residuals(jnp.log, ("p", [0, 1]), y=np.log([0.01, 1e-6]))
    fit = fit_sparse(logs, {"p": [1, 1]})
    assert fit.success
    np.testing.assert_allclose(fit.params["p"], [0.01, 1e-6], rtol=1e-9)


def test_a_variable_that_no_residual_uses_is_named():
    i, j, y, start = survey()
    with pytest.warns(jaxid.FitWarning, match=r"No effect.*spare\[0\], spare\[1\]"):
        fit = fit_survey(i, j, y, start | {"spare": [1.0, 2.0]})
    assert fit.status == jaxid.Status.NO_EFFECT and np.isinf(fit.stderr["spare"]).all()
    np.testing.assert_allclose(fit.stderr["place"], fit_survey(i, j, y, start).stderr["place"])


def test_a_kink_is_no_success():
    kink = Residuals(lambda p: jnp.abs(p - 1) + 1, ("p", [0, 1]), sigma=0.1)
    with pytest.warns(jaxid.FitWarning, match="Stalled"):
        assert not fit_sparse(kink, {"p": [3.3, -2.1]}).success


def test_limits_and_progress():
    with pytest.warns(jaxid.FitWarning, match="max_iterations after 1 iteration"):
        short = fit_survey(*survey(), max_iterations=1)
    seen = []
    with pytest.warns(jaxid.FitWarning, match="Interrupted"):
        stopped = fit_survey(*survey(), progress=lambda now: seen.append(now) or True)
    assert stopped.rss == short.rss == seen[0].rss
    np.testing.assert_array_equal(seen[0].params["place"], short.params["place"])


def test_a_grown_graph_with_a_changed_closure_compiles_nothing(no_compilation):
    def chain(count, gain):
        k = np.arange(count)
        steps = Residuals(
            lambda ends: gain * (ends[1] - ends[0]), ("x", np.c_[k, k + 1]), y=k * 0 + 6
        )
        return fit_sparse(steps, {"x": np.zeros(count + 1)}, fixed={"x": [0]}).params["x"]

    np.testing.assert_allclose(chain(300, 2.0), 3 * np.arange(301))
    with no_compilation():
        np.testing.assert_allclose(chain(700, 3.0), 2 * np.arange(701))


def step(a, b):
    return b - a


def itself(a):
    return a


def walk(steps, readings, sigma, **options):
    """A walk of 200 positions, from its steps and from readings of some positions."""
    k = np.arange(200)
    families = [
        Residuals(step, ("x", k[:-1]), ("x", k[1:]), y=steps, sigma=sigma[0]),
        Residuals(itself, ("x", k), y=readings, sigma=sigma[1]),
    ]
    return fit_sparse(families, {"x": np.zeros(200)}, **options)


@pytest.mark.parametrize("anchor", [1e-12, 1, 1e6, 1e9])
@pytest.mark.parametrize("stiff", [False, True])
def test_deviations_may_differ_by_nine_orders(anchor, stiff):
    steps, first = np.random.default_rng(0).normal(size=199), np.r_[5 * anchor, [np.nan] * 199]
    sigma = np.where(stiff & (np.arange(199) % 3 == 0), max(anchor, 1) / 1e9, 1)
    fit = walk(steps, first, (sigma, anchor))
    errors = np.sqrt(np.cumsum(np.r_[anchor, sigma] ** 2))
    assert fit.success and fit.dof == 0
    assert np.max(np.abs(fit.params["x"] - np.cumsum(np.r_[first[0], steps])) / errors) < 1e-3
    np.testing.assert_allclose(fit.stderr["x"], errors, rtol=1e-6)
    np.testing.assert_allclose(fit.joint_cov(("x", [7, 150]))[0], errors[7] ** 2, rtol=1e-6)


@pytest.mark.parametrize("stiffness", [1, 1e7])
def test_bounds_agree_with_scipy(stiffness):
    rng = np.random.default_rng(1)
    readings = 1.5 * np.sin(np.arange(200) / 10) + rng.normal(size=200)
    sigma, high = np.r_[0.2 / stiffness, [0.2] * 198], np.where(np.arange(200) < 100, 1, np.inf)
    fit = walk(np.zeros(199), readings, (sigma, 1.0), bounds={"x": (0, high)})
    matrix = np.vstack([np.diff(np.eye(200), axis=0) / sigma[:, None], np.eye(200)])
    peer = scipy.optimize.lsq_linear(matrix, np.r_[[0] * 199, readings], (0, high), "bvls", 1e-14)
    assert fit.success and "at a bound" in str(fit)
    np.testing.assert_allclose(fit.params["x"], peer.x, atol=1e-6)
    np.testing.assert_array_equal(fit.at_bound["x"], peer.active_mask != 0)


def test_bounds_that_are_not_active_change_nothing():
    wide = fit_survey(*survey(), bounds={"place": ([-50, None], 50), "sensor": (None, None)})
    np.testing.assert_array_equal(wide.params["place"], fit_survey(*survey()).params["place"])
    assert not wide.at_bound["place"].any()


def test_containers_gaps_and_empty_families():
    pandas = pytest.importorskip("pandas")
    i, j, y, start = survey()
    y = y.astype(np.float32)
    gaps = np.arange(180) % 11 == 0
    plain = fit_survey(i[~gaps], j[~gaps], y[~gaps].astype(float), start)
    families = [
        Residuals(
            distance,
            ("place", i.astype(float)),
            ("mark", pandas.Series(j)),
            "sensor",
            y=np.ma.array(y, mask=gaps),
            sigma=0.02,
        ),
        Residuals(distance, ("place", []), ("mark", []), "sensor", y=[], sigma=0.02),
    ]
    fit = fit_sparse(families, start, fixed={"mark": range(3)})
    np.testing.assert_allclose(fit.params["place"], plain.params["place"], atol=1e-10)
    assert fit.dof == plain.dof and fit.residuals[1].shape == (0,)
    np.testing.assert_array_equal(np.isnan(fit.residuals[0]), gaps)


def test_the_result_pickles_and_shows_names_as_text():
    fit = fit_sparse(
        Residuals(lambda a, x: a * x["t"], "<b>", x={"t": [1, 2]}, y=[2, 4.1]), {"<b>": 0}
    )
    assert "&lt;b&gt;" in fit._repr_html_()
    copy = pickle.loads(pickle.dumps(fit))
    assert copy.params["<b>"] == pytest.approx(10.2 / 5)
    assert copy.stderr == fit.stderr
    assert copy.marginal_cov("<b>") == pytest.approx(fit.rss / 5)


def test_a_stored_result_opens():
    fit = pickle.loads(Path(__file__).with_name("format1.pickle").read_bytes())
    np.testing.assert_allclose(fit.stderr["x"], np.sqrt([0, 2, 2]) / np.sqrt(300))
    assert "Converged" in str(fit) and not fit.at_bound["x"].any()


@pytest.mark.parametrize("index", [40, -1, 2.5, np.nan])
def test_an_index_out_of_range_is_an_error(index):
    i, j, y, _ = network(0)
    fit = solve(i, j, y)
    with pytest.raises(ValueError, match=r"\(mix\) indexes 'v' with .* \[149\], .* 0 to 39"):
        solve(i, [*j[:-1], index], y)
    with pytest.raises(ValueError, match="fixed indexes 'v'"):
        solve(i, j, y, {"v": index})
    with pytest.raises(ValueError, match="marginal_cov indexes 'v'"):
        fit.marginal_cov("v", index)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.zeros((150, 1))}, r"y has shape \(150, 1\)"),
        ({"y": np.zeros((149, 2))}, "one row for each block"),
        ({"y": np.full((150, 2), np.inf)}, "y is infinite"),
        ({"y": np.full((150, 2), np.nan)}, "fewer residuals"),
        ({"sigma": 0.0}, "sigma must be positive"),
        ({"sigma": 1.0, "information": np.eye(2)}, "only one of"),
        ({"noise_cov": np.ones((2, 2))}, "positive definite"),
        ({"noise_cov": np.eye(3)}, "noise_cov has shape"),
        ({"information": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"loss": "huber"}, "needs the size of a normal residual"),
        ({"loss": "poisson"}, "loss must be one of"),
        ({"bounds": {"w": (0, 1)}}, "not in p0"),
        ({"bounds": {"v": (0, [1, 2, 3])}}, r"broadcast to the shape \(40, 2\)"),
        ({"bounds": {"v": ([0, 1], None)}}, r"v\[0, 1\] starts at 0, outside its bounds"),
        ({"fixed": "w"}, "not in p0"),
        ({"fixed": "v"}, "nothing to fit"),
        ({"fixed": {"v": [True, False]}}, "mask of shape"),
        ({"start": np.full((40, 2), np.nan)}, r"v\[0, 0\] is nan"),
    ],
)
def test_bad_input_is_named(change, message):
    i, j, y, _ = network(0)
    with pytest.raises(ValueError, match=message):
        solve(i, j, **{"y": y} | change)


def test_a_start_that_cannot_be_used_is_located():
    with pytest.raises(ValueError, match=r"\(log\) is not finite at the start, in block 1"):
        fit_sparse(Residuals(jnp.log, ("p", [0, 1])), {"p": [1, -1]})
    i, j, y, start = survey()
    start["place"][4] = start["mark"][2]
    with pytest.raises(ValueError, match=r"derivative .* by place\[4, 0\] .* block 26"):
        fit_survey(i, j, y, start)


def test_stated_and_unstated_noise_do_not_mix():
    families = [Residuals(jnp.log, "p", sigma=1.0), Residuals(jnp.exp, "p")]
    with pytest.raises(ValueError, match=r"\(log\) states its noise, but .*\(exp\) does not"):
        fit_sparse(families, {"p": 1.0})
