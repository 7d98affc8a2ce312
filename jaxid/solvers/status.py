"""How a search ended."""

import enum
import os
import sys
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Status(enum.IntEnum):
    """Why a solver stopped. Only `CONVERGED` is a success. The numbers never change."""

    RUNNING = 0
    CONVERGED = 1
    MAX_ITERATIONS = 2
    STALLED = 3  # no step lowers the cost, yet the point fails the test of a minimum
    NO_EFFECT = 4  # a free parameter does not change the model
    SADDLE = 5  # the gradient vanishes, but the cost curves downward
    INTERRUPTED = 6
    NOT_FINITE = 7  # the model or its Jacobian, at the start
    INVALID_START = 8  # not finite, or outside the bounds
    INVALID_DATA = 9
    INVALID_NOISE = 10
    TOO_FEW_POINTS = 11

    @property
    def started(self) -> bool:
        """Whether the problem was valid, so that there is an estimate."""
        return self < Status.NOT_FINITE


class FitWarning(UserWarning):
    """A fit, or some members of a batch, did not succeed."""


def warn(message: str) -> None:
    """Issue a `FitWarning` at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)
