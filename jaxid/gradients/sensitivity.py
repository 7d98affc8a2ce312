"""The sensitivity equations, integrated beside the state."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.arrays import as_real
from jaxid.base.calling import call_afresh
from jaxid.gradients.partials import Differentiated, Partials, checked
from jaxid.models.dynamic import Dynamic, as_state, like
from jaxid.models.experiment import Experiment
from jaxid.models.ode import dose_table, ode


class Sensitivities(NamedTuple):
    """A model's output, and its derivative with the parameters along one more axis."""

    output: Any
    jacobian: Any


def sensitivity_equations(
    model: Dynamic,
    p: Any,
    x: Any,
    partials: Partials | None = None,
    *,
    system: Callable[..., Any] | None = None,
) -> Sensitivities:
    """Solve S' = f_x S + f_p from S = x0_p beside the state, and give h_x S + h_p at each sample.

    For a difference equation S' is the next S. The Jacobian's last axis has the parameters in the
    order in which they were written.

    Args:
        partials: Any of those matrices, written by hand.
        system: The whole of S', written by hand as a function of `(t, state, S, u, p)`.

    >>> import jaxid
    >>> from jaxid.gradients import Partials, sensitivity_equations
    >>> growth = jaxid.discrete(lambda k, s, u, p: p * s, 1.0)
    >>> by_hand = Partials(f_x=lambda k, s, u, p: p, f_p=lambda k, s, u, p: s)
    >>> sensitivity_equations(growth, 2.0, 4, by_hand).jacobian.ravel().tolist()
    [0.0, 1.0, 4.0, 12.0]
    """

    def solve(p: Any, x: Experiment) -> Sensitivities:
        local = Differentiated(model, p, x, partials)
        states, by_p = state_sensitivities(local, system)
        output = model.sample(local.p, local.line, states, local.unravel)
        jacobian = output_sensitivities(local, states, by_p)
        return Sensitivities(output, jacobian.reshape(*output.shape, -1))

    return call_afresh(solve, p, checked(model).prepare(x))


def state_sensitivities(local: Differentiated, system: Any = None) -> tuple[Array, Array]:
    """The state at the end of each interval, and its derivative by the parameters."""

    def both(t: Array, joined: Array, u: Any, _: None) -> Array:
        state, by_p = joined[:, 0], joined[:, 1:]
        if system is None:
            f_x, f_p = (local.partial(name, t, state, u) for name in ("f_x", "f_p"))
            change = xla.matmul(f_x, by_p) + f_p
        else:
            change = like(by_p, system(t, local.unravel(state), by_p, u, local.p), "system")
        return jnp.column_stack([local.f(t, state, u), change])

    model, line = local.model, local.line
    start = jnp.column_stack([local.start, local.start_by_p()])
    if line.doses is not None:
        doses = dose_table(line.amounts, local.unravel(local.start))[1:, :, None]
        line = line._replace(amounts=jnp.pad(doses, ((0, 0), (0, 0), (0, len(local.values)))))
    extended = dataclasses.replace(model, **{model.law_name: both})
    joined = extended.solve(None, start, line).reshape(-1, *start.shape)
    return joined[..., 0], joined[..., 1:]


def output_sensitivities(local: Differentiated, states: Array, by_p: Array) -> Array:
    """h_x S + h_p at each sample."""

    def one(t: Array, u: Any, state: Array, by_p: Array) -> Array:
        h_x, h_p = (local.partial(name, t, state, u) for name in ("h_x", "h_p"))
        return xla.matmul(h_x, by_p) + h_p

    samples = local.line.samples
    return jax.vmap(one)(samples.times, samples.inputs, samples.of(states), samples.of(by_p))


def linear_sensitivities(a: Any, b: Any, x: Any, **options: Any) -> Sensitivities:
    """The output of B(s) / A(s) from rest, and its derivatives by `a` and then `b`, from 2m states.

    A = s^m + a[0] s^(m-1) + ... + a[m-1], and B = b[0] s^(k-1) + ... + b[k-1] with k <= m. The
    derivatives by `b` are u / A and its rates, of which the output y is a sum. Those by `a` are
    -y / A and its rates. So two filters of order m replace the m (m + k + 1) states of the full
    sensitivity equations.

    Args:
        x: `(t, u)` or an `Experiment`, with one input.
        options: Those of `ode`, such as `hold` and `rtol`.
    """
    a, b = as_real(a, "a").reshape(-1), as_real(b, "b").reshape(-1)
    if not 1 <= len(b) <= len(a):
        raise ValueError(f"b must have from 1 to {len(a)} coefficients, as many as a at most.")
    order, count = len(a), len(b)

    def rhs(t: Array, filters: Array, u: Any, p: Any) -> Array:
        if u is None or jnp.size(u) != 1:
            raise ValueError("linear_sensitivities needs one input: x must be (t, u).")
        drive = as_state([-jnp.sum(p[1] * filters[1, -count:]), jnp.sum(u)], "u")
        return jnp.column_stack([drive - jnp.sum(p[0] * filters, axis=1), filters[:, :-1]])

    filters = ode(rhs, np.zeros((2, order)), **options)((a, b), x)
    xp = filters.__array_namespace__()
    by_b = filters[:, 1, -count:]
    return Sensitivities(xp.sum(by_b * b, axis=1), xp.concatenate([filters[:, 0], by_b], axis=1))
