"""The search for an input: random starts, gradient steps, and moves of whole stretches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxid.base import xla
from jaxid.base.jacobian import Model
from jaxid.design.criteria import Optimality
from jaxid.structure.subject import INPUT, Subject, compiled_linearise, linearise

_RANDOM_INPUTS = 128
_ITERATIONS = 150
_MOVES = 600
_TOGETHER = 8  # inputs that are simulated before the host looks at any


class Search:
    """The loss as a function of *levels*: the input of each held stretch, scaled to [0, 1]."""

    def __init__(
        self, subject: Subject, guesses: np.ndarray, whitener: Any, low: Any, high: Any, hold: int
    ) -> None:
        self._subject, self._guesses, self._whitener = subject, guesses, whitener
        self._low, self._high = low, high
        (self._slot,) = subject.arrays_named(INPUT)
        self._stretch = np.arange(len(subject.arrays[self._slot])) // hold
        self._shape = self._stretch[-1] + 1, *low.shape
        self._arrays, self._pull = subject.arrays, _compiled_pull(subject.traced, self._slot)

    def input(self, levels: np.ndarray) -> np.ndarray:
        """The input at each time."""
        u = self._low * (1 - levels) + self._high * levels
        return u.clip(self._low, self._high)[self._stretch]

    def driven(self, levels: np.ndarray) -> Subject:
        """The experiment with this input."""
        return self._subject.with_arrays({self._slot: self.input(levels)})

    def random_levels(
        self, random: np.random.Generator, count: int, binary: bool
    ) -> list[np.ndarray]:
        """Inputs whose mean time between changes runs from one stretch to half the experiment."""
        inputs = []
        for dwell in np.geomspace(1, max(self._shape[0] / 2, 1), count):
            changes = np.cumsum(random.random(self._shape) < 1 / (dwell + binary), axis=0)
            if binary:
                inputs.append((changes + random.integers(2, size=self._shape[1:])) % 2.0)
            else:
                values = random.random((self._shape[0] + 1, *self._shape[1:]))
                inputs.append(np.take_along_axis(values, changes, 0))
        return inputs

    def best(
        self, goal: Optimality, starts: int, random: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        """The best levels found, and how many repeats of the best random binary ones they equal."""
        binary = self._ranked(goal, self.random_levels(random, _RANDOM_INPUTS, binary=True))
        graded = self._ranked(goal, self.random_levels(random, _RANDOM_INPUTS // 2, binary=False))
        # Some starts are drawn inward, where the first steps are free to move any switch.
        inward = [0.5 + (u - 0.5) * (1, 0.2)[i % 2] for i, u in enumerate(binary[:starts])]
        ends = self._ranked(goal, [self._improved(goal, u) for u in (*inward, graded[0])])
        moved = self._ranked(goal, [self._rearranged(goal, u, random) for u in ends[:starts]])
        last = self._improved(goal, self._rearranged(goal, moved[0], random))
        levels = self._tidied(goal, self._ranked(goal, [last, moved[0], binary[0]])[0])
        rival, own = self._losses(goal, [binary[0], levels])
        return levels, float(np.exp(rival - own))

    def _losses(self, goal: Optimality, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """The criterion for each of several levels, or infinity where the model fails."""
        parts = [inputs[i : i + _TOGETHER] for i in range(0, len(inputs), _TOGETHER)]
        information = np.concatenate([self._information(goal, part) for part in parts])
        sound = _is_sound(information)
        losses = np.full(len(inputs), np.inf)
        losses[sound] = goal.loss(information[sound])
        return losses

    def _ranked(self, goal: Optimality, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Several levels, the best first."""
        return [inputs[i] for i in np.argsort(self._losses(goal, inputs), kind="stable")]

    def _improved(self, goal: Optimality, levels: np.ndarray) -> np.ndarray:
        """The end of a bounded quasi-Newton descent."""
        from scipy.optimize import Bounds, minimize

        for smooth in goal.smoothed()[:3]:
            levels = minimize(
                functools.partial(self._loss_and_gradient, smooth),
                levels.ravel(),
                jac=True,
                method="L-BFGS-B",
                bounds=Bounds(0, 1),
                options={"maxfun": _ITERATIONS, "ftol": 1e-6},
            ).x
        return levels.reshape(self._shape)

    def _rearranged(
        self, goal: Optimality, levels: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """The end of a run of random moves, of which those that help are kept.

        A linear system's information is convex in the input, so the gradient holds nearly every
        binary input where it is. A switch has to be moved by a whole step.
        """
        (best,) = self._losses(goal, [levels])
        for _ in range(_MOVES // _TOGETHER):
            trials = [_moved(levels, random) for _ in range(_TOGETHER)]
            if (losses := self._losses(goal, trials)).min() < best:
                levels, best = trials[losses.argmin()], losses.min()
        return levels

    def _tidied(self, goal: Optimality, levels: np.ndarray) -> np.ndarray:
        """Without the last changes, if they come too late to reach the output."""
        (best,) = self._losses(goal, [levels])
        for last in range(len(levels) - 2, -1, -1):
            held = levels[np.minimum(range(len(levels)), last)]
            if self._losses(goal, [held])[0] > best:
                break
            levels = held
        return levels

    def _loss_and_gradient(self, goal: Optimality, flat: np.ndarray) -> tuple[float, np.ndarray]:
        """Both times the number of levels, so that a unit step moves each by a fair amount."""
        levels, gradient = flat.reshape(self._shape), np.zeros(self._shape)
        (information,) = self._information(goal, [levels])
        if not _is_sound(information):
            return 1e3 * flat.size, gradient.ravel()
        shared = self.input(levels), self._subject.constants, self._arrays, self._whitener
        pairs = zip(self._guesses, goal.basis, goal.gain(information), strict=True)
        slopes = np.sum([self._pull(*shared, *own) for own in pairs], axis=0)
        np.add.at(gradient, self._stretch, np.nan_to_num(slopes, posinf=0, neginf=0))
        gradient *= self._low - self._high
        return float(goal.loss(information)) * flat.size, gradient.ravel() * flat.size

    def _information(self, goal: Optimality, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """The matrices of several levels, for each guess."""
        run, constants = compiled_linearise(self._subject.traced), self._subject.constants
        experiments = [_with(self._arrays, self._slot, self.input(levels)) for levels in inputs]
        matrices = []
        for values, basis in zip(self._guesses, goal.basis, strict=True):
            columns = np.array([run(constants, values, x)[1] for x in experiments])
            with np.errstate(all="ignore"):
                matrices.append([_matrix(each * self._whitener, basis) for each in columns])
        return np.swapaxes(matrices, 0, 1)


def _moved(levels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One input with a stretch turned over or shifted in time. It often ends at a switch."""
    trial, count = levels.copy(), len(levels)
    signal = trial.reshape(count, -1)[:, random.integers(levels[0].size)]
    switches = 1 + np.flatnonzero(np.abs(np.diff(signal)) > 0.1)
    place, at_switch, side, length, turn = random.random(5)
    anchors = switches if len(switches) and at_switch < 0.7 else range(count)
    anchor = anchors[int(place * len(anchors))]
    other = anchor + (1 if side < 0.5 else -1) * int(count**length**2)
    stretch = slice(max(min(anchor, other), 0), max(anchor, other))
    if turn < 0.6:
        signal[stretch] = 1 - signal[stretch]
    else:  # take the stretch out, and let all that follows come sooner; or the reverse
        later = signal[stretch.start :]
        later[:] = np.roll(later, anchor - other)
    return trial


def _is_sound(information: np.ndarray) -> Any:
    """Whether the model has stayed far from overflow, for every guess."""
    return np.all(np.abs(information) < 1e100, axis=(-3, -2, -1))


def _with(x: list[Any], slot: int, u: Any) -> list[Any]:
    return [*x[:slot], u, *x[slot + 1 :]]


def _matrix(columns: Any, basis: Any) -> Any:
    """The information of whitened derivatives, in the criterion's coordinates."""
    rows = basis.T @ columns.reshape(len(basis), -1)
    return (rows @ rows.conj().T).real


@functools.lru_cache(maxsize=32)
def _compiled_pull(model: Model, slot: int) -> Callable[..., Any]:
    """The gradient, by the input, of the information's inner product with a matrix."""

    def weighted(
        u: Any, constants: Any, x: list[Any], whitener: Any, values: Any, basis: Any, weights: Any
    ) -> Any:
        _, columns = linearise(model, constants, values, _with(x, slot, u))
        return jnp.sum(_matrix(columns * whitener, basis) * weights)

    return xla.compiled(jax.grad(weighted))
