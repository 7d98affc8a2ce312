"""`discrete`: a model that is a difference equation."""

import dataclasses
import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.arrays import first_index
from jaxid.base.tree import is_within
from jaxid.models import preparation
from jaxid.models.clock import read_stamps
from jaxid.models.dynamic import Dynamic, Function, ravel
from jaxid.models.experiment import Experiment, as_experiment, with_constants
from jaxid.models.timeline import Samples, Timeline


def discrete(step: Function, initial: Any, output: Function | None = None) -> "Discrete":
    """The model y[k] = output(k, s[k], u[k], p) and s[k+1] = step(k, s[k], u[k], p).

    s[0] is `initial`, a value or a function of `p`. The model's `x` is `t`, `(t, u)`, an
    `Experiment`, or the number of samples. Each entry of `t` is one step, so times must be evenly
    spaced; k counts the steps from 0.

    >>> import numpy as np, jaxid
    >>> lag = jaxid.discrete(lambda k, s, u, p: p["a"] * s + u, 0.0)
    >>> lag({"a": 0.5}, (np.arange(4), np.ones(4))).tolist()
    [0.0, 1.0, 1.5, 1.75]
    """
    return Discrete(**locals())


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Discrete(Dynamic):
    """The model that `discrete` returns, with its arguments as attributes."""

    step: Function

    law_name = "step"

    def prepare(self, x: Any, batched: tuple[str, ...] = ()) -> Experiment:
        if isinstance(x, numbers.Integral):
            x = np.arange(int(x))
        elif isinstance(x, tuple) and len(x) == 2 and x[0] is None:
            lead = any(is_within("x[1]", name) for name in batched)
            x = np.arange(np.shape(x[1])[lead]), x[1]
        x = as_experiment(x)
        if x.t_u is not None or x.doses is not None or x.t0 is not None:
            raise ValueError("A difference equation takes no t_u, t0 or doses. Put them in u.")
        if xla.is_traced(x.t):
            return x
        t = read_stamps(x.t, "t")
        x = preparation.prepare(x, None if x.u is not None else t.min(), batched)
        steps = np.diff(x.t)
        usual = np.median(steps, axis=-1, keepdims=True) if steps.size else 1
        if (uneven := ~(np.abs(steps - usual) < usual / 2)).any():
            raise ValueError(
                "A difference equation takes one step for each entry of t, but t is uneven after "
                f"position {first_index(uneven)}. Keep every time, with NaN in y where a sample is "
                "missing. If t holds the input, x must be (t, u)."
            )
        return x

    def timeline(self, x: Experiment) -> Timeline:
        """Interval k is step k - 1. The first has length zero, and leaves the state as it is."""
        k, u = np.arange(len(x.t)), _floats(x.u)
        before = None if u is None else jnp.concatenate([u[:1], u[:-1]])
        return Timeline(np.maximum(k - 1, 0), np.minimum(k, 1), before, samples=Samples(k, u))

    def solve(self, p: Any, state: Any, line: Timeline) -> Array:
        def step(state: Any, row: Any) -> tuple[Any, Array]:
            k, length, u = row
            moved = self.law(k, state, u, p)
            state = jax.tree.map(functools.partial(jnp.where, length > 0), moved, state)
            return state, ravel(state)[0]

        return xla.scan_in_chunks(step, state, (line.starts, line.lengths, line.inputs))[1]

    def explain(self, p: Any, x: Any) -> str:
        """Where the state stops being finite, if it does."""
        states = jax.tree.leaves(self.states(p, x))
        lost = ~np.all([np.isfinite(a).reshape(len(a), -1).all(1) for a in states], axis=0)
        return f"The state is not finite from step {np.argmax(lost)} on." if lost.any() else ""

    def _outputs(self, p: Any, x: Experiment) -> Any:
        """Each output is taken on the way, so that a long state is never stored."""
        p = with_constants(p, x.constants)

        def step(carry: tuple[Array, Any], u: Any) -> tuple[Any, Any]:
            k, state = carry
            return (k + 1, self.law(k, state, u, p)), self.observe(k, state, u, p)

        start = jnp.zeros((), int), self.start(p)
        return xla.scan_in_chunks(step, start, _floats(x.u), len(x.t))[1]


def _floats(u: Any) -> Any:
    return None if u is None else jnp.asarray(u, float)
