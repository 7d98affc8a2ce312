"""`Experiment`: the times, input, doses and constants of one run of a dynamic system."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxid.base import xla
from jaxid.models.data import Data

_FIELDS = ("t", "u", "t_u", "t0", "doses", "constants", "route")


class Doses(NamedTuple):
    """Times, and an amount in the form of the state for each, along a leading axis."""

    times: Any
    amounts: Any


@jax.tree_util.register_pytree_with_keys_class
class Experiment:
    """The `x` of a dynamic model, where `t` or `(t, u)` is not enough. It is a pytree.

    Args:
        t: The times of the samples: numbers, dates or durations. Dates count in seconds from `t0`.
        u: The input, with a row for each time in `t_u`.
        t_u: The input's own times, by default `t`. Its last value holds from then on.
        t0: The time of the initial state, in place of the model's.
        doses: Amounts added to the state, as a list of `(time, amount)` pairs, a dict from time to
            amount, or a tuple `(times, amounts)` of arrays. An amount has the form of the state;
            of a dict it may name only some keys. A sample at that time sees the state afterwards.
        constants: Known values by name, which the model's functions find in `p`.

    >>> import jaxid
    >>> model = jaxid.ode(lambda t, x, u, p: -p["k"] * x / p["weight"], 0.0)
    >>> run = jaxid.Experiment([0, 1, 2], doses=[(0, 1.0), (2, 1.0)], constants={"weight": 2.0})
    >>> model({"k": 1.0}, run).round(4)
    array([1.    , 0.6065, 1.3679])
    """

    t: Any
    u: Any
    t_u: Any
    t0: Any
    doses: Doses | None
    constants: dict[str, Any] | None
    route: Any = None  # the order of the events, once the host has found it
    in_order: bool = False  # whether the host has found `t` to be rising
    paired: bool = False  # whether it was given as (t, u), whose parts keep the names x[0], x[1]

    def __init__(
        self,
        t: Any,
        u: Any = None,
        *,
        t_u: Any = None,
        t0: Any = None,
        doses: Any = None,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        if u is None and t_u is not None:
            raise ValueError("t_u gives the times of an input, but there is no u.")
        if isinstance(u, Mapping):
            raise TypeError("u must be an array. For several inputs, make them its columns.")
        if callable(u):
            raise TypeError("u must be an array. Call a function of time inside rhs instead.")
        constants = None if constants is None else dict(constants)
        vars(self).update(t=t, u=u, t_u=t_u, t0=t0, doses=_read_doses(doses), constants=constants)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"An Experiment is immutable. Use replace({name}=...).")

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in self._given().items() if value is not None]
        return f"Experiment({', '.join(given)})"

    def replace(self, **changes: Any) -> "Experiment":
        """A copy with some arguments changed."""
        if changes.keys() <= {"u", "constants"}:
            return self.updated(**changes)
        return Experiment(**self._given() | changes)

    def updated(self, **fields: Any) -> "Experiment":
        """A copy with some fields set as they are, which keeps what the host has found."""
        other = object.__new__(Experiment)
        vars(other).update(vars(self), **fields)
        return other

    def _given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS[:-1]}

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        keys: list[Any] = [jax.tree_util.GetAttrKey(name) for name in _FIELDS]
        if self.paired:
            keys[:2] = map(jax.tree_util.SequenceKey, range(2))
        values = [getattr(self, name) for name in _FIELDS]
        return list(zip(keys, values, strict=True)), (self.in_order, self.paired)

    @classmethod
    def tree_unflatten(cls, flags: Any, values: Any) -> "Experiment":
        experiment = object.__new__(cls)
        vars(experiment).update(
            zip((*_FIELDS, "in_order", "paired"), (*values, *flags), strict=True)
        )
        return experiment


def as_experiment(x: Any) -> Experiment:
    """Read `t`, `(t, u)` or an `Experiment`."""
    if isinstance(x, Experiment):
        return x
    if isinstance(x, Data):
        raise TypeError("x is a Data, which also holds y. Give (data.t, data.u).")
    if x is None or isinstance(x, Mapping):
        raise TypeError("x must be the times t, a tuple (t, u), or an Experiment.")
    if isinstance(x, tuple) and len(x) == 2 and _is_sequence(x[0]):
        return Experiment(*x).updated(paired=True)
    if isinstance(x, list) and len(x) == 2 and np.ndim(x[1]) > 1:
        raise TypeError("With an input, x is the tuple (t, u), not a list.")
    if isinstance(x, tuple) and any(map(_is_sequence, x)):
        raise TypeError("x must be t or (t, u). For several inputs, make them the columns of u.")
    return Experiment(x)


def with_constants(p: Any, constants: Mapping[str, Any] | None) -> Any:
    """The parameters as a model's functions see them."""
    if not constants:
        return p
    if not isinstance(p, Mapping):
        raise TypeError(f"Constants are added to p, so p must be a dict, not {type(p).__name__}.")
    if both := [name for name in constants if name in p]:
        raise ValueError(f"{both[0]!r} is both a parameter and a constant of the experiment.")
    return {**p, **constants}


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _read_doses(doses: Any) -> Doses | None:
    if doses is None or isinstance(doses, Doses):
        return doses
    if isinstance(doses, tuple) and len(doses) == 2 and not isinstance(doses[0], tuple):
        if _is_sequence(doses[0]):
            return Doses(*doses)
        doses = [doses]
    pairs = list(doses.items() if isinstance(doses, Mapping) else doses)
    if not pairs:
        return None
    if not all(_is_sequence(pair) and len(pair) == 2 for pair in pairs):
        raise ValueError("doses must be (time, amount) pairs, or a tuple (times, amounts).")
    times, amounts = zip(*pairs, strict=True)
    return Doses(_stacked(times), _stacked(amounts))


def _stacked(entries: Any) -> Any:
    if isinstance(entries[0], Mapping):
        given = {name: value for entry in entries for name, value in entry.items()}
        return {
            name: _stacked([entry.get(name, np.zeros(np.shape(like))) for entry in entries])
            for name, like in given.items()
        }
    return xla.namespace(entries).asarray(entries)
