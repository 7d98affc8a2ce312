"""Optax's optimisers as explorers, projected onto the bounds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxid.solvers.explorers import Explorer, Move, Terrain
from jaxid.solvers.objective import is_uneven, stiffness

_PATIENCE = 300  # steps without progress that end a round
_ROUND = 1000  # steps of L-BFGS, after which its scaling is found anew


@dataclasses.dataclass(frozen=True)
class Transformation(Explorer):
    """Any gradient transformation."""

    optimiser: Any

    uses_gradient = True

    def begin(self, terrain: Terrain) -> tuple[Any, ...]:
        return terrain.best, self.optimiser.init(terrain.best), jnp.int32(0)

    def step(self, terrain: Terrain, notes: tuple[Any, ...]) -> Move:
        point, memory, idle = notes
        cost, slope = jax.value_and_grad(terrain.projected)(point)
        _, update, memory = _update(self.optimiser, terrain, point, memory, cost, slope)
        idle = jnp.where(cost < terrain.least, 0, idle + 1)
        done = ~jnp.all(jnp.isfinite(update)) | (idle >= _PATIENCE)
        return Move((terrain.clip(point + update), memory, idle), point, cost, done)


@dataclasses.dataclass(frozen=True)
class LimitedMemory(Explorer):
    """L-BFGS. Where the parameters' effects differ widely, it works in units that even them out."""

    uses_gradient = True

    def begin(self, terrain: Terrain) -> tuple[Any, ...]:
        import optax

        sizes = stiffness(terrain.cost, terrain.best)
        powers = jnp.where(is_uneven(sizes) & (sizes > 0), jnp.round(-jnp.log2(sizes) / 2), 0)
        unit = jnp.ldexp(jnp.ones_like(sizes), powers.astype(jnp.int32))  # which rounds nothing
        return terrain.best / unit, optax.lbfgs().init(terrain.best), unit

    def step(self, terrain: Terrain, notes: tuple[Any, ...]) -> Move:
        import optax

        point, memory, unit = notes
        scaled = terrain._replace(
            cost=lambda point: terrain.cost(point * unit),
            low=terrain.low / unit,
            high=terrain.high / unit,
        )
        cost, slope = optax.value_and_grad_from_state(scaled.projected)(point, state=memory)
        slope, update, memory = _update(optax.lbfgs(), scaled, point, memory, cost, slope)
        ahead = scaled.clip(point + update)

        # The line search's value and gradient hold only where no bound has cut its step.
        cut, after = jnp.any(ahead != point + update), optax.tree.get(memory, "value")
        memory = optax.tree.set(memory, value=jnp.where(cut, jnp.inf, after))
        whole = ~cut & (optax.tree.get(memory, "learning_rate") == 1)
        sure = whole & (jnp.abs(slope @ update) <= jnp.finfo(cost.dtype).eps * jnp.abs(cost))
        lost = ~jnp.all(jnp.isfinite(update)) | ~(after < terrain.least)
        done = sure | lost | (memory[0].count >= _ROUND)
        return Move((ahead, memory, unit), ahead * unit, after, done, sure)


def _update(
    optimiser: Any, terrain: Terrain, point: Array, memory: Any, cost: Array, slope: Array
) -> tuple[Array, Array, Any]:
    """The slope less what presses on a bound, the optimiser's update, and its new memory."""
    import optax

    pressed = jnp.where(slope > 0, point <= terrain.low, point >= terrain.high)
    slope = jnp.where(pressed, 0, slope)
    update, changed = optax.with_extra_args_support(optimiser).update(
        slope, memory, point, value=cost, grad=slope, value_fn=terrain.projected
    )
    return slope, update, jax.tree.map(lambda new, old: jnp.astype(new, old.dtype), changed, memory)
