"""Pose graphs and bundle adjustment, beside SciPy's least_squares and Ceres.

    python -m bench.sparse [--problems intel manhattan ladybug] [--peers scipy ceres] [--cap 60]

Each row times both solvers to the same cost. SciPy gets the better of two settings of its inner
solver, and runs once with each, until an iteration ends past `--cap` seconds. That is CPU time, so
give it one BLAS thread. Ceres needs `pip install pyceres`. Its time less that of its Python
callbacks is a lower bound for Ceres with compiled residuals.
"""

import argparse
import importlib.util
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse

import jaxid
from bench.timing import header, medians, once, row
from tests import graphs

DATA = Path(__file__).parents[2] / "shared" / "data"
COOKBOOK = 2 * 1.3409e4  # the RSS at which SciPy's cookbook stops on Ladybug
LSMR = ({}, {"atol": 1e-10, "btol": 1e-10, "regularize": False})


class Case(NamedTuple):
    """A problem whose blocks each use one row of each of two arrays, which may be one array."""

    fit: object  # jaxid's call
    block: object  # (a, b, data, array module) to whitened residuals
    arrays: list
    indices: list
    data: np.ndarray
    anchored: bool  # whether the first row is fixed


def case(name):
    if name == "ladybug":
        problem = cameras, points, i, j, pixels = graphs.ladybug(DATA)
        return Case(
            lambda **options: graphs.fit_bundle(*problem, **options),
            lambda a, b, pixel, xp: graphs.project(a, b, xp) - pixel,
            *([cameras, points], [i, j], pixels, False),
        )
    problem = poses, i, j, z, sigma = graphs.pose_graph(DATA, name)
    return Case(
        lambda **options: graphs.fit_pose_graph(*problem, **options),
        lambda a, b, data, xp: graphs.edge(a, b, data, xp) / data[3:],
        *([poses], [i, j], np.hstack([z, sigma]), True),
    )


def columns(case):
    """The start as one vector, and the places in it of each block's two variables."""
    ends = np.cumsum([array.size for array in case.arrays])
    places = [
        np.arange(e - a.size, e).reshape(a.shape) for a, e in zip(case.arrays, ends, strict=True)
    ]
    start = np.concatenate([array.ravel() for array in case.arrays])
    return start, places[0][case.indices[0]], places[-1][case.indices[1]]


def scipy_history(case, goal, cap, inner):
    """The CPU time and the RSS after each of SciPy's iterations."""
    start, first, second = columns(case)
    held = 3 * case.anchored
    first, second, data = (np.ascontiguousarray(a.T) for a in (first, second, case.data))

    def residuals(free):
        values = np.concatenate([start[:held], free])
        return case.block(values[first], values[second], data, np).ravel()

    count, used = len(residuals(start[held:])), np.concatenate([first, second])
    rows, places = np.broadcast_arrays(np.arange(count).reshape(-1, 1, used.shape[1]), used)
    pattern = scipy.sparse.csr_array((np.ones(rows.size), (rows.ravel(), places.ravel())))
    history, began = [], time.process_time()

    def note(intermediate_result):
        history.append((time.process_time() - began, 2 * intermediate_result.cost))
        if history[-1][1] <= goal or history[-1][0] > cap:
            raise StopIteration

    scipy.optimize.least_squares(
        residuals,
        start[held:],
        jac_sparsity=pattern[:, held:],
        x_scale="jac",
        ftol=1e-15,
        tr_options=inner,
        callback=note,
    )
    return history


def ceres_summary(case):
    """Solve with Ceres, which calls back into Python for each block."""
    import pyceres

    rows, (i, j) = [list(array.copy()) for array in case.arrays], case.indices
    sizes = [case.arrays[0].shape[1], case.arrays[-1].shape[1]]
    count = len(case.block(rows[0][0], rows[-1][0], case.data[0], np))

    @jax.jit
    def evaluate(numbers):
        arguments = *jnp.split(numbers, np.cumsum(sizes)), jnp
        parts = case.block(*arguments), *jax.jacfwd(case.block, (0, 1))(*arguments)
        return jnp.concatenate([part.ravel() for part in parts])

    class Block(pyceres.CostFunction):
        def __init__(self, data):
            super().__init__()
            self.data = data
            self.set_num_residuals(count)
            self.set_parameter_block_sizes(sizes)

        def Evaluate(self, parameters, residuals, jacobians):
            found = np.asarray(evaluate(np.concatenate([*parameters, self.data])))
            residuals[:], edge = found[:count], count * (1 + sizes[0])
            for jacobian, part in zip(
                jacobians or (), (found[count:edge], found[edge:]), strict=False
            ):
                if jacobian is not None:
                    jacobian[:] = part
            return True

    problem = pyceres.Problem()
    for a, b, data in zip(i, j, case.data, strict=True):
        problem.add_residual_block(Block(data), None, [rows[0][a], rows[-1][b]])
    if case.anchored:
        problem.set_parameter_block_constant(rows[0][0])
    options, summary, kinds = (
        pyceres.SolverOptions(),
        pyceres.SolverSummary(),
        pyceres.LinearSolverType,
    )
    options.linear_solver_type = (
        kinds.SPARSE_NORMAL_CHOLESKY if case.anchored else kinds.DENSE_SCHUR
    )
    options.num_threads, options.max_num_iterations = 1, 200  # Python's lock allows no more threads
    options.logging_type = pyceres.LoggingType.SILENT
    with jax.enable_x64(True):
        pyceres.solve(options, problem, summary)
    return summary


def until(problem, goal, rounds):
    """The seconds that jaxid takes to reach an RSS."""
    return medians({"": lambda: problem.fit(progress=lambda now: now.rss <= goal)}, rounds)[""]


def compare(name, peers, cap):
    problem, rounds = case(name), 1 if name == "ladybug" else 9
    first = once(problem.fit)
    fit, ours = problem.fit(), medians({"jaxid": problem.fit}, rounds)["jaxid"]
    print(f"{name}: RSS {fit.rss:.3f} in {fit.iterations} iterations; first call {first:.2f} s")
    goals = {"the minimum, to 7 digits": (fit.rss * (1 + 1e-7), ours)}
    early = {"within 0.01 %": fit.rss * 1.0001}
    if name == "ladybug":
        early = {"the cookbook's cost": COOKBOOK}
    for label, goal in early.items():
        goals[label] = goal, until(problem, goal, rounds)
    if "scipy" in peers:
        runs = [scipy_history(problem, fit.rss * (1 + 1e-7), cap, inner) for inner in LSMR]
        history = sorted(point for run in runs for point in run)
        for label, (goal, seconds) in goals.items():
            theirs, rss = next(
                (point for point in history if point[1] <= goal),
                (cap, min(rss for _, rss in history)),
            )
            row(f"  {label}", seconds, "SciPy", theirs, 10)
            if rss > goal:
                print(f"    SciPy had reached only RSS {rss:.6f}, so the ratio is a lower bound")
    if "ceres" in peers and importlib.util.find_spec("pyceres"):
        summary = ceres_summary(problem)
        python = (
            summary.residual_evaluation_time_in_seconds
            + summary.jacobian_evaluation_time_in_seconds
        )
        same = until(problem, 2 * summary.final_cost * (1 + 1e-7), rounds)
        row("  to its cost", same, "pyceres", summary.total_time_in_seconds)
        row("  to its cost", same, "less evaluation", summary.total_time_in_seconds - python)
        steps = summary.num_successful_steps + summary.num_unsuccessful_steps
        print(f"  Ceres reached RSS {2 * summary.final_cost:.3f} in {steps} iterations")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--problems", nargs="+", default=["intel", "manhattan", "ladybug"])
    parser.add_argument("--peers", nargs="*", default=["scipy", "ceres"])
    parser.add_argument("--cap", type=float, default=60)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Interrupted", jaxid.FitWarning)
    header()
    for name in arguments.problems:
        compare(name, arguments.peers, arguments.cap)
