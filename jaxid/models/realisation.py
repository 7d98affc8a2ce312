"""The one form in which every linear model is run, and the pieces that build it.

The functions take NumPy arrays or traced ones, so a model and its estimator share them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import linalg
from jaxid.base.xla import namespace
from jaxid.filters.dense import repeat, times

_DOUBLINGS = 48  # enough for rates up to 1e9 a sample
WHOLE = 1e-9  # of a sample: a delay this close under a whole number counts as that number


class Realisation(NamedTuple):
    """x[k+1] = A x[k] + B w[k] + K e[k] and y[k] = C x[k] + D w[k] + e[k].

    The entries of w are *taps*: w[k][i] = u[k - lags[i]][sources[i]]. So a delay costs no states.
    """

    A: Any
    B: Any
    C: Any
    D: Any
    K: Any
    sources: Any
    lags: Any


class Block(NamedTuple):
    """A system with one output. `C` and `D` are vectors."""

    A: Any
    B: Any
    C: Any
    D: Any


class Part(NamedTuple):
    """A block that adds to one output, and reads some columns of a common list of signals."""

    block: Block
    output: int
    columns: Sequence[int]


def padded(coefficients: Any, before: int, length: int) -> Any:
    """`coefficients` after `before` zeros, and with zeros up to `length`."""
    zeros = np.zeros(before), np.zeros(length - before - len(coefficients))
    return namespace(coefficients).concatenate([zeros[0], coefficients, zeros[1]])


def monic(coefficients: Any) -> Any:
    """`coefficients` after a leading 1."""
    return namespace(coefficients).concatenate([np.ones(1), coefficients])


def multiplied(first: Any, second: Any) -> Any:
    """The product of two polynomials, as plain arithmetic."""
    length = len(first) + len(second) - 1
    return sum(padded(first * second[i], i, length) for i in range(len(second)))


def companion(coefficients: Any) -> Any:
    """The matrix whose eigenvalues are the roots of `monic(coefficients)`."""
    n = len(coefficients)
    return np.eye(n, k=1) - coefficients[:, None] * np.eye(1, n)


def rational(numerators: Sequence[Any], denominator: Any) -> Block:
    """The observer form of polynomials of one length in falling powers. The last is monic."""
    rows = namespace(numerators).stack(numerators)
    B = (rows[:, 1:] - rows[:, :1] * denominator[1:]).T
    return Block(companion(denominator[1:]), B, np.eye(1, len(B))[0], rows[:, 0])


def delay_line(numerators: Sequence[Any], denominator: Any) -> Block:
    """As `rational`, for polynomials of any length in rising powers of the delay operator."""
    length = max(map(len, [*numerators, denominator]))
    return rational([padded(n, 0, length) for n in numerators], padded(denominator, 0, length))


def side_by_side(parts: Sequence[Part], outputs: int, width: int) -> tuple[Any, Any, Any, Any]:
    """A, B, C and D of the parts together, for `width` signals."""
    xp, n = namespace(parts), sum(len(part.block.A) for part in parts)
    A, B, C = [np.zeros((0, n))], [np.zeros((0, width))], [np.zeros((outputs, 0))]
    D, first = np.zeros((outputs, width)), 0
    for block, output, columns in parts:
        size, reads, row = len(block.A), np.eye(width)[list(columns)], np.eye(outputs)[output]
        A.append(xp.pad(block.A, ((0, 0), (first, n - first - size))))
        B.append(block.B @ reads)
        C.append(row[:, None] * block.C)
        D, first = D + row[:, None] * (block.D @ reads), first + size
    return xp.concatenate(A), xp.concatenate(B), xp.concatenate(C, axis=1), D


def integrals(A: Any, B: Any, interval: Any) -> tuple[Any, Any, Any]:
    """exp(A h), and the states that a unit input and a unit slope of input give from zero."""
    xp, (n, m) = namespace(A, B, interval), B.shape
    top = xp.concatenate([A, B, np.zeros((n, m))], axis=1)
    joint = xp.concatenate([top, np.eye(2 * m, n + 2 * m, n + m)]) * interval
    if xp is np:
        from scipy.linalg import expm

        whole = expm(joint)[..., :n, :]
    else:
        whole = _exponential(joint)[:n]
    return whole[..., :n], whole[..., n : n + m], whole[..., n + m :]


def _exponential(matrix: Any) -> Any:
    """By a fixed number of doublings of exp - 1, as one loop compiles much faster than nested."""
    short = matrix * 0.5**_DOUBLINGS
    change = repeat(_DOUBLINGS, lambda e: 2 * e + times(e, e), short + times(short, short) / 2)
    return np.eye(len(matrix)) + change


def sampled(block: Block, delay: Any, hold: str) -> tuple[Block, Any]:
    """A continuous block of one input, sampled at unit intervals, and the lags of its taps.

    `delay` is in samples, or None. The states are exact. Direct feedthrough is interpolated between
    two samples, since a held input would make it jump as the delay passes a whole number.
    """
    xp = namespace(block, delay)
    whole, part = 0.0, 0.0
    if delay is not None:
        whole = xp.floor(delay + WHOLE)
        part = delay - whole
    if not len(block.A):
        early = late = block.A, block.B, block.B
    elif delay is None:
        late = integrals(block.A, block.B, 1.0)
        early = np.eye(len(block.A)), 0 * block.B, 0 * block.B
    elif xp is np:
        early, late = (integrals(block.A, block.B, h) for h in (part, 1 - part))
    else:
        both = jax.vmap(lambda h: integrals(block.A, block.B, h))(jnp.stack([part, 1 - part]))
        early, late = zip(*both, strict=True)
    rest, held, ramp = late
    taps = {0: held, 1: rest @ early[1]}
    if hold == "linear":
        older = rest @ (early[1] * part - early[2])
        taps = {0: taps[1] - older + held - ramp, 1: older, -1: ramp}
    if delay is None:
        del taps[1]
    shares = {0: 1 - part, 1: part, -1: 0.0}
    D = xp.concatenate([block.D * shares[lag] for lag in taps])
    B = xp.concatenate(list(taps.values()), axis=1)
    return Block(rest @ early[0], B, block.C, D), whole + np.array(list(taps))


def balance(system: Realisation, level: Any) -> Any:
    """The state in which a constant input holds the system, or with an integrator the nearest."""
    drive, leak = system.B @ level[system.sources], np.eye(len(system.A)) - system.A
    if namespace(drive, leak) is np:
        return np.linalg.lstsq(leak, drive)[0] if drive.any() else drive
    return linalg.regress(jnp.vstack([leak.T, drive]), jnp.ones(len(drive), bool), 1e-28)[0]


def absorbed(system: Realisation, inputs: int, kept: np.ndarray) -> tuple[np.ndarray, ...]:
    """A, B, C, D and K with no taps: states delay each input by all but its `kept` samples."""
    A, B, C, D, K, sources, lags = system
    B, D, lags = B.copy(), D.copy(), lags.astype(int) - kept[sources]
    # The next input enters the state under a linear hold. The state less that part is causal.
    for tap in np.flatnonzero(lags < 0):
        now = tap - 1 - (tap > 1 and lags[tap - 1] == 1)
        B[:, now], D[:, now] = B[:, now] + A @ B[:, tap], D[:, now] + C @ B[:, tap]
        B[:, tap], lags[tap] = 0, 0
    used = B.any(0) | D.any(0)
    depths = np.array([lags[used & (sources == j)].max(initial=0) for j in range(inputs)], int)
    n, size = len(A), len(A) + depths.sum()
    firsts = n + np.cumsum(depths) - depths
    table = np.zeros((size + len(C), size + inputs))  # [[A, B], [C, D]]
    rows = np.r_[:n, size : size + len(C)]
    table[rows, :n] = np.vstack([A, C])
    for tap in np.flatnonzero(used):
        j, lag = sources[tap], lags[tap]
        table[rows, firsts[j] + lag - 1 if lag else size + j] += np.r_[B[:, tap], D[:, tap]]
    for j, (first, depth) in enumerate(zip(firsts, depths, strict=True)):
        table[first + np.arange(depth), np.r_[size + j, first : first + depth - 1][:depth]] = 1
    (A, B), (C, D) = (np.hsplit(half, [size]) for half in np.vsplit(table, [size]))
    return A, B, C, D, np.vstack([K, np.zeros((size - n, len(C)))])
