"""The Gauss-Newton model of a sum of squares around one point: ‖r + J d‖².

It is built from the columns of J followed by r, and does not keep them. A method with another
curvature puts that in the place of J'J.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxid.base import linalg
from jaxid.base.linalg import product


class Solve(NamedTuple):
    """The minimiser of ‖r + J d‖² + λ ‖D d‖² over some entries of d, in units of D d."""

    step: Array
    decrease: Array
    inverse: Array  # of the scaled J'J + λ I, with zeros for entries that were not solved for


class Normal(NamedTuple):
    """The normal equations. They are fast, but square the condition number."""

    matrix: Array  # [J r]' [J r]

    @classmethod
    def of(cls, columns: Sequence[Array] | Array) -> Self:
        return cls(linalg.gram(columns))

    @classmethod
    def blank(cls, point: Array) -> Self:
        """The model of no residuals."""
        return cls(jnp.zeros((len(point) + 1,) * 2, point.dtype))

    @classmethod
    def like(cls, other: Any, square: Array) -> Self:
        """The model with the gradient and the sum of squares of `other`, and `square` for J'J."""
        return cls(_bordered(square, other.gradient, other.squares))

    @classmethod
    def curved(cls, square: Array) -> Self:
        """The model of no residuals that has this J'J."""
        return cls(jnp.pad(square, (0, 1)))

    def scaled(self, weight: Array) -> Self:
        """The model of `weight` times the sum of squares."""
        return type(self)(self.matrix * weight)

    def merge(self, other: Self) -> Self:
        """The model of both sets of residuals together."""
        return type(self)(self.matrix + other.matrix)

    @property
    def squares(self) -> Array:
        """r'r."""
        return self.matrix[-1, -1]

    @property
    def square(self) -> Array:
        """J'J."""
        return self.matrix[:-1, :-1]

    @property
    def gradient(self) -> Array:
        """J'r, half the gradient of the cost."""
        return self.matrix[-1, :-1]

    @property
    def norms(self) -> Array:
        """The length of each column of J."""
        return jnp.sqrt(linalg.diagonal(self.matrix)[:-1])

    @property
    def most_inflation(self) -> float:
        """The factor by which collinearity may inflate a variance that is to keep its digits."""
        return float(jnp.finfo(self.matrix.dtype).eps) ** -0.55

    def curvature(self, first: Array, second: Array) -> Array:
        """The inner product of the changes J d that two steps make."""
        return product(first, product(self.matrix[:-1, :-1], second))

    def solve(self, scale: Array, free: Array, damping: Any = None, held: Any = None) -> Solve:
        """Solve for the `free` entries, after the others have moved by `held`."""
        unit = 1 / scale
        curvature = self.matrix[:-1, :-1] * unit[:, None] * unit
        gradient = self.gradient * unit
        if held is not None:
            gradient += product(curvature, held)
        if damping is not None:
            curvature += damping * jnp.eye(len(scale), dtype=scale.dtype)
        matrix = _bordered(curvature, -gradient, 0)
        return Solve(*linalg.regress_gram(matrix, free, 50 * float(jnp.finfo(scale.dtype).eps)))


class Triangular(NamedTuple):
    """The QR factorisation, for problems of any condition. Its methods are those of `Normal`."""

    matrix: Array  # the R of [J r]

    @classmethod
    def of(cls, columns: Sequence[Array] | Array) -> Self:
        return cls(linalg.triangle(columns))

    @classmethod
    def blank(cls, point: Array) -> Self:
        return cls(*Normal.blank(point))

    @classmethod
    def curved(cls, square: Array) -> Self:
        return cls(jnp.pad(linalg.cholesky(square).T, (0, 1)))

    def scaled(self, weight: Array) -> Self:
        return type(self)(self.matrix * jnp.sqrt(weight))

    def merge(self, other: Self) -> Self:
        return self.of(jnp.concatenate([self.matrix, other.matrix]).T)

    @property
    def squares(self) -> Array:
        return product(self.matrix[:, -1], self.matrix[:, -1])

    @property
    def square(self) -> Array:
        return linalg.gram(self.matrix[:, :-1].T)

    @property
    def gradient(self) -> Array:
        return product(self.matrix[:, :-1].T, self.matrix[:, -1])

    @property
    def norms(self) -> Array:
        return linalg.norm(self.matrix[:, :-1].T)

    @property
    def most_inflation(self) -> float:
        return float(jnp.finfo(self.matrix.dtype).eps) ** -0.65

    def curvature(self, first: Array, second: Array) -> Array:
        return product(product(self.matrix[:, :-1], first), product(self.matrix[:, :-1], second))

    def solve(self, scale: Array, free: Array, damping: Any = None, held: Any = None) -> Solve:
        factor = self.matrix[:-1, :-1] / scale
        residual = self.matrix[:-1, -1]
        if held is not None:
            residual += product(factor, held)
        vectors = jnp.concatenate([factor.T, -residual[None]])
        if damping is not None:
            ridge = jnp.sqrt(damping) * jnp.eye(len(scale) + 1, len(scale), dtype=scale.dtype)
            vectors = jnp.concatenate([vectors, ridge], axis=1)
        return Solve(*linalg.regress(vectors, free, rank_tolerance(scale.dtype) ** 2))


class Diagonal(NamedTuple):
    """A model without cross terms, for a scalar cost of too many parameters for a matrix."""

    diagonal: Array
    gradient: Array
    squares: Array

    @classmethod
    def blank(cls, point: Array) -> Self:
        return cls(jnp.zeros_like(point), jnp.zeros_like(point), jnp.zeros((), point.dtype))

    @property
    def square(self) -> Array:
        return jnp.diag(self.diagonal)

    @property
    def norms(self) -> Array:
        return jnp.sqrt(self.diagonal)

    def solve(self, scale: Array, free: Array) -> Solve:
        inverse = jnp.where(free, scale**2 / self.diagonal, 0)
        step = -inverse * self.gradient / scale
        return Solve(step, -product(step, self.gradient / scale), inverse)


Quadratic = Normal | Triangular


def rank_tolerance(dtype: jnp.dtype) -> float:
    """The share of a column of J that rounding alone can make independent of the others."""
    return float(jnp.finfo(dtype).eps) ** 0.77


def _bordered(square: Array, side: Array, corner: Any) -> Array:
    """The symmetric matrix with one more row and column."""
    last = jnp.append(side, corner)
    return jnp.concatenate([jnp.concatenate([square, side[:, None]], 1), last[None]])
