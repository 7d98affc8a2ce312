"""`design_input`: what to apply to a dynamic system."""

from typing import Any

import numpy as np

from jaxid.base import xla
from jaxid.base.arrays import as_array, as_float
from jaxid.base.options import read_count
from jaxid.base.parameters import Names
from jaxid.design.criteria import read_criterion, read_guesses
from jaxid.design.result import InputDesign
from jaxid.design.search import Search
from jaxid.models.experiment import Experiment
from jaxid.structure.information import sensitivities, stated_noise
from jaxid.structure.practical import precision_of
from jaxid.structure.subject import read_subject

_REFERENCE_INPUTS = 8


def design_input(
    model: Any,
    p: Any,
    t: Any,
    u_bounds: Any,
    criterion: str = "D",
    *,
    c: Any = None,
    sigma: Any = 1.0,
    prior: Any = None,
    draws: int = 16,
    hold: int = 1,
    starts: int = 3,
    fixed: Names = (),
    log: Names = (),
    seed: int = 0,
) -> InputDesign:
    """Shape a bounded input so that the output tells the most about the parameters.

    The best of many random inputs are improved along the criterion's gradient, which is taken
    through the model, and by moving their switches. The result is a local optimum.
    The other arguments are as in `design_points`.

    Args:
        model: A model whose `x` is `(t, u)`.
        t: The times of the samples and of the input, or an `Experiment`, whose `u` is replaced.
        u_bounds: `(low, high)`: two numbers, or for several inputs two vectors.
        hold: The input changes only every so many samples.
        starts: How many of the best binary inputs are improved, beside one of many levels.

    >>> import numpy as np, jaxid
    >>> lag = jaxid.process_model("P1")
    >>> design = jaxid.design_input(lag, {"Kp": 2.0, "Tp1": 5.0}, np.arange(100), (-1, 1))
    >>> design.u.shape, design.gain > 1
    ((100,), True)
    """
    hold, starts, draws = map(read_count, (hold, starts, draws), ("hold", "starts", "draws"))
    low, high = _read_bounds(u_bounds)
    times = t if not isinstance(t, Experiment) else t.t if t.t_u is None else t.t_u
    if np.ndim(times) != 1:
        raise ValueError(f"t must be a vector of times, not of shape {np.shape(times)}.")
    middle = np.broadcast_to((low + high) / 2, (len(times), *low.shape))
    x = t.replace(u=middle) if isinstance(t, Experiment) else (t, middle)
    random = np.random.default_rng(seed)
    with xla.precision():
        subject = read_subject(model, p, x, fixed, log)
        noise, guesses = stated_noise(subject, sigma), read_guesses(prior, subject, draws, seed)
        search = Search(
            subject, guesses, noise.whitener(np.zeros(subject.shape))[0], low, high, hold
        )

        def rows(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
            return sensitivities(search.driven(levels), noise, values)

        trials = search.random_levels(random, _REFERENCE_INPUTS, binary=False)
        reference = np.stack(
            [np.concatenate([rows(u, guess) for u in trials]) for guess in guesses]
        )
        goal = read_criterion(
            criterion, c, subject, guesses, reference / len(trials) ** 0.5, "input"
        )

        levels, gain = search.best(goal, starts, random)
        chosen, found = search.driven(levels), rows(levels, subject.values)
        return InputDesign(
            criterion=criterion,
            precision=precision_of(chosen, found),
            t=np.asarray(times),
            u=search.input(levels),
            response=chosen.linearise(subject.values)[0],
            gain=gain,
        )


def _read_bounds(u_bounds: Any) -> tuple[np.ndarray, np.ndarray]:
    form = (
        "u_bounds must be (low, high): two finite numbers, or two vectors with one for each input"
    )
    try:
        low, high = np.broadcast_arrays(*(as_float(as_array(end, "u_bounds")) for end in u_bounds))
    except (TypeError, ValueError):
        raise ValueError(f"{form}.") from None
    if low.ndim > 1 or not (np.isfinite([low, high]).all() and np.all(low < high)):
        raise ValueError(f"{form}, and low below high. It has low {low} and high {high}.")
    return low, high
