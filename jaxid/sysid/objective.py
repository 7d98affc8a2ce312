"""A structure's one-step predictor, as a model that the core solver can fit."""

import abc
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base.xla import namespace
from jaxid.estimation.result import Fit
from jaxid.models import predictor
from jaxid.models.linear import LinearModel
from jaxid.models.predictor import Track
from jaxid.models.realisation import Realisation, balance
from jaxid.models.running import growth
from jaxid.models.tracks import shared_length
from jaxid.sysid import conclusion
from jaxid.sysid.study import Study

# How far modes may grow in a record, as a power of e, before a barrier pushes them back. A free
# initial state would reward a noise zero beyond the unit circle, so those are kept inside it.
NOISE_GROWTH, PLANT_GROWTH = -1.0, 2.0


@dataclasses.dataclass(frozen=True)
class Structure(abc.ABC):
    """A family of linear models. Its fields are orders, and hashable."""

    @abc.abstractmethod
    def system(self, p: Any, dt: float) -> LinearModel:
        """The member with the parameters `p`, which may be traced."""

    @property
    @abc.abstractmethod
    def has_noise(self) -> bool:
        """Whether the predictor uses past outputs."""

    @property
    @abc.abstractmethod
    def states(self) -> int:
        """The number of states in the predictor."""

    @property
    def lag(self) -> int:
        """How many samples any member looks back beyond its state."""
        return 0

    @property
    def estimates_noise(self) -> bool:
        """Whether the errors should come out white."""
        return self.has_noise

    @property
    def error_gain(self) -> float:
        """The first coefficient of a filter on the errors, which as a noise model is monic."""
        return 1.0

    @property
    def drifts(self) -> bool:
        """Whether the plant integrates, so that an offset in its input is a ramp in its output."""
        return False

    def regression_errors(self, p: Any, track: Track) -> np.ndarray | None:
        """The errors from the best start, if they can be had without running the predictor."""
        return None

    def noise_modes(self, p: Any, system: Realisation) -> list[Any]:
        """Matrices whose eigenvalues are the predictor's poles that come from the noise model."""
        return []

    def plant_modes(self, p: Any, system: Realisation) -> list[Any]:
        """The same for those that come from the plant, unless bounds keep them stable."""
        return []


class Signals(NamedTuple):
    """The `x` of a fit: its records, ready for the predictor."""

    tracks: Track  # with the records along the first axis
    y_levels: Any  # what was subtracted from each record
    u_levels: Any
    place: Any  # for each sample its row among all the tracks, or -1 if it was skipped
    measured: Any  # y, with the track's own stand-in for what is missing
    t: Any
    u0: Any  # the operating point at which the model is reported
    mask: Any = None  # which parameters count, where one program serves many orders
    extras: Any = None  # attributes of the model that were fitted afterwards

    @property
    def span(self) -> Any:
        """The number of rows of the longest track, without its padding."""
        rows = namespace(self.tracks).arange(self.tracks.y.shape[1])[:, None]
        return self.tracks.first.max() + (self.tracks.seen * rows).max()

    def padded(self, count: int) -> "Signals":
        """With skipped samples added, up to `count`."""
        return self._replace(
            place=lengthened(self.place, count, -1),
            measured=lengthened(self.measured, count, 0),
            t=lengthened(self.t, count, 0),
        )


@dataclasses.dataclass(frozen=True)
class Predictor:
    """`f(p, signals)`: each output as it is predicted from the past."""

    structure: Structure
    dt: float
    hold: str
    flat: bool  # y is a vector
    offset: bool
    initial: str
    primed: bool  # a record starts in balance with an input that is not zero, and has no offset
    unstable: bool
    cov: bool = dataclasses.field(default=True, compare=False)

    @classmethod
    def of(cls, study: Study, structure: Structure, offset: bool, unstable: bool) -> "Predictor":
        """The predictor for a study's records."""
        first = study.data[0]
        primed = not offset and any(r.at_rest and r.before.any() for r in study.records)
        flat = first.y.ndim == 1
        return cls(structure, study.dt, first.hold, flat, offset, study.initial, primed, unstable)

    def __call__(self, p: Any, x: Signals) -> Array:
        p = p if x.mask is None else jax.tree.map(jnp.multiply, p, x.mask)
        system = self.realise(p)
        system = system._replace(**{k: jnp.asarray(getattr(system, k)) for k in "ABCDK"})
        errors, spread, spare = jax.vmap(functools.partial(self._errors, system))(x.tracks)
        count = jnp.sum(x.tracks.seen)
        if guards := self._guards(p, system):
            span = x.span, x.tracks.y.shape[1]
            excess = sum(jnp.maximum(predictor.soft_growth(m, *span) - at, 0) for m, at in guards)
            seen = jnp.where(x.tracks.seen > 0, errors, 0)
            squares = jnp.sum(seen**2 / x.tracks.variances[:, None])
            errors += spare * (2 * excess * jnp.sqrt(squares / count + 1e-300))
        if x.tracks.doubt is not None or self.unstable:
            # With this factor the sum of squares is the likelihood, though the variances differ.
            errors *= jnp.where(x.tracks.seen > 0, jnp.exp(jnp.sum(spread) / (2 * count)), 1)
        errors *= self.structure.error_gain
        rows = errors.reshape(-1, errors.shape[-1])
        rows = rows.at[x.place.clip(0)].get(mode="promise_in_bounds")
        predicted = x.measured - jnp.where(x.place[:, None] < 0, 0, rows)
        return predicted[:, 0] if self.flat else predicted

    def realise(self, p: Any) -> Realisation:
        """The system for `p`, as it is run."""
        return self.structure.system(p, self.dt).realise(self.dt, self.hold)

    def is_on_edge(self, p: Any, x: Signals) -> bool:
        """Whether the predictor for `p` is as near to instability as the barrier lets it come."""
        with np.errstate(all="ignore"):
            guards = self._guards(p, self.realise(p))
        return any(np.isfinite(m).all() and growth(m, x.span) > at - 0.9 for m, at in guards)

    def signals(self, study: Study, lag: int, variances: np.ndarray) -> Signals:
        """A study's records for a system that looks `lag` samples back beyond its state."""
        length = shared_length(max(len(record.y) for record in study.records))
        filtered = any(
            record.doubt is not None or (self.structure.has_noise and not record.complete)
            for record in study.records
        )
        # On a whole record the filter's steady gain will do, which for many states is far cheaper.
        unstable = self.unstable and (filtered or self.structure.states <= predictor.MANY_STATES)
        tracks, levels, places, measured = [], [], [], []
        for i, (data, record) in enumerate(zip(study.data, study.records, strict=True)):
            level = np.zeros(study.outputs), np.zeros(study.inputs)
            if self.offset:
                known = ~np.isnan(data.outputs)
                mean = np.sum(data.outputs, axis=0, where=known) / np.maximum(known.sum(0), 1)
                level = mean, record.before if record.at_rest else record.u.mean(0)
            skip, drifts = record.unknown(lag), self.structure.drifts and not record.at_rest
            free = not record.at_rest, self.offset, self.offset and drifts
            tracks.append(record.track(level, skip, length, free, variances, filtered, unstable))
            places.append(np.where(record.ticks < skip, -1, record.ticks + (i * length - skip)))
            measured.append(np.where(np.isnan(data.outputs), level[0], data.outputs))
            levels.append(level)
        fields = zip(*tracks, strict=True)
        return Signals(
            Track._make(None if parts[0] is None else np.array(parts) for parts in fields),
            np.array([y for y, _ in levels]),
            np.array([u for _, u in levels]),
            np.concatenate(places),
            np.concatenate(measured),
            _end_to_end(study),
            _operating_point(study) * self.offset,
        )

    # What the core asks of a model

    dynamic = True
    minds_kinks = True  # `Delays` settles those at whole delays, with no second program

    def prepare(self, x: Any, batched: Any) -> Signals:
        """`Fit.predict` takes a `Data`, or a list of them, whose start and offset it estimates."""
        if isinstance(x, Signals):
            return x
        study = Study(x, self.initial, continuous=not self.structure.has_noise)
        conclusion.require_like(self, study)
        return self.signals(study, self.structure.lag, np.ones(study.outputs))

    def fingerprint(self, p: Any, x: Any) -> Any:
        return self

    def positions(self, x: Signals) -> Any:
        return x.t

    def explain(self, p: Any, x: Signals) -> str:
        if self.is_on_edge(p, x):
            return (
                "The predictor is on the edge of stability, a sign that the model does not suit "
                "the data. Try other orders, or armax or ssest if the plant may be unstable."
            )
        return ""

    def amend(self, fit: Fit) -> Fit:
        return conclusion.amended(self, fit)

    def estimated(self, fit: Fit) -> Any:
        if fit._task.members is not None:
            return [member.model for member in fit]
        return conclusion.estimated(self, fit)

    def _errors(self, system: Realisation, track: Track) -> tuple[Array, Array, Array]:
        drifts, given = self.structure.drifts, jnp.zeros(())
        if self.primed:
            state = balance(system, track.u[0]) * ~track.free[0]
            given = jnp.pad(state, (0, len(system.C) + drifts * track.u.shape[1]))
        if track.doubt is not None or not self.unstable:
            return predictor.least_errors(system, track, drifts, given)
        system, ratios = predictor.stabilised(system, track.variances)
        errors, _, spare = predictor.least_errors(system, track, drifts, given)
        return errors / jnp.sqrt(ratios), jnp.sum(track.seen * jnp.log(ratios)), spare

    def _guards(self, p: Any, system: Realisation) -> list[tuple[Any, float]]:
        plant = [] if self.unstable else self.structure.plant_modes(p, system)
        noise = self.structure.noise_modes(p, system)
        guards = [(m, PLANT_GROWTH) for m in plant] + [(m, NOISE_GROWTH) for m in noise]
        return [guard for guard in guards if len(guard[0])]


def lengthened(array: np.ndarray, count: int, filler: float) -> np.ndarray:
    """`array` with rows of `filler`, up to `count`."""
    rest = np.full((count - len(array), *array.shape[1:]), filler, array.dtype)
    return np.concatenate([array, rest])


def _end_to_end(study: Study) -> np.ndarray:
    """The times of all the samples, with each record after the one before."""
    times = [study.data[0].t]
    for data in study.data[1:]:
        times.append(data.t - data.t[0] + times[-1][-1] + study.dt)
    return np.concatenate(times)


def _operating_point(study: Study) -> np.ndarray:
    """The input's earlier level if it is known, else zero if that is in range, else its mean."""
    record = study.records[0]
    if record.knows_past:
        return record.before
    return np.where((record.u.min(0) <= 0) & (record.u.max(0) >= 0), 0, record.u.mean(0))
