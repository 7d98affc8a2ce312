"""Kalman filters and RLS beside their peers: python -m bench.recursive [part ...]

The parts are loglik, sizes, smoother, gradient, series, live, rls and greyest. The peers are
statsmodels, simdkalman, dynamax, filterpy and padasip.
"""

import sys

import jax
import numpy as np
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace import kalman_filter, kalman_smoother

import jaxid
from bench.timing import header, medians, once, row

SIZES = [(1, 1, 50_000), (4, 2, 50_000), (20, 4, 5000), (100, 10, 1000)]


def problem(states, outputs, samples, missing=0.0, series=()):
    rng = np.random.default_rng(0)
    A, G, C = (rng.normal(size=(rows, states)) for rows in (states, states, outputs))
    A *= 0.9 / np.abs(np.linalg.eigvals(A)).max()
    model = jaxid.StateSpace(A, C=C, Q=G @ G.T / states, R=1, m0=0, P0=1, dt=1)
    y = rng.normal(size=(*series, samples, outputs))
    y[rng.random(y.shape) < missing] = np.nan
    return model, y


def statsmodels(model, y, univariate, **options):
    peer = kalman_smoother.KalmanSmoother(model.outputs, model.states, **options)
    peer.bind(y.copy())
    peer["transition"], peer["design"], peer["selection"] = model.A, model.C, np.eye(model.states)
    peer["state_cov"], peer["obs_cov"] = model.Q, model.R
    peer.initialize_known(model.m0.copy(), model.P0.copy())
    peer.filter_univariate = univariate
    return peer


def dynamax_params(model):
    from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

    return make_lgssm_params(model.m0, model.P0, model.A, model.Q, model.C, model.R)


def compare(workload, ours, peers, per=1, target=1, rounds=3, tolerance=1e-6):
    """Time each contender, check the answers, and print a row for each peer."""
    first, answer = once(ours), ours()
    for peer in peers.values():
        assert_allclose(np.squeeze(peer()), np.squeeze(answer), tolerance, tolerance)
    times = medians({"jaxid": ours} | peers, rounds)
    for name in peers:
        row(workload, times["jaxid"] / per, name, times[name] / per, target)
    print(f"{'':38} first call {first:.2f} s")


def both_methods(model, y, run, **options):
    peers = {"statsmodels": False, "statsmodels, univ.": True}
    made = {name: statsmodels(model, y, flag, **options) for name, flag in peers.items()}
    return {name: lambda peer=peer: run(peer) for name, peer in made.items()}


def compare_loglik(size, missing, target):
    model, y = problem(*size, missing)
    peers = both_methods(model, y, kalman_filter.KalmanFilter.loglike)
    name = f"loglik, {size[0]} by {size[1]}, {missing:.0%} missing"
    compare(name, lambda: jaxid.kalman_loglik(model, y), peers, len(y), target)


def loglik():
    compare_loglik((4, 2, 100_000), 0, 4)
    compare_loglik((4, 2, 100_000), 0.1, 2)


def sizes():
    for size in (SIZES[0], *SIZES[2:]):
        for missing in (0, 0.1):
            compare_loglik(size, missing, 1)
    for size in ((12, 1, 5000), (3, 100, 2000)):
        compare_loglik(size, 0.1, 1)


def smoother():
    wanted = kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV
    for states, outputs, samples in SIZES:
        model, y = problem(states, outputs, samples // 2, 0.1)
        peers = both_methods(model, y, lambda peer: peer.smooth(wanted).smoothed_state.T)
        name = f"smoother, {states} states, 10% missing"
        compare(name, lambda m=model, y=y: jaxid.kalman_smoother(m, y).mean, peers, len(y))


def gradient():
    from dynamax.linear_gaussian_ssm import lgssm_filter

    model, y = problem(4, 2, 10_000)
    ours = jax.jit(jax.grad(jaxid.kalman_loglik))
    theirs = jax.jit(jax.grad(lambda params, y: lgssm_filter(params, y).marginal_loglik))
    with jax.enable_x64():
        params = dynamax_params(model)
        peers = {"Dynamax": lambda: np.asarray(theirs(params, y).dynamics.weights)}
        compare(
            "gradient by every matrix, 4 states",
            lambda: np.asarray(ours(model, y).A),
            peers,
            len(y),
        )


def series():
    import simdkalman
    from dynamax.linear_gaussian_ssm import lgssm_filter

    theirs = jax.jit(jax.vmap(lgssm_filter, (None, 0)))
    for missing in (0, 0.1):
        model, y = problem(2, 1, 100, missing, (10_000,))
        simd = simdkalman.KalmanFilter(model.A, model.Q, model.C, model.R)

        def by_simdkalman(simd=simd, model=model, y=y):
            options = {"smoothed": False, "filtered": True, "observations": False}
            return simd.compute(y[..., 0], 0, model.m0, model.P0, **options).filtered.states.mean

        def by_dynamax(model=model, y=y):
            with jax.enable_x64():
                return np.asarray(theirs(dynamax_params(model), y).filtered_means)

        peers = {"simdkalman": by_simdkalman} | ({} if missing else {"Dynamax": by_dynamax})
        name = f"10,000 series of 100, {missing:.0%} missing"
        compare(name, lambda model=model, y=y: jaxid.kalman_filter(model, y).mean, peers)


def live():
    from filterpy.kalman import KalmanFilter

    model, y = problem(4, 2, 2000)
    filter_ = jaxid.KalmanFilter(model)

    def ours():
        state = filter_.init()
        for sample in y:
            state, estimate = filter_.step(state, sample)
        return estimate.mean

    def theirs():
        peer = KalmanFilter(4, 2)
        peer.F, peer.H, peer.Q, peer.R = model.A, model.C, model.Q, model.R
        for sample in y:
            peer.predict()
            peer.update(sample)
        return peer.x

    compare("one live step, 4 states", ours, {"FilterPy": theirs}, len(y), rounds=7)


def rls():
    from padasip.filters import FilterRLS
    from statsmodels.regression.recursive_ls import RecursiveLS

    rng = np.random.default_rng(0)
    X = rng.normal(size=(50_000, 8))
    y = X @ np.arange(8) + rng.normal(size=len(X))
    peer = RecursiveLS(y, X)

    def by_padasip():
        adaptive = FilterRLS(8, mu=1, eps=1e-6, w="zeros")
        adaptive.run(y, X)
        return adaptive.w

    peers = {"statsmodels": lambda: peer.fit().params, "padasip": by_padasip}
    compare("RLS, 8 parameters", lambda: jaxid.rls(X, y).params[-1], peers, len(y), 30)


def greyest():
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    steps, noise = np.random.default_rng(0).normal(size=(2, 2000))
    y = np.cumsum(steps) + 3 * noise

    def level(p):
        return jaxid.StateSpace(A=1, C=1, R=p[0], Q=p[1], dt=1)

    def theirs():
        peer = UnobservedComponents(y, "llevel", use_exact_diffuse=True)
        return peer.fit([1, 1], disp=False).params

    def ours():
        return jaxid.greyest(level, y, np.ones(2)).params

    compare("greyest, local level, 2,000 samples", ours, {"statsmodels": theirs}, tolerance=1e-3)


if __name__ == "__main__":
    header()
    for part in sys.argv[1:] or "loglik sizes smoother gradient series live rls greyest".split():  # noqa: SIM905
        globals()[part]()
