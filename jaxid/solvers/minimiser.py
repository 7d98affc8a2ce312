"""The compiled part of `least_squares` and `minimize`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.base.jacobian import Model
from jaxid.base.packing import Packing
from jaxid.base.parameters import Space
from jaxid.base.program import Constants
from jaxid.solvers import implicit, loop, search
from jaxid.solvers.methods import Method
from jaxid.solvers.objective import Expansion, Linearise, ModelCost, Objective, Scalar
from jaxid.solvers.quadratic import Normal, Quadratic, Triangular
from jaxid.solvers.residuals import local_model
from jaxid.solvers.status import Status
from jaxid.solvers.stopping import Context, Limits

_SCALAR_DOF = 100  # a scalar cost has no noise level: a tenth of its square root stands in


class Numbers(NamedTuple):
    """The numbers of one problem."""

    values: Any
    low: Any
    high: Any
    constants: Constants
    fence_constants: Constants | None
    args: list[Any]


@dataclasses.dataclass(frozen=True)
class Minimiser:
    """All that decides the compiled code. Results are (values, cost, outcome, iterations, path)."""

    model: Model
    fence: Model | None  # the constraints
    method: Method
    scalar: bool
    rows: int  # of the path; 0 if it is not recorded

    @property
    def packing(self) -> Packing:
        """The layout of what `packed` returns."""
        return _packing(self.model.space, self.rows)

    def packed(self, numbers: Array, *rest: Any) -> Array:
        """Solve from one vector into another, since each array has a cost."""
        space = self.model.space
        edges = np.cumsum([space.size, len(space.free), len(space.free)])
        *box, limits = jnp.split(numbers, edges.tolist())
        inputs = Numbers._make([*box, *rest])
        free_values, (outcome, iterations, path) = self._search(
            inputs, Limits(*jnp.unstack(limits))
        )
        cost = outcome.cost if self.scalar else jnp.maximum(outcome.cost, 0)
        values = space.put(inputs.values, free_values)
        return self.packing.pack((values, cost, outcome, iterations, path))

    def differentiable(self, inputs: Numbers, limits: Limits) -> Any:
        """Solve, with derivatives of the solution and of its cost."""

        def smooth_cost(free_values: Array, inputs: Numbers) -> Array:
            if self.fence:
                raise TypeError("A solution under constraints cannot be differentiated.")
            return self._cost(free_values, inputs)

        solve = implicit.differentiable(self._search, smooth_cost, lambda inputs: inputs[1:3])
        free_values, report = solve(inputs, limits)
        values = self.model.space.put(inputs.values, free_values)
        return values, self._cost(free_values, inputs), *report

    def _cost(self, free_values: Array, inputs: Numbers) -> Array:
        values = self.model.space.put(inputs.values, free_values)
        result = self.model.value(inputs.constants, values, inputs.args)
        cost = jnp.sum(result if self.scalar else (result * result.conj()).real)
        if self.fence and inputs.fence_constants:
            room = self.fence.value(inputs.fence_constants, values, inputs.args)
            return jnp.where(jnp.all(room >= 0), cost, jnp.inf)
        return cost

    def _objective(self, inputs: Numbers) -> Objective:
        if self.scalar:
            space = self.model.space
            start = space.to_point(space.take(inputs.values))
            return Scalar(lambda point: self._cost(space.from_point(point), inputs), start)

        def assemble(
            form: type[Quadratic], linearise: Linearise, point: Array, _: Any
        ) -> Expansion:
            local = local_model(form, *linearise(point))
            return Expansion(local, local.squares)

        given = inputs.constants, inputs.values, inputs.args
        return ModelCost(
            functools.partial(self.model.value_at, *given),
            functools.partial(self.model.linearise, *given),
            functools.partial(assemble, Triangular),
            functools.partial(assemble, Normal),
        )

    def _search(self, inputs: Numbers, limits: Limits) -> tuple[Array, Any]:
        space, count, method = self.model.space, len(self.model.space.free), self.method
        dof = _SCALAR_DOF if self.scalar else self.model.samples - count
        context = Context(0.0, dof, jnp.inf, np.array(space.log))
        problem = loop.Problem(space.to_point(inputs.low), space.to_point(inputs.high), context)
        start = space.to_point(space.take(inputs.values))
        status = loop.first_that_holds((~problem.admits(start), Status.INVALID_START))
        blank = (Scalar.form(count) if self.scalar else Triangular).blank(start)
        state = search.init(method, start, blank, status)
        task = self._objective(inputs), problem, method, limits

        def recorded(carry: tuple[loop.State, Array]) -> tuple[loop.State, Array]:
            state = search.advance(*task, carry[0])
            row = jnp.minimum(state.iterations, self.rows - 1)
            return state, lax.dynamic_update_index_in_dim(carry[1], state.point, row, 0)

        path = jnp.zeros((self.rows, count), start.dtype)
        if self.rows:
            state, path = lax.while_loop(
                lambda c: c[0].status == Status.RUNNING, recorded, (state, path)
            )
            state = search.review(*task, state)
        else:
            state = search.run(*task, state)
        outcome, iterations = loop.conclude(state, problem), jnp.maximum(state.iterations, 0)
        free_values = space.snap(outcome.point, outcome.at_bound, inputs.low, inputs.high)
        later = jnp.arange(self.rows, dtype=jnp.int32)[:, None] > iterations
        path = jnp.where(later, free_values, space.from_point(path))
        path = jax.vmap(space.put, (None, 0))(inputs.values, path)
        return free_values, (outcome, iterations, lax.stop_gradient(path))


@functools.lru_cache(maxsize=128)
def _packing(space: Space, rows: int) -> Packing:
    values, free, one = (
        np.empty(space.size),
        np.empty(len(space.free)),
        np.empty(()),
    )
    outcome = loop.Outcome(free, one, one, free, free, one)  # type: ignore[arg-type]
    return Packing((values, one, outcome, one, np.empty((rows, len(values)))))
