"""Time `identifiability` on 17 published models, and check designed inputs by Monte Carlo.

Run `python -m bench.structure`, optionally with `models` or `inputs`.
"""

import sys
import time

import numpy as np

import jaxid
from bench import timing
from tests.known_structures import CASES

RUNS = 2000


def models():
    print(f"{'model':<18}{'first call':>11}  decided  wrong")
    for name, case in CASES.items():
        began = time.perf_counter()
        verdict = jaxid.identifiability(*case.problem()).verdict
        seconds = time.perf_counter() - began
        pairs = [(verdict[parameter], word) for parameter, word in case.expected.items()]
        decided = sum(found == word for found, word in pairs)
        left = sum(found == "at_least_local" and word != "nonidentifiable" for found, word in pairs)
        wrong = len(pairs) - decided - left
        print(f"{name:<18}{seconds:9.2f} s  {decided:2} of {len(pairs):2}  {wrong:4}", flush=True)


def random_binary(random, samples, bounds):
    """Its mean time between switches lies between 2 samples and half the experiment."""
    dwell = np.exp(random.uniform(np.log(2), np.log(samples / 2)))
    return np.take(bounds, (np.cumsum(random.random(samples) < 1 / dwell) + random.integers(2)) % 2)


def study(name, model, p, bounds, sigma=0.02):
    t, random = np.arange(200.0), np.random.default_rng(1)
    first = timing.once(lambda: jaxid.design_input(model, p, t, bounds, sigma=sigma))
    began = time.perf_counter()
    design = jaxid.design_input(model, p, t, bounds, sigma=sigma)
    print(f"{name}: first call {first:.2f} s, then {time.perf_counter() - began:.2f} s")

    def information(u):
        return np.linalg.det(jaxid.fisher(model, p, (t, u), sigma)) ** (1 / len(p))

    rivals = [information(random_binary(random, len(t), bounds)) for _ in range(100)]
    ratios = information(design.u) / np.array([max(rivals), np.median(rivals)])
    print("  D-efficiency against the best of 100: {:.2f}, the median: {:.2f}".format(*ratios))
    y = design.response + sigma * random.normal(size=(RUNS, len(t)))
    fits = jaxid.fit_batch(model, (t, design.u), y, p, sigma=sigma)
    print(f"  {fits.success.sum()} of {RUNS} fits converged")
    for parameter, estimates in fits.params.items():
        predicted = design.stderr[parameter]
        print(f"  {parameter:<6} predicted {predicted:.3e}, found / predicted", end=" ")
        print(f"{estimates.std() / predicted:.3f}")


def inputs():
    study("P1D", jaxid.process_model("P1D"), {"Kp": 2.0, "Tp1": 10.0, "Td": 3.4}, (-1.0, 1.0))
    tank = jaxid.ode(
        lambda t, level, u, p: p["b"] * u - p["k"] * jaxid.safe_sqrt(level), lambda p: p["level"]
    )
    study("tank", tank, {"b": 0.2, "k": 0.25, "level": 1.0}, (0.2, 2.0))


if __name__ == "__main__":
    timing.header()
    for part in sys.argv[1:] or ("models", "inputs"):
        {"models": models, "inputs": inputs}[part]()
