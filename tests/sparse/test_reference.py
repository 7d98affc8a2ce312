"""Public problems with known optima."""

import numpy as np
import pytest

import jaxid
from tests import graphs


@pytest.mark.parametrize(("name", "rounding"), [("intel", 0.005), ("manhattan", 1.0)])
def test_pose_graphs_reach_their_certified_optima(data, name, rounding):
    poses, i, j, z, sigma = graphs.pose_graph(data, name)
    fit = graphs.fit_pose_graph(poses, i, j, z, sigma)
    assert fit.success and fit.identified["pose"].all()

    # The certified cost, with rotations as complex numbers: ‖A - B‖² is twice |a - b|².
    found = fit.params["pose"]
    place, turn = found[:, 0] + 1j * found[:, 1], np.exp(1j * found[:, 2])
    slip = np.abs(place[j] - place[i] - turn[i] * (z[:, 0] + 1j * z[:, 1])) / sigma[:, 0]
    twist = np.abs(turn[j] - turn[i] * np.exp(1j * z[:, 2])) / sigma[:, 2]
    assert np.sum(slip**2 + 2 * twist**2) == pytest.approx(fit.rss, rel=1e-10)
    assert fit.rss == pytest.approx(graphs.CERTIFIED[name], abs=rounding)


def test_a_graph_without_an_anchor_has_the_same_cost_and_infinite_errors(data):
    problem = graphs.pose_graph(data, "intel")
    loose = graphs.fit_pose_graph(*problem, fixed=())
    assert loose.success and not loose.identified["pose"].any()
    anchored = graphs.fit_pose_graph(*problem)
    assert loose.rss == pytest.approx(anchored.rss, rel=1e-8) and loose.dof == anchored.dof
    assert np.isinf(loose.stderr["pose"]).all()
    assert "anchor" in repr(loose)


@pytest.mark.parametrize("share", [1e-3, 1e-7])
def test_rigid_links_take_few_steps(data, share):
    *graph, sigma = graphs.pose_graph(data, "intel")
    rigid = np.arange(len(sigma))[:, None] % 50 == 0
    firm = graphs.fit_pose_graph(*graph, sigma * np.where(rigid, 1e-2, 1))
    fit = graphs.fit_pose_graph(*graph, sigma * np.where(rigid, share, 1))
    assert fit.success and fit.iterations < 15
    assert fit.rss == pytest.approx(firm.rss, rel=1e-4)
    np.testing.assert_allclose(fit.stderr["pose"][-100:], firm.stderr["pose"][-100:], rtol=1e-3)
    loose = graphs.fit_pose_graph(*graph, sigma * np.where(rigid, share, 1), fixed=())
    assert not loose.identified["pose"].any() and loose.dof == fit.dof


def test_a_robust_loss_ignores_false_loop_closures(data):
    poses, i, j, z, sigma = graphs.pose_graph(data, "intel")
    clean = graphs.fit_pose_graph(poses, i, j, z, sigma)
    a, b = np.random.default_rng(0).choice(len(poses), (2, 30), replace=False)
    i, j, z = np.append(i, a), np.append(j, b), np.vstack([z, np.zeros((30, 3))])
    sigma = np.vstack([sigma, sigma[:30]])

    def error(loss):
        edges = jaxid.Residuals(graphs.edge, ("pose", i), ("pose", j), x=z, sigma=sigma, loss=loss)
        fit = jaxid.fit_sparse(edges, {"pose": poses}, fixed={"pose": 0})
        assert fit.success
        return np.abs(fit.params["pose"] - clean.params["pose"])[:, :2].max()

    assert error("tukey") < 0.05
    assert error("l2") > 5


def test_ladybug(data):
    fit = graphs.fit_bundle(*graphs.ladybug(data))
    assert fit.success
    assert fit.rss / 2 < 1.3345e4  # SciPy's cookbook stops at 1.3409e4
    assert np.sum(fit.residuals[0] ** 2) == pytest.approx(fit.rss)
    # The scene may be moved, turned and scaled, which leaves the lenses as they are.
    assert np.isinf(fit.stderr["point"]).all()
    assert np.isfinite(fit.stderr["camera"][:, 6:]).all()
