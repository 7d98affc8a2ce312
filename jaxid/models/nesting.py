"""Polynomials and orders for each output, or each pair of output and input, as people write them.

With one channel an entry stands alone. With one output and several inputs there is a list of them.
With several outputs there is a list for each output.
"""

from typing import Any

import numpy as np

from jaxid.base.arrays import as_finite

Table = list[list[Any]]


def shape_of(polynomials: Any) -> tuple[int, int]:
    """The outputs and the inputs of a polynomial, a list of them, or a list of such lists."""
    sizes = []
    while isinstance(polynomials, list | tuple) or np.ndim(polynomials):
        sizes.append(len(polynomials))
        polynomials = polynomials[0] if len(polynomials) else None
    if len(sizes) > 3:
        raise ValueError("Polynomials nest as [output][input][coefficient], and no deeper.")
    return (1, 1, *sizes[:-1])[-2:]  # type: ignore[return-value]


def read_polynomials(value: Any, name: str, rows: int, columns: int) -> Table:
    """A table of coefficient vectors. None gives empty ones."""
    if value is None:
        return [[np.zeros(0)] * columns for _ in range(rows)]
    if shape_of(value) != (rows, columns):
        raise ValueError(
            f"{name} must hold {rows} by {columns} polynomials, not {shape_of(value)}."
        )
    while _depth(value) < 3:
        value = [value]
    table = [[as_finite(entry, name).copy() for entry in row] for row in value]
    if any(len(row) != columns or any(entry.ndim != 1 for entry in row) for row in table):
        raise ValueError(f"{name} must hold {rows} by {columns} vectors of coefficients.")
    return table


def read_table(value: Any, name: str, rows: int, columns: int) -> np.ndarray:
    """Rows by columns of entries, from one for all, one for each column, or the whole table."""
    array = np.array(value, object)
    if array.ndim == 1 and columns == 1:
        array = array[:, None]
    if array.shape not in ((), (columns,), (rows, columns), (1, columns)):
        raise ValueError(
            f"{name} must be one value, or a table of {rows} by {columns}, not {value!r}."
        )
    return np.broadcast_to(array, (rows, columns))


def read_counts(value: Any, name: str, rows: int, columns: int) -> tuple[tuple[int, ...], ...]:
    """As `read_table`, for orders and delays."""
    if type(value) is int and value >= 0:
        return ((value,) * columns,) * rows
    table = read_table(value, name, rows, columns)
    if not all(
        isinstance(n, int | float | np.number) and n >= 0 and float(n) % 1 == 0 for n in table.flat
    ):
        raise ValueError(f"{name} must hold whole numbers, zero or more, not {value!r}.")
    return tuple(tuple(map(int, row)) for row in table)


def nested(table: Any) -> Any:
    """A table in its shortest form."""
    if len(table) > 1:
        return [list(row) for row in table]
    return list(table[0]) if len(table[0]) != 1 else table[0][0]


def unnested(value: Any, rows: int, columns: int) -> Table:
    """The inverse of `nested`."""
    return value if rows > 1 else [value] if columns != 1 else [[value]]


def written(coefficients: np.ndarray, powers: Any, symbol: str) -> str:
    """A polynomial as text."""
    text = ""
    for value, power in zip(coefficients, powers, strict=True):
        if value:
            factor = "" if not power else symbol if power == 1 else f"{symbol}^{power}"
            number = "" if factor and abs(value) == 1 else f"{abs(value):.5g}"
            text += f" {'-' if value < 0 else '+'} {f'{number} {factor}'.strip()}"
    return ("-" * (text[:2] == " -") + text[3:]) or "0"


def label(name: str, i: int, j: int, rows: int, columns: int) -> str:
    """The name of an entry of a `nested` table."""
    return name + (f"[{i}][{j}]" if rows > 1 else f"[{j}]" if columns != 1 else "")


def _depth(value: Any) -> int:
    if not (isinstance(value, list | tuple) or np.ndim(value)):
        return 0
    return 1 + (_depth(value[0]) if len(value) else 0)
