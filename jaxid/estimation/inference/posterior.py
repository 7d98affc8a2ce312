"""Posterior draws by BlackJAX's No-U-Turn sampler, and the estimates that follow from them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.options import read_count, read_level
from jaxid.base.parameters import Layout
from jaxid.base.xla import FLOAT64
from jaxid.display.report import Report, Shown
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.kernel import Plan
from jaxid.estimation.task import Task
from jaxid.solvers.pure import minimize
from jaxid.solvers.quadratic import Normal
from jaxid.solvers.status import warn
from jaxid.uncertainty import covariance

_MOST_RHAT = 1.05


@dataclasses.dataclass(frozen=True, repr=False)
class Posterior(Shown):
    """Draws from the posterior, with diagnostics by name."""

    _layout: Layout
    _values: np.ndarray  # a row for each draw
    rhat: dict[str, float]  # near 1 if the chains agree
    ess: dict[str, float]  # the effective number of draws
    divergences: int

    @property
    def draws(self) -> Any:
        """The draws of all chains, in the shape of `p0` with a leading axis."""
        return self._layout.build(self._values)

    @property
    def mean(self) -> Any:
        """The estimate of least quadratic risk."""
        return self._layout.build(self._values.mean(axis=0))

    @property
    def std(self) -> Any:
        return self._layout.build(self._values.std(axis=0, ddof=1))

    @property
    def converged(self) -> bool:
        """Whether the chains agree, and almost no trajectory diverged."""
        agree = all(value < _MOST_RHAT for value in self.rhat.values())
        return agree and self.divergences <= 0.01 * len(self._values)

    def interval(self, level: float = 0.95) -> dict[str, tuple[float, float]]:
        """For each name, the central credible interval."""
        level = read_level(level)
        ends = np.quantile(self._free, [(1 - level) / 2, (1 + level) / 2], axis=0)
        return dict(zip(self._layout.names, zip(*ends.tolist(), strict=True), strict=True))

    def minimum_risk(self, cost: Callable[[Any, Any], Any]) -> Any:
        """The estimate that minimises `cost(estimate, truth)`, averaged over the draws."""

        def risk(estimate: Any, values: Array) -> Array:
            return jnp.mean(jax.vmap(lambda row: cost(estimate, self._layout.build(row)))(values))

        fixed = self._layout.fixed
        return minimize(risk, self.mean, self._values, fixed=fixed, method="nelder_mead").params

    def plot(self) -> Any:
        """Draw each parameter's distribution and each pair's. Returns the figure."""
        from jaxid.display import uncertainty_plots

        return uncertainty_plots.plot_draws(self._layout.names, self._free)

    @property
    def _free(self) -> np.ndarray:
        return self._values[:, self._layout.free]

    def _report(self) -> Report:
        table = [["parameter", "mean", "deviation", "2.5 %", "97.5 %", "R-hat", "ESS", ""]]
        for (name, ends), column in zip(self.interval().items(), self._free.T, strict=True):
            numbers = [f"{number:.5g}" for number in (column.mean(), column.std(ddof=1), *ends)]
            table.append([name, *numbers, f"{self.rhat[name]:.3f}", f"{self.ess[name]:.0f}", ""])
        verdict = "The chains agree." if self.converged else "The chains have not converged."
        counts = f"{len(self._values):,} draws, {self.divergences} divergent."
        return Report(f"{counts} {verdict}", table, [], [])


def sample(task: Task, found: Estimates, draws: int, chains: int, seed: int) -> Posterior:
    """Draw from the posterior of one problem, in coordinates that its covariance whitens."""
    import blackjax

    if not task.criterion.is_likelihood:
        raise ValueError(f"A posterior needs a likelihood, which {task.criterion.label} is not.")
    draws, chains = read_count(draws, "draws", 4), read_count(chains, "chains", 2)
    space, free = task.layout.space, found.values[task.layout.free]
    slope = np.where(space.log, free, 1)
    cov = covariance.rescaled(found.cov, found.level(task.absolute)) / np.outer(slope, slope)
    root = np.linalg.cholesky(np.where(np.isinf(cov), 1, cov) * (1 + 1e-12 * np.eye(len(cov))))
    with xla.precision():
        centre, low, high = (
            space.to_point(jnp.asarray(a, float)) for a in (free, task.low, task.high)
        )
        density = _log_density(task.continued(found.values), centre)

        def located(white: Array) -> Array:
            return _mirrored(centre + root @ white, low, high)

        def chain(key: Array) -> tuple[Array, Array]:
            first, warm, later = jax.random.split(key, 3)
            warmup = blackjax.window_adaptation(
                blackjax.nuts, lambda white: density(located(white))
            )
            (state, settings), _ = warmup.run(warm, jax.random.normal(first, centre.shape), 500)
            nuts = blackjax.nuts(lambda white: density(located(white)), **settings)

            def step(state: Any, key: Array) -> tuple[Any, tuple[Array, Array]]:
                state, info = nuts.step(key, state)
                return state, (space.from_point(located(state.position)), info.is_divergent)

            return jax.lax.scan(step, state, jax.random.split(later, draws))[1]

        @jax.jit
        def run(key: Array) -> tuple[Array, ...]:
            drawn, divergent = jax.lax.map(chain, jax.random.split(key, chains))
            halves = drawn[:, : draws // 2 * 2].reshape(2 * chains, draws // 2, -1)
            rhat = blackjax.diagnostics.potential_scale_reduction(halves)
            return drawn, divergent, rhat, blackjax.diagnostics.effective_sample_size(drawn)

        drawn, divergent, rhat, ess = map(np.asarray, run(jax.random.key(seed)))
    values = np.tile(found.values.astype(float), (chains * draws, 1))
    values[:, task.layout.free] = drawn.reshape(chains * draws, -1)
    rhats, sizes = (
        dict(zip(task.layout.names, a.ravel().tolist(), strict=True)) for a in (rhat, ess)
    )
    posterior = Posterior(task.layout, values, rhats, sizes, int(divergent.sum()))
    if not posterior.converged:
        advice = "Take more draws, or give a prior to what the data do not determine."
        warn(f"{posterior._report().headline} {advice}")
    return posterior


def _log_density(task: Task, centre: Array) -> Callable[[Array], Array]:
    """That of a point. An unknown noise level has Jeffreys's prior, and is integrated out."""
    plan, shared = Plan.of(task, Normal, FLOAT64)
    member = jax.tree.map(jnp.asarray, task.arrays(FLOAT64)[0])
    setup = plan.set_up(member)
    data = dataclasses.replace(plan, penalty=None).objective(shared, member, setup)
    memo = plan.criterion.blank(Normal.blank(centre), plan.shape)
    # A prior is a density of the values. A parameter without one is flat on its own scale.
    stretched = np.array(task.layout.space.log) & bool(task.prior)
    if task.prior and task.prior.density is None:
        stretched &= task.prior.root.any(axis=0)[task.layout.free]

    def density(point: Array) -> Array:
        cost = data.cost(point, memo)
        if plan.criterion.in_data_units and not plan.criterion.absolute:
            cost = setup.survey.count * jnp.log(cost)
        if plan.penalty:
            cost += plan.penalty.rows(shared.prior, member.values, point)[2]
        return jnp.sum(point, where=stretched) - cost / 2

    return density


def _mirrored(point: Array, low: Array, high: Array) -> Array:
    """`point` reflected into the bounds. Unlike a wall, a mirror stops no trajectory."""
    boxed = jnp.isfinite(high - low)
    base, width = jnp.where(boxed, low, 0), jnp.where(boxed, high - low, 1)
    point = jnp.where(boxed, base + (point - base) % (2 * width), point)
    return jnp.where(point < low, 2 * low - point, jnp.where(point > high, 2 * high - point, point))
