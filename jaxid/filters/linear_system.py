"""A linear system as a Kalman filter sees it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxid.filters import kalman, sampling
from jaxid.filters.dense import congruent, times
from jaxid.filters.kalman import Image, Sample, State
from jaxid.filters.spread import Spread, factor, stack, transform

# Reverse mode would else store every doubling of every interval.
_sample = jax.checkpoint(sampling.sample, prevent_cse=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear:
    """The matrices that hold throughout. Those that vary come with each sample.

    Samples that have a time "t" belong to a continuous system, which is sampled at each step.
    """

    fixed: dict[str, Any]  # "A" to "D", "Q" and "R" with their factors, and perhaps "ramp"
    balance: Array  # the start's mean for each unit of the first input
    ramps: bool = dataclasses.field(metadata={"static": True})  # u is linear between samples
    noisy: bool = dataclasses.field(default=False, metadata={"static": True})  # R is known regular

    def transition(self, last: Sample, sample: Sample) -> tuple[Array, Array, Spread]:
        """From the `last` sample to this one: the state's matrix, the input's effect, the noise."""
        A, B, noise = self.matrix("A", last), self.matrix("B", last), self.noise("Q", last)
        ramp: Any = self.fixed.get("ramp")
        if "t" in sample:
            interval = jnp.where(sample["t"] < last["t"], np.nan, sample["t"] - last["t"])
            A, B, ramp, Q = _sample(A, B, noise.cov, interval)
            noise = factor(Q)
        drive = times(B, last["u"])
        return A, drive + times(ramp, sample["u"] - last["u"]) if self.ramps else drive, noise

    def predict(self, state: State, sample: Sample) -> Image:
        first = state.steps == 0
        last = {name: jnp.where(first, sample[name], old) for name, old in state.last.items()}
        A, drive, noise = self.transition(last, sample)
        start = state.mean + times(self.balance, sample["u"])
        mean = jnp.where(first, start, times(A, state.mean) + drive)
        A = jnp.where(first, np.eye(len(A), dtype=A.dtype), A)
        return linear_image(mean, A, state.spread, silenced(noise, first), transform)

    def observe(self, mean: Array, spread: Spread, state: State, sample: Sample) -> Image:
        C, D = self.matrix("C", sample), self.matrix("D", sample)
        joint = jnp.concatenate([times(C, mean) + times(D, sample["u"]), mean])
        return linear_image(joint, C, spread, self.noise("R", sample), stack)

    def is_exact(self, sample: Sample) -> Array | bool:
        return not self.noisy and jnp.any(self.noise("R", sample).weights == 0)

    def matrix(self, name: str, sample: Sample) -> Array:
        """A, B, C or D at this sample."""
        return sample[name] if name in sample else self.fixed[name]

    def noise(self, name: str, sample: Sample) -> Spread:
        """Q or R at this sample."""
        return factor(sample[name]) if name in sample else self.fixed[name]


def is_constant(record: Sample) -> bool:
    """Whether a system's matrices are the same at each sample of this record."""
    return record.keys() <= {"y", "u"}


def linear_image(mean: Array, matrix: Array, spread: Spread, noise: Spread, apply: Any) -> Image:
    """The image under `matrix`, by `transform` or by `stack`."""
    terms = times(lax.stop_gradient(matrix) ** 2, spread.variances)
    return Image(mean, apply(matrix, spread), noise, terms)


def silenced(noise: Spread, where: Array) -> Spread:
    """`noise`, or none."""
    return noise._replace(
        weights=jnp.where(where, 0, noise.weights), cov=jnp.where(where, 0, noise.cov)
    )


def set_up(
    model: Any, sample: Sample, interval: Any = None, u0: Any = None
) -> tuple[Linear, State]:
    """The system and first state of a `StateSpace`, for samples like this one.

    A continuous model that is evenly sampled is given its `interval`, and is sampled here, once.
    `u0` is the input before the record, if that is not the first one.
    """
    first = {name: getattr(model, name) for name in "ABCDQR"}
    first |= {name: first[name][0] for name in model.varying}
    balance, spread = _start(model, first["A"], first["B"], first["Q"])
    fixed = {name: matrix for name, matrix in first.items() if name not in sample}
    if interval is not None:
        sampled = sampling.sample(first["A"], first["B"], first["Q"], interval)
        fixed |= zip(("A", "B", "ramp", "Q"), sampled, strict=True)
    fixed |= {name: factor(fixed[name]) for name in "QR" if name in fixed}
    mean = jnp.zeros(model.states, balance.dtype) if model.m0 is None else model.m0
    if u0 is not None:
        mean, balance = mean + times(balance, u0), jnp.zeros_like(balance)
    state = kalman.init(mean, spread, sample, model.states + model.outputs)
    return Linear(fixed, balance, model.hold == "linear"), state


def _start(model: Any, A: Array, B: Array, Q: Array) -> tuple[Array, Spread]:
    known, starts = model.start
    balance, pick = jnp.zeros_like(B), _chosen(starts, "stationary", A.dtype)
    if pick.size:
        part = congruent(pick.T, A), times(pick.T, B), congruent(pick.T, Q)
        gain, cov = sampling.stationary(*part, continuous=model.dt is None)
        known = known + congruent(pick, cov)
        balance = times(pick, gain) if model.m0 is None else balance
    return balance, factor(known)._replace(diffuse=_chosen(starts, "diffuse", A.dtype))


def _chosen(starts: tuple[str, ...], kind: str, dtype: Any) -> Array:
    """The columns of the identity for the states that start in this way."""
    return jnp.asarray(np.eye(len(starts))[:, np.array(starts) == kind], dtype)
