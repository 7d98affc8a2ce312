"""Differential equations beside SciPy, CasADi, and Optimistix with Diffrax, at tolerances of 1e-8.

Run `python -m bench.ode [small dense stiff driven batch gradient]`. It needs casadi and optimistix.
"""

import os
import sys
from pathlib import Path

os.environ["EQX_ON_ERROR"] = "nan"  # no callbacks, so that Optimistix runs at its best

import casadi
import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix as optx
from scipy import integrate, optimize

import jaxid
from bench.timing import header, medians, once, row
from tests import systems

jax.config.update("jax_enable_x64", True)  # for the peers
DATA = Path(__file__).parents[2] / "shared" / "data"
TOL = 1e-8
RNG = np.random.default_rng(0)
TIMES, TRUTH = np.linspace(0, 20, 100), np.array([0.55, 0.028, 0.8, 0.024, 33.0, 6.0])


def compare(workload, contenders, targets, agree, **repeats):
    """Time the contenders, the first of which is jaxid, once their answers agree."""
    answers, firsts = {}, {}
    for name, run in contenders.items():
        firsts[name] = once(lambda name=name, run=run: answers.update({name: np.asarray(run())}))
        np.testing.assert_allclose(answers[name], answers["jaxid"], rtol=agree, err_msg=name)
    times = medians(contenders, **repeats)
    for name, target in zip(list(times)[1:], targets, strict=True):
        row(workload, times["jaxid"], name, times[name], target)
    print("  first call: " + ", ".join(f"{name} {time:.2f} s" for name, time in firsts.items()))


def by_diffrax(rhs, start, t, p, solver):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, p: jnp.stack(rhs(t, y, None, p))),
        solver,
        t[0],
        t[-1],
        None,
        start,
        p,
        saveat=diffrax.SaveAt(ts=t),
        stepsize_controller=diffrax.PIDController(rtol=TOL, atol=TOL),
        adjoint=diffrax.ForwardMode(),
        throw=False,
    ).ys


def by_optimistix(residual, start, args):
    solver = optx.LevenbergMarquardt(1e-5, 1e-5, linear_solver=lineax.Normal(lineax.Cholesky()))
    return optx.least_squares(residual, solver, start, args, throw=False).value


def by_cvodes(rhs, states, count, start, t, finish):
    """The residuals and their Jacobian, from CVODES's forward sensitivities."""
    time, y, p = casadi.SX.sym("t"), casadi.SX.sym("y", states), casadi.SX.sym("p", count)
    equations = {"t": time, "x": y, "p": p, "ode": casadi.vertcat(*rhs(time, y, None, p))}
    solve = casadi.integrator("solve", "cvodes", equations, 0, t, {"reltol": TOL, "abstol": TOL})
    p = casadi.MX.sym("p", count)
    residual = casadi.vec(finish(solve(x0=start(p), p=p)["xf"]))
    value = casadi.Function("value", [p], [residual], {"ad_weight": 0})
    slope = value.factory("slope", ["i0"], ["jac:o0:i0"])
    return lambda p: value(p).full().ravel(), lambda p: slope(p).full()


def predator_prey(t):
    model = jaxid.ode(jax.jit(systems.lotka_volterra), lambda p: p[4:])

    def residual(p, y):
        return by_diffrax(systems.lotka_volterra, p[4:], t, p, diffrax.Tsit5()) - y

    def by_odeint(p, y):
        options = {"args": (None, p), "rtol": TOL, "atol": TOL, "tfirst": True}
        return (integrate.odeint(systems.lotka_volterra, p[4:], t, **options) - y).ravel()

    start = TRUTH * [1.1, 0.9, 1.1, 0.9, 1.1, 0.9]
    return model, start, residual, by_odeint


def small(t=TIMES, calls=10):
    model, start, residual, by_odeint = predator_prey(t)
    y = model(TRUTH, t) + RNG.normal(size=(len(t), 2))
    optimistix = jax.jit(lambda y: by_optimistix(residual, start, y))
    value, slope = by_cvodes(systems.lotka_volterra, 2, 6, lambda p: p[4:], t, lambda x: x - y.T)
    contenders = {
        "jaxid": lambda: jaxid.fit(model, t, y, start).params,
        "Optimistix": lambda: np.asarray(optimistix(y)),
        "SciPy odeint": lambda: optimize.least_squares(by_odeint, start, method="lm", args=(y,)).x,
        "CasADi CVODES": lambda: optimize.least_squares(value, start, slope, method="lm").x,
    }
    targets = 2, 20 if t is TIMES else 2, None
    compare(f"Lotka-Volterra, {len(t):,} times", contenders, targets, 1e-4, rounds=5, calls=calls)


def dense():
    small(np.linspace(0, 20, 2000), calls=2)


def batch():
    model, start, residual, _ = predator_prey(TIMES)
    y = model(TRUTH, TIMES) + RNG.normal(size=(1000, 100, 2))
    contenders = {"jaxid": lambda: jaxid.fit_batch(model, TIMES, y, start).params}
    for size in (None, 125):
        mapped = jax.jit(
            lambda y, size=size: jax.lax.map(
                lambda y: by_optimistix(residual, start, y), y, batch_size=size
            )
        )
        contenders[f"Optimistix by {size or 1}"] = lambda mapped=mapped: np.asarray(mapped(y))
    compare("1,000 Lotka-Volterra fits", contenders, (2, 2), 1e-4, rounds=2)


def stiff():
    """Boehm's four rates that the data determine, from 30 % off, on a log scale."""
    (t, y), noise, rates = systems.boehm_data(DATA), systems.BOEHM_NOISE, systems.BOEHM_RATES
    free = np.array([1.0, 0, 1, 1, 0, 1])
    start = rates * (1 + 0.3 * free)
    model = jaxid.ode(systems.boehm, systems.BOEHM_START, systems.boehm_output)

    def rhs(t, y, u, logs, exp):
        moved = [exp(logs[0]), rates[1], exp(logs[1]), exp(logs[2]), rates[4], exp(logs[3])]
        return systems.boehm(t, y, u, moved, exp)

    def misfit(x):
        outputs = systems.boehm_output(None, [x[i, :] for i in range(8)], None, None)
        return casadi.vertcat(*[(outputs[i] - y[None, :, i]) / noise[i] for i in range(3)])

    def by_odeint(logs):
        options = {"args": (None, logs, np.exp), "rtol": TOL, "atol": TOL, "tfirst": True}
        x = integrate.odeint(rhs, systems.BOEHM_START, t, **options).T
        return ((np.transpose(systems.boehm_output(None, x, None, None)) - y) / noise).ravel()

    value, slope = by_cvodes(
        lambda *a: rhs(*a, casadi.exp), 8, 4, lambda p: systems.BOEHM_START, t, misfit
    )
    logs, options = np.log(start[free > 0]), {"sigma": noise, "log": "p", "fixed": (1, 4)}
    contenders = {
        "jaxid": lambda: jaxid.fit(model, t, y, start, **options).params[free > 0],
        "CasADi CVODES": lambda: np.exp(optimize.least_squares(value, logs, slope, method="lm").x),
        "SciPy odeint": lambda: np.exp(optimize.least_squares(by_odeint, logs, diff_step=1e-5).x),
    }
    compare("Boehm, stiff, 8 states", contenders, (2, 2), 1e-3, rounds=5)


def driven():
    """The peer is a scan of one Diffrax step a sample, with no control of its error."""

    def rhs(t, x, u, p):
        flow = p[0] * jnp.sqrt(x[0])
        return jnp.stack([p[2] * u - flow, flow - p[1] * jnp.sqrt(x[1])])

    t, u = np.arange(100_000.0), np.repeat(RNG.uniform(1, 4, 2000), 50)
    model, truth = jaxid.ode(rhs, [4, 4], lambda t, x, u, p: x[1]), np.array([0.05, 0.06, 0.04])
    y, start = model(truth, (t, u)) + RNG.normal(0, 0.05, len(t)), truth * [1.1, 0.9, 1.1]
    solver, term = diffrax.Tsit5(scan_kind="lax"), diffrax.ODETerm(lambda t, x, a: rhs(t, x, *a))

    def residual(p, y):
        def step(x, u):
            memory = solver.init(term, 0.0, 1.0, x, (u, p))
            return solver.step(term, 0.0, 1.0, x, (u, p), memory, False)[0], x[1]

        return jax.lax.scan(step, jnp.full(2, 4.0), u)[1] - y

    optimistix = jax.jit(lambda y: by_optimistix(residual, start, y))
    contenders = {
        "jaxid": lambda: jaxid.fit(model, (t, u), y, start, progress=False).params,
        "Optimistix": lambda: np.asarray(optimistix(y)),
    }
    compare("Driven, 100,000 samples", contenders, (2,), 1e-5, rounds=3)


def gradient():
    """A network of n states, whose n² couplings and n biases are the parameters."""
    for n in (3, 10, 32):
        model = jaxid.ode(
            lambda t, x, u, p: jnp.tanh(p[0] @ x + p[1]) - 0.3 * x + jnp.sin(t), RNG.normal(size=n)
        )
        p = jax.device_put((RNG.normal(size=(n, n)) / np.sqrt(n), RNG.normal(size=n)))

        def cost(p, model=model):
            return jnp.sum(model(p, np.linspace(0, 10, 50)) ** 2)

        runs = {"cost": jax.jit(cost), "gradient": jax.jit(jax.value_and_grad(cost))}
        runs = {name: lambda f=f, p=p: jax.block_until_ready(f(p)) for name, f in runs.items()}
        first, times = once(runs["gradient"]), medians(runs, rounds=15, calls=10)
        ratio = times["gradient"] / times["cost"]
        print(
            f"Gradient, {n * n + n:>5} parameters: {1e6 * times['gradient']:6.0f} us, {ratio:.1f} "
            f"costs, target 8 {'met' if ratio <= 8 else 'MISSED'}; first call {first:.1f} s"
        )


if __name__ == "__main__":
    header()
    for name in sys.argv[1:] or ("small", "dense", "stiff", "driven", "batch", "gradient"):
        globals()[name]()
