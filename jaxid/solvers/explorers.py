"""Methods that keep no local model: their interface, and the searches without derivatives.

An explorer works in *rounds*. The loop begins another from the best point for as long as the last
one lowered the cost, since a collapsed simplex or a stale memory can end a round too soon.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Terrain(NamedTuple):
    """What an explorer sees."""

    cost: Callable[[Array], Array]  # infinite where it is not defined
    low: Array
    high: Array
    log: Any
    clock: Array  # counts the steps of all rounds
    best: Array
    least: Array  # the cost at `best`

    def clip(self, point: Array) -> Array:
        return jnp.clip(point, self.low, self.high)

    def projected(self, point: Array) -> Array:
        """The cost at the nearest point within the bounds. On a bound it keeps its whole slope."""
        inside = (self.low <= point) & (point <= self.high)
        return self.cost(jnp.where(inside, point, self.clip(point)))

    @property
    def size(self) -> Array:
        """A length on which each parameter is likely to matter."""
        size = jnp.where(self.log | (self.best == 0), 1, jnp.abs(self.best))
        return jnp.minimum(size, self.high - self.low)

    def region(self, sizes: float) -> tuple[Array, Array]:
        """The bounds, or where there is none, this many sizes from the best point."""
        low, high = self.best - sizes * self.size, self.best + sizes * self.size
        return (
            jnp.where(jnp.isfinite(self.low), self.low, low),
            jnp.where(jnp.isfinite(self.high), self.high, high),
        )


class Move(NamedTuple):
    """One step's result."""

    notes: Any
    point: Array
    cost: Array
    done: Array
    sure: Any = False  # that another round would find nothing


@dataclasses.dataclass(frozen=True)
class Explorer:
    """A search with its own memory."""

    uses_gradient: ClassVar[bool] = False

    def begin(self, terrain: Terrain) -> Any:
        """The notes for a round that starts at the best point."""
        raise NotImplementedError

    def step(self, terrain: Terrain, notes: Any) -> Move:
        raise NotImplementedError


class _Cloud(NamedTuple):
    points: Array
    costs: Array
    size: Array

    @classmethod
    def of(cls, terrain: Terrain, points: Array) -> "_Cloud":
        return cls(points, lax.map(terrain.cost, points), terrain.size)

    def worst(self) -> tuple[Array, Array, Array, Array]:
        """A mask of the worst point, that point, the centroid of the rest and their worst cost."""
        mask = jnp.arange(len(self.costs)) == jnp.argmax(self.costs)
        centre = jnp.sum(self.points, axis=0, where=~mask[:, None]) / (len(mask) - 1)
        next_worst = jnp.max(self.costs, where=~mask, initial=-jnp.inf)
        return mask, self.points[jnp.argmax(self.costs)], centre, next_worst

    def replace(self, mask: Array, point: Array, cost: Array) -> "_Cloud":
        points = jnp.where(mask[:, None], point, self.points)
        return self._replace(points=points, costs=jnp.where(mask, cost, self.costs))

    def move(self) -> Move:
        best, least = self.points[jnp.argmin(self.costs)], jnp.min(self.costs)
        level = jnp.max(self.costs) - least <= 4 * jnp.finfo(least.dtype).eps * jnp.abs(least)
        return Move(self, best, least, level | _is_tiny(self.points - best, best, self.size))


@dataclasses.dataclass(frozen=True)
class Simplex(Explorer):
    """Nelder and Mead's simplex, with Gao and Han's coefficients for many dimensions."""

    def begin(self, terrain: Terrain) -> _Cloud:
        edge = 0.1 * terrain.size
        edges = jnp.diag(jnp.where(terrain.best + edge > terrain.high, -edge, edge))
        return _Cloud.of(terrain, terrain.best + jnp.pad(edges, ((1, 0), (0, 0))))

    def step(self, terrain: Terrain, notes: _Cloud) -> Move:
        count = max(len(terrain.best), 2)
        mask, worst, centre, next_worst = notes.worst()
        reflected = terrain.clip(2 * centre - worst)
        first, highest = terrain.cost(reflected), jnp.max(notes.costs)
        contraction = (0.75 - 0.5 / count) * jnp.where(first < highest, 1, -1).astype(first.dtype)
        factor = jnp.where(first < jnp.min(notes.costs), 1 + 2 / count, contraction)
        other = terrain.clip(centre + factor * (centre - worst))
        plain = (first >= jnp.min(notes.costs)) & (first < next_worst)
        second = lax.cond(plain, lambda _: first, terrain.cost, other)
        point, cost = jnp.where(second < first, other, reflected), jnp.minimum(first, second)

        def shrink() -> _Cloud:
            best = notes.move().point
            points = best + (1 - 1 / count) * (notes.points - best)
            return notes._replace(points=points, costs=lax.map(terrain.cost, points))

        failed = (first >= next_worst) & ~(second < jnp.minimum(first, highest))
        return lax.cond(failed, shrink, lambda: notes.replace(mask, point, cost)).move()


@dataclasses.dataclass(frozen=True)
class Complex(Explorer):
    """Box's complex. A point that is forbidden, or still the worst, retreats toward the rest."""

    seed: int = 0

    def begin(self, terrain: Terrain) -> _Cloud:
        count, (low, high) = len(terrain.best), terrain.region(1)
        key = jax.random.fold_in(jax.random.key(self.seed), terrain.clock)
        points = jax.random.uniform(key, (2 * count + 1, count), low.dtype, low, high)
        points = lax.map(lambda p: _retreat(terrain, p, terrain.best, jnp.inf)[0], points)
        return _Cloud.of(terrain, jnp.concatenate([terrain.best[None], points]))

    def step(self, terrain: Terrain, notes: _Cloud) -> Move:
        mask, worst, centre, next_worst = notes.worst()
        reflected = terrain.clip(centre + 1.3 * (centre - worst))
        return notes.replace(mask, *_retreat(terrain, reflected, centre, next_worst)).move()


def _retreat(terrain: Terrain, point: Array, goal: Array, limit: Any) -> tuple[Array, Array]:
    """Halve the way to `goal`, and later to the best point, until the cost is under `limit`."""

    def halve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point, _, count = carry
        point = jnp.where(count > 0, (point + jnp.where(count < 4, goal, terrain.best)) / 2, point)
        return point, terrain.cost(point), count + 1

    start = point, jnp.full_like(terrain.least, jnp.inf), jnp.int32(0)
    return lax.while_loop(lambda c: ~(c[1] < limit) & (c[2] < 60), halve, start)[:2]


@dataclasses.dataclass(frozen=True)
class Random(Explorer):
    """Adaptive random search. Each step draws on all scales, and along the recent progress."""

    seed: int = 0
    _DRAWS = 32
    _PATIENCE = 60  # steps without progress that end a round

    def begin(self, terrain: Terrain) -> tuple[Array, Array, Array]:
        low, high = terrain.region(1)
        return high - low, jnp.zeros_like(low), jnp.int32(0)

    def step(self, terrain: Terrain, notes: tuple[Array, Array, Array]) -> Move:
        span, drift, idle = notes
        key = jax.random.fold_in(jax.random.key(self.seed), terrain.clock)
        draws = jax.random.normal(key, (self._DRAWS, len(span) + 1), span.dtype)
        finest = jnp.finfo(span.dtype).eps ** 0.6
        ladder = jnp.concatenate([jnp.zeros(8), jnp.linspace(0, 1, self._DRAWS - 8)])
        scales = (finest**ladder).astype(span.dtype)[:, None]
        points = terrain.clip(terrain.best + scales * span * draws[:, 1:] + drift * draws[:, :1])
        costs = lax.map(terrain.cost, points)
        point, cost = points[jnp.argmin(costs)], jnp.min(costs)
        better = cost < terrain.least
        drift = 0.8 * drift + jnp.where(better, point - terrain.best, 0)
        idle = jnp.where(better, 0, idle + 1)
        return Move((span, drift, idle), point, cost, idle >= self._PATIENCE)


@dataclasses.dataclass(frozen=True)
class Grid(Explorer):
    """A grid over the bounds, and then ever finer ones around the best point."""

    points: int | None = None  # along each axis of the first grid

    def begin(self, terrain: Terrain) -> tuple[Array, ...]:
        count = len(terrain.best)
        points = self.points or max(int(30_000 ** (1 / count)), 3)
        if min(points, 30_000) ** count > 10**8:
            raise ValueError(f"A grid of {points} points along each of {count} axes is too large.")
        return *terrain.region(3), terrain.size, jnp.int32(points)

    def step(self, terrain: Terrain, notes: tuple[Array, ...]) -> Move:
        low, high, size, points = notes
        count, spacing = len(low), (high - low) / (points - 1).astype(low.dtype)
        places = jnp.stack([points**i for i in range(count)])

        def visit(i: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            point = terrain.clip(low + (i // places % points).astype(low.dtype) * spacing)
            cost = terrain.cost(point)
            return jnp.where(cost < found[1], point, found[0]), jnp.fmin(cost, found[1])

        best, least = lax.fori_loop(0, points**count, visit, (terrain.best, terrain.least))
        later = 2 * max(min(int(1000 ** (1 / count)) // 2, 15), 1) + 1
        on_edge = (jnp.minimum(best - low, high - best) < spacing / 2) & (least < terrain.least)
        reach = jnp.where(jnp.any(on_edge), 0.75, 0.25) * (high - low)
        reach = jnp.minimum(reach, later * spacing)
        notes = best - reach, best + reach, size, jnp.int32(later)
        return Move(notes, best, least, _is_tiny(reach, best, size))


def _is_tiny(spread: Array, point: Array, size: Array) -> Array:
    share = jnp.finfo(point.dtype).eps ** 0.65
    return jnp.all(jnp.abs(spread) <= share * jnp.maximum(jnp.abs(point), 1e-3 * size))
