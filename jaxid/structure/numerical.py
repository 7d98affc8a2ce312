"""The numerical test: the rank of the model's own Jacobian, in floats.

The Jacobian of the given experiment settles most directions in parameter space. Those that it
leaves open are then tried in two further ways: in other experiments, which reach other branches,
and by finite moves, which see the position of a jump.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxid.models.ode import ODE
from jaxid.structure.experiments import other_experiments, well_sampled
from jaxid.structure.information import analysed, as_rows, undetermined
from jaxid.structure.subject import Subject
from jaxid.uncertainty.covariance import Decomposition, combinations

_SPREADS = (0.3, 0.1, 0.01)  # of the random points around the given one
_RTOL = 1e-11
_LEAST_SINGULAR = 1e-10  # of the largest, once each parameter's column has length 1
_ROUNDING = 1e-14
_LEAST_EFFECT = 1e-3  # of an open direction, in relative terms. It is far above any secant's error
_SECANT = 1e-3  # the move of the parameters' logarithms
_MOVES = (0.3, -0.3, 3, -3)  # likewise, to pass a jump

Change = Callable[[np.ndarray], np.ndarray]  # of the output, for a move of the logarithms


class Numerical(NamedTuple):
    """What the test found."""

    rank: int
    lost: list[str]
    fix: list[str]
    combinations: list[str]


def numerical_test(subject: Subject) -> Numerical:
    """Test near the given parameters. A point or an experiment can only fall short of the rank."""
    subject, names = accurate(well_sampled(subject)), subject.layout.names
    values, parts = _best([subject])
    if parts.rank < len(names):
        experiments = [subject, *other_experiments(subject)]
        values, parts = _best(experiments[:2])
        parts = _narrowed(parts, experiments, values)
    fix: list[int] = []
    lost = undetermined(parts, names)
    for i in reversed([names.index(name) for name in lost]):
        if np.linalg.matrix_rank(parts.null[:, [*fix, i]], tol=parts.blur) > len(fix):
            fix.append(i)
    groups = combinations(parts, names, values[subject.layout.free], subject.output)
    texts = [text for _, known in groups for text in known]
    powers = [text.split(" ", 2)[2] for text in texts if not text.startswith("the combination")]
    formulas = [text.replace(" ", "").replace("^", "**") for text in powers]
    return Numerical(int(parts.rank), lost, [names[i] for i in sorted(fix)], formulas)


def accurate(subject: Subject) -> Subject:
    """The subject, with a differential equation integrated nearly to rounding."""
    if not isinstance(subject.model, ODE):
        return subject
    model = dataclasses.replace(subject.model, rtol=_RTOL, atol=None)
    traced, constants = subject.x.read(model, subject.layout, np.float64)
    return subject._replace(model=model, traced=traced, constants=constants)


def _best(experiments: Sequence[Subject]) -> tuple[np.ndarray, Decomposition]:
    """The point of the highest rank, among a few near the given one, and its decomposition."""
    subject, random, found = experiments[0], np.random.default_rng(0), []
    for spread in _SPREADS:
        values = subject.nearby(random, spread)
        rows, scales = zip(*(_relative_rows(each, values) for each in experiments), strict=True)
        if np.isfinite(scales[0]).any():
            parts = analysed(_truncated(np.vstack(rows) / np.abs(values[subject.layout.free])))
            found.append((values, parts._replace(blur=np.maximum(parts.blur, 1e-6))))
            if parts.rank == len(subject.layout.names):
                break
    if not found:
        raise ValueError("The model or its derivatives are not finite at p, nor near it.")
    return max(found, key=lambda pair: pair[1].rank)


def _relative_rows(subject: Subject, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The effects of relative changes, cleared of rounding, and the scale of each row.

    An output has one scale at all its samples. A row that is not finite has an infinite scale.
    """
    value, columns = subject.linearise(values)
    rows, sizes = as_rows(columns) * np.abs(values[subject.layout.free]), abs(as_rows(value[None]))
    finite = np.isfinite(rows).all(-1, keepdims=True) & np.isfinite(sizes)
    rows, sizes = np.where(finite, rows, 0), np.where(finite, sizes, 0)
    effects = np.abs(rows).max(0)
    scales = np.maximum(sizes.max(0), effects.max(-1, keepdims=True))
    rows = np.where(effects > _ROUNDING * scales, rows, 0)
    scales = np.where(finite, np.where(scales > 0, scales, 1), np.inf)
    return (rows / scales).reshape(-1, rows.shape[-1]), scales.ravel()


def _truncated(rows: np.ndarray) -> np.ndarray:
    """A factor of the same information, without the directions that only errors support."""
    norms = np.linalg.norm(rows, axis=0)
    _, singular, directions = np.linalg.svd(
        rows / np.where(norms > 0, norms, 1), full_matrices=False
    )
    kept = singular > _LEAST_SINGULAR * singular[0]
    return singular[kept, None] * directions[kept] * norms


def _narrowed(
    parts: Decomposition, experiments: Sequence[Subject], values: np.ndarray
) -> Decomposition:
    """Without the open directions that have an effect in any of the experiments."""
    sizes = np.abs(values[experiments[0].layout.free])
    null = parts.null[parts.rank :] * (np.linalg.norm(parts.null, axis=0) > parts.blur)
    ways = np.linalg.qr((null / parts.norms / sizes).T)[0].T  # as relative changes
    for experiment in experiments:
        if len(ways):
            effects = _effects(experiment, values, ways)
            _, singular, turns = np.linalg.svd(np.linalg.qr(effects, mode="r"))
            ways = turns[np.sum(singular > _LEAST_EFFECT) :] @ ways
    if len(ways) == len(null):
        return parts
    rank = np.asarray(len(sizes) - len(ways))
    return parts._replace(null=ways, norms=1 / sizes, rank=rank, blur=np.asarray(_LEAST_EFFECT))


def _effects(subject: Subject, values: np.ndarray, ways: np.ndarray) -> np.ndarray:
    """What each way changes, one a column: by secants, and by the jumps that it moves."""
    rows, scales = _relative_rows(subject, values)
    start = values[subject.layout.free]
    before = subject.output(start)

    def change(move: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            difference = subject.output(start * np.exp(np.sign(start) * move)) - before
            relative = as_rows(difference[None]).ravel() / scales
        return np.where(np.isfinite(relative), relative, 0)

    units = np.eye(len(start))[np.linalg.norm(ways, axis=0) > _LEAST_EFFECT]
    jumps = [u for u in units if not np.any(rows @ u) and _places_a_jump(change, u, units)]
    return np.vstack([_secants(change, ways), *(ways @ unit for unit in jumps)])


def _secants(change: Change, ways: np.ndarray) -> np.ndarray:
    """The slope along each way, as a mean over the samples at which it keeps for half the move."""
    whole, half = (
        np.column_stack([change(move * way) - change(-move * way) for way in ways]) / (2 * move)
        for move in (_SECANT, _SECANT / 2)
    )
    steady = np.abs(whole - half).max(1) <= 0.01 * np.abs(half).max(1)
    return whole * steady[:, None] / np.sqrt(len(whole))


def _places_a_jump(change: Change, unit: np.ndarray, units: np.ndarray) -> bool:
    """Whether one parameter moves a jump across a sample, and none of the other `units` does."""

    def crossed(move: np.ndarray) -> bool:
        return bool(np.abs(change(move)).max() > _LEAST_EFFECT)

    if (after := next((size * unit for size in _MOVES if crossed(size * unit)), None)) is None:
        return False
    before = 0 * unit
    for _ in range(30):
        middle = (before + after) / 2
        before, after = (before, middle) if crossed(middle) else (middle, after)
    nudges = [size * other for other in units if not other @ unit for size in (1e-5, -1e-5)]
    return not any(crossed(before + nudge) for nudge in nudges)
