"""How often `procest` finds the minimum where the input is poor or the record short.

python -m bench.poor_inputs [plants]
"""

import sys
import time
import warnings

import numpy as np
from scipy.signal import lfilter

import jaxid

MODELS = ("P1D", "P2D", "P2DU", "P2DZ", "P1DI", "P2D, two inputs", "P2D")
EARLIER = 100  # samples that are simulated before a record that does not begin at rest

# Inputs by name, from a generator and the times. The first four follow a known level of 0.
INPUTS = {
    "step": lambda rng, t: 1.0 * (t >= rng.integers(len(t) // 10)),
    "sine": lambda rng, t: 1 + np.sin(rng.uniform(15, 40) * t / len(t)),
    "pulse": lambda rng, t: jaxid.steps(len(t), [0, 1, 0], at=[len(t) // 10, len(t) // 4]),
    "chirp": lambda rng, t: jaxid.chirp(len(t), (0.005, 0.2)),
    "square": lambda rng, t: np.sign(np.sin(rng.uniform(15, 40) * (t + 0.5) / len(t))),
    "sines": lambda rng, t: jaxid.multisine(len(t), (0, 0.3), lines=6, seed=rng),
    "prbs": lambda rng, t: jaxid.prbs(len(t), hold=rng.integers(2, 25), seed=rng),
    "stairs": lambda rng, t: jaxid.steps(len(t), rng.normal(size=7)),
    "smooth": lambda rng, t: lfilter([0.02], np.poly([0.95, 0.9]), rng.normal(size=len(t))),
}


def channel(rng, name, samples):
    """The parameters of one channel, whose slowest lag is 1 to 15 % of the record."""
    slow = samples * np.exp(rng.uniform(np.log(0.01), np.log(0.15)))
    fast = slow / rng.uniform(2, 8)
    p = {"Kp": rng.choice([-1, 1]) * rng.uniform(0.5, 5)}
    p |= {"Tw": slow / 2, "Zeta": rng.uniform(0.1, 0.9)} if "U" in name else {"Tp1": slow}
    p |= {"Tp2": fast} if "2" in name and "U" not in name else {}
    p |= {"Tz": rng.choice([-2 * fast, 2.5 * slow])} if "Z" in name else {}
    return p | {"Td": rng.uniform(0, 1.2) * slow * rng.choice([0.1, 1])}


def case(seed):
    """The model's name, its true parameters, and its record."""
    rng, kinds = np.random.default_rng(seed), [*INPUTS]
    name, *two = MODELS[seed % len(MODELS)].split(", ")
    chosen = [kinds[seed % len(kinds)], *[rng.choice(kinds[-3:]) for _ in two]]
    samples, earlier = rng.integers(200, 1000), EARLIER * (chosen[0] in kinds[4:])
    u = np.transpose([INPUTS[kind](rng, np.arange(earlier + samples)) for kind in chosen])
    truth = [channel(rng, name, samples) for _ in chosen]
    plants = map(jaxid.process_model(name).system, truth)
    parts = [plant.simulate(column, dt=1) for plant, column in zip(plants, u.T, strict=True)]
    noise = min(map(np.std, parts)) * 10 ** (-rng.uniform(20, 45) / 20)
    y = 20 + sum(parts) + noise * rng.normal(size=len(u))
    data = jaxid.Data(y[earlier:], u[earlier:], u0=None if earlier else 0)
    return name, {"G": truth} if two else truth[0], data


def main(plants=500):
    warnings.simplefilter("ignore", jaxid.FitWarning)
    rows = []
    for seed in range(plants):
        name, truth, data = case(seed)
        began = time.process_time()
        found = jaxid.procest(data, name)
        spent = time.process_time() - began
        ideal = jaxid.procest(data, name, p0=truth, starts=1)
        rows.append((len(data) * ((found.noise / ideal.noise) ** 2 - 1) < 6, found.success, spent))
        if not all(rows[-1]):
            print(f"seed {seed}, {name}: {found.status.name}, {found.noise / ideal.noise:.3f}")
    near, converged, times = np.transpose(rows)
    print(f"at minimum {near.mean():.1%}, converged {converged.mean():.1%}")
    print(f"median CPU time {1e3 * np.median(times):.0f} ms")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
