"""`procest`, `tfest` and `process_model`."""

import dataclasses
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxid.base import xla
from jaxid.base.arrays import as_finite
from jaxid.base.calling import call_afresh
from jaxid.estimation.result import Fit
from jaxid.models import clock, predictor
from jaxid.models.data import Records, read_hold
from jaxid.models.nesting import read_counts, read_table
from jaxid.models.predictor import Track
from jaxid.models.transfer import TransferFunction
from jaxid.sysid import continuous_search
from jaxid.sysid.batch import identified
from jaxid.sysid.continuous import Channels
from jaxid.sysid.forms import Coefficients, Process
from jaxid.sysid.options import Options, knowing
from jaxid.sysid.study import Study


def procest(
    data: Records,
    structure: Any,
    *,
    disturbance: Any = "auto",
    focus: Any = "prediction",
    **options: Unpack[Options],
) -> Fit:
    """Estimate Kp (1 + Tz s) e^(-Td s) / ((1 + Tp1 s)(1 + Tp2 s)(1 + Tp3 s)), or part of it.

    No start is needed, and the data need no detrending. Times are in the unit of the data's, and
    the delay may be any fraction of a sample. `fit.model` is a `TransferFunction`.

    Args:
        data: A `Data`, or a list of experiments on one system. The times may be uneven.
        structure: "P", 0 to 3 poles, then any of "D" for the delay, "Z" for the zero, "I" for an
            integrator, and "U" for 1 + 2 Zeta Tw s + (Tw s)² in place of the first two poles.
            With several channels: one for all, or a table of outputs by inputs with None for no
            path. The parameters are then under "G", as in "G[1].Kp".
        disturbance: The noise C(q) / D(q) e: None, "arma1", "arma2" or (nc, nd). By default there
            is one only if the data show feedback, under which the estimate needs it.
        focus: The error that the plant minimises: that of "prediction", of "simulation", or of
            simulation in a band (low, high), in radians per unit of time. With the last two, a
            disturbance is fitted afterwards, and is in `fit.model` alone.
        options: `offset`, `initial`, `p0`, `fixed`, `bounds` and the others of `Options`.

    >>> import jaxid
    >>> u = jaxid.prbs(300, hold=5)
    >>> y = jaxid.TransferFunction([2], [5, 1], delay=3.7).simulate(u, dt=1)
    >>> fit = jaxid.procest(jaxid.Data(y, u), "P1D")
    >>> {name: round(float(value), 6) for name, value in fit.params.items()}
    {'Kp': 2.0, 'Tp1': 5.0, 'Td': 3.7}
    """

    def estimator(study: Study, options: Options) -> Fit:
        names = read_table(structure, "structure", study.outputs, study.inputs or 1)
        forms = [[None if name is None else Process.named(name) for name in row] for row in names]
        return continuous_search.estimate(study, forms, disturbance, focus, options)

    return identified(data, estimator, options, continuous=True)


def tfest(
    data: Records,
    poles: Any,
    zeros: Any = None,
    delay: Any = "estimate",
    *,
    disturbance: Any = "auto",
    focus: Any = "prediction",
    **options: Unpack[Options],
) -> Fit:
    """Estimate a continuous transfer function with a delay, in falling powers of s.

    The parameters are "num", "den" without its leading 1, and "Td". The other arguments are those
    of `procest`, and `fit.model` is a `TransferFunction`.

    Args:
        poles, zeros: How many: one number, or a table of outputs by inputs. By default there is
            one zero fewer than poles.
        delay: "estimate", or its known value, in the same shape.
    """

    def estimator(study: Study, options: Options) -> Fit:
        shape = study.outputs, study.inputs or 1
        below = np.array(read_counts(poles, "poles", *shape))
        above = (
            (below - 1).clip(0) if zeros is None else np.array(read_counts(zeros, "zeros", *shape))
        )
        if (above > below).any():
            raise ValueError(f"There must be no more zeros than poles, not {zeros} and {poles}.")
        delays = np.vectorize(_read_delay, [float])(read_table(delay, "delay", *shape))
        forms = np.vectorize(Coefficients, [object])(below, above, delays != 0).tolist()
        channels = Channels(forms, ()).each()
        known = {stem + "Td": delays[pair] for pair, _, stem in channels if delays[pair] > 0}
        return continuous_search.estimate(study, forms, disturbance, focus, knowing(options, known))

    return identified(data, estimator, options, continuous=True)


@dataclasses.dataclass(frozen=True)
class ProcessModel:
    """A process model as a function `f(p, (t, u))` that `fit` and the design tools take."""

    form: Process
    hold: str

    dynamic = True

    def __call__(self, p: Any, x: Any) -> Array:
        t, u = self.prepare(x, ())
        return call_afresh(self._output, p, t, u, key=self)

    def system(self, p: Any) -> TransferFunction:
        """The model with the parameters `p`."""
        if missing := self.form.example().keys() - p.keys():
            raise ValueError(f"p lacks {', '.join(sorted(missing))}.")
        return TransferFunction.of([[self.form.channel(p)]], None, None)

    def prepare(self, x: Any, batched: Any) -> Any:
        """Check that the times are even."""
        if not isinstance(x, tuple | list) or len(x) != 2:
            raise TypeError("A process model takes x = (t, u).")
        t, u = x
        if not batched and not xla.is_traced(t):
            t = clock.read_times(t, len(u))
            grid = clock.grid_of(t)
            if grid is None or grid.ticks[-1] >= len(t):
                raise ValueError("A process model needs even times. procest takes others.")
        return t, as_finite(u, "u")

    def fingerprint(self, p: Any, x: Any) -> Any:
        return self

    def positions(self, x: Any) -> Any:
        return x[0]

    def _output(self, p: Any, t: Any, u: Any) -> Array:
        system = self.system(p).realise((t[-1] - t[0]) / (len(t) - 1), self.hold)
        nothing, inputs = jnp.zeros((len(t), 1)), jnp.append(0, u)[:, None]
        track = Track(nothing, None, inputs, None, 1, None, None)
        return 0 - predictor.run(system, track, jnp.zeros(len(system.A) + 1)).errors[:, 0]


def process_model(structure: str, *, hold: str = "zero") -> ProcessModel:
    """The process model of this name as `f(p, (t, u))`: its output from rest, at even times.

    It can be differentiated by `p` and by `u`. `f.system(p)` is its `TransferFunction`.

    >>> import jaxid
    >>> lag = jaxid.process_model("P1")
    >>> lag({"Kp": 2.0, "Tp1": 1.0}, ([0, 1, 2], [1, 1, 1])).round(4).tolist()
    [0.0, 1.2642, 1.7293]
    """
    return ProcessModel(Process.named(structure), read_hold(hold))


def _read_delay(delay: Any) -> float:
    """NaN for one that is to be estimated."""
    if delay is None or delay == "estimate":
        return np.nan
    stamp = np.array(np.nan) if isinstance(delay, str) else clock.read_stamps(delay, "delay")
    value = clock.in_seconds(stamp, "delay")
    if not 0 <= value < np.inf:
        raise ValueError(f"delay must be 'estimate', or zero or more, not {delay!r}.")
    return float(value)
