"""The time limit of symbolic work. The work looks at the clock, so it needs no signal or thread."""

import numbers
import time
from typing import Any


class Abandoned(Exception):
    """Symbolic work ran out of time, or grew too large."""


class Deadline:
    """A moment at which work is to stop."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def passed(self) -> bool:
        """Whether the time is up."""
        return time.monotonic() >= self._end

    def check(self) -> None:
        """Raise if the time is up."""
        if self.passed:
            raise Abandoned

    def share(self, part: float) -> "Deadline":
        """A deadline after this part of the time that is left."""
        return Deadline(part * (self._end - time.monotonic()))


def read_time_limit(time_limit: Any) -> float:
    """Read the `time_limit` option."""
    if not (isinstance(time_limit, numbers.Real) and float(time_limit) >= 0):
        raise ValueError(f"time_limit must be a number of seconds, not {time_limit!r}.")
    return float(time_limit)
