"""Put the outputs of batches back in the order of their rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

PADDING = -100


def in_row_order(parts: Sequence[tuple[np.ndarray, Any]]) -> Any:
    """Join outputs of one structure, each given with its rows' numbers, sorted by those numbers.

    Dicts and tuples are structure. Tensors and arrays have one entry per row along their first
    axis, and are padded with -100 along the others. Lists have one entry per row.
    """
    ids = np.concatenate([rows for rows, _ in parts])
    places = np.empty(len(ids), np.int64)
    places[np.argsort(ids, kind="stable")] = np.arange(len(ids))
    ends = np.cumsum([len(rows) for rows, _ in parts])
    return _join([outputs for _, outputs in parts], np.split(places, ends[:-1]))


def _join(parts: list[Any], places: list[np.ndarray]) -> Any:
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: _join([part[key] for part in parts], places) for key in first}
    if isinstance(first, tuple):
        return tuple(_join(list(items), places) for items in zip(*parts, strict=True))
    if isinstance(first, np.ndarray) and first.dtype.kind in "biuf":
        return _join([torch.from_numpy(part) for part in parts], places).numpy()
    if not torch.is_tensor(first):
        items = [item for part in parts for item in part]
        return [items[index] for index in np.argsort(np.concatenate(places))]
    widest = np.max([part.shape for part in parts], axis=0)[1:].tolist()
    joined = first.new_full((sum(map(len, places)), *widest), PADDING if first.is_signed() else 0)
    for part, where in zip(parts, places, strict=True):
        corner = joined[(slice(None), *(slice(size) for size in part.shape[1:]))]
        corner[torch.from_numpy(where)] = part
    return joined


def row_count(outputs: Any) -> int | None:
    """The length of the first axis, if all parts of `outputs` have one and the same."""
    if isinstance(outputs, Mapping | tuple):
        values = outputs.values() if isinstance(outputs, Mapping) else outputs
        counts = {row_count(value) for value in values if value is not None}
        return counts.pop() if len(counts) == 1 else None
    return len(outputs) if isinstance(outputs, list) or getattr(outputs, "shape", None) else None


def take_rows(outputs: Any, rows: slice) -> Any:
    """A copy of some rows, on the CPU."""
    if isinstance(outputs, Mapping):
        return {key: take_rows(value, rows) for key, value in outputs.items()}
    if isinstance(outputs, tuple):
        return tuple(take_rows(value, rows) for value in outputs)
    if torch.is_tensor(outputs):
        return outputs[rows].detach().to("cpu", copy=True)
    return None if outputs is None else outputs[rows]
