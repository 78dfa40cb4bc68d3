"""Lengths from Arrow tables, without reading any row's content."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import Chooser, from_shapes, not_a_length

_BATCH_ROWS = 1024


def read_column(dataset: Any, name: str) -> np.ndarray:
    """The column's lengths in the data set's order. A null is NaN."""
    return read_array(dataset.data.column(name), name, _order(dataset))


def count_nonzero(dataset: Any, name: str) -> np.ndarray:
    """How many values in each row's list are not 0, in the data set's order. A null is NaN."""
    # A batch at a time, so that memory doesn't grow with the tokens.
    batches = dataset.data.table.select([name]).to_batches(max_chunksize=_BATCH_ROWS)
    counts = [_nonzero(batch.column(0)) for batch in batches]
    return np.concatenate(counts or [np.zeros(0)])[_order(dataset)]


def _nonzero(column: Any) -> np.ndarray:
    column = _storage(column)
    if not _is_list(column.type):
        return column.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False)
    sizes = pc.list_value_length(column).fill_null(0).to_numpy()
    filled = sizes > 0
    counts = np.where(column.is_null(), np.nan, 0)
    inner = _nonzero(pc.list_flatten(column))
    counts[filled] = np.add.reduceat(inner, (np.cumsum(sizes) - sizes)[filled], dtype=np.float64)
    return counts


def _order(dataset: Any) -> np.ndarray | slice:
    """shuffle, select and filter leave the table as it is, and note the rows in a mapping."""
    mapping = dataset._indices  # noqa: SLF001 (the public way copies every row's content)
    return slice(None) if mapping is None else mapping.column(0).to_numpy()


def read_rows(rows: list[pa.Table], choose: Chooser) -> tuple[list[np.ndarray], list[str]]:
    """Each chosen column's lengths, and the columns' names."""
    table = pa.concat_tables(rows)
    names = choose(table.column_names)
    return [read_array(table.column(name), name) for name in names], names


def read_array(column: Any, name: str, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        numbers: np.ndarray = column.to_numpy(zero_copy_only=False)
        return numbers[rows]
    if pa.types.is_null(column.type):
        return np.full(len(column), np.nan)[rows]
    if not _is_list(_storage(column).type):
        raise not_a_length(name, f"values of type {column.type}")
    return from_shapes(name, _shapes(column)[rows])


def _storage(column: Any) -> Any:
    if not isinstance(column.type, pa.ExtensionType):
        return column
    if isinstance(column, pa.Array):
        return column.storage
    return pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)


def _is_list(kind: Any) -> bool:
    return (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def _shapes(column: Any) -> np.ndarray:
    """Each row's largest size along each axis."""
    column = _storage(column)
    sizes: np.ndarray = pc.list_value_length(column).to_numpy(zero_copy_only=False)
    if not _is_list(column.type.value_type):
        return sizes[:, None]
    inner = _shapes(pc.list_flatten(column))
    counts = np.nan_to_num(sizes).astype(np.int64)
    largest = np.zeros((len(sizes), inner.shape[1]))
    largest[counts > 0] = np.maximum.reduceat(inner, (np.cumsum(counts) - counts)[counts > 0])
    return np.column_stack([sizes, largest])
