"""Random linear models, and two independent answers for them."""

import functools

import jax
import numpy as np
import pytest
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import jaxid

SAMPLES = 200  # one length and one size, so that the tests share their compiled code


@pytest.fixture(scope="session")
def draw():
    """A function of a seed that gives a model with one input, and its y and u."""

    def draw(seed, gaps=0.0, states=3, outputs=2, varying=False, **changes):
        rng = np.random.default_rng(seed)
        lead = (SAMPLES,) * varying

        def covariance(*shape):
            root = rng.normal(size=(*shape, shape[-1] + 1))
            return root @ root.mT

        A = rng.normal(size=(*lead, states, states))
        A *= 0.9 / np.abs(np.linalg.eigvals(A)).max()
        B, C, D = (
            rng.normal(size=lead + s) for s in [(states, 1), (outputs, states), (outputs, 1)]
        )
        noise = {"Q": covariance(*lead, states), "R": covariance(*lead, outputs)}
        start = {"m0": rng.normal(size=states), "P0": covariance(states)}
        model = jaxid.StateSpace(A, B, C, D, **noise, **start, dt=1).replace(**changes)
        y, u = 3 * rng.normal(size=(SAMPLES, outputs)), rng.normal(size=(SAMPLES, 1))
        y[rng.random(y.shape) < gaps] = np.nan
        if gaps:
            y[90:110] = np.nan
        return model, y, u

    return draw


@pytest.fixture(scope="session")
def jit():
    """`jax.jit` for a program that runs a few times, so that it had better compile fast."""
    return functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@pytest.fixture(scope="session")
def peer():
    """A function that gives statsmodels' results."""

    def peer(model, y, u):
        def timed(matrix):
            return np.moveaxis(matrix, 0, -1) if matrix.ndim == 3 else matrix

        smoother = KalmanSmoother(model.outputs, model.states, tolerance=0)
        smoother.bind(np.array(y))
        smoother["selection"] = np.eye(model.states)
        for theirs, ours in {
            "transition": "A",
            "design": "C",
            "state_cov": "Q",
            "obs_cov": "R",
        }.items():
            smoother[theirs] = timed(getattr(model, ours))
        smoother["state_intercept"] = (model.B @ u[..., None])[..., 0].T
        smoother["obs_intercept"] = (model.D @ u[..., None])[..., 0].T
        if isinstance(model.P0, str):
            getattr(smoother, f"initialize_{model.P0}")()
        else:
            smoother.initialize_known(model.m0.copy(), model.P0.copy())
        return smoother.smooth()

    return peer
