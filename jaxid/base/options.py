"""Checks of plain options: a name among several, a count, a confidence level."""

import numbers
from collections.abc import Collection
from typing import Any


def read_choice(value: Any, name: str, allowed: Collection[str]) -> str:
    """One of the `allowed` names."""
    if not (isinstance(value, str) and value in allowed):
        names = [*map(repr, allowed)]
        listed = " or ".join(names) if len(names) < 3 else "one of " + ", ".join(names)
        raise ValueError(f"{name} must be {listed}, not {value!r}.")
    return value


def read_count(value: Any, name: str, least: int = 1, most: int | None = None) -> int:
    """A whole number in this range. It may come as a float, as 1e4 does."""
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    if not (whole and least <= value <= (value if most is None else most)):
        wanted = f", {least:,} or more" if most is None else f" from {least:,} to {most:,}"
        raise ValueError(f"{name} must be a whole number{wanted}, not {value!r}.")
    return int(value)


def read_level(level: Any) -> float:
    """The `level` of an interval or a test."""
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}.")
    return float(level)


def counted(count: int, noun: str) -> str:
    """Such as "1 state" or "2 states"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
