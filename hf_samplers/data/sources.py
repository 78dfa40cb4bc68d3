"""The source of each row, for a mixture."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base.kinds import is_a
from ..planning.sampling.mixture import Sources


def read_sources(dataset: Any, column: Any) -> Sources:
    """The rows' sources. Their names are text: the label 3 is the source "3".

    Args:
        dataset: A `datasets.Dataset`, which is read through Arrow, or any rows that are dicts.
        column: The name of a column of strings, whole numbers or class labels; or one label for
            each row, in which case `dataset` is not read.
    """
    if isinstance(column, Sources):
        return column
    if is_a(column, "datasets", "Column") and is_a(column.source, "datasets", "Dataset"):
        dataset, column = column.source, column.column_name
    if not isinstance(column, str):
        return _encoded(column)
    if not is_a(dataset, "datasets", "Dataset"):
        return _encoded(_from_rows(dataset, column))
    if column not in dataset.column_names:
        raise ValueError(
            f"mixture_column={column!r} is not among the columns {dataset.column_names}."
        )
    labels = dataset.with_format("arrow").select_columns([column])[:][column]
    return _encoded(labels, getattr(dataset.features[column], "names", None))


def _from_rows(dataset: Any, column: str) -> list[Any]:
    first = dataset[0] if hasattr(dataset, "__getitem__") else None
    if not isinstance(first, Mapping) or column not in first:
        raise ValueError(
            f"mixture_column={column!r} names a column, and these rows don't have it. Pass a data "
            "set that does, or one label for each row as mixture_column."
        )
    return [dataset[row].get(column) for row in range(len(dataset))]


def _encoded(labels: Any, class_names: list[str] | None = None) -> Sources:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not isinstance(labels, pa.Array | pa.ChunkedArray):
        try:
            labels = pa.array(np.asarray(labels) if is_a(labels, "torch", "Tensor") else labels)
        except (TypeError, pa.ArrowException) as error:
            raise TypeError(
                f"mixture_column must be a column's name, or labels of one type ({error})."
            ) from error
    if pa.types.is_dictionary(labels.type):
        labels = labels.cast(labels.type.value_type)
    is_null = pc.is_null(labels, nan_is_null=True)
    if class_names is not None:
        is_null = pc.or_kleene(is_null, pc.less(labels, 0))  # Datasets' mark for no label
    if len(nulls := np.flatnonzero(is_null.to_numpy(zero_copy_only=False))):
        raise ValueError(
            f"Row {nulls[0]} has no source in mixture_column; {len(nulls)} of {len(labels)} rows "
            "have none. Fill them in, or filter them out."
        )
    if not (pa.types.is_integer(labels.type) or labels.type in (pa.string(), pa.large_string())):
        raise TypeError(
            f"mixture_column must hold strings, whole numbers or class labels, not {labels.type}."
        )
    distinct = pc.unique(labels)
    names = [class_names[label] if class_names else str(label) for label in distinct.to_pylist()]
    order = sorted(range(len(names)), key=names.__getitem__)
    ids = pc.index_in(labels, distinct.take(pa.array(order, pa.int64())))
    return Sources(ids.to_numpy(zero_copy_only=False), tuple(sorted(names)))
