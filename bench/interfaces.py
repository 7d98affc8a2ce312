"""Every public job on a short and a long input: `python -m bench.interfaces [name ...]`.

It prints the first and the warm time at each length, and how much faster than the length the warm
time grew. It has no peers: it is for finding the worst gap.
"""

import sys
import types

import jax.numpy as jnp
import numpy as np
from scipy import signal

import jaxid
from bench.timing import header, once
from jaxid import gradients, regressors

LENGTHS = 300, 30_000
P = {"a": 3.0, "k": 0.7}
START = {"a": 1.0, "k": 1.0}
LAG = jaxid.ode(lambda t, x, u, p: p["a"] * u - p["k"] * x, 0.0)
STEP = jaxid.discrete(lambda k, x, u, p: x + 0.1 * (p["a"] * u - p["k"] * x), 0.0)


def decay(p, t):
    return p["a"] * jnp.exp(-p["k"] * t)


def misfit(p, args):
    return decay(p, args[0]) - args[1]


def cost(p, args):
    return jnp.sum(misfit(p, args) ** 2)


def first_order(p):
    return jaxid.StateSpace(A=p["pole"], B=p["gain"], C=1, Q=1e-3, R=p["R"], m0=0, dt=0.1)


def inputs(n):
    """A curve and a driven first-order system, of n samples each."""
    rng, t, u = np.random.default_rng(0), np.linspace(0, 4, n), jaxid.prbs(n, hold=5)
    y = rng.normal(3 * np.exp(-0.7 * t), 0.1)
    pole, clock = np.exp(-0.07), 0.1 * np.arange(n)
    z = rng.normal(signal.lfilter([0, 3 / 0.7 * (1 - pole)], [1, -pole], u), 0.1)
    data, guess = jaxid.Data(z, u, dt=0.1), {"pole": pole, "gain": 0.29, "R": 0.01}
    given = {"fit": jaxid.fit(decay, t, y, START), "arx": jaxid.arx(data, 1, 1)}
    given |= {"x": (clock, u), "system": first_order(guess), "X": regressors.polynomial(t, 3)}
    return types.SimpleNamespace(n=n, t=t, y=y, u=u, z=z, data=data, guess=guess, **given)


def chain(d):
    k = np.arange(d.n)
    steps = jaxid.Residuals(lambda a, b: b - a, ("x", k[:-1]), ("x", k[1:]), sigma=0.1)
    seen = jaxid.Residuals(lambda a: a, ("x", k), y=d.y, sigma=0.1)
    return jaxid.fit_sparse([steps, seen], {"x": np.zeros(d.n)})


def fitting(**options):
    return lambda d: jaxid.fit(decay, d.t, d.y, START, **options)


def differentiating(method):
    return lambda d: method(lambda p: cost(p, (d.t, d.y)), START)


JOBS = {
    "fit": fitting(),
    **{f"fit {loss}": fitting(loss=loss) for loss in ("huber", "tukey", "l1", "linf", "lts")},
    "fit combined": fitting(noise="combined"),
    "fit sigma_x": fitting(sigma=0.1, sigma_x=0.01),
    "fit starts": fitting(starts=20),
    "fit_batch": lambda d: jaxid.fit_batch(decay, d.t, [d.y] * 20, START),
    "fit_joint": lambda d: jaxid.fit_joint(decay, [(d.t, d.y)] * 2, START, local="a"),
    "fit_sparse": chain,
    "linear_fit": lambda d: jaxid.linear_fit(d.X, d.y),
    "linearised_fit": lambda d: jaxid.linearised_fit(decay, d.t, d.y, P),
    "least_squares": lambda d: jaxid.least_squares(misfit, START, (d.t, d.y)),
    "minimize": lambda d: jaxid.minimize(cost, START, (d.t, d.y)),
    "classify": lambda d: jaxid.classify(cost, P, (d.t, d.y)),
    "band": lambda d: d.fit.band(),
    "derive": lambda d: d.fit.derive(lambda p: 1 / p["k"]),
    "profile": lambda d: d.fit.confint(method="profile"),
    "bootstrap": lambda d: d.fit.confint(method="bootstrap", draws=200),
    "check_residuals": lambda d: d.fit.check_residuals().p_values,
    "compare_fits": lambda d: jaxid.compare_fits([d.fit]),
    "monte_carlo": lambda d: jaxid.monte_carlo(decay, P, d.t, sigma=0.1, runs=200),
    "ode": lambda d: jaxid.fit(LAG, d.x, d.z, START),
    "discrete": lambda d: jaxid.fit(STEP, d.x, d.z, START),
    "fit_shooting": lambda d: jaxid.fit_shooting(STEP, d.x, d.z, START, segments=5),
    "check_gradient": differentiating(jaxid.check_gradient),
    "finite_difference": differentiating(gradients.finite_difference),
    "reverse_mode": differentiating(gradients.reverse_mode),
    "adjoint_state": lambda d: gradients.adjoint_state(STEP, P, d.x, d.z),
    "sensitivity_equations": lambda d: gradients.sensitivity_equations(STEP, P, d.x),
    "kalman_filter": lambda d: jaxid.kalman_filter(d.system, d.z, d.u),
    "kalman_smoother": lambda d: jaxid.kalman_smoother(d.system, d.z, d.u),
    "kalman_loglik": lambda d: jaxid.kalman_loglik(d.system, d.z, d.u),
    "extended_filter": lambda d: jaxid.extended_filter(STEP, d.x, d.z, P, Q=1e-3, R=0.01),
    "unscented_filter": lambda d: jaxid.unscented_filter(STEP, d.x, d.z, P, Q=1e-3, R=0.01),
    "observer": lambda d: jaxid.observer(d.system, d.z, d.u),
    "rls": lambda d: jaxid.rls(d.X, d.y),
    "greyest": lambda d: jaxid.greyest(first_order, d.data, d.guess),
    "arx": lambda d: jaxid.arx(d.data, 1, 1),
    "armax": lambda d: jaxid.armax(d.data, 1, 1, 1),
    "oe": lambda d: jaxid.oe(d.data, 1, 1),
    "procest": lambda d: jaxid.procest(d.data, "P1"),
    "tfest": lambda d: jaxid.tfest(d.data, 1),
    "ssest": lambda d: jaxid.ssest(d.data, 1),
    "search_orders": lambda d: jaxid.search_orders(d.data, range(1, 5), range(1, 5)),
    "compare": lambda d: jaxid.compare(d.data, d.arx),
    "residual_tests": lambda d: jaxid.residual_tests(d.data, d.arx),
    "fisher": lambda d: jaxid.fisher(decay, P, d.t),
    "design_points": lambda d: jaxid.design_points(decay, P, d.t, 10),
    "design_input": lambda d: jaxid.design_input(STEP, P, d.x[0][:1000], (-1, 1)),
    "distinguishability": lambda d: jaxid.distinguishability(LAG, P, LAG, START, d.x),
    "linearity": lambda d: jaxid.linearity(LAG, P, d.x),
    "refit_test": lambda d: jaxid.refit_test(decay, P, d.t),
    "identifiability": lambda d: jaxid.identifiability(LAG, P, d.x),
    "practical_identifiability": lambda d: jaxid.practical_identifiability(decay, P, d.t),
}

if __name__ == "__main__":
    header()
    short, long = map(inputs, LENGTHS)
    print(f"{'milliseconds':<26}" + "".join(f"{f'first, {n}':>14}{'warm':>10}" for n in LENGTHS))
    for name in sys.argv[1:] or JOBS:
        times = [
            [once(lambda d=d, job=JOBS[name]: job(d)) for _ in range(2)] for d in (short, long)
        ]
        cells = "".join(f"{1e3 * first:14.0f}{1e3 * warm:10.2f}" for first, warm in times)
        growth = times[1][1] / times[0][1] * LENGTHS[0] / LENGTHS[1]
        print(f"{name:<26}{cells}{growth:8.2f}", flush=True)
