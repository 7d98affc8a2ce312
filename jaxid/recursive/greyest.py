"""`greyest`: maximum likelihood for a parameterised `StateSpace`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.calling import call_afresh
from jaxid.base.reading import Reading, first_reading
from jaxid.estimation.fitting import fit
from jaxid.estimation.result import Fit
from jaxid.filters.dense import rounding
from jaxid.filters.kalman import Sample, Update, measured
from jaxid.models.data import Data, read_records
from jaxid.models.state_space import StateSpace
from jaxid.recursive.linear import forward
from jaxid.recursive.reading import Record, read_record

_LONG = 3000  # samples, beyond which chunks are worth their compilation


def greyest(build: Callable[[Any], StateSpace], data: Any, p0: Any, **options: Any) -> Fit:
    """Estimate the parameters of a linear model, its noise included, by maximum likelihood.

    Args:
        build: A JAX function from the parameters to a `StateSpace`, discrete or continuous.
        data: A `Data`, or a list of them that each begin at the model's start. A continuous model
            takes uneven times. A time series may also be a plain array.
        p0: The start: any pytree of numbers.
        options: Those of `fit`, such as `bounds`, `log`, `fixed` and `prior`. A parameter that
            scales a variance is bounded at 0 by default.

    The errors come from the information matrix. `fit.model` is the estimated `StateSpace`, and
    `fit.predict()` gives each output from the samples before and the outputs before it in its own.
    A model with no noise at all is fitted by its simulation, with the noise level estimated.

    >>> import numpy as np, jaxid
    >>> walk = lambda p: jaxid.StateSpace(A=1, C=1, Q=p["q"], dt=1)
    >>> fit = jaxid.greyest(walk, jaxid.Data([0, 2, 0, 2, 4]), {"q": 1.0})
    >>> print(f"{fit.params['q']:.4f}")
    4.0000
    """
    first = _concrete(build, p0)
    data = _as_records(data, first)
    noiseless = not any(np.any(cov) for cov in (first.Q, first.R, first.start[0]))
    if noiseless and "diffuse" in first.start[1]:
        raise ValueError(
            "The model has no noise at p0. Give it Q or R, or give m0 to simulate from."
        )
    model = GreyBox(build, first, noiseless)
    y = np.concatenate([record.y for record in data])
    if not noiseless:
        options.setdefault("noise", "model")
    bounds = options.get("bounds")
    if isinstance(bounds, Mapping | None):
        options["bounds"] = dict.fromkeys(_variances(build, p0), (0, None)) | dict(bounds or {})
    return fit(model, data, y, p0, **options)


@dataclasses.dataclass(frozen=True, eq=False)
class GreyBox:
    """The predictor of a parameterised `StateSpace`, as a model for `fit`. Its `x` is the data."""

    build: Callable[[Any], StateSpace]
    example: StateSpace
    noiseless: bool

    dynamic = True

    def __call__(self, p: Any, x: dict[str, Any]) -> Any:
        model = self.build(p)
        model = model if model.hold == x["hold"] else model.replace(hold=x["hold"])
        parts = [_predictions(model, record) for record in x["records"]]
        mean, variance = (jnp.concatenate(part) for part in zip(*parts, strict=True))
        return mean if self.noiseless else (mean, variance)

    def prepare(self, data: Any, batched: Any = ()) -> dict[str, Any]:
        """The records as the filter takes them."""
        if isinstance(data, dict):
            return data
        given = _as_records(data, self.example)
        models, records, times = zip(
            *[read_record(self.example, record, None, None) for record in given],
            strict=True,
        )
        if len({model.hold for model in models}) > 1:
            raise ValueError("The records differ in `hold`. They must all have the same.")
        t = times[0] if len(times) == 1 else np.arange(sum(map(len, times)), dtype=float)
        return {"records": records, "hold": models[0].hold, "t": t - t[0]}

    def positions(self, x: dict[str, Any]) -> Any:
        """The time of each sample, from the first."""
        return x["t"]

    def estimated(self, result: Fit) -> StateSpace:
        """The system at the estimates."""
        return _concrete(self.build, result.params)

    def explain(self, p: Any, x: Any) -> str:
        """What is wrong with the system at `p`, if anything."""
        try:
            _concrete(self.build, p)
        except ValueError as error:
            return str(error)
        return ""


def _as_records(data: Any, model: StateSpace) -> list[Data]:
    """One or several `Data`, or a plain time series at the model's interval."""
    given = isinstance(data[0] if isinstance(data, list | tuple) and data else data, Data)
    return read_records(data if given else Data(data, dt=model.dt))


@jax.jit
def _predictions(model: StateSpace, record: Record) -> tuple[Array, Array]:
    def report(update: Update, sample: Sample) -> tuple[Array, Array]:
        y, variance = jnp.where(measured(sample), sample["y"], 0), update.weighing.gains.variances
        # A value that was foreseen exactly tells nothing. One that was not rules the point out.
        foreseen = (variance == 0) & (jnp.abs(update.surprises) <= rounding(y) * jnp.abs(y))
        return y - update.surprises, jnp.where(foreseen, np.inf, variance)

    long = len(record.samples["y"]) > _LONG
    mean, variance = forward(model, record, report, concrete=False, chunked=long)[2].columns()
    return (mean[:, 0], variance[:, 0]) if record.vector else (mean, variance)


def _concrete(build: Callable[[Any], StateSpace], p: Any) -> StateSpace:
    """`build(p)` with concrete matrices, which are therefore checked."""

    def attempt(reading: Reading) -> StateSpace:
        tree, leaves = reading.parameters(p)
        model = build(tree.build(jnp.asarray(np.asarray(leaf, float)) for leaf in leaves))
        if not isinstance(model, StateSpace):
            raise TypeError(f"build must return a StateSpace, not {type(model).__name__}.")
        return model

    with xla.precision():
        return first_reading(attempt)


def _variances(build: Callable[[Any], StateSpace], p0: Any) -> list[str]:
    """The parameters that take a variance of the model through 0 as they pass through 0."""

    def attempt(reading: Reading) -> list[str]:
        layout, values = reading.flat(p0)

        def diagonals(values: Array) -> Array:
            model = build(layout.build(values))
            covs = model.Q, model.R, model.start[0]
            return jnp.concatenate([jnp.diagonal(cov, 0, -2, -1).ravel() for cov in covs])

        def crosses(values: Array, own: Array) -> Array:
            at, under = (diagonals(jnp.where(own, value, values)) for value in (0, -1))
            return jnp.any((at == 0) & (under < 0))

        found = call_afresh(jax.vmap(crosses, (None, 0)), values, np.eye(len(values), dtype=bool))
        return [layout.names[i] for i in np.flatnonzero(found & (values >= 0))]

    return first_reading(attempt)
