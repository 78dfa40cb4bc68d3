"""Tell what kind of source was given, and read it the fastest way that is right."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ..base.kinds import check_one_split, is_a, is_plain_table, is_stream
from . import units
from .checks import check_row_count, checked, warn_if_padded
from .columns import MASK, Chooser, ColumnChoice, MissingColumnError
from .fetching import fetch_all, fetch_lengths
from .rows import BARE, RowLength, as_lengths, read_shapes, read_values
from .units import LENGTH, TOKENS


def read_lengths(
    dataset: Any, columns: str | Sequence[str] | RowLength | None = None
) -> np.ndarray:
    """The length of each row, with shape (N,), or (N, K) for K columns.

    Rows that are made on the fly are measured once, and cached in Datasets' cache folder.

    Args:
        dataset (`datasets.Dataset`, `torch.utils.data.Dataset`, sequence or array):
            The rows. Also a column of a `datasets.Dataset`, a list of dicts, a data set with
            `get_source_len(i)`, or the lengths themselves.
        columns (`str`, `list[str]` or `Callable`, *optional*):
            Columns of numbers, or of lists whose length counts; or a function from a row to its
            length. Defaults to the first there is of `length`, `input_ids`, `input_values`,
            `input_features` and `duration`.

    Returns:
        `np.ndarray`: int64 if every length is a whole number, else float64, in the columns' unit.
    """
    if callable(columns):
        return apply_function(dataset, columns)
    lengths, names = measure(dataset, ColumnChoice(columns))
    if names:
        warn_if_padded(lengths, names)
    return lengths


def apply_function(dataset: Any, function: RowLength) -> np.ndarray:
    row_count(dataset)
    return checked(fetch_all(dataset, partial(read_values, function))[BARE])


def measure(source: Any, choose: Chooser) -> tuple[np.ndarray, list[str]]:
    """Checked lengths, and the columns that they came from, if any."""
    row_count(source)
    lengths, names = _measure(source, choose)
    return checked(lengths), names


def real_lengths(dataset: Any) -> np.ndarray | None:
    """Each row's real tokens, by its stored attention mask.

    None unless `dataset` is a `datasets.Dataset` with that column. Also None under a transform,
    whose rows may have another mask.
    """
    if not is_plain_table(dataset) or MASK not in dataset.column_names:
        return None
    from .arrow import count_nonzero

    return checked(count_nonzero(dataset, MASK))


def stored_lengths(dataset: Any) -> np.ndarray | None:
    """The `length` column as it is, whatever it counts. None if there is no usable one."""
    try:
        return measure(dataset, ColumnChoice(LENGTH))[0]
    except (ValueError, TypeError):
        return None


def is_quick_to_measure(dataset: Any) -> bool:
    """Whether any length column that `dataset` has is read through Arrow, with no row fetched."""
    return all(map(is_plain_table, _tables(dataset)))


def stack(columns: list[np.ndarray]) -> np.ndarray:
    return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)


def row_count(source: Any) -> int:
    check_one_split(source)
    if is_stream(source):
        raise TypeError("A stream's lengths can't be read ahead. Batch it with TokenBudgetStream.")
    has_rows = hasattr(source, "__getitem__") or hasattr(source, "get_source_len")
    if isinstance(source, str | bytes | Mapping) or not (has_rows and hasattr(source, "__len__")):
        raise TypeError(
            f"Lengths come from a sequence, an array or a data set, not {type(source).__name__}."
        )
    check_row_count(len(source))
    return len(source)


def _measure(source: Any, choose: Chooser) -> tuple[Any, list[str]]:
    if hasattr(source, "get_source_len"):
        getters = [source.get_source_len]
        if hasattr(source, "get_target_len"):
            getters.append(source.get_target_len)
        return stack([np.array(list(map(get, range(len(source))))) for get in getters]), []
    if is_a(source, "datasets", "Dataset"):
        return _measure_table(source, choose)
    if is_a(source, "torch.utils.data", "Subset") and _is_tabular(source):
        lengths, names = _measure(source.dataset, choose)
        return lengths[np.asarray(source.indices)], names
    if is_a(source, "torch.utils.data", "ConcatDataset") and _is_tabular(source):
        parts = [_measure(part, choose) for part in source.datasets if len(part)]
        return np.concatenate([lengths for lengths, _ in parts]), parts[0][1]
    if (lengths := _single_column(source)) is not None:
        return lengths, []
    return _measure_one_by_one(source, choose)


def _single_column(source: Any) -> Any:
    """The lengths, if `source` is one column or the lengths themselves. None if it holds rows."""
    if is_a(source, "datasets", "Column") and is_a(source.source, "datasets", "Dataset"):
        return _measure_table(source.source, ColumnChoice(source.column_name))[0]
    if is_a(source, "pyarrow", "Array", "ChunkedArray"):
        from .arrow import read_array

        return read_array(source, "lengths")
    if is_a(source, "pandas", "DataFrame") and source.to_numpy().dtype == object:
        raise TypeError("Convert this DataFrame with datasets.Dataset.from_pandas first.")
    if is_a(source, "torch", "Tensor"):
        tensor = source.detach().cpu()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    if hasattr(source, "__array__") or (isinstance(source, Sequence) and _is_numeric(source[0])):
        return source
    return None


def _is_numeric(item: Any) -> bool:
    return not isinstance(item, Mapping) and (
        item is None or isinstance(item, Real | Sequence) or hasattr(item, "__array__")
    )


def _is_tabular(source: Any) -> bool:
    return all(is_a(table, "datasets", "Dataset") for table in _tables(source))


def _tables(source: Any) -> list[Any]:
    """The data sets that `source` only rearranges. A subclass may change the rows."""
    data = sys.modules.get("torch.utils.data")
    if data and type(source) is data.Subset:
        return _tables(source.dataset)
    if data and type(source) is data.ConcatDataset:
        return [table for part in source.datasets for table in _tables(part)]
    return [source]


def _measure_one_by_one(source: Any, choose: Chooser) -> tuple[np.ndarray, list[str]]:
    read = partial(read_shapes, units.AlsoTokens(choose))
    # A list's rows are there already, and are measured sooner than they are fingerprinted.
    shapes = read(source) if type(source) in (list, tuple) else fetch_all(source, read)
    columns, names = as_lengths(shapes)
    if not units.stands_for_tokens(choose, names):
        return stack(columns), names
    lengths, tokens = columns
    if units.disagrees(lengths, tokens) and not units.bounds_random_rows(source, lengths):
        units.warn_of_switch(lengths, tokens)
        return tokens, [TOKENS]
    return lengths, [LENGTH]


def _measure_table(dataset: Any, choose: Chooser) -> tuple[np.ndarray, list[str]]:
    from .arrow import read_column

    transformed = not is_plain_table(dataset)
    try:
        names = choose(dataset.column_names)
    except MissingColumnError:
        if transformed:
            return _measure_one_by_one(dataset, choose)
        raise
    columns = [read_column(dataset, name) for name in names]
    are_lists = [dataset.data.schema.field(name).type.num_fields > 0 for name in names]
    if transformed and any(are_lists) and _transform_changes(dataset, names, columns):
        return _measure_one_by_one(dataset, choose)
    if transformed and names == [LENGTH] and units.transform_disagrees(dataset, choose, columns[0]):
        return _measure_one_by_one(dataset, ColumnChoice(TOKENS))
    if not transformed and units.stands_for_tokens(choose, dataset.column_names):
        tokens = read_column(dataset, TOKENS)
        if units.disagrees(columns[0], tokens):
            units.warn_of_switch(columns[0], tokens)
            return tokens, [TOKENS]
    return stack(columns), names


def _transform_changes(dataset: Any, names: list[str], columns: list[np.ndarray]) -> bool:
    """Try the transform on the longest and the shortest rows, where it would cut or pad."""
    rows = [int(pick(column)) for column in columns for pick in (np.argmax, np.argmin)]
    try:
        seen = fetch_lengths(dataset, names, rows)
    except ValueError:  # the columns are not there
        return True
    return any((now != stored[rows]).any() for now, stored in zip(seen, columns, strict=True))
