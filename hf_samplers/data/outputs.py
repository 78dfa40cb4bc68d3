"""Put the outputs of batches back in the order of their rows.

Dicts and tuples are structure. Tensors, arrays and lists have one entry per row.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

PADDING = -100


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def each(function: Callable[..., Any], *outputs: Any) -> Any:
    """Apply `function` to the like parts of outputs that have one structure."""
    plain = [dict(own) if isinstance(own, Mapping) else own for own in outputs]
    return tree_map(
        lambda *parts: None if parts[0] is None else function(*parts), *plain, is_leaf=_is_list
    )


def in_row_order(parts: Sequence[tuple[np.ndarray, Any]]) -> Any:
    """Join outputs, each given with its rows' numbers, sorted by those and padded with -100."""
    ids = np.concatenate([rows for rows, _ in parts])
    places = np.empty(len(ids), np.int64)
    places[np.argsort(ids, kind="stable")] = np.arange(len(ids))
    ends = np.cumsum([len(rows) for rows, _ in parts])
    return each(partial(_join, np.split(places, ends[:-1])), *(outputs for _, outputs in parts))


def _join(places: list[np.ndarray], *parts: Any) -> Any:
    first = parts[0]
    if isinstance(first, np.ndarray) and first.dtype.kind in "biuf":
        return _join(places, *map(torch.from_numpy, parts)).numpy()
    if not torch.is_tensor(first):
        items = [item for part in parts for item in part]
        return [items[index] for index in np.argsort(np.concatenate(places))]
    widest = np.max([part.shape for part in parts], axis=0)[1:].tolist()
    joined = first.new_full((sum(map(len, places)), *widest), PADDING if first.is_signed() else 0)
    for part, where in zip(parts, places, strict=True):
        corner: Any = (torch.from_numpy(where), *map(slice, part.shape[1:]))
        joined[corner] = part
    return joined


def row_count(outputs: Any) -> int | None:
    """The length of the first axis, if all parts of `outputs` have one and the same."""
    sizes = each(lambda x: len(x) if _is_list(x) or getattr(x, "shape", None) else -1, outputs)
    counts = set(tree_leaves(sizes)) - {None}
    return counts.pop() if len(counts) == 1 and -1 not in counts else None


def take_rows(outputs: Any, rows: slice | np.ndarray) -> Any:
    """A copy of some rows, on the CPU."""

    def take(part: Any) -> Any:
        if torch.is_tensor(part):
            return part[rows].detach().to("cpu", copy=True)
        if _is_list(part) and not isinstance(rows, slice):
            return [part[row] for row in rows]
        return part[rows]

    return each(take, outputs)
