"""What makes an array of lengths fit to plan with."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..planning.settings import MAX_LENGTH, MAX_ROWS


def check_row_count(rows: int) -> None:
    if rows == 0:
        raise ValueError("The data set is empty. Check its filters and splits.")
    if rows > MAX_ROWS:
        raise ValueError(
            f"The data set has {rows:,} rows; the limit is {MAX_ROWS:,}. Stream it instead."
        )


def as_numbers(values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(
            "The lengths are lists of unequal size. Pass a number for each row, or a data set."
        ) from error
    if array.dtype == object and not any(isinstance(value, str) for value in array.flat):
        with contextlib.suppress(ValueError, TypeError):
            array = array.astype(np.float64)  # None becomes NaN
    if array.dtype.kind not in "iuf":
        raise TypeError(
            f"Lengths must be numbers, not values like {array.ravel()[:1].tolist()}. "
            "Cast them to int or float."
        )
    return array


def checked(values: Any) -> np.ndarray:
    """Lengths of shape (N,) or (N, K): int64 if all are whole numbers, else float64."""
    array = as_numbers(values)
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise ValueError(f"Lengths must have shape (rows,) or (rows, columns), not {array.shape}.")
    check_row_count(len(array))
    if not 0 <= array.min() <= float(array.max()) <= MAX_LENGTH:
        table = array.reshape(len(array), -1).astype(np.float64)
        bad = np.flatnonzero(~((table >= 0) & (table <= MAX_LENGTH)).all(axis=1))
        value = "null or NaN" if np.isnan(table[bad[0]]).any() else array[bad[0]]
        raise ValueError(
            f"Row {bad[0]} has length {value}; {len(bad)} of {len(array)} rows have a length that "
            f"is null, NaN, negative or over the limit of {MAX_LENGTH:.0e}. Fix or filter them."
        )
    if array.dtype.kind == "f" and (array != np.rint(array)).any():
        return array.astype(np.float64, copy=False)
    return array.astype(np.int64, copy=False)


def warn_if_padded(lengths: np.ndarray, columns: Sequence[str]) -> None:
    if len(lengths) > 1 and (lengths[-1] == lengths[0]).all() and (lengths == lengths[0]).all():
        warnings.warn(
            f"Every row has length {lengths[0]} in {list(columns)}, so grouping can't help. If the "
            "rows are already padded, tokenise with padding=False and let the collator pad. Or use "
            "SortishTrainer with no budget and no batching_strategy: it skips stored padding.",
            stacklevel=2,
        )
