"""Lengths from rows in Python, where no table holds them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..messages import logger
from .columns import Chooser, from_shapes, not_a_length

RowLength = Callable[[Any], Any]


def with_progress(rows: int) -> Iterable[int]:
    logger.info(
        "Measuring %d rows one by one. To avoid this, store their lengths in a 'length' column "
        "of a datasets.Dataset.",
        rows,
    )
    return tqdm(range(rows), desc="Measuring lengths", unit="row", leave=False)


def measure_rows(rows: Iterable[Any], choose: Chooser) -> tuple[list[np.ndarray], list[str]]:
    """Each chosen column's lengths, and the columns' names. `rows` is read once."""
    rows = iter(rows)
    first = next(rows)
    rows = chain([first], rows)
    if not isinstance(first, Mapping):
        # A bare sequence is the input itself, and in a tuple the input comes first.
        shapes = [_shape(row[0] if isinstance(row, tuple) else row, "row") for row in rows]
        return [_lengths("row", shapes)], []
    names = choose(list(first))
    table = [_shape(row.get(name), name) for row in rows for name in names]
    return [_lengths(name, table[k :: len(names)]) for k, name in enumerate(names)], names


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


def _lengths(name: str, shapes: list[Any]) -> np.ndarray:
    try:
        array = np.array(shapes, np.float64)
    except ValueError as error:
        raise ValueError(
            f"Rows of the column {name!r} differ in their number of axes. Give them one layout."
        ) from error
    return from_shapes(name, array.reshape(len(array), -1))
