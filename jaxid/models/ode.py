"""`ode`: a model that is a differential equation."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base.calling import call_afresh
from jaxid.base.options import read_choice
from jaxid.base.parameters import flatten_parameters
from jaxid.base.program import trace
from jaxid.models import preparation
from jaxid.models.dynamic import Dynamic, Function, like, ravel
from jaxid.models.experiment import Experiment, as_experiment, with_constants
from jaxid.models.integration.fields import Field, Problem
from jaxid.models.integration.march import Outcome, Scheme
from jaxid.models.integration.primitive import integrate
from jaxid.models.integration.steps import LARGEST_PLAIN
from jaxid.models.integration.stretches import LEAST_INTERVALS
from jaxid.models.integration.tableaus import read_solver
from jaxid.models.timeline import Timeline, start_of, timeline

_CAUSES = {
    Outcome.NOT_FINITE: (
        "they blow up there, or rhs or its derivative is not finite. For a root or a power of a "
        "state that can reach 0, use jaxid.safe_sqrt or jaxid.safe_power."
    ),
    Outcome.TOO_MANY_STEPS: (
        "they take more than max_steps. If they are stiff, pass solver='stiff' to `ode`. If rhs "
        "switches back and forth, as sign(v) does at rest, smooth it. Otherwise raise max_steps."
    ),
}


def ode(
    rhs: Function,
    initial: Any,
    output: Function | None = None,
    *,
    t0: Any = None,
    hold: str = "zero",
    solver: Any = None,
    rtol: float = 1e-8,
    atol: float | None = None,
    max_steps: int = 100_000,
) -> "ODE":
    """The model state' = rhs(t, state, u, p), whose `x` is `t`, `(t, u)` or an `Experiment`.

    Args:
        rhs: The rate of the state. `u` is one row of the input, or None.
        initial: The state at `t0`, or a function of `p` that gives it: an array or a pytree.
        output: What is measured, as a function of (t, state, u, p). By default, the state.
        t0: With an input, its first time by default. Without one it is needed unless the first
            time is 0.
        hold: The input between its times: "zero" holds it, "linear" interpolates.
        solver: "nonstiff", "stiff", or one of Diffrax's adaptive Runge-Kutta solvers. By default
            the first hands over to the second once the equations prove stiff.
        rtol: The error allowed in a step, relative to each state and each sensitivity.
        atol: An absolute error allowed besides. None is needed: a state that has faded is judged
            by its own peak, whatever its unit.
        max_steps: The most steps, on top of 100 for each sample. The output is NaN from there on.

    >>> import numpy as np, jaxid
    >>> decay = jaxid.ode(lambda t, x, u, p: -p["k"] * x, lambda p: p["x0"])
    >>> t = np.arange(5.0)
    >>> fit = jaxid.fit(decay, t, 3 * np.exp(-0.5 * t), {"k": 1.0, "x0": 1.0})
    >>> print(f"{fit.params['k']:.6f} {fit.params['x0']:.6f}")
    0.500000 3.000000
    """
    return ODE(**locals())


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ODE(Dynamic):
    """The model that `ode` returns, with its arguments as attributes."""

    rhs: Function
    t0: Any
    hold: str
    solver: Any
    rtol: float
    atol: float | None
    max_steps: int

    law_name = "rhs"

    def __post_init__(self) -> None:
        super().__post_init__()
        read_choice(self.hold, "hold", ("zero", "linear"))
        for name in ("rtol", "atol", "max_steps"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise ValueError(f"{name} must be one number, zero or more, not {value!r}.")
        read_solver(self.solver)

    @property
    def tol(self) -> float:
        """A fit's default `tol`. Nearer the minimum, steps only follow the integration's error."""
        return min(100 * self.rtol, 1e-4)

    def advance(self, t: Any, state: Any, u: Any, p: Any, length: Any, u_end: Any = None) -> Any:
        """The state `length` after `t`. The input is held, or runs straight from `u` to `u_end`."""

        def advanced(t: Any, state: Any, u: Any, p: Any, length: Any, u_end: Any) -> Any:
            change = None if u_end is None else u_end - u
            row = jax.tree.map(lambda a: jnp.asarray(a, float)[None], (t, length, u, change))
            state = dataclasses.replace(self, initial=state).start(p)
            return ravel(state)[1](self.solve(p, state, Timeline(*row))[0])

        return call_afresh(advanced, t, state, u, p, length, u_end)

    def prepare(self, x: Any, batched: tuple[str, ...] = ()) -> Experiment:
        return preparation.prepare(x, self.t0, batched)

    def at_times(self, x: Experiment, times: Any) -> Experiment:
        """The prepared experiment `x`, sampled at other `times`."""
        t_u = x.t if x.u is not None and x.t_u is None else x.t_u
        return self.prepare(x.replace(t=times, t_u=t_u, t0=start_of(x, self.t0, np)[0]))

    def following(self, x: Any, fitted: Experiment) -> Any:
        """The `x` of a prediction, which by default starts when the fitted one did."""
        x, t0 = as_experiment(x), 0.0 if fitted.t0 is None else fitted.t0
        unstated = self.t0 is x.t0 is x.u is fitted.u is None and np.ndim(t0) == 0
        return x.updated(t0=t0) if unstated else x

    def timeline(self, x: Experiment) -> Timeline:
        return timeline(x, self.t0, self.hold)

    def solve(self, p: Any, state: Any, line: Timeline) -> Array:
        return self._integrate(p, state, line, len(line.starts) >= LEAST_INTERVALS)[0]

    def explain(self, p: Any, x: Any) -> str:
        """When and why the integration of the state, or else of its sensitivities, fails."""
        return self._trouble(p, x, derivatives=False) or self._trouble(p, x, derivatives=True)

    def _trouble(self, p: Any, x: Experiment, derivatives: bool) -> str:
        def ending(p: Any, x: Experiment) -> tuple[Array, Array]:
            line, (tree, leaves) = self.timeline(x), flatten_parameters(p)

            def run(*leaves: Any) -> tuple[Array, Array]:
                own = with_constants(tree.build(leaves), x.constants)
                return self._integrate(own, self.start(own), line, may_pass=False)

            changes = [(1 + i / 7) * jnp.ones_like(leaf) for i, leaf in enumerate(leaves)]
            states, (outcome, s) = jax.jvp(run, leaves, changes)[0] if derivatives else run(*leaves)
            k = jnp.argmax(jnp.isnan(states[:, 0]))
            return outcome, jnp.asarray(line.starts)[k] + s * jnp.asarray(line.lengths)[k]

        outcome, time = call_afresh(ending, p, x)
        if outcome == Outcome.REACHED:
            return ""
        what = "The sensitivities" if derivatives else "The equations"
        cause = _CAUSES[Outcome(int(outcome))]
        return f"{what} cannot be integrated past t = {time:.6g}: {cause}"

    def _padded(self, x: Experiment) -> Experiment:
        return preparation.rounded_up(x)

    def _settings(self) -> dict[str, Any]:
        return vars(self) | {"solver": hash(read_solver(self.solver))}

    def _integrate(self, p: Any, state: Any, line: Timeline, may_pass: bool) -> tuple[Array, Array]:
        """The result of `solve`, and the integrator's report."""
        start, unravel = ravel(state)
        amounts = None if line.doses is None else dose_table(line.amounts, state)[line.doses]
        columns = line.lengths, line.starts, line.inputs, line.changes, amounts
        columns = jax.tree.map(lambda column: jnp.asarray(column, float), columns)
        flat = [column.reshape(len(column), -1) for column in jax.tree.leaves(columns)]
        table = jnp.concatenate(flat, axis=1)
        split = ravel(jax.tree.map(lambda column: column[0], columns))[1]

        def field(s: Array, y: Array, row: Array) -> Array:
            length, t, u, change, amount = split(row)
            u = u if change is None else u + s * change
            rate = length * ravel(self.law(t + s * length, unravel(y), u, p))[0]
            return rate if amount is None else jnp.where(length == 0, amount, rate)

        shapes = [
            jax.ShapeDtypeStruct(shape, start.dtype) for shape in ((), start.shape, table.shape[1:])
        ]
        program, constants, _ = trace(field, *shapes)
        methods = read_solver(self.solver)[: 1 if start.size > LARGEST_PLAIN else 2]
        traced = Field(program, len(constants.arrays))
        passes = may_pass and traced.is_autonomous and methods[0].interpolant is not None
        scheme = Scheme(traced, methods, self.rtol, self.atol or 0.0, int(self.max_steps), passes)
        args = [jnp.asarray(array) for array in (constants.scalars, *constants.arrays)]
        (states,), report = integrate(scheme, Problem([start], [table], args))
        return states, report


def dose_table(amounts: Any, state: Any) -> Array:
    """A row of zeros, and then each dose as a vector."""
    if isinstance(amounts, Mapping) and isinstance(state, Mapping):
        if unknown := amounts.keys() - state.keys():
            raise ValueError(f"A dose names {unknown.pop()!r}, which is not in the state.")
        count = len(jax.tree.leaves(amounts)[0])
        nothing = {name: jnp.zeros((count, *part.shape)) for name, part in state.items()}
        amounts = {**nothing, **amounts}
    rows = jax.vmap(lambda amount: ravel(like(state, amount, "A dose"))[0])(amounts)
    return jnp.pad(rows, ((1, 0), (0, 0)))
