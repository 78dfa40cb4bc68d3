"""Lengths from Arrow tables, without reading any row's content."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import Chooser, from_shapes, not_a_length


def read_column(dataset: Any, name: str) -> np.ndarray:
    """The column's lengths in the data set's order. A null is NaN."""
    # shuffle, select and filter leave the table as it is, and note the rows in a mapping.
    mapping = dataset._indices  # noqa: SLF001 (the public way copies every row's content)
    rows = slice(None) if mapping is None else mapping.column(0).to_numpy()
    return read_array(dataset.data.column(name), name, rows)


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
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    return pa.chunked_array([chunk.storage for chunk in chunks], column.type.storage_type)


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
