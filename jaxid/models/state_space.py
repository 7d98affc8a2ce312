"""`StateSpace`: a linear model with Gaussian noise."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_finite, as_real, frozen
from jaxid.base.calling import precise
from jaxid.base.options import counted, read_choice
from jaxid.filters import sampling
from jaxid.filters.dense import times
from jaxid.models.clock import read_duration
from jaxid.models.matrices import read_covariance, read_matrix, read_vector

_LEAVES = ("A", "B", "C", "D", "Q", "R", "m0", "_known", "dt")
_STARTS = ("diffuse", "stationary")


@jax.tree_util.register_pytree_with_keys_class
class StateSpace:
    """x[k+1] = A x[k] + B u[k] + w[k] and y[k] = C x[k] + D u[k] + v[k]. An immutable pytree.

    Any of the six matrices may have a leading axis, with one entry for each sample. Row k of
    `A`, `B` and `Q` takes the state from sample k to the next. A matrix that is left out is zero.

    Args:
        A, B, C, D: The system. A vector is one column of `B`, or one row of `C`.
        Q, R: The covariances of w and v, which may be singular. Each is a matrix, its diagonal, or
            one variance for every entry.
        m0, P0: The mean and covariance of the state at the first sample, before its measurement.
            `P0` may be "diffuse", "stationary", or a list with one of those or a variance for each
            state. Without `P0` the start is exactly `m0`, or diffuse if there is no `m0` either.
            Without `m0`, stationary states start in balance with the first input.
        dt: The sampling interval. None makes the model continuous, dx = (A x + B u) dt + dw, with
            `Q` a spectral density. `R` is still the covariance of one measurement.
        hold: A continuous model's input between samples: "zero" holds it, "linear" interpolates.

    >>> import jaxid
    >>> lag = jaxid.StateSpace(A=-1.0, B=1.0, C=1.0, Q=2.0, dt=None).sample(0.5)
    >>> print(lag.A.round(4), lag.B.round(4), lag.Q.round(4))
    [[0.6065]] [[0.3935]] [[0.6321]]
    """

    A: Any
    B: Any
    C: Any
    D: Any
    Q: Any
    R: Any
    m0: Any
    dt: Any
    hold: str
    _known: Any  # P0, with zeros for the states whose start is a word
    _starts: tuple[str, ...]  # for each state, "known", "diffuse" or "stationary"

    def __init__(
        self,
        A: Any,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        *,
        Q: Any = None,
        R: Any = None,
        m0: Any = None,
        P0: Any = None,
        dt: Any,
        hold: str = "zero",
    ) -> None:
        A = as_finite(A, "A")
        A = A.reshape(1, 1) if A.size == 1 and A.ndim < 2 else A
        if A.ndim not in (2, 3) or A.shape[-1] != A.shape[-2]:
            raise ValueError(
                f"A has shape {A.shape}, but it must be square, or (samples, n, n) to vary in time."
            )
        if C is None:
            raise TypeError("C is required. To measure every state, pass the identity matrix.")
        if read_choice(hold, "hold", ("zero", "linear")) == "linear" and dt is not None:
            raise ValueError("hold='linear' needs a continuous model, with dt=None.")
        n = A.shape[-1]
        states = f"A has {counted(n, 'state')}"
        C = read_matrix(C, "C", (None, n), states)
        outputs = f"C has {counted(C.shape[-2], 'output')}"
        B, D = _read_gains(B, D, n, C.shape[-2], states, outputs)
        known, starts = read_start(P0, m0 is not None, n, states)
        fields = {
            "A": A,
            "B": B,
            "C": C,
            "D": D,
            "Q": read_covariance(Q, "Q", n, states),
            "R": read_covariance(R, "R", C.shape[-2], outputs),
            "m0": None if m0 is None else read_vector(m0, "m0", n, states),
            "_known": known,
            "dt": None if dt is None else read_duration(dt),
        }
        own = {k: frozen(v.copy()) if isinstance(v, np.ndarray) else v for k, v in fields.items()}
        vars(self).update(own, hold=hold, _starts=starts)
        self._check_lengths()
        self._check_stationary()

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A StateSpace is immutable. Use replace({name}=...).")

    @property
    def P0(self) -> Any:
        """The first state's covariance, in a form that the constructor takes."""
        kinds = set(self._starts)
        if kinds <= {"known"}:
            return self._known
        if len(kinds) == 1:
            return self._starts[0]
        if "stationary" not in kinds and not xla.is_traced(self._known):
            return self._known + np.diag([np.inf if s == "diffuse" else 0 for s in self._starts])
        return [self._known[i, i] if s == "known" else s for i, s in enumerate(self._starts)]

    @property
    def start(self) -> tuple[Any, tuple[str, ...]]:
        """The known part of `P0`, and for each state "known", "diffuse" or "stationary"."""
        return self._known, self._starts

    @property
    def states(self) -> int:
        """The number of states."""
        return self.A.shape[-1]

    @property
    def inputs(self) -> int:
        """The number of inputs."""
        return self.B.shape[-1]

    @property
    def outputs(self) -> int:
        """The number of outputs."""
        return self.C.shape[-2]

    @property
    def varying(self) -> dict[str, int]:
        """The matrices that vary in time, with the number of samples that each covers."""
        return {name: len(vars(self)[name]) for name in "ABCDQR" if vars(self)[name].ndim == 3}

    def replace(self, **changes: Any) -> "StateSpace":
        """The model with some of its arguments changed."""
        fields = {name: getattr(self, name) for name in (*"ABCDQR", "m0", "P0", "dt", "hold")}
        if not self.inputs:  # so that they follow a change in the number of inputs
            fields |= {"B": None, "D": None}
        return StateSpace(**fields | changes)

    def sample(self, dt: Any) -> "StateSpace":
        """The discrete model that agrees exactly with this continuous one every `dt`.

        With `hold="linear"` the next input enters the state, through a matrix H. The discrete
        model's state is then x - H u, and `m0` describes that.
        """
        if self.dt is not None:
            raise ValueError("This model is discrete already. Only one with dt=None is sampled.")
        if self.varying:
            raise ValueError(f"{', '.join(self.varying)} varies in time; pass t= to the filter.")
        A, B, D, Q = _sampled(self, read_duration(dt))
        return self.replace(A=A, B=B, D=D, Q=Q, dt=dt, hold="zero")

    def __repr__(self) -> str:
        sizes = map(counted, (self.states, self.inputs, self.outputs), ("state", "input", "output"))
        lines = [f"StateSpace: {', '.join(sizes)}, "]
        lines[0] += "continuous" if self.dt is None else f"dt = {self.dt}"
        for name in (*"ABCDQR", "m0", "P0"):
            value = getattr(self, name)
            if value is not None and getattr(value, "size", True):
                text = f"varies over {len(value)} samples" if name in self.varying else str(value)
                lines.append(f"{name:>4} = " + text.replace("\n", "\n" + " " * 7))
        return "\n".join(lines)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        """The arrays, and the static facts."""
        return operator.attrgetter(*_LEAVES)(self), (self.hold, self._starts)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        """As `tree_flatten`, with the names that the constructor takes."""
        leaves, static = self.tree_flatten()
        keys = [jax.tree_util.GetAttrKey(name.replace("_known", "P0")) for name in _LEAVES]
        return list(zip(keys, leaves, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "StateSpace":
        """Rebuild without checks, as the leaves may be batched, or be derivatives."""
        model = object.__new__(cls)
        vars(model).update(zip(_LEAVES, leaves, strict=True), hold=static[0], _starts=static[1])
        return model

    def _check_lengths(self) -> None:
        if len(set(self.varying.values())) > 1:
            lengths = ", ".join(f"{name} has {count}" for name, count in self.varying.items())
            raise ValueError(f"Matrices that vary in time need one entry a sample, but {lengths}.")

    def _check_stationary(self) -> None:
        settled = np.array(self._starts) == "stationary"
        if not settled.any() or xla.is_traced(self.A):
            return
        A = self.A if self.A.ndim == 2 else self.A[0]
        if A[np.ix_(settled, ~settled)].any():
            raise ValueError("P0 calls some states stationary, but A drives them by the others.")
        poles = np.linalg.eigvals(A[np.ix_(settled, settled)])
        growth = poles.real if self.dt is None else np.abs(poles) - (1 - 1e-13)
        if growth.max() >= 0:
            raise ValueError(
                f"P0 is 'stationary', but A has the pole {poles[growth.argmax()]:.6g}, which does "
                "not decay. Use 'diffuse', or a list that says which states are which."
            )


def read_start(P0: Any, has_mean: bool, n: int, why: str) -> tuple[Any, tuple[str, ...]]:
    """The known part of `P0`, and the kind of each state's start."""
    if P0 is None:
        P0 = 0.0 if has_mean else "diffuse"
    entries = [P0] * n if isinstance(P0, str) else P0
    starts = ("known",) * n
    if isinstance(entries, list | tuple) and any(isinstance(entry, str) for entry in entries):
        if any(isinstance(entry, str) and entry not in _STARTS for entry in entries):
            raise ValueError(f"P0 must be a covariance, 'diffuse' or 'stationary', not {P0!r}.")
        starts = tuple(entry if isinstance(entry, str) else "known" for entry in entries)
        P0 = [0.0 if isinstance(entry, str) else entry for entry in entries]
    P0 = as_real(0.0 if isinstance(P0, str) else P0, "P0")
    if isinstance(P0, np.ndarray) and np.isposinf(P0).any() and P0.shape in ((), (n,), (n, n)):
        P0 = P0.copy() if P0.ndim == 2 else np.diag(P0 + np.zeros(n))
        endless = np.isposinf(np.diag(P0))
        P0[endless, endless] = 0
        starts = tuple("diffuse" if e else s for e, s in zip(endless, starts, strict=True))
    return read_covariance(P0, "P0", n, why, varying=False), starts


def _read_gains(B: Any, D: Any, n: int, p: int, states: str, outputs: str) -> tuple[Any, Any]:
    if isinstance(D, int | float) and D == 0:  # a plain 0 fits any number of inputs
        D = None
    if B is None:
        D = np.zeros((p, 0)) if D is None else read_matrix(D, "D", (p, None), outputs)
        return np.zeros((n, D.shape[-1])), D
    B = read_matrix(B, "B", (n, None), states)
    shape = p, B.shape[-1]
    why = f"{outputs} and B has {counted(shape[1], 'input')}"
    return B, np.zeros(shape) if D is None else read_matrix(D, "D", shape, why)


@precise
def _sampled(model: StateSpace, dt: Any) -> tuple[Any, Any, Any, Any]:
    A, held, ramp, Q = sampling.sample(model.A, model.B, model.Q, dt)
    if model.hold == "zero":
        return A, held, model.D, Q
    return A, held + times(A - jnp.eye(len(A)), ramp), model.D + times(model.C, ramp), Q
