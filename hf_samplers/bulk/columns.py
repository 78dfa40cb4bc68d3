"""What the function returned for a batch → Arrow arrays with one entry per row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..base.arrays import to_numpy


def is_array(value: Any) -> bool:
    return torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype != object)


def to_columns(returned: Any, rows: int) -> dict[str, pa.Array]:
    if (
        not isinstance(returned, Mapping)
        or not returned
        or {type(key) for key in returned} != {str}
    ):
        found = f"the keys {list(returned)}" if isinstance(returned, Mapping) else type(returned)
        raise TypeError(
            f"The function must return a dict of named outputs, but it returned {found}. "
            'Return, for example, {"embedding": tensor}.'
        )
    return {name: _column(name, value, rows) for name, value in returned.items()}


def lists_of(values: pa.Array, sizes: np.ndarray) -> pa.Array:
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values)


def plain_lists(array: np.ndarray) -> pa.Array:
    """Axis 1 may differ from batch to batch, so its size is no part of the type."""
    rows, width, *rest = array.shape
    return lists_of(_nested(array.reshape(rows * width, *rest)), np.full(rows, width))


def _column(name: str, value: Any, rows: int) -> pa.Array:
    # A model's tuple has an entry for each layer, and there may be as many layers as rows.
    of_layers = isinstance(value, tuple) and any(map(torch.is_tensor, value))
    if of_layers or isinstance(value, str | bytes | Mapping | set) or not hasattr(value, "__len__"):
        raise TypeError(
            f"The output {name!r} is a {type(value).__name__}. Return a tensor, an array or a "
            "list with one entry per row."
        )
    entries = len(value) if getattr(value, "ndim", 1) else "no"
    if entries != rows:
        raise ValueError(
            f"The output {name!r} has {entries} entries for a batch of {rows} rows. Return one "
            "entry per row, along the first axis."
        )
    try:
        if not is_array(value):
            return _from_list(list(value))
        array = to_numpy(value)
        return plain_lists(array) if array.ndim > 1 else _nested(array)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise TypeError(
            f"The output {name!r} can't be stored in Arrow: {error}. Return numbers or text."
        ) from error


def _from_list(entries: list[Any]) -> pa.Array:
    if not all(map(is_array, entries)):
        return pa.array(entries)
    arrays = list(map(to_numpy, entries))
    if not arrays[0].ndim:
        return _nested(np.stack(arrays))
    return lists_of(_nested(np.concatenate(arrays)), np.array(list(map(len, arrays))))


def _nested(array: np.ndarray) -> pa.Array:
    values = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values
