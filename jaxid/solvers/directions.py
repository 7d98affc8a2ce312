"""Direction rules: from the local model and the step rule's reach to a step."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxid.base.linalg import norm, product
from jaxid.solvers.quadratic import Quadratic, Solve


class Outlook(NamedTuple):
    """What a direction rule sees from the current point. Steps are in scaled units, D d."""

    local: Quadratic
    scale: Array  # D
    free: Array  # not held at a bound by the gradient
    full: Solve  # the undamped step
    below: Array  # the step to each lower bound
    above: Array
    bend: Callable[[Array], Array] | None = None  # J' times the residuals' second derivative


Direction = Callable[[Outlook, Array], Array]


def newton(outlook: Outlook, multiple: Array) -> Array:
    """A multiple of the step to the minimum of the local model."""
    return multiple * outlook.full.step


@dataclasses.dataclass(frozen=True)
class Steepest:
    """A multiple of a step down the gradient, in the user's units.

    That step has length 1 if `normalised`, and otherwise reaches the local model's least value
    along the gradient: g'g / ‖J g‖² times g.
    """

    normalised: bool

    def __call__(self, outlook: Outlook, multiple: Array) -> Array:
        slope = jnp.where(outlook.free, outlook.local.gradient, 0)
        move = -slope / norm(slope) if self.normalised else _cauchy(outlook.local, slope)
        return multiple * outlook.scale * move


def dogleg(outlook: Outlook, radius: Array) -> Array:
    """Powell's path, down the scaled gradient and then straight to the undamped step."""
    slope = jnp.where(outlook.free, outlook.local.gradient / outlook.scale**2, 0)
    corner = outlook.scale * _cauchy(outlook.local, slope)
    leg = outlook.full.step - corner
    inner, room = product(corner, leg), radius**2 - product(corner, corner)
    share = room / (inner + jnp.sqrt(inner**2 + product(leg, leg) * room))
    step = _within(corner + jnp.where(room > 0, jnp.minimum(share, 1), 0) * leg, radius)
    # A bound can spoil the second leg, but not the first.
    candidates = [
        jnp.clip(s, outlook.below, outlook.above) for s in (step, _within(corner, radius))
    ]
    bent, straight = (predicted_decrease(outlook.local, s / outlook.scale) for s in candidates)
    return jnp.where(bent >= straight, candidates[0], candidates[1])


def within_radius(outlook: Outlook, radius: Array) -> Array:
    """The step of (J'J + λ D'D) d = -J'r with the least λ that keeps it within the radius.

    λ comes from Newton's method on 1 / ‖D d‖, as Moré proposed. A parameter that would cross its
    bound is held on it and the others are solved for again, since clipping alone spoils the step
    where parameters are correlated.
    """
    local, scale, free, full, below, above, _ = outlook
    most_damping = norm(jnp.where(free, local.gradient / scale, 0)) / radius
    Carry = tuple[Array, Array, Array, Array, Array]

    def too_long(step: Array) -> Array:
        return ~(norm(step) <= 1.1 * radius)

    def unfit(carry: Carry) -> Array:
        step, *_, count = carry
        return (too_long(step) | jnp.any((step < below) | (step > above))) & (count <= 12)

    def mend(carry: Carry) -> Carry:
        _, held, damping, free, count = carry
        solved = local.solve(scale, free, damping, held)
        step = jnp.where(free, solved.step, held)
        length = norm(step)
        unit = step / length
        raised = damping + (length / radius - 1) / product(unit, product(solved.inverse, unit))
        raised = jnp.where(raised > damping, raised, jnp.maximum(10 * damping, most_damping / 1e3))
        damping = jnp.where(too_long(step), jnp.minimum(raised, most_damping), damping)
        free &= too_long(step) | ((step >= below) & (step <= above))
        held = jnp.where(free | ~outlook.free, 0, jnp.clip(step, below, above))
        return step, held, damping, free, count + 1

    # The first round solves again, so that a step which needs no mending needs no inverse.
    start = full.step, jnp.zeros_like(scale), jnp.zeros_like(radius), free, jnp.int32(0)
    return _within(lax.while_loop(unfit, mend, start)[0], 1.1 * radius)


@dataclasses.dataclass(frozen=True)
class Damped:
    """The step of (J'J + λ D'D) d = -J'r for a given λ.

    D is a multiple of the identity unless `scaled`. With `geodesic`, half of the acceleration that
    keeps the residuals on a straight line is added, where it is small beside the step.
    """

    scaled: bool
    geodesic: bool

    def __call__(self, outlook: Outlook, damping: Array) -> Array:
        scale = outlook.scale
        if not self.scaled:
            scale = jnp.full_like(scale, jnp.sqrt(jnp.mean(scale**2)))
        solved = outlook.local.solve(scale, outlook.free, damping)
        step = solved.step
        if self.geodesic and outlook.bend:
            acceleration = -product(solved.inverse, outlook.bend(step / scale) / scale)
            step += jnp.where(2 * norm(acceleration) <= 0.75 * norm(step), acceleration / 2, 0)
        return step * (outlook.scale / scale)


def predicted_decrease(local: Quadratic, move: Array) -> Array:
    """How far the local model falls over a move."""
    return -2 * product(local.gradient, move) - local.curvature(move, move)


def _cauchy(local: Quadratic, slope: Array) -> Array:
    """The move against `slope` that minimises the local model."""
    curvature = local.curvature(slope, slope)
    return jnp.where(curvature > 0, -slope * product(local.gradient, slope) / curvature, 0)


def _within(step: Array, radius: Array) -> Array:
    length = norm(step)
    return step * jnp.where(length > radius, radius / length, 1)
