"""Recursive least squares."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_finite, as_real, first_index
from jaxid.base.calling import precise
from jaxid.base.linalg import diagonal
from jaxid.base.options import counted, read_count
from jaxid.display import tracks
from jaxid.display.report import Report, Shown
from jaxid.filters import least_squares, scans
from jaxid.filters.kalman import Sample
from jaxid.filters.least_squares import Found, Settings, State, covariance
from jaxid.models.matrices import read_covariance, read_vector
from jaxid.models.state_space import read_start
from jaxid.recursive.consistency import Consistency, check_consistency
from jaxid.recursive.live import Stepper
from jaxid.recursive.reading import check_not_infinite


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Tracked(Shown):
    """The results of `rls`, with a row for each sample.

    Attributes:
        params: The estimate from the samples so far. Until those determine a parameter, it stays
            at `p0`, or takes a value that fits them, and its variance is infinite.
        innovations: Each value less its prediction from the samples before.
        normalized: The innovations made independent and of unit variance.
        noise: The deviation of a value of unit weight, estimated from the samples so far.
        jumps: Whether a jump was detected at the sample.
        names: Those of the parameters: the columns of `X`, if it is a DataFrame.
    """

    params: Any
    innovations: Any
    normalized: Any
    noise: Any
    jumps: Any
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    _problem: Any

    @property
    def cov(self) -> Any:
        """The covariance of `params`. It takes a second pass over the record."""
        return self._again(_covariances)

    @property
    def stderr(self) -> Any:
        """The standard errors of `params`. They take a second pass over the record."""
        return self._again(_variances) ** 0.5

    def consistency(self, level: float = 0.99) -> Consistency:
        """Test that the innovations are centred, white, and as large as expected."""
        tracks.check_one_series(self.params, "consistency")
        return check_consistency(self.normalized, level)

    def plot(self, params: Any = None, level: float = 0.95) -> Any:
        """Draw each track with its band. `params` has names or positions, or a dict of them."""
        from jaxid.display import filter_plots

        return filter_plots.plot_tracks(
            None, self.params, self.stderr, self.names, params, level, self.jumps
        )

    def to_pandas(self) -> Any:
        """The estimates and their errors, as a DataFrame with a row for each sample."""
        return tracks.frame(None, self.params, self.stderr, self.names)

    def _again(self, run: Callable[..., scans.Table]) -> Any:
        """Another pass over the record, or over each if this result comes from `jax.vmap`."""
        for _ in self.params.shape[:-2]:
            run = jax.vmap(run)
        return run(*self._problem).columns()

    def _report(self) -> Report:
        if not tracks.is_printable(self.params):
            return Report(f"Tracked, with the params {self.params}.", [], [], [])
        facts = [("noise", f"{np.mean(self.noise[..., -1]):.4g}")]
        if self._problem[0].thresholds is not None:
            facts.append(("jumps", f"{np.count_nonzero(self.jumps):,}"))
        return tracks.report("parameter", self.params, self.stderr, self.names, facts)


def rls(
    X: Any,
    y: Any,
    *,
    forgetting: Any = 1.0,
    weights: Any = None,
    sigma: Any = None,
    noise_cov: Any = None,
    p0: Any = None,
    P0: Any = None,
    drift: Any = None,
    jump: float | None = None,
    inflation: float = np.inf,
) -> Tracked:
    """The least-squares estimate of p in y[k] = X[k] @ p + noise, after each sample.

    Args:
        X, y: Samples by parameters, and a vector. For a vector measurement, samples by outputs by
            parameters, and samples by outputs. NaN in either marks a missing value.
        forgetting: Each sample multiplies the weight of all those before by this.
        weights: The cost is Σ w r², and the noise level is estimated, as it is by default.
        sigma, noise_cov: The known deviation of the noise, or its covariance among the outputs.
        p0, P0: A prior's mean and covariance, the latter in units of the noise variance unless
            that is known. By default there is none, and the start is exact.
        drift: A variance, or one for each parameter, that is added to P between samples.
        jump: The chance of a false alarm at each sample, such as 1e-6, of a test that the
            parameters have jumped. By default there is no test.
        inflation: What P is multiplied by at a jump. By default the past is dropped altogether.

    >>> import jaxid
    >>> jaxid.rls([[1, 0], [1, 1], [1, 2]], [1, 3, 8]).params.round(6).tolist()
    [[1.0, 0.0], [1.0, 2.0], [0.5, 3.5]]
    """
    columns = getattr(X, "columns", ())
    X, y = as_real(X, "X"), as_real(y, "y")
    shape = y.shape
    X = X[:, None] if X.ndim == 1 else X
    y = y[:, 0] if X.ndim == 2 and y.shape == (len(X), 1) else y
    if X.ndim not in (2, 3) or X.shape[:-1] != y.shape or not X.size:
        raise ValueError(
            f"X has shape {X.shape} and y has {shape}, but they must be (samples, parameters) and "
            "(samples,), or (samples, outputs, parameters) and (samples, outputs)."
        )
    check_not_infinite(X, "X")
    check_not_infinite(y, "y")
    count, outputs = X.shape[-1], y.size // len(y)
    noise = _read_noise(weights, sigma, noise_cov, y.shape, outputs, len(y))
    record = {"X": X.reshape(len(y), outputs, count), "y": y.reshape(len(y), outputs)} | noise
    absolute = sigma is not None or noise_cov is not None
    settings = _read_settings(count, outputs, absolute, forgetting, drift, jump, inflation)
    pending = np.zeros((count + 1,) * 2) if xla.is_traced(X, P0, noise_cov) else None
    prior = *_read_prior(p0, P0, count), pending
    problem = settings, prior, jax.tree.map(lambda a: a.copy(), record)
    found = _shaped(_estimates(*problem).columns(), shape)
    names = tuple(map(str, columns)) or tuple(f"p[{i}]" for i in range(count))
    return Tracked(*found, names, problem)


class RLS:
    """`rls` as a pure pair of `init` and `step`, for samples that arrive one at a time.

    `count` is the number of parameters and `outputs` that of the values in a sample. The options
    are those of `rls`. The state is a vector.

    >>> import jaxid
    >>> line = jaxid.RLS(2, forgetting=0.99)
    >>> state = line.init()
    >>> for x, y in [(0, 1), (1, 3)]:
    ...     state, estimate = line.step(state, [1, x], y)
    >>> estimate.params.round(6).tolist()
    [1.0, 2.0]
    """

    def __init__(
        self,
        count: int,
        outputs: int = 1,
        *,
        forgetting: Any = 1.0,
        sigma: Any = None,
        noise_cov: Any = None,
        p0: Any = None,
        P0: Any = None,
        drift: Any = None,
        jump: float | None = None,
        inflation: float = np.inf,
    ) -> None:
        count, outputs = read_count(count, "count"), read_count(outputs, "outputs")
        noise = _read_noise(None, sigma, noise_cov, (1, outputs), outputs, 1)
        self._noise = {name: value[0] for name, value in noise.items()}
        self._ones, self._shape = np.ones(outputs), (outputs,) * (outputs > 1)
        settings = _read_settings(count, outputs, bool(noise), forgetting, drift, jump, inflation)
        state = _init(*_read_prior(p0, P0, count), np.zeros((count + 1,) * 2))
        sample = {"X": np.zeros((outputs, count)), "y": self._ones}
        sample |= self._noise or {"weights": self._ones}
        self._settings, self._stepper = (
            settings,
            Stepper(least_squares.step, settings, state, sample),
        )

    def init(self) -> Any:
        """The state before the first sample."""
        return self._stepper.start

    def step(self, state: Any, X: Any, y: Any, weights: Any = None) -> tuple[Any, Found]:
        """The next state, and one row of the results of `rls`."""
        sample = {"X": X, "y": y, "weights": self._ones} | self._noise
        if weights is not None:
            if self._noise:
                raise ValueError("weights cannot be given with sigma or noise_cov.")
            sample["weights"] = _read_weights(weights, "weights") * self._ones
        state, found = self._stepper(state, sample)
        return state, _shaped(found, self._shape)

    def cov(self, state: Any) -> Any:
        """The covariance of the parameters in a state."""
        parts = self._stepper.parts(state)
        return _covariance(self._settings, parts)


def _reporting(report: Callable[[Settings, State, Found], Any]) -> Callable[..., scans.Table]:
    """A pass over a record, with this report on each sample."""

    def run(settings: Settings, prior: Any, record: Sample) -> scans.Table:
        def step(state: State, sample: Sample) -> Any:
            state, found = least_squares.step(settings, state, sample)
            return state, report(settings, state, found)

        return scans.scan(step, least_squares.init(*prior), record)[1]

    return precise(run, xla.compiled)


_estimates = _reporting(lambda settings, state, found: found)
_covariances = _reporting(lambda settings, state, found: covariance(settings, state))
_variances = _reporting(lambda settings, state, found: diagonal(covariance(settings, state)))
_init, _covariance = precise(least_squares.init), precise(covariance)


def _shaped(found: Found, shape: tuple[int, ...]) -> Found:
    params, innovations, normalized, noise, jumps = found
    return Found(params, innovations.reshape(shape), normalized.reshape(shape), noise, jumps != 0)


def _read_settings(
    count: int, outputs: int, absolute: bool, forgetting: Any, drift: Any, jump: Any, inflation: Any
) -> Settings:
    forgetting, thresholds = as_finite(forgetting, "forgetting"), None
    if forgetting.shape:
        raise ValueError(f"forgetting must be one number, but it has shape {forgetting.shape}.")
    if not (xla.is_traced(forgetting) or 0 < forgetting <= 1):
        raise ValueError(f"forgetting must be above 0 and up to 1, not {forgetting}.")
    if drift is not None:
        drift = read_vector(drift, "drift", count, f"X has {counted(count, 'parameter')}")
        drift = _read_weights(drift, "drift")
    if jump is not None:
        from scipy.special import chdtri

        if not 0 < jump < 1:
            raise ValueError(f"jump is the chance of a false alarm, such as 1e-6, not {jump}.")
        thresholds = np.array([np.inf, *chdtri(np.arange(1, outputs + 1), jump)])
    if not inflation >= 1:
        raise ValueError(f"inflation must be 1 or more, not {inflation}.")
    fades = xla.is_traced(forgetting) or forgetting < 1
    level = np.ones(()) if absolute else None
    return Settings(
        forgetting if fades else None, drift, thresholds, np.array(1 / inflation), level
    )


def _read_prior(p0: Any, P0: Any, count: int) -> tuple[Any, Any, Any]:
    why = f"X has {counted(count, 'parameter')}"
    p0 = read_vector(0.0 if p0 is None else p0, "p0", count, why)
    if P0 is None:
        return p0, None, None
    P0, starts = read_start(P0, True, count, why)
    known = np.array(starts) != "diffuse"
    if isinstance(P0, np.ndarray):
        _check_definite(P0[np.ix_(known, known)], "P0")
    return p0, P0, known


def _read_noise(
    weights: Any, sigma: Any, noise_cov: Any, shape: tuple[int, ...], outputs: int, samples: int
) -> Sample:
    options = {"weights": weights, "sigma": sigma, "noise_cov": noise_cov}
    given = [name for name, value in options.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} both describe the noise. Give one.")
    if not given:
        return {}
    if noise_cov is not None:
        cov = read_covariance(
            noise_cov, "noise_cov", outputs, f"y has {counted(outputs, 'output')}"
        )
        if cov.ndim == 3 and len(cov) != samples:
            raise ValueError(f"noise_cov varies over {len(cov)} samples, but y has {samples}.")
        _check_definite(cov, "noise_cov")
        return {"noise_cov": cov + np.zeros((samples, 1, 1))}
    values = _read_weights(options[given[0]], given[0])
    if values.shape not in ((), shape, shape[1:], (samples, 1)):
        raise ValueError(f"{given[0]} has shape {values.shape}, but y has {shape}.")
    values = values.reshape(samples, -1) if values.ndim >= len(shape) else values
    return {"weights": (values if sigma is None else values**-2) + np.zeros((samples, outputs))}


def _read_weights(value: Any, name: str) -> Any:
    values = as_real(value, name)
    check_not_infinite(values, name)
    if (
        isinstance(values, np.ndarray)
        and (bad := values <= 0 if name == "sigma" else values < 0).any()
    ):
        raise ValueError(f"{name}{first_index(bad)} is {values[bad][0]:g}, but must be positive.")
    return values


def _check_definite(cov: Any, name: str) -> None:
    try:
        if isinstance(cov, np.ndarray):
            np.linalg.cholesky(cov)
    except np.linalg.LinAlgError:
        raise ValueError(
            f"{name} is singular. To hold a value exactly, use kalman_filter."
        ) from None
