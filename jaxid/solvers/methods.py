"""The methods, with their settings. Pass one as `method`, or its name for the defaults.

A method that follows a local model is a curvature, a direction rule and a step rule. Where it
takes `step`, that is "backtracking", "full", "exact", "parabola" or a `Backtracking`.

>>> from jaxid import methods
>>> methods.newton(mend="shift", step=methods.Backtracking(shrink=0.8)).name
'newton'
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxid.base.jacobian import Model
from jaxid.base.options import read_choice, read_count
from jaxid.solvers import curvature, directions, explorers, first_order
from jaxid.solvers.steps import (
    Backtracking,
    Damping,
    LineSearch,
    StepRule,
    TrustRegion,
    line_search,
)

__all__ = [
    "Backtracking",
    "bfgs",
    "box",
    "dogleg",
    "gauss_newton",
    "gradient",
    "grid",
    "lbfgs",
    "lm",
    "nelder_mead",
    "newton",
    "random",
    "trust_region",
]

Step = str | LineSearch


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to search: either rules for a local model, or an explorer."""

    name: str
    direction: directions.Direction = directions.newton
    step_rule: StepRule = dataclasses.field(default_factory=TrustRegion)
    curvature: Any = None  # by default, Gauss-Newton's
    explorer: explorers.Explorer | None = None
    max_iterations: int = 2000
    kinks: bool = False  # whether it looks across kinks, at twice the cost or more

    @property
    def needs_residuals(self) -> bool:
        """Whether it follows the Gauss-Newton model."""
        return self.curvature is None and self.explorer is None

    def across_kinks(self, model: Model) -> "Method | None":
        """The method to go on with after a stall, if a kink of the model may be its cause.

        It searches along lines, since damping would turn a step off the kink.
        """
        possible = self.needs_residuals and not self.kinks and model.has_kinks
        return Method(self.name, step_rule=Backtracking(), kinks=True) if possible else None

    @property
    def needs_derivatives(self) -> bool:
        return self.explorer is None or self.explorer.uses_gradient


def lm(damping: str | None = None, *, scaled: bool = True, geodesic: bool = False) -> Method:
    """Levenberg-Marquardt: (J'J + λ D'D) d = -J'r.

    Args:
        damping: How λ follows the gain ratio. By default it is the least that keeps the step in a
            trust region. "nielsen" changes it smoothly, "fletcher" raises it under 1/4 and lowers
            it over 3/4, and "trace" multiplies it by the ratio of successive costs.
        scaled: Whether D holds the column norms of J, or is the identity.
        geodesic: Whether to add geodesic acceleration. This and `scaled=False` imply "nielsen".
    """
    if damping is None and scaled and not geodesic:
        return Method("lm", directions.within_radius)
    rule = read_choice(damping or "nielsen", "damping", ("nielsen", "fletcher", "trace"))
    return Method("lm", directions.Damped(scaled, geodesic), Damping(rule))


def gauss_newton(step: Step = "backtracking") -> Method:
    """The undamped step, with a line search."""
    return Method("gauss_newton", step_rule=line_search(step))


def dogleg() -> Method:
    """Powell's trust region on the Gauss-Newton model."""
    return Method("dogleg", directions.dogleg)


def trust_region() -> Method:
    """A trust region on the exact Hessian."""
    return Method("trust_region", directions.within_radius, curvature=curvature.Hessian("shift"))


def newton(
    mend: str = "spectrum", *, hessian: str = "exact", step: Step = "backtracking"
) -> Method:
    """Newton's method.

    Args:
        mend: For an indefinite Hessian. "spectrum" takes Q max(ε, |Λ|) Q'. "shift" adds
            max(0, ε - λmin) I, and "gershgorin" does so with Gershgorin's bound on λmin.
        hessian: "exact", or "difference" for a symmetrised difference of gradients.
    """
    mend = read_choice(mend, "mend", ("spectrum", "shift", "gershgorin"))
    differenced = read_choice(hessian, "hessian", ("exact", "difference")) == "difference"
    return Method(
        "newton",
        step_rule=line_search(step),
        curvature=curvature.Hessian(mend, differenced),
        max_iterations=100_000 if mend == "gershgorin" else 2000,
    )


def bfgs(step: Step = "backtracking") -> Method:
    """The quasi-Newton method of Broyden, Fletcher, Goldfarb and Shanno."""
    return Method("bfgs", step_rule=line_search(step), curvature=curvature.BFGS())


def lbfgs() -> Method:
    """Optax's limited-memory BFGS, for many parameters."""
    return Method("lbfgs", explorer=first_order.LimitedMemory(), max_iterations=15_000)


def gradient(step: Step = "backtracking", *, normalised: bool = False) -> Method:
    """Steepest descent. The whole step is g'g / ‖J g‖² times g, or has length 1 if `normalised`."""
    direction, most = directions.Steepest(normalised), 2_000_000 if normalised else 200_000
    return Method("gradient", direction, line_search(step), max_iterations=most)


def nelder_mead() -> Method:
    """The simplex search."""
    return Method("nelder_mead", explorer=explorers.Simplex(), max_iterations=50_000)


def box(seed: int = 0) -> Method:
    """Box's complex, for bounds and inequality constraints."""
    return Method("box", explorer=explorers.Complex(seed), max_iterations=50_000)


def random(seed: int = 0) -> Method:
    """Adaptive random search, over the bounds where there are any."""
    return Method("random", explorer=explorers.Random(seed), max_iterations=20_000)


def grid(points: int | None = None) -> Method:
    """A grid with this many `points` along each axis, about 30,000 in all by default, refined."""
    if points is not None:
        points = read_count(points, "points", 2)
    return Method("grid", explorer=explorers.Grid(points))


_MAKERS: list[Callable[..., Method]] = [lm, gauss_newton, dogleg, trust_region, newton, bfgs, lbfgs]
_MAKERS += [gradient, nelder_mead, box, random, grid]
METHODS = {make.__name__: make for make in _MAKERS}


def read_method(method: Any, seed: int = 0) -> Method:
    """Read the `method` option."""
    if isinstance(method, str):
        return _named(method, seed)
    if isinstance(method, Method):
        return method
    if hasattr(method, "init") and hasattr(method, "update"):
        return Method("optax", explorer=first_order.Transformation(method), max_iterations=20_000)
    raise TypeError(f"method must be a name, a method or an Optax optimiser, not {method!r}.")


@functools.lru_cache(maxsize=64)
def _named(name: str, seed: int) -> Method:
    make = METHODS[read_choice(name, "method", METHODS)]
    return make(seed) if make in (box, random) else make()
