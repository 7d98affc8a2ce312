"""Curvatures other than Gauss-Newton's. Each makes the local model at a trial point."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxid.base.linalg import diagonal, product, regress_gram
from jaxid.solvers.objective import Expansion, Objective, positive_diagonal
from jaxid.solvers.quadratic import Normal, Solve

if TYPE_CHECKING:
    from jaxid.solvers.loop import State


@dataclasses.dataclass(frozen=True)
class Hessian:
    """The Hessian, mended to be positive definite after scaling it to a unit diagonal."""

    mend: str  # "spectrum", "shift" or "gershgorin"
    differenced: bool = False

    blank = Normal.blank

    def __call__(self, objective: Objective, state: "State") -> Expansion:
        point = state.trial
        found = objective.slope(point, state.memo)
        if self.differenced:
            matrix = _differences(objective, point, found.memo, state)
        else:
            matrix = objective.hessian(point, found.memo)
        sizes = positive_diagonal(diagonal(matrix), found.local.gradient, point)
        unit = jnp.where(sizes > 0, lax.rsqrt(sizes), 0)
        mended = self._mended(matrix * unit * unit[:, None] + jnp.diag(diagonal(matrix) == 0))
        root = jnp.sqrt(sizes)
        return found._replace(local=Normal.like(found.local, mended * root * root[:, None]))

    def _mended(self, matrix: Array) -> Array:
        least = float(jnp.finfo(matrix.dtype).eps) ** 0.75
        if self.mend == "spectrum":
            values, axes = jnp.linalg.eigh(matrix)
            return (axes * jnp.maximum(jnp.abs(values), least)) @ axes.T
        if self.mend == "shift":
            lowest = jnp.linalg.eigvalsh(matrix)[0]
        else:
            own = diagonal(matrix)
            lowest = jnp.min(own + jnp.abs(own) - jnp.sum(jnp.abs(matrix), axis=1))
        return matrix + jnp.maximum(0, least - lowest) * jnp.eye(len(matrix), dtype=matrix.dtype)


class Secant(NamedTuple):
    """A quasi-Newton model. It keeps its inverse too, so that a free step takes n² operations."""

    square: Array
    inverse: Array
    gradient: Array
    squares: Array

    @classmethod
    def blank(cls, point: Array) -> "Secant":
        square = jnp.zeros((len(point),) * 2, point.dtype)
        return cls(square, square, jnp.zeros_like(point), jnp.zeros((), point.dtype))

    @property
    def norms(self) -> Array:
        return jnp.sqrt(diagonal(self.square))

    def curvature(self, first: Array, second: Array) -> Array:
        return product(first, product(self.square, second))

    def solve(self, scale: Array, free: Array) -> Solve:
        """The undamped step, without the inverse."""

        def whole() -> tuple[Array, Array]:
            move = -product(self.inverse, self.gradient)
            return scale * move, jnp.abs(product(move, self.gradient))

        def partial() -> tuple[Array, Array]:
            return Normal.like(self, self.square).solve(scale, free)[:2]

        step, decrease = lax.cond(jnp.all(free), whole, partial)
        return Solve(step, decrease, self.inverse)


@dataclasses.dataclass(frozen=True)
class BFGS:
    """The BFGS update, with Powell's damping to keep it positive definite.

    It starts from the objective's own curvature, so that it does not depend on any unit.
    """

    blank = Secant.blank

    def __call__(self, objective: Objective, state: "State") -> Expansion:
        found, move = objective.slope(state.trial, state.memo), state.trial - state.point
        gradient = found.local.gradient

        def first() -> tuple[Array, Array]:
            own = found if objective.has_residuals else objective.expand(state.trial, state.memo)
            ridge = 1e4 * jnp.finfo(move.dtype).eps * diagonal(own.local.square)
            square = own.local.square + jnp.diag(ridge)
            return square, regress_gram(jnp.pad(square, (0, 1)), ridge > 0, 0.0)[2]

        def updated() -> tuple[Array, Array]:
            own = diagonal(state.local.square)  # a parameter may have had no effect so far
            late = jnp.where(own == 0, positive_diagonal(own, gradient, state.trial), 0)
            eye = jnp.eye(len(move), dtype=move.dtype)
            square = state.local.square + eye * late
            inverse = state.local.inverse + eye * jnp.where(late > 0, 1 / late, 0)
            change, expected = gradient - state.local.gradient, product(square, move)
            old, new = product(move, expected), product(move, change)
            share = jnp.where(new < 0.2 * old, 0.8 * old / (old - new), 1)
            change = share * change + (1 - share) * expected
            rho, gamma = (jnp.where(old > 0, 1 / a, 0) for a in (product(move, change), old))
            image = product(inverse, change)
            arm = rho * ((1 + rho * product(change, image)) / 2 * move - image)
            arm, change, expected = lax.optimization_barrier((arm, change, expected))
            return (
                square + jnp.outer(change, rho * change) - jnp.outer(expected, gamma * expected),
                inverse + jnp.outer(arm, move) + jnp.outer(move, arm),
            )

        square, inverse = lax.cond(state.iterations < 0, first, updated)
        return found._replace(local=Secant(square, inverse, gradient, found.local.squares))


def _differences(objective: Objective, point: Array, memo: Any, state: "State") -> Array:
    """Central differences of the gradient, symmetrised."""
    felt = jnp.where(state.scale > 0, jnp.sqrt(state.local.squares) / state.scale, 0)
    size = jnp.maximum(jnp.abs(point), 1e-3 * felt)
    lengths = jnp.finfo(point.dtype).eps ** (1 / 3) * jnp.where(size > 0, size, 1)
    points = point + jnp.concatenate([jnp.diag(lengths), -jnp.diag(lengths)])
    ahead, behind = jnp.split(jax.vmap(objective.gradient, (0, None))(points, memo), 2)
    matrix = (ahead - behind) / (2 * lengths[:, None])
    return (matrix + matrix.T) / 2
