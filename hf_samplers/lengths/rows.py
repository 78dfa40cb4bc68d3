"""Lengths from rows in Python, where no table holds them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np

from .checks import as_numbers
from .columns import Chooser, from_shapes, not_a_length

RowLength = Callable[[Any], Any]
# For each column, an array whose first axis is the rows: their shapes, or a function's values.
Shapes = dict[str, np.ndarray]
RowReader = Callable[[Iterable[Any]], Shapes]
BARE = ""  # stands in for a name where rows have no columns


def measure_rows(rows: Iterable[Any], choose: Chooser) -> tuple[list[np.ndarray], list[str]]:
    """Each chosen column's lengths, and the columns' names. `rows` is read once."""
    return as_lengths(read_shapes(choose, rows))


def as_lengths(shapes: Shapes) -> tuple[list[np.ndarray], list[str]]:
    lengths = [from_shapes(name or "row", column) for name, column in shapes.items()]
    return lengths, [name for name in shapes if name != BARE]


def read_shapes(choose: Chooser, rows: Iterable[Any]) -> Shapes:
    rows = iter(rows)
    first = next(rows)
    rows = chain([first], rows)
    if not isinstance(first, Mapping):
        # A bare sequence is the input itself, and in a tuple the input comes first.
        shapes = [_shape(row[0] if isinstance(row, tuple) else row, "row") for row in rows]
        return {BARE: _as_array("row", shapes)}
    names = choose(list(first))
    table = [_shape(row.get(name), name) for row in rows for name in names]
    return {name: _as_array(name, table[k :: len(names)]) for k, name in enumerate(names)}


def read_values(function: RowLength, rows: Iterable[Any]) -> Shapes:
    return {BARE: as_numbers([function(row) for row in rows])}


def joined(parts: list[Shapes]) -> Shapes:
    formats = {tuple((name, own.shape[1:]) for name, own in part.items()) for part in parts}
    if len(formats) > 1:
        raise ValueError(
            "Rows differ in their length columns or in their number of axes. Give them one layout."
        )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _shape(value: Any, name: str) -> Any:
    """A number or a flat list gives one number, and anything nested a tuple."""
    if type(value) is list and (not value or type(value[0]) in (int, float, str)):
        return len(value)
    if value is None:
        return np.nan
    if hasattr(value, "shape"):
        shape = tuple(value.shape)
        if not shape:
            return _shape(value.item(), name)
        return shape if len(shape) > 1 else shape[0]
    if isinstance(value, Real) and not isinstance(value, bool):
        return value
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise not_a_length(name, f"values of type {type(value).__name__}")
    if not len(value) or np.ndim(value[0]) == 0:
        return len(value)
    inner = np.max([_shape(item, name) for item in value], axis=0)
    return (len(value), *np.atleast_1d(inner).tolist())


def _as_array(name: str, shapes: list[Any]) -> np.ndarray:
    try:
        array = np.array(shapes, np.float64)
    except ValueError as error:
        raise ValueError(
            f"Rows of the column {name!r} differ in their number of axes. Give them one layout."
        ) from error
    return array.reshape(len(array), -1)
