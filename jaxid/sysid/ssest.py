"""`ssest`: a state-space model, from a subspace start to the least prediction error."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from jaxid.base.options import read_choice, read_count
from jaxid.estimation.result import Fit
from jaxid.models.data import Records
from jaxid.models.innovations import Innovations
from jaxid.models.realisation import Realisation
from jaxid.sysid import conclusion, polynomial_starts
from jaxid.sysid.batch import identified
from jaxid.sysid.objective import Structure
from jaxid.sysid.options import Options, is_cut_short, is_helped
from jaxid.sysid.polynomials import Orders
from jaxid.sysid.search import Search
from jaxid.sysid.study import LONG, Study
from jaxid.sysid.subspace import Matrices, Subspace

_MOST_STATES = 10  # where the order is chosen


def ssest(
    data: Records,
    order: Any = "auto",
    *,
    nk: int = 1,
    focus: str = "prediction",
    **options: Unpack[Options],
) -> Fit:
    """Estimate x[k+1] = A x[k] + B u[k] + K e[k] and y[k] = C x[k] + D u[k] + e[k].

    The matrices are in the observer canonical form, and the entries that it sets are
    fixed. `fit.model` is an `Innovations`.

    Args:
        data: A `Data`, or a list of experiments on one system.
        order: The number of states. By default BIC chooses it, up to 10, and it is lowered if
            the search then fails.
        nk: The delay of the inputs, in samples. Only 0 gives the model a D.
        focus: "prediction", or "simulation" for a model with no K. That is also the result
            where the best K lies on the edge of stability, and the errors are white without it.
        options: `offset`, `initial`, `p0`, `fixed`, `bounds` and the others of `Options`.
    """
    read_choice(focus, "focus", ("prediction", "simulation"))
    nk = read_count(nk, "nk", 0)
    chooses = order is None or (isinstance(order, str) and order == "auto")
    most = _MOST_STATES if chooses else read_count(order, "order", 0)
    if not most:
        raise ValueError("order must be 1 or more. For a model with no state, use fir.")

    def estimator(study: Study, options: Options) -> Fit:
        subspace = _subspace(study, 1 if chooses else most, nk, options)
        if study.precedent:
            return _estimate(subspace, study.precedent.states, nk, focus, options)
        n = subspace.order(most) if chooses else most
        fit = _estimate(subspace, n, nk, focus, options)
        # Spare states leave no clear minimum.
        while chooses and n > 1 and not (fit.success or is_cut_short(fit, options)):
            n = subspace.order(2 * n // 3)
            fit = _estimate(subspace, n, nk, focus, options)
        return fit

    return identified(data, estimator, options)


def _subspace(study: Study, order: int, nk: int, options: Options) -> Subspace:
    """The start of any model of this order or more, if the records are long and rich enough."""
    least = -(-order // study.outputs)
    study.require(least * (2 * study.outputs + study.inputs) * 2, 2 * least, nk)
    study.require_excitation([least] * study.inputs, options.get("offset", True))
    subspace = Subspace(study, nk, max(3 * least + 3, LONG))
    if subspace.past < least:
        raise ValueError(
            f"The record is too short: {study.count} samples let the subspace start look "
            f"{subspace.past} back, but this order needs {least}. Lower it, or record more."
        )
    return subspace


def _estimate(subspace: Subspace, order: int, nk: int, focus: str, options: Options) -> Fit:
    study, long, noise = subspace.study, subspace.long, focus == "prediction"
    first = subspace.model(order, max(subspace.past // 2, -(-order // study.outputs)), noise)
    form = study.precedent or _canonical(_depths(first, study), study.inputs, nk, noise)
    search = Search(study, form, form.like, options, fixed=form.fixed)
    search.pose(form.lag, long.variances)
    fit = search.best(_starts(form, subspace, first), lambda f: f.success and long.is_matched(f))
    is_stated = is_helped(options) or options.get("p0") or options.get("bounds")
    is_open = noise and study.inputs and not (is_stated or study.precedent)
    if is_open and not is_cut_short(fit, options) and search.is_on_edge(fit):
        # White noise on a slow plant draws the predictor's poles to the unit circle, where its
        # free initial state fits the noise. The model that such data show has no K.
        plain = _estimate(subspace, order, nk, "simulation", options)
        if plain.success and conclusion.leaves_white(plain):
            return plain
    return search.finish(search.refined(fit))


@dataclasses.dataclass(frozen=True)
class Canonical(Structure):
    """Luenberger's observer form, with a block of so many states for each output.

    The prediction error is nearly linear in its entries. In the observability form, whose states
    are the outputs' next values, a search on precise data took a hundred times the iterations.
    """

    depths: tuple[int, ...]
    inputs: int
    nk: int
    noise: bool

    @property
    def has_noise(self) -> bool:
        return self.noise

    @property
    def states(self) -> int:
        return sum(self.depths)

    @property
    def lag(self) -> int:
        return max(self.nk - 1, 0)

    @functools.cached_property
    def like(self) -> Matrices:
        """The entries that the form sets, and NaN for the others."""
        n, outputs, depths = self.states, len(self.depths), np.array(self.depths)
        firsts = np.cumsum(depths) - depths
        owners = np.repeat(np.arange(outputs), depths)
        # How far each state lies from the end of its block. What lies beyond another block's depth
        # is free in C, where the other block's output reads it, and zero in that block's column.
        beyond = (firsts + depths)[owners] - np.arange(n) > depths[:, None]
        A = np.eye(n, k=1)
        A[:, firsts[depths > 0]] = np.where(beyond[depths > 0].T, 0, np.nan)
        C = np.where(beyond, np.nan, np.eye(n)[firsts % n] * (depths > 0)[:, None])
        B = np.full((n, self.inputs), np.nan)
        D = np.full((outputs, self.inputs * (not self.nk)), np.nan)
        K = np.full((n, outputs * self.noise), np.nan)
        return {name: m for name, m in zip("ABCDK", (A, B, C, D, K), strict=True) if m.size}

    @functools.cached_property
    def fixed(self) -> list[str]:
        """The names of the entries that the form sets."""
        return [f"{k}[{i}, {j}]" for k in "AC" for i, j in np.argwhere(~np.isnan(self.like[k]))]

    def parameters(self, found: Matrices) -> Matrices:
        """Any model of this order, in this form."""
        A, C = found["A"], found["C"]
        seen = np.vstack([_powers(c, A, n) for c, n in zip(C, self.depths, strict=True)])
        lasts = np.linalg.inv(seen).T[np.cumsum(self.depths) - 1]
        inverse = np.vstack(
            [_powers(g, A.T, n)[::-1] for g, n in zip(lasts, self.depths, strict=True)]
        ).T
        basis = np.linalg.inv(inverse)
        moved = {"A": basis @ A @ inverse, "C": C @ inverse, "D": found["D"]}
        moved |= {name: basis @ found[name] for name in "BK"}
        return {
            name: np.where(np.isnan(like), moved[name], like) for name, like in self.like.items()
        }

    def system(self, p: Any, dt: float) -> Innovations:
        n, outputs, inputs = self.states, len(self.depths), self.inputs
        zero = {"B": (n, inputs), "D": (outputs, inputs), "K": (n, outputs)}
        matrices = {name: np.zeros(shape) for name, shape in zero.items()} | p
        delay = np.full(inputs, self.lag * dt)
        return Innovations._raw(outputs, inputs, dt, **matrices, delay=delay)

    def noise_modes(self, p: Any, system: Realisation) -> list[Any]:
        return [system.A - system.K @ system.C] * self.noise

    def plant_modes(self, p: Any, system: Realisation) -> list[Any]:
        return [system.A] * (not self.noise)


_canonical = functools.lru_cache(Canonical)  # so that its pattern is worked out once


def _starts(form: Canonical, subspace: Subspace, first: Matrices) -> Iterator[Matrices]:
    study = subspace.study
    for found in itertools.chain([first], _rivals(study, form, subspace)):
        with contextlib.suppress(np.linalg.LinAlgError):  # this form cannot hold that model
            yield form.parameters(found)
    if not study.sketches[0].y.any(axis=1).all():  # a constant output shows no state at all
        yield {name: np.nan_to_num(like) for name, like in form.like.items()}


def _rivals(study: Study, form: Canonical, subspace: Subspace) -> Iterator[Matrices]:
    n, shortest = form.states, -(-form.states // study.outputs)
    for future in dict.fromkeys([min(shortest + 1, subspace.past), subspace.past]):
        yield subspace.model(n, future, form.noise)
    # A model of too low an order lies nearer to a short ARX model than to the truth.
    for past in dict.fromkeys([shortest, shortest + 1, 2 * shortest + 1]):
        if past < subspace.past:
            yield Subspace(study, form.nk, past).model(n, past, form.noise)
    if study.outputs == 1:  # the family is that of ARMAX, whose starts suit a slow plant better
        nb = (n + (form.nk == 0)) * bool(study.inputs)
        orders = Orders.read(study, n, nb, n, 0, 0, form.nk)
        for p in polynomial_starts.starts(study, orders):
            yield orders.system(p, study.dt).realise(study.dt)._asdict()


def _powers(row: np.ndarray, A: np.ndarray, count: int) -> np.ndarray:
    """`row` times each of the first powers of A."""
    rows = np.empty((count, len(A)))
    for k in range(count):
        rows[k], row = row, row @ A
    return rows


def _depths(found: Matrices, study: Study) -> tuple[int, ...]:
    """How many states each output supplies. Each next one goes to the output that adds most."""
    A, rows = found["A"], found["C"].copy()
    if study.outputs == 1:
        return (len(A),)
    depths, taken = [0] * study.outputs, np.zeros((0, len(A)))
    for _ in A:
        rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-300
        fresh = rows - rows @ taken.T @ taken
        # An even share is preferred, as its form holds the most models.
        i = int(np.argmax(np.linalg.norm(fresh, axis=1) * 0.3 ** np.array(depths)))
        taken = np.vstack([taken, fresh[i] / (np.linalg.norm(fresh[i]) + 1e-300)])
        rows[i], depths[i] = rows[i] @ A, depths[i] + 1
    return tuple(depths)
