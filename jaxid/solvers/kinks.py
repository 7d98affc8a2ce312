"""Minima that lie on a kink, as a change point's does when it falls on a sample.

There the gradient on each side points across, and no step that follows either one lowers the cost.
A blend of the local models of the sides has a subgradient for its gradient. The shortest
subgradient leads along the kink, and vanishes at a minimum.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base.linalg import product
from jaxid.solvers import loop
from jaxid.solvers.objective import Expansion, Objective
from jaxid.solvers.stopping import Gauge

_REACH = 3e-4  # of a probe, in standard errors
_MOST_PROBES = 100


def expand(objective: Objective, problem: loop.Problem, state: loop.State) -> Expansion:
    """The expansion at the trial, blended with those just ahead until they agree with its step."""

    def probe(carry: tuple[Expansion, Array, Array]) -> tuple[Expansion, Array, Array]:
        found, _, count = carry
        local = found.local
        outlook = loop.look(problem, state.trial, local, local.norms)
        step, decrease, inverse = outlook.full
        reach = _REACH * Gauge.at(state.trial, local, problem.context).deviation
        move = jnp.where(decrease > 0, reach * lax.rsqrt(decrease) * step / outlook.scale, 0)
        ahead = objective.expand(
            jnp.clip(state.trial + move, problem.low, problem.high), state.memo
        )

        # The shortest gradient between the two, in the metric of the local model.
        gap = (local.gradient - ahead.local.gradient) / outlook.scale
        share = -product(gap, step) / product(gap, product(inverse, gap))
        crossed = -product(gap, step) > 1e-3 * decrease + 3 * reach * jnp.sqrt(decrease)
        share = jnp.minimum(share, 1)
        blend = found._replace(local=local.scaled(1 - share).merge(ahead.local.scaled(share)))
        found = loop.either(count == 0, ahead, loop.either(crossed, blend, found))
        return found, crossed | (count == 0), count + 1

    shapes = jax.eval_shape(objective.expand, state.trial, state.memo)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    start = blank, jnp.ones((), bool), jnp.int32(0)
    return lax.while_loop(lambda c: c[1] & (c[2] < _MOST_PROBES), probe, start)[0]
