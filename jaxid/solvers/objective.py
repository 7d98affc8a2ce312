"""What a method may ask of a cost. Gradients and curvatures are those of half the cost."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.base import linalg
from jaxid.base.jacobian import value_and_jacobian
from jaxid.solvers.quadratic import Diagonal, Normal, Quadratic
from jaxid.solvers.residuals import Columns

Linearise = Callable[[Array], tuple[Array, Columns]]
MOST_DENSE = 200  # unknowns of a scalar cost whose Hessian is formed to test the minimum


class Expansion(NamedTuple):
    """A cost around one point."""

    local: Any  # a `Quadratic` with the cost's gradient; the cost need not be a sum of squares
    cost: Array
    before: Array | None = None  # if the cost adapts as it goes: its value as it was last defined
    memo: Any = None  # the cost's own notes, which come back to it from the best point so far


class Objective:
    """A cost of a point. `memo` fixes the definition of one that adapts as it goes."""

    has_residuals: ClassVar[bool] = False

    def cost(self, point: Array, memo: Any) -> Array:
        """The cost alone, which can be differentiated."""
        raise NotImplementedError

    def expand(self, point: Array, memo: Any) -> Expansion:
        """The cost with its own local model, by which a minimum is judged."""
        raise NotImplementedError

    def slope(self, point: Array, memo: Any) -> Expansion:
        """As `expand`, for a method that needs no curvature from it."""
        return self.expand(point, memo)

    def adapt(self, point: Array, memo: Any) -> Any:
        """The memo that defines the cost at `point`."""
        return memo

    def has_vanished(self, move: Array, decrease: Array, size: Array) -> Any:
        """Whether a cost of this `size` is zero, and a move none, on the scale of the start.

        The minimum of x⁴ needs this test: by its own scale, every point is far from it.
        """
        return False

    def bend(self, point: Array, memo: Any, move: Array) -> Array:
        """J' times the second derivative of the residuals along `move`."""
        raise NotImplementedError

    def gradient(self, point: Array, memo: Any) -> Array:
        return jax.grad(self.cost)(point, memo) / 2

    def hessian(self, point: Array, memo: Any) -> Array:
        matrix = value_and_jacobian(lambda point: self.gradient(point, memo), point)[1]
        return (matrix + matrix.T) / 2


@dataclasses.dataclass(frozen=True)
class ModelCost(Objective):
    """A cost of a model's result, whose local model is Gauss-Newton's."""

    value: Callable[[Array], Array]
    linearise: Linearise
    assemble: Callable[[Linearise, Array, Any], Expansion]  # for as many columns as it is given
    judge: Callable[[Linearise, Array, Any], Expansion]  # the same, by the normal equations

    has_residuals = True

    def cost(self, point: Array, memo: Any) -> Array:
        found = self._bare(point, memo)
        return found.cost if found.before is None else found.before

    def expand(self, point: Array, memo: Any) -> Expansion:
        return self.assemble(self.linearise, point, memo)

    def adapt(self, point: Array, memo: Any) -> Any:
        def kept(old: Any, new: Any) -> Any:
            return old if isinstance(old, Quadratic) else new

        new = self._bare(point, memo).memo
        return jax.tree.map(kept, memo, new, is_leaf=lambda node: isinstance(node, Quadratic))

    def bend(self, point: Array, memo: Any, move: Array) -> Array:
        def velocity(point: Array) -> Array:
            return jax.jvp(self.value, (point,), (move,))[1]

        value, columns = self.linearise(point)

        def gradient(value: Array) -> Array:
            return self.judge(lambda _: (value, columns), point, memo).local.gradient

        return jax.jvp(gradient, (value,), (jax.jvp(velocity, (point,), (move,))[1],))[1]

    def _bare(self, point: Array, memo: Any) -> Expansion:
        """The expansion with one column of zeros, which takes no derivative."""
        value = self.value(point)
        return self.judge(lambda _: (value, [jnp.zeros_like(value)]), point, memo)


@dataclasses.dataclass(frozen=True)
class Scalar(Objective):
    """Any function of a point. Its magnitude stands in for the sum of squares as a yardstick."""

    function: Callable[[Array], Array]
    start: Array

    @staticmethod
    def form(count: int) -> Any:
        """The form of the local model for this many unknowns."""
        return Normal if count <= MOST_DENSE else Diagonal

    def cost(self, point: Array, memo: Any) -> Array:
        return self.function(point)

    def has_vanished(self, move: Array, decrease: Array, size: Array) -> Array:
        eps, reach = jnp.finfo(move.dtype).eps, jnp.abs(self.start)
        vanishing = (decrease >= 0.1 * size) | (size <= eps**2 * jnp.abs(self.function(self.start)))
        reach = jnp.where(reach == 0, jnp.max(reach), reach)
        return vanishing & jnp.all(jnp.abs(move) <= eps**0.5 * reach)

    def slope(self, point: Array, memo: Any) -> Expansion:
        cost, gradient = jax.value_and_grad(self.function)(point)
        flat = jnp.zeros_like(point)
        return Expansion(Diagonal(flat, gradient / 2, jnp.abs(cost)), cost)

    def expand(self, point: Array, memo: Any) -> Expansion:
        local, cost, *_ = self.slope(point, memo)
        gradient = local.gradient
        if len(point) > MOST_DENSE:
            diagonal = positive_diagonal(stiffness(self.function, point), gradient, point)
            return Expansion(Diagonal(diagonal, gradient, local.squares), cost)
        hessian = self.hessian(point, memo)
        diagonal = jnp.diag(positive_diagonal(linalg.diagonal(hessian), gradient, point))
        definite = linalg.is_definite(hessian, jnp.ones(len(point), bool), 0.0)
        return Expansion(Normal.like(local, jnp.where(definite, hessian, diagonal)), cost)


def positive_diagonal(curvatures: Array, gradient: Array, point: Array) -> Array:
    """Magnitudes of curvature. Where the cost is straight, one that gives a step of sane size."""
    sane = jnp.abs(gradient) / jnp.maximum(jnp.abs(point), 1)
    return jnp.where((curvatures != 0) & jnp.isfinite(curvatures), jnp.abs(curvatures), sane)


def stiffness(cost: Callable[[Array], Array], point: Array) -> Array:
    """Roughly half the Hessian's diagonal, from a few of its products with random vectors.

    It is Ruiz's scaling, under which the rows have about one length, so it follows each parameter's
    unit. A parameter whose row is zero gets 0.
    """
    probes = np.random.default_rng(0).standard_normal((4, len(point)), np.float32)

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sizes, _, count = carry
        unit = jnp.where(sizes > 0, lax.rsqrt(sizes), 0)
        images = jax.vmap(lambda v: jax.jvp(jax.grad(cost), (point,), (v,))[1])(unit * probes)
        rows = unit * linalg.norm(images.T) / 4
        rows = jnp.where(jnp.isfinite(rows), rows, 0)
        return sizes * rows, is_uneven(rows), count + 1

    start = jnp.ones_like(point), jnp.ones((), bool), jnp.int32(0)
    return lax.while_loop(lambda carry: carry[1] & (carry[2] < 10), improve, start)[0]


def is_uneven(sizes: Array) -> Array:
    """Whether those that are not zero differ by more than the chance in `stiffness` explains."""
    return jnp.max(sizes) > 100 * jnp.min(sizes, where=sizes > 0, initial=jnp.inf)
